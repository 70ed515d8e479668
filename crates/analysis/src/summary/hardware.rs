//! What the summary takes from devices' counters and debuggers.

use std::cmp::Reverse;
use std::io;

use lanescope_model::{Batch, ProcessId, Site, Summing};
use lanescope_store::Trace;
use serde::{Deserialize, Serialize};

use super::Summary;
use super::limits::Kernels;
use crate::Result;
use crate::fold;
use crate::tally::{Key, OVERFLOW_NAME, Sums, Tally};

const MAX_FAULTS: usize = 1000;

#[derive(Debug, Serialize)]
pub struct StalledLine {
    #[serde(flatten)]
    pub place: StallPlace,
    pub samples: u64,
    /// The reasons, with the most frequent first.
    pub reasons: Vec<StallReason>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StallPlace {
    pub kernel: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct StallReason {
    pub reason: String,
    pub samples: u64,
}

/// A fault of a device. Its registers are only in the table `device_faults`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    pub process: ProcessId,
    pub device: String,
    pub time_ns: i64,
    pub reason: String,
    pub kernel: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub address: Option<u64>,
    pub thread: Option<String>,
}

impl Key for (StallPlace, String) {
    fn overflow(&self) -> Self {
        (
            StallPlace {
                kernel: Some(OVERFLOW_NAME.into()),
                ..StallPlace::default()
            },
            self.1.clone(),
        )
    }
}

impl Sums for u64 {
    fn merge(&mut self, other: Self) {
        *self = self.saturating_add(other);
    }

    fn weight(&self) -> i64 {
        *self as i64
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Hardware {
    kernels: Kernels,
    /// The processes whose time samples must be shared out among kernels, which takes a pass of its
    /// own.
    sampled: Vec<ProcessId>,
    stalls: Tally<(StallPlace, String), u64>,
    faults: Vec<Fault>,
}

impl Hardware {
    pub fn add(&mut self, batch: &Batch) -> io::Result<()> {
        self.kernels.add_counts(batch);
        let mut samples = batch
            .counters
            .iter()
            .filter_map(|counter| counter.sampled.as_ref());
        if self.sampled.last() != Some(&batch.process)
            && samples.any(|sampled| sampled.metric.summing != Summing::Never)
        {
            self.sampled.push(batch.process);
        }
        let place = |kernel: Option<_>, location| {
            let Site { file, line, .. } = &batch.sites[location];
            let kernel =
                kernel.map(|kernel: lanescope_model::SiteRef| batch.sites[kernel].name.to_string());
            StallPlace {
                kernel,
                file: file.as_deref().map(String::from),
                line: *line,
            }
        };
        for stall in &batch.stalls {
            self.stalls.add(
                (
                    place(stall.kernel, stall.location),
                    stall.reason.name.clone(),
                ),
                stall.count,
            );
        }
        for fault in batch
            .device_faults
            .iter()
            .take(MAX_FAULTS.saturating_sub(self.faults.len()))
        {
            let StallPlace { kernel, file, line } = place(fault.kernel, fault.location);
            self.faults.push(Fault {
                process: batch.process,
                device: fault.device.to_string(),
                time_ns: fault.time_ns,
                reason: fault.reason.clone(),
                kernel,
                file,
                line,
                address: fault.address,
                thread: fault.thread.clone(),
            });
        }
        self.stalls.make_room()?;
        Ok(())
    }

    pub fn settle(&mut self) -> io::Result<()> {
        self.stalls.settle()
    }

    pub fn merge(&mut self, mut other: Self) {
        self.kernels.absorb(other.kernels);
        self.sampled.append(&mut other.sampled);
        self.stalls.merge(other.stalls);
        self.faults.append(&mut other.faults);
    }

    pub fn share_out_samples(&mut self, trace: &Trace) -> Result<()> {
        self.sampled.sort_unstable();
        self.sampled
            .drain(..)
            .try_for_each(|id| fold::over_process(trace, trace.process(id), &mut self.kernels))
    }

    /// Adds the metrics, stalls and faults to a summary that has its kernels already.
    pub fn complete(mut self, summary: &mut Summary) -> io::Result<()> {
        summary.kernel_metrics = self.kernels.into_rows(&summary.kernels);

        let mut stalls = self.stalls.into_rows()?;
        stalls.sort_by(|(one, x), (other, y)| (&one.0, y, &one.1).cmp(&(&other.0, x, &other.1)));
        summary.stalls = Vec::from_iter(stalls.chunk_by(|one, next| one.0.0 == next.0.0).map(
            |rows| {
                StalledLine {
                    place: rows[0].0.0.clone(),
                    samples: rows.iter().map(|(_, samples)| samples).sum(),
                    reasons: rows
                        .iter()
                        .map(|((_, reason), samples)| StallReason {
                            reason: reason.clone(),
                            samples: *samples,
                        })
                        .collect(),
                }
            },
        ));
        summary.stalls.sort_by_key(|line| Reverse(line.samples));
        self.faults
            .sort_by_key(|fault| (fault.time_ns, fault.process));
        summary.device_faults = self.faults;
        Ok(())
    }
}
