//! Where the broker's certificate and its trust come from: a region, or the PEM files of an existing PKI.

mod verifiers;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tenantry_core::bundle::ServerRegion;
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::policy::{Mode, Settings, TenantPolicy};
use tenantry_core::{Error, ErrorKind, Identity, Region, Result};
use tenantry_node::wire::Enforcement;
use tenantry_node::{Node, Renewals, files, now, tls};

use self::verifiers::{AnyClient, CompanyClients};

const PEM_FILES: [&str; 3] = ["key.pem", "cert.pem", "ca.pem"];

pub(crate) enum Trust {
    Region { node: Node, settings: Arc<Settings>, server: Arc<ServerConfig>, for_browsers: Option<Arc<ServerConfig>> },
    Files { dir: PathBuf, settings: Arc<Settings>, policy: TenantPolicy, loaded: ArcSwap<Loaded> },
}

/// The last good contents of an existing PKI's files.
pub(crate) struct Loaded {
    contents: Vec<Vec<u8>>,
    chain: Vec<CertificateDer<'static>>,
    clients: Arc<CompanyClients>,
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
}

impl Trust {
    pub(crate) fn open(
        dir: &Path,
        enrolment: tenantry_node::Options,
        settings: Arc<Settings>,
        takes_tickets: bool,
    ) -> Result<Self> {
        if !settings.regional_ca() {
            let policy = TenantPolicy::without_bundle(settings.clone())?;
            let loaded = ArcSwap::from_pointee(Loaded::new(dir, read_all(dir)?, &settings)?);
            return Ok(Self::Files { dir: dir.into(), settings, policy, loaded });
        }
        let node = Node::open_with(dir, enrolment)?;
        let enforces = settings.mode() == Mode::Enforce;
        node.report_enforced(0);
        node.report_enforcement(if enforces { Enforcement::Everything } else { Enforcement::Nothing });
        let server = match settings.mode() {
            Mode::Enforce if settings.require_client_auth() && !takes_tickets => node.server_config()?,
            Mode::Enforce => node.server_config_optional_client()?,
            Mode::Audit | Mode::Off => {
                tls::server(Arc::new(AnyClient::new()), node.server_config()?.cert_resolver.clone())?.into()
            }
        };
        let without_clients = || tls::server(WebPkiClientVerifier::no_client_auth(), server.cert_resolver.clone());
        let for_browsers = takes_tickets.then(without_clients).transpose()?.map(Arc::new);
        Ok(Self::Region { node, settings, server, for_browsers })
    }

    /// The policy under the current bundle.
    pub(crate) fn policy(&self) -> TenantPolicy {
        match self {
            Self::Region { node, settings, .. } => TenantPolicy::new(settings.clone(), node.snapshot().bundle.clone()),
            Self::Files { policy, .. } => policy.clone(),
        }
    }

    /// Starts asking the region about connected clients' renewals. An existing PKI has nobody to ask.
    pub(crate) fn renewals(&self) -> Result<Option<Renewals>> {
        match self {
            Self::Region { node, .. } => Renewals::start(node).map(Some),
            Self::Files { .. } => Ok(None),
        }
    }

    /// Tells the region that the broker has acted on `policy`.
    pub(crate) fn report_enforced(&self, policy: &TenantPolicy) {
        if let Self::Region { node, .. } = self {
            node.report_enforced(policy.bundle().policies().cursor());
        }
    }

    /// Chromium gives up a WebSocket whose server asks for a certificate, even if that is optional. So a listener that
    /// takes tickets asks no browser for one.
    pub(crate) fn server_config(&self, hello: &ClientHello<'_>) -> Arc<ServerConfig> {
        match self {
            Self::Region { for_browsers: Some(server), .. } if is_from_browser(hello) => server.clone(),
            Self::Region { server, .. } => server.clone(),
            Self::Files { loaded, .. } => loaded.load().server.clone(),
        }
    }

    /// Verifies a chain against an existing PKI's CAs while policy is not enforced, because the TLS handshake then
    /// accepts any certificate.
    pub(crate) fn check_chain(&self, chain: &[CertificateDer<'_>]) -> Result<()> {
        let (Self::Files { settings, loaded, .. }, [leaf, others @ ..]) = (self, chain) else { return Ok(()) };
        if settings.mode() == Mode::Enforce {
            return Ok(());
        }
        let verified = loaded.load().clients.verify_client_cert(leaf, others, UnixTime::now());
        verified.map(drop).map_err(|error| self.explain(&io::Error::other(error)))
    }

    /// Why a client's TLS handshake failed.
    pub(crate) fn explain(&self, error: &io::Error) -> Error {
        let other = || ErrorKind::Untrusted.because(format!("the TLS handshake failed: {error}"));
        verifiers::own_refusal(error).unwrap_or_else(other)
    }

    pub(crate) fn client_config(&self, region: Option<&Region>) -> Result<Arc<ClientConfig>> {
        match self {
            Self::Region { node, .. } => node.client_config(region.map_or(ServerRegion::Any, ServerRegion::Named)),
            Self::Files { loaded, .. } => Ok(loaded.load().client.clone()),
        }
    }

    /// The broker's own identity and the end of its certificate. An existing PKI's subject may name none.
    pub(crate) fn own(&self) -> Result<(Identity, u64)> {
        match self {
            Self::Region { node, .. } => {
                let snapshot = node.snapshot();
                Ok((snapshot.credential.leaf().identity().clone(), snapshot.credential.leaf().validity().not_after))
            }
            Self::Files { policy, loaded, .. } => {
                let own = policy.admit(&loaded.load().chain, now())?;
                let nameless = || ErrorKind::Internal.because("the broker's certificate names no identity");
                own.identity().cloned().zip(own.not_after()).ok_or_else(nameless)
            }
        }
    }

    /// Takes up changed PEM files. After an error the last good ones go on serving. A node does this by itself.
    pub(crate) fn reload(&self) -> Result<()> {
        if let Self::Files { dir, settings, loaded, .. } = self {
            let contents = read_all(dir)?;
            if contents != loaded.load().contents {
                loaded.store(Loaded::new(dir, contents, settings)?.into());
            }
        }
        Ok(())
    }

    /// It may block on the network or the disk.
    pub(crate) fn health(&self) -> Result<()> {
        match self {
            Self::Region { node, .. } => node.health(),
            Self::Files { .. } => self.reload().and_then(|()| match self.own() {
                Err(error) if error.kind() == ErrorKind::Expired => Err(error),
                _ => Ok(()),
            }),
        }
    }
}

fn read_all(dir: &Path) -> Result<Vec<Vec<u8>>> {
    PEM_FILES.iter().map(|name| files::read(&dir.join(name), files::MAX_TEXT)).collect()
}

fn unusable(error: impl std::fmt::Display) -> Error {
    ErrorKind::InvalidArgument.because(format!("cannot use key.pem, cert.pem and ca.pem for TLS: {error}"))
}

impl Loaded {
    fn new(dir: &Path, contents: Vec<Vec<u8>>, settings: &Settings) -> Result<Self> {
        let in_file = |at: usize| move |error: Error| error.context(dir.join(PEM_FILES[at]).display());
        let certificates = |at: usize| {
            let found = certificates_from_pem(&contents[at]).map_err(in_file(at))?;
            Ok::<Vec<CertificateDer<'static>>, Error>(found.into_iter().map(Into::into).collect())
        };
        let (key, chain) = (private_key(&contents[0]).map_err(in_file(0))?, certificates(1)?);
        let mut roots = RootCertStore::empty();
        certificates(2)?.into_iter().try_for_each(|ca| roots.add(ca)).map_err(unusable)?;
        let (provider, roots) = (Arc::new(tls::provider()), Arc::new(roots));
        let own =
            Arc::new(SingleCertAndKey::from(CertifiedKey::from_der(chain.clone(), key, &provider).map_err(unusable)?));

        let mut clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        if !settings.require_client_auth() {
            clients = clients.allow_unauthenticated();
        }
        let clients = Arc::new(CompanyClients(clients.clear_root_hint_subjects().build().map_err(unusable)?));
        let server = match settings.mode() {
            Mode::Enforce => tls::server(clients.clone(), own.clone())?,
            Mode::Audit | Mode::Off => tls::server(Arc::new(AnyClient::new()), own.clone())?,
        };
        let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let client = client.map_err(unusable)?.with_root_certificates(roots).with_client_cert_resolver(own);
        Ok(Self { contents, chain, clients, server: server.into(), client: client.into() })
    }
}

/// Other clients may offer HTTP too, but do not add the made-up cipher suites of RFC 8701.
fn is_from_browser(hello: &ClientHello<'_>) -> bool {
    hello.alpn().is_some_and(|mut offered| offered.any(|protocol| protocol == b"http/1.1"))
        && hello.cipher_suites().iter().any(|suite| u16::from(*suite) & 0x0f0f == 0x0a0a)
}

fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let block = pem::parse_many(file).unwrap_or_default().into_iter().find(|it| it.tag().ends_with("PRIVATE KEY"));
    let key = block.filter(|it| !it.tag().starts_with("ENCRYPTED")).and_then(|it| it.into_contents().try_into().ok());
    let remedy = "it holds no plain private key; convert it with `openssl pkcs8 -topk8 -nocrypt`";
    key.ok_or_else(|| ErrorKind::Malformed.because(remedy))
}
