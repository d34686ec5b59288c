//! Fenced shards for an applyonce store: leases, capability tokens, and the checks that tie reads
//! and writes to the current lease.
//!
//! A token can be correctly signed, unexpired and in scope after the lease that it was issued under
//! has ended. A [`Fence`] refuses reads with that token, and writes by the previous holder.
//!
//! ```
//! use std::time::Duration;
//!
//! use applyonce::{Store, fields};
//! use applyonce_fence::{Access, Claims, Error, Fence, Refusal, Shard, SigningKey};
//! # let directory = tempfile::tempdir()?;
//!
//! let store = Store::builder(&directory).node("a").open()?;
//! let fence = Fence::builder(&store).shard(Shard::new("orders/v3", "orders")).open()?;
//! let key = SigningKey::generate()?;
//! fence.keyring().trust("seller", &key.public_key(), &["orders"])?;
//!
//! let minute = Duration::from_secs(60);
//! let lease = fence.acquire("orders/v3", "seller", minute)?;
//! fence.write(&lease, |tx| tx.put("orders", "1001", fields! { "total": 25 }))?;
//!
//! let claims = Claims::new("seller", "a", lease.epoch, store.now(), minute).allow_all("orders/v3");
//! let grant = fence.verify(&key.sign(&claims)?)?;
//! let access = Access::new(&grant, "orders/v3");
//! assert!(fence.get(&access, b"1001")?.value.exists());
//!
//! fence.transfer(&lease, "carrier", minute)?;
//! let refused = fence.get(&access, b"1001");
//! assert!(matches!(refused, Err(Error::Refused(Refusal::EpochFenceViolation { .. }))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(clippy::unwrap_used, clippy::expect_used)]

mod change;
mod claims;
mod error;
mod fence;
mod gate;
mod generation;
mod grant;
mod hosting;
mod inner;
mod issuer;
mod keyring;
mod leases;
mod mount;
mod path;
mod rollback;
mod shard;
mod state;
mod token;
mod versions;
mod witness;

pub use claims::{Claims, Operation, Scope};
pub use error::{Error, Refusal, Result};
pub use fence::{Builder, Fence};
pub use gate::{Access, FencedFeed, Served, Stale};
pub use generation::Generation;
pub use grant::Grant;
pub use issuer::IssuerStatus;
pub use keyring::Keyring;
pub use leases::Lease;
pub use shard::Shard;
pub use state::{Phase, ShardStatus};
pub use token::{PublicKey, SigningKey};
pub use witness::{Claim, OwnStore, RetiredKey, Witness};
#[cfg(feature = "etcd")]
pub use {etcd_client, witness::Etcd};

/// Compiles and runs the manual's Rust snippets.
#[cfg(doctest)]
#[doc = include_str!("../../docs/fencing.md")]
struct Manual;
