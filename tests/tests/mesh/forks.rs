//! Stores that hold parts of the branches of a forked origin, without a mesh: any order of
//! deliveries and installs that ends with equal receipts must end with every write applied once.

use applyonce::{Error, InstallMode, Store, Transaction, fields};
use applyonce_tests::model::Model;
use applyonce_tests::{Engine, TestStore, get_seeds, on_each_engine};
use fastrand::Rng;

use crate::cluster::TABLE;
use crate::host::EPOCH;

on_each_engine!(
    equal_receipts_imply_equal_records,
    a_fork_is_found_where_only_superseded_writes_overlap,
    a_forget_on_a_branch_reaches_every_store,
    installs_on_one_branch_add_no_receipt,
);

const ORIGIN: &str = "n1~0000000000000001";
/// The `prev` of the first transaction of an origin with randomized log keys.
const ROOT: u64 = 1 << 52;

/// Returns an empty transaction that follows `prev`. `random` stands for the random bits.
fn create_successor(prev: u64, random: u64) -> Transaction {
    let log_key = (((prev >> 28) + 1) << 28) + random;
    Transaction::new(ORIGIN, log_key).prev(prev).version(EPOCH + random)
}

fn get_log_key(transaction: &Transaction) -> u64 {
    transaction.header().log_key.0
}

fn open_store(engine: Engine, transactions: &[&Transaction]) -> TestStore {
    let store = engine.open();
    for transaction in transactions {
        store.apply(*transaction).unwrap();
    }
    store
}

fn install(target: &Store, source: &Store) {
    let mut snapshot = Vec::new();
    source.snapshot("peer", &mut snapshot).unwrap();
    target.install(&snapshot[..], InstallMode::Merge).unwrap();
}

/// Sends what `target` lacks from the log, or a snapshot if that fails, as a member does.
fn reconcile(target: &Store, source: &Store) {
    let send_missing = || -> applyonce::Result<()> {
        for logged in source.read_missing(&target.view().receipts()?)? {
            target.apply(&logged?.transaction)?;
        }
        Ok(())
    };
    match send_missing() {
        Ok(()) => {}
        Err(Error::IdentityConflict { .. } | Error::NeedsSnapshot { .. }) => {
            install(target, source)
        }
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn assert_converges(stores: &[TestStore], rng: &mut Rng, expected: &[&Transaction]) {
    let read_receipts = |store: &TestStore| store.view().receipts().unwrap();
    let mut round_count = 0;
    while stores.iter().any(|store| read_receipts(store) != read_receipts(&stores[0])) {
        round_count += 1;
        assert!(round_count < 500, "the receipts do not converge");
        reconcile(rng.choice(stores).unwrap(), rng.choice(stores).unwrap());
    }
    let model = Model::of(expected.iter().copied());
    stores.iter().for_each(|store| model.assert_matches(store));
}

fn create_random_tree(rng: &mut Rng) -> Vec<Transaction> {
    let mut random_bits: Vec<u64> = (1..100).collect();
    rng.shuffle(&mut random_bits);
    let mut log_keys = vec![ROOT];
    let mut transactions = Vec::new();
    for &random in &random_bits[..10] {
        let prev = if rng.u8(..4) == 0 { rng.choice(&log_keys) } else { log_keys.last() };
        let empty = create_successor(*prev.unwrap(), random);
        log_keys.push(get_log_key(&empty));
        let key = rng.choice(["ada", "bob"]).unwrap();
        transactions.push(match rng.u8(..10) {
            0..3 => empty.put(TABLE, key, fields! { "n": random as i64 }),
            3 => empty.delete(TABLE, key),
            4 => empty.truncate(TABLE),
            5 => empty.put("other", random.to_string(), fields! { "n": 1 }),
            _ => empty.add(TABLE, key, "n", 1),
        });
    }
    transactions
}

fn equal_receipts_imply_equal_records(engine: Engine) {
    for seed in get_seeds(engine, 40, 3) {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let transactions = create_random_tree(&mut rng);
        let stores = [(); 3].map(|()| engine.open());
        let mut applied = std::collections::BTreeSet::new();
        for _ in 0..25 {
            let store = rng.choice(&stores).unwrap();
            let index = rng.usize(..transactions.len());
            if rng.u8(..12) == 0 {
                install(store, rng.choice(&stores).unwrap());
            } else if let Ok(applyonce::Outcome::Applied(_)) = store.apply(&transactions[index]) {
                applied.insert(index);
            }
        }
        let expected: Vec<_> = applied.into_iter().map(|index| &transactions[index]).collect();
        assert_converges(&stores, &mut rng, &expected);
    }
}

fn a_fork_is_found_where_only_superseded_writes_overlap(engine: Engine) {
    let left = create_successor(ROOT, 10).add(TABLE, "ada", "n", 1);
    let left_tip = create_successor(get_log_key(&left), 30).put(TABLE, "bob", fields! { "n": 1 });
    let right = create_successor(ROOT, 20).add(TABLE, "ada", "n", 10);
    let right_tip = create_successor(get_log_key(&right), 40).put(TABLE, "bob", fields! { "n": 2 });
    let stores = [
        open_store(engine, &[&left, &left_tip]),
        open_store(engine, &[&right_tip]),
        open_store(engine, &[&right, &right_tip]),
    ];
    install(&stores[0], &stores[1]);
    install(&stores[1], &stores[0]);
    assert_converges(&stores, &mut Rng::with_seed(0), &[&left, &left_tip, &right, &right_tip]);
}

fn a_forget_on_a_branch_reaches_every_store(engine: Engine) {
    let left = create_successor(ROOT, 10).forget(TABLE, "ada", "dsar-1", "consent");
    let right = create_successor(ROOT, 20).put(TABLE, "ada", fields! { "n": 1 });
    let stores = [&left, &right, &right].map(|transaction| open_store(engine, &[transaction]));
    install(&stores[0], &stores[1]);
    assert_converges(&stores, &mut Rng::with_seed(0), &[&left, &right]);
}

/// A fork receipt makes every member install a snapshot, so an ordinary catch-up must add none.
fn installs_on_one_branch_add_no_receipt(engine: Engine) {
    let mut chain: Vec<Transaction> = Vec::new();
    for random in 1..=8 {
        let empty = create_successor(chain.last().map_or(ROOT, get_log_key), random);
        chain.push(match random {
            3 => empty.truncate(TABLE),
            5 => empty.put(TABLE, "ada", fields! { "n": 5 }),
            _ => empty.add(TABLE, "ada", "n", 1).add(TABLE, random.to_string(), "n", 1),
        });
    }
    let chain: Vec<_> = chain.iter().collect();
    let expected = open_store(engine, &chain).view().receipts().unwrap();
    let with_gap = [&chain[..2], &chain[4..]].concat();
    for (local, incoming) in
        [(&chain[..2], &chain[..]), (&chain[..], &chain[..2]), (&with_gap[..], &chain[..6])]
    {
        let store = open_store(engine, local);
        install(&store, &open_store(engine, incoming));
        assert_eq!(store.view().receipts().unwrap(), expected);
        Model::of(chain.iter().copied()).assert_matches(&store);
    }
}
