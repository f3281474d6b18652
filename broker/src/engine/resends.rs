//! Recognises a message that a JMS client sends again after a failover, because it never saw the answer.

use std::collections::HashMap;
use std::sync::Arc;

use crate::message::{Message, SenderId};

/// A tenant's latest producers are remembered: at least this many, and at most twice as many.
const PRODUCERS: usize = 8192;
/// The most runs of consecutive numbers that are remembered of one producer. The oldest run is forgotten first.
const RUNS: usize = 64;

/// The messages that were accepted from one tenant's producers.
///
/// It holds each number and not just the highest, because a message that was refused must be refused again, and not be
/// confirmed as a repeat.
#[derive(Default)]
pub(crate) struct Resends {
    recent: HashMap<Producer, Runs>,
    earlier: HashMap<Producer, Runs>,
}

/// A sender's identity, and its producer's id. Another agent that gives the same id has a record of its own.
type Producer = (Option<Arc<str>>, Arc<str>);
/// The first and last number of each run, in order.
type Runs = Vec<(u64, u64)>;

impl Resends {
    fn of<'a>(&'a mut self, message: &Message) -> Option<(&'a mut Runs, u64)> {
        let SenderId { producer, sequence } = message.sender_id.as_ref()?;
        let producer = (message.envelope.sender.clone(), producer.clone());
        if !self.recent.contains_key(&producer) {
            let runs = self.earlier.remove(&producer).unwrap_or_default();
            if self.recent.len() == PRODUCERS {
                self.earlier = std::mem::take(&mut self.recent);
            }
            self.recent.insert(producer.clone(), runs);
        }
        Some((self.recent.get_mut(&producer)?, *sequence))
    }

    /// Remembers a message, and says whether it is new.
    pub(crate) fn insert(&mut self, message: &Message) -> bool {
        let Some((runs, number)) = self.of(message) else { return true };
        let at = runs.partition_point(|(first, _)| *first <= number);
        match at.checked_sub(1).map(|before| &mut runs[before].1) {
            Some(last) if *last >= number => return false,
            Some(last) if *last == number - 1 => *last = number,
            _ => runs.insert(at, (number, number)),
        }
        if runs.len() > RUNS {
            runs.remove(0);
        }
        true
    }

    /// Forgets a message that was refused after all.
    pub(super) fn remove(&mut self, message: &Message) {
        let Some((runs, number)) = self.of(message) else { return };
        let Some(at) = runs.iter().position(|(first, last)| (*first..=*last).contains(&number)) else { return };
        let (first, last) = runs[at];
        let (below, above) =
            ((first < number).then(|| (first, number - 1)), (number < last).then(|| (number + 1, last)));
        runs.splice(at..=at, below.into_iter().chain(above));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::address::Address;

    fn message(producer: usize, sequence: u64) -> Message {
        let sender_id = Some(SenderId { producer: format!("ID:{producer}").into(), sequence });
        Message { sender_id, ..Message::sample(&Address::queue("q"), 1, &[]) }
    }

    #[test]
    fn a_message_is_a_repeat_exactly_if_it_was_accepted() {
        let (mut rng, mut resends, mut model) = (fastrand::Rng::with_seed(1), Resends::default(), HashSet::new());
        for _ in 0..5000 {
            let (producer, sequence) = (rng.usize(..3), rng.u64(..RUNS as u64));
            if rng.u8(..3) == 0 {
                model.remove(&(producer, sequence));
                resends.remove(&message(producer, sequence));
            } else {
                assert_eq!(resends.insert(&message(producer, sequence)), model.insert((producer, sequence)));
            }
        }
    }

    #[test]
    fn another_sender_and_a_forgotten_producer_start_afresh() {
        let mut resends = Resends::default();
        let mut other = message(0, 1);
        Arc::make_mut(&mut other.envelope).sender = Some("acme|east|a2".into());
        assert!(resends.insert(&message(0, 1)) && resends.insert(&other) && !resends.insert(&message(0, 1)));
        (1..=2 * PRODUCERS).for_each(|producer| _ = resends.insert(&message(producer, 1)));
        assert!(!resends.insert(&message(PRODUCERS + 1, 1)) && resends.insert(&message(0, 1)));
    }
}
