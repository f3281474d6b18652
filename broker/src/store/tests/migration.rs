//! The stores that the last release wrote open whole, however often their migration is interrupted.

use std::process::Command;

use super::disk::Failure;
use super::*;
use crate::store::admin::{backup_on, check_on, repair_on};
use crate::store::disk::Disk;
use crate::store::error::Fault;

fn unpack(name: &str, seed: u64) -> SimulatedDisk {
    let (directory, disk) = (tempfile::tempdir().unwrap(), SimulatedDisk::new(seed));
    let archive = format!("{}/../tests/broker/{name}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    assert!(Command::new("tar").args(["-xzf", &archive, "-C"]).arg(directory.path()).status().unwrap().success());
    for entry in directory.path().read_dir().unwrap().map(Result::unwrap) {
        disk.write(entry.file_name().to_str().unwrap(), &std::fs::read(entry.path()).unwrap()).unwrap();
    }
    disk.sync().unwrap();
    disk
}

fn bodies(disk: &SimulatedDisk) -> Vec<String> {
    let messages = contents(&mut open(disk)).unwrap().into_values().flat_map(BTreeMap::into_values);
    messages.map(|message| String::from_utf8_lossy(&message.body).into()).collect()
}

const CRASHED: [&str; 4] = ["committed", "one", "precious", "three"];

#[test]
fn a_migration_or_a_first_start_can_be_interrupted_at_any_step() {
    let stores = [(unpack("store-v1", 1), 3), (unpack("store-v2", 2), 4), (SimulatedDisk::new(3), 0)];
    for (old, count) in stores {
        let expected = contents(&mut open(&old.duplicate())).unwrap();
        assert_eq!(expected.values().map(BTreeMap::len).sum::<usize>(), count);
        for step in 0.. {
            let mut is_done = false;
            for failure in [Failure::Crash, Failure::Full] {
                let disk = old.duplicate();
                disk.state().rng.seed(step);
                for step in [step, step * 7 % 30] {
                    disk.state().planned = Some((step, failure));
                    drop(Store::open_on(disk.shared(), SEGMENT));
                    is_done |= disk.state().happened.is_none() && step > 30;
                    disk.restart(true);
                }
                assert_eq!(contents(&mut open(&disk)).unwrap(), expected, "{step} {failure:?}");
                assert!(!disk.files().contains_key("recent"));
            }
            if is_done {
                break;
            }
        }
    }
}

#[test]
fn a_migration_that_does_not_fit_leaves_the_old_store_as_it_was() {
    let disk = unpack("store-v2", 1);
    let (before, used) = (disk.files(), disk.state().used());
    disk.state().capacity = Some(used + 400);
    assert!(matches!(Store::open_on(disk.shared(), SEGMENT), Err(Fault::Io(_))));
    assert!(before.iter().all(|(name, bytes)| disk.files()[name] == *bytes) && disk.count("precious") == 1);
    let copy = SimulatedDisk::new(1);
    assert_eq!(backup_on(&disk, copy.shared(), SEGMENT).unwrap().messages, 4);
    assert_eq!(bodies(&copy), CRASHED);
}

#[test]
fn damage_to_the_old_files_is_refused_and_a_repair_keeps_the_other_changes() {
    let disk = unpack("store-v2", 1);
    disk.flip("precious");
    let before = disk.files();
    assert!(matches!(Store::open_on(disk.shared(), SEGMENT), Err(Fault::Damaged(_))));
    assert!(check_on(&disk).unwrap().damage[0].file == "recent" && disk.files() == before);
    repair_on(disk.shared(), SEGMENT).unwrap();
    assert_eq!(bodies(&disk), ["committed", "one", "three"]);

    let disk = unpack("store-v1", 1);
    disk.flip("urgent");
    assert!(matches!(Store::open_on(disk.shared(), SEGMENT), Err(Fault::Ruined(_))));
    assert!(check_on(&disk).unwrap().damage[0].file == "broker.redb");
}

#[test]
fn an_old_database_that_is_put_beside_a_new_store_is_refused() {
    let disk = unpack("store-v1", 1);
    let old = disk.files()["broker.redb"].clone();
    drop(open(&disk));
    disk.change("broker.redb", |bytes| *bytes = old);
    assert!(matches!(Store::open_on(disk.shared(), SEGMENT), Err(Fault::TwoStores)));
}
