//! Reads each process into a ledger, and makes its rows from that.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use lanescope_model::{
    Batch, Holder, Loss, OpKind, Pause, Pauses, Process, ProcessId, Site, SiteCache, Span,
    SpanKind, Step,
};
use lanescope_spill::Interner;
use lanescope_store::Trace;
use rustc_hash::{FxHashMap, FxHashSet};

use super::ledger::{Evidence, Ledger, Place, Sheet};
use super::{Grouping, Row, TopFunction};
use crate::busy::BusyTime;
use crate::fold::Fold;
use crate::thread_time::{
    FunctionId, Imports, Purpose, SamplePurposes, SelfByStretch, Stretches, Waiting,
};
use crate::{Error, Result};

pub struct Collector<'a> {
    trace: &'a Trace,
    by: Grouping,
    steps: &'a [Step],
    is_wanted: &'a (dyn Fn(ProcessId) -> bool + Sync),
    pub rows: Vec<Row>,
    pub losses: Vec<Loss>,
}

/// Numbers the functions of one process.
#[derive(Default)]
struct Functions {
    numbers: Interner<Site, TopFunction>,
    of_spans: SiteCache<(FunctionId, Purpose)>,
    of_samples: SiteCache<FunctionId>,
}

#[derive(Default)]
pub struct InProcess {
    /// The stretches between the bounds of the process's steps. Without steps there is one.
    stretches: Option<Stretches>,
    functions: Functions,
    sample_purposes: SamplePurposes,
    self_times: SelfByStretch,
    imports: Imports,
    waiting: Waiting,
    ledger: Ledger,
    threads_with_functions: FxHashSet<u32>,
    threads_with_samples: FxHashSet<u32>,
    thread_names: FxHashMap<u32, String>,
    is_communication: SiteCache<bool>,
    /// The busy time of each device. For rows of threads, it is kept for each thread that launched.
    devices: BTreeMap<(Option<u32>, Arc<str>), BusyTime>,
    pauses: Vec<Pause>,
}

fn number(numbers: &mut Interner<Site, TopFunction>, site: &Site) -> FunctionId {
    let describe = |site: &Site| TopFunction {
        name: site.name.to_string(),
        file: site.file.as_deref().map(String::from),
        line: site.line,
        time_ns: 0,
    };
    (numbers.number(site.clone(), 2 * site.size_bytes(), describe)).into()
}

impl Functions {
    #[inline]
    fn of_span(&mut self, span: &Span, batch: &Batch) -> (FunctionId, Purpose) {
        self.of_spans.get(&batch.sites, span.site, |site| {
            let function = match span.kind {
                // A marker only tells a purpose, and a program may invent its names without end.
                SpanKind::Marker => 0,
                _ => number(&mut self.numbers, site),
            };
            (function, Purpose::of(site.span_name(span.kind).role()))
        })
    }

    fn describe(&self, top: Option<(FunctionId, i64)>) -> Option<TopFunction> {
        top.map(|(function, time_ns)| TopFunction {
            time_ns,
            ..self.numbers.get(function as u32).into_owned()
        })
    }
}

impl<'a> Collector<'a> {
    pub fn new(
        trace: &'a Trace,
        by: Grouping,
        steps: &'a [Step],
        is_wanted: &'a (dyn Fn(ProcessId) -> bool + Sync),
    ) -> Self {
        Self {
            trace,
            by,
            steps,
            is_wanted,
            rows: Vec::new(),
            losses: Vec::new(),
        }
    }

    fn steps_of(&self, process: ProcessId) -> &'a [Step] {
        let first = self.steps.partition_point(|step| step.process < process);
        &self.steps[first..self.steps.partition_point(|step| step.process <= process)]
    }

    fn stretches_of(&self, process: ProcessId) -> Stretches {
        let steps = self.steps_of(process).iter();
        Stretches::new(steps.flat_map(|step| [step.start_ns, step.end_ns]))
    }

    /// An import within a step is a part of that step's work.
    fn sets_imports_apart(&self) -> bool {
        self.by != Grouping::Step
    }

    fn add_calls(&self, state: &mut InProcess, batch: &Batch) -> io::Result<()> {
        let InProcess {
            functions, ledger, ..
        } = state;
        let stretches = (state.stretches).get_or_insert_with(|| self.stretches_of(batch.process));
        (state.self_times).add(&batch.spans, stretches, |span, stretch, self_ns| {
            let (function, _) = functions.of_span(span, batch);
            let times = ledger.at(stretch, span.tid, Place::Call(function));
            times.all_ns = times.all_ns.saturating_add(self_ns);
        });
        if self.sets_imports_apart() {
            let identify = |span: &Span| functions.of_span(span, batch);
            (state.imports).add(&batch.spans, identify, |tid, function, time_ns| {
                let times = ledger.at(0, tid, Place::Call(function));
                times.import_ns = times.import_ns.saturating_add(time_ns);
            });
        }
        for span in &batch.spans {
            let (function, purpose) = functions.of_span(span, batch);
            if purpose != Purpose::Work || Waiting::is_long(span) {
                state.waiting.add_span(span, function, purpose)?;
            }
            if span.kind.is_function() {
                state.threads_with_functions.insert(span.tid);
            }
        }
        Ok(())
    }

    fn add_samples(&self, state: &mut InProcess, batch: &Batch) -> io::Result<()> {
        let stretches = (state.stretches).get_or_insert_with(|| self.stretches_of(batch.process));
        for sample in &batch.samples {
            let (purpose, position) = state.sample_purposes.of(sample, &batch.sites);
            state.waiting.add_sample(sample, purpose)?;
            state.threads_with_samples.insert(sample.tid);
            let Some(site) = sample.functions.get(position) else {
                continue;
            };
            let Functions {
                numbers,
                of_samples,
                ..
            } = &mut state.functions;
            let function = of_samples.get(&batch.sites, *site, |site| number(numbers, site));
            let start_ns = sample.time_ns.saturating_sub(sample.weight_ns);
            stretches.divide(start_ns, sample.time_ns, |stretch, start_ns, end_ns| {
                let times = (state.ledger).at(stretch, sample.tid, Place::Sampled(function));
                times.all_ns += end_ns - start_ns;
                match purpose {
                    Purpose::Import if self.sets_imports_apart() => {
                        times.import_ns += end_ns - start_ns;
                    }
                    Purpose::Work | Purpose::Import if sample.on_cpu => {}
                    _ => times.waiting_ns += end_ns - start_ns,
                }
            });
        }
        Ok(())
    }

    fn add_ops(&self, state: &mut InProcess, batch: &Batch) {
        let ops = batch.device_ops.iter();
        for op in ops.filter(|op| op.kind != OpKind::Barrier) {
            let is_communication = (state.is_communication).get(&batch.sites, op.site, |site| {
                site.kernel().is_communication()
            });
            let launcher = op.launch.filter(|_| self.by == Grouping::Thread);
            let key = (launcher.map(|launch| launch.tid), op.device.clone());
            let busy = state.devices.entry(key).or_default();
            if !is_communication {
                busy.add(op.start_ns, op.end_ns);
            }
        }
    }

    /// Charges the waiting, which is known only once all of a process's events have been sorted.
    fn add_waiting(&self, state: &mut InProcess, pauses: &Pauses) -> io::Result<()> {
        let stretches = state.stretches.get_or_insert_default();
        std::mem::take(&mut state.waiting).sweep(|piece| {
            let innermost = piece.calls.last();
            let place = innermost.map_or(Place::OutsideCalls, |call| Place::Call(call.function));
            stretches.divide(piece.start_ns, piece.end_ns, |stretch, start_ns, end_ns| {
                let time_ns = pauses.recorded_ns(start_ns, end_ns);
                let times = state.ledger.at(stretch, piece.tid, place);
                if !piece.is_import || !self.sets_imports_apart() {
                    if piece.is_ready() {
                        times.ready_ns += time_ns;
                    } else if piece.is_waiting() {
                        times.waiting_ns += time_ns;
                    }
                } else if !piece
                    .calls
                    .iter()
                    .any(|call| call.purpose == Purpose::Import)
                {
                    // Only samples tell of this import, so no call has been charged for it.
                    times.import_ns += time_ns;
                }
            });
            state.ledger.make_room()
        })
    }

    fn make_rows(&mut self, mut state: InProcess, process: &Process) -> io::Result<()> {
        let pauses = Pauses::new(std::mem::take(&mut state.pauses));
        state.stretches = Some(self.stretches_of(process.id));
        self.add_waiting(&mut state, &pauses)?;
        let mut device_times = BTreeMap::<Option<u32>, i64>::new();
        for ((tid, _), busy) in state.devices {
            *device_times.entry(tid).or_default() += busy.into_busy_ns()?;
        }

        let evidence_of = |tid: u32| {
            if state.threads_with_samples.contains(&tid)
                && !state.threads_with_functions.contains(&tid)
            {
                Evidence::Samples
            } else if tid == process.pid {
                Evidence::Lifetime
            } else {
                Evidence::Calls
            }
        };
        let row_of = |sheet: Sheet, length_ns: i64| {
            let balance = sheet.into_balance(process.pid, length_ns, evidence_of);
            Row {
                process: process.id,
                rank: process.rank,
                in_mean: true,
                time_ns: length_ns,
                working_ns: balance.working_ns,
                waiting_ns: balance.waiting_ns,
                ready_ns: balance.ready_ns,
                import_ns: balance.import_ns,
                top_function: state.functions.describe(balance.top_function),
                top_wait: state.functions.describe(balance.top_wait),
                ..Row::default()
            }
        };
        let life_ns = pauses.recorded_ns(process.recorded_from_ns(), process.end_ns);
        match self.by {
            Grouping::Rank => {
                let mut sheet = Sheet::default();
                (state.ledger).drain(|account, times| sheet.add(account, times))?;
                self.rows.push(Row {
                    device_ns: device_times.get(&None).copied(),
                    ..row_of(sheet, life_ns)
                });
            }
            Grouping::Thread => each_thread(state.ledger, |tid, sheet| {
                let row = row_of(sheet, life_ns);
                self.rows.push(Row {
                    tid: Some(tid),
                    thread_name: state.thread_names.remove(&tid),
                    time_ns: row.working_ns + row.waiting_ns + row.ready_ns + row.import_ns,
                    device_ns: device_times.get(&Some(tid)).copied(),
                    ..row
                });
            })?,
            Grouping::Step => {
                let stretches = state.stretches.unwrap_or_default();
                let steps = self.steps_of(process.id);
                each_step(state.ledger, steps, &stretches, |step, sheet| {
                    self.rows.push(Row {
                        step: Some(step.step),
                        in_mean: step.steady,
                        device_ns: step.device_busy_ns,
                        ..row_of(sheet, pauses.recorded_ns(step.start_ns, step.end_ns))
                    });
                })?;
            }
        }
        state.functions.numbers.check()
    }
}

fn each_thread(ledger: Ledger, mut finish: impl FnMut(u32, Sheet)) -> io::Result<()> {
    let mut current: Option<(u32, Sheet)> = None;
    ledger.drain(|account, times| {
        if let Some((tid, sheet)) = current.take_if(|(tid, _)| *tid != account.tid) {
            finish(tid, sheet);
        }
        let (_, sheet) = current.get_or_insert_with(|| (account.tid, Sheet::default()));
        sheet.add(account, times);
    })?;
    current
        .into_iter()
        .for_each(|(tid, sheet)| finish(tid, sheet));
    Ok(())
}

/// Gives each step the sums of all stretches within it. A server's requests overlap, so several
/// steps may be open at once.
fn each_step(
    ledger: Ledger,
    steps: &[Step],
    stretches: &Stretches,
    mut finish: impl FnMut(&Step, Sheet),
) -> io::Result<()> {
    struct Open<'a> {
        step: &'a Step,
        /// The first stretch after the step.
        end: usize,
        sheet: Sheet,
    }
    let mut by_start = Vec::from_iter(steps);
    by_start.sort_by_key(|step| step.start_ns);
    let mut coming = by_start.into_iter().peekable();
    let mut open = Vec::new();
    let mut advance_to = |stretch: usize, open: &mut Vec<_>| {
        while let Some(step) = coming.next_if(|step| stretches.at(step.start_ns) <= stretch) {
            open.push(Open {
                step,
                end: stretches.at(step.end_ns),
                sheet: Sheet::default(),
            });
        }
        for ended in open.extract_if(.., |step| step.end <= stretch) {
            finish(ended.step, ended.sheet);
        }
    };
    let mut current = None;
    ledger.drain(|account, times| {
        if current.replace(account.stretch) != Some(account.stretch) {
            advance_to(account.stretch, &mut open);
        }
        for step in &mut open {
            step.sheet.add(account, times);
        }
    })?;
    advance_to(usize::MAX, &mut open);
    Ok(())
}

impl Fold for Collector<'_> {
    type InProcess = InProcess;

    fn add(&mut self, state: &mut InProcess, batch: &mut Batch) -> Result<()> {
        self.losses.extend_from_slice(&batch.losses);
        if !(self.is_wanted)(batch.process) {
            return Ok(());
        }
        self.add_calls(state, batch).map_err(Error::Spill)?;
        self.add_samples(state, batch).map_err(Error::Spill)?;
        self.add_ops(state, batch);
        let main = Holder {
            process: batch.process,
            tid: self.trace.process(batch.process).pid,
        };
        for wait in &batch.waits {
            state.waiting.add_wait(wait, main).map_err(Error::Spill)?;
        }
        let threads = batch.threads.iter();
        (state.thread_names).extend(threads.map(|thread| (thread.tid, thread.name.clone())));
        state.pauses.extend(&batch.pauses);
        state.ledger.make_room().map_err(Error::Spill)
    }

    fn end_process(&mut self, state: InProcess, process: &Process) -> Result<()> {
        // In a view of a part of a trace, a process that lived at another time has no length.
        if (self.is_wanted)(process.id) && process.start_ns < process.end_ns {
            self.make_rows(state, process).map_err(Error::Spill)?;
        }
        Ok(())
    }

    fn merge(&mut self, mut other: Self) {
        self.rows.append(&mut other.rows);
        self.losses.append(&mut other.losses);
    }
}
