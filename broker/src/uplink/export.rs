//! The outbound direction: a local subscriber that sends each message on, and acknowledges it at the peer's RECEIPT.
//!
//! Sends are pipelined. When the peer refuses one for a temporary reason, such as a full quota, it refuses all the
//! later ones too, and a new connection sends them again in order. A message that the peer will never take becomes a
//! dead letter here, and the others go on.

use std::collections::VecDeque;
use std::sync::Arc;

use tenantry_core::policy::{NO_REPLY_ACROSS_BRIDGE, properties};
use tenantry_core::{Error, ErrorKind, Identity, Result};

use super::failures::{Ending, Failures};
use super::replies::{Note, Side};
use super::{Dialect, WINDOW, not_through, path_entry, refusal};
use crate::address::{Address, Kind};
use crate::engine::{AckMode, Connection, Delivered, Disposition, Event, Settle, Subscribe, SubscriptionId};
use crate::guard::Readable;
use crate::message::{Format, Message};
use crate::selector::Selector;
use crate::stomp::{Frame, Peer, Writer, for_link, spell, write_content};

type Delivery = (SubscriptionId, Arc<Message>);

pub(super) struct Export<'a, 'f> {
    connection: Connection<'a>,
    own_entry: String,
    peer_entry: String,
    dialect: Dialect,
    failures: &'f mut Failures,
    note: Note<'f>,
    /// The messages that have yet to be sent, because a failing one is being looked for.
    waiting: VecDeque<Delivery>,
    /// The messages that have been sent and not answered, oldest first, each with its receipt.
    unanswered: VecDeque<(String, Delivery)>,
    /// The first temporary refusal, such as a full quota. Nothing more is sent, and the connection ends once the other
    /// messages are answered.
    refused: Option<Error>,
    ending: Ending,
}

/// The kind of error that an ERROR frame states. ActiveMQ states its own errors as a Java class, first in the body.
pub(super) fn stated_kind(frame: &Frame<'_>) -> Option<ErrorKind> {
    const BAD_MESSAGE: [&str; 3] = [".ProtocolException", ".MessageFormatException", ".NumberFormatException"];
    let class = frame.body.split(|byte| matches!(byte, b':' | b'\n')).next().unwrap_or_default();
    let is_bad_message =
        frame.get("receipt-id").is_some() && BAD_MESSAGE.iter().any(|it| class.ends_with(it.as_bytes()));
    let own = frame.get("tenantry_error").and_then(|name| ErrorKind::from_name(&name));
    own.or(is_bad_message.then_some(ErrorKind::InvalidArgument))
}

impl<'a, 'f> Export<'a, 'f> {
    pub(super) fn start(
        mut connection: Connection<'a>,
        patterns: Vec<Readable>,
        (own, peer): (&Identity, &Identity),
        dialect: Dialect,
        failures: &'f mut Failures,
        note: Note<'f>,
    ) -> Result<Self> {
        // A queue's message that came from the peer stays here for a local consumer.
        let selector = Selector::parse(&not_through(peer))?.map(Arc::new);
        for pattern in patterns {
            let is_topic = pattern.kind == Kind::Topic;
            let request = Subscribe {
                selector: selector.clone().filter(|_| !is_topic),
                ack: AckMode::Individual,
                prefetch: WINDOW,
                durable: is_topic.then(|| pattern.name.to_string()),
                addresses: vec![pattern],
                ..Subscribe::default()
            };
            connection.subscribe(request, &mut None)?;
        }
        let (own_entry, peer_entry) = (path_entry(own), path_entry(peer));
        let (waiting, unanswered, ending) = (VecDeque::new(), VecDeque::new(), Ending::Silent);
        Ok(Self {
            connection,
            own_entry,
            peer_entry,
            dialect,
            failures,
            note,
            waiting,
            unanswered,
            refused: None,
            ending,
        })
    }

    /// Notes how the connection ended, and fails if it left a message unanswered.
    pub(super) fn finish(self) -> Result<()> {
        let (Some((_, (_, oldest))), None) = (self.unanswered.front(), &self.refused) else { return Ok(()) };
        self.failures.record(oldest, self.unanswered.len(), self.ending);
        Err(ErrorKind::Io.because("the connection ended before the other broker had confirmed every message"))
    }

    fn send_waiting(&mut self, out: &mut Writer<'_>) {
        while self.refused.is_none()
            && (self.unanswered.is_empty() || !self.failures.is_searching())
            && let Some((subscription, message)) = self.waiting.pop_front()
        {
            let path = message.properties.header(properties::PATH).unwrap_or_default();
            if path.contains(&self.peer_entry) {
                self.acknowledge(&(subscription, message));
            } else if let Some(why) = self.failures.take_verdict(&message) {
                self.hand_back(&(subscription, message), &why);
            } else {
                let receipt = format!("{subscription}/{}", message.id());
                match write_send(out, &message, &receipt, &[path, &self.own_entry].concat(), self.dialect) {
                    Ok(()) => {
                        (self.note)(&message, Side::Near);
                        self.unanswered.push_back((receipt, (subscription, message)));
                    }
                    Err(why) => self.hand_back(&(subscription, message), &why),
                }
            }
        }
    }

    fn acknowledge(&mut self, (subscription, message): &Delivery) {
        self.connection.settle(Settle::one(*subscription, message.id(), Disposition::Ack), None, None);
    }

    fn hand_back(&mut self, (subscription, message): &Delivery, why: &Error) {
        let (id, destination) = (message.id(), &message.envelope.destination);
        tracing::warn!("uplink: message {id} of {:?} becomes a dead letter: {why}", destination.name);
        self.connection.hand_back(*subscription, id, why);
    }
}

/// It fails, and writes nothing, for a message that the other broker has no form for.
pub(super) fn write_send(
    out: &mut Writer<'_>,
    message: &Message,
    receipt: &str,
    path: &str,
    to: Dialect,
) -> Result<()> {
    let message = &for_link(message, to.wraps)?;
    let envelope = &message.envelope;
    out.raw("SEND\n").header("destination", &spell(&envelope.destination)).header("receipt", receipt);
    for (name, value) in [(properties::RELAYED_SENDER, &envelope.sender), (properties::TENANT, &envelope.stamp)] {
        value.as_ref().map(|value| out.header(name, value));
    }
    out.number("timestamp:", message.timestamp).number("expires:", message.expires);
    out.number("priority:", message.priority.into());
    if let Some(reply_to) = &message.reply_to {
        // A temporary destination has no link name while policy is not enforced.
        let is_local = reply_to.kind.is_temporary() && reply_to.link_name().is_none();
        let blocked = is_local.then(|| Address::queue(NO_REPLY_ACROSS_BRIDGE));
        out.header("reply-to", &spell(blocked.as_ref().unwrap_or(reply_to)));
    }
    let mut properties = message.properties.with(&[(properties::PATH, path)]);
    // ActiveMQ would convert a body that names a transformation, and would alter text that is not UTF-8.
    if let Some(transformation) = message.properties.get("transformation").filter(|_| to.is_activemq) {
        properties = properties.with(&[("tenantry_transformation", &transformation.to_text())]);
        properties.retain(|name| name != "transformation");
    }
    let is_altered = message.format == Format::TEXT && to.is_activemq && str::from_utf8(&message.body).is_err();
    let format = if is_altered { Format::BYTES } else { message.format };
    write_content(out, &Message { properties, format, ..message.clone() });
    Ok(())
}

impl<'a> Peer<'a> for Export<'a, '_> {
    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    fn frame(&mut self, frame: &Frame<'_>, _: u64) -> Result<()> {
        let kind = if frame.command == "RECEIPT" { None } else { stated_kind(frame) };
        let is_permanent =
            matches!(kind, Some(ErrorKind::TooLarge | ErrorKind::Malformed | ErrorKind::InvalidArgument));
        let Some(receipt) = frame.get("receipt-id") else {
            self.ending = match kind {
                _ if is_permanent => Ending::Rejected(refusal(frame)),
                None => Ending::Unexplained(refusal(frame)),
                Some(ErrorKind::Unavailable) => Ending::Silent,
                Some(_) => Ending::Unrelated,
            };
            return Err(refusal(frame));
        };
        let index = self.unanswered.iter().position(|(other, _)| *other == receipt);
        let unknown = || ErrorKind::Malformed.because("the other broker sent an unknown receipt");
        let (_, delivery) = index.and_then(|index| self.unanswered.remove(index)).ok_or_else(unknown)?;
        match frame.command {
            "RECEIPT" => {
                self.failures.confirmed(&delivery.1);
                self.acknowledge(&delivery);
            }
            _ if is_permanent => self.hand_back(&delivery, &refusal(frame)),
            _ => _ = self.refused.get_or_insert_with(|| refusal(frame)),
        }
        if !self.waiting.is_empty() {
            // This method cannot write to the socket. An empty request makes the engine call `event`, which sends the
            // waiting messages.
            self.connection.answer(Ok(()), Some("".into()));
        }
        self.refused.clone().filter(|_| self.unanswered.is_empty()).map_or(Ok(()), Err)
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        match event {
            Event::Message(Delivered { subscription, message, .. }) => self.waiting.push_back((subscription, message)),
            Event::Reply(reply) => reply.error.into_iter().for_each(|why| self.connection.close(Some(why))),
            Event::Ended(_, why) => self.connection.close(Some(*why)),
            Event::EndOfBrowse(_) | Event::Temporary(..) | Event::Answer(_) => {}
        }
        self.send_waiting(out);
    }
}
