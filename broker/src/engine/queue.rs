//! A queue: its head in memory, and its tail on disk.
//!
//! A message's key is its lane, one for each priority with the highest first, and then its place in order of
//! arrival. Within a lane, every message from `spilled_from` on is on disk only.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tenantry_core::Result;

use super::account::{Account, MAX_CACHED, MAX_RESIDENT};
use super::journal::{Load, Op};
use super::subscribe::{Subscription, selector_bytes};
use super::{AccountId, ClientId, Engine, QueueId, Seat, Subscriber, Target};
use crate::address::{Address, Kind};
use crate::message::Message;
use crate::selector::Selector;

pub(super) const LANES: usize = 10;
const LANE_SHIFT: u32 = 56;
/// Bytes of one lane that stay in memory.
const WINDOW: usize = 4 << 20;
/// Bytes read for a queue whose tenant has used up its memory.
const SMALL_PAGE: usize = 16 << 10;

pub(super) fn key(lane: usize, place: u64) -> u64 {
    (lane as u64) << LANE_SHIFT | place
}

pub(super) fn lane_of(key: u64) -> usize {
    (key >> LANE_SHIFT) as usize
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
    Queue { name: String },
    Durable { name: DurableName, topics: Vec<String>, selector: Option<String> },
}

pub(super) enum Purpose {
    Named(Address),
    Durable(DurableName),
    /// For a topic subscriber that acknowledges.
    Private(Subscriber),
}

/// The topic messages that a subscription's queue takes.
#[derive(Default)]
pub(super) struct Feed {
    pub(super) topics: Vec<Address>,
    pub(super) selector: Option<Arc<Selector>>,
    /// The connection whose own messages are left out.
    pub(super) except: Option<ClientId>,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) message: Arc<Message>,
    pub(super) stored: bool,
    pub(super) redelivered: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Lane {
    resident: usize,
    pub(super) spilled: u64,
    pub(super) spilled_from: u64,
    /// Messages on disk only with a key below this may have been delivered before.
    pub(super) redelivered_below: u64,
}

/// A queue's messages in sum, which is all that is known of them at start-up.
#[derive(Clone, Default)]
pub(crate) struct Backlog {
    pub(super) lanes: [Lane; LANES],
    pub(super) next_place: u64,
    /// These two count a message from its acceptance until its removal is on disk.
    pub(super) messages: u64,
    pub(super) bytes: u64,
    /// Whether a message on disk only may have an expiry.
    pub(super) spilled_expiring: bool,
    /// No message on disk only is larger.
    largest: usize,
}

impl Backlog {
    /// Counts a message that was found in the store. They come in the order of their keys.
    pub(crate) fn found(&mut self, key: u64, message: &Message) {
        self.next_place = self.next_place.max(key % (1 << LANE_SHIFT) + 1);
        self.messages += 1;
        self.bytes += message.size() as u64;
        self.spill(key, message);
    }

    pub(super) fn spill(&mut self, key: u64, message: &Message) {
        let lane = &mut self.lanes[lane_of(key)];
        if lane.spilled == 0 {
            lane.spilled_from = key;
        }
        lane.spilled += 1;
        self.spilled_expiring |= message.expires != 0;
        self.largest = self.largest.max(message.size());
    }

    /// The most bytes that a read within `budget` can bring.
    pub(super) fn page_bytes(&self, budget: usize) -> usize {
        (budget + self.largest).min(self.bytes as usize)
    }
}

pub(super) struct Consumer {
    pub(super) subscriber: Subscriber,
    /// It has turned down every ready message below this key.
    pub(super) cursor: u64,
    /// Whether it named this queue, rather than matched it.
    pub(super) by_name: bool,
    pub(super) holds_groups: bool,
    /// Its subscription's round in which this queue was last listed as starved.
    pub(super) starved_in: u64,
}

pub(super) struct Queue {
    pub(super) purpose: Purpose,
    pub(super) account: AccountId,
    pub(super) feed: Feed,
    pub(super) backlog: Backlog,
    pub(super) ready: BTreeMap<u64, Entry>,
    pub(super) consumers: BTreeMap<Seat, Consumer>,
    /// The consumers that want everything. The first of them gets it.
    pub(super) exclusive: BTreeSet<Seat>,
    /// The next turn goes to the first consumer from this seat on.
    pub(super) turn: Seat,
    /// The key that every cursor goes back to at the next dispatch.
    pub(super) rewind: Option<u64>,
    /// The consumer of each message group, by a hash of its name.
    pub(super) groups: FxHashMap<u64, Subscriber>,
    /// Whether the store has heard of it.
    pub(super) on_disk: bool,
    /// Messages that wait for a commit.
    pub(super) writing: usize,
    pub(super) loading: bool,
    pub(super) dirty: bool,
    /// No ready message expires before this.
    pub(super) next_expiry: u64,
}

impl Queue {
    /// Whether its persistent messages outlive the process.
    pub(super) fn is_lasting(&self) -> bool {
        match &self.purpose {
            Purpose::Named(address) => address.kind == Kind::Queue,
            Purpose::Durable(_) => true,
            Purpose::Private(_) => false,
        }
    }

    fn definition(&self) -> Option<Definition> {
        match &self.purpose {
            Purpose::Named(address) if self.is_lasting() => Some(Definition::Queue { name: (*address.name).into() }),
            Purpose::Durable(name) => Some(Definition::Durable {
                name: name.clone(),
                topics: self.feed.topics.iter().map(|topic| (*topic.name).into()).collect(),
                selector: self.feed.selector.as_ref().map(|selector| selector.text().into()),
            }),
            Purpose::Named(_) | Purpose::Private(_) => None,
        }
    }

    pub(super) fn lane_for(message: &Message) -> usize {
        (LANES - 1).saturating_sub(message.priority.into())
    }

    pub(super) fn has_room(&self, lane: usize, account: &Account) -> bool {
        let lane = &self.backlog.lanes[lane];
        lane.spilled == 0 && lane.resident < WINDOW && account.cached < MAX_CACHED
    }

    /// Whether a new message must go through the store: to last, to keep its place, or for want of memory.
    pub(super) fn needs_disk(&self, message: &Message, account: &Account) -> bool {
        message.persistent && self.is_lasting() || self.writing > 0 || !self.has_room(Self::lane_for(message), account)
    }

    /// The first key that is on disk only. Nothing behind it may be delivered.
    pub(super) fn horizon(&self) -> u64 {
        self.backlog.lanes.iter().find(|lane| lane.spilled > 0).map_or(u64::MAX, |lane| lane.spilled_from)
    }

    pub(super) fn insert(&mut self, key: u64, entry: Entry, account: &mut Account) {
        let size = entry.message.size();
        self.backlog.lanes[lane_of(key)].resident += size;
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
        self.backlog.lanes[lane_of(key)].resident -= size;
        account.cached -= size;
        Some(entry)
    }

    /// The read that would refill the head, if one is due. A tenant short of memory reads only what `is_wanted` now.
    pub(super) fn refill(&mut self, id: QueueId, account: &mut Account, is_wanted: bool) -> Option<Load> {
        let lane = self.backlog.lanes.iter().find(|lane| lane.spilled > 0).filter(|_| !self.loading)?;
        let budget = match lane.resident {
            _ if self.backlog.spilled_expiring && account.unburied >= MAX_CACHED => return None,
            resident if resident < WINDOW / 2 && account.resident() < MAX_CACHED => WINDOW / 4,
            0 if is_wanted && account.resident() < MAX_RESIDENT => SMALL_PAGE,
            _ => return None,
        };
        self.loading = true;
        let keys = lane.spilled_from..key(lane_of(lane.spilled_from) + 1, 0);
        let bytes = self.backlog.page_bytes(budget);
        account.loading += bytes;
        Some(Load { queue: id, keys, budget, browser: None, payer: self.account, bytes })
    }

    /// Leaves the stored messages to the disk, if nobody reads the queue.
    pub(super) fn evict(&mut self, account: &mut Account) {
        // A read would bring back a message that is out of the queue and still on disk.
        let spilled: u64 = self.backlog.lanes.iter().map(|lane| lane.spilled).sum();
        let any_out = self.backlog.messages > spilled + (self.ready.len() + self.writing) as u64;
        if any_out || self.loading || !self.consumers.is_empty() {
            return;
        }
        for lane in 0..LANES {
            while let Some((&last, Entry { stored: true, .. })) =
                self.ready.range(key(lane, 0)..key(lane + 1, 0)).next_back()
                && let Some(entry) = self.remove(last, account)
            {
                self.backlog.spill(last, &entry.message);
                let lane = &mut self.backlog.lanes[lane];
                lane.spilled_from = last;
                if entry.redelivered {
                    lane.redelivered_below = lane.redelivered_below.max(last + 1);
                }
            }
        }
    }

    pub(super) fn mark(&mut self, id: QueueId, dirty: &mut Vec<QueueId>) {
        if !std::mem::replace(&mut self.dirty, true) {
            dirty.push(id);
        }
    }
}

impl Engine {
    pub(super) fn check_destinations(&self, account: AccountId) -> Result<()> {
        let account = &self.accounts[account];
        account.check("tenant_max_destinations", account.usage.destinations + 1, self.limits.destinations)
    }

    /// The queue of this name, made if it is new. The broker's own queues are not `limited`.
    pub(super) fn named_queue(&mut self, address: &Address, limited: bool) -> Result<QueueId> {
        if let Some(id) = self.named.get(&address.name) {
            return Ok(*id);
        }
        let account = self.owner_account(address, "");
        if limited {
            self.check_destinations(account)?;
        }
        let id = self.add_queue(Purpose::Named(address.clone()), account);
        let mut steps = 0;
        let matching = self.wildcards.matching(address, &mut steps);
        let reaching = matching.filter(|(pattern, it)| self.reaches(it.client, pattern, address));
        for subscriber in reaching.map(|(_, subscriber)| *subscriber).collect::<Vec<_>>() {
            let payer = self.clients.get(&subscriber.client).map(|client| &self.accounts[client.account]);
            match payer.map_or(Ok(()), |payer| payer.check_seats(1)) {
                Ok(()) => self.attach(subscriber, id, false),
                Err(why) => self.unseated.push((subscriber.client, why)),
            }
        }
        self.steps += steps;
        Ok(id)
    }

    pub(super) fn add_queue(&mut self, purpose: Purpose, account: AccountId) -> QueueId {
        let id = self.next_queue;
        self.next_queue += 1;
        self.route = None;
        let usage = &mut self.accounts[account].usage;
        match &purpose {
            Purpose::Named(address) => {
                usage.destinations += 1;
                if address.kind == Kind::Queue {
                    self.named.insert(address.name.clone(), id);
                }
            }
            Purpose::Durable(name) => {
                self.durables.insert(name.clone(), id);
                let subscriber = self.account(&name.account);
                self.accounts[subscriber].usage.subscriptions += 1;
            }
            Purpose::Private(_) => {}
        }
        let queue = Queue {
            purpose,
            account,
            feed: Feed::default(),
            backlog: Backlog::default(),
            ready: BTreeMap::new(),
            consumers: BTreeMap::new(),
            exclusive: BTreeSet::new(),
            turn: 0,
            rewind: None,
            groups: FxHashMap::default(),
            on_disk: false,
            writing: 0,
            loading: false,
            dirty: false,
            next_expiry: u64::MAX,
        };
        self.queues.insert(id, queue);
        id
    }

    pub(super) fn set_feed(&mut self, id: QueueId, feed: Feed) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.feed.topics.iter().for_each(|topic| self.topics.remove(topic, &Target::Queue(id)));
        feed.topics.iter().for_each(|topic| self.topics.insert(topic, Target::Queue(id)));
        let selectors = &mut self.accounts[queue.account].selectors;
        *selectors = *selectors - selector_bytes(&queue.feed.selector) + selector_bytes(&feed.selector);
        queue.feed = feed;
        self.route = None;
    }

    /// Tells the store of a queue, once, and says whether this was the time.
    pub(super) fn define(&mut self, id: QueueId) -> bool {
        let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.on_disk) else { return false };
        queue.on_disk = true;
        self.journal.open.ops.extend(queue.definition().map(|definition| Op::Define(id, definition)));
        true
    }

    /// Removes a queue with its messages.
    pub(super) fn remove_queue(&mut self, id: QueueId) {
        self.set_feed(id, Feed::default());
        let Some(queue) = self.queues.remove(&id) else { return };
        let account = &mut self.accounts[queue.account];
        account.cached -= queue.backlog.lanes.iter().map(|lane| lane.resident).sum::<usize>();
        account.usage.messages -= queue.backlog.messages;
        account.usage.bytes -= queue.backlog.bytes;
        match &queue.purpose {
            Purpose::Named(address) => {
                account.usage.destinations -= 1;
                if address.kind == Kind::Queue {
                    self.named.remove(&address.name);
                }
            }
            Purpose::Durable(name) => {
                self.durables.remove(name);
                let subscriber = self.account(&name.account);
                self.accounts[subscriber].usage.subscriptions -= 1;
            }
            Purpose::Private(_) => {}
        }
        for Consumer { subscriber, .. } in queue.consumers.values() {
            let Some(client) = self.clients.get_mut(&subscriber.client) else { continue };
            let Some(Subscription { queues, starved, .. }) = client.subscriptions.get_mut(&subscriber.id) else {
                continue;
            };
            self.accounts[client.account].seats -= 1;
            queues.remove(&id);
            if starved.len() > 2 * queues.len() {
                starved.retain(|id| queues.contains_key(id));
            }
            if queues.capacity() > 8 * (queues.len() + 1) {
                queues.shrink_to_fit();
                starved.shrink_to_fit();
            }
        }
        if queue.on_disk {
            self.journal.open.ops.push(Op::Drop(id));
        }
    }

    /// The named queues that a pattern takes in. The work is added to `steps`.
    pub(super) fn queues_matching(&self, pattern: &Address, steps: &mut usize) -> Vec<(QueueId, Address)> {
        use std::ops::Bound::{Included, Unbounded};
        let from_stem = self.named.range::<str, _>((Included(pattern.stem()), Unbounded));
        let near = from_stem.take_while(|(name, _)| name.starts_with(pattern.stem()));
        let near = near.map(|(name, id)| (*id, Address { kind: Kind::Queue, name: name.clone() }));
        near.inspect(|(_, it)| *steps += it.match_steps()).filter(|(_, it)| pattern.matches(it)).collect()
    }

    /// Takes up a queue that the store held. They come in the order of their ids, before anything else happens.
    pub(crate) fn restore(&mut self, id: QueueId, definition: Definition, backlog: Backlog) -> Result<()> {
        self.next_queue = id;
        match definition {
            Definition::Queue { name } => {
                let address = Address::queue(&name);
                let account = self.owner_account(&address, "");
                self.add_queue(Purpose::Named(address), account);
            }
            Definition::Durable { name, topics, selector } => {
                let topics = topics.iter().map(|topic| Address::new(Kind::Topic, topic)).collect();
                let selector = Selector::parse(selector.as_deref().unwrap_or_default())?.map(Arc::new);
                self.add_durable(name, Feed { topics, selector, except: None });
            }
        }
        if let Some(queue) = self.queues.get_mut(&id) {
            let usage = &mut self.accounts[queue.account].usage;
            usage.messages += backlog.messages;
            usage.bytes += backlog.bytes;
            (queue.backlog, queue.on_disk) = (backlog, true);
        }
        Ok(())
    }

    /// Its messages count against the owner of its topics, or against the subscriber if they span tenants.
    pub(super) fn add_durable(&mut self, name: DurableName, feed: Feed) -> QueueId {
        let mut owners: Vec<_> = feed.topics.iter().map(|topic| self.owner_account(topic, &name.account)).collect();
        owners.dedup();
        let account = if let [owner] = owners[..] { owner } else { self.account(&name.account) };
        let id = self.add_queue(Purpose::Durable(name), account);
        self.set_feed(id, feed);
        id
    }
}
