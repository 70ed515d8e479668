//! The thread that collects the device's finished work, often enough that a kill loses under a second of it.
//!
//! Others ask it, and wait a bounded time: they may be in a signal handler, and CUPTI may be stuck.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::buffers;
use super::cupti::{Cupti, FORCED_FLUSH};
use crate::{process, session, shield};

const PERIOD: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(5);

/// The thread, and the process that has it. A forked child does not.
static COLLECTOR: OnceLock<(Thread, u32)> = OnceLock::new();
static REQUESTED: AtomicU32 = AtomicU32::new(0);
static SERVED: AtomicU32 = AtomicU32::new(0);
static IS_LAST: AtomicBool = AtomicBool::new(false);

pub fn start(cupti: &'static Cupti) {
    extern "C" fn at_exit() {
        shield::run((), stop);
    }
    let Some(thread) = shield::spawn("lanescope-cuda", move || serve(cupti)) else {
        let reason = "some device work was not recorded: the thread that collects it could not start";
        return session::report(reason, "raise the limit on threads (ulimit -u)");
    };
    let _ = COLLECTOR.set((thread.thread().clone(), process::pid()));
    // Registered now, it runs before the handlers that take the driver and CUPTI down.
    // SAFETY: the handler has the right type, and the agent is never unloaded.
    unsafe { libc::atexit(at_exit) };
}

fn serve(cupti: &Cupti) {
    // SAFETY: the buffer callbacks are registered.
    let flush = |flags| unsafe { (cupti.flush)(flags) };
    loop {
        thread::park_timeout(PERIOD);
        let (request, is_last) = (REQUESTED.load(SeqCst), IS_LAST.load(SeqCst));
        flush(0);
        buffers::take_from_lent(cupti);
        if is_last {
            flush(FORCED_FLUSH);
            return SERVED.store(u32::MAX, SeqCst);
        }
        if request != SERVED.load(SeqCst) {
            // It takes a second look to settle a record.
            thread::sleep(Duration::from_millis(1));
            buffers::take_from_lent(cupti);
            SERVED.store(request, SeqCst);
        }
    }
}

/// Records all the work that the device has finished by now.
pub fn collect_finished_work() {
    let Some((thread, _)) = COLLECTOR.get().filter(|(_, pid)| *pid == process::pid()) else { return };
    let (request, started) = (REQUESTED.fetch_add(1, SeqCst) + 1, Instant::now());
    thread.unpark();
    while SERVED.load(SeqCst) < request && started.elapsed() < PATIENCE {
        let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 200_000 });
    }
}

/// The same, for the last time: work that is still running is counted as lost.
pub fn stop() {
    IS_LAST.store(true, SeqCst);
    collect_finished_work();
}
