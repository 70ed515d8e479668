//! Durations of API calls and device ops, grouped by a name that the caller chooses.

use std::cmp::Reverse;

use lanescope_model::{Batch, DeviceOp, SiteCache, SpanKind, Stats, TableSet};
use lanescope_store::{Filter, Trace};
use serde::{Deserialize, Serialize};

use crate::tally::{Key, OVERFLOW_NAME, Sums, Tally};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Durations {
    /// How long the calls or ops ran, in nanoseconds.
    pub running: Stats,
    /// The total time from when ops were appended to when they were submitted. It is 0 for calls.
    pub appended_ns: i64,
    /// The total time from when ops were submitted to when they started. It is 0 for calls.
    pub submitted_ns: i64,
}

/// Each name with its durations, the largest total first.
pub type Rows = Vec<(String, Durations)>;

impl Sums for Stats {
    fn merge(&mut self, other: Self) {
        Stats::merge(self, &other);
    }

    fn weight(&self) -> i64 {
        self.sum()
    }
}

impl Sums for Durations {
    fn merge(&mut self, other: Self) {
        self.running.merge(&other.running);
        self.appended_ns = self.appended_ns.saturating_add(other.appended_ns);
        self.submitted_ns = self.submitted_ns.saturating_add(other.submitted_ns);
    }

    fn weight(&self) -> i64 {
        self.running.sum()
    }
}

impl Key for String {
    fn overflow(&self) -> Self {
        OVERFLOW_NAME.into()
    }
}

/// Sums what `add` takes from each batch of one table. `add` may keep the tally's indices in the
/// cache that it is given, which is emptied whenever they become void.
fn tally(
    trace: &Trace,
    table: &str,
    mut add: impl FnMut(&Batch, &mut Tally<String, Durations>, &mut SiteCache<usize>),
) -> Result<Rows> {
    let mut batches = trace.scan(&Filter::new(TableSet::of(&[table])))?;
    let mut tally = Tally::default();
    let mut indices = SiteCache::default();
    while let Some(batch) = batches.advance()? {
        add(batch, &mut tally, &mut indices);
        if tally.make_room().map_err(Error::Spill)? {
            indices = SiteCache::default();
        }
    }
    let mut rows = tally.into_rows().map_err(Error::Spill)?;
    rows.sort_by(|(a, of_a), (b, of_b)| {
        (Reverse(of_a.weight()), a).cmp(&(Reverse(of_b.weight()), b))
    });
    Ok(rows)
}

pub fn of_api_calls(trace: &Trace) -> Result<Rows> {
    tally(trace, "spans", |batch, tally, indices| {
        for span in batch.spans.iter().filter(|span| span.kind == SpanKind::Api) {
            let index = indices.get(&batch.sites, span.site, |site| {
                tally.index_of(site.name.to_string())
            });
            tally.add_at(
                index,
                Durations {
                    running: Stats::of(span.duration_ns()),
                    ..Durations::default()
                },
            );
        }
    })
}

pub fn of_ops(trace: &Trace, name: impl Fn(&Batch, &DeviceOp) -> String) -> Result<Rows> {
    tally(trace, "device_ops", |batch, tally, _| {
        for op in &batch.device_ops {
            let [append_ns, submit_ns, start_ns, _] = op.stages_ns();
            let appended_ns = submit_ns - append_ns;
            let submitted_ns = start_ns - submit_ns;
            tally.add(
                name(batch, op),
                Durations {
                    appended_ns,
                    submitted_ns,
                    running: Stats::of(op.duration_ns()),
                },
            );
        }
    })
}
