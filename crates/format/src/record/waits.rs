//! What records say of a thread that was not running.

use serde::{Deserialize, Serialize};

use super::{SiteId, Text};
use crate::time::Ticks;

/// What a thread waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum WaitKind {
    /// Another thread held Python's global interpreter lock.
    Gil,
    /// The thread was ready to run, but all its cores were taken or its cgroup was throttled.
    Core,
    /// The thread waited for time to pass, or for a signal.
    Sleep,
    /// The thread was in a call on a file, a folder or a terminal.
    File,
    /// The thread waited on a socket, or for a name to be resolved.
    Network,
    /// The thread waited for a lock that its holder had taken and then released.
    Lock,
    /// The thread waited for another of its process to post, signal, write or end.
    Thread,
    /// The thread waited for another process to post, write, read or end.
    Process,
}

impl WaitKind {
    pub const ALL: [Self; 8] = [
        Self::Gil,
        Self::Core,
        Self::Sleep,
        Self::File,
        Self::Network,
        Self::Lock,
        Self::Thread,
        Self::Process,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gil => "gil",
            Self::Core => "core",
            Self::Sleep => "sleep",
            Self::File => "file",
            Self::Network => "network",
            Self::Lock => "lock",
            Self::Thread => "thread",
            Self::Process => "process",
        }
    }
}

/// A thread of the recording process's host, as the kernel numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostThread {
    pub pid: u32,
    pub tid: u32,
}

/// A call in which a thread waited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait<'a> {
    pub kind: WaitKind,
    /// The name of the C library's function.
    #[serde(borrow)]
    pub call: Text<'a>,
    pub start: Ticks,
    /// How long the wait lasted, or has lasted so far.
    pub ticks: u64,
    /// The wait stands for many short calls up to its end, and `ticks` is their total.
    pub is_estimate: bool,
    /// The user's line that made the call.
    pub line: Option<SiteId>,
    /// The thread that held the lock, or that ended the wait.
    pub holder: Option<HostThread>,
    /// The user's line at which the holder gave up the GIL.
    pub holder_line: Option<SiteId>,
    pub bytes: Option<u64>,
    /// The file's path or the peer's address. It is empty if that is not known.
    pub target: Text<'a>,
}

/// What the scheduler did with a thread in one period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheduling {
    pub tid: u32,
    pub start: Ticks,
    pub end: Ticks,
    /// How long the thread was on a core.
    pub running_ns: u64,
    /// How long the thread was ready to run and had no core.
    pub ready_ns: u64,
}
