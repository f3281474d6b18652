//! The uplink: a STOMP client of another broker, as a BRIDGE.
//!
//! Each tenant has one connection for each direction, so a tenant that the other end refuses or slows holds up no
//! other. A message is forgotten here only after the other end has it, so a broken link repeats and never loses.
//!
//! For an outbound `T.*.` pattern, a tenant gets its connection when it first uses a matching name. This broker cannot
//! know which tenants the other one has messages for, so the inbound `T.*.` patterns share one connection, and a tenant
//! gets its own when it reaches a limit here.

mod channel;
mod export;
mod failures;
mod import;
mod replies;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use tenantry_core::policy::properties::PATH;
use tenantry_core::policy::{MAX_NARROWED, Principal};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Identity, Result, TenantSet};
use tenantry_node::tls;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use self::channel::{Channel, EVERY_TENANT, Job, durable_name};
use self::failures::Failures;
use self::replies::{Replies, Side};
use crate::address::{Address, Kind};
use crate::config::UplinkConfig;
use crate::engine::{Connection, Opening, Shards};
use crate::guard::Guard;
use crate::message::Message;
use crate::pump::{HeartBeat, pump};
use crate::server::Shared;
use crate::stomp::{self, Frame, Framed, Peer, Version, WRAPS, Writer};
use crate::transport::Transport;
use crate::trust::Trust;

/// What the uplink's connections and durable subscriptions count against.
const ACCOUNT: &str = "_uplink";
/// Messages in transit for each destination.
const WINDOW: usize = 500;
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// The longest that the connection for a tenant's replies stays open with no temporary destination to carry.
const IDLE: Duration = Duration::from_secs(30);

pub(crate) struct Uplink {
    config: UplinkConfig,
    own: Identity,
    /// The `T.*.` patterns of each direction.
    outbound_for_all: Vec<Address>,
    inbound_for_all: Vec<Address>,
    channels: Mutex<Channels>,
    /// It is notified when there may be a channel to start.
    grown: Arc<Notify>,
}

#[derive(Default)]
struct Channels {
    all: BTreeMap<(String, Job), Arc<Channel>>,
    unstarted: Vec<Arc<Channel>>,
}

impl Channels {
    /// The channel for this tenant and job. If it is new, it carries `listed`.
    fn open(&mut self, tenant: &str, job: Job, listed: Vec<Address>) -> Arc<Channel> {
        let channel = self.all.entry((tenant.into(), job)).or_insert_with(|| {
            let channel = Arc::new(Channel::new(tenant, job, listed));
            self.unstarted.push(channel.clone());
            channel
        });
        channel.clone()
    }
}

/// A connection to the other broker, just after its CONNECTED frame.
struct Dialled<'a> {
    transport: Transport,
    connection: Connection<'a>,
    heart_beat: HeartBeat,
    dialect: Dialect,
}

/// What the other broker's CONNECTED frame says of it.
#[derive(Clone, Copy)]
struct Dialect {
    is_activemq: bool,
    /// Whether it wraps the messages that STOMP has no form for.
    wraps: bool,
}

impl Dialect {
    fn framed<'a, P: Peer<'a>>(self, peer: P) -> Framed<P> {
        Framed::new(peer, Version::V1_2, self.wraps)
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
        let mut grouped = channel::group(&config, &trust.policy())?;
        let outbound_for_all = grouped.remove(&(EVERY_TENANT.into(), Job::Outbound)).unwrap_or_default();
        let inbound_for_all = grouped.get_mut(&(EVERY_TENANT.into(), Job::Inbound)).map(std::mem::take);
        let (inbound_for_all, mut channels) = (inbound_for_all.unwrap_or_default(), Channels::default());
        grouped.into_iter().for_each(|((tenant, job), listed)| _ = channels.open(&tenant, job, listed));
        Ok(Self { config, own, outbound_for_all, inbound_for_all, channels: channels.into(), grown: Arc::default() })
    }

    fn channels(&self) -> MutexGuard<'_, Channels> {
        self.channels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The channel for this tenant and job, which is started if it is new.
    fn channel(&self, tenant: &str, job: Job) -> Arc<Channel> {
        let mut channels = self.channels();
        let channel = channels.open(tenant, job, Vec::new());
        if !channels.unstarted.is_empty() {
            self.grown.notify_one();
        }
        channel
    }

    /// Has the engine keep the outbound topics' messages from now on, whether or not the link is up.
    pub(crate) fn collect(uplink: Option<&Self>, guard: &Guard, shards: &Shards) -> Result<()> {
        let (mut wanted, mut for_all) = (Vec::new(), Vec::new());
        if let Some(uplink) = uplink {
            for channel in uplink.channels().all.values().filter(|channel| channel.job == Job::Outbound) {
                for topic in channel.listed.iter().filter(|pattern| pattern.kind == Kind::Topic) {
                    let topic = guard.check_configured(topic.clone())?;
                    wanted.push((durable_name(&channel.tenant, &topic), Address::clone(&topic)));
                }
            }
            let patterns = uplink.outbound_for_all.iter().map(|pattern| guard.check_configured(pattern.clone()));
            for_all = patterns.collect::<Result<_>>()?;
        }
        let wake = uplink.map(|uplink| uplink.grown.clone()).unwrap_or_default();
        for (topic, count) in shards.export(ACCOUNT, &wanted, &for_all, (durable_name, wake)) {
            tracing::warn!("{count} messages of {} are kept until uplink.outbound lists it again", Quoted(&topic));
        }
        Ok(())
    }

    /// Starts each channel as it appears. It returns only if one of them has failed.
    pub(crate) async fn serve(shared: Arc<Shared>) {
        let Some(uplink) = &shared.uplink else { return std::future::pending().await };
        let mut tasks = JoinSet::new();
        loop {
            let tenants = shared.shards.take_exporting_tenants();
            tenants.iter().for_each(|tenant| _ = uplink.channel(tenant, Job::Outbound));
            for channel in std::mem::take(&mut uplink.channels().unstarted) {
                let shared = shared.clone();
                tasks.spawn(async move {
                    if let Some(uplink) = &shared.uplink {
                        uplink.stay_connected(&shared, &channel).await;
                    }
                });
            }
            tokio::select! {
                () = uplink.grown.notified() => {}
                Some(_) = tasks.join_next() => return,
            }
        }
    }

    /// The tenant and direction of each channel that should be connected, and whether it is.
    pub(crate) fn states(&self) -> Vec<(String, &'static str, bool)> {
        let channels = self.channels();
        let wanted = channels.all.values().filter(|it| it.job != Job::Replies || !it.routes.is_empty());
        wanted.map(|it| (it.tenant.clone(), it.job.direction(), it.is_up.load(Relaxed))).collect()
    }

    /// Has replies carried to the temporary destination that a message names as `reply-to`, if it names one.
    fn note_reply_to(&self, message: &Message, side: Side) {
        if let Some(reply_to) = &message.reply_to
            && let Some(name) = reply_to.link_name()
        {
            self.channel(name.tenant(), Job::Replies).routes.add(reply_to, side);
        }
    }

    /// Keeps one channel connected, for as long as the broker runs.
    async fn stay_connected(&self, shared: &Shared, channel: &Channel) {
        let (mut wait, mut reported, mut failures) = (SHORTEST_WAIT, None, Failures::default());
        loop {
            if channel.job == Job::Replies {
                channel.routes.wait_for_any().await;
            }
            let began = Instant::now();
            let outcome = self.run(shared, channel, &mut failures).await;
            channel.is_up.store(false, Relaxed);
            if outcome.is_ok() || began.elapsed() > LONGEST_WAIT {
                (wait, reported) = (SHORTEST_WAIT, None);
            }
            if channel.job == Job::Replies && channel.routes.is_empty() {
                continue;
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
        let Dialled { mut transport, connection, heart_beat, dialect } = dialling.await.map_err(|_| no_answer())??;
        let caller = connection.caller();
        let tenants = caller.principal.as_deref().and_then(Principal::carries).cloned().unwrap_or(TenantSet::NONE);
        let peer = caller.principal.as_deref().and_then(Principal::identity).filter(|_| caller.is_bridge());
        let peer = peer
            .cloned()
            .ok_or_else(|| ErrorKind::WrongPurpose.because("the other end's certificate is no broker's"))?;
        if peer == self.own {
            return Err(ErrorKind::InvalidArgument.because("the address leads to this broker's own identity"));
        }
        let patterns = match channel.job {
            Job::Outbound => self.outbound_patterns(shared, channel, &tenants, &mut transport).await?,
            Job::Inbound | Job::InboundApart => self.inbound_patterns(channel, &tenants)?,
            Job::Replies => Vec::new(),
        };
        let patterns = patterns.into_iter().map(|pattern| connection.check_read(pattern));
        let is_shared = channel.tenant == EVERY_TENANT;
        // On the connection that tenants share, one that has been removed must not stop the others.
        let patterns = patterns.filter(|checked| !is_shared || checked.is_ok()).collect::<Result<_>>()?;
        tracing::info!("uplink {} is connected to {peer}", channel.name());
        channel.is_up.store(true, Relaxed);
        let (ends, note) = ((&self.own, &peer), &|message: &Message, side| self.note_reply_to(message, side));
        let why = match channel.job {
            Job::Outbound => {
                let mut export =
                    dialect.framed(export::Export::start(connection, patterns, ends, dialect, failures, note)?);
                let why = carry(&mut transport, heart_beat, &mut export).await;
                let unconfirmed = export.peer.finish().err();
                why.or(unconfirmed)
            }
            Job::Inbound | Job::InboundApart => {
                let apart = is_shared.then(|| self.tenants_apart());
                let import = import::Import::start(
                    connection,
                    patterns,
                    ends,
                    apart.as_deref(),
                    &mut transport,
                    (dialect, note),
                );
                let mut import = dialect.framed(import);
                let why = carry(&mut transport, heart_beat, &mut import).await;
                let is_at_limit = why.as_ref().is_some_and(|why| why.kind() == ErrorKind::Denied);
                match import.peer.refused_tenant().filter(|_| is_at_limit) {
                    Some(tenant) => {
                        self.channel(&tenant, Job::InboundApart);
                        None
                    }
                    None => why,
                }
            }
            Job::Replies => {
                let mut replies =
                    dialect.framed(Replies::start(connection, &channel.routes, note, path_entry(&self.own), dialect));
                tokio::select! {
                    why = carry(&mut transport, heart_beat, &mut replies) => why,
                    () = idle(channel) => None,
                }
            }
        };
        channel.is_up.store(false, Relaxed);
        _ = transport.send(|out| Writer { out, version: Version::V1_2 }.frame("DISCONNECT", &[]));
        transport.close().await;
        why.map_or(Ok(()), Err)
    }

    /// What the settings list for a tenant, and its part of the `T.*.` patterns if both brokers carry it.
    async fn outbound_patterns(
        &self,
        shared: &Shared,
        channel: &Channel,
        tenants: &TenantSet,
        transport: &mut Transport,
    ) -> Result<Vec<Address>> {
        let (tenant, mut patterns) = (&channel.tenant, channel.listed.clone());
        if self.outbound_for_all.is_empty() {
            return Ok(patterns);
        }
        let asking = tokio::time::timeout(shared.config.handshake_timeout, peer_carries(transport, tenant));
        let is_carried = tenants.contains(tenant) && asking.await.map_err(|_| no_answer())??;
        shared.shards.set_exported(tenant, is_carried);
        patterns.extend(self.outbound_for_all.iter().filter(|_| is_carried).filter_map(|it| it.within(tenant)));
        Some(patterns).filter(|it| !it.is_empty()).ok_or_else(not_carried)
    }

    fn inbound_patterns(&self, channel: &Channel, tenants: &TenantSet) -> Result<Vec<Address>> {
        let for_all = self.inbound_for_all.iter();
        let patterns: Vec<_> = match tenants {
            _ if channel.job == Job::InboundApart => {
                let queues = for_all.filter(|it| it.kind == Kind::Queue && tenants.contains(&channel.tenant));
                queues.filter_map(|it| it.within(&channel.tenant)).collect()
            }
            _ if channel.tenant != EVERY_TENANT => channel.listed.clone(),
            // Naming each tenant keeps the other broker from sending those that only it would carry.
            TenantSet::Only(tenants) if tenants.len() <= MAX_NARROWED => {
                for_all.flat_map(|it| tenants.iter().filter_map(|tenant| it.within(tenant.as_str()))).collect()
            }
            _ => for_all.cloned().collect(),
        };
        Some(patterns).filter(|it| !it.is_empty()).ok_or_else(not_carried)
    }

    fn tenants_apart(&self) -> Vec<String> {
        self.channels().all.keys().filter(|(_, job)| *job == Job::InboundApart).map(|(it, _)| it.clone()).collect()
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
        let headers = [("accept-version", "1.2"), ("host", host), ("client-id", &id), ("heart-beat", &beats), WRAPS];
        transport.send(|out| Writer { out, version: Version::V1_0 }.frame("CONNECT", &headers)).map_err(unreachable)?;
        let theirs = stomp::first_frame(&mut transport, |frame| match frame.command {
            "CONNECTED" => {
                let is_activemq = frame.get("server").is_none_or(|it| !it.starts_with("Tenantry/"));
                let wraps = frame.get(WRAPS.0).as_deref() == Some(WRAPS.1);
                Ok((stomp::heart_beat(frame)?, Dialect { is_activemq, wraps }))
            }
            _ => Err(refusal(frame)),
        });
        let (theirs, dialect) = theirs.await.map_err(|why| match why.kind() {
            ErrorKind::Unavailable => why.context("the other broker may not trust this one; see its log"),
            _ => why,
        })?;
        let agreed = HeartBeat { send: Some(*every / 2), expect: theirs.expect.map(|theirs| theirs.max(*every)) };
        let caller = shared.guard.admit(transport.peer_chain(), ("", ""), false, remote)?;
        let name = channel.name();
        let opening = Opening { account: Some(ACCOUNT), client_id: Some(&name), ..Opening::default() };
        let connection = Connection::open(shared, caller, opening)?;
        Ok(Dialled { transport, connection, heart_beat: agreed, dialect })
    }
}

fn no_answer() -> Error {
    ErrorKind::Unavailable.because("the other broker did not answer within handshake_timeout")
}

fn not_carried() -> Error {
    ErrorKind::Denied
        .because("one of the brokers does not carry the tenant; see bridge_tenants and the regions' scopes")
}

/// Asks whether the other broker carries a tenant for this one, which would otherwise quarantine its messages. The
/// question is a subscription that creates no destination and selects no message, so every release can answer it.
async fn peer_carries(transport: &mut Transport, tenant: &str) -> Result<bool> {
    let broken = |error: std::io::Error| ErrorKind::Io.because(format!("cannot write to the other broker: {error}"));
    let topic = format!("/topic/T.{tenant}.uplink.*");
    let question = [("id", "carries"), ("receipt", "carries"), ("destination", &topic), ("selector", "1 = 0")];
    transport.send(|out| Writer { out, version: Version::V1_2 }.frame("SUBSCRIBE", &question)).map_err(broken)?;
    let answer = stomp::first_frame(transport, |frame| match frame.get("receipt-id") {
        Some(_) => Ok(frame.command == "RECEIPT"),
        None => Err(refusal(frame)),
    });
    let carries = answer.await?;
    if carries {
        let end = |out: &mut Vec<u8>| Writer { out, version: Version::V1_2 }.frame("UNSUBSCRIBE", &question[..1]);
        transport.send(end).map_err(broken)?;
    }
    Ok(carries)
}

/// Returns once a channel for replies has been found with nothing to carry, which is looked for now and then.
async fn idle(channel: &Channel) {
    loop {
        tokio::time::sleep(IDLE).await;
        if channel.routes.is_empty() {
            return;
        }
    }
}

/// Runs a connection to its end, and gives the reason if this side chose to end it.
async fn carry<'a>(
    transport: &mut Transport,
    heart_beat: HeartBeat,
    framed: &mut Framed<impl Peer<'a>>,
) -> Option<Error> {
    pump(transport, heart_beat, framed).await;
    framed.peer.connection().why_closed()
}
