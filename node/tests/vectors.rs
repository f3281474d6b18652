//! Replays `tests/vectors.json`, as the C, Java and Python tests do.

use serde_json::Value;
use tenantry_core::policy::Action;
use tenantry_core::{Identity, Result};
use tenantry_node::Node;

fn replay(node: &Node, case: &Value) -> Result<Identity> {
    let text = |field: &str| case[field].as_str().unwrap();
    let bytes = |field| hex::decode(text(field)).unwrap();
    let (dest, max_age) = (text("dest"), case["max_age"].as_u64());
    match text("op") {
        "verify" => Ok(node.verify(&bytes("body"), text("signature"), dest, max_age)?.identity().clone()),
        "unseal" => {
            let (body, signer) = node.unseal(&bytes("sealed"), dest, max_age)?;
            assert_eq!(body, bytes("body"));
            Ok(signer.identity().clone())
        }
        "authorize" => {
            let peer = node.verify_chain(text("certificate").as_bytes())?;
            node.authorize(&peer, if text("action") == "read" { Action::Read } else { Action::Write }, dest)?;
            Ok(peer.identity().clone())
        }
        unknown => panic!("unknown op {unknown}"),
    }
}

#[test]
fn every_vector_gives_its_outcome_with_cold_and_with_warm_caches() {
    let file = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/vectors.json")).unwrap();
    let vectors: Value = serde_json::from_slice(&file).unwrap();
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in vectors["directory"].as_object().unwrap() {
        std::fs::write(dir.path().join(name), text.as_str().unwrap()).unwrap();
    }
    let open = || Node::open_named(dir.path(), &[("refresh", "false")]).unwrap();
    let (warm, cases) = (open(), vectors["cases"].as_array().unwrap());
    assert!(cases.len() > 60);
    for case in cases.iter().chain(cases) {
        for node in [&open(), &warm] {
            let outcome = replay(node, case).map(|it| it.to_string()).map_err(|error| error.kind().name());
            let expected = case["identity"].as_str().map(str::to_owned).ok_or_else(|| case["error"].as_str().unwrap());
            assert_eq!(outcome, expected, "{}", case["name"]);
        }
    }
}
