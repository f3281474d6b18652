//! The uplink: a STOMP client of another broker, as a BRIDGE.
//!
//! Each tenant has one connection for each direction, so a tenant that the other end refuses or slows holds up no
//! other. A message is forgotten here only after the other end has it, so a broken link repeats and never loses.

mod export;
mod failures;
mod import;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use tenantry_core::policy::Principal;
use tenantry_core::policy::properties::PATH;
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Identity, Result};
use tenantry_node::tls;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use self::failures::Failures;
use crate::address::{Address, Kind};
use crate::config::UplinkConfig;
use crate::engine::{Connection, DurableName, Engine};
use crate::guard::Guard;
use crate::server::Shared;
use crate::stomp::{self, Frame, HeartBeat, Parser, Protocol, Version, Writer};
use crate::transport::Transport;
use crate::trust::Trust;

/// What the uplink's connections and durable subscriptions count against.
const ACCOUNT: &str = "_uplink";
/// Messages in transit for each destination.
const WINDOW: usize = 500;
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Uplink {
    config: UplinkConfig,
    own: Identity,
    channels: Vec<Channel>,
}

/// One tenant's destinations in one direction, which have a connection of their own.
struct Channel {
    tenant: String,
    is_outbound: bool,
    patterns: Vec<Address>,
    is_up: AtomicBool,
}

/// A connection to the other broker, just after its CONNECTED frame.
struct Dialled<'a> {
    transport: Transport,
    connection: Connection<'a>,
    heart_beat: HeartBeat,
    is_activemq: bool,
}

impl Channel {
    fn direction(&self) -> &'static str {
        if self.is_outbound { "outbound" } else { "inbound" }
    }

    fn name(&self) -> String {
        format!("{}/{}", self.tenant, self.direction())
    }
}

/// A broker as [`PATH`] lists it.
fn path_entry(broker: &Identity) -> String {
    format!("[{}/{}]", broker.region, broker.agent)
}

/// Selects the messages that have not been through `broker`.
fn not_through(broker: &Identity) -> String {
    format!("{PATH} IS NULL OR {PATH} NOT LIKE '%{}%' ESCAPE '!'", path_entry(broker).replace('_', "!_"))
}

/// An ERROR frame, whose text is the other end's.
fn refusal(frame: &Frame<'_>) -> Error {
    let message = frame.get("message").unwrap_or_default();
    ErrorKind::Denied.because(format!("the other broker answered {}", Quoted(&message)))
}

impl Uplink {
    pub(crate) fn new(config: UplinkConfig, trust: &Trust) -> Result<Self> {
        let (own, _) = trust.own().map_err(|why| why.context("an uplink needs a broker's identity"))?;
        let (policy, mut grouped) = (trust.policy(), BTreeMap::<(String, bool), Vec<Address>>::new());
        let listed = [(&config.outbound, true), (&config.inbound, false)];
        for (text, is_outbound) in listed.iter().flat_map(|(texts, way)| texts.iter().map(|text| (text, *way))) {
            let bad = |why: &str| ErrorKind::InvalidArgument.because(format!("uplink: {} {why}", Quoted(text)));
            let pattern = match &stomp::members(text)?[..] {
                [one] if !one.kind.is_temporary() && text.starts_with('/') && one.for_policy().is_well_formed() => {
                    one.clone()
                }
                _ => return Err(bad("is not one queue or topic; write /queue/T.<tenant>.NAME or /topic/T.<tenant>.>")),
            };
            let tenant =
                policy.owner(&pattern.name).ok_or_else(|| bad("is not within one tenant; start it T.<tenant>."))?;
            let patterns = grouped.entry((tenant.into(), is_outbound)).or_default();
            if let Some(other) = patterns.iter().find(|other| other.overlaps(&pattern)) {
                return Err(bad(&format!("overlaps {}; list each destination once", Quoted(&stomp::spell(other)))));
            }
            patterns.push(pattern);
        }
        let channel =
            |((tenant, is_outbound), patterns)| Channel { tenant, is_outbound, patterns, is_up: false.into() };
        Ok(Self { config, own, channels: grouped.into_iter().map(channel).collect() })
    }

    /// Has the engine keep the outbound topics' messages from now on, whether or not the link is up.
    pub(crate) fn collect(uplink: Option<&Self>, guard: &Guard, engine: &mut Engine) -> Result<()> {
        let mut wanted = Vec::new();
        for channel in uplink.iter().flat_map(|uplink| &uplink.channels).filter(|channel| channel.is_outbound) {
            for topic in channel.patterns.iter().filter(|pattern| pattern.kind == Kind::Topic) {
                let name =
                    DurableName { account: ACCOUNT.into(), client: channel.name(), name: topic.name.to_string() };
                wanted.push((name, guard.check_configured(topic.clone())?));
            }
        }
        for (topic, count) in engine.keep_durables(ACCOUNT, &wanted) {
            tracing::warn!("{count} messages of {} are kept until uplink.outbound lists it again", Quoted(&topic));
        }
        Ok(())
    }

    pub(crate) fn spawn(shared: &Arc<Shared>, tasks: &mut JoinSet<()>) {
        for index in 0..shared.uplink.as_ref().map_or(0, |uplink| uplink.channels.len()) {
            let shared = shared.clone();
            tasks.spawn(async move {
                if let Some(uplink) = &shared.uplink {
                    uplink.stay_connected(&shared, &uplink.channels[index]).await;
                }
            });
        }
    }

    /// Each channel's tenant and direction, and whether it is connected.
    pub(crate) fn states(&self) -> impl Iterator<Item = (&str, &'static str, bool)> {
        self.channels.iter().map(|channel| (channel.tenant.as_str(), channel.direction(), channel.is_up.load(Relaxed)))
    }

    /// Keeps one channel connected, for as long as the broker runs.
    async fn stay_connected(&self, shared: &Shared, channel: &Channel) {
        let (mut wait, mut reported, mut failures) = (SHORTEST_WAIT, None, Failures::default());
        loop {
            let began = Instant::now();
            let outcome = self.run(shared, channel, &mut failures).await;
            channel.is_up.store(false, Relaxed);
            if outcome.is_ok() || began.elapsed() > LONGEST_WAIT {
                (wait, reported) = (SHORTEST_WAIT, None);
            }
            let why = outcome.err().unwrap_or_else(|| ErrorKind::Io.because("the connection ended"));
            if reported.replace(why.clone()).as_ref() != Some(&why) {
                tracing::warn!("uplink {} is down, and will be tried again: {why}", channel.name());
            }
            tokio::time::sleep(wait.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            wait = LONGEST_WAIT.min(wait * 2);
        }
    }

    /// Carries messages until the connection ends, which is no error unless one of the brokers chose it.
    async fn run(&self, shared: &Shared, channel: &Channel, failures: &mut Failures) -> Result<()> {
        let dialling = tokio::time::timeout(shared.config.handshake_timeout, self.dial(shared, channel));
        let timed_out = |_| ErrorKind::Unavailable.because("the other broker did not answer within handshake_timeout");
        let Dialled { mut transport, connection, heart_beat, is_activemq } = dialling.await.map_err(timed_out)??;
        let caller = connection.caller();
        let peer = caller.principal.as_deref().and_then(Principal::identity).filter(|_| caller.is_bridge());
        let peer = peer
            .cloned()
            .ok_or_else(|| ErrorKind::WrongPurpose.because("the other end's certificate is no broker's"))?;
        if peer == self.own {
            return Err(ErrorKind::InvalidArgument.because("the address leads to this broker's own identity"));
        }
        let patterns = channel.patterns.iter().map(|pattern| connection.check_read(pattern.clone(), false));
        let patterns = patterns.collect::<Result<_>>()?;
        tracing::info!("uplink {} is connected to {peer}", channel.name());
        channel.is_up.store(true, Relaxed);
        let why = if channel.is_outbound {
            let mut export = export::Export::start(connection, patterns, (&self.own, &peer), is_activemq, failures)?;
            let why = carry(&mut transport, heart_beat, &mut export).await;
            let unconfirmed = export.finish().err();
            why.or(unconfirmed)
        } else {
            let mut import = import::Import::start(connection, patterns, (&self.own, &peer), &mut transport);
            carry(&mut transport, heart_beat, &mut import).await
        };
        channel.is_up.store(false, Relaxed);
        _ = transport.send(|out| Writer { out, version: Version::V1_2 }.frame("DISCONNECT", &[]));
        transport.close().await;
        why.map_or(Ok(()), Err)
    }

    async fn dial<'a>(&self, shared: &'a Shared, channel: &Channel) -> Result<Dialled<'a>> {
        let UplinkConfig { host, port, region, heart_beat: every, .. } = &self.config;
        let unreachable = |error: std::io::Error| {
            tls::refusal(&error)
                .unwrap_or_else(|| ErrorKind::Io.because(format!("cannot reach {host}:{port}: {error}")))
        };
        let name = ServerName::try_from(host.clone());
        let name =
            name.map_err(|_| ErrorKind::InvalidArgument.because(format!("{} is not a host name", Quoted(host))))?;
        let socket = TcpStream::connect((host.as_str(), *port)).await.map_err(unreachable)?;
        let remote = socket.set_nodelay(true).and_then(|()| socket.peer_addr()).map_err(unreachable)?;
        let connector = TlsConnector::from(shared.guard.trust.client_config(region.as_ref())?);
        let (socket, connection) = connector.connect(name, socket).await.map_err(unreachable)?.into_inner();
        let mut transport = Transport::new(socket, connection);

        let id = format!("uplink/{}/{}/{}", self.own.region, self.own.agent, channel.name());
        let beats = format!("{0},{0}", every.as_millis());
        let headers = [("accept-version", "1.2"), ("host", host), ("client-id", &id), ("heart-beat", &beats)];
        transport.send(|out| Writer { out, version: Version::V1_0 }.frame("CONNECT", &headers)).map_err(unreachable)?;
        let theirs = stomp::first_frame(&mut transport, |frame| match frame.command {
            "CONNECTED" => {
                Ok((stomp::heart_beat(frame)?, frame.get("server").is_none_or(|it| !it.starts_with("Tenantry/"))))
            }
            _ => Err(refusal(frame)),
        });
        let (theirs, is_activemq) = theirs.await.map_err(|why| match why.kind() {
            ErrorKind::Unavailable => why.context("the other broker may not trust this one; see its log"),
            _ => why,
        })?;
        let agreed = HeartBeat { send: Some(*every / 2), expect: theirs.expect.map(|theirs| theirs.max(*every)) };
        let caller = shared.guard.admit(transport.peer_chain(), ("", ""), remote)?;
        let connection = Connection::open(shared, caller, ACCOUNT, Some(&channel.name()))?;
        Ok(Dialled { transport, connection, heart_beat: agreed, is_activemq })
    }
}

/// Runs a connection to its end, and gives the reason if this side chose to end it.
async fn carry<'a>(transport: &mut Transport, heart_beat: HeartBeat, peer: &mut impl Protocol<'a>) -> Option<Error> {
    let mut parser = Parser::new(peer.connection().config().frames.for_bridge());
    parser.version = Some(Version::V1_2);
    stomp::pump(transport, parser, heart_beat, peer).await;
    peer.connection().why_closed()
}
