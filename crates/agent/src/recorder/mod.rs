//! Carries events from their sources to the run. Sources need only the functions of this file and
//! [`Thread`]; each does nothing when no recording is under way.

mod disk_watch;
mod drain;
mod generation;
mod image;
mod keeper;
mod overflow;
mod part_writer;
mod pauses;
mod sites;
mod stacks;
mod stream;
mod thread;
pub mod throttle;
mod window;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use lanescope_format::code::{Module, ModuleId};
use lanescope_format::control::Control;
use lanescope_format::loss::LossCode;
use lanescope_format::note::Fact;
use lanescope_format::pool::Class;
use lanescope_format::record::{Record, Site, SiteId, SiteKind, Text};

pub use self::generation::{PAGE as GENERATION_PAGE, PerImage, StoredSite, generation};
pub use self::image::Image;
pub use self::pauses::was_recording;
use self::stream::Stream;
pub use self::thread::{Thread, ask_for_notice_of_exit};
use crate::session::Session;
use crate::shield::{self, lock};

static IMAGE: AtomicPtr<Image> = AtomicPtr::new(std::ptr::null_mut());
pub static PAUSED: AtomicBool = AtomicBool::new(false);

pub fn start(session: &'static Session) {
    PAUSED.store(session.settings.options.paused, Relaxed);
    thread::watch_for_exits();
    begin_image(session);
}

/// Leaves the parent's image behind without touching its locks, which another thread may have held.
pub fn restart_in_forked_child(session: &'static Session) {
    Thread::current().forget_streams();
    if session.settings.options.throttle {
        throttle::forget_all();
    }
    begin_image(session);
}

fn begin_image(session: &'static Session) {
    let parent = take_image();
    Control::read(&session.settings.run_folder).map(|control| pauses::obey(&control, |_| true));
    let image = Image::create(session, parent, is_pause_on()).map(Box::new);
    match parent {
        // A signal handler has forked, and the write that it interrupted will go on.
        Some(parent) if Thread::current().is_interrupted() => parent.disown(),
        // SAFETY: only a forked child has a parent's image, and it has forgotten its streams.
        Some(parent) => unsafe { parent.unmap_pool() },
        None => {}
    }
    generation::begin_next();
    IMAGE.store(image.map_or(std::ptr::null_mut(), Box::into_raw), Release);
}

fn take_image() -> Option<&'static Image> {
    // SAFETY: the pointer is null or comes from a box that is never freed.
    unsafe { IMAGE.swap(std::ptr::null_mut(), Acquire).as_ref() }
}

pub fn image() -> Option<&'static Image> {
    // SAFETY: as above.
    unsafe { IMAGE.load(Acquire).as_ref() }.filter(|_| !generation::is_stale())
}

/// The image, for a thread that has something to record. A child that was forked without handlers has
/// none, and may not use the heap to make one.
fn image_for_writing() -> Option<&'static Image> {
    if generation::is_stale()
        && let Some(parent) = take_image()
    {
        let reason = b"a child made by _Fork or a raw clone was not recorded before its exec";
        parent.note(Fact::loss(
            LossCode::ProcessUntraced,
            reason,
            "start it with fork or posix_spawn",
        ));
        parent.disown();
    }
    image()
}

/// For a source with something to record. It is the saver's thread that hears `lanescope resume`, so an event that is
/// passed over starts that, as one that is recorded would.
#[inline(always)]
pub fn is_paused() -> bool {
    #[cold]
    fn listen() {
        if !Thread::current().is_writer() {
            shield::run((), prepare);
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
        lock(&access.image.sites).define(access, site, |id| Record::Site { id, site })
    })?
}

/// The same, for the site of [`crate::code`] at some packed `addresses`.
pub fn define_code(kind: SiteKind, name: &[u8], addresses: &[u8]) -> Option<SiteId> {
    let record = |id| Record::CodeSite {
        id,
        kind,
        name: Text(name),
        addresses: Text(addresses),
    };
    Thread::current().with_access(|access| {
        lock(&access.image.sites).define(access, (addresses, kind, name), record)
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
    Thread::current().with_access(|access| lock(&access.image.sites).define_anew(access, record))?
}

/// False in a signal handler that has interrupted a definition on its own thread.
pub fn may_define() -> bool {
    const ATTEMPTS: usize = 1000;
    let is_free = |image: &Image| {
        image
            .sites
            .try_lock()
            .inspect_err(|_| std::thread::yield_now())
            .is_ok()
    };
    !Thread::current().is_interrupted()
        || image().is_some_and(|image| (0..ATTEMPTS).any(|_| is_free(image)))
}

/// Makes the pool and its thread now, for a source whose first event may come where the heap cannot be used.
pub fn prepare() {
    Thread::current().with_access(|_| ());
}

pub fn define_module(id: ModuleId, module: Module) {
    Thread::current().with_access(|access| {
        lock(&access.image.sites).write(access, Record::Module { id, module })
    });
}

/// Writes to the stream that devices and samples share. It is saved after the threads' streams, so a reader meets
/// a launch before its ops. Not for signal handlers.
pub fn write_shared_record(record: Record) {
    Thread::current().with_access(|access| {
        lock(&access.image.devices).write_record(access, Class::Device, record)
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
