//! Joins the event that starts an operation to the one that completes it. They may be on different
//! threads, which are read one after the other, so either may come first.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The most events that may wait for their partner. Further ones are counted as unpaired.
const MAX_WAITING: usize = 1 << 18;

enum Half<S, E> {
    Start(S),
    End(E),
}

pub struct Pairs<K, S, E> {
    waiting: FxHashMap<K, Half<S, E>>,
    lost: u64,
}

impl<K, S, E> Default for Pairs<K, S, E> {
    fn default() -> Self {
        Self {
            waiting: FxHashMap::default(),
            lost: 0,
        }
    }
}

impl<K: Eq + Hash, S, E> Pairs<K, S, E> {
    pub fn start(&mut self, key: K, start: S) -> Option<(S, E)> {
        self.add(key, Half::Start(start))
    }

    pub fn end(&mut self, key: K, end: E) -> Option<(S, E)> {
        self.add(key, Half::End(end))
    }

    fn add(&mut self, key: K, half: Half<S, E>) -> Option<(S, E)> {
        match (self.waiting.remove(&key), half) {
            (Some(Half::Start(start)), Half::End(end))
            | (Some(Half::End(end)), Half::Start(start)) => {
                return Some((start, end));
            }
            (None, _) if self.waiting.len() == MAX_WAITING => self.lost += 1,
            (earlier, half) => {
                self.lost += u64::from(earlier.is_some());
                self.waiting.insert(key, half);
            }
        }
        None
    }

    /// Returns how many events have found no partner.
    pub fn unpaired(&self) -> u64 {
        self.lost + self.waiting.len() as u64
    }
}
