//! Eviction by a byte budget.

use applyonce::index::Index;
use applyonce::residency::CacheStatus;
use applyonce::{Fields, InstallMode, Markers, State, Store, TableOptions, Transaction, fields};
use applyonce_tests::{
    Engine, TestStore, apply_new, create_temp_directory, index, on_each_engine, wait_until,
};

on_each_engine!(
    the_least_recently_used_records_are_evicted,
    the_order_and_the_usage_survive_a_crash,
    fills_count_and_are_evicted_from_any_table,
    a_fetched_body_counts_as_the_latest_use,
    a_new_budget_applies_to_existing_records,
    removing_a_budget_removes_its_rows,
    removed_records_free_their_budget,
    an_installed_snapshot_is_evicted_down_to_the_budget,
    a_restored_store_keeps_its_budget_and_order,
    a_hook_that_fails_on_one_eviction_blocks_no_other,
    many_read_records_all_outlast_an_unread_one,
);

/// Room for ten records of `build_fields`.
fn get_budget(engine: Engine) -> u64 {
    let store = open_cache(engine, Some(u64::MAX));
    put_records(&store, 0..1);
    get_usage(&store).used_bytes * 21 / 2
}

fn build_options(budget_bytes: Option<u64>) -> TableOptions {
    TableOptions::new().cache().stub_fields(["name"]).set_budget_bytes(budget_bytes)
}

fn open_cache(engine: Engine, budget_bytes: Option<u64>) -> TestStore {
    let store = engine.open_with(|builder| index::install(builder.manual_maintenance()));
    store.set_table_options("t", build_options(budget_bytes)).unwrap();
    store
}

fn format_key(number: u64) -> String {
    format!("{number:05}")
}

fn build_fields() -> Fields {
    fields! { "name": "ada", "text": "x".repeat(500) }
}

fn build_put(number: u64) -> Transaction {
    Transaction::new("x", number + 1).put("t", format_key(number), build_fields())
}

fn put_records(store: &Store, numbers: std::ops::Range<u64>) {
    apply_new(store, &Vec::from_iter(numbers.map(build_put)));
}

fn get_usage(store: &Store) -> CacheStatus {
    store.status().unwrap().caches.remove(0)
}

/// The records with a body or a fill. It scans, which does not count as a use.
fn list_cached(store: &Store) -> Vec<u64> {
    let records = store.view().scan("t").map(Result::unwrap);
    let cached =
        records.filter(|record| record.field("text").is_some() || record.filled().is_some());
    cached.map(|record| str::from_utf8(record.key()).unwrap().parse().unwrap()).collect()
}

fn the_least_recently_used_records_are_evicted(engine: Engine) {
    let store = open_cache(engine, Some(get_budget(engine)));
    store.create_index(Index::new("names", "t", ["name"])).unwrap();
    put_records(&store, 0..10);
    assert_eq!(list_cached(&store), Vec::from_iter(0..10));

    store.get("t", format_key(2)).unwrap();
    store.view().get("t", format_key(1)).unwrap();
    store.write(|tx| tx.get("t", format_key(0)).map(drop)).unwrap();
    apply_new(&store, &[Transaction::new("y", 99).put("t", format_key(3), build_fields())]);
    put_records(&store, 10..16);
    assert_eq!(list_cached(&store), [0, 1, 2, 3, 10, 11, 12, 13, 14, 15]);
    put_records(&store, 16..18);
    assert_eq!(list_cached(&store), [0, 3, 10, 11, 12, 13, 14, 15, 16, 17]);

    let stub = store.get("t", format_key(2)).unwrap();
    assert_eq!((stub.state(), stub.field("name")), (State::Stub, Some("ada".into())));
    assert_eq!(store.view().index("names").unwrap().count(), 18);
    assert_eq!(get_usage(&store).record_count, 10);
    index::assert_matches_records(&store);
    assert_eq!(store.verify().unwrap().problems, []);
}

fn the_order_and_the_usage_survive_a_crash(engine: Engine) {
    let mut store = open_cache(engine, Some(get_budget(engine)));
    apply_new(&store, &Vec::from_iter((10..30).rev().map(build_put)));
    let usage = get_usage(&store);
    store.crash();
    assert_eq!(get_usage(&store), usage);
    store.get("t", format_key(19)).unwrap();
    put_records(&store, 30..33);
    store.reopen();
    put_records(&store, 33..35);
    assert_eq!(list_cached(&store), [10, 11, 12, 13, 19, 30, 31, 32, 33, 34]);
    index::assert_matches_records(&store);
    assert_eq!(store.verify().unwrap().problems, []);
}

fn fills_count_and_are_evicted_from_any_table(engine: Engine) {
    let options = TableOptions::new().budget_bytes(get_budget(engine));
    let store = engine.open_with(move |builder| builder.table("t", options.clone()));
    put_records(&store, 0..20);
    assert_eq!(get_usage(&store).used_bytes, 0);
    for number in 20..40 {
        let key = format_key(number);
        apply_new(&store, &[Transaction::new("x", number + 1).invalidate("t", &key, fields! {})]);
        assert!(store.fill(&store.get("t", &key).unwrap(), &build_fields()).unwrap());
    }
    assert_eq!(list_cached(&store), Vec::from_iter((0..20).chain(30..40)));
}

fn a_fetched_body_counts_as_the_latest_use(engine: Engine) {
    let [store, holder] = [Some(get_budget(engine)), None].map(|budget| open_cache(engine, budget));
    put_records(&store, 0..11);
    put_records(&holder, 0..11);
    let schema = store.view().merge_schema().unwrap();
    schema.check_matches(&holder.view().merge_schema().unwrap()).unwrap();

    let request = store.view().request_body("t", format_key(0)).unwrap();
    assert!(store.install_body(&holder.view().export_body(&request).unwrap().unwrap()).unwrap());
    assert_eq!(list_cached(&store), [0, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
    index::assert_matches_records(&store);
}

fn a_new_budget_applies_to_existing_records(engine: Engine) {
    let mut store = open_cache(engine, None);
    put_records(&store, 0..1500);
    store.set_table_options("t", build_options(Some(get_budget(engine)))).unwrap();
    assert!(get_usage(&store).is_counting);
    store.reopen_with(index::install);
    wait_until("maintenance has evicted the excess", || list_cached(&store).len() == 10);
    assert!(!get_usage(&store).is_counting);

    store.set_table_options("t", build_options(Some(0))).unwrap();
    wait_until("maintenance has evicted everything", || list_cached(&store).is_empty());
    index::assert_matches_records(&store);
}

fn removing_a_budget_removes_its_rows(engine: Engine) {
    let budget = Some(get_budget(engine));
    let store = open_cache(engine, budget);
    put_records(&store, 0..10);
    store.set_table_options("t", build_options(None)).unwrap();
    put_records(&store, 10..20);
    store.maintain().unwrap();
    assert_eq!(list_cached(&store).len(), 20);
    assert_eq!(store.status().unwrap().caches, []);

    store.set_table_options("t", build_options(budget)).unwrap();
    assert_eq!(get_usage(&store).record_count, 0);
    store.maintain().unwrap();
    assert_eq!(list_cached(&store).len(), 10);
    assert_eq!(store.verify().unwrap().problems, []);
}

fn removed_records_free_their_budget(engine: Engine) {
    let store = open_cache(engine, Some(get_budget(engine)));
    put_records(&store, 0..10);
    apply_new(&store, &[Transaction::new("y", 20).delete("t", format_key(9))]);
    assert!(store.evict(&store.get("t", format_key(8)).unwrap()).unwrap());
    assert_eq!(get_usage(&store).record_count, 8);
    apply_new(&store, &[Transaction::new("y", 21).truncate("t")]);
    assert_eq!(get_usage(&store).used_bytes, 0);
    assert_eq!(store.verify().unwrap().problems, []);
}

fn an_installed_snapshot_is_evicted_down_to_the_budget(engine: Engine) {
    let source = open_cache(engine, None);
    put_records(&source, 0..50);
    let mut snapshot = Vec::new();
    source.snapshot("test", &mut snapshot).unwrap();

    let options = build_options(Some(get_budget(engine)));
    let store =
        engine.open_with(move |builder| builder.manual_maintenance().table("t", options.clone()));
    store.install(snapshot.as_slice(), InstallMode::Replace).unwrap();
    assert_eq!(list_cached(&store), Vec::from_iter(40..50));
    assert_eq!(store.verify().unwrap().problems, []);
}

/// A backup has no fills, so their usage rows are outdated afterwards.
fn a_restored_store_keeps_its_budget_and_order(engine: Engine) {
    let store = engine.open();
    store.set_table_options("t", build_options(Some(get_budget(engine)))).unwrap();
    put_records(&store, 0..11);
    assert!(store.fill(&store.get("t", format_key(0)).unwrap(), &build_fields()).unwrap());
    let mut backup = Vec::new();
    store.backup("test", &mut backup).unwrap();

    let directory = create_temp_directory();
    let builder = engine.builder(&directory.path().join("store"));
    let restored = builder.restore(backup.as_slice(), Markers::Waived).unwrap();
    put_records(&restored, 11..15);
    assert_eq!(list_cached(&restored), Vec::from_iter(6..15));
    put_records(&restored, 15..22);
    assert_eq!(list_cached(&restored), Vec::from_iter(12..22));
    assert_eq!(restored.verify().unwrap().problems, []);
}

fn a_hook_that_fails_on_one_eviction_blocks_no_other(engine: Engine) {
    let options = build_options(Some(get_budget(engine)));
    let store = engine.open_with(move |builder| {
        builder.table("t", options.clone()).hook("failing", 1, |change, _| {
            let is_first = change.new.key() == format_key(0).as_bytes();
            if is_first && change.new.lacks_body() { Err("injected".into()) } else { Ok(()) }
        })
    });
    for number in 0..15 {
        put_records(&store, number..number + 1);
    }
    assert_eq!(list_cached(&store), [0, 6, 7, 8, 9, 10, 11, 12, 13, 14]);
}

/// One commit requeues a bounded number of records, and must not evict a read one at that bound.
fn many_read_records_all_outlast_an_unread_one(engine: Engine) {
    let store = open_cache(engine, Some(u64::MAX));
    put_records(&store, 0..1300);
    let used_bytes = get_usage(&store).used_bytes;
    store.set_table_options("t", build_options(Some(used_bytes + 100))).unwrap();
    for number in 0..1299 {
        store.get("t", format_key(number)).unwrap();
    }
    put_records(&store, 1300..1301);
    store.maintain().unwrap();
    let cached = list_cached(&store);
    let evicted = (0..1301).find(|number| !cached.contains(number)).unwrap();
    assert_eq!((cached.len(), evicted), (1300, 1299));
}
