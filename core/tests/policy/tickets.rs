use serde_json::{Value, json};
use tenantry_core::message::Sender;
use tenantry_core::policy::{AdvisorySubject, Creator, Holder, Inspection, LinkName};
use tenantry_core::ticket::{MAX_TICKET, PREFIX, Terms};
use tenantry_core::{Credential, ErrorKind, KeySigner, Result, text};

use super::*;

const ACME: &str = r#"tenant = "acme"
tickets = true
[groups.backend]
read = ["/topic/chat.>", "/topic/user.{holder}", "/queue/commands.{agent}"]
write = ["/topic/chat.>", "/queue/{region}_{agent}"]
[groups.viewers]
read = ["/topic/chat.lobby", "/topic/user.{holder}", "/queue/commands.{agent}"]
[groups.admins]
read = ["/topic/>", "/queue/>"]
write = ["/topic/>", "/queue/{holder}"]
"#;

struct Signer {
    leaf: Leaf,
    key: Arc<SigningKey>,
}

impl Signer {
    fn new(mesh: &Mesh, identity: &str) -> Self {
        let key = Arc::new(SigningKey::generate().unwrap());
        Self { leaf: mesh.leaf_for(identity, &key), key }
    }

    fn ticket_at(&self, holder: &str, groups: &[&str], lifetime: u64, now: u64) -> Result<String> {
        let sender = Sender::new(Credential::new(self.leaf.clone(), self.key.clone())?)?;
        sender.ticket(&Terms::new(Some(holder), groups, lifetime)?, now)
    }

    fn admit(&self, policy: &TenantPolicy, holder: &str, groups: &[&str]) -> Result<Principal> {
        policy.admit_ticket(&self.ticket_at(holder, groups, 300, NOW)?, true, NOW)
    }

    /// A ticket as a JOSE library would make it, with these claims in place of the usual ones.
    fn forge(&self, typ: &str, changes: Value) -> String {
        let mut claims = json!({"aud": "acme", "sub": "alice", "iat": NOW, "exp": NOW + 300});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let header = json!({"alg": "ES256", "typ": typ, "x5c": [self.leaf]});
        let signed = format!("{}.{}", text::encode(header.to_string()), text::encode(claims.to_string()));
        format!("{PREFIX}{signed}.{}", text::encode(self.key.sign(signed.as_bytes()).unwrap().0))
    }
}

fn refusal<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[test]
fn both_the_policy_and_the_listener_must_take_tickets() {
    let mesh = Mesh::new();
    let ticket = Signer::new(&mesh, "acme|east|web").ticket_at("alice", &[], 300, NOW).unwrap();
    let on = mesh.governed(&[ACME]);
    let who = on.admit_ticket(&ticket, true, NOW).unwrap();
    assert_eq!((who.to_string().as_str(), who.role()), ("acme|east|web~alice", Role::Tenant));
    assert!(who.to_string().parse::<Identity>().is_err());
    assert_eq!(refusal(on.admit_ticket(&ticket, false, NOW)), Some(ErrorKind::Denied));
    for files in [&[][..], &["tenant = 'acme'"], &["tenant = 'globex'\ntickets = true"]] {
        assert_eq!(refusal(mesh.governed(files).admit_ticket(&ticket, true, NOW)), Some(ErrorKind::Denied));
    }
    assert_eq!(refusal(mesh.governed(&["tenant = '*'\ntickets = true"]).admit_ticket(&ticket, true, NOW)), None);
}

#[test]
fn each_claim_is_checked() {
    let mesh = Mesh::new();
    let (policy, web) = (mesh.governed(&[ACME, "tenant = '*'\ntickets = true"]), Signer::new(&mesh, "acme|east|web"));
    for (changes, expected) in [
        (json!({}), None),
        (json!({"exp": NOW + 3600}), None),
        (json!({"iat": NOW - 1, "exp": NOW + 3600}), Some(ErrorKind::InvalidArgument)),
        (json!({"exp": u64::MAX}), Some(ErrorKind::InvalidArgument)),
        (json!({"iat": NOW - 300, "exp": NOW}), Some(ErrorKind::Expired)),
        (json!({"iat": NOW + 61}), Some(ErrorKind::Clock)),
        (json!({"aud": "globex"}), Some(ErrorKind::OutOfScope)),
        (json!({"sub": "a|b"}), Some(ErrorKind::Malformed)),
        (json!({"sub": "a~b"}), Some(ErrorKind::Malformed)),
        (json!({"sub": "*"}), Some(ErrorKind::Malformed)),
        (json!({"groups": ["undefined"]}), Some(ErrorKind::Denied)),
        (json!({"only_from": "192.0.2.1"}), Some(ErrorKind::Malformed)),
    ] {
        let ticket = web.forge("tenantry-ticket", changes.clone());
        assert_eq!(refusal(policy.admit_ticket(&ticket, true, NOW)), expected, "{changes}");
    }
    let stranger = Signer::new(&Mesh::new(), "acme|east|web");
    let [superuser, broker] = ["cresco-system|east|root", "_broker|east|mq"].map(|it| Signer::new(&mesh, it));
    for (ticket, expected) in [
        (web.forge("tenantry-login", json!({})), ErrorKind::Malformed),
        (stranger.forge("tenantry-ticket", json!({})), ErrorKind::Untrusted),
        (superuser.forge("tenantry-ticket", json!({"aud": "cresco-system"})), ErrorKind::WrongPurpose),
        (broker.forge("tenantry-ticket", json!({"aud": "_broker"})), ErrorKind::WrongPurpose),
        (format!("{PREFIX}{}", "a".repeat(MAX_TICKET)), ErrorKind::TooLarge),
    ] {
        assert_eq!(refusal(policy.admit_ticket(&ticket, true, NOW)), Some(expected));
    }
    for lifetime in [0, 3601] {
        assert_eq!(refusal(web.ticket_at("alice", &[], lifetime, NOW)), Some(ErrorKind::InvalidArgument));
    }
}

#[test]
fn no_altered_ticket_is_admitted_or_repeated_in_its_refusal() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    let ticket = Signer::new(&mesh, "acme|east|web").ticket_at("alice", &["viewers"], 300, NOW).unwrap();
    let mut random = fastrand::Rng::with_seed(15);
    for _ in 0..2000 {
        let (mut altered, at) = (ticket.clone(), random.usize(..ticket.len()));
        let piece = ["A", "z", "9", "-", ".", "=", "\0", "é", PREFIX][random.usize(..9)];
        match random.u8(..4) {
            0 => altered.truncate(at),
            1 => altered.insert_str(at, piece),
            2 => altered.replace_range(at..=at, piece),
            _ => altered.replace_range(at..random.usize(at..ticket.len()), ""),
        }
        match policy.admit_ticket(&altered, true, NOW) {
            Ok(_) => assert_eq!(altered, ticket),
            Err(why) => {
                let why = why.to_string();
                assert!(why.split(' ').all(|word| word.len() < 16), "{why}");
            }
        }
    }
    assert!(policy.admit_ticket(&format!(" {ticket}\r\n"), true, NOW).is_ok());
}

#[test]
fn a_connection_ends_with_its_ticket_its_signer_or_its_tenant() {
    let mesh = Mesh::new();
    let (policy, web) = (mesh.governed(&[ACME]), Signer::new(&mesh, "acme|east|web"));
    let who = web.admit(&policy, "alice", &[]).unwrap();
    assert_eq!(who.not_after(), Some(NOW + 300));
    assert_eq!(refusal(policy.recheck(&who, NOW + 299)), None);
    assert_eq!(refusal(policy.recheck(&who, NOW + 300)), Some(ErrorKind::Expired));

    let revoked = mesh.change(&super::policy(&[], mesh.bundle("*", &[&web.leaf])), &[record("east", ACME)]);
    let next = |record| mesh.change(&policy, &[PolicyRecord { sequence: 9, ..record }]);
    let suspended = next(PolicyRecord { suspended: true, ..record("east", ACME) });
    for (changed, expected) in [
        (revoked, ErrorKind::Revoked),
        (suspended, ErrorKind::Denied),
        (next(record("east", "tenant = 'acme'")), ErrorKind::Denied),
    ] {
        assert_eq!(refusal(changed.recheck(&who, NOW)), Some(expected));
        assert_eq!(refusal(web.admit(&changed, "alice", &[])), Some(expected));
    }
}

#[test]
fn no_ticket_outlasts_its_signers_leaf() {
    let mesh = Mesh::new();
    let (policy, web, end) = (mesh.governed(&[ACME]), Signer::new(&mesh, "acme|east|web"), NOW + LIFETIME);
    let made = web.ticket_at("alice", &[], 3600, end - 10).unwrap();
    for ticket in [made, web.forge("tenantry-ticket", json!({"iat": end - 10, "exp": end + 600}))] {
        let who = policy.admit_ticket(&ticket, true, end - 1).unwrap();
        assert_eq!((who.not_after(), refusal(policy.recheck(&who, end))), (Some(end), Some(ErrorKind::Expired)));
        assert_eq!(refusal(policy.admit_ticket(&ticket, true, end + 1)), Some(ErrorKind::Expired));
    }
    assert_eq!(refusal(web.ticket_at("alice", &[], 300, end)), Some(ErrorKind::Expired));
}

#[test]
fn a_ticket_names_only_groups_that_lie_within_its_signers_rights() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    let by_default = mesh.governed(&[&format!("{ACME}[groups.default]\nread = ['/topic/chat.>']")]);
    for (policy, signer, group, is_admitted) in [
        (&policy, "acme|east|web", "admins", true),
        (&by_default, "acme|east|web", "admins", false),
        (&by_default, "acme|east|web", "default", true),
        (&policy, "acme|east|web backend", "backend", true),
        (&policy, "acme|east|web backend", "viewers", true),
        (&policy, "acme|east|web backend", "admins", false),
        (&policy, "acme|east|web viewers", "backend", false),
    ] {
        assert_eq!(
            Signer::new(&mesh, signer).admit(policy, "alice", &[group]).is_ok(),
            is_admitted,
            "{signer} {group}"
        );
    }
}

#[test]
fn a_holders_name_fills_only_its_own_placeholder_and_inbox() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    let web = Signer::new(&mesh, "acme|east|web backend");
    let rows = [
        ("/queue/T.acme.commands.a2", false, false),
        ("/queue/T.acme.commands.web", true, false),
        ("/topic/T.acme.user.a2", true, false),
        ("/topic/T.acme.user.bob", false, false),
        ("/topic/T.acme.user.*", false, false),
        ("/queue/T.acme.east_web~a2", true, true),
        ("/queue/T.acme.east_web~bob", false, false),
        ("/queue/T.acme.east_web", false, false),
        ("/queue/T.acme.east_a2", false, false),
        ("/topic/ActiveMQ.Advisory.TempQueue", false, false),
    ];
    for groups in [&[][..], &["viewers"]] {
        check(&policy, &web.admit(&policy, "a2", groups).unwrap(), &rows);
    }
    let admin = Signer::new(&mesh, "acme|east|web").admit(&policy, "east_a2", &["admins"]).unwrap();
    check(&policy, &admin, &[("/queue/T.acme.east_a2", false, false), ("/queue/T.acme.east_web", false, false)]);
    let signer = mesh.admit(&policy, "acme|east|web");
    check(&policy, &signer, &[("/queue/T.acme.east_web~a2", false, true), ("/queue/T.acme.east_web", true, true)]);
}

#[test]
fn a_holder_shares_nothing_private_with_its_signer_or_another_holder() {
    let mesh = Mesh::new();
    let (policy, web) = (mesh.governed(&[ACME]), Signer::new(&mesh, "acme|east|web"));
    let [alice, again, bob] = ["alice", "alice", "bob"].map(|name| web.admit(&policy, name, &[]).unwrap());
    let signer = mesh.admit(&policy, "acme|east|web");
    let writes = |who, creator| policy.decide_temporary(who, Action::Write, Creator::Other(creator)).is_allowed();
    assert!(writes(&alice, &again) && writes(&signer, &alice));
    assert!(!writes(&alice, &bob) && !writes(&alice, &signer));
    let across_link = LinkName::of(&signer, "ID:1:1").unwrap();
    let answers = |who| policy.decide_named_temporary(who, Action::Write, &across_link, Creator::Unknown).is_allowed();
    assert!(answers(&signer) && !answers(&alice));
    assert!(!policy.may_see(&alice, AdvisorySubject::Client(&signer)));
    assert!(!policy.decide_inspection(&alice, Inspection::Connections).is_allowed());

    let id = alice.scope_client_id("x").unwrap();
    assert_eq!(id, again.scope_client_id("x").unwrap());
    assert!([&bob, &signer].iter().all(|other| other.scope_client_id("x").unwrap() != id));
    assert_eq!(refusal(signer.scope_client_id(id.strip_prefix("acme|").unwrap())), Some(ErrorKind::Denied));
}

/// The policy changes under a connected holder, and under its durable subscription.
#[test]
fn under_any_policy_a_holder_has_no_right_that_its_signer_lacks() {
    const SEGMENTS: [&str; 10] =
        ["a", "web", "alice", "east_web", "DLQ", "*", "{agent}", "{holder}", "{region}_{agent}", ">"];
    let mesh = Mesh::new();
    let start = mesh.governed(&["tenant = 'acme'\ntickets = true\n[groups.one]\n[groups.two]"]);
    let mut pairs = Vec::new();
    for identity in ["acme|east|web", "acme|east|web one"] {
        let (web, signer) = (Signer::new(&mesh, identity), mesh.admit(&start, identity));
        pairs.extend([&[][..], &["two"]].map(|groups| (web.admit(&start, "alice", groups).unwrap(), signer.clone())));
    }
    let (mut random, mut allowed, mut narrowed) = (fastrand::Rng::with_seed(3), 0, 0);
    let name = |random: &mut fastrand::Rng, segments: &[&str]| {
        let first = segments[random.usize(..segments.len())];
        let rest = segments[random.usize(..segments.len())];
        if first == ">" || random.bool() { first.to_owned() } else { format!("{first}.{rest}") }
    };
    for _ in 0..100 {
        let mut file = "tenant = 'acme'\ntickets = true\n".to_owned();
        for group in &["one", "two", "default"][..random.usize(2..4)] {
            let mut pattern = |kind| format!("'/{kind}/{}'", name(&mut random, &SEGMENTS));
            let mut list = || ["queue", "queue", "topic", "topic"].map(&mut pattern).join(", ");
            file += &format!("[groups.{group}]\nread = [{}]\nwrite = [{}]\n", list(), list());
        }
        let policy = mesh.change(&start, &[PolicyRecord { sequence: 9, ..record("east", &file) }]);
        for _ in 0..100 {
            let name = format!("T.acme.{}", name(&mut random, &[&SEGMENTS[..6], &[">"]].concat()));
            let destination = if random.bool() { Destination::queue(&name) } else { Destination::topic(&name) };
            for (holder, signer) in &pairs {
                for action in [Action::Read, Action::Write, Action::Create, Action::Delete] {
                    let [ours, theirs] =
                        [holder, signer].map(|who| policy.decide(who, action, destination).is_allowed());
                    assert!(theirs || !ours, "{action:?} {destination:?} for {holder:?} under\n{file}");
                    allowed += usize::from(ours);
                    narrowed += usize::from(theirs && !ours);
                }
                let stored: Holder = Holder::from(holder).to_string().parse().unwrap();
                assert_eq!(
                    policy.decide_durable(&stored, destination),
                    policy.decide(holder, Action::Read, destination)
                );
            }
        }
    }
    assert!(allowed > 1000 && narrowed > 1000, "{allowed} allowed, {narrowed} narrowed");
}
