//! Writing and reading one field as a stream.

use std::io::{self, Read};
use std::{env, fs};

use applyonce::{Error, Invalid, Limits, Op, Store, Transaction, fields};
use applyonce_tests::{
    Engine, apply_new, assert_fails, assert_no_change, create_temp_directory, on_each_engine,
    read_transactions,
};

use crate::{
    THRESHOLD_BYTES, configure, generate_bytes, generate_value, list_value_files, open, read_body,
};

on_each_engine!(
    a_streamed_value_is_an_ordinary_set_to_every_reader,
    other_values_are_read_as_json_text,
    a_stream_past_a_limit_or_with_an_error_leaves_nothing,
    a_reference_is_accepted_from_no_other_source,
    streaming_64_mib_in_and_out_takes_little_memory,
);

fn a_streamed_value_is_an_ordinary_set_to_every_reader(engine: Engine) {
    let mut node = open(engine);
    let replica = engine.open();
    for size_bytes in [0, 1, THRESHOLD_BYTES - 1, THRESHOLD_BYTES, 256 << 10, (600 << 10) + 1] {
        let body = generate_bytes(1, size_bytes);
        let (start, end) = body.split_at(size_bytes / 3);
        let staged = node.stage_value(start.chain(end)).unwrap();
        assert_eq!(staged.size_bytes(), size_bytes as u64);
        let written = node.write(|tx| {
            tx.put("t", "k", fields! { "name": "file" })?;
            tx.set_staged("t", "k", "body", staged)?;
            Ok(read_body(&tx.get("t", "k")?))
        });
        assert!(written.unwrap().value == body);

        node.crash();
        apply_new(&replica, &read_transactions(&node).split_off(read_transactions(&replica).len()));
        for store in [&node, &replica] {
            let record = store.get("t", "k").unwrap();
            assert!(record.fields() == Some(fields! { "name": "file", "body": &body }.as_ref()));
            assert!(read_body(&record) == body);
            assert_eq!(record.open_field("body").unwrap().size_bytes(), size_bytes as u64);
        }
    }
    assert_eq!(list_value_files(&node).len(), 3);
}

fn other_values_are_read_as_json_text(engine: Engine) {
    let node = open(engine);
    let text = "x".repeat(THRESHOLD_BYTES);
    node.write(|tx| tx.put("t", "k", fields! { "count": -3, "text": &text })).unwrap();
    let record = node.get("t", "k").unwrap();
    for (field, expected) in [("count", "-3".into()), ("text", format!("{text:?}"))] {
        let reader = record.open_field(field).unwrap();
        assert!(reader.is_json());
        assert_eq!(io::read_to_string(reader).unwrap(), expected);
    }
    assert!(record.open_field("other").is_none());
    assert!(record.field_names().eq(["count", "text"]));
}

struct FailingReader;

impl Read for FailingReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::ConnectionReset.into())
    }
}

fn a_stream_past_a_limit_or_with_an_error_leaves_nothing(engine: Engine) {
    let limits = Limits { value_bytes: 1 << 20, transaction_bytes: 2 << 20 };
    let node = engine.open_with(move |builder| configure(builder).limits(limits));
    assert_no_change(&node, || {
        assert_fails!(node.stage_value(io::repeat(1)), Error::Invalid(Invalid::TooLong { .. }));
        let interrupted = io::repeat(1).take(1 << 19).chain(FailingReader);
        assert_fails!(node.stage_value(interrupted), Error::Io(_));

        let stage = || node.stage_value(io::repeat(1).take(1 << 20)).unwrap();
        let values = [("a", stage()), ("b", stage())];
        let written = node.write(|tx| {
            values.into_iter().try_for_each(|(field, value)| tx.set_staged("t", "k", field, value))
        });
        assert_fails!(written, Error::Invalid(Invalid::TooLong { what: "transaction", .. }));
        let value = stage();
        assert_fails!(node.write(|tx| tx.set_staged("t", "", "a", value)), Error::Invalid(_));
    });
    assert_eq!(list_value_files(&node).len(), 0);
}

fn a_reference_is_accepted_from_no_other_source(engine: Engine) {
    let node = open(engine);
    let other = open(engine);
    let foreign = other.stage_value(generate_value(1).as_slice()).unwrap();
    assert_fails!(
        node.write(|tx| tx.set_staged("t", "k", "body", foreign)),
        Error::Mismatch { .. }
    );

    let staged = node.stage_value(generate_value(1).as_slice()).unwrap();
    let written = node.write(|tx| {
        tx.set_staged("t", "k", "body", staged)?;
        let Some(Op::Patch(patch)) = tx.writes().next().map(|write| write.op) else { panic!() };
        let patch = applyonce::Patch::from(patch);
        assert_fails!(tx.patch("t", "copy", &patch), Error::Invalid(_));
        Ok(patch)
    });
    let copy = Transaction::new("writer", 1).patch("t", "copy", written.unwrap().value);
    assert_fails!(node.apply(copy), Error::Invalid(_));
}

fn read_status_kib(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim().strip_suffix(" kB").unwrap().parse().unwrap()
}

fn stream_in_and_out(store: &Store, replica: &Store, size_bytes: u64) {
    let staged = store.stage_value(io::repeat(7).take(size_bytes)).unwrap();
    store.write(|tx| tx.set_staged("t", "k", "body", staged)).unwrap();
    store.checkpoint().unwrap();
    let directory = create_temp_directory();
    let path = directory.path().join("snapshot");
    store.snapshot("test", fs::File::create(&path).unwrap()).unwrap();
    replica.install(fs::File::open(&path).unwrap(), applyonce::InstallMode::Replace).unwrap();
    let mut reader = replica.get("t", "k").unwrap().open_field("body").unwrap();
    assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), size_bytes);
    assert!(store.verify().unwrap().is_consistent());
}

/// The peak is measured per process, so the test runs itself again in a child.
fn streaming_64_mib_in_and_out_takes_little_memory(engine: Engine) {
    const CHILD_VARIABLE: &str = "APPLYONCE_MEASURE_MEMORY";
    if env::var_os(CHILD_VARIABLE).is_none() {
        let mut command = std::process::Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        let output = command.env(CHILD_VARIABLE, "1").output().unwrap();
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        println!("{printed}");
        assert!(output.status.success() && printed.contains("1 passed"));
        return;
    }
    let store = engine.open();
    let replica = engine.open();
    // This maps the code and the buffers, which are independent of the value's size.
    stream_in_and_out(&store, &replica, 1);
    let initial_kib = read_status_kib("VmHWM:");
    stream_in_and_out(&store, &replica, 64 << 20);
    let added_kib = read_status_kib("VmHWM:") - initial_kib;
    println!("streaming 64 MiB raised the peak by {added_kib} KiB");
    assert!(added_kib < 8 << 10);
}
