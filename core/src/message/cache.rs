//! A bounded map that never waits.

use std::collections::HashMap;
use std::sync::{Arc, RwLock};

/// Longer keys are not kept, which bounds the bytes as well as the entries.
const MAX_KEY: usize = 4 << 10;

/// A busy lock counts as a miss, so a child that was forked while another thread held the lock cannot hang.
pub(super) struct Cache<V> {
    entries: RwLock<HashMap<Box<str>, Arc<V>>>,
    capacity: usize,
}

impl<V> Cache<V> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { entries: RwLock::default(), capacity }
    }

    pub(super) fn get(&self, key: &str) -> Option<Arc<V>> {
        self.entries.try_read().ok()?.get(key).cloned()
    }

    /// Keeps `value`. A full cache starts again from empty.
    pub(super) fn put(&self, key: &str, value: &Arc<V>) {
        if key.len() <= MAX_KEY
            && let Ok(mut entries) = self.entries.try_write()
        {
            if entries.len() >= self.capacity {
                entries.clear();
            }
            entries.insert(key.into(), Arc::clone(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_no_more_than_its_capacity_and_no_long_key() {
        let cache = Cache::new(8);
        for n in 0..100 {
            cache.put(&n.to_string(), &Arc::new(n));
            assert_eq!(cache.get(&n.to_string()).as_deref(), Some(&n));
            assert_eq!(cache.entries.read().unwrap().len(), n % 8 + 1);
        }
        let long = "k".repeat(MAX_KEY + 1);
        cache.put(&long, &Arc::new(0));
        assert!(cache.get(&long).is_none());
    }

    #[test]
    fn a_held_lock_is_a_miss_and_not_a_wait() {
        let cache = Cache::new(8);
        cache.put("a", &Arc::new(1));
        let held = cache.entries.write().unwrap();
        cache.put("b", &Arc::new(2));
        assert!(cache.get("a").is_none());
        drop(held);
        assert!(cache.get("a").is_some());
    }
}
