//! Certificates of a company's own CA: who they are, and what ends them.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};
use tenantry_core::foreign::{
    Binding, CaName, CommonName, Crl, ForeignCas, ForeignCertificate, ForeignError, MAX_FOREIGN_CAS, Revocation,
};
use tenantry_core::policy::{Holder, LinkName};
use tenantry_core::record::{Patch, RecordChanges};
use tenantry_core::{Cause, ErrorKind, Region, Result};

use super::*;

const MILLIS: u64 = NOW * 1000;

struct Company(CertifiedIssuer<'static, KeyPair>);

fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

impl Company {
    /// Every such CA has the same subject, so that only its key tells it from another.
    fn new() -> Self {
        Self::until(2100)
    }

    fn until(year: i32) -> Self {
        let mut params = named("Corp CA");
        (params.is_ca, params.not_after) = (IsCa::Ca(BasicConstraints::Unconstrained), date_time_ymd(year, 1, 1));
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn leaf(&self, common_name: &str, serial: u64) -> Vec<u8> {
        let mut params = named(common_name);
        params.serial_number = Some(serial.into());
        params.signed_by(&KeyPair::generate().unwrap(), &self.0).unwrap().der().to_vec()
    }

    fn binding(&self, name: &str, tenant: &str) -> Binding {
        let certificate = ForeignCertificate::from_file(self.0.der()).unwrap();
        Binding { name: name.parse().unwrap(), tenant: tenant.parse().unwrap(), certificate, crl: None }
    }

    /// A binding with a CRL of `count` serial numbers of 20 bytes.
    fn with_crl(&self, name: &str, count: u32) -> Binding {
        let day = date_time_ymd(2026, 1, 1);
        let entry = |number: u32| rcgen::RevokedCertParams {
            serial_number: [[0x40; 16].as_slice(), &number.to_be_bytes()].concat().into(),
            revocation_time: day,
            reason_code: None,
            invalidity_date: None,
        };
        let params = rcgen::CertificateRevocationListParams {
            this_update: day,
            next_update: date_time_ymd(2030, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: (0..count).map(entry).collect(),
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        let binding = self.binding(name, "acme");
        let crl = Crl::from_file(params.signed_by(&self.0).unwrap().der(), &binding.certificate).unwrap();
        Binding { crl: Some(crl), ..binding }
    }
}

fn east() -> Region {
    "east".parse().unwrap()
}

fn corp() -> CaName {
    "corp".parse().unwrap()
}

fn listing(bindings: &[Binding]) -> ForeignCas {
    let mut cas = ForeignCas::default();
    bindings.iter().for_each(|binding| cas.add(&east(), binding, MILLIS).unwrap());
    cas
}

fn changed(cas: &ForeignCas, change: impl FnOnce(&mut ForeignCas) -> Result<()>) -> ForeignCas {
    let mut cas = cas.clone();
    change(&mut cas).map(|()| cas).unwrap()
}

fn serial(number: u64) -> Revocation {
    Revocation::Serial(format!("{number:x}").parse().unwrap())
}

#[track_caller]
fn cause<T>(outcome: Result<T>) -> ForeignError {
    match outcome.err().expect("a refusal").cause() {
        Some(Cause::Foreign(cause)) => cause.clone(),
        other => panic!("another cause: {other:?}"),
    }
}

const EAST: usize = 0;
const WEST: usize = 1;

impl Mesh {
    fn record_with(&self, region: usize, sequence: u64, cas: &ForeignCas) -> String {
        let (name, own) = (Self::REGIONS[region].parse().unwrap(), vec![self.cas[region].certificate().clone()]);
        let record = Record::new(name, sequence, own, Revocations::default(), LIFETIME);
        Record { foreign_cas: cas.clone(), ..record }.sign(&self.keys[region]).unwrap()
    }

    /// The same broker after an update of one region. `west` speaks for `acme` and `globex`.
    fn updated(&self, before: &TenantPolicy, region: usize, fill: impl FnOnce(&mut RegionUpdate)) -> TenantPolicy {
        let (name, key) = (Self::REGIONS[region].parse().unwrap(), self.keys[region].public().fingerprint());
        let mut entry = RegionUpdate::new(name, key, Some("acme,globex,cresco-system".parse().unwrap()), None);
        fill(&mut entry);
        let since = before.bundle().cursor();
        let update = Update { since, cursor: since + 1, regions: vec![entry], policies: None };
        let signed = statement::sign_with_key(&update, &self.keys[EAST]).unwrap();
        let (bundle, skipped) = before.bundle().apply(&signed, NOW).unwrap();
        assert_eq!(skipped, []);
        TenantPolicy::new(before.settings().clone().into(), bundle.into())
    }

    fn publish(&self, before: &TenantPolicy, region: usize, cas: &ForeignCas) -> TenantPolicy {
        let record = self.record_with(region, before.bundle().cursor() + 1, cas);
        self.updated(before, region, |entry| entry.record = Some(record))
    }

    fn listing(&self, cas: &ForeignCas) -> TenantPolicy {
        self.publish(&self.policy(&[]), EAST, cas)
    }
}

#[test]
fn one_common_name_gives_each_ca_and_the_enrolled_agent_an_identity_of_its_own() {
    let (mesh, ours, other, wests) = (Mesh::new(), Company::new(), Company::new(), Company::new());
    let rules = "tenant = 'acme'\n[groups.default]\nread = ['/topic/for.{agent}']";
    let cas = listing(&[ours.binding("corp", "acme"), other.binding("lab", "acme")]);
    let policy = mesh.publish(&mesh.governed(&[rules]), EAST, &cas);
    let policy = mesh.publish(&policy, WEST, &listing(&[wests.binding("corp", "acme")]));
    let admit = |ca: &Company, name| policy.admit(&[ca.leaf(name, 1)], NOW).unwrap();
    let clients = [
        (mesh.admit(&policy, "acme|east|a1"), "acme|east|a1", "east_a1"),
        (mesh.admit(&policy, "acme|east|corp_a1"), "acme|east|corp_a1", "east_corp_a1"),
        (admit(&ours, "a1"), "acme|east_@corp|a1", "east_@corp_a1"),
        (admit(&other, "a1"), "acme|east_@lab|a1", "east_@lab_a1"),
        (admit(&wests, "a1"), "acme|west_@corp|a1", "west_@corp_a1"),
        (admit(&ours, "A1"), "acme|east_@corp|A1", "east_@corp_A1"),
        (admit(&ours, "a1.b"), "acme|east_@corp|a1.b", "east_@corp_a1~b"),
        (admit(&ours, "a1~b"), "acme|east_@corp|a1%7Eb", "east_@corp_a1%7Eb"),
        (admit(&ours, "a1 b"), "acme|east_@corp|a1%20b", "east_@corp_a1%20b"),
        (admit(&ours, "a1%20b"), "acme|east_@corp|a1%2520b", "east_@corp_a1%2520b"),
        (admit(&ours, "*.é|>,"), "acme|east_@corp|%2A.%C3%A9%7C%3E%2C", "east_@corp_%2A~%C3%A9%7C%3E%2C"),
    ];
    for (owner, identity, inbox) in &clients {
        let own = owner.identity().unwrap();
        assert_eq!((owner.to_string().as_str(), own.inbox()), (*identity, format!("T.acme.{inbox}")));
        assert_eq!(identity.parse::<Identity>().as_ref(), Ok(own));
        assert_eq!(Holder::from(owner).to_string().parse(), Ok(Holder::from(owner)));
        assert!(LinkName::parse(&LinkName::of(owner, "ID:1").unwrap()).unwrap().is_made_by(owner));

        let agent = if own.is_foreign() { inbox } else { own.agent.as_str() };
        for (who, ..) in &clients {
            let names = [format!("/queue/T.acme.{inbox}.x"), format!("/topic/T.acme.for.{agent}")];
            let reads = names.map(|name| policy.decide(who, Action::Read, Destination::parse(&name)).is_allowed());
            assert_eq!(reads, [who == owner; 2], "{who} reads what is for {owner}");
            let share_ids = who == owner || !(own.is_foreign() || who.identity().unwrap().is_foreign());
            assert_eq!(who.scope_client_id("id") == owner.scope_client_id("id"), share_ids);
        }
    }
    let scoped = clients[2].0.tenant_client_id("id").unwrap();
    assert_eq!(clients[0].0.tenant_client_id(&scoped).unwrap_err().kind(), ErrorKind::Denied);
}

#[test]
fn a_later_ca_of_the_same_name_inherits_nothing_and_the_same_ca_gets_its_identities_back() {
    let (mesh, first, second) = (Mesh::new(), Company::new(), Company::new());
    let mut cas = listing(&[first.binding("corp", "acme")]);
    assert!(matches!(cause(cas.add(&east(), &second.binding("corp", "acme"), MILLIS)), ForeignError::NameTaken { .. }));
    let mut replace_by = |ca: &Company| {
        cas.remove(&corp(), MILLIS).and_then(|()| cas.add(&east(), &ca.binding("corp", "acme"), MILLIS)).unwrap();
        mesh.listing(&cas).admit(&[ca.leaf("a1", 1)], NOW).unwrap().to_string()
    };
    let key = second.binding("corp", "acme").certificate.key().to_string();
    let later = replace_by(&second);
    assert_eq!(later, format!("acme|east_@corp@{}|a1", &key[..12]));
    assert!(later.parse::<Identity>().unwrap().is_foreign());
    assert_eq!(replace_by(&first), "acme|east_@corp|a1");
}

#[test]
fn a_foreign_certificate_is_never_a_superuser_a_signer_or_a_claim_without_a_certificate() {
    let (mesh, ca) = (Mesh::new(), Company::new());
    let (cas, chain) = (listing(&[ca.binding("corp", "cresco-system")]), [ca.leaf("root", 1)]);
    let policy = mesh.listing(&cas);
    assert_eq!(mesh.admit(&policy, "cresco-system|east|root").role(), Role::Superuser);
    let who = policy.admit(&chain, NOW).unwrap();
    assert_eq!(who.role(), Role::Tenant);
    assert!(!policy.decide_durable(&Holder::from(&who), Destination::topic("T.acme.x")).is_allowed());
    assert!(policy.bundle().verify(&chain, NOW).is_err());
    let from_west = mesh.publish(&mesh.policy(&[]), WEST, &cas);
    assert_eq!(from_west.admit(&chain, NOW).unwrap_err().kind(), ErrorKind::OutOfScope);

    let open = mesh.policy(&[("broker_require_client_auth", "false"), ("broker_security_secret", "secret")]);
    assert!(open.admit_asserted("acme|east|a1", "secret").is_ok());
    assert!(open.admit_asserted("acme|east_@corp|a1", "secret").is_err());
    assert!(ForeignCas::default().add(&east(), &ca.binding("corp", "_broker"), MILLIS).is_err());
}

#[test]
fn another_regions_ca_counts_within_its_scope_and_never_over_the_brokers_own_region() {
    let (mesh, ca) = (Mesh::new(), Company::new());
    let chain = [ca.leaf("a1", 1)];
    let from_west = |tenant| mesh.publish(&mesh.policy(&[]), WEST, &listing(&[ca.binding("corp", tenant)]));
    assert!(matches!(cause(from_west("initech").admit(&chain, NOW)), ForeignError::OutOfScope { .. }));
    let policy = from_west("globex");
    let who = policy.admit(&chain, NOW).unwrap();
    assert_eq!((who.to_string().as_str(), policy.recheck(&who, NOW)), ("globex|west_@corp|a1", Ok(())));
    for scope in [None, Some("acme".parse().unwrap())] {
        let narrowed = mesh.updated(&policy, WEST, |entry| entry.scope = scope);
        assert!(narrowed.recheck(&who, NOW).is_err() && narrowed.admit(&chain, NOW).is_err());
    }

    let (binding, west) = (ca.binding("corp", "acme"), policy.bundle().get("west").unwrap());
    assert!(matches!(cause(binding.check_against(&east(), west)), ForeignError::AlreadyBound { .. }));
    assert_eq!(ca.binding("corp", "globex").check_against(&east(), west), Ok(()));
    let cas = listing(&[binding]);
    let policy = mesh.publish(&policy, EAST, &cas);
    assert_eq!(policy.admit(&chain, NOW).unwrap().to_string(), "acme|east_@corp|a1");
    assert!(matches!(cause(policy.recheck(&who, NOW)), ForeignError::Rebound { .. }));

    let gone = changed(&cas, |cas| cas.revoke(&corp(), &serial(1)).and_then(|()| cas.remove(&corp(), MILLIS)));
    let policy = mesh.publish(&policy, EAST, &gone);
    assert!(matches!(cause(policy.admit(&chain, NOW)), ForeignError::Revoked { .. }));
    assert!(policy.admit(&[ca.leaf("a1", 2)], NOW).is_ok());
}

#[test]
fn a_regions_ca_is_no_foreign_ca_even_if_a_record_lists_it() {
    let (mesh, ca) = (Mesh::new(), Company::new());
    let certificate = ForeignCertificate::from_file(mesh.cas[EAST].certificate().der()).unwrap();
    let (stand_in, revoked) = (ca.binding("corp", "globex"), mesh.leaf("acme|east|a1"));
    let binding = Binding { certificate: certificate.clone(), ..stand_in.clone() };
    let before = policy(&[], mesh.bundle("globex", &[&revoked]));
    assert!(matches!(cause(ForeignCas::default().add(&east(), &binding, MILLIS)), ForeignError::RegionsCa { .. }));
    let own = before.bundle().get("east").unwrap();
    assert!(matches!(cause(binding.check_against(&east(), own)), ForeignError::RegionsCa { .. }));

    let json = serde_json::to_string(&listing(std::slice::from_ref(&stand_in))).unwrap();
    let json = json.replace(&stand_in.certificate.to_string(), &certificate.to_string());
    let json = json.replace(&stand_in.certificate.key().to_string(), &certificate.key().to_string());
    let forced: ForeignCas = serde_json::from_str(&json).unwrap();
    assert_eq!(forced.listed().count(), 1);
    let policy = mesh.publish(&before, WEST, &forced);
    assert_eq!(policy.admit(&[revoked.der()], NOW).unwrap_err().kind(), ErrorKind::Revoked);
    assert_eq!(mesh.admit(&policy, "acme|east|a2").to_string(), "acme|east|a2");
}

#[test]
fn a_connection_ends_with_its_ca() {
    let (mesh, ca) = (Mesh::new(), Company::until(2028));
    let (binding, chain) = (ca.binding("corp", "acme"), [ca.leaf("a1", 1)]);
    let end = binding.certificate.validity().not_after;
    let late = ForeignCas::default().add(&east(), &binding, (end + 1) * 1000);
    assert!(matches!(cause(late), ForeignError::CaEnded { .. }));
    let policy = mesh.listing(&listing(&[binding]));
    let who = policy.admit(&chain, NOW).unwrap();
    assert_eq!((who.not_after(), who.renews_from(), policy.recheck(&who, end - 1)), (Some(end), None, Ok(())));
    assert_eq!(policy.recheck(&who, end).unwrap_err().kind(), ErrorKind::Expired);
    assert!(matches!(cause(policy.admit(&chain, end + 1)), ForeignError::CaEnded { .. }));
}

#[test]
fn a_receiver_takes_back_no_revocation_and_no_removal() {
    let (mesh, ca) = (Mesh::new(), Company::new());
    let backup = listing(&[ca.binding("corp", "acme")]);
    let by_name = Revocation::Agents(CommonName::readings("Order%20Service").unwrap());
    let revoked = changed(&backup, |cas| cas.revoke(&corp(), &serial(1)).and_then(|()| cas.revoke(&corp(), &by_name)));
    let removed = changed(&backup, |cas| cas.remove(&corp(), MILLIS + 1));
    let again = changed(&removed, |cas| cas.add(&east(), &ca.binding("corp", "acme"), MILLIS - 5000));
    let leaves = [ca.leaf("a1", 1), ca.leaf("Order Service", 2), ca.leaf("a1", 3)];
    for region in [EAST, WEST] {
        let mut policy = mesh.policy(&[]);
        for (cas, admitted) in [
            (&backup, [true, true, true]),
            (&revoked, [false, false, true]),
            (&ForeignCas::default(), [false; 3]),
            (&backup, [false, false, true]),
            (&removed, [false; 3]),
            (&backup, [false; 3]),
            (&again, [false, false, true]),
        ] {
            policy = mesh.publish(&policy, region, cas);
            assert_eq!(leaves.each_ref().map(|leaf| policy.admit(&[leaf], NOW).is_ok()), admitted);
        }
    }
}

#[test]
fn one_more_revocation_travels_as_a_small_patch() {
    let (mesh, ca) = (Mesh::new(), Company::new());
    let before = listing(&[ca.with_crl("corp", 100)]);
    let after = changed(&before, |cas| cas.revoke(&corp(), &serial(1)));
    for region in [EAST, WEST] {
        let (earlier, later) = (mesh.record_with(region, 2, &before), mesh.record_with(region, 3, &after));
        let patch = Patch::between(&earlier, &later).unwrap();
        assert!(patch.patch.to_string().len() < 150, "{}", patch.patch);
        let policy = mesh.updated(&mesh.policy(&[]), region, |entry| entry.record = Some(earlier));
        let who = policy.admit(&[ca.leaf("a1", 1)], NOW).unwrap();
        let policy = mesh.updated(&policy, region, |it| it.changes = Some(RecordChanges::new(vec![patch], &later)));
        assert!(matches!(cause(policy.recheck(&who, NOW)), ForeignError::Revoked { .. }));
    }
}

#[test]
fn a_restored_region_keeps_what_it_lost_and_what_was_done_since() {
    let (mesh, [kept, removed, added, ended, clashing, newer]) = (Mesh::new(), [(); 6].map(|()| Company::new()));
    let backup = listing(&[kept.binding("corp", "acme"), removed.binding("old", "acme")]);
    let lost = changed(&backup, |cas| {
        cas.revoke(&corp(), &serial(1))?;
        cas.remove(&"old".parse()?, MILLIS + 1)?;
        cas.add(&east(), &added.binding("new", "acme"), MILLIS + 1)?;
        cas.add(&east(), &clashing.binding("lab", "acme"), MILLIS + 1)?;
        cas.add(&east(), &ended.binding("partner", "globex"), MILLIS + 1)
    });
    let merged = changed(&backup, |cas| {
        cas.revoke(&corp(), &serial(2))?;
        cas.add(&east(), &removed.with_crl("old", 1), MILLIS + 2)?;
        cas.add(&east(), &newer.binding("lab", "acme"), MILLIS + 2)?;
        cas.end_tenant(&"globex".parse()?, true, MILLIS + 2);
        cas.merge_lost(&lost);
        cas.merge_lost(&backup);
        Ok(())
    });
    let policy = mesh.listing(&merged);
    let admit = |ca: &Company, serial| policy.admit(&[ca.leaf("a1", serial)], NOW).map(|who| who.to_string());
    assert_eq!([1, 2, 3].map(|serial| admit(&kept, serial).is_ok()), [false, false, true]);
    assert_eq!([&removed, &added, &ended, &clashing].map(|ca| admit(ca, 1).is_ok()), [false, true, false, false]);
    assert!(admit(&newer, 1).unwrap().starts_with("acme|east_@lab@"));
}

#[test]
fn the_record_cannot_be_filled_and_a_revocation_by_hand_still_fits() {
    let (large, other) = (Company::new(), Company::new());
    let mut cas = listing(&[large.with_crl("corp", 21_000)]);
    let (full, second) = (cas.clone(), other.with_crl("other", 1000));
    assert_eq!((cause(cas.add(&east(), &second, MILLIS)), &cas), (ForeignError::NoRoom, &full));
    let long_names = (0..200).map(|number| CommonName::escape(&format!("{number:0500}")).unwrap());
    cas.revoke(&corp(), &Revocation::Agents(long_names.collect())).unwrap();

    cas.remove(&corp(), MILLIS).and_then(|()| cas.add(&east(), &second, MILLIS)).unwrap();
    assert_eq!(cause(cas.add(&east(), &large.binding("corp", "acme"), MILLIS)), ForeignError::RevocationsDropped);

    let mut add = |number| cas.add(&east(), &Company::new().binding(&format!("ca{number}"), "acme"), MILLIS);
    (1..MAX_FOREIGN_CAS).try_for_each(&mut add).unwrap();
    assert_eq!(cause(add(0)), ForeignError::TooManyCas);
}
