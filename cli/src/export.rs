//! `tenantry export`: an identity as PKCS#12, for clients that cannot read PEM.

use std::path::{Path, PathBuf};

use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use tenantry_core::cert::{CaCertificate, certificates_from_pem};
use tenantry_core::text::timestamp;
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::files::{self, Access, SECRET};
use zeroize::Zeroizing;

use crate::args::{note, print, read_file};
use crate::identity;

#[derive(clap::Args)]
#[command(
    after_help = "The file is a copy, and expires with the certificate in it: export again after each renewal.\n\n\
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
    let credential = identity::open(&dir)?.snapshot().credential.clone();
    let (leaf, mut store) = (credential.leaf(), KeyStore::new());
    let key = PrivateKey::from_der(credential.key().pkcs8()).map_err(failed)?;
    let above = read_file(&dir.join("cert.pem"), certificates_from_pem)?;
    let chain = std::iter::once(leaf.der()).chain(above[1..].iter().map(Vec::as_slice)).map(Certificate::from_der);
    let chain = chain.collect::<Result<Vec<_>, _>>().map_err(failed)?;
    let chain = PrivateKeyChain::new(leaf.key().fingerprint().0.to_vec(), key, chain);
    store.add_entry("tenantry", KeyStoreEntry::PrivateKeyChain(chain));
    for der in read_file(&dir.join("ca.pem"), certificates_from_pem)? {
        let alias = format!("ca-{:.16}", CaCertificate::from_der(&der)?.key().to_string());
        store.add_entry(&alias, KeyStoreEntry::Certificate(Certificate::from_der(&der).map_err(failed)?));
    }
    // A new file goes to the owner of the key, whoever owns the directory that it is written to.
    let access = Access::of(&dir.join("key.pem")).map(Access::secret);
    files::write_as(&out, &store.writer(&password).write().map_err(failed)?, SECRET, access)?;
    print(format!("exported {}, which holds until {}", leaf.identity(), timestamp(leaf.validity().not_after)))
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
