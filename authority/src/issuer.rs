//! A region's CAs from publication to retirement, and the record that lists them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::ca::RegionCa;
use tenantry_core::cert::CaCertificate;
use tenantry_core::record::{MAX_CAS, Record, Revocations, next_sequence};
use tenantry_core::text::timestamp;
use tenantry_core::{ErrorKind, KeySigner};

use crate::error::{Error, Result};
use crate::keys::StoredKey;
use crate::view::{Change, IssuingCa, State, View};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoredCa {
    pub(crate) certificate: CaCertificate,
    pub(crate) stage: Stage,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// It has its key, and signs from the time `from` until its successor takes over.
    Keyed { key: StoredKey, from: u64 },
    /// Its key is deleted. It stays in the record for its leaves, the last of which ends at `last_leaf`.
    Retired { last_leaf: u64 },
}

impl State {
    /// The CAs that have keys, with the time from which each signs: the current one, then any successor.
    pub(crate) fn keyed_cas(&self) -> impl Iterator<Item = (&CaCertificate, &StoredKey, u64)> {
        self.cas.iter().filter_map(|ca| match &ca.stage {
            Stage::Keyed { key, from } => Some((&ca.certificate, key, *from)),
            Stage::Retired { .. } => None,
        })
    }

    /// Whether nothing that `ca` or its leaves signed can still verify.
    fn is_obsolete(&self, ca: &StoredCa, prune_time: u64) -> bool {
        matches!(ca.stage, Stage::Retired { last_leaf } if last_leaf + self.settings.max_message_age < prune_time)
    }

    pub(crate) fn issuing_ca(&self, region_key: &dyn KeySigner) -> Result<Option<IssuingCa>> {
        let Some((certificate, key, _)) = self.keyed_cas().next() else { return Ok(None) };
        let ca: RegionCa<Arc<dyn KeySigner>> =
            RegionCa::new(self.name.clone(), certificate.clone(), key.signer()?).map_err(Error::damaged)?;
        let chain = self.endorsement.as_ref().map(|it| it.chain(region_key, &ca)).transpose()?;
        Ok(Some(IssuingCa { ca, chain: chain.unwrap_or_default() }))
    }
}

/// The next step of a rollover.
#[derive(PartialEq, Eq)]
pub(crate) enum Step {
    /// Publish a successor that signs after this many seconds.
    Publish(u64),
    /// Start signing with the successor.
    Switch,
    /// Make a CA and switch to it at once, because none is valid now: the region was down past its CA's end, or its
    /// clock was stepped.
    Replace,
    /// Remove obsolete CAs from the record.
    Retire,
}

impl View {
    /// The step that is due. CAs are made and switched by the wall clock `now`. They are removed only by `prune_time`,
    /// so that a clock that jumps ahead and back loses none.
    pub(crate) fn due(&self, now: u64, prune_time: u64) -> Option<Step> {
        let holds = |ca: &CaCertificate| ca.validity().contains(now) && ca.validity().contains(now + 1);
        let mut keyed = self.state.keyed_cas();
        let ((current, ..), next) = (keyed.next()?, keyed.next());
        let left = current.validity().not_after.saturating_sub(now);
        match next {
            Some((next, _, from)) if holds(next) && (from <= now || !holds(current)) => Some(Step::Switch),
            _ if !holds(current) => Some(Step::Replace),
            None if left <= self.state.settings.overlap() => Some(Step::Publish(left / 2)),
            _ => self.state.cas.iter().any(|ca| self.state.is_obsolete(ca, prune_time)).then_some(Step::Retire),
        }
    }
}

impl Change<'_> {
    /// Takes the step that is due, if any.
    pub(crate) fn roll(&mut self, prune_time: u64) -> Result<()> {
        match self.view.due(self.now, prune_time) {
            None => return Ok(()),
            Some(Step::Publish(delay)) => self.add_ca(delay)?,
            Some(Step::Switch) => self.switch()?,
            Some(Step::Replace) => self.add_ca(0).and_then(|()| self.switch())?,
            Some(Step::Retire) => self.edit(|state, _| {
                state.cas = state.cas.iter().filter(|ca| !state.is_obsolete(ca, prune_time)).cloned().collect();
                Ok(())
            })?,
        }
        self.publish(&Revocations::default())
    }

    /// Starts a rollover, unless one is under way, and returns the time from which the next CA signs.
    pub(crate) fn rotate(&mut self) -> Result<u64> {
        let left = self.view.issuing_ca()?.ca.certificate().validity().not_after.saturating_sub(self.now);
        if let Some((_, _, from)) = self.view.state.keyed_cas().nth(1) {
            return Ok(from);
        }
        // The switch waits one leaf lifetime, because by then every running node has fetched a bundle with the new CA.
        let settings = &self.view.state.settings;
        let delay = settings.leaf_ttl.min(settings.overlap() / 2).min(left / 2);
        self.add_ca(delay)?;
        self.publish(&Revocations::default())?;
        Ok(self.now + delay)
    }

    /// Switches to a new CA at once, and distrusts every earlier one.
    pub(crate) fn replace_cas(&mut self) -> Result<()> {
        self.view.record()?;
        let age = self.view.state.settings.max_message_age;
        let millis = self.millis;
        let old = self.edit(|state, _| {
            state.distrusted_at = millis;
            Ok(std::mem::take(&mut state.cas))
        })?;
        let cas = old.iter().map(|ca| (ca.certificate.key(), ca.certificate.validity().not_after + age)).collect();
        old.iter().for_each(|ca| self.note("distrust CA", ca.certificate.key()));
        self.add_ca(0)?;
        self.publish(&Revocations { cas, ..Revocations::default() })
    }

    pub(crate) fn add_ca(&mut self, delay: u64) -> Result<()> {
        let (now, from) = (self.now, self.now + delay);
        let key = StoredKey::generate()?;
        let ca = RegionCa::self_signed(&self.view.state.name, key.signer()?, now, self.view.state.settings.ca_ttl)?;
        self.note("publish CA", format!("{}, which signs from {}", ca.certificate().key(), timestamp(from)));
        if self.view.state.cas.len() >= MAX_CAS {
            let idle = |ca: &StoredCa| matches!(ca.stage, Stage::Retired { last_leaf } if last_leaf < now);
            let oldest = self.view.state.cas.iter().position(idle).ok_or(Error::TooManyCas)?;
            let gone = self.edit(|state, _| Ok(state.cas.remove(oldest)))?.certificate.key();
            self.note("retire CA early", format!("{gone}; messages that its leaves signed no longer verify"));
        }
        let stage = Stage::Keyed { key, from };
        self.edit(|state, _| {
            state.cas.push(StoredCa { certificate: ca.certificate().clone(), stage });
            Ok(())
        })
    }

    /// Destroys the key of every CA but the newest that has one.
    fn switch(&mut self) -> Result<()> {
        let last_leaf = self.last_leaf()?;
        let next = self.edit(|state, _| {
            let mut keyed = state.cas.iter_mut().rev().filter(|ca| matches!(ca.stage, Stage::Keyed { .. }));
            let next = keyed.next().map(|ca| ca.certificate.key());
            keyed.for_each(|ca| {
                ca.stage = Stage::Retired { last_leaf: last_leaf.min(ca.certificate.validity().not_after) }
            });
            Ok(next)
        })?;
        next.inspect(|next| self.note("switch CA", next));
        Ok(())
    }

    /// A time by which every leaf issued so far has ended, including those that the store lost in a restore.
    pub(crate) fn last_leaf(&self) -> Result<u64> {
        let stored = self.store.last_leaf_end()?.unwrap_or(0);
        Ok(stored.max(self.now + self.view.state.settings.leaf_ttl))
    }

    /// Signs the next record, with `added` among its revocations.
    pub(crate) fn publish(&mut self, added: &Revocations) -> Result<()> {
        self.publish_after(0, added)
    }

    /// Like [`publish`](Self::publish), with a sequence above `seen` too.
    pub(crate) fn publish_after(&mut self, seen: u64, added: &Revocations) -> Result<()> {
        let (view, millis) = (self.view.clone(), self.millis);
        let (previous, mut revoked) = view.record().map(|it| (it.sequence, it.revoked.clone())).unwrap_or_default();
        revoked.merge(added, self.now.min(self.store.prune_time()?));
        let record = Record {
            region: view.state.name.clone(),
            sequence: next_sequence(previous.max(seen), millis),
            cas: view.state.cas.iter().map(|ca| ca.certificate.clone()).collect(),
            revoked,
            max_message_age: view.state.settings.max_message_age,
            addresses: None,
            voided_tokens: None,
            foreign_cas: Default::default(),
        };
        self.store.mark_merged(record.sequence)?;
        self.edit(|state, mesh| {
            if *added != Revocations::default() {
                state.last_revocation = record.sequence;
            }
            mesh.publish_region(&record, &view.key, millis).map_err(|error| match error.kind() {
                ErrorKind::TooLarge => Error::RecordTooLarge(error),
                _ => error.into(),
            })
        })
    }
}
