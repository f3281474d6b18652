//! From a join token to a filled identity directory.

use std::path::Path;
use std::sync::Arc;

use tenantry_core::{Agent, Bundle, Credential, ErrorKind, Identity, Result, SigningKey, ca, statement};
use zeroize::Zeroizing;

use crate::client::{Client, one_line};
use crate::directory::{CERT, Directory, ENROL_KEY, Home, KEY, NEXT_KEY};
use crate::policies::Journal;
use crate::shared::poll_from;
use crate::token::{Admits, Token};
use crate::wire::{self, Enrol, Issued};
use crate::{files, log, now};

/// Whether `dir` holds an identity.
pub fn is_enrolled(dir: &Path) -> bool {
    dir.join(CERT).exists()
}

/// Enrols `dir` with a join token, as `agent` unless the token fixes the name.
///
/// A retry after any failure is safe. A directory that is already enrolled is left as it is, and the token unspent.
pub fn enroll(dir: &Path, token: &str, agent: Option<&Agent>) -> Result<Identity> {
    let token = Token::parse_for(token, Admits::Node)?;
    let directory = Directory::new(dir)?;
    if !is_enrolled(dir) {
        files::create_directory(dir)?;
        let _lock = directory.lock()?;
        if !is_enrolled(dir) {
            // A key that the operator put here is used; otherwise a new one is made.
            let key = if directory.has(KEY) { directory.key(KEY)? } else { directory.pending_key(ENROL_KEY)? };
            return request(&directory, &token, agent, &key);
        }
    }
    let leaf = directory.credential()?.leaf().clone();
    if directory.certified_pending_key(&leaf).is_some() {
        let _lock = directory.lock()?;
        directory.promote_key(&leaf)?;
    }
    let identity = leaf.identity();
    if directory.home()?.endpoint.key != token.endpoint.key || agent.is_some_and(|agent| *agent != identity.agent) {
        return Err(ErrorKind::InvalidArgument.because(format!(
            "{} is already enrolled as {identity}, under another name or region key; use another directory, or \
             `tenantry enroll --replace`",
            dir.display()
        )));
    }
    Ok(identity.clone())
}

/// Like [`enroll`], with the name as text, as the bindings take it.
pub fn enroll_named(dir: &Path, token: &str, agent: Option<&str>) -> Result<Identity> {
    // The token is checked first. If the caller has swapped the two, an error about the name would quote the secret.
    Token::parse_for(token, Admits::Node)?;
    enroll(dir, token, agent.map(|agent| agent.trim().parse()).transpose()?.as_ref())
}

/// Enrols `dir` with a new key, in place of an identity that is revoked, lapsed or damaged. Running nodes follow.
pub fn enroll_again(dir: &Path, token: &str, agent: Option<&Agent>) -> Result<Identity> {
    let token = Token::parse_for(token, Admits::Node)?;
    let directory = Directory::new(dir)?;
    files::create_directory(dir)?;
    let _lock = directory.lock()?;
    if let Ok(previous) = directory.credential() {
        directory.promote_key(previous.leaf())?;
    }
    let (left_over, attempt) =
        (directory.has(ENROL_KEY), || request(&directory, &token, agent, &directory.pending_key(ENROL_KEY)?));
    match attempt() {
        // The pending key is from an enrolment whose reply was lost and which was then revoked, so a new one is needed.
        Err(error) if left_over && error.kind() == ErrorKind::Revoked => {
            directory.discard(ENROL_KEY).and_then(|()| attempt())
        }
        outcome => outcome,
    }
}

fn request(directory: &Directory, token: &Token, agent: Option<&Agent>, key: &Arc<SigningKey>) -> Result<Identity> {
    let client = Client::new(&token.endpoint)?;
    client.authenticate()?;
    let enrol = Enrol {
        secret: token.secret(),
        agent: agent.cloned(),
        csr: ca::request(key)?,
        iat: Some(now()),
        policies: true,
    };
    let reply = client.post("/v1/enroll", &Zeroizing::new(wire::to_json(&enrol)?), 0)?;
    let issued: Issued = wire::from_json("the region's reply", reply)?;

    let home = Home::new(issued.region.clone(), token.endpoint.clone());
    let mut bundle = accept(&issued, &home.empty_bundle(), key)?;
    while bundle.policies().is_incomplete() {
        let poll = statement::sign(&poll_from(&bundle, 0), &Credential::new(issued.leaf.clone(), key.clone())?)?;
        bundle = apply(&bundle, &client.post("/v1/bundle", &poll, 0)?)?;
    }
    let previous = directory.credential().ok();
    directory.write_home(&home)?;
    Journal::replace(directory.path(), &bundle)?;
    directory.write_bundle(&bundle)?;
    if previous.is_none() {
        directory.retire(KEY, &issued, &bundle)?;
    }
    if directory.has(NEXT_KEY) {
        directory.retire(NEXT_KEY, &issued, &bundle)?;
        directory.discard(NEXT_KEY)?;
    }
    directory.install(&issued, previous.as_ref(), &bundle)?;
    Ok(issued.leaf.identity().clone())
}

/// Checks that the pinned region certified `key`, and returns the bundle that shows it.
pub(crate) fn accept(issued: &Issued, bundle: &Bundle, key: &SigningKey) -> Result<Bundle> {
    let bundle = issued.update.as_ref().map_or_else(|| Ok(bundle.clone()), |update| apply(bundle, update))?;
    if issued.leaf.key() != key.public() || issued.leaf.identity().region != *bundle.region() {
        return Err(ErrorKind::Untrusted.because("the reply holds a certificate for another key or region"));
    }
    bundle.verify_leaf(issued.leaf.clone(), issued.leaf.validity().not_before)?;
    issued.warning.as_deref().inspect(|warning| log::warn(&one_line(warning)));
    Ok(bundle)
}

pub(crate) fn apply(bundle: &Bundle, update: &str) -> Result<Bundle> {
    let (bundle, skipped) = bundle.apply(update, now())?;
    skipped.iter().for_each(|error| log::warn(&error.to_string()));
    Ok(bundle)
}
