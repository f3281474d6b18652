//! The interface to a service's database: a list of named operations.
//!
//! An operation that several requests can race for, such as spending a token or taking a name, checks its own
//! conditions and relies on nothing that the caller read earlier. Times are Unix seconds unless stated.

mod group_keys;
mod policies;
mod pool;
pub(crate) mod postgres;
mod sql;
pub(crate) mod sqlite;

use std::path::Path;

use tenantry_core::mesh::Entry;
use tenantry_core::record::Patch;
use tenantry_core::{Agent, Fingerprint, Leaf, Region, Tenant, Uid};

pub(crate) use self::group_keys::{GroupKeyStore, Publication, Publications, StoredGroupKey};
pub(crate) use self::policies::{Policies, PolicyHead, PolicyStore, StoredPolicy};
pub(crate) use self::pool::Pool;
use self::sql::{Copying, Database, TABLES};
use crate::error::Result;
use crate::nodes::NodeInfo;
use crate::status::Contact;
use crate::tokens::{NewToken, StoredToken};
use crate::view::State;

/// One connection to a service's database.
pub(crate) trait Store:
    Connection + ServiceStore + TokenStore + NodeStore + PolicyStore + GroupKeyStore + Copying
{
}

impl<D: Database> Store for D {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transaction {
    /// It writes, and other such transactions wait for it. Its commit is durable.
    Exclusive,
    /// It enrols or renews one node, and changes nothing else. In PostgreSQL these run side by side.
    Issuing,
    /// It sees one state of the database. Inside another transaction it is a savepoint.
    Nested,
}

/// What each database does in its own way.
pub(crate) trait Connection: Send {
    fn begin(&self, transaction: Transaction) -> Result<()>;

    fn commit(&self, transaction: Transaction) -> Result<()>;

    fn roll_back(&self, transaction: Transaction) -> Result<()>;

    /// Whether a transaction is open. A database may end one by itself, on a full disk for example.
    fn in_transaction(&self) -> bool;

    /// Whether servers on other machines may use the store too.
    fn is_shared(&self) -> bool;

    /// Whether the connection still leads to the service's store. If not, a new one may.
    fn is_usable(&self) -> bool;

    /// Fails if the database is damaged, as far as it can tell.
    fn check_integrity(&self) -> Result<()>;

    /// Fails if what this connection commits would not be there at the next start. It is cheap.
    fn check_attached(&self) -> Result<()>;

    /// Raises the format version, so that release 0.1.0 refuses the store. That release would ignore its policies and
    /// groups.
    fn bar_first_release(&self) -> Result<()>;

    /// Whether the store has this release's format, which no earlier release opens.
    fn is_current(&self) -> Result<bool>;

    /// Gives the store this release's format. No service of an earlier release may be running on it.
    fn upgrade(&self) -> Result<()>;

    /// Overwrites what is left in the database's files of values that were deleted or replaced.
    fn erase_deleted(&self) -> Result<()>;

    /// Writes a consistent copy to the empty file `to`, as a SQLite store.
    fn copy_to(&self, to: &Path) -> Result<()>;
}

/// Copies every row into an empty store. The caller holds a transaction on each.
fn copy(from: &dyn Store, to: &dyn Store) -> Result<()> {
    TABLES.iter().try_for_each(|table| from.export(table, &mut |cells| to.import(table, cells)))
}

/// The service's own state, and what it knows of the mesh.
pub(crate) trait ServiceStore {
    /// A number that rises with every [`save_revision`](Self::save_revision).
    fn revision(&self) -> Result<u64>;

    fn state(&self) -> Result<State>;

    /// The mesh entries that changed after the cursor `since`.
    fn mesh_entries(&self, since: u64) -> Result<Vec<Entry>>;

    /// Replaces the state, and the mesh entries that `changed`.
    fn save_revision(&self, revision: u64, state: &State, changed: &[Entry]) -> Result<()>;

    fn delete_records_of_globals(&self) -> Result<()>;

    /// The time up to which expired things may be deleted. It follows the wall clock, but never jumps with it.
    fn prune_time(&self) -> Result<u64>;

    /// Raises the prune time to `time`, unless it is later already.
    fn advance_prune_time(&self, time: u64) -> Result<()>;

    /// How dialling the global with this key last went.
    fn contact(&self, global: Fingerprint) -> Result<Option<Contact>>;

    fn set_contact(&self, global: Fingerprint, contact: Option<&Contact>) -> Result<()>;

    /// Notes that the region's current record includes all that its record with this `sequence` did.
    fn mark_merged(&self, sequence: u64) -> Result<()>;

    /// Whether `sequence` was marked, or is older than every mark that is still kept.
    fn is_merged(&self, sequence: u64) -> Result<bool>;

    /// Deletes the marks below `sequence`, except the newest of them, which then stands for all older ones.
    fn prune_merged(&self, sequence: u64) -> Result<()>;

    /// Keeps what changed in a region's record at the cursor `changed`. Older patches go once all exceed `budget` bytes.
    fn add_patch(&self, region: &Region, changed: u64, patch: &Patch, budget: usize) -> Result<()>;

    /// The patches that are kept of a region's record after the cursor `since` and up to `until`, oldest first.
    fn patches(&self, region: &Region, since: u64, until: u64) -> Result<Vec<Patch>>;

    /// Notes an administrator's request, and returns how many are noted for its tenant, or `None` for a repeated id.
    fn note_request(&self, id: Fingerprint, tenant: &Tenant, now: u64, forget_before: u64) -> Result<Option<u64>>;
}

/// Which tokens to read.
pub(crate) enum Tokens<'a> {
    All,
    WithDigest(&'a str),
    /// Those whose digest starts with this id.
    WithId(&'a str),
    OfTenant(&'a Tenant),
}

/// Join tokens, invitations, and the rules of issuers.
pub(crate) trait TokenStore {
    /// Stores a token under a serial above that of every earlier one. One with a known digest keeps its serial.
    fn add_token(&self, token: &NewToken<'_>) -> Result<()>;

    /// The tokens, oldest first.
    fn tokens(&self, which: Tokens<'_>) -> Result<Vec<StoredToken>>;

    /// Takes one use of a token. Fails with `Conflict` if it has none left, or was deleted or replaced.
    fn spend_token(&self, token: &StoredToken) -> Result<()>;

    fn delete_token(&self, token: &StoredToken) -> Result<()>;

    /// Deletes the tokens that expired before `time`, and the spent ones that were made before it.
    fn prune_tokens(&self, time: u64) -> Result<()>;
}

/// Which nodes to read.
pub(crate) enum Nodes<'a> {
    /// Every node, by tenant and name.
    All,
    WithUid(&'a Uid),
    /// The node that holds this key, or held it before its last rekey.
    WithKey(Fingerprint),
    Named(&'a Tenant, &'a Agent),
    OfTenant(&'a Tenant),
    /// The nodes of a tenant that are not revoked, and had enrolled by this time.
    EnrolledBy(&'a Tenant, u64),
    /// The nodes that are not revoked, and enrolled after this time with the token that has this digest.
    EnrolledWith {
        token: &'a str,
        after: u64,
    },
    /// The revoked nodes that were revoked at or after this time, or whose leaf lasted until it.
    RevokedAndLiveSince(u64),
    /// The nodes in some group that are not revoked, and whose leaf ended before this time.
    MembersEndedBefore(u64),
    /// The nodes with a current leaf that expire first.
    FirstToExpire {
        now: u64,
        limit: u32,
    },
    /// The brokers with a current leaf whose last reported record is older than `sequence`, by name.
    BrokersBehind {
        now: u64,
        sequence: u64,
    },
}

/// A node to register, with its first leaf.
pub(crate) struct Enrolment<'a> {
    pub(crate) node: &'a NodeInfo,
    pub(crate) leaf: &'a Leaf,
    pub(crate) token: &'a StoredToken,
    /// The ids under which its name, and perhaps its subject, may be barred too.
    pub(crate) bars: [&'a str; 2],
    /// Whether the token overrides the bars that are older than it.
    pub(crate) lifts_bars: bool,
    pub(crate) now: u64,
    /// A node whose leaf ended before this time no longer holds its name or its key.
    pub(crate) lapsed_before: u64,
}

#[derive(Default)]
pub(crate) struct NodeCounts {
    pub(crate) valid: u64,
    pub(crate) expired: u64,
    pub(crate) revoked: u64,
}

/// A region's nodes. A node is one row, which each renewal overwrites.
///
/// [`enrol`](Self::enrol) and [`renew`](Self::renew) must run in a transaction that is rolled back if they fail.
pub(crate) trait NodeStore {
    fn nodes(&self, region: &Region, which: Nodes<'_>) -> Result<Vec<NodeInfo>>;

    /// The current leaves of one name.
    fn leaves(&self, tenant: &Tenant, agent: &Agent, now: u64) -> Result<Vec<Leaf>>;

    /// The leaf that each of these nodes was given last, unless the node is unknown or revoked.
    fn latest_leaves(&self, nodes: &[&Uid]) -> Result<Vec<Leaf>>;

    /// Every tenant that has a node or a token, in order.
    fn tenants(&self) -> Result<Vec<Tenant>>;

    fn count_nodes(&self, now: u64) -> Result<NodeCounts>;

    /// When the last of all stored leaves ends.
    fn last_leaf_end(&self) -> Result<Option<u64>>;

    /// Spends the token and registers the node, in place of a lapsed node with the same key.
    ///
    /// Fails with `NameBarred` or `NameInUse`, or with `Conflict` if the token or the key is no longer free.
    fn enrol(&self, enrolment: &Enrolment<'_>) -> Result<()>;

    /// Stores the next leaf of `node`, and moves the node to that leaf's key.
    ///
    /// Fails with `NodeSuperseded`, or with `Conflict` if the node was revoked or rekeyed since it was read, or the
    /// new key was taken.
    fn renew(&self, node: &NodeInfo, leaf: &Leaf, now: u64) -> Result<()>;

    /// Notes that a broker holds the record with this `sequence`.
    fn note_fetched(&self, broker: &Uid, sequence: u64) -> Result<()>;

    /// Waits for the enrolments of this name that are under way, and holds off new ones until the commit.
    fn hold_name(&self, tenant: &Tenant, agent: &Agent) -> Result<()>;

    /// Does the same for all enrolments and renewals of a tenant.
    fn hold_tenant(&self, tenant: &Tenant) -> Result<()>;

    /// Marks a node as revoked. Its row is kept for good, so that its key can never enrol again.
    fn revoke_node(&self, node: &Uid, now: u64) -> Result<()>;

    fn revoke_nodes_of(&self, tenant: &Tenant, now: u64) -> Result<()>;

    /// Bars an agent's name. From now on, only a token that is made later and names that agent can enrol it.
    fn bar_name(&self, tenant: &Tenant, agent: &Agent) -> Result<()>;

    /// Bars a name or a subject by its id.
    fn bar_id(&self, id: &str) -> Result<()>;

    /// Deletes the nodes that are not revoked and whose leaf ended before `time`.
    fn prune_nodes(&self, time: u64) -> Result<()>;
}

impl dyn Store + '_ {
    /// Runs `work` as one durable transaction, which other writers wait for.
    pub(crate) fn write<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enclose(Transaction::Exclusive, work)
    }

    /// Runs `work`, which enrols or renews one node, as one durable transaction.
    pub(crate) fn issue<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enclose(Transaction::Issuing, work)
    }

    pub(crate) fn token(&self, digest: &str) -> Result<Option<StoredToken>> {
        Ok(self.tokens(Tokens::WithDigest(digest))?.pop())
    }

    /// Runs `work` on one state of the store. Inside a transaction, a failure undoes only `work`.
    pub(crate) fn atomically<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enclose(Transaction::Nested, work)
    }

    fn enclose<T>(&self, transaction: Transaction, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.begin(transaction)?;
        let outcome = work().and_then(|value| self.commit(transaction).map(|()| value));
        if outcome.is_err() && self.in_transaction() {
            self.roll_back(transaction)?;
        }
        outcome
    }
}
