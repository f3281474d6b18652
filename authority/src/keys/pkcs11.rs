//! Keys in a PKCS#11 token. None of them can be read out of it.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error as TokenError, RvError};
use cryptoki::mechanism::Mechanism;
use cryptoki::mechanism::aead::GcmParams;
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::Slot;
use tenantry_core::keys::{self, Signature};
use tenantry_core::{Fingerprint, PublicKey, SigningKey, text};
use tenantry_node::files;
use zeroize::Zeroizing;

use super::uri::Uri;
use crate::error::{Error, Result};
use crate::lock;

/// The DER of the curve P-256's object identifier, as `CKA_EC_PARAMS` takes it.
const P256: [u8; 10] = [0x06, 0x08, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07];
/// `CKA_EC_POINT` is the point inside a DER octet string, which has this header.
const POINT_HEADER: [u8; 2] = [0x04, 65];
const NONCE: usize = 12;

/// A process initialises each module once.
static MODULES: Mutex<BTreeMap<PathBuf, Pkcs11>> = Mutex::new(BTreeMap::new());
/// The digests of the URIs and PINs that were refused. They are not tried again, because a token locks after a few tries.
static REFUSED: Mutex<Vec<Fingerprint>> = Mutex::new(Vec::new());

pub(super) struct Token {
    uri: Uri,
    module: Pkcs11,
    idle: Mutex<Vec<Handles>>,
}

/// A session that is logged in, with the objects that it has found.
struct Handles {
    session: Session,
    found: HashMap<String, ObjectHandle>,
}

impl Handles {
    fn find(&mut self, class: ObjectClass, id: &str) -> Result<ObjectHandle> {
        if let Some(handle) = self.found.get(id) {
            return Ok(*handle);
        }
        let handle = self.session.find_objects(&[Attribute::Class(class), Attribute::Id(id.into())])?.pop();
        Ok(*self.found.entry(id.into()).or_insert(handle.ok_or_else(|| Error::KeyNotInToken { id: id.into() })?))
    }
}

impl From<TokenError> for Error {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Pkcs11(code, function) => Self::TokenFailed { cause: format!("{function} gave {code:?}") },
            other => Self::TokenFailed { cause: other.to_string() },
        }
    }
}

/// The attributes of a new object that stays in the token, and its id.
fn identify(label: &str) -> Result<(Vec<Attribute>, String)> {
    let id = text::encode(keys::random::<12>()?);
    let label = Attribute::Label(format!("tenantry {label}").into());
    Ok((vec![Attribute::Token(true), Attribute::Id(id.clone().into()), label], id))
}

fn secret(common: &[Attribute], more: impl IntoIterator<Item = Attribute>) -> Vec<Attribute> {
    let protection = [Attribute::Private(true), Attribute::Sensitive(true), Attribute::Extractable(false)];
    common.iter().cloned().chain(protection).chain(more).collect()
}

impl Token {
    pub(super) fn open(uri: Uri) -> Result<Self> {
        let mut modules = lock(&MODULES);
        let unloadable = |error: TokenError| Error::TokenModule { path: uri.module.clone(), cause: error.to_string() };
        let module = match modules.get(&uri.module) {
            Some(module) => module.clone(),
            None => Pkcs11::new(&uri.module).map_err(unloadable)?,
        };
        match module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
            Ok(()) | Err(TokenError::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => {}
            Err(error) => return Err(unloadable(error)),
        }
        modules.insert(uri.module.clone(), module.clone());
        drop(modules);
        let token = Self { uri, module, idle: Mutex::default() };
        token.with(|_| Ok(())).map(|()| token)
    }

    fn slot(&self) -> Result<Slot> {
        let mut matching = Vec::new();
        for slot in self.module.get_slots_with_token()? {
            let info = self.module.get_token_info(slot)?;
            let matches = |(name, wanted): (&&str, &String)| match *name {
                "token" => info.label() == wanted,
                "serial" => info.serial_number() == wanted,
                "manufacturer" => info.manufacturer_id() == wanted,
                "model" => info.model() == wanted,
                _ => slot.id().to_string() == *wanted,
            };
            matching.extend((info.token_initialized() && self.uri.selectors.iter().all(matches)).then_some(slot));
        }
        match matching[..] {
            [slot] => Ok(slot),
            _ => Err(Error::TokenNotFound { uri: self.uri.token(), found: matching.len() }),
        }
    }

    fn log_in(&self) -> Result<Handles> {
        let session = self.module.open_rw_session(self.slot()?)?;
        let pin = files::read_line(&self.uri.pin_file, 1024).map_err(|error| error.context("no PIN for the token"))?;
        let attempt = Fingerprint::of(Zeroizing::new(format!("{}\n{}", self.uri, *pin)).as_bytes());
        let wrong = || Error::PinWrong { file: self.uri.pin_file.clone() };
        let mut refused = lock(&REFUSED);
        if refused.contains(&attempt) {
            return Err(wrong());
        }
        match session.login(UserType::User, Some(&pin.as_str().into())) {
            Ok(()) | Err(TokenError::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => {
                Ok(Handles { session, found: HashMap::new() })
            }
            Err(TokenError::Pkcs11(RvError::PinIncorrect | RvError::PinLenRange | RvError::PinInvalid, _)) => {
                refused.push(attempt);
                Err(wrong())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Runs `work` in a session. If one that was idle fails, the token may have restarted, and a new one is tried.
    fn with<T>(&self, work: impl Fn(&mut Handles) -> Result<T>) -> Result<T> {
        let attempt = |mut handles: Handles| work(&mut handles).inspect(|_| lock(&self.idle).push(handles));
        let idle = lock(&self.idle).pop();
        idle.and_then(|handles| attempt(handles).ok()).map_or_else(|| attempt(self.log_in()?), Ok)
    }

    /// Makes a P-256 key, and returns its public half and its id.
    pub(super) fn generate(&self, label: &str) -> Result<(PublicKey, String)> {
        let (common, id) = identify(label)?;
        let public = [&common[..], &[Attribute::EcParams(P256.into()), Attribute::Verify(true)]].concat();
        let private = secret(&common, [Attribute::Sign(true)]);
        let point = self.with(|Handles { session, .. }| {
            let (public, _) = session.generate_key_pair(&Mechanism::EccKeyPairGen, &public, &private)?;
            Ok(session.get_attributes(public, &[AttributeType::EcPoint])?.pop())
        })?;
        let Some(Attribute::EcPoint(point)) = point else {
            return Err(Error::TokenFailed { cause: "it does not give the public key".into() });
        };
        // Some tokens leave the header out.
        Ok((PublicKey::from_bytes(&point[point.len().saturating_sub(65)..])?, id))
    }

    pub(super) fn import(&self, key: &SigningKey, label: &str) -> Result<String> {
        let (mut common, id) = identify(label)?;
        common.extend([Attribute::KeyType(KeyType::EC), Attribute::EcParams(P256.into())]);
        let point = Attribute::EcPoint([&POINT_HEADER[..], key.public().as_bytes()].concat());
        let public =
            [&common[..], &[Attribute::Class(ObjectClass::PUBLIC_KEY), Attribute::Verify(true), point]].concat();
        let value = Attribute::Value(key.scalar()?.to_vec());
        let private = secret(&common, [Attribute::Class(ObjectClass::PRIVATE_KEY), Attribute::Sign(true), value]);
        self.with(|Handles { session, .. }| {
            Ok(session.create_object(&private).and_then(|_| session.create_object(&public))?)
        })?;
        Ok(id)
    }

    pub(super) fn sign(&self, id: &str, message: &[u8]) -> Result<Signature> {
        let signature = self.with(|handles| {
            let key = handles.find(ObjectClass::PRIVATE_KEY, id)?;
            Ok(handles.session.sign(&Mechanism::Ecdsa, key, &Fingerprint::of(message).0)?)
        })?;
        signature
            .try_into()
            .map(Signature)
            .map_err(|_| Error::TokenFailed { cause: "its signature is not 64 bytes".into() })
    }

    pub(super) fn holds(&self, id: &str) -> Result<bool> {
        self.with(|Handles { session, .. }| Ok(!session.find_objects(&[Attribute::Id(id.into())])?.is_empty()))
    }

    pub(super) fn destroy(&self, id: &str) -> Result<()> {
        self.with(|Handles { session, .. }| {
            Ok(session
                .find_objects(&[Attribute::Id(id.into())])?
                .into_iter()
                .try_for_each(|it| session.destroy_object(it))?)
        })
    }

    /// Encrypts `data_key` under a new AES key, and returns that key's id with the result.
    pub(super) fn wrap(&self, data_key: &[u8]) -> Result<(String, Vec<u8>)> {
        let (common, id) = identify("wrapping key")?;
        let template =
            secret(&common, [Attribute::ValueLen(32.into()), Attribute::Encrypt(true), Attribute::Decrypt(true)]);
        let wrapped = self.with(|Handles { session, .. }| {
            let (key, mut nonce) = (session.generate_key(&Mechanism::AesKeyGen, &template)?, keys::random::<NONCE>()?);
            let encrypted =
                session.encrypt(&Mechanism::AesGcm(GcmParams::new(&mut nonce, &[], 128.into())?), key, data_key);
            Ok([&nonce[..], &encrypted.inspect_err(|_| drop(session.destroy_object(key)))?].concat())
        })?;
        Ok((id, wrapped))
    }

    pub(super) fn unwrap(&self, id: &str, wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let (nonce, encrypted) =
            wrapped.split_first_chunk::<NONCE>().ok_or_else(|| Error::damaged("its data key is cut"))?;
        self.with(|handles| {
            let (key, mut nonce) = (handles.find(ObjectClass::SECRET_KEY, id)?, *nonce);
            let mechanism = Mechanism::AesGcm(GcmParams::new(&mut nonce, &[], 128.into())?);
            Ok(handles.session.decrypt(&mechanism, key, encrypted)?.into())
        })
    }
}
