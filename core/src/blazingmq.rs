//! Every decision of the BlazingMQ plugin: who logs in, for how long, and what a session may do.

use std::sync::{Arc, Mutex};

use crate::login::{History, LoginError, ReplayMemory, UsedLogin, check_audience};
use crate::message::Verifier;
use crate::names::is_tenant;
use crate::policy::{Action, Destination, Principal, Role, Settings, TenantPolicy};
use crate::text::{Quoted, suggestion};
use crate::{Error, ErrorKind, Result, TenantSet};

/// The C++ SDK logs in again 5 s before a session ends, so with less than this it would do so without pause.
const MIN_SESSION: u64 = 6;
const MAX_SESSION: u64 = 3600;

/// `T.<tenant>.<queue>` for `bmq://T.<tenant>[.~tier]/<queue>[?id=app]`. Other domains belong to no tenant.
pub(crate) fn destination_name(uri: &str) -> Option<String> {
    let (domain, queue) = uri.strip_prefix("bmq://T.")?.split_once('/')?;
    let tenant = domain.split_once(".~").map_or(domain, |(tenant, _tier)| tenant);
    let queue = queue.split_once('?').map_or(queue, |(queue, _app)| queue);
    is_tenant(tenant).then(|| format!("T.{tenant}.{queue}"))
}

/// The plugin's settings, checked.
#[derive(Clone, Debug)]
pub struct GateSettings {
    /// `identityDir`.
    pub identity_dir: String,
    /// `tokenFile`, to enrol with on the first start.
    pub token_file: Option<String>,
    /// `stateDir`, where used logins are stored in place of the identity directory.
    pub state_dir: Option<String>,
    /// Who is a superuser.
    pub policy: Arc<Settings>,
    audience: String,
    allowed_tenants: TenantSet,
    single_use: bool,
    allow_anonymous: bool,
    session_seconds: u64,
}

impl GateSettings {
    const NAMES: &[&str] = &[
        "identityDir",
        "tokenFile",
        "stateDir",
        "audience",
        "allowed_tenants",
        "single_use",
        "allow_anonymous",
        "session_seconds",
        "broker_superuser_tenants",
        "broker_superuser_regions",
    ];

    /// Checks the settings of a broker, which `admits_anonymous` clients or does not.
    pub fn new(pairs: &[(&str, &str)], admits_anonymous: bool) -> Result<Self> {
        let invalid = |name: &str, problem: &str| {
            ErrorKind::InvalidArgument.because(format!("setting {}: {problem}", Quoted(name)))
        };
        for (index, (name, _)) in pairs.iter().enumerate() {
            if !Self::NAMES.contains(name) {
                return Err(invalid(name, &format!("unknown{}", suggestion(name, Self::NAMES))));
            }
            if pairs[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(invalid(name, "it is given twice; give it once"));
            }
        }
        let get = |name| pairs.iter().find(|(key, _)| *key == name).map(|(_, value)| value.trim());
        let need = |name, what: &str| get(name).filter(|it| !it.is_empty()).ok_or_else(|| invalid(name, what));
        let optional = |name| get(name).filter(|it| !it.is_empty()).map(str::to_owned);
        let switch = |name, default| {
            get(name)
                .map_or(Ok(default), |it| it.to_lowercase().parse().map_err(|_| invalid(name, "use true or false")))
        };
        let seconds = get("session_seconds").map_or(Some(60), |it| it.parse().ok());

        let settings = Self {
            identity_dir: need("identityDir", "give the broker's identity directory")?.to_owned(),
            token_file: optional("tokenFile"),
            state_dir: optional("stateDir"),
            policy: Arc::new(Settings::new(pairs.iter().copied().filter(|(name, _)| name.starts_with("broker_")))?),
            audience: need("audience", "give a name that no other broker has")?.to_owned(),
            allowed_tenants: need("allowed_tenants", "list the tenants that may log in, or give * for all")?
                .parse()
                .map_err(|error: Error| error.context("setting 'allowed_tenants'"))?,
            single_use: switch("single_use", true)?,
            allow_anonymous: switch("allow_anonymous", false)?,
            session_seconds: seconds.filter(|it| (MIN_SESSION..=MAX_SESSION).contains(it)).ok_or_else(|| {
                invalid("session_seconds", &format!("give a whole number from {MIN_SESSION} to {MAX_SESSION}"))
            })?,
        };
        check_audience(&settings.audience)?;
        if admits_anonymous && !settings.allow_anonymous {
            return Err(ErrorKind::Denied.because(
                "this broker admits anonymous clients; set authentication.anonymousCredential to {\"disallow\": {}}, \
                 or, for a cluster on an isolated network, set allow_anonymous to true",
            ));
        }
        Ok(settings)
    }

    /// Whether a login is accepted only once, so that the broker must store the logins that it accepts.
    pub fn single_use(&self) -> bool {
        self.single_use
    }

    /// What these settings leave unenforced, for the start-up log.
    pub fn warnings(&self) -> Vec<&'static str> {
        let several = !matches!(&self.allowed_tenants, TenantSet::Only(tenants) if tenants.len() <= 1);
        [
            (self.allow_anonymous, "allow_anonymous=true: whoever reaches the port may connect without a login"),
            (!self.single_use, "single_use=false: whoever sees a login can use it for 60 s"),
            (several, "allowed_tenants admits several tenants, and BlazingMQ does not keep their queues apart"),
        ]
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning))
        .collect()
    }
}

/// A client whose login was accepted.
#[derive(Clone, Debug)]
pub struct Session {
    principal: Principal,
    seconds: u64,
    login: UsedLogin,
}

impl Session {
    /// Who it is.
    pub fn principal(&self) -> &Principal {
        &self.principal
    }

    /// The login that opened it. The broker stores this before it admits the client.
    pub fn login(&self) -> &UsedLogin {
        &self.login
    }

    /// How long until it must log in again. That is never after its leaf expires.
    pub fn lifetime_ms(&self) -> u64 {
        self.seconds * 1000
    }
}

/// What BlazingMQ asks an authorizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// Connect as a client.
    Client,
    /// Connect as a proxy or a cluster node.
    Peer,
    /// Open an admin session, or run a command in one.
    Admin,
    /// Read the queue with this URI.
    Read(&'a str),
    /// Write the queue with this URI.
    Write(&'a str),
}

/// One broker's authenticator and authorizer.
pub struct Gate {
    settings: GateSettings,
    memory: Mutex<ReplayMemory>,
}

impl Gate {
    /// The gate of a broker that starts at `now`, and knows nothing of earlier logins.
    pub fn new(settings: GateSettings, now: u64) -> Self {
        Self::with_history(settings, None, now)
    }

    /// The gate of a broker that starts at `now`, with what it stored of earlier logins.
    pub fn with_history(settings: GateSettings, history: Option<History>, now: u64) -> Self {
        Self { settings, memory: Mutex::new(ReplayMemory::new(history, now)) }
    }

    /// Its settings.
    pub fn settings(&self) -> &GateSettings {
        &self.settings
    }

    /// Checks a login: chain, scope, revocation, audience, time, tenant and single use.
    pub fn authenticate(&self, verifier: &Verifier, login: &[u8], now: u64) -> Result<Session> {
        let login = verifier.read_login(login, &self.settings.audience, now)?;
        let (who, principal) = (login.peer.identity(), verifier.policy().admit_peer(login.peer.clone())?);
        match principal.role() {
            Role::Superuser => {}
            Role::Tenant if self.settings.allowed_tenants.contains(who.tenant.as_str()) => {}
            Role::Tenant => return Err(LoginError::TenantNotAllowed { who: who.clone() }.into()),
            Role::Bridge | Role::Local => {
                return Err(LoginError::NotAClient { who: who.clone() }.into());
            }
        }
        // `now` is rounded down, so up to a second of it has already passed.
        let left = login.peer.leaf().validity().not_after.saturating_sub(now + 1);
        if left < MIN_SESSION {
            return Err(LoginError::CertificateEnding { who: who.clone(), left }.into());
        }
        if self.settings.single_use {
            let poisoned = |_| ErrorKind::Internal.because("the memory of logins is damaged; restart the broker");
            self.memory.lock().map_err(poisoned)?.spend(&login, now)?;
        }
        Ok(Session { principal, seconds: left.min(self.settings.session_seconds), login: login.used })
    }

    /// Decides a request of a session, or of a client that did not log in through this gate.
    pub fn authorize(&self, policy: &TenantPolicy, session: Option<&Session>, request: Request<'_>) -> Result<()> {
        let Some(Session { principal: who, .. }) = session else {
            if self.settings.allow_anonymous && request != Request::Admin {
                return Ok(());
            }
            return Err(ErrorKind::Denied.because("the client has no Tenantry login"));
        };
        let (action, uri) = match request {
            Request::Client => return Ok(()),
            Request::Peer | Request::Admin if who.role() == Role::Superuser => return Ok(()),
            Request::Peer | Request::Admin => {
                let message = format!("{who} is no superuser, so it may connect only as a client");
                return Err(ErrorKind::Denied.because(message));
            }
            Request::Read(uri) => (Action::Read, uri),
            Request::Write(uri) => (Action::Write, uri),
        };
        // A URI outside every tenant's domain is judged as a flat name, which only a superuser may use.
        let name = destination_name(uri).unwrap_or_else(|| "bmq".to_owned());
        let decision = policy.decide(who, action, Destination::queue(&name));
        if decision.is_allowed() { Ok(()) } else { Err(ErrorKind::Denied.because(decision.line(who, action, uri))) }
    }
}
