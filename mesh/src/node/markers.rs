//! Fetching forget markers at startup. A member may have been restored from before a forget, and
//! catching up can take long. It therefore fetches each peer's markers first, and serves reads only
//! after that or a timeout.
//!
//! Complete requests are sent with their markers, and no batch is accepted before them. A member
//! thus knows that a forget is complete before it holds a re-creation of the key, and does not
//! erase that when a peer still reports the forget as pending.

use applyonce::integration::{Marker, codec};
use applyonce::{Op, Write};

use super::Node;
use crate::Result;
use crate::forget::{ForgetRequest, MAX_PAGE_BYTES};
use crate::hash::hash_value;
use crate::message::Message;
use crate::peer::MarkerFetch;

const MARKERS_PER_PAGE: usize = 256;

impl Node {
    /// Requests the next page of markers from the peer `name`, unless all have been fetched.
    pub(super) fn request_markers(&mut self, name: &str) -> Result<()> {
        let Some(peer) = self.peers.get(name).filter(|peer| peer.is_reachable) else {
            return Ok(());
        };
        let (after, hash) = match &peer.markers {
            MarkerFetch::NotStarted => (None, self.hash_markers()?),
            MarkerFetch::After(marker) => (Some(marker.clone()), 0),
            MarkerFetch::Done => return Ok(()),
        };
        self.send(name, Message::RequestMarkers { after, hash });
        Ok(())
    }

    fn hash_markers(&self) -> Result<u128> {
        let mut sum = self.requests.hash_complete()?;
        for marker in self.store.view().markers(None) {
            sum = sum.wrapping_add(hash_value(&marker?));
        }
        Ok(sum)
    }

    pub(super) fn handle_markers_request(
        &mut self,
        from: &str,
        after: Option<Marker>,
        hash: u128,
    ) -> Result<()> {
        let mut page = Vec::new();
        let mut requests = Vec::new();
        let mut is_last = true;
        let has_same_markers = after.is_none() && hash == self.hash_markers()?;
        if !has_same_markers {
            let mut byte_count = 0;
            for marker in self.store.view().markers(after.as_ref()) {
                if page.len() == MARKERS_PER_PAGE || byte_count >= MAX_PAGE_BYTES {
                    is_last = false;
                    break;
                }
                let marker = marker?;
                let first_index = requests.len();
                requests.extend(
                    self.requests.list_pending_for_key(&marker.table, &marker.key).cloned(),
                );
                for request in self.requests.list_complete(Some((&marker.table, &marker.key))) {
                    requests.push(request?);
                }
                byte_count += codec::encode(&(&marker, &requests[first_index..])).len();
                page.push(marker);
            }
        }
        let membership = self.membership.clone();
        self.send(from, Message::Markers { after, page, requests, membership, is_last });
        Ok(())
    }

    pub(super) fn handle_markers(
        &mut self,
        from: &str,
        after: Option<Marker>,
        mut page: Vec<Marker>,
        requests: Vec<ForgetRequest>,
        is_last: bool,
    ) -> Result<()> {
        let expected_progress = after.map_or(MarkerFetch::NotStarted, MarkerFetch::After);
        if self.peers.get(from).is_none_or(|peer| peer.markers != expected_progress) {
            return Ok(());
        }
        self.merge_requests(requests)?;
        self.raise_markers(&page)?;
        let next = match page.pop() {
            Some(marker) if !is_last => MarkerFetch::After(marker),
            _ => MarkerFetch::Done,
        };
        if let Some(peer) = self.peers.get_mut(from) {
            // The peer sends no batch until a status reports this.
            peer.is_status_due |= next == MarkerFetch::Done;
            peer.markers = next;
        }
        self.request_markers(from)
    }

    pub(super) fn raise_markers(&mut self, markers: &[Marker]) -> Result<()> {
        let view = self.store.view();
        let mut erasures = Vec::new();
        for Marker { table, key, version } in markers {
            if view.forgotten_at(table, key)? < Some(*version) {
                let erased = Op::Erased { forgotten_at: *version };
                erasures.push(Write::new(table, key, erased).at(*version));
            }
        }
        if !erasures.is_empty() {
            self.store
                .write(|draft| erasures.into_iter().try_for_each(|erasure| draft.write(erasure)))?;
        }
        Ok(())
    }
}
