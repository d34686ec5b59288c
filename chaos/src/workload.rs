//! The concurrent writers of one cycle. Every write passes through this module, which records it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use applyonce_server::client::{Method, build_record_path};
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::{JoinHandle, JoinSet};

use crate::client::{NodeClient, Reply};
use crate::deadline::POLL_INTERVAL;
use crate::history::{Operation, RecordValue, WriteAttempt, WriteOutcome};

const TABLE: &str = "chaos";
const WRITERS_PER_NODE: usize = 2;
const MAX_WRITE_DELAY_MS: u64 = 60;
/// The number of keys that only one node writes within a cycle.
const EXCLUSIVE_KEYS_PER_NODE: usize = 4;
const SHARED_KEY_COUNT: usize = 4;
const COUNTER_COUNT: usize = 3;
/// Each cycle puts values from its own range, so that every put of a campaign is unique.
const VALUES_PER_CYCLE: i64 = 1_000_000;

pub struct Workload {
    inner: Arc<WorkloadInner>,
    writers: JoinSet<()>,
}

struct WorkloadInner {
    /// One client per node, which each task clones.
    clients: Vec<NodeClient>,
    attempts: Mutex<Vec<WriteAttempt>>,
    next_value: AtomicI64,
    probe_count: AtomicI64,
    is_stopping: AtomicBool,
}

/// An in-flight put that measures a fault's effect. No other write in the cycle uses its key.
pub struct Probe {
    workload: Arc<WorkloadInner>,
    key: String,
    value: i64,
    task: JoinHandle<WriteOutcome>,
}

impl Workload {
    pub fn start(clients: Vec<NodeClient>, cycle_number: usize, rng: &mut Rng) -> Self {
        let node_count = clients.len();
        let inner = Arc::new(WorkloadInner {
            clients,
            attempts: Mutex::default(),
            next_value: AtomicI64::new(cycle_number as i64 * VALUES_PER_CYCLE),
            probe_count: AtomicI64::new(0),
            is_stopping: AtomicBool::new(false),
        });
        let mut writers = JoinSet::new();
        for _ in 0..WRITERS_PER_NODE {
            for node in 0..node_count {
                // Key groups rotate, so that each node overwrites versions from other clocks.
                let key_group = (node + cycle_number) % node_count;
                writers.spawn(Arc::clone(&inner).run_writer(node, key_group, rng.fork()));
            }
        }
        Self { inner, writers }
    }

    pub fn start_probe(&self, node: usize) -> Probe {
        let workload = Arc::clone(&self.inner);
        let key = format!("probe-{}", workload.probe_count.fetch_add(1, Ordering::Relaxed));
        let value = workload.allocate_value();
        let task = tokio::spawn({
            let workload = Arc::clone(&workload);
            let key = key.clone();
            async move {
                let mut client = workload.clients[node].clone();
                workload.send_write(&mut client, node, key, Operation::Put(value)).await
            }
        });
        Probe { workload, key, value, task }
    }

    /// Returns the node and outcome of each finished write that started after `start`.
    pub fn list_outcomes_since(&self, start: Instant) -> Vec<(usize, WriteOutcome)> {
        let attempts = self.inner.attempts.lock();
        attempts
            .iter()
            .filter(|attempt| attempt.started_at > start)
            .map(|attempt| (attempt.node, attempt.outcome.clone()))
            .collect()
    }

    /// Waits for the in-flight writes, and returns all writes of the cycle.
    pub async fn stop(self) -> Vec<WriteAttempt> {
        self.inner.is_stopping.store(true, Ordering::Relaxed);
        self.writers.join_all().await;
        std::mem::take(&mut self.inner.attempts.lock())
    }
}

impl WorkloadInner {
    fn allocate_value(&self) -> i64 {
        self.next_value.fetch_add(1, Ordering::Relaxed)
    }

    async fn run_writer(self: Arc<Self>, node: usize, key_group: usize, mut rng: Rng) {
        let mut client = self.clients[node].clone();
        while !self.is_stopping.load(Ordering::Relaxed) {
            let (key, operation) = self.generate_write(key_group, &mut rng);
            self.send_write(&mut client, node, key, operation).await;
            tokio::time::sleep(Duration::from_millis(rng.u64(..MAX_WRITE_DELAY_MS))).await;
        }
    }

    /// Chooses an exclusive key (40%), a shared key (20%) or a counter (40%), and an operation.
    fn generate_write(&self, key_group: usize, rng: &mut Rng) -> (String, Operation) {
        let is_delete = rng.u8(..4) == 0;
        let put_or_delete =
            if is_delete { Operation::Delete } else { Operation::Put(self.allocate_value()) };
        match rng.u8(..5) {
            0 | 1 => {
                (format!("own-{key_group}-{}", rng.usize(..EXCLUSIVE_KEYS_PER_NODE)), put_or_delete)
            }
            2 => (format!("shared-{}", rng.usize(..SHARED_KEY_COUNT)), put_or_delete),
            _ => {
                let amount = rng.i64(1..1_000_000);
                (format!("counter-{}", rng.usize(..COUNTER_COUNT)), Operation::Add(amount))
            }
        }
    }

    /// Sends one write without retrying, and records it in `attempts`.
    async fn send_write(
        &self,
        client: &mut NodeClient,
        node: usize,
        key: String,
        operation: Operation,
    ) -> WriteOutcome {
        let (method, body) = match operation {
            Operation::Put(value) => (Method::PUT, json!({ "n": value }).to_string()),
            Operation::Delete => (Method::DELETE, String::new()),
            Operation::Add(amount) => {
                (Method::PATCH, json!({ "add": { "n": amount } }).to_string())
            }
        };
        let path = build_record_path(TABLE, key.as_bytes());
        let started_at = Instant::now();
        let outcome = match client.send(method.clone(), &path, body).await {
            Reply::Response(200, body) if body["quorum_met"] == true => WriteOutcome::Replicated,
            Reply::Response(202, body) if body["reason"] == "quorum_not_met" => {
                WriteOutcome::UnderReplicated
            }
            Reply::Response(503, _) | Reply::NotSent => WriteOutcome::Rejected,
            Reply::NoResponse => WriteOutcome::Indeterminate,
            reply => {
                WriteOutcome::Unexpected(client.describe_reply(&format!("{method} {key}"), &reply))
            }
        };
        let finished_at = Instant::now();
        self.attempts.lock().push(WriteAttempt {
            node,
            key,
            operation,
            started_at,
            finished_at,
            outcome: outcome.clone(),
        });
        outcome
    }
}

impl Probe {
    /// Polls `node`, and returns whether it serves the value while the put is still in flight.
    pub async fn is_readable_before_response(&self, node: usize) -> bool {
        let mut client = self.workload.clients[node].clone();
        loop {
            let result = read_record(&mut client, &self.key).await;
            if self.task.is_finished() {
                return false;
            }
            if result == Ok(Some(self.value)) {
                return true;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits for the outcome. If `was_read`, an indeterminate put is recorded as committed.
    pub async fn finish(self, was_read: bool) -> WriteOutcome {
        let outcome =
            self.task.await.unwrap_or_else(|error| WriteOutcome::Unexpected(error.to_string()));
        if !was_read || outcome != WriteOutcome::Indeterminate {
            return outcome;
        }
        let mut attempts = self.workload.attempts.lock();
        for attempt in attempts.iter_mut().filter(|attempt| attempt.key == self.key) {
            attempt.outcome = WriteOutcome::ConfirmedByRead;
        }
        WriteOutcome::ConfirmedByRead
    }
}

/// Returns the value of `key` on the client's node, or a description of an unexpected reply.
pub async fn read_record(client: &mut NodeClient, key: &str) -> Result<RecordValue, String> {
    match client.get(&build_record_path(TABLE, key.as_bytes())).await {
        Reply::Response(200, body) if let Some(value) = body["fields"]["n"].as_i64() => {
            Ok(Some(value))
        }
        Reply::Response(404, _) => Ok(None),
        reply => Err(client.describe_reply(&format!("GET {key}"), &reply)),
    }
}
