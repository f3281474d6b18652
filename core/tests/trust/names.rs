use tenantry_core::{Identity, TenantSet, Uid};

use crate::parse;

#[test]
fn a_random_uid_is_a_version_4_uuid() {
    let uids: Vec<_> = (0..1000).map(|_| Uid::random().unwrap().to_string()).collect();
    let digits = |place| uids.iter().map(|uid| uid.as_bytes()[place]).collect::<std::collections::BTreeSet<_>>();
    assert_eq!((digits(14), digits(19)), ([b'4'].into(), (*b"89ab").into()));
    assert_eq!((digits(15).len(), digits(20).len()), (16, 16));
}

#[test]
fn an_identity_names_destinations_in_its_own_tenant() {
    let identity: Identity = parse("acme|east|a1");
    assert_eq!(identity.inbox(), "T.acme.east_a1");
    let names = ["x", "T.acme.x", "T.globex.x"].map(|name| identity.qualify(name));
    assert_eq!(names, ["T.acme.x", "T.acme.x", "T.acme.T.globex.x"]);
}

#[test]
fn sets_of_tenants_unite_and_intersect() {
    let [a, b]: [TenantSet; 2] = ["acme,globex", "globex,initech"].map(parse);
    assert_eq!((a.unite(&b), a.intersect(&b)), (parse("acme,globex,initech"), parse("globex")));
}
