//! Finds the keys with the most time, among more keys than fit in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use lanescope_spill::{Keyed, Sorter};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

/// Past this many keys, their sums so far are written to a file.
const MAX_HELD_KEYS: usize = 1 << 16;

/// Keys compete only with those of their own group.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub group: u32,
    /// The lower depth wins a tie, and then the lower id. So a path is
    /// never chosen without the path that leads to it.
    pub depth: u32,
    pub id: u64,
}

#[derive(Serialize, Deserialize)]
struct Sum {
    key: Key,
    time_ns: u64,
}

impl Keyed for Sum {
    type Key = Key;

    fn key(&self) -> Key {
        self.key
    }
}

#[derive(Default)]
pub struct Survey {
    held: FxHashMap<Key, u64>,
    spilled: Sorter<Sum>,
}

/// The keys that stay, for the groups that had too many.
#[derive(Default)]
pub struct Chosen(FxHashMap<u32, FxHashSet<u64>>);

impl Chosen {
    pub fn has(&self, group: u32, id: u64) -> bool {
        self.0.get(&group).is_none_or(|ids| ids.contains(&id))
    }

    pub fn has_all(&self) -> bool {
        self.0.is_empty()
    }
}

impl Survey {
    pub fn add(&mut self, key: Key, time_ns: u64) -> io::Result<()> {
        let sum_ns = self.held.entry(key).or_default();
        *sum_ns = sum_ns.saturating_add(time_ns);
        if self.held.len() == MAX_HELD_KEYS {
            self.spill()
        } else {
            Ok(())
        }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.held
            .drain()
            .try_for_each(|(key, time_ns)| self.spilled.push(Sum { key, time_ns }))
    }

    pub fn largest(mut self, per_group: usize) -> io::Result<Chosen> {
        self.spill()?;
        let mut sums = self.spilled.into_sorted()?;
        let mut chosen = Chosen::default();
        // The worst of the group's best is on top.
        let mut best = BinaryHeap::new();
        let mut has_too_many = false;
        while let Some(Sum { key, mut time_ns }) = sums.pop()? {
            while sums.next_key() == Some(&key) {
                time_ns = time_ns.saturating_add(sums.pop()?.map_or(0, |more| more.time_ns));
            }
            best.push((Reverse(time_ns), key));
            if best.len() > per_group {
                best.pop();
                has_too_many = true;
            }
            if sums.next_key().is_none_or(|next| next.group != key.group) {
                let ids = best.drain().map(|(_, key)| key.id).collect();
                if std::mem::take(&mut has_too_many) {
                    chosen.0.insert(key.group, ids);
                }
            }
        }
        Ok(chosen)
    }
}
