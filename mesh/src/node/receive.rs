//! Checking and dispatching a peer's messages.

use std::time::Duration;

use super::Node;
use crate::message::{Envelope, Message};
use crate::state::JoinStage;
use crate::{Error, Result};

impl Node {
    /// Handles a message from the authenticated node `from`. Also pass the messages of unknown and
    /// removed nodes: a new member introduces itself, and a removed one is notified.
    ///
    /// # Errors
    /// [`Error::MalformedMessage`], [`Error::Protocol`], [`Error::NotAMember`], [`Error::Removed`]
    /// or the store's errors. Each affects only this message.
    pub fn receive(&mut self, now: Duration, from: &str, bytes: &[u8]) -> Result<()> {
        self.now = self.now.max(now);
        let envelope = self.decode_message(from, bytes)?;
        if !self.needs_store(&envelope.message) {
            return self.dispatch_message(from, envelope);
        }
        if !self.store_access.has_deferred_messages()
            && let Some(result) = self.try_with_store(|node| node.dispatch_message(from, envelope))
        {
            return result;
        }
        self.store_access.defer_message(from, bytes);
        Ok(())
    }

    pub(super) fn receive_deferred(&mut self, from: &str, bytes: &[u8]) -> Result<()> {
        let envelope = self.decode_message(from, bytes)?;
        self.dispatch_message(from, envelope)
    }

    fn decode_message<'a>(&mut self, from: &str, bytes: &'a [u8]) -> Result<Envelope<'a>> {
        self.membership.check_member(&self.node_name)?;
        let decoded = Envelope::decode(bytes);
        if let Err(error @ Error::Protocol(version)) = &decoded
            && let Some(peer) = self.peers.get_mut(from)
        {
            if peer.incompatible_protocol.replace(*version).is_none() {
                tracing::error!(peer = from, %error, "a peer is refused");
            }
            // The peer may hold data, so this node is not the first of a new mesh.
            self.end_bootstrap(true);
        }
        let envelope = decoded?;
        self.check_sender(from, &envelope.message)?;
        Ok(envelope)
    }

    fn needs_store(&self, message: &Message) -> bool {
        match message {
            Message::Ack(_)
            | Message::Confirmation(_)
            | Message::RequestBodies { .. }
            | Message::Bodies { .. }
            | Message::RequestHoldings { .. }
            | Message::Holdings { .. }
            | Message::RequestMarkers { .. }
            | Message::OfferSnapshot { .. } => false,
            Message::Status(_) | Message::Introduction { .. } => message
                .get_membership()
                .is_some_and(|theirs| self.membership.merged_with(theirs) != self.membership),
            _ => true,
        }
    }

    fn dispatch_message(&mut self, from: &str, envelope: Envelope) -> Result<()> {
        let Envelope { incarnation, message } = envelope;
        if let Some(theirs) = message.get_membership() {
            self.change_membership(self.membership.merged_with(theirs))?;
        }
        self.membership.check_member(&self.node_name)?;
        let is_current =
            self.peers.get(from).is_some_and(|peer| peer.incarnation == Some(incarnation));
        match message {
            Message::Status(status) => self.handle_status(from, incarnation, status),
            Message::Introduction { .. } => Ok(()),
            Message::Removed => self.handle_removal_notice(from),
            // The sender's incarnation has ended, or has not yet sent a status.
            _ if !is_current => Ok(()),
            Message::Batch(batch) => {
                // Save the stage first, so that a partly filled store is not ready after a crash.
                if self.is_state_dirty && self.state.stage != JoinStage::Joined {
                    self.save_state()?;
                }
                self.handle_batch(from, batch)
            }
            Message::Ack(ack) => {
                self.handle_ack(from, ack);
                Ok(())
            }
            Message::Forgets { after, up_to, requests, .. } => {
                self.handle_forgets(from, after, up_to, requests)
            }
            Message::RequestMarkers { after, hash } => {
                self.handle_markers_request(from, after, hash)
            }
            Message::Markers { after, page, requests, is_last, .. } => {
                self.handle_markers(from, after, page, requests, is_last)
            }
            Message::OfferSnapshot { required_forgets_revision } => {
                self.handle_snapshot_offer(from, required_forgets_revision);
                Ok(())
            }
            Message::RequestConfirmation(writes) => self.handle_confirmation_request(from, writes),
            Message::RequestBodies { id, requests } => {
                self.handle_body_request(from, id, requests);
                Ok(())
            }
            Message::Bodies { id, page } => self.handle_bodies(from, id, page),
            Message::RequestHoldings { id, requests } => {
                self.handle_holding_request(from, id, requests);
                Ok(())
            }
            Message::Holdings { id, confirmations } => {
                self.handle_holdings(from, id, confirmations);
                Ok(())
            }
            Message::Confirmation(confirmation) => {
                self.handle_confirmation(from, confirmation);
                Ok(())
            }
        }
    }
}
