use tenantry_authority::Role;
use tenantry_core::{ErrorKind, TenantSet};

use crate::{Service, kind, leaf, message, parse, verdict, wait_until};

#[track_caller]
fn wait_for_scope(at: &Service, region: &str, scope: Option<&str>) {
    wait_until(|| at.scope(region).as_deref() == scope);
}

/// East and west under one global, each knowing the other.
pub(crate) fn pair(tenants: &str) -> [Service; 3] {
    let [global, east, west] = [Service::global("g1"), Service::region("east"), Service::region("west")];
    global.admit(&east, tenants);
    global.admit(&west, tenants);
    wait_until(|| east.scope("west").is_some() && west.scope("east").is_some());
    [global, east, west]
}

#[test]
fn an_invitation_admits_the_named_service_once() {
    let [global, east, west] = [Service::global("g1"), Service::region("east"), Service::region("west")];
    let invitation = global.invitation(&east, "acme,globex");
    assert!(message(west.join(&invitation, &TenantSet::All)).contains("invitation is for region east"));
    assert!(message(Service::global("east").join(&invitation, &TenantSet::All)).contains("region join"));
    assert_eq!(east.join(&invitation, &parse("acme,initech")).unwrap().1, parse("acme"));
    assert_eq!(east.join(&invitation, &TenantSet::All).unwrap().1, parse("acme"), "a retry widens nothing");
    assert!(message(Service::region("east").join(&invitation, &TenantSet::All)).contains("spent"));
    assert!(message(global.join(&global.invitation(&global, "*"), &TenantSet::All)).contains("the other one"));
}

#[test]
fn an_agent_gets_the_regions_of_its_tenant_and_a_broker_all() {
    let [_global, east, _west] = pair("acme");
    let knows_west = |tenant| east.enrol(tenant, "n1").snapshot().bundle.get("west").is_some();
    assert_eq!(["acme", "_broker", "cresco-system", "globex"].map(knows_west), [true, true, true, false]);
}

#[test]
fn narrowing_and_withdrawing_reach_the_nodes_on_both_sides() {
    let [global, east, west] = pair("acme,globex");
    let [east_broker, west_broker] = [&east, &west].map(|region| region.live("_broker", "mq"));
    let (east_globex, [acme, globex]) =
        (east.live("globex", "e1"), ["acme", "globex"].map(|it| leaf(&west.enrol(it, "w1"))));
    assert_eq!((verdict(&east_broker, &globex), verdict(&east_globex, &globex)), (Ok(()), Ok(())));

    let (name, spare) = (parse("west"), global.invitation(&west, "*"));
    assert!(message(global.withdraw(Role::Region, &name, Some(&parse("globx")))).contains("carries only"));
    global.withdraw(Role::Region, &name, Some(&parse("globex"))).unwrap();
    wait_until(|| {
        verdict(&east_broker, &globex) == Err(ErrorKind::OutOfScope) && verdict(&east_globex, &globex).is_err()
    });
    assert_eq!(verdict(&east_broker, &acme), Ok(()));

    assert_eq!(kind(west.join(&spare, &TenantSet::All)), ErrorKind::Denied);
    let unused = global.invitation(&west, "*");
    global.withdraw(Role::Region, &name, None).unwrap();
    wait_until(|| verdict(&east_broker, &acme).is_err() && verdict(&west_broker, &leaf(&east_broker)).is_err());
    assert_eq!(kind(west.join(&unused, &TenantSet::All)), ErrorKind::Denied);

    global.admit(&west, "acme");
    wait_until(|| verdict(&east_broker, &acme).is_ok() && verdict(&west_broker, &leaf(&east_broker)).is_ok());
}

#[test]
fn a_withdrawal_disappears_everywhere_around_a_cycle() {
    let globals = ["g0", "g1", "g2"].map(Service::global);
    let regions = ["r0", "r1", "r2"].map(Service::region);
    for n in 0..3 {
        globals[n].admit(&regions[n], "*");
        globals[n].admit(&globals[(n + 1) % 3], ["acme,globex", "acme,globex", "acme,initech"][n]);
    }
    wait_for_scope(&regions[2], "r0", Some("acme,globex,initech"));
    wait_for_scope(&regions[1], "r0", Some("acme,globex"));

    // Once by the end that was dialled, and once by the end that dials.
    globals[0].withdraw(Role::Global, &parse("g1"), None).unwrap();
    wait_for_scope(&regions[1], "r0", Some("acme"));
    wait_for_scope(&regions[2], "r0", Some("acme,initech"));
    globals[0].withdraw(Role::Global, &parse("g2"), None).unwrap();
    for service in regions[1..].iter().chain(&globals[1..]) {
        wait_for_scope(service, "r0", None);
    }
    wait_for_scope(&regions[0], "r2", None);
    assert_eq!(regions[1].scope("r2").unwrap(), "acme,globex");

    globals[0].admit(&globals[1], "*");
    globals[2].admit(&globals[0], "*");
    wait_for_scope(&regions[1], "r0", Some("*"));
    globals[0].withdraw(Role::Region, &parse("r0"), None).unwrap();
    for service in regions[1..].iter().chain(&globals) {
        wait_for_scope(service, "r0", None);
    }
}

#[test]
fn a_region_joins_several_globals_and_is_no_path_between_them() {
    let [mut g1, east, west] = pair("acme");
    let (g2, south) = (Service::global("g2"), Service::region("south"));
    [&east, &west, &south].into_iter().for_each(|region| g2.admit(region, "globex"));
    wait_for_scope(&east, "west", Some("acme,globex"));
    wait_for_scope(&east, "south", Some("globex"));
    assert_eq!(g1.scope("south"), None);

    g1.stop();
    assert!(west.leave(&parse("g1")).unwrap().is_err());
    assert_eq!(west.scope("east").unwrap(), "globex");
    g1.start();
    wait_for_scope(&east, "west", Some("globex"));
    wait_until(|| west.status().unwrap().peers.len() == 1);
    west.leave(&parse("g2")).unwrap().unwrap();
    wait_for_scope(&east, "west", None);
}

#[test]
fn a_new_key_for_a_name_is_refused_at_each_service_until_the_old_is_dropped() {
    let [global, east, _old_west] = pair("acme");
    let (west, name) = (Service::region("west"), parse("west"));
    let (broker, invitation) = (east.live("_broker", "mq"), global.invitation(&west, "acme"));
    assert!(message(west.join(&invitation, &TenantSet::All)).contains("global drop"));
    assert!(message(east.drop_pin(&name)).contains("still grants"));
    assert!(east.drop_pin(&parse("east")).is_err());

    assert_eq!(global.drop_pin(&name).unwrap(), None);
    assert_eq!(kind(west.join(&invitation, &TenantSet::All)), ErrorKind::Denied);
    global.admit(&west, "acme");
    wait_until(|| east.audit_log().contains("refused key"));
    let agent = leaf(&west.enrol("acme", "w1"));
    assert_eq!((east.scope("west"), verdict(&broker, &agent)), (None, Err(ErrorKind::Untrusted)));
    assert_eq!(east.drop_pin(&name).unwrap(), Some(west.status().unwrap().key));
    wait_until(|| verdict(&broker, &agent).is_ok());
}

#[test]
fn a_new_ca_of_one_region_reaches_the_others() {
    let [_global, east, west] = pair("acme");
    let (broker, agent) = (east.live("_broker", "mq"), west.enrol("acme", "w1"));
    west.rotate_now().unwrap();
    wait_until(|| verdict(&broker, &leaf(&agent)) == Err(ErrorKind::Untrusted));
    agent.refresh().unwrap();
    assert_eq!(verdict(&broker, &leaf(&agent)), Ok(()));
}
