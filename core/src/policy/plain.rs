//! Plain names. With `names = "plain"`, a tenant's clients say `orders`, and the broker stores `T.acme.orders`.
//!
//! A broker [resolves](TenantPolicy::resolve) each name that a client gives before it decides anything, so resolving
//! grants nothing. It remembers the [form](TenantPolicy::form) of each subscription, and
//! [presents](TenantPolicy::present) the names in a message to those that were made with plain names. All else sees
//! stored names only.

use std::borrow::Cow;

use super::destination::{first_segment, trim};
use super::{
    COMMON_DEAD_LETTER_QUEUE, Destination, Kind, NO_REPLY_ACROSS_BRIDGE, Place, Principal, QUARANTINE, Rules,
    TenantPolicy, advisory, inspection_request,
};
use crate::{Identity, Tenant};

/// Stands for an empty segment, which a stored name cannot have: `orders.` is stored as `T.acme.orders.~`. So that no
/// two names are stored alike, a segment that consists of this character gains one more.
const FILLER: char = '~';
/// How the names start at which ActiveMQ's scheduler and statistics plugin take requests, in any case.
const BROKER_SERVICES: [&str; 2] = ["ActiveMQ.Scheduler.Management", "ActiveMQ.Statistics."];

/// How one subscription sees its tenant's names. It is fixed when the subscription is made, and outlasts a change of
/// the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// It sees names as they are stored.
    Stored,
    /// It sees names as [`TenantPolicy::present`] gives them.
    Plain,
    /// It is a composite with members of both forms: ask [`Destination::takes_as_stored`] for each message.
    Mixed,
}

impl TenantPolicy {
    /// Whether `who` is an agent whose tenant's policy says `names = "plain"`. A superuser or a bridge never is.
    pub fn has_plain_names(&self, who: &Principal) -> bool {
        who.client().and_then(|me| self.rules(me.tenant)).is_some_and(Rules::plain_names)
    }

    /// The stored name for a name that `who` gives, member by member in a composite. The type does not change. The
    /// result is borrowed exactly if it is the name that was given, as it always is for a client without plain names.
    ///
    /// These stay as they are: a name that starts with `T.`, a temporary destination, a name in the tenant's own
    /// `legacy_destinations`, a shared flat name, and the broker's own destinations, such as `ActiveMQ.DLQ`. In an
    /// advisory topic or an [`InspectionRequest`](super::InspectionRequest), the destination that it is about is
    /// resolved. Any other name gets the tenant's prefix.
    pub fn resolve<'a>(&self, who: &Principal, given: Destination<'a>) -> Cow<'a, str> {
        match who.identity().filter(|_| self.has_plain_names(who)) {
            Some(me) => {
                rewrite(given, |_, name| (!self.keeps(&me.tenant, name)).then(|| prefixed(&me.tenant, name).into()))
            }
            None => given.name.into(),
        }
    }

    /// The plain name that [`resolve`](Self::resolve) turns into `stored`, or else `stored` itself, as for another
    /// tenant's name. It does not look at the policy's `names`: call it for a subscription whose [`Form`] says so.
    pub fn present<'a>(&self, who: &Principal, stored: Destination<'a>) -> Cow<'a, str> {
        let Some(me) = who.identity().filter(|_| who.client().is_some()) else { return stored.name.into() };
        let is_composite = stored.name.contains(',');
        rewrite(stored, |member, name| {
            let below = name.strip_prefix("T.")?.strip_prefix(me.tenant.as_str())?.strip_prefix('.')?;
            let plain = without_fillers(below)?;
            let reads_otherwise = plain.is_empty()
                || trim(&plain).len() < plain.len()
                || name == member.name && Destination { name: &plain, ..member }.subject() != Some(&plain)
                || name != member.name && plain == ">"
                || is_composite && Destination::parse(&plain).name.len() < plain.len();
            (!reads_otherwise && !self.keeps(&me.tenant, &plain)).then_some(plain)
        })
    }

    /// The `reply-to` that `who` is shown in place of `stored`, whatever the [`Form`] of its subscription. If the form
    /// is plain, [`present`](Self::present) comes after this.
    ///
    /// A name outside `T.` that is not the tenant's, such as a guest's legacy name `jobs`, would resolve to the tenant's
    /// own `jobs`, and the guest could steer an answer there. It is shown as `T.~.jobs`, where nobody may write.
    pub fn fence_reply_to<'a>(&self, who: &Principal, stored: Destination<'a>) -> Cow<'a, str> {
        match who.identity().filter(|_| self.has_plain_names(who)) {
            Some(me) => {
                rewrite(stored, |_, name| (!self.keeps(&me.tenant, name)).then(|| format!("T.{FILLER}.{name}").into()))
            }
            None => stored.name.into(),
        }
    }

    /// The form in which a subscription that `who` makes now, with the name as it was given, sees names.
    pub fn form(&self, who: &Principal, given: Destination<'_>) -> Form {
        if !self.has_plain_names(who) || given.members().all(Destination::is_qualified) {
            Form::Stored
        } else if given.members().any(Destination::is_qualified) {
            Form::Mixed
        } else {
            Form::Plain
        }
    }

    /// Whether a single name means the same to a tenant with plain names as it does to the broker.
    fn keeps(&self, tenant: &Tenant, name: &str) -> bool {
        name.starts_with("T.")
            || is_brokers_own(name)
            || self.settings.legacy.owner(name) == Some(tenant)
            || !self.settings.tenant_namespacing && matches!(self.place(name), Place::Shared)
    }
}

impl Identity {
    /// The tenant-qualified form of a single plain name, which a signature binds under plain names. A name that starts
    /// with `T.` stays as it is. It is the stored name, except where a broker's settings keep a name outside `T.`.
    pub fn qualify_plain<'a>(&self, name: &'a str) -> Cow<'a, str> {
        if name.starts_with("T.") { name.into() } else { prefixed(&self.tenant, name).into() }
    }
}

impl<'a> Destination<'a> {
    /// Whether a subscription with this name, as it was given, sees a message from the single destination `stored`
    /// with stored names, because a member that was written in the qualified form matches it.
    pub fn takes_as_stored(self, stored: Destination<'_>) -> bool {
        self.members().any(|it| it.is_qualified() && it.kind == stored.kind && matches(it.name, stored.name))
    }

    fn is_qualified(self) -> bool {
        self.subject().is_some_and(|name| name.starts_with("T."))
    }

    /// The end of a single name that plain names apply to: all of it, or the destination that an advisory topic or a
    /// request to look inside the broker is about. An advisory topic that ends in `Queue.>` has none, so that it goes
    /// on covering legacy names.
    fn subject(self) -> Option<&'a str> {
        let name = match self.kind {
            Kind::Temporary => return None,
            _ if self.is_advisory() => {
                let (kind, name) = first_segment(first_segment(&self.name[advisory::PREFIX.len()..]).1?);
                name.filter(|name| matches!(kind, "Queue" | "Topic" | "*") && *name != ">")?
            }
            Kind::Topic if self.name.starts_with(inspection_request::PREFIX) => {
                first_segment(&self.name[inspection_request::PREFIX.len()..]).1?
            }
            _ => self.name,
        };
        (!name.is_empty()).then_some(name)
    }
}

/// Whether the broker gives a name a meaning that a tenant cannot have. With a prefix it would be an ordinary
/// destination, at which a client would wait for dead letters or answers that never come. As it is, it is refused.
pub(super) fn is_brokers_own(name: &str) -> bool {
    let starts_with = |start: &&str| name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start));
    [COMMON_DEAD_LETTER_QUEUE, QUARANTINE, NO_REPLY_ACROSS_BRIDGE].contains(&name)
        || BROKER_SERVICES.iter().any(starts_with)
}

/// Replaces the subject of each member, and keeps all that lies between: commas, type prefixes and options.
fn rewrite<'a>(
    whole: Destination<'a>,
    replace: impl Fn(Destination<'a>, &'a str) -> Option<Cow<'a, str>>,
) -> Cow<'a, str> {
    let (mut result, mut copied) = (String::new(), 0);
    for (member, old) in whole.members().filter_map(|member| Some((member, member.subject()?))) {
        let Some(new) = replace(member, old) else { continue };
        if old.len() == whole.name.len() {
            return new;
        }
        // A member is a slice of the whole name, so the distance between their addresses is its position.
        let start = old.as_ptr().addr() - whole.name.as_ptr().addr();
        result.extend([&whole.name[copied..start], &new]);
        copied = start + old.len();
    }
    if copied == 0 { whole.name.into() } else { (result + &whole.name[copied..]).into() }
}

fn is_filler(segment: &str) -> bool {
    segment.chars().all(|c| c == FILLER)
}

fn prefixed(tenant: &Tenant, plain: &str) -> String {
    let mut stored = String::with_capacity("T..".len() + tenant.as_str().len() + plain.len());
    stored.extend(["T.", tenant.as_str()]);
    for segment in plain.split('.') {
        stored.extend([".", segment]);
        if is_filler(segment) {
            stored.push(FILLER);
        }
    }
    stored
}

/// Undoes what [`prefixed`] does to segments. No plain name is stored with an empty segment.
fn without_fillers(below: &str) -> Option<Cow<'_, str>> {
    if !below.split('.').any(is_filler) {
        return Some(below.into());
    }
    let segments = below.split('.').map(|it| if is_filler(it) { it.strip_prefix(FILLER) } else { Some(it) });
    Some(segments.collect::<Option<Vec<_>>>()?.join(".").into())
}

/// Whether a well-formed name or wildcard matches a single name. `a.>` takes in `a` itself.
fn matches(pattern: &str, name: &str) -> bool {
    let mut segments = name.split('.');
    for wanted in pattern.split('.') {
        match (wanted, segments.next()) {
            (">", _) => return true,
            (_, Some(segment)) if wanted == "*" || wanted == segment => {}
            _ => return false,
        }
    }
    segments.next().is_none()
}
