//! A queue: its head in memory, and its tail on disk.
//!
//! A priority level is the list of a queue's messages of one priority, and level 0 has the highest priority. A
//! message's key is its level followed by its position in order of arrival, so keys sort in order of delivery. Within a
//! level, every message from `spilled_from` on is on disk only.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tenantry_core::Tenant;
use tenantry_core::policy::Holder;

use super::account::{Account, MAX_CACHED, MAX_RESIDENT};
use super::journal::Load;
use super::shards::shard_name;
use super::{AccountId, ClientId, ConsumerId, QueueId, Subscriber};
use crate::address::{Address, Kind};
use crate::message::Message;
use crate::selector::Selector;

pub(super) const LEVELS: usize = 10;
const LEVEL_SHIFT: u32 = 56;
/// Bytes of one level that stay in memory.
const WINDOW: usize = 4 << 20;
/// Bytes read for a queue whose tenant has used up its memory.
const SMALL_PAGE: usize = 16 << 10;

pub(super) fn key(level: usize, position: u64) -> u64 {
    (level as u64) << LEVEL_SHIFT | position
}

pub(super) fn level_of(key: u64) -> usize {
    (key >> LEVEL_SHIFT) as usize
}

pub(super) fn position_of(key: u64) -> u64 {
    key % (1 << LEVEL_SHIFT)
}

/// A durable subscription's name, which is unique within an account.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct DurableName {
    pub(crate) account: String,
    pub(crate) client: String,
    pub(crate) name: String,
}

/// What the store keeps of a queue that outlives the process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Definition {
    Queue {
        name: String,
        #[serde(default)]
        created: u64,
    },
    Durable {
        name: DurableName,
        topics: Vec<String>,
        selector: Option<String>,
        #[serde(default)]
        holder: Option<Holder>,
        #[serde(default)]
        created: u64,
        /// The shard that holds this part of a subscription whose topics lie in several.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shard: Option<String>,
    },
    /// The shelf of an account's retained messages in one shard.
    Retained { account: String, shard: String },
    /// The shelf of an account's scheduled messages in one shard.
    Scheduled { account: String, shard: String },
    /// The shelf of an MQTT session. `left` is when its connection ended, unless it has one.
    Session { account: String, client: String, expiry: u32, created: u64, left: Option<u64> },
    /// This record defines no queue. It holds the number of the latest purge of a tenant that this broker has carried
    /// out.
    Purged { tenant: Tenant, number: u64 },
}

impl Definition {
    /// Whether the engine needs all of its messages at start-up.
    pub(crate) fn is_shelf(&self) -> bool {
        matches!(self, Self::Retained { .. } | Self::Scheduled { .. } | Self::Session { .. })
    }
}

#[derive(Clone)]
pub(super) enum Purpose {
    Named(Address),
    Durable(DurableName),
    /// The backlog of a topic subscriber that acknowledges and is not durable.
    Private(Subscriber),
}

/// The topic messages that a subscription's queue takes.
#[derive(Clone, Default)]
pub(super) struct TopicFilter {
    pub(super) topics: Vec<Address>,
    pub(super) selector: Option<Arc<Selector>>,
    /// The connection whose own messages are left out.
    pub(super) except: Option<ClientId>,
    /// Who made the subscription, if it is durable. Its rights are decided by this while its client is away.
    pub(super) holder: Option<Arc<Holder>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) message: Arc<Message>,
    pub(super) stored: bool,
    /// How often it has come back from a consumer. This is kept in memory only.
    pub(super) redeliveries: u16,
}

#[derive(Clone, Copy, Default)]
pub(super) struct PriorityLevel {
    pub(super) resident: usize,
    pub(super) spilled: u64,
    pub(super) spilled_from: u64,
    /// A message that is read back from disk is marked as redelivered if its key is below this.
    pub(super) redelivered_below: u64,
}

/// The counts and sizes of a queue's messages. At start-up the engine knows only these, and reads the messages later.
#[derive(Clone, Default)]
pub(crate) struct Backlog {
    pub(super) levels: [PriorityLevel; LEVELS],
    pub(super) next_position: u64,
    /// `messages` and `bytes` count a message from its acceptance until its removal is on disk.
    pub(super) messages: u64,
    pub(super) bytes: u64,
    /// Whether any of the messages that are only on disk may have an expiry time.
    pub(super) spilled_expiring: bool,
    /// An upper bound on the size of the messages that are only on disk.
    largest: usize,
}

impl Backlog {
    /// Counts a message that was found in the store. They come in the order of their keys.
    pub(crate) fn found(&mut self, key: u64, size: usize, expires: bool) {
        self.next_position = self.next_position.max(position_of(key) + 1);
        self.messages += 1;
        self.bytes += size as u64;
        self.spill(key, size, expires);
    }

    pub(super) fn spill(&mut self, key: u64, size: usize, expires: bool) {
        let level = &mut self.levels[level_of(key)];
        if level.spilled == 0 {
            level.spilled_from = key;
        }
        level.spilled += 1;
        self.spilled_expiring |= expires;
        self.largest = self.largest.max(size);
    }

    /// The most bytes that a read within `budget` can bring.
    pub(super) fn page_bytes(&self, budget: usize) -> usize {
        (budget + self.largest).min(self.bytes as usize)
    }
}

pub(super) struct Consumer {
    pub(super) subscriber: Subscriber,
    /// The consumer has been offered every ready message below this key, and wanted none.
    pub(super) cursor: u64,
    /// Whether it named this queue, rather than matched it.
    pub(super) by_name: bool,
    pub(super) holds_groups: bool,
}

pub(super) struct Queue {
    pub(super) purpose: Purpose,
    pub(super) account: AccountId,
    pub(super) filter: TopicFilter,
    /// Whether it is a durable subscription to a topic that another tenant shares. Its messages then count against the
    /// subscriber's limit on bytes, and it makes no dead letters.
    pub(super) is_guests: bool,
    /// When it was made, in milliseconds since the Unix epoch, or 0 if the store does not say.
    pub(super) created: u64,
    /// Its messages that the broker received before this time belong to a tenant that has been purged.
    pub(super) purged_before: u64,
    pub(super) backlog: Backlog,
    pub(super) ready: BTreeMap<u64, Entry>,
    pub(super) consumers: BTreeMap<ConsumerId, Consumer>,
    /// The consumers that take turns. The others have no room, and have this queue on their `blocked` list.
    pub(super) available: BTreeSet<ConsumerId>,
    /// The exclusive consumers. The first of them gets every message.
    pub(super) exclusive: BTreeSet<ConsumerId>,
    /// The next turn goes to the first consumer with this id or a higher one.
    pub(super) turn: ConsumerId,
    /// The key that every cursor goes back to at the next dispatch.
    pub(super) rewind: Option<u64>,
    /// No consumer's cursor is past this key.
    pub(super) furthest_cursor: u64,
    /// The consumer of each message group, by a hash of its name.
    pub(super) groups: FxHashMap<u64, Subscriber>,
    /// Whether the store has been told of this queue.
    pub(super) on_disk: bool,
    /// Whether its current definition is stored, or is in a batch. It can be false while `on_disk` is true, if the
    /// definition has changed or a full disk refused it.
    pub(super) is_defined: bool,
    /// Messages that wait for a commit.
    pub(super) writing: usize,
    pub(super) loading: bool,
    pub(super) dirty: bool,
    /// No ready message expires before this.
    pub(super) next_expiry: u64,
}

impl Queue {
    pub(super) fn new(purpose: Purpose, account: AccountId, created: u64) -> Self {
        Self {
            purpose,
            account,
            filter: TopicFilter::default(),
            is_guests: false,
            created,
            purged_before: 0,
            backlog: Backlog::default(),
            ready: BTreeMap::new(),
            consumers: BTreeMap::new(),
            available: BTreeSet::new(),
            exclusive: BTreeSet::new(),
            turn: 0,
            rewind: None,
            furthest_cursor: 0,
            groups: FxHashMap::default(),
            on_disk: false,
            is_defined: false,
            writing: 0,
            loading: false,
            dirty: false,
            next_expiry: u64::MAX,
        }
    }

    /// Whether its persistent messages outlive the process.
    pub(super) fn survives_restart(&self) -> bool {
        match &self.purpose {
            Purpose::Named(address) => address.kind == Kind::Queue,
            Purpose::Durable(_) => true,
            Purpose::Private(_) => false,
        }
    }

    /// Whether it collects a topic's messages even while nobody reads it.
    pub(super) fn collects_from_topics(&self) -> bool {
        match &self.purpose {
            Purpose::Named(address) => address.is_virtual_topic_queue(),
            Purpose::Durable(_) => true,
            Purpose::Private(_) => false,
        }
    }

    pub(super) fn makes_dead_letters(&self) -> bool {
        match &self.purpose {
            Purpose::Named(_) => true,
            Purpose::Durable(name) => !name.belongs_to_session(),
            Purpose::Private(_) => false,
        }
    }

    /// Whether it leaves a message out. An MQTT session that has no connection collects nothing at QoS 0.
    pub(super) fn skips(&self, message: &Message) -> bool {
        !message.persistent
            && self.consumers.is_empty()
            && matches!(&self.purpose, Purpose::Durable(name) if name.belongs_to_session())
    }

    pub(super) fn definition(&self, shard: &str) -> Option<Definition> {
        let is_part = self.filter.topics.iter().any(|topic| shard_name(topic) != Some(shard));
        match &self.purpose {
            Purpose::Named(address) if self.survives_restart() => {
                Some(Definition::Queue { name: (*address.name).into(), created: self.created })
            }
            Purpose::Durable(name) => Some(Definition::Durable {
                name: name.clone(),
                topics: self.filter.topics.iter().map(|topic| (*topic.name).into()).collect(),
                selector: self.filter.selector.as_ref().map(|selector| selector.stored_text()),
                holder: self.filter.holder.as_deref().cloned(),
                created: self.created,
                shard: is_part.then(|| shard.into()),
            }),
            Purpose::Named(_) | Purpose::Private(_) => None,
        }
    }

    pub(super) fn level_for(message: &Message) -> usize {
        (LEVELS - 1).saturating_sub(message.priority.into())
    }

    pub(super) fn has_room(&self, level: usize, account: &Account) -> bool {
        let level = &self.backlog.levels[level];
        level.spilled == 0 && level.resident < WINDOW && account.cached < MAX_CACHED
    }

    /// Whether a new message must go through the store. A persistent one does, and so does any that would overtake
    /// one that is being written, or that has no room in memory.
    pub(super) fn needs_disk(&self, message: &Message, account: &Account) -> bool {
        message.persistent && self.survives_restart()
            || self.writing > 0
            || !self.has_room(Self::level_for(message), account)
    }

    /// The first key that is on disk only. Nothing behind it may be delivered.
    pub(super) fn first_on_disk(&self) -> u64 {
        self.backlog.levels.iter().find(|level| level.spilled > 0).map_or(u64::MAX, |level| level.spilled_from)
    }

    pub(super) fn insert(&mut self, key: u64, mut entry: Entry, account: &mut Account) {
        self.expire_if_purged(&mut entry);
        let size = entry.message.size();
        self.backlog.levels[level_of(key)].resident += size;
        account.cached += size;
        if entry.message.expires != 0 {
            self.next_expiry = self.next_expiry.min(entry.message.expires);
        }
        self.rewind = Some(self.rewind.map_or(key, |earlier| earlier.min(key)));
        self.ready.insert(key, entry);
    }

    pub(super) fn remove(&mut self, key: u64, account: &mut Account) -> Option<Entry> {
        let entry = self.ready.remove(&key)?;
        let size = entry.message.size();
        self.backlog.levels[level_of(key)].resident -= size;
        account.cached -= size;
        Some(entry)
    }

    /// Returns the next read from disk, if the part of the queue in memory has run low. A tenant that is short of
    /// memory reads only if `is_wanted`, as when a consumer is waiting.
    pub(super) fn refill(&mut self, id: QueueId, account: &mut Account, is_wanted: bool) -> Option<Load> {
        let level = self.backlog.levels.iter().find(|level| level.spilled > 0).filter(|_| !self.loading)?;
        let budget = match level.resident {
            _ if self.backlog.spilled_expiring && account.expired_on_full_disk >= MAX_CACHED => return None,
            resident if resident < WINDOW / 2 && account.resident() < MAX_CACHED => WINDOW / 4,
            0 if is_wanted && account.resident() < MAX_RESIDENT => SMALL_PAGE,
            _ => return None,
        };
        self.loading = true;
        let keys = level.spilled_from..key(level_of(level.spilled_from) + 1, 0);
        let bytes = self.backlog.page_bytes(budget);
        account.loading += bytes;
        Some(Load { queue: id, keys, budget, browser: None, payer: self.account, bytes })
    }

    /// Drops the stored messages from memory, if nobody reads the queue.
    pub(super) fn evict(&mut self, account: &mut Account) {
        // A message that a consumer still holds is on disk too, and a later read would bring it back a second time.
        let spilled: u64 = self.backlog.levels.iter().map(|level| level.spilled).sum();
        let any_out = self.backlog.messages > spilled + (self.ready.len() + self.writing) as u64;
        if any_out || self.loading || !self.consumers.is_empty() {
            return;
        }
        for level in 0..LEVELS {
            while let Some((&last, Entry { stored: true, .. })) =
                self.ready.range(key(level, 0)..key(level + 1, 0)).next_back()
                && let Some(entry) = self.remove(last, account)
            {
                self.backlog.spill(last, entry.message.size(), entry.message.expires != 0);
                let level = &mut self.backlog.levels[level];
                level.spilled_from = last;
                if entry.redeliveries > 0 {
                    level.redelivered_below = level.redelivered_below.max(last + 1);
                }
            }
        }
    }

    /// Removes a consumer. Its message groups are open to the others again.
    pub(super) fn remove_consumer(&mut self, id: ConsumerId, subscriber: Subscriber) {
        self.exclusive.remove(&id);
        self.available.remove(&id);
        if self.consumers.remove(&id).is_some_and(|consumer| consumer.holds_groups) {
            self.groups.retain(|_, holder| *holder != subscriber);
            self.rewind = Some(0);
        }
    }

    /// Schedules the queue to be dispatched before the lock is released.
    pub(super) fn mark(&mut self, id: QueueId, dirty: &mut Vec<QueueId>) {
        if !std::mem::replace(&mut self.dirty, true) {
            dirty.push(id);
        }
    }
}
