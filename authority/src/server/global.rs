//! The routes that a global serves to its regions and peers.

use std::time::Duration;

use hyper::body::Bytes;
use tenantry_core::Fingerprint;
use tenantry_core::bundle::MAX_BUNDLE;
use tenantry_core::mesh::Edge;
use tenantry_core::record::Record;
use tenantry_core::root::Certified;
use tenantry_core::statement::{self, Claims};
use tenantry_node::wire::{self, MAX_WAIT};
use tokio::time::{Instant, timeout_at};

use super::Service;
use super::http::{Request, check_clock};
use crate::Role;
use crate::error::{Error, Result};
use crate::federation::{Answer, Caller, Dismissal, Offer, edges};
use crate::group_keys::KeyPage;
use crate::policy::{PolicyPage, Sender};
use crate::view::View;

/// The most bytes in a region's `/v1/sync` request. It holds the region's own record, a page of its policies, one of
/// its groups' keys, and the keys whose records the region lacks.
const MAX_REGION_OFFER: usize = 2 * Record::LIMIT;

impl View {
    fn edge(&self, key: Fingerprint, caller: &Caller) -> Result<Option<&Edge>> {
        Ok(edges(self.grants()?, caller.role).get(&caller.name).filter(|edge| edge.key == key))
    }
}

impl Caller {
    fn body<T: serde::de::DeserializeOwned>(&self, body: &str) -> Result<T> {
        if Fingerprint::of(body.as_bytes()) != self.sha256 {
            return Err(Error::BodyNotSigned);
        }
        Ok(wire::from_json("the request", body)?)
    }
}

impl Service {
    fn calling_service(&self, request: &Request) -> Result<(Fingerprint, Caller)> {
        self.catch_up()?;
        let (key, caller) = statement::read_key_signed::<Caller>(request.statement()?)?;
        if caller.aud != self.view().fingerprint() {
            return Err(Error::WrongAudience);
        }
        Ok((key, caller))
    }

    pub(super) async fn join(&self, request: Request) -> Result<Bytes> {
        let remote = request.remote;
        let admitted = async {
            let (key, caller) = self.calling_service(&request)?;
            let join = caller.body(&request.text().await?)?;
            check_clock(caller.iat)?;
            self.write(move |change| change.admit(key, &caller, join)).await
        };
        admitted.await.map_err(|error| self.failures.limit(remote, error))?;
        let view = self.view();
        Ok(view
            .mesh
            .globals()
            .get(&view.fingerprint())
            .map(|own| own.held.signed.to_string())
            .unwrap_or_default()
            .into())
    }

    pub(super) async fn sync(&self, request: Request) -> Result<Bytes> {
        let (key, caller) = self.calling_service(&request)?;
        let dismissal = Dismissal { request: Fingerprint::of(request.statement()?.as_bytes()) };
        let dismiss = || -> Result<Bytes> {
            let signed = statement::sign_with_key(&dismissal, &self.view().key)?;
            Ok(wire::to_json(&Answer::Dismissed(signed))?.into())
        };
        let mut changes = self.current.subscribe();
        if self.view().edge(key, &caller)?.is_none() {
            request.discard(MAX_BUNDLE).await;
            return dismiss();
        }
        let limit = if caller.role == Role::Region { MAX_REGION_OFFER } else { MAX_BUNDLE };
        let mut offer: Offer = caller.body(&request.upload(limit).await?)?;
        self.take_offer(key, &caller, &mut offer).await?;

        let deadline = Instant::now() + Duration::from_secs(offer.wait.min(MAX_WAIT));
        let _waiting = self.counters.long_poll();
        let mut last = offer.wait == 0;
        loop {
            let view = changes.borrow_and_update().view.clone();
            let Some(Edge { tenants, .. }) = view.edge(key, &caller)? else { return dismiss() };
            let policies = offer.policies.as_ref().map(|wanted| {
                self.read(|store| match caller.role {
                    Role::Global => PolicyPage::for_peer(store, wanted.since, key, tenants),
                    Role::Region => PolicyPage::for_region(store, wanted, key, tenants),
                })
            });
            let policies = policies.transpose()?;
            let group_keys = offer.group_keys.as_ref();
            let group_keys = group_keys.map(|it| self.read(|store| KeyPage::read(store, it.cursor, None, tenants)));
            let group_keys = group_keys.transpose()?;
            let has_pages = policies.as_ref().is_some_and(|page| !page.signed.is_empty())
                || group_keys.as_ref().is_some_and(|page| !page.signed.is_empty());
            let cursor = view.mesh.cursor();
            let records = view.mesh.gossip(key, if offer.since > cursor { 0 } else { offer.since }, &offer.misses);
            if last || !records.is_empty() || has_pages {
                let mut misses = view.mesh.misses(&view.state.viewpoint(view.fingerprint()));
                misses.retain(|missed| caller.role == Role::Global || *missed == key);
                return Ok(wire::to_json(&Answer::Records { cursor, misses, records, policies, group_keys })?.into());
            }
            drop(view);
            last = !matches!(timeout_at(deadline, changes.changed()).await, Ok(Ok(())));
        }
    }

    /// Merges the caller's records whatever its clock says, because they carry their own signatures and sequences.
    /// Leaving and a new endorsement need a recent request, so that an old one cannot be replayed.
    async fn take_offer(&self, key: Fingerprint, caller: &Caller, offer: &mut Offer) -> Result<()> {
        let (role, name, leave) = (caller.role, caller.name.clone(), offer.leave);
        let listed = self.view().edge(key, caller)?.and_then(|edge| edge.certificate.clone());
        let certificate = offer.certificate.take().filter(|offered| {
            Some(offered) != listed.as_ref()
                && check_clock(caller.iat).is_ok()
                && Certified::is_about(offered, &name, key)
        });
        let records = std::mem::take(&mut offer.records);
        let policies = offer.policies.as_mut().map(|it| std::mem::take(&mut it.signed)).unwrap_or_default();
        let group_keys = offer.group_keys.as_mut().map(|it| std::mem::take(&mut it.signed)).unwrap_or_default();
        if leave {
            check_clock(caller.iat)?;
        } else if certificate.is_none() && records.is_empty() && policies.is_empty() && group_keys.is_empty() {
            return Ok(());
        }
        self.write(move |change| {
            let edge = edges(change.view.grants()?, role).get(&name).filter(|edge| edge.key == key).cloned();
            if let Some(edge) = &edge {
                change.merge_group_keys(&group_keys, (role == Role::Region).then_some(key), &edge.tenants)?;
            }
            match edge {
                Some(_) if leave => change.set_edge(role, &name, None)?,
                Some(edge) if certificate.is_some() => {
                    change.set_edge(role, &name, Some(Edge { certificate, ..edge }))?
                }
                _ => {}
            }
            change.merge(&records, key)?;
            change
                .merge_policies(&policies, if role == Role::Region { Sender::Region(key) } else { Sender::Global(key) })
        })
        .await
    }
}
