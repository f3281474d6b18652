//! `tenantry export`: an identity as PKCS#12, for clients that cannot read PEM.

mod list;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, Pkcs12ImportPolicy, PrivateKey, PrivateKeyChain};
use tenantry_core::cert::{CaCertificate, certificates_from_pem};
use tenantry_core::text::timestamp;
use tenantry_core::{Error, ErrorKind, Leaf, Result};
use tenantry_node::Node;
use tenantry_node::files::{self, Access, SECRET};
use zeroize::Zeroizing;

use self::list::Export;
pub(crate) use self::list::FILE as LIST;
use crate::args::{note, print, read_file};
use crate::identity;

#[derive(clap::Args)]
#[command(
    after_help = "`tenantry refresh` rewrites the file after each renewal, for as long as the file exists. For that, \
    its path and password are kept in the identity directory.\n\n\
    Example:\n  tenantry export --dir ids/a1 --out a1.p12 --password-file a1.password"
)]
pub(crate) struct Args {
    /// The identity directory
    #[arg(long)]
    dir: PathBuf,
    /// The file to write. It holds the key and the region's CAs, so it is both key store and trust store
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The password. Other users can see arguments, so prefer --password-file or the variable
    #[arg(long, env = "TENANTRY_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// A file whose one line is the password
    #[arg(long, value_name = "FILE", required_unless_present = "password")]
    password_file: Option<PathBuf>,
}

pub(crate) fn run(Args { dir, out, password, password_file }: Args) -> Result<()> {
    let password =
        Zeroizing::new(password_file.map_or_else(|| Ok(password.unwrap_or_default()), |it| read_password(&it))?);
    if password.is_empty() || !password.chars().all(|c| matches!(c, ' '..='~')) {
        let message = "the password must be one line of printable ASCII, not empty, since Java opens no other";
        return Err(ErrorKind::InvalidArgument.because(message));
    }
    if password.trim() != *password {
        note("warning: the password starts or ends with a space, which counts as part of it");
    }
    // A PKCS#12 file starts as every DER sequence does. Anything else there was named by mistake.
    let is_key_store = |bytes: Vec<u8>| bytes.first().is_none_or(|first| *first == 0x30);
    if out.exists() && !(out.is_file() && is_key_store(files::read(&out, files::MAX_TEXT)?)) {
        let message = format!("{} exists and is not PKCS#12, so it is left as it is; name another", out.display());
        return Err(ErrorKind::InvalidArgument.because(message));
    }
    let node = identity::open(&dir)?;
    let export = Export { path: std::path::absolute(&out).map_err(files::cannot("find", &out))?, password };
    // A read-only directory can be exported too, but it cannot remember that.
    let lock = list::lock(&dir);
    let (leaf, store) = key_store(&node)?;
    write(&dir, &export, &store)?;
    if let Err(error) = lock.and_then(|_lock| list::add(&dir, export)) {
        note(format!("warning: `tenantry refresh` will not keep {} fresh: {error}", out.display()));
    }
    print(format!("exported {}, which holds until {}", leaf.identity(), timestamp(leaf.validity().not_after)))
}

/// Rewrites each export of `node` that is out of date, and passes its path to `rewritten`. One that fails does not
/// stop the others, and the error names them all.
pub(crate) fn rewrite_all(node: &Node, mut rewritten: impl FnMut(&Path)) -> Result<()> {
    let dir = node.dir();
    if !dir.join(LIST).exists() {
        return Ok(());
    }
    // The lock cannot be made in a read-only directory, where no other process writes the list either.
    let _lock = list::lock(dir).map(Some).or_else(|it| if it.kind() == ErrorKind::Io { Ok(None) } else { Err(it) })?;
    let ((leaf, store), mut failures) = (key_store(node)?, Vec::new());
    for export in list::read(dir)? {
        match is_stale(&export, &leaf, &store) {
            Ok(false) => {}
            Ok(true) => match write(dir, &export, &store) {
                Ok(()) => rewritten(&export.path),
                Err(error) => failures.push(error.to_string()),
            },
            Err(error) => failures.push(error.to_string()),
        }
    }
    if failures.is_empty() {
        return Ok(());
    }
    Err(ErrorKind::Io.because(format!("cannot keep an export fresh: {}", failures.join("; "))))
}

/// Whether an export's file lacks something of `fresh`. A file that was deleted is not wanted any more.
///
/// It fails unless the file is still a key store of this identity. Root may run the command, and whoever can edit the
/// list must not be able to make it overwrite another file.
fn is_stale(Export { path, password }: &Export, leaf: &Leaf, fresh: &KeyStore) -> Result<bool> {
    if !path.try_exists().map_err(files::cannot("read", path))? {
        return Ok(false);
    }
    let bytes = if path.is_file() { files::read(path, files::MAX_TEXT)? } else { Vec::new() };
    let is_own = |store: &KeyStore| {
        let first = store.private_key_chain().and_then(|(_, chain)| chain.certs().first());
        first.is_some_and(|it| Leaf::from_der(it.as_der()).is_ok_and(|it| it.identity() == leaf.identity()))
    };
    let Some(store) = KeyStore::from_pkcs12(&bytes, password, Pkcs12ImportPolicy::Strict).ok().filter(is_own) else {
        return Err(ErrorKind::InvalidArgument.because(format!(
            "{} is no longer the key store of {} that was exported, so it is left as it is; export it again, or \
             delete it",
            path.display(),
            leaf.identity(),
        )));
    };
    Ok(certificates(&store) != certificates(fresh))
}

/// A store's own leaf, and the CAs that it trusts.
fn certificates(store: &KeyStore) -> BTreeSet<&[u8]> {
    let of_entry = store.entries().filter_map(|(_, entry)| match entry {
        KeyStoreEntry::PrivateKeyChain(chain) => chain.certs().first(),
        KeyStoreEntry::Certificate(certificate) => Some(certificate),
        _ => None,
    });
    of_entry.map(Certificate::as_der).collect()
}

pub(crate) fn leaf_on_disk(dir: &Path) -> Result<Leaf> {
    read_file(&dir.join("cert.pem"), Leaf::from_pem)
}

/// The node's current leaf, and a key store that holds it.
fn key_store(node: &Node) -> Result<(Leaf, KeyStore)> {
    let (dir, credential) = (node.dir(), node.snapshot().credential.clone());
    let (leaf, mut store) = (credential.leaf(), KeyStore::new());
    let key = PrivateKey::from_der(credential.key().pkcs8()).map_err(failed)?;
    let chain = credential.certificates().map(Certificate::from_der).collect::<Result<Vec<_>, _>>().map_err(failed)?;
    let chain = PrivateKeyChain::new(leaf.key().fingerprint().0.to_vec(), key, chain);
    store.add_entry("tenantry", KeyStoreEntry::PrivateKeyChain(chain));
    for der in read_file(&dir.join("ca.pem"), certificates_from_pem)? {
        let alias = format!("ca-{:.16}", CaCertificate::from_der(&der)?.key().to_string());
        store.add_entry(&alias, KeyStoreEntry::Certificate(Certificate::from_der(&der).map_err(failed)?));
    }
    Ok((leaf.clone(), store))
}

fn write(dir: &Path, Export { path, password }: &Export, store: &KeyStore) -> Result<()> {
    // A new file goes to the owner of the key, whoever owns the directory that it is written to.
    let access = Access::of(&dir.join("key.pem")).map(Access::secret);
    files::write_as(path, &store.writer(password).write().map_err(failed)?, SECRET, access)
}

fn read_password(path: &Path) -> Result<String> {
    read_file(path, |file| {
        let text =
            str::from_utf8(file).map_err(|_| ErrorKind::Malformed.because("it is not UTF-8; save it as UTF-8"))?;
        let lines = text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']);
        // A password may itself consist of spaces, so a blank line is dropped only beside another line.
        let filled: Vec<_> = lines.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).collect();
        Ok(if let [line] = filled[..] { line } else { lines }.to_owned())
    })
}

fn failed(error: p12_keystore::error::Error) -> Error {
    ErrorKind::Internal.because(format!("cannot encode PKCS#12: {error}"))
}
