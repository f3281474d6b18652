//! Real services on loopback, with real nodes.

mod addresses;
mod administrators;
mod directory;
mod enrolment;
mod group_keys;
mod mesh;
mod patches;
#[path = "../../examples/crowd/peer.rs"]
mod peer;
mod policies;
mod races;
mod recovery;
mod renewal;
mod renewal_questions;
mod restored_tokens;
mod revocation;
mod rollover;
mod stores;
mod tls;

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tenantry_authority::{Authority, Listen, Placement, Restore, Role, Server, Settings, Target, TokenSpec};
use tenantry_core::{Error, ErrorKind, Identity, Leaf, Result, TenantSet};
use tenantry_node::{Node, Options, now};

fn parse<T: FromStr<Err = Error>>(text: &str) -> T {
    text.parse().unwrap()
}

#[track_caller]
fn kind<T>(outcome: Result<T>) -> ErrorKind {
    outcome.err().expect("a refusal").kind()
}

#[track_caller]
fn message<T>(outcome: Result<T>) -> String {
    outcome.err().expect("a refusal").to_string()
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(40), "timed out");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn open(dir: &Path) -> Node {
    Node::open_with(dir, Options { no_refresh: true, ..Options::default() }).unwrap()
}

fn leaf(node: &Node) -> Leaf {
    node.snapshot().credential.leaf().clone()
}

/// What `judge` makes of a leaf, by the bundle that it has.
fn verdict(judge: &Node, leaf: &Leaf) -> Result<(), ErrorKind> {
    judge.snapshot().bundle.verify_leaf(leaf.clone(), now()).map(drop).map_err(|error| error.kind())
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

fn spec(tenant: &str, edit: impl FnOnce(&mut TokenSpec)) -> TokenSpec {
    let mut spec =
        if tenant == "_broker" { TokenSpec::broker(["127.0.0.1"]) } else { TokenSpec::tenant(parse(tenant)) };
    edit(&mut spec);
    spec
}

/// A region or global that can be stopped, and started again at the same address.
struct Service {
    server: Option<Server>,
    authority: Authority,
    address: SocketAddr,
    scratch: TempDir,
    /// The URL of the database that it was made in, unless that is SQLite.
    database: Option<String>,
}

impl Service {
    fn new(role: Role, name: &str, edit: impl FnOnce(&mut Settings)) -> Self {
        Self::on(stores::new_database(), role, name, edit)
    }

    /// A region for a test that handles the store's file.
    fn on_sqlite() -> Self {
        Self::on(None, Role::Region, "east", |_| {})
    }

    fn on(database: Option<String>, role: Role, name: &str, edit: impl FnOnce(&mut Settings)) -> Self {
        // An address of its own, so that nobody takes its port while it is stopped.
        static NEXT: AtomicU32 = AtomicU32::new(2);
        let [.., high, low] = NEXT.fetch_add(1, Relaxed).to_be_bytes();
        let socket = TcpListener::bind(SocketAddr::from(([127, 77, high, low], 0))).unwrap();
        let (address, scratch) = (socket.local_addr().unwrap(), tempfile::tempdir().unwrap());
        let mut settings = Settings::new(parse(&format!("https://{address}")));
        edit(&mut settings);
        let mut placement = Placement::default();
        placement.store.clone_from(&database);
        let authority =
            Authority::init(scratch.path().join("sérvice dir"), role, &parse(name), settings, &placement).unwrap();
        Self { server: Some(authority.serve(socket.into()).unwrap()), authority, address, scratch, database }
    }

    fn region(name: &str) -> Self {
        Self::new(Role::Region, name, |_| {})
    }

    fn east(edit: impl FnOnce(&mut Settings)) -> Self {
        Self::new(Role::Region, "east", edit)
    }

    fn global(name: &str) -> Self {
        Self::new(Role::Global, name, |_| {})
    }

    fn stop(&mut self) {
        self.server = None;
    }

    fn start(&mut self) {
        self.server = Some(self.authority.serve(Listen::default()).unwrap());
        assert_eq!(self.server.as_ref().unwrap().address(), self.address);
    }

    /// A region out of `backup`, in a new directory and in a new database of the same kind.
    fn restored(&self, backup: &Path) -> Authority {
        let mut how = Restore::default();
        how.store = self.database.as_ref().and_then(|_| stores::new_database());
        Authority::restore_with(self.path(), backup, how).unwrap()
    }

    /// A path that does not exist yet.
    fn path(&self) -> PathBuf {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        self.scratch.path().join(format!("nœud {}", NEXT.fetch_add(1, Relaxed)))
    }

    fn token(&self, tenant: &str, edit: impl FnOnce(&mut TokenSpec)) -> String {
        self.create_token(&spec(tenant, edit)).unwrap().to_string()
    }

    fn standing_token(&self, tenant: &str) -> String {
        self.token(tenant, |spec| (spec.uses, spec.ttl) = (None, None))
    }

    fn try_enrol(&self, token: &str, agent: &str) -> Result<Node> {
        let dir = self.path();
        tenantry_node::enroll(&dir, token, Some(&parse(agent))).map(|_| open(&dir))
    }

    /// A node that changes only when it is told to.
    fn enrol(&self, tenant: &str, agent: &str) -> Node {
        self.try_enrol(&self.token(tenant, |_| {}), agent).unwrap()
    }

    /// A node with its own thread.
    fn live(&self, tenant: &str, agent: &str) -> Node {
        Node::open(self.enrol(tenant, agent).dir()).unwrap()
    }

    /// A second directory with the same key. What it is told, the first never hears, as if the reply were lost.
    fn twin(&self, dir: &Path) -> PathBuf {
        let twin = self.path();
        copy(dir, &twin);
        twin
    }

    fn revoke_node(&self, node: &Node) {
        let Identity { tenant, agent, .. } = leaf(node).identity().clone();
        self.revoke(&Target::Agent(tenant, agent)).unwrap();
    }

    fn invitation(&self, member: &Self, tenants: &str) -> String {
        let status = member.status().unwrap();
        self.invite(status.kind, &status.name, parse(tenants), Some(600)).unwrap().to_string()
    }

    fn admit(&self, member: &Self, tenants: &str) {
        member.join(&self.invitation(member, tenants), &TenantSet::All).unwrap();
    }

    /// The scope of `region` here, once its record has arrived.
    fn scope(&self, region: &str) -> Option<String> {
        let known = self.status().unwrap().regions.into_iter().find(|it| it.name.as_str() == region)?;
        known.record_age.and(known.scope).map(|scope| scope.to_string())
    }

    fn audit_log(&self) -> String {
        fs::read_to_string(self.dir().join("audit.jsonl")).unwrap()
    }
}

impl Deref for Service {
    type Target = Authority;

    fn deref(&self) -> &Authority {
        &self.authority
    }
}
