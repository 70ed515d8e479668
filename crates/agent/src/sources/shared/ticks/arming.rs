//! The timer and the perf event that make one thread's ticks. Only the tick thread changes them.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use lanescope_format::loss::LossCode;
use lanescope_sys::address_space;

use super::ring::Ring;
use super::signal::SIGNAL;
use super::timers::{self, Timer};
use super::watched::Origin;
use super::{Ticker, WatchedThread};
use crate::core::guard::lock;
use crate::core::recorder::report_once;

/// A thread that runs this long with no tick may have the signal blocked.
const MAX_UNTICKED: Duration = Duration::from_millis(200);
/// This many descriptors are left for the files that a round opens.
const SPARE_DESCRIPTORS: u64 = 16;

pub struct Arming {
    pub thread: Arc<WatchedThread>,
    timer: Option<Timer>,
    perf_event: Option<OwnedFd>,
    /// Whether the listener has stopped wanting the thread's ticks since they were last armed.
    is_resting: bool,
    /// Whether the thread must not be given a perf event again.
    is_refused: bool,
    /// Whether the thread has been in its last round.
    pub is_retired: bool,
    /// The thread's CPU time when it was last checked. `ticked_ns` is what its ticks had stood for
    /// by then.
    checked_ns: u64,
    ticked_ns: u64,
}

impl Arming {
    pub fn new(thread: Arc<WatchedThread>) -> Self {
        Self {
            thread,
            timer: None,
            perf_event: None,
            is_resting: false,
            is_refused: false,
            is_retired: false,
            checked_ns: 0,
            ticked_ns: 0,
        }
    }

    pub fn has_timer(&self) -> bool {
        self.timer.is_some()
    }

    pub fn disarm(&mut self) {
        self.stop_perf_signals();
        if lock(&self.thread.ring).take().is_some() {
            self.thread.account.end_perf(self.thread.tid);
        }
        self.timer = None;
        self.is_resting = true;
    }

    pub fn stop_perf_signals(&mut self) {
        if self.perf_event.take().is_some() {
            self.thread.account.end_perf(self.thread.tid);
        }
    }

    /// Starts the timer if the listener wants the thread's ticks, and disarms the thread if not.
    pub fn set_timer(&mut self, ticker: &Ticker, period: Duration) {
        let thread = self.thread.clone();
        if thread.origin == Origin::Agent
            || thread.ending().is_some()
            || !ticker.listener.wants(&thread)
        {
            self.disarm();
        } else if thread.signal_stacks.is_none()
            || thread.attachment.get().is_none() && address_space::is_nearly_used_up()
        {
            super::report_no_room();
        } else if self.timer.is_none() {
            if std::mem::take(&mut self.is_resting) {
                thread.account.write_off(thread.tid);
            }
            thread
                .attachment
                .get_or_init(|| ticker.listener.attach(&thread));
            match Timer::start(thread.tid, period) {
                Ok(timer) => self.timer = Some(timer),
                Err(error) if thread.cpu_ns().is_some() && thread.ending().is_none() => {
                    report_once!(
                        LossCode::SamplesMissing,
                        format!(
                            "some threads were not sampled: they could not be given a timer: {error}"
                        ),
                        "raise the limit on pending signals (ulimit -i), and allow timer_create",
                    )
                }
                Err(_) => {}
            }
        }
    }

    /// Gives the thread a perf event: one that fills a ring where that will do, and otherwise one
    /// that sends signals.
    pub fn set_perf_event(&mut self, ticker: &Ticker, period: Duration) {
        let Self {
            thread, perf_event, ..
        } = self;
        let mut ring = lock(&thread.ring);
        if thread.has_outgrown_ring.load(Relaxed) {
            *ring = None;
        } else if ring.is_none() && perf_event.is_some() && ticker.listener.takes_copies(thread) {
            *ring = Ring::open(thread.tid, timers::out_of_step(period));
            perf_event.take_if(|_| ring.is_some());
            thread.has_outgrown_ring.store(ring.is_none(), Relaxed);
        }
        if ring.is_none() && perf_event.is_none() && !self.is_refused {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let event = timers::open_perf_event(thread.tid, period).ok();
            *perf_event =
                event.filter(|event| event.as_raw_fd() as u64 + SPARE_DESCRIPTORS < limit);
            self.is_refused = perf_event.is_none();
            if self.is_refused {
                thread.account.settle_at_next_tick();
            }
        }
    }

    /// Reports a thread that has blocked the signal by a raw system call. It loses its perf event,
    /// whose signals would pile up.
    pub fn check_signal_mask(&mut self, cpu_ns: u64) {
        if self.timer.is_none() || cpu_ns < self.checked_ns + MAX_UNTICKED.as_nanos() as u64 {
            return;
        }
        self.checked_ns = cpu_ns;
        let ticked_ns = self.thread.account.ticked_ns();
        if std::mem::replace(&mut self.ticked_ns, ticked_ns) == ticked_ns && self.blocks_signal() {
            report_once!(
                LossCode::SamplesMissing,
                "a thread was not sampled while it blocked signal 33 by a raw system call",
                "block signals with pthread_sigmask, which leaves that one alone",
            );
            self.perf_event = None;
            self.is_refused = true;
            self.thread.account.end_perf(self.thread.tid);
        }
    }

    fn blocks_signal(&self) -> bool {
        let status = String::from_utf8_lossy(&self.thread.read_file("status").unwrap_or_default())
            .into_owned();
        let mask = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigBlk:")?.trim(), 16).ok());
        mask.is_some_and(|mask| mask >> (SIGNAL - 1) & 1 == 1)
    }
}
