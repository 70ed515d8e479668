//! A map that forgets its oldest entries, for joins that must not grow with the run.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// At least this many of the latest entries are kept, and at most twice as many.
const GENERATION: usize = 200_000;

pub struct Recent<K, V> {
    young: FxHashMap<K, V>,
    old: FxHashMap<K, V>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self {
            young: FxHashMap::default(),
            old: FxHashMap::default(),
        }
    }
}

impl<K: Hash + Eq + Copy, V> Recent<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        if self.young.len() == GENERATION {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(key, value);
    }

    pub fn take(&mut self, key: K) -> Option<V> {
        let old = self.old.remove(&key);
        self.young.remove(&key).or(old)
    }

    pub fn peek(&self, key: K) -> Option<&V> {
        self.young.get(&key).or_else(|| self.old.get(&key))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.young.values().chain(self.old.values())
    }

    /// Returns the value, and counts its entry as new again.
    pub fn get(&mut self, key: K) -> Option<V>
    where
        V: Copy,
    {
        self.young.get(&key).copied().or_else(|| {
            self.old
                .remove(&key)
                .inspect(|value| self.insert(key, *value))
        })
    }
}
