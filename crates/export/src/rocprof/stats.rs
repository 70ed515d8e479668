//! The statistics of a process's records, by domain and name.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::names::FURTHER;
use super::records::{Domain, Record};

/// Of names, after which further ones share a row.
const MAX_BYTES: usize = 32 << 20;
const BYTES_PER_ROW: usize = 128;

#[derive(Clone, Copy, Default)]
pub struct Stats {
    pub count: u64,
    pub total_ns: i64,
    pub min_ns: i64,
    pub max_ns: i64,
    /// The sum of the squared distances from the mean, which stays exact where a sum of squares would not.
    spread: f64,
}

impl Stats {
    fn of(ns: i64) -> Self {
        Self { count: 1, total_ns: ns, min_ns: ns, max_ns: ns, spread: 0.0 }
    }

    pub fn merge(&mut self, other: &Self) {
        let (ours, theirs) = (self.count as f64, other.count as f64);
        self.spread +=
            other.spread + (self.mean() - other.mean()).powi(2) * ours * theirs / (ours + theirs).max(1.0);
        self.min_ns = if self.count == 0 { other.min_ns } else { self.min_ns.min(other.min_ns) };
        self.max_ns = self.max_ns.max(other.max_ns);
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
    }

    pub fn mean(&self) -> f64 {
        self.total_ns as f64 / self.count.max(1) as f64
    }

    pub fn variance(&self) -> f64 {
        if self.count > 1 { self.spread / (self.count - 1) as f64 } else { 0.0 }
    }

    pub fn sum_of_squares(&self) -> f64 {
        self.spread + self.mean() * self.total_ns as f64
    }

    pub fn percent_of(&self, whole: &Self) -> f64 {
        if whole.total_ns > 0 { 100.0 * self.total_ns as f64 / whole.total_ns as f64 } else { 0.0 }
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

#[derive(Default)]
pub struct Statistics {
    by_domain: BTreeMap<Domain, FxHashMap<Box<str>, Stats>>,
    bytes: usize,
}

impl Statistics {
    pub fn add(&mut self, record: &Record) {
        let (rows, stats) = (
            self.by_domain.entry(record.domain()).or_default(),
            Stats::of(record.stamp.end_ns - record.stamp.start_ns),
        );
        if let Some(row) = rows.get_mut(record.name) {
            return row.merge(&stats);
        }
        self.bytes += record.name.len() + BYTES_PER_ROW;
        rows.entry(if self.bytes > MAX_BYTES { FURTHER } else { record.name }.into())
            .or_default()
            .merge(&stats);
    }

    pub fn domains(&self) -> impl Iterator<Item = Domain> {
        self.by_domain.keys().copied()
    }

    pub fn rows(&self, domain: Domain) -> Vec<(&str, Stats)> {
        sorted(self.by_domain.get(&domain).into_iter().flatten().map(|(name, stats)| (&**name, *stats)))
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
