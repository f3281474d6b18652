//! Subscriptions that span shards: what a new shard copies from the common one, and the parts that a store may lack.

use super::client::Member;
use super::queue::TopicFilter;
use super::shards::shard_name;
use super::{DurableName, Engine, Subscribe, Subscriber};
use crate::address::Address;

/// The subscriptions whose wildcard stands where the tenant does.
pub(super) struct WideSubscriptions {
    durable: Vec<(DurableName, TopicFilter)>,
    live: Vec<(Subscriber, Member, Subscribe)>,
}

impl Engine {
    fn durable_filters(&self) -> impl Iterator<Item = (&DurableName, &TopicFilter)> {
        self.queues.durables.iter().filter_map(|(name, id)| Some((name, &self.queues.get(id)?.filter)))
    }

    pub(super) fn wide_subscriptions(&self) -> WideSubscriptions {
        let is_wide = |filter: &TopicFilter| filter.topics.iter().any(|topic| shard_name(topic).is_none());
        let durable = self.durable_filters().filter(|(_, it)| is_wide(it)).map(|(name, it)| (name.clone(), it.clone()));
        let live = self.clients.wide.iter().filter_map(|(subscriber, request)| {
            let client = self.clients.get(&subscriber.client)?;
            let (account, waker) = (self.accounts[client.account].name.clone(), client.outbox.waker.clone());
            let member = Member { account, caller: client.caller.clone(), client_id: client.name.clone(), waker };
            Some((*subscriber, member, Subscribe { is_further_part: true, ..request.clone() }))
        });
        WideSubscriptions { durable: durable.collect(), live: live.collect() }
    }

    pub(super) fn take_up(&mut self, WideSubscriptions { durable, live }: WideSubscriptions) {
        durable.into_iter().for_each(|(name, filter)| self.ensure_durable(name, filter));
        for (Subscriber { client, id }, member, request) in live {
            self.join(client, || member);
            if let Err(why) = self.subscribe(client, id, &request) {
                self.close(client, Some(why));
            }
        }
    }

    /// Each topic of this shard's durable subscriptions that another shard holds, with its subscription.
    pub(super) fn durables_of_other_shards(&self) -> Vec<(Address, DurableName, TopicFilter)> {
        let topics = self.durable_filters().flat_map(|(name, it)| it.topics.iter().map(move |topic| (topic, name, it)));
        let others = topics.filter(|(topic, ..)| !self.holds(topic));
        others.map(|(topic, name, filter)| (topic.clone(), name.clone(), filter.clone())).collect()
    }
}
