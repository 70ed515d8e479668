//! Sums samples by function.

use std::cmp::Reverse;
use std::io;

use lanescope_model::{Batch, INHERITED_FRAME, Sample, Site, SiteCache, SiteRef, Sites};
use serde::{Deserialize, Serialize};

use super::SampledFunction;
use crate::tally::{Key, OVERFLOW_NAME, Sums, Tally};
use crate::thread_time::{self, Purpose, SamplePurposes};

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Function(Site);

impl Key for Function {
    fn overflow(&self) -> Self {
        Self(Site::named(OVERFLOW_NAME))
    }
}

/// The samples of one function. Each pair has the time off the CPU, and then the time on it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Weights {
    samples: u64,
    total_ns: [i64; 2],
    self_ns: [i64; 2],
    idle_ns: i64,
    self_idle_ns: i64,
    self_import_ns: i64,
}

impl Sums for Weights {
    fn merge(&mut self, other: Self) {
        let add = |a: [i64; 2], b: [i64; 2]| [a[0].saturating_add(b[0]), a[1].saturating_add(b[1])];
        self.samples += other.samples;
        self.total_ns = add(self.total_ns, other.total_ns);
        self.self_ns = add(self.self_ns, other.self_ns);
        self.idle_ns = self.idle_ns.saturating_add(other.idle_ns);
        self.self_idle_ns = self.self_idle_ns.saturating_add(other.self_idle_ns);
        self.self_import_ns = self.self_import_ns.saturating_add(other.self_import_ns);
    }

    fn weight(&self) -> i64 {
        self.total_ns[0].saturating_add(self.total_ns[1])
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct SampledFunctions(Tally<Function, Weights>);

#[derive(Default)]
pub struct InProcess {
    rows: SiteCache<usize>,
    purposes: SamplePurposes,
}

/// Returns a sample's functions. A forked child's stack loses the call that it inherited, which the
/// parent's samples already count, unless that call is the leaf.
fn own_functions<'a>(sample: &'a Sample, sites: &Sites) -> &'a [SiteRef] {
    match &*sample.functions {
        [root, inherited @ ..] if &*sites[*root].name == INHERITED_FRAME => {
            &inherited[usize::from(inherited.len() > 1)..]
        }
        functions => functions,
    }
}

impl SampledFunctions {
    pub fn add(&mut self, state: &mut InProcess, batch: &Batch, main_tid: u32) -> io::Result<()> {
        let InProcess { rows, purposes } = state;
        let mut stack = Vec::new();
        for sample in &batch.samples {
            let row = |function: &_| {
                rows.get(&batch.sites, *function, |site| {
                    self.0.index_of(Function(site.clone()))
                })
            };
            stack.extend(own_functions(sample, &batch.sites).iter().map(row));
            let leaf = stack.last().copied();
            // A recursive function is counted once.
            stack.sort_unstable();
            stack.dedup();
            let total_ns = if sample.on_cpu {
                [0, sample.weight_ns]
            } else {
                [sample.weight_ns, 0]
            };
            let (purpose, _) = purposes.of(sample, &batch.sites);
            let is_idle = thread_time::is_idle(sample, purpose, main_tid);
            let of_callers = Weights {
                samples: 1,
                total_ns,
                idle_ns: if is_idle { sample.weight_ns } else { 0 },
                ..Weights::default()
            };
            let [_, cpu_ns] = total_ns;
            let of_leaf = Weights {
                self_ns: total_ns,
                self_idle_ns: if is_idle { cpu_ns } else { 0 },
                self_import_ns: if purpose == Purpose::Import {
                    cpu_ns
                } else {
                    0
                },
                ..of_callers
            };
            for row in stack.drain(..) {
                let is_leaf = Some(row) == leaf;
                self.0
                    .add_at(row, if is_leaf { of_leaf } else { of_callers });
            }
        }
        if self.0.make_room()? {
            *rows = SiteCache::default();
        }
        Ok(())
    }

    pub fn settle(&mut self) -> io::Result<()> {
        self.0.settle()
    }

    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    pub fn into_rows(self) -> io::Result<Vec<SampledFunction>> {
        let row = |(
            Function(site),
            Weights {
                samples,
                total_ns,
                self_ns,
                idle_ns,
                self_idle_ns,
                self_import_ns,
            },
        )| SampledFunction {
            name: site.name.into(),
            file: site.file.map(String::from),
            line: site.line,
            library: site.is_library,
            samples,
            cpu_ns: total_ns[1],
            self_cpu_ns: self_ns[1],
            off_cpu_ns: total_ns[0],
            self_off_cpu_ns: self_ns[0],
            idle_ns,
            self_idle_ns,
            self_import_ns,
        };
        let mut rows: Vec<_> = self.0.into_rows()?.into_iter().map(row).collect();
        rows.sort_by_cached_key(|function| {
            (
                Reverse((function.working_ns(), function.self_cpu_ns)),
                Reverse((function.cpu_ns, function.off_cpu_ns)),
                function.name.clone(),
                function.file.clone(),
            )
        });
        Ok(rows)
    }
}
