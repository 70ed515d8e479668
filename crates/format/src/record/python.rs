//! What records say of a Python program's lines and asyncio tasks.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::SiteId;
use crate::time::Ticks;

/// A Python call that takes this long or longer has the user's line that made it.
pub const LONG_CALL_NS: i64 = 10_000;

/// Numbers an asyncio task within its process, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskNumber(pub NonZeroU32);

impl TaskNumber {
    pub fn new(number: u32) -> Option<Self> {
        NonZeroU32::new(number).map(Self)
    }

    pub fn get(self) -> u32 {
        self.0.get()
    }
}

/// The start or the end of a turn, which is a stretch in which an asyncio task runs on the thread.
/// Turns nest where a task starts another eagerly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Turn {
    /// The task has its first turn, or the first that was recorded.
    First {
        task: TaskNumber,
        function: Option<SiteId>,
        parent: Option<TaskNumber>,
        created: Option<Ticks>,
    },
    /// The task has a further turn.
    Resumed {
        task: TaskNumber,
        ready: Option<Readiness>,
    },
    /// The innermost turn ends at an `await`.
    Suspended(Await),
    /// The innermost turn ends, and it is not known that its task now waits. Either recording is
    /// paused, or the task goes on in an outer coroutine, as when it is cancelled.
    Interrupted,
    /// The innermost turn ends, and so does its task.
    Finished,
}

/// The `await` at which a task is suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Await {
    /// The line of the innermost `await` of the user's.
    pub location: Option<SiteId>,
    /// The coroutine function that this line awaits, or with no such line the innermost one.
    pub awaited: Option<SiteId>,
    /// The delay, if the innermost coroutine is `asyncio.sleep`.
    pub delay_ns: Option<u64>,
}

/// When, and thanks to whom, the future that a task awaited could be completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Readiness {
    pub time: Ticks,
    pub cause: Cause,
}

/// Who completed a future.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// A callback of the event loop did so of its own accord, as for a timer or a socket.
    Loop,
    Task(TaskNumber),
    /// The thread with this tid asked the loop to.
    Thread(u32),
}
