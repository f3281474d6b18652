//! Times one decision with 2 and with 10,000 tenants known, in alternating rounds.

use std::hint::black_box;
use std::time::Instant;

use tenantry_core::bundle::{PolicyRecord, PolicyUpdate};
use tenantry_core::host_ca::HostCa;
use tenantry_core::policy::{Action, Destination, PolicyFile, Principal, Settings, TenantPolicy};
use tenantry_core::{Bundle, Result, SigningKey, ca};

const NOW: u64 = 1_800_000_000;
const ROUNDS: usize = 21;
const DECISIONS: u32 = 200_000;

/// A policy whose two settings by tenant are full, with a tenant and a bridge that it has admitted.
fn broker(tenants: usize) -> Result<(TenantPolicy, [Principal; 2])> {
    let names: Vec<_> = (0..tenants).map(|number| format!("t{number:05}")).collect();
    let legacy = names.iter().map(|name| format!("{name}=old-{name}.>")).collect::<Vec<_>>().join(";");
    let carried = format!("east={}", names.join(","));
    let settings = Settings::new([("legacy_destinations", &*legacy), ("bridge_tenants", &*carried)])?;
    let authority = HostCa::generate("east", NOW)?;
    let policy = TenantPolicy::new(settings.into(), Bundle::from_json(authority.bundle(&[], NOW)?.as_bytes())?.into());
    let request = ca::request(&SigningKey::generate()?)?;
    let admit = |identity| policy.admit(&[authority.issue(request.as_bytes(), identity, &[], 60, NOW)?.der()], NOW);
    let clients = [admit("t00001|east|a1")?, admit("_broker|east|mq")?];
    Ok((policy, clients))
}

/// The same broker, once each tenant has 10 groups and 10 shares. The last right and the last share are those that
/// the timed writes need.
fn with_policies(broker: &TenantPolicy, tenants: usize) -> Result<TenantPolicy> {
    let groups: String = (1..10).map(|n| format!("[groups.g{n}]\nwrite = ['/queue/g{n}.{{agent}}.>']\n")).collect();
    let shares: String =
        (0..10).map(|n| format!("[[share]]\nwith = ['t00001']\nwrite = ['/queue/s{n}.>']\n")).collect();
    let default = "[groups.default]\nwrite = ['/queue/T.*.s9.>', '/queue/in.{agent}']";
    let rules = PolicyFile::parse(format!("tenant = 'any'\n{groups}{shares}{default}").as_bytes())?.rules;
    let bundle = Bundle::clone(broker.bundle());
    let record = |number| {
        let blank = PolicyRecord::new(bundle.region().clone(), format!("t{number:05}").parse()?);
        Ok(PolicyRecord { policy: Some(rules.clone()), ..blank })
    };
    let stored = PolicyUpdate { extracts: (0..tenants).map(record).collect::<Result<_>>()?, ..Default::default() };
    let policies = bundle.load_policies(Default::default(), stored)?;
    Ok(TenantPolicy::new(broker.settings().clone().into(), bundle.with_policies(policies).into()))
}

fn nanoseconds(policy: &TenantPolicy, who: &Principal, name: &str) -> f64 {
    let start = Instant::now();
    for _ in 0..DECISIONS {
        assert!(policy.decide(who, Action::Write, Destination::queue(black_box(name))).is_allowed());
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(DECISIONS)
}

fn main() -> Result<()> {
    let brokers = [broker(2)?, broker(10_000)?];
    let governed = [
        (with_policies(&brokers[0].0, 2)?, brokers[0].1.clone()),
        (with_policies(&brokers[1].0, 10_000)?, brokers[1].1.clone()),
    ];
    println!("| Nanoseconds a decision | 2 tenants | 10,000 tenants | Ratio | Its quartiles |\n|---|---|---|---|---|");
    let cases = [
        ("tenant", &brokers, 0, "T.t00001.orders"),
        ("legacy name", &brokers, 0, "old-t00001.x"),
        ("bridge", &brokers, 1, "T.t00001.orders"),
        ("group's right", &governed, 0, "T.t00001.in.a1"),
        ("share", &governed, 0, "T.t00000.s9.x"),
    ];
    for (case, brokers, client, name) in cases {
        let time = |_| brokers.each_ref().map(|(policy, clients)| nanoseconds(policy, &clients[client], name));
        let rounds: [[f64; 2]; ROUNDS] = std::array::from_fn(time);
        let [few, many, ratio] =
            [rounds.map(|it| it[0]), rounds.map(|it| it[1]), rounds.map(|it| it[1] / it[0])].map(|mut figures| {
                figures.sort_by(f64::total_cmp);
                [figures[ROUNDS / 4], figures[ROUNDS / 2], figures[3 * ROUNDS / 4]]
            });
        println!("| {case} | {:.0} | {:.0} | {:.2} | {:.2} to {:.2} |", few[1], many[1], ratio[1], ratio[0], ratio[2]);
    }
    Ok(())
}
