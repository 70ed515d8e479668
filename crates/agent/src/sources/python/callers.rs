//! Records the line that the innermost frame of the user's was on when it made a long call.
//!
//! Whether a call is long shows only at its end, and its callers still stand on the same lines
//! then. So an entry merely notes its time, and an exit compares with it. Only a long call looks at
//! frames, and it writes a record only if its line differs from the last one written. Readers give
//! that line to each long call whose exit follows.
//!
//! A library may be dozens of frames deep, most of them long. Once the walk to the user's frame has
//! passed a library's frame, that call is known to be long and no longer needs its time. The line
//! takes the time's place, and later walks stop there.

use std::cell::Cell;
use std::ptr::NonNull;

use lanescope_format::record::python::LONG_CALL_NS;
use lanescope_format::record::{Record, SiteId};
use lanescope_format::time::Ticks;
use lanescope_knowledge::ownership::Owner;

use super::api::Object;
use super::stack::{self, OwnFrame};
use super::{Interpreter, calls, lines};
use crate::core::recorder::{self, Thread};
use crate::core::{clock, guard, thread_exit};
use crate::sources::ThreadData;

/// A deeper stack wraps around, and overwrites the start of an outer call with a later time. That
/// call still counts as long, because so many returns take longer than [`LONG_CALL_NS`].
const RING_LEN: usize = 512;

/// An unchanged line is written again after the time of this many long calls, for a reader that has
/// only the newest part of the run.
const LONG_CALLS_PER_REPEAT: u64 = 100;

/// What is kept of an open call: the time of its start, or else the user's line behind it.
///
/// | bits | of a line |
/// |---|---|
/// | 63 | set, so that as a time it lies very far back |
/// | 31 to 62 | a hash of the call's frame |
/// | 0 to 30 | the line's site plus one, or 0 if no frame is the user's |
///
/// The hash is needed because a frame may have no entry, as when an exception is thrown through it
/// into an inner coroutine.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Entry(u64);

impl Entry {
    const LINE_MASK: u64 = (1 << 31) - 1;

    fn of_frame(frame: OwnFrame) -> Self {
        let hash = (frame.address.addr() >> 3 ^ frame.code.addr() << 5) as u32;
        Self(1 << 63 | u64::from(hash) << 31)
    }

    fn with_line(self, line: Option<SiteId>) -> Self {
        Self(self.0 & !Self::LINE_MASK | line.map_or(0, |site| u64::from(site.0) + 1))
    }

    fn line(self) -> Option<SiteId> {
        ((self.0 & Self::LINE_MASK) as u32)
            .checked_sub(1)
            .map(SiteId)
    }
}

#[derive(Clone, Copy)]
struct WrittenLine {
    line: Option<SiteId>,
    time: Ticks,
}

struct Ring {
    entries: [Cell<Entry>; RING_LEN],
    written: Cell<Option<WrittenLine>>,
}

/// A thread's open Python calls, hidden ones included. It starts as zeros.
pub struct OpenCalls {
    /// A box of this thread's, from its first call until [`Self::forget`].
    ring: Cell<Option<NonNull<Ring>>>,
    /// The number of entries less the number of exits, which may wrap.
    depth: Cell<usize>,
}

impl OpenCalls {
    #[inline(always)]
    pub fn current() -> &'static Self {
        &ThreadData::current().python_open_calls
    }

    #[inline(always)]
    fn ring(&self) -> Option<&Ring> {
        // SAFETY: only this thread frees the box, and never from within a hook.
        self.ring.get().map(|ring| unsafe { ring.as_ref() })
    }

    /// Notes the start of a call.
    #[inline(always)]
    pub fn push(&self, now: Ticks) {
        let depth = self.depth.get();
        self.depth.set(depth.wrapping_add(1));
        if let Some(ring) = self.ring() {
            ring.entries[depth % RING_LEN].set(Entry(now.0));
        }
    }

    /// Notes the end of a call, and returns whether it may have been long.
    #[inline(always)]
    pub fn pop(&self, now: Ticks, long_ticks: u64) -> bool {
        let depth = self.depth.get().wrapping_sub(1);
        self.depth.set(depth);
        self.ring().is_none_or(|ring| {
            now.0.wrapping_sub(ring.entries[depth % RING_LEN].get().0) >= long_ticks
        })
    }

    /// Frees the ring, as the thread ends or once a fork has made its sites void. The calls that
    /// are open then count as long.
    pub fn forget(&self) {
        // SAFETY: the pointer came from a box, and is taken only once.
        drop(
            self.ring
                .take()
                .map(|ring| unsafe { Box::from_raw(ring.as_ptr()) }),
        );
    }

    fn ring_or_new(&self) -> &Ring {
        self.ring().unwrap_or_else(|| {
            let ring = Box::leak(Box::new(Ring {
                entries: [const { Cell::new(Entry(1 << 63)) }; _],
                written: Cell::new(None),
            }));
            self.ring.set(Some(NonNull::from(&*ring)));
            thread_exit::request_notice();
            ring
        })
    }
}

/// Returns the number of ticks from which a call counts as long, by the clock's rate since the
/// recording began. It errs on the short side, since readers decide by their own, better clock.
pub fn long_ticks() -> u64 {
    recorder::current().map_or(u64::from(u32::MAX), |recorder| {
        let ns_per_tick = clock::ns_per_tick(recorder.identity().start, clock::pair());
        (0.9 * LONG_CALL_NS as f64 / ns_per_tick) as u64
    })
}

/// Makes sure that readers know the user's line behind a call of `code`, which has just been
/// popped, and whose exit is about to be written with the time `now`.
///
/// # Safety
/// The caller must hold the GIL.
pub(super) unsafe fn record(interpreter: &Interpreter, code: Object, now: Ticks) {
    guard::run((), || {
        let open_calls = OpenCalls::current();
        let ring = open_calls.ring_or_new();
        if !interpreter.records_lines {
            return;
        }
        // SAFETY: the caller holds the GIL.
        let line = unsafe { find_line(interpreter, code, ring, open_calls.depth.get()) };
        let is_known = |written: WrittenLine| {
            let age = now.0.wrapping_sub(written.time.0);
            written.line == line && age < interpreter.long_ticks * LONG_CALLS_PER_REPEAT
        };
        if !ring.written.get().is_some_and(is_known) {
            let record = Record::CalledFrom(line);
            let thread = Thread::current();
            if !thread.try_reserved(|chunk| chunk.write_record(&record, now)) {
                thread.write(record);
            }
            ring.written.set(Some(WrittenLine { line, time: now }));
        }
    });
}

/// Walks the callers and their entries side by side, up to a frame of the user's or an entry that
/// has its line. The entries that it passes get the line too.
///
/// # Safety
/// The caller must hold the GIL.
unsafe fn find_line(
    interpreter: &Interpreter,
    code: Object,
    ring: &Ring,
    depth: usize,
) -> Option<SiteId> {
    let entry_of_caller = |level: usize| &ring.entries[depth.wrapping_sub(level + 1) % RING_LEN];
    let mut frames = stack::own_frames(interpreter).peekable();
    // A call that a decorator reports has no frame any more.
    frames.next_if(|frame| frame.code == code);
    let mut passed = 0;
    let line = loop {
        let Some(frame) = frames.next() else {
            break None;
        };
        let entry = entry_of_caller(passed);
        if entry.get().with_line(None) == Entry::of_frame(frame) {
            break entry.get().line();
        }
        let is_users = |outer: &OwnFrame| outer.owner(interpreter) == Owner::User;
        let frame = match frame.owner(interpreter) {
            Owner::User => frame,
            Owner::Unclear => frames.find(is_users).unwrap_or(frame),
            Owner::Library => {
                // SAFETY: the frame keeps its code object alive, and the caller holds the GIL.
                if passed < RING_LEN - 1 && !unsafe { calls::is_skipped(interpreter, frame.code) } {
                    entry.set(Entry::of_frame(frame));
                    passed += 1;
                }
                continue;
            }
        };
        // SAFETY: the caller holds the GIL.
        break unsafe { lines::reached(interpreter, frame) };
    };
    for entry in (0..passed).map(entry_of_caller) {
        entry.set(entry.get().with_line(line));
    }
    line
}
