//! The outbound half: a local subscriber that sends each message on, and acknowledges it at the other end's RECEIPT.

use std::sync::Arc;

use tenantry_core::policy::{NO_REPLY_ACROSS_BRIDGE, TENANT_PROPERTY};
use tenantry_core::{Error, ErrorKind, Identity, Result};

use super::{Half, WINDOW, mark, not_through, refusal};
use crate::address::{Address, Kind};
use crate::engine::{AckMode, Event, Settle, Subscribe, SubscriptionId, Verdict};
use crate::message::{Message, PATH, USER};
use crate::port::{Port, Request};
use crate::selector::Selector;
use crate::stomp::{Frame, Protocol, Writer, spell, write_content};

pub(super) struct Export<'a> {
    port: Port<'a>,
    own_mark: String,
    peer_mark: String,
    /// Sends that have no answer yet.
    unanswered: usize,
    /// The first refusal. Nothing more is sent, and the link ends once the rest are answered, so none is repeated.
    refused: Option<Error>,
}

impl<'a> Export<'a> {
    pub(super) fn start(port: Port<'a>, half: &Half, own: &Identity, peer: &Identity) -> Result<Self> {
        // A queue's message that came from the peer stays here for a local consumer.
        let selector = Selector::parse(&not_through(peer))?.map(Arc::new);
        for pattern in &half.patterns {
            let is_topic = pattern.kind == Kind::Topic;
            let request = Subscribe {
                addresses: vec![pattern.clone()],
                selector: selector.clone().filter(|_| !is_topic),
                ack: AckMode::Individual,
                prefetch: WINDOW,
                durable: is_topic.then(|| pattern.name.to_string()),
                ..Subscribe::default()
            };
            port.engine().subscribe(port.id, request)?;
        }
        Ok(Self { port, own_mark: mark(own), peer_mark: mark(peer), unanswered: 0, refused: None })
    }

    fn forward(&mut self, subscription: SubscriptionId, message: &Message, out: &mut Writer<'_>) {
        let (envelope, path) = (&message.envelope, message.properties.get(PATH).unwrap_or_default());
        if path.contains(&self.peer_mark) {
            let settle = Settle { subscription: Some(subscription), message: message.id(), verdict: Verdict::Ack };
            return self.port.submit(Request::Settle(settle), None);
        }
        out.raw("SEND\n").header("destination", &spell(&envelope.destination));
        out.header("receipt", &format!("{subscription}/{}", message.id()));
        for (name, value) in [(USER, &envelope.sender), (TENANT_PROPERTY, &envelope.stamp)] {
            value.as_ref().map(|value| out.header(name, value));
        }
        out.number("timestamp:", message.timestamp).number("expires:", message.expires);
        out.number("priority:", message.priority.into());
        if let Some(reply_to) = &message.reply_to {
            let blocked = reply_to.kind.is_temporary().then(|| Address::queue(NO_REPLY_ACROSS_BRIDGE));
            out.header("reply-to", &spell(blocked.as_ref().unwrap_or(reply_to)));
        }
        let properties = message.properties.with(&[(PATH, &[path, &self.own_mark].concat())]);
        write_content(out, &Message { properties, ..message.clone() });
        self.unanswered += 1;
    }
}

impl<'a> Protocol<'a> for Export<'a> {
    fn port(&mut self) -> &mut Port<'a> {
        &mut self.port
    }

    fn frame(&mut self, frame: &Frame<'_>, _: u64) -> Result<()> {
        match (frame.command, frame.get("receipt-id")) {
            ("RECEIPT", Some(id)) => {
                let parts = id.split_once('/').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
                let unknown = || ErrorKind::Malformed.because("the other broker sent an unknown receipt");
                let (subscription, message) = parts.ok_or_else(unknown)?;
                let settle = Settle { subscription: Some(subscription), message, verdict: Verdict::Ack };
                self.port.submit(Request::Settle(settle), None);
            }
            ("ERROR", Some(_)) => _ = self.refused.get_or_insert_with(|| refusal(frame)),
            _ => return Err(refusal(frame)),
        }
        self.unanswered = self.unanswered.saturating_sub(1);
        self.refused.take_if(|_| self.unanswered == 0).map_or(Ok(()), Err)
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        if let (Event::Message { subscription, message, .. }, None) = (event, &self.refused) {
            self.forward(subscription, &message, out);
        }
    }
}
