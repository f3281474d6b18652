//! Lets a connection outlive its leaf when the same enrolment, with the same key, holds a newer one.
//!
//! The TLS handshake proved that the client holds a key. A newer leaf for that key therefore says as much about the
//! client as the one that it presented, and nothing needs to be sent on the connection.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{Principal, TenantPolicy};
use crate::ca::BACKDATE;
use crate::{Fingerprint, Leaf, Peer, Uid};

/// The fewest milliseconds between two questions.
const PAUSE: u64 = 250;
/// A leaf is forgotten when no connection has rested on it for this many milliseconds.
const FORGET_AFTER: u64 = 30_000;

/// A connected leaf, as a broker names it to its region. Only someone who has seen the leaf can name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiring {
    /// Its enrolment.
    pub uid: Uid,
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// Its last second.
    pub not_after: u64,
}

impl From<&Leaf> for Expiring {
    fn from(leaf: &Leaf) -> Self {
        Self { uid: leaf.uid().clone(), key: leaf.key().fingerprint(), not_after: leaf.validity().not_after }
    }
}

impl Expiring {
    /// Whether `leaf` is of the same enrolment, has the same key, and ends later.
    pub fn is_renewed_by(&self, leaf: &Leaf) -> bool {
        *leaf.uid() == self.uid && leaf.key().fingerprint() == self.key && leaf.validity().not_after > self.not_after
    }
}

impl Principal {
    /// The second from which its holder may have renewed: the middle of its leaf's life. Only a region's leaf has one.
    pub fn renews_from(&self) -> Option<u64> {
        let validity = self.peer()?.leaf().validity();
        Some(validity.not_before.saturating_add(BACKDATE).midpoint(validity.not_after))
    }
}

impl TenantPolicy {
    /// The client `who`, with the expiry and groups of the leaf `newer`, if that may take the place of its own.
    ///
    /// Only agents and brokers of this broker's own region are taken over. A connection whose role would change is
    /// not, and neither is one that has lost its right for another reason than time.
    pub fn take_over(&self, who: &Principal, newer: &Peer, now: u64) -> Option<Principal> {
        let old = who.peer().filter(|old| old.identity().region == *self.bundle.region())?;
        if old.identity() != newer.identity() || !Expiring::from(old.leaf()).is_renewed_by(newer.leaf()) {
            return None;
        }
        // A broker that was held up past the old leaf's end has still heard of the renewal in time.
        self.bundle.recheck(old, now.min(old.leaf().validity().not_after)).ok()?;
        let renewed = self.admit_peer(newer.clone()).ok().filter(|renewed| renewed.actor == who.actor)?;
        self.recheck(&renewed, now).ok().map(|()| renewed)
    }
}

/// The connected leaves that a broker asks its region about, when it asks, and what it has heard.
///
/// Times are in milliseconds. A leaf calls for a question when half of the time that it had left has passed, and it
/// joins another leaf's question once a quarter has. Watching starts in the middle of a leaf's life, and nodes renew
/// within the next tenth. Clients that renew thus cost at most eight questions in a lifetime, whatever their number.
#[derive(Debug, Default)]
pub struct RenewalWatch {
    /// By the DER of the connected leaf.
    leaves: HashMap<Box<[u8]>, Watched>,
    last_question: u64,
}

#[derive(Debug)]
struct Watched {
    leaf: Expiring,
    /// When it was first watched, or last asked about.
    since: u64,
    /// When a connection last rested on it.
    seen: u64,
    newer: Option<Peer>,
}

impl Watched {
    /// Whether it has no answer yet, and one `part` of the time that it had left has passed.
    fn has_waited(&self, part: u64, now: u64) -> bool {
        let end = self.leaf.not_after.saturating_mul(1000);
        self.newer.is_none() && now < end && now >= self.since + end.saturating_sub(self.since) / part
    }
}

impl RenewalWatch {
    /// Notes that `who` is connected, and gives the principal that takes its place if the region has named one.
    ///
    /// A broker calls this once a second for each connection that is past [`Principal::renews_from`], and before it
    /// [rechecks](TenantPolicy::recheck) one.
    pub fn renewed(&mut self, policy: &TenantPolicy, who: &Principal, now_millis: u64) -> Option<Principal> {
        let renewed = policy.take_over(who, self.watch(policy, who, now_millis)?, now_millis / 1000)?;
        // With very short leaves, the newer one is already due.
        self.watch(policy, &renewed, now_millis);
        Some(renewed)
    }

    fn watch(&mut self, policy: &TenantPolicy, who: &Principal, now: u64) -> Option<&Peer> {
        let leaf = who.peer()?.leaf();
        if leaf.identity().region != *policy.bundle.region() || now / 1000 < who.renews_from()? {
            return None;
        }
        if !self.leaves.contains_key(leaf.der()) {
            self.leaves.insert(leaf.der().into(), Watched { leaf: leaf.into(), since: now, seen: now, newer: None });
        }
        let watched = self.leaves.get_mut(leaf.der())?;
        watched.seen = now;
        watched.newer.as_ref()
    }

    /// The leaves to ask about now, which is mostly none. They come up again unless [`answer`](Self::answer) names them.
    pub fn question(&mut self, now_millis: u64) -> Vec<Expiring> {
        if now_millis.abs_diff(self.last_question) < PAUSE {
            return Vec::new();
        }
        self.leaves.retain(|_, watched| now_millis.abs_diff(watched.seen) < FORGET_AFTER);
        if !self.leaves.values().any(|watched| watched.has_waited(2, now_millis)) {
            return Vec::new();
        }
        self.last_question = now_millis;
        let mut question = Vec::new();
        for watched in self.leaves.values_mut().filter(|watched| watched.has_waited(4, now_millis)) {
            watched.since = now_millis;
            question.push(watched.leaf.clone());
        }
        question
    }

    /// Takes the region's answer. A leaf that renews none of the watched ones is ignored.
    pub fn answer(&mut self, newer: &[Peer]) {
        let by_uid: HashMap<_, _> = newer.iter().map(|peer| (peer.leaf().uid(), peer)).collect();
        for watched in self.leaves.values_mut() {
            if let Some(&peer) = by_uid.get(&watched.leaf.uid).filter(|it| watched.leaf.is_renewed_by(it.leaf())) {
                watched.newer = Some(peer.clone());
            }
        }
    }
}
