//! The tasks that take turns on one thread of a Python program: greenlets, tasks of an event loop,
//! and generators. Regions that overlap in time are nested only if their tasks are.

use serde::{Deserialize, Serialize};

use super::Text;

/// The address of a greenlet, or of the frame of a generator or of a task's outermost coroutine. It
/// tells the task from all others that are alive. The lowest two bits, which no such address has,
/// hold its [`TaskKind`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u64);

impl TaskId {
    /// The thread's own stack, which is also its main greenlet.
    pub const THREAD: Self = Self(0);

    pub fn of_frame(address: usize, kind: TaskKind) -> Self {
        Self(address as u64 | kind as u64)
    }

    pub fn is(self, kind: TaskKind) -> bool {
        self.0 & 0b11 == kind as u64
    }
}

/// What a task is, if it is not a thread or a greenlet.
#[derive(Clone, Copy)]
pub enum TaskKind {
    /// It cannot await, and so yields only to the code that iterates over it.
    Generator = 1,
    AsyncGenerator = 2,
    /// An event loop's task.
    Coroutine = 3,
}

/// The tasks that are on a thread's stack at one moment. All its others are suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningTasks<'a> {
    pub greenlet: TaskId,
    /// The tasks within the greenlet, innermost first, each as eight little-endian bytes.
    #[serde(borrow)]
    pub within: Text<'a>,
}

impl RunningTasks<'_> {
    /// The agent lists only the innermost tasks, so that a record always fits a chunk.
    pub const MAX_WITHIN: usize = 256;

    pub fn innermost_first(self) -> impl Iterator<Item = TaskId> {
        let within = self.within.0.as_chunks().0.iter().take(Self::MAX_WITHIN);
        within
            .map(|bytes| TaskId(u64::from_le_bytes(*bytes)))
            .chain([self.greenlet])
    }

    pub fn innermost(self) -> TaskId {
        self.innermost_first().next().unwrap_or(self.greenlet)
    }
}
