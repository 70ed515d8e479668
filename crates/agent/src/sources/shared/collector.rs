//! A thread for each GPU runtime that collects its finished work, often enough that a kill loses under a
//! second of it.
//!
//! Others ask it, and wait a bounded time: they may be in a signal handler, and the driver may be stuck.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use lanescope_format::loss::LossCode;

use crate::core::recorder::{self, PerProcess};
use crate::core::{futex, guard, os, threads};

const PERIOD: Duration = Duration::from_millis(100);
const ROUNDS_PER_THOROUGH: u64 = 5;
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Runtime {
    Cuda,
    LevelZero,
    OpenCl,
    Hip,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Routine,
    /// Must find all that has finished by now, even behind much that has not.
    Thorough,
    /// The same, and what is still running is counted as lost.
    Last,
}

#[derive(Default)]
struct Collector {
    /// The process that has the thread, which a `vfork` child is not. `None` if it could not start.
    pid: OnceLock<Option<u32>>,
    /// A futex, on which the thread waits between rounds.
    requested: AtomicU32,
    served: AtomicU32,
    is_last: AtomicBool,
}

static COLLECTORS: PerProcess<[Collector; 4]> = PerProcess::new();

/// Does nothing if the runtime has had a collector in this process.
pub fn start(runtime: Runtime, collect: impl FnMut(Pass) + Send + 'static) {
    extern "C" fn at_exit<const INDEX: usize>() {
        guard::run(None, || {
            COLLECTORS
                .existing()
                .map(|collectors| collectors[INDEX].stop())
        });
    }
    let collector = &COLLECTORS.get()[runtime as usize];
    collector.pid.get_or_init(|| {
        // Registered now, it runs before the handlers that take the driver down.
        // SAFETY: the handler has the right type, and the agent is never unloaded.
        unsafe {
            libc::atexit([at_exit::<0>, at_exit::<1>, at_exit::<2>, at_exit::<3>][runtime as usize])
        };
        let thread = threads::spawn("lanescope-gpu", move || collector.serve(collect));
        if thread.is_none() {
            let reason =
                "some device work was not recorded: the thread that collects it could not start";
            recorder::report_loss(
                LossCode::DeviceUnrecorded,
                reason,
                "raise the limit on threads (ulimit -u)",
            );
        }
        thread.map(|_| os::pid())
    });
}

/// Records all the work that any device has finished by now.
pub fn collect_finished_work() {
    COLLECTORS
        .existing()
        .into_iter()
        .flatten()
        .for_each(Collector::request);
}

pub fn stop(runtime: Runtime) {
    if let Some(collectors) = COLLECTORS.existing() {
        collectors[runtime as usize].stop();
    }
}

pub fn stop_all() {
    COLLECTORS
        .existing()
        .into_iter()
        .flatten()
        .for_each(Collector::stop);
}

impl Collector {
    fn serve(&self, mut collect: impl FnMut(Pass)) {
        for round in 1_u64.. {
            futex::wait(&self.requested, self.served.load(SeqCst), PERIOD);
            let (request, is_last) = (self.requested.load(SeqCst), self.is_last.load(SeqCst));
            let is_routine =
                request == self.served.load(SeqCst) && !round.is_multiple_of(ROUNDS_PER_THOROUGH);
            let pass = if is_routine {
                Pass::Routine
            } else {
                Pass::Thorough
            };
            guard::run((), || collect(if is_last { Pass::Last } else { pass }));
            self.served
                .store(if is_last { u32::MAX } else { request }, SeqCst);
            if is_last {
                return;
            }
        }
    }

    fn request(&self) {
        if self.pid.get() != Some(&Some(os::pid())) {
            return;
        }
        let (request, started) = (self.requested.fetch_add(1, SeqCst) + 1, Instant::now());
        futex::wake(&self.requested);
        while self.served.load(SeqCst) < request && started.elapsed() < PATIENCE {
            let _ = rustix::thread::nanosleep(&rustix::time::Timespec {
                tv_sec: 0,
                tv_nsec: 200_000,
            });
        }
    }

    fn stop(&self) {
        self.is_last.store(true, SeqCst);
        self.request();
    }
}
