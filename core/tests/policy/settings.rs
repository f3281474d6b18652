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
