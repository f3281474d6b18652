//! Browsing: a walk over what a queue held at the start, a page at a time, in memory and on disk.

use super::account::MAX_CACHED;
use super::journal::{Load, Page, Stored};
use super::outbox::Item;
use super::queue::{LEVELS, key, level_of};
use super::subscribe::{AckMode, Subscription};
use super::{Engine, QueueId, Subscriber};

const PAGE: usize = 128 << 10;
/// The most selector steps for one page.
const MAX_STEPS: usize = 1 << 20;

pub(super) struct Browse {
    /// The queues still to show, the current one last, each with the position at which it ended when browsing began.
    queues: Vec<(QueueId, u64)>,
    /// The next key to show.
    cursor: u64,
    /// How many queues it began with, which count against its tenant until it is unsubscribed.
    pub(super) bindings: usize,
    /// How many messages it has been shown and has not acknowledged. Only a browser that acknowledges counts them.
    pub(super) unacknowledged: usize,
    /// Whether its next page waits for acknowledgements.
    pub(super) is_waiting: bool,
}

impl Engine {
    pub(super) fn begin_browse(&self, queues: impl DoubleEndedIterator<Item = QueueId>) -> Browse {
        let queues = queues.rev().filter_map(|id| Some((id, self.queues.get(&id)?.backlog.next_position)));
        let queues: Vec<_> = queues.collect();
        Browse { bindings: queues.len(), queues, cursor: 0, unacknowledged: 0, is_waiting: false }
    }

    /// Shows a browser its next page, asks the store for it, or tells it of the end.
    pub(super) fn browse(&mut self, browser: Subscriber) {
        let Some(client) = self.clients.get_mut(&browser.client) else { return };
        let Some(Subscription { browse: Some(browse), prefetch, .. }) = client.subscriptions.get_mut(&browser.id)
        else {
            return;
        };
        browse.is_waiting = (1..=browse.unacknowledged).contains(prefetch);
        if browse.is_waiting {
            return;
        }
        while let Some((id, end)) = browse.queues.last().copied() {
            let level = level_of(browse.cursor);
            let Some(queue) = self.queues.get(&id).filter(|_| level < LEVELS) else {
                browse.queues.pop();
                browse.cursor = 0;
                continue;
            };
            let (end, mut bytes) = (key(level, end), 0);
            let page = queue.ready.range(browse.cursor..end).take_while(|(_, entry)| {
                let more = bytes < PAGE;
                bytes += entry.message.size();
                more
            });
            let page: Vec<_> = page.map(|(key, entry)| (*key, Stored::Whole(entry.message.clone()))).collect();
            if !page.is_empty() {
                return self.show(browser, page);
            }
            let tail = queue.backlog.levels[level];
            let keys = browse.cursor.max(tail.spilled_from)..end;
            if tail.spilled > 0 && !keys.is_empty() {
                // Each browser gets its own copy of what is on disk.
                let (payer, bytes) = (client.account, queue.backlog.page_bytes(PAGE));
                let account = &mut self.accounts[payer];
                if account.backlog + account.loading >= MAX_CACHED {
                    return self.deferred.postponed.push(browser);
                }
                account.loading += bytes;
                let load = Load { queue: id, keys, budget: PAGE, browser: Some(browser), payer, bytes };
                return self.journal.open.loads.push(load);
            }
            browse.cursor = key(level + 1, 0);
        }
        client.outbox.push(Item::EndOfBrowse(browser.id), &mut self.deferred.wakes);
    }

    /// Gives a browser a page of messages. An empty page means that the current priority has no more.
    pub(super) fn show(&mut self, browser: Subscriber, page: Page) {
        let Some(client) = self.clients.get_mut(&browser.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&browser.id) else { return };
        let Some(browse) = &mut subscription.browse else { return };
        browse.cursor = key(level_of(browse.cursor) + 1, 0);
        let (queue, mut steps) = (browse.queues.last().and_then(|(id, _)| self.queues.get(id)), 0);
        for (key, stored) in page {
            browse.cursor = key + 1;
            let Stored::Whole(message) = stored else { continue };
            if subscription.selector.as_ref().is_none_or(|selector| selector.matches(&message, 0, &mut steps))
                && !message.has_expired(self.now)
                && queue.is_some_and(|queue| !queue.is_purged(&message))
            {
                browse.unacknowledged += usize::from(subscription.ack == AckMode::Ranges);
                let account = &mut self.accounts[client.account];
                client.outbox.push_untracked((browser.id, message), account, &mut self.deferred.wakes);
            }
            if steps > MAX_STEPS {
                break;
            }
        }
        client.outbox.push(Item::NextPage(browser.id), &mut self.deferred.wakes);
    }
}
