//! A session's subscriptions. Each filter is one subscription of the engine's.
//!
//! At QoS 1 or 2, a stored session's filter is a durable subscription, and any other session's has a queue for as long
//! as it is connected. At QoS 0 the messages go straight to the connection. A shared filter is a durable subscription
//! that its members read together.

use std::collections::HashMap;
use std::sync::Arc;

use bytestring::ByteString;
use rmqtt_codec::types::QoS;
use rmqtt_codec::v5::{self, Packet, RetainHandling, SubscribeAckReason, UnsubscribeAckReason};
use rustc_hash::FxHashMap;
use tenantry_core::{ErrorKind, Result};

use super::notes::{Fact, Filter};
use super::session::{Expected, Session, protocol_error};
use super::{reasons, topics};
use crate::engine::{AckMode, Delivered, OWN_DURABLE, SHARED_DURABLE, Steer, Subscribe, SubscriptionId};
use crate::guard::View;
use crate::message::Envelope;

/// The most filters in one packet.
const MAX_FILTERS: usize = 1024;

pub(super) struct Subscription {
    pub(super) filter: Filter,
    /// The name of its note, if it has one.
    note: Option<Arc<str>>,
    pub(super) view: View,
    /// Whether its filter starts with a wildcard, and so takes no topic that starts with `$`.
    pub(super) skips_system_topics: bool,
    /// The messages that wait for its SUBACK to be written, until it has been.
    pub(super) held: Option<Vec<Delivered>>,
    /// The topic of its latest message, which the next one nearly always shares.
    pub(super) latest: Option<(Arc<Envelope>, ByteString)>,
}

#[derive(Default)]
pub(super) struct Subscriptions {
    ids: HashMap<Arc<str>, SubscriptionId>,
    pub(super) all: FxHashMap<SubscriptionId, Subscription>,
}

fn check_count(filters: usize) -> Result<()> {
    if filters > MAX_FILTERS {
        return Err(
            ErrorKind::TooLarge.because(format!("the packet has {filters} filters; the limit is {MAX_FILTERS}"))
        );
    }
    Ok(())
}

impl Session<'_> {
    pub(super) fn subscribe(
        &mut self,
        v5::Subscribe { packet_id, id, topic_filters, .. }: v5::Subscribe,
    ) -> Result<()> {
        check_count(topic_filters.len())?;
        let (mut status, mut opened, mut reason_string) = (Vec::new(), Vec::new(), None);
        for (text, options) in topic_filters {
            let v5::SubscriptionOptions { qos, no_local, retain_as_published, retain_handling } = options;
            let is_shared = text.starts_with("$share/");
            if is_shared && no_local {
                return Err(protocol_error("a shared subscription cannot have No Local"));
            }
            // A message that one member has not confirmed goes to another, which QoS 2 does not allow.
            let qos = if is_shared { qos.less_value(QoS::AtLeastOnce) } else { qos };
            let filter =
                Filter { text: (*text).into(), qos, no_local, retain_as_published, id, serial: fastrand::u64(..) };
            match self.add_filter(filter, if is_shared { RetainHandling::NoAtSubscribe } else { retain_handling }) {
                Ok(id) => {
                    opened.push(id);
                    let granted = [
                        SubscribeAckReason::GrantedQos0,
                        SubscribeAckReason::GrantedQos1,
                        SubscribeAckReason::GrantedQos2,
                    ];
                    status.push(granted[usize::from(qos.value())]);
                }
                Err(why) => {
                    status.push(reasons::for_subscribe(&why));
                    reason_string = reason_string.or_else(|| reasons::text(&why));
                }
            }
        }
        let ack = Packet::SubscribeAck(v5::SubscribeAck { packet_id, properties: Vec::new(), reason_string, status });
        let receipt = self.expect(Expected::Opening(ack.into(), opened));
        self.connection.answer(Ok(()), receipt);
        Ok(())
    }

    fn add_filter(&mut self, mut filter: Filter, retained: RetainHandling) -> Result<SubscriptionId> {
        let earlier = self.subscriptions.ids.get(&filter.text).copied();
        let works_alike = |old: &Filter| {
            old.no_local == filter.no_local && (old.qos == QoS::AtMostOnce) == (filter.qos == QoS::AtMostOnce)
        };
        let kept = earlier.and_then(|id| Some(id).zip(self.subscriptions.all.get_mut(&id)));
        if let Some((id, subscription)) = kept.filter(|(_, it)| works_alike(&it.filter)) {
            // The engine's subscription stays, so that no message is missed.
            filter.serial = subscription.filter.serial;
            if let Some(name) = subscription.note.clone().filter(|_| subscription.filter != filter) {
                self.connection.note_now(&Fact::Subscribed(name, filter.clone()).to_note())?;
            }
            subscription.filter = filter;
            if retained == RetainHandling::AtSubscribe {
                subscription.held.get_or_insert_default();
                self.connection.steer(id, Steer::Retained);
            }
            return Ok(id);
        }
        earlier.into_iter().for_each(|id| self.remove_subscription(id));
        let wants_retained =
            retained == RetainHandling::AtSubscribe || retained == RetainHandling::AtSubscribeNew && earlier.is_none();
        self.begin(filter, None, wants_retained)
    }

    /// Takes up a stored subscription. One that the client has no right to any more is dropped.
    pub(super) fn resume_subscription(&mut self, note: Arc<str>, filter: Filter) -> Result<Option<SubscriptionId>> {
        match self.begin(filter.clone(), Some(&note), false) {
            Err(why) if reasons::for_subscribe(&why) == SubscribeAckReason::NotAuthorized => {
                self.connection.note_now(&Fact::Subscribed(note, filter).removal()).map(|()| None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// `stored` is the name of the filter's note, if it has one already.
    fn begin(&mut self, filter: Filter, stored: Option<&Arc<str>>, wants_retained: bool) -> Result<SubscriptionId> {
        let ((given, group), naming) = (topics::pattern(&filter.text)?, self.connection.naming());
        let address = self.connection.check_read(naming.resolve(given.clone()))?;
        let note = stored.cloned().or_else(|| match group {
            Some(group) => {
                Some(format!("{SHARED_DURABLE}{}/{group}/{}", self.connection.caller().scope(), address.name).into())
            }
            None => self.is_stored.then(|| [OWN_DURABLE, &filter.text].concat().into()),
        });
        // With plain names, two filters can mean one shared subscription.
        if group.is_some() && self.subscriptions.all.values().any(|other| other.note == note) {
            return Err(
                ErrorKind::InvalidArgument.because("the session is a member of this shared subscription already")
            );
        }
        let is_queued = filter.qos != QoS::AtMostOnce || group.is_some();
        let request = Subscribe {
            addresses: vec![address],
            ack: if is_queued { AckMode::Individual } else { AckMode::Auto },
            prefetch: self.outbound.window,
            durable: note.as_deref().filter(|_| is_queued).map(Into::into),
            no_local: filter.no_local,
            wants_retained,
            ..Subscribe::default()
        };
        let (skips_system_topics, view) = (given.name.starts_with(['*', '>']), naming.view(&[given]));
        // The note comes first, because a durable subscription that has none is removed at start-up.
        let new = note.clone().filter(|_| stored.is_none()).map(|name| Fact::Subscribed(name, filter.clone()));
        new.iter().try_for_each(|fact| self.connection.note_now(&fact.to_note()))?;
        let id = self.connection.subscribe(request, &mut None).inspect_err(|_| {
            new.iter().for_each(|fact| _ = self.connection.note_now(&fact.removal()));
        })?;
        self.subscriptions.ids.insert(filter.text.clone(), id);
        let subscription =
            Subscription { filter, note, view, skips_system_topics, held: Some(Vec::new()), latest: None };
        self.subscriptions.all.insert(id, subscription);
        Ok(id)
    }

    /// Lets the messages of these subscriptions follow their SUBACK.
    pub(super) fn open_subscriptions(&mut self, ids: &[SubscriptionId], out: &mut Vec<u8>) {
        for id in ids {
            let held = self.subscriptions.all.get_mut(id).and_then(|subscription| subscription.held.take());
            held.into_iter().flatten().for_each(|delivered| self.deliver(delivered, out));
        }
    }

    pub(super) fn unsubscribe(
        &mut self,
        v5::Unsubscribe { packet_id, topic_filters, .. }: v5::Unsubscribe,
    ) -> Result<()> {
        check_count(topic_filters.len())?;
        let mut remove = |filter: &ByteString| match self.subscriptions.ids.get(&**filter).copied() {
            Some(id) => (self.remove_subscription(id), UnsubscribeAckReason::Success).1,
            None => UnsubscribeAckReason::NoSubscriptionExisted,
        };
        let status = topic_filters.iter().map(&mut remove).collect();
        self.answer(Packet::UnsubscribeAck(v5::UnsubscribeAck {
            packet_id,
            properties: Vec::new(),
            reason_string: None,
            status,
        }));
        Ok(())
    }

    fn remove_subscription(&mut self, id: SubscriptionId) {
        self.connection.unsubscribe(id);
        if let Some(fact) = self.take_subscription(id) {
            // It fails only if the connection is closing.
            _ = self.connection.note_now(&fact.removal());
        }
    }

    /// Follows the broker's ending of a subscription.
    pub(super) fn forget_subscription(&mut self, id: SubscriptionId) {
        if let Some(fact) = self.take_subscription(id) {
            self.connection.note(fact.removal(), None, None, None);
        }
    }

    /// Forgets a subscription, and gives what is stored of it.
    fn take_subscription(&mut self, id: SubscriptionId) -> Option<Fact> {
        let Subscription { filter, note, .. } = self.subscriptions.all.remove(&id)?;
        self.subscriptions.ids.remove(&filter.text);
        self.outbound.forget(id);
        Some(Fact::Subscribed(note?, filter))
    }
}
