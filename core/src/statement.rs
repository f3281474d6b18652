//! The one signed format: compact JWS (RFC 7515) with ES256, and a distinct `typ` for each purpose.
//!
//! A node names itself by its leaf, in `x5c`. A service's key is pinned rather than certified, so it names itself by
//! that key, in `jwk`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cert::MAX_CHAIN;
use crate::error::{check_size, check_version};
use crate::text::{self, Quoted};
use crate::{Credential, ErrorKind, Fingerprint, KeySigner, Leaf, PublicKey, Result};

/// The characters in an encoded signature.
pub(crate) const SIGNATURE_TEXT: usize = 86;

/// The payload of one kind of statement.
pub trait Claims: Serialize + DeserializeOwned {
    /// The header's `typ`, which keeps a statement from standing in for one of another kind.
    const TYP: &'static str;
    /// The most bytes in the compact form.
    const LIMIT: usize;
}

#[derive(Serialize, Deserialize)]
struct Header {
    alg: String,
    typ: String,
    /// The format version. A JOSE library that knows nothing of it leaves it out, which means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    v: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    x5c: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    jwk: Option<Jwk>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    crit: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct Jwk {
    kty: String,
    crv: String,
    x: String,
    y: String,
}

fn json(value: &impl Serialize) -> Result<String> {
    let failed = |error| ErrorKind::Internal.because(format!("cannot encode a statement: {error}"));
    let mut json = Vec::with_capacity(256);
    serde_json::to_writer(&mut json, value).map_err(failed)?;
    Ok(text::encode(json))
}

fn from_json<T: DeserializeOwned>(what: &str, encoded: &str) -> Result<T> {
    serde_json::from_slice(&text::decode(what, encoded)?)
        .map_err(|error| ErrorKind::Malformed.because(format!("{what} is malformed: {}", Quoted(&error.to_string()))))
}

fn header<C: Claims>(x5c: Vec<String>, jwk: Option<Jwk>) -> Result<String> {
    json(&Header { alg: "ES256".into(), typ: C::TYP.into(), v: Some(1), x5c, jwk, crit: None })
}

/// The encoded header of every statement of kind `C` that `leaf` signs.
pub(crate) fn leaf_header<C: Claims>(leaf: &Leaf) -> Result<String> {
    header::<C>(vec![leaf.to_string()], None)
}

pub(crate) fn sign_with_header<C: Claims>(header: &str, claims: &C, key: &dyn KeySigner) -> Result<String> {
    let payload = json(claims)?;
    let mut compact = String::with_capacity(header.len() + payload.len() + SIGNATURE_TEXT + 2);
    compact.extend([header, ".", &payload]);
    let signature = text::encode(key.sign(compact.as_bytes())?.0);
    compact.extend([".", &signature]);
    check_size(C::TYP, compact.len(), C::LIMIT)?;
    Ok(compact)
}

/// Signs `claims` as a node.
pub fn sign<C: Claims>(claims: &C, credential: &Credential) -> Result<String> {
    sign_with_header(&leaf_header::<C>(credential.leaf())?, claims, credential.key())
}

/// Signs `claims` as a service whose key others pin.
pub fn sign_with_key<C: Claims>(claims: &C, key: &dyn KeySigner) -> Result<String> {
    let (x, y) = key.public().as_bytes()[1..].split_at(32);
    let jwk = Jwk { kty: "EC".into(), crv: "P-256".into(), x: text::encode(x), y: text::encode(y) };
    sign_with_header(&header::<C>(Vec::new(), Some(jwk))?, claims, key)
}

/// A statement cut into its three parts, none of them read yet.
pub(crate) struct Parts<'a> {
    pub(crate) header: &'a str,
    signed: &'a str,
    payload: &'a str,
    signature: &'a str,
}

impl<'a> Parts<'a> {
    pub(crate) fn split<C: Claims>(compact: &'a str) -> Result<Self> {
        check_size(C::TYP, compact.len(), C::LIMIT)?;
        let parts = compact.rsplit_once('.').and_then(|(signed, signature)| {
            let (header, payload) = signed.rsplit_once('.')?;
            Some(Self { header, signed, payload, signature })
        });
        parts.ok_or_else(|| {
            ErrorKind::Malformed.because("the statement is not three parts joined by '.'; pass it whole")
        })
    }

    fn read_header<C: Claims>(&self) -> Result<Header> {
        let header: Header = from_json("the statement's header", self.header)?;
        if header.alg != "ES256" || header.crit.is_some() {
            return Err(ErrorKind::Malformed.because("the statement must use ES256, with no critical extension"));
        }
        if header.typ != C::TYP {
            let message = format!("the statement has typ {}, and '{}' is needed here", Quoted(&header.typ), C::TYP);
            return Err(ErrorKind::WrongPurpose.because(message));
        }
        check_version("the statement", header.v.unwrap_or(1))?;
        Ok(header)
    }

    /// The leaf that the header names as the signer.
    pub(crate) fn leaf<C: Claims>(&self) -> Result<Leaf> {
        match self.read_header::<C>()?.x5c.as_slice() {
            [] => Err(ErrorKind::Malformed.because("the statement has no certificate in x5c")),
            [leaf, rest @ ..] if rest.len() < MAX_CHAIN => leaf.parse(),
            _ => Err(ErrorKind::TooLarge.because(format!("x5c has more than {MAX_CHAIN} certificates"))),
        }
    }

    fn key<C: Claims>(&self) -> Result<PublicKey> {
        let jwk = self.read_header::<C>()?.jwk.filter(|jwk| jwk.kty == "EC" && jwk.crv == "P-256");
        let jwk = jwk.ok_or_else(|| ErrorKind::Malformed.because("the statement has no P-256 key in jwk"))?;
        PublicKey::from_bytes(&[vec![4], text::decode("jwk", &jwk.x)?, text::decode("jwk", &jwk.y)?].concat())
    }

    /// The claims, if `key` signed them. The caller has checked the header.
    pub(crate) fn claims<C: Claims>(&self, key: &PublicKey) -> Result<C> {
        let signature = text::decode("the signature", self.signature)?;
        if signature.len() != 64 {
            return Err(ErrorKind::Malformed.because("the signature is not 64 bytes; it may be cut short"));
        }
        key.verify(self.signed.as_bytes(), &signature)?;
        from_json("the statement's payload", self.payload)
    }
}

/// Reads a statement that the key of its own leaf signed. The caller must still verify that leaf.
pub fn read_self_signed<C: Claims>(compact: &str) -> Result<(Leaf, C)> {
    let parts = Parts::split::<C>(compact)?;
    let leaf = parts.leaf::<C>()?;
    let claims = parts.claims(leaf.key())?;
    Ok((leaf, claims))
}

/// Reads a statement that the key in its own header signed. The caller must still check that it trusts that key.
pub fn read_key_signed<C: Claims>(compact: &str) -> Result<(Fingerprint, C)> {
    let parts = Parts::split::<C>(compact)?;
    let key = parts.key::<C>()?;
    Ok((key.fingerprint(), parts.claims(&key)?))
}

/// Reads a statement that the key with fingerprint `pin` signed.
pub fn verify_pinned<C: Claims>(compact: &str, pin: Fingerprint) -> Result<C> {
    let (key, claims) = read_key_signed(compact)?;
    if key != pin {
        let message = format!("a {} is signed by key {key}, and key {pin} is pinned", C::TYP);
        return Err(ErrorKind::Untrusted.because(message));
    }
    Ok(claims)
}
