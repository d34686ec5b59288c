use applyonce::{Store, Transaction, fields};

fn main() -> applyonce::Result<()> {
    let store = Store::builder("data").node("a").open()?;

    let remote = Transaction::new("b", 7).put("users", "ada", fields! { "logins": 1 });
    store.apply(&remote)?;
    assert!(store.apply(&remote)?.is_duplicate());

    store.write(|tx| tx.add("users", "ada", "logins", 1))?;
    println!("{:?}", store.get("users", "ada")?);
    Ok(())
}
