//! P-256 keys, their fingerprints, the signer interface, and randomness.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use p256::pkcs8::EncodePrivateKey;
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use x509_parser::oid_registry::{OID_EC_P256, OID_KEY_TYPE_EC_PUBLIC_KEY};
use x509_parser::x509::SubjectPublicKeyInfo;
use zeroize::Zeroizing;

use crate::text::{self, serde_as_text};
use crate::{Error, ErrorKind, Result};

fn no_randomness(_: ring::error::Unspecified) -> Error {
    ErrorKind::Internal.because("the system's random number generator failed")
}

/// Random bytes from the operating system. No state is kept, so a forked child never repeats its parent.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(no_randomness)?;
    Ok(bytes)
}

/// A SHA-256 digest, of a public key or of a certificate. It prints and parses as hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// The digest of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        let mut out = [0; 32];
        out.copy_from_slice(digest(&SHA256, bytes).as_ref());
        Self(out)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Fingerprint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = |_| ErrorKind::Malformed.because("a fingerprint is 64 hexadecimal digits");
        hex::FromHex::from_hex(text).map(Self).map_err(malformed)
    }
}

serde_as_text!(Fingerprint);

/// A P-256 public key. It prints and parses as the base64url of its uncompressed point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey([u8; 65]);

impl PublicKey {
    /// Takes an uncompressed SEC1 point.
    pub fn from_bytes(point: &[u8]) -> Result<Self> {
        let point = <[u8; 65]>::try_from(point).ok().filter(|point| point[0] == 4);
        point.map(Self).ok_or_else(not_p256)
    }

    /// Takes the key of a DER certificate, without judging the certificate.
    pub fn from_certificate(der: &[u8]) -> Result<Self> {
        Self::from_spki(crate::cert::parse(der)?.public_key())
    }

    pub(crate) fn from_spki(spki: &SubjectPublicKeyInfo<'_>) -> Result<Self> {
        let curve = spki.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
        if spki.algorithm.algorithm != OID_KEY_TYPE_EC_PUBLIC_KEY || curve != Some(OID_EC_P256) {
            return Err(not_p256());
        }
        Self::from_bytes(&spki.subject_public_key.data)
    }

    /// The uncompressed SEC1 point.
    pub fn as_bytes(&self) -> &[u8; 65] {
        &self.0
    }

    /// The digest of the uncompressed point.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.0)
    }

    pub(crate) fn verify(&self, message: &[u8], signature: &[u8]) -> Result<()> {
        ring::signature::UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &self.0)
            .verify(message, signature)
            .map_err(|_| ErrorKind::BadSignature.because("the signature does not match its key or its content"))
    }
}

fn not_p256() -> Error {
    ErrorKind::Malformed.because("the public key is not an uncompressed P-256 key; use the curve prime256v1")
}

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::encode(self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&text::decode("the public key", text)?)
    }
}

serde_as_text!(PublicKey);

/// A P-256 private key that signs and need not be readable, such as one in a hardware token.
pub trait KeySigner: Send + Sync {
    /// The public half.
    fn public(&self) -> &PublicKey;

    /// Hashes `message` with SHA-256 and signs it with ECDSA.
    fn sign(&self, message: &[u8]) -> Result<Signature>;
}

impl<S: KeySigner + ?Sized> KeySigner for &S {
    fn public(&self) -> &PublicKey {
        S::public(self)
    }

    fn sign(&self, message: &[u8]) -> Result<Signature> {
        S::sign(self, message)
    }
}

impl<S: KeySigner + ?Sized> KeySigner for Arc<S> {
    fn public(&self) -> &PublicKey {
        S::public(self)
    }

    fn sign(&self, message: &[u8]) -> Result<Signature> {
        S::sign(self, message)
    }
}

/// An ECDSA signature as JWS and PKCS#11 write it: `r` and then `s`, in 32 big-endian bytes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub [u8; 64]);

impl Signature {
    /// The DER form, which X.509 and TLS use.
    pub fn to_der(&self) -> Vec<u8> {
        yasna::construct_der(|der| {
            der.write_sequence(|integers| self.0.chunks(32).for_each(|it| integers.next().write_bigint_bytes(it, true)))
        })
    }
}

/// A P-256 private key in memory. Its `Debug` shows only the fingerprint.
pub struct SigningKey {
    pair: EcdsaKeyPair,
    pkcs8: Zeroizing<Vec<u8>>,
    public: PublicKey,
}

impl SigningKey {
    /// A new random key.
    pub fn generate() -> Result<Self> {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new());
        Self::from_pkcs8(pkcs8.map_err(no_randomness)?.as_ref())
    }

    /// Takes a DER PKCS#8 key.
    pub fn from_pkcs8(der: &[u8]) -> Result<Self> {
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, der, &SystemRandom::new())
            .map_err(|_| unusable_key())?;
        let public = PublicKey::from_bytes(pair.public_key().as_ref())?;
        Ok(Self { pair, pkcs8: Zeroizing::new(der.to_vec()), public })
    }

    /// Takes the first private key of a PEM file, in PKCS#8 or SEC1.
    pub fn from_pem(file: &[u8]) -> Result<Self> {
        let block = text::pem_blocks(file).into_iter().flatten().find(|block| block.tag().ends_with("PRIVATE KEY"));
        let block = block.ok_or_else(unusable_key)?;
        let der = Zeroizing::new(block.into_contents());
        // ring reads only PKCS#8 that includes the public key. Converting to that is slow, so it comes second.
        Self::from_pkcs8(&der).or_else(|_| {
            let key = p256::SecretKey::from_der(&der).map_err(|_| unusable_key())?;
            Self::from_pkcs8(key.to_pkcs8_der().map_err(|_| unusable_key())?.as_bytes())
        })
    }

    /// The key as DER PKCS#8.
    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    /// The private scalar, in 32 big-endian bytes.
    pub fn scalar(&self) -> Result<Zeroizing<Vec<u8>>> {
        let key = p256::SecretKey::from_der(&self.pkcs8).map_err(|_| unusable_key())?;
        Ok(Zeroizing::new(Zeroizing::new(key.to_bytes()).to_vec()))
    }

    /// The key as PEM PKCS#8.
    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(text::to_pem("PRIVATE KEY", &self.pkcs8))
    }

    /// The public half.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }
}

impl KeySigner for SigningKey {
    fn public(&self) -> &PublicKey {
        &self.public
    }

    fn sign(&self, message: &[u8]) -> Result<Signature> {
        let signature = self.pair.sign(&SystemRandom::new(), message).map_err(no_randomness)?;
        let wrong_length = |_| ErrorKind::Internal.because("a P-256 signature does not have 64 bytes");
        signature.as_ref().try_into().map(Signature).map_err(wrong_length)
    }
}

fn unusable_key() -> Error {
    ErrorKind::Malformed.because(
        "no unencrypted P-256 private key in PKCS#8 or SEC1 was found; convert a P-256 key with \
         `openssl pkcs8 -topk8 -nocrypt -in OLD -out key.pem`, or enrol again to replace a key of another kind",
    )
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.public.fingerprint())
    }
}
