//! Keeping each record's body on the nodes of its residency, over a host's own transport. The mesh
//! does all of this by itself.
//!
//! [Declare](crate::Store::declare_partial_replica) each store a partial replica.
//! Send a node only its [projections](crate::Feed::for_node) and its
//! [snapshot](crate::Store::snapshot_for). Then work through
//! [`Store::list_transfers`](crate::Store::list_transfers):
//!
//! ```
//! use applyonce::residency::TransferKind;
//! use applyonce::{State, Store, fields};
//! # let directories = [tempfile::tempdir()?, tempfile::tempdir()?];
//! let a = Store::builder(&directories[0]).node("a").open()?;
//! let b = Store::builder(&directories[1]).node("b").open()?;
//! let mut feed = a.subscribe().for_node("b");
//!
//! a.write(|tx| {
//!     tx.put("files", "notes", fields! { "text": "hello" })?;
//!     tx.relocate("files", "notes", &["a"])
//! })?;
//! b.apply(feed.recv()?.transaction)?;
//! a.write(|tx| tx.relocate("files", "notes", &["b"]))?;
//! b.apply(feed.recv()?.transaction)?;
//! assert_eq!(b.get("files", "notes")?.state(), State::Stub);
//!
//! // The new resident fetches the body.
//! let fetch = b.list_transfers(None, 10)?.remove(0);
//! assert_eq!(fetch.kind, TransferKind::Fetch);
//! b.install_body(&a.view().export_body(&fetch.request)?.ok_or("no body")?)?;
//! assert_eq!(b.get("files", "notes")?.field("text"), Some("hello".into()));
//!
//! // The old one drops it last.
//! let release = a.list_transfers(None, 10)?.remove(0);
//! let confirmation = b.view().confirm_body(&release.request)?.ok_or("not held")?;
//! assert!(a.release_body(&release.request, &[confirmation])?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod body;
mod queries;
mod release;
mod request;
mod status;
mod transfers;

pub use body::Body;
pub use release::Confirmation;
pub use request::BodyRequest;
pub use status::CacheStatus;
pub use transfers::Transfer;

pub(crate) use body::install_body;
pub(crate) use release::{evict_record, release_body};
pub(crate) use status::read_cache_statuses;
pub(crate) use transfers::list_transfers;

pub use crate::storage::TransferKind;
