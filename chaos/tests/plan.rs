//! Validation of a plan. The campaigns against real nodes are in `cli/tests/cli/chaos.rs`.

use std::time::Duration;

use applyonce_chaos::{Fault, Plan, run_campaign};
use applyonce_server::config::Engine;

#[test]
fn run_campaign_rejects_each_field_that_is_out_of_range() {
    let directory = tempfile::tempdir().unwrap();
    let faults = [Fault::PartitionMinority];
    let cases: [(&[Fault], u32, usize, &str); 6] = [
        (&[], 1, 3, "faults is empty"),
        (&faults, 0, 3, "cycles_per_fault is 0"),
        (&faults, 1, 2, "node_count is 2"),
        (&faults, 1, 8, "node_count is 8"),
        // A valid plan proceeds until it spawns `program`.
        (&faults, 1, 3, "missing-program"),
        (&faults, 1, 7, "missing-program"),
    ];
    for (faults, cycles_per_fault, node_count, expected) in cases {
        let plan = Plan {
            faults: faults.to_vec(),
            cycles_per_fault,
            node_count,
            engine: Engine::Lmdb,
            is_privileged: false,
            output_directory: None,
            timeout: Duration::from_secs(1),
            program: directory.path().join("missing-program"),
            node_program: None,
            seed: 0,
        };
        let message = run_campaign(&plan, &|_| {}).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
