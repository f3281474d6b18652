//! `group-keys.json`: the private keys of the groups that this node is a member of.

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tenantry_core::group_key::WrappedKey;
use tenantry_core::{Fingerprint, Result, SigningKey, Uid, statement};
use zeroize::Zeroizing;

use crate::client::Client;
use crate::directory::own_record;
use crate::shared::Shared;
use crate::wire::{self, GroupKeyRequest, GroupKeys};
use crate::{Snapshot, now};

const FILE: &str = "group-keys.json";
/// The most keys that a node keeps. The region gives any other again when a message needs it.
const MAX_KEYS: usize = 256;
/// The most fingerprints that fit one request.
const WANTED_PER_REQUEST: usize = 512;

pub(super) type State = ArcSwap<Keyring>;

#[derive(Clone, Default)]
pub(super) struct Keyring {
    current: Option<Current>,
    /// The most recently fetched come first.
    keys: Vec<(Fingerprint, Arc<SigningKey>)>,
}

/// The keys that were current when the region last answered this enrolment.
#[derive(Clone, Serialize, Deserialize)]
struct Current {
    uid: Uid,
    keys: Vec<Fingerprint>,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    current: Option<Current>,
    keys: Vec<Zeroizing<String>>,
}

impl Keyring {
    fn find(&self, wanted: &[Fingerprint]) -> Option<Arc<SigningKey>> {
        self.keys.iter().find(|(fingerprint, _)| wanted.contains(fingerprint)).map(|(_, key)| key.clone())
    }

    /// This keyring, with the keys of `older` that it lacks.
    fn over(&self, older: &Self) -> Self {
        let mut seen = HashSet::new();
        let keys = self.keys.iter().chain(&older.keys).filter(|(fingerprint, _)| seen.insert(*fingerprint));
        let current = self.current.clone().or_else(|| older.current.clone());
        Self { current, keys: keys.take(MAX_KEYS).cloned().collect() }
    }

    /// Whether it has the current key of each of the node's groups, as far as the bundle tells.
    fn is_current(&self, snapshot: &Snapshot) -> bool {
        let is_revoked = |key| own_record(&snapshot.bundle).is_some_and(|it| it.revoked.group_keys.contains_key(key));
        let current = self.current.as_ref().filter(|current| current.uid == *snapshot.credential.leaf().uid());
        current.is_some_and(|current| !current.keys.iter().any(is_revoked))
    }
}

fn entry(key: SigningKey) -> (Fingerprint, Arc<SigningKey>) {
    (key.public().fingerprint(), Arc::new(key))
}

impl Shared {
    /// The key of one of this node's groups that is among `wanted`: from memory, from the file, or from the region.
    pub(crate) fn group_key_among(self: &Arc<Self>, wanted: &[Fingerprint]) -> Result<Option<Arc<SigningKey>>> {
        if let Some(key) = self.groups.member.load().find(wanted) {
            return Ok(Some(key));
        }
        if let Some(key) = self.remember(&self.stored_keyring()?).find(wanted) {
            return Ok(Some(key));
        }
        let client = self.client_for_groups()?;
        for some in wanted.chunks(WANTED_PER_REQUEST) {
            let fetched = self.fetch_group_keys(&client, some);
            if let Some(key) = fetched.map_err(|error| error.context("cannot fetch the group's key"))?.find(wanted) {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Fetches the current keys of this node's groups if it lacks them, so that it can open messages while the region is
    /// down. A failure is ignored: the next poll tries again, and a message that needs a key reports the cause.
    pub(crate) fn prefetch_group_keys(self: &Arc<Self>, client: &Client) {
        let snapshot = self.snapshot();
        if !snapshot.credential.leaf().groups().is_empty()
            && !self.groups.member.load().is_current(&snapshot)
            && self.stored_keyring().is_ok_and(|stored| !self.remember(&stored).is_current(&snapshot))
        {
            let _ = self.fetch_group_keys(client, &[]);
        }
    }

    fn fetch_group_keys(self: &Arc<Self>, client: &Client, wanted: &[Fingerprint]) -> Result<Keyring> {
        // Another process may have rekeyed the directory, and the region answers only the newest key.
        self.reload();
        let credential = &self.snapshot().credential;
        let request = statement::sign(&GroupKeyRequest { iat: now(), wanted: wanted.to_vec() }, credential)?;
        let GroupKeys { current, earlier } =
            wire::from_json("the region's reply", client.post("/v1/group-keys", &request, 0)?)?;
        let open = |wrapped: &WrappedKey| wrapped.open(credential.key()).map(entry);
        let keys = current.iter().chain(&earlier).take(MAX_KEYS).map(open).collect::<Result<Vec<_>>>()?;
        let fingerprints = keys.iter().take(current.len()).map(|(fingerprint, _)| *fingerprint).collect();
        let fetched =
            Keyring { current: Some(Current { uid: credential.leaf().uid().clone(), keys: fingerprints }), keys };

        self.remember(&fetched);
        self.try_to_save(|| {
            let Keyring { current, keys } = fetched.over(&self.stored_keyring()?);
            let stored = Stored { version: 1, current, keys: keys.iter().map(|(_, key)| key.to_pem()).collect() };
            self.directory.write_secret(FILE, Zeroizing::new(wire::to_json(&stored)?).as_bytes())
        });
        Ok(fetched)
    }

    fn stored_keyring(&self) -> Result<Keyring> {
        let Stored { current, keys, .. } = self.load(FILE)?;
        let keys = keys.iter().take(MAX_KEYS).filter_map(|pem| SigningKey::from_pem(pem.as_bytes()).ok());
        Ok(Keyring { current, keys: keys.map(entry).collect() })
    }

    fn remember(&self, newer: &Keyring) -> Arc<Keyring> {
        self.groups.member.rcu(|older| newer.over(older));
        self.groups.member.load_full()
    }
}
