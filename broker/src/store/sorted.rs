//! An ordered map that costs little more than its entries when keys arrive in order.
//!
//! A `BTreeMap` that is filled in order leaves its nodes half empty, which would double the index's memory.

use std::collections::{BTreeMap, VecDeque};

const CHUNK: usize = 256;

pub(super) struct Sorted<V> {
    /// Each chunk is filed under a key that is no higher than its first, and is never empty.
    chunks: BTreeMap<u64, VecDeque<(u64, V)>>,
}

impl<V> Default for Sorted<V> {
    fn default() -> Self {
        Self { chunks: BTreeMap::new() }
    }
}

fn search<V>(chunk: &VecDeque<(u64, V)>, key: u64) -> Result<usize, usize> {
    match (chunk.front(), chunk.back()) {
        (Some((first, _)), _) if *first == key => Ok(0),
        (_, Some((last, _))) if *last < key => Err(chunk.len()),
        _ => chunk.binary_search_by_key(&key, |(key, _)| *key),
    }
}

impl<V> Sorted<V> {
    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub(super) fn get(&self, key: u64) -> Option<&V> {
        let (_, chunk) = self.chunks.range(..=key).next_back()?;
        Some(&chunk[search(chunk, key).ok()?].1)
    }

    pub(super) fn get_mut(&mut self, key: u64) -> Option<&mut V> {
        let (_, chunk) = self.chunks.range_mut(..=key).next_back()?;
        let at = search(chunk, key).ok()?;
        Some(&mut chunk[at].1)
    }

    /// Gives the value that the key had before.
    pub(super) fn insert(&mut self, key: u64, value: V) -> Option<V> {
        let mut next = VecDeque::new();
        let found = self.chunks.range_mut(..=key).next_back().map(|(_, chunk)| (search(chunk, key), chunk));
        match found {
            Some((Ok(at), chunk)) => return Some(std::mem::replace(&mut chunk[at].1, value)),
            Some((Err(at), chunk)) if at < CHUNK => {
                chunk.insert(at, (key, value));
                if chunk.len() > CHUNK {
                    next = chunk.split_off(CHUNK / 2);
                    chunk.shrink_to_fit();
                }
            }
            _ => next.push_back((key, value)),
        }
        if let Some((first, _)) = next.front() {
            self.chunks.insert(*first, next);
        }
        None
    }

    pub(super) fn remove(&mut self, key: u64) -> Option<V> {
        let (&filed, chunk) = self.chunks.range_mut(..=key).next_back()?;
        let (_, value) = chunk.remove(search(chunk, key).ok()?)?;
        if chunk.is_empty() {
            self.chunks.remove(&filed);
        } else if chunk.len() < chunk.capacity() / 4 {
            chunk.shrink_to(chunk.len() * 2);
        }
        Some(value)
    }

    /// The entries from `key` on, in order.
    pub(super) fn from(&self, key: u64) -> impl Iterator<Item = (u64, &V)> {
        let filed = self.chunks.range(..=key).next_back().map_or(key, |(filed, _)| *filed);
        let entries = self.chunks.range(filed..).flat_map(|(_, chunk)| chunk);
        entries.skip_while(move |(other, _)| *other < key).map(|(key, value)| (*key, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map() {
        let (mut rng, mut ours, mut plain) = (fastrand::Rng::with_seed(1), Sorted::default(), BTreeMap::new());
        for step in 0..30_000u64 {
            let key = if step < 1000 { step * 2 } else { rng.u64(..3000) };
            if step < 1000 || rng.u64(..30_000) > step {
                assert_eq!(ours.insert(key, step), plain.insert(key, step));
            } else {
                assert_eq!(ours.remove(key), plain.remove(&key));
            }
            assert_eq!(ours.get(key + 1), plain.get(&(key + 1)));
            if step % 100 == 0 {
                assert!(ours.from(key).eq(plain.range(key..).map(|(key, value)| (*key, value))));
            }
        }
    }
}
