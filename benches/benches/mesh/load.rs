//! A closed-loop load generator: each client sends its next write on receiving a response.

use std::fmt;
use std::time::{Duration, Instant};

use applyonce_benches::Result;
use fastrand::Rng;
use tokio::task::JoinSet;

pub const KEY_BYTES: usize = 16;
pub const VALUE_BYTES: usize = 100;
const WARM_UP: Duration = Duration::from_millis(200);

/// A running cluster.
pub trait Server {
    type Client: Client;

    /// Connects `count` clients to the same member.
    async fn connect(&self, count: usize) -> Result<Vec<Self::Client>>;
}

pub trait Client: Send + 'static {
    /// Succeeds only if the server reports that two members have synced the write.
    fn put(&mut self, key: &str, value: &str) -> impl Future<Output = Result<()>> + Send;
}

/// The write latencies of one or more trials.
#[derive(Clone, Default)]
pub struct Samples {
    /// In ascending order.
    latencies: Vec<Duration>,
    elapsed: Duration,
}

impl Samples {
    /// Adds the writes that complete within `duration`, which begins after a warm-up.
    pub async fn measure(
        &mut self,
        clients: Vec<impl Client>,
        duration: Duration,
        random: &mut Rng,
    ) -> Result<()> {
        let start = Instant::now() + WARM_UP;
        let mut tasks = JoinSet::new();
        for client in clients {
            tasks.spawn(write_between(client, start, start + duration, random.fork()));
        }
        for latencies in tasks.join_all().await {
            self.latencies.extend(latencies?);
        }
        self.latencies.sort_unstable();
        self.elapsed += duration;
        if self.latencies.is_empty() {
            Err("no write completed during the trial".into())
        } else {
            Ok(())
        }
    }

    pub fn rate(&self) -> f64 {
        self.latencies.len() as f64 / self.elapsed.as_secs_f64()
    }

    fn percentile_ms(&self, percentile: usize) -> f64 {
        self.latencies[self.latencies.len() * percentile / 100].as_secs_f64() * 1e3
    }
}

async fn write_between(
    mut client: impl Client,
    start: Instant,
    end: Instant,
    mut random: Rng,
) -> Result<Vec<Duration>> {
    let mut generate_text = |length| (0..length).map(|_| random.alphanumeric()).collect::<String>();
    let mut latencies = Vec::new();
    loop {
        let key = generate_text(KEY_BYTES);
        let value = generate_text(VALUE_BYTES);
        let sent = Instant::now();
        client.put(&key, &value).await?;
        match Instant::now() {
            completed if completed >= end => return Ok(latencies),
            completed if completed >= start => latencies.push(completed - sent),
            _ => {}
        }
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let p50 = self.percentile_ms(50);
        let p99 = self.percentile_ms(99);
        write!(f, "{:>10.0}{p50:>10.2}{p99:>10.2}", self.rate())
    }
}
