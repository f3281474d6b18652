//! The inbound direction: a subscriber at the other broker, which acknowledges each message once it is stored here.
//!
//! It rejects a message that can never be stored here, which then becomes a dead letter at the other broker.

use std::collections::VecDeque;
use std::sync::Arc;

use tenantry_core::policy::TENANT_PROPERTY;
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Identity, Result};

use super::export::stated_kind;
use super::replies::{Note, Side};
use super::{Dialect, WINDOW, not_through, path_entry, refusal};
use crate::address::{Address, Kind};
use crate::engine::{Connection, Event, Reply};
use crate::guard::Readable;
use crate::stomp::{Draft, Frame, Peer, Version, Writer, spell};
use crate::transport::Transport;

/// A message's `ack` header and its tenant.
type Unanswered = (Box<str>, Option<Arc<str>>);

pub(super) struct Import<'a, 'n> {
    connection: Connection<'a>,
    patterns: Vec<Readable>,
    peer_entry: String,
    dialect: Dialect,
    note: Note<'n>,
    /// On the connection that tenants share, the messages that the engine has not answered yet.
    unanswered: Option<VecDeque<Unanswered>>,
}

impl<'a, 'n> Import<'a, 'n> {
    /// `apart` is given for the connection that tenants share, and lists those whose queues it leaves out.
    pub(super) fn start(
        mut connection: Connection<'a>,
        patterns: Vec<Readable>,
        (own, peer): (&Identity, &Identity),
        apart: Option<&[String]>,
        transport: &mut Transport,
        (dialect, note): (Dialect, Note<'n>),
    ) -> Self {
        let (for_topics, window) = (not_through(own), WINDOW.to_string());
        let for_queues = match apart.filter(|tenants| !tenants.is_empty()).map(|tenants| tenants.join("', '")) {
            Some(list) => {
                format!("({for_topics}) AND ({TENANT_PROPERTY} IS NULL OR {TENANT_PROPERTY} NOT IN ('{list}'))")
            }
            None => for_topics.clone(),
        };
        // A failure to write shows at the connection's first turn.
        _ = transport.send(|out| {
            for pattern in &patterns {
                let (name, is_topic) = (spell(pattern), pattern.kind == Kind::Topic);
                let selector = if is_topic { &for_topics } else { &for_queues };
                let mut headers = vec![("id", &*name), ("destination", &name), ("selector", selector)];
                headers.extend([("ack", "client-individual"), ("activemq.prefetchSize", &window)]);
                headers.extend(is_topic.then_some(("activemq.subscriptionName", &*pattern.name)));
                headers.extend(apart.map(|_| ("receipt", &*name)));
                Writer { out, version: Version::V1_2 }.frame("SUBSCRIBE", &headers);
            }
        });
        connection.refuses_topics_alone = apart.is_some();
        let unanswered = apart.map(|_| VecDeque::new());
        Self { connection, patterns, peer_entry: path_entry(peer), dialect, note, unanswered }
    }

    /// The tenant whose message the engine did not take, once the connection that tenants share has ended.
    pub(super) fn refused_tenant(mut self) -> Option<Arc<str>> {
        self.unanswered.as_mut()?.pop_front()?.1
    }
}

impl<'a> Peer<'a> for Import<'a, '_> {
    const SKIPS_OVERSIZED: bool = true;

    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        match (frame.command, frame.get("receipt-id").filter(|_| self.unanswered.is_some())) {
            ("MESSAGE", _) => {}
            ("RECEIPT", Some(_)) => return Ok(()),
            // The other broker may carry fewer tenants than this one, which must not stop the rest.
            ("ERROR", Some(pattern)) if stated_kind(frame).is_none_or(|kind| kind == ErrorKind::Denied) => {
                tracing::warn!("uplink: {} is not brought: {}", Quoted(&pattern), refusal(frame));
                return Ok(());
            }
            _ => return Err(refusal(frame)),
        }
        let (ack, mut draft) = (frame.require("ack")?, Draft::read(frame));
        draft.path = Some([draft.path.as_deref().unwrap_or_default(), &self.peer_entry].concat().into());
        draft.keep_path();
        draft.unwrap_within(self.connection.config().frames, self.dialect.wraps);
        let is_listed = |address: &Address| {
            let unasked =
                || ErrorKind::Denied.because(format!("uplink.inbound does not list {}", Quoted(&address.name)));
            self.patterns.iter().any(|pattern| pattern.matches(address)).then_some(()).ok_or_else(unasked)
        };
        let message = match draft.import(&mut self.connection, now, is_listed) {
            Ok(message) => message,
            Err(why) => {
                self.connection.answer(Err(why), Some(ack.into()));
                return Ok(());
            }
        };
        (self.note)(&message, Side::Far);
        if let Some(unanswered) = &mut self.unanswered {
            unanswered.push_back((ack.as_ref().into(), message.envelope.stamp.clone()));
        }
        self.connection.send(message, Some(ack.into()));
        Ok(())
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        let Event::Reply(reply) = event else { return };
        if let Some(unanswered) = &mut self.unanswered
            && unanswered.front().is_some_and(|(ack, _)| Some(ack) == reply.receipt.as_ref())
        {
            unanswered.pop_front();
        }
        match *reply {
            // At a limit, the engine closes the connection instead, unless the message may be refused by itself.
            Reply { receipt: Some(ack), error: Some(why) }
                if matches!(why.kind(), ErrorKind::TooLarge | ErrorKind::Malformed | ErrorKind::Denied) =>
            {
                tracing::warn!("uplink: message {} becomes a dead letter at the other broker: {why}", Quoted(&ack));
                out.frame("NACK", &[("id", &ack)]);
            }
            Reply { error: Some(why), .. } => self.connection.close(Some(why)),
            Reply { receipt, .. } => out.frame("ACK", &[("id", &receipt.unwrap_or_default())]),
        }
    }
}
