//! The identity directory under sharing, crashes and damage.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use tenantry_core::{ErrorKind, SigningKey};
use tenantry_node::{Node, Options};

use crate::{Service, copy, kind, leaf, message, open, parse, verdict, wait_until};

#[test]
fn secrets_are_for_the_owner_alone() {
    let east = Service::on_sqlite();
    let (node, backup) = (east.enrol("acme", "a1"), east.path());
    node.rekey().unwrap();
    east.backup(&backup).unwrap();
    let ours = ["key.pem", "retired-keys.json"].map(|file| node.dir().join(file));
    for path in
        ours.into_iter().chain(["authority.db", "authority.db-wal"].map(|it| east.dir().join(it))).chain([backup])
    {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600, "{path:?}");
    }
}

#[test]
fn a_node_enrols_on_first_start_and_never_reads_the_token_again() {
    let east = Service::region("east");
    let (dir, file) = (east.path(), east.path());
    assert!(message(Node::open(&dir)).contains("tenantry enroll"));
    fs::write(&file, east.token("acme", |_| {})).unwrap();
    let options = Options { token_file: Some(file.clone()), agent: Some(parse("a1")), no_refresh: true };
    let first = leaf(&Node::open_with(&dir, options.clone()).unwrap());
    fs::remove_file(file).unwrap();
    assert_eq!(leaf(&Node::open_with(&dir, options).unwrap()), first);
}

#[test]
fn the_last_good_pair_serves_through_a_half_done_swap() {
    let east = Service::region("east");
    let node = east.live("acme", "a1");
    let (old, next) = (leaf(&node), open(&east.twin(node.dir())));
    wait_until(|| node.health().is_ok());
    next.rekey().unwrap();

    fs::copy(next.dir().join("key.pem"), node.dir().join("key.pem")).unwrap();
    wait_until(|| node.health().is_err_and(|error| error.to_string().contains("not a pair")));
    assert_eq!(node.snapshot().credential.key().public(), old.key());
    fs::copy(next.dir().join("cert.pem"), node.dir().join("cert.pem")).unwrap();
    wait_until(|| leaf(&node) == leaf(&next) && node.health().is_ok());
}

#[test]
fn a_crash_between_the_certificate_and_its_key_is_mended() {
    let east = Service::region("east");
    let node = east.enrol("acme", "a1");
    let crashed = east.twin(node.dir());
    node.rekey().unwrap();
    fs::copy(node.dir().join("key.pem"), crashed.join("next-key.pem")).unwrap();
    fs::copy(node.dir().join("cert.pem"), crashed.join("cert.pem")).unwrap();
    open(&crashed).refresh().unwrap();
    assert_eq!(SigningKey::from_pem(&fs::read(crashed.join("key.pem")).unwrap()).unwrap().public(), leaf(&node).key());
}

#[test]
fn sharers_of_a_directory_rekey_at_once_and_readers_always_get_a_pair() {
    let east = Service::region("east");
    let watcher = east.live("acme", "a1");
    std::thread::scope(|scope| {
        let writers = [(); 3].map(|()| scope.spawn(|| (0..4).for_each(|_| open(watcher.dir()).rekey().unwrap())));
        while writers.iter().any(|writer| !writer.is_finished()) {
            open(watcher.dir());
        }
    });
    wait_until(|| leaf(&watcher) == leaf(&open(watcher.dir())));
    assert_eq!(open(watcher.dir()).snapshot().retired_keys.len(), 12);
    watcher.renew().unwrap();
}

#[test]
fn a_mounted_secret_is_only_watched_and_both_of_two_swaps_load() {
    let east = Service::region("east");
    let (source, mount) = (east.enrol("acme", "a1"), east.path());
    let swap = |version: &str| {
        copy(source.dir(), &mount.join(version));
        symlink(version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    swap("..v1");
    for file in ["key.pem", "cert.pem", "ca.pem", "node.json", "bundle.json"] {
        symlink(format!("..data/{file}"), mount.join(file)).unwrap();
    }
    let watcher = Node::open(&mount).unwrap();
    for version in ["..v2", "..v3"] {
        let other = east.enrol("acme", &version[2..]);
        east.revoke_node(&other);
        source.rekey().unwrap();
        swap(version);
        wait_until(|| leaf(&watcher) == leaf(&source) && verdict(&watcher, &leaf(&other)) == Err(ErrorKind::Revoked));
    }
    assert!(message(watcher.renew()).contains("read-only"));
}

#[test]
fn a_damaged_file_is_named_and_left_as_it_is() {
    let east = Service::region("east");
    let node = east.enrol("acme", "a1");
    node.rekey().unwrap();
    for file in ["key.pem", "cert.pem", "node.json", "bundle.json", "retired-keys.json"] {
        let whole = fs::read(node.dir().join(file)).unwrap();
        for damaged in [&whole[..whole.len() / 2], &[][..], &[0; 4096][..]] {
            let dir = east.twin(node.dir());
            fs::write(dir.join(file), damaged).unwrap();
            assert!(message(Node::open(&dir)).contains(file), "{file}");
            assert_eq!(fs::read(dir.join(file)).unwrap(), damaged);
        }
    }
}

#[test]
fn a_deleted_bundle_trusts_nobody_until_it_is_fetched_again() {
    let east = Service::region("east");
    let dir = east.enrol("acme", "a1").dir().to_owned();
    fs::remove_file(dir.join("bundle.json")).unwrap();
    let node = open(&dir);
    assert_eq!(verdict(&node, &leaf(&node)), Err(ErrorKind::Untrusted));
    node.refresh().unwrap();

    fs::write(dir.join("node.json"), r#"{"version": 2}"#).unwrap();
    assert_eq!(kind(Node::open(&dir)), ErrorKind::UnsupportedVersion);
}
