//! The operator's routes for shards, leases and the keyring.

use std::time::Duration;

use applyonce_fence::{Fence, Refusal};
use axum::body::Body;
use hyper::Uri;

use crate::api::{IssuerKeyBody, IssuerList, LeaseChange, LeaseChangeResult, ShardList};
use crate::http::app::{App, State};
use crate::http::error::Result;
use crate::http::lease::build_lease;
use crate::http::task::run_blocking;
use crate::http::{response, target};

pub async fn list_shards(app: State) -> Result {
    let fence = app.get_fence()?;
    run_blocking(move || Ok(response::ok(&ShardList { shards: fence.status() }))).await
}

pub async fn change_lease(app: State, uri: Uri, body: Body) -> Result {
    const EXPECTED: &str = "an object with \"action\" and its members: acquire or finish_reclaim \
        (holder, duration_ms), renew (holder, epoch, duration_ms), transfer (holder, epoch, to, \
        duration_ms), release (holder, epoch), begin_reclaim, or reopen (above)";
    let fence = app.get_fence()?;
    let shard = target::parse_name(&uri)?;
    let change: LeaseChange = app.bodies.parse_json(body, EXPECTED).await?;
    app.check_readable().await?;
    run_blocking(move || Ok(response::ok(&change.apply_to(&fence, &shard)?))).await
}

impl LeaseChange {
    fn apply_to(self, fence: &Fence, shard: &str) -> applyonce_fence::Result<LeaseChangeResult> {
        let current_lease = |holder, epoch| build_lease(shard.into(), holder, epoch);
        let millis = Duration::from_millis;
        let lease = match self {
            Self::Acquire { holder, duration_ms } => {
                Some(fence.acquire(shard, &holder, millis(duration_ms))?)
            }
            Self::Renew { holder, epoch, duration_ms } => {
                Some(fence.renew(&current_lease(holder, epoch), millis(duration_ms))?)
            }
            Self::Transfer { holder, epoch, to, duration_ms } => {
                Some(fence.transfer(&current_lease(holder, epoch), &to, millis(duration_ms))?)
            }
            Self::FinishReclaim { holder, duration_ms } => {
                Some(fence.finish_reclaim(shard, &holder, millis(duration_ms))?)
            }
            Self::Release { holder, epoch } => {
                fence.release(&current_lease(holder, epoch))?;
                None
            }
            Self::BeginReclaim {} => {
                fence.begin_reclaim(shard)?;
                None
            }
            Self::Reopen { above } => {
                fence.reopen(shard, above)?;
                None
            }
        };
        if let Some(lease) = lease {
            return Ok(LeaseChangeResult::Lease(lease));
        }
        let status = fence.status().into_iter().find(|status| status.shard == shard);
        Ok(LeaseChangeResult::Shard(status.ok_or(Refusal::UnknownShard)?))
    }
}

pub async fn list_issuers(app: State) -> Result {
    change_keyring(&app, |_| Ok(())).await
}

pub async fn trust_key(app: State, uri: Uri, body: Body) -> Result {
    const EXPECTED: &str =
        r#"an object with "key", a public key, and "may_grant", a list of paths"#;
    let issuer = target::parse_name(&uri)?;
    let IssuerKeyBody { key, may_grant } = app.bodies.parse_json(body, EXPECTED).await?;
    change_keyring(&app, move |fence| fence.keyring().trust(&issuer, &key.parse()?, &may_grant))
        .await
}

pub async fn retire_key(app: State, uri: Uri) -> Result {
    let issuer = target::parse_name(&uri)?;
    let id = target::parse_key(&uri)?;
    change_keyring(&app, move |fence| {
        fence.keyring().retire(&issuer, &String::from_utf8_lossy(&id))
    })
    .await
}

async fn change_keyring(
    app: &App,
    change: impl FnOnce(&Fence) -> applyonce_fence::Result<()> + Send + 'static,
) -> Result {
    let fence = app.get_fence()?;
    run_blocking(move || {
        change(&fence)?;
        Ok(response::ok(&IssuerList { issuers: fence.keyring().issuers() }))
    })
    .await
}
