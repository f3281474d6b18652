//! A SEND or MESSAGE frame, read in one pass and turned into a message's content.

use std::borrow::Cow;
use std::collections::BTreeSet;

use tenantry_core::policy::{NO_REPLY_ACROSS_BRIDGE, properties};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::frame::{Frame, FrameLimits};
use super::{names, wrapping};
use crate::address::Address;
use crate::engine::Connection;
use crate::guard::{Import, Outgoing, ReplyTo};
use crate::message::{CORRELATION_ID, Content, DEFAULT_PRIORITY, Format, PropertyList, TYPE, Value};

type Header<'a> = Option<Cow<'a, str>>;

/// The first header of each name, unchecked.
#[derive(Default)]
pub(crate) struct Draft<'a> {
    pub(crate) destination: Header<'a>,
    pub(crate) receipt: Header<'a>,
    pub(crate) transaction: Header<'a>,
    pub(crate) reply_to: Header<'a>,
    /// Whether `reply_to` names a destination even if it has no prefix.
    is_jms_reply_to: bool,
    /// The sender, the stamp and the path count only when a bridge states them.
    sender: Header<'a>,
    stamp: Header<'a>,
    pub(crate) path: Header<'a>,
    persistent: Header<'a>,
    priority: Header<'a>,
    expires: Header<'a>,
    timestamp: Header<'a>,
    body_type: Header<'a>,
    /// The kind of a wrapped message. It counts only from a bridge that wraps, for which `limits` are set.
    wrapped: Header<'a>,
    limits: Option<FrameLimits>,
    properties: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    body: &'a [u8],
    counted: bool,
}

fn invalid(message: String) -> Error {
    ErrorKind::InvalidArgument.because(message)
}

fn number(name: &str, header: Option<&str>) -> Result<Option<u64>> {
    let Some(text) = header else { return Ok(None) };
    let bad = |_| invalid(format!("the header '{name}' is {}, not a whole number", Quoted(text)));
    text.trim().parse::<i64>().map(|number| Some(number.max(0).unsigned_abs())).map_err(bad)
}

/// Refuses a `transformation` header that would need a body to be converted.
///
/// JSON transformations need no conversion, because a sender can supply only JSON and a subscriber can ask only for
/// JSON.
pub(super) fn check_transformation(value: &str) -> Result<()> {
    let value = value.trim();
    if !value.starts_with("jms-") || value == "jms-byte" || value.ends_with("-json") {
        return Ok(());
    }
    Err(invalid(format!("this broker converts no bodies, so transformation cannot be {}; use JSON", Quoted(value))))
}

impl<'a> Draft<'a> {
    pub(crate) fn read(frame: &Frame<'a>) -> Self {
        let mut draft = Self { body: frame.body, counted: frame.counted, ..Self::default() };
        let is_delivery = frame.command == "MESSAGE";
        for (name, value) in frame.headers() {
            let slot = match &*name {
                "destination" => &mut draft.destination,
                "receipt" => &mut draft.receipt,
                "transaction" => &mut draft.transaction,
                "reply-to" => &mut draft.reply_to,
                "persistent" => &mut draft.persistent,
                "priority" => &mut draft.priority,
                "expires" => &mut draft.expires,
                "timestamp" => &mut draft.timestamp,
                "amq-msg-type" => &mut draft.body_type,
                properties::SENDER if is_delivery => &mut draft.sender,
                properties::RELAYED_SENDER if !is_delivery => &mut draft.sender,
                properties::TENANT => &mut draft.stamp,
                properties::PATH => &mut draft.path,
                properties::WRAPPED => &mut draft.wrapped,
                // A header with no name cannot be written again.
                "" | "content-length" | properties::SENDER | properties::RELAYED_SENDER => continue,
                other if properties::is_stomp_header(other) => continue,
                _ => {
                    draft.properties.push((name, value));
                    continue;
                }
            };
            slot.get_or_insert(value);
        }
        if draft.properties.len() > 1 {
            let mut seen = BTreeSet::new();
            draft.properties.retain(|(name, _)| seen.insert(name.clone()));
        }
        if draft.properties.iter().any(|(name, _)| name.starts_with("JMS")) {
            draft.apply_jms_names();
        }
        draft
    }

    /// As on ActiveMQ, a header that has the JMS name of a field sets that field, and wins over the STOMP name.
    fn apply_jms_names(&mut self) {
        for (name, field) in [("JMSCorrelationID", CORRELATION_ID), ("JMSType", TYPE)] {
            self.take(name).into_iter().for_each(|value| self.set(field, value));
        }
        self.priority = self.take("JMSPriority").or(self.priority.take());
        self.expires = self.take("JMSExpiration").or(self.expires.take());
        self.timestamp = self.take("JMSTimestamp").or(self.timestamp.take());
        if let Some(reply_to) = self.take("JMSReplyTo") {
            (self.reply_to, self.is_jms_reply_to) = (Some(reply_to), true);
        }
        if let Some(mode) = self.take("JMSDeliveryMode") {
            let is_transient = ["1", "NON_PERSISTENT", "false"].iter().any(|it| it.eq_ignore_ascii_case(mode.trim()));
            self.persistent = Some(if is_transient { "false" } else { "true" }.into());
        }
        // Only the broker counts deliveries.
        self.take("JMSRedelivered");
        self.take("JMSXDeliveryCount");
    }

    fn take(&mut self, name: &str) -> Header<'a> {
        let index = self.properties.iter().position(|(other, _)| other == name)?;
        Some(self.properties.remove(index).1)
    }

    fn set(&mut self, name: &'static str, value: Cow<'a, str>) {
        self.take(name);
        self.properties.push((name.into(), value));
    }

    /// Refuses the headers that ask for something which ActiveMQ does and this broker does not.
    pub(super) fn check_supported(&self) -> Result<()> {
        for (name, value) in &self.properties {
            match &**name {
                "transformation" => check_transformation(value)?,
                "JMSXGroupSeq" => _ = number(name, Some(value))?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Has a wrapped message unwrapped, if the bridge `wraps`. Its frames are then let past the limit on bodies, so that
    /// limit is applied to the message itself.
    pub(crate) fn unwrap_within(&mut self, limits: FrameLimits, wraps: bool) {
        self.limits = wraps.then_some(limits);
    }

    #[inline(always)]
    pub(super) fn unwrap(&self, content: &mut Content) -> Result<()> {
        match (self.limits, &self.wrapped) {
            (Some(limits), Some(kind)) => wrapping::unwrap(content, kind, limits),
            (Some(limits), None) => limits.check_body(content.body.len()),
            (None, _) => Ok(()),
        }
    }

    /// Keeps a bridge's list of the brokers that the message has left. Without it, a ring of brokers would loop.
    pub(crate) fn keep_path(&mut self) {
        if let Some(path) = self.path.take() {
            self.set(properties::PATH, path);
        }
    }

    /// Checks every member of `reply-to`, since a receiver will send to that header as it stands.
    ///
    /// As on ActiveMQ, a header with no prefix, or with several members, stays text. That text holds the stored
    /// names, since a plain name would mean another destination to a receiver of another tenant.
    pub(crate) fn check_reply_to(
        &mut self,
        connection: &Connection<'_>,
        members: Vec<Address>,
    ) -> Result<Option<ReplyTo>> {
        let Some(text) = self.reply_to.take() else { return Ok(None) };
        let is_address = members.len() == 1 && (self.is_jms_reply_to || text.trim_start().starts_with('/'));
        for member in members {
            let checked = connection.check_reply_to(member.clone())?;
            if is_address || *checked != member {
                return Ok(Some(checked));
            }
        }
        let naming = connection.naming();
        self.set("reply-to", names::rename_members(&text, |given| naming.resolve(given)).into());
        Ok(None)
    }

    /// Checks a message that a bridge brought. One that `is_wanted` or policy refuses goes to quarantine. It fails
    /// for one that can never be stored.
    pub(crate) fn import(
        mut self,
        connection: &mut Connection<'_>,
        now: u64,
        is_wanted: impl Fn(&Address) -> Result<()>,
    ) -> Result<Outgoing> {
        let members = match self.reply_to.as_deref().filter(|text| !text.trim().is_empty()).map(names::members) {
            Some(Err(_)) => {
                self.is_jms_reply_to = true;
                vec![Address::queue(NO_REPLY_ACROSS_BRIDGE)]
            }
            members => members.transpose()?.unwrap_or_default(),
        };
        let reply_to = self.check_reply_to(connection, members)?;
        let (text, stamp) = (self.destination.take().unwrap_or_default(), self.stamp.take());
        let mut destination = match names::members(&text).map(<[Address; 1]>::try_from) {
            Ok(Ok([address])) => is_wanted(&address).map_err(|why| (address.to_string(), why)).map(|()| address),
            Ok(Err(_)) => Err((text.into(), invalid("a bridge sends to one destination at a time".into()))),
            Err(why) => Err((text.into(), why)),
        };
        let mut content = self.content(now).or_else(|why| {
            if let Ok(address) = &destination {
                destination = Err((address.to_string(), why));
            }
            (self.expires, self.timestamp, self.priority, self.body_type) = (None, None, None, None);
            self.content(now)
        })?;
        let import = Import { destination, reply_to, tenant: stamp.as_deref(), sender: self.sender.as_deref() };
        self.unwrap(&mut content).map(|()| connection.check_import(import, content))
    }

    #[inline(always)]
    pub(crate) fn content(&self, now: u64) -> Result<Content> {
        let mut list = PropertyList::default();
        self.properties.iter().for_each(|(name, value)| list.push(name, &Value::Header(value)));
        // The guard removes this again, unless policy is not enforced.
        self.stamp.iter().for_each(|stamp| list.push(properties::TENANT, &Value::Header(stamp)));
        let text = match self.body_type.as_deref().map(str::trim) {
            None => !self.counted,
            Some(kind) if kind.eq_ignore_ascii_case("bytes") => false,
            Some(kind) if kind.eq_ignore_ascii_case("text") => true,
            Some(other) => return Err(invalid(format!("amq-msg-type is {}; use 'text' or 'bytes'", Quoted(other)))),
        };
        Ok(Content {
            received: now,
            timestamp: number("timestamp", self.timestamp.as_deref())?.unwrap_or(now),
            expires: number("expires", self.expires.as_deref())?.unwrap_or(0),
            priority: number("priority", self.priority.as_deref())?.map_or(DEFAULT_PRIORITY, |it| it.min(9) as u8),
            persistent: self.persistent.as_deref().is_some_and(|value| value.trim() == "true"),
            format: if text { Format::TEXT } else { Format::BYTES },
            sender_id: None,
            properties: list.finish(),
            body: self.body.into(),
        })
    }
}
