//! Everything that a service can refuse or fail at.
//!
//! [`Error::kind`] maps each cause to the kind that callers and the wire see, and `server::http` maps it to a status.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;

use tenantry_core::policy::Subject;
use tenantry_core::record::MAX_CAS;
use tenantry_core::text::{Quoted, timestamp};
use tenantry_core::{Agent, ErrorKind, Fingerprint, Identity, Region, Tenant, TenantSet};

use tenantry_node::client::MAX_URLS;

use crate::{PASSPHRASE_VARIABLE, Role};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Error {
    /// An error of `core` or `node`, which already has its kind.
    #[error(transparent)]
    Core(#[from] tenantry_core::Error),

    // The directory and the store.
    #[error("{} holds no region or global; check --dir, or run `tenantry region init`", dir.display())]
    NoService { dir: PathBuf },
    #[error("{} already holds a service, which is left as it is; use a new directory", dir.display())]
    ServiceExists { dir: PathBuf },
    #[error("'{name}' is a {}, and this needs a {}", actual.name(), needed.name())]
    WrongRole { name: Region, actual: Role, needed: Role },
    #[error("{flag} is {value} s; give a time between {least} s and 100 years")]
    TimeOutOfRange { flag: &'static str, value: u64, least: u64 },
    #[error("{} exists, and is left as it is; name a new file", path.display())]
    BackupExists { path: PathBuf },
    #[error("the backup's path is not UTF-8; choose another")]
    BackupPathNotText,
    #[error("the store is damaged ({detail}); restore a backup into a new directory")]
    StoreDamaged { detail: String },
    #[error("it has format version {found}, and this release reads {supported}; upgrade Tenantry")]
    StoreVersion { found: u64, supported: u64 },
    #[error("another process holds the store; try again")]
    StoreBusy,
    #[error("the store failed: {cause}; check its free space and permissions")]
    StoreFailed { cause: String },
    #[error("{} was deleted or replaced while in use, so changes are being lost; put it back or restore a backup, and \
             restart the service", path.display())]
    StoreReplaced { path: PathBuf },
    #[error("the store has just moved to PostgreSQL; try again")]
    StoreMoved,
    #[error(
        "a service of an earlier release serves this directory, and would ignore this; restart it with this release"
    )]
    EarlierReleaseServes,
    #[error("a service has at most {MAX_URLS} URLs")]
    TooManyUrls,
    #[error("the database's URL {problem}")]
    DatabaseUrl { problem: &'static str },
    #[error("cannot reach the PostgreSQL database at {place}: {cause}; check that it runs, and its URL")]
    DatabaseUnreachable { place: String, cause: String },
    #[error("the PostgreSQL database at {place} refused: {cause}")]
    DatabaseRefused { place: String, cause: String },
    #[error("the PostgreSQL database at {place} holds no service; check its name, or restore a backup into it")]
    DatabaseEmpty { place: String },
    #[error(
        "the PostgreSQL database at {place} already holds a service, which is left as it is; use an empty one, or \
             if an interrupted `init` or `move` left that, drop the schema `tenantry`"
    )]
    DatabaseInUse { place: String },
    #[error(
        "the store is in PostgreSQL already, and this is another database; to change to it, use `backup` and `restore --store`"
    )]
    AlreadyInPostgres,
    /// What a request had read changed before it could write. The service decides the request again.
    #[error("the region changed while the request was being handled; try again")]
    Conflict,

    // Private keys.
    #[error("the passphrase in {} is wrong; name the right file with {PASSPHRASE_VARIABLE}", file.display())]
    PassphraseWrong { file: PathBuf },
    #[error("no passphrase for the service's keys: {cause}; {PASSPHRASE_VARIABLE} can name another file")]
    PassphraseUnreadable { cause: tenantry_core::Error },
    #[error("{} does not open the keys in the database; copy it again from the service's directory", path.display())]
    KeyFileWrong { path: PathBuf },
    #[error("the PKCS#11 URI {problem}")]
    TokenUri { problem: &'static str },
    #[error("cannot load the PKCS#11 module {}: {cause}; check module-path, and the module's own settings", path.display())]
    TokenModule { path: PathBuf, cause: String },
    #[error("{} PKCS#11 token matches {uri}; check that it is present, and name it by its token label or serial",
            if *found == 0 { "no" } else { "more than one" })]
    TokenNotFound { uri: String, found: usize },
    #[error("the PKCS#11 token refused the PIN in {}; correct that file", file.display())]
    PinWrong { file: PathBuf },
    #[error("the PKCS#11 token lacks the service's key with the id {id}; check that it is the right token")]
    KeyNotInToken { id: String },
    #[error("the PKCS#11 token failed: {cause}")]
    TokenFailed { cause: String },
    #[error(
        "the keys are in a PKCS#11 token, and cannot leave it; copy the token with its own tools, and give the copy's URI"
    )]
    KeysNotExtractable,

    // Issuers of JWTs.
    #[error("there is no issuer '{0}'; `tenantry issuer list` shows them")]
    NoSuchIssuer(Agent),
    #[error("issuer '{0}' exists with another rule; remove it first, or change only its keys")]
    IssuerExists(Agent),
    #[error("--iss and --audience each need 1 to {limit} bytes")]
    ClaimOutOfRange { limit: usize },
    #[error("the token's issuer is unknown here: it was removed, or lost in a restore; ask for `tenantry issuer add`")]
    IssuerUnknown,
    #[error(
        "cannot discover the keys of issuer '{issuer}': {cause}; check --iss, --discovery-ca and --discovery-token-file"
    )]
    DiscoveryFailed { issuer: Agent, cause: tenantry_core::Error },
    #[error("a workload enrols and renews only with a current JWT; give --jwt-file, with this release or a later one")]
    JwtMissing,
    #[error("{0} enrolled under another subject or rule than this JWT's; run `tenantry enroll --replace`")]
    OtherWorkload(Identity),
    #[error("{0} or its subject was revoked; it enrols again once its issuer has been removed and added again")]
    WorkloadBarred(Identity),

    // Administrators.
    #[error("an administrator is no broker, has no groups and shares no name; leave those out")]
    AdministratorWithRole,
    #[error("the request has neither a client certificate nor an 'Authorization: Tenantry' header")]
    AdministratorMissing,
    #[error("{0} is not an administrator; enrol one with a token from `tenantry token create --admin`")]
    NotAnAdministrator(Identity),
    #[error("the leaf of {0} has expired; run `tenantry refresh`")]
    LeafExpired(Identity),
    #[error("the request was signed for another region or route")]
    SignedForOther,
    #[error("the request comes from a web page, and a client certificate alone does not vouch for that")]
    FromWebPage,
    #[error("this request has been carried out already; look at its result before you repeat it")]
    RequestRepeated,
    #[error("name a tenant with either an agent or all, or a uid alone")]
    TargetUnclear,
    #[error("a tenant's administrators may make {limit} changes in {seconds} s; try again later")]
    TooManyChanges { limit: u64, seconds: u64 },
    #[error("a tenant's administrators may have {limit} nodes listed as revoked; use --all, or ask one of the region")]
    TooManyRevocations { limit: usize },
    #[error("a tenant's administrators may make tokens for {limit} different groups; ask one of the region")]
    TooManyGroups { limit: usize },
    #[error("the region's record is half full, and the rest is kept for its own administrators; ask one of them")]
    RecordHalfFull,

    // Tokens.
    #[error("the token is unknown here: it is wrong, revoked or long past; ask for a new one")]
    TokenUnknown,
    #[error("the token is spent; ask for a new one, with --uses for several")]
    TokenSpent,
    #[error("the token expired at {}; ask for a new one", timestamp(*at))]
    TokenExpired { at: u64 },
    #[error("this token is an invitation, not a join token")]
    TokenIsInvitation,
    #[error("the token is for agent '{fixed}', not '{asked}'; leave --agent out")]
    TokenForOtherAgent { fixed: Agent, asked: Agent },
    #[error("the token names no agent; give --agent")]
    AgentMissing,
    #[error("a broker needs at least one --host, and an agent has none")]
    HostsDoNotFitRole,
    #[error("a token needs at least one use, and a lifetime between 1 s and 100 years; or say 'unlimited'")]
    TokenLimitsOutOfRange,
    #[error("no token has the id {}; `tenantry token list` shows them", Quoted(id))]
    NoSuchToken { id: String },

    // Nodes.
    #[error("{0} is revoked; run `tenantry enroll --replace` with a new token made with --agent {agent}", agent = .0.agent)]
    NodeRevoked(Identity),
    #[error("{identity} expired at {} and is past its grace period; run `tenantry enroll --replace` with a new token",
            timestamp(*not_after))]
    NodeLapsed { identity: Identity, not_after: u64 },
    #[error("{0} expired, and its name has since gone to another node; enrol again under another name")]
    NodeSuperseded(Identity),
    #[error(
        "region '{region}' does not know this key of {identity}: it was replaced, lapsed, or lost in a restore; \
             run `tenantry enroll --replace` with a new token"
    )]
    KeyUnknown { region: Region, identity: Identity },
    #[error("this key is revoked for good; run `tenantry enroll --replace`, which makes a new one")]
    KeyRevoked,
    #[error("this key of {0} was replaced by a rekey; if that was not you, revoke the node and enrol it again")]
    KeyReplaced(Identity),
    #[error("this key already belongs to another enrolment; use a new directory, or a new key")]
    KeyInUse,
    #[error("{0} was revoked; only a new token made with --agent {agent} brings it back", agent = .0.agent)]
    NameBarred(Identity),
    #[error(
        "{0} is in use by another key; choose another name, revoke that node first, or enrol all that share the \
             name with a --replicas token"
    )]
    NameInUse(Identity),
    #[error("region '{region}' has no {target}; {}`tenantry list` shows its nodes",
            similar.iter().map(|name| format!("did you mean {name}? ")).collect::<String>())]
    NoSuchTarget { region: Region, target: String, similar: Option<String> },

    // Tenant policies.
    #[error("two policies are for tenant '{0}'; give one")]
    PolicyGivenTwice(Subject),
    #[error("no node, token or policy here is of tenant '{tenant}'; {}`tenantry tenant list` shows the tenants, and \
             `tenantry tenant apply` adds one", similar.iter().map(|name| format!("did you mean '{name}'? ")).collect::<String>())]
    NoSuchTenant { tenant: Tenant, similar: Option<Tenant> },
    #[error("tenant '{tenant}' was removed by region '{by}'; apply a policy for it to use the name again")]
    TenantRemoved { tenant: Tenant, by: Region },
    #[error("a broker has no groups; leave --group out")]
    BrokerWithGroups,
    #[error("a region already obeys its own policies; name another region, or give --no-policy-from")]
    FollowsItself,
    #[error("{record} is signed by key {key}, whose policies are not taken from this sender")]
    PolicyForged { record: String, key: Fingerprint },
    #[error("{record} is out of scope: that region may not speak for the tenant here")]
    PolicyOutOfScope { record: String },
    #[error("{record} is older than sequence {seen}, which was already seen")]
    PolicyOlder { record: String, seen: u64 },

    // The keys of groups.
    #[error("tenant '{owner}' shares nothing with {asker}, which therefore cannot seal to its groups")]
    GroupNotShared { owner: Tenant, asker: Identity },
    #[error("a group's key that is signed by key {key} is not taken from this sender")]
    GroupKeyForged { key: Fingerprint },

    // CAs, records and restores.
    #[error("{MAX_CAS} CAs have live leaves, which is the limit; wait for the oldest to lapse")]
    TooManyCas,
    #[error("the CA is under a company's root, which must certify the next; run `tenantry region csr` and `adopt`")]
    RotateUnderCompany,
    #[error(
        "the certificate is for the CA that signs now, but has another subject or key id, or ends earlier; have a \
             new `tenantry region csr` signed"
    )]
    ChainDoesNotSucceed,
    #[error("the bundle holds no record; name another node")]
    BundleWithoutRecord,
    #[error("the region may have been restored, and lost policies that this node holds; post them to /v1/policies")]
    PoliciesUnknown,
    #[error("{0}; revoke a whole tenant with --all")]
    RecordTooLarge(tenantry_core::Error),
    #[error(
        "the region was restored, and issues nothing until a global or its nodes have given it its newest record \
             and policies; to end the wait, run `tenantry region resume` there"
    )]
    Recovering,
    #[error(
        "region '{region}' does not know its own record {sequence}, and may have been restored; post it to \
             /v1/record"
    )]
    RecordUnknown { region: Region, sequence: u64 },
    #[error(
        "the node's bundle dates from a time when the region's clock was ahead, which a restore has lost; delete \
             the node's bundle.json and start it again"
    )]
    BundleFromFuture,

    // The mesh.
    #[error("this global made the invitation; use it at the other one")]
    OwnInvitation,
    #[error("the invitation is for {invited}, and this is {} {name}", role.name())]
    InvitationForOther { invited: String, role: Role, name: Region },
    #[error("{} '{name}' is pinned to key {pinned}, not {offered}; if it has a new key, run `tenantry global {} {name}` \
             at the global, and invite it again", role.name(),
            if *role == Role::Region { "drop --region" } else { "withdraw --global" })]
    PinnedToOtherKey { role: Role, name: Region, pinned: Fingerprint, offered: Fingerprint },
    #[error("the global needs its root's endorsement; see `tenantry root certify`")]
    EndorsementMissing,
    #[error("the global's reply holds no grant")]
    GrantMissing,
    #[error("the reply answers another request; turn the proxy's cache off")]
    ReplyReplayed,
    #[error("another global called '{0}' is joined here; leave or withdraw it, and try again")]
    GlobalNameInUse(Region),
    #[error("the region has not joined '{0}'; `tenantry status` shows its globals")]
    NotJoined(Region),
    #[error("no {} '{name}' has joined here; `tenantry status` shows who has", role.name())]
    NoSuchMember { role: Role, name: Region },
    #[error("it carries only '{0}'; name some of those")]
    TenantsNotCarried(TenantSet),
    #[error("it carries every tenant, so none can be taken out; invite it again with the tenants to keep")]
    CarriesEveryTenant,
    #[error("cannot drop '{0}': it is this region")]
    DropsItself(Region),
    #[error("cannot drop '{0}': no key is pinned for it; `tenantry status` shows the pins")]
    NotPinned(Region),
    #[error("cannot drop '{0}': a global still grants its key, and none another; withdraw it first")]
    StillGranted(Region),

    // Requests.
    #[error("there is no route {} {} here", Quoted(method), Quoted(path))]
    NoRoute { method: String, path: String },
    #[error("the request has no 'Authorization: Tenantry' header")]
    AuthorizationMissing,
    #[error("the request is past the limit of {limit} bytes")]
    RequestTooLarge { limit: usize },
    #[error("the request did not arrive whole; send it again")]
    RequestIncomplete,
    #[error("the request is not UTF-8")]
    RequestNotText,
    #[error("the body is not the one that the caller signed")]
    BodyNotSigned,
    #[error("{0} is not a broker, and only a broker may ask which clients have renewed")]
    NotABroker(Identity),
    #[error("the question names more than {limit} leaves; ask in several requests")]
    TooManyLeaves { limit: usize },
    #[error("the request is for a global with another key")]
    WrongAudience,
    #[error("the caller's clock says {} and the service's clock {}; set both to within a minute",
            timestamp(*caller), timestamp(*service))]
    ClockSkew { caller: u64, service: u64 },
    #[error("too many failed attempts from this address; check the token, and try again in {retry_after} s")]
    TooManyFailures { retry_after: u64 },

    // The process.
    #[error("another process already serves {}; stop it first", dir.display())]
    AlreadyServing { dir: PathBuf },
    #[error("not serving; run `tenantry {} serve`", .0.name())]
    NotServing(Role),
    #[error("a process holds the directory, but does not answer at {address}; resume or restart it")]
    NotAnswering { address: SocketAddr },
    #[error("cannot listen on {address}: {cause}; free it, or name another")]
    CannotListen { address: SocketAddr, cause: String },
    #[error("cannot start the service: {cause}")]
    CannotStart { cause: String },
    #[error("the service is stopping; try again")]
    Stopping,
    #[error(
        "writing to the store or the audit log has been stuck for {seconds} s; check the disk, and what else locks them"
    )]
    WriterStalled { seconds: u64 },
    #[error("the thread that writes the store has failed; restart the service")]
    WriterFailed,
    #[error("the request failed on a fault in the service")]
    Panicked,
    #[error("cannot produce metrics: {cause}")]
    Metrics { cause: String },
}

impl Error {
    pub(crate) fn damaged(detail: impl Display) -> Self {
        Self::StoreDamaged { detail: detail.to_string() }
    }

    pub(crate) fn cannot_start(cause: std::io::Error) -> Self {
        Self::CannotStart { cause: cause.to_string() }
    }

    /// The same error, with what was being done put before its message.
    pub(crate) fn context(self, doing: impl Display) -> Self {
        tenantry_core::Error::from(self).context(doing).into()
    }

    /// Nodes of every release act on the kind, so the kind of an existing cause never changes.
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Core(error) => error.kind(),
            Self::ServiceExists { .. }
            | Self::TimeOutOfRange { .. }
            | Self::BackupExists { .. }
            | Self::BackupPathNotText
            | Self::TooManyUrls
            | Self::DatabaseUrl { .. }
            | Self::DatabaseInUse { .. }
            | Self::AlreadyInPostgres
            | Self::TokenUri { .. }
            | Self::KeysNotExtractable
            | Self::NoSuchIssuer(_)
            | Self::IssuerExists(_)
            | Self::ClaimOutOfRange { .. }
            | Self::AdministratorWithRole
            | Self::TargetUnclear
            | Self::RotateUnderCompany
            | Self::ChainDoesNotSucceed
            | Self::BundleWithoutRecord
            | Self::AgentMissing
            | Self::HostsDoNotFitRole
            | Self::TokenLimitsOutOfRange
            | Self::NoSuchToken { .. }
            | Self::NoSuchTarget { .. }
            | Self::PolicyGivenTwice(_)
            | Self::NoSuchTenant { .. }
            | Self::BrokerWithGroups
            | Self::FollowsItself
            | Self::OwnInvitation
            | Self::NotJoined(_)
            | Self::NoSuchMember { .. }
            | Self::TenantsNotCarried(_)
            | Self::CarriesEveryTenant
            | Self::DropsItself(_)
            | Self::NotPinned(_)
            | Self::StillGranted(_)
            | Self::NoRoute { .. } => ErrorKind::InvalidArgument,
            Self::RequestNotText => ErrorKind::Malformed,
            Self::TooManyCas | Self::RecordTooLarge(_) | Self::RequestTooLarge { .. } => ErrorKind::TooLarge,
            Self::StoreVersion { .. } | Self::EarlierReleaseServes => ErrorKind::UnsupportedVersion,
            Self::TooManyLeaves { .. }
            | Self::TooManyRevocations { .. }
            | Self::TooManyGroups { .. }
            | Self::RecordHalfFull => ErrorKind::TooLarge,
            Self::NotABroker(_) | Self::NotAnAdministrator(_) => ErrorKind::WrongPurpose,
            Self::BodyNotSigned => ErrorKind::BadSignature,
            Self::PolicyOutOfScope { .. } => ErrorKind::OutOfScope,
            Self::KeyUnknown { .. }
            | Self::PolicyForged { .. }
            | Self::GroupKeyForged { .. }
            | Self::KeyReplaced(_)
            | Self::PinnedToOtherKey { .. }
            | Self::EndorsementMissing
            | Self::GrantMissing
            | Self::GlobalNameInUse(_)
            | Self::AdministratorMissing
            | Self::FromWebPage
            | Self::AuthorizationMissing => ErrorKind::Untrusted,
            Self::NodeRevoked(_)
            | Self::KeyRevoked
            | Self::NameBarred(_)
            | Self::WorkloadBarred(_)
            | Self::TenantRemoved { .. } => ErrorKind::Revoked,
            Self::TokenExpired { .. } | Self::NodeLapsed { .. } | Self::NodeSuperseded(_) | Self::LeafExpired(_) => {
                ErrorKind::Expired
            }
            Self::BundleFromFuture | Self::ClockSkew { .. } => ErrorKind::Clock,
            Self::WrongRole { .. } | Self::TokenIsInvitation => ErrorKind::WrongPurpose,
            Self::WrongAudience | Self::SignedForOther => ErrorKind::WrongDestination,
            Self::TokenUnknown
            | Self::TokenSpent
            | Self::TokenForOtherAgent { .. }
            | Self::KeyInUse
            | Self::IssuerUnknown
            | Self::JwtMissing
            | Self::OtherWorkload(_)
            | Self::NameInUse(_)
            | Self::GroupNotShared { .. }
            | Self::InvitationForOther { .. } => ErrorKind::Denied,
            Self::RecordUnknown { .. }
            | Self::ReplyReplayed
            | Self::PoliciesUnknown
            | Self::RequestRepeated
            | Self::PolicyOlder { .. } => ErrorKind::Replayed,
            Self::NoService { .. }
            | Self::StoreDamaged { .. }
            | Self::StoreFailed { .. }
            | Self::DatabaseRefused { .. }
            | Self::DatabaseEmpty { .. }
            | Self::PassphraseWrong { .. }
            | Self::PassphraseUnreadable { .. }
            | Self::KeyFileWrong { .. }
            | Self::TokenModule { .. }
            | Self::TokenNotFound { .. }
            | Self::PinWrong { .. }
            | Self::KeyNotInToken { .. }
            | Self::TokenFailed { .. }
            | Self::StoreReplaced { .. }
            | Self::CannotListen { .. } => ErrorKind::Io,
            Self::StoreBusy
            | Self::Conflict
            | Self::StoreMoved
            | Self::DatabaseUnreachable { .. }
            | Self::DiscoveryFailed { .. }
            | Self::TooManyChanges { .. }
            | Self::Recovering
            | Self::RequestIncomplete
            | Self::TooManyFailures { .. }
            | Self::AlreadyServing { .. }
            | Self::NotServing(_)
            | Self::NotAnswering { .. }
            | Self::Stopping
            | Self::WriterStalled { .. } => ErrorKind::Unavailable,
            Self::CannotStart { .. } | Self::WriterFailed | Self::Panicked | Self::Metrics { .. } => {
                ErrorKind::Internal
            }
        }
    }
}

impl From<Error> for tenantry_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Core(error) => error,
            other => other.kind().because(other.to_string()),
        }
    }
}
