//! Finds the tasks that are running on the calling thread, from its frames alone. So it works alike
//! for asyncio, trio and any other event loop, and costs nothing until the program begins a region.

use lanescope_format::record::{RunningTasks, TaskId, TaskKind, Text};

use super::layout::{CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_ITERABLE_COROUTINE};
use super::stack::{self, CAN_AWAIT, OwnFrame};
use super::{INTERPRETER, Interpreter, calls, field, greenlets};

/// The owned form of [`RunningTasks`].
pub struct Running {
    greenlet: TaskId,
    within: Vec<u8>,
}

impl Running {
    /// Finds the calling thread's tasks, or returns `None` if no interpreter runs. This needs no
    /// GIL, but it allocates, so it is not for signal handlers.
    pub fn now() -> Option<Self> {
        let interpreter = INTERPRETER.get()?;
        let mut frames = stack::own_frames(interpreter).peekable();
        let mut within = Vec::new();
        while let Some(frame) = frames.next()
            && within.len() < RunningTasks::MAX_WITHIN * size_of::<u64>()
        {
            if is_task(interpreter, frame, frames.peek().copied()) {
                let kind = match frame.flags(interpreter) & CAN_AWAIT {
                    0 => TaskKind::Generator,
                    CO_ASYNC_GENERATOR => TaskKind::AsyncGenerator,
                    _ => TaskKind::Coroutine,
                };
                within.extend(TaskId::of_frame(frame.address.addr(), kind).0.to_le_bytes());
            }
        }
        Some(Self {
            greenlet: greenlets::current(),
            within,
        })
    }

    pub fn tasks(&self) -> RunningTasks<'_> {
        RunningTasks {
            greenlet: self.greenlet,
            within: Text(&self.within),
        }
    }
}

/// Whether the frame can be suspended while its caller goes on with other work.
///
/// An awaited coroutine cannot, since whatever awaits it is suspended too. A generator can, unless
/// it is the body of a context manager: a region that is open at its `yield` is meant to enclose
/// the `with` block.
fn is_task(interpreter: &Interpreter, frame: OwnFrame, caller: Option<OwnFrame>) -> bool {
    let own_flags = frame.flags(interpreter);
    if own_flags & (CO_COROUTINE | CO_ITERABLE_COROUTINE) != 0 {
        caller.is_none_or(|caller| caller.flags(interpreter) & CAN_AWAIT == 0)
    } else {
        own_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR) != 0
            && !caller.is_some_and(|caller| is_context_manager_method(interpreter, caller))
    }
}

fn is_context_manager_method(Interpreter { layout, .. }: &Interpreter, frame: OwnFrame) -> bool {
    // SAFETY: a frame of the calling thread keeps its code object alive, and that has a `str` for a
    // name.
    let name = unsafe { layout.text(field(frame.code, layout.code.name)) };
    ["__enter__", "__exit__", "__aenter__", "__aexit__"]
        .iter()
        .any(|method| name.ends_with(method.as_bytes()))
}

/// Whether the innermost recorded call is of a coroutine or a generator, whose span is only one
/// resumption.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn is_in_resumable_call() -> bool {
    INTERPRETER.get().is_some_and(|interpreter| {
        // SAFETY: the caller holds the GIL, and the frame has a code object.
        let is_recorded = |frame: &OwnFrame| !unsafe { calls::is_skipped(interpreter, frame.code) };
        let innermost = stack::own_frames(interpreter).find(is_recorded);
        innermost.is_some_and(|frame| frame.flags(interpreter) & (CO_GENERATOR | CAN_AWAIT) != 0)
    })
}
