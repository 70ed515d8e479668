//! What a thread does at an entry or a return that is out of the ordinary: its first, one that
//! fills a chunk, one in a signal handler, or one after calls that ended unseen. All of it runs on
//! the side stack.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_format::loss::LossCode;
use lanescope_format::word::Head;
use lanescope_symbols::original;

use super::call_stack::{CallStack, MAX_TAIL_CALLS, OpenCall};
use super::patches::Function;
use super::{UNRECORDED, stubs};
use crate::core::recorder::{self, StoredSite, Thread, report_once};
use crate::core::{clock, guard, os, side_stack};
use crate::sources::ThreadData;
use crate::sources::shared::code;

/// This source's part of a [`ThreadData`]. It starts as zeros.
#[repr(C)]
pub struct ThreadCalls {
    /// Heights count from here, so that all other stacks seem to lie below the thread's own.
    pub(super) stack_top: Cell<usize>,
    /// The stack pointer, while a native event is being written.
    pub(super) writing_at: Cell<usize>,
    /// The open calls of each of the thread's two streams.
    pub(super) frames: [CallStack; 2],
    knows_stack_top: Cell<bool>,
}

impl ThreadCalls {
    #[inline(always)]
    pub(super) fn current() -> &'static Self {
        &ThreadData::current().native
    }

    pub(super) fn height(&self, address: usize) -> usize {
        address.wrapping_sub(self.stack_top.get())
    }

    /// Sets the thread up at its first slow call. It returns whether its calls are to be recorded.
    fn adopt(&self) -> bool {
        // The C library keeps a thread's own data just above its stack, except for the first
        // thread.
        if !self.knows_stack_top.replace(true) && os::tid() != os::pid() {
            // SAFETY: the function has no preconditions.
            self.stack_top.set(unsafe { libc::pthread_self() } as usize);
        }
        side_stack::adopt()
    }

    pub(super) fn release_frames(&self) {
        self.frames.iter().for_each(CallStack::release);
    }
}

/// The open calls of whichever of the thread's two streams is free. The second serves a signal
/// handler that has interrupted a write to the first.
pub struct Calls {
    thread: &'static Thread,
    pub frames: &'static CallStack,
}

impl Calls {
    /// Prepares for an event at `address` on the stack. Returns `None` if the thread's calls are
    /// not recorded.
    pub fn at(address: usize) -> Option<Self> {
        let thread = Thread::current();
        let native = ThreadCalls::current();
        if !native.adopt() {
            return None;
        }
        // A signal handler that interrupted a write has left by a jump, if the stack is back above
        // that write.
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
        ThreadCalls::current().height(address)
    }

    /// Ends the innermost open call.
    pub fn end_top(&self) {
        if let Some(site) = self
            .frames
            .pop()
            .and_then(|frame| StoredSite::if_current(frame.site))
        {
            self.thread.write_head(Head::exit(site));
        }
    }

    /// Ends open calls from the innermost out, for as long as `has_ended` holds.
    fn end_while(&self, has_ended: impl Fn(OpenCall) -> bool) {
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
            // A signal's stack may be part of an outer frame, and then says nothing of the calls
            // below it.
            let floor = signal_stack(address).map_or(0, |stack| self.height(stack.start));
            self.end_while(|frame| (floor..height).contains(&frame.height));
        }
    }

    /// Opens a call and records its entry. Returns whether there was room for it.
    pub fn begin(&self, frame: OpenCall) -> bool {
        let has_room = self.frames.make_room();
        self.frames.push(frame);
        if let Some(site) = StoredSite::if_current(frame.site).filter(|_| has_room) {
            self.thread.enter(site, clock::now());
        }
        UNRECORDED.fetch_add((!has_room).into(), Relaxed);
        has_room
    }
}

/// Returns the thread's alternate stack for signals, if `address` is on it.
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

/// Defines a function's site, unless this process has done so, and returns it as stored. This uses
/// no heap, since any function may be a signal's handler.
pub fn define(site: &StoredSite, address: usize, symbol: &[u8]) -> Option<u64> {
    if site.get().is_none() {
        let id = code::define_function(
            address,
            str::from_utf8(symbol).map_or(symbol, |symbol| original(symbol).as_bytes()),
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

/// Handles an entry that the gate could not. Returns whether it has put a stub in the return
/// address's place.
///
/// Open calls deeper in the stack have ended unseen, and so have those at the same height, unless
/// this is a tail call, which finds a stub already in place.
pub extern "C" fn enter_slowly(entry: &mut Entry) -> bool {
    let mut enter = || {
        let address = (&raw const entry.return_address).addr();
        let function = entry.function;
        let calls = Calls::at(address)?;
        let height = calls.height(address);
        let is_tail_call = stubs::is_stub(entry.return_address);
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
        if !calls.begin(OpenCall {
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

/// Handles a return that the gate could not. `address` is where the return address lies.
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
