//! A region's CAs from publication to retirement, and the record that lists them.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use tenantry_core::ca::RegionCa;
use tenantry_core::cert::CaCertificate;
use tenantry_core::record::{MAX_CAS, Record, Revocations, VoidedTokens, next_sequence};
use tenantry_core::root::Endorsement;
use tenantry_core::text::timestamp;
use tenantry_core::{ErrorKind, KeySigner, keys, text};

use crate::error::{Error, Result};
use crate::keys::{StoredKey, Vault};
use crate::view::{Change, State, View};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoredCa {
    pub(crate) certificate: CaCertificate,
    pub(crate) stage: Stage,
    /// The PEM certificates that lead from its leaves to a company's root, if a company has certified it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) company_chain: Option<String>,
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

    /// The CA that signs.
    fn signing_ca(&self) -> Option<&StoredCa> {
        self.cas.iter().find(|ca| matches!(ca.stage, Stage::Keyed { .. }))
    }

    pub(crate) fn is_under_company(&self) -> bool {
        self.signing_ca().is_some_and(|ca| ca.company_chain.is_some())
    }

    /// Whether it issues under the same CA and chain as `other`, wherever the keys are kept.
    pub(crate) fn signs_like(&self, other: &Self) -> bool {
        let chain = |state: &Self| state.signing_ca().map(|ca| (ca.certificate.clone(), ca.company_chain.clone()));
        chain(self) == chain(other) && self.endorsement == other.endorsement
    }

    pub(crate) fn issuing_ca(&self, vault: &Arc<Vault>, region_key: &Arc<dyn KeySigner>) -> Result<Option<IssuingCa>> {
        let Some(StoredCa { certificate, stage: Stage::Keyed { key, .. }, company_chain }) = self.signing_ca() else {
            return Ok(None);
        };
        let ca = RegionCa::new(self.name.clone(), certificate.clone(), vault.signer(key)?).map_err(Error::damaged)?;
        let fabric = self.endorsement.clone().filter(|_| company_chain.is_none()).map(|it| (it, region_key.clone()));
        let chain = if fabric.is_some() { OnceLock::new() } else { company_chain.clone().unwrap_or_default().into() };
        Ok(Some(IssuingCa { ca, fabric, chain }))
    }
}

/// The CA that signs.
pub(crate) struct IssuingCa {
    pub(crate) ca: RegionCa<Arc<dyn KeySigner>>,
    /// A fabric root's endorsement of the region key, and that key.
    fabric: Option<(Endorsement, Arc<dyn KeySigner>)>,
    chain: OnceLock<String>,
}

impl IssuingCa {
    /// What follows a leaf in `cert.pem`. The way to a fabric root takes a signature, so it is made when first needed.
    pub(crate) fn chain(&self) -> Result<String> {
        match (self.chain.get(), &self.fabric) {
            (None, Some((endorsement, key))) => {
                let chain = endorsement.chain(key, &self.ca)?;
                Ok(self.chain.get_or_init(|| chain).clone())
            }
            (chain, _) => Ok(chain.cloned().unwrap_or_default()),
        }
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
        // Only the company can certify a successor. If it has not by the time that leaves would be cut short, one that
        // signs itself takes over, so that the region's own nodes go on working.
        let (settings, lifetime) = (&self.state.settings, current.validity().not_after - current.validity().not_before);
        let last_resort = self.state.is_under_company().then(|| (2 * settings.leaf_ttl).min(lifetime / 2));
        match next {
            Some((next, _, from)) if holds(next) && (from <= now || !holds(current)) => Some(Step::Switch),
            _ if !holds(current) => Some(Step::Replace),
            None if left <= last_resort.unwrap_or(u64::MAX).min(settings.overlap()) => Some(Step::Publish(left / 2)),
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
        if self.view.state.is_under_company() {
            return Err(Error::RotateUnderCompany);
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
        self.warn_if_leaving_company();
        let old = self.edit(|state, _| {
            (state.distrusted_at, state.requested_key) = (millis, None);
            Ok(std::mem::take(&mut state.cas))
        })?;
        let cas = old.iter().map(|ca| (ca.certificate.key(), ca.certificate.validity().not_after + age)).collect();
        old.iter().for_each(|ca| self.note("distrust CA", ca.certificate.key()));
        self.add_ca(0)?;
        self.publish(&Revocations { cas, ..Revocations::default() })
    }

    pub(crate) fn add_ca(&mut self, delay: u64) -> Result<()> {
        let (now, from) = (self.now, self.now + delay);
        let (key, State { name, settings, .. }) = (self.generate_key("CA")?, &self.view.state);
        let ca = RegionCa::self_signed(name, self.view.vault.signer(&key)?, now, settings.ca_ttl)?;
        self.note("publish CA", format!("{}, which signs from {}", ca.certificate().key(), timestamp(from)));
        self.warn_if_leaving_company();
        self.list_ca(ca.certificate(), Stage::Keyed { key, from }, None)
    }

    fn warn_if_leaving_company(&self) {
        if self.view.state.is_under_company() {
            let warning = "the next CA signs itself, so its leaves do not lead to the company's root; run \
                           `tenantry region csr` and `tenantry region adopt`";
            tracing::warn!("{warning}");
            self.note("leave company root", warning);
        }
    }

    pub(crate) fn list_ca(
        &mut self,
        certificate: &CaCertificate,
        stage: Stage,
        company_chain: Option<String>,
    ) -> Result<()> {
        let now = self.now;
        if self.view.state.cas.len() >= MAX_CAS {
            let idle = |ca: &StoredCa| matches!(ca.stage, Stage::Retired { last_leaf } if last_leaf < now);
            let oldest = self.view.state.cas.iter().position(idle).ok_or(Error::TooManyCas)?;
            let gone = self.edit(|state, _| Ok(state.cas.remove(oldest)))?.certificate.key();
            self.note("retire CA early", format!("{gone}; messages that its leaves signed no longer verify"));
        }
        self.edit(|state, _| {
            state.cas.push(StoredCa { certificate: certificate.clone(), stage, company_chain });
            Ok(())
        })
    }

    /// Destroys the key of every CA but the newest that has one.
    pub(crate) fn switch(&mut self) -> Result<()> {
        let last_leaf = self.last_leaf()?;
        let next = self.edit(|state, _| {
            let mut keyed = state.cas.iter_mut().rev().filter(|ca| matches!(ca.stage, Stage::Keyed { .. }));
            let next = keyed.next().map(|ca| ca.certificate.key());
            keyed.for_each(|ca| {
                ca.stage = Stage::Retired { last_leaf: last_leaf.min(ca.certificate.validity().not_after) };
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

    /// Signs a new record if the last one gives other addresses, or was signed by a release that gave none.
    pub(crate) fn announce_addresses(&mut self) -> Result<()> {
        let view = self.view.clone();
        let addresses = Some(view.state.settings.addresses(view.state.addresses_changed));
        if let Ok(grants) = view.grants() {
            return if grants.addresses == addresses { Ok(()) } else { self.publish_grants(grants.clone()) };
        }
        let record = view.record()?;
        let is_current = record.addresses == addresses && record.voided_tokens.is_some() == self.store.is_current()?;
        // A restored region signs a record anyway when it resumes.
        if is_current || view.state.recovery.is_some() { Ok(()) } else { self.publish(&Revocations::default()) }
    }

    /// Signs the next record, with `added` among its revocations.
    pub(crate) fn publish(&mut self, added: &Revocations) -> Result<()> {
        self.publish_after(0, added, &VoidedTokens::default())
    }

    /// Like [`publish`](Self::publish), with a sequence above `seen` too, and with `voided` among its voided tokens.
    pub(crate) fn publish_after(&mut self, seen: u64, added: &Revocations, voided: &VoidedTokens) -> Result<()> {
        if self.view.state.salt.is_empty() {
            let salt = text::encode(keys::random::<16>()?);
            self.edit(|state, _| Ok(std::mem::replace(&mut state.salt, salt)))?;
        }
        let (view, millis) = (self.view.clone(), self.millis);
        let (previous, mut revoked) = view.record().map(|it| (it.sequence, it.revoked.clone())).unwrap_or_default();
        revoked.merge(added, self.now.min(self.store.prune_time()?));
        // An earlier release voids tokens without listing them, so the list starts once no such release can open the store.
        let mut voided_tokens = match view.record() {
            _ if !self.store.is_current()? => None,
            Ok(record) => Some(record.voided_tokens.clone().unwrap_or_else(|| VoidedTokens::starting_after(millis))),
            Err(_) => Some(VoidedTokens::default()),
        };
        voided_tokens.iter_mut().for_each(|listed| listed.merge(voided));
        let record = Record {
            region: view.state.name.clone(),
            sequence: next_sequence(previous.max(seen), millis),
            cas: view.state.cas.iter().map(|ca| ca.certificate.clone()).collect(),
            revoked,
            max_message_age: view.state.settings.max_message_age,
            addresses: Some(view.state.settings.addresses(view.state.addresses_changed)),
            voided_tokens,
            foreign_cas: view.state.foreign_cas.clone(),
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
