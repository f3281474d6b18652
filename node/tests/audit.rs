//! The audit log under floods.

use std::fs;
use std::path::Path;

use tenantry_node::audit::{Audit, Event, Kind, Line};

fn lines(path: &Path) -> Vec<Line> {
    let text: String = Audit::files(path).iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn denial(identity: &str, destination: impl std::fmt::Display) -> Event {
    Event::new(Kind::Denied).identity(identity).destination(destination)
}

#[test]
fn one_tenants_flood_is_counted_and_hides_no_other_tenant() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("audit.jsonl");
    let audit = Audit::open(&path).unwrap();
    for n in 0..20_000 {
        audit.record(denial("acme|east|a1", n / 2));
    }
    assert!(audit.record(denial("globex|east|g1", "x")));
    drop(audit);
    let lines = lines(&path);
    assert!(lines.len() < 5000 && lines.iter().any(|line| line.event.event == Kind::Suppressed));
    assert_eq!(lines.iter().map(|line| line.count.unwrap_or(1)).sum::<u64>(), 20_001);
}

#[test]
fn writers_that_share_a_log_keep_it_within_its_limit_and_its_lines_whole() {
    let dir = tempfile::tempdir().unwrap();
    let (path, limit) = (dir.path().join("audit.jsonl"), 256 << 10);
    let long = "é\n\"".repeat(2000);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let audit = Audit::with_limit(&path, limit).unwrap();
                (0..400).for_each(|_| assert!(audit.record(Event::new(Kind::Renewed).reason(&long))));
            });
        }
    });
    let used: u64 = fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    // Each of the four files may take one line from each of the other two writers after it was measured.
    assert!((limit / 2..limit + 8 * 2000).contains(&used), "{used}");
    assert!(lines(&path).iter().all(|line| long.starts_with(line.event.reason.as_ref().unwrap())));
}
