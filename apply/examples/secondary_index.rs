//! A commit handler for a table of users, with an index by email address.
//!
//! Run it with `cargo run -p applyonce --example secondary_index`.

use applyonce::{BoxError, Change, Error, HookRows, Record, Store, Transaction, fields};

const BY_EMAIL: &str = "by_email";

/// Keeps one row per user who has an address: the address and the user's key, mapped to that key.
fn index_email(change: &Change, rows: &mut HookRows) -> Result<(), BoxError> {
    let old = get_email_prefix(change.old);
    let new = get_email_prefix(change.new);
    let user = change.new.key();
    if change.new.table() != "users" || old == new {
        return Ok(());
    }
    if let Some(old) = old {
        rows.delete([&old, user].concat())?;
    }
    if let Some(new) = new {
        rows.put([&new, user].concat(), user)?;
        // Only a local write can be vetoed: two nodes may each have assigned the address. The check
        // is deferred, since a later write of the transaction may free the address.
        if change.is_local() {
            rows.check_at_end(move |rows| match rows.scan().prefix(new).nth(1).transpose()? {
                Some(_second_user) => Err("the email address is taken".into()),
                None => Ok(()),
            });
        }
    }
    Ok(())
}

fn get_email_prefix(user: &Record) -> Option<Vec<u8>> {
    encode_prefix(&user.field("email")?.as_str()?)
}

/// The length comes first, so that no address is a prefix of another. An address above 255 bytes is
/// not indexed, since an error would block a replicated transaction.
fn encode_prefix(email: &str) -> Option<Vec<u8>> {
    Some([&[u8::try_from(email.len()).ok()?], email.as_bytes()].concat())
}

fn find_users_by_email(store: &Store, email: &str) -> Result<Vec<String>, BoxError> {
    let Some(prefix) = encode_prefix(email) else { return Ok(Vec::new()) };
    let rows = store.view().hook_rows(BY_EMAIL)?.prefix(prefix);
    rows.map(|row| Ok(String::from_utf8(row?.1)?)).collect()
}

fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let store = Store::builder(&directory).node("a").hook(BY_EMAIL, 1, index_email).open()?;

    // Node b created a user and then changed the address. Both arrive late and twice.
    let old = "ada@example.org";
    let new = "ada@example.net";
    let created = Transaction::new("b", 1).put("users", "ada", fields! { "email": old });
    let changed = Transaction::new("b", 2).put("users", "ada", fields! { "email": new });
    for transaction in [&changed, &created, &changed, &created] {
        let outcome = store.apply(transaction)?;
        let label = if outcome.is_duplicate() { "duplicate" } else { "new" };
        println!("{}: {label} {:?}", transaction.identity(), outcome.writes());
    }
    assert!(find_users_by_email(&store, old)?.is_empty());
    assert_eq!(find_users_by_email(&store, new)?, ["ada"]);

    let sign_up = || store.write(|tx| tx.put("users", "bob", fields! { "email": new }));
    match sign_up() {
        Err(veto @ Error::Hook { .. }) => println!("a second user with {new}: {veto}"),
        other => panic!("the hook should have vetoed the write: {other:?}"),
    }

    store.write(|tx| tx.forget("users", "ada", "request-7741", "gdpr_art17"))?;
    sign_up()?;
    assert_eq!(find_users_by_email(&store, new)?, ["bob"]);
    println!("after a forget, {new} belongs to {:?}", find_users_by_email(&store, new)?);

    store.write(|tx| tx.put("users", "eve", fields! { "email": old }))?;
    store.write(|tx| {
        tx.put("users", "bob", fields! { "email": old })?;
        tx.put("users", "eve", fields! { "email": new })
    })?;
    assert_eq!(find_users_by_email(&store, old)?, ["bob"]);
    assert_eq!(find_users_by_email(&store, new)?, ["eve"]);
    println!("two users have swapped addresses in one transaction");
    Ok(())
}

#[test]
fn the_example_runs() -> Result<(), BoxError> {
    main()
}
