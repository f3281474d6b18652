//! The policy file: what is read, what is refused, and how it prints.

use tenantry_core::ErrorKind;
use tenantry_core::policy::{MAX_GROUPS, MAX_POLICY_FILE, MAX_RULES, MAX_SHARES, Quota};

use super::*;

const ACME: &str = r#"tenant = "acme"
inboxes = false

[limits]
connections = 500
bytes = "2 GiB"
rate = "unlimited"

[groups.default]
read = ["/topic/>"]

[groups.sensors]
read = ["/queue/commands.{agent}", "/topic/T.globex.say \"hi\"\\"]
write = ["/topic/readings.{agent}.>"]

[[share]]
with = ["globex", "initech"]
read = ["/topic/prices.>"]

[[share]]
with = "*"
write = ["/queue/requests"]
"#;

fn parse(text: &str) -> PolicyFile {
    PolicyFile::parse(text.as_bytes()).unwrap()
}

#[test]
fn a_file_prints_as_it_was_written_and_survives_being_signed() {
    let file = parse(ACME);
    assert_eq!(file.to_string(), ACME);
    let record = record("east", ACME);
    assert_eq!(serde_json::from_str::<PolicyRecord>(&serde_json::to_string(&record).unwrap()).unwrap(), record);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let defaults = ACME.replace("inboxes", "names = 'qualified' # a comment\ntickets = false\ninboxes");
    let crlf = ACME.replace('\n', "\r\n");
    for saved in [format!("\u{feff}{crlf}"), crlf, format!("\n\n# Acme\n{}", ACME.trim_end()), defaults] {
        assert_eq!(parse(&saved), parse(ACME), "{saved}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{ACME}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(PolicyFile::parse(&utf16).unwrap_err().to_string(), "line 1: the file is not UTF-8; save it as UTF-8");
}

#[test]
fn sizes_are_exact() {
    for (size, bytes) in [
        ("\"2 GiB\"", 2 << 30),
        ("\"2gib\"", 2 << 30),
        ("\"1.5 MB\"", 1_500_000),
        ("\"64KB\"", 64_000),
        ("\"17\"", 17),
        ("1_000_001", 1_000_001),
        ("0x10", 16),
    ] {
        let file = parse(&format!("tenant = '*'\n[limits]\nbytes = {size}"));
        assert_eq!(file.rules.limits()[&Quota::Bytes], Some(bytes), "{size}");
        assert_eq!(parse(&file.to_string()), file);
    }
}

#[test]
fn a_mistake_is_refused_with_its_line_and_the_remedy() {
    for (lines, remedy) in [
        ("inbox = false", "unknown key 'inbox'; did you mean 'inboxes'?"),
        ("inboxes = 'no'", "write inboxes = true or inboxes = false"),
        ("names = 'bare'", "write names = \"plain\" or names = \"qualified\""),
        ("tickets = 1", "write tickets = true or tickets = false"),
        ("tenant = 'again'", "duplicate key"),
        ("[limits", "this is not TOML"),
        ("[group.a]", "did you mean 'groups'?"),
        ("[share]", "[[share]], in double brackets"),
        ("[limits]\nconections = 1", "in [limits]; did you mean 'connections'?"),
        ("[limits]\ninboxes = false", "move it above the first [section]"),
        ("[limits]\nbytes = '2 GiBs'", "is not a size; give one such as \"2 GiB\""),
        ("[limits]\nbytes = '-1 MB'", "is not a size"),
        ("[limits]\nbytes = '99999999999 TiB'", "is not a size"),
        ("[limits]\nrate = 0", "a whole number from 1"),
        ("[limits]\nrate = 1.5", "a whole number from 1"),
        ("[limits]\nrate = '5 kB'", "a whole number from 1"),
        ("[groups.'a b']", "is not a group name"),
        ("[groups]\nread = ['/queue/a']", "[groups.NAME], with read and write below it"),
        ("[groups.a]\nreads = []", "in [groups.a]; did you mean 'read'?"),
        ("[groups.a]\nread = '/queue/a'", "give a list in brackets"),
        ("[groups.a]\nread = [\n'/queue/a',\n'orders']", "start it with /queue/ or /topic/"),
        ("[groups.a]\nread = ['/queue/a.>.b']", "'>' only as the last one"),
        ("[groups.a]\nread = ['/queue/a*']", "'*' only as a whole segment"),
        ("[groups.a]\nread = ['/queue/']", "non-empty segments"),
        ("[groups.a]\nread = ['/queue/a,b']", "a string of its own"),
        ("[groups.a]\nread = ['/temp-queue/a']", "leave it out"),
        ("[groups.a]\nread = ['/topic/prices/#']", "write '.', '*' and '>'"),
        ("[groups.a]\nread = ['/topic/prices.+.gold']", "write '.', '*' and '>'"),
        ("[groups.a]\nread = ['/queue/a.${agent}']", "with no '$'"),
        ("[groups.a]\nread = ['/queue/{tenant}']", "the only placeholders"),
        ("[groups.a]\nread = ['/queue/{region}-{agent}']", "fill one segment alike"),
        ("[groups.a]\nread = ['/queue/T.{agent}.x']", "give a tenant or '*'"),
        ("[[share]]", "names no guest"),
        ("[[share]]\nwith = 'globex'", "give a list in brackets"),
        ("[[share]]\nwith = []", "names no guest"),
        ("[[share]]\nwith = ['globex', '*']", "it stands alone"),
        ("[[share]]\nwith = ['acme']", "cannot be its own guest"),
        ("[[share]]\nwith = ['_broker']", "is not a tenant"),
        ("[[share]]\nwith = '*'\nread = ['/topic/T.globex.x']", "is another tenant's name"),
        ("[[share]]\nwith = '*'\nread = ['/topic/T.*.x']", "is another tenant's name"),
        ("[[share]]\nwith = '*'\nread = ['/queue/x.DLQ']", "names dead letters"),
        ("[[share]]\nwith = '*'\nread = ['/queue/x.{agent}']", "a share of its own"),
    ] {
        let file = format!("\u{feff}tenant = 'acme'\r\n{lines}");
        let error = PolicyFile::parse(file.as_bytes()).unwrap_err().to_string();
        let line = format!("line {}: ", file.lines().count());
        assert!(error.starts_with(&line) && error.contains(remedy), "{lines}: {error}");
    }
    for (file, remedy) in [
        ("", "names no tenant"),
        ("tenant = 'a.b'", "is not a tenant name"),
        ("tenant = '*'\n[[share]]\nwith = '*'\nread = ['/topic/a']", "move this share to that tenant's file"),
    ] {
        assert!(PolicyFile::parse(file.as_bytes()).unwrap_err().to_string().contains(remedy), "{file}");
    }
}

#[test]
fn each_stated_limit_is_reached_and_not_passed() {
    let groups = |count| (0..count).map(|n| format!("[groups.g{n}]\n")).collect();
    let shares = |count| "[[share]]\nwith = '*'\nread = ['/topic/a']\n".repeat(count);
    let rules = |count| format!("[groups.g]\nread = [{}]", "'/topic/a',".repeat(count));
    let bytes = |count: usize| "#".repeat(count - "tenant = 'a'\n".len());
    let cases: [(&dyn Fn(usize) -> String, usize); 4] =
        [(&groups, MAX_GROUPS), (&shares, MAX_SHARES), (&rules, MAX_RULES), (&bytes, MAX_POLICY_FILE)];
    for (body, limit) in cases {
        let read = |count| PolicyFile::parse(format!("tenant = 'a'\n{}", body(count)).as_bytes());
        read(limit).unwrap();
        let error = read(limit + 1).unwrap_err();
        assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains(&limit.to_string()), "{error}");
    }
    assert!(PolicyFile::parse(format!("tenant = {}", "[".repeat(500_000)).as_bytes()).is_err());
}

#[test]
fn the_difference_lists_what_ends_and_what_begins() {
    let old = parse(ACME).rules;
    let new = ACME.replace("500", "600").replace("/topic/>", "/topic/news").replace("inboxes = false", "");
    assert_eq!(old.difference_from(&old), [""; 0]);
    assert_eq!(
        parse(&new).rules.difference_from(&old),
        [
            "- group default: read /topic/>",
            "- inboxes = false",
            "- limit connections = 500",
            "+ group default: read /topic/news",
            "+ limit connections = 600",
        ]
    );
    let without = |guest: &str| old.without_guest(&guest.parse().unwrap());
    assert_eq!(without("other"), old);
    assert_eq!(without("globex").shares()[0].with.to_string(), "initech");
    assert_eq!(without("globex").without_guest(&"initech".parse().unwrap()).shares(), &old.shares()[1..]);
}

#[test]
fn a_damaged_file_is_refused_or_prints_as_what_was_read() {
    let (mut random, mut read) = (fastrand::Rng::with_seed(14), 0);
    for _ in 0..3000 {
        let mut bytes = ACME.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, byte) = (random.usize(..bytes.len()), random.choice(b"\"'\\.*>{}[]=#, \nT9\xff").unwrap());
            bytes.splice(at..at + random.usize(..2), [*byte]);
        }
        match PolicyFile::parse(&bytes) {
            Ok(file) => {
                assert_eq!(parse(&file.to_string()), file);
                read += 1;
            }
            Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
        }
    }
    assert!(read > 100, "only {read} were read");
}
