//! The statistics of a process's records, by domain and name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;

use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::records::{Domain, Record};

/// The memory allowed for rows. Past it, the names with the least time are summed in one row of
/// each domain.
const MAX_BYTES: usize = 32 << 20;
const OTHER_NAMES: &str = "(all other names)";
const BYTES_PER_ROW: usize = 128;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Stats {
    pub count: u64,
    pub total_ns: i64,
    pub min_ns: i64,
    pub max_ns: i64,
    /// The sum of the squared distances from the mean, which stays exact where a sum of squares
    /// would not.
    spread: f64,
}

impl Stats {
    fn of(ns: i64) -> Self {
        Self {
            count: 1,
            total_ns: ns,
            min_ns: ns,
            max_ns: ns,
            spread: 0.0,
        }
    }

    pub fn merge(&mut self, other: &Self) {
        let ours = self.count as f64;
        let theirs = other.count as f64;
        self.spread += other.spread
            + (self.mean() - other.mean()).powi(2) * ours * theirs / (ours + theirs).max(1.0);
        self.min_ns = if self.count == 0 {
            other.min_ns
        } else {
            self.min_ns.min(other.min_ns)
        };
        self.max_ns = self.max_ns.max(other.max_ns);
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
    }

    pub fn mean(&self) -> f64 {
        self.total_ns as f64 / self.count.max(1) as f64
    }

    pub fn variance(&self) -> f64 {
        if self.count > 1 {
            self.spread / (self.count - 1) as f64
        } else {
            0.0
        }
    }

    pub fn sum_of_squares(&self) -> f64 {
        self.spread + self.mean() * self.total_ns as f64
    }

    pub fn percent_of(&self, whole: &Self) -> f64 {
        if whole.total_ns > 0 {
            100.0 * self.total_ns as f64 / whole.total_ns as f64
        } else {
            0.0
        }
    }
}

pub fn total<'a>(parts: impl IntoIterator<Item = &'a Stats>) -> Stats {
    let mut total = Stats::default();
    parts.into_iter().for_each(|part| total.merge(part));
    total
}

/// The largest total first.
pub fn sorted<K: Ord + Copy>(rows: impl IntoIterator<Item = (K, Stats)>) -> Vec<(K, Stats)> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|(key, stats)| (Reverse(stats.total_ns), *key));
    rows
}

/// A name's statistics over some of its records.
#[derive(Serialize, Deserialize)]
struct Part {
    domain: Domain,
    name: Box<str>,
    stats: Stats,
}

impl Keyed for Part {
    type Key = (Domain, Box<str>);

    fn key(&self) -> Self::Key {
        (self.domain, self.name.clone())
    }
}

pub struct Statistics {
    by_domain: BTreeMap<Domain, FxHashMap<Box<str>, Stats>>,
    bytes: usize,
    max_bytes: usize,
    spilled: Option<Sorter<Part>>,
}

impl Default for Statistics {
    fn default() -> Self {
        Self {
            by_domain: BTreeMap::new(),
            bytes: 0,
            max_bytes: MAX_BYTES,
            spilled: None,
        }
    }
}

impl Statistics {
    pub fn add(&mut self, record: &Record) -> io::Result<()> {
        self.merge(
            record.domain(),
            record.name,
            &Stats::of(record.stamp.end_ns - record.stamp.start_ns),
        );
        if self.bytes > self.max_bytes {
            self.spill()
        } else {
            Ok(())
        }
    }

    fn merge(&mut self, domain: Domain, name: &str, stats: &Stats) {
        let rows = self.by_domain.entry(domain).or_default();
        if let Some(row) = rows.get_mut(name) {
            return row.merge(stats);
        }
        self.bytes += name.len() + BYTES_PER_ROW;
        rows.insert(name.into(), *stats);
    }

    fn spill(&mut self) -> io::Result<()> {
        let spilled = self.spilled.get_or_insert_default();
        self.bytes = 0;
        for (domain, rows) in std::mem::take(&mut self.by_domain) {
            rows.into_iter().try_for_each(|(name, stats)| {
                spilled.push(Part {
                    domain,
                    name,
                    stats,
                })
            })?;
        }
        Ok(())
    }

    /// Call it after the last record.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.spilled.is_none() {
            return Ok(());
        }
        self.spill()?;
        let mut parts = self.spilled.take().unwrap_or_default().into_sorted()?;
        // The row with the least time is on top.
        let mut kept = BinaryHeap::new();
        while let Some(Part {
            domain,
            name,
            mut stats,
        }) = parts.pop()?
        {
            while parts
                .next_key()
                .is_some_and(|next| (next.0, &next.1) == (domain, &name))
            {
                parts
                    .pop()?
                    .into_iter()
                    .for_each(|more| stats.merge(&more.stats));
            }
            self.merge(domain, &name, &stats);
            kept.push(Reverse((stats.total_ns, domain, name)));
            while self.bytes > self.max_bytes
                && let Some(Reverse((_, domain, name))) = kept.pop()
            {
                let stats = self
                    .by_domain
                    .entry(domain)
                    .or_default()
                    .remove(&name)
                    .unwrap_or_default();
                self.bytes -= name.len() + BYTES_PER_ROW;
                self.merge(domain, OTHER_NAMES, &stats);
            }
        }
        Ok(())
    }

    pub fn domains(&self) -> impl Iterator<Item = Domain> {
        self.by_domain.keys().copied()
    }

    pub fn rows(&self, domain: Domain) -> Vec<(&str, Stats)> {
        sorted(
            self.by_domain
                .get(&domain)
                .into_iter()
                .flatten()
                .map(|(name, stats)| (&**name, *stats)),
        )
    }

    pub fn total(&self, domain: Domain) -> Stats {
        total(self.rows(domain).iter().map(|(_, stats)| stats))
    }
}

/// As C's `%.*e` prints it.
pub fn scientific(value: f64, decimals: usize) -> String {
    let text = format!("{value:.decimals$e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::super::records::{Stamp, What};
    use super::*;

    #[test]
    fn of_too_many_names_those_with_the_most_time_keep_their_rows() {
        let mut statistics = Statistics {
            max_bytes: 4 * BYTES_PER_ROW,
            ..Statistics::default()
        };
        let mut add = |name: &str, end_ns| {
            let stamp = Stamp {
                tid: 1,
                start_ns: 0,
                end_ns,
                correlation: 0,
            };
            statistics
                .add(&Record::new(name, 0, stamp, What::Marker))
                .unwrap();
        };
        for number in 0..100 {
            add(&format!("request {number}"), 5);
            add("often", 1);
        }
        add("late", 50);
        statistics.finish().unwrap();
        let rows = statistics
            .rows(Domain::Marker)
            .into_iter()
            .map(|(name, stats)| (name, stats.count, stats.total_ns));
        assert_eq!(
            rows.collect::<Vec<_>>(),
            [
                (OTHER_NAMES, 100, 500),
                ("often", 100, 100),
                ("late", 1, 50)
            ]
        );
    }
}
