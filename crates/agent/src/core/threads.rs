//! The agent's own threads. They are not the standard library's, whose start calls glibc's `malloc` on the new thread
//! and so costs the program an arena: see [`crate::core::heap`].

use std::ffi::{CStr, CString, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lanescope_sys::address_space;
use libc::{pthread_attr_t, pthread_t};

use crate::core::guard;
use crate::core::recorder::{self, Recorder, Thread};
use crate::hook::libraries::Library;
use crate::sources::native::Mute;

/// Some of the threads call into drivers, whose needs are not known.
const STACK_BYTES: usize = 2 << 20;
const STACK_BYTES_WHEN_TIGHT: usize = 512 << 10;

type Work = Box<dyn FnOnce() + Send>;

/// A running thread, which goes on by itself if this is dropped.
pub struct JoinHandle(pthread_t);

impl JoinHandle {
    pub fn join(self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).0, null_mut()) };
    }
}

impl Drop for JoinHandle {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// For [`threads::spawn`], which keeps the program's signals and hooks off the thread.
pub fn start(work: Work) -> Option<JoinHandle> {
    extern "C" fn begin(work: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box that `start` made for this thread.
        guard::run((), unsafe { *Box::from_raw(work.cast::<Work>()) });
        null_mut()
    }
    let stack_bytes = if address_space::is_tight() {
        STACK_BYTES_WHEN_TIGHT
    } else {
        STACK_BYTES
    };
    let work = Box::into_raw(Box::new(work));
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
    let attributes = attributes.as_mut_ptr();
    // SAFETY: the attributes are initialised before their use. The box goes to the thread, or is taken back.
    unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, stack_bytes + thread_local_bytes(attributes));
        let result = libc::pthread_create(&mut thread, attributes, begin, work.cast());
        libc::pthread_attr_destroy(attributes);
        if result != 0 {
            drop(Box::from_raw(work));
        }
        (result == 0).then(|| JoinHandle(thread))
    }
}

/// For a program that is about to start a thread, which may be the first to record and so start the saver.
///
/// Starting a thread calls `malloc`, unless glibc has kept the stack of one that has ended. So where the new thread must
/// not get an arena for the agent's sake, a stack of the right size is left ready.
pub fn leave_stack_ready() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed)
        && address_space::is_tight()
        && !recorder::current().is_none_or(Recorder::has_thread)
    {
        let _ = spawn("lanescope", || {}).map(JoinHandle::join);
    }
}

/// What glibc takes from a stack for the program's thread-locals, which may be megabytes.
///
/// # Safety
/// The attributes must be initialised.
unsafe fn thread_local_bytes(attributes: *const pthread_attr_t) -> usize {
    type MinimumStack = unsafe extern "C" fn(*const pthread_attr_t) -> usize;
    static BYTES: OnceLock<usize> = OnceLock::new();
    // It is looked up outside the `OnceLock`, since the caller of a second lookup may hold the loader's lock.
    // SAFETY: the type is that of the function, and the caller vouches for its argument.
    let bytes = BYTES.get().copied().unwrap_or_else(|| unsafe {
        Library::NEXT
            .symbol::<MinimumStack>(c"__pthread_get_minstack")
            .map_or(0, |minimum| minimum(attributes))
    });
    *BYTES.get_or_init(|| bytes)
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Option<JoinHandle> {
    // SAFETY: zeros are a valid signal set, and both sets outlive the calls.
    let before = unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let thread = Thread::current().native.while_muted(|| {
        let (own_name, name) = (
            rustix::thread::name().unwrap_or_default(),
            CString::new(name).unwrap_or_default(),
        );
        let _ = rustix::thread::set_name(BEING_SPAWNED);
        let begin = move || {
            Thread::current().native.set_muted(Mute::ForGood, true);
            let _ = rustix::thread::set_name(&name);
            work();
        };
        let thread = crate::sources::shared::ticks::unwatched(|| start(Box::new(begin)));
        let _ = rustix::thread::set_name(&own_name);
        thread
    });
    // SAFETY: restores the mask that was just read.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    thread
}

/// The name that such a thread inherits. It may call the program's `malloc` before it has run any code of ours.
const BEING_SPAWNED: &CStr = c"lanescope-new";

pub fn is_being_spawned() -> bool {
    let mut name = [0_u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(BEING_SPAWNED.to_bytes_with_nul())
}

/// Gives this thread an empty descriptor table of its own. The program then cannot see or close the thread's
/// descriptors, nor be handed their numbers. Needs Linux 5.9.
pub fn take_private_descriptor_table() -> bool {
    // SAFETY: with this flag the call closes descriptors only in the copy that it makes for this thread.
    unsafe {
        libc::syscall(
            libc::SYS_close_range,
            0,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        ) == 0
    }
}

/// A join returns a little before the kernel takes the thread out of its group.
pub fn until_gone(tid: u32) {
    let (task, started) = (format!("/proc/self/task/{tid}"), Instant::now());
    while rustix::fs::stat(&task).is_ok() && started.elapsed() < Duration::from_secs(1) {
        std::thread::yield_now();
    }
}
