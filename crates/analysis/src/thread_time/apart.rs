//! Finds the time that tables set apart from each function's work: imports, and idle time.
//!
//! A thread is *idle* while it waits and the wait itself holds nobody up. Either another thread or
//! process does the work that it waits for, and that work has its own row, or nobody needs the thread
//! at that time. Four threads that wait for work through a run would otherwise top every table.

use std::io;
use std::ops::RangeInclusive;

use lanescope_model::{
    Batch, Holder, Part, Pause, Pauses, Process, ProcessId, Site, SiteCache, Span, SpanKind,
    WaitKind, parts,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{FunctionId, Imports, Piece, Purpose, SamplePurposes, Waiting};
use crate::tally::{Key, Sums, Tally};

/// The time of one function that is set apart.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ApartTimes {
    /// The idle time in the function and in its callees.
    pub idle_ns: i64,
    pub self_idle_ns: i64,
    pub self_import_ns: i64,
}

impl ApartTimes {
    /// Limits the times to the function's own. A wait in a short callee is charged to its caller,
    /// which may have less self time than that.
    pub fn within(self, total_ns: i64, self_ns: i64) -> Self {
        let self_import_ns = self.self_import_ns.min(self_ns);
        Self {
            idle_ns: self.idle_ns.min(total_ns),
            self_idle_ns: self.self_idle_ns.min(self_ns - self_import_ns),
            self_import_ns,
        }
    }
}

impl Sums for ApartTimes {
    fn merge(&mut self, other: Self) {
        self.idle_ns = self.idle_ns.saturating_add(other.idle_ns);
        self.self_idle_ns = self.self_idle_ns.saturating_add(other.self_idle_ns);
        self.self_import_ns = self.self_import_ns.saturating_add(other.self_import_ns);
    }

    fn weight(&self) -> i64 {
        self.idle_ns.saturating_add(self.self_import_ns)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Row {
    function: FunctionId,
    /// The time counts only if this process is a launcher, which a share of a trace cannot tell.
    if_launcher: Option<ProcessId>,
}

impl Key for Row {
    fn overflow(&self) -> Self {
        Self {
            function: 0,
            if_launcher: None,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Apart {
    times: Tally<Row, ApartTimes>,
    /// The longest that any one thread spent importing.
    pub import_ns: i64,
}

#[derive(Default)]
pub struct InProcess {
    functions: Functions,
    sample_purposes: SamplePurposes,
    imports: Imports,
    waiting: Waiting,
    /// The threads that have long calls of functions, and so rows for the work that they do.
    threads_with_calls: FxHashSet<u32>,
    pauses: Vec<Pause>,
}

/// Whether a piece of waiting is idle time.
enum Verdict {
    Idle,
    HoldsUp,
    /// A main thread's wait holds up the program, unless its process only launches the program.
    IdleInLauncher,
}

#[derive(Default)]
struct Functions(SiteCache<(FunctionId, Purpose)>);

impl Functions {
    #[inline]
    fn identify(
        &mut self,
        span: &Span,
        batch: &Batch,
        id_of: impl Fn(SpanKind, &Site) -> FunctionId,
    ) -> (FunctionId, Purpose) {
        self.0.get(&batch.sites, span.site, |site| {
            let purpose = Purpose::of(site.span_name(span.kind).role());
            (id_of(span.kind, site), purpose)
        })
    }
}

impl InProcess {
    /// Takes what a batch of `process` tells of its waiting. `id_of` gives the row that a span
    /// belongs to.
    pub fn add_waiting(
        &mut self,
        batch: &Batch,
        process: &Process,
        id_of: impl Fn(SpanKind, &Site) -> FunctionId,
    ) -> io::Result<()> {
        for span in batch.spans.iter().filter(|span| Waiting::is_long(span)) {
            let (function, purpose) = self.functions.identify(span, batch, &id_of);
            self.waiting.add_span(span, function, purpose)?;
            if span.kind.is_function() {
                self.threads_with_calls.insert(span.tid);
            }
        }
        let main = Holder {
            process: process.id,
            tid: process.pid,
        };
        // An estimated wait has no time by which to find its function.
        for wait in batch.waits.iter().filter(|wait| !wait.estimated) {
            self.waiting.add_wait(wait, main)?;
        }
        for sample in &batch.samples {
            let (purpose, _) = self.sample_purposes.of(sample, &batch.sites);
            self.waiting.add_sample(sample, purpose)?;
        }
        self.pauses.extend(&batch.pauses);
        Ok(())
    }
}

impl Apart {
    /// Sums the self times within the imports that end in a batch.
    pub fn add_imports(
        &mut self,
        state: &mut InProcess,
        batch: &Batch,
        id_of: impl Fn(SpanKind, &Site) -> FunctionId,
    ) -> io::Result<()> {
        let identify = |span: &Span| state.functions.identify(span, batch, &id_of);
        (state.imports).add(&batch.spans, identify, |_, function, time_ns| {
            let row = Row {
                function,
                if_launcher: None,
            };
            let times = ApartTimes {
                self_import_ns: time_ns,
                ..ApartTimes::default()
            };
            self.times.add(row, times);
        });
        self.times.make_room().map(drop)
    }

    /// Sums a process's idle time within a window.
    pub fn end_process(
        &mut self,
        state: InProcess,
        process: &Process,
        window: RangeInclusive<i64>,
    ) -> io::Result<()> {
        let clamp = |time_ns: i64| time_ns.min(*window.end()).max(*window.start());
        let pauses = Pauses::new(state.pauses);
        let mut import_ns = FxHashMap::<u32, i64>::default();
        state.waiting.sweep(|piece| {
            let time_ns = pauses.recorded_ns(clamp(piece.start_ns), clamp(piece.end_ns));
            if piece.is_import {
                *import_ns.entry(piece.tid).or_default() += time_ns;
                return Ok(());
            }
            let if_launcher = match judge(piece, process, &state.threads_with_calls) {
                Verdict::Idle => None,
                Verdict::IdleInLauncher => Some(process.id),
                Verdict::HoldsUp => return Ok(()),
            };
            for (depth, call) in (1..).zip(piece.calls) {
                let is_innermost = depth == piece.calls.len();
                let row = Row {
                    function: call.function,
                    if_launcher,
                };
                let times = ApartTimes {
                    idle_ns: if call.is_recursive { 0 } else { time_ns },
                    self_idle_ns: if is_innermost { time_ns } else { 0 },
                    self_import_ns: 0,
                };
                self.times.add(row, times);
            }
            self.times.make_room().map(drop)
        })?;
        self.import_ns = import_ns.into_values().fold(self.import_ns, i64::max);
        Ok(())
    }

    pub fn merge(&mut self, other: Self) {
        self.times.merge(other.times);
        self.import_ns = self.import_ns.max(other.import_ns);
    }

    pub fn settle(&mut self) -> io::Result<()> {
        self.times.settle()
    }

    /// Returns the times by function. The processes must be all of the trace's.
    pub fn into_times(
        self,
        processes: &[Process],
    ) -> io::Result<FxHashMap<FunctionId, ApartTimes>> {
        let parts = parts(processes);
        let is_launcher = |id: ProcessId| parts.get(id.0 as usize) == Some(&Part::Launcher);
        let mut by_function = FxHashMap::<_, ApartTimes>::default();
        for (row, times) in self.times.into_rows()? {
            if row.if_launcher.is_none_or(is_launcher) {
                by_function.entry(row.function).or_default().merge(times);
            }
        }
        Ok(by_function)
    }
}

fn judge(piece: &Piece, process: &Process, threads_with_calls: &FxHashSet<u32>) -> Verdict {
    // The time of a device or of another rank is shown as that of the call that waits for it.
    if piece.is_synchronizing {
        return Verdict::HoldsUp;
    }
    if piece.is_idle {
        return Verdict::Idle;
    }
    // A pool of native threads has no rows, so its work stays with the call that waits for it.
    let has_own_rows =
        |holder: Holder| holder.process != process.id || threads_with_calls.contains(&holder.tid);
    match piece.blocked.map(|blocked| (blocked.kind, blocked.holder)) {
        Some((WaitKind::File, _)) => Verdict::HoldsUp,
        Some((WaitKind::Process, _)) => Verdict::Idle,
        Some((WaitKind::Thread | WaitKind::Lock, Some(holder))) if has_own_rows(holder) => {
            Verdict::Idle
        }
        _ if piece.tid == process.pid => Verdict::IdleInLauncher,
        _ if piece.is_awaited => Verdict::HoldsUp,
        _ => Verdict::Idle,
    }
}
