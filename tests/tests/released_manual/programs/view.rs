use applyonce::{Result, State, Store};

fn report(store: &Store) -> Result<()> {
    let view = store.view();
    if view.get("users", "ada")?.state() == State::Stub {
        println!("the body is elsewhere; `Store::fill` can cache it here");
    }
    for order in view.scan("orders").prefix("2026-").reverse().take(10) {
        println!("{:?}", order?.field("total"));
    }
    println!("{:?}", view.hook_row("counts", "orders")?);
    Ok(())
}
