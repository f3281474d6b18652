//! The node's half of enrolment by a host program, whose half is [`HostCa`](tenantry_core::host_ca::HostCa).
//!
//! Such a directory has no region service. Open nodes watch it, and the host program renews it by these same calls.

use std::path::Path;

use tenantry_core::{Bundle, ErrorKind, Identity, Leaf, Result, ca};

use crate::client::Endpoint;
use crate::directory::{Directory, ENROL_KEY, own_record};
use crate::home::Home;
use crate::wire::Issued;
use crate::{files, is_enrolled, now};

const MARKER: &str = "hosted";
/// Stands where a region's URL would. The name is reserved, so it can never resolve.
const NO_SERVICE: &str = "https://hosted.invalid";

/// Whether a host program, and no region service, keeps `dir` fresh.
pub(crate) fn is_hosted(dir: &Path) -> bool {
    dir.join(MARKER).exists()
}

fn check_not_served(dir: &Path) -> Result<()> {
    if is_enrolled(dir) && !is_hosted(dir) {
        let message = format!("{} is enrolled with a region service; use another directory", dir.display());
        return Err(ErrorKind::InvalidArgument.because(message));
    }
    Ok(())
}

/// Makes a key in `dir` and returns a PEM certificate request for it. Until [`install`], the key stays the same.
pub fn request(dir: &Path) -> Result<String> {
    check_not_served(dir)?;
    let directory = Directory::new(dir)?;
    files::create_directory(dir)?;
    let _lock = directory.lock()?;
    if let Ok(current) = directory.credential() {
        directory.promote_key(current.leaf())?;
    }
    ca::request(&*directory.pending_key(ENROL_KEY)?)
}

/// Installs the PEM certificate that answers a [`request`], and the CA's bundle. With no certificate, only the bundle
/// changes. The first bundle pins the CA, so it must arrive by a channel that the caller trusts; so must later ones.
pub fn install(dir: &Path, certificate: Option<&[u8]>, bundle: &[u8]) -> Result<Identity> {
    check_not_served(dir)?;
    let (directory, bundle) = (Directory::new(dir)?, Bundle::from_json(bundle)?);
    let _lock = directory.lock()?;
    let previous = is_enrolled(dir).then(|| directory.credential()).transpose()?;
    if previous.is_some() {
        check_successor(&directory.bundle(&directory.home()?)?, &bundle)?;
    }
    let Some(certificate) = certificate else {
        let missing = || ErrorKind::InvalidArgument.because("the first installation needs a certificate");
        let identity = previous.ok_or_else(missing)?.leaf().identity().clone();
        return directory.write_bundle(&bundle).map(|()| identity);
    };

    let leaf = bundle.verify_leaf(Leaf::from_pem(certificate)?, now())?.leaf().clone();
    if directory.certified_pending_key(&leaf).is_none()
        && previous.as_ref().is_none_or(|it| it.leaf().key() != leaf.key())
    {
        let message = format!("the certificate is for no key in {}; send the CA a new request", dir.display());
        return Err(ErrorKind::InvalidArgument.because(message));
    }
    let (region, identity) = (bundle.region().clone(), leaf.identity().clone());
    let endpoint = Endpoint { url: NO_SERVICE.parse()?, key: bundle.key(), behind_proxy: false };
    files::write(&dir.join(MARKER), b"A host program renews this identity.\n", files::PUBLIC)?;
    directory.write_home(&Home::new(region.clone(), endpoint))?;
    directory.write_bundle(&bundle)?;
    let issued = Issued { region, leaf, chain: String::new(), update: None, warning: None };
    directory.install(&issued, previous.as_ref(), &bundle).map(|()| identity)
}

fn check_successor(old: &Bundle, new: &Bundle) -> Result<()> {
    if new.key() != old.key() || new.region() != old.region() {
        return Err(ErrorKind::Untrusted.because("the bundle is of another CA than this directory's; use a new one"));
    }
    if new.cursor() < old.cursor() {
        return Err(ErrorKind::Replayed.because("the bundle is older than the installed one; get the CA's newest"));
    }
    let still_revoked = |uid| own_record(new).is_some_and(|record| record.revoked.nodes.contains_key(uid));
    if let Some(uid) = own_record(old).and_then(|record| record.revoked.nodes.keys().find(|uid| !still_revoked(*uid))) {
        let message = format!("the bundle takes back the revocation of {uid}; make one with the whole list");
        return Err(ErrorKind::Replayed.because(message));
    }
    Ok(())
}
