//! One connection's subscriptions: the SUBSCRIBE and UNSUBSCRIBE frames, and the ids that the client gave.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::policy::InspectionRequest;
use tenantry_core::text::Quoted;
use tenantry_core::{Error, Result};

use super::deliver::{Label, write_error_with};
use super::draft::check_transformation;
use super::frame::{Frame, Version, Writer};
use super::names::{self, Aliases};
use super::session::invalid;
use crate::address::Kind;
use crate::engine::{AckMode, Answer, Connection, Receipt, Subscribe, SubscriptionId};
use crate::front::check_name;
use crate::guard::Readable;
use crate::selector::Selector;

const MAX_PREFETCH: usize = 32_767;
const DURABLE_NAME: &str = "activemq.subscriptionName";

pub(super) struct Subscriptions {
    version: Version,
    /// The subscriptions that the client gave an id. In STOMP 1.0 it need not.
    ids: HashMap<Box<str>, SubscriptionId>,
    labels: FxHashMap<SubscriptionId, Label>,
    /// The id and the destination of the latest request to look inside the broker.
    inspection: Option<Box<[String; 2]>>,
}

impl Subscriptions {
    pub(super) fn new(version: Version) -> Self {
        Self { version, ids: HashMap::new(), labels: FxHashMap::default(), inspection: None }
    }

    pub(super) fn named(&self, id: &str) -> Option<SubscriptionId> {
        self.ids.get(id).copied()
    }

    pub(super) fn label(&mut self, id: SubscriptionId) -> Option<&mut Label> {
        self.labels.get_mut(&id)
    }

    /// On success it takes `receipt` and answers it, so that the answer comes before the first message.
    pub(super) fn add(
        &mut self,
        frame: &Frame<'_>,
        connection: &mut Connection<'_>,
        aliases: &mut Aliases,
        receipt: &mut Receipt,
    ) -> Result<()> {
        let destination = frame.require("destination")?;
        let is_unnamed = self.version == Version::V1_0 && frame.get("id").is_none();
        let id = if is_unnamed { format!("/subscription-to/{destination}").into() } else { frame.require("id")? };
        check_name("the subscription's id", &id)?;
        if self.ids.contains_key(&*id) && !is_unnamed {
            return Err(invalid(format!("the subscription id {} is in use on this connection", Quoted(&id))));
        }
        let members = aliases.expand(&destination, connection)?;
        if let [topic] = &members[..]
            && let Some(request) = InspectionRequest::parse(topic.for_policy())?
        {
            connection.inspect(request, receipt)?;
            self.inspection = Some([id.into(), destination.into()].into());
            return Ok(());
        }
        let naming = connection.naming();
        let addresses = members.iter().map(|member| connection.check_read(naming.resolve(member.clone())));
        let selector = frame.get("activemq.selector").or_else(|| frame.get("selector")).unwrap_or_default();
        let selector = naming.resolve_selector(&members, &selector);
        let request = self.read_request(frame, addresses.collect::<Result<_>>()?, &selector)?;
        let view = naming.view(&members);
        let label = Label::new(&id, &destination, members, view, request.ack != AckMode::Auto);
        let subscription = connection.subscribe(request, receipt)?;
        // Two unnamed subscriptions to one destination share their id, which then stands for neither.
        if self.ids.remove(&*id).is_none() {
            self.ids.insert(id.into(), subscription);
        }
        self.labels.insert(subscription, label);
        Ok(())
    }

    fn forget(&mut self, id: SubscriptionId) -> Option<Label> {
        let label = self.labels.remove(&id)?;
        if self.named(&label.id) == Some(id) {
            self.ids.remove(&label.id);
        }
        Some(label)
    }

    /// Tells the client that the broker has ended a subscription. It gets no more messages for it.
    pub(super) fn write_end(&mut self, id: SubscriptionId, why: &Error, out: &mut Writer<'_>) {
        if let Some(label) = self.forget(id) {
            write_error_with(out, why, Some(("subscription", &label.id)));
        }
    }

    pub(super) fn write_answer(&mut self, answer: &Answer, out: &mut Writer<'_>) {
        let Some([id, destination]) = self.inspection.take().map(|it| *it) else { return };
        for (number, page) in answer.iter().enumerate() {
            out.raw("MESSAGE\n").header("destination", &destination).header("subscription", &id);
            out.number("message-id:", number as u64).raw("content-type:application/json\n").body(page.as_bytes());
        }
    }

    fn read_request(&self, frame: &Frame<'_>, addresses: Vec<Readable>, selector: &str) -> Result<Subscribe> {
        let durable = frame.get(DURABLE_NAME).map(String::from);
        durable.iter().try_for_each(|name| check_name("the durable subscription's name", name))?;
        let browse = frame.is_set("browser") || frame.is_set("activemq.browser");
        let has_topic = addresses.iter().any(|address| !address.kind.is_queue());
        let is_watch = matches!(&addresses[..], [it] if it.link_name().is_some());
        if browse && (has_topic && !is_watch || self.version == Version::V1_0) {
            return Err(invalid("browsing needs a queue, and STOMP 1.1 or later"));
        }
        frame.get("transformation").iter().try_for_each(|value| check_transformation(value))?;
        if frame.get("activemq.priority").is_some_and(|priority| priority.trim() != "0") {
            return Err(invalid("this broker has no consumer priorities; use activemq.exclusive, or leave it out"));
        }
        let ack = match frame.get("ack").as_deref().map(str::trim) {
            None | Some("" | "auto") => AckMode::Auto,
            Some("client") => AckMode::Cumulative,
            Some("client-individual") => AckMode::Individual,
            Some(other) => {
                return Err(invalid(format!("ack is {}; use auto, client or client-individual", Quoted(other))));
            }
        };
        let prefetch = match frame.get("activemq.prefetchSize") {
            Some(text) => text.trim().parse().map_err(|_| invalid("activemq.prefetchSize must be a whole number"))?,
            None if durable.is_some() => 100,
            None if has_topic => MAX_PREFETCH,
            None => 1000,
        };
        let selector = Selector::parse(selector)?;
        selector.iter().try_for_each(Selector::check_supported)?;
        Ok(Subscribe {
            addresses,
            selector: selector.map(Arc::new),
            ack,
            prefetch: prefetch.min(MAX_PREFETCH),
            durable,
            browse,
            exclusive: frame.is_set("activemq.exclusive"),
            no_local: frame.is_set("activemq.noLocal"),
            wants_retained: frame.is_set("activemq.retroactive"),
            ..Subscribe::default()
        })
    }

    pub(super) fn remove(
        &mut self,
        frame: &Frame<'_>,
        connection: &mut Connection<'_>,
        aliases: &Aliases,
    ) -> Result<()> {
        let durable = frame.get(DURABLE_NAME);
        let subscription = match (frame.get("id"), frame.get("destination")) {
            (Some(id), _) => self.named(&id),
            (None, Some(destination)) => {
                let members = aliases.look_up(&destination)?;
                self.labels.iter().filter(|(_, label)| label.members == members).map(|(id, _)| *id).min()
            }
            (None, None) if durable.is_some() => None,
            (None, None) => return frame.require("id").map(drop),
        };
        if let Some(id) = subscription.filter(|id| self.forget(*id).is_some()) {
            connection.unsubscribe(id);
        }
        if frame.is_set("tenantry_delete") {
            let queues = names::members(&frame.require("destination")?)?;
            if queues.iter().any(|queue| queue.kind != Kind::Queue) {
                return Err(invalid("only queues can be deleted"));
            }
            queues.into_iter().try_for_each(|queue| connection.delete(connection.naming().resolve(queue)))?;
        }
        durable.map_or(Ok(()), |name| connection.remove_durable(&name))
    }
}
