//! The statistics of a process's records, by domain and name.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use lanescope_analysis::tally::{Key, Tally};
use lanescope_model::Stats;
use serde::{Deserialize, Serialize};

use super::records::{Domain, Record};

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Name(Box<str>);

impl Key for Name {
    fn overflow(&self) -> Self {
        Self("(all other names)".into())
    }
}

/// Sums the durations of records as they come, in bounded memory.
#[derive(Default)]
pub struct Tallies(BTreeMap<Domain, Tally<Name, Stats>>);

impl Tallies {
    pub fn add(&mut self, record: &Record) -> io::Result<()> {
        let tally = self.0.entry(record.domain()).or_default();
        let duration_ns = record.stamp.end_ns - record.stamp.start_ns;
        tally.add(Name(record.name.into()), Stats::of(duration_ns));
        tally.make_room().map(drop)
    }

    pub fn finish(self) -> io::Result<Statistics> {
        let mut by_domain = BTreeMap::new();
        for (domain, tally) in self.0 {
            by_domain.insert(domain, tally.into_rows()?);
        }
        Ok(Statistics(by_domain))
    }
}

/// The durations of each name's records, in nanoseconds.
#[derive(Default)]
pub struct Statistics(BTreeMap<Domain, Vec<(Name, Stats)>>);

impl Statistics {
    /// Lists the domains that have records.
    pub fn domains(&self) -> impl Iterator<Item = Domain> {
        self.0.keys().copied()
    }

    /// Lists a domain's names, the largest total first.
    pub fn rows(&self, domain: Domain) -> Vec<(&str, Stats)> {
        let rows = self.0.get(&domain).into_iter().flatten();
        sorted(rows.map(|(name, stats)| (&*name.0, *stats)))
    }

    pub fn total(&self, domain: Domain) -> Stats {
        total(self.0.get(&domain).map_or(&[], Vec::as_slice))
    }
}

pub fn total<K>(rows: &[(K, Stats)]) -> Stats {
    rows.iter().map(|(_, stats)| *stats).sum()
}

/// Sorts rows with the largest total first, and by key among equals.
pub fn sorted<K: Ord + Copy>(rows: impl IntoIterator<Item = (K, Stats)>) -> Vec<(K, Stats)> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|(key, stats)| (Reverse(stats.sum()), *key));
    rows
}

/// The share that `part` has of the time of `whole`, or 0 if that is none.
pub fn percent(part: &Stats, whole: &Stats) -> f64 {
    if whole.sum() > 0 {
        100.0 * part.sum() as f64 / whole.sum() as f64
    } else {
        0.0
    }
}

/// Formats a number as C's `%.*e` does, with a sign and at least two digits in the exponent.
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
        const REQUESTS: u64 = 200_100;
        let mut tallies = Tallies::default();
        let mut add = |name: &str, end_ns| {
            let stamp = Stamp {
                tid: 1,
                start_ns: 0,
                end_ns,
                correlation: 0,
            };
            tallies
                .add(&Record::new(name, 0, stamp, What::Marker))
                .unwrap();
        };
        for number in 0..REQUESTS {
            add(&format!("request {number}"), 5);
            add("often", 1);
        }
        add("late", 50);
        let statistics = tallies.finish().unwrap();
        let rows = statistics.rows(Domain::Marker);
        let largest: Vec<_> = rows[..3]
            .iter()
            .map(|(name, stats)| (*name, stats.count()))
            .collect();
        assert_eq!(
            largest,
            [("often", REQUESTS), ("(all other names)", 102), ("late", 1)]
        );
        assert_eq!(statistics.total(Domain::Marker).count(), 2 * REQUESTS + 1);
    }
}
