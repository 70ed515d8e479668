//! The agent's own threads. They are not the standard library's, whose start calls glibc's `malloc` on the new thread
//! and so costs the program an arena: see [`crate::allocator`].

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::address_space;
use libc::{pthread_attr_t, pthread_t};

use crate::libraries::Library;
use crate::recorder::{self, Image};
use crate::shield;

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

/// For [`shield::spawn`], which keeps the program's signals and hooks off the thread.
pub fn start(work: Work) -> Option<JoinHandle> {
    extern "C" fn begin(work: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box that `start` made for this thread.
        shield::run((), unsafe { *Box::from_raw(work.cast::<Work>()) });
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
        && !recorder::image().is_none_or(Image::has_thread)
    {
        let _ = shield::spawn("lanescope", || {}).map(JoinHandle::join);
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
