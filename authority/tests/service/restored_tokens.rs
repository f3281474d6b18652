//! What a restore does to tokens and policies.

use tenantry_authority::Resumed;
use tenantry_core::Bundle;
use tenantry_core::record::VoidedTokens;

use super::*;
use crate::mesh::pair;

pub(crate) fn bundle(node: &Node) -> Bundle {
    tenantry_node::read_bundle(node.dir()).unwrap()
}

impl Service {
    fn works(&self, token: &str) -> bool {
        match self.try_enrol(token, &tenantry_core::Uid::random().unwrap().to_string()) {
            Err(error) if error.kind() == ErrorKind::Denied => false,
            outcome => outcome.map(|_| true).unwrap(),
        }
    }

    fn rate(&self, tenant: &str) -> String {
        self.policy_text(&self.policy_of(&parse(tenant)).unwrap().unwrap()).unwrap().unwrap()
    }
}

#[test]
fn standing_tokens_outlive_a_restore_and_used_or_revoked_ones_do_not() {
    for source in ["nodes", "global", "operator"] {
        let [mut global, mut east, west] = pair("acme");
        let [standing, revoked, ended] = ["acme", "acme", "globex"].map(|tenant| east.standing_token(tenant));
        let (used, node) = (east.token("acme", |spec| spec.uses = Some(2)), east.enrol("acme", "a1"));
        let backup = east.backed_up();
        assert!(east.works(&used) && east.works(&used));
        east.revoke(&Target::Tenant(parse("globex"))).unwrap();
        east.revoke_token(&revoked).unwrap();
        node.refresh().unwrap();
        let sequence = node.snapshot().bundle.get("east").unwrap().record.as_ref().unwrap().sequence;
        let watcher = west.live("_broker", "mq");
        wait_until(|| {
            watcher
                .snapshot()
                .bundle
                .get("east")
                .and_then(|it| it.record.as_ref())
                .is_some_and(|it| it.sequence == sequence)
        });

        if source != "global" {
            global.stop();
        }
        east.restart_from(&backup);
        assert!(message(east.try_enrol(&standing, "early")).contains("restored"));
        match source {
            "nodes" => node.refresh().unwrap(),
            "global" => wait_until(|| !east.status().unwrap().recovering),
            _ => assert_eq!(east.resume(&[bundle(&node)]).unwrap(), Resumed::Recovered),
        }
        assert_eq!(
            [&standing, &used, &revoked, &ended].map(|it| east.works(it)),
            [true, false, false, false],
            "{source}"
        );
    }
}

#[test]
fn without_its_record_a_region_voids_every_token_and_a_second_restore_does_too() {
    let mut east = Service::region("east");
    let (standing, backup) = (east.standing_token("acme"), east.backed_up());
    east.restart_from(&backup);
    let later = east.standing_token("acme");
    assert_eq!(east.resume(&[]).unwrap(), Resumed::WithoutTokens);
    assert_eq!([east.works(&standing), east.works(&later)], [false, true]);

    let node = east.enrol("acme", "a1");
    east.restart_from(&backup);
    east.resume(&[bundle(&node)]).unwrap();
    assert!(!east.works(&standing));
}

#[test]
fn a_token_is_void_if_the_record_no_longer_lists_all_that_were_revoked_since_the_backup() {
    let mut east = Service::region("east");
    let (standing, backup) = (east.standing_token("acme"), east.backed_up());
    for (dropped_until, works) in [(tenantry_node::now_millis(), false), (0, true)] {
        let newest = east.forge(|record| record.voided_tokens = Some(VoidedTokens::starting_after(dropped_until)));
        east.restart_from(&backup);
        east.resume(&[newest]).unwrap();
        assert_eq!(east.works(&standing), works);
    }
}

#[test]
fn a_name_that_was_enrolled_and_revoked_after_the_backup_stays_barred() {
    let mut east = Service::region("east");
    let (witness, standing) = (east.enrol("acme", "a1"), east.standing_token("acme"));
    east.revoke_node(&east.try_enrol(&standing, "pardoned").unwrap());
    let named = |name: &str| spec("acme", |spec| (spec.agent, spec.uses) = (Some(parse(name)), None));
    let [pardon, too_old] = ["pardoned", "web"].map(|name| east.create_token(&named(name)).unwrap());
    let backup = east.backed_up();
    east.revoke_node(&east.try_enrol(&standing, "web").unwrap());
    witness.refresh().unwrap();

    east.restart_from(&backup);
    east.resume(&[bundle(&witness)]).unwrap();
    assert_eq!([&*standing, &too_old].map(|token| kind(east.try_enrol(token, "web"))), [ErrorKind::Revoked; 2]);
    east.try_enrol(&pardon, "pardoned").unwrap();
    east.try_enrol(&east.create_token(&named("web")).unwrap(), "web").unwrap();
}

#[test]
fn a_late_record_voids_a_token_and_revokes_whom_it_has_enrolled_meanwhile() {
    let mut east = Service::region("east");
    let [leaked, other] = ["acme"; 2].map(|tenant| east.standing_token(tenant));
    let (stale, current) = (east.try_enrol(&leaked, "a1").unwrap(), east.enrol("acme", "a2"));
    let backup = east.backed_up();
    east.revoke_token(&leaked).unwrap();
    current.refresh().unwrap();
    let revoked_at = now();

    east.restart_from(&backup);
    east.resume(&[bundle(&stale)]).unwrap();
    wait_until(|| now() > revoked_at);
    let intruder = east.try_enrol(&leaked, "intruder").unwrap();
    current.refresh().unwrap();
    assert_eq!([east.works(&leaked), east.works(&other)], [false, true]);
    assert_eq!(verdict(&current, &leaf(&intruder)), Err(ErrorKind::Revoked));
    stale.renew().unwrap();
}

#[test]
fn a_region_waits_for_the_broker_that_has_its_lost_policies() {
    let mut east = Service::region("east");
    east.apply(&["tenant = 'globex'\nlimits.rate = 1"]);
    let (agents, broker) = (["a1", "a2"].map(|name| east.enrol("acme", name)), east.enrol("_broker", "mq"));
    let (standing, backup) = (east.standing_token("acme"), east.backed_up());
    east.apply(&["tenant = 'globex'\nlimits.rate = 2"]);
    agents.iter().chain([&broker]).for_each(|node| node.refresh().unwrap());

    // The agents of another tenant do not hold the lost policy, but show that there is one. A change that is made
    // meanwhile does not make up for it.
    east.restart_from(&backup);
    east.apply(&["tenant = 'initech'"]);
    agents.iter().for_each(|node| node.refresh().unwrap());
    assert!(east.status().unwrap().recovering);
    broker.refresh().unwrap();
    assert!(east.works(&standing) && east.rate("globex").contains("rate = 2"));
}

#[test]
fn a_policy_that_nobody_can_bring_back_costs_the_tokens() {
    for (changed, resumed) in [("acme", Resumed::Recovered), ("globex", Resumed::WithoutTokens)] {
        let mut east = Service::region("east");
        east.apply(&["acme", "globex"].map(|tenant| format!("tenant = '{tenant}'")));
        let (agent, standing) = (east.enrol("acme", "a1"), east.standing_token("acme"));
        let backup = east.backed_up();
        east.apply(&[format!("tenant = '{changed}'\nlimits.rate = 2")]);
        agent.refresh().unwrap();

        east.restart_from(&backup);
        assert_eq!(east.resume(&[bundle(&agent)]).unwrap(), resumed);
        assert_eq!(
            [east.works(&standing), east.rate(changed).contains("rate = 2")],
            [resumed == Resumed::Recovered; 2]
        );
    }
}
