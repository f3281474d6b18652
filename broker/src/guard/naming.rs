//! Plain names: the names that a client gives are resolved, and those that it is shown are presented. The core has the
//! rules.

use std::borrow::Cow;

use tenantry_core::policy::{Action, Form, Mode, Principal, TenantPolicy};
use tenantry_node::audit::Kind;

use super::{Caller, Guard};
use crate::address::Address;

/// How one client's names and the stored ones correspond now.
pub(crate) struct Naming<'a> {
    policy: TenantPolicy,
    who: Option<&'a Principal>,
    scope: &'a str,
}

/// The form in which a subscription sees names. It is fixed when the subscription is made.
pub(crate) enum View {
    Stored,
    /// It sees plain names, except in the messages of these members, which it gave in the qualified form.
    Plain(Box<[Address]>),
}

impl Guard {
    /// Nothing is renamed unless policy is enforced.
    pub(crate) fn naming<'a>(&self, caller: &'a Caller) -> Naming<'a> {
        Naming {
            policy: self.trust.policy(),
            who: caller.principal.as_deref().filter(|_| self.enforces()),
            scope: caller.scope(),
        }
    }

    /// The destination that enforcement would decide on. It differs from `address` only in audit mode, which leaves a
    /// plain name as it is, and reports the name that it would get.
    pub(super) fn as_enforced(&self, caller: &Caller, action: Action, address: &Address) -> Address {
        let Some(who) = caller.principal.as_deref().filter(|_| self.settings.mode() == Mode::Audit) else {
            return address.clone();
        };
        let naming = Naming { policy: self.trust.policy(), who: Some(who), scope: caller.scope() };
        let stored = naming.resolve(address.clone());
        if stored != *address && naming.policy.decide(who, action, stored.for_policy()).is_allowed() {
            let event = caller.event(Kind::WouldRename).action(action).destination(address);
            self.audit.record(event.reason(format!("enforcement stores it as {stored}")));
        }
        stored
    }
}

impl Naming<'_> {
    /// The stored name for one that the client gave. It has not been checked.
    pub(crate) fn resolve(&self, given: Address) -> Address {
        match self.who.map(|who| self.policy.resolve(who, given.for_policy())) {
            Some(Cow::Owned(stored)) => Address::new(given.kind, &stored),
            _ => given.scoped(self.scope),
        }
    }

    /// The plain name for a stored one.
    pub(crate) fn present(&self, stored: Address) -> Address {
        let plain = self.who.map(|who| Address::new(stored.kind, &self.policy.present(who, stored.for_policy())));
        plain.unwrap_or(stored)
    }

    /// The name by which a temporary destination was made, if that was in the client's own scope.
    pub(crate) fn unscope(&self, stored: Address) -> Address {
        stored.unscoped(self.scope).map(|name| Address::new(stored.kind, name)).unwrap_or(stored)
    }

    /// The `reply-to` that the client is shown, before that is presented. An answer to it cannot go astray.
    pub(crate) fn fence_reply_to(&self, stored: Address) -> Address {
        match self.who.map(|who| self.policy.fence_reply_to(who, stored.for_policy())) {
            Some(Cow::Owned(fenced)) => Address::new(stored.kind, &fenced),
            _ => stored,
        }
    }

    /// The selector of a subscription to the `given` members, with stored names in place of plain ones.
    pub(crate) fn resolve_selector<'t>(&self, given: &[Address], selector: &'t str) -> Cow<'t, str> {
        let resolve = |member: &Address| Some(self.policy.resolve_selector(self.who?, member.for_policy(), selector));
        given.iter().filter_map(resolve).find(|resolved| resolved != selector).unwrap_or(selector.into())
    }

    /// The view of a subscription to these members, as the client gave them.
    pub(crate) fn view(&self, given: &[Address]) -> View {
        let is_stored =
            |it: &&Address| self.who.is_none_or(|who| self.policy.form(who, it.for_policy()) == Form::Stored);
        let qualified: Box<[_]> = given.iter().filter(is_stored).cloned().collect();
        if qualified.len() == given.len() { View::Stored } else { View::Plain(qualified) }
    }
}

impl View {
    /// Whether the names in a message from `destination` are presented.
    pub(crate) fn is_plain_for(&self, destination: &Address) -> bool {
        let takes = |member: &Address| member.for_policy().takes_as_stored(destination.for_policy());
        matches!(self, Self::Plain(qualified) if !qualified.iter().any(takes))
    }
}
