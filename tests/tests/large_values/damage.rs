//! A damaged or missing value file is an error, and is never taken for a missing field.

use std::{fs, io};

use applyonce::{Error, Problem, fields};
use applyonce_tests::{Engine, apply_new, assert_fails, get_integer, on_each_engine};

use crate::{generate_value, list_value_files, open, put, read_body};

on_each_engine!(every_reader_reports_a_damaged_value, verify_checks_values_that_only_the_log_has);

fn is_value_error(error: &Error) -> bool {
    matches!(error, Error::DamagedValue(_) | Error::ValueUnavailable(_))
}

fn every_reader_reports_a_damaged_value(engine: Engine) {
    let damages: [fn(&std::path::Path) -> io::Result<()>; 3] = [
        |path| fs::write(path, generate_value(2)),
        |path| fs::write(path, &generate_value(1)[1..]),
        |path| fs::remove_dir_all(path.parent().unwrap()),
    ];
    for damage in damages {
        let mut node = open(engine);
        apply_new(&node, &[put(1, "k")]);
        let file = list_value_files(&node).remove(0);
        damage(&file).unwrap();
        node.reopen();

        let record = node.get("t", "k").unwrap();
        let error = assert_fails!(record.try_field("body"), error if is_value_error(error));
        assert!(error.to_string().contains(file.to_str().unwrap()), "{error}");
        assert_fails!(record.try_fields(), error if is_value_error(error));
        assert_fails!(node.view().digest(), error if is_value_error(error));
        assert_fails!(node.read_log().next().unwrap(), error if is_value_error(error));
        assert_fails!(node.snapshot("test", io::sink()), error if is_value_error(error));
        let mut reader = record.open_field("body").unwrap();
        let error = io::copy(&mut reader, &mut io::sink()).unwrap_err();
        assert!(is_value_error(&error.downcast::<Error>().unwrap()));
        let problems = node.verify().unwrap().problems;
        let is_reported =
            matches!(&problems[..], [Problem::LargeValue { file: found, .. }] if *found == file);
        assert!(is_reported, "{problems:?}");

        let copied = node.write(|tx| {
            let record = tx.get("t", "k")?;
            tx.put("t", "copy", record.fields().unwrap_or_default())
        });
        assert_fails!(copied, error if is_value_error(error));
        assert!(!node.get("t", "copy").unwrap().exists());

        node.write(|tx| tx.add("t", "k", "n", 1)).unwrap();
        assert_eq!(get_integer(node.get("t", "k"), "n"), Some(1));
        node.write(|tx| tx.put("t", "k", fields! { "body": generate_value(1) })).unwrap();
        assert_eq!(read_body(&node.get("t", "k").unwrap()), generate_value(1));
    }
}

fn verify_checks_values_that_only_the_log_has(engine: Engine) {
    let node = open(engine);
    apply_new(&node, &[put(1, "k")]);
    let file = list_value_files(&node).remove(0);
    apply_new(&node, &[put(2, "k")]);
    fs::write(&file, generate_value(3)).unwrap();
    let problems = node.verify().unwrap().problems;
    assert!(matches!(&problems[..], [Problem::LargeValue { record, .. }] if record.key == b"k"));
}
