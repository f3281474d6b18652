//! Stated limits: the largest input works, and one far past the limit is refused without being copied.

use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::json;
use tenantry_core::blazingmq::{Gate, GateSettings};
use tenantry_core::host_ca::HostCa;
use tenantry_core::message::{Freshness, Sender, Verifier};
use tenantry_core::policy::{Settings, TenantPolicy};
use tenantry_core::{Bundle, Credential, ErrorKind, Fingerprint, Leaf, Result, SigningKey, ca, text};

const NOW: u64 = 1_800_000_000;
const DEST: &str = "T.acme.orders";
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

struct Region {
    ca: HostCa,
    credential: Credential,
    sender: Sender,
    verifier: Verifier,
}

impl Region {
    fn new() -> Self {
        let ca = HostCa::generate("east", NOW).unwrap();
        let credential = enrol(&ca);
        let bundle = Bundle::from_json(ca.bundle(&[], NOW).unwrap().as_bytes()).unwrap();
        let verifier = Verifier::new(TenantPolicy::new(Settings::new([]).unwrap().into(), bundle.into()));
        Self { ca, sender: Sender::new(credential.clone()).unwrap(), credential, verifier }
    }

    fn seal(&self, body: &[u8], to: &[Credential]) -> Result<Vec<u8>> {
        let keys: Vec<_> = to.iter().map(|it| self.verifier.recipient(it.leaf().clone(), NOW).unwrap()).collect();
        self.sender.seal(body, DEST, &keys, NOW)
    }

    fn unseal(&self, sealed: &[u8], with: &Credential) -> Result<Vec<u8>> {
        self.verifier.unseal(sealed, DEST, [&**with.key()], Freshness::at(NOW)).map(|(body, _)| body)
    }
}

fn enrol(ca: &HostCa) -> Credential {
    let key = SigningKey::generate().unwrap();
    let leaf = ca.issue(ca::request(&key).unwrap().as_bytes(), "acme|east|a1", &[], 3600, NOW).unwrap();
    Credential::new(leaf, Arc::new(key)).unwrap()
}

fn padded(text: &str, size: usize) -> String {
    text.to_owned() + &" ".repeat(size - text.len())
}

#[track_caller]
fn refused<T>(limit: usize, call: impl FnOnce() -> Result<T>) {
    let mut error = None;
    let memory = allocation_counter::measure(|| error = call().err());
    let error = error.expect("a refusal");
    assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains(&limit.to_string()), "{error}");
    assert!(memory.bytes_max < MIB as u64, "{memory:?}");
}

/// `read` takes `text` when spaces fill it to `limit` bytes, and no more.
#[track_caller]
fn holds_up_to<T>(limit: usize, text: &str, read: impl Fn(&str) -> Result<T>) {
    assert_eq!(read(&padded(text, limit)).err(), None);
    for over in [limit + 1, 128 * MIB].map(|size| padded(text, size)) {
        refused(limit, || read(&over));
    }
}

#[test]
fn a_pem_file_a_request_and_a_bundle() {
    let Region { ca, credential, .. } = Region::new();
    holds_up_to(MIB, &credential.leaf().to_pem(), |pem| Leaf::from_pem(pem.as_bytes()));
    holds_up_to(16 * KIB, &ca::request(credential.key()).unwrap(), |pem| ca::requested_key(pem.as_bytes()));
    holds_up_to(64 * MIB, &ca.bundle(&[], NOW).unwrap(), |json| Bundle::from_json(json.as_bytes()));
}

#[test]
fn a_signature_its_destination_and_its_chain() {
    let (Region { sender, verifier, credential, .. }, digest) = (Region::new(), Fingerprint::of(b""));
    let verify = |signature: &str| verifier.verify(digest, signature, DEST, Freshness::at(NOW));
    let signature = sender.sign(digest, DEST, NOW).unwrap();
    holds_up_to(16 * KIB, &signature, verify);
    holds_up_to(KIB, DEST, |destination| sender.sign(digest, destination, NOW));

    let random = SystemRandom::new();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, credential.key().pkcs8(), &random).unwrap();
    let with_chain = |length: usize| {
        let header = json!({"alg": "ES256", "typ": "tenantry-msg", "x5c": vec![credential.leaf(); length]});
        let signed = [&text::encode(header.to_string()), signature.split('.').nth(1).unwrap()].join(".");
        verify(&format!("{signed}.{}", text::encode(key.sign(&random, signed.as_bytes()).unwrap())))
    };
    assert_eq!(with_chain(0).unwrap_err().kind(), ErrorKind::Malformed);
    assert_eq!(with_chain(4).err(), None);
    refused(4, || with_chain(5));
}

#[test]
fn a_login_and_its_audience() {
    let Region { sender, verifier, .. } = Region::new();
    holds_up_to(255, "mq", |audience| sender.login(audience, NOW));
    let settings = [("identityDir", "unused"), ("audience", "mq"), ("allowed_tenants", "acme")];
    let (gate, login) = (Gate::new(GateSettings::new(&settings, false).unwrap(), NOW), sender.login("mq", NOW));
    holds_up_to(16 * KIB, &login.unwrap(), |login| gate.authenticate(&verifier, login.as_bytes(), NOW));
}

#[test]
fn a_setting() {
    for (name, item) in [
        ("broker_superuser_tenants", (|n| format!("t{n:05},")) as fn(usize) -> String),
        ("bridge_tenants", |n| format!("r{n:05}/mq=acme,globex;")),
        ("legacy_destinations", |n| format!("t{n:05}=q{n:05},s{n:05}.>;")),
    ] {
        let value: String = (0..MIB / item(999_999).len()).map(item).collect();
        holds_up_to(MIB, &value, |value| Settings::new([(name, value)]));
    }
}

#[test]
fn a_legacy_name() {
    let [longest, huge] = [511, 200_000].map(|segments| format!("acme={}aa.>", "a.".repeat(segments)));
    assert_eq!(Settings::new([("legacy_destinations", &*longest)]).err(), None);
    refused(KIB, || Settings::new([("legacy_destinations", &*huge)]));
}

#[test]
fn a_record_holds_60_000_revoked_nodes() {
    let ca = HostCa::generate("east", NOW).unwrap();
    let uids: Vec<_> = (0..70_000).map(|n| format!("00000000-0000-4000-8000-{n:012}")).collect();
    let bundle = Bundle::from_json(ca.bundle(&uids[..60_000], NOW).unwrap().as_bytes()).unwrap();
    assert_eq!(bundle.get("east").unwrap().record.as_ref().unwrap().revoked.nodes.len(), 60_000);
    assert!(ca.bundle(&uids, NOW).unwrap_err().to_string().contains("the limit is 4194304"));
}

#[test]
fn a_sealed_body() {
    let region = Region::new();
    let (to, bytes) = (std::slice::from_ref(&region.credential), vec![0; GIB + MIB + 1]);
    let sealed = region.seal(&bytes[..GIB], to).unwrap();
    assert!(region.unseal(&sealed, &to[0]).unwrap() == bytes[..GIB]);
    refused(GIB, || region.seal(&bytes[..=GIB], to));
    refused(GIB + MIB, || region.unseal(&bytes, &to[0]));
}

#[test]
fn the_recipients_of_a_message() {
    let region = Region::new();
    let to: Vec<_> = (0..1025).map(|_| enrol(&region.ca)).collect();
    let sealed = region.seal(b"body", &to[..1024]).unwrap();
    assert_eq!(region.unseal(&sealed, &to[1023]).unwrap(), b"body");
    refused(1024, || region.seal(b"body", &to));
}
