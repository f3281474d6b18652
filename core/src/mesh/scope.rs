//! Computes each region's scope: the intersection of the tenants along a path, and the union over all paths.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Edge, Member, Mesh, Viewpoint};
use crate::root::Certified;
use crate::{Error, ErrorKind, Fingerprint, Region, TenantSet};

/// The globals that a service is connected to, directly or through peerings.
#[derive(Default)]
pub(super) struct Reach {
    /// The globals that a path leads to, nearest first.
    order: Vec<Fingerprint>,
    /// The tenants that the paths to each of them carry.
    carried: BTreeMap<Fingerprint, TenantSet>,
    /// The globals whose records the service accepts: those that it joined or reaches, and the peers that they list.
    pub(super) named: BTreeSet<Fingerprint>,
}

/// One global's grant to a region, narrowed by the paths to that global.
struct Offer<'a> {
    edge: &'a Edge,
    tenants: TenantSet,
}

impl Mesh {
    /// Brings every pin and scope in line with the records, and returns the key conflicts that are new.
    pub fn recompute(&mut self, from: &Viewpoint, now_millis: u64) -> Vec<Error> {
        let (reach, globals) = (self.reach(from), self.globals.clone());
        let mut offers: BTreeMap<Region, Vec<Offer<'_>>> =
            self.regions.keys().map(|region| (region.clone(), Vec::new())).collect();
        for key in &reach.order {
            for (region, edge) in globals.get(key).iter().flat_map(|global| &global.record.regions) {
                let tenants = edge.tenants.intersect(&reach.carried[key]);
                offers.entry(region.clone()).or_default().push(Offer { edge, tenants });
            }
        }

        let mut conflicts = Vec::new();
        for (region, offers) in offers {
            let old = self.regions.get(&region).map(AsRef::as_ref);
            let Some(new) = evaluate(from, &region, old, offers).filter(|new| Some(new) != old) else {
                continue;
            };
            if let Some(second) = new.conflict.filter(|second| old.is_none_or(|old| old.conflict != Some(*second))) {
                conflicts.push(ErrorKind::Untrusted.because(format!(
                    "refused key {second} for region '{region}', which is pinned to key {}; if the region has a new \
                     key, drop the old one here with `tenantry region drop` or `tenantry global drop`",
                    new.key
                )));
            }
            self.put(&region, new, now_millis);
        }
        conflicts
    }

    pub(super) fn reach(&self, from: &Viewpoint) -> Reach {
        let mut reach = Reach::default();
        let mut queue = VecDeque::new();
        match &from.joined {
            None => queue.push_back((from.key, TenantSet::All)),
            Some(joined) => {
                for ours in joined {
                    reach.named.insert(ours.key);
                    let grant = self.globals.get(&ours.key).and_then(|global| global.record.regions.get(&from.name));
                    let grant = grant.filter(|grant| grant.key == from.key);
                    queue.extend(grant.map(|grant| (ours.key, ours.tenants.intersect(&grant.tenants))));
                }
            }
        }

        // A global is looked at again only when its set grows, so a cycle ends.
        while let Some((key, tenants)) = queue.pop_front() {
            let before = reach.carried.get(&key);
            let carried = before.map_or_else(|| tenants.clone(), |before| before.unite(&tenants));
            match before {
                Some(before) if *before == carried => continue,
                Some(_) => {}
                None => reach.order.push(key),
            }
            for ours in self.peers(key) {
                reach.named.insert(ours.key);
                let theirs = self.peers(ours.key).find(|theirs| theirs.key == key);
                queue.extend(theirs.map(|it| (ours.key, carried.intersect(&ours.tenants).intersect(&it.tenants))));
            }
            reach.carried.insert(key, carried);
        }
        reach
    }

    fn peers(&self, global: Fingerprint) -> impl Iterator<Item = &Edge> {
        self.globals.get(&global).into_iter().flat_map(|global| global.record.peers.values())
    }
}

/// The new pin and scope of `region`, from its `old` ones and the grants of the reachable globals.
fn evaluate(from: &Viewpoint, region: &Region, old: Option<&Member>, mut offers: Vec<Offer<'_>>) -> Option<Member> {
    if from.joined.is_some() && *region == from.name {
        let conflict = offers.iter().map(|offer| offer.edge.key).find(|key| *key != from.key);
        return old.map(|own| Member { conflict, ..own.clone() });
    }
    let mut new = old.map(|old| Member { scope: None, conflict: None, ..old.clone() });
    let mut certified = None;
    offers.sort_by_key(|offer| old.is_some_and(|old| old.dropped && old.key == offer.edge.key));
    for Offer { edge, mut tenants } in offers {
        let mut proof = None;
        if let Some(root) = from.root {
            // An offer that the root did not certify is not even pinned, so it cannot take the name from the real one.
            let Some((digest, widest)) = certify(root, region, edge, old) else { continue };
            tenants = tenants.intersect(&widest);
            proof = Some((digest, widest));
        }
        let member = new.get_or_insert_with(|| Member::new(edge.key));
        if member.dropped {
            *member = Member { ever: member.ever.clone(), ..Member::new(edge.key) };
        }
        if member.key != edge.key {
            member.conflict.get_or_insert(edge.key);
        } else {
            member.ever = member.ever.unite(&tenants);
            member.scope = Some(member.scope.as_ref().map_or_else(|| tenants.clone(), |scope| scope.unite(&tenants)));
            certified = certified.or(proof);
        }
    }
    new.map(|new| Member { certified, ..new })
}

fn certify(root: Fingerprint, region: &Region, edge: &Edge, old: Option<&Member>) -> Option<(Fingerprint, TenantSet)> {
    let certificate = edge.certificate.as_ref()?;
    let digest = Fingerprint::of(&[&root.0, &edge.key.0, certificate.as_bytes()].concat());
    let checked = old.and_then(|old| old.certified.clone()).filter(|(checked, _)| *checked == digest);
    checked.or_else(|| Some((digest, Certified::verify(certificate, root, region, edge.key).ok()?.tenants)))
}
