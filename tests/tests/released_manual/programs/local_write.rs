use applyonce::{Patch, Result, Store};

fn verify(store: &Store) -> Result<()> {
    let ada = store.get("users", "ada")?;
    // Slow work goes here. If the record changes meanwhile, the write fails with `Error::Changed`.
    store.write(|tx| {
        tx.require_unchanged("users", "ada", ada.revision())?;
        tx.patch("users", "ada", Patch::new().set("verified", true))
    })?;
    Ok(())
}
