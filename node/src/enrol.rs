//! From a join token to a filled identity directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenantry_core::{Agent, Bundle, Credential, ErrorKind, Identity, Result, SigningKey, ca, statement};
use zeroize::Zeroizing;

use crate::client::{Client, Url, one_line};
use crate::directory::{CERT, Directory, ENROL_KEY, KEY, NEXT_KEY};
use crate::home::{Home, jwt_file_from_environment, read_jwt};
use crate::policies::Journal;
use crate::shared::{Shared, poll_from, position};
use crate::token::{Admits, Token};
use crate::wire::{self, Enrol, Issued, Position};
use crate::{files, log, now};

/// Whether `dir` holds an identity.
pub fn is_enrolled(dir: &Path) -> bool {
    dir.join(CERT).exists()
}

/// Enrols `dir` with a join token, as `agent` unless the token fixes the name. See [`Enrolment::run`].
pub fn enroll(dir: &Path, token: &str, agent: Option<&Agent>) -> Result<Identity> {
    Enrolment::new(dir, token, agent, None)?.run()
}

/// Like [`enroll`], with the name as text, as the bindings take it.
pub fn enroll_named(dir: &Path, token: &str, agent: Option<&str>) -> Result<Identity> {
    // The token is checked first. If the caller has swapped the two, an error about the name would quote the secret.
    Token::parse_for(token, Admits::Node)?;
    enroll(dir, token, agent.map(|agent| agent.trim().parse()).transpose()?.as_ref())
}

/// Enrols `dir` with a new key, in place of an identity that is revoked, lapsed or damaged. Running nodes follow.
pub fn enroll_again(dir: &Path, token: &str, agent: Option<&Agent>) -> Result<Identity> {
    Enrolment::new(dir, token, agent, None)?.replace()
}

/// What it takes to enrol one directory.
pub struct Enrolment<'a> {
    /// As the user typed it, for messages and for the check for typing mistakes.
    dir: &'a Path,
    directory: Directory,
    token: Token,
    agent: Option<&'a Agent>,
    jwt_file: Option<PathBuf>,
}

impl<'a> Enrolment<'a> {
    /// The token of an issuer needs the file of a JWT, which `TENANTRY_JWT_FILE` names unless `jwt_file` does.
    pub fn new(dir: &'a Path, token: &str, agent: Option<&'a Agent>, jwt_file: Option<&Path>) -> Result<Self> {
        let token = Token::parse_for(token, Admits::Node)?;
        let invalid = |message| Err(ErrorKind::InvalidArgument.because(message));
        let jwt_file = match (token.admits == Admits::Workload, jwt_file) {
            (false, None) => None,
            (false, Some(_)) => return invalid("a JWT needs a token from `tenantry token create --issuer`"),
            (true, given) => match given.map(Path::to_owned).or_else(jwt_file_from_environment) {
                // Links stay unresolved, because a platform renews the JWT by pointing one at a new file.
                Some(file) => Some(std::path::absolute(&file).map_err(files::cannot("find", &file))?),
                None => {
                    return invalid("this token needs the workload's JWT; give --jwt-file, or set TENANTRY_JWT_FILE");
                }
            },
        };
        Ok(Self { dir, directory: Directory::new(dir)?, token, agent, jwt_file })
    }

    /// Enrols the directory. A retry after any failure is safe.
    ///
    /// A directory that is already enrolled keeps its identity, and the token stays unspent. It takes the token's
    /// address if that is new. Either way, a line in the log says what happened.
    pub fn run(&self) -> Result<Identity> {
        let (directory, dir) = (&self.directory, self.dir);
        if !is_enrolled(dir) {
            files::create_directory(dir)?;
            let _lock = directory.lock()?;
            if !is_enrolled(dir) {
                // A key that the operator put here is used; otherwise a new one is made.
                let key = if directory.has(KEY) { directory.key(KEY)? } else { directory.pending_key(ENROL_KEY)? };
                return self.request(&key);
            }
        }
        let (leaf, home) = (directory.credential()?.leaf().clone(), directory.home()?);
        if directory.certified_pending_key(&leaf).is_some() {
            let _lock = directory.lock()?;
            directory.promote_key(&leaf)?;
        }
        let (identity, dir) = (leaf.identity(), dir.display());
        if home.endpoint.key != self.token.endpoint.key || self.agent.is_some_and(|agent| *agent != identity.agent) {
            return Err(ErrorKind::InvalidArgument.because(format!(
                "{dir} is already enrolled as {identity}, under another name or region key; use another directory, or \
                 `tenantry enroll --replace`"
            )));
        }
        if home.jwt_file.is_some() && self.jwt_file.is_some() && home.jwt_file != self.jwt_file {
            let _lock = directory.lock()?;
            directory.write_home(&directory.home()?.with_jwt_file(self.jwt_file.clone()))?;
        }
        let unused = "the token was not used; to enrol with it, run `tenantry enroll --replace`";
        match self.take_address(&home) {
            Ok(Some(url)) => {
                log::warn(&format!("{dir} is already enrolled as {identity}, and now dials {url}; {unused}"))
            }
            Ok(None) => log::warn(&format!("{dir} is already enrolled as {identity}, so {unused}")),
            Err(error) => return Err(error.context(format!("{dir} is already enrolled, and keeps its address"))),
        }
        Ok(identity.clone())
    }

    /// Moves the directory to the token's address, if it knows none of its URLs and the region answers there.
    fn take_address(&self, home: &Home) -> Result<Option<Url>> {
        let (node, offered) = (Shared::open(self.directory.path(), false)?, self.token.endpoints());
        let known = node.endpoints();
        if offered.iter().all(|endpoint| known.contains(endpoint)) {
            return Ok(None);
        }
        let new = offered.iter().filter(|endpoint| !known.contains(endpoint));
        let client = Client::any_of(new.cloned().collect())?.for_secrets();
        match node.poll(&client, 0) {
            Ok(_) => node.move_to(client.endpoint()).map(|()| Some(client.endpoint().url.clone())),
            // A start-up script may go on giving the token of the first enrolment long after the region has moved.
            Err(_) if offered.iter().any(|it| known.contains(it) || home.has_left(&it.url)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Enrols the directory with a new key, in place of an identity that is revoked, lapsed or damaged.
    pub fn replace(&self) -> Result<Identity> {
        let directory = &self.directory;
        files::create_directory(self.dir)?;
        let _lock = directory.lock()?;
        if let Ok(previous) = directory.credential() {
            directory.promote_key(previous.leaf())?;
        }
        let (left_over, attempt) = (directory.has(ENROL_KEY), || self.request(&directory.pending_key(ENROL_KEY)?));
        match attempt() {
            // The pending key is from an enrolment whose reply was lost and which was then revoked, so a new one is needed.
            Err(error) if left_over && error.kind() == ErrorKind::Revoked => {
                directory.discard(ENROL_KEY).and_then(|()| attempt())
            }
            outcome => outcome,
        }
    }

    fn request(&self, key: &Arc<SigningKey>) -> Result<Identity> {
        let client = Client::any_of(self.token.endpoints())?.for_secrets();
        let enrol = Enrol {
            secret: self.token.secret(),
            agent: self.agent.cloned(),
            csr: ca::request(key)?,
            iat: Some(now()),
            policies: true,
            jwt: self.jwt_file.as_deref().map(read_jwt).transpose()?,
        };
        let reply = client.post("/v1/enroll", &Zeroizing::new(wire::to_json(&enrol)?), 0)?;
        let issued: Issued = wire::from_json("the region's reply", reply)?;

        let home = Home::new(issued.region.clone(), client.endpoint().clone()).with_jwt_file(self.jwt_file.clone());
        let mut bundle = accept(&issued, &home.empty_bundle(), key)?;
        while bundle.policies().is_incomplete() {
            let poll = poll_from(&bundle, 0, Position { handed_back: true, ..position(&bundle) });
            let poll = statement::sign(&poll, &Credential::new(issued.leaf.clone(), key.clone())?)?;
            bundle = apply(&bundle, &client.post("/v1/bundle", &poll, 0)?)?;
        }
        install(&self.directory, &home.moved_to(client.endpoint(), &bundle), &issued, &bundle)
    }
}

fn install(directory: &Directory, home: &Home, issued: &Issued, bundle: &Bundle) -> Result<Identity> {
    let previous = directory.credential().ok();
    directory.write_home(home)?;
    Journal::replace(directory.path(), bundle)?;
    directory.write_bundle(bundle)?;
    if previous.is_none() {
        directory.retire(KEY, issued, bundle)?;
    }
    if directory.has(NEXT_KEY) {
        directory.retire(NEXT_KEY, issued, bundle)?;
        directory.discard(NEXT_KEY)?;
    }
    directory.install(issued, previous.as_ref(), bundle)?;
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
