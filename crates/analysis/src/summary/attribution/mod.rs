//! Shares a process's time samples of device metrics out among its kernels.
//!
//! A sample counts for a kernel only if nothing else ran on the device in it, and the kernel's
//! dispatches there were each longer than two samples. The rest of the sample was idle, and so
//! added nothing.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use lanescope_model::{Batch, Metric, OpKind, Process, Summing};
use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::limits::{Evidence, Kernels, Withheld};
use crate::fold::Fold;
use crate::{Error, Result};

const LEAST_SAMPLES_A_DISPATCH: i64 = 2;
const LEAST_SAMPLES: u64 = 3;
/// A kernel gets an estimate only if this share of its time lies in samples that count for it.
const LEAST_COVERED: f64 = 1.0 / 3.0;
/// Ops may seem to overlap for this share of a sample, since their clock is not exact.
const SLACK: f64 = 0.02;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Event {
    device: usize,
    start_ns: i64,
    end_ns: i64,
    what: What,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum What {
    Kernel(usize),
    OtherOp,
    Value { metric: usize, value: f64 },
}

/// A sample comes after every op that began in it.
impl Keyed for Event {
    type Key = i64;

    fn key(&self) -> i64 {
        if matches!(self.what, What::Value { .. }) {
            self.end_ns
        } else {
            self.start_ns
        }
    }
}

struct Numbers<T: ?Sized> {
    by_item: FxHashMap<Arc<T>, usize>,
    items: Vec<Arc<T>>,
}

impl<T: ?Sized> Default for Numbers<T> {
    fn default() -> Self {
        Self {
            by_item: FxHashMap::default(),
            items: Vec::new(),
        }
    }
}

impl<T: Eq + Hash + ?Sized> Numbers<T> {
    fn of(&mut self, item: &T, own: impl FnOnce() -> Arc<T>) -> usize {
        if !self.by_item.contains_key(item) {
            self.by_item
                .insert(self.items.push_mut(own()).clone(), self.items.len() - 1);
        }
        self.by_item[item]
    }
}

#[derive(Default)]
pub struct InProcess {
    events: Sorter<Event>,
    devices: Numbers<str>,
    kernels: Numbers<str>,
    metrics: Numbers<Metric>,
    longest_sample_ns: i64,
    /// The count and the time of each kernel's dispatches on each device.
    dispatches: BTreeMap<(usize, usize), (u64, i64)>,
}

/// What the samples that count for a kernel hold of one metric, on one device or tile.
#[derive(Clone, Copy, Default)]
struct Covered {
    samples: u64,
    busy_ns: i64,
    /// The sum of the values. Those of a mean are weighted by their sample's length.
    total: f64,
}

impl Fold for Kernels {
    type InProcess = InProcess;

    fn add(&mut self, state: &mut InProcess, batch: &mut Batch) -> Result<()> {
        for op in batch
            .device_ops
            .iter()
            .filter(|op| op.kind != OpKind::Barrier)
        {
            let device = state.devices.of(&op.device, || op.device.clone());
            let name = &*batch.sites[op.site].name;
            let kernel =
                (op.kind == OpKind::Kernel).then(|| state.kernels.of(name, || name.into()));
            if let Some(kernel) = kernel {
                let (count, time_ns) = state.dispatches.entry((kernel, device)).or_default();
                (*count, *time_ns) = (*count + 1, time_ns.saturating_add(op.duration_ns()));
            }
            let what = kernel.map_or(What::OtherOp, What::Kernel);
            state
                .events
                .push(Event {
                    device,
                    start_ns: op.start_ns,
                    end_ns: op.end_ns,
                    what,
                })
                .map_err(Error::Spill)?;
        }
        for counter in batch
            .counters
            .iter()
            .filter(|counter| counter.value.is_finite())
        {
            let sampled = counter.sampled.as_ref().filter(|sampled| {
                sampled.metric.summing != Summing::Never && sampled.duration_ns > 0
            });
            if let Some((sampled, device)) = sampled.zip(counter.device.as_ref()) {
                let device = state.devices.of(device, || device.clone());
                let metric = state.metrics.of(&sampled.metric, || sampled.metric.clone());
                state.longest_sample_ns = state.longest_sample_ns.max(sampled.duration_ns);
                let start_ns = counter.time_ns;
                let what = What::Value {
                    metric,
                    value: counter.value,
                };
                let end_ns = start_ns.saturating_add(sampled.duration_ns);
                state
                    .events
                    .push(Event {
                        device,
                        start_ns,
                        end_ns,
                        what,
                    })
                    .map_err(Error::Spill)?;
            }
        }
        Ok(())
    }

    fn end_process(&mut self, state: InProcess, _: &Process) -> Result<()> {
        let InProcess {
            events,
            devices,
            kernels,
            metrics,
            longest_sample_ns,
            dispatches,
        } = state;
        let mut sweep = Sweep {
            devices: &devices.items,
            longest_sample_ns,
            ..Sweep::default()
        };
        let mut events = events.into_sorted().map_err(Error::Spill)?;
        while let Some(event) = events.pop().map_err(Error::Spill)? {
            sweep.take(event, &metrics.items);
        }

        for (kernel, name) in kernels.items.iter().enumerate() {
            let own = || dispatches.range((kernel, 0)..(kernel + 1, 0));
            let time_on = |sampled| {
                own()
                    .filter(|((_, it), _)| sweep.reaches(*it, sampled))
                    .map(|(_, it)| it.1)
                    .sum::<i64>()
            };
            let (count, time_ns) =
                own().fold((0, 0), |(count, ns), (_, it)| (count + it.0, ns + it.1));
            let mut estimates = BTreeMap::<usize, (f64, f64)>::new();
            for ((_, metric, device), covered) in
                sweep.covered.range((kernel, 0, 0)..(kernel + 1, 0, 0))
            {
                let time_ns = time_on(*device) as f64;
                if covered.samples >= LEAST_SAMPLES
                    && covered.busy_ns as f64 >= LEAST_COVERED * time_ns
                {
                    let (total, weight) = estimates.entry(*metric).or_default();
                    *total += covered.total / covered.busy_ns as f64 * time_ns;
                    *weight = if metrics.items[*metric].summing == Summing::Sum {
                        count as f64
                    } else {
                        *weight + time_ns
                    };
                }
            }
            for (metric, (total, weight)) in &estimates {
                self.add_value(
                    name,
                    Evidence::Sampled,
                    &metrics.items[*metric],
                    *total,
                    *weight,
                );
            }
            if estimates.is_empty() {
                let (count_of_samples, sampled_ns) = sweep.sampled;
                let sample_ns = sampled_ns / count_of_samples.max(1);
                let reason = match sweep.is_overlapped.contains(&kernel) {
                    _ if time_ns
                        < sample_ns
                            * (LEAST_SAMPLES_A_DISPATCH * count as i64)
                                .max(LEAST_SAMPLES as i64) =>
                    {
                        Withheld::Short
                    }
                    true => Withheld::Overlapping,
                    false => Withheld::TooFewSamples,
                };
                self.withhold(name, reason);
            }
        }
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.absorb(other);
    }
}

#[derive(Default)]
struct Sweep<'a> {
    devices: &'a [Arc<str>],
    longest_sample_ns: i64,
    /// The ops that a sample to come may still touch, in order of their start.
    recent: Vec<Event>,
    /// The length of `recent` when it was last thinned out.
    kept: usize,
    /// The last sample's device and times, with its kernel and that one's time in it.
    window: (usize, i64, i64),
    owner: Option<(usize, i64)>,
    /// What the samples hold, by kernel, metric and device.
    covered: BTreeMap<(usize, usize, usize), Covered>,
    is_overlapped: rustc_hash::FxHashSet<usize>,
    /// The count and the length of all samples.
    sampled: (i64, i64),
}

impl Sweep<'_> {
    /// Whether an op's device is a sample's, or holds it as a tile, or is a tile of it.
    fn reaches(&self, one: usize, other: usize) -> bool {
        let holds = |whole: usize, part: usize| {
            self.devices[part]
                .strip_prefix(&*self.devices[whole])
                .is_some_and(|rest| rest.starts_with('.'))
        };
        one == other || holds(one, other) || holds(other, one)
    }

    fn take(&mut self, event: Event, metrics: &[Arc<Metric>]) {
        if self.recent.len() > 2 * self.kept {
            self.recent
                .retain(|op| op.end_ns > event.key().saturating_sub(self.longest_sample_ns));
            self.kept = self.recent.len();
        }
        let What::Value { metric, value } = event.what else {
            return self.recent.push(event);
        };
        let window = (event.device, event.start_ns, event.end_ns);
        let length_ns = event.end_ns - event.start_ns;
        if std::mem::replace(&mut self.window, window) != window {
            self.owner = self.find_owner(event);
            self.sampled = (self.sampled.0 + 1, self.sampled.1.saturating_add(length_ns));
        }
        if let Some((kernel, busy_ns)) = self.owner {
            let covered = self
                .covered
                .entry((kernel, metric, event.device))
                .or_default();
            covered.samples += 1;
            covered.busy_ns += busy_ns;
            covered.total += if metrics[metric].summing == Summing::Sum {
                value
            } else {
                value * length_ns as f64
            };
        }
    }

    /// Returns the kernel that the sample counts for, and how long that ran in it.
    fn find_owner(&mut self, sample: Event) -> Option<(usize, i64)> {
        let length_ns = sample.end_ns - sample.start_ns;
        let touches = |op: &&Event| {
            op.end_ns > sample.start_ns
                && op.start_ns < sample.end_ns
                && self.reaches(op.device, sample.device)
        };
        let ops: Vec<_> = self.recent.iter().filter(touches).copied().collect();
        let mut busy_ns = 0;
        let mut at_once_ns = 0;
        let mut until_ns = sample.start_ns;
        for op in &ops {
            let start_ns = op.start_ns.max(sample.start_ns);
            let end_ns = op.end_ns.min(sample.end_ns);
            busy_ns += (end_ns - start_ns.max(until_ns)).max(0);
            at_once_ns += if op.device == ops[0].device {
                (end_ns.min(until_ns) - start_ns).max(0)
            } else {
                0
            };
            until_ns = until_ns.max(end_ns);
        }
        let kernel_of = |op: &Event| {
            if let What::Kernel(kernel) = op.what {
                Some(kernel)
            } else {
                None
            }
        };
        if at_once_ns as f64 > SLACK * length_ns as f64 {
            self.is_overlapped.extend(ops.iter().filter_map(kernel_of));
            return None;
        }
        let is_fit = |op: &Event| {
            op.what == ops[0].what
                && op.end_ns - op.start_ns >= LEAST_SAMPLES_A_DISPATCH * length_ns
        };
        Some((kernel_of(ops.first()?)?, busy_ns)).filter(|_| ops.iter().all(is_fit))
    }
}

#[cfg(test)]
mod tests;
