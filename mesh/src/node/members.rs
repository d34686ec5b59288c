//! Membership changes, and the admission of senders.

use super::{Event, Node};
use crate::membership::Membership;
use crate::message::Message;
use crate::peer::Peer;
use crate::{Error, Member, Result};

impl Node {
    /// The current members, including this one unless it has been removed.
    pub fn members(&self) -> Vec<Member> {
        self.membership.members().collect()
    }

    /// Durably adds a member or changes its address, and replicates the change. A new member starts
    /// with an empty store, and counts towards quorums once it has caught up.
    ///
    /// # Errors
    /// [`Error::BadName`], [`Error::Removed`] for either member, or a failure to save the
    /// membership.
    pub fn add_member(&mut self, member: Member) -> Result<()> {
        self.membership.check_member(&self.node_name)?;
        self.change_membership(self.membership.with_member(member)?)
    }

    /// Durably and permanently removes a member. Its messages are rejected, and no quorum, forget
    /// or horizon waits for it. It is notified at its next contact, and then stops serving. Writes
    /// that only it holds are lost, and its disk is not erased. If any record has a residency, this
    /// reads every record; see [`prepare_last_copy_check`](Self::prepare_last_copy_check).
    ///
    /// # Errors
    /// [`Error::NotAMember`], [`Error::Refused`] for the last member, [`Error::Removed`] if this
    /// member has been removed, [`Error::OnlyCopy`], or a failure to save the membership.
    pub fn remove_member(&mut self, name: &str) -> Result<()> {
        self.membership.without_member(name)?;
        self.prepare_last_copy_check(name).run()?;
        self.force_remove_member(name)
    }

    /// As [`remove_member`](Self::remove_member), even if the member holds the only copy of some
    /// bodies. Those records keep only their stub fields.
    ///
    /// # Errors
    /// As `remove_member`, except for [`Error::OnlyCopy`].
    pub fn force_remove_member(&mut self, name: &str) -> Result<()> {
        self.membership.check_member(&self.node_name)?;
        self.change_membership(self.membership.without_member(name)?)
    }

    /// The names of the members that have been removed.
    pub fn list_removed_members(&self) -> Vec<String> {
        self.membership.list_removed().map(Into::into).collect()
    }

    /// Encodes this node's name and membership, for a receiver that may not know it.
    pub(crate) fn create_introduction(&self) -> Vec<u8> {
        let name = self.node_name.clone();
        let membership = self.membership.clone();
        self.encode_message(Message::Introduction { name, membership })
    }

    /// Handles the notice from the member `from` that this member has been removed.
    pub(crate) fn handle_removal_notice(&mut self, from: &str) -> Result<()> {
        self.membership.check_member(from)?;
        self.change_membership(self.membership.with_removal(&self.node_name))
    }

    /// Succeeds if `from` is a member, or if its `message` shows that it has been added.
    pub(super) fn check_sender(&mut self, from: &str, message: &Message) -> Result<()> {
        let checked = self.membership.check_member(from);
        match (&checked, message.get_membership()) {
            (Err(Error::Removed(_)), Some(_)) => self.send(from, Message::Removed),
            (Err(Error::NotAMember(_)), Some(theirs))
                if theirs.check_member(from).is_ok() && theirs.shares_secret(&self.membership) =>
            {
                return Ok(());
            }
            _ => {}
        }
        checked
    }

    pub(super) fn change_membership(&mut self, membership: Membership) -> Result<()> {
        if membership == self.membership {
            return Ok(());
        }
        let is_removed = membership.is_removed(&self.node_name);
        // Saving also syncs every batch accepted under the old membership, as the horizon requires.
        let saved = membership.save(&self.store);
        // A removed member stops serving even if its disk has failed.
        if saved.is_ok() || is_removed {
            if is_removed && !self.availability.is_removed {
                tracing::error!("this member has been removed from the mesh, and serves no more");
            }
            self.adopt_membership(membership);
            self.events.push_back(Event::MembersChanged);
            self.save_state()?;
        }
        saved
    }

    pub(super) fn adopt_membership(&mut self, membership: Membership) {
        self.peers.retain(|name, _| membership.check_member(name).is_ok());
        self.inbound.stuck.retain(|name, _| membership.check_member(name).is_ok());
        for name in membership.names().filter(|name| *name != self.node_name) {
            if !self.peers.contains_key(name) {
                self.counter += 1;
                self.peers.insert(name.into(), Peer::new(self.counter, self.tracker.held()));
            }
        }
        if membership.is_removed(&self.node_name) {
            self.peers.values_mut().for_each(|peer| peer.outbound = None);
        }
        self.writer.gate.write().members = membership.names().map(Into::into).collect();
        self.membership = membership;
        self.publish_availability();
        self.restart_horizon_agreement();
    }
}
