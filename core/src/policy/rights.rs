//! What an agent may do: within its tenant by its groups, and within another by that tenant's shares.

use super::advisory::is_advisory;
use super::copies::DEAD_LETTER_SUFFIX;
use super::destination::first_segment;
use super::pattern::Target;
use super::plain::is_brokers_own;
use super::principal::Actor;
use super::{Action, Destination, Kind, Pattern, Place, Principal, Reason, Rights, Rules, Share, TenantPolicy};
use crate::bundle::PolicyRecord;
use crate::text::Quoted;
use crate::ticket::{SEPARATOR, TicketHolder};
use crate::{Group, Groups, Identity};

/// The agent that a decision is about.
#[derive(Clone, Copy, Debug)]
pub(super) struct Client<'a> {
    pub(super) tenant: &'a str,
    /// `None` for a durable subscription that was stored with only its tenant.
    pub(super) identity: Option<&'a Identity>,
    pub(super) groups: &'a Groups,
    /// For the holder of a ticket, whose signer the other fields then describe.
    pub(super) ticket: Option<&'a TicketHolder>,
}

impl<'a> Client<'a> {
    pub(super) fn new(identity: &'a Identity, groups: &'a Groups) -> Self {
        Self { tenant: identity.tenant.as_str(), identity: Some(identity), groups, ticket: None }
    }

    /// Whether `<region>_<agent>` is this client's inbox. That of a ticket's holder is `<region>_<signer>~<holder>`,
    /// and that of a foreign certificate is `<region>_@<CA>_<common name>`.
    fn owns_inbox(self, region: &str, agent: &str) -> bool {
        if agent.starts_with('@') {
            return self.identity.is_none_or(|me| me.has_foreign_inbox(region, agent));
        }
        let (agent, holder) = agent.split_once(SEPARATOR).map_or((agent, None), |(agent, rest)| (agent, Some(rest)));
        self.identity.is_none_or(|me| {
            region == me.region.as_str()
                && agent == me.agent.as_str()
                && holder == self.ticket.map(|it| it.name.as_str())
        })
    }

    /// The groups that limit the agent: those in its certificate, or else the default group if `rules` defines one. An
    /// agent with no such group may use its tenant's whole subtree.
    fn binding_groups(self, rules: Option<&Rules>) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
        let by_default = self.groups.is_empty() && rules.is_some_and(|it| it.groups.contains_key(Group::DEFAULT));
        self.groups.iter().map(Group::as_str).chain(by_default.then_some(Group::DEFAULT))
    }
}

/// A reason, with the group and the share that led to it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ruling<'a> {
    pub(super) reason: Reason,
    group: Option<(&'a str, Right<'a>)>,
    share: Option<(&'a Share, Right<'a>)>,
}

impl From<Reason> for Ruling<'_> {
    fn from(reason: Reason) -> Self {
        Self { reason, group: None, share: None }
    }
}

/// One entry of a `read` or a `write` list.
#[derive(Clone, Copy, Debug)]
struct Right<'a> {
    list: &'static str,
    pattern: &'a Pattern,
}

/// Looks for a right to one target among the groups or the shares of one policy.
struct Search<'a, I> {
    /// Each group or share, with its rights.
    holders: I,
    /// The tenant that the policy's names are relative to.
    author: &'a str,
    client: Client<'a>,
}

impl<'r, H: Copy, I: Iterator<Item = (H, &'r Rights)> + Clone> Search<'_, I> {
    fn find(&self, action: Action, target: Target<'_>) -> Option<(H, Right<'r>)> {
        match action {
            Action::Read => self.read(target),
            Action::Write => self.write(target),
            Action::Create if target.in_peer_inbox => self.write(target),
            Action::Create => self.write(target).or_else(|| self.read(target)),
            // Deleting a topic takes messages from its other subscribers, which reading it does not.
            Action::Delete if target.kind == Kind::Topic => self.write(target).and(self.read(target)),
            Action::Delete => self.read(target),
        }
    }

    fn write(&self, target: Target<'_>) -> Option<(H, Right<'r>)> {
        self.holders.clone().find_map(|(holder, rights)| {
            let pattern = rights.write.iter().find(|pattern| pattern.covers(self.author, target, self.client))?;
            Some((holder, Right { list: "write", pattern }))
        })
    }

    fn read(&self, target: Target<'_>) -> Option<(H, Right<'r>)> {
        self.holders.clone().find_map(|(holder, rights)| {
            let pattern = rights.read.iter().find(|pattern| self.lets_read(pattern, target))?;
            Some((holder, Right { list: "read", pattern }))
        })
    }

    /// Dead-letter queues and the queues of virtual topics hold messages that were sent to another name. A pattern
    /// that reaches one only through a wildcard counts only if that other name may be read too.
    fn lets_read(&self, pattern: &Pattern, target: Target<'_>) -> bool {
        let covers = |target| pattern.covers(self.author, target, self.client);
        if !covers(target) {
            return false;
        }
        if target.kind == Kind::Topic {
            return true;
        }
        let source = target.below.trim_end_matches(DEAD_LETTER_SUFFIX);
        if source.len() < target.below.len()
            && !pattern.names_dead_letters()
            && !covers(Target { below: source, ..target })
        {
            return false;
        }
        match source.strip_prefix("Consumer.").and_then(|rest| first_segment(rest).1) {
            Some(topic) if topic.starts_with("VirtualTopic.") && !pattern.names_virtual_topic_queues() => {
                self.read(Target { kind: Kind::Topic, below: topic, ..target }).is_some()
            }
            _ => true,
        }
    }
}

impl TenantPolicy {
    /// The rules that govern a tenant, if any do.
    pub(super) fn rules(&self, tenant: &str) -> Option<&Rules> {
        self.bundle.policy_of(tenant).and_then(PolicyRecord::rules)
    }

    /// Decides a single, well-formed name for an agent. A ticket's holder needs its signer's right and its own.
    pub(super) fn for_tenant<'a>(&'a self, me: Client<'a>, action: Action, member: Destination<'_>) -> Ruling<'a> {
        let ruling = self.by_groups(me, action, member);
        match me.ticket {
            Some(TicketHolder { groups, .. }) if ruling.reason.allows() && !groups.is_empty() => {
                self.by_groups(Client { groups, ..me }, action, member)
            }
            _ => ruling,
        }
    }

    fn by_groups<'a>(&'a self, me: Client<'a>, action: Action, member: Destination<'_>) -> Ruling<'a> {
        let record = self.bundle.policy_of(me.tenant);
        if record.is_some_and(|record| record.removed) {
            return Reason::Removed.into();
        }
        let rules = record.and_then(PolicyRecord::rules);
        let target = |owner, below| Target { kind: member.kind, owner, below, in_peer_inbox: false };
        let (ruling, target): (Ruling<'_>, _) = match self.place(member.name) {
            Place::Subtree { tenant, below } if tenant == me.tenant => {
                let reason = self.in_subtree(me, rules, action, member.kind, below);
                (reason.into(), Some(Target { in_peer_inbox: reason == Reason::WriteToInbox, ..target(tenant, below) }))
            }
            Place::Subtree { tenant, below } => {
                (self.as_guest(me, action, target(tenant, below)), Some(target(tenant, below)))
            }
            Place::Named(tenant) if tenant == me.tenant => (Reason::OwnName.into(), Some(target(tenant, member.name))),
            Place::FlatInbox { region, agent } if me.identity.is_none_or(|me| me.home_region() == region) => {
                (inbox(me, action, region, agent).into(), None)
            }
            Place::Shared => (Reason::Shared.into(), None),
            _ if rules.is_some_and(Rules::plain_names) && is_brokers_own(member.name) => {
                (Reason::BrokersOwn.into(), None)
            }
            _ => (Reason::OutsideSubtree.into(), None),
        };
        let groups = me.binding_groups(rules);
        if !ruling.reason.allows() || ruling.reason == Reason::OwnInbox || groups.clone().next().is_none() {
            return ruling;
        }

        let holders = groups.filter_map(|group| Some((group, rules?.groups.get(group)?)));
        let search = Search { holders, author: me.tenant, client: me };
        match target.and_then(|target| search.find(action, target)) {
            Some(group) if ruling.share.is_some() => Ruling { group: Some(group), ..ruling },
            Some(group) => Ruling { group: Some(group), ..Reason::GroupRight.into() },
            None if search.holders.clone().next().is_none() => Ruling { reason: Reason::UndefinedGroups, ..ruling },
            None => Ruling { reason: Reason::OutsideGroups, ..ruling },
        }
    }

    /// Decides a name below `T.<tenant>.` as for one of that tenant's agents with the whole subtree.
    pub(super) fn in_subtree(
        &self,
        me: Client<'_>,
        rules: Option<&Rules>,
        action: Action,
        kind: Kind,
        below: &str,
    ) -> Reason {
        let (first, _) = first_segment(below);
        match first.split_once('_') {
            _ if kind == Kind::Topic || rules.is_some_and(|rules| !rules.inboxes) => Reason::OwnSubtree,
            _ if first == "*" || first == ">" => Reason::DrainsInboxes,
            Some((region, agent)) if self.is_known(region, me) => inbox(me, action, region, agent),
            _ => Reason::OwnSubtree,
        }
    }

    fn is_known(&self, region: &str, me: Client<'_>) -> bool {
        let own = me.identity.map(|identity| &identity.region);
        let mut named = [self.bundle.region()].into_iter().chain(own).chain(&self.settings.regions);
        self.bundle.get(region).is_some() || named.any(|known| known.as_str() == region)
    }

    /// Decides another tenant's name by its shares alone. A name that is not shared is denied as any foreign name
    /// is, so that a denial tells nothing of the owner.
    pub(super) fn as_guest(&self, me: Client<'_>, action: Action, target: Target<'_>) -> Ruling<'_> {
        let Some(rules) = self.rules(target.owner) else { return Reason::OutsideSubtree.into() };
        let holders = rules.shares.iter().filter(|it| it.with.contains(me.tenant)).map(|it| (it, &it.rights));
        let search = Search { holders, author: target.owner, client: me };
        let Some(share) = search.find(if action == Action::Delete { Action::Create } else { action }, target) else {
            return Reason::OutsideSubtree.into();
        };
        let reason = match self.in_subtree(me, Some(rules), Action::Read, target.kind, target.below) {
            _ if action == Action::Delete => Reason::GuestDelete,
            _ if (Destination { kind: target.kind, name: target.below }).is_dead_letter_queue() => Reason::NeverShared,
            Reason::OwnSubtree => Reason::Share,
            Reason::DrainsInboxes => Reason::DrainsInboxes,
            _ => Reason::NeverShared,
        };
        Ruling { reason, group: None, share: Some(share) }
    }

    /// Whether an agent may read every queue and topic of its tenant, apart from its peers' inboxes.
    pub(super) fn reads_whole_subtree(&self, me: Client<'_>) -> bool {
        let rules = self.rules(me.tenant);
        let groups = me.binding_groups(rules);
        let holders = groups.clone().filter_map(|group| Some(((), rules?.groups.get(group)?)));
        let search = Search { holders, author: me.tenant, client: me };
        let reads = |kind| search.read(Target { kind, owner: me.tenant, below: ">", in_peer_inbox: false }).is_some();
        groups.clone().next().is_none() || (reads(Kind::Queue) && reads(Kind::Topic))
    }

    /// Whether each of `rights` lies within one right of the agent's own groups.
    pub(super) fn has_all(&self, me: Client<'_>, rights: &Rights) -> bool {
        let rules = self.rules(me.tenant);
        let groups = me.binding_groups(rules);
        let holders = groups.clone().filter_map(|group| Some(((), rules?.groups.get(group)?)));
        let search = Search { holders, author: me.tenant, client: me };
        let has = |action, pattern: &Pattern| {
            let (owner, below) = (pattern.tenant().unwrap_or(me.tenant), &pattern.filled_for(me));
            search.find(action, Target { kind: pattern.kind(), owner, below, in_peer_inbox: false }).is_some()
        };
        groups.clone().next().is_none()
            || rights.read.iter().all(|it| has(Action::Read, it))
                && rights.write.iter().all(|it| has(Action::Write, it))
    }

    /// Whether a right of the agent's groups names consumer queues that the single virtual topic `topic` feeds.
    pub(super) fn reads_copies_of(&self, me: Client<'_>, topic: Destination<'_>) -> bool {
        let (Place::Subtree { tenant: owner, below }, Some(rules)) = (self.place(topic.name), self.rules(me.tenant))
        else {
            return false;
        };
        let target = Target { kind: topic.kind, owner, below, in_peer_inbox: false };
        let rights = me.binding_groups(Some(rules)).filter_map(|group| rules.groups.get(group));
        let mut topics = rights.flat_map(|rights| &rights.read).filter_map(Pattern::feeding_topics);
        topics.any(|topics| topics.covers(me.tenant, target, me))
    }

    /// Whether the holder of a leaf may sign a message for a single name that starts with `T.`. A signature does not
    /// say whether its name is a queue's or a topic's, so a right to write either is enough.
    pub(crate) fn may_sign(&self, signer: &Identity, groups: &Groups, name: &str) -> bool {
        // An agent's bundle does not say what other tenants' groups may do, so only their shares are checked there.
        let groups = if self.bundle.policies().hides(signer.tenant.as_str()) { &Groups::NONE } else { groups };
        let me = Client::new(signer, groups);
        let (owner, below) = first_segment(name.strip_prefix("T.").unwrap_or_default());
        let record = self.bundle.policy_of(me.tenant);
        if record.is_some_and(|record| record.removed) || (owner != me.tenant && !signer.tenant.is_ordinary()) {
            return false;
        }
        if owner == me.tenant && me.binding_groups(self.rules(me.tenant)).next().is_none() {
            return true;
        }
        let writes = |member: Destination<'_>| self.for_tenant(me, Action::Write, member).reason.allows();
        let is_plain = Destination::queue(name).is_well_formed() && !Destination::queue(name).is_wildcard();
        let answers = || below.is_some_and(|below| self.may_answer(me, owner, below));
        is_plain && (writes(Destination::queue(name)) || writes(Destination::topic(name)) || answers())
    }

    /// Whether `below` is an inbox of `guest`, which may send requests to the agent's tenant.
    fn may_answer(&self, me: Client<'_>, guest: &str, below: &str) -> bool {
        let takes_requests = |share: &Share| share.with.contains(guest) && !share.rights.write.is_empty();
        let place = self.in_subtree(me, self.rules(guest), Action::Write, Kind::Queue, below);
        guest != me.tenant
            && matches!(place, Reason::OwnInbox | Reason::WriteToInbox)
            && self.rules(me.tenant).is_some_and(|rules| rules.shares.iter().any(takes_requests))
    }

    /// Why this policy would deny an operation that a broker has logged as allowed, if the change from `before` is
    /// the cause.
    ///
    /// The log does not say which names the broker's settings give to the tenant, so any outside `T.` counts as its own.
    pub fn would_break(
        &self,
        before: &Self,
        agent: &Identity,
        groups: &Groups,
        action: Action,
        logged: Destination<'_>,
    ) -> Option<Reason> {
        if logged.kind == Kind::Temporary || !matches!(self.actor_for(agent, groups), Ok(Actor::Tenant(_))) {
            return None;
        }
        logged.members().filter(|member| !is_advisory(*member)).find_map(|member| {
            let name = if member.name.starts_with("T.") { member.name.to_owned() } else { agent.qualify(member.name) };
            let (me, member) = (Client::new(agent, groups), Destination { name: &name, ..member });
            let [earlier, later] = [before, self].map(|policy| policy.for_agent(me, action, member, member));
            (earlier.allows() && !later.allows()).then_some(later)
        })
    }

    /// For an operator, the steps by which tenant policy bears on a decision, each as a label and a sentence: whose
    /// policy governs, and the share and the group's right that cover each member of the destination.
    ///
    /// They may name other tenants, so they are not for the client.
    pub fn explain(
        &self,
        who: &Principal,
        action: Action,
        destination: Destination<'_>,
    ) -> Vec<(&'static str, String)> {
        let Some(me) = who.client() else { return Vec::new() };
        let record = self.bundle.policy_of(me.tenant);
        let rules = record.and_then(PolicyRecord::rules);
        let mut steps = Vec::from_iter(record.map(|record| ("policy", record.to_string())));
        if self.bundle.policies().hides(me.tenant) {
            steps.push((
                "policy",
                format!("this is another tenant's agent, and is not told the policy of '{}'", me.tenant),
            ));
        }
        let groups: Vec<_> = me.binding_groups(rules).collect();
        for group in groups.iter().filter(|group| rules.is_none_or(|rules| !rules.groups.contains_key(**group))) {
            steps.push(("group", format!("no policy defines group '{group}', so it has no rights")));
        }
        for member in destination.members().filter(|member| member.kind != Kind::Temporary && member.is_well_formed()) {
            let (ruling, name) = (self.for_tenant(me, action, member), Quoted(member.name));
            let owner = self.owner(member.name).filter(|owner| *owner != me.tenant);
            match (owner, ruling.share) {
                (Some(owner), Some((Share { with, .. }, Right { list, pattern }))) => {
                    steps.push(("share", format!("'{owner}' shares {list} = \"{pattern}\" with {with}")));
                }
                (Some(owner), None) => {
                    steps.push(("share", format!("no share of '{owner}' gives '{}' this right to {name}", me.tenant)));
                }
                (None, _) => {}
            }
            if let Some((group, Right { list, pattern })) = ruling.group {
                steps.push(("group", format!("group '{group}' has {list} = \"{pattern}\"")));
            } else if ruling.reason == Reason::OutsideGroups {
                steps.push(("group", format!("no right of group '{}' covers {name}", groups.join("' or '"))));
            }
        }
        steps
    }
}

fn inbox(me: Client<'_>, action: Action, region: &str, agent: &str) -> Reason {
    match action {
        _ if me.owns_inbox(region, agent) => Reason::OwnInbox,
        Action::Write | Action::Create => Reason::WriteToInbox,
        Action::Read | Action::Delete => Reason::PeerInbox,
    }
}
