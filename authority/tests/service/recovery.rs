//! Backups, restores and damaged stores.

use std::fs;
use std::path::Path;

use tenantry_authority::{Authority, Listen, Role, Target};
use tenantry_core::ErrorKind;

use crate::mesh::pair;
use crate::restored_tokens::bundle;
use crate::{Service, kind, leaf, message, parse, verdict, wait_until};

impl Service {
    pub(crate) fn backed_up(&self) -> std::path::PathBuf {
        let file = self.path();
        self.backup(&file).unwrap();
        file
    }

    /// Loses the disk, and serves from `backup`.
    pub(crate) fn restart_from(&mut self, backup: &Path) {
        self.stop();
        self.authority = self.restored(backup);
        self.start();
    }
}

#[test]
fn a_restored_region_waits_for_its_record_and_brings_no_revoked_node_back() {
    let mut east = Service::region("east");
    let [revoked, gone, honest] = [("acme", "a1"), ("globex", "g1"), ("acme", "a2")].map(|it| east.enrol(it.0, it.1));
    let (spent, backup) = (east.token("acme", |_| {}), east.backed_up());
    east.try_enrol(&spent, "a3").unwrap();
    east.revoke_node(&revoked);
    east.revoke(&Target::Tenant(parse("globex"))).unwrap();
    honest.refresh().unwrap();
    let second = east.enrol("_broker", "new");

    east.restart_from(&backup);
    assert!(message(revoked.renew()).contains("restored"));
    assert_eq!(kind(east.try_enrol(&spent, "a4")), ErrorKind::Denied);
    honest.renew().unwrap();
    assert_eq!([kind(revoked.renew()), kind(gone.renew())], [ErrorKind::Revoked; 2]);
    assert_eq!(verdict(&east.enrol("_broker", "mq"), &leaf(&revoked)), Err(ErrorKind::Revoked));
    assert_eq!(kind(east.try_enrol(&east.token("acme", |_| {}), "a1")), ErrorKind::Revoked);

    // Enrolled after the backup: it cannot renew, yet misses no revocation, and can be revoked itself.
    east.revoke_node(&honest);
    second.refresh().unwrap();
    assert_eq!(verdict(&second, &leaf(&honest)), Err(ErrorKind::Revoked));
    assert!(message(second.renew()).contains("enroll --replace"));
    east.revoke(&Target::Uid(leaf(&second).uid().clone())).unwrap();
    assert_eq!(kind(second.refresh()), ErrorKind::Revoked);
}

#[test]
fn a_revoked_tenant_cannot_end_the_wait_by_being_first() {
    let mut east = Service::region("east");
    let [first, second, honest] = [("globex", "g1"), ("globex", "g2"), ("acme", "a1")].map(|it| east.enrol(it.0, it.1));
    let backup = east.backed_up();
    east.revoke(&Target::Tenant(parse("globex"))).unwrap();
    honest.refresh().unwrap();

    east.restart_from(&backup);
    std::thread::scope(|scope| {
        let racers = [&first, &second].map(|node| scope.spawn(|| node.renew()));
        std::thread::sleep(std::time::Duration::from_millis(300));
        honest.renew().unwrap();
        assert_eq!(racers.map(|racer| kind(racer.join().unwrap())), [ErrorKind::Revoked; 2]);
    });
}

#[test]
fn a_restored_region_gets_its_record_from_a_global_and_no_withdrawn_grant() {
    let [mut global, mut east, west] = pair("acme");
    let south = Service::region("south");
    global.admit(&south, "acme");
    wait_until(|| east.scope("south").is_some());
    let (revoked, broker, backup) = (east.enrol("acme", "a1"), west.live("_broker", "mq"), east.backed_up());
    east.revoke_node(&revoked);
    global.withdraw(Role::Region, &parse("south"), None).unwrap();
    wait_until(|| verdict(&broker, &leaf(&revoked)) == Err(ErrorKind::Revoked));

    global.stop();
    east.restart_from(&backup);
    assert_eq!((east.scope("south"), kind(revoked.renew())), (None, ErrorKind::Unavailable));
    global.start();
    wait_until(|| !east.status().unwrap().recovering);
    assert_eq!(kind(revoked.renew()), ErrorKind::Revoked);
    assert_eq!((east.scope("west").as_deref(), east.scope("south")), (Some("acme"), None));
}

#[test]
fn a_ca_that_was_distrusted_since_the_backup_stays_so() {
    let mut east = Service::region("east");
    let (node, backup) = (east.enrol("acme", "a1"), east.backed_up());
    let under_leaked_ca = leaf(&node);
    east.rotate_now().unwrap();
    node.refresh().unwrap();
    let under_lost_ca = leaf(&node);

    east.restart_from(&backup);
    east.resume(&[bundle(&node)]).unwrap();
    node.renew().unwrap();
    let fresh = east.enrol("_broker", "mq");
    let verdicts = [&under_leaked_ca, &under_lost_ca, &leaf(&node)].map(|leaf| verdict(&fresh, leaf));
    assert_eq!(verdicts, [Err(ErrorKind::Untrusted), Ok(()), Ok(())]);
}

#[test]
fn a_disk_snapshot_that_is_rolled_back_unannounced_is_mended_by_any_node() {
    let mut east = Service::on_sqlite();
    let [revoked, gone, other, honest] =
        [("acme", "a1"), ("globex", "g1"), ("acme", "a2"), ("acme", "a3")].map(|it| east.enrol(it.0, it.1));
    let token = east.token("acme", |_| {});
    east.stop();
    let snapshot = east.twin(east.dir());
    east.start();
    east.revoke_node(&revoked);
    east.revoke(&Target::Tenant(parse("globex"))).unwrap();
    honest.refresh().unwrap();
    let revoked_at = tenantry_node::now();

    east.stop();
    east.authority = Authority::open(snapshot).unwrap();
    east.start();
    wait_until(|| tenantry_node::now() > revoked_at);
    revoked.renew().unwrap();
    gone.renew().unwrap();
    east.revoke_node(&other);
    honest.refresh().unwrap();
    for node in [&revoked, &gone, &other] {
        assert_eq!((kind(node.renew()), verdict(&honest, &leaf(node))), (ErrorKind::Revoked, Err(ErrorKind::Revoked)));
    }
    assert_eq!(kind(east.try_enrol(&token, "a4")), ErrorKind::Denied);
}

#[test]
fn backup_and_restore_overwrite_nothing_and_take_nothing_damaged() {
    let (east, west) = (Service::region("east"), Service::region("west"));
    let backup = east.backed_up();
    assert!(message(west.backup(&backup)).contains("exists"));
    assert!(message(Authority::restore(west.dir(), &backup)).contains("already holds"));
    let foreign = bundle(&west.enrol("acme", "w1"));
    assert_eq!(kind(east.resume(&[foreign])), ErrorKind::Untrusted);

    let (whole, dir) = (fs::read(&backup).unwrap(), east.path());
    for damaged in [&whole[..whole.len() / 2], &[][..], b"some other file"] {
        fs::write(&backup, damaged).unwrap();
        assert!(message(Authority::restore(&dir, &backup)).contains("no whole backup"));
    }
    fs::write(&backup, whole).unwrap();
    assert_eq!(Authority::restore(&dir, &backup).unwrap().status().unwrap().key, east.status().unwrap().key);
}

#[test]
fn a_damaged_store_is_reported_and_never_reset() {
    let mut east = Service::on_sqlite();
    east.revoke_node(&east.enrol("acme", "a1"));
    east.stop();
    let file = east.dir().join("authority.db");
    let whole = fs::read(&file).unwrap();
    let zeroed = (0..whole.len() / 4096).map(|page| {
        let mut bytes = whole.clone();
        bytes[page * 4096..][..4096].fill(0);
        bytes
    });
    for (case, damaged) in [whole[..whole.len() / 2].to_vec(), Vec::new()].into_iter().chain(zeroed).enumerate() {
        if damaged != whole {
            fs::write(&file, &damaged).unwrap();
            assert!(message(east.serve(Listen::default())).contains("damaged"), "case {case}");
            assert!(fs::read(&file).unwrap() == damaged, "case {case}");
        }
    }
    let mut later = whole;
    later[63] = 4;
    fs::write(&file, later).unwrap();
    assert_eq!(kind(east.status()), ErrorKind::UnsupportedVersion);
}

#[test]
fn a_second_service_on_a_directory_is_refused_and_harms_nothing() {
    let east = Service::region("east");
    let (node, token) = (east.enrol("acme", "a1"), east.token("acme", |_| {}));
    east.try_enrol(&token, "a2").unwrap();
    east.revoke_node(&node);
    let elsewhere = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(message(east.serve(elsewhere.into())).contains("already serves"));
    assert_eq!([kind(node.renew()), kind(east.try_enrol(&token, "a3"))], [ErrorKind::Revoked, ErrorKind::Denied]);
}

#[test]
fn rotating_now_after_a_restore_distrusts_the_cas_that_it_lost_too() {
    let mut east = Service::region("east");
    let backup = east.backed_up();
    east.rotate_now().unwrap();
    let newcomer = east.enrol("acme", "a1");
    east.restart_from(&backup);
    east.revoke(&Target::Uid(tenantry_core::Uid::random().unwrap())).unwrap();
    east.rotate_now().unwrap();
    east.resume(&[bundle(&newcomer)]).unwrap();
    assert_eq!(verdict(&east.enrol("_broker", "mq"), &leaf(&newcomer)), Err(ErrorKind::Untrusted));
}
