//! Producers, and the messages that they send.

use tenantry_core::policy::BrokerError;
use tenantry_core::{ErrorKind, Result};

use super::commands::Sent;
use super::decode::Object;
use super::dispatch::Purpose;
use super::session::{Expected, Session, invalid, members};
use crate::engine::Receipt;
use crate::guard::{ReplyTo, Writable};
use crate::message::java::Input;
use crate::message::{CORRELATION_ID, Content, Format, GROUP, GROUP_SEQUENCE, PropertyList, SenderId, TYPE, Value};
use crate::pump::Intake;
use crate::stomp::FrameLimits;

/// The most producers with a window on one connection.
const MAX_WINDOWS: usize = 65_536;
/// What the client counts against a window for each message, beside its content and its properties.
const WINDOW_OVERHEAD: usize = 1024;
/// A turn ends after a compressed body that has more bytes than this.
const MUCH_INFLATING: usize = 64 << 10;

/// It fails for a message that is malformed or too large.
#[inline]
fn content(sent: &Sent<'_>, sender_id: SenderId, now: u64, limits: FrameLimits) -> Result<Content> {
    let (format, body) = match sent.kind {
        Some(kind) => Format::of_content(kind, sent.is_compressed, sent.content, limits.body)?,
        None => (Format::BYTES, &[][..]),
    };
    let mut list = PropertyList::default();
    for (name, field) in [(CORRELATION_ID, &sent.correlation_id), (TYPE, &sent.jms_type), (GROUP, &sent.group)] {
        field.iter().for_each(|text| list.push(name, &Value::Header(text)));
    }
    if sent.group_sequence != 0 {
        list.push(GROUP_SEQUENCE, &Value::Header(itoa::Buffer::new().format(sent.group_sequence)));
    }
    if !sent.properties.is_empty() {
        let mut count = 0;
        Input(sent.properties).map(|name, value| {
            count += 1;
            limits.check_properties(count, sent.properties.len()).map(|()| list.push(&name, &value))
        })?;
    }
    Ok(Content {
        received: now,
        timestamp: sent.timestamp.max(0).cast_unsigned(),
        expires: sent.expires.max(0).cast_unsigned(),
        priority: sent.priority.clamp(0, 9).cast_unsigned(),
        persistent: sent.persistent,
        format,
        sender_id: Some(sender_id),
        properties: list.finish(),
        body: body.into(),
    })
}

impl Session<'_> {
    pub(super) fn add_producer(&mut self, id: &Object, destination: &Object, has_window: bool) -> Result<()> {
        let Object::Producer(producer) = id else { return Err(invalid("ProducerInfo names no producer")) };
        self.check_own(&producer.connection)?;
        if has_window && self.windows.len() == MAX_WINDOWS {
            let explanation =
                format!("the connection has {MAX_WINDOWS} producers with a window, the limit; close some");
            return Err(BrokerError::AtLimit { explanation }.into());
        }
        let checked =
            if matches!(destination, Object::Null) { Ok(()) } else { self.check_write(destination).map(drop) };
        // After a failover the client takes no notice of a refusal here, and goes on using its window.
        if has_window && (checked.is_ok() || self.is_reconnect) {
            self.windows.insert(producer.local);
        }
        checked
    }

    /// A message that is malformed or too large is refused, and also closes the connection.
    #[inline]
    pub(super) fn send(&mut self, sent: &Sent<'_>, response: Option<i32>, intake: &mut Intake) -> Result<()> {
        let Object::Message(producer, sequence) = &sent.id else { return Err(invalid("the message has no id")) };
        let has_window = response.is_none() && self.windows.contains(&producer.local);
        let window = Expected::ProducerAck(
            producer.local,
            (WINDOW_OVERHEAD + sent.content.len() + sent.properties.len()) as i32,
        );
        let mut receipt =
            self.expect(response.map(|id| Expected::Response(id, Purpose::Other)).or(has_window.then_some(window)));
        let sender_id = SenderId { producer: producer.text.clone(), sequence: *sequence };
        let content = content(sent, sender_id, intake.clock, self.connection.config().frames);
        let content = content.inspect_err(|why| {
            if response.is_some() {
                self.connection.answer(Err(why.clone()), receipt.take());
            }
        })?;
        intake.is_spent |= content.format.inflated_size() > MUCH_INFLATING;
        let transaction = self.transaction_name(&sent.transaction);
        let name = transaction.as_ref().ok().copied().flatten();
        let outcome = transaction.and_then(|_| self.check_own(&producer.connection));
        if let Err(why) = outcome.and_then(|()| self.try_send(sent, content, name, &mut receipt)) {
            self.connection.refuse(why, name, receipt);
        }
        Ok(())
    }

    #[inline]
    fn try_send(
        &mut self,
        sent: &Sent<'_>,
        content: Content,
        transaction: Option<&str>,
        receipt: &mut Receipt,
    ) -> Result<()> {
        if sent.kind.is_none() {
            return Err(ErrorKind::UnsupportedVersion
                .because("this broker takes no blob messages; send the bytes, or their URL"));
        }
        let (destinations, reply_to) = (self.check_write(&sent.destination)?, self.check_reply_to(&sent.reply_to)?);
        self.connection.send_to(destinations, reply_to.as_ref(), content, (transaction, receipt))
    }

    #[inline]
    fn check_write(&mut self, destination: &Object) -> Result<(Writable, Vec<Writable>)> {
        let given = if let Object::Destination(given) = destination { Some(given) } else { None };
        if let Some(known) = given.and_then(|it| self.checked[it.kind as usize].get(&it.name, &self.connection)) {
            return Ok((known, Vec::new()));
        }
        let naming = self.connection.naming();
        let stored: Vec<_> = members(destination)?.into_iter().map(|member| naming.resolve(member)).collect();
        let (first, others) = self.connection.check_write_all(&stored)?;
        if let Some(given) = given.filter(|_| others.is_empty()) {
            self.checked[given.kind as usize].insert(&given.name, &first);
        }
        Ok((first, others))
    }

    #[inline]
    fn check_reply_to(&self, reply_to: &Object) -> Result<Option<ReplyTo>> {
        if matches!(reply_to, Object::Null) {
            return Ok(None);
        }
        match <[_; 1]>::try_from(members(reply_to).map_err(|why| why.context("reply-to"))?) {
            Ok([given]) => self.connection.check_reply_to(self.connection.naming().resolve(given)).map(Some),
            Err(_) => Err(invalid("this broker takes no composite as JMSReplyTo; name one destination")),
        }
    }
}
