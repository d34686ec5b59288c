//! etcd as the witness. Each shard has four keys, `PREFIX/KIND/SHARD`:
//!
//! - `host` names the host, and lives as long as the host's etcd lease. Only the host writes the rest.
//! - `term` is rewritten by each claim that is granted. etcd can revoke a lease early, so a
//!   successor waits until this key has been unchanged for the term that it states.
//! - `generation` is the last generation issued.
//! - `version-limit` bounds the versions of the host's writes.
//!
//! Each retired signing key has an empty key, `PREFIX/retired-key/KEY_ID/ISSUER`.

mod pool;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use applyonce::Version;
use etcd_client::{
    Compare, CompareOp, ConnectOptions, GetOptions, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse,
};
use parking_lot::Mutex;

use super::{Claim, RetiredKey, Witness};
use crate::{Error, Generation, Refusal, Result};
use pool::ClientPool;

const HOST: &str = "host";
const TERM: &str = "term";
const GENERATION: &str = "generation";
const VERSION_LIMIT: &str = "version-limit";
const RETIRED_KEY: &str = "retired-key";

/// A host serves for this fraction of its term, to allow for clock drift.
const SERVING_FRACTION: f64 = 0.75;
const CLAIMS_PER_TERM: u32 = 5;
/// Long enough for etcd to elect a leader several times over, with its default settings.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// An etcd cluster as the witness, which lets another node take over from a host that has failed.
pub struct Etcd {
    pool: ClientPool,
    prefix: String,
    term: Duration,
    /// The etcd lease under which this node hosts.
    lease: Mutex<Option<i64>>,
    shards: Mutex<BTreeMap<String, ShardObservation>>,
}

/// What this process has seen of one shard's keys.
#[derive(Default)]
struct ShardObservation {
    /// The revision of the `term` key, and when this process first read that revision.
    observed_term: Option<(i64, Instant)>,
    /// The latest claim that was granted.
    tenure: Option<Tenure>,
}

#[derive(Clone, Copy)]
struct Tenure {
    lease: i64,
    /// The revision that created the `host` key.
    revision: i64,
}

impl Etcd {
    /// Connects when first used, to any of `endpoints` that responds. Keys go under `prefix`. A
    /// failed host is replaced after about `term_seconds`. `options` are for TLS and credentials.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `term_seconds` is below 2, or an endpoint does not fit `options`.
    pub fn new(
        endpoints: &[String],
        prefix: &str,
        term_seconds: u32,
        options: ConnectOptions,
    ) -> Result<Self> {
        if term_seconds < 2 {
            return Err(Error::Invalid(format!(
                "term_seconds is {term_seconds}, but must be at least 2"
            )));
        }
        Ok(Self {
            pool: ClientPool::new(endpoints, options, CALL_TIMEOUT)?,
            prefix: prefix.into(),
            term: Duration::from_secs(term_seconds.into()),
            lease: None.into(),
            shards: Mutex::default(),
        })
    }

    /// Renews this node's etcd lease, or takes a new one if etcd no longer has it.
    fn renew_lease(&self) -> Result<i64> {
        let mut lease = self.lease.lock();
        let known_id = *lease;
        let term_seconds = self.term.as_secs().cast_signed();
        let id = self.pool.call(move |mut client| async move {
            // Opening the stream renews the lease.
            if let Some(id) = known_id {
                match client.lease_keep_alive(id).await {
                    Ok(_) => return Ok(id),
                    Err(etcd_client::Error::LeaseKeepAliveError(_)) => {}
                    Err(other) => return Err(other),
                }
            }
            Ok(client.lease_grant(term_seconds, None).await?.id())
        })?;
        Ok(*lease.insert(id))
    }

    /// Runs `operation` if `conditions` hold, and returns the shard's keys of `kinds` afterwards.
    /// Callers must check those: after a retry, the conditions may fail because it has already run.
    fn transact<const N: usize>(
        &self,
        shard: &str,
        conditions: Vec<Compare>,
        operation: Option<TxnOp>,
        kinds: [&str; N],
    ) -> Result<[Option<KeyValue>; N]> {
        let reads = kinds.map(|kind| TxnOp::get(self.build_key(kind, shard), None));
        let operations = Vec::from_iter(operation.into_iter().chain(reads.clone()));
        let txn = Txn::new().when(conditions).and_then(operations).or_else(reads);
        let response = self.pool.call(move |mut client| {
            let txn = txn.clone();
            async move { client.txn(txn).await }
        })?;
        let mut rows = response.op_responses().into_iter().filter_map(|response| match response {
            TxnOpResponse::Get(mut response) => Some(response.take_kvs().pop()),
            _ => None,
        });
        Ok(kinds.map(|_| rows.next().flatten()))
    }

    /// Runs `operation` if `tenure` still holds the shard, and returns the key of `kind` afterwards.
    fn transact_as_host(
        &self,
        shard: &str,
        tenure: Tenure,
        operation: TxnOp,
        kind: &str,
    ) -> Result<Option<KeyValue>> {
        let host_key = self.build_key(HOST, shard);
        let is_host = Compare::create_revision(host_key, CompareOp::Equal, tenure.revision);
        let [host, row] = self.transact(shard, vec![is_host], Some(operation), [HOST, kind])?;
        if host.is_none_or(|host| host.create_revision() != tenure.revision) {
            return Err(Refusal::NotHost { host: None }.into());
        }
        Ok(row)
    }

    fn get_tenure(&self, shard: &str) -> Result<Tenure> {
        let tenure = self.shards.lock().get(shard).and_then(|observation| observation.tenure);
        Ok(tenure.ok_or(Refusal::NotHost { host: None })?)
    }

    /// Whether no other process can still be serving under the claim that wrote `term_row`.
    fn has_previous_term_ended(
        &self,
        shard: &str,
        term_row: Option<&KeyValue>,
        generation_row: Option<&KeyValue>,
    ) -> Result<bool> {
        let mut shards = self.shards.lock();
        let observation = shards.entry(shard.into()).or_default();
        let revision = term_row.map_or(0, KeyValue::mod_revision);
        if observation.observed_term.is_some_and(|(observed, _)| observed != revision) {
            observation.observed_term = None;
        }
        let (_, observed_at) = observation.observed_term.get_or_insert((revision, Instant::now()));

        let Some(term_row) = term_row else {
            // A host of version 0.1 issues generations, but does not record its term.
            return Ok(generation_row.is_none() || observed_at.elapsed() >= self.term);
        };
        let is_own_term = |tenure| term_row.value() == self.encode_term(tenure).as_bytes();
        let previous_term = Duration::from_secs(parse_number(term_row)?);
        Ok(observation.tenure.is_some_and(is_own_term) || observed_at.elapsed() >= previous_term)
    }

    /// The value of the `term` key: the term in seconds, and the etcd lease of its writer.
    fn encode_term(&self, tenure: Tenure) -> String {
        format!("{} {}", self.term.as_secs(), tenure.lease)
    }

    fn build_key(&self, kind: &str, shard: &str) -> String {
        format!("{}/{kind}/{shard}", self.prefix)
    }
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Etcd")
            .field("prefix", &self.prefix)
            .field("term", &self.term)
            .finish_non_exhaustive()
    }
}

/// Parses the number with which a value begins.
fn parse_number(row: &KeyValue) -> Result<u64> {
    let number = row.value_str().ok().and_then(|text| text.split(' ').next()?.parse().ok());
    let key = String::from_utf8_lossy(row.key());
    number.ok_or_else(|| Error::witness(format!("etcd key {key:?} holds no number")))
}

fn build_conditional_put(condition: Compare, key: &str, value: &str) -> TxnOp {
    TxnOp::txn(Txn::new().when([condition]).and_then([TxnOp::put(key, value, None)]))
}

impl Witness for Etcd {
    fn claim(&self, shard: &str, node: &str) -> Result<Claim> {
        let lease = self.renew_lease()?;
        let host_key = self.build_key(HOST, shard);
        let is_vacant = Compare::create_revision(&*host_key, CompareOp::Equal, 0);
        let put_host = TxnOp::put(host_key, node, Some(PutOptions::new().with_lease(lease)));
        let [host, term_row, generation_row] =
            self.transact(shard, vec![is_vacant], Some(put_host), [HOST, TERM, GENERATION])?;
        let host =
            host.ok_or_else(|| Error::witness(format!("etcd has no host key for {shard:?}")))?;
        // Standby nodes observe the term too, so that their wait overlaps that for the lease.
        let has_term_ended =
            self.has_previous_term_ended(shard, term_row.as_ref(), generation_row.as_ref())?;
        // By lease and not by name: an earlier process of this node may still be serving.
        if host.lease() != lease {
            // Without a `term` key, only the `host` key shows that the term is being renewed.
            if term_row.is_none() {
                self.shards.lock().remove(shard);
            }
            return Ok(Claim::HostedBy(String::from_utf8_lossy(host.value()).into()));
        }
        if !has_term_ended {
            return Ok(Claim::Pending);
        }

        let tenure = Tenure { lease, revision: host.create_revision() };
        let put_term = TxnOp::put(self.build_key(TERM, shard), self.encode_term(tenure), None);
        self.transact_as_host(shard, tenure, put_term, TERM)?;
        self.shards.lock().entry(shard.into()).or_default().tenure = Some(tenure);
        Ok(Claim::Granted {
            tenure: tenure.revision.cast_unsigned(),
            term: Some(self.term.mul_f64(SERVING_FRACTION)),
        })
    }

    fn next_generation(&self, shard: &str, above: Generation) -> Result<Generation> {
        let tenure = self.get_tenure(shard)?;
        let [row] = self.transact(shard, Vec::new(), None, [GENERATION])?;
        let last = row.as_ref().map_or(Ok(0), parse_number)?;
        let next = Generation(last).max(above).next()?;

        let key = self.build_key(GENERATION, shard);
        let revision = row.as_ref().map_or(0, KeyValue::mod_revision);
        let is_unchanged = Compare::mod_revision(&*key, CompareOp::Equal, revision);
        let put_next = build_conditional_put(is_unchanged, &key, &next.to_string());
        let row = self.transact_as_host(shard, tenure, put_next, GENERATION)?;
        // Within a tenure only this process writes the key, and it issues one generation at a time.
        if row.as_ref().map(parse_number).transpose()? != Some(next.0) {
            return Err(Error::witness(format!("etcd key {key:?} changed during its update")));
        }
        Ok(next)
    }

    fn get_version_limit(&self, shard: &str) -> Result<Option<Version>> {
        let [row] = self.transact(shard, Vec::new(), None, [VERSION_LIMIT])?;
        Ok(row.as_ref().map(parse_number).transpose()?.map(Version))
    }

    fn raise_version_limit(&self, shard: &str, limit: Version) -> Result<()> {
        let tenure = self.get_tenure(shard)?;
        let key = self.build_key(VERSION_LIMIT, shard);
        // etcd compares values as bytes, so they have a fixed width.
        let value = format!("{:020}", limit.0);
        let is_inherited = Compare::mod_revision(&*key, CompareOp::Less, tenure.revision);
        let is_lower = Compare::value(&*key, CompareOp::Less, &*value);
        let txn = Txn::new()
            .when([is_inherited])
            .and_then([TxnOp::put(&*key, &*value, None)])
            .or_else([build_conditional_put(is_lower, &key, &value)]);
        self.transact_as_host(shard, tenure, TxnOp::txn(txn), VERSION_LIMIT).map(drop)
    }

    fn list_retired_keys(&self) -> Result<Vec<RetiredKey>> {
        let prefix = self.build_key(RETIRED_KEY, "");
        let request_prefix = prefix.clone();
        let response = self.pool.call(move |mut client| {
            let prefix = request_prefix.clone();
            async move { client.get(prefix, Some(GetOptions::new().with_prefix())).await }
        })?;
        let parse_row = |row: &KeyValue| {
            let (key_id, issuer) = row.key_str().ok()?.strip_prefix(&prefix)?.split_once('/')?;
            Some(RetiredKey { issuer: issuer.into(), key_id: key_id.into() })
        };
        Ok(response.kvs().iter().filter_map(parse_row).collect())
    }

    fn record_retired_key(&self, RetiredKey { issuer, key_id }: &RetiredKey) -> Result<()> {
        let key = self.build_key(RETIRED_KEY, &format!("{key_id}/{issuer}"));
        self.pool.call(move |mut client| {
            let key = key.clone();
            async move { client.put(key, "", None).await }
        })?;
        Ok(())
    }

    fn release(&self) {
        // If a call fails, the terms and the lease expire.
        for (shard, observation) in std::mem::take(&mut *self.shards.lock()) {
            let Some(tenure) = observation.tenure else { continue };
            let key = self.build_key(TERM, &shard);
            let is_own_term = Compare::value(&*key, CompareOp::Equal, self.encode_term(tenure));
            let end_term = TxnOp::put(key, "0", None);
            if self.transact(&shard, vec![is_own_term], Some(end_term), []).is_err() {
                return;
            }
        }
        if let Some(id) = self.lease.lock().take() {
            let _ = self.pool.call(move |mut client| async move { client.lease_revoke(id).await });
        }
    }

    fn claim_interval(&self) -> Option<Duration> {
        Some(self.term / CLAIMS_PER_TERM)
    }
}
