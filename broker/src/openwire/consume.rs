//! Consumers: making and removing them, their pulls, and their acknowledgements.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tenantry_core::Result;

use super::commands::{Ack, ConsumerInfo};
use super::decode::{Local, Object};
use super::dispatch::Purpose;
use super::session::{Expected, Session, invalid, members};
use crate::address::{Address, Kind};
use crate::engine::{AckMode, Disposition, Extent, Receipt, Settle, Steer, Subscribe, SubscriptionId};
use crate::front::check_name;
use crate::guard::View;
use crate::message::{Envelope, MessageId};
use crate::selector::Selector;

/// The topics that every connection subscribes to, because it sends to no temporary destination unless it is told of it.
pub(super) const TEMPORARY_ADVISORIES: [&str; 2] = ["ActiveMQ.Advisory.TempQueue", "ActiveMQ.Advisory.TempTopic"];
/// The longest that a pull waits. Java's clients give the largest number that they can for "for ever".
const LONGEST_PULL: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The kinds of acknowledgement.
const DELIVERED: u8 = 0;
const POISON: u8 = 1;
const STANDARD: u8 = 2;
const REDELIVERED: u8 = 3;
const INDIVIDUAL: u8 = 4;
const EXPIRED: u8 = 6;

pub(super) struct Consumer {
    pub(super) local: Local,
    pub(super) view: View,
    is_browser: bool,
    /// When its pull gives up.
    deadline: Option<Instant>,
    /// The destination of its latest message as it is shown, which the next message nearly always shares.
    pub(super) latest: Option<(Arc<Envelope>, Address)>,
}

#[derive(Default)]
pub(super) struct Consumers {
    ids: BTreeMap<Local, SubscriptionId>,
    pub(super) all: FxHashMap<SubscriptionId, Consumer>,
    deadlines: BTreeSet<(Instant, SubscriptionId)>,
    /// The consumer of the advisories about temporary destinations.
    pub(super) advisory: Option<Local>,
    /// The temporary destinations outside its own scope that the client has been told of, also in order of age.
    pub(super) told: (HashSet<Address>, VecDeque<Address>),
}

impl Consumers {
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    #[inline]
    pub(super) fn set_deadline(&mut self, id: SubscriptionId, deadline: Option<Instant>) {
        if let Some(consumer) = self.all.get_mut(&id).filter(|it| it.deadline.is_some() || deadline.is_some()) {
            std::mem::replace(&mut consumer.deadline, deadline).map(|earlier| self.deadlines.remove(&(earlier, id)));
            self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        }
    }

    pub(super) fn forget(&mut self, id: SubscriptionId) -> Option<Local> {
        self.set_deadline(id, None);
        self.all.remove(&id).map(|consumer| consumer.local).inspect(|local| _ = self.ids.remove(local))
    }
}

fn message_id(id: &Object) -> Option<MessageId> {
    let Object::Message(producer, sequence) = id else { return None };
    Some(MessageId { producer: producer.number?, sequence: *sequence })
}

impl Session<'_> {
    /// The subscription of one of the client's consumers, unless that has ended.
    #[inline]
    fn subscription(&self, consumer: &Object) -> Result<Option<SubscriptionId>> {
        let Object::Consumer(connection, local) = consumer else {
            return Err(invalid("the command names no consumer"));
        };
        self.check_own(connection).map(|()| self.consumers.ids.get(local).copied())
    }

    pub(super) fn add_consumer(&mut self, info: &ConsumerInfo<'_>, response: Option<i32>) {
        let parse = |text: &str| {
            Selector::parse_jms(text).and_then(|it| it.iter().try_for_each(Selector::check_supported).and(Ok(it)))
        };
        let is_selector_valid = parse(info.selector.as_deref().unwrap_or_default());
        let purpose = if is_selector_valid.is_ok() { Purpose::Other } else { Purpose::Selector };
        let mut receipt = self.expect(response.map(|id| Expected::Response(id, purpose)));
        let outcome = is_selector_valid.and_then(|_| self.subscribe(info, &mut receipt));
        self.connection.answer(outcome, receipt);
    }

    fn subscribe(&mut self, info: &ConsumerInfo<'_>, receipt: &mut Receipt) -> Result<()> {
        // A client that has failed over may send a command twice.
        let (None, Object::Consumer(_, local)) = (self.subscription(&info.id)?, &info.id) else { return Ok(()) };
        let given = members(&info.destination)?;
        if given.iter().map(|it| (it.kind, &*it.name)).eq(TEMPORARY_ADVISORIES.map(|name| (Kind::Topic, name)))
            && self.consumers.advisory.is_none_or(|known| known == *local)
        {
            self.consumers.advisory = Some(*local);
            self.connection.watch_temporaries(true);
            return Ok(());
        }
        if info.priority != 0 {
            return Err(invalid("this broker has no consumer priorities; use consumer.exclusive, or leave it out"));
        }
        if info.is_browser && given.iter().any(|member| !member.kind.is_queue()) {
            return Err(invalid("only a queue can be browsed"));
        }
        info.durable.iter().try_for_each(|name| check_name("the durable subscription's name", name))?;
        let naming = self.connection.naming();
        let addresses = given.iter().map(|member| self.connection.check_read(naming.resolve(member.clone())));
        let request = Subscribe {
            addresses: addresses.collect::<Result<_>>()?,
            selector: Selector::parse_jms(
                &naming.resolve_selector(&given, info.selector.as_deref().unwrap_or_default()),
            )?
            .map(Arc::new),
            ack: AckMode::Ranges,
            prefetch: info.prefetch.max(0) as usize,
            durable: info.durable.as_deref().map(Into::into),
            browse: info.is_browser,
            exclusive: info.is_exclusive,
            // JMS gives this no meaning for a queue.
            no_local: info.no_local && given.iter().all(|member| !member.kind.is_queue()),
            wants_retained: info.is_retroactive,
            ..Subscribe::default()
        };
        let consumer = Consumer {
            local: *local,
            view: naming.view(&given),
            is_browser: info.is_browser,
            deadline: None,
            latest: None,
        };
        let id = self.connection.subscribe(request, receipt)?;
        self.consumers.ids.insert(*local, id);
        self.consumers.all.insert(id, consumer);
        Ok(())
    }

    pub(super) fn remove_consumers(&mut self, locals: RangeInclusive<Local>, last_seen: u64) {
        if self.consumers.advisory.take_if(|local| locals.contains(local)).is_some() {
            self.connection.watch_temporaries(false);
        }
        for id in self.consumers.ids.range(locals).map(|(_, id)| *id).collect::<Vec<_>>() {
            self.consumers.forget(id);
            self.connection.unsubscribe_after(id, last_seen);
        }
    }

    pub(super) fn set_prefetch(&mut self, consumer: &Object, prefetch: i32) -> Result<()> {
        self.subscription(consumer)?
            .into_iter()
            .for_each(|id| self.connection.steer(id, Steer::Prefetch(prefetch.max(0) as usize)));
        Ok(())
    }

    /// A timeout of 0 waits for ever, and a negative one not at all.
    pub(super) fn pull(&mut self, consumer: &Object, timeout: i64, now: Instant) -> Result<()> {
        let id = self.subscription(consumer)?;
        let Some(id) = id.filter(|id| self.consumers.all.get(id).is_some_and(|it| !it.is_browser)) else {
            return Ok(());
        };
        self.connection.steer(id, Steer::Pull);
        let wait = Duration::from_millis(timeout.max(0).cast_unsigned()).min(LONGEST_PULL);
        self.consumers.set_deadline(id, (timeout != 0).then_some(now + wait));
        Ok(())
    }

    pub(super) fn end_pulls(&mut self, now: Instant) {
        while let Some((_, id)) = self.consumers.deadlines.first().copied().filter(|(deadline, _)| *deadline <= now) {
            self.consumers.set_deadline(id, None);
            self.connection.steer(id, Steer::EndPull);
        }
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, ack: &Ack<'_>, response: Option<i32>) {
        let receipt = self.expect(response.map(|id| Expected::Response(id, Purpose::Other)));
        let transaction = self.transaction_name(&ack.transaction);
        // These two kinds only report progress, in a transaction or not.
        let name =
            transaction.as_ref().ok().copied().flatten().filter(|_| !matches!(ack.kind, DELIVERED | REDELIVERED));
        match transaction.and_then(|_| self.settle(ack, name)) {
            Ok(()) => self.connection.answer(Ok(()), receipt),
            // After a failover, a client acknowledges what it was sent before. That is simply delivered again.
            Err(_) if self.is_reconnect && name.is_none() && receipt.is_none() => {}
            Err(why) => self.connection.refuse(why, name, receipt),
        }
    }

    #[inline]
    fn settle(&mut self, ack: &Ack<'_>, transaction: Option<&str>) -> Result<()> {
        let Some(id) = self.subscription(&ack.consumer)? else {
            return transaction.map_or(Ok(()), |_| Err(invalid("the consumer of an acknowledged message has ended")));
        };
        let count = ack.count.max(1) as usize;
        if self.consumers.all.get(&id).is_some_and(|consumer| consumer.is_browser) {
            self.connection.steer(id, Steer::Browsed(count));
            return Ok(());
        }
        let range = message_id(&ack.first).map(|first| Extent::From { first, most: count });
        let (disposition, extent) = match ack.kind {
            STANDARD => (Disposition::Ack, range.unwrap_or(Extent::Earlier)),
            INDIVIDUAL => (Disposition::Ack, Extent::AsSubscribed),
            POISON => (Disposition::Reject, range.unwrap_or(Extent::AsSubscribed)),
            EXPIRED => (Disposition::Expired, Extent::AsSubscribed),
            DELIVERED => (Disposition::Pending, Extent::Earlier),
            // The client redelivers by itself after a rollback, and still holds the messages.
            REDELIVERED => return Ok(()),
            other => return Err(invalid(format!("this broker takes no acknowledgement of kind {other}"))),
        };
        let message = message_id(&ack.last)
            .ok_or_else(|| invalid("unexpected acknowledgement: this broker sent no such message"));
        let outcome = message.and_then(|message| {
            self.connection.try_settle(
                Settle { subscription: Some(id), message, extent, disposition },
                transaction,
                ack.cause.as_deref(),
            )
        });
        // A report of progress may name a message that has been settled meanwhile.
        outcome.or_else(|why| if disposition == Disposition::Pending { Ok(()) } else { Err(why) })
    }
}
