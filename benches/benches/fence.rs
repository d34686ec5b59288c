//! The cost of a delegated read with a verified token, compared with a plain read.

use std::hint::black_box;
use std::time::{Duration, Instant};

use applyonce::{Fields, Transaction};
use applyonce_benches::{Engine, Result, create_temp_directory};
use applyonce_fence::{Access, Claims, Fence, Shard, SigningKey};

const SHARD: &str = "orders/v3";
const DAY: Duration = Duration::from_secs(24 * 3600);
const ROUNDS: usize = 101;
const READS_PER_ROUND: u32 = 5000;

fn main() -> Result<()> {
    if !applyonce_benches::is_benchmark_run() {
        return Ok(());
    }
    let seed = applyonce_benches::announce_seed()?;
    println!("engine     records   plain ns  delegated ns  ratio");
    for records in [10_000, 1_000_000] {
        for engine in applyonce_benches::select_engines() {
            measure_reads(engine, records, seed)?;
        }
    }
    Ok(())
}

fn measure_reads(engine: Engine, records: usize, seed: u64) -> Result<()> {
    let directory = create_temp_directory()?;
    let mut random = fastrand::Rng::with_seed(seed);
    let store = applyonce_benches::configure_store(engine, directory.path(), 256 << 20).open()?;
    let engine = engine.name();
    let keys: Vec<_> = (0..records).map(|_| random.u128(..).to_le_bytes()).collect();
    for (log_key, keys) in (1..).zip(keys.chunks(1000)) {
        let mut value = [0; 100];
        let mut transaction = Transaction::new("b", log_key);
        for key in keys {
            random.fill(&mut value);
            transaction = transaction.put("orders", key, Fields::opaque(&value));
        }
        store.apply(transaction)?;
    }
    store.checkpoint()?;
    keys.iter().try_for_each(|key| store.get("orders", key).map(drop))?;

    let fence = Fence::builder(&store).shard(Shard::new(SHARD, "orders")).open()?;
    let key = SigningKey::generate()?;
    fence.keyring().trust("seller", &key.public_key(), &["orders"])?;
    let epoch = fence.acquire(SHARD, "seller", DAY)?.epoch;
    let grant = fence.verify(
        &key.sign(&Claims::new("seller", store.node(), epoch, store.now(), DAY).allow_all(SHARD))?,
    )?;
    let access = Access::new(&grant, SHARD);

    let mut time_reads = |read: &dyn Fn(&[u8]) -> bool| {
        let chosen: Vec<_> = (0..READS_PER_ROUND).map(|_| keys[random.usize(..records)]).collect();
        let started = Instant::now();
        assert!(chosen.iter().all(|key| black_box(read(key))), "a record was not found");
        started.elapsed().as_nanos() as f64 / f64::from(READS_PER_ROUND)
    };
    // Rounds alternate, so that both kinds of read are exposed to the same noise.
    let mut plain = Vec::new();
    let mut delegated = Vec::new();
    for _ in 0..ROUNDS {
        plain.push(time_reads(&|key| store.get("orders", key).is_ok_and(|record| record.exists())));
        delegated
            .push(time_reads(&|key| fence.get(&access, key).is_ok_and(|read| read.value.exists())));
    }
    let [plain, delegated] = [plain, delegated]
        .map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    println!("{engine:<8} {records:>9} {plain:>10.0} {delegated:>13.0} {:>6.2}", delegated / plain);
    Ok(())
}
