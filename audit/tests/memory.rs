//! The log's peak memory. This is the only test in its binary, because the peak is measured per
//! process.
#![cfg(target_os = "linux")]

use std::sync::Arc;

use applyonce_audit::Position;
use applyonce_audit::fs::Disk;
use applyonce_audit::log::{Entry, LogDirectory, Writer};

const ENTRY_MIB: usize = 64;

fn read_status_mib(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim().strip_suffix(" kB").unwrap().parse::<usize>().unwrap() >> 10
}

#[test]
fn a_large_entry_is_written_without_a_copy_and_an_idle_reader_releases_it() {
    let directory = tempfile::tempdir().unwrap();
    let log_directory = LogDirectory::new(Arc::new(Disk), directory.path().into());
    log_directory.start_segment(Position(1)).unwrap();
    let mut writer = Writer::open(log_directory, Position(0)).unwrap();
    let large = vec![7; ENTRY_MIB << 20];
    let entries = [Entry::Local(b"before"), Entry::Local(&large), Entry::Local(b"after")];

    let initial_mib = read_status_mib("VmRSS:");
    for entry in entries {
        writer.append(entry);
    }
    writer.submit(0).wait().unwrap();
    let write_mib = read_status_mib("VmHWM:").saturating_sub(initial_mib);
    println!("writing {ENTRY_MIB} MiB took {write_mib} MiB");
    assert!(write_mib < ENTRY_MIB / 8, "writing {ENTRY_MIB} MiB took {write_mib} MiB");

    let mut reader = writer.log().read_from(Position(1));
    for expected in entries {
        assert!(reader.read().unwrap().unwrap().1 == expected);
    }
    assert!(reader.read().unwrap().is_none());
    let idle_mib = read_status_mib("VmRSS:").saturating_sub(initial_mib);
    assert!(idle_mib < ENTRY_MIB / 8, "an idle reader holds {idle_mib} MiB");
}
