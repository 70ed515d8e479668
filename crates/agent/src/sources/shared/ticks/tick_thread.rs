//! The agent's thread that arms the program's threads and runs the listener's rounds. It lives only
//! while some thread of the program does, so it never keeps a process alive.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lanescope_sys::{folder, perf};
use rustix::process::{Resource, getrlimit};

use super::arming::Arming;
use super::watched::Origin;
use super::{Round, Ticker, WatchedThread, signal, timers};
use crate::core::futex::{wait, wake};
use crate::core::guard::{self, lock};
use crate::core::os;
use crate::core::threads::{self, JoinHandle};

/// A request waits only this long, since it may come from a signal handler whose thread holds a
/// lock that the tick thread needs.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// With many threads, rounds are spaced so that they take at most one part in this many of a core.
const MAX_SHARE: u32 = 20;
const MAX_PAUSE: Duration = Duration::from_millis(200);
/// Perf events are used only if this many signals can be queued. One whose signal cannot be sends
/// `SIGIO`, which kills.
const MIN_PENDING_SIGNALS: u64 = 4096;

#[derive(Default)]
pub struct TickThread {
    thread: Mutex<Option<JoinHandle>>,
    tid: AtomicU32,
    is_running: AtomicBool,
    is_last: AtomicBool,
    is_hurried: AtomicBool,
    /// The thread waits on this futex, which rises whenever there is work.
    calls: AtomicU32,
    /// The number of the latest request for a flush. A flush ends by setting `served` to it.
    requested: AtomicU32,
    served: AtomicU32,
    /// These outlast the thread, which ends for a while during an `unshare`.
    entries: Mutex<Vec<Arming>>,
}

impl TickThread {
    pub fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    pub fn start(&self, ticker: &'static Ticker) {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            self.is_running.store(true, SeqCst);
            *thread = threads::spawn("lanescope-ticks", move || {
                guard::run((), || Worker::new(ticker).work())
            });
            if thread.is_none() {
                self.is_running.store(false, SeqCst);
                ticker.is_off.store(true, SeqCst);
                lock(&self.entries).iter_mut().for_each(Arming::disarm);
                super::report_no_room();
            }
        }
    }

    pub fn stop(&self) {
        self.is_running.store(false, SeqCst);
        self.wake();
        if lock(&self.thread).take().map(JoinHandle::join).is_some() {
            threads::wait_until_gone(self.tid.load(Relaxed));
        }
    }

    pub fn wake(&self) {
        self.calls.fetch_add(1, SeqCst);
        wake(&self.calls);
    }

    pub fn hurry(&self) {
        if !self.is_hurried.swap(true, SeqCst) {
            self.wake();
        }
    }

    /// Asks for a round of this kind, and waits for it. This is safe in a signal handler.
    pub fn request(&self, round: Round) {
        self.is_last.fetch_or(round == Round::Last, SeqCst);
        let request = self.requested.fetch_add(1, SeqCst) + 1;
        let started = Instant::now();
        self.wake();
        while let served = self.served.load(SeqCst)
            && served < request
            && self.is_running()
            && started.elapsed() < MAX_WAIT
        {
            wait(&self.served, served, Duration::from_millis(20));
        }
    }
}

/// The state of the tick thread from one start to its end.
struct Worker {
    ticker: &'static Ticker,
    has_own_descriptors: bool,
    /// This is found out when it is first needed.
    can_use_perf: Option<bool>,
}

impl Worker {
    fn new(ticker: &'static Ticker) -> Self {
        ticker.tick_thread.tid.store(os::tid(), Relaxed);
        Self {
            ticker,
            has_own_descriptors: threads::take_private_descriptor_table(),
            can_use_perf: None,
        }
    }

    fn work(&mut self) {
        let Ticker {
            tick_thread,
            listener,
            ..
        } = self.ticker;
        let mut entries = lock(&tick_thread.entries);
        let mut next_round = Instant::now() + listener.round_period();
        let mut armed = 0;
        let mut spent_before_ns = 0;
        loop {
            let calls = tick_thread.calls.load(SeqCst);
            let request = tick_thread.requested.load(SeqCst);
            let is_stopping = !tick_thread.is_running();
            let is_last = tick_thread.is_last.load(SeqCst);
            let is_ready = signal::is_installed();
            entries.extend(
                std::mem::take(&mut *lock(&self.ticker.new_threads))
                    .into_iter()
                    .map(Arming::new),
            );
            if is_stopping || is_last || request != tick_thread.served.load(SeqCst) {
                // A tick that came in the middle of an exec would find no handler.
                entries.iter_mut().for_each(Arming::stop_perf_signals);
                self.round(
                    &mut entries,
                    if is_last { Round::Last } else { Round::Flush },
                );
                tick_thread
                    .served
                    .store(if is_last { u32::MAX } else { request }, SeqCst);
                wake(&tick_thread.served);
                if is_last {
                    entries.iter_mut().for_each(Arming::disarm);
                }
                if is_stopping || is_last {
                    return;
                }
            } else if tick_thread.is_hurried.swap(false, SeqCst) || Instant::now() >= next_round {
                let began_ns = timers::cpu_ns(tick_thread.tid.load(Relaxed)).unwrap_or(0);
                self.find_other_threads(&mut entries);
                self.round(&mut entries, Round::Routine);
                let spent_ns = timers::cpu_ns(tick_thread.tid.load(Relaxed))
                    .unwrap_or(0)
                    .saturating_sub(began_ns);
                self.arm(&mut entries);
                // One long round, such as the one that makes the pool, says nothing of the next.
                let usual_ns = spent_ns.min(std::mem::replace(&mut spent_before_ns, spent_ns));
                let pause = listener
                    .round_period()
                    .max(Duration::from_nanos(usual_ns) * MAX_SHARE);
                next_round = Instant::now() + pause.min(listener.round_period().max(MAX_PAUSE));
            } else {
                self.arm(&mut entries[armed..]);
            }
            armed = if is_ready { entries.len() } else { 0 };
            wait(
                &tick_thread.calls,
                calls,
                next_round.saturating_duration_since(Instant::now()),
            );
        }
    }

    fn round(&self, entries: &mut Vec<Arming>, round: Round) {
        let Ticker {
            by_tid, listener, ..
        } = self.ticker;
        let mut threads = Vec::new();
        entries.retain_mut(|entry| {
            let cpu_ns = entry
                .thread
                .cpu_ns()
                .filter(|_| !by_tid.has_replaced(&entry.thread));
            if !entry.is_retired && entry.thread.origin != Origin::Agent {
                threads.push(entry.thread.clone());
                entry.is_retired = entry.thread.ending().is_some();
                cpu_ns.inspect(|cpu_ns| entry.check_signal_mask(*cpu_ns));
            }
            if cpu_ns.is_none() {
                by_tid.remove(&entry.thread);
            }
            cpu_ns.is_some()
        });
        listener.round(&threads, round);
    }

    /// Finds the threads that `pthread_create` did not report. A thread that is about to register
    /// itself must not be taken for one of them.
    fn find_other_threads(&self, entries: &mut Vec<Arming>) {
        const FOLDER: &str = "/proc/self/task";
        let Ticker {
            by_tid,
            starting,
            period,
            ..
        } = self.ticker;
        // The folder has two links, and one for each thread.
        if period.is_none()
            || rustix::fs::stat(FOLDER)
                .is_ok_and(|folder| folder.st_nlink as usize == entries.len() + 2)
        {
            return;
        }
        let tids: Vec<u32> = folder::names(FOLDER.as_ref())
            .filter_map(|name| name.parse().ok())
            .collect();
        let is_new = |tid: &u32| {
            starting.load(SeqCst) == 0 && !by_tid.contains(*tid) && timers::cpu_ns(*tid).is_some()
        };
        for tid in tids.into_iter().filter(is_new) {
            let name = std::fs::read(format!("{FOLDER}/{tid}/comm")).unwrap_or_default();
            // The kernel's workers for io_uring never run user code.
            let thread = Arc::new(
                match name.starts_with(b"lanescope") || name.starts_with(b"iou-") {
                    true => WatchedThread::new(tid, Origin::Agent, 0, false),
                    false => {
                        WatchedThread::new(tid, Origin::Found, self.ticker.next_number(), true)
                    }
                },
            );
            by_tid.insert(&thread);
            entries.push(Arming::new(thread));
        }
    }

    /// Arms threads. All get their timers first, since the first perf event on a machine takes
    /// milliseconds to open.
    fn arm(&mut self, entries: &mut [Arming]) {
        let Some(period) = self.ticker.period.filter(|_| signal::is_installed()) else {
            return;
        };
        entries
            .iter_mut()
            .for_each(|entry| entry.set_timer(self.ticker, period));
        let can_use_perf = || {
            let has_queue = getrlimit(Resource::Sigpending)
                .current
                .is_none_or(|limit| limit >= MIN_PENDING_SIGNALS);
            self.has_own_descriptors
                && has_queue
                && period < perf::kernel_tick()
                && perf::obstacle().is_none()
        };
        if entries.iter().any(Arming::has_timer)
            && *self.can_use_perf.get_or_insert_with(can_use_perf)
        {
            entries
                .iter_mut()
                .filter(|entry| entry.has_timer())
                .for_each(|entry| entry.set_perf_event(self.ticker, period));
        }
    }
}
