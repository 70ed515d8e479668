//! Durations of API calls and device ops, grouped by a name that the caller chooses.

use std::cmp::Reverse;

use lanescope_model::{Batch, DeviceOp, SiteCache, SpanKind};
use lanescope_store::Trace;
use serde::{Deserialize, Serialize};

use crate::tally::{Key, OVERFLOW_NAME, Sums, Tally};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Durations {
    pub count: u64,
    pub total_ns: i64,
    pub min_ns: i64,
    pub max_ns: i64,
    /// For ops: the sums of the time from append to submit, and from submit to start.
    pub appended_ns: i64,
    pub submitted_ns: i64,
}

/// Largest total first.
pub type Rows = Vec<(String, Durations)>;

impl Durations {
    fn of(ns: i64) -> Self {
        Self {
            count: 1,
            total_ns: ns,
            min_ns: ns,
            max_ns: ns,
            ..Self::default()
        }
    }
}

impl Sums for Durations {
    fn merge(&mut self, other: Self) {
        self.min_ns = if self.count == 0 {
            other.min_ns
        } else {
            self.min_ns.min(other.min_ns)
        };
        self.max_ns = self.max_ns.max(other.max_ns);
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.appended_ns = self.appended_ns.saturating_add(other.appended_ns);
        self.submitted_ns = self.submitted_ns.saturating_add(other.submitted_ns);
    }

    fn weight(&self) -> i64 {
        self.total_ns
    }
}

impl Key for String {
    fn overflow(&self) -> Self {
        OVERFLOW_NAME.into()
    }
}

/// `add` may keep the tally's indices in the cache that it is given.
fn tally(
    trace: &Trace,
    mut add: impl FnMut(&Batch, &mut Tally<String, Durations>, &mut SiteCache<usize>),
) -> Result<Rows> {
    let mut batches = trace.batches();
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
        (Reverse(of_a.total_ns), a).cmp(&(Reverse(of_b.total_ns), b))
    });
    Ok(rows)
}

pub fn of_api_calls(trace: &Trace) -> Result<Rows> {
    tally(trace, |batch, tally, indices| {
        for span in batch.spans.iter().filter(|span| span.kind == SpanKind::Api) {
            let index = indices.get(&batch.sites, span.site, |site| {
                tally.index_of(site.name.to_string())
            });
            tally.add_at(index, Durations::of(span.duration_ns()));
        }
    })
}

pub fn of_ops(trace: &Trace, name: impl Fn(&Batch, &DeviceOp) -> String) -> Result<Rows> {
    tally(trace, |batch, tally, _| {
        for op in &batch.device_ops {
            let [append_ns, submit_ns, start_ns, _] = op.stages_ns();
            let appended_ns = submit_ns - append_ns;
            let submitted_ns = start_ns - submit_ns;
            tally.add(
                name(batch, op),
                Durations {
                    appended_ns,
                    submitted_ns,
                    ..Durations::of(op.duration_ns())
                },
            );
        }
    })
}
