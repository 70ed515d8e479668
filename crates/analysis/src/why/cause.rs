//! The causes of idle time, and what to do about each.

use serde::{Deserialize, Serialize, Serializer};

/// A reason for which a device was idle. docs/why.md gives the rule for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Cause {
    DataLoading,
    HostBusy,
    BlockingSync,
    LaunchBound,
    Allocation,
    Compilation,
    GarbageCollection,
    WaitingForStream,
    WaitingForRank,
    /// The thread waits for another thread or process. Only a process with no device has this
    /// cause.
    Waiting,
    StartUp,
    Paused,
    Unknown,
}

impl Cause {
    /// Returns the name that users see, in text and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::DataLoading => "data loading",
            Self::HostBusy => "host busy",
            Self::BlockingSync => "blocking sync",
            Self::LaunchBound => "launch bound",
            Self::Allocation => "allocation",
            Self::Compilation => "compilation",
            Self::GarbageCollection => "garbage collection",
            Self::WaitingForStream => "waiting for stream",
            Self::WaitingForRank => "waiting for rank",
            Self::Waiting => "waiting",
            Self::StartUp => "start-up",
            Self::Paused => "paused",
            Self::Unknown => "unknown",
        }
    }

    /// Whether the cause belongs to the program's steady work, so that a longer job has more of it.
    pub fn is_steady(self) -> bool {
        !matches!(self, Self::StartUp | Self::Paused)
    }

    #[rustfmt::skip]
    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::DataLoading => "Load in more worker processes (num_workers), or prepare the samples ahead of time.",
            Self::HostBusy => "Speed up this code or what it waits for, or let it run beside other work.",
            Self::BlockingSync => "Keep values on the device and read them less often, and copy with non_blocking=True.",
            Self::LaunchBound => "Launch fewer, larger kernels: batch or fuse them, or replay them as a graph.",
            Self::Allocation => "Allocate once and reuse the memory, and do not empty the allocator's cache in the loop.",
            Self::Compilation => "Compile and load kernels once, before the loop; keep shapes fixed, or mark them dynamic.",
            Self::GarbageCollection => "Call gc.freeze() after set-up, or raise gc.set_threshold(), so that less is walked.",
            Self::WaitingForStream => "Check which events this stream waits for, and queue independent work beside it.",
            Self::WaitingForRank => "Even out the work between the ranks, or overlap the collective with compute.",
            Self::Waiting => "The time goes to the thread, process or socket that this code waits for.",
            Self::StartUp => "This is paid once, so it matters only in short jobs.",
            Self::Paused => "Nothing was recorded in this time.",
            Self::Unknown => "Either the host's code is not in the trace, or something outside it held a queued op back.",
        }
    }

    /// Writes the cause as users see it in JSON.
    pub(super) fn serialize_name<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
