//! Carries events from their sources to the run. Sources need only the functions of this file and
//! [`Thread`]; each does nothing when no recording is under way.

mod disk_watch;
mod generation;
mod lane_writer;
mod overflow;
mod part_writer;
mod pauses;
mod process;
mod saver_thread;
mod sites;
mod stacks;
mod stream;
mod thread;
pub mod throttle;
mod window;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use lanescope_format::loss::LossCode;
use lanescope_format::pool::Class;
use lanescope_format::record::code::{Module, ModuleId};
use lanescope_format::record::{Record, Site, SiteId, SiteKind, Text};
use lanescope_format::run::control::Control;
use lanescope_format::run::note::Fact;

pub use self::generation::{PAGE as GENERATION_PAGE, PerProcess, StoredSite, generation};
pub use self::pauses::was_recording;
pub use self::process::Recorder;
use self::stream::Stream;
pub use self::thread::{Thread, ask_for_notice_of_exit};
use crate::core::guard::{self, lock};
use crate::core::session::Session;

static CURRENT: AtomicPtr<Recorder> = AtomicPtr::new(std::ptr::null_mut());
pub static PAUSED: AtomicBool = AtomicBool::new(false);

pub fn start(session: &'static Session) {
    PAUSED.store(session.settings.options.paused, Relaxed);
    thread::watch_for_exits();
    begin_process(session);
}

/// Leaves the parent's recorder behind without touching its locks, which another thread may have held.
pub fn restart_in_forked_child(session: &'static Session) {
    Thread::current().forget_streams();
    if session.settings.options.throttle {
        throttle::forget_all();
    }
    begin_process(session);
}

fn begin_process(session: &'static Session) {
    let parent = take_current();
    Control::read(&session.settings.run_folder).map(|control| pauses::obey(&control, |_| true));
    let recorder = Recorder::create(session, parent, is_pause_on()).map(Box::new);
    match parent {
        // A signal handler has forked, and the write that it interrupted will go on.
        Some(parent) if Thread::current().is_interrupted() => parent.disown(),
        // SAFETY: only a forked child has a parent's recorder, and it has forgotten its streams.
        Some(parent) => unsafe { parent.unmap_pool() },
        None => {}
    }
    generation::begin_next();
    CURRENT.store(
        recorder.map_or(std::ptr::null_mut(), Box::into_raw),
        Release,
    );
}

fn take_current() -> Option<&'static Recorder> {
    // SAFETY: the pointer is null or comes from a box that is never freed.
    unsafe { CURRENT.swap(std::ptr::null_mut(), Acquire).as_ref() }
}

pub fn current() -> Option<&'static Recorder> {
    // SAFETY: as above.
    unsafe { CURRENT.load(Acquire).as_ref() }.filter(|_| !generation::is_stale())
}

/// The recorder, for a thread that has something to record. A child that was forked without handlers has
/// none, and may not use the heap to make one.
fn current_for_writing() -> Option<&'static Recorder> {
    if generation::is_stale()
        && let Some(parent) = take_current()
    {
        let reason = b"a child made by _Fork or a raw clone was not recorded before its exec";
        parent.note(Fact::loss(
            LossCode::ProcessUntraced,
            reason,
            "start it with fork or posix_spawn",
        ));
        parent.disown();
    }
    current()
}

/// For a source with something to record. It is the saver's thread that hears `lanescope resume`, so an event that is
/// passed over starts that, as one that is recorded would.
#[inline(always)]
pub fn is_paused() -> bool {
    #[cold]
    fn listen() {
        if !Thread::current().is_writer() {
            guard::run((), prepare);
        }
    }
    is_pause_on().then(listen).is_some()
}

/// Only looks.
#[inline(always)]
pub fn is_pause_on() -> bool {
    PAUSED.load(Relaxed)
}

/// While paused, no span begins and no device work is kept. What began earlier still gets its end.
pub fn set_paused(paused: bool) {
    if PAUSED.swap(paused, Relaxed) != paused {
        pauses::note_switch();
        write_ahead(if paused {
            Record::Pause
        } else {
            Record::Resume
        });
    }
}

/// Writes a record that readers see before any thread's events. It gets a stream of its own, which needs no
/// lock, so this is safe in a signal handler.
pub fn write_ahead(record: Record) {
    Thread::current().with_access(|access| {
        let mut stream = Stream::NEW;
        stream.write_record(access, Class::Definitions, record);
        stream.release(access);
    });
}

/// The id of `site`, which is saved on first sight. Not for signal handlers.
pub fn define(site: Site) -> Option<SiteId> {
    Thread::current().with_access(|access| {
        lock(&access.recorder.sites).define(access, site, |id| Record::Site { id, site })
    })?
}

/// The same, for the site of [`crate::sources::shared::code`] at some packed `addresses`.
pub fn define_code(kind: SiteKind, name: &[u8], addresses: &[u8]) -> Option<SiteId> {
    let record = |id| Record::CodeSite {
        id,
        kind,
        name: Text(name),
        addresses: Text(addresses),
    };
    Thread::current().with_access(|access| {
        lock(&access.recorder.sites).define(access, (addresses, kind, name), record)
    })?
}

/// The same for a native function, with a new id each time. Safe in a signal handler, if it [`may_define`].
pub fn define_function(symbol: &[u8], addresses: &[u8]) -> Option<SiteId> {
    let kind = SiteKind::NativeFunction;
    let record = |id| Record::CodeSite {
        id,
        kind,
        name: Text(symbol),
        addresses: Text(addresses),
    };
    Thread::current()
        .with_access(|access| lock(&access.recorder.sites).define_anew(access, record))?
}

/// False in a signal handler that has interrupted a definition on its own thread.
pub fn may_define() -> bool {
    const ATTEMPTS: usize = 1000;
    let is_free = |recorder: &Recorder| {
        recorder
            .sites
            .try_lock()
            .inspect_err(|_| std::thread::yield_now())
            .is_ok()
    };
    !Thread::current().is_interrupted()
        || current().is_some_and(|recorder| (0..ATTEMPTS).any(|_| is_free(recorder)))
}

/// Makes the pool and its thread now, for a source whose first event may come where the heap cannot be used.
pub fn prepare() {
    Thread::current().with_access(|_| ());
}

pub fn define_module(id: ModuleId, module: Module) {
    Thread::current().with_access(|access| {
        lock(&access.recorder.sites).write(access, Record::Module { id, module })
    });
}

/// Writes to the stream that devices and samples share. It is saved after the threads' streams, so a reader meets
/// a launch before its ops. Not for signal handlers.
pub fn write_shared_record(record: Record) {
    Thread::current().with_access(|access| {
        lock(&access.recorder.devices).write_record(access, Class::Device, record)
    });
}

pub fn count_loss(code: LossCode, reason: &str, count: u64) {
    if count > 0 {
        Thread::current().write(Record::Loss {
            code,
            reason: reason.into(),
            count,
        });
    }
}

/// Says that something is not being recorded, and what the user can do. The launcher prints it. With no
/// recorder nothing of the process is being recorded, and that has been said.
pub fn report_loss(code: LossCode, reason: impl AsRef<[u8]>, fix: &str) {
    if let Some(recorder) = current() {
        recorder.note(Fact::loss(code, reason.as_ref(), fix));
    }
}

/// [`report`], for a loss that may happen again and again.
macro_rules! report_once {
    ($code:expr, $reason:expr, $fix:expr $(,)?) => {{
        static ONCE: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !ONCE.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::core::recorder::report_loss($code, $reason, $fix);
        }
    }};
}
pub(crate) use report_once;
