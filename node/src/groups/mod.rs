//! The keys of groups at a node: the public halves that it seals to, and the private halves that it opens with.
//!
//! Both come from the region on request. Each kind is also kept in a file, which serves while the region is down and
//! which the node can do without.

mod member;
mod sender;

use std::sync::Arc;

use serde::de::DeserializeOwned;
use tenantry_core::bundle::MAX_BUNDLE;
use tenantry_core::{ErrorKind, Result};
use zeroize::Zeroizing;

use crate::client::Client;
use crate::shared::Shared;
use crate::{files, hosted, log, wire};

/// What a node remembers of groups. Nothing here waits for a lock, so a forked child cannot hang on one.
#[derive(Default)]
pub(crate) struct State {
    member: member::State,
    sender: sender::State,
}

impl Shared {
    fn client_for_groups(&self) -> Result<Client> {
        if hosted::is_hosted(self.directory.path()) {
            let message = "the keys of groups come from a region service, and a host program enrolled this node";
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        self.client()
    }

    /// The content of one of the two files. One that is missing or damaged counts as empty.
    fn load<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        if !self.directory.has(name) {
            return Ok(T::default());
        }
        let path = self.directory.path().join(name);
        match files::read(&path, MAX_BUNDLE).and_then(|json| wire::from_stored_json(&Zeroizing::new(json))) {
            Err(error) if error.kind() == ErrorKind::UnsupportedVersion => Err(error.context(path.display())),
            Err(error) => {
                log::warn(&format!("{} is ignored, and the region is asked instead: {error}", path.display()));
                Ok(T::default())
            }
            loaded => loaded,
        }
    }

    /// Runs `write` under the directory's lock, unless the directory is read-only. A failure is only logged, because the
    /// caller already has the keys.
    fn try_to_save(self: &Arc<Self>, write: impl FnOnce() -> Result<()>) {
        if !self.read_only
            && let Err(error) = self.directory.lock().and_then(|_lock| write())
        {
            log::warn(&format!("cannot store the keys of a group: {error}"));
        }
    }
}
