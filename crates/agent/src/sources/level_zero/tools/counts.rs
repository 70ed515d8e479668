//! Exact counts for each dispatch. It lives in the tracker, behind whose lock nothing waits.
//!
//! Counters belong to the whole device, so dispatches take turns. Within a list, barriers see to
//! that. Between lists the host waits, since a wait on the device could deadlock a program whose
//! queues depend on each other. Dispatches that overlap all the same give no counts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Correlation, SiteId};
use lanescope_level_zero::*;
use rustc_hash::FxHashMap;

use super::queries::{Counter, QuerySlot, QuerySupply, Reading};
use crate::core::recorder;
use crate::sources::shared::metrics;

const OVERLAPPED: &str = "kernels were not counted: another ran on the device at the same time";
const UNFINISHED: &str = "kernels were not counted: they had not finished when recording ended";
const RERUN: &str =
    "kernels were not counted: their command list was run again before they had finished";
const REFUSED: &str =
    "kernels were not counted: the driver refused their queries, or 16,384 were in use";
const UNCHANGEABLE: &str =
    "kernels were not counted: they are in a graph or a mutable command list";
const UNREADABLE: &str = "kernels were not counted: the driver could not read their queries";
const INVALID: &str = "kernels were not counted: the device marked their reports as invalid";

/// How long the host waits for a dispatch's turn.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// How many waits may time out before the host stops waiting.
const MAX_VAIN_WAITS: u32 = 3;
/// The most finished runs that are held back to be compared with later ones.
const MAX_HELD: usize = 4096;

/// A kernel in a list, with the queries around it.
pub struct Counted {
    pub slot: QuerySlot,
    kernel: SiteId,
    name: Arc<str>,
}

/// A kernel that is being appended, and the list that it goes to.
pub struct Dispatch<'a> {
    pub context: ze_context_handle_t,
    pub device: ze_device_handle_t,
    pub kernel: SiteId,
    pub name: &'a Arc<str>,
    pub is_immediate: bool,
    /// Whether commands of the agent's may be added to the list.
    pub is_changeable: bool,
}

/// One run of a [`Counted`].
struct Run {
    serial: u64,
    counted: Arc<Counted>,
    correlation: Option<Correlation>,
    is_wanted: bool,
}

/// A run that has been read, and waits for those that it might overlap.
struct FinishedRun {
    stream: u64,
    device: u32,
    kernel: SiteId,
    correlation: Option<Correlation>,
    is_wanted: bool,
    reading: Reading,
    overlaps: bool,
    /// The serial of the last run that had been submitted when this one was read.
    horizon: u64,
}

/// The state of exact counting: the queries, and the runs that use them.
#[derive(Default)]
pub struct Counts {
    supplies: FxHashMap<(ze_context_handle_t, ze_device_handle_t), QuerySupply>,
    running: FxHashMap<u64, VecDeque<Run>>,
    held: VecDeque<FinishedRun>,
    last_serial: u64,
    vain_waits: u32,
}

/// Counts a kernel that has gone to the driver with no queries around it after all.
pub fn count_refusal() {
    recorder::count_loss(LossCode::MetricsMissing, REFUSED, 1);
}

impl Counts {
    pub fn add_counter(&mut self, context: ze_context_handle_t, counter: Counter) {
        self.supplies
            .entry((context, counter.target.handle))
            .or_insert_with(|| QuerySupply::new(counter, context));
    }

    pub fn is_on(&self) -> bool {
        !self.supplies.is_empty()
    }

    /// Gives a kernel its queries, if it is to be counted. A regular list's are chosen each time
    /// that it runs.
    pub fn prepare(&mut self, dispatch: Dispatch) -> Option<Arc<Counted>> {
        let Dispatch {
            context,
            device,
            kernel,
            name,
            is_immediate,
            is_changeable,
        } = dispatch;
        let key = (context, device);
        if self.supplies.get(&key)?.is_exhausted() {
            self.collect();
        }
        (if is_immediate {
            metrics::wants_dispatch(name)
        } else {
            metrics::wants_kernel(name)
        })
        .then_some(())?;
        let slot = is_changeable
            .then(|| self.supplies.get_mut(&key)?.take())
            .flatten();
        recorder::count_loss(
            LossCode::MetricsMissing,
            if is_changeable { REFUSED } else { UNCHANGEABLE },
            slot.is_none().into(),
        );
        Some(Arc::new(Counted {
            slot: slot?,
            kernel,
            name: name.clone(),
        }))
    }

    pub fn must_wait(&mut self, stream: u64, kernels: &[Arc<Counted>], began: Instant) -> bool {
        if self.vain_waits >= MAX_VAIN_WAITS {
            return false;
        }
        self.collect();
        let root = kernels[0].slot.counter.target.root;
        // The caller and the list hold two references, and any other is a run's or a clone's.
        let is_running =
            |counted: &Arc<Counted>| Arc::strong_count(counted) > 2 && self.is_running(counted);
        let is_in_the_way = |(other, runs): (&u64, &VecDeque<Run>)| {
            *other != stream
                && runs
                    .back()
                    .is_some_and(|run| run.counted.slot.counter.target.root == root)
        };
        let is_blocked = self.running.iter().any(is_in_the_way) || kernels.iter().any(is_running);
        let is_vain = is_blocked && began.elapsed() > MAX_WAIT;
        self.vain_waits += u32::from(is_vain);
        is_blocked && !is_vain
    }

    fn is_running(&self, counted: &Arc<Counted>) -> bool {
        self.running
            .values()
            .flatten()
            .any(|run| Arc::ptr_eq(&run.counted, counted))
    }

    /// Notes a run of a kernel that has been submitted. One that the driver refused is not wanted.
    pub fn add_run(
        &mut self,
        stream: u64,
        counted: Arc<Counted>,
        correlation: Option<Correlation>,
        is_wanted: bool,
    ) {
        self.last_serial += 1;
        let run = Run {
            serial: self.last_serial,
            counted,
            correlation,
            is_wanted,
        };
        self.running.entry(stream).or_default().push_back(run);
    }

    /// Notes a run of each kernel, in regular lists that have been submitted.
    pub fn add_runs(
        &mut self,
        stream: u64,
        kernels: &[Arc<Counted>],
        correlation: Option<Correlation>,
    ) {
        for counted in kernels {
            if Arc::strong_count(counted) > 2 && self.is_running(counted) {
                // Its event could not tell one run from the other.
                counted.slot.spoil();
                self.abandon(RERUN, |run| Arc::ptr_eq(&run.counted, counted));
            }
            let is_wanted = metrics::wants_dispatch(&counted.name);
            match counted.slot.is_spoiled() {
                true => recorder::count_loss(LossCode::MetricsMissing, RERUN, is_wanted.into()),
                false => self.add_run(stream, counted.clone(), correlation, is_wanted),
            }
        }
    }

    fn abandon(&mut self, reason: &str, is_affected: impl Fn(&Run) -> bool) {
        let lost = self
            .running
            .values()
            .flatten()
            .filter(|run| is_affected(run) && run.is_wanted)
            .count();
        recorder::count_loss(LossCode::MetricsMissing, reason, lost as u64);
        self.running
            .values_mut()
            .for_each(|runs| runs.retain(|run| !is_affected(run)));
    }

    /// Reads the runs that have finished, and records each once nothing that it might overlap is
    /// still running.
    pub fn collect(&mut self) {
        for (stream, runs) in &mut self.running {
            while let Some(result) = runs.front().and_then(|run| run.counted.slot.read())
                && let Some(Run {
                    counted,
                    correlation,
                    is_wanted,
                    ..
                }) = runs.pop_front()
            {
                let Ok(reading) = result else {
                    counted.slot.spoil();
                    recorder::count_loss(LossCode::MetricsMissing, UNREADABLE, is_wanted.into());
                    continue;
                };
                let device = counted.slot.counter.target.number;
                let kernel = counted.kernel;
                let horizon = self.last_serial;
                let mut new = FinishedRun {
                    stream: *stream,
                    device,
                    kernel,
                    correlation,
                    is_wanted,
                    reading,
                    overlaps: false,
                    horizon,
                };
                self.held.iter_mut().for_each(|old| old.compare(&mut new));
                self.held.push_back(new);
            }
        }
        self.running.retain(|_, runs| !runs.is_empty());
        while let Some(first) = self.held.front() {
            let may_overlap = |(stream, runs): (&u64, &VecDeque<Run>)| {
                *stream != first.stream && runs[0].serial <= first.horizon
            };
            if self.held.len() <= MAX_HELD && self.running.iter().any(may_overlap) {
                break;
            }
            self.held.pop_front().inspect(FinishedRun::record);
        }
    }

    /// Reads what is left of a context, or of all. It waits for up to `grace`, since a query ends
    /// just after the event that the program waited for.
    pub fn collect_for_the_last_time(
        &mut self,
        context: Option<ze_context_handle_t>,
        grace: Duration,
    ) {
        let is_affected =
            |run: &Run| context.is_none_or(|context| run.counted.slot.context == context);
        let began = Instant::now();
        self.collect();
        while self.running.values().flatten().any(is_affected) && began.elapsed() < grace {
            std::thread::sleep(Duration::from_micros(200));
            self.collect();
        }
        self.running
            .values()
            .flatten()
            .filter(|run| is_affected(run))
            .for_each(|run| run.counted.slot.spoil());
        self.abandon(UNFINISHED, is_affected);
        self.collect();
        self.supplies.retain(|key, _| Some(key.0) != context);
    }
}

impl FinishedRun {
    /// Marks both runs if they overlapped, on different streams of one device.
    fn compare(&mut self, other: &mut Self) {
        if let Some((one, two)) = self.reading.stretch.zip(other.reading.stretch)
            && (self.device == other.device && self.stream != other.stream)
            && (one.0 < two.1 && two.0 < one.1)
        {
            self.overlaps = true;
            other.overlaps = true;
        }
    }

    fn record(&self) {
        match self.overlaps {
            _ if !self.is_wanted => {}
            _ if self.reading.is_invalid => {
                recorder::count_loss(LossCode::MetricsMissing, INVALID, 1)
            }
            true => recorder::count_loss(LossCode::MetricsMissing, OVERLAPPED, 1),
            false => metrics::write_counts(
                self.device,
                self.kernel,
                self.correlation,
                &self.reading.values,
            ),
        }
    }
}
