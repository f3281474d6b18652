//! Keeps the answers to one connection's requests in order, when they come from several shards.
//!
//! A receipt also vouches for the requests before it that got no answer. So each other shard that had such a request
//! first gives a *marker*: an answer that the client never sees, and whose error goes to the receipt instead.

use std::collections::VecDeque;

use tenantry_core::Error;

use crate::engine::{Reply, ShardId};

/// The receipt of a marker.
pub(super) const MARKER: &str = "\0marker";

#[derive(Default)]
pub(super) struct Answers {
    /// The shards that the next answers come from, each with how many in a row.
    order: VecDeque<(ShardId, usize)>,
    /// The shards that have had a request since their latest answer.
    unanswered: Vec<ShardId>,
    /// The shards that have a place in `order` for a marker, and have yet to be asked for it.
    pub(super) owed: Vec<ShardId>,
    /// The error of a marker, until the next receipt takes it.
    failure: Option<Box<Error>>,
}

impl Answers {
    /// Notes a request that gets no answer of its own.
    pub(super) fn note_unanswered(&mut self, shard: ShardId) {
        if !self.unanswered.contains(&shard) {
            self.unanswered.push(shard);
        }
    }

    /// Gives the next place to an answer from `shard`.
    pub(super) fn expect(&mut self, shard: ShardId) {
        match self.order.back_mut() {
            Some((last, count)) if *last == shard => *count += 1,
            _ => self.order.push_back((shard, 1)),
        }
    }

    /// Gives the next place to a receipt from `shard`, after the markers that it needs.
    pub(super) fn expect_receipt(&mut self, shard: ShardId) {
        while let Some(other) = self.unanswered.pop() {
            if other != shard {
                self.expect(other);
                self.owed.push(other);
            }
        }
        self.expect(shard);
    }

    /// Says whether a shard owed a marker, which the caller must then queue there.
    pub(super) fn take_owed(&mut self, shard: ShardId) -> bool {
        self.owed.iter().position(|it| *it == shard).map(|at| self.owed.swap_remove(at)).is_some()
    }

    /// The shard that the next answer comes from.
    pub(super) fn next(&self) -> Option<ShardId> {
        self.order.front().map(|(shard, _)| *shard)
    }

    /// The shard that the last of the outstanding answers comes from.
    pub(super) fn last(&self) -> Option<ShardId> {
        self.order.back().map(|(shard, _)| *shard)
    }

    /// How many answers a shard may give now.
    pub(super) fn due_from(&self, shard: ShardId) -> usize {
        self.order.front().filter(|(next, _)| *next == shard).map_or(0, |(_, count)| *count)
    }

    /// Notes that the shard whose turn it was has this many answers left to give in a row.
    pub(super) fn set_left(&mut self, left: usize) {
        match self.order.front_mut() {
            Some((_, count)) if left > 0 => *count = left,
            _ => _ = self.order.pop_front(),
        }
    }

    /// Says whether the client is to see a reply, and gives it the error of a marker before it.
    pub(super) fn pass(&mut self, reply: &mut Reply) -> bool {
        if reply.receipt.as_deref() == Some(MARKER) {
            self.failure = self.failure.take().or(reply.error.take().map(Box::new));
            return false;
        }
        if reply.error.is_none() {
            reply.error = self.failure.take().map(|why| *why);
        }
        true
    }

    pub(super) fn shrink(&mut self) {
        self.order.shrink_to(4);
    }
}
