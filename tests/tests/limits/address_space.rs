//! Under `ulimit -v`, a store works for as long as its data fits, and stays readable afterwards.

use applyonce::engine::Driver;
use applyonce::{Lmdb, Transaction, fields};
use applyonce_tests::{Engine, apply_new, get_integer, on_each_engine, read_records};

use crate::child::{read_memory_bytes, run_in_child, run_with_faults};
use crate::write_fault::Fault;
use crate::{MIB, create_batch};

const LIMIT_TO_1_GIB: &str = "ulimit -v 1048576";

on_each_engine!(a_small_store_works_in_1_gib);

fn a_small_store_works_in_1_gib(engine: Engine) {
    run_in_child(LIMIT_TO_1_GIB, |directory| {
        let store = engine.builder(directory).open().unwrap();
        for count in 1..=12 {
            let transaction = Transaction::new("a", count).add("t", "counter", "n", 1);
            apply_new(&store, &[transaction.put("t", count.to_string(), fields! { "n": 1 })]);
            store.checkpoint().unwrap();
        }
        // A purge has two engines open.
        apply_new(&store, &[Transaction::new("a", 13).forget("t", "1", "request-1", "consent")]);
        store.purge().unwrap();
        store.close().unwrap();
        let store = engine.builder(directory).open().unwrap();
        assert_eq!(get_integer(store.get("t", "counter"), "n"), Some(12));
        assert_eq!(read_records(&store).len(), 12);
        eprintln!("peak address space: {} MiB", read_memory_bytes("VmPeak") / MIB);
    });
}

#[test]
fn lmdb_stays_readable_and_writable_when_its_map_cannot_grow() {
    run_in_child(LIMIT_TO_1_GIB, |directory| {
        let batch_for = |index: u8| create_batch(&[index], &vec![index; 8 * MIB]);
        // An initial map that does not fit is reduced.
        let mut engine = Lmdb::default().initial_map_bytes(1 << 40).open(directory).unwrap();
        engine.write(&batch_for(0)).unwrap();
        let first_snapshot = engine.snapshot().unwrap();
        // Reserved and never touched, so that the test writes less data.
        let reserved = std::hint::black_box(Vec::<u8>::with_capacity(
            1024 * MIB - read_memory_bytes("VmSize") - 200 * MIB,
        ));
        let (failed_index, error) = (1..128)
            .find_map(|index| Some((index, engine.write(&batch_for(index)).err()?)))
            .unwrap();
        assert!(failed_index >= 12, "only {failed_index} values of 8 MiB fitted into 200 MiB");
        let message = error.to_string();
        assert!(message.contains("ulimit -v"), "{message}");
        assert!(message.contains(directory.to_str().unwrap()), "{message}");

        assert!(first_snapshot.get(&[0]).unwrap().unwrap() == vec![0; 8 * MIB]);
        assert_eq!(first_snapshot.get(&[1]).unwrap(), None);
        drop(reserved);
        engine.write(&batch_for(failed_index)).unwrap();
        let value = engine.snapshot().unwrap().get(&[failed_index]).unwrap().unwrap();
        assert!(value == vec![failed_index; 8 * MIB]);
    });
}

/// The rest of the process needs address space too, for example for the second engine of a purge.
#[test]
fn lmdb_does_not_map_scarce_address_space_in_advance() {
    run_in_child(LIMIT_TO_1_GIB, |directory| {
        let initial_bytes = read_memory_bytes("VmSize");
        let mut engine = Lmdb::default().open(directory).unwrap();
        for index in 0..32 {
            engine.write(&create_batch(&[index], &vec![index; 8 * MIB])).unwrap();
        }
        let growth_mib = (read_memory_bytes("VmSize") - initial_bytes) / MIB;
        assert!(growth_mib < 400, "256 MiB of rows took {growth_mib} MiB of address space");
    });
}

#[test]
fn lmdb_maps_its_file_again_after_a_failed_resize() {
    run_with_faults(|directory, injector| {
        let mut engine = Lmdb::default().initial_map_bytes(MIB).open(directory).unwrap();
        engine.write(&create_batch(b"small", b"1")).unwrap();
        let snapshot = engine.snapshot().unwrap();
        let large_batch = create_batch(b"large", &vec![7; 4 * MIB]);
        injector.inject_once(Fault { call: "map", path_part: "data.mdb", errno: 12 });
        assert!(engine.write(&large_batch).is_err());
        assert_eq!(injector.get_hit_count(), 1);
        assert_eq!(snapshot.get(b"small").unwrap().unwrap(), b"1");
        engine.write(&large_batch).unwrap();
        assert_eq!(snapshot.get(b"large").unwrap(), None);
        assert_eq!(engine.snapshot().unwrap().get(b"large").unwrap().unwrap().len(), 4 * MIB);
    });
}
