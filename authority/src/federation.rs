//! Invitations, grants and peerings, and what services say to each other.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tenantry_core::mesh::{Batch, Edge, GlobalRecord};
use tenantry_core::record::next_sequence;
use tenantry_core::root::{Certified, Endorsement};
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Fingerprint, Region, TenantSet};
use tenantry_node::client::Client;
use tenantry_node::now;
use tenantry_node::token::{Admits, Token};
use tenantry_node::wire::{self, MAX_REQUEST};
use zeroize::Zeroizing;

use crate::error::{Error, Result};
use crate::group_keys::KeyPage;
use crate::policy::{PolicyOffer, PolicyPage};
use crate::tokens::{self, Grant, StoredToken};
use crate::view::{Change, Link, View};
use crate::{Authority, Role};

/// Signed by the calling service's key, in the `Authorization` header of `/v1/join` and `/v1/sync`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Caller {
    pub(crate) iat: u64,
    /// The key of the global that is called.
    pub(crate) aud: Fingerprint,
    pub(crate) role: Role,
    pub(crate) name: Region,
    /// The digest of the request's body.
    pub(crate) sha256: Fingerprint,
}

impl Claims for Caller {
    const TYP: &'static str = "tenantry-service";
    const LIMIT: usize = MAX_REQUEST;
}

/// The body of `/v1/join`. The reply is the global's signed record.
#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) secret: Zeroizing<String>,
    pub(crate) tenants: TenantSet,
    pub(crate) certificate: Option<String>,
}

/// The body of `/v1/sync`.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) since: u64,
    pub(crate) wait: u64,
    pub(crate) misses: BTreeSet<Fingerprint>,
    pub(crate) records: Batch,
    pub(crate) certificate: Option<String>,
    /// Asks the global to drop the caller.
    pub(crate) leave: bool,
    #[serde(default)]
    pub(crate) policies: Option<PolicyOffer>,
    /// The global's cursor of group keys, as far as the caller has fetched, and those that the global lacks.
    #[serde(default)]
    pub(crate) group_keys: Option<KeyPage>,
}

/// The reply to `/v1/sync`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    Records {
        cursor: u64,
        misses: BTreeSet<Fingerprint>,
        records: Batch,
        /// A global of the first release leaves this out, and relays no policy.
        #[serde(default)]
        policies: Option<PolicyPage>,
        /// It leaves this out too.
        #[serde(default)]
        group_keys: Option<KeyPage>,
    },
    /// A signed [`Dismissal`].
    Dismissed(String),
}

/// A global's statement that the caller has no grant or peering there.
#[derive(Serialize, Deserialize)]
pub(crate) struct Dismissal {
    /// The digest of the caller's statement, so that it answers that request alone.
    pub(crate) request: Fingerprint,
}

impl Claims for Dismissal {
    const TYP: &'static str = "tenantry-dismissal";
    const LIMIT: usize = MAX_REQUEST;
}

pub(crate) fn edges(record: &GlobalRecord, role: Role) -> &BTreeMap<Region, Edge> {
    if role == Role::Region { &record.regions } else { &record.peers }
}

impl View {
    /// A global's own newest record.
    pub(crate) fn grants(&self) -> Result<&GlobalRecord> {
        self.require(Role::Global)?;
        let own = self.mesh.globals().get(&self.fingerprint());
        own.map(|own| &own.record).ok_or_else(|| Error::damaged("the global's own record is missing"))
    }

    pub(crate) fn certificate(&self) -> Option<String> {
        self.state.endorsement.as_ref().map(|endorsement| endorsement.statement.clone())
    }

    /// Calls a global as this service, and returns the digest of the statement with the reply.
    fn call(&self, client: &Client, route: &str, body: &str, wait: u64) -> Result<(Fingerprint, String)> {
        let (role, name, sha256) = (self.state.role, self.state.name.clone(), Fingerprint::of(body.as_bytes()));
        let caller = Caller { iat: now(), aud: client.endpoint().key, role, name, sha256 };
        let signed = statement::sign_with_key(&caller, &self.key)?;
        Ok((Fingerprint::of(signed.as_bytes()), client.upload(route, &signed, body, wait)?))
    }

    /// One exchange with a global. A dismissal in the answer has been checked.
    pub(crate) fn sync(&self, client: &Client, offer: &Offer) -> Result<Answer> {
        let (request, reply) = self.call(client, "/v1/sync", &wire::to_json(offer)?, offer.wait)?;
        let answer = wire::from_json("the global's reply", reply)?;
        if let Answer::Dismissed(signed) = &answer
            && statement::verify_pinned::<Dismissal>(signed, client.endpoint().key)?.request != request
        {
            return Err(Error::ReplyReplayed);
        }
        Ok(answer)
    }
}

impl Authority {
    /// Makes a global's invitation, good for one use within `ttl` seconds, for the region or global called `name`.
    pub fn invite(
        &self,
        role: Role,
        name: &Region,
        tenants: TenantSet,
        ttl: Option<u64>,
    ) -> tenantry_core::Result<Zeroizing<String>> {
        self.change(|change| {
            change.view.require(Role::Global)?;
            change.store_token(&Grant::Service { role, name: name.clone(), tenants }, Some(1), ttl)
        })
    }

    /// Joins a global with its invitation. Returns the global's name and the tenants that both ends allow, which are at
    /// most `tenants`.
    pub fn join(&self, invitation: &str, tenants: &TenantSet) -> tenantry_core::Result<(Region, TenantSet)> {
        let view = self.view()?;
        let role = view.state.role;
        let token = Token::parse_for(invitation, if role == Role::Region { Admits::Region } else { Admits::Global })?;
        let (client, key) = (Client::any_of(token.endpoints())?.for_secrets(), token.endpoint.key);
        if key == view.fingerprint() {
            return Err(Error::OwnInvitation.into());
        }
        let join = Join { secret: token.secret(), tenants: tenants.clone(), certificate: view.certificate() };
        let (_, signed) = view.call(&client, "/v1/join", &Zeroizing::new(wire::to_json(&join)?), 0)?;
        let record: GlobalRecord = statement::verify_pinned(&signed, key)?;
        let granted = edges(&record, role).get(&view.state.name).filter(|edge| edge.key == view.fingerprint());
        let granted = granted.ok_or(Error::GrantMissing)?;
        // The link stores the tenants that are agreed now, so the global cannot widen them later on its own.
        let carried = granted.tenants.intersect(tenants);

        self.change(|change| {
            let (name, endpoint, joined) = (record.global.clone(), token.endpoint.clone(), change.millis);
            change.add_link(Link { name, endpoint, tenants: carried.clone(), joined, leaving: false })?;
            change.note("join", format!("global {} for {carried}", record.global));
            change.merge(&Batch { globals: vec![signed.into()], regions: Vec::new() }, key)
        })?;
        Ok((record.global, carried))
    }

    /// Makes a region leave a global. It stops trusting that global's introductions at once; the inner result says
    /// whether the global could be told, which the running service otherwise keeps trying.
    pub fn leave(&self, global: &Region) -> tenantry_core::Result<tenantry_core::Result<()>> {
        self.change(|change| {
            change.view.require(Role::Region)?;
            if change.view.state.links.iter().all(|link| link.name != *global) {
                return Err(Error::NotJoined(global.clone()));
            }
            change.note("leave", format!("global {global}"));
            change.start_leaving(global)
        })?;
        Ok(self.announce_leaving(global))
    }

    /// Takes `tenants` out of a global's grant or peering, or with `None` ends it. Open invitations are void.
    /// Returns the tenants that are left.
    pub fn withdraw(
        &self,
        role: Role,
        name: &Region,
        tenants: Option<&TenantSet>,
    ) -> tenantry_core::Result<Option<TenantSet>> {
        self.change(|change| {
            let edge = edges(change.view.grants()?, role).get(name).cloned();
            let invited = change.void_invitations(role, name, u64::MAX)? && tenants.is_none();
            if edge.is_none() && !invited {
                return Err(Error::NoSuchMember { role, name: name.clone() });
            }
            let narrow =
                |(edge, taken): (Edge, _)| without(&edge.tenants, taken).map(|tenants| Edge { tenants, ..edge });
            let edge = edge.zip(tenants).map(narrow).transpose()?;
            let left = edge.as_ref().map(|edge| edge.tenants.clone());
            if role == Role::Global && edge.is_none() {
                change.start_leaving(name)?;
            }
            change.set_edge(role, name, edge).map(|()| left)
        })
    }

    /// Drops the key to which `region` is pinned here, and any grant to it. Open invitations for the name are void,
    /// since any key could now use one to take the name. Returns the key that took its place.
    pub fn drop_pin(&self, region: &Region) -> tenantry_core::Result<Option<Fingerprint>> {
        self.change(|change| {
            let (view, millis) = (change.view.clone(), change.millis);
            if view.state.role == Role::Region && *region == view.state.name {
                return Err(Error::DropsItself(region.clone()));
            }
            let old = change.edit(|_, mesh| Ok(mesh.drop_pin(region, millis)))?;
            let old = old.ok_or_else(|| Error::NotPinned(region.clone()))?;
            change.void_invitations(Role::Region, region, u64::MAX)?;
            if view.grants().is_ok_and(|own| own.regions.get(region).is_some_and(|edge| edge.key == old)) {
                change.set_edge(Role::Region, region, None)?;
            }
            change.recompute()?;
            change.note("drop", format!("key {old} of region {region}"));
            match change.view.mesh.regions().get(region).filter(|member| !member.dropped).map(|member| member.key) {
                Some(new) if new == old => Err(Error::StillGranted(region.clone())),
                new => Ok(new),
            }
        })
    }

    /// Gives a region the fabric root's endorsement, and returns that root's fingerprint.
    pub fn endorse(&self, endorsement: Endorsement) -> tenantry_core::Result<Fingerprint> {
        self.change(|change| {
            change.view.require(Role::Region)?;
            let root = endorsement.check(&change.view.state.name, change.view.fingerprint())?;
            change.note("endorse", format!("by root {root}"));
            change.edit(|state, _| Ok(state.endorsement.replace(endorsement))).map(|_| root)
        })
    }

    fn announce_leaving(&self, global: &Region) -> tenantry_core::Result<()> {
        let view = self.view()?;
        for link in view.state.links.iter().filter(|link| link.name == *global && link.leaving) {
            view.sync(&Client::any_of(view.endpoints_of(link))?, &Offer { leave: true, ..Offer::default() })?;
            self.change(|change| change.remove_link(link))?;
        }
        Ok(())
    }
}

fn without(tenants: &TenantSet, taken: &TenantSet) -> Result<TenantSet> {
    match (tenants, taken) {
        (_, TenantSet::All) => Ok(TenantSet::NONE),
        (TenantSet::Only(tenants), TenantSet::Only(taken)) if taken.is_subset(tenants) => {
            Ok(TenantSet::Only(tenants - taken))
        }
        (TenantSet::Only(_), _) => Err(Error::TenantsNotCarried(tenants.clone())),
        (TenantSet::All, _) => Err(Error::CarriesEveryTenant),
    }
}

impl Change<'_> {
    /// Admits the holder of an invitation. A retry by a key that has joined changes nothing, and succeeds.
    pub(crate) fn admit(&mut self, key: Fingerprint, caller: &Caller, join: Join) -> Result<()> {
        let Caller { role, name, .. } = caller;
        let known = edges(self.view.grants()?, *role).get(name).map(|edge| edge.key);
        let digest = tokens::digest(&join.secret);
        let token = match StoredToken::usable(self.store, &digest, self.now) {
            Err(Error::TokenSpent) if known == Some(key) => return Ok(()),
            outcome => outcome?,
        };
        let tenants = match &token.grant {
            Grant::Service { role: invited, name: named, tenants } if (invited, named) == (role, name) => tenants,
            grant => {
                return Err(Error::InvitationForOther { invited: grant.describe(), role: *role, name: name.clone() });
            }
        };
        let pinned = self.view.mesh.regions().get(name).filter(|member| *role == Role::Region && !member.dropped);
        if let Some(first) = known.into_iter().chain(pinned.map(|member| member.key)).find(|first| *first != key) {
            return Err(Error::PinnedToOtherKey { role: *role, name: name.clone(), pinned: first, offered: key });
        }
        if let (Some(root), Role::Region) = (self.view.state.settings.root, role) {
            Certified::verify(join.certificate.as_ref().ok_or(Error::EndorsementMissing)?, root, name, key)?;
        }
        self.store.spend_token(&token)?;
        // An older invitation may carry more tenants than this one, and would let the caller widen its grant again.
        self.void_invitations(*role, name, token.serial)?;
        // The caller dials from now on. If this global still had a link to it that was marked as leaving, announcing
        // that would end the new peering.
        self.edit(|state, _| {
            state.links.retain(|link| link.endpoint.key != key);
            Ok(())
        })?;
        let certificate = join.certificate.filter(|certificate| Certified::is_about(certificate, name, key));
        self.set_edge(*role, name, Some(Edge { key, tenants: tenants.intersect(&join.tenants), certificate }))
    }

    /// Sets or removes one of a global's own edges, and signs its next record.
    pub(crate) fn set_edge(&mut self, role: Role, name: &Region, edge: Option<Edge>) -> Result<()> {
        let mut record = self.view.grants()?.clone();
        let edges = if role == Role::Region { &mut record.regions } else { &mut record.peers };
        if edges.get(name) == edge.as_ref() {
            return Ok(());
        }
        match edge {
            Some(edge) => {
                self.note("grant", format!("{} {name} with key {} for '{}'", role.name(), edge.key, edge.tenants));
                edges.insert(name.clone(), edge);
            }
            None => {
                self.note("withdraw", format!("{} {name}", role.name()));
                edges.remove(name);
            }
        }
        self.publish_grants(record)
    }

    /// Signs `record` as a global's next one.
    pub(crate) fn publish_grants(&mut self, mut record: GlobalRecord) -> Result<()> {
        let (view, millis) = (self.view.clone(), self.millis);
        record.sequence = next_sequence(record.sequence, millis);
        record.addresses = Some(view.state.settings.addresses(view.state.addresses_changed));
        self.edit(|_, mesh| Ok(mesh.publish_global(record, &view.key, millis)?))?;
        self.recompute()
    }

    /// Takes in a neighbour's records.
    pub(crate) fn merge(&mut self, records: &Batch, source: Fingerprint) -> Result<()> {
        let (key, millis) = (self.view.fingerprint(), self.millis);
        let merged = self.edit(|state, mesh| Ok(mesh.merge(&state.viewpoint(key), records, source, millis)))?;
        self.report(merged.problems);
        merged.own.iter().try_for_each(|record| self.merge_lost_record(record))
    }

    fn add_link(&mut self, link: Link) -> Result<()> {
        let (name, key) = (&link.name, link.endpoint.key);
        let peer = self.view.grants().ok().and_then(|own| own.peers.get(name)).map(|edge| edge.key);
        let linked =
            self.view.state.links.iter().filter(|it| it.name == *name && !it.leaving).map(|it| it.endpoint.key);
        if linked.chain(peer).any(|other| other != key) {
            return Err(Error::GlobalNameInUse(name.clone()));
        }
        if self.view.state.role == Role::Global {
            self.set_edge(Role::Global, name, Some(Edge { key, tenants: link.tenants.clone(), certificate: None }))?;
        }
        self.edit(|state, _| {
            state.links.retain(|old| old.endpoint.key != key);
            state.links.push(link);
            Ok(())
        })?;
        self.recompute()
    }

    fn start_leaving(&mut self, global: &Region) -> Result<()> {
        self.edit(|state, _| {
            state.links.iter_mut().filter(|link| link.name == *global).for_each(|link| link.leaving = true);
            Ok(())
        })?;
        self.recompute()
    }

    /// Forgets a link that the other end has dropped, unless it was joined again meanwhile.
    pub(crate) fn remove_link(&mut self, link: &Link) -> Result<()> {
        if !self.view.state.links.contains(link) {
            return Ok(());
        }
        self.edit(|state, _| {
            state.links.retain(|other| other != link);
            Ok(())
        })?;
        self.store.set_contact(link.endpoint.key, None)?;
        self.note("unlink", format!("global {}", link.name));
        if self.view.grants().is_ok_and(|own| own.peers.get(&link.name).is_some_and(|it| it.key == link.endpoint.key)) {
            self.set_edge(Role::Global, &link.name, None)?;
        }
        self.recompute()
    }
}
