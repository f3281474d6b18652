//! Prints a vector file, with throwaway keys. `tests/vectors.json` came from here.
//!
//! That file is also a stored sample, which every later release must open. So new cases go into a new file.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tenantry_core::bundle::{RegionUpdate, Update};
use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::message::{Sender, Verifier};
use tenantry_core::policy::{Settings, TenantPolicy};
use tenantry_core::record::{Record, Revocations};
use tenantry_core::statement::{self, Claims};
use tenantry_core::{Bundle, Credential, Fingerprint, Identity, Result, SigningKey, Uid, text};

const DAY: u64 = 86_400;
const YEAR: u64 = 365 * DAY;
/// Everything is signed in June 2025 and holds for 200 years, so that a binding can replay it by its own clock.
const THEN: u64 = 1_750_000_000;
const AGES: u64 = 200 * YEAR;
const BODY: &[u8] = b"order 1\0\xff\r\n";
const DEST: &str = "T.acme.orders";
const A1: &str = "acme|east|a1";

/// A message's claims, to sign what a [`Sender`] would refuse to.
#[derive(Serialize, Deserialize)]
struct Forged(Value);

impl Claims for Forged {
    const TYP: &'static str = "tenantry-msg";
    const LIMIT: usize = usize::MAX;
}

fn issue(ca: &RegionCa, identity: &str, lifetime: u64) -> Result<Credential> {
    let (key, identity) = (SigningKey::generate()?, identity.parse::<Identity>()?);
    let spec = LeafSpec { identity: &identity, uid: &Uid::random()?, key: key.public(), hosts: &[], lifetime };
    Credential::new(ca.issue(spec, THEN)?, Arc::new(key))
}

fn sign(who: &Credential, body: &[u8], dest: &str, at: u64) -> Result<String> {
    Sender::new(who.clone())?.sign(Fingerprint::of(body), dest, at)
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 1;
    bytes
}

/// A statement with its part `index` decoded, edited and encoded again.
fn edited(statement: &str, index: usize, edit: impl Fn(&[u8]) -> Vec<u8>) -> Result<String> {
    let mut parts: Vec<_> = statement.split('.').map(str::to_owned).collect();
    parts[index] = text::encode(edit(&text::decode("a part", &parts[index])?));
    Ok(parts.join("."))
}

fn replacing(old: &str, new: &str) -> impl Fn(&[u8]) -> Vec<u8> {
    move |part| String::from_utf8_lossy(part).replace(old, new).into_bytes()
}

/// The case `fields`, which must give `outcome`: an identity, or else an error's kind.
fn case(name: &str, mut fields: Value, outcome: &str) -> Value {
    fields["name"] = name.into();
    fields[if outcome.contains('|') { "identity" } else { "error" }] = outcome.into();
    fields
}

struct Cast {
    a1: Credential,
    a2: Credential,
    /// The verifying node before it rekeyed.
    old_a2: Credential,
    a3: Credential,
    lapsed: Credential,
    revoked: Credential,
    globex: Credential,
    superuser: Credential,
    west: Credential,
    out_of_scope: Credential,
    foreign_superuser: Credential,
    stranger: Credential,
    impostor: Credential,
}

impl Cast {
    fn new() -> Result<(Self, Bundle)> {
        let ca = |region: &str| RegionCa::generate(&region.parse()?, THEN, AGES);
        let (east, west) = (ca("east")?, ca("west")?);
        let cast = Self {
            a1: issue(&east, A1, AGES)?,
            a2: issue(&east, "acme|east|a2", AGES)?,
            old_a2: issue(&east, "acme|east|a2", DAY)?,
            a3: issue(&east, "acme|east|a3", AGES)?,
            lapsed: issue(&east, "acme|east|lapsed", DAY)?,
            revoked: issue(&east, "acme|east|revoked", AGES)?,
            globex: issue(&east, "globex|east|g1", AGES)?,
            superuser: issue(&east, "cresco-system|east|root", AGES)?,
            west: issue(&west, "acme|west|b1", AGES)?,
            out_of_scope: issue(&west, "globex|west|g2", AGES)?,
            foreign_superuser: issue(&west, "cresco-system|west|root", AGES)?,
            stranger: issue(&ca("north")?, "acme|north|n1", AGES)?,
            impostor: issue(&ca("east")?, A1, AGES)?,
        };
        let region = |name: &str, ca: &RegionCa, scope: &str| -> Result<_> {
            let nodes = [(cast.revoked.leaf().uid().clone(), THEN + AGES)].into();
            let (region, cas) = (name.parse()?, vec![ca.certificate().clone()]);
            let revoked = Revocations { nodes, ..Revocations::default() };
            let record = Record::new(region, 1, cas, revoked, AGES);
            let (key, scope) = (ca.key().public().fingerprint(), Some(scope.parse()?));
            Ok(RegionUpdate::new(record.region.clone(), key, scope, Some(record.sign(ca.key())?)))
        };
        let regions = vec![region("east", &east, "*")?, region("west", &west, "acme,cresco-system")?];
        let update = statement::sign_with_key(&Update { since: 0, cursor: 1, regions, policies: None }, east.key())?;
        let (bundle, _) = Bundle::new("east".parse()?, east.key().public().fingerprint()).apply(&update, THEN)?;
        Ok((cast, bundle))
    }

    fn signatures(&self) -> Result<Vec<Value>> {
        let with = |body: &[u8], signature: &str, dest: &str| json!({"op": "verify", "body": hex::encode(body), "signature": signature, "dest": dest});
        let of = |signature: &str| with(BODY, signature, DEST);
        let by = |who: &Credential| sign(who, BODY, DEST, THEN).map(|it| of(&it));
        let good = sign(&self.a1, BODY, DEST, THEN)?;
        let (signed, _) = good.rsplit_once('.').unwrap_or_default();
        let (_, claims) = good.split_once('.').unwrap_or_default();
        let a3 = sign(&self.a3, BODY, DEST, THEN)?;
        let (a3_header, _) = a3.split_once('.').unwrap_or_default();
        let sha256 = text::encode(Fingerprint::of(BODY).0);
        let late = Forged(json!({"sha256": sha256, "dest": DEST, "iat": THEN + 2 * DAY, "jti": "late"}));
        let mut old = of(&good);
        old["max_age"] = 3600.into();
        let wide = "T.acme.caf\u{e9}.\u{1f4e6}";

        let (sender, bodies) = (Sender::new(self.a1.clone())?, [&b"a"[..], BODY, b"c", b"d", b""]);
        let (batch, other) = (sender.sign_batch(&bodies, DEST, THEN)?, [&b"x"[..], BODY, b"y", b"z", b""]);
        let (ours, _) = batch[1].split_once('~').unwrap_or_default();
        let theirs = sender.sign_batch(&other, DEST, THEN)?;
        let (_, their_proof) = theirs[1].split_once('~').unwrap_or_default();
        let revoked_batch = Sender::new(self.revoked.clone())?.sign_batch(&bodies, DEST, THEN)?;
        Ok(vec![
            case("a signature", of(&good), A1),
            case("an empty body", with(b"", &sign(&self.a1, b"", DEST, THEN)?, DEST), A1),
            case("a STOMP destination", with(BODY, &good, "/queue/T.acme.orders"), A1),
            case("a JMS destination", with(BODY, &good, "topic://T.acme.orders"), A1),
            case("a BlazingMQ destination", with(BODY, &good, "bmq://T.acme/orders"), A1),
            case("a destination beyond ASCII", with(BODY, &sign(&self.a1, BODY, wide, THEN)?, wide), A1),
            case("a signature saved by Notepad", of(&format!("\u{feff}{good}\r\n")), A1),
            case("another trusted region", by(&self.west)?, "acme|west|b1"),
            case("a superuser in a tenant's subtree", by(&self.superuser)?, "cresco-system|east|root"),
            case("an expired leaf with an honest iat", by(&self.lapsed)?, "acme|east|lapsed"),
            case("an iat after the leaf's end", of(&statement::sign(&late, &self.lapsed)?), "expired"),
            case("an iat in the future", of(&sign(&self.a1, BODY, DEST, THEN + AGES - YEAR)?), "clock"),
            case("older than the verifier allows", old, "expired"),
            case("a flipped bit in the body", with(&flipped(BODY, 0), &good, DEST), "bad_signature"),
            case("a flipped bit in the signature", of(&edited(&good, 2, |it| flipped(it, 40))?), "bad_signature"),
            case("edited claims", of(&edited(&good, 1, replacing("1750000000", "1750000001"))?), "bad_signature"),
            case("a wrong signer", of(&format!("{a3_header}.{claims}")), "bad_signature"),
            case("an untrusted region", by(&self.stranger)?, "untrusted"),
            case("another CA under a trusted name", by(&self.impostor)?, "untrusted"),
            case("a tenant outside its region's scope", by(&self.out_of_scope)?, "out_of_scope"),
            case("a revoked signer", by(&self.revoked)?, "revoked"),
            case("another tenant's subtree", by(&self.globex)?, "denied"),
            case("a superuser of another region", by(&self.foreign_superuser)?, "denied"),
            case("another destination", with(BODY, &good, "T.acme.refunds"), "wrong_destination"),
            case("another typ", of(&sender.login(DEST, THEN)?), "wrong_purpose"),
            case("alg none", of(&edited(&format!("{signed}."), 0, replacing("ES256", "none"))?), "malformed"),
            case("alg HS256", of(&edited(&good, 0, replacing("ES256", "HS256"))?), "malformed"),
            case("a later format", of(&edited(&good, 0, replacing("\"v\":1", "\"v\":2"))?), "unsupported_version"),
            case("no signature part", of(&format!("{signed}.")), "malformed"),
            case("a truncated signature", of(&good[..good.len() - 6]), "malformed"),
            case("half a statement", of(&good[..good.len() / 2]), "malformed"),
            case("an empty statement", of(""), "malformed"),
            case("one of a batch", of(&batch[1]), A1),
            case("the odd one of a batch", with(b"", &batch[4], DEST), A1),
            case("a batch of one", of(&sender.sign_batch(&[BODY], DEST, THEN)?[0]), A1),
            case("a neighbour's proof", of(&batch[0]), "bad_signature"),
            case("a proof from another batch", of(&format!("{ours}~{their_proof}")), "bad_signature"),
            case("a batch for another destination", with(BODY, &batch[1], "T.acme.refunds"), "wrong_destination"),
            case("a revoked signer's batch", of(&revoked_batch[1]), "revoked"),
            case("a batch statement alone", of(ours), "wrong_purpose"),
            case("an index spelt another way", of(&batch[1].replace("~1~", "~01~")), "malformed"),
            case("an index past the batch", of(&batch[1].replace("~1~", "~9~")), "malformed"),
            case("a truncated proof", of(&batch[1][..batch[1].len() - 4]), "malformed"),
        ])
    }

    fn sealed(&self, bundle: &Bundle) -> Result<Vec<Value>> {
        let verifier = Verifier::new(TenantPolicy::new(Arc::new(Settings::new([])?), Arc::new(bundle.clone())));
        let seal = |from: &Credential, to: &[&Credential]| {
            let keys = to.iter().map(|it| verifier.recipient(it.leaf().clone(), THEN)).collect::<Result<Vec<_>>>()?;
            Sender::new(from.clone())?.seal(BODY, DEST, &keys, THEN)
        };
        let at = |sealed: &[u8], dest: &str| json!({"op": "unseal", "sealed": hex::encode(sealed), "body": hex::encode(BODY), "dest": dest});
        let of = |sealed: &[u8]| at(sealed, DEST);
        let good = seal(&self.a1, &[&self.a2])?;
        Ok(vec![
            case("a sealed message", of(&good), A1),
            case("sealed to three", of(&seal(&self.west, &[&self.a1, &self.a2, &self.a3])?), "acme|west|b1"),
            case("sealed to a retired key", of(&seal(&self.a1, &[&self.old_a2])?), A1),
            case("sealed to another", of(&seal(&self.a1, &[&self.a3])?), "not_recipient"),
            case("sealed for another destination", at(&good, "T.acme.refunds"), "wrong_destination"),
            case("sealed by a revoked signer", of(&seal(&self.revoked, &[&self.a2])?), "revoked"),
            case("sealed in an untrusted region", of(&seal(&self.stranger, &[&self.a2])?), "untrusted"),
            case("a flipped bit in the ciphertext", of(&flipped(&good, good.len() - 20)), "bad_signature"),
            case("a later sealed format", of(&flipped(&good, 4)), "unsupported_version"),
            case("a truncated ciphertext", of(&good[..good.len() - 1]), "bad_signature"),
            case("a truncated sealed header", of(&good[..100]), "malformed"),
            case("a body that is not sealed", of(BODY), "malformed"),
        ])
    }

    fn decisions(&self) -> Vec<Value> {
        let ask = |who: &Credential, action: &str, dest: &str| json!({"op": "authorize", "certificate": who.leaf().to_pem(), "action": action, "dest": dest});
        vec![
            case("reading the own subtree", ask(&self.a1, "read", DEST), A1),
            case("writing a peer's inbox", ask(&self.a1, "write", "/queue/T.acme.east_a2"), A1),
            case("reading a peer's inbox", ask(&self.a1, "read", "/queue/T.acme.east_a2"), "denied"),
            case("writing another tenant's queue", ask(&self.globex, "write", DEST), "denied"),
            case("a superuser's wildcard", ask(&self.superuser, "read", "T.*.x"), "cresco-system|east|root"),
            case("an expired certificate", ask(&self.lapsed, "read", DEST), "expired"),
            case("a revoked certificate", ask(&self.revoked, "read", DEST), "revoked"),
            case("an untrusted certificate", ask(&self.impostor, "read", DEST), "untrusted"),
        ]
    }
}

fn main() -> Result<()> {
    let (cast, bundle) = Cast::new()?;
    let url = "https://east.invalid";
    let home = json!({"version": 1, "region": "east", "url": url, "key": bundle.key(), "behind_proxy": false});
    let retired = json!({"version": 1, "keys": [{"until": THEN + AGES, "key": cast.old_a2.key().to_pem()}]});
    let vectors = json!({
        "version": 1,
        "about": "Throwaway keys. docs/formats.md says how to replay this file.",
        "directory": {
            "key.pem": cast.a2.key().to_pem(),
            "cert.pem": cast.a2.leaf().to_pem(),
            "node.json": home.to_string(),
            "bundle.json": String::from_utf8_lossy(&bundle.to_json()?),
            "retired-keys.json": retired.to_string(),
        },
        "cases": ([cast.signatures()?, cast.sealed(&bundle)?, cast.decisions()].concat()),
    });
    println!("{vectors:#}");
    Ok(())
}
