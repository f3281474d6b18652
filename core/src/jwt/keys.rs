//! An issuer's public keys, as a JWK set (RFC 7517).

use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::JwtError;
use crate::Result;
use crate::error::check_size;
use crate::text::{self, Excerpt};

/// Only public-key algorithms are listed, so that neither `none` nor a public key used as an HMAC secret passes.
pub(super) const ALGORITHMS: [&str; 9] =
    ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"];
/// The most keys in a set, which bounds the cost of a JWT that names none.
pub(super) const MAX_KEYS: usize = 32;
const MAX_FILE: usize = 256 << 10;

/// The public keys of one issuer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeySet {
    keys: Vec<Key>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Key {
    kid: Option<String>,
    alg: Option<String>,
    #[serde(flatten)]
    material: Material,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kty")]
enum Material {
    #[serde(rename = "RSA")]
    Rsa { n: String, e: String },
    #[serde(rename = "EC")]
    Weierstrass { crv: String, x: String, y: String },
    #[serde(rename = "OKP")]
    Edwards { crv: String, x: String },
}

impl KeySet {
    /// Reads a JWK set. Keys of other kinds, and keys for encryption, are left out.
    pub fn parse(file: &[u8]) -> Result<Self> {
        check_size("the key set", file.len(), MAX_FILE)?;
        let set: Option<Value> = serde_json::from_slice(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)).ok();
        let listed = set.as_ref().and_then(|set| set["keys"].as_array()).ok_or(JwtError::NotAKeySet)?;
        if listed.iter().any(|key| !key["d"].is_null() || !key["k"].is_null()) {
            return Err(JwtError::PrivateKey.into());
        }
        let keys = listed.iter().filter(|key| key["use"] != "enc").filter_map(|key| Key::deserialize(key).ok());
        let is_usable = |key: &Key| ALGORITHMS.iter().any(|algorithm| key.verify(algorithm, b"", b"").is_some());
        match keys.filter(is_usable).collect::<Vec<_>>() {
            keys if keys.is_empty() => Err(JwtError::NoUsableKey.into()),
            keys if keys.len() > MAX_KEYS => Err(JwtError::TooManyKeys.into()),
            keys => Ok(Self { keys }),
        }
    }

    pub(super) fn verify(&self, algorithm: &str, id: Option<&str>, message: &[u8], signature: &[u8]) -> Result<()> {
        let wrong_algorithm = || Err(JwtError::Algorithm { found: Excerpt::of(algorithm) }.into());
        if !ALGORITHMS.contains(&algorithm) {
            return wrong_algorithm();
        }
        let named = self.keys.iter().filter(|key| id.is_none() || key.kid.is_none() || key.kid.as_deref() == id);
        if named.clone().next().is_none() {
            return Err(JwtError::UnknownKey { id: Excerpt::of(id.unwrap_or_default()) }.into());
        }
        match named.filter_map(|key| key.verify(algorithm, message, signature)).max() {
            Some(true) => Ok(()),
            Some(false) => Err(JwtError::Signature.into()),
            None => wrong_algorithm(),
        }
    }
}

impl Key {
    /// Whether the signature holds, or `None` if this key is not for the algorithm.
    fn verify(&self, algorithm: &str, message: &[u8], signed: &[u8]) -> Option<bool> {
        if self.alg.as_ref().is_some_and(|own| own != algorithm) {
            return None;
        }
        let bytes = |encoded: &str| text::decode("", encoded.trim_end_matches('=')).ok();
        let (scheme, key): (&dyn VerificationAlgorithm, _) = match &self.material {
            Material::Rsa { n, e } => {
                let parameters = match algorithm {
                    "RS256" => &signature::RSA_PKCS1_2048_8192_SHA256,
                    "RS384" => &signature::RSA_PKCS1_2048_8192_SHA384,
                    "RS512" => &signature::RSA_PKCS1_2048_8192_SHA512,
                    "PS256" => &signature::RSA_PSS_2048_8192_SHA256,
                    "PS384" => &signature::RSA_PSS_2048_8192_SHA384,
                    "PS512" => &signature::RSA_PSS_2048_8192_SHA512,
                    _ => return None,
                };
                // Some platforms write the modulus with a leading zero, which ring refuses.
                let n: Vec<_> = bytes(n)?.into_iter().skip_while(|byte| *byte == 0).collect();
                return Some(RsaPublicKeyComponents { n, e: bytes(e)? }.verify(parameters, message, signed).is_ok());
            }
            Material::Weierstrass { crv, x, y } => {
                let scheme = match (crv.as_str(), algorithm) {
                    ("P-256", "ES256") => &signature::ECDSA_P256_SHA256_FIXED,
                    ("P-384", "ES384") => &signature::ECDSA_P384_SHA384_FIXED,
                    _ => return None,
                };
                (scheme, [vec![4], bytes(x)?, bytes(y)?].concat())
            }
            Material::Edwards { crv, x } if crv == "Ed25519" && algorithm == "EdDSA" => {
                (&signature::ED25519, bytes(x)?)
            }
            Material::Edwards { .. } => return None,
        };
        Some(UnparsedPublicKey::new(scheme, key).verify(message, signed).is_ok())
    }
}
