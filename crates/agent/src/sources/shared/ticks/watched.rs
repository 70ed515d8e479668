//! What is known of one thread. Only the tick thread lets go of it, once the kernel says that the
//! thread is gone.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, OnceLock};

use lanescope_format::time::Nanos;

use super::ring::{Ring, StackCopy};
use super::signal::Stacks;
use super::timers::{self, Account};
use crate::core::guard::lock;
use crate::core::{os, peek};

/// The most that `kernel.pid_max` can be.
const MAX_TID: usize = 1 << 22;
const TIDS_PER_PAGE: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The thread that started the ticks, which is usually the process's first.
    First,
    /// `pthread_create` made it, to run the function at this address.
    Created(usize),
    /// It was found in `/proc`. It was made by a raw `clone`, within the C library, or before the
    /// agent started.
    Found,
    Agent,
}

/// What a thread leaves as it ends.
pub struct Ending {
    pub time: Nanos,
    pub name: Vec<u8>,
    /// The CPU time since its last tick.
    pub cpu_ns: u64,
}

pub struct WatchedThread {
    pub tid: u32,
    /// Threads are numbered from 0, in order of their start.
    pub number: u32,
    /// This is `None` for a thread that was only found, and so may have no thread-locals.
    pub pthread: Option<usize>,
    pub(super) origin: Origin,
    pub(super) stack: Range<usize>,
    pub(super) signal_stacks: Option<Stacks>,
    pub(super) account: Account,
    /// The ring takes the place of the perf event's signals, until it proves too small.
    pub(super) ring: Mutex<Option<Ring>>,
    pub(super) has_outgrown_ring: AtomicBool,
    pub(super) attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    pub(super) ending: OnceLock<Ending>,
    /// The size of the program's own stack for signals, and its start, if that is too small to use.
    pub(super) spared_stack: (AtomicU32, AtomicPtr<libc::c_void>),
}

impl WatchedThread {
    /// The thread must be the caller if its origin is `First` or `Created`.
    pub(super) fn new(tid: u32, origin: Origin, number: u32, has_ticks: bool) -> Self {
        let is_caller = matches!(origin, Origin::First | Origin::Created(_));
        let is_new = matches!(origin, Origin::Created(_));
        Self {
            tid,
            number,
            // SAFETY: the function has no preconditions.
            pthread: is_caller.then(|| unsafe { libc::pthread_self() } as usize),
            origin,
            stack: if is_caller && has_ticks {
                peek::thread_stack()
            } else {
                0..0
            },
            signal_stacks: (has_ticks && origin != Origin::Agent)
                .then(Stacks::new)
                .flatten(),
            account: Account::starting_at(if is_new {
                0
            } else {
                timers::cpu_ns(tid).unwrap_or(0)
            }),
            ring: Mutex::new(None),
            has_outgrown_ring: AtomicBool::new(false),
            attachment: OnceLock::new(),
            ending: OnceLock::new(),
            spared_stack: Default::default(),
        }
    }

    /// Returns what [`Listener::attach`](super::Listener::attach) made, if the thread has been
    /// wanted.
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachment.get()?.downcast_ref()
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.ending.get()
    }

    /// Returns the function that the thread was made to run.
    pub fn start_routine(&self) -> Option<usize> {
        if let Origin::Created(address) = self.origin {
            Some(address)
        } else {
            None
        }
    }

    /// Returns `None` once the thread is gone.
    pub fn cpu_ns(&self) -> Option<u64> {
        timers::cpu_ns(self.tid)
    }

    /// Visits the ticks that came as copies, each with the CPU time that it stands for. If `visit`
    /// says that a copy was not enough, the later ticks come as signals again. Only the tick thread
    /// may call this.
    pub fn each_copy(&self, mut visit: impl FnMut(StackCopy, u64) -> bool) {
        let ring = lock(&self.ring);
        let Some((ring, period)) = ring
            .as_ref()
            .zip(super::current().and_then(|ticker| ticker.period))
        else {
            return;
        };
        let mut is_enough = true;
        let mut in_handlers = 0;
        let had_room = ring.drain(|copy| {
            // Now and then one meets a tick of the timer. Any more are in a handler of the
            // program's.
            if self
                .signal_stacks
                .as_ref()
                .is_some_and(|stacks| stacks.contains(copy.registers.stack))
            {
                in_handlers += 1;
            } else {
                is_enough &= visit(copy, self.account.perf_tick(self.tid, period));
            }
        });
        if !had_room {
            self.account.settle_at_next_tick();
        }
        self.has_outgrown_ring
            .fetch_or(!had_room || !is_enough || in_handlers > 2, Relaxed);
    }

    /// Reads one of the thread's files in `/proc`. Only the tick thread may call this, since it
    /// opens a file.
    pub fn read_file(&self, name: &str) -> std::io::Result<Vec<u8>> {
        std::fs::read(format!("/proc/self/task/{}/{name}", self.tid))
    }

    /// Returns the thread's name. Only the tick thread may call this, since it opens a file.
    pub fn name(&self) -> Option<Vec<u8>> {
        let current = || {
            self.read_file("comm")
                .ok()
                .map(|name| name.trim_ascii_end().to_vec())
        };
        self.ending()
            .map(|ending| ending.name.clone())
            .or_else(current)
    }
}

type Slots = [AtomicPtr<WatchedThread>; TIDS_PER_PAGE];

/// Leads a signal handler to its thread without thread-locals. A page of the table is made when a
/// tid first needs it.
pub(super) struct ByTid(Box<[OnceLock<Box<Slots>>]>);

impl ByTid {
    pub fn new() -> Self {
        Self(
            (0..MAX_TID / TIDS_PER_PAGE)
                .map(|_| OnceLock::new())
                .collect(),
        )
    }

    fn page(&self, tid: u32) -> &OnceLock<Box<Slots>> {
        &self.0[tid as usize % MAX_TID / TIDS_PER_PAGE]
    }

    /// This is safe in a signal handler.
    fn get(&self, tid: u32) -> *const WatchedThread {
        self.page(tid).get().map_or(std::ptr::null(), |page| {
            page[tid as usize % TIDS_PER_PAGE].load(Acquire)
        })
    }

    fn slot(&self, tid: u32) -> &AtomicPtr<WatchedThread> {
        let page = self
            .page(tid)
            .get_or_init(|| Box::new([const { AtomicPtr::new(std::ptr::null_mut()) }; _]));
        &page[tid as usize % TIDS_PER_PAGE]
    }

    pub fn insert(&self, thread: &WatchedThread) {
        self.slot(thread.tid)
            .store(std::ptr::from_ref(thread).cast_mut(), Release);
    }

    /// Removes the thread, unless a newer one has taken its id.
    pub fn remove(&self, thread: &WatchedThread) {
        let own = std::ptr::from_ref(thread).cast_mut();
        let _ = self
            .slot(thread.tid)
            .compare_exchange(own, std::ptr::null_mut(), Release, Relaxed);
    }

    pub fn contains(&self, tid: u32) -> bool {
        !self.get(tid).is_null()
    }

    /// Whether a newer thread has taken this one's id.
    pub fn has_replaced(&self, thread: &WatchedThread) -> bool {
        !std::ptr::eq(self.get(thread.tid), thread)
    }

    pub fn this_thread(&self) -> Option<&WatchedThread> {
        // SAFETY: an entry lives for as long as its thread does.
        unsafe { self.get(os::tid()).as_ref() }
    }
}
