//! Entries that are written to the file before their frame is submitted.

use std::sync::Arc;

use applyonce_audit::fs::Disk;
use applyonce_audit::log::{Entry, LogDirectory, Writer};
use applyonce_audit::{ALL_APPLIED_TRAILER, LogKey, Position, Transaction, fields};

fn make_put(log_key: u64, value_bytes: usize) -> Transaction {
    Transaction::new("a", log_key).put("t", "k", fields! { "v": vec![log_key as u8; value_bytes] })
}

fn assert_readable(writer: &mut Writer, transactions: &[Transaction]) {
    for (log_key, transaction) in (1..).map(LogKey).zip(transactions) {
        assert!(writer.contains("a", log_key, transaction.as_bytes()).unwrap());
        let found = writer.find_lowest("a", log_key, log_key).unwrap().unwrap();
        assert!(writer.read(&found).unwrap() == transaction.as_bytes());
    }
}

#[test]
fn large_entries_are_readable_at_every_stage_and_exist_only_once_submitted() {
    let directory = tempfile::tempdir().unwrap();
    let log_directory = LogDirectory::new(Arc::new(Disk), directory.path().into());
    log_directory.start_segment(Position(1)).unwrap();
    let mut writer = Writer::open(log_directory.clone(), Position(0)).unwrap();
    let sizes = [10, 10, 5 << 20, 10, 5 << 20, 10];
    let transactions = Vec::from_iter((1..).zip(sizes).map(|(key, size)| make_put(key, size)));
    for (index, transaction) in transactions.iter().enumerate() {
        writer.append_transaction(transaction.as_bytes(), ALL_APPLIED_TRAILER);
        if index == 0 {
            writer.submit(0);
        }
    }
    assert_readable(&mut writer, &transactions);
    writer.submit(0).wait().unwrap();
    writer.append(Entry::Transaction(make_put(7, 5 << 20).as_bytes()));
    drop(writer);

    let mut writer = Writer::open(log_directory, Position(0)).unwrap();
    assert_eq!(writer.last_position(), Position(6));
    assert_readable(&mut writer, &transactions);
    writer.roll().unwrap();
    let copy = |entry: &[u8]| Some(entry.to_vec());
    let replacement = writer.log().redact(Position(1)..Position(7), copy).unwrap();
    writer.replace(&mut replacement.unwrap()).unwrap();
    assert_readable(&mut writer, &transactions);
    let mut reader = writer.log().read_from(Position(1));
    for transaction in &transactions {
        let expected = [transaction.as_bytes(), ALL_APPLIED_TRAILER].concat();
        assert!(reader.read().unwrap().unwrap().1 == Entry::Transaction(&expected));
    }
}
