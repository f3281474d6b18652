//! The audit log in a process that has run out of descriptors. This file has one test, which starves its process.

use std::fs::{self, File};

use tenantry_node::audit::{Audit, Event, Kind, Line};

fn limit_descriptors(most: libc::rlim_t) {
    // SAFETY: the pointer is to a whole `rlimit` that lives through the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: most, rlim_max: 64 }) }, 0);
}

#[test]
fn no_event_is_lost_while_no_file_can_be_opened() {
    let dir = tempfile::tempdir().unwrap();
    let (path, rotated) = (dir.path().join("audit.jsonl"), dir.path().join("audit.jsonl.1"));
    let audit = Audit::open(&path).unwrap();
    let record = |number: u32| assert!(audit.record(Event::new(Kind::Denied).reason(number)));
    let size = || fs::metadata(&path).map_or(0, |file| file.len());

    limit_descriptors(64);
    let others: Vec<_> = std::iter::from_fn(|| File::open(&path).ok()).collect();
    record(0);
    assert!(size() > 0, "the open file takes the line");
    fs::rename(&path, &rotated).unwrap();
    record(1);
    assert!(size() > 0, "the old file's descriptor serves for the new one");

    limit_descriptors(0);
    fs::rename(&rotated, dir.path().join("audit.jsonl.2")).unwrap();
    fs::rename(&path, &rotated).unwrap();
    (2..5).for_each(record);
    assert_eq!(size(), 0);
    limit_descriptors(64);
    drop(others);
    audit.flush();

    let text: String = Audit::files(&path).iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let reasons = text.lines().map(|line| serde_json::from_str::<Line>(line).unwrap().event.reason.unwrap());
    assert_eq!(reasons.collect::<Vec<_>>(), ["0", "1", "2", "3", "4"]);
}
