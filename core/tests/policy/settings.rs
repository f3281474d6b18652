use tenantry_core::policy::Mode;

use super::*;

fn error(pairs: &[(&str, &str)]) -> String {
    Settings::new(pairs.iter().copied()).unwrap_err().to_string()
}

#[test]
fn everything_is_on_by_default_and_each_switch_is_announced() {
    let defaults = Settings::new([]).unwrap();
    assert_eq!((defaults.mode(), defaults.warnings().len()), (Mode::Enforce, 0));
    for name in ["broker_security_enabled", "broker_require_client_auth", "security_regional_ca", "tenant_namespacing"]
    {
        let warnings = Settings::new([(name, "false"), ("broker_security_secret", "s")]).unwrap().warnings();
        assert!(matches!(warnings[..], [warning] if warning.starts_with(name)), "{warnings:?}");
    }
}

#[test]
fn a_slip_gets_a_suggestion() {
    assert!(error(&[("tenant_namespaceing", "true")]).contains("did you mean 'tenant_namespacing'"));
    assert!(error(&[("broker_security_enabled", "audti")]).contains("did you mean 'audit'"));
    assert!(Settings::resembles("broker_securty_enabled") && !Settings::resembles("java.home"));
}

#[test]
fn contradictions_are_refused() {
    assert!(error(&[("broker_require_client_auth", "false")]).contains("broker_security_secret"));
    assert!(error(&[("legacy_destinations", "acme=billing.>;globex=billing.eu")]).contains("both"));
    assert!(error(&[("legacy_destinations", "acme=T.globex.x")]).contains("outside T."));
    assert!(error(&[("bridge_tenants", "west=acme;west=globex")]).contains("twice"));
    assert!(error(&[("tenant_max_rate", "0")]).contains("from 1"));
}

#[test]
fn brokers_read_back_what_was_set() {
    let read = |it: Settings| (it.require_client_auth(), it.regional_ca(), it.log_allow(), it.limits().rate);
    assert_eq!(read(Settings::new([]).unwrap()), (true, true, false, None));
    let changed = Settings::new([
        ("broker_require_client_auth", "false"),
        ("broker_security_secret", "s"),
        ("security_regional_ca", "false"),
        ("broker_security_log_allow", "true"),
        ("tenant_max_rate", "7"),
    ]);
    assert_eq!(read(changed.unwrap()), (false, false, true, Some(7)));
}

#[test]
fn a_legacy_name_is_well_formed_and_no_wildcard() {
    assert!(Settings::new([("legacy_destinations", "acme=a.b,c.>")]).is_ok());
    for bad in ["a..b", "a.*", "*.>", "ActiveMQ.DLQ"] {
        assert!(error(&[("legacy_destinations", &format!("acme={bad}"))]).contains("not a full name"), "{bad}");
    }
}

#[test]
fn each_limit_has_its_own_setting() {
    let names = ["tenant_max_connections", "tenant_max_subscriptions", "tenant_max_destinations", "tenant_max_bytes"];
    let limits = Settings::new(names.into_iter().zip(["1", "2", "3", "unlimited"])).unwrap().limits();
    let found = [limits.connections, limits.subscriptions, limits.destinations, limits.bytes];
    assert_eq!(found, [Some(1), Some(2), Some(3), None]);
}

#[test]
fn shared_destinations_and_the_default_stamp_can_be_replaced() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[
        ("tenant_namespacing", "false"),
        ("broker_shared_destinations", "news.all"),
        ("tenant_id", "ops"),
    ]);
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &[("news.all", true, true), ("agent.event", false, false)]);
    assert_eq!(policy.stamp(&Principal::local(), "news.all"), "ops");
}

#[test]
fn a_shared_destination_covers_the_names_below_it_only_if_it_says_so() {
    let mesh = Mesh::new();
    let shared = ("broker_shared_destinations", "global.event.>,region.event,*.x.>");
    let policy =
        mesh.policy(&[("tenant_namespacing", "false"), shared, ("legacy_destinations", "globex=global.event.g")]);
    let rows = [
        ("global.event", true, true),
        ("global.event.3", true, true),
        ("global.event.3.a", true, true),
        ("global.event.*", true, false),
        ("global.event.g", false, false),
        ("global.events", false, false),
        ("global.*.3", false, false),
        ("global.>", false, false),
        ("region.event", true, true),
        ("region.event.3", false, false),
        ("globex.x.y", false, false),
        ("*.x.y", false, false),
    ];
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &rows);
    let namespaced = mesh.policy(&[shared]);
    check(&namespaced, &mesh.admit(&namespaced, "acme|east|a1"), &[("global.event.3", false, false)]);
    assert!(Settings::new([("broker_shared_destinations", "ActiveMQ.>")]).is_err());
}
