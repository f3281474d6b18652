//! The grants that let the owner of a shared destination answer a guest's request. The core decides each.

use std::sync::{MutexGuard, PoisonError};

use tenantry_core::policy::{self, Creator, Decision, Principal, ReplyGrants, TenantPolicy};
use tenantry_node::now;

use super::Guard;
use crate::address::Address;
use crate::message::Message;

impl Guard {
    fn grants(&self) -> MutexGuard<'_, ReplyGrants> {
        self.grants.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Remembers the grants that a guest's request makes, as `from` sends or delivers it. `creator` made its
    /// `reply-to`, if that is a temporary destination.
    pub(crate) fn grant_reply(&self, from: &Principal, request: &Message, creator: Creator<'_>) {
        let Some(address) = &request.reply_to else { return };
        let reply_to = match address.kind.is_temporary() {
            true => policy::ReplyTo::Temporary(&address.name, creator),
            false => policy::ReplyTo::Named(address.for_policy()),
        };
        let (sender, destination) = (request.envelope.sender.as_deref(), request.envelope.destination.for_policy());
        for grant in self.trust.policy().reply_grants(from, sender, destination, reply_to) {
            self.grants().insert(grant, now());
        }
    }

    /// Allows a send that `decision` denies if it answers a guest.
    pub(super) fn or_reply(
        &self,
        policy: &TenantPolicy,
        decision: Decision,
        who: &Principal,
        to: &Address,
    ) -> Decision {
        if decision.is_allowed() {
            return decision;
        }
        policy.decide_reply(decision, &self.grants(), who, to.for_policy(), now())
    }

    pub(crate) fn expire_grants(&self) {
        self.grants().expire(now());
    }
}
