//! What a consumer can change while it is subscribed: its prefetch, and pulling messages one at a time.

use super::outbox::Item;
use super::{Engine, Subscriber};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Steer {
    Prefetch(usize),
    /// Asks for one message, whatever the prefetch.
    Pull,
    /// Withdraws a pull that has had no message, and has the consumer told so.
    EndPull,
    /// A browser acknowledges this many messages.
    Browsed(usize),
    /// Asks for the retained messages once more.
    Retained,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Pull {
    #[default]
    None,
    Open,
    /// It ends as soon as no message may be on its way from the disk.
    Ending,
}

impl Engine {
    pub(super) fn steer(&mut self, subscriber: Subscriber, steer: Steer) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        match (steer, &mut subscription.browse) {
            (Steer::Browsed(count), Some(browse)) => {
                browse.unacknowledged = browse.unacknowledged.saturating_sub(count);
                if std::mem::take(&mut browse.is_waiting) {
                    client.outbox.push(Item::NextPage(subscriber.id), &mut self.deferred.wakes);
                }
            }
            (Steer::Prefetch(prefetch), None) => {
                subscription.prefetch = prefetch;
                subscription.note_room(subscriber, &mut self.deferred.unblocked);
                self.clients.wide.get_mut(&subscriber).into_iter().for_each(|request| request.prefetch = prefetch);
            }
            (Steer::Pull, None) => {
                subscription.pull = Pull::Open;
                subscription.note_room(subscriber, &mut self.deferred.unblocked);
            }
            (Steer::EndPull, None) if subscription.pull == Pull::Open => {
                subscription.pull = Pull::Ending;
                self.end_pull(subscriber);
            }
            (Steer::Retained, None) => self.begin_replay(subscriber),
            _ => {}
        }
    }

    pub(super) fn end_pull(&mut self, subscriber: Subscriber) {
        self.flush();
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let subscription = client.subscriptions.get_mut(&subscriber.id);
        let Some(subscription) = subscription.filter(|it| it.pull == Pull::Ending) else { return };
        if subscription.queues.keys().any(|id| self.queues.get(id).is_some_and(|queue| queue.loading)) {
            return self.deferred.ending_pulls.push(subscriber);
        }
        subscription.pull = Pull::None;
        client.outbox.push(Item::EndOfBrowse(subscriber.id), &mut self.deferred.wakes);
    }
}
