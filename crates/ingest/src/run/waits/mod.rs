//! Turns a process's waits into rows. One thread's rows never overlap, and none lies in a pause.
//!
//! Time without a core is known only as a total for each period. It is placed between the thread's
//! other waits, so a period is held until those have been read.

mod pids;
mod timeline;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use lanescope_format::record::Text;
use lanescope_format::record::waits::{Scheduling, Wait};
use lanescope_format::time::Ticks;
use lanescope_model::{Batch, Holder, Process, Site, SiteRef, Sites, ThreadWait, WaitKind, text};
use rustc_hash::FxHashMap;

pub use self::pids::Pids;
use self::timeline::{Period, Timeline};
use super::clock::{Clock, TIME_LIMIT};
use super::definitions::Definitions;

/// Past this many names of calls and targets, their sites are released between two batches.
const MAX_NAMES: usize = 10_000;
/// A thread that has written no wait for this many periods is taken to be in none.
const MAX_HELD_PERIODS: usize = 8;

/// All that is needed to make a row, besides its record.
pub struct Context<'a> {
    pub process: &'a Process,
    pub clock: &'a mut Clock,
    pub definitions: &'a Definitions,
    pub batch: &'a mut Batch,
}

/// A wait that has not been seen to end. Its names stay text, since their sites may be released.
struct OpenWait {
    row: ThreadWait,
    call: Box<[u8]>,
    target: Box<[u8]>,
}

struct ThreadWaits {
    timeline: Timeline,
    periods: VecDeque<Period>,
    open: Option<OpenWait>,
    /// The time at which the thread last returned from a call that has a row.
    returned_ns: i64,
}

pub struct Waits {
    pids: Arc<Pids>,
    /// The kernel reuses tids, which bounds this map.
    threads: BTreeMap<u32, ThreadWaits>,
    names: FxHashMap<Box<[u8]>, SiteRef>,
}

impl Waits {
    pub fn new(pids: Arc<Pids>) -> Self {
        Self {
            pids,
            threads: BTreeMap::new(),
            names: FxHashMap::default(),
        }
    }

    fn thread(&mut self, tid: u32, process: &Process) -> &mut ThreadWaits {
        self.threads.entry(tid).or_insert_with(|| ThreadWaits {
            timeline: Timeline::new(process.recorded_from_ns()),
            periods: VecDeque::new(),
            open: None,
            returned_ns: i64::MIN,
        })
    }

    fn name(&mut self, name: &[u8], sites: &mut Sites) -> SiteRef {
        if name.is_empty() {
            return SiteRef::UNKNOWN;
        }
        self.names.get(name).copied().unwrap_or_else(|| {
            let site = sites.add(Site::named(&text::from_bytes(name)));
            self.names.insert(name.into(), site);
            site
        })
    }

    /// A program may open files without end, so their names are not kept for ever.
    pub fn forget_old_names(&mut self, sites: &mut Sites) {
        if self.names.len() > MAX_NAMES {
            self.names.drain().for_each(|(_, site)| sites.release(site));
        }
    }

    /// Makes a row with all but the names of the call and its target.
    fn unnamed_row(&self, tid: u32, wait: &Wait, context: &mut Context) -> ThreadWait {
        let start_ns = context.clock.nanos(wait.start);
        let end_ns = context
            .clock
            .nanos(Ticks(wait.start.0.saturating_add(wait.ticks)));
        let holder = wait.holder.and_then(|thread| {
            let process = if thread.pid == context.process.pid {
                context.process.id
            } else {
                let host = &context.process.host;
                self.pids.owner_at(host, thread.pid, end_ns)?
            };
            let tid = thread.tid;
            Some(Holder { process, tid })
        });
        ThreadWait {
            location: context.definitions.location(wait.line),
            holder,
            holder_location: context.definitions.location(wait.holder_line),
            bytes: wait.bytes,
            estimated: wait.is_estimate,
            ..ThreadWait::new(tid, wait.kind, start_ns, end_ns)
        }
    }

    /// Adds the rows of a wait that has ended.
    pub fn add(&mut self, tid: u32, wait: Wait, mut context: Context) {
        let row = ThreadWait {
            site: self.name(wait.call.0, &mut context.batch.sites),
            target: self.name(wait.target.0, &mut context.batch.sites),
            ..self.unnamed_row(tid, &wait, &mut context)
        };
        let thread = self.thread(tid, context.process);
        let times = row.start_ns..row.end_ns;
        let stretches = if row.estimated {
            thread.timeline.gaps_for_estimate(times)
        } else {
            thread.timeline.gaps(times)
        };
        thread.add_rows(row, stretches, &mut context);
        thread.returned_ns = row.end_ns;
        thread.place_periods(tid, row.start_ns, &mut context);
        thread.timeline.forget_long_before(row.start_ns);
    }

    /// Notes the wait that a thread is in, or that it is no longer in any.
    pub fn set_open(&mut self, tid: u32, wait: Option<Wait>, mut context: Context) {
        let bytes = |Text(bytes): Text| bytes.into();
        self.thread(tid, context.process).open = wait.map(|wait| OpenWait {
            row: self.unnamed_row(tid, &wait, &mut context),
            call: bytes(wait.call),
            target: bytes(wait.target),
        });
    }

    pub fn add_period(&mut self, scheduling: Scheduling, mut context: Context) {
        let bounded = |time_ns: u64| time_ns.min(TIME_LIMIT as u64) as i64;
        let period = Period {
            times: context.clock.nanos(scheduling.start)..context.clock.nanos(scheduling.end),
            running_ns: bounded(scheduling.running_ns),
            ready_ns: bounded(scheduling.ready_ns),
        };
        let thread = self.thread(scheduling.tid, context.process);
        thread.periods.push_back(period);
        if thread.periods.len() > MAX_HELD_PERIODS {
            let until_ns = thread.periods[0].times.end;
            thread.place_periods(scheduling.tid, until_ns, &mut context);
            thread.timeline.forget_long_before(until_ns);
        }
    }

    /// Places what a thread that has ended still holds.
    pub fn end_thread(&mut self, tid: u32, mut context: Context) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.open = None;
            thread.place_periods(tid, i64::MAX, &mut context);
            thread.timeline.forget();
        }
    }

    /// Adds the waits that never ended, and places all periods. `line_of` gives the line at which a
    /// thread was seen to be blocked since some time.
    pub fn finish(
        &mut self,
        mut line_of: impl FnMut(u32, i64) -> Option<Site>,
        mut context: Context,
    ) {
        for (tid, mut thread) in std::mem::take(&mut self.threads) {
            if let Some(OpenWait { row, call, target }) = thread.take_open() {
                let sites = &mut context.batch.sites;
                let row = ThreadWait {
                    site: self.name(&call, sites),
                    target: self.name(&target, sites),
                    location: line_of(tid, row.start_ns)
                        .map_or(row.location, |line| sites.add(line)),
                    unfinished: true,
                    ..row
                };
                let stretches = thread.timeline.gaps(row.start_ns..context.process.end_ns);
                thread.add_rows(row, stretches, &mut context);
            }
            thread.place_periods(tid, i64::MAX, &mut context);
        }
    }
}

impl ThreadWaits {
    /// Takes the open wait, unless the thread has returned from a call since that began.
    fn take_open(&mut self) -> Option<OpenWait> {
        let open = self.open.take();
        open.filter(|open| open.row.start_ns >= self.returned_ns)
    }

    /// Places the periods that had ended by `until_ns`.
    fn place_periods(&mut self, tid: u32, until_ns: i64, context: &mut Context) {
        while let Some(period) = self
            .periods
            .pop_front_if(|period| period.times.end <= until_ns)
        {
            let row = ThreadWait {
                estimated: true,
                ..ThreadWait::new(tid, WaitKind::Core, 0, 0)
            };
            self.add_rows(row, self.timeline.gaps_for_period(&period), context);
        }
    }

    /// Adds a copy of `row` for each recorded part of these free stretches. Only the last has the
    /// bytes, and only that is unfinished.
    fn add_rows(&mut self, row: ThreadWait, stretches: Vec<Range<i64>>, context: &mut Context) {
        let rows = &mut context.batch.waits;
        let count_before = rows.len();
        let may_have_run =
            row.kind == WaitKind::File || row.estimated && row.kind != WaitKind::Core;
        for stretch in stretches {
            let mut from_ns = stretch.start;
            while from_ns < stretch.end {
                let recorded = context.definitions.pauses.gap_at(from_ns);
                let times = from_ns.max(recorded.start)..stretch.end.min(recorded.end);
                from_ns = recorded.end;
                if !times.is_empty() {
                    rows.push(ThreadWait {
                        start_ns: times.start,
                        end_ns: times.end,
                        bytes: None,
                        unfinished: false,
                        ..row
                    });
                    self.timeline.take(times, may_have_run);
                }
            }
        }
        if let Some(last) = rows[count_before..].last_mut() {
            last.bytes = row.bytes;
            last.unfinished = row.unfinished;
        }
    }
}
