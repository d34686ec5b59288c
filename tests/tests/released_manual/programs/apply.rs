use applyonce::{Outcome, Result, Store, Transaction, fields};

fn on_replicated(store: &Store) -> Result<()> {
    let transaction = Transaction::new("b", 7)
        .prev(4) // b has nothing between 4 and 7
        .version(1_700_000_000_000_000)
        .put("users", "ada", fields! { "email": "ada@example.org" })
        .add("stats", "users", "count", 1);
    match store.apply(&transaction)? {
        Outcome::Applied(commit) => println!("{:?}", commit.writes()),
        Outcome::Duplicate => println!("seen before"),
    }
    Ok(())
}
