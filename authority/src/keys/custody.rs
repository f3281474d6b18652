//! What protects a service's data key: nothing, a file, a passphrase or a token.

use std::path::{Path, PathBuf};

use argon2::{Algorithm, Argon2, Params, Version};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use tenantry_core::{keys, text};
use tenantry_node::files;
use zeroize::Zeroizing;

use super::Keys;
use super::pkcs11::Token;
use super::uri::Uri;
use crate::error::{Error, Result};

/// The file that holds the data key of a service on PostgreSQL that has neither a passphrase nor a token.
pub(crate) const KEY_FILE: &str = "store.key";
const KEY_FILE_PREFIX: &str = "tenantry-store-key-1:";
const MAX_PASSPHRASE: usize = 4096;
/// The second choice of RFC 9106 for Argon2id.
const MEMORY_KIB: u32 = 64 << 10;
const PASSES: u32 = 3;
const LANES: u32 = 4;
const CONTEXT: &[u8] = b"tenantry-data-key";

/// The field names are part of the store format. Binary values are base64url.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Custody {
    /// There is no data key. Only the mode of the SQLite file protects the keys.
    #[default]
    Clear,
    /// The data key is in the directory.
    KeyFile,
    /// It is encrypted under the Argon2id hash of a passphrase.
    Passphrase { file: PathBuf, salt: String, data_key: String },
    /// It is encrypted under the AES key in the token that has the id `wrapping_key`.
    Token { uri: String, wrapping_key: String, data_key: String },
}

pub(super) struct Unlocked {
    pub(super) data_key: Option<DataKey>,
    pub(super) token: Option<Token>,
}

impl Custody {
    pub(crate) fn is_token(&self) -> bool {
        matches!(self, Self::Token { .. })
    }

    /// The word for it in a status.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Clear | Self::KeyFile => "file",
            Self::Passphrase { .. } => "passphrase",
            Self::Token { .. } => "pkcs11",
        }
    }

    /// The same custody, with its token reached by another URI. It is `None` unless it is a token's.
    pub(crate) fn at_uri(&self, uri: &str) -> Result<Option<Self>> {
        let Self::Token { wrapping_key, data_key, .. } = self.clone() else { return Ok(None) };
        Ok(Some(Self::Token { uri: uri.parse::<Uri>()?.to_string(), wrapping_key, data_key }))
    }

    pub(super) fn create(keys: Option<&Keys>, dir: &Path) -> Result<(Self, Unlocked)> {
        let secret = Zeroizing::new(keys::random::<32>()?);
        let (custody, token) = match keys {
            None => {
                let line = Zeroizing::new([KEY_FILE_PREFIX, &Zeroizing::new(text::encode(&secret)), "\n"].concat());
                files::write(&dir.join(KEY_FILE), line.as_bytes(), files::SECRET)?;
                (Self::KeyFile, None)
            }
            Some(Keys::Passphrase(file)) => {
                let (file, salt) =
                    (std::path::absolute(file).map_err(files::cannot("find", file))?, keys::random::<16>()?);
                let data_key = text::encode(hash_passphrase(&file, &salt)?.encrypt(CONTEXT, &*secret)?);
                (Self::Passphrase { file, salt: text::encode(salt), data_key }, None)
            }
            Some(Keys::Token(uri)) => {
                let uri: Uri = uri.parse()?;
                let token = Token::open(uri.clone())?;
                let (wrapping_key, wrapped) = token.wrap(&*secret)?;
                (Self::Token { uri: uri.to_string(), wrapping_key, data_key: text::encode(wrapped) }, Some(token))
            }
        };
        Ok((custody, Unlocked { data_key: Some(DataKey::new(&*secret)?), token }))
    }

    /// `passphrase_file` takes the place of the recorded one.
    pub(super) fn unlock(&self, dir: &Path, passphrase_file: Option<&Path>) -> Result<Unlocked> {
        let decode = |encoded| text::decode("the data key", encoded).map_err(Error::damaged);
        let (secret, token) = match self {
            Self::Clear => return Ok(Unlocked { data_key: None, token: None }),
            Self::KeyFile => {
                let path = dir.join(KEY_FILE);
                let line =
                    files::read_line(&path, MAX_PASSPHRASE).map_err(|it| it.context("the store's keys need it"))?;
                let secret = line.strip_prefix(KEY_FILE_PREFIX).and_then(|encoded| text::decode("", encoded).ok());
                (Zeroizing::new(secret.filter(|it| it.len() == 32).ok_or(Error::KeyFileWrong { path })?), None)
            }
            Self::Passphrase { file, salt, data_key } => {
                let file = passphrase_file.unwrap_or(file);
                let secret = hash_passphrase(file, &decode(salt)?)?.decrypt(CONTEXT, &decode(data_key)?);
                (secret.ok_or_else(|| Error::PassphraseWrong { file: file.into() })?, None)
            }
            Self::Token { uri, wrapping_key, data_key } => {
                let token = Token::open(uri.parse()?)?;
                (token.unwrap(wrapping_key, &decode(data_key)?)?, Some(token))
            }
        };
        Ok(Unlocked { data_key: Some(DataKey::new(&secret)?), token })
    }
}

fn hash_passphrase(file: &Path, salt: &[u8]) -> Result<DataKey> {
    let passphrase = files::read_line(file, MAX_PASSPHRASE).map_err(|cause| Error::PassphraseUnreadable { cause })?;
    let mut hash = Zeroizing::new([0; 32]);
    let params = Params::new(MEMORY_KIB, PASSES, LANES, None).map_err(Error::damaged)?;
    let argon2 = Argon2::new(Algorithm::Argon2id, Version::V0x13, params);
    argon2.hash_password_into(passphrase.as_bytes(), salt, &mut *hash).map_err(Error::damaged)?;
    DataKey::new(&*hash)
}

/// An AES-256-GCM key. What it encrypts starts with a random nonce.
pub(super) struct DataKey(LessSafeKey);

impl DataKey {
    fn new(secret: &[u8]) -> Result<Self> {
        let key =
            UnboundKey::new(&AES_256_GCM, secret).map_err(|_| Error::damaged("its data key has the wrong length"))?;
        Ok(Self(LessSafeKey::new(key)))
    }

    pub(super) fn encrypt(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>> {
        let (nonce, mut buffer) = (keys::random::<NONCE_LEN>()?, secret.to_vec());
        let tag =
            self.0.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(context), &mut buffer);
        Ok([&nonce[..], &buffer, tag.map_err(|_| Error::damaged("a secret is too long"))?.as_ref()].concat())
    }

    pub(super) fn decrypt(&self, context: &[u8], encrypted: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let (nonce, buffer) = encrypted.split_first_chunk()?;
        let mut buffer = Zeroizing::new(buffer.to_vec());
        let length =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), &mut buffer).ok()?.len();
        buffer.truncate(length);
        Some(buffer)
    }
}
