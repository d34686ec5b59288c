//! A seller's lease is reclaimed for a carrier, while an auditor holds the seller's token.

use std::fmt;
use std::time::Duration;

use applyonce::{Store, fields};
use applyonce_fence::{
    Access, Claims, Error, Fence, Generation, Grant, Lease, Shard, SigningKey, Stale,
};
use serde::Serialize;

use super::stores::DemoStores;
use crate::error::Result;

const SHARD: &str = "orders/v3";
const TABLE: &str = "orders";
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default, Serialize)]
pub struct Report {
    steps: Vec<Step>,
}

/// An event, and the result of the auditor's next read.
#[derive(Serialize)]
struct Step {
    event: String,
    order: &'static str,
    #[serde(flatten)]
    result: ReadResult,
}

#[derive(Serialize)]
#[serde(untagged)]
enum ReadResult {
    Served { status: Option<String>, stale: Option<Stale> },
    Refused { refused: &'static str, reason: String, fresh_token_helps: bool },
}

pub(super) fn run(demo_stores: &DemoStores) -> Result<Report> {
    let store = demo_stores.open("host")?;
    let fence = Fence::builder(&store).shard(Shard::new(SHARD, TABLE).max_stale_gap(1)).open()?;
    let mut report = Report::default();
    let mut add_step = |event: &str, access: Access, order: &'static str| -> Result {
        let result = read_order(&fence, &access, order)?;
        report.steps.push(Step { event: event.into(), order, result });
        Ok(())
    };

    // Simulates the shard's earlier leases.
    fence.reopen(SHARD, Generation(39))?;
    let lease = fence.acquire(SHARD, "seller", HOUR)?;
    set_status(&fence, &lease, "1001", "packed")?;
    set_status(&fence, &lease, "1002", "packed")?;
    let old_token = issue_token(&store, &fence, &lease)?;
    let version_vector = store.view().receipts()?;
    let old = Access::new(&old_token, SHARD);
    let event = format!("The seller holds epoch {}, and gives the auditor a token.", lease.epoch);
    add_step(&event, old, "1001")?;

    fence.begin_reclaim(SHARD)?;
    add_step("The host begins to reclaim the shard.", old, "1001")?;

    let lease = fence.finish_reclaim(SHARD, "carrier", HOUR)?;
    set_status(&fence, &lease, "1002", "shipped")?;
    let event = format!(
        "The carrier gets epoch {}, and ships order 1002. The old token has not expired.",
        lease.epoch
    );
    add_step(&event, old, "1001")?;

    let reconciling = old.reconciling(&version_vector);
    add_step("The auditor adds its version vector, for an unchanged order.", reconciling, "1001")?;
    add_step("It does the same for the order that has been overwritten.", reconciling, "1002")?;

    let fresh_token = issue_token(&store, &fence, &lease)?;
    add_step("The carrier gives it a fresh token.", Access::new(&fresh_token, SHARD), "1002")?;
    Ok(report)
}

fn set_status(fence: &Fence, lease: &Lease, order: &str, status: &str) -> Result {
    fence.write(lease, |draft| draft.put(TABLE, order, fields! { "status": status }))?;
    Ok(())
}

/// Signs a token with a new key of the lease's holder, and returns the verified grant.
fn issue_token(store: &Store, fence: &Fence, lease: &Lease) -> Result<Grant> {
    let key = SigningKey::generate()?;
    fence.keyring().trust(&lease.holder, &key.public_key(), &[SHARD])?;
    let claims = Claims::new(&lease.holder, store.node(), lease.epoch, store.now(), HOUR);
    Ok(fence.verify(&key.sign(&claims.allow_all(SHARD))?)?)
}

fn read_order(fence: &Fence, access: &Access, order: &str) -> Result<ReadResult> {
    match fence.get(access, order.as_bytes()) {
        Ok(served) => {
            let status =
                served.value.field("status").and_then(|value| Some((*value.as_str()?).into()));
            Ok(ReadResult::Served { status, stale: served.stale })
        }
        Err(Error::Refused(rejection)) => Ok(ReadResult::Refused {
            refused: rejection.code(),
            reason: rejection.to_string(),
            fresh_token_helps: rejection.fresh_token_helps(),
        }),
        Err(other) => Err(other.into()),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "A seller, a carrier and an auditor share the shard {SHARD}.")?;
        self.steps.iter().try_for_each(|Step { event, order, result }| {
            writeln!(f, "\n{event}\n  read {order}: {result}")
        })
    }
}

impl fmt::Display for ReadResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Served { status, stale } => {
                write!(f, "served {:?}", status.as_deref().unwrap_or_default())?;
                if let Some(Stale { epoch, generation }) = stale {
                    write!(f, ", marked stale (token {epoch}, shard {generation})")?;
                }
                Ok(())
            }
            Self::Refused { refused, reason, fresh_token_helps } => {
                let helps = if *fresh_token_helps { "helps" } else { "does not help" };
                write!(f, "refused, {refused}: {reason}; a fresh token {helps}")
            }
        }
    }
}
