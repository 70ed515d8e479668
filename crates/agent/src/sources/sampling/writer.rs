//! Gives the frames of samples their sites, and writes the records.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lanescope_format::loss::LossCode;
use lanescope_format::record::code;
use lanescope_format::record::{Record, Sample, Site, SiteId, SiteKind, Text};
use lanescope_format::settings::sampling::INHERITED_FRAME;
use lanescope_format::time::Nanos;
use rustc_hash::FxHashMap;

use super::capture::{Batch, Function, KEY_EPOCH, SampleFrame, UserLine};
use super::inherited::{Inherited, TrimmedStack};
use crate::core::recorder;
use crate::sources::python;
use crate::sources::shared::code::modules;
use crate::sources::shared::ticks::{Round, WatchedThread};

/// The most frames whose sites are remembered. Past this many the table starts afresh.
const MAX_REMEMBERED: usize = 100_000;
/// How often a thread's name is read, since it may rename itself at any time.
const NAME_PERIOD: Duration = Duration::from_millis(500);

/// A stack whose sites are packed, ready for a record.
#[derive(Clone)]
pub struct Stack {
    frames: Vec<u8>,
    line: u32,
    user_line: Option<UserLine<SiteId>>,
}

/// What has been written of one thread.
#[derive(Default)]
pub struct ThreadHistory {
    /// The stack of the thread's last sample on the CPU.
    last_running: Option<Stack>,
    /// The thread's name, and when it was read.
    name: Option<(Vec<u8>, Instant)>,
    has_ended: bool,
}

#[derive(Default)]
pub struct Writer {
    sites: FxHashMap<SampleFrame, SiteId>,
    /// The table from before the last fresh start, which the batches that are being filled may
    /// still need.
    older_sites: FxHashMap<SampleFrame, SiteId>,
    met_unknown_code: bool,
    inherited: Inherited,
}

pub fn write_sample(tid: u32, stack: &Stack, time: Nanos, weight_ns: u64, on_cpu: bool) {
    if weight_ns > 0 {
        let sample = Sample {
            tid,
            time,
            weight_ns,
            on_cpu,
            line: stack.line,
            frames: Text(&stack.frames),
        };
        recorder::write_shared_record(match stack.user_line {
            Some(UserLine { function, line }) => Record::SampleWithUserLine {
                sample,
                function,
                line,
            },
            None => Record::Sample(sample),
        });
    }
}

impl Writer {
    pub fn new(inherited: Inherited) -> Self {
        Self {
            inherited,
            ..Self::default()
        }
    }

    /// Empties the batch, and visits each sample's stack with its time and weight.
    pub fn read_batch(
        &mut self,
        tid: u32,
        batch: &mut Batch,
        mut visit: impl FnMut(Stack, Nanos, u64),
    ) {
        for Function {
            key,
            name,
            file,
            line,
        } in batch.functions.drain(..)
        {
            let file = &batch.text[file];
            let is_library = python::sampled::is_library(file);
            let site = Site {
                file: Text(file),
                line,
                is_library,
                ..Site::named(SiteKind::PythonFunction, &batch.text[name])
            };
            self.sites
                .extend(recorder::define(site).map(|site| (SampleFrame::Python(key), site)));
        }
        for taken in &batch.samples {
            let mut stack = self.stack(tid, &batch.frames[taken.frames.clone()], taken.line);
            stack.user_line = taken.user_line.and_then(|UserLine { function, line }| {
                let function = self.site(function)?;
                Some(UserLine { function, line })
            });
            visit(stack, taken.time, taken.weight_ns);
        }
        count_loss(
            "samples were dropped, because they came faster than they could be saved",
            batch.dropped,
        );
        count_loss(
            "samples lack their frames beyond the innermost 1,024",
            batch.too_deep,
        );
        batch.clear();
    }

    pub fn write_batch(
        &mut self,
        thread: &WatchedThread,
        written: &mut ThreadHistory,
        batch: &mut Batch,
    ) {
        self.read_batch(thread.tid, batch, |stack, time, weight_ns| {
            write_sample(
                thread.tid,
                written.last_running.insert(stack),
                time,
                weight_ns,
                true,
            );
        });
    }

    /// Writes the last sample of a thread that has ended.
    ///
    /// The time since its last tick goes to that tick's stack, or else to the function that the
    /// thread was made to run. So even threads that are shorter than a period add up.
    pub fn write_ending(
        &mut self,
        thread: &WatchedThread,
        written: &mut ThreadHistory,
        is_wanted: bool,
    ) {
        if let Some(ending) = thread.ending().filter(|_| is_wanted && !written.has_ended) {
            written.has_ended = true;
            let routine = || modules::with(|modules| modules.locate(thread.start_routine()?));
            let stack = written
                .last_running
                .take()
                .or_else(|| Some(self.stack(thread.tid, &[SampleFrame::Native(routine()?)], 0)));
            stack
                .inspect(|stack| write_sample(thread.tid, stack, ending.time, ending.cpu_ns, true));
            self.write_name(thread, written, Round::Flush);
        }
    }

    /// Writes the thread's name, if it is due to be read and has changed.
    pub fn write_name(&self, thread: &WatchedThread, written: &mut ThreadHistory, round: Round) {
        let is_due = match &written.name {
            Some((_, read)) => round != Round::Routine || read.elapsed() > NAME_PERIOD,
            None => round == Round::Routine || written.last_running.is_some() || written.has_ended,
        };
        if let Some(name) = is_due.then(|| thread.name()).flatten() {
            if written
                .name
                .as_ref()
                .is_none_or(|(known, _)| *known != name)
            {
                recorder::write_shared_record(Record::ThreadName {
                    tid: thread.tid,
                    name: Text(&name),
                    chosen: false,
                });
            }
            written.name = Some((name, Instant::now()));
        }
    }

    pub fn end_round(&mut self) {
        // A library that was built without the C runtime's start-up code arrives unnoticed.
        if std::mem::take(&mut self.met_unknown_code) {
            modules::refresh_between_forks();
        }
        if self.sites.len() > MAX_REMEMBERED {
            self.older_sites = std::mem::take(&mut self.sites);
            KEY_EPOCH.fetch_add(1, Relaxed);
        }
    }

    fn stack(&mut self, tid: u32, frames: &[SampleFrame], line: u32) -> Stack {
        let TrimmedStack {
            frames,
            begins_in_parent,
        } = self.inherited.trim(tid, frames);
        let frames = if frames.is_empty() {
            &[SampleFrame::Unknown]
        } else {
            frames
        };
        self.met_unknown_code |= frames
            .iter()
            .any(|frame| matches!(frame, SampleFrame::Unknown | SampleFrame::Cut));
        let outermost_first = begins_in_parent
            .then_some(SampleFrame::Inherited)
            .into_iter()
            .chain(frames.iter().rev().copied());
        let sites: Vec<_> = outermost_first
            .filter_map(|frame| self.site(frame))
            .collect();
        Stack {
            frames: code::pack(&sites),
            line,
            user_line: None,
        }
    }

    fn site(&mut self, frame: SampleFrame) -> Option<SiteId> {
        if let Some(site) = self
            .sites
            .get(&frame)
            .or_else(|| self.older_sites.get(&frame))
        {
            return Some(*site);
        }
        let named = |name: &str| {
            recorder::define(Site {
                is_library: true,
                ..Site::named(SiteKind::Frame, name.as_bytes())
            })
        };
        let site = match frame {
            SampleFrame::Native(address) => modules::with(|modules| {
                crate::sources::shared::code::define(modules, SiteKind::Frame, b"", &[address])
            }),
            SampleFrame::Python(_) | SampleFrame::Unknown => named("(unknown)"),
            SampleFrame::Signal => named("(signal)"),
            SampleFrame::Cut => named("(cut)"),
            SampleFrame::Inherited => named(INHERITED_FRAME),
        }?;
        Some(*self.sites.entry(frame).or_insert(site))
    }
}

fn count_loss(reason: &str, count: u64) {
    if count > 0 {
        recorder::write_shared_record(Record::Loss {
            code: LossCode::SamplesMissing,
            reason: reason.into(),
            count,
        });
    }
}
