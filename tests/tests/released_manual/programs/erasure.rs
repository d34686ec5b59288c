use applyonce::{Stage, Store, fields};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let store = Store::builder(&folder).open()?;
    store.write(|tx| tx.put("users", "u-17", fields! { "email": "ada@example.org" }))?;

    store.write(|tx| tx.forget("users", "u-17", "request-12", "gdpr_art17"))?;
    store.purge()?; // or leave it to the store

    let certificate = store.view().certificate("users", "u-17")?.ok_or("never forgotten")?;
    assert_eq!(certificate.stage, Stage::Physical);
    println!("{certificate}");
    Ok(())
}
