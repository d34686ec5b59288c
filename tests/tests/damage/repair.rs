//! Planning and applying the repair of a damaged log.

use std::fs;

use applyonce::index::Index;
use applyonce::integration::FencedRange;
use applyonce::{Error, Loss, Position, TableOptions, Transaction, Version, fields};
use applyonce_tests::{
    ChangeCopy, Engine, assert_fails, get_integer, index, on_each_engine, read_transactions,
};

use crate::store_fixture::{
    CHECKPOINTED, HEADER_BYTES, StoreFixture, assert_verifies, build_transactions, configure,
    edit_file, erase_first_headers, erase_sector_copies, find_transaction, flip_bits, read_files,
    repair,
};

on_each_engine!(
    an_intact_log_is_not_modified,
    a_torn_last_write_is_no_damage,
    a_plan_lists_the_losses_and_changes_no_file,
    a_loss_below_the_checkpoint_drops_only_history,
    a_missing_segment_loses_only_its_entries,
    a_log_that_ends_before_the_checkpoint_continues_after_it,
    a_zeroed_segment_start_loses_only_the_first_frame,
    a_frame_embedded_in_a_payload_is_not_recovered,
    rows_derived_from_a_lost_transaction_are_reverted,
    an_index_is_rebuilt_after_a_lost_transaction,
    a_lost_transaction_invalidates_change_positions,
    an_oversized_gap_is_rejected,
    a_wrong_engine_number_in_the_manifest_wipes_nothing,
);

fn list_lost_log_keys(loss: &Loss) -> Vec<u64> {
    loss.transactions.iter().flat_map(|(_, keys)| keys.start().0..=keys.end().0).collect()
}

fn an_intact_log_is_not_modified(engine: Engine) {
    let fixture = StoreFixture::killed(engine);
    let before = read_files(&fixture.node.path().join("log"));
    assert_eq!(repair(&fixture.node).losses, []);
    assert_eq!(read_files(&fixture.node.path().join("log")), before);

    let _open = fixture.open();
    assert_fails!(fixture.node.builder().plan_repair(|_| {}), Error::InUse(_));
}

fn a_torn_last_write_is_no_damage(engine: Engine) {
    let fixture = StoreFixture::killed(engine);
    let (segment, offset) = fixture.locate_transaction(8);
    edit_file(&segment, |bytes| bytes.truncate(offset + 3));
    let (plan, lost) = fixture.repair_and_redeliver();
    assert_eq!((plan.losses, lost), (vec![], vec![8]));
}

fn a_plan_lists_the_losses_and_changes_no_file(engine: Engine) {
    let original = StoreFixture::killed(engine);
    let reference = original.copy();
    let positions: Vec<_> =
        reference.open().unwrap().read_log().map(|logged| logged.unwrap().position).collect();
    let fixture = original.copy();
    let offset = fixture.locate_transaction(5).1;
    let segment = fixture.corrupt_transaction(5);
    let before = read_files(&fixture.node.path().join("log"));
    let plan = fixture.plan();
    assert_eq!(read_files(&fixture.node.path().join("log")), before);
    assert!(fixture.open().is_none());

    let [loss] = &plan.losses[..] else { panic!("{plan:?}") };
    assert_eq!((&loss.file, loss.bytes.start), (&segment, (offset - HEADER_BYTES - 4) as u64));
    assert_eq!(
        (loss.positions.clone(), list_lost_log_keys(loss)),
        (positions[4]..positions[5], vec![5])
    );
    assert_eq!((plan.effects_lost_from, plan.later_transactions), (Some(positions[4]), 3));
    assert_eq!(Vec::from_iter(plan.rebuilt_hooks.clone()), [index::NAME.into()]);

    assert_eq!(fixture.repair_and_redeliver(), (plan, vec![5]));
    assert_eq!(fixture.plan().losses, []);
    // A repair that loses effects renumbers the log, as a restore does.
    let store = fixture.open().unwrap();
    assert_fails!(store.read_log_from(positions[5]).recv(), Error::NeedsSnapshot { .. });
    let complete_from = store.status().unwrap().complete_from;
    let kept = store.read_log_from(complete_from).next().unwrap().unwrap();
    assert_eq!((kept.position, &kept.transaction), (complete_from, &build_transactions()[5]));
}

fn a_loss_below_the_checkpoint_drops_only_history(engine: Engine) {
    let fixture = StoreFixture::killed(engine);
    fixture.corrupt_transaction(2);
    let (plan, lost) = fixture.repair_and_redeliver();
    assert_eq!((plan.effects_lost_from, plan.rebuilt_hooks.len(), lost), (None, 0, vec![]));

    let store = fixture.open().unwrap();
    let gap = &plan.losses[0].positions;
    assert_fails!(store.read_log_from(gap.start).next().unwrap(), Error::NeedsSnapshot { .. });
    assert_eq!(store.read_log_from(gap.end).map(Result::unwrap).count(), 6);
    assert_eq!((read_transactions(&store).len(), store.restores().unwrap()), (7, 0));
}

fn a_missing_segment_loses_only_its_entries(engine: Engine) {
    let original = StoreFixture::killed(engine);
    let segments = original.node.log_files("log").len();
    for (number, with_index) in (0..segments).flat_map(|number| [(number, false), (number, true)]) {
        let fixture = original.copy();
        let segment = fixture.node.log_files("log").remove(number);
        let held = fixture.list_log_keys_in(&segment);
        fs::remove_file(&segment).unwrap();
        let is_last = number == segments - 1;
        if with_index && !is_last {
            fs::remove_file(segment.with_extension("index")).unwrap();
        }

        let (plan, lost) = fixture.repair_and_redeliver();
        let unsaved = Vec::from_iter(held.iter().copied().filter(|key| *key > CHECKPOINTED as u64));
        assert_eq!(lost, unsaved, "{plan:?}");
        // A missing first segment below the checkpoint is indistinguishable from a pruned one.
        assert_eq!(plan.losses.len(), usize::from(number > 0 || !unsaved.is_empty()));
        for loss in &plan.losses {
            assert_eq!(loss.is_open_ended, is_last);
            assert_eq!(
                list_lost_log_keys(loss),
                if with_index || is_last { &[][..] } else { &held }
            );
        }
    }

    // Removes all segments but the last, and then the whole directory.
    let fixture = original.copy();
    let older = &fixture.node.log_files("log")[..segments - 1];
    let kept = fixture.list_log_keys_in(&fixture.node.log_files("log")[segments - 1]);
    older.iter().for_each(|segment| fs::remove_file(segment).unwrap());
    assert_eq!(fixture.repair_and_redeliver().1, Vec::from_iter(4..kept[0]));
    fs::remove_dir_all(original.node.path().join("log")).unwrap();
    assert_eq!(original.repair_and_redeliver().1, [4, 5, 6, 7, 8]);
}

fn a_log_that_ends_before_the_checkpoint_continues_after_it(engine: Engine) {
    let fixture = StoreFixture::closed(engine);
    let (segment, offset) = fixture.locate_transaction(8);
    edit_file(&segment, |bytes| bytes.truncate(offset));
    assert!(fixture.open().is_none());
    let (plan, lost) = fixture.repair_and_redeliver();
    assert_eq!((plan.rebuilt_hooks.len(), lost), (0, vec![]));

    let store = fixture.open().unwrap();
    let written = store.write(|draft| draft.add("t", "sum", "n", 1)).unwrap();
    assert!(written.commit.unwrap().position > plan.checkpoint);
    let mut feed = store.read_log_from(plan.checkpoint.next());
    assert_fails!(feed.next().unwrap(), Error::NeedsSnapshot { .. });
}

fn a_zeroed_segment_start_loses_only_the_first_frame(engine: Engine) {
    let original = StoreFixture::killed(engine);
    let mut frames_saved = 0;
    for (number, with_index) in
        (0..original.node.log_files("log").len()).zip([true, false].repeat(4))
    {
        let fixture = original.copy();
        let segment = fixture.node.log_files("log").remove(number);
        let held = fixture.list_log_keys_in(&segment);
        erase_first_headers(&segment);
        if with_index {
            let _ = fs::remove_file(segment.with_extension("index"));
        }
        let lost = fixture.repair_and_redeliver().1;
        assert!(lost.is_empty() || lost == held[..1], "{lost:?} of {held:?}");
        frames_saved += held.iter().skip(1).filter(|key| **key > CHECKPOINTED as u64).count();
    }
    assert!(frames_saved > 0);
}

fn a_frame_embedded_in_a_payload_is_not_recovered(engine: Engine) {
    let other = engine.open();
    for log_key in 1..=3 {
        other.apply(Transaction::new("forged", log_key).add("t", "k", "n", 1)).unwrap();
    }
    let frames = fs::read(&other.log_files("log")[0]).unwrap();
    let embedding_transaction =
        Transaction::new("a", 1).put("t", "file", fields! { "bytes": frames });
    let later = Transaction::new("a", 2).delete("t", "k");
    let node = engine.open();
    node.apply(&embedding_transaction).unwrap();
    node.apply(&later).unwrap();

    let mut node = node.copy();
    erase_first_headers(&node.log_files("log")[0]);
    repair(&node);
    node.reopen();
    assert_eq!(read_transactions(&node), [later]);
}

fn rows_derived_from_a_lost_transaction_are_reverted(engine: Engine) {
    let add = |log_key| Transaction::new("a", log_key).add("t", "sum", "n", 1);
    let lost = add(2).forget("t", "first", "r", "b");
    let node = engine.open_with(configure);
    node.apply(add(1)).unwrap();
    node.advance_horizon(Version(1)).unwrap();
    node.apply(&lost).unwrap();
    node.apply(add(3)).unwrap();
    // Collection logs the complete record, with the lost add in its sum.
    node.advance_horizon(Version(3)).unwrap();
    node.maintain().unwrap();
    node.backup("before", std::io::sink()).unwrap();
    node.save_cursor("reader", Position(3)).unwrap();
    node.set_node_state("layer", &[(b"k".into(), Some(b"v".into()))]).unwrap();
    node.write(|draft| draft.set_metadata("term", Some(b"7"))).unwrap();
    let shard = "s".into();
    let table = "fenced".into();
    node.set_fenced(vec![FencedRange { shard, table, prefix: Vec::new(), host: None }]).unwrap();

    let mut node = node.copy();
    let (segment, offset) = find_transaction(&node, &lost);
    flip_bits(&segment, offset, 1);
    erase_sector_copies(&segment);
    assert!(repair(&node).later_entries_revised >= 3);
    node.reopen();
    assert_verifies(&node);
    assert_eq!(get_integer(node.get("t", "sum"), "n"), Some(2));
    let horizon = node.status().unwrap().horizon;
    assert_eq!((horizon.promised, horizon.effective), (Some(Version(3)), Some(Version(1))));
    let third_position = Position(node.status().unwrap().first_position.0 + 2);
    assert_eq!(node.resume_cursor("reader").unwrap().unwrap().position(), third_position);
    assert_eq!(node.node_state("layer", b"k").unwrap().unwrap(), b"v");
    assert_eq!(node.view().metadata("term").unwrap().unwrap(), b"7");
    assert_fails!(node.write(|draft| draft.delete("fenced", "k")), Error::Fenced { .. });
    assert_eq!(node.restores().unwrap(), 1);

    // This forget reuses the number of the lost one, and the backup is older than both.
    node.write(|draft| draft.forget("t", "second", "r", "b")).unwrap();
    let certificate = node.view().certificate("t", "second").unwrap().unwrap();
    assert_eq!(certificate.earlier_copies[0].label, "before");

    assert!(node.apply(&lost).unwrap().is_applied());
    assert_eq!(get_integer(node.get("t", "sum"), "n"), Some(3));
    index::assert_matches_records(&node);
}

fn an_index_is_rebuilt_after_a_lost_transaction(engine: Engine) {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    node.create_index(Index::new("by_v", "t", ["v"])).unwrap();
    let add = |log_key, amount: i64| Transaction::new("a", log_key).add("t", "k", "v", amount);
    let transactions = [add(1, 1), add(2, 10), add(3, 100)];
    for transaction in &transactions {
        node.apply(transaction).unwrap();
    }
    let mut node = node.copy();
    let (segment, offset) = find_transaction(&node, &transactions[1]);
    flip_bits(&segment, offset, 0xFF);
    erase_sector_copies(&segment);
    repair(&node);

    node.reopen();
    assert_eq!(node.view().index("by_v").unwrap().equal(101).count(), 1);
    assert_verifies(&node);
}

fn a_lost_transaction_invalidates_change_positions(engine: Engine) {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    node.set_table_options("t", TableOptions::new().capture_changes()).unwrap();
    let add = |log_key, amount: i64| Transaction::new("a", log_key).add("t", "k", "v", amount);
    let transactions = [add(1, 1), add(2, 10), add(3, 100)];
    let mut positions = Vec::new();
    for transaction in &transactions {
        positions.push(node.changes().subscribe().unwrap().position());
        node.apply(transaction).unwrap();
    }
    let mut node = node.copy();
    let (segment, offset) = find_transaction(&node, &transactions[1]);
    flip_bits(&segment, offset, 0xFF);
    erase_sector_copies(&segment);
    repair(&node);

    node.reopen();
    let mut copy = ChangeCopy::new(&node);
    assert!(node.apply(&transactions[1]).unwrap().is_applied());
    for position in positions {
        assert_fails!(node.changes().read_from(position), Error::ChangesUnavailable { .. });
    }
    copy.assert_matches(&node);
    assert_verifies(&node);
}

fn an_oversized_gap_is_rejected(engine: Engine) {
    let fixture = StoreFixture::closed(engine);
    fs::write(fixture.node.path().join(format!("log/{:020}.log", u64::MAX)), "not a segment")
        .unwrap();
    let error = assert_fails!(fixture.node.builder().plan_repair(|_| {}), Error::Log(_));
    assert!(error.to_string().contains("too many to fill"), "{error}");
}

fn a_wrong_engine_number_in_the_manifest_wipes_nothing(engine: Engine) {
    let fixture = StoreFixture::closed(engine);
    let manifest = fixture.node.path().join("store.json");
    let text = fs::read_to_string(&manifest).unwrap();
    for number in ["0", "2"] {
        fs::write(&manifest, text.replace("folder\": 1", &format!("folder\": {number}"))).unwrap();
        let before = read_files(fixture.node.path());
        assert_fails!(fixture.node.builder().open(), Error::NotAStore { .. });
        assert!(read_files(fixture.node.path()) == before);
    }
}
