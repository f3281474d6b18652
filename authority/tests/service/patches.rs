//! Records on their way to nodes as changes.

use tenantry_core::record::{Record, Revocations};
use tenantry_core::{Bundle, Uid, statement};
use tenantry_node::wire::{Poll, Position};

use super::*;

/// The reply to a poll from the node's present bundle.
fn update(node: &Node, patches: bool) -> String {
    let snapshot = node.snapshot();
    let poll = Poll::new(now(), 0, Position { since: snapshot.bundle.cursor(), patches, ..Position::default() });
    node.client().unwrap().post("/v1/bundle", &statement::sign(&poll, &snapshot.credential).unwrap(), 0).unwrap()
}

impl Service {
    /// Makes the record list 10,000 more nodes.
    fn list_many(&self) {
        let nodes = (0..10_000).map(|_| (Uid::random().unwrap(), now() + 86_400)).collect();
        self.resume(&[self.forge(|record| record.revoked = Revocations { nodes, ..Revocations::default() })]).unwrap();
    }

    /// A bundle with a record that the region's key has signed behind its back.
    pub(crate) fn forge(&self, edit: impl FnOnce(&mut Record)) -> Bundle {
        let store = rusqlite::Connection::open(self.backed_up()).unwrap();
        let pem: String =
            store.query_row("SELECT value ->> 'key' FROM meta WHERE name = 'state'", [], |it| it.get(0)).unwrap();
        let key = tenantry_core::SigningKey::from_pem(pem.as_bytes()).unwrap();
        let name = self.status().unwrap().name;
        let mut record = Record::new(name.clone(), tenantry_node::now_millis(), Vec::new(), Revocations::default(), 1);
        edit(&mut record);
        let signed = record.sign(&key).unwrap();
        let entry =
            tenantry_core::bundle::RegionUpdate::new(name.clone(), key.public().fingerprint(), None, Some(signed));
        let update = tenantry_core::bundle::Update { since: 0, cursor: 1, regions: vec![entry], policies: None };
        let bundle = Bundle::new(name, key.public().fingerprint())
            .apply(&statement::sign_with_key(&update, &key).unwrap(), now());
        bundle.unwrap().0
    }
}

#[test]
fn one_revocation_among_ten_thousand_takes_under_two_kilobytes_in_every_region() {
    let [_global, mut east, west] = crate::mesh::pair("acme");
    east.list_many();
    let (victims, watcher) = (["a1", "a2", "a3"].map(|it| east.enrol("acme", it)), west.live("_broker", "watcher"));
    east.revoke_node(&victims[0]);
    wait_until(|| verdict(&watcher, &leaf(&victims[0])) == Err(ErrorKind::Revoked));
    let brokers = [&east, &west].map(|region| region.enrol("_broker", "mq"));

    east.revoke_node(&victims[1]);
    wait_until(|| verdict(&watcher, &leaf(&victims[1])) == Err(ErrorKind::Revoked));
    east.stop();
    east.start();
    for broker in &brokers {
        let [changes, whole] = [true, false].map(|patches| update(broker, patches));
        assert!(changes.len() < 2000 && whole.len() > 800_000, "{} and {} bytes", changes.len(), whole.len());
        // This compares the own region's record as it was signed, too.
        let [patched, replaced] = [changes, whole].map(|it| broker.snapshot().bundle.apply(&it, now()).unwrap().0);
        assert!(patched == replaced);
    }

    east.revoke_node(&victims[2]);
    assert!(update(&brokers[0], true).len() < 2000);
    brokers[0].refresh().unwrap();
    assert!(victims.iter().all(|victim| verdict(&brokers[0], &leaf(victim)) == Err(ErrorKind::Revoked)));
}

#[test]
fn a_node_whose_record_does_not_fit_the_changes_asks_for_all_of_it() {
    let east = Service::region("east");
    let (victim, broker) = (east.enrol("acme", "a1"), east.enrol("_broker", "mq"));
    let file = broker.dir().join("bundle.json");
    let mut stored: serde_json::Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    stored["own_record"].take();
    fs::write(&file, stored.to_string()).unwrap();
    east.revoke_node(&victim);

    let broker = open(broker.dir());
    assert!(message(broker.snapshot().bundle.apply(&update(&broker, true), now())).contains("whole record"));
    broker.refresh().unwrap();
    assert_eq!(verdict(&broker, &leaf(&victim)), Err(ErrorKind::Revoked));
}
