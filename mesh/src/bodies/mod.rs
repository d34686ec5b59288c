//! The store's side of moving bodies between members. All of it runs in jobs.

mod last_copies;

use applyonce::integration::codec;
use applyonce::residency::{Body, BodyRequest, Confirmation, Transfer};
use applyonce::{Record, Store, View};
pub use last_copies::{BodyWatermark, LastCopyCheck};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Writer};

/// The number of transfers in one round.
pub const PAGE_TRANSFERS: usize = 256;
/// The encoded size at which a message takes no further requests or bodies.
pub const PAGE_BYTES: usize = 512 << 10;

/// The bodies that a member has yet to move, as of its last pass over them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransferCounts {
    /// The records that it is a resident for, and lacks part of.
    pub fetches: u64,
    /// The records that it is no resident for, and holds until their residents do.
    pub releases: u64,
}

/// A record that has been read through a member that holds its body.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fetched {
    /// The record as its residents read it.
    pub record: Record,
    /// The member that it is from.
    pub holder: String,
    pub(crate) body: Option<Body>,
}

pub(crate) enum BodyTask {
    List { after: Option<(String, Vec<u8>)> },
    Export { to: String, id: u64, requests: Vec<BodyRequest> },
    Confirm { to: String, id: u64, requests: Vec<BodyRequest> },
    Install { from: String, bodies: Vec<(u32, Body)> },
    Release(Vec<(BodyRequest, Vec<Confirmation>)>),
}

/// Each `u32` is the index of a request.
pub(crate) enum BodyTaskResult {
    Listed(Result<Vec<Transfer>>),
    Exported {
        to: String,
        id: u64,
        result: Result<BodyPage>,
    },
    Confirmed {
        to: String,
        id: u64,
        result: Result<Vec<(u32, Confirmation)>>,
    },
    Installed(Result<InstallProgress>),
    /// Whether any body was dropped.
    Released(Result<bool>),
}

/// The response to a list of requests.
#[derive(Default, Serialize, Deserialize)]
pub struct BodyPage {
    /// Each with the index of its request.
    pub bodies: Vec<(u32, Body)>,
    /// How many of the requests it responds to.
    pub request_count: u32,
}

#[derive(Default)]
pub(crate) struct InstallProgress {
    pub completed: Vec<u32>,
    /// The bodies that have a write whose transaction has not arrived yet.
    pub deferred: Vec<(u32, Body)>,
}

impl BodyTask {
    pub fn run(self, writer: &Writer) -> BodyTaskResult {
        let store = &writer.store;
        match self {
            Self::List { after } => {
                let after = after.as_ref().map(|(table, key)| (table.as_str(), key.as_slice()));
                BodyTaskResult::Listed(
                    store.list_transfers(after, PAGE_TRANSFERS).map_err(Into::into),
                )
            }
            Self::Export { to, id, requests } => {
                BodyTaskResult::Exported { to, id, result: export_bodies(store, &requests) }
            }
            Self::Confirm { to, id, requests } => {
                BodyTaskResult::Confirmed { to, id, result: confirm_bodies(store, &requests) }
            }
            Self::Install { from, bodies } => {
                BodyTaskResult::Installed(install_bodies(writer, &from, bodies))
            }
            Self::Release(releases) => BodyTaskResult::Released(release_bodies(writer, &releases)),
        }
    }
}

/// Logs the failure of one record, which must not keep the others of its page from moving.
fn skip_failure<T>(result: Result<T>) -> Result<Option<T>> {
    use applyonce::Error::{Closed, Engine};
    match result {
        Err(Error::Store(Closed | Engine(applyonce::engine::Error::ViewExpired))) => {
            result.map(Some)
        }
        Err(error) => {
            tracing::warn!(%error, "the transfer of one body failed and will be retried");
            Ok(None)
        }
        Ok(value) => Ok(Some(value)),
    }
}

/// Returns the body and its encoded size.
fn export_body(store: &Store, view: &View, request: &BodyRequest) -> Result<Option<(Body, usize)>> {
    let Some(body) = view.export_body(request)? else { return Ok(None) };
    let byte_count = codec::encode(&body).len();
    if byte_count > store.limits().transaction_bytes.saturating_add(PAGE_BYTES) {
        return Err(Error::Refused(
            "a body exceeds the store's transaction_bytes limit, and cannot be sent",
        ));
    }
    Ok(Some((body, byte_count)))
}

fn export_bodies(store: &Store, requests: &[BodyRequest]) -> Result<BodyPage> {
    let view = store.view();
    let mut page = BodyPage::default();
    let mut byte_count = 0;
    for request in requests {
        if let Some((body, body_bytes)) =
            skip_failure(export_body(store, &view, request))?.flatten()
        {
            byte_count += body_bytes;
            if byte_count > PAGE_BYTES && !page.bodies.is_empty() {
                break;
            }
            page.bodies.push((page.request_count, body));
        }
        page.request_count += 1;
    }
    Ok(page)
}

fn confirm_bodies(store: &Store, requests: &[BodyRequest]) -> Result<Vec<(u32, Confirmation)>> {
    let view = store.view();
    let mut confirmations = Vec::new();
    for (index, request) in (0..).zip(requests) {
        let confirmation = skip_failure(view.confirm_body(request).map_err(Into::into))?.flatten();
        confirmations.extend(confirmation.map(|confirmation| (index, confirmation)));
    }
    Ok(confirmations)
}

fn install_bodies(
    writer: &Writer,
    from: &str,
    bodies: Vec<(u32, Body)>,
) -> Result<InstallProgress> {
    let mut progress = InstallProgress::default();
    for (index, body) in bodies {
        match skip_failure(writer.install_body(from, &body))?.unwrap_or(Some(false)) {
            Some(true) => progress.completed.push(index),
            Some(false) => {}
            None => progress.deferred.push((index, body)),
        }
    }
    Ok(progress)
}

fn release_bodies(writer: &Writer, releases: &[(BodyRequest, Vec<Confirmation>)]) -> Result<bool> {
    let mut has_released = false;
    for (request, confirmations) in releases {
        let _guard = writer.commit_lock.lock();
        let released = writer.store.release_body(request, confirmations);
        has_released |= skip_failure(released.map_err(Into::into))? == Some(true);
    }
    Ok(has_released)
}

impl Writer {
    /// Stores the body of a record that this member has evicted. Returns whether the record is
    /// complete afterwards. It stores nothing on a member outside the record's residency.
    ///
    /// # Errors
    /// Those of [`Store::install_body`].
    pub fn install_fetched(&self, fetched: &Fetched) -> Result<bool> {
        if !fetched.record.residency().includes(self.store.node()) {
            return Ok(false);
        }
        let Some(body) = &fetched.body else { return Ok(true) };
        Ok(self.install_body(&fetched.holder, body)? == Some(true))
    }

    /// Returns whether the record is complete afterwards, or `None` if `body` has a write that
    /// this member has not received. That write could still be lost, or be above a tombstone.
    fn install_body(&self, from: &str, body: &Body) -> Result<Option<bool>> {
        let _guard = self.commit_lock.lock();
        self.store.sync()?;
        if !self.store.view().has_received_all(body)? {
            return Ok(None);
        }
        if !self.gate.read().members.contains(from) {
            return Ok(Some(false));
        }
        Ok(Some(self.store.install_body(body)?))
    }
}
