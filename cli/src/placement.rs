//! The flags that say where a service keeps its store and its keys, and `move`.

use std::path::PathBuf;

use clap::ArgGroup;
use tenantry_authority::{Keys, PASSPHRASE_VARIABLE, Placement, Role};
use tenantry_core::Result;

use crate::args::{note, print};
use crate::service::Dir;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// An empty PostgreSQL database, as postgres://USER@HOST/DATABASE. PGPASSWORD gives a password that the URL lacks
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Keep the keys in this token: pkcs11:token=LABEL?module-path=LIBRARY&pin-source=FILE
    #[arg(long, value_name = "pkcs11:URI", conflicts_with = "passphrase_file")]
    keys: Option<String>,
    /// Encrypt the keys under the one line of this file, which is read again from there unless TENANTRY_PASSPHRASE_FILE
    /// names another
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Flags {
    fn keys(&self) -> Option<Keys> {
        self.keys.clone().map(Keys::Token).or(self.passphrase_file.clone().map(Keys::Passphrase))
    }

    /// For a new service. Whoever has set the variable expects its keys to be encrypted.
    pub(crate) fn placement(&self) -> Placement {
        let variable = std::env::var_os(PASSPHRASE_VARIABLE).filter(|file| !file.is_empty());
        let mut placement = Placement::default();
        placement.store.clone_from(&self.store);
        placement.keys = self.keys().or(variable.map(|file| Keys::Passphrase(file.into())));
        placement
    }
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("to").required(true).args(["store", "keys", "passphrase_file"])))]
pub(crate) struct Move {
    #[command(flatten)]
    dir: Dir,
    #[command(flatten)]
    to: Flags,
}

impl Move {
    pub(crate) fn run(self, role: Role) -> Result<()> {
        let service = self.dir.open_unread()?;
        let Some(keys) = self.to.keys() else {
            // The database may be out of reach at its old address, so the role counts only where it can be read.
            service.status().map_or(Ok(()), |_| self.dir.open(role).map(drop))?;
            service.move_store(&self.to.store.unwrap_or_default())?;
            return print("the store is in PostgreSQL; copy the directory to each further server");
        };
        self.dir.open(role)?.move_keys(&keys)?;
        note(
            "warning: earlier backups, snapshots and a database's log still hold the keys as they were; destroy those and any idle copy of store.key, and take a new backup",
        );
        print(if matches!(keys, Keys::Token(_)) {
            "the keys are in the token"
        } else {
            "the keys are under the passphrase"
        })
    }
}
