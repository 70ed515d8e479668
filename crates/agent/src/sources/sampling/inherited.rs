//! Leaves out of a forked child's samples the frames that it inherited from its parent.
//!
//! A worker's stack still holds `main` and all else that led to the fork. Were those kept, each
//! worker's time would be added to functions that only the parent is running. A child's spans lack
//! them too.

use lanescope_format::time::Nanos;

use super::capture::{Batch, Capturer, SampleFrame, SampleRequest};
use crate::arch::frames;
use crate::core::os;
use crate::sources::python;
use crate::sources::shared::code::memory::OwnMemory;

/// The frames of the thread that forked, as long as it has not returned from them.
#[derive(Clone, Default)]
pub struct Inherited {
    tid: u32,
    /// The frames, outermost first. If there are any of Python's it holds only those, since the
    /// native ones between them come and go.
    frames: Vec<SampleFrame>,
}

/// The part of a stack that a sample keeps.
pub struct TrimmedStack<'a> {
    /// The frames, innermost first.
    pub frames: &'a [SampleFrame],
    /// Whether the outermost frame began in the parent. It is kept because the child runs its code.
    pub begins_in_parent: bool,
}

fn is_python(frame: &SampleFrame) -> bool {
    matches!(frame, SampleFrame::Python(_))
}

impl Inherited {
    /// Takes the stack of a child that has just been forked.
    #[inline(never)]
    pub fn of_this_thread() -> Self {
        if !frames::CAN_UNWIND {
            return Self::default();
        }
        let registers = frames::current_registers();
        let python_state = python::sampled::get().map(|python| python.own_thread_state());
        let request = SampleRequest {
            registers,
            python_state,
            time: Nanos(0),
            weight_ns: 0,
        };
        let mut batch = Batch::default();
        Capturer::default().capture(request, &mut OwnMemory::new(0..0, 0), &mut batch);
        let has_python = batch.frames.iter().any(is_python);
        let frames = batch
            .frames
            .into_iter()
            .rev()
            .filter(|frame| !has_python || is_python(frame));
        Self {
            tid: os::pid(),
            frames: frames.collect(),
        }
    }

    /// Cuts the inherited frames from `stack`, which is innermost first. A thread's stacks must
    /// come in order of time.
    pub fn trim<'a>(&mut self, tid: u32, stack: &'a [SampleFrame]) -> TrimmedStack<'a> {
        let whole = TrimmedStack {
            frames: stack,
            begins_in_parent: false,
        };
        let Some(root) = self.frames.first().filter(|_| tid == self.tid) else {
            return whole;
        };
        let in_python = is_python(root);
        let mut outermost_first = (0..stack.len())
            .rev()
            .filter(|index| !in_python || is_python(&stack[*index]));
        let pairs = outermost_first.clone().zip(&self.frames);
        let shared = pairs
            .take_while(|(index, inherited)| stack[*index] == **inherited)
            .count();
        let Some(last_shared) = shared
            .checked_sub(1)
            .and_then(|skipped| outermost_first.nth(skipped))
        else {
            return whole;
        };
        // The others have returned, so a later call of one is the child's own.
        self.frames.truncate(shared);
        match outermost_first.next() {
            Some(_) if in_python => TrimmedStack {
                frames: &stack[..last_shared],
                begins_in_parent: false,
            },
            // A native frame is a place in its function, so the first that differs is still an
            // inherited call.
            Some(first_changed) => TrimmedStack {
                frames: &stack[..=first_changed],
                begins_in_parent: true,
            },
            None => TrimmedStack {
                frames: &stack[..=last_shared],
                begins_in_parent: true,
            },
        }
    }
}
