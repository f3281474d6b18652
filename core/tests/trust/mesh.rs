use std::collections::BTreeSet;

use tenantry_core::mesh::{Batch, Edge, GlobalRecord, Merged, Mesh, Viewpoint};
use tenantry_core::root::Root;
use tenantry_core::{Fingerprint, SigningKey, statement};

use crate::{DAY, Issuer, NOW, parse};

const SOURCE: Fingerprint = Fingerprint([7; 32]);

pub(crate) fn edge(key: Fingerprint, tenants: &str) -> Edge {
    Edge { key, tenants: parse(tenants), certificate: None }
}

pub(crate) struct Global {
    pub(crate) key: SigningKey,
    pub(crate) record: GlobalRecord,
}

impl Global {
    pub(crate) fn new(name: &str) -> Self {
        let record = GlobalRecord::new(parse(name), 1);
        Self { key: SigningKey::generate().unwrap(), record }
    }

    pub(crate) fn pin(&self) -> Fingerprint {
        self.key.public().fingerprint()
    }

    fn grant(&mut self, region: &Issuer, tenants: &str) -> &mut Edge {
        self.record.sequence += 1;
        self.record.regions.insert(region.record.region.clone(), edge(region.pin(), tenants));
        self.record.regions.get_mut(&region.record.region).unwrap()
    }

    fn list(&mut self, peer: &Self, tenants: &str) {
        self.record.sequence += 1;
        self.record.peers.insert(peer.record.global.clone(), edge(peer.pin(), tenants));
    }

    fn withdraw(&mut self, name: &str) {
        self.record.sequence += 1;
        self.record.regions.remove(name);
        self.record.peers.remove(name);
    }
}

fn peer(a: &mut Global, b: &mut Global, tenants: &str) {
    a.list(b, tenants);
    b.list(a, tenants);
}

/// A region's service.
struct Viewer {
    from: Viewpoint,
    mesh: Mesh,
}

impl Viewer {
    fn new(region: &Issuer, joined: Vec<Edge>) -> Self {
        let mut mesh = Mesh::default();
        mesh.publish_region(&region.record, &region.key, 1).unwrap();
        Self {
            from: Viewpoint { name: region.record.region.clone(), key: region.pin(), joined: Some(joined), root: None },
            mesh,
        }
    }

    fn hear(&mut self, globals: &[&Global], regions: &[&Issuer]) -> Merged {
        let globals = globals.iter().map(|it| statement::sign_with_key(&it.record, &it.key).unwrap().into()).collect();
        let batch = Batch { globals, regions: regions.iter().map(|it| it.signed().into()).collect() };
        self.mesh.merge(&self.from, &batch, SOURCE, 1)
    }

    fn scope(&self, region: &str) -> Option<String> {
        self.mesh.regions().get(region)?.scope.as_ref().map(ToString::to_string)
    }
}

/// East and west under one global that carries everything for east, as east sees them.
fn pair(west_tenants: &str) -> (Viewer, Global, Issuer) {
    let (east, west, mut global) = (Issuer::new("east"), Issuer::new("west"), Global::new("g1"));
    global.grant(&east, "*");
    global.grant(&west, west_tenants);
    (Viewer::new(&east, vec![edge(global.pin(), "*")]), global, west)
}

#[test]
fn every_end_of_every_edge_on_a_path_narrows() {
    let (east, west) = (Issuer::new("east"), Issuer::new("west"));
    let [mut g1, mut g2] = ["g1", "g2"].map(Global::new);
    let mut viewer = Viewer::new(&east, vec![edge(g1.pin(), "all,b,c,d,e")]);
    g1.grant(&east, "all,a,c,d,e");
    g1.list(&g2, "all,a,b,d,e");
    g2.list(&g1, "all,a,b,c,e");
    g2.grant(&west, "all,a,b,c,d");
    viewer.hear(&[&g2, &g1], &[&west]);
    assert_eq!(viewer.scope("west").unwrap(), "all");
    assert_eq!(viewer.scope("east").unwrap(), "*");
}

#[test]
fn paths_unite_and_a_withdrawal_does_not_live_on_in_a_cycle() {
    let (east, west) = (Issuer::new("east"), Issuer::new("west"));
    let [mut g1, mut g2, mut g3, mut g4] = ["g1", "g2", "g3", "g4"].map(Global::new);
    let mut viewer = Viewer::new(&east, vec![edge(g1.pin(), "*")]);
    g1.grant(&east, "*");
    g4.grant(&west, "*");
    peer(&mut g1, &mut g2, "acme");
    peer(&mut g1, &mut g3, "globex");
    peer(&mut g2, &mut g3, "*");
    peer(&mut g3, &mut g4, "*");
    peer(&mut g4, &mut g2, "*");
    viewer.hear(&[&g4, &g3, &g2, &g1], &[&west]);
    assert_eq!(viewer.scope("west").unwrap(), "acme,globex");

    g1.withdraw("g3");
    viewer.hear(&[&g1], &[]);
    assert_eq!(viewer.scope("west").unwrap(), "acme");
    g2.withdraw("g1");
    viewer.hear(&[&g2], &[]);
    assert_eq!(viewer.scope("west"), None);
}

#[test]
fn a_peering_needs_both_ends_and_a_stranger_is_not_kept() {
    let (mut viewer, mut g1, _) = pair("acme");
    let (mut g2, south) = (Global::new("g2"), Issuer::new("south"));
    g2.grant(&south, "*");
    g2.list(&g1, "*");
    viewer.hear(&[&g1, &g2], &[&south]);
    assert!(viewer.mesh.globals().len() == 1 && !viewer.mesh.regions().contains_key("south"));

    g1.list(&g2, "*");
    viewer.hear(&[&g1], &[]);
    assert!(viewer.mesh.misses(&viewer.from).contains(&g2.pin()));
    viewer.hear(&[&g2], &[]);
    assert_eq!(viewer.scope("south").unwrap(), "*");
    assert!(viewer.mesh.misses(&viewer.from).contains(&south.pin()));
    let asked_for = |keys: BTreeSet<_>| viewer.mesh.gossip(SOURCE, viewer.mesh.cursor(), &keys).globals.len();
    assert_eq!((asked_for([].into()), asked_for([g2.pin()].into())), (0, 1));
}

#[test]
fn a_region_that_its_global_no_longer_lists_sees_nobody() {
    let (mut viewer, mut global, west) = pair("acme");
    viewer.hear(&[&global], &[&west]);
    assert!(viewer.scope("west").is_some());
    global.grant(&Issuer::new("east"), "*");
    viewer.hear(&[&global], &[]);
    assert_eq!((viewer.scope("west"), viewer.scope("east")), (None, Some("*".into())));
}

#[test]
fn old_records_change_nothing() {
    let (mut viewer, mut global, mut west) = pair("acme");
    let old = Batch {
        globals: vec![statement::sign_with_key(&global.record, &global.key).unwrap().into()],
        regions: vec![west.signed().into()],
    };
    west.record.sequence += 1;
    viewer.hear(&[&global], &[&west]);
    global.withdraw("west");
    viewer.hear(&[&global], &[]);
    let cursor = viewer.mesh.cursor();
    viewer.mesh.merge(&viewer.from, &old, SOURCE, 1);
    assert_eq!((viewer.mesh.cursor(), viewer.scope("west")), (cursor, None));
}

#[test]
fn a_bad_record_is_skipped_alone_and_reported() {
    let (mut viewer, global, west) = pair("acme");
    let globals = vec!["a.b.c".into(), statement::sign_with_key(&global.record, &global.key).unwrap().into()];
    let batch = Batch { globals, regions: vec!["".into(), west.signed().into()] };
    assert_eq!(viewer.mesh.merge(&viewer.from, &batch, SOURCE, 1).problems.len(), 2);
    assert!(viewer.mesh.regions()["west"].record.is_some());
}

#[test]
fn a_second_key_is_reported_once_and_refused_until_the_first_is_dropped() {
    let (mut viewer, mut global, west) = pair("acme");
    viewer.hear(&[&global], &[&west]);
    let mut second = Issuer::new("west");
    second.record.sequence = 99;
    global.grant(&second, "*");
    assert!(viewer.hear(&[&global], &[&second]).problems[0].to_string().contains("pinned"));
    global.grant(&second, "acme,globex");
    assert_eq!(viewer.hear(&[&global], &[&second]).problems, []);
    let member = &viewer.mesh.regions()["west"];
    assert_eq!((member.key, &member.scope, member.record.as_ref().unwrap().sequence), (west.pin(), &None, 1));

    assert_eq!(viewer.mesh.drop_pin(&parse("west"), 1), Some(west.pin()));
    viewer.mesh.recompute(&viewer.from, 1);
    assert_eq!(viewer.mesh.misses(&viewer.from), BTreeSet::from([second.pin()]));
    assert_eq!(viewer.scope("west").unwrap(), "acme,globex");
}

#[test]
fn under_a_root_a_global_can_neither_introduce_nor_widen() {
    let (mut viewer, mut global, west) = pair("*");
    let [root, other_root] = [(); 2].map(|()| Root::generate(NOW, DAY).unwrap());
    viewer.from.root = Some(root.certificate.key());
    let certify = |root: &Root, name, region: &Issuer| {
        Some(root.certify(&parse(name), region.key.public(), parse("acme"), NOW).unwrap().statement)
    };
    let impostor = Issuer::new("west");
    for certificate in [
        None,
        certify(&other_root, "west", &impostor),
        certify(&root, "south", &impostor),
        certify(&root, "west", &west),
    ] {
        global.grant(&impostor, "*").certificate = certificate;
        viewer.hear(&[&global], &[&impostor]);
        assert!(!viewer.mesh.regions().contains_key("west"));
    }
    global.grant(&west, "*").certificate = certify(&root, "west", &west);
    viewer.hear(&[&global], &[&west]);
    assert_eq!(viewer.scope("west").unwrap(), "acme");

    viewer.from.root = Some(other_root.certificate.key());
    viewer.mesh.recompute(&viewer.from, 1);
    assert_eq!(viewer.scope("west"), None);
}

#[test]
fn an_agent_hears_only_of_regions_that_matter_to_its_tenant() {
    let (mut viewer, mut global, west) = pair("acme,globex");
    viewer.hear(&[&global], &[&west]);
    let told = |mesh: &Mesh, since, tenant| {
        let regions = mesh.update(since, Some(&parse(tenant))).regions.into_iter();
        regions.filter(|it| it.region.as_str() == "west").map(|it| (it.scope.is_some(), it.record.is_some())).next()
    };
    assert_eq!((told(&viewer.mesh, 0, "acme"), told(&viewer.mesh, 0, "initech")), (Some((true, true)), None));

    let since = viewer.mesh.cursor();
    assert_eq!(told(&viewer.mesh, since, "acme"), None);
    global.grant(&west, "acme");
    viewer.hear(&[&global], &[]);
    assert_eq!(
        (told(&viewer.mesh, since, "globex"), told(&viewer.mesh, since, "initech")),
        (Some((false, false)), None)
    );
}

#[test]
fn an_agent_hears_of_its_own_region_and_of_a_dropped_one() {
    let (mut viewer, global, west) = pair("acme");
    let told = |mesh: &Mesh, since| {
        let regions = mesh.update(since, Some(&parse("acme"))).regions.into_iter();
        regions.map(|it| (it.region.to_string(), it.scope.is_some())).collect::<Vec<_>>()
    };
    assert_eq!(told(&viewer.mesh, 0), [("east".into(), true)]);
    viewer.hear(&[&global], &[&west]);
    let since = viewer.mesh.cursor();
    viewer.mesh.drop_pin(&parse("west"), 1);
    assert_eq!(told(&viewer.mesh, since), [("west".into(), false)]);
}

#[test]
fn one_change_costs_a_node_one_record_however_many_regions_there_are() {
    for others in [0, 50] {
        let (mut viewer, mut global, mut west) = pair("acme");
        let crowd: Vec<_> = (0..others).map(|n| Issuer::new(&format!("r{n}"))).collect();
        for region in &crowd {
            global.grant(region, "acme");
        }
        viewer.hear(&[&global], &crowd.iter().chain([&west]).collect::<Vec<_>>());
        let since = viewer.mesh.cursor();
        west.record.sequence += 1;
        viewer.hear(&[&global], &[&west]);
        assert_eq!(viewer.mesh.update(0, None).regions.len(), others + 2);
        assert_eq!(viewer.mesh.update(since, None).regions.len(), 1);
    }
}

#[test]
fn the_largest_regions_lose_their_scope_before_an_update_outgrows_its_limit() {
    let (mut viewer, mut global, west) = pair("acme");
    let revoked = (0..60_000).map(|n| (parse(&format!("00000000-0000-4000-8000-{n:012}")), NOW + DAY));
    let revoked: std::collections::BTreeMap<_, _> = revoked.collect();
    let mut trusted = Vec::new();
    for number in 0..9 {
        let mut bloated = Issuer::new(&format!("r{number}"));
        // Each is larger than the one before, by more than a CA certificate varies.
        bloated.record.revoked.nodes = revoked.clone().into_iter().skip(90 - 10 * number).collect();
        global.grant(&bloated, "acme");
        viewer.hear(&[&global], &[&bloated, &west]);
        let update = viewer.mesh.update(0, None);
        trusted.push(update.regions.iter().filter(|it| it.scope.is_some() && it.record.is_some()).count());
    }
    assert_eq!(trusted, [3, 4, 5, 6, 7, 8, 9, 10, 10]);
}

#[test]
fn a_peering_with_another_global_does_not_stand_in_for_the_missing_end() {
    let (mut viewer, mut g1, _) = pair("acme");
    let (mut g2, south) = (Global::new("g2"), Issuer::new("south"));
    g2.grant(&south, "*");
    g1.list(&g2, "*");
    g2.list(&Global::new("g1"), "*");
    viewer.hear(&[&g1, &g2], &[&south]);
    assert_eq!(viewer.scope("south"), None);
    g2.list(&g1, "*");
    viewer.hear(&[&g2], &[&south]);
    assert_eq!(viewer.scope("south").unwrap(), "*");
}

#[test]
fn a_certificate_that_was_checked_for_one_key_does_not_count_for_another() {
    let (mut viewer, mut global, west) = pair("*");
    let root = Root::generate(NOW, DAY).unwrap();
    viewer.from.root = Some(root.certificate.key());
    let certificate = Some(root.certify(&parse("west"), west.key.public(), parse("acme"), NOW).unwrap().statement);
    global.grant(&west, "*").certificate = certificate.clone();
    viewer.hear(&[&global], &[&west]);
    global.grant(&Issuer::new("west"), "*").certificate = certificate;
    assert_eq!(viewer.hear(&[&global], &[]).problems, [], "an uncertified key is not even a conflict");
}

#[test]
fn a_global_takes_its_own_record_from_nobody() {
    let (mut global, mut mesh) = (Global::new("g1"), Mesh::default());
    let from = Viewpoint { name: parse("g1"), key: global.pin(), joined: None, root: None };
    mesh.publish_global(global.record.clone(), &global.key, 1).unwrap();
    global.grant(&Issuer::new("west"), "*");
    let globals = vec![statement::sign_with_key(&global.record, &global.key).unwrap().into()];
    mesh.merge(&from, &Batch { globals, regions: vec![] }, SOURCE, 1);
    assert!(mesh.regions().is_empty());
    assert_eq!(mesh.globals()[&global.pin()].record.sequence, 1);
    assert_eq!((mesh.entries(0).count(), mesh.entries(mesh.cursor()).count()), (1, 0));
}

#[test]
fn a_store_that_keeps_each_change_under_its_id_gives_the_mesh_back() {
    let (mut viewer, mut global, west) = pair("acme,globex");
    let (mut store, mut since) = (std::collections::BTreeMap::new(), 0);
    for tenants in ["acme,globex", "acme"] {
        global.grant(&west, tenants);
        viewer.hear(&[&global], &[&west]);
        store.extend(viewer.mesh.entries(since).map(|entry| (entry.id(), entry)));
        since = viewer.mesh.cursor();
        assert_eq!(viewer.mesh.entries(since).count(), 0);
    }
    let mut loaded = Mesh::default();
    store.into_values().for_each(|entry| loaded.load(entry));
    assert_eq!(
        (loaded.cursor(), loaded.regions(), loaded.globals()),
        (since, viewer.mesh.regions(), viewer.mesh.globals())
    );
}

#[test]
fn gossip_holds_what_a_neighbour_has_neither_had_nor_sent() {
    let (mut viewer, global, mut west) = pair("acme");
    let (other, before) = (Fingerprint([8; 32]), viewer.mesh.cursor());
    viewer.hear(&[&global], &[&west]);
    let news = |mesh: &Mesh, to, since| {
        let batch = mesh.gossip(to, since, &[].into());
        (batch.globals.len(), batch.regions.len(), batch.is_empty())
    };
    assert_eq!(news(&viewer.mesh, SOURCE, 0), (1, 2, false), "a neighbour that starts afresh gets its own back");
    assert_eq!([SOURCE, other].map(|to| news(&viewer.mesh, to, before)), [(0, 0, true), (1, 1, false)]);

    let since = viewer.mesh.cursor();
    viewer.hear(&[&global], &[&west]);
    assert_eq!(viewer.mesh.cursor(), since, "a record that comes again is no change");
    west.record.sequence += 1;
    viewer.hear(&[], &[&west]);
    let changed = viewer.mesh.regions()["west"].record.as_ref().unwrap().sequence;
    assert_eq!((changed, news(&viewer.mesh, other, since)), (2, (0, 1, false)));
    assert_eq!(news(&viewer.mesh, other, since + 1), (0, 0, true));
}

#[test]
fn after_a_drop_any_other_key_wins_and_agents_hear_of_the_narrower_scope() {
    for old_first in [true, false] {
        let (east, old, new) = (Issuer::new("east"), Issuer::new("west"), Issuer::new("west"));
        let mut globals = ["g1", "g2"].map(Global::new);
        globals.sort_by_key(Global::pin);
        let mut viewer = Viewer::new(&east, globals.iter().map(|it| edge(it.pin(), "*")).collect());
        let [mut stale, mut fresh] = globals;
        if !old_first {
            std::mem::swap(&mut stale, &mut fresh);
        }
        stale.grant(&east, "*");
        fresh.grant(&east, "*");
        stale.grant(&old, "acme,globex");
        viewer.hear(&[&stale], &[&old]);
        fresh.grant(&new, "acme");
        viewer.hear(&[&fresh], &[]);

        let since = viewer.mesh.cursor();
        viewer.mesh.drop_pin(&parse("west"), 1);
        viewer.mesh.recompute(&viewer.from, 1);
        let member = &viewer.mesh.regions()["west"];
        assert_eq!((member.key, member.conflict), (new.pin(), Some(old.pin())));
        let told = viewer.mesh.update(since, Some(&parse("globex"))).regions;
        assert!(matches!(&told[..], [west] if west.scope.is_none()));

        stale.withdraw("west");
        viewer.hear(&[&stale], &[]);
        assert_eq!(viewer.mesh.regions()["west"].conflict, None);
    }
}

#[test]
fn another_key_under_the_regions_own_name_is_a_conflict() {
    let (east, impostor) = (Issuer::new("east"), Issuer::new("east"));
    let [mut g1, mut g2] = ["g1", "g2"].map(Global::new);
    let mut viewer = Viewer::new(&east, vec![edge(g1.pin(), "*")]);
    g1.grant(&east, "*");
    peer(&mut g1, &mut g2, "*");
    viewer.hear(&[&g1, &g2], &[]);
    assert_eq!(viewer.mesh.regions()["east"].conflict, None);
    g2.grant(&impostor, "*");
    viewer.hear(&[&g2], &[&impostor]);
    let own = &viewer.mesh.regions()["east"];
    assert_eq!((own.key, own.conflict), (east.pin(), Some(impostor.pin())));
}
