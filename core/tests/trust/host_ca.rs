//! The CA of a host program, over the years.

use tenantry_core::ca;
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::host_ca::HostCa;

use super::*;

#[test]
fn it_rolls_over_from_the_stored_pem_alone_and_no_leaf_is_ever_refused() {
    let pem = HostCa::generate("east", NOW).unwrap().to_pem();
    let load = || HostCa::from_pem("east", pem.as_bytes()).unwrap();
    let request = ca::request(&SigningKey::generate().unwrap()).unwrap();
    let issue = |now| load().issue(request.as_bytes(), "acme|east|a1", &[], DAY, now).unwrap();
    let revoked = issue(NOW).uid().to_string();
    let bundle =
        |now| Bundle::from_json(load().bundle(std::slice::from_ref(&revoked), now).unwrap().as_bytes()).unwrap();

    let (pin, mut issuers) = (bundle(NOW).key(), Vec::new());
    for now in (14..800).step_by(7).map(|days| NOW + days * DAY) {
        // A verifier may be two weeks behind, and a signature may be two weeks old.
        let (leaf, stale, later) = (issue(now), bundle(now - 14 * DAY), bundle(now + 14 * DAY));
        assert_eq!((leaf.validity().not_after, later.key()), (now + DAY, pin));
        let issuer = stale.verify_leaf(leaf.clone(), now).unwrap().issuer();
        later.verify_leaf(leaf, now).unwrap();
        let record = later.get("east").unwrap().record.clone().unwrap();
        assert!(record.cas.len() <= 2 && record.revoked.nodes.values().all(|until| *until > now + 14 * DAY));
        issuers.push(issuer);
    }
    issuers.dedup();
    assert_eq!(issuers.len(), 3);
    assert_eq!(kind(bundle(NOW + 400 * DAY).verify_leaf(issue(NOW), NOW)), ErrorKind::Untrusted);
    let trusted =
        |days| certificates_from_pem(load().certificates(NOW + days * DAY).unwrap().as_bytes()).unwrap().len();
    assert_eq!([0, 340, 366].map(trusted), [1, 2, 1]);
}
