//! Reading a record through a member that holds its body.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use applyonce::residency::{Body, BodyRequest};

use crate::bodies::BodyPage;
use crate::message::Message;
use crate::{Error, Event, Fetched, Node, RequestId, Result};

/// The running reads, by the identifier of their messages.
#[derive(Default)]
pub struct BodyReads(BTreeMap<u64, Read>);

struct Read {
    id: RequestId,
    request: BodyRequest,
    /// The peer that was asked last, followed by those that have yet to be.
    sources: VecDeque<String>,
    deadline: Duration,
}

impl BodyReads {
    pub fn is_awaiting(&self, id: u64) -> bool {
        self.0.contains_key(&id)
    }
}

impl Node {
    /// Reads a record as its residents do, and stores nothing. [`Event::Fetched`] follows, with
    /// [`Error::BodyUnavailable`] if no reachable member has the whole body. Each peer has
    /// [`retry_interval`](crate::Config::retry_interval) to respond.
    ///
    /// # Errors
    /// [`Error::NotReady`], [`Error::Removed`], or the store's errors.
    pub fn fetch(&mut self, now: Duration, table: &str, key: &[u8]) -> Result<RequestId> {
        self.now = self.now.max(now);
        self.membership.check_member(&self.node_name)?;
        if !self.is_ready() {
            return Err(Error::NotReady);
        }
        let id = self.allocate_request_id();
        let view = self.store.view();
        let mut record = view.get(table, key)?;
        let request = view.request_body(table, key)?;
        if record.lacks_body() {
            let residents = request.residents.iter().map(String::as_str).collect();
            let sources = self.list_body_sources(&residents).into();
            let message_id = self.allocate_body_request_id();
            self.send_read(message_id, Read { id, request, sources, deadline: self.now });
            return Ok(id);
        }
        // A non-resident that has not released the body yet hides it from its own reads.
        if !record.residency().includes(&self.node_name)
            && let Some(body) = view.export_body(&request)?
        {
            record = view.read_body(&body)?.unwrap_or(record);
        }
        let fetched = Fetched { record, holder: self.node_name.clone(), body: None };
        self.events.push_back(Event::Fetched(id, Ok(Box::new(fetched))));
        Ok(id)
    }

    fn send_read(&mut self, message_id: u64, mut read: Read) {
        let Some(source) = read.sources.front() else {
            let error = Error::BodyUnavailable { residents: read.request.residents };
            return self.events.push_back(Event::Fetched(read.id, Err(error)));
        };
        let requests = vec![read.request.clone()];
        self.send(source, Message::RequestBodies { id: message_id, requests });
        read.deadline = self.now + self.config.retry_interval;
        self.bodies.reads.0.insert(message_id, read);
    }

    pub(super) fn handle_read_response(
        &mut self,
        from: &str,
        id: u64,
        page: BodyPage,
    ) -> Result<()> {
        let body = page.bodies.into_iter().next().map(|(_, body)| body);
        let fetched = body.map(|body| self.read_body(from, body)).transpose()?.flatten();
        let Some(mut read) = self.bodies.reads.0.remove(&id) else { return Ok(()) };
        if let Some(fetched) = fetched {
            self.events.push_back(Event::Fetched(read.id, Ok(Box::new(fetched))));
        } else if read.sources.pop_front_if(|source| source == from).is_some() {
            self.send_read(id, read);
        } else {
            self.bodies.reads.0.insert(id, read);
        }
        Ok(())
    }

    fn read_body(&self, holder: &str, body: Body) -> Result<Option<Fetched>> {
        let Some(record) = self.store.view().read_body(&body)? else { return Ok(None) };
        // The holder may have an earlier write above the tombstone of a pending forget.
        if self.requests.list_pending_for_key(record.table(), record.key()).next().is_some() {
            return Ok(None);
        }
        Ok(Some(Fetched { record, holder: holder.into(), body: Some(body) }))
    }

    /// Asks the next peer for each read whose peer has timed out or become unreachable.
    pub(in crate::node) fn advance_body_reads(&mut self) {
        let has_failed = |_: &u64, read: &mut Read| {
            let source = read.sources.front().and_then(|name| self.peers.get(name));
            self.now >= read.deadline || source.is_none_or(|peer| !peer.is_reachable)
        };
        let failed: Vec<_> = self.bodies.reads.0.extract_if(.., has_failed).collect();
        for (message_id, mut read) in failed {
            read.sources.pop_front();
            self.send_read(message_id, read);
        }
    }
}
