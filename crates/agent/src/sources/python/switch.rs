//! Turns the recording of Python calls on and off while the program runs, as the program asks.
//!
//! A switch holds for the calling thread and for threads that start later. An interpreter that
//! starts with calls off gets no hook until they are first turned on, and so runs at full speed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{INTERPRETER, Interpreter, monitoring, profile_slot};
use crate::core::life_cycle;
use crate::sources::ThreadData;

/// Whether a thread's Python calls are recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Switch {
    #[expect(dead_code, reason = "a thread's memory starts as zeros")]
    Undecided = 0,
    On,
    Off,
}

static FOR_NEW_THREADS: AtomicBool = AtomicBool::new(false);
static HAS_BEEN_SET: AtomicBool = AtomicBool::new(false);
/// The tids of the threads that ran with calls off before the hook was installed. It is unset until
/// then.
static EARLIER_THREADS: OnceLock<Vec<i32>> = OnceLock::new();

/// Whether the calling thread's calls are recorded. The first time, this decides it for the thread.
pub fn is_on() -> bool {
    let switch = &ThreadData::current().python_calls;
    if !matches!(switch.get(), Switch::On | Switch::Off) {
        let tid = rustix::thread::gettid().as_raw_pid();
        let is_on = FOR_NEW_THREADS.load(Relaxed)
            && !EARLIER_THREADS.get().is_some_and(|all| all.contains(&tid));
        switch.set(if is_on { Switch::On } else { Switch::Off });
    }
    switch.get() == Switch::On
}

pub fn is_on_for_new_threads() -> bool {
    FOR_NEW_THREADS.load(Relaxed)
}

/// Turns calls on or off, for the calling thread and for threads that start later.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn set(is_on: bool) {
    let Some((interpreter, session)) = INTERPRETER.get().zip(life_cycle::session()) else {
        return;
    };
    let is_at_start = !HAS_BEEN_SET.swap(true, Relaxed);
    let is_on = is_on && session.settings.options.python_calls;
    FOR_NEW_THREADS.store(is_on, Relaxed);
    ThreadData::current()
        .python_calls
        .set(if is_on { Switch::On } else { Switch::Off });
    // SAFETY: the caller holds the GIL.
    if is_on && let Err(reason) = unsafe { hook(interpreter, is_at_start) } {
        super::report_untraced(session, reason);
    }
}

/// Installs the hook the first time. Before 3.12 each thread has its own, so later calls hook the
/// calling thread.
///
/// # Safety
/// The caller must hold the GIL.
unsafe fn hook(interpreter: &Interpreter, is_at_start: bool) -> Result<(), &'static str> {
    let is_first = EARLIER_THREADS.get().is_none();
    EARLIER_THREADS.get_or_init(|| {
        let tasks = (!is_at_start)
            .then(|| std::fs::read_dir("/proc/self/task").ok())
            .flatten();
        tasks
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|task| task.file_name().to_str()?.parse().ok())
            .collect()
    });
    // SAFETY: the caller holds the GIL.
    unsafe {
        match (interpreter.layout.minor, is_first) {
            (12.., true) => return monitoring::install(interpreter),
            (12.., false) => {}
            (_, true) => profile_slot::install(interpreter),
            (_, false) => profile_slot::take_slot(interpreter),
        }
    }
    Ok(())
}
