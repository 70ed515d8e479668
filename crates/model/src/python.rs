//! Rows that only a Python program has: the lines that its threads were on, its asyncio tasks, and
//! the exception that ended it.

pub use lanescope_format::record::python::TaskNumber;
use serde::{Deserialize, Serialize};

use crate::SiteRef;

/// Where a running Python thread was at one moment. A thread has about 100 of these for each second
/// that it runs, in order of time, and none while it waits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LineSample {
    pub tid: u32,
    pub time_ns: i64,
    /// Gives the function, file and line of the innermost frame of the user's.
    pub location: SiteRef,
}

/// The life of an asyncio task. Its row comes after those of its suspensions. Whenever the task is
/// not suspended it runs on its thread, and its calls are the spans that have its number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub task: TaskNumber,
    /// The thread of its event loop.
    pub tid: u32,
    /// The coroutine function that the task runs.
    pub function: SiteRef,
    /// The task that was running when this one was created.
    pub parent: Option<TaskNumber>,
    /// When it was created, or else when it was first seen to run.
    pub start_ns: i64,
    pub end_ns: i64,
    /// The task was not seen to end.
    pub unfinished: bool,
}

/// A stretch in which a task did not run. Until `ready_ns` it waited for what it awaited, and from
/// then on for its event loop. A task's suspensions come in order of time.
///
/// The time from a task's creation to its first turn is a suspension too, which awaits nothing and
/// is ready from its start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspension {
    pub task: TaskNumber,
    pub tid: u32,
    pub start_ns: i64,
    pub end_ns: i64,
    /// Gives the function, file and line of the innermost `await` of the user's. It is unknown if
    /// the task was in no function of the user's.
    pub location: SiteRef,
    /// The coroutine function that this `await` called, such as `sleep`, or with no `location` the
    /// innermost one. It is unknown where the user's code awaited a future or a task directly.
    pub awaited: SiteRef,
    /// When the task could have gone on, which is within the suspension. For the network this is
    /// when the loop found the data, which may have come at any time since it last polled.
    pub ready_ns: Option<i64>,
    /// Who made the task ready. It is `None` for a callback of the loop, as for the network.
    pub waker: Option<Waker>,
    /// The task was not seen to go on, and the row ends with its process.
    pub unfinished: bool,
}

/// What ended a task's wait, within the task's own process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Waker {
    /// Another task ended, or completed or cancelled the future that was awaited.
    Task(TaskNumber),
    /// The thread with this tid handed a result to the loop, as a worker of an executor does.
    Thread(u32),
    /// The delay of an `asyncio.sleep` ran out.
    Timer,
}

impl Waker {
    pub fn name(self) -> &'static str {
        match self {
            Self::Task(_) => "task",
            Self::Thread(_) => "thread",
            Self::Timer => "timer",
        }
    }

    pub fn task(self) -> Option<TaskNumber> {
        match self {
            Self::Task(task) => Some(task),
            Self::Thread(_) | Self::Timer => None,
        }
    }

    pub fn tid(self) -> Option<u32> {
        match self {
            Self::Thread(tid) => Some(tid),
            Self::Task(_) | Self::Timer => None,
        }
    }
}

/// The exception that nothing caught, and so ended its process. `SystemExit` is not one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exception {
    pub tid: u32,
    /// When it had left the outermost frame.
    pub time_ns: i64,
    /// The name of its class.
    pub name: String,
    /// The start of the message of an out-of-memory error. It is empty for any other exception,
    /// whose message may quote the program's data.
    pub message: String,
    /// Gives the function, file and line of the traceback's innermost frame of the user's, or else
    /// of its innermost frame.
    pub location: SiteRef,
}
