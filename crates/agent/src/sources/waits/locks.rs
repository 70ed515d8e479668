//! Wraps mutexes, read-write locks, condition variables, barriers, joins and futexes.
//!
//! A lock that is free is not timed, and glibc keeps the tid of a lock's owner in the lock itself.
//! For the others, whoever signals leaves a note under the address, but only if a thread waits
//! there.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use lanescope_format::record::waits::HostThread;
use lanescope_format::time::Ticks;
use lanescope_format::wakes::{Key, Notes};

use super::functions::Function;
use super::timing::{self, Call};
use super::{gil, sandbox, slots};
use crate::core::{clock, recorder};
use crate::hook::imports::{Arguments, OnStack};

static NOTES: Notes = Notes::new();
/// How many threads wait on the addresses that share each entry of the notes. A thread that is
/// cancelled stays counted, which only costs some notes that nobody reads.
static WAITERS: [AtomicU32; Notes::LEN] = [const { AtomicU32::new(0) }; _];

#[inline(always)]
fn key_of(address: usize) -> Key {
    Key::of(&[address as u64])
}

#[inline(always)]
pub fn waiters_at(address: usize) -> &'static AtomicU32 {
    &WAITERS[key_of(address).index()]
}

/// A forked child has none of the threads that were waiting.
pub fn forget_waiters() {
    let counted = WAITERS.iter().filter(|count| count.load(Relaxed) > 0);
    counted.for_each(|count| count.store(0, Relaxed));
}

/// Returns the last thread to have signalled the address, if that was no earlier than `since`.
pub fn signaller(address: usize, since: Ticks) -> Option<HostThread> {
    let note = NOTES.read(key_of(address))?;
    (note.time >= since).then_some(note.thread)
}

#[cold]
fn note_signal(address: usize) {
    if gil::is_condition(address) {
        gil::note_release();
    } else if let Some(note) = slots::current().and_then(|slot| slot.note(clock::now())) {
        NOTES.leave(key_of(address), note);
    }
}

/// Returns a thread of this process, if `tid` can be that of one.
fn thread_with(tid: u32) -> Option<HostThread> {
    let pid = recorder::current()?.pid();
    (tid as i32 > 0).then_some(HostThread { pid, tid })
}

/// Reads the word at this index of one of glibc's primitives.
///
/// # Safety
/// The primitive must be at `address`, and must have that many words.
#[inline(always)]
unsafe fn word(address: usize, index: usize) -> u32 {
    // SAFETY: the word is part of the primitive, and glibc changes it only as a whole.
    unsafe { AtomicU32::from_ptr((address as *mut u32).add(index)).load(Relaxed) }
}

/// Times a wait for the thread with the tid `owner`, which is 0 if that is not known.
///
/// # Safety
/// These must be the program's own arguments to the function.
#[cold]
unsafe fn wait_for_owner(function: &'static Function, arguments: Arguments, owner: u32) -> isize {
    let call = Call {
        holder: thread_with(owner),
        ..Call::new(function, arguments)
    };
    // SAFETY: these are the program's own arguments.
    timing::measure(call, &|| unsafe { function.original.call(arguments) })
}

/// # Safety
/// These must be the program's own arguments to a function that locks a mutex.
#[inline(always)]
pub unsafe fn lock_mutex(function: &'static Function, arguments: Arguments) -> isize {
    // These are the indices of the fields of `struct __pthread_mutex_s`.
    const LOCK: usize = 0;
    const OWNER: usize = 2;
    const KIND: usize = 4;
    /// The owner of a mutex with this bit in its kind may be a thread of another process.
    const IS_SHARED: u32 = 128;
    // SAFETY: these are the program's own arguments, of which the first is a mutex.
    unsafe {
        if word(arguments[0], LOCK) != 0
            && let owner = word(arguments[0], OWNER)
            && slots::existing().is_none_or(|slot| slot.tid() != owner)
        {
            let is_shared = word(arguments[0], KIND) & IS_SHARED != 0;
            return wait_for_owner(function, arguments, if is_shared { 0 } else { owner });
        }
        function.original.call(arguments)
    }
}

/// Times the call if the lock's first word has any of the bits that make it wait.
///
/// # Safety
/// These must be the program's own arguments to a function that takes a read-write lock.
#[inline(always)]
unsafe fn lock_unless(blocking: u32, function: &'static Function, arguments: Arguments) -> isize {
    // These are the indices of the fields of `struct __pthread_rwlock_arch_t`.
    const READERS: usize = 0;
    const CURRENT_WRITER: usize = 6;
    const IS_SHARED: usize = 7;
    // SAFETY: these are the program's own arguments, of which the first is a read-write lock.
    unsafe {
        match word(arguments[0], READERS) & blocking {
            0 => function.original.call(arguments),
            _ if word(arguments[0], IS_SHARED) != 0 => wait_for_owner(function, arguments, 0),
            _ => wait_for_owner(function, arguments, word(arguments[0], CURRENT_WRITER)),
        }
    }
}

/// # Safety
/// These must be the program's own arguments to a function that takes a lock for reading.
#[inline(always)]
pub unsafe fn lock_for_reading(function: &'static Function, arguments: Arguments) -> isize {
    const HAS_WRITER: u32 = 2;
    // SAFETY: these are the program's own arguments.
    unsafe { lock_unless(HAS_WRITER, function, arguments) }
}

/// # Safety
/// These must be the program's own arguments to a function that takes a lock for writing.
#[inline(always)]
pub unsafe fn lock_for_writing(function: &'static Function, arguments: Arguments) -> isize {
    /// This bit stays set after the last writer has left.
    const WRITE_PHASE: u32 = 1;
    // SAFETY: these are the program's own arguments.
    unsafe { lock_unless(!WRITE_PHASE, function, arguments) }
}

/// Times a call that waits for a signal at the address that is its first argument.
fn wait_at_address(call: Call, pass_on: &dyn Fn() -> isize) -> isize {
    while_counted(call.arguments[0], || timing::measure(call, pass_on))
}

/// Counts the thread among those that wait at the address, for as long as `wait` runs.
pub fn while_counted<T>(address: usize, wait: impl FnOnce() -> T) -> T {
    let waiters = waiters_at(address);
    waiters.fetch_add(1, Relaxed);
    let result = wait();
    // A signal handler may have forked meanwhile, and so cleared the count.
    let _ = waiters.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    result
}

/// # Safety
/// These must be the program's own arguments to a function that waits at its first.
pub unsafe fn wait_for_signal(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: these are the program's own arguments.
    let pass_on = || unsafe { function.original.call(arguments) };
    wait_at_address(Call::new(function, arguments), &pass_on)
}

/// # Safety
/// These must be the program's own arguments to a timed wait on a condition variable.
pub unsafe fn wait_with_deadline(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: these are the program's own arguments.
    let pass_on = || unsafe { function.original.call(arguments) };
    let call = Call::new(function, arguments);
    if gil::contains(arguments[0]) {
        gil::wait(call, &pass_on)
    } else {
        wait_at_address(call, &pass_on)
    }
}

/// # Safety
/// These must be the program's own arguments to a function that signals a condition variable.
#[inline(always)]
pub unsafe fn signal(function: &'static Function, arguments: Arguments) -> isize {
    if waiters_at(arguments[0]).load(Relaxed) > 0 {
        note_signal(arguments[0]);
    }
    // SAFETY: these are the program's own arguments.
    unsafe { function.original.call(arguments) }
}

/// The last thread to arrive is the one that the others waited for.
///
/// # Safety
/// These must be the program's own arguments to `pthread_barrier_wait`.
pub unsafe fn wait_at_barrier(function: &'static Function, arguments: Arguments) -> isize {
    // These are the indices of the fields of `struct pthread_barrier`.
    const ENTERED: usize = 0;
    const COUNT: usize = 2;
    let [barrier, ..] = arguments;
    // SAFETY: these are the program's own arguments, of which the first is a barrier.
    unsafe {
        let entered = word(barrier, ENTERED).wrapping_add(1);
        if entered.is_multiple_of(word(barrier, COUNT)) {
            note_signal(barrier);
            return function.original.call(arguments);
        }
        wait_for_signal(function, arguments)
    }
}

/// # Safety
/// These must be the program's own arguments to a function that joins a thread.
pub unsafe fn join(function: &'static Function, arguments: Arguments) -> isize {
    /// The id of a thread's CPU clock is the complement of its tid, shifted by this.
    const CLOCK_TYPE_BITS: u32 = 3;
    let thread = arguments[0] as libc::pthread_t;
    let mut clock = -1;
    // SAFETY: these are the program's own arguments, of which the first is a thread that has not
    // been joined. Some versions of glibc let a null one be joined, and fail.
    unsafe {
        if thread != 0 {
            libc::pthread_getcpuclockid(thread, &mut clock);
        }
        wait_for_owner(function, arguments, (!clock >> CLOCK_TYPE_BITS) as u32)
    }
}

/// Wraps `syscall`, through which the standard libraries of C++ and Rust use futexes.
///
/// # Safety
/// These must be the program's own arguments to `syscall`.
#[inline(always)]
pub unsafe fn system_call(
    function: &'static Function,
    arguments: Arguments,
    on_stack: OnStack,
) -> isize {
    // SAFETY: these are the program's own arguments.
    let pass_on = move || unsafe { function.original.call_with(arguments, on_stack) };
    sandbox::check_system_call(arguments);
    let [number, address, operation, ..] = arguments;
    if number == libc::SYS_futex as usize {
        match operation as c_int & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => {
                return wait_at_address(Call::new(function, [address, 0, 0, 0, 0, 0]), &pass_on);
            }
            libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET if waiters_at(address).load(Relaxed) > 0 => {
                note_signal(address);
            }
            _ => {}
        }
    }
    pass_on()
}
