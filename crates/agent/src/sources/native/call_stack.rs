//! A thread's open native calls, kept only to tell which of them an exception or a jump has ended.

use std::cell::Cell;
use std::ptr;

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

/// The most calls in one chain of tail calls that stay open. A later one takes the last one's
/// place, so a loop of tail calls needs no more room here than on the real stack.
pub const MAX_TAIL_CALLS: usize = 8;
const FIRST_BYTES: usize = 64 << 10;

/// One open call.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct OpenCall {
    /// The call's place on the stack. A callee's is lower than its caller's.
    pub height: usize,
    /// The site as a `StoredSite` holds it, or 0 for a call that is not being recorded.
    pub site: u64,
    /// The function's address, for a call that a hook told of.
    pub function: usize,
    /// Where the function called the hook, for such a call.
    pub hook_call: usize,
}

/// A growing stack of open calls. It starts as zeros, with no memory.
///
/// At its bottom lie [`MAX_TAIL_CALLS`] sentinels of the greatest height, so the gates can look
/// that far down with no check of bounds.
#[repr(C)]
pub struct CallStack {
    pub top: Cell<*mut OpenCall>,
    /// The last frame that there is room for.
    pub last: Cell<*mut OpenCall>,
    base: Cell<*mut OpenCall>,
}

impl CallStack {
    fn bytes(&self) -> usize {
        self.last.get().addr() - self.base.get().addr() + size_of::<OpenCall>()
    }

    /// Returns every frame, sentinels included, outermost first. No reference may outlive the next
    /// change.
    #[inline(always)]
    fn all(&self) -> &[OpenCall] {
        if self.base.get().is_null() {
            return &[];
        }
        // SAFETY: every frame from `base` to `top` has been written.
        unsafe {
            std::slice::from_raw_parts(
                self.base.get(),
                self.top.get().offset_from_unsigned(self.base.get()) + 1,
            )
        }
    }

    /// Iterates over the open calls, innermost first.
    #[inline(always)]
    pub fn open(&self) -> impl Iterator<Item = OpenCall> {
        self.all().iter().skip(MAX_TAIL_CALLS).rev().copied()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.top.get() < self.last.get()
    }

    pub fn make_room(&self) -> bool {
        self.has_room() || self.grow().is_ok()
    }

    fn grow(&self) -> rustix::io::Result<()> {
        let old = self.base.get();
        let len = self.all().len();
        let bytes = if old.is_null() {
            FIRST_BYTES
        } else {
            2 * self.bytes()
        };
        // SAFETY: the mapping is this stack's alone, and is large enough for what is written.
        unsafe {
            let base = match old.is_null() {
                true => mm::mmap_anonymous(
                    ptr::null_mut(),
                    bytes,
                    ProtFlags::READ | ProtFlags::WRITE,
                    MapFlags::PRIVATE,
                ),
                false => mm::mremap(old.cast(), self.bytes(), bytes, MremapFlags::MAYMOVE),
            }?;
            let base = base.cast::<OpenCall>();
            (len..MAX_TAIL_CALLS).for_each(|index| (*base.add(index)).height = usize::MAX);
            self.base.set(base);
            self.top.set(base.add(len.max(MAX_TAIL_CALLS) - 1));
            self.last.set(base.byte_add(bytes).sub(1));
        }
        Ok(())
    }

    /// Pushes a frame if there is room, and otherwise does nothing.
    #[inline(always)]
    pub fn push(&self, frame: OpenCall) {
        if self.has_room() {
            let top = self.top.get().wrapping_add(1);
            // SAFETY: `top` is at most `last`, which lies within the mapping.
            unsafe { top.write(frame) };
            self.top.set(top);
        }
    }

    #[inline(always)]
    pub fn pop(&self) -> Option<OpenCall> {
        self.open()
            .next()
            .inspect(|_| self.top.set(self.top.get().wrapping_sub(1)))
    }

    pub fn release(&self) {
        if !self.base.get().is_null() {
            // SAFETY: the mapping is this stack's alone.
            let _ = unsafe { mm::munmap(self.base.get().cast(), self.bytes()) };
            [&self.top, &self.last, &self.base]
                .into_iter()
                .for_each(|pointer| pointer.set(ptr::null_mut()));
        }
    }
}
