//! What a thread does at an entry or a return that is out of the ordinary: its first, one that fills a chunk, one
//! in a signal handler, or one after calls that ended unseen. All of it runs on the side stack.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::word::Head;
use lanescope_symbols::original;
use rustix::mm::{self, MprotectFlags};

use super::frames::{Frame, Frames, MAX_TAIL_CALLS};
use super::patches::Function;
use super::{UNRECORDED, gates, stubs};
use crate::core::recorder::{self, StoredSite, Thread, report_once};
use crate::core::{clock, guard, os, threads};
use crate::sources::shared::code;

/// How often the C library calls a thread's destructors, if they keep asking for it.
const DESTRUCTOR_ROUNDS: u8 = 4;

/// Why a thread's native calls are not recorded.
#[derive(Clone, Copy)]
pub enum Mute {
    Asked = 1,
    /// The agent is at work, and may call the program's functions, such as its `malloc`.
    InAgent = 2,
    /// The thread is the agent's, or is ending.
    ForGood = 4,
}

/// Part of a [`Thread`]. It starts as zeros.
#[repr(C)]
pub struct ThreadCalls {
    /// One for each of the thread's streams.
    pub(super) frames: [Frames; 2],
    /// Heights count from here, so that all other stacks seem to lie below the thread's own.
    pub(super) stack_top: Cell<usize>,
    /// The stack pointer, while a native event is being written.
    pub(super) writing_at: Cell<usize>,
    pub(super) side_stack: Cell<*mut c_void>,
    pub(super) muted: Cell<u8>,
    is_adopted: Cell<bool>,
    destructor_rounds: Cell<u8>,
}

impl ThreadCalls {
    pub fn set_muted(&self, reason: Mute, is_muted: bool) {
        self.muted
            .set(self.muted.get() & !(reason as u8) | if is_muted { reason as u8 } else { 0 });
    }

    pub(super) fn is_muted(&self, reason: Mute) -> bool {
        self.muted.get() & reason as u8 != 0
    }

    pub fn while_muted<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_muted = self.is_muted(Mute::InAgent);
        self.set_muted(Mute::InAgent, true);
        let result = work();
        self.set_muted(Mute::InAgent, was_muted);
        result
    }

    /// Runs `work` where no signal comes and there is stack to spare, unless the thread is ending or is the agent's.
    pub fn try_on_side_stack(&self, mut work: impl FnMut()) {
        if self.is_on_side_stack() {
            work();
        } else if !self.is_muted(Mute::InAgent)
            && !self.is_muted(Mute::ForGood)
            && self.make_side_stack()
        {
            gates::on_side_stack(|| {
                if self.adopt() {
                    work();
                }
            });
        }
    }

    /// The gate would make it too, but takes a failure for a lost call.
    fn make_side_stack(&self) -> bool {
        if self.side_stack.get().is_null() && gates::is_supported() {
            let ((protection, flags), bytes) = (gates::SIDE_STACK_MAPPING, gates::SIDE_STACK_BYTES);
            // SAFETY: the mapping is new, and is given back only if a signal handler has made another meanwhile.
            // Only this thread reaches the cell.
            unsafe {
                let place = AtomicPtr::from_ptr(self.side_stack.as_ptr());
                if let Ok(stack) = mm::mmap_anonymous(ptr::null_mut(), bytes, protection, flags)
                    && place
                        .compare_exchange(ptr::null_mut(), stack, Relaxed, Relaxed)
                        .is_err()
                {
                    let _ = mm::munmap(stack, bytes);
                }
            }
        }
        !self.side_stack.get().is_null()
    }

    pub fn is_on_side_stack(&self) -> bool {
        let (local, side_stack) = (0_u8, self.side_stack.get());
        !side_stack.is_null()
            && (&raw const local).addr().wrapping_sub(side_stack.addr()) < gates::SIDE_STACK_BYTES
    }

    pub(super) fn height(&self, address: usize) -> usize {
        address.wrapping_sub(self.stack_top.get())
    }

    /// Returns whether the thread's calls are to be recorded.
    pub(super) fn adopt(&self) -> bool {
        if !self.is_adopted.replace(true) {
            // The C library keeps a thread's own data just above its stack, except for the first thread.
            if rustix::thread::gettid().as_raw_pid() as u32 != os::pid() {
                // SAFETY: no preconditions.
                self.stack_top.set(unsafe { libc::pthread_self() } as usize);
            }
            // SAFETY: the lowest page of the side stack is far from use, and becomes its guard.
            let _ = unsafe { mm::mprotect(self.side_stack.get(), 1, MprotectFlags::empty()) };
            if threads::is_being_spawned() {
                self.set_muted(Mute::ForGood, true);
            }
            recorder::ask_for_notice_of_exit();
        }
        !self.is_muted(Mute::ForGood)
    }

    /// For each round of an ending thread's destructors. Others' may call patched functions after ours, and the C
    /// library calls `free` after them all, when nothing could be given back any more.
    pub fn end_round(&self) {
        if self.is_adopted.replace(false) || self.destructor_rounds.get() > 0 {
            self.destructor_rounds.set(self.destructor_rounds.get() + 1);
            self.frames.iter().for_each(Frames::release);
            let side_stack = self.side_stack.take();
            // SAFETY: the mapping is this thread's, which is on its own stack.
            let _ = (!side_stack.is_null())
                .then(|| unsafe { mm::munmap(side_stack, gates::SIDE_STACK_BYTES) });
            match self.destructor_rounds.get() {
                DESTRUCTOR_ROUNDS.. => self.set_muted(Mute::ForGood, true),
                _ => recorder::ask_for_notice_of_exit(),
            }
        }
    }
}

/// The thread's stream that is free, with its frames.
pub struct Calls {
    thread: &'static Thread,
    pub frames: &'static Frames,
}

impl Calls {
    /// For an event at `address` on the stack.
    pub fn at(address: usize) -> Option<Self> {
        let thread = Thread::current();
        let native = &thread.native;
        if !native.adopt() {
            return None;
        }
        // A signal handler that interrupted a write has left by a jump, if the stack is back above that write.
        let writing_at = native.writing_at.get();
        if writing_at != 0
            && native.height(address) >= native.height(writing_at)
            && signal_stack(address).is_none()
        {
            Self {
                thread,
                frames: &native.frames[1],
            }
            .end_while(|_| true);
            native.writing_at.set(0);
            thread.give_up_write();
        }
        Some(Self {
            thread,
            frames: &native.frames[usize::from(thread.is_interrupted())],
        })
    }

    pub fn height(&self, address: usize) -> usize {
        self.thread.native.height(address)
    }

    pub fn end_top(&self) {
        if let Some(site) = self
            .frames
            .pop()
            .and_then(|frame| StoredSite::if_current(frame.site))
        {
            self.thread.write_head(Head::exit(site));
        }
    }

    pub fn end_while(&self, has_ended: impl Fn(Frame) -> bool) {
        while self.frames.open().next().is_some_and(&has_ended) {
            self.end_top();
        }
    }

    /// Ends the calls that the stack has left, now that it is at `address`.
    pub fn end_below(&self, address: usize) {
        let height = self.height(address);
        if self
            .frames
            .open()
            .next()
            .is_some_and(|top| top.height < height)
        {
            // A signal's stack may be part of an outer frame, and then says nothing of the calls below it.
            let floor = signal_stack(address).map_or(0, |stack| self.height(stack.start));
            self.end_while(|frame| (floor..height).contains(&frame.height));
        }
    }

    /// Returns whether there was room for it.
    pub fn begin(&self, frame: Frame) -> bool {
        let has_room = self.frames.make_room();
        self.frames.push(frame);
        if let Some(site) = StoredSite::if_current(frame.site).filter(|_| has_room) {
            self.thread.enter(site, clock::now());
        }
        UNRECORDED.fetch_add((!has_room).into(), Relaxed);
        has_room
    }
}

/// The thread's alternate stack for signals, if `address` is on it.
fn signal_stack(address: usize) -> Option<Range<usize>> {
    // SAFETY: zeros are a valid description, which the call fills.
    let stack = unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        stack
    };
    Some(stack.ss_sp.addr()..stack.ss_sp.addr() + stack.ss_size)
        .filter(|stack| stack.contains(&address))
}

/// Makes sure that `site` is of this process. Uses no heap, since any function may be a signal's handler.
pub fn define(site: &StoredSite, address: usize, symbol: &[u8]) -> Option<u64> {
    if site.get().is_none() {
        let id = code::define_function(
            address,
            str::from_utf8(symbol).map_or(symbol, |it| original(it).as_bytes()),
        );
        UNRECORDED.fetch_add(
            (id.is_none() && recorder::current().is_some()).into(),
            Relaxed,
        );
        site.set(id?);
    }
    Some(site.stored())
}

/// What a patched function's entry leaves on the stack.
#[repr(C)]
pub struct Entry {
    function: &'static Function,
    return_address: usize,
}

/// Returns whether it has put a stub in the return address's place.
pub extern "C" fn enter_slowly(entry: &mut Entry) -> bool {
    let mut enter = || {
        let (address, function) = ((&raw const entry.return_address).addr(), entry.function);
        let calls = Calls::at(address)?;
        let (height, is_tail_call) = (calls.height(address), stubs::is_stub(entry.return_address));
        calls.end_below(address);
        if !is_tail_call {
            calls.end_while(|frame| frame.height == height);
        } else if calls
            .frames
            .open()
            .nth(MAX_TAIL_CALLS - 1)
            .is_some_and(|frame| frame.height == height)
        {
            calls.end_top();
        }
        let site = define(&function.site, function.address, &function.symbol)?;
        if !calls.begin(Frame {
            height,
            site,
            function: 0,
            hook_call: 0,
        }) || is_tail_call
        {
            return None;
        }
        let stub = stubs::find_or_take(entry.return_address);
        if stub.is_none() {
            report_once!(
                LossCode::SpansInexact,
                "native calls from places after the first 98,304 end late, at their thread's next call or return",
                "choose fewer functions",
            );
        }
        entry.return_address = stub?;
        Some(())
    };
    guard::run(false, || enter().is_some())
}

/// `address` is where the return address lies.
pub extern "C" fn exit_slowly(address: usize) {
    guard::run(None, || {
        let calls = Calls::at(address)?;
        let height = calls.height(address);
        let inner = calls.frames.open().position(|frame| frame.height == height);
        match inner {
            Some(inner) => (0..inner).for_each(|_| calls.end_top()),
            None => {
                calls.end_below(address);
                let reason = "native calls end early, where their thread left their stack, as a coroutine does";
                recorder::count_loss(LossCode::SpansInexact, reason, 1);
            }
        }
        calls.end_while(|frame| frame.height == height);
        Some(())
    });
}
