//! Signing, verifying and sealing with a node's current identity.

use std::collections::{BTreeSet, HashMap};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
use tenantry_core::bundle::ServerRegion;
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::group_key::TenantGroup;
use tenantry_core::message::{BodyKind, Freshness, Sender, Signer, Verifier};
use tenantry_core::policy::{Action, Destination, Settings, TenantPolicy};
use tenantry_core::seal::{Label, RecipientKey, check_groups, check_recipients};
use tenantry_core::text::Quoted;
use tenantry_core::ticket::Terms;
use tenantry_core::{Agent, Error, ErrorKind, Fingerprint, Group, Identity, Leaf, Peer, Region, Result, Tenant};

use crate::{Node, Snapshot, hosted, now};

/// For how long the region's answer about a recipient is used again.
pub(crate) const LOOKUP_LIFETIME: Duration = Duration::from_secs(30);
pub(crate) const MAX_LOOKUPS: usize = 1024;

/// Whom a message is sealed to.
#[derive(Clone, Debug)]
pub enum Recipient {
    /// The holder of a certificate, which must be trusted now.
    Certificate(Leaf),
    /// The signer of a message that would still verify.
    Signer(Signer),
    /// Every replica of an agent in the sender's own tenant and region, which the region looks up.
    Agent(Region, Agent),
    /// The same, by its whole identity.
    Identity(Identity),
    /// Every present and future member of a group, of the sender's own tenant unless another is named.
    Group(Option<Tenant>, Group),
}

impl Recipient {
    /// Reads `group` or `tenant/group`.
    pub fn group(text: &str) -> Result<Self> {
        let text = text.trim();
        if !text.contains('/') {
            return Ok(Self::Group(None, text.parse()?));
        }
        text.parse().map(|TenantGroup { tenant, group }| Self::Group(Some(tenant), group))
    }
}

impl FromStr for Recipient {
    type Err = Error;

    /// Reads `region/agent`, `tenant|region|agent`, `group:name`, `group:tenant/name`, or a certificate in PEM.
    fn from_str(text: &str) -> Result<Self> {
        if text.contains("-----BEGIN ") {
            return Leaf::from_pem(text.as_bytes()).map(Self::Certificate);
        }
        let text = text.trim();
        if let Some(group) = text.strip_prefix("group:") {
            return Self::group(group);
        }
        if text.contains('|') {
            return text.parse().map(Self::Identity);
        }
        let (region, agent) = text.split_once('/').ok_or_else(|| {
            let message =
                format!("{} is not a recipient: give region/agent, group:NAME, or a certificate", Quoted(text));
            ErrorKind::InvalidArgument.because(message)
        })?;
        Ok(Self::Agent(region.parse()?, agent.parse()?))
    }
}

/// What a node remembers between signatures. Nothing here waits for a lock, so a forked child cannot hang on one.
#[derive(Default)]
pub(crate) struct State {
    settings: Option<Arc<Settings>>,
    tools: ArcSwapOption<Tools>,
    lookups: ArcSwap<HashMap<Agent, Lookup>>,
}

/// When the region was last asked about an agent, and its last answer.
type Lookup = (Instant, Arc<[Leaf]>);

/// The signer and verifier of one snapshot. They are made anew for each, so that a revocation empties the
/// verifier's caches.
struct Tools {
    snapshot: Arc<Snapshot>,
    sender: Sender,
    verifier: Arc<Verifier>,
}

impl Node {
    /// This node, judging by a broker's settings instead of the defaults. They say who is a superuser.
    #[must_use]
    pub fn with_settings(mut self, settings: Arc<Settings>) -> Self {
        self.signing = State { settings: Some(settings), ..State::default() };
        self
    }

    /// Opens a directory with named options, as the bindings take them: `token_file`, `agent`, `refresh`, and any of a
    /// broker's [`Settings`].
    pub fn open_named(dir: impl AsRef<std::path::Path>, named: &[(&str, &str)]) -> Result<Self> {
        let (mut options, mut settings) = (crate::Options::default(), Vec::new());
        for &(name, value) in named {
            match (name, value) {
                ("token_file", path) => options.token_file = Some(path.into()),
                ("agent", agent) => options.agent = Some(agent.trim().parse()?),
                ("refresh", "true" | "false") => options.no_refresh = value == "false",
                ("refresh", _) => return Err(ErrorKind::InvalidArgument.because("option 'refresh' is true or false")),
                setting => settings.push(setting),
            }
        }
        let settings = Arc::new(Settings::new(settings)?);
        Ok(Self::open_with(dir, options)?.with_settings(settings))
    }

    fn tools(&self) -> Result<Arc<Tools>> {
        let snapshot = self.snapshot();
        let current = self.signing.tools.load_full();
        if let Some(tools) = current.filter(|tools| tools.snapshot.generation >= snapshot.generation) {
            return Ok(tools);
        }
        let settings = self.signing.settings.clone().map_or_else(|| Settings::new([]).map(Arc::new), Ok)?;
        let verifier = Arc::new(Verifier::new(TenantPolicy::new(settings, snapshot.bundle.clone())));
        let tools = Arc::new(Tools { sender: Sender::new(snapshot.credential.clone())?, verifier, snapshot });
        self.signing.tools.store(Some(tools.clone()));
        Ok(tools)
    }

    /// Fails once this node's own leaf has ended. Its bundle is then too old to judge by: it may lack revocations.
    pub fn check_current(&self) -> Result<()> {
        let snapshot = self.snapshot();
        let leaf = snapshot.credential.leaf();
        if now() > leaf.validity().not_after {
            return Err(ErrorKind::Expired.because(format!(
                "the certificate of this node, {}, has expired, so it may have missed revocations; run `tenantry refresh`",
                leaf.identity(),
            )));
        }
        Ok(())
    }

    /// Who this node is.
    pub fn identity(&self) -> Identity {
        self.snapshot().credential.leaf().identity().clone()
    }

    /// The verifier and policy under the current bundle. Ask again for each use.
    pub fn verifier(&self) -> Result<Arc<Verifier>> {
        Ok(self.tools()?.verifier.clone())
    }

    /// Judges a PEM chain, leaf first: its issuer, that issuer's scope, revocation and time.
    pub fn verify_chain(&self, pem: &[u8]) -> Result<Peer> {
        self.verify_der(&certificates_from_pem(pem)?)
    }

    /// Like [`verify_chain`](Self::verify_chain), for certificates in DER.
    pub fn verify_der(&self, chain: &[impl AsRef<[u8]>]) -> Result<Peer> {
        self.check_current()?;
        self.snapshot().bundle.verify(chain, now())
    }

    /// Judges the DER leaf of a broker that was dialled as `host`, and belongs to `region` or else to this node's.
    pub fn verify_server(&self, der: &[u8], host: &str, region: Option<&Region>) -> Result<Peer> {
        self.snapshot().bundle.verify_server(&[der], host, region.map_or(ServerRegion::Own, ServerRegion::Named), now())
    }

    /// Succeeds if a broker would let `peer` do this now. A refusal by policy is `Denied`, with the broker's log line.
    /// So is an answer that would rest on a policy which this node is not told.
    pub fn authorize(&self, peer: &Peer, action: Action, destination: &str) -> Result<()> {
        self.check_current()?;
        let tools = self.tools()?;
        let policy = tools.verifier.policy();
        let who = policy.admit_peer(peer.clone())?;
        policy.recheck(&who, now())?;
        let decision = policy.predict(&who, action, Destination::parse(destination));
        if !decision.is_allowed() {
            return Err(ErrorKind::Denied.because(decision.line(&who, action, destination)));
        }
        Ok(())
    }

    /// Signs `body` for `destination`.
    pub fn sign(&self, body: &[u8], destination: &str) -> Result<String> {
        self.sign_digest(Fingerprint::of(body), destination)
    }

    /// Signs the body that has this SHA-256 digest, which need not fit in memory.
    pub fn sign_digest(&self, digest: Fingerprint, destination: &str) -> Result<String> {
        self.tools()?.sender.sign(digest, destination, now())
    }

    /// Like [`sign`](Self::sign), and states the body's kind.
    pub fn sign_as(&self, body: &[u8], kind: Option<BodyKind>, destination: &str) -> Result<String> {
        self.tools()?.sender.sign_as(Fingerprint::of(body), kind, destination, now())
    }

    /// Signs many bodies with one signature. Each result verifies alone.
    pub fn sign_batch(&self, bodies: &[impl AsRef<[u8]>], destination: &str) -> Result<Vec<String>> {
        self.tools()?.sender.sign_batch(bodies, destination, now())
    }

    /// Verifies a single or batch signature that is at most `max_age` seconds old. It does not detect a replay.
    pub fn verify(&self, body: &[u8], signature: &str, destination: &str, max_age: Option<u64>) -> Result<Signer> {
        self.verify_digest(Fingerprint::of(body), signature, destination, max_age)
    }

    /// Like [`verify`](Self::verify), for the body that has this SHA-256 digest.
    pub fn verify_digest(
        &self,
        digest: Fingerprint,
        signature: &str,
        destination: &str,
        max_age: Option<u64>,
    ) -> Result<Signer> {
        self.check_current()?;
        self.tools()?.verifier.verify(digest, signature, destination, Freshness { now: now(), max_age })
    }

    /// Encrypts `body` to each recipient, and signs the result. A recipient given by name may cost a request.
    pub fn seal(&self, body: &[u8], destination: &str, recipients: &[Recipient]) -> Result<Vec<u8>> {
        self.seal_as(body, None, destination, recipients)
    }

    /// Like [`seal`](Self::seal), and states the body's kind.
    pub fn seal_as(
        &self,
        body: &[u8],
        body_kind: Option<BodyKind>,
        destination: &str,
        recipients: &[Recipient],
    ) -> Result<Vec<u8>> {
        check_recipients(recipients.len())?;
        let mut groups = BTreeSet::new();
        let mut keys = Vec::with_capacity(recipients.len());
        for recipient in recipients {
            match recipient {
                Recipient::Certificate(leaf) => keys.push(self.verifier()?.recipient(leaf.clone(), now())?),
                Recipient::Signer(signer) => keys.push(self.verifier()?.recipient_of(signer, now())?),
                Recipient::Agent(region, agent) => {
                    keys.extend(self.keys_of(&Identity {
                        region: region.clone(),
                        agent: agent.clone(),
                        ..self.identity()
                    })?);
                }
                Recipient::Identity(identity) => keys.extend(self.keys_of(identity)?),
                Recipient::Group(tenant, group) => {
                    let tenant = Tenant::ordinary(tenant.as_ref().unwrap_or(&self.identity().tenant).as_str())?;
                    groups.insert(TenantGroup { tenant, group: group.clone() });
                }
            }
        }
        check_groups(groups.len())?;
        for group in &groups {
            keys.extend(self.shared.group_recipients(group)?);
        }
        let label = Label { body_kind, groups: groups.into_iter().collect() };
        self.tools()?.sender.seal_as(body, label, destination, &keys, now())
    }

    /// Verifies a sealed message, and opens it with this node's current key, a retired one, or that of one of its groups.
    /// A group's key that the node does not have yet costs a request.
    pub fn unseal(&self, sealed: &[u8], destination: &str, max_age: Option<u64>) -> Result<(Vec<u8>, Signer)> {
        self.check_current()?;
        let tools = self.tools()?;
        let Snapshot { credential, retired_keys, .. } = &*tools.snapshot;
        let message = tools.verifier.verify_sealed(sealed, destination, Freshness { now: now(), max_age })?;
        let own = || std::iter::once(credential.key()).chain(retired_keys).map(Arc::as_ref);
        let mut of_group = None;
        if message.is_for_group_of(credential.leaf()) {
            let recipients: Vec<_> = message.recipients().collect();
            if !own().any(|key| recipients.contains(&key.public().fingerprint())) {
                of_group = self.shared.group_key_among(&recipients)?;
            }
        }
        message.open(own().chain(of_group.as_deref()))
    }

    /// A login for the one broker that calls itself `audience`. Make a new one for each use.
    pub fn login(&self, audience: &str) -> Result<String> {
        self.tools()?.sender.login(audience, now())
    }

    /// A password for a client that has no certificate. It ends no later than this node's leaf.
    pub fn ticket(&self, terms: &Terms) -> Result<String> {
        self.tools()?.sender.ticket(terms, now())
    }

    /// The keys of an agent's replicas. While the region is unreachable, its last answer serves for as long as it holds.
    fn keys_of(&self, who: &Identity) -> Result<Vec<RecipientKey>> {
        let (own, agent) = (self.identity(), &who.agent);
        if who.tenant != own.tenant || who.region != own.region || hosted::is_hosted(self.dir()) {
            return Err(ErrorKind::InvalidArgument.because(format!(
                "a region service looks up only the sender's own tenant and region; give the certificate of {who}"
            )));
        }
        let keys = |leaves: &[Leaf]| -> Result<Vec<_>> {
            let verifier = self.verifier()?;
            leaves.iter().map(|leaf| verifier.recipient(leaf.clone(), now())).collect()
        };
        let known = self.signing.lookups.load().get(agent).cloned();
        if let Some((at, leaves)) = &known
            && at.elapsed() < LOOKUP_LIFETIME
            && let Ok(keys) = keys(leaves)
        {
            return Ok(keys);
        }
        let leaves = match (self.lookup(agent), known) {
            (Err(error), Some((_, leaves))) if error.kind() == ErrorKind::Unavailable && keys(&leaves).is_ok() => {
                leaves
            }
            (found, _) => found?.into(),
        };
        self.signing.lookups.rcu(|old| {
            let mut new = if old.len() < MAX_LOOKUPS { HashMap::clone(old) } else { HashMap::new() };
            new.insert(agent.clone(), (Instant::now(), leaves.clone()));
            new
        });
        keys(&leaves)
    }
}
