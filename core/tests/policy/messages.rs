//! Reserved properties, relayed stamps, quarantine and quotas.

use tenantry_core::policy::{Limits, OverQuota, Quarantined, Quota, Stamp, properties};

use super::*;

#[test]
fn a_name_that_a_client_library_could_read_as_a_stamp_is_reserved() {
    for name in
        ["cresco_tenant", "CRESCO_TENANT", " JMSXUserID", "jmsxuserid\t", "\u{feff}JMSXUserID", "\u{a0}tenantry_user"]
    {
        assert!(properties::is_reserved(name), "{name:?}");
    }
    for name in ["cresco_tenants", "tenant", "JMSXGroupID", "priority", ""] {
        assert!(!properties::is_reserved(name), "{name:?}");
    }
    assert!(properties::is_stomp_header(" reply-to ") && !properties::is_stomp_header("Reply-To"));
    assert!(properties::is_plain_name("a b") && properties::is_plain_value("a:b"));
    for name in ["a:1", "a\nJMSXUserID", "a\r", "a\0", "", " "] {
        assert!(!properties::is_plain_name(name), "{name:?}");
    }
}

#[test]
fn only_a_stamped_message_keeps_its_sender_across_a_bridge() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let bridge = mesh.admit(&policy, "_broker|west|mq");
    let relayed = |tenant, sender| policy.relayed_stamp(&bridge, "T.acme.x", tenant, Some(sender));
    assert_eq!(relayed(Some("acme"), "acme|west|a1"), Stamp { tenant: "acme", sender: Some("acme|west|a1") });
    assert_eq!(relayed(None, "acme|west|a1"), Stamp { tenant: "acme", sender: None });
    assert_eq!(relayed(Some("acme"), "a\ncresco_tenant:globex"), Stamp { tenant: "acme", sender: None });
}

#[test]
fn quarantine_notes_are_short_lines_under_reserved_names() {
    let long = "x\n".repeat(10_000);
    let notes = Quarantined { destination: &long, claimed_tenant: Some(&long), bridge: "b", reason: "r" }.properties();
    for (name, value) in notes {
        assert!(properties::is_reserved(name) && properties::is_plain_value(&value) && value.len() <= 2048, "{name}");
    }
    assert_eq!(Limits::default().quarantine_bytes(), 64 << 20);
    assert_eq!(Limits { bytes: Some(1000), ..Limits::default() }.quarantine_bytes(), 1000);
}

#[test]
fn limits_bind_tenants_and_what_bridges_store() {
    let settings = Settings::new(Quota::ALL.map(|quota| (quota.setting(), "5"))).unwrap();
    for quota in Quota::ALL {
        let check = |role, wanted| settings.limits().check(quota, role, wanted);
        assert_eq!((check(Role::Tenant, 5), check(Role::Tenant, 6)), (Ok(()), Err(OverQuota { quota, limit: 5 })));
        assert_eq!(check(Role::Bridge, 6).is_err(), matches!(quota, Quota::Bytes | Quota::Destinations));
        assert_eq!((check(Role::Superuser, 6), check(Role::Local, 6)), (Ok(()), Ok(())));
    }
}
