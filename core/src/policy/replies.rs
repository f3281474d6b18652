//! Replies across tenants. A guest is a tenant with which another tenant, the owner, shares a destination. When a guest
//! sends a request there, the owner may send to its `reply-to` for a limited time. That permission is a grant, and is
//! the one way in which a tenant writes to another that shares nothing with it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::pattern::Target;
use super::principal::Actor;
use super::rights::Client;
use super::{
    Action, Creator, Decision, Destination, Kind, LINK_NAME_PREFIX, LinkName, Place, Principal, Reason, TenantPolicy,
};
use crate::{Groups, Identity, Tenant};

/// For how many seconds after a request its `reply-to` may be answered.
pub const REPLY_SECONDS: u64 = 600;
/// The most grants that a broker keeps for one guest tenant. A further one takes the place of that tenant's oldest.
pub const MAX_REPLY_GRANTS: usize = 10_000;

/// The `reply-to` of a request.
#[derive(Clone, Copy, Debug)]
pub enum ReplyTo<'a> {
    /// A queue or a topic.
    Named(Destination<'a>),
    /// A temporary destination, by the name that the whole broker knows it by, and who made it.
    Temporary(&'a str, Creator<'a>),
}

/// Where an answer may go, who may send it, and the request that it answers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    reply_to: Box<str>,
    is_temporary: bool,
    owner: Box<str>,
    request: Box<str>,
    request_is_topic: bool,
}

impl Key {
    /// The lowest key with these three fields.
    fn first(reply_to: &str, is_temporary: bool, owner: &str) -> Self {
        Self {
            reply_to: reply_to.into(),
            is_temporary,
            owner: owner.into(),
            request: "".into(),
            request_is_topic: false,
        }
    }
}

/// The right of a shared destination's readers to answer one guest. Only [`TenantPolicy::reply_grants`] makes one.
#[derive(Clone, Debug)]
pub struct ReplyGrant {
    key: Key,
    guest: Identity,
}

/// When a grant ends, and a serial number that tells those of one second apart.
type End = (u64, u64);

/// The grants that one broker remembers. They are not stored, and each lasts [`REPLY_SECONDS`].
#[derive(Debug, Default)]
pub struct ReplyGrants {
    grants: BTreeMap<Arc<Key>, (Identity, End)>,
    by_guest: HashMap<Tenant, BTreeMap<End, Arc<Key>>>,
    serial: u64,
}

impl ReplyGrants {
    /// Remembers a grant, or starts its time again.
    pub fn insert(&mut self, ReplyGrant { key, guest }: ReplyGrant, now: u64) {
        self.remove(&key);
        self.serial += 1;
        let (key, end) = (Arc::new(key), (now.saturating_add(REPLY_SECONDS), self.serial));
        let of_guest = self.by_guest.entry(guest.tenant.clone()).or_default();
        while let Some((&(until, _), _)) = of_guest.first_key_value()
            && (until < now || of_guest.len() >= MAX_REPLY_GRANTS)
            && let Some((_, oldest)) = of_guest.pop_first()
        {
            self.grants.remove(&oldest);
        }
        of_guest.insert(end, key.clone());
        self.grants.insert(key, (guest, end));
    }

    /// Forgets the grants for a temporary destination that is gone. A broker that lets clients choose such names
    /// must call this, because the next destination of that name may be another tenant's.
    pub fn forget_temporary(&mut self, name: &str) {
        let keys = self.grants.range(Key::first(name, true, "")..).map(|(key, _)| key);
        let keys: Vec<_> = keys.take_while(|key| *key.reply_to == *name).cloned().collect();
        keys.iter().for_each(|key| self.remove(key));
    }

    /// Frees the memory of expired grants. An expired grant allows nothing, whether or not this has been called.
    pub fn expire(&mut self, now: u64) {
        self.by_guest.retain(|_, of_guest| {
            while let Some(oldest) = of_guest.first_entry().filter(|oldest| oldest.key().0 < now) {
                self.grants.remove(&oldest.remove());
            }
            !of_guest.is_empty()
        });
    }

    /// How many grants are remembered.
    pub fn len(&self) -> usize {
        self.grants.len()
    }

    /// Whether no grant is remembered.
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    fn remove(&mut self, key: &Key) {
        if let Some((guest, end)) = self.grants.remove(key)
            && let Some(of_guest) = self.by_guest.get_mut(&guest.tenant)
        {
            of_guest.remove(&end);
        }
    }
}

impl TenantPolicy {
    /// The grants that a message to `request` makes: one for each member that its sender writes as a guest, if
    /// `reply_to` is that sender's own inbox or temporary destination. Other messages make none, and allocate nothing.
    ///
    /// A bridge's message makes them for its `stamped_sender`, if the bridge carries both tenants. So does a local
    /// client's, which is how a broker makes them again as it delivers a request that it had stored.
    pub fn reply_grants(
        &self,
        from: &Principal,
        stamped_sender: Option<&str>,
        request: Destination<'_>,
        reply_to: ReplyTo<'_>,
    ) -> Vec<ReplyGrant> {
        let is_foreign = |member: &Destination<'_>| {
            let sender = from.client().map(|it| it.tenant).or_else(|| stamped_sender?.split('|').next());
            member.kind != Kind::Temporary && self.owner(member.name).is_some_and(|owner| Some(owner) != sender)
        };
        let grant = |member: Destination<'_>| {
            let guest: Identity = match &from.actor {
                Actor::Tenant(identity) => identity.clone(),
                Actor::Bridge(..) | Actor::Local => stamped_sender?.parse().ok()?,
                Actor::Superuser(_) => return None,
            };
            let owner = self.shared_for_requests(&guest, member)?;
            if from.carries().is_some_and(|it| !it.contains(owner) || !it.contains(guest.tenant.as_str())) {
                return None;
            }
            let (name, is_temporary) = match reply_to {
                ReplyTo::Named(inbox) if !from.holds_ticket() && self.is_inbox_of(&guest, inbox) => (inbox.name, false),
                ReplyTo::Temporary(name, _) if name.starts_with(LINK_NAME_PREFIX) => {
                    LinkName::parse(name).filter(|link| *link.creator() == guest && !from.holds_ticket())?;
                    (name, true)
                }
                ReplyTo::Temporary(name, Creator::ThisConnection) if from.client().is_some() => (name, true),
                ReplyTo::Temporary(_, Creator::Other(creator))
                    if from.holds_ticket() && !from.is_same_client(creator) =>
                {
                    return None;
                }
                ReplyTo::Temporary(name, Creator::Other(creator)) if creator.identity() == Some(&guest) => (name, true),
                _ => return None,
            };
            let (request, request_is_topic) = (member.name.into(), member.kind == Kind::Topic);
            Some(ReplyGrant { key: Key { request, request_is_topic, ..Key::first(name, is_temporary, owner) }, guest })
        };
        request.members().filter(is_foreign).filter_map(grant).collect()
    }

    /// Decides a send to a single name that [`decide`](Self::decide) or [`decide_temporary`](Self::decide_temporary)
    /// has `denied`, and returns that denial unless the send answers a guest.
    ///
    /// A send is such an answer if its grant has not expired, the share still holds, and `who` may read the request's
    /// destination. The result holds for one message: a broker must not remember it, nor use it for a `reply-to`.
    pub fn decide_reply(
        &self,
        denied: Decision,
        grants: &ReplyGrants,
        who: &Principal,
        to: Destination<'_>,
        now: u64,
    ) -> Decision {
        let may_answer = !denied.is_allowed() && to.kind != Kind::Topic && !who.holds_ticket();
        let Some(me) = who.client().filter(|_| may_answer) else { return denied };
        let first = Key::first(to.name, to.kind == Kind::Temporary, me.tenant);
        let mut candidates = grants.grants.range::<Key, _>(&first..).take_while(|(key, _)| {
            (&key.reply_to, key.is_temporary, &key.owner) == (&first.reply_to, first.is_temporary, &first.owner)
        });
        let answers = candidates.any(|(key, (guest, (until, _)))| {
            let kind = if key.request_is_topic { Kind::Topic } else { Kind::Queue };
            let request = Destination { kind, name: &key.request };
            now <= *until
                && self.shared_for_requests(guest, request).is_some()
                && (key.is_temporary || self.is_inbox_of(guest, to))
                && self.may_receive(who, request)
        });
        if answers { Decision(Reason::Reply) } else { denied }
    }

    /// The owner of a single name, if one of its shares lets `guest` write there.
    fn shared_for_requests<'a>(&'a self, guest: &Identity, request: Destination<'a>) -> Option<&'a str> {
        let Place::Subtree { tenant: owner, below } = self.place(request.name) else { return None };
        let (me, target) =
            (Client::new(guest, &Groups::NONE), Target { kind: request.kind, owner, below, in_peer_inbox: false });
        let is_guest = guest.tenant.is_ordinary() && owner != me.tenant && !self.bundle.is_removed(me.tenant);
        (is_guest && self.as_guest(me, Action::Write, target).reason.allows()).then_some(owner)
    }

    fn is_inbox_of(&self, guest: &Identity, inbox: Destination<'_>) -> bool {
        let is_single = inbox.kind == Kind::Queue && inbox.members().eq([inbox]);
        let me = Client::new(guest, &Groups::NONE);
        is_single && inbox.name.starts_with("T.") && self.for_agent(me, Action::Write, inbox, inbox) == Reason::OwnInbox
    }

    /// Whether an agent may read what is sent to `request`, there or from a consumer queue that a virtual topic feeds.
    fn may_receive(&self, who: &Principal, request: Destination<'_>) -> bool {
        self.decide(who, Action::Read, request).is_allowed()
            || who.client().is_some_and(|me| self.reads_copies_of(me, request))
    }
}
