//! A connected client: its commands become requests, and the engine's events become frames.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use tenantry_core::policy::{MAX_DESTINATION, Operation};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::commands::{self, Command, code};
use super::connect::not_a_bridge;
use super::consume::Consumers;
use super::decode::{Decoder, Local, Object, peek};
use super::dispatch::{Purpose, write_outcome};
use super::encode::Encoder;
use crate::address::{Address, Kind};
use crate::engine::{Connection, Event, Receipt, Remembered, Reply};
use crate::message::java::malformed;
use crate::pump::{Intake, Protocol, Taken};

/// The steps of a local transaction.
const BEGIN: u8 = 0;
const COMMIT: u8 = 2;
const ROLLBACK: u8 = 4;

pub(crate) struct Session<'a> {
    pub(super) connection: Connection<'a>,
    decoder: Decoder,
    pub(super) encoder: Encoder,
    pub(super) consumers: Consumers,
    /// The producers that have a window, and so wait for a ProducerAck.
    pub(super) windows: BTreeSet<Local>,
    /// The destinations that have been checked, for each kind.
    pub(super) checked: [Remembered; 4],
    /// What to write for each of the engine's next answers.
    expected: VecDeque<Expected>,
    /// Whether it continues a connection that failed, and so may acknowledge what that one was sent.
    pub(super) is_reconnect: bool,
    has_left: bool,
}

/// What a client waits for.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    Response(i32, Purpose),
    /// A producer's window has room again for a message of this size.
    ProducerAck(Local, i32),
    KeepAlive,
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.because(message)
}

/// The members of a destination as the client gave it. There is at least one.
pub(super) fn members(destination: &Object) -> Result<Vec<Address>> {
    let Object::Destination(Address { kind, name }) = destination else {
        return Err(invalid("the command names no destination"));
    };
    if name.len() > MAX_DESTINATION {
        return Err(ErrorKind::TooLarge.because(format!("the destination has more than {MAX_DESTINATION} bytes")));
    }
    fn trim(text: &str) -> &str {
        text.trim_matches(|c| c <= ' ')
    }
    let member = |text| match Address::from_uri(text).filter(|_| name.contains(',')) {
        Some(typed) => Address::new(typed.kind, trim(&typed.name)),
        None => Address::new(*kind, text),
    };
    let names = name.split_once('?').map_or(&**name, |(names, _options)| names);
    let members: Vec<_> = names.split(',').map(trim).filter(|text| !text.is_empty()).map(member).collect();
    if members.is_empty() || members.iter().any(|member| member.name.is_empty()) {
        return Err(invalid(format!("{} names no destination", Quoted(name))));
    }
    Ok(members)
}

impl<'a> Protocol<'a> for Session<'a> {
    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    #[inline]
    fn take(&mut self, input: &[u8], intake: &mut Intake) -> Result<Taken> {
        let Some((kind, length)) = peek(input, self.connection.config().frames.frame())? else {
            return Ok(Taken::Nothing(0));
        };
        // Reading a frame changes the cache, so whether it has to wait is decided by its type alone.
        let may_go = match kind {
            code::MESSAGE..=code::BLOB_MESSAGE => intake.may_send(&self.connection),
            code::CONSUMER_INFO | code::DESTINATION_INFO | code::REMOVE_INFO | code::REMOVE_SUBSCRIPTION_INFO => {
                intake.is_first
            }
            _ => true,
        };
        if !may_go {
            return Ok(Taken::Later);
        }
        let (command, response) = commands::read(&mut self.decoder, kind, &input[..length])?;
        self.command(command, response, intake).map(|()| Taken::Frame(length))
    }

    #[inline]
    fn event(&mut self, event: Event, out: &mut Vec<u8>) {
        match event {
            Event::Message(delivered) => self.dispatch(&delivered, out),
            Event::Reply(reply) => self.write_reply(*reply, out),
            Event::EndOfBrowse(subscription) => self.dispatch_nothing(subscription, out),
            Event::Temporary(address, exists) => self.advise(&self.connection.naming().unscope(address), exists, out),
            Event::Ended(subscription, why) => self.write_end(subscription, &why, out),
            Event::Answer(_) => {}
        }
    }

    fn heart_beat(&mut self, out: &mut Vec<u8>) {
        self.encoder.frame(out, code::KEEP_ALIVE_INFO, |_| {});
    }

    fn deadline(&self) -> Option<Instant> {
        self.consumers.next_deadline()
    }

    fn on_time(&mut self, now: Instant) {
        self.end_pulls(now);
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(connection: Connection<'a>, decoder: Decoder, encoder: Encoder, is_reconnect: bool) -> Self {
        let (consumers, windows, checked, expected) = Default::default();
        Self { connection, decoder, encoder, consumers, windows, checked, expected, is_reconnect, has_left: false }
    }

    /// Ends the session, and says whether the client had removed its connection.
    pub(crate) fn into_has_left(self) -> bool {
        self.has_left
    }

    /// The receipt for a request that the client waits for. The engine answers in order, so it need say nothing.
    #[inline]
    pub(super) fn expect(&mut self, expected: Option<Expected>) -> Receipt {
        self.expected.extend(expected);
        expected.map(|_| "".into())
    }

    pub(super) fn respond(&mut self, response: Option<i32>, purpose: Purpose, outcome: Result<()>) {
        let receipt = self.expect(response.map(|id| Expected::Response(id, purpose)));
        self.connection.answer(outcome, receipt);
    }

    fn write_reply(&mut self, Reply { receipt, error }: Reply, out: &mut Vec<u8>) {
        let (mut response, mut purpose) = (None, Purpose::Other);
        match receipt.and_then(|_| self.expected.pop_front()) {
            Some(Expected::Response(id, its_purpose)) => (response, purpose) = (Some(id), its_purpose),
            Some(Expected::ProducerAck(producer, size)) => {
                self.encoder.frame(out, code::PRODUCER_ACK, |w| {
                    _ = w.own_id(super::decode::code::PRODUCER_ID, producer).int(size)
                });
            }
            Some(Expected::KeepAlive) => self.heart_beat(out),
            None => {}
        }
        write_outcome(&mut self.encoder, out, response, purpose, error.as_ref());
    }

    /// An error closes the connection.
    #[inline]
    fn command(&mut self, command: Command<'_>, response: Option<i32>, intake: &mut Intake) -> Result<()> {
        let mut purpose = Purpose::Other;
        let outcome = match command {
            Command::Message(sent) => return self.send(&sent, response, intake),
            Command::Ack(ack) => {
                self.acknowledge(&ack, response);
                return Ok(());
            }
            Command::Transaction { id, step } => {
                self.transaction(&id, step, response);
                return Ok(());
            }
            Command::Consumer(info) => {
                self.add_consumer(&info, response);
                return Ok(());
            }
            Command::Session(Object::Session(connection, _)) => self.check_own(&connection),
            Command::Session(_) => return Err(malformed("SessionInfo names no session")),
            Command::Producer { id, destination, has_window } => self.add_producer(&id, &destination, has_window),
            Command::Destination { destination, is_removal } => self.destination(&destination, is_removal),
            Command::RemoveSubscription(name) => {
                purpose = Purpose::Destination;
                let name = name.unwrap_or_default();
                crate::front::check_name("the subscription's name", &name)
                    .and_then(|()| self.connection.remove_durable(&name))
            }
            Command::Remove { id, last_seen } => {
                let outcome = self.remove(&id, last_seen);
                self.respond(response, purpose, outcome);
                // The client id is free again by the time that the client has its response.
                if self.has_left {
                    self.connection.close(None);
                }
                return Ok(());
            }
            Command::Prefetch { consumer, prefetch } => self.set_prefetch(&consumer, prefetch),
            Command::Pull { consumer, timeout } => self.pull(&consumer, timeout, intake.now),
            Command::KeepAlive => {
                let receipt = self.expect(response.map(|_| Expected::KeepAlive));
                self.connection.answer(Ok(()), receipt);
                return Ok(());
            }
            Command::Shutdown => {
                self.connection.close(None);
                return Ok(());
            }
            Command::Connection(_) => return Err(invalid("the connection is already open")),
            Command::Broker => {
                return Err(self
                    .check_operation(Operation::ActAsBroker, "BrokerInfo")
                    .err()
                    .unwrap_or_else(not_a_bridge));
            }
            Command::Notification => {
                self.check_operation(Operation::ActAsBroker, "MessageDispatchNotification").and(Err(not_a_bridge()))
            }
            Command::Ignored => Ok(()),
        };
        self.respond(response, purpose, outcome);
        Ok(())
    }

    fn check_operation(&self, operation: Operation, subject: &str) -> Result<()> {
        self.connection.check_operation(operation, &Address::new(Kind::Queue, subject))
    }

    /// Checks that an id which holds a connection's id holds this one's.
    #[inline]
    pub(super) fn check_own(&self, connection: &str) -> Result<()> {
        if *connection == *self.encoder.connection {
            return Ok(());
        }
        self.check_operation(Operation::UseForeignId, connection)
            .and(Err(invalid("the id belongs to another connection")))
    }

    /// The name of the transaction that a command is part of, if it is.
    #[inline]
    pub(super) fn transaction_name<'o>(&self, id: &'o Object) -> Result<Option<&'o str>> {
        match id {
            Object::Null => Ok(None),
            Object::Transaction(connection, name) => self.check_own(connection).map(|()| Some(&**name)),
            _ => Err(self.refuse_xa()),
        }
    }

    fn refuse_xa(&self) -> Error {
        let unsupported = || ErrorKind::UnsupportedVersion.because("use a local transaction, or ActiveMQ");
        self.check_operation(Operation::Xa, "XA")
            .err()
            .unwrap_or_else(unsupported)
            .context("this broker has no XA transactions")
    }

    fn transaction(&mut self, id: &Object, step: u8, response: Option<i32>) {
        let purpose = if step == COMMIT { Purpose::Commit } else { Purpose::Other };
        let receipt = self.expect(response.map(|id| Expected::Response(id, purpose)));
        match (self.transaction_name(id), step) {
            (Ok(Some(name)), BEGIN) => self.connection.begin(name, receipt),
            (Ok(Some(name)), COMMIT) => self.connection.commit(name, receipt),
            (Ok(Some(name)), ROLLBACK) => self.connection.abort(name, receipt),
            (name, _) => self.connection.answer(Err(name.err().unwrap_or_else(|| self.refuse_xa())), receipt),
        }
    }

    fn destination(&mut self, destination: &Object, is_removal: bool) -> Result<()> {
        for member in members(destination)? {
            let stored = self.connection.naming().resolve(member.clone());
            if is_removal {
                self.connection.delete(stored)?;
                continue;
            }
            // A client takes a temporary destination for its own if the name starts with its connection's id.
            if member.kind.is_temporary() {
                self.check_own(member.name.rsplit_once(':').map_or("", |(connection, _)| connection))?;
            }
            self.connection.create(&stored)?;
        }
        Ok(())
    }

    fn remove(&mut self, id: &Object, last_seen: i64) -> Result<()> {
        // -1 says that the application has seen no message, and -2 that the client does not know.
        let last_seen = u64::try_from(last_seen).unwrap_or(if last_seen == -1 { 0 } else { u64::MAX });
        let (connection, locals) = match id {
            Object::Connection(connection) => (connection, (i64::MIN, i64::MIN)..=(i64::MAX, i64::MAX)),
            Object::Session(connection, session) => (connection, (*session, i64::MIN)..=(*session, i64::MAX)),
            Object::Consumer(connection, local) => (connection, *local..=*local),
            Object::Producer(producer) => (&producer.connection, producer.local..=producer.local),
            _ => return Err(invalid("RemoveInfo names nothing that can be removed")),
        };
        self.check_own(connection)?;
        if !matches!(id, Object::Consumer(..)) {
            self.windows.extract_if(locals.clone(), |_| true).for_each(drop);
        }
        if !matches!(id, Object::Producer(_)) {
            self.remove_consumers(locals, last_seen);
        }
        self.has_left |= matches!(id, Object::Connection(_));
        Ok(())
    }
}
