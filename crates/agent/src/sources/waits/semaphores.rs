//! Wraps semaphores, on which Python builds its locks, queues and events, in one process and across
//! several.
//!
//! A semaphore that is posted by the thread that took it is a lock. One that is posted by another
//! is a signal. glibc uses only the first half of a `sem_t`, and the notes that tell these apart
//! are kept in the second. So they reach every process that shares the semaphore, at whatever
//! address.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use lanescope_format::record::waits::HostThread;
use lanescope_format::time::Ticks;

use super::functions::Function;
use super::timing::{self, Call};
use super::{gil, slots};
use crate::core::clock;
use crate::hook::imports::Arguments;
use crate::sources::shared::code::memory::{Memory, OwnMemory};

/// A `sem_t`: glibc's `struct new_sem`, and then the notes. Nothing initialises the notes.
#[repr(C)]
struct Semaphore {
    value: AtomicU32,
    waiters: AtomicU32,
    _flags: [u32; 2],
    /// The tid of the thread that last took it, until that thread posts.
    taker: AtomicU32,
    /// The [`short_time`] of the last post for which a thread was waiting.
    posted: AtomicU32,
    /// The [packed](HostThread::pack) thread that made that post, perhaps with [`WAS_TAKER`].
    poster: AtomicU64,
}

const _: () = assert!(size_of::<Semaphore>() == size_of::<libc::sem_t>());
const WAS_TAKER: u64 = 1 << 63;

/// The post that ended a wait.
pub struct Post {
    pub thread: HostThread,
    /// The thread had taken the semaphore before, as it would a lock.
    pub was_taker: bool,
}

/// Cuts a time to 32 bits, which count microseconds or less and wrap after some minutes.
fn short_time(time: Ticks) -> u32 {
    (time.0 >> 10) as u32
}

/// # Safety
/// The address must be that of a semaphore that outlives the result.
#[inline(always)]
unsafe fn at<'a>(address: usize) -> &'a Semaphore {
    // SAFETY: a semaphore is this large, and glibc changes it only through atomics.
    unsafe { &*(address as *const Semaphore) }
}

impl Semaphore {
    /// Notes that the calling thread has taken the semaphore, if `result` says so.
    #[inline(always)]
    fn note_result(&self, result: isize) -> isize {
        if result as i32 == 0
            && let Some(slot) = slots::current()
        {
            self.taker.store(slot.tid(), Relaxed);
        }
        result
    }
}

/// # Safety
/// These must be the program's own arguments to `sem_trywait`.
#[inline(always)]
pub unsafe fn try_wait(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: these are the program's own arguments, of which the first is a semaphore.
    unsafe { at(arguments[0]).note_result(function.original.call(arguments)) }
}

/// # Safety
/// These must be the program's own arguments to a function that waits on a semaphore.
pub unsafe fn wait(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: these are the program's own arguments, of which the first is a semaphore.
    let (semaphore, pass_on) = unsafe { (at(arguments[0]), || function.original.call(arguments)) };
    if semaphore.value.load(Relaxed) > 0 {
        return semaphore.note_result(pass_on());
    }
    let call = Call {
        is_for_lock: is_parked_on_mutex(arguments[0]),
        ..Call::new(function, arguments)
    };
    semaphore.note_result(timing::measure(call, &pass_on))
}

/// The notes are made first, because the thread that is woken may free the semaphore at once.
///
/// # Safety
/// These must be the program's own arguments to `sem_post`.
#[inline(always)]
pub unsafe fn post(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: the first argument is a semaphore.
    let semaphore = unsafe { at(arguments[0]) };
    if let Some(slot) = slots::current() {
        let was_taker = semaphore.taker.load(Relaxed) == slot.tid();
        if was_taker {
            semaphore.taker.store(0, Relaxed);
        }
        if semaphore.waiters.load(Relaxed) > 0
            && let Some(thread) = slot.thread()
        {
            let poster = thread.pack() | if was_taker { WAS_TAKER } else { 0 };
            semaphore.poster.store(poster, Relaxed);
            semaphore.posted.store(short_time(clock::now()), Relaxed);
        }
    }
    // SAFETY: these are the program's own arguments.
    unsafe { function.original.call(arguments) }
}

/// Returns the last post, if that was no earlier than `start`.
///
/// # Safety
/// The address must be that of a semaphore on which the calling thread has just waited.
pub unsafe fn post_since(address: usize, start: Ticks) -> Option<Post> {
    // SAFETY: the program cannot free the semaphore before the call has returned to it.
    let semaphore = unsafe { at(address) };
    let posted = semaphore.posted.load(Relaxed);
    let poster = semaphore.poster.load(Relaxed);
    let now = clock::now();
    let age = u64::from(short_time(now).wrapping_sub(posted));
    (age <= (timing::ticks_between(start, now) >> 10) + 1).then(|| Post {
        thread: HostThread::unpack(poster),
        was_taker: poster & WAS_TAKER != 0,
    })
}

/// Whether this is the semaphore on which CPython parks a thread that waits for a `PyMutex`.
///
/// Such a lock is taken without any call, so its poster is never seen to be its taker. But the
/// semaphore lies in the caller's frame, right after the address of the byte that is waited for.
/// Only a mutex has both of that byte's flags set: it is locked, and has a thread parked.
fn is_parked_on_mutex(semaphore: usize) -> bool {
    const LOCKED_AND_PARKED: [u8; 1] = [3];
    const NEARBY_BYTES: usize = 2048;
    let here = (&raw const semaphore).addr();
    if !gil::has_parking_lot() || semaphore.wrapping_sub(here) > NEARBY_BYTES {
        return false;
    }
    let mut memory = OwnMemory::new(here..semaphore, here);
    let awaited = memory.word(semaphore - size_of::<usize>());
    awaited.and_then(|address| memory.bytes(address)) == Some(LOCKED_AND_PARKED)
}
