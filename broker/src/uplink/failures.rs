//! Finds the message that keeps ending an outbound connection.
//!
//! A broker closes the connection on a frame that is over its size limit, and may not say which frame that was, or why.
//! So after repeated failures with no progress, messages are sent one at a time, and one that still ends the
//! connection several times in a row is given up.

use tenantry_core::{Error, ErrorKind};

use crate::message::{Message, MessageId};

/// With this many strikes against one message, messages are sent one at a time. The oldest unanswered message gets one
/// strike when the connection ends with no error, and three when it ends with an error of no stated kind.
const STRIKES_TO_SEARCH: u32 = 2;
/// With this many, a message that is larger than any which the peer has confirmed is given up.
const STRIKES_FOR_LARGE: u32 = 6;
/// Any other message is given up with this many, which take minutes, since the fault is more likely the peer's.
const STRIKES_FOR_ANY: u32 = 60;
/// No broker's size limit is as low as this.
const SMALL: usize = 1024;

/// How a connection ended while messages were unanswered.
pub(super) enum Ending {
    /// The peer said that it will never take the oldest of them.
    Rejected(Error),
    /// The peer sent an error of no stated kind, as ActiveMQ does for a frame that is too large.
    Unexplained(Error),
    /// The connection broke or timed out.
    Silent,
    /// The peer named a cause that has nothing to do with one message.
    Unrelated,
}

/// What one channel remembers from one connection to the next.
#[derive(Default)]
pub(super) struct Failures {
    /// The oldest unanswered message at the latest failure, and the strikes against it.
    suspect: Option<(MessageId, u32)>,
    /// Why the suspect is to be given up, once that is settled.
    verdict: Option<Error>,
    /// How many more messages are to be sent one at a time.
    to_search: usize,
    largest_confirmed: usize,
}

impl Failures {
    pub(super) fn is_searching(&self) -> bool {
        self.to_search > 0
    }

    pub(super) fn confirmed(&mut self, message: &Message) {
        self.to_search = self.to_search.saturating_sub(1);
        self.largest_confirmed = self.largest_confirmed.max(message.size());
    }

    /// Notes that a connection ended with `unanswered` messages in transit, the first of them `oldest`.
    pub(super) fn record(&mut self, oldest: &Message, unanswered: usize, ending: Ending) {
        let earlier = self.suspect.filter(|(id, _)| *id == oldest.id()).map_or(0, |(_, strikes)| strikes);
        let silence = || ErrorKind::TooLarge.because("the connection ended each time that the message was sent");
        let (strikes, why) = match ending {
            Ending::Unrelated => return,
            Ending::Rejected(why) => return (self.suspect, self.verdict) = (Some((oldest.id(), 0)), Some(why)),
            Ending::Unexplained(why) => (earlier + 3, why),
            Ending::Silent => (earlier + 1, silence()),
        };
        let is_large = oldest.size() > self.largest_confirmed.max(SMALL);
        let is_guilty = unanswered == 1 && strikes >= if is_large { STRIKES_FOR_LARGE } else { STRIKES_FOR_ANY };
        (self.suspect, self.verdict) = (Some((oldest.id(), strikes)), is_guilty.then_some(why));
        if strikes >= STRIKES_TO_SEARCH {
            self.to_search = self.to_search.max(unanswered);
        }
    }

    /// Why this message is to be given up rather than sent again, if it is.
    pub(super) fn take_verdict(&mut self, message: &Message) -> Option<Error> {
        let why = self.verdict.take_if(|_| self.suspect.is_some_and(|(id, _)| id == message.id()))?;
        (self.suspect, self.to_search) = (None, 0);
        Some(why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;

    fn message(sequence: u64, size: usize) -> Message {
        Message { body: vec![0; size].into(), ..Message::sample(&Address::queue("q"), sequence, &[]) }
    }

    /// How many silent failures it takes until `message` is given up, when `unanswered` are in transit each time.
    fn tries(failures: &mut Failures, message: &Message, unanswered: usize) -> Option<u32> {
        (1..100).find(|_| {
            failures.record(message, unanswered, Ending::Silent);
            failures.take_verdict(message).is_some()
        })
    }

    #[test]
    fn a_message_is_given_up_only_when_it_fails_alone_and_sooner_if_it_is_the_largest() {
        let mut failures = Failures::default();
        failures.confirmed(&message(1, 5000));
        assert_eq!(tries(&mut failures, &message(2, 9000), 2), None);
        assert!(failures.is_searching());
        assert_eq!(tries(&mut failures, &message(3, 9000), 1), Some(STRIKES_FOR_LARGE));
        assert!(!failures.is_searching());
        assert_eq!(tries(&mut failures, &message(4, 5000), 1), Some(STRIKES_FOR_ANY));
    }

    #[test]
    fn a_link_that_breaks_often_but_makes_progress_gives_up_nothing() {
        let mut failures = Failures::default();
        for sequence in 0..100 {
            failures.record(&message(sequence, 9000), 1, Ending::Silent);
            assert!(failures.take_verdict(&message(sequence, 9000)).is_none() && !failures.is_searching());
        }
    }
}
