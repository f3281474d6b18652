//! Sealing to a group, while members come and go, across regions, and through a restore.

use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::group_key::{GroupListing, PublishedKey};
use tenantry_core::message::Freshness;
use tenantry_core::{Credential, SigningKey, statement};
use tenantry_node::client::Client;
use tenantry_node::token::Token;
use tenantry_node::wire::{self, GroupKeyRequest, GroupKeys};

use super::*;
use crate::mesh::pair;

const DEST: &str = "jobs";

impl Service {
    fn member(&self, tenant: &str, agent: &str, groups: &str) -> Node {
        self.try_enrol(&self.token(tenant, |spec| spec.groups = parse(groups)), agent).unwrap()
    }

    fn worker(&self, agent: &str) -> Node {
        self.member("acme", agent, "workers")
    }

    /// The private keys that the region gives to whoever signs with `credential`, and asks for those of `sealed`.
    fn keys_for(&self, credential: &Credential, reader: &Node, sealed: &[u8]) -> Result<Vec<SigningKey>> {
        let verifier = reader.verifier().unwrap();
        let wanted = verifier.verify_sealed(sealed, DEST, Freshness::at(now())).unwrap().recipients().collect();
        let request = statement::sign(&GroupKeyRequest { iat: now(), wanted }, credential).unwrap();
        let client = Client::new(&parse::<Token>(&self.token("other", |_| {})).endpoint).unwrap();
        let keys: GroupKeys = wire::from_json("the reply", client.post("/v1/group-keys", &request, 0)?)?;
        keys.current.iter().chain(&keys.earlier).map(|wrapped| wrapped.open(credential.key())).collect()
    }
}

/// Seals with a node that has just been opened, as the command does, and so remembers no answer.
fn seal_to(sender: &Node, group: &str) -> Result<Vec<u8>> {
    open(sender.dir()).seal(b"job", DEST, &[format!("group:{group}").parse()?])
}

fn seal(sender: &Node) -> Vec<u8> {
    seal_to(sender, "workers").unwrap()
}

fn opens(node: &Node, sealed: &[u8]) -> Result<(), ErrorKind> {
    node.unseal(sealed, DEST, None).map(|(body, _)| assert_eq!(body, b"job")).map_err(|error| error.kind())
}

/// Every private key of a group that is in the node's directory.
fn stored_keys(node: &Node) -> Vec<SigningKey> {
    let file: serde_json::Value =
        serde_json::from_slice(&fs::read(node.dir().join("group-keys.json")).unwrap()).unwrap();
    file["keys"]
        .as_array()
        .unwrap()
        .iter()
        .map(|pem| SigningKey::from_pem(pem.as_str().unwrap().as_bytes()).unwrap())
        .collect()
}

/// Whether any of `keys` is one that the message is sealed to.
fn any_fits(keys: &[SigningKey], sealed: &[u8]) -> bool {
    keys.iter().any(|key| sealed.windows(32).any(|bytes| bytes == key.public().fingerprint().0))
}

fn slots(reader: &Node, sealed: &[u8]) -> usize {
    reader.verifier().unwrap().verify_sealed(sealed, DEST, Freshness::at(now())).unwrap().recipients().count()
}

#[test]
fn a_new_member_opens_the_backlog_and_a_revoked_one_nothing_later() {
    let east = Service::region("east");
    let (sender, first, second) = (east.enrol("acme", "a1"), east.worker("w1"), east.worker("w2"));
    let before = seal(&sender);
    assert_eq!([opens(&first, &before), opens(&second, &before)], [Ok(()); 2]);

    east.revoke_node(&first);
    let after = seal(&sender);
    assert_eq!([any_fits(&stored_keys(&first), &before), any_fits(&stored_keys(&first), &after)], [true, false]);
    assert_eq!([opens(&first, &after), opens(&second, &after)], [Err(ErrorKind::Revoked), Ok(())]);
    let third = east.worker("w3");
    assert_eq!([opens(&third, &before), opens(&third, &after)], [Ok(()); 2]);
    assert_eq!([slots(&sender, &before), slots(&sender, &after)], [1, 1]);

    // The revocation of an agent outside the group changes no key.
    east.revoke_node(&east.member("acme", "b1", "billing"));
    assert!(any_fits(&stored_keys(&third), &seal(&sender)));
    assert_eq!(east.audit_log().matches("replace group key").count(), 2);
}

#[test]
fn the_size_is_the_same_after_a_hundred_replicas_were_replaced() {
    let east = Service::region("east");
    let (sender, mut replica) = (east.enrol("acme", "a1"), east.worker("w0"));
    let first = seal(&sender);
    for number in 1..=100 {
        east.revoke_node(&replica);
        replica = east.worker(&format!("w{number}"));
    }
    let last = seal(&sender);
    assert_eq!(last.len(), first.len());
    assert_eq!([opens(&replica, &first), opens(&replica, &last)], [Ok(()); 2]);
    assert_eq!(stored_keys(&replica).len(), 2, "a member fetches only the earlier keys that it needs");
}

#[test]
fn the_region_gives_a_key_to_members_alone_and_only_to_their_newest_key() {
    let east = Service::region("east");
    let (sender, worker) = (east.enrol("acme", "a1"), east.worker("w1"));
    let outsiders = [east.member("acme", "b1", "billing"), east.member("globex", "w1", "workers")];
    let sealed = seal(&sender);
    let gets_key =
        |credential: &Credential| east.keys_for(credential, &sender, &sealed).map(|it| any_fits(&it, &sealed));
    assert_eq!(gets_key(&worker.snapshot().credential), Ok(true));
    for outsider in outsiders.iter().chain([&sender]) {
        assert_eq!(opens(outsider, &sealed), Err(ErrorKind::NotRecipient));
        assert_eq!(gets_key(&outsider.snapshot().credential), Ok(false));
    }

    // A leaf that an outsider makes for its own key and UID may name any group.
    let (own, key) = (leaf(&sender), sender.snapshot().credential.key().clone());
    let ca = RegionCa::self_signed(&parse("east"), SigningKey::generate().unwrap(), now(), 3600).unwrap();
    let spec = LeafSpec { identity: own.identity(), uid: own.uid(), key: own.key(), hosts: &[], lifetime: 600 };
    let made_up = ca.issue_in_groups(spec, &parse("workers"), now()).unwrap();
    assert_eq!(gets_key(&Credential::new(made_up, key).unwrap()), Ok(false));

    let replaced = worker.snapshot().credential.clone();
    worker.rekey().unwrap();
    assert_eq!(kind(gets_key(&replaced)), ErrorKind::Untrusted);
    assert_eq!(gets_key(&worker.snapshot().credential), Ok(true));
}

#[test]
fn both_sides_work_while_the_region_is_down_but_never_with_a_key_known_to_be_revoked() {
    let mut east = Service::region("east");
    let (sender, idle, gone) = (east.enrol("acme", "a1"), east.worker("idle"), east.worker("gone"));
    let running = Node::open(east.worker("running").dir()).unwrap();
    east.revoke_node(&east.worker("earlier"));
    let first = seal(&sender);
    wait_until(|| running.dir().join("group-keys.json").exists() && any_fits(&stored_keys(&running), &first));
    east.stop();
    let sealed = seal(&sender);
    assert_eq!([opens(&open(running.dir()), &sealed), opens(&idle, &sealed)], [Ok(()), Err(ErrorKind::Unavailable)]);
    assert_eq!(kind(seal_to(&sender, "other")), ErrorKind::Unavailable);

    east.start();
    let to = [parse("group:workers")];
    sender.seal(b"job", DEST, &to).unwrap();
    east.revoke_node(&gone);
    sender.refresh().unwrap();
    east.stop();
    assert!(message(sender.seal(b"job", DEST, &to)).contains("has revoked its key"));
    assert!(message(seal_to(&sender, "workers")).contains("has revoked its key"));
}

#[test]
fn a_damaged_file_of_keys_is_fetched_again_and_a_newer_one_is_left_alone() {
    let east = Service::region("east");
    let worker = east.worker("w1");
    let sealed = seal(&worker);
    for name in ["group-keys.json", "group-listings.json"] {
        let (path, round_trip) =
            (worker.dir().join(name), || open(worker.dir()).unseal(&seal_to(&worker, "workers")?, DEST, None));
        fs::write(&path, "{\"version\":2}").unwrap();
        assert_eq!(kind(round_trip()), ErrorKind::UnsupportedVersion);
        fs::write(&path, "{\"vers").unwrap();
        round_trip().unwrap();
    }
    assert!(any_fits(&stored_keys(&worker), &sealed));
}

#[test]
fn a_group_needs_a_token_or_a_policy_and_another_tenants_needs_a_share() {
    let east = Service::region("east");
    let (own, guest, stranger) = (east.enrol("acme", "a1"), east.enrol("globex", "g1"), east.enrol("hooli", "h1"));
    assert!(message(seal_to(&own, "workers")).contains("no trusted region has a key for group 'acme/workers'"));
    east.apply(&[
        "tenant = 'acme'\n[groups.workers]\n[groups.default]\n[[share]]\nwith = ['globex']\nwrite = ['/queue/x']",
    ]);
    let sealed = [seal(&own), seal_to(&guest, "acme/workers").unwrap()];
    let worker = east.worker("w1");
    assert_eq!(sealed.map(|sealed| opens(&worker, &sealed)), [Ok(()); 2]);

    assert_eq!([kind(seal_to(&own, "default")), kind(seal_to(&guest, "workers"))], [ErrorKind::Untrusted; 2]);
    assert_eq!(
        [kind(seal_to(&stranger, "acme/workers")), kind(seal_to(&stranger, "acme/none"))],
        [ErrorKind::Denied; 2]
    );
    for bad in ["", "a b", "acme/", "/workers", "_broker/workers", "a/b/c"] {
        assert_eq!(kind(seal_to(&own, bad)), ErrorKind::InvalidArgument, "{bad}");
    }
    let many: Vec<_> = (0..65).map(|number| parse(&format!("group:g{number}"))).collect();
    assert_eq!(kind(own.seal(b"job", DEST, &many)), ErrorKind::TooLarge);
}

#[test]
fn a_tenant_that_is_made_again_gets_no_key_of_the_removed_one() {
    let east = Service::region("east");
    let (old_sender, old, reader) = (east.enrol("acme", "a1"), east.worker("w1"), east.enrol("globex", "g1"));
    let backlog = seal(&old_sender);
    assert_eq!(opens(&old, &backlog), Ok(()));

    // A tenant whose nodes are all revoked is still the same tenant.
    east.revoke(&Target::Tenant(parse("acme"))).unwrap();
    let gets_old_key =
        |node: &Node| any_fits(&east.keys_for(&node.snapshot().credential, &reader, &backlog).unwrap(), &backlog);
    assert!(gets_old_key(&east.worker("w2")));

    east.remove_tenant(&parse("acme"), false).unwrap();
    east.apply(&["tenant = 'acme'"]);
    let new = east.worker("w3");
    assert!(!gets_old_key(&new));
    let sealed = seal(&new);
    assert_eq!((opens(&new, &sealed), any_fits(&stored_keys(&old), &sealed)), (Ok(()), false));
}

#[test]
fn a_member_that_enrols_again_outside_the_group_or_is_forgotten_loses_the_key() {
    let mut east =
        Service::east(|settings| (settings.leaf_ttl, settings.grace, settings.max_message_age) = (600, 0, 1));
    let (sender, mover) = (east.enrol("acme", "a1"), east.worker("w1"));
    mover.refresh().unwrap();
    assert!(any_fits(&stored_keys(&mover), &seal(&sender)));
    let again = east.path();
    fs::create_dir(&again).unwrap();
    fs::copy(mover.dir().join("key.pem"), again.join("enrol-key.pem")).unwrap();
    tenantry_node::enroll(&again, &east.token("acme", |_| {}), Some(&parse("w1"))).unwrap();
    assert!(!any_fits(&stored_keys(&mover), &seal(&sender)));

    let before = seal(&sender);
    let keys = east.keys_for(&east.worker("w3").snapshot().credential, &sender, &before).unwrap();
    east.configure(|settings| settings.leaf_ttl = 2).unwrap();
    let brief = east.worker("w2");
    assert!(any_fits(&keys, &before));
    // A region prunes once a minute, and when it starts. It then goes on from the time that its store holds.
    wait_until(|| now() > leaf(&brief).validity().not_after + 1);
    east.stop();
    east.set_prune_time(now());
    east.start();
    assert!(east.nodes().unwrap().iter().all(|node| node.identity != brief.identity()));
    assert_eq!(east.audit_log().matches("replace group key").count(), 2);
    assert!(!any_fits(&keys, &seal(&sender)));
}

#[test]
fn members_in_several_regions_open_one_message_from_a_sender_in_another() {
    let [g1, east, west] = pair("acme,globex");
    let (g2, north) = (Service::global("g2"), Service::region("north"));
    g1.admit(&g2, "acme");
    g2.admit(&north, "acme,globex");
    let (sender, outsider) = (north.enrol("acme", "a1"), north.enrol("globex", "g1"));
    east.member("globex", "w1", "workers");
    let workers = [east.worker("w1"), east.worker("w2"), west.worker("w1")];
    wait_until(|| seal_to(&sender, "workers").is_ok_and(|sealed| slots(&sender, &sealed) == 2));
    let sealed = seal(&sender);
    for worker in &workers {
        wait_until(|| worker.refresh().is_ok() && opens(worker, &sealed).is_ok());
    }
    assert_eq!(kind(seal_to(&outsider, "workers")), ErrorKind::Untrusted, "the peering does not carry globex");

    // A sender that has heard of the revocation never uses the old key, even if the new one is still on its way.
    let (to, revoked) = ([parse("group:workers")], &workers[0]);
    sender.seal(b"job", DEST, &to).unwrap();
    east.revoke_node(revoked);
    wait_until(|| sender.refresh().is_ok() && verdict(&sender, &leaf(revoked)) == Err(ErrorKind::Revoked));
    wait_until(|| sender.seal(b"job", DEST, &to).is_ok());
    let later = sender.seal(b"job", DEST, &to).unwrap();
    assert!(!any_fits(&stored_keys(revoked), &later));
    assert_eq!([opens(&workers[1], &later), opens(&workers[2], &later)], [Ok(()); 2]);

    west.leave(&parse("g1")).unwrap().unwrap();
    wait_until(|| slots(&sender, &seal(&sender)) == 1);
    east.remove_tenant(&parse("acme"), false).unwrap();
    wait_until(|| seal_to(&sender, "workers").is_err_and(|error| error.kind() == ErrorKind::Untrusted));
}

#[test]
fn a_sender_takes_only_keys_that_a_region_signed_within_its_scope() {
    let [_global, east, west] = pair("acme");
    let (sender, _) = (east.enrol("acme", "a1"), west.worker("w1"));
    wait_until(|| seal_to(&sender, "workers").is_ok());
    let file: serde_json::Value =
        serde_json::from_slice(&fs::read(sender.dir().join("group-listings.json")).unwrap()).unwrap();
    let (signed, group) = (file["listings"]["acme/workers"].as_str().unwrap(), parse("acme/workers"));
    sender.refresh().unwrap();
    let bundle = sender.snapshot().bundle.clone();
    let listing = bundle.read_listing(signed, &group, now(), 600).unwrap();
    assert_eq!(bundle.group_recipients(&listing).unwrap().keys.len(), 1);
    assert_eq!(kind(bundle.read_listing(signed, &group, now() + 700, 600)), ErrorKind::Expired);
    assert_eq!(kind(bundle.read_listing(signed, &parse("acme/other"), now(), 600)), ErrorKind::Expired);

    let stranger = SigningKey::generate().unwrap();
    let claims =
        PublishedKey { region: parse("west"), group: group.clone(), sequence: 1, key: Some(*stranger.public()) };
    let forged = GroupListing {
        published: vec![statement::sign_with_key(&claims, &stranger).unwrap().into()],
        ..listing.clone()
    };
    let relabelled = GroupListing { group: parse("acme/other"), ..listing.clone() };
    assert!([&forged, &relabelled].iter().all(|it| bundle.group_recipients(it).unwrap().keys.is_empty()));
    let unpinned = statement::sign_with_key(&listing, &stranger).unwrap();
    assert_eq!(kind(bundle.read_listing(&unpinned, &group, now(), 600)), ErrorKind::Untrusted);

    let mut narrowed: serde_json::Value = serde_json::from_slice(&bundle.to_json().unwrap()).unwrap();
    narrowed["regions"]["west"]["scope"] = "globex".into();
    let narrowed = tenantry_core::Bundle::from_json(narrowed.to_string().as_bytes()).unwrap();
    assert!(narrowed.group_recipients(&listing).unwrap().keys.is_empty());
}

#[test]
fn a_restored_region_makes_its_lost_keys_again_and_uses_none_of_them() {
    let mut east = Service::region("east");
    let (sender, first, second) = (east.enrol("acme", "a1"), east.worker("w1"), east.worker("w2"));
    let (removed, reader) = (east.member("globex", "g1", "workers"), east.enrol("hooli", "h1"));
    let (backup, of_removed) = (east.backed_up(), seal(&removed));
    let mut backlog = vec![seal(&sender)];
    for member in [&first, &second] {
        member.refresh().unwrap();
        east.revoke_node(member);
        backlog.push(seal(&sender));
    }
    let forgotten = east.worker("w3");
    forgotten.refresh().unwrap();
    east.remove_tenant(&parse("globex"), false).unwrap();
    sender.refresh().unwrap();

    east.restart_from(&backup);
    assert_eq!(kind(east.keys_for(&first.snapshot().credential, &reader, &backlog[1])), ErrorKind::Unavailable);
    east.resume(&[crate::restored_tokens::bundle(&sender)]).unwrap();
    let (new, sealed) = (east.worker("w4"), seal(&sender));
    assert!(backlog.iter().chain([&sealed]).all(|sealed| opens(&new, sealed).is_ok()));
    assert!([&first, &second, &forgotten].iter().all(|node| !any_fits(&stored_keys(node), &sealed)));
    let heir = east.member("globex", "g2", "workers").snapshot().credential.clone();
    assert!(!any_fits(&east.keys_for(&heir, &reader, &of_removed).unwrap(), &of_removed));
}

#[test]
fn other_regions_stop_sealing_to_a_key_that_a_restore_lost() {
    let [_global, mut east, west] = pair("acme");
    let (sender, kept, backup) = (west.enrol("acme", "a1"), east.worker("w1"), east.backed_up());
    east.member("acme", "b1", "billing");
    wait_until(|| seal_to(&sender, "billing").is_ok());
    let before = seal(&sender);

    east.restart_from(&backup);
    wait_until(|| seal_to(&sender, "billing").is_err_and(|error| error.kind() == ErrorKind::Untrusted));
    wait_until(|| !east.status().unwrap().recovering);
    wait_until(|| kept.refresh().is_ok() && !any_fits(&stored_keys(&kept), &before));
    wait_until(|| any_fits(&stored_keys(&kept), &seal(&sender)));
    assert_eq!(opens(&kept, &before), Ok(()));
}
