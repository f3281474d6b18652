//! The answer to "may this client do that?", with its reason.

use std::fmt;

use super::{Destination, Principal};
use crate::text::Quoted;

/// What a client wants from a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Consume or browse.
    Read,
    /// Send, or name as `reply-to`.
    Write,
    /// Create the destination. A client may do so if it may write to it or read it.
    Create,
    /// Delete or purge the destination. A client needs the right to read it, and a group needs the right to write a
    /// topic too. Another tenant's destination can never be deleted through a share.
    Delete,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read | Self::Delete => "READ",
            Self::Write | Self::Create => "WRITE",
        })
    }
}

/// What a client may want from a broker, apart from a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Announce itself as a broker.
    ActAsBroker,
    /// Name a connection, consumer, producer, message or transaction by another connection's id.
    UseForeignId,
    /// Use distributed transactions, whose table the whole broker shares.
    Xa,
    /// Schedule a message that repeats, and so would go on after a revocation.
    ScheduleRepeats,
}

macro_rules! reasons {
    (allow { $($allow:ident: $allow_text:literal,)* } deny { $($deny:ident: $deny_text:literal,)* }) => {
        /// The rule that settled a decision. Its text names no other tenant, so a client may be told.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("Allows: ", $allow_text)] $allow,)*
            $(#[doc = concat!("Denies: ", $deny_text)] $deny,)*
        }

        impl Reason {
            pub(super) fn allows(self) -> bool {
                matches!(self, $(Self::$allow)|*)
            }

            /// The reason in words.
            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$allow => $allow_text,)*
                    $(Self::$deny => $deny_text,)*
                }
            }
        }
    };
}

reasons! {
    allow {
        Local: "a client inside the broker's process",
        Superuser: "a superuser",
        OwnSubtree: "the tenant's own subtree",
        OwnInbox: "the agent's own inbox",
        WriteToInbox: "a peer's inbox takes writes",
        OwnName: "a name that the settings give to the tenant",
        Shared: "a shared destination",
        OwnTemporary: "a temporary destination of this connection or tenant",
        Advisory: "advisories, filtered by tenant",
        Carried: "a tenant that the bridge carries",
        Filtered: "a wildcard, which reaches only the tenants that the bridge carries",
        Relay: "a bridge relays for other clients",
        CopyWithinTenant: "a copy that stays with its tenant",
        CopyForSuperusers: "a copy that only superusers can read",
        Forward: "a forward that the operator configured",
        GroupRight: "a right of one of the agent's groups",
        Share: "a share that the owner gives to the agent's tenant",
        PoliciesPending: "a durable subscription is kept until the broker has all of its region's policies",
        Reply: "the answer to a guest's request",
    }
    deny {
        OutsideSubtree: "outside the tenant's subtree; use a name that starts with `T.<tenant>.`",
        PeerInbox: "a peer's inbox, which only that peer reads; if this is no inbox, keep `<region>_` from the start of \
                    the name, or set `inboxes = false` in the tenant's policy",
        BrokersOwn: "the broker's own destination, which is for superusers; a tenant's dead letters go to \
                     `<destination>.DLQ`",
        WildcardWrite: "wildcards only read; send to a full name",
        DrainsInboxes: "a queue wildcard here would drain peers' inboxes; name the segment after the tenant",
        Malformed: "a malformed name; use non-empty segments, wildcards as whole segments, and `>` only last",
        TooLong: "the name has more than 1024 bytes",
        AdvisoryWrite: "only the broker writes advisories",
        ForeignTemporary: "a temporary destination is read by its creator and written by its creator's tenant",
        TemporaryAcrossBridge: "this reply-to did not cross a link: it was gone, or the link does not carry its tenant; \
                                see bridge_tenants",
        NotCarried: "the bridge does not carry this destination; see bridge_tenants",
        NotABroker: "only a broker's certificate makes a bridge; enrol with a --broker token",
        ForeignId: "the id belongs to another connection",
        Xa: "XA transactions are shared by the whole broker; use a local transaction",
        Repeats: "a repeating schedule would outlive a revocation; schedule one delivery at a time",
        StampMismatch: "the message's tenant stamp disagrees with its destination",
        CopyToOtherTenant: "the copy would land where a tenant reads it that may not read the original",
        OutsideGroups: "no right of the agent's groups covers it, and a wildcard must lie within one right; ask the \
                        operator to add one to the tenant's policy",
        UndefinedGroups: "no policy defines the agent's groups, so it has only its inbox and temporary destinations; \
                          ask the operator to define them with `tenantry tenant apply`",
        GuestDelete: "a guest cannot delete or purge what is shared with it",
        NeverShared: "a share never covers its owner's inboxes or dead letters",
        NotForTickets: "a ticket gives no right to advisories, or to another client's temporary destinations",
        Removed: "the tenant has been removed",
        NotOneName: "this takes one full name, with no wildcard, comma or option",
        NotDeadLetters: "only a dead-letter queue is replayed; give a name that ends in `.DLQ`",
        ReplayElsewhere: "a dead letter goes back only to a queue or topic of its own tenant",
        HiddenConnections: "connections are shown only to an agent that may read its tenant's whole subtree",
        BridgeInspects: "a broker's certificate carries messages and cannot look inside; use an agent's or a superuser's",
        PolicyHidden: "this node is an agent, and is not told another tenant's policy, which may forbid it; ask with a \
                       broker's identity, or one of a tenant in the region's --full-bundle-tenants",
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

/// Allowed or denied, and why. Only [`TenantPolicy`](super::TenantPolicy) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision(pub(super) Reason);

impl Decision {
    /// The first denial among the members of a destination, or else the last member's reason.
    pub(super) fn for_each<'a>(destination: Destination<'a>, decide: impl Fn(Destination<'a>) -> Reason) -> Self {
        let mut reason = Reason::Malformed;
        for member in destination.members() {
            reason = decide(member);
            if !reason.allows() {
                break;
            }
        }
        Self(reason)
    }

    /// Whether the action may go ahead.
    pub fn is_allowed(self) -> bool {
        self.0.allows()
    }

    /// The rule that settled it.
    pub fn reason(self) -> Reason {
        self.0
    }

    /// The line for the log and the client: `DENY READ '<dest>' for <identity> : <reason>`, or the same with `ALLOW`.
    pub fn line(self, who: &Principal, action: Action, destination: &str) -> String {
        let verdict = if self.is_allowed() { "ALLOW" } else { "DENY" };
        let line = format!("{verdict} {action} {} for {who} : {}", Quoted(destination), self.0);
        match inbox_of(destination).filter(|_| self.0 == Reason::PeerInbox) {
            Some((region, agent)) => {
                format!("{line} ({} is a region, so this names its agent {})", Quoted(region), Quoted(agent))
            }
            None => line,
        }
    }
}

/// The region and the agent that a single name would be the inbox of.
fn inbox_of(name: &str) -> Option<(&str, &str)> {
    let segment = name.split('.').nth(if name.starts_with("T.") { 2 } else { 0 })?;
    segment.split_once('_').filter(|_| !name.contains(','))
}
