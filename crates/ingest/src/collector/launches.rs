//! Counts the launches that have no device op. Profilers drop ops when a buffer fills or a graph is
//! replayed, and say nothing. The time of those ops would then be read as idle time.
//!
//! Only launches of kernels and graphs are judged, since a copy or a fill of no bytes rightly has
//! no op. A launch is also excused if it was captured into a graph, or if the trace ended before
//! its op could have.

use std::cmp::Reverse;
use std::io;

use lanescope_knowledge::role::Role;
use lanescope_model::{LossCode, Losses, OpKind, Site, SpanKind};
use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Owner;
use super::names::{Name, Names};
use super::rows::{Event, OpFacts, Row};

/// The op of a launch that comes this close to the end of the trace may have started after it.
const LAUNCH_LATENCY_NS: i64 = 100_000;

/// What an API call means for the ops that should follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Other,
    LaunchKernel,
    LaunchGraph,
    BeginCapture,
    EndCapture,
    /// Returns when a whole stream or queue has done its work.
    SyncStream,
    SyncDevice,
    SyncEvent,
}

impl Call {
    pub fn is_launch(self) -> bool {
        matches!(self, Self::LaunchKernel | Self::LaunchGraph)
    }

    pub fn is_sync(self) -> bool {
        matches!(self, Self::SyncStream | Self::SyncDevice | Self::SyncEvent)
    }

    pub fn of(site: &Site) -> Self {
        /// How the launches of Level Zero, OpenCL, SYCL's runtimes and MTIA begin, and the older
        /// ones of CUDA and HIP.
        const LAUNCHES: [&str; 10] = [
            "zeCommandListAppendLaunch",
            "clEnqueueNDRangeKernel",
            "clEnqueueTask",
            "urEnqueueKernelLaunch",
            "urEnqueueCooperativeKernelLaunch",
            "piEnqueueKernelLaunch",
            "runFunction",
            "cudaLaunch_",
            "cuLaunchGrid",
            "hipLaunchByPtr",
        ];
        let name = &*site.name;
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let has = |part| name.contains(part);
        match () {
            _ if starts(&LAUNCHES) => Self::LaunchKernel,
            // Many other vendors' runtimes copy CUDA's names under a prefix of their own.
            _ if has("LaunchKernel") || has("LaunchCooperativeKernel") => Self::LaunchKernel,
            _ if has("GraphLaunch") => Self::LaunchGraph,
            _ if has("LaunchMultiKernel") || matches!(name, "cudaLaunch" | "cuLaunch") => {
                Self::LaunchKernel
            }
            _ if has("StreamBeginCapture") => Self::BeginCapture,
            _ if has("StreamEndCapture") => Self::EndCapture,
            _ if !starts(&["cu", "hip", "ze", "cl", "ur"]) => Self::Other,
            _ if site.span_name(SpanKind::Api).role() != Role::Sync => Self::Other,
            _ if has("Event") => Self::SyncEvent,
            _ if has("DeviceSynchronize") || has("CtxSynchronize") => Self::SyncDevice,
            _ => Self::SyncStream,
        }
    }
}

/// Where calls lie within each other, the one with the greatest outcome speaks for all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Outcome {
    /// The call has no correlation, so only the number of ops can tell.
    Unknown,
    NoOp,
    HasOp,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Attempt {
    process: u32,
    tid: u32,
    name: Name,
    start_ns: i64,
    end_ns: i64,
    is_launch: bool,
    outcome: Outcome,
}

impl Keyed for Attempt {
    type Key = (u32, i64, Reverse<i64>);

    fn key(&self) -> Self::Key {
        (self.process, self.start_ns, Reverse(self.end_ns))
    }
}

/// What is known of one process before its launches are gone through.
#[derive(Clone, Copy, Default)]
struct Facts {
    /// It comes from one of our own exports, which carries its losses.
    is_ours: bool,
    has_launches: bool,
    has_doubtful_launches: bool,
    kernels: u64,
    /// Kernels that have no correlation or no time. Any of them may belong to a launch that seems
    /// to have no op.
    unclaimed_kernels: u64,
    last_op_end_ns: Option<i64>,
    /// The start of the last call that has an op.
    last_served_ns: Option<i64>,
    last_drain_ns: Option<i64>,
}

pub struct Audit {
    /// The counts of each process.
    facts: Vec<Facts>,
    attempts: Sorter<Attempt>,
}

impl Audit {
    pub fn new(processes: usize) -> Self {
        Self {
            facts: vec![Facts::default(); processes],
            attempts: Sorter::default(),
        }
    }

    pub fn mark_as_ours(&mut self, process: u32) {
        self.facts[process as usize].is_ours = true;
    }

    pub fn is_ours(&self, process: u32) -> bool {
        self.facts[process as usize].is_ours
    }

    pub fn add_untimed_kernels(&mut self, process: u32, count: u64) {
        let facts = &mut self.facts[process as usize];
        facts.kernels += count;
        facts.unclaimed_kernels += count;
    }

    pub fn add_op(&mut self, process: u32, event: &Event, op: &OpFacts) {
        let facts = &mut self.facts[process as usize];
        facts.last_op_end_ns = facts.last_op_end_ns.max(Some(event.end_ns));
        facts.kernels += u64::from(op.kind == OpKind::Kernel);
        facts.unclaimed_kernels += u64::from(op.kind == OpKind::Kernel && op.correlation.is_none());
    }

    /// Takes every API call. One that has a correlation comes again, through
    /// [`Self::add_correlated`].
    pub fn add_call(
        &mut self,
        process: u32,
        row: &Row,
        call: Call,
        has_correlation: bool,
    ) -> io::Result<()> {
        let facts = &mut self.facts[process as usize];
        match call {
            Call::SyncStream | Call::SyncDevice => {
                facts.last_drain_ns = facts.last_drain_ns.max(Some(row.event.start_ns))
            }
            _ if call.is_launch() && !has_correlation => {
                return self.push(process, row, true, Outcome::Unknown);
            }
            Call::BeginCapture | Call::EndCapture => {
                return self.push(process, row, false, Outcome::Unknown);
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes the outermost of the calls that share a correlation. `is_launch` is whether any of
    /// them is one.
    pub fn add_correlated(
        &mut self,
        process: u32,
        row: &Row,
        is_launch: bool,
        has_op: bool,
    ) -> io::Result<()> {
        if has_op {
            let facts = &mut self.facts[process as usize];
            facts.last_served_ns = facts.last_served_ns.max(Some(row.event.start_ns));
            return self.push(process, row, is_launch, Outcome::HasOp);
        }
        if is_launch {
            self.push(process, row, true, Outcome::NoOp)
        } else {
            Ok(())
        }
    }

    fn push(
        &mut self,
        process: u32,
        row: &Row,
        is_launch: bool,
        outcome: Outcome,
    ) -> io::Result<()> {
        let facts = &mut self.facts[process as usize];
        facts.has_launches |= is_launch;
        facts.has_doubtful_launches |= is_launch && outcome != Outcome::HasOp;
        let Event {
            name,
            start_ns,
            end_ns,
            ..
        } = row.event;
        self.attempts.push(Attempt {
            process,
            tid: row.tid,
            name,
            start_ns,
            end_ns,
            is_launch,
            outcome,
        })
    }

    /// Our exports are judged only where they have no op and no loss that says why, as when a
    /// stand-in was asked for calls alone.
    pub fn report(
        self,
        has_carried_losses: bool,
        owners: &[Owner],
        names: &Names,
        losses: &mut Losses,
    ) -> io::Result<()> {
        if !self.facts.iter().any(|facts| facts.has_doubtful_launches) {
            return Ok(());
        }
        // Some writers give a device a process of its own, and its kernels may then be anyone's.
        let without_launches = self.facts.iter().filter(|facts| !facts.has_launches);
        let is_all_elsewhere = without_launches.map(|facts| facts.kernels).sum::<u64>() > 0
            && self
                .facts
                .iter()
                .all(|facts| !facts.has_launches || facts.kernels == 0);
        if is_all_elsewhere {
            return Ok(());
        }
        let mut attempts = self.attempts.into_sorted()?;
        while let Some(&(number, ..)) = attempts.next_key() {
            let owner = &owners[number as usize];
            let facts = self.facts[number as usize];
            let mut tally = Tally::new(facts, owner.process.end_ns - owner.base_ns);
            while attempts
                .next_key()
                .is_some_and(|(next, ..)| *next == number)
                && let Some(attempt) = attempts.pop()?
            {
                tally.add(attempt, names.traits(attempt.name).call);
            }
            if !facts.is_ours || facts.last_op_end_ns.is_none() && !has_carried_losses {
                tally.report(owner, names, losses);
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Counts {
    served: u64,
    without_op: u64,
    unknown: u64,
    /// The name of a launch that may have no op.
    example: Option<Name>,
}

/// Goes through one process's attempts in order of time.
struct Tally {
    facts: Facts,
    /// The process's end, on the clock of its events.
    end_ns: i64,
    /// By thread: the outermost call so far, which takes in those within it. A runtime's launch may
    /// call a driver's, and either may have the op's correlation.
    open: FxHashMap<u32, Attempt>,
    /// `None` until the first capture begins or ends.
    open_captures: Option<u32>,
    counts: Counts,
}

impl Tally {
    fn new(facts: Facts, end_ns: i64) -> Self {
        Self {
            facts,
            end_ns,
            open: FxHashMap::default(),
            open_captures: None,
            counts: Counts::default(),
        }
    }

    fn add(&mut self, mut attempt: Attempt, call: Call) {
        match call {
            Call::BeginCapture => self.open_captures = Some(self.open_captures.unwrap_or(0) + 1),
            Call::EndCapture if self.open_captures.is_none() => {
                // The trace began within a capture.
                self.open.clear();
                self.counts = Counts {
                    served: self.counts.served,
                    ..Counts::default()
                };
                self.open_captures = Some(0);
            }
            Call::EndCapture => {
                self.open_captures = self.open_captures.map(|count| count.saturating_sub(1))
            }
            _ => {
                // Any thread may launch into a stream that is being captured, as autograd's does.
                attempt.is_launch &=
                    attempt.outcome == Outcome::HasOp || self.open_captures.unwrap_or(0) == 0;
                match self.open.get_mut(&attempt.tid) {
                    Some(outer)
                        if attempt.start_ns < outer.end_ns && attempt.end_ns <= outer.end_ns =>
                    {
                        outer.is_launch |= attempt.is_launch;
                        outer.outcome = outer.outcome.max(attempt.outcome);
                    }
                    _ => self
                        .open
                        .insert(attempt.tid, attempt)
                        .into_iter()
                        .for_each(|done| self.count(&done)),
                }
            }
        }
    }

    fn count(&mut self, attempt: &Attempt) {
        match attempt.outcome {
            _ if !attempt.is_launch => return,
            Outcome::HasOp => return self.counts.served += 1,
            _ if self.may_have_outlasted_the_trace(attempt) => return,
            Outcome::NoOp => self.counts.without_op += 1,
            Outcome::Unknown => self.counts.unknown += 1,
        }
        self.counts.example.get_or_insert(attempt.name);
    }

    /// A profiler that stops at a fixed time does not wait for the ops that are still queued.
    fn may_have_outlasted_the_trace(&self, launch: &Attempt) -> bool {
        let Facts {
            last_op_end_ns: Some(last_op_end_ns),
            last_served_ns,
            last_drain_ns,
            ..
        } = self.facts
        else {
            return false;
        };
        let is_among_last = last_served_ns.max(last_drain_ns) < Some(launch.start_ns);
        let was_queued =
            launch.start_ns < last_op_end_ns || self.end_ns - launch.end_ns < LAUNCH_LATENCY_NS;
        is_among_last && was_queued
    }

    fn report(mut self, owner: &Owner, names: &Names, losses: &mut Losses) {
        std::mem::take(&mut self.open)
            .values()
            .for_each(|attempt| self.count(attempt));
        let Counts {
            served,
            without_op,
            unknown,
            example: Some(example),
        } = self.counts
        else {
            return;
        };
        // Each of these is a lower bound, and the second needs no correlations.
        let by_correlation = without_op.saturating_sub(self.facts.unclaimed_kernels);
        let by_number =
            (without_op + unknown).saturating_sub(self.facts.kernels.saturating_sub(served));
        let missing = by_correlation
            .max(by_number)
            .saturating_sub(owner.failed_launches);
        let reason = format!(
            "launches have no device op in the trace ({missing} of {}, such as {}), so the device looks more idle \
             than it was",
            served + without_op + unknown,
            names.text(example),
        );
        let fix = "have the profiler record device activity, with a larger buffer or for a shorter time, \
                   or use `lanescope record`";
        losses.add(
            Some(owner.process.id),
            LossCode::DeviceOpsMissing,
            &reason,
            missing,
            fix,
        );
    }
}
