//! How a restored region gets back what it signed after its backup: revocations, CAs, voided tokens and policies.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::bundle::Checkpoint;
use tenantry_core::ca::BACKDATE;
use tenantry_core::record::{Addresses, MAX_CAS, Record, Revocations, VoidedTokens};
use tenantry_core::{Bundle, Tenant, Uid, statement};

use crate::error::{Error, Result};
use crate::issuer::{Stage, StoredCa};
use crate::policy::Sender;
use crate::store::{Nodes, Tokens};
use crate::tokens::{self, StoredToken};
use crate::view::{Change, State};
use crate::{Authority, Role};

/// The state of a restored region that issues nothing until it has its newest record back.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Recovery {
    /// The first node that reported having no record newer than the backup. One such report is not enough to resume,
    /// because a node that was revoked after the backup could withhold the record that revokes it.
    #[serde(rename = "witness")]
    first_report: Option<Uid>,
    /// Whether a record newer than the backup has been merged.
    merged: bool,
    /// The highest checkpoint of its policies that it has been shown, once someone who knows of policies has reported.
    #[serde(default)]
    checkpoint: Option<u64>,
    /// How much of its policies' total comes from changes since the restore, which make up for none that were lost.
    #[serde(default)]
    pub(crate) added: u64,
}

/// The time between the backup and the restore. Cursors follow the clock, so it also bounds those that were lost.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LostPeriod {
    /// The cursor of the backup's policies.
    policy_cursor: u64,
    /// When the backup was restored, in milliseconds.
    restored: u64,
}

impl State {
    /// Whether a node with this cursor has policies from the time that the last restore lost.
    pub(crate) fn has_lost_policies_of(&self, cursor: u64) -> bool {
        self.lost.is_some_and(|lost| lost.policy_cursor < cursor && cursor < lost.restored)
    }
}

/// How a restored region's wait has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resumed {
    /// It was not waiting.
    WasNotWaiting,
    /// It has its newest record and policies, as far as anyone has shown, and keeps its standing tokens.
    Recovered,
    /// It lacks some, so every token and issuer of the backup is void.
    WithoutTokens,
}

impl Authority {
    /// Ends a restored region's wait, after merging what these `bundles` of its nodes hold.
    pub fn resume(&self, bundles: &[Bundle]) -> tenantry_core::Result<Resumed> {
        self.change(|change| {
            change.view.require(Role::Region)?;
            for bundle in bundles {
                let signed = bundle.own_record().ok_or(Error::BundleWithoutRecord)?;
                change.merge_lost_record(&Record::verify(
                    signed,
                    &change.view.state.name,
                    change.view.fingerprint(),
                )?)?;
                let policies = bundle.policies();
                // A bundle that came without its policies' file, or from the first release, says nothing about them.
                if policies.were_received() {
                    let signed: Vec<_> = policies.own_records().cloned().collect();
                    change.merge_lost_policies(&signed, policies.checkpoint().map(AsRef::as_ref))?;
                } else if policies.is_incomplete() {
                    change.note_checkpoint(u64::MAX)?;
                }
            }
            change.end_recovery("an operator", !bundles.is_empty())
        })
    }
}

impl Change<'_> {
    pub(crate) fn begin_recovery(&mut self) -> Result<()> {
        self.view.require(Role::Region)?;
        let (view, last_leaf) = (self.view.clone(), self.last_leaf()?);
        // No record says how often a token was used since, and the first release's do not say which were voided.
        let lists_voided = view.record()?.voided_tokens.is_some();
        self.delete_tokens(|token| !(token.is_standing() && lists_voided))?;
        let mut destroyed = Vec::new();
        for key in view.state.keys() {
            destroyed.extend((!view.vault.holds(key)?).then_some(key));
        }
        let lost = LostPeriod { policy_cursor: view.policies.cursor, restored: self.millis };
        self.edit(|state, _| {
            (state.recovery, state.lost) = (Some(Recovery::default()), Some(lost));
            state.requested_key.take_if(|key| destroyed.contains(&&*key));
            // A rollover since the backup has destroyed the earlier CA's key in its token.
            for ca in &mut state.cas {
                if matches!(&ca.stage, Stage::Keyed { key, .. } if destroyed.contains(&key)) {
                    ca.stage = Stage::Retired { last_leaf };
                }
            }
            Ok(())
        })?;
        if self.view.state.keyed_cas().next().is_none() {
            self.add_ca(0)?;
        }
        self.view.check_keys()?;
        self.pass_lost_cursors()?;
        self.recompute()
    }

    fn edit_recovery<T>(&mut self, edit: impl FnOnce(&mut Recovery) -> T) -> Result<Option<T>> {
        self.edit(|state, _| Ok(state.recovery.as_mut().map(edit)))
    }

    /// Notes that someone who knows of policies has seen them come as far as `total`, or no further than the backup.
    pub(crate) fn note_checkpoint(&mut self, total: u64) -> Result<()> {
        self.edit_recovery(|recovery| recovery.checkpoint = recovery.checkpoint.max(Some(total))).map(drop)
    }

    /// Merges policies that this region signed and no longer knows, with the checkpoint of the node that held them.
    pub(crate) fn merge_lost_policies(&mut self, signed: &[Arc<str>], checkpoint: Option<&str>) -> Result<()> {
        self.merge_policies(signed, Sender::Node)?;
        let checkpoint = checkpoint.map(|it| statement::verify_pinned::<Checkpoint>(it, self.view.fingerprint()));
        self.note_checkpoint(checkpoint.transpose()?.map_or(0, |checkpoint| checkpoint.total))
    }

    fn has_all_policies(&self) -> Result<bool> {
        let Some(recovery) = &self.view.state.recovery else { return Ok(true) };
        let total = self.store.policy_total(self.view.fingerprint())?.saturating_sub(recovery.added);
        Ok(recovery.checkpoint.map_or(total == 0, |checkpoint| checkpoint <= total))
    }

    /// Notes that a node holds no record that the region lacks. That is enough once two nodes have said so, or one has
    /// after a newer record was merged.
    pub(crate) fn note_node_is_current(&mut self, uid: Uid) -> Result<()> {
        let enough = self.edit_recovery(|it| it.merged || *it.first_report.get_or_insert(uid.clone()) != uid)?;
        if enough == Some(true) {
            self.resume_unless_awaiting("its nodes", !self.view.state.links.is_empty())
        } else {
            Ok(())
        }
    }

    /// Ends the wait, unless policies are missing that a broker, or a global that has yet to answer, may still bring.
    pub(crate) fn resume_unless_awaiting(&mut self, source: &str, awaits_global: bool) -> Result<()> {
        let brokers = self.nodes(Nodes::OfTenant(&Tenant::broker()))?;
        let awaits_broker = brokers.iter().any(|broker| broker.check_active(&self.view, self.now).is_ok());
        if self.has_all_policies()? || !(awaits_broker || awaits_global) {
            self.end_recovery(source, true)?;
        }
        Ok(())
    }

    fn end_recovery(&mut self, source: &str, has_record: bool) -> Result<Resumed> {
        let is_whole = has_record && self.has_all_policies()?;
        if self.edit(|state, _| Ok(state.recovery.take()))?.is_none() {
            return Ok(Resumed::WasNotWaiting);
        }
        self.note("resume", format!("on the word of {source}"));
        let restored = self.view.state.lost.map_or(self.millis, |lost| lost.restored);
        let voided = if is_whole { VoidedTokens::default() } else { self.void_every_token(restored)? };
        self.reseed_group_keys()?;
        self.publish_after(0, &Revocations::default(), &voided)?;
        self.resend_bundle()?;
        Ok(if is_whole { Resumed::Recovered } else { Resumed::WithoutTokens })
    }

    fn delete_tokens(&self, is_void: impl Fn(&StoredToken) -> bool) -> Result<Vec<StoredToken>> {
        let mut tokens = self.store.tokens(Tokens::All)?;
        tokens.retain(is_void);
        tokens.iter().try_for_each(|token| self.store.delete_token(token)).map(|()| tokens)
    }

    /// Voids the tokens that were made before `time`. What it returns makes a second restore do the same.
    fn void_every_token(&mut self, time: u64) -> Result<VoidedTokens> {
        let count = self.delete_tokens(|token| token.created_millis < time)?.len();
        let reason =
            format!("{count} tokens and issuers are void, because the region could not recover all that it lost");
        tracing::warn!("{reason}");
        self.note("void tokens", reason);
        Ok(VoidedTokens::starting_after(self.millis))
    }

    /// Merges a record that this region signed and no longer knows.
    pub(crate) fn merge_lost_record(&mut self, lost: &Record) -> Result<()> {
        if self.store.is_merged(lost.sequence)? {
            return Ok(());
        }
        self.store.mark_merged(lost.sequence)?;
        self.note("merge record", lost.sequence);
        self.edit_recovery(|recovery| recovery.merged = true)?;
        let mut revoked = lost.revoked.clone();
        let voided = self.void_again(lost, &mut revoked)?;
        let mut revoked = self.revoke_again(&revoked)?;
        if lost.sequence < self.view.state.distrusted_at {
            // `rotate --now` has since distrusted every earlier CA, which includes those that only this record lists.
            let age = self.view.state.settings.max_message_age;
            revoked.cas.extend(lost.cas.iter().map(|ca| (ca.key(), ca.validity().not_after + age)));
        }
        self.merge_lost_cas(lost, &revoked)?;
        self.merge_lost_foreign_cas(lost)?;
        self.merge_lost_group_keys(&lost.revoked)?;
        lost.addresses.iter().try_for_each(|addresses| self.merge_lost_addresses(addresses))?;
        self.publish_after(lost.sequence, &revoked, &voided)?;
        self.resend_bundle()
    }

    /// Voids the tokens that may have been spent or voided by the time of `lost`, and returns what the next record must
    /// list. Nodes that a voided token has enrolled since are added to `revoked`.
    fn void_again(&mut self, lost: &Record, revoked: &mut Revocations) -> Result<VoidedTokens> {
        let known = self.view.record()?.voided_tokens.clone().unwrap_or_default();
        let Some(listed) = lost.voided_tokens.as_ref().filter(|listed| listed.continues(&known, lost.sequence)) else {
            return self.void_every_token(lost.sequence);
        };
        self.bar_again(listed, &known)?;
        self.delete_tokens(|token| !token.is_standing() && token.created_millis < lost.sequence)?;
        let voided_at =
            |token: &StoredToken| listed.get(tokens::id(&token.digest)).filter(|at| *at > token.created_millis);
        // An issuer's workloads are left to lapse, because it may only have been given new keys.
        for token in self.delete_tokens(|token| voided_at(token).is_some())?.iter().filter(|it| it.issuer().is_none()) {
            let after = voided_at(token).unwrap_or(0) / 1000;
            revoked.nodes.extend(
                self.nodes(Nodes::EnrolledWith { token: &token.digest, after })?.into_iter().map(|it| (it.uid, 0)),
            );
        }
        Ok(listed.clone())
    }

    /// Goes back to the addresses that nodes have been told, unless an operator has set others since the restore.
    fn merge_lost_addresses(&mut self, lost: &Addresses) -> Result<()> {
        let endpoints = self.view.endpoint().at(lost);
        self.edit(|state, _| {
            if let Some((first, more)) = endpoints.split_first().filter(|_| lost.changed > state.addresses_changed) {
                (state.settings.url, state.settings.behind_proxy) = (first.url.clone(), lost.behind_proxy);
                state.settings.more_urls = more.iter().map(|endpoint| endpoint.url.clone()).collect();
                state.addresses_changed = lost.changed;
            }
            Ok(())
        })
    }

    /// Revokes the nodes that `lost` lists. Returns `lost`, extended to cover the leaves issued since the restore.
    fn revoke_again(&self, lost: &Revocations) -> Result<Revocations> {
        let mut revoked = lost.clone();
        let mut barred = Vec::new();
        for uid in lost.nodes.keys() {
            barred.extend(self.nodes(Nodes::WithUid(uid))?.into_iter().filter(|node| node.revoked.is_none()));
        }
        for (tenant, revocation) in &lost.tenants {
            let found = self.nodes(Nodes::EnrolledBy(tenant, revocation.cutoff + BACKDATE))?;
            let known =
                self.view.record()?.revoked.tenants.get(tenant).is_some_and(|it| it.cutoff >= revocation.cutoff);
            for node in found.into_iter().filter(|_| !known) {
                // The tenant's entry covers it, unless it renewed after the restore.
                if node.not_before > revocation.cutoff {
                    barred.push(node)
                } else {
                    self.store.revoke_node(&node.uid, self.now)?
                }
            }
        }
        for node in barred {
            let until = self.revoke_node(&node)?;
            revoked.nodes.entry(node.uid).and_modify(|end| *end = until.max(*end)).or_insert(until);
        }
        Ok(revoked)
    }

    /// Keeps trusting the CAs that were made since the backup, whose keys are lost, and drops those distrusted since.
    fn merge_lost_cas(&mut self, lost: &Record, revoked: &Revocations) -> Result<()> {
        let last_leaf = self.last_leaf()?;
        let mut distrusted = self.view.record()?.revoked.cas.clone();
        distrusted.extend(&revoked.cas);
        self.edit(|state, _| {
            for certificate in &lost.cas {
                if state.cas.len() < MAX_CAS - 1 && state.cas.iter().all(|ca| ca.certificate != *certificate) {
                    let stage = Stage::Retired { last_leaf };
                    state.cas.insert(0, StoredCa { certificate: certificate.clone(), stage, company_chain: None });
                }
            }
            state.cas.retain(|ca| !distrusted.contains_key(&ca.certificate.key()));
            Ok(())
        })?;
        if self.view.state.keyed_cas().next().is_none() { self.add_ca(0) } else { Ok(()) }
    }

    /// Makes every node fetch the whole bundle, since its cursor may stand for changes that the region has lost.
    fn resend_bundle(&mut self) -> Result<()> {
        self.edit(|state, mesh| {
            state.restore_cursor = mesh.cursor();
            Ok(())
        })
    }
}
