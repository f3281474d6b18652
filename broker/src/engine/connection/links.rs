//! What a connection does only for a bridge: naming temporary destinations as links know them, and keeping from it the
//! tenants that it does not carry.

use std::sync::Arc;

use tenantry_core::policy::{Action, NO_REPLY_ACROSS_BRIDGE, Reason};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::subscriptions::Placed;
use super::{Connection, Receipt};
use crate::address::{Address, Kind};
use crate::engine::shard::Work;
use crate::engine::{AckMode, Delivered, Disposition, Engine, Settle, Subscribe, SubscriptionId};
use crate::message::Message;

impl Connection<'_> {
    /// The temporary destination of this broker that a bridge names by its link name, if it does.
    pub(super) fn home_of(&self, address: &Address) -> Option<Address> {
        self.is_checked_as_bridge().then(|| self.look_at(address, |engine| engine.home_of(address)))?
    }

    /// Makes the stand-in for the `reply-to` of a request that a bridge has brought, so that it can be answered at once.
    pub(super) fn add_stand_in_for(&self, request: &Message) {
        let Some(reply_to) = request.reply_to.as_ref().filter(|it| it.link_name().is_some()) else { return };
        // At the tenant's limit the request is still delivered, and a reply to it is refused.
        if self.is_checked_as_bridge() {
            let peer = Some(self.caller.label.clone());
            _ = self
                .shards()
                .with(&self.shards().shard_of(reply_to), Work::Routine, |it| it.add_stand_in(peer, reply_to));
        }
    }

    /// Whether a bridge brings this for a temporary destination that has gone meanwhile. It is dropped, as it would have
    /// been with the destination if it had come a moment earlier.
    pub(super) fn is_late_reply(&self, engine: &Engine, message: &Message) -> bool {
        let to = &message.envelope.destination;
        to.kind.is_temporary() && self.is_checked_as_bridge() && engine.queues.temporary(to).is_err()
    }

    /// Whether a bridge will send a refused message again, so that no later one may get in before it. It makes a dead
    /// letter instead of a reply, and of a message that is too large ever to get in.
    pub(super) fn will_send_again(&self, kind: Kind, why: &Error) -> bool {
        let is_refused_alone = self.refuses_topics_alone && kind == Kind::Topic && why.kind() == ErrorKind::Denied;
        self.caller.is_bridge() && why.kind() != ErrorKind::TooLarge && !kind.is_temporary() && !is_refused_alone
    }

    /// Gives a message on its way to a bridge the `reply-to` that the bridge may know, and says whether it may go.
    pub(super) fn prepare_for_link(&mut self, Delivered { subscription, message, .. }: &mut Delivered) -> bool {
        let Some(bridge) = self.caller.principal.as_deref() else { return true };
        let to = &message.envelope.destination;
        // A durable subscription across tenants may have collected this while the bridge carried more of them.
        if self.subscriptions.get(subscription).is_some_and(|it| it.is_filtered)
            && !self.broker.guard.trust.policy().decide(bridge, Action::Read, to.for_policy()).is_allowed()
        {
            self.settle(Settle::one(*subscription, message.id(), Disposition::Ack), None, None);
            return false;
        }
        if let Some(local) = message.reply_to.as_ref().filter(|it| it.kind.is_temporary()) {
            let creator = self.look_at(local, |engine| engine.creator(local)).and_then(|(_, creator)| creator);
            let name = self.broker.guard.trust.policy().name_across(bridge, &local.name, creator.as_deref());
            let across = name.map_or(Address::queue(NO_REPLY_ACROSS_BRIDGE), |name| Address::new(local.kind, &name));
            Arc::make_mut(message).reply_to = Some(across);
        }
        true
    }

    /// Says whether a request is a bridge's durable subscription across tenants. It fails unless the messages of such a
    /// one can be settled one by one, which [`prepare_for_link`](Self::prepare_for_link) needs.
    pub(super) fn check_wide_durable(&self, request: &Subscribe) -> Result<bool> {
        let bridge = self.caller.principal.as_deref();
        let Some(bridge) = bridge.filter(|_| request.durable.is_some() && self.is_checked_as_bridge()) else {
            return Ok(false);
        };
        let policy = self.broker.guard.trust.policy();
        let reason = |it: &Address| policy.decide(bridge, Action::Read, it.for_policy()).reason();
        match request.addresses.iter().find(|it| reason(it) == Reason::Filtered) {
            Some(wide) if request.ack != AckMode::Individual => Err(ErrorKind::Denied.because(format!(
                "a durable subscription to {} must name one tenant, or use ack:client-individual",
                Quoted(&wide.name)
            ))),
            wide => Ok(wide.is_some()),
        }
    }

    /// The link name that a request browses, which is how a bridge asks to be told when that destination is gone.
    pub(super) fn watched_by<'r>(&self, request: &'r Subscribe) -> Option<&'r Address> {
        let [address] = &request.addresses[..] else { return None };
        (request.browse && address.link_name().is_some()).then_some(address)
    }

    pub(super) fn watch(&mut self, id: SubscriptionId, address: &Address, receipt: &mut Receipt) -> Result<()> {
        let shard = self.shards().shard_of(address).id;
        self.at(shard, Work::Routine, |this, engine| {
            engine.watch(this.id, id, address)?;
            this.conclude(engine, Ok(()), receipt.take());
            engine.tell_watchers(address);
            this.place(Some(Placed::watching(shard)), id);
            Ok(())
        })
    }
}
