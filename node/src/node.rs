//! The handle that programs hold.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use tenantry_core::{Agent, Bundle, Credential, ErrorKind, Identity, Leaf, Result, SigningKey, statement};

use crate::client::{Client, Url};
use crate::directory::CERT;
use crate::shared::{Renewal, Shared, check_own_leaf};
use crate::wire::{self, Enforcement, Found, Lookup};
use crate::{enroll, files, is_enrolled, now, read_token, signing};

/// How to open a [`Node`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A file with a join token, read only if the directory is not enrolled yet.
    pub token_file: Option<PathBuf>,
    /// The name to enrol under, unless the token fixes it.
    pub agent: Option<Agent>,
    /// Starts no thread, so the node changes only when [`Node::refresh`] is called.
    pub no_refresh: bool,
}

/// A node's identity and trust at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The current leaf and its key.
    pub credential: Credential,
    /// Whom the node trusts.
    pub bundle: Arc<Bundle>,
    /// Earlier keys, newest first, to which messages may still be sealed.
    pub retired_keys: Vec<Arc<SigningKey>>,
    /// Rises whenever any of the above changes.
    pub generation: u64,
}

/// An identity directory, kept fresh by a thread that ends when this is dropped.
///
/// In a forked child, the first use starts a new thread. Several nodes and processes may share one directory.
pub struct Node {
    pub(crate) shared: Arc<Shared>,
    pub(crate) signing: signing::State,
}

impl Node {
    /// Opens an enrolled directory. It needs no network, and succeeds with the region down or the leaf expired.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(dir, Options::default())
    }

    /// Opens a directory, enrolling it first if it is new and `options` name a token file.
    pub fn open_with(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        let dir = dir.as_ref();
        if !is_enrolled(dir) {
            let certificate = dir.join(CERT);
            if let Err(error) = certificate.try_exists()
                && error.kind() == io::ErrorKind::PermissionDenied
            {
                let error = files::cannot("read", &certificate)(error);
                return Err(error.kind().because(format!("{error}; run as the user who owns the directory")));
            }
            let Some(token_file) = &options.token_file else {
                let advice = match files::typing_mistake(dir) {
                    Some(advice) => advice,
                    None if dir.is_file() => "; it is a file, so give the directory that holds it",
                    None => "; run `tenantry enroll`, or give a token file",
                };
                let message = format!("{} holds no readable identity ({CERT}){advice}", dir.display());
                return Err(ErrorKind::Io.because(message));
            };
            enroll(dir, &read_token(token_file)?, options.agent.as_ref())?;
        }
        Ok(Self { shared: Shared::open(dir, !options.no_refresh)?, signing: Default::default() })
    }

    /// The current identity and trust. It takes no lock.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot()
    }

    /// The directory, as an absolute path.
    pub fn dir(&self) -> &Path {
        self.shared.directory.path()
    }

    /// The URL at which the node dials its region first.
    pub fn url(&self) -> Url {
        self.shared.endpoints().swap_remove(0).url
    }

    /// A client for the region, which fails over between its URLs.
    pub fn client(&self) -> Result<Client> {
        self.shared.client()
    }

    /// Fails, saying why, if the leaf is expired or revoked, the region is unreachable, or the directory is damaged.
    ///
    /// It reports what the node's thread last saw. Before that has seen anything, or with no thread, it asks the
    /// region. A read-only directory is judged by its files alone.
    pub fn health(&self) -> Result<()> {
        self.shared.health()
    }

    /// Fails if a broker with this node's bundle would refuse the node's leaf: it is expired or revoked, or its CA is gone.
    pub fn check_own_leaf(&self) -> Result<()> {
        check_own_leaf(&self.snapshot())
    }

    /// Has the node tell its region, with each poll, how much of tenant policy the broker in this process enforces, and
    /// which policies it has. Until a broker calls this, `tenantry status` lists it as too old.
    pub fn report_enforcement(&self, enforces: Enforcement) {
        self.shared.enforces.store(Some(enforces.into()));
    }

    /// Says that the broker has acted on the policies up to this [cursor](tenantry_core::bundle::Policies::cursor): it
    /// has ended the connections and subscriptions that they forbid, and carried out their purges.
    ///
    /// From the first call on, the region hears this cursor in place of the one that has been fetched, so that `--wait`
    /// returns only once a change is enforced.
    pub fn report_enforced(&self, cursor: u64) {
        self.shared.enforced.store(cursor, std::sync::atomic::Ordering::SeqCst);
    }

    /// Takes up changed files, fetches the bundle, and renews the leaf if that is due.
    pub fn refresh(&self) -> Result<()> {
        self.shared.round(Renewal::IfDue)
    }

    /// Like [`refresh`](Self::refresh), but renews now.
    pub fn renew(&self) -> Result<()> {
        self.shared.round(Renewal::Now)
    }

    /// Like [`renew`](Self::renew), with a new key. The old one is kept for unsealing.
    pub fn rekey(&self) -> Result<()> {
        self.shared.round(Renewal::Rekey)
    }

    /// The current leaves of `agent` in this node's tenant and region: one for each replica, and at least one.
    pub fn lookup(&self, agent: &Agent) -> Result<Vec<Leaf>> {
        let snapshot = self.snapshot();
        let wanted = Identity { agent: agent.clone(), ..snapshot.credential.leaf().identity().clone() };
        let request = statement::sign(&Lookup { iat: now(), agent: agent.clone() }, &snapshot.credential)?;
        let client = self.client()?;
        let Found { mut leaves } = wire::from_json("the region's reply", client.post("/v1/lookup", &request, 0)?)?;

        let holds =
            |leaf: &Leaf| *leaf.identity() == wanted && self.snapshot().bundle.verify_leaf(leaf.clone(), now()).is_ok();
        if !leaves.iter().all(holds) {
            // Its CA may be newer than this bundle.
            self.shared.poll(&client, 0)?;
            leaves.retain(holds);
        }
        if leaves.is_empty() {
            let message = format!("{wanted} has no current certificate; check the name, and that it still renews");
            return Err(ErrorKind::Untrusted.because(message));
        }
        Ok(leaves)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.fmt(f)
    }
}
