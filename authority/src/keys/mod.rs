//! Where a service's private keys are kept. The rest of the crate sees a key only as a [`KeySigner`].
//!
//! Unless they are in the clear, secrets in the store are encrypted under one data key. What protects that key is the
//! service's [`Custody`]. A PKCS#11 token also holds the signing keys themselves, and the store then only names them.

mod custody;
mod pkcs11;
mod uri;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use custody::{Custody, KEY_FILE};
use custody::{DataKey, Unlocked};
use serde::{Deserialize, Serialize};
use tenantry_core::keys::Signature;
use tenantry_core::{Fingerprint, KeySigner, PublicKey, SigningKey, text};
use zeroize::Zeroizing;

use crate::error::{Error, Result};
use crate::lock;

/// Names the file of the passphrase, in place of the one that the service recorded.
pub const PASSPHRASE_VARIABLE: &str = "TENANTRY_PASSPHRASE_FILE";

/// Where an operator wants a service's private keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Keys {
    /// Encrypted under the passphrase in this file.
    Passphrase(PathBuf),
    /// In the PKCS#11 token with this URI (RFC 7512).
    Token(String),
}

/// What the store holds for one signing key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum StoredKey {
    /// The key itself, as PEM.
    Clear(Zeroizing<String>),
    /// Its PKCS#8 form, under the data key.
    Encrypted { public: PublicKey, encrypted: String },
    /// The `CKA_ID` of its objects in the token.
    InToken { public: PublicKey, id: String },
}

/// The vaults that a process has opened for one directory, so that it asks for a passphrase or a PIN only once.
pub(crate) struct Keyring {
    dir: PathBuf,
    passphrase_file: Option<PathBuf>,
    vaults: Mutex<Vec<Arc<Vault>>>,
}

impl Keyring {
    pub(crate) fn new(dir: &Path, passphrase_file: Option<PathBuf>) -> Arc<Self> {
        let from_environment = || std::env::var_os(PASSPHRASE_VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from);
        Arc::new(Self {
            dir: dir.into(),
            passphrase_file: passphrase_file.or_else(from_environment),
            vaults: Mutex::default(),
        })
    }

    /// The vault of this custody. It is unlocked when a key is first needed.
    pub(crate) fn vault(&self, custody: &Custody) -> Arc<Vault> {
        let mut vaults = lock(&self.vaults);
        if let Some(known) = vaults.iter().find(|vault| vault.custody == *custody) {
            return known.clone();
        }
        // A passphrase that was given at the start is not for a custody that the service has moved to since.
        let passphrase_file = self.passphrase_file.clone().filter(|_| vaults.is_empty());
        let vault =
            Arc::new(Vault { custody: custody.clone(), dir: self.dir.clone(), passphrase_file, unlocked: None.into() });
        vaults.push(vault.clone());
        vault
    }

    /// A vault with a new data key. Without `keys`, that is kept in a file of the directory.
    pub(crate) fn create(&self, keys: Option<&Keys>) -> Result<Arc<Vault>> {
        let (custody, unlocked) = Custody::create(keys, &self.dir)?;
        let vault = self.vault(&custody);
        *lock(&vault.unlocked) = Some(unlocked.into());
        Ok(vault)
    }
}

/// Makes, opens and destroys the secrets of one custody.
pub(crate) struct Vault {
    pub(crate) custody: Custody,
    dir: PathBuf,
    passphrase_file: Option<PathBuf>,
    unlocked: Mutex<Option<Arc<Unlocked>>>,
}

impl Vault {
    /// Reads the passphrase or logs in to the token, unless that is done. A failure is not remembered.
    pub(crate) fn unlock(&self) -> Result<()> {
        self.unlocked().map(drop)
    }

    pub(crate) fn is_unlocked(&self) -> bool {
        self.custody == Custody::Clear || lock(&self.unlocked).is_some()
    }

    fn unlocked(&self) -> Result<Arc<Unlocked>> {
        let mut unlocked = lock(&self.unlocked);
        if let Some(unlocked) = &*unlocked {
            return Ok(unlocked.clone());
        }
        Ok(unlocked.insert(self.custody.unlock(&self.dir, self.passphrase_file.as_deref())?.into()).clone())
    }

    /// A new signing key. A token makes it itself, and never gives it out.
    pub(crate) fn generate(&self, label: &str) -> Result<StoredKey> {
        match &self.unlocked()?.token {
            Some(token) => token.generate(label).map(|(public, id)| StoredKey::InToken { public, id }),
            None => self.import(&SigningKey::generate()?, label),
        }
    }

    pub(crate) fn import(&self, key: &SigningKey, label: &str) -> Result<StoredKey> {
        let public = *key.public();
        match &*self.unlocked()? {
            Unlocked { token: Some(token), .. } => Ok(StoredKey::InToken { public, id: token.import(key, label)? }),
            Unlocked { data_key: None, .. } => Ok(StoredKey::Clear(key.to_pem())),
            _ => Ok(StoredKey::Encrypted {
                public,
                encrypted: text::encode(self.encrypt(public.fingerprint(), key.pkcs8())?),
            }),
        }
    }

    pub(crate) fn export(&self, key: &StoredKey) -> Result<SigningKey> {
        match key {
            StoredKey::Clear(pem) => SigningKey::from_pem(pem.as_bytes()).map_err(Error::damaged),
            StoredKey::Encrypted { public, encrypted } => {
                let encrypted = text::decode("a key", encrypted).map_err(Error::damaged)?;
                SigningKey::from_pkcs8(&self.decrypt(public.fingerprint(), &encrypted)?).map_err(Error::damaged)
            }
            StoredKey::InToken { .. } => Err(Error::KeysNotExtractable),
        }
    }

    /// A signer that unlocks the vault at its first signature, so that reading a service needs no secret.
    pub(crate) fn signer(self: &Arc<Self>, key: &StoredKey) -> Result<Arc<dyn KeySigner>> {
        match key {
            StoredKey::Clear(_) => Ok(Arc::new(self.export(key)?)),
            StoredKey::Encrypted { public, .. } | StoredKey::InToken { public, .. } => Ok(Arc::new(LockedKey {
                vault: self.clone(),
                stored: key.clone(),
                public: *public,
                opened: OnceLock::new(),
            })),
        }
    }

    /// Whether the key still exists. One in a token may have been destroyed since a backup named it.
    pub(crate) fn holds(&self, key: &StoredKey) -> Result<bool> {
        match (key, &self.unlocked()?.token) {
            (StoredKey::InToken { id, .. }, Some(token)) => token.holds(id),
            _ => Ok(true),
        }
    }

    /// Destroys a key that the store no longer names. Only a token has anything left to do.
    pub(crate) fn destroy(&self, key: &StoredKey) -> Result<()> {
        match (key, &self.unlocked()?.token) {
            (StoredKey::InToken { id, .. }, Some(token)) => token.destroy(id),
            _ => Ok(()),
        }
    }

    /// Destroys what protects the data key, because the service never came to use it, or no longer does.
    pub(crate) fn discard(&self) -> Result<()> {
        match &self.custody {
            Custody::KeyFile => match tenantry_node::files::erase(&self.dir.join(KEY_FILE)) {
                // A running service erases it too.
                Err(error) if self.dir.join(KEY_FILE).exists() => Err(error.into()),
                _ => Ok(()),
            },
            Custody::Token { wrapping_key, .. } => {
                self.unlocked()?.token.iter().try_for_each(|it| it.destroy(wrapping_key))
            }
            Custody::Clear | Custody::Passphrase { .. } => Ok(()),
        }
    }

    /// A secret in the form for the store. It is bound to the fingerprint of the key that it gives.
    pub(crate) fn encrypt(&self, of: Fingerprint, secret: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let encrypt = |key: &DataKey| key.encrypt(&of.0, secret);
        self.unlocked()?.data_key.as_ref().map_or_else(|| Ok(secret.to_vec()), encrypt).map(Zeroizing::new)
    }

    pub(crate) fn decrypt(&self, of: Fingerprint, stored: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let Some(key) = &self.unlocked()?.data_key else { return Ok(stored.to_vec().into()) };
        key.decrypt(&of.0, stored).ok_or_else(|| match self.custody {
            Custody::KeyFile => Error::KeyFileWrong { path: self.dir.join(KEY_FILE) },
            _ => Error::damaged(format!("the key {of} does not decrypt")),
        })
    }
}

struct LockedKey {
    vault: Arc<Vault>,
    stored: StoredKey,
    public: PublicKey,
    opened: OnceLock<SigningKey>,
}

impl KeySigner for LockedKey {
    fn public(&self) -> &PublicKey {
        &self.public
    }

    fn sign(&self, message: &[u8]) -> tenantry_core::Result<Signature> {
        if let Some(key) = self.opened.get() {
            return key.sign(message);
        }
        if let (StoredKey::InToken { id, .. }, Some(token)) = (&self.stored, &self.vault.unlocked()?.token) {
            return Ok(token.sign(id, message)?);
        }
        let key = self.vault.export(&self.stored)?;
        self.opened.get_or_init(|| key).sign(message)
    }
}
