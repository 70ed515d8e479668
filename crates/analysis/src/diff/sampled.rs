//! Takes functions' self times from the samples of the threads that have no calls.
//!
//! A thread that has both would count twice, and whether it has calls is known only at its end.

use std::io;
use std::ops::RangeInclusive;

use lanescope_model::Batch;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::digest::{Amount, Item, Section};
use crate::tally::{Key, Tally};
use crate::thread_time::{self, SamplePurposes};

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct OnThread {
    tid: u32,
    function: Item,
}

impl Key for OnThread {
    fn overflow(&self) -> Self {
        Self {
            tid: self.tid,
            function: self.function.overflow(),
        }
    }
}

/// The samples of one process.
#[derive(Default)]
pub struct SampledTimes {
    leaves: Tally<OnThread, Amount>,
    purposes: SamplePurposes,
    threads_with_calls: FxHashSet<u32>,
}

impl SampledTimes {
    pub fn add(
        &mut self,
        batch: &Batch,
        main_tid: u32,
        window: &RangeInclusive<i64>,
    ) -> io::Result<()> {
        for spans in batch.spans.chunk_by(|span, next| span.tid == next.tid) {
            if spans.iter().any(|span| span.kind.is_function()) {
                self.threads_with_calls.insert(spans[0].tid);
            }
        }
        let mut rows = FxHashMap::default();
        for sample in &batch.samples {
            let start_ns = sample.time_ns.saturating_sub(sample.weight_ns);
            let time_ns = sample.time_ns.min(*window.end()) - start_ns.max(*window.start());
            let Some(leaf) = sample.functions.last().filter(|_| time_ns > 0) else {
                continue;
            };
            let row = *rows.entry((sample.tid, *leaf)).or_insert_with(|| {
                let site = &batch.sites[*leaf];
                self.leaves.index_of(OnThread {
                    tid: sample.tid,
                    function: Item::placed(Section::Function, &site.name, site),
                })
            });
            let (purpose, _) = self.purposes.of(sample, &batch.sites);
            let is_idle = thread_time::is_idle(sample, purpose, main_tid);
            // Samples do not tell how often a function was called.
            let amount = Amount {
                count: 0,
                time_ns,
                idle_ns: if is_idle { time_ns } else { 0 },
            };
            self.leaves.add_at(row, amount);
        }
        self.leaves.make_room().map(drop)
    }

    pub fn add_to(self, items: &mut Tally<Item, Amount>) -> io::Result<()> {
        for (OnThread { tid, function }, amount) in self.leaves.into_rows()? {
            if !self.threads_with_calls.contains(&tid) {
                items.add(function, amount);
            }
        }
        items.make_room().map(drop)
    }
}
