//! Keeps a connection open past the end of its leaf, when its holder has renewed.

use std::sync::Arc;

use super::{ClientId, Engine};
use crate::guard::Caller;

impl Engine {
    /// Gives a client the expiry and groups of its newer leaf, if the region has named one.
    pub(super) fn follow_renewal(&mut self, id: ClientId) {
        let (Some(renewals), Some(client)) = (&self.commons.renewals, self.clients.get_mut(&id)) else { return };
        let is_due = |second| second <= self.now / 1000;
        let Some(who) = client.principal.as_deref().filter(|who| who.renews_from().is_some_and(is_due)) else { return };
        let Some(renewed) = renewals.renewed(&self.policy, who).map(Arc::new) else { return };
        let is_regrouped = renewed.groups() != who.groups();
        if let Some(caller) = &mut client.caller {
            caller.principal = Some(renewed.clone());
            caller.regroupings += u64::from(is_regrouped);
        }
        client.principal = Some(renewed);
        if is_regrouped {
            // The connection learns of its new groups at its next turn.
            client.outbox.wake(&mut self.deferred.wakes);
            self.review_subscriptions(id);
        }
    }

    /// Gives a connection's client in a shard that is not its home the groups that it has there.
    pub(super) fn regroup(&mut self, id: ClientId, caller: &Caller) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        (client.principal, client.caller) = (caller.principal.clone(), Some(caller.clone()));
        self.review_subscriptions(id);
    }

    /// The client as it is now, if its groups have changed since it was `known`.
    pub(super) fn regrouped(&self, id: ClientId, known: &Caller) -> Option<Caller> {
        self.clients.get(&id)?.caller.as_ref().filter(|caller| caller.regroupings != known.regroupings).cloned()
    }
}
