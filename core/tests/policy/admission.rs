use tenantry_core::ErrorKind;
use tenantry_core::policy::Role;

use super::*;

fn role(mesh: &Mesh, policy: &TenantPolicy, identity: &str) -> Result<Role, ErrorKind> {
    policy.admit(&[mesh.leaf(identity).der()], NOW).map(|who| who.role()).map_err(|error| error.kind())
}

#[test]
fn the_certificate_gives_the_role() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    assert_eq!(role(&mesh, &policy, "acme|west|a1"), Ok(Role::Tenant));
    assert_eq!(role(&mesh, &policy, "initech|west|a1"), Err(ErrorKind::OutOfScope));
    assert_eq!(role(&mesh, &policy, "_broker|west|mq"), Ok(Role::Bridge));
    assert_eq!(role(&mesh, &policy, "_authority|east|east"), Err(ErrorKind::WrongPurpose));
    assert_eq!(role(&Mesh::new(), &policy, "acme|east|a1"), Err(ErrorKind::Untrusted));
}

#[test]
fn superusers_come_only_from_named_regions() {
    let mesh = Mesh::new();
    let roles = |settings| {
        ["east", "west"].map(|region| role(&mesh, &mesh.policy(settings), &format!("cresco-system|{region}|root")))
    };
    assert_eq!(roles(&[]), [Ok(Role::Superuser), Err(ErrorKind::OutOfScope)]);
    assert_eq!(roles(&[("broker_superuser_regions", "west")]), [Err(ErrorKind::OutOfScope), Ok(Role::Superuser)]);
    assert_eq!(roles(&[("broker_superuser_tenants", "")]), [Ok(Role::Tenant), Ok(Role::Tenant)]);
}

#[test]
fn an_asserted_identity_needs_the_switch_and_the_secret_and_is_only_a_tenant() {
    let mesh = Mesh::new();
    let open = mesh.policy(&[("broker_require_client_auth", "false"), ("broker_security_secret", "s3cret")]);
    assert_eq!(open.admit_asserted("acme|east|a1", "s3cret").unwrap().role(), Role::Tenant);
    for user in ["cresco-system|east|root", "_broker|east|mq", "acme"] {
        assert!(open.admit_asserted(user, "s3cret").is_err(), "{user}");
    }
    assert!(open.admit_asserted("acme|east|a1", "wrong").is_err());
    assert!(mesh.policy(&[("broker_security_secret", "s3cret")]).admit_asserted("acme|east|a1", "s3cret").is_err());
}

#[test]
fn an_existing_pki_needs_no_bundle() {
    let bare = |pairs: &[_]| TenantPolicy::without_bundle(Arc::new(Settings::new(pairs.iter().copied()).unwrap()));
    assert!(bare(&[("broker_regions", "east")]).is_err() && bare(&[("security_regional_ca", "false")]).is_err());
    let policy = bare(&[("security_regional_ca", "false"), ("broker_regions", "east,north")]).unwrap();
    let mesh = Mesh::new();
    let me = mesh.admit(&policy, "acme|west|a1");
    check(&policy, &me, &[("T.acme.north_a", false, true), ("T.acme.south_a", true, true)]);
    assert!(policy.recheck(&me, NOW).is_ok() && policy.recheck(&me, NOW + LIFETIME + 1).is_err());
    assert!(policy.admit(&[mesh.leaf("acme|west|a1").der()], NOW + LIFETIME + 1).is_err());
}

#[test]
fn revocation_loss_of_scope_and_expiry_end_a_connection() {
    let mesh = Mesh::new();
    let (before, leaf) = (mesh.policy(&[]), mesh.leaf("acme|west|a1"));
    let who = before.admit(&[leaf.der()], NOW).unwrap();
    let outcome = |bundle, now| policy(&[], bundle).recheck(&who, now).map_err(|error| error.kind());
    assert_eq!(outcome(mesh.bundle("acme", &[]), NOW + LIFETIME - 1), Ok(()));
    assert_eq!(outcome(mesh.bundle("acme", &[]), NOW + LIFETIME), Err(ErrorKind::Expired));
    assert_eq!(outcome(mesh.bundle("acme", &[]), NOW + LIFETIME + 1), Err(ErrorKind::Expired));
    assert_eq!(outcome(mesh.bundle("globex", &[]), NOW), Err(ErrorKind::OutOfScope));
    assert_eq!(outcome(mesh.bundle("acme", &[&leaf]), NOW), Err(ErrorKind::Revoked));
    assert!(before.recheck(&Principal::local(), u64::MAX).is_ok());
}

#[test]
fn client_ids_are_per_tenant() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    assert_eq!(mesh.admit(&policy, "acme|east|a1").scope_client_id("app").unwrap(), "acme|app");
    let bridge = mesh.admit(&policy, "_broker|west|mq");
    assert_eq!(bridge.scope_client_id("NC_west_outbound").unwrap(), "NC_west_outbound");
    assert!(bridge.scope_client_id("acme|app").is_err());
}
