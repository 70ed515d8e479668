//! The thread behind a queue or an immediate list, which runs commands one after another.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use lanescope_level_zero::*;

use crate::device::Device;
use crate::event::{Signal, Signalled, stamp_result};
use crate::memory::Block;
use crate::metrics::query::{OpenQueries, Query};
use crate::metrics::report::Source;
use crate::work::{self, Launch, Load};
use crate::{Result, clock, debug, lock, require, settings};

const BARRIER_NS: i64 = 500;
const TRANSFER_NS: i64 = 2_000;
const BYTES_PER_NS: usize = 10;
/// A busy engine looks for work by itself, as hardware does, so a submit costs no system call.
const POLL_PERIOD: Duration = Duration::from_micros(50);
const POLLS_BEFORE_SLEEP: u32 = 100;

static IS_LOST: AtomicBool = AtomicBool::new(false);

pub fn check_not_lost() -> Result {
    require(!IS_LOST.load(Relaxed), ZE_RESULT_ERROR_DEVICE_LOST)
}

/// Rows of bytes, with the steps from one row and one slice to the next.
#[derive(Clone)]
pub struct Area {
    pub start: usize,
    pub pitches: [usize; 2],
    pub _block: Option<Arc<Block>>,
}

#[derive(Clone)]
pub enum Action {
    Kernel(Launch),
    /// A copy. Its extent is the bytes of a row, the rows and the slices.
    Copy {
        from: Area,
        to: Area,
        extent: [usize; 3],
    },
    Fill {
        to: Area,
        pattern: Arc<[u8]>,
        bytes: usize,
    },
    Barrier,
    /// This action and those below take no time, and are not logged.
    Nothing,
    Reset(Arc<Signal>),
    WriteClock(Area),
    WriteStamps(Vec<(Arc<Signal>, Area)>),
    BeginQuery(Arc<Query>),
    EndQuery(Arc<Query>),
    Marker {
        source: Source,
        value: u32,
    },
}

pub struct Task {
    pub action: Action,
    pub waits: Vec<Arc<Signal>>,
    pub signal: Option<Arc<Signal>>,
    pub submit_ns: i64,
}

pub struct Engine {
    device: Arc<Device>,
    /// The handle of the queue or the list, for the log.
    pub handle: OnceLock<usize>,
    thread: OnceLock<Thread>,
    /// The tasks that wait, and whether the thread must be woken for them.
    tasks: Mutex<(Vec<Task>, bool)>,
    submitted: AtomicU64,
    finished: AtomicU64,
}

impl Engine {
    pub fn new(device: Arc<Device>) -> Result<Arc<Self>> {
        let (handle, thread, tasks, submitted, finished) = Default::default();
        let engine = Arc::new(Self {
            device,
            handle,
            thread,
            tasks,
            submitted,
            finished,
        });
        let weak = Arc::downgrade(&engine);
        let started = thread::Builder::new()
            .name("ze-sim".into())
            .spawn(move || serve(&weak));
        let _ = engine.thread.set(
            started
                .or(Err(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY))?
                .thread()
                .clone(),
        );
        Ok(engine)
    }

    /// Queues tasks, and returns a number for [`Self::check_finished`].
    pub fn submit(&self, new: impl IntoIterator<Item = Task>) -> Result<u64> {
        check_not_lost()?;
        let (tasks, is_asleep) = &mut *lock(&self.tasks);
        let before = tasks.len();
        tasks.extend(new);
        if std::mem::take(is_asleep) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
        let added = (tasks.len() - before) as u64;
        Ok(self.submitted.fetch_add(added, Relaxed) + added)
    }

    pub fn check_finished(&self, number: u64) -> Result {
        if self.finished.load(Acquire) >= number {
            Ok(())
        } else {
            check_not_lost().and(Err(ZE_RESULT_NOT_READY))
        }
    }

    pub fn synchronize(&self, timeout_ns: u64) -> Result {
        let number = self.submitted.load(Relaxed);
        clock::wait(timeout_ns, || self.check_finished(number))
    }

    /// Lets an action's time pass, and counts what it does. Returns when it ran.
    fn spend(
        &self,
        action: &Action,
        mut ready_ns: i64,
        queries: &mut OpenQueries,
    ) -> Result<Range<i64>> {
        match action {
            Action::BeginQuery(query) => queries.begin(query, ready_ns),
            Action::EndQuery(query) => queries.end(query, ready_ns),
            Action::Kernel(launch) => {
                let allowed_ns =
                    debug::wait_for_module(&self.device, launch.program.module_address);
                ready_ns = ready_ns.max(allowed_ns.unwrap_or(ready_ns));
            }
            _ => {}
        }
        let duration_ns = action.as_op().map_or(0, |(_, _, duration_ns)| duration_ns);
        let work = action
            .load()
            .map(|load| work::begin(&self.device, ready_ns, duration_ns, load));
        let mut time = work.as_ref().map_or_else(
            || ready_ns..ready_ns + duration_ns,
            |work| work.time.clone(),
        );
        while let left_ns @ 1.. = time.end - clock::now_ns() {
            thread::sleep(Duration::from_nanos(left_ns as u64));
        }
        if let Some(work) = work {
            time.end = debug::finish(&self.device, &work)?.unwrap_or(time.end);
            queries.count(&work);
        }
        Ok(time)
    }

    /// Runs a task once the engine is free and its events are signalled. Returns the time of its
    /// end.
    fn run(
        &self,
        Task {
            action,
            waits,
            signal,
            submit_ns,
        }: Task,
        free_ns: i64,
        queries: &mut OpenQueries,
    ) -> Result<i64> {
        let settings = settings::get();
        let mut start_ns = free_ns.max(submit_ns + settings.latency_ns);
        for wait in waits {
            start_ns = start_ns.max(clock::wait(u64::MAX, || wait.check())?.time_ns);
        }
        let action = if queries.skip_work() && action.as_op().is_some() {
            Action::Nothing
        } else {
            action
        };
        let (
            op,
            Range {
                start: start_ns,
                end: end_ns,
            },
        ) = (action.as_op(), self.spend(&action, start_ns, queries)?);
        static OPS: AtomicU64 = AtomicU64::new(0);
        if op.is_some()
            && settings
                .lose_after
                .is_some_and(|most| OPS.fetch_add(1, Relaxed) >= most)
        {
            IS_LOST.store(true, Relaxed);
        }
        check_not_lost()?;
        if let Some(((kind, name, _), mut log)) = op.zip(settings.log.as_ref()) {
            let device = &self.device.label;
            let queue = self.handle.get();
            let line = serde_json::json!({
                "kind": kind, "name": name, "bytes": action.bytes(), "device": device, "queue": queue,
                "submit_ns": submit_ns, "start_ns": start_ns, "end_ns": end_ns,
            });
            log.write_all(format!("{line}\n").as_bytes())
                .or(Err(ZE_RESULT_ERROR_UNKNOWN))?;
        }
        action.take_effect(|| self.device.ticks(start_ns));
        // A program that waits for the signal may destroy the list at once.
        self.finished.fetch_add(1, Release);
        let stamps = || {
            [start_ns, end_ns].map(|ns| clock::ticks(self.device.number, ns, settings.kernel_bits))
        };
        signal.inspect(|signal| {
            signal.set(Some(Signalled {
                time_ns: end_ns,
                stamps: stamps(),
            }))
        });
        Ok(end_ns)
    }
}

fn serve(engine: &Weak<Engine>) {
    let mut free_ns = i64::MIN;
    let mut idle_polls = 0;
    let mut batch = Vec::new();
    let mut queries = OpenQueries::default();
    while let Some(engine) = engine.upgrade() {
        let mut guard = lock(&engine.tasks);
        std::mem::swap(&mut guard.0, &mut batch);
        idle_polls = if batch.is_empty() { idle_polls + 1 } else { 0 };
        guard.1 = idle_polls > POLLS_BEFORE_SLEEP;
        drop(guard);
        for task in batch.drain(..) {
            let Ok(end_ns) = engine.run(task, free_ns, &mut queries) else {
                return IS_LOST.store(true, Relaxed);
            };
            free_ns = end_ns;
        }
        drop(engine);
        if idle_polls > POLLS_BEFORE_SLEEP {
            thread::park()
        } else {
            thread::park_timeout(POLL_PERIOD)
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}

impl Action {
    fn bytes(&self) -> Option<usize> {
        match self {
            Self::Copy { extent, .. } => Some(extent.iter().product()),
            Self::Fill { bytes, .. } => Some(*bytes),
            _ => None,
        }
    }

    fn load(&self) -> Option<Load> {
        let bytes = self.bytes().unwrap_or(0) as u64;
        match self {
            Self::Kernel(launch) => Some(Load::Kernel(launch.clone())),
            Self::Copy { .. } => Some(Load::Transfer {
                read: bytes,
                written: bytes,
            }),
            Self::Fill { .. } => Some(Load::Transfer {
                read: 0,
                written: bytes,
            }),
            Self::Marker { source, value } => Some(Load::Marker {
                source: *source,
                value: *value,
            }),
            _ => None,
        }
    }

    /// Returns the kind, name and duration of an action that takes time.
    fn as_op(&self) -> Option<(&'static str, Option<&str>, i64)> {
        let transfer_ns = TRANSFER_NS + (self.bytes().unwrap_or(0) / BYTES_PER_NS) as i64;
        match self {
            Self::Kernel(Launch { program, .. }) => Some((
                "kernel",
                Some(&program.label),
                program.duration_ns.unwrap_or(i64::MAX),
            )),
            Self::Copy { .. } => Some(("copy", None, transfer_ns)),
            Self::Fill { .. } => Some(("fill", None, transfer_ns)),
            Self::Barrier => Some(("barrier", None, BARRIER_NS)),
            _ => None,
        }
    }

    fn take_effect(&self, clock: impl Fn() -> u64) {
        // SAFETY: each area was checked against its block, or else is memory that the program
        // vouches for.
        unsafe {
            match self {
                Self::Copy {
                    from,
                    to,
                    extent: [bytes, rows, slices],
                } => {
                    for (row, slice) in
                        (0..*slices).flat_map(|slice| (0..*rows).map(move |row| (row, slice)))
                    {
                        let address = |area: &Area| {
                            area.start + row * area.pitches[0] + slice * area.pitches[1]
                        };
                        (address(to) as *mut u8).copy_from(address(from) as *const u8, *bytes);
                    }
                }
                Self::Fill { to, pattern, bytes } => {
                    let all = std::slice::from_raw_parts_mut(to.start as *mut u8, *bytes);
                    all.chunks_mut(pattern.len())
                        .for_each(|part| part.copy_from_slice(&pattern[..part.len()]));
                }
                Self::Reset(signal) => signal.set(None),
                Self::WriteClock(to) if settings::get().has_stamps => {
                    (to.start as *mut u64).write_unaligned(clock())
                }
                Self::WriteStamps(pairs) if settings::get().has_stamps => {
                    for (signal, to) in pairs {
                        let stamps = signal.check().unwrap_or_default().stamps;
                        (to.start as *mut ze_kernel_timestamp_result_t)
                            .write_unaligned(stamp_result(stamps));
                    }
                }
                _ => {}
            }
        }
    }
}
