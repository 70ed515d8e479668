//! A second stack for each of the program's threads, on which the agent does its heavier work.
//!
//! A hook may be entered on a tiny stack, in a signal handler, or with values in vector registers.
//! On the side stack there is room to spare, signals are blocked, all registers have been saved,
//! and the thread is [muted](Mute::InAgent). A thread gets one when it first needs it.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};

use lanescope_sys::address_space;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::arch;
use crate::core::mute::{self, Mute};
use crate::core::peek::PAGE_BYTES;
use crate::core::{guard, thread_block, thread_exit, threads};

const BYTES: usize = 512 << 10;
/// The size of a stack that is [borrowed](borrow) where address space is tight. Many threads may
/// have one at once, as when a barrier ends all their waits.
const SHORT_BYTES: usize = 256 << 10;
/// A short stack's top lies this far below the end of its mapping. That tells it from a full one by
/// the same word that publishes it, and keeps the alignment that the switch needs.
const SHORT_MARK: usize = 64;
const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const MAP_FLAGS: MapFlags = MapFlags::PRIVATE
    .union(MapFlags::NORESERVE)
    .union(MapFlags::STACK);
/// The C library calls a thread's destructors at most this often, if they keep asking for it.
const DESTRUCTOR_ROUNDS: u8 = 4;

static FAILURES: AtomicU64 = AtomicU64::new(0);

struct State {
    /// The address [`BYTES`] below the top of the stack, or null if the thread has none.
    base: Cell<*mut c_void>,
    is_adopted: Cell<bool>,
    destructor_rounds: Cell<u8>,
}

/// The pages of a stack.
struct Mapping {
    start: *mut c_void,
    bytes: usize,
}

impl Mapping {
    /// Returns the mapping that a value of [`State::base`] stands for.
    fn of_base(base: *mut c_void) -> Option<Self> {
        let (bytes, mark) = match base.addr().is_multiple_of(PAGE_BYTES) {
            true => (BYTES, 0),
            false => (SHORT_BYTES, SHORT_MARK),
        };
        let start = base.wrapping_byte_add(BYTES - bytes + mark);
        (!base.is_null()).then_some(Self { start, bytes })
    }

    fn base(&self) -> *mut c_void {
        let mark = if self.bytes == BYTES { 0 } else { SHORT_MARK };
        self.start.wrapping_byte_sub(BYTES - self.bytes + mark)
    }
}

arch::side_stack::define_switch! {
    bytes: BYTES,
    protection: PROTECTION.bits(),
    map_flags: MAP_FLAGS.bits() | libc::MAP_ANONYMOUS as u32,
    base: thread_block::SIDE_STACK.offset + offset_of!(State, base),
    muted: thread_block::MUTE.offset,
    in_agent: Mute::InAgent as u8,
    failures: FAILURES,
}

fn state() -> &'static State {
    const { assert!(thread_block::SIDE_STACK.can_hold::<State>()) };
    // SAFETY: this is the part's only use, zeros are valid in each field, and cells are not `Sync`.
    unsafe { thread_block::SIDE_STACK.get() }
}

/// Whether the caller is running on its side stack.
pub fn is_current() -> bool {
    let local = 0_u8;
    Mapping::of_base(state().base.get()).is_some_and(|stack| {
        (&raw const local).addr().wrapping_sub(stack.start.addr()) < stack.bytes
    })
}

/// Runs `work` on the side stack, and returns whether it could. The caller must not be on that
/// stack already, and `work` must begin with [`adopt`].
pub fn run(mut work: impl FnMut()) -> bool {
    /// # Safety
    /// `work` must be the address of a `&mut dyn FnMut()` that nothing else is using.
    unsafe extern "C" fn call(work: usize) -> bool {
        // SAFETY: `run` passes the address of its own reference, and waits for this call.
        guard::run((), unsafe { &mut *(work as *mut &mut dyn FnMut()) });
        true
    }
    let mut work: &mut dyn FnMut() = &mut work;
    // SAFETY: the switch is supported, and the argument is what `call` expects.
    arch::side_stack::is_supported()
        && unsafe { arch::side_stack::switch((&raw mut work).expose_provenance(), call) }
}

/// Runs optional `work` on the side stack. It is left undone if the agent is at work on this
/// thread's own stack, if the thread is ending or is the agent's, or if there is no memory.
pub fn try_run(work: impl FnMut()) {
    try_run_with(BYTES, work);
}

/// Does what [`try_run`] does, with a stack of `bytes` if the thread has none yet.
fn try_run_with(bytes: usize, mut work: impl FnMut()) {
    if is_current() {
        work();
    } else if !Mute::InAgent.is_set() && !Mute::ForGood.is_set() && map(bytes) {
        run(|| {
            if adopt() {
                work();
            }
        });
    }
}

/// Runs `work` as [`try_run`] does, for a source that may need this on every thread. Returns
/// whether it has run.
///
/// Where address space is tight, a stack that is made for this is short, and is freed again. On a
/// processor that has no side stacks, `work` runs on the thread's own.
pub fn borrow(mut work: impl FnMut()) -> bool {
    if !arch::side_stack::is_supported() {
        return (!Mute::ForGood.is_set())
            .then(|| mute::while_in_agent(work))
            .is_some();
    }
    let is_temporary = state().base.get().is_null() && address_space::is_tight();
    let mut has_run = false;
    try_run_with(if is_temporary { SHORT_BYTES } else { BYTES }, || {
        work();
        has_run = true;
    });
    if is_temporary {
        unmap();
    }
    has_run
}

/// Frees the side stack, if there is one. The thread must not be running on it.
fn unmap() {
    let state = state();
    state.is_adopted.set(false);
    if let Some(stack) = Mapping::of_base(state.base.take()) {
        // SAFETY: the mapping is this thread's, and the thread is on its own stack.
        let _ = unsafe { mm::munmap(stack.start, stack.bytes) };
    }
}

/// Makes sure that the thread has a side stack. The switch would map one too, but counts a failure.
fn map(bytes: usize) -> bool {
    let base = &state().base;
    if base.get().is_null() && arch::side_stack::is_supported() {
        // SAFETY: only this thread reaches the cell. The mapping is new, and is undone only if a
        // signal handler has stored another meanwhile.
        unsafe {
            let place = AtomicPtr::from_ptr(base.as_ptr());
            if let Ok(start) = mm::mmap_anonymous(null_mut(), bytes, PROTECTION, MAP_FLAGS)
                && place
                    .compare_exchange(
                        null_mut(),
                        Mapping { start, bytes }.base(),
                        Relaxed,
                        Relaxed,
                    )
                    .is_err()
            {
                let _ = mm::munmap(start, bytes);
            }
        }
    }
    !base.get().is_null()
}

/// Finishes setting up a side stack that the thread has just switched to. It returns false if the
/// thread is the agent's or is ending, and so is not to be recorded.
pub fn adopt() -> bool {
    let state = state();
    if !state.is_adopted.replace(true)
        && let Some(stack) = Mapping::of_base(state.base.get())
    {
        // SAFETY: the lowest page of the side stack is far from use, and becomes its guard page.
        let _ = unsafe { mm::mprotect(stack.start, 1, MprotectFlags::empty()) };
        if threads::is_being_spawned() {
            Mute::ForGood.set(true);
        }
        thread_exit::request_notice();
    }
    !Mute::ForGood.is_set()
}

/// Frees the side stack of a thread that is ending.
///
/// Destructors that run after ours may call hooked functions and so make a new one. This therefore
/// asks to run in each round of destructors. After the last it mutes the thread, because the C
/// library still calls `free` then, when nothing could be given back any more.
pub(super) fn release() {
    let state = state();
    if !state.is_adopted.get() && state.destructor_rounds.get() == 0 {
        return;
    }
    state
        .destructor_rounds
        .set(state.destructor_rounds.get() + 1);
    unmap();
    match state.destructor_rounds.get() {
        DESTRUCTOR_ROUNDS.. => Mute::ForGood.set(true),
        _ => thread_exit::request_notice(),
    }
}

/// Returns how many switches have failed for want of memory since the last call.
pub fn take_failures() -> u64 {
    FAILURES.swap(0, Relaxed)
}
