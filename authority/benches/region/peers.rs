//! cfssl and step-ca, each with a P-256 CA and TLS key, and with no database or request log.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tenantry_core::ca::{self, LeafSpec, RegionCa};
use tenantry_core::text::encode;
use tenantry_core::{KeySigner, SigningKey, Uid};
use tenantry_node::now;

use crate::process::{Process, free_address, on_first_core, trusting};
use crate::{Contender, Request, Result};

pub(crate) struct Peer {
    name: String,
    process: Process,
    ca: RegionCa,
    route: &'static str,
    request: Box<Request<'static>>,
}

impl Peer {
    pub(crate) fn contender(&self) -> Result<Contender<'_>> {
        let Self { name, process, ca, route, request } = self;
        Ok(Contender {
            name: name.clone(),
            process,
            tls: trusting(ca.certificate())?,
            route,
            request: Box::new(request),
        })
    }
}

/// The program's name, with the version of its Go module.
fn versioned(program: &str) -> Result<String> {
    let script = format!("go version -m \"$(command -v {program})\" | awk '$1 == \"mod\" {{ print $3 }}'");
    Ok(format!("{program} {}", String::from_utf8(Command::new("sh").args(["-c", &script]).output()?.stdout)?.trim()))
}

fn write(dir: &Path, name: &str, text: &str) -> Result<String> {
    fs::write(dir.join(name), text)?;
    Ok(dir.join(name).display().to_string())
}

/// It asks its callers for no proof of who they are.
pub(crate) fn cfssl(dir: &Path) -> Result<Peer> {
    let (address, ca, key) =
        (free_address()?, RegionCa::generate(&"peer".parse()?, now(), 86_400)?, SigningKey::generate()?);
    let (identity, hosts) = ("_broker|peer|cfssl".parse()?, ["127.0.0.1".into()]);
    let spec = LeafSpec { identity: &identity, uid: &Uid::random()?, key: key.public(), hosts: &hosts, lifetime: 3600 };
    let mut command = on_first_core("cfssl");
    command.args(["serve", "-loglevel", "4", "-address", "127.0.0.1", "-port", &address.port().to_string()]);
    for (flag, pem) in [
        ("-ca", ca.certificate().to_pem()),
        ("-ca-key", ca.key().to_pem().to_string()),
        ("-tls-cert", ca.issue(spec, now())?.to_pem()),
        ("-tls-key", key.to_pem().to_string()),
    ] {
        command.arg(flag).arg(write(dir, &format!("cfssl{flag}.pem"), &pem)?);
    }
    let request =
        |key: &SigningKey| Ok(json!({"certificate_request": ca::request(key)?, "subject": {"CN": "a1"}}).to_string());
    let process = Process::start(&mut command, address)?;
    Ok(Peer { name: versioned("cfssl")?, process, ca, route: "/api/v1/cfssl/sign", request: Box::new(request) })
}

/// Each request has a one-time token of a JWK provisioner.
pub(crate) fn step_ca(dir: &Path) -> Result<Peer> {
    let (address, ca) = (free_address()?, RegionCa::generate(&"peer".parse()?, now(), 30 * 86_400)?);
    let (provisioner, certificate) = (SigningKey::generate()?, write(dir, "step.pem", &ca.certificate().to_pem())?);
    let (x, y) = provisioner.public().as_bytes()[1..].split_at(32);
    let jwk =
        json!({"kty": "EC", "crv": "P-256", "kid": "1", "use": "sig", "alg": "ES256", "x": encode(x), "y": encode(y)});
    let settings = json!({
        "root": certificate, "crt": certificate, "key": write(dir, "step.key", &ca.key().to_pem())?,
        "address": address, "dnsNames": ["127.0.0.1"],
        "authority": {"provisioners": [{"type": "JWK", "name": "bench", "key": jwk}]},
    });
    let mut command = on_first_core("step-ca");
    command.env("STEPPATH", dir).arg(write(dir, "step.json", &settings.to_string())?);
    let request = move |key: &SigningKey| {
        let (aud, jti) = (format!("https://{address}/1.0/sign"), Uid::random()?);
        let claims = json!({"iss": "bench", "sub": "a1", "aud": aud, "jti": jti, "nbf": now(), "exp": now() + 300});
        let signed = [json!({"alg": "ES256", "kid": "1"}), claims].map(|part| encode(part.to_string())).join(".");
        let token = format!("{signed}.{}", encode(provisioner.sign(signed.as_bytes())?.0));
        Ok(json!({"csr": ca::request(key)?, "ott": token}).to_string())
    };
    let process = Process::start(&mut command, address)?;
    Ok(Peer { name: versioned("step-ca")?, process, ca, route: "/1.0/sign", request: Box::new(request) })
}
