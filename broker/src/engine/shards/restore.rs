//! Start-up: giving each shard what the store held for it, and the uplink's subscriptions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tenantry_core::Result;
use tokio::sync::Notify;

use super::{COMMON, Shards, shard_name};
use crate::address::{Address, Kind};
use crate::engine::exports::{Exports, Naming};
use crate::engine::shard::Work;
use crate::engine::{Backlog, Definition, DurableName, QueueId, Resends};
use crate::guard::Readable;
use crate::message::Message;

impl Shards {
    /// Takes up a queue or a shelf. They come in the order of their ids, before anything else happens. Only a shelf
    /// needs its `messages`.
    pub(crate) fn restore(
        &self,
        id: QueueId,
        definition: Definition,
        backlog: Backlog,
        messages: Vec<(u64, Arc<Message>)>,
    ) -> Result<()> {
        let shard = match &definition {
            Definition::Queue { name, .. } => self.shard_of(&Address::queue(name)),
            Definition::Durable { shard: Some(name), .. } => self.named(name),
            Definition::Durable { topics, .. } => {
                let topics: Vec<_> = topics.iter().map(|topic| Address::new(Kind::Topic, topic)).collect();
                let mut names = topics.iter().map(shard_name);
                self.named(names.next().filter(|first| names.all(|name| name == *first)).flatten().unwrap_or_default())
            }
            Definition::Retained { shard, .. } | Definition::Scheduled { shard, .. } => self.named(shard),
            Definition::Session { account, .. } => self.home_of(account),
            Definition::Purged { tenant, number } => {
                self.commons.purged.lock().insert(tenant.clone(), (*number, id));
                return Ok(());
            }
        };
        self.commons.last_queue.store(id.saturating_sub(1), Relaxed);
        self.with(&shard, Work::Routine, |engine| engine.restore(id, definition, backlog, messages))
    }

    /// Ends start-up. The store may still hold records of removed queues with ids up to `last_queue`. `accepted` has
    /// the stored messages of each account's JMS producers.
    pub(crate) fn restored(&self, last_queue: QueueId, accepted: HashMap<Box<str>, Resends>) {
        self.commons.last_queue.store(last_queue, Relaxed);
        accepted.into_iter().for_each(|(account, resends)| *self.commons.ledger(&account).resends.lock() = resends);
        let (mut durables, mut strays) = (Vec::new(), Vec::new());
        self.each(|engine| {
            durables.extend(engine.queues.durables.keys().filter(|it| it.belongs_to_session()).cloned());
            strays.extend(engine.durables_of_other_shards());
        });
        self.is_restored.store(true, Relaxed);
        // A crash may have come between the parts of a change that spans shards, and an earlier release had no shards.
        self.all().iter().skip(COMMON + 1).for_each(|shard| self.copy_wide_subscriptions(shard));
        for (topic, name, filter) in strays {
            self.with(&self.shard_of(&topic), Work::Routine, |engine| engine.ensure_durable(name, filter));
        }
        for durable in durables {
            if !self.with(&self.home_of(&durable.account), Work::Routine, |home| home.is_wanted(&durable)) {
                self.remove_unwanted(&durable);
            }
        }
    }

    /// Has the uplink's outbound topics collected from now on, whether or not the link is up. `wanted` are the durable
    /// subscriptions of `account` for the topics that the settings list, and `for_all` the `T.*.` patterns. `wake` is
    /// notified when there is something to [take](Self::take_exporting_tenants).
    ///
    /// Any other subscription of the account stops collecting, and is returned with its count if it holds messages.
    pub(crate) fn export(
        &self,
        account: &str,
        wanted: &[(DurableName, Address)],
        for_all: &[Readable],
        (naming, wake): (Naming, Arc<Notify>),
    ) -> Vec<(String, u64)> {
        if !for_all.is_empty() {
            self.commons.exports.get_or_init(|| Exports::new(for_all, naming, wake));
        }
        wanted.iter().for_each(|(_, topic)| _ = self.shard_of(topic));
        let mut left = Vec::new();
        self.each(|engine| {
            let mut own = engine.find_exporting_tenants();
            own.extend(wanted.iter().filter(|(_, topic)| engine.holds(topic)).cloned());
            left.extend(engine.keep_durables(account, &own));
        });
        left
    }

    pub(crate) fn take_exporting_tenants(&self) -> Vec<String> {
        self.commons.exports.get().map(Exports::take_found).unwrap_or_default()
    }

    /// Stops collecting the topics of a tenant that the uplink does not carry, or starts again.
    pub(crate) fn set_exported(&self, tenant: &str, is_carried: bool) {
        self.with(&self.home_of(tenant), Work::Routine, |engine| engine.set_exported(tenant, is_carried));
    }
}
