//! Administration over the network.

use tenantry_authority::api::{self, Administration};
use tenantry_core::policy::{Settings as BrokerSettings, TenantPolicy};
use tenantry_core::{Fingerprint, statement};

use super::*;

const POLICY: &str = "tenant = 'acme'\nlimits.rate = 5\n";

impl Service {
    fn administrator_dir(&self, tenant: Option<&str>, name: &str) -> PathBuf {
        let token = self.create_token(&TokenSpec::administrator(tenant.map(parse))).unwrap();
        self.try_enrol(&token, name).unwrap().dir().to_owned()
    }

    pub(crate) fn administrator(&self, tenant: Option<&str>) -> Administration {
        Administration::remote(&self.administrator_dir(tenant, "admin")).unwrap()
    }
}

fn revocation(tenant: Option<&str>, agent: Option<&str>, uid: Option<&Node>) -> api::Revoke {
    let uid = uid.map(|node| leaf(node).uid().clone());
    api::Revoke {
        all: agent.is_none() && uid.is_none(),
        tenant: tenant.map(parse),
        agent: agent.map(parse),
        uid,
        dry_run: false,
    }
}

fn apply(text: &str) -> api::ApplyPolicies {
    api::ApplyPolicies { files: vec![text.into()], dry_run: false }
}

#[test]
fn a_tenants_administrator_manages_its_own_tokens_and_nodes_and_no_others() {
    let east = Service::region("east");
    let (root, admin) = (east.administrator(None), east.administrator(Some("acme")));
    let (theirs, their_token) = (east.enrol("globex", "g1"), east.standing_token("globex"));
    let mut spec = TokenSpec::tenant(parse("acme"));
    spec.uses = None;
    let token = admin.call(spec).unwrap().token;
    let own = east.try_enrol(&token, "a1").unwrap();

    let specs = [TokenSpec::tenant(parse("globex")), TokenSpec::broker(["mq"])];
    for spec in specs.into_iter().chain([None, Some(parse("acme"))].map(TokenSpec::administrator)) {
        assert_eq!(kind(admin.call(spec.clone())), ErrorKind::Denied);
        root.call(spec).unwrap();
    }
    let names =
        |admin: &Administration| admin.call(api::ListNodes {}).unwrap().into_iter().map(|it| it.identity.to_string());
    assert!(names(&admin).eq(["acme|east|a1", "acme|east|admin"]));
    assert_eq!(names(&root).count(), 4);
    assert!(admin.call(api::ListTokens {}).unwrap().iter().all(|it| it.admits.contains("acme")));
    let status = serde_json::to_string(&admin.call(api::GetStatus {}).unwrap()).unwrap();
    assert!(status.contains("acme|east|a1") && !status.contains("globex"));
    assert!(serde_json::to_string(&root.call(api::GetStatus {}).unwrap()).unwrap().contains("globex"));

    assert!(
        message(admin.call(api::RevokeToken { token: their_token.clone().into() })).contains("no token has the id")
    );
    for tenant in ["globex", "_broker", "_authority"] {
        for agent in [Some("g1"), None] {
            assert_eq!(kind(admin.call(revocation(Some(tenant), agent, None))), ErrorKind::Denied);
        }
    }
    // Another tenant's UID looks like one that does not exist.
    assert!(message(admin.call(revocation(None, None, Some(&theirs)))).contains("has no UID"));
    theirs.renew().unwrap();
    east.try_enrol(&their_token, "g2").unwrap();

    admin.call(revocation(None, None, Some(&own))).unwrap();
    admin.call(api::RevokeToken { token: token.clone() }).unwrap();
    assert_eq!([kind(own.renew()), kind(east.try_enrol(&token, "a2"))], [ErrorKind::Revoked, ErrorKind::Denied]);
    let log = east.audit_log();
    let by = |event: &str| log.lines().any(|line| line.contains(event) && line.contains(r#""by":"acme|east|admin "#));
    assert!(["create token", "revoke token", r#""revoked""#, r#""refused""#].into_iter().all(by), "{log}");
}

#[test]
fn a_tenants_administrator_changes_only_the_groups_and_shares_of_a_held_policy() {
    let east = Service::region("east");
    let (root, admin) = (east.administrator(None), east.administrator(Some("acme")));
    root.call(apply("tenant = '*'\nlimits.rate = 5")).unwrap();
    assert!(message(admin.call(apply(POLICY))).contains("holds no policy of its own"));
    root.call(apply(POLICY)).unwrap();
    root.call(apply("tenant = 'globex'")).unwrap();
    root.call(api::SuspendTenant { tenant: parse("acme"), suspended: true }).unwrap();

    let wider =
        ["limits.bytes = 9", "names = 'plain'", "inboxes = false", "tickets = true"].map(|it| format!("{POLICY}{it}"));
    for text in wider.iter().map(String::as_str).chain(["tenant = 'acme'", "tenant = 'globex'", "tenant = '*'"]) {
        for dry_run in [false, true] {
            assert_eq!(kind(admin.call(api::ApplyPolicies { dry_run, ..apply(text) })), ErrorKind::Denied, "{text}");
        }
    }
    let refusals = [
        kind(admin.call(api::SuspendTenant { tenant: parse("acme"), suspended: false })),
        kind(admin.call(api::UnsetPolicy { tenant: parse("acme") })),
        kind(admin.call(api::RemoveTenant { tenant: parse("acme"), purge: false })),
        kind(admin.call(api::ShowTenant { tenant: parse("globex") })),
    ];
    assert_eq!(refusals, [ErrorKind::Denied; 4]);

    let text = format!("{POLICY}[groups.sensors]\n[[share]]\nwith = ['globex']\nread = ['/topic/prices']");
    assert!(admin.call(apply(&text)).unwrap()[0].changed);
    let shown = admin.call(api::ShowTenant { tenant: parse("acme") }).unwrap();
    assert_eq!((shown.text, shown.suspended_by), (Some(text), Some(parse("east"))));
    assert_eq!([&admin, &root].map(|it| it.call(api::ListTenants {}).unwrap().len()), [1, 3]);

    root.call(api::RemoveTenant { tenant: parse("acme"), purge: false }).unwrap();
    let Administration::Remote(node) = &admin else { unreachable!() };
    assert_eq!(verdict(&east.enrol("_broker", "mq"), &leaf(node)), Err(ErrorKind::Revoked));
    assert_eq!(kind(admin.call(api::ListNodes {})), ErrorKind::Revoked);
}

#[test]
fn only_a_current_administrator_is_heard_and_no_broker_admits_one() {
    let east = Service::region("east");
    let (broker, dir) = (east.enrol("_broker", "mq"), east.administrator_dir(Some("acme"), "alice"));
    let (agent, admin) = (east.enrol("acme", "a1"), open(&dir));
    for node in [&agent, &broker] {
        assert_eq!(kind(Administration::remote(node.dir()).unwrap().call(api::ListNodes {})), ErrorKind::WrongPurpose);
    }
    let policy = TenantPolicy::new(BrokerSettings::new([]).unwrap().into(), broker.snapshot().bundle.clone());
    let admits = |node: &Node| policy.admit(&[leaf(node).der()], now()).is_ok();
    assert_eq!(
        [admits(&agent), admits(&admin), admits(&open(&east.administrator_dir(None, "root")))],
        [true, false, false]
    );

    let verifies = |node: &Node| broker.verify(b"m", &node.sign(b"m", "orders")?, "orders", None).map(drop);
    assert_eq!([verifies(&agent).is_ok(), verifies(&admin).is_ok()], [true, false]);

    let stolen = Administration::Remote(open(&east.twin(&dir)).into());
    stolen.call(api::ListNodes {}).unwrap();
    admin.rekey().unwrap();
    assert!(message(stolen.call(api::ListNodes {})).contains("replaced"));
    let current = Administration::remote(&dir).unwrap();
    current.call(api::ListNodes {}).unwrap();
    east.revoke(&Target::Agent(parse("acme"), parse("alice"))).unwrap();
    assert_eq!(kind(current.call(api::ListNodes {})), ErrorKind::Revoked);
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Signed(serde_json::Value);

impl statement::Claims for Signed {
    const TYP: &'static str = "tenantry-admin";
    const LIMIT: usize = 4096;
}

#[test]
fn a_signed_request_works_once_and_for_its_own_route_body_region_and_time() {
    let east = Service::region("east");
    let admin = open(&east.administrator_dir(None, "root"));
    let (route, body, key) = ("/v1/admin/tokens/create", r#"{"tenant":"acme"}"#, east.status().unwrap().key);
    let sign = |route: &str, aud: Fingerprint, iat: u64| {
        let claims = serde_json::json!({"iat": iat, "aud": aud, "route": route, "sha256": Fingerprint::of(body.as_bytes()), "jti": "1"});
        statement::sign(&Signed(claims), &admin.snapshot().credential).unwrap()
    };
    let (client, good) = (admin.client().unwrap(), sign(route, key, now()));
    let others =
        [sign("/v1/admin/status", key, now()), sign(route, Fingerprint([0; 32]), now()), sign(route, key, now() - 400)];
    let refusals = others.map(|signed| kind(client.upload(route, &signed, body, 0)));
    assert_eq!(refusals, [ErrorKind::WrongDestination, ErrorKind::WrongDestination, ErrorKind::Clock]);
    assert_eq!(kind(client.upload(route, &good, r#"{"tenant":"evil"}"#, 0)), ErrorKind::BadSignature);
    assert_eq!(kind(client.post(route, body, 0)), ErrorKind::Untrusted);
    client.upload(route, &good, body, 0).unwrap();
    assert_eq!(kind(client.upload(route, &good, body, 0)), ErrorKind::Replayed);
    assert_eq!(east.tokens().unwrap().len(), 1);
}

#[test]
fn the_description_has_exactly_the_routes_that_are_served() {
    let description: serde_json::Value = serde_json::from_str(include_str!("../../src/api/openapi.json")).unwrap();
    let mut served: Vec<_> = api::ROUTES.iter().map(|route| format!("/v1/admin/{route}")).collect();
    served.sort();
    assert!(description["paths"].as_object().unwrap().keys().eq(&served));
}
