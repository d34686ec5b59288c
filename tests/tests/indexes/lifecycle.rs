//! Indexes match their records after every operation that changes records.

use applyonce::{InstallMode, Markers, Receipts, Store, Transaction, Version};
use applyonce_tests::transactions::{forget, put, puts};
use applyonce_tests::{
    Engine, apply_new, create_temp_directory, declared_indexes, get_seeds, on_each_engine,
    set_tiny_sizes, stream,
};
use fastrand::Rng;

use crate::{BY_V, assert_consistent, define_index, list_keys, open_with_index};

on_each_engine!(
    indexes_follow_random_streams_crashes_and_installs,
    an_oversized_truncate_empties_the_index,
    an_import_is_indexed_and_never_refused,
    a_restore_keeps_the_index_and_applies_newer_markers,
);

fn indexes_follow_random_streams_crashes_and_installs(engine: Engine) {
    for seed in get_seeds(engine, 20, 2) {
        let mut rng = Rng::with_seed(seed);
        let stream = stream::generate(&mut rng, "t", 60);
        let mut node = engine.open_with(|builder| {
            declared_indexes::install(set_tiny_sizes(builder), "t").manual_maintenance()
        });
        let peer = engine.open();
        for transaction in stream::deliveries(&mut rng, &stream) {
            if rng.bool() { &node } else { &peer }.apply(transaction).unwrap();
            declared_indexes::assert_matches_records(&node);
        }
        node.crash();
        assert_consistent(&node);
        let mut snapshot = Vec::new();
        peer.snapshot("peer", &mut snapshot).unwrap();
        node.install(&*snapshot, InstallMode::Merge).unwrap();
        assert_consistent(&node);
        node.advance_horizon(Version(rng.u64(..40))).unwrap();
        node.compact().unwrap();
        assert_consistent(&node);
        node.install(&*snapshot, InstallMode::Replace).unwrap();
        assert_consistent(&node);
    }
}

fn an_oversized_truncate_empties_the_index(engine: Engine) {
    let mut node = engine.open_with(|builder| set_tiny_sizes(builder).index(define_index()));
    apply_new(&node, &puts(1..=100));
    apply_new(&node, &[Transaction::new("b", 98).truncate("t")]);
    node.crash();
    assert_eq!(list_keys(node.view().index(BY_V).unwrap()), ["000099", "000100"]);
    assert_consistent(&node);
}

fn an_import_is_indexed_and_never_refused(engine: Engine) {
    let mut node = open_with_index(engine, define_index().unique());
    let mut import = node.import("load").unwrap();
    for key in ["x", "y"] {
        import.add(&put("a", 1, key, 7)).unwrap();
    }
    import.finish(&Receipts::default()).unwrap();
    node.crash();
    assert_eq!(list_keys(node.view().index(BY_V).unwrap().equal(7)), ["x", "y"]);
    assert_consistent(&node);
}

fn a_restore_keeps_the_index_and_applies_newer_markers(engine: Engine) {
    let node = open_with_index(engine, define_index());
    apply_new(&node, &puts(1..=2000));
    let mut backup = Vec::new();
    node.backup("test", &mut backup).unwrap();
    apply_new(&node, &[forget("b", 5000, "000001")]);
    let mut markers = Vec::new();
    node.export_markers(&mut markers).unwrap();

    let mut markers = markers.as_slice();
    for (markers, first_key) in
        [(Markers::Waived, "000001"), (Markers::From(&mut markers), "000002")]
    {
        let directory = create_temp_directory();
        let builder = Store::builder(&directory).manual_maintenance();
        let restored = builder.restore(&*backup, markers).unwrap();
        assert_eq!(list_keys(restored.view().index(BY_V).unwrap().take(1)), [first_key]);
        assert_consistent(&restored);
    }
}
