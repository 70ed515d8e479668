//! The rows that say what had to end before what could go on.
//!
//! The order within a thread or a stream, and the step from a launch to its op, follow from other
//! tables, and have no edges.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::ProcessId;

/// A dependency: the work that `from` had been given by `from_ns` had to end before `to` could go
/// on after `to_ns`.
///
/// Both times are the host's, and `from_ns` is never the later one. The work of a stream is its ops
/// that were launched by then, however much later they ran. An edge belongs to the process of `to`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edge {
    pub kind: EdgeKind,
    pub from: Party,
    pub from_ns: i64,
    pub to: Party,
    pub to_ns: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EdgeKind {
    /// A stream was told at `to_ns` to wait for an event, which was recorded at `from_ns`.
    Stream,
    /// A thread waited for a device in a call that returned at `to_ns`. For an event, `from_ns` is
    /// the time of its record. For a stream or a device it is the start of the call.
    Sync,
    /// A thread was blocked on a full launch queue from `from_ns` to `to_ns`. It waited only for
    /// room, and not for all the work in the queue.
    Queue,
    /// One thread let another go on, by releasing a lock, sending to it, or ending.
    HandOff,
}

impl EdgeKind {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Stream, Self::Sync, Self::Queue, Self::HandOff]
            .into_iter()
            .find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Stream => "stream",
            Self::Sync => "sync",
            Self::Queue => "queue",
            Self::HandOff => "hand-off",
        }
    }
}

/// One end of an edge. Devices and streams have the labels and numbers that their ops have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Party {
    Thread {
        process: ProcessId,
        tid: u32,
    },
    Stream {
        device: Arc<str>,
        stream: u64,
    },
    /// All streams of a device. It has no label where the trace does not say which device it was.
    Device(#[serde(with = "label")] Option<Arc<str>>),
}

/// Writes a missing label as an empty one, since exports leave out every field that is null.
mod label {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(label: &Option<Arc<str>>, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(label.as_deref().unwrap_or_default())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Arc<str>>, D::Error> {
        Ok(Some(Arc::<str>::deserialize(from)?).filter(|label| !label.is_empty()))
    }
}

impl Party {
    pub fn process(&self) -> Option<ProcessId> {
        match self {
            Self::Thread { process, .. } => Some(*process),
            _ => None,
        }
    }

    pub fn tid(&self) -> Option<u32> {
        match self {
            Self::Thread { tid, .. } => Some(*tid),
            _ => None,
        }
    }

    pub fn device(&self) -> Option<&Arc<str>> {
        match self {
            Self::Thread { .. } => None,
            Self::Stream { device, .. } => Some(device),
            Self::Device(device) => device.as_ref(),
        }
    }

    pub fn stream(&self) -> Option<u64> {
        match self {
            Self::Stream { stream, .. } => Some(*stream),
            _ => None,
        }
    }

    pub(crate) fn device_mut(&mut self) -> Option<&mut Arc<str>> {
        match self {
            Self::Thread { .. } => None,
            Self::Stream { device, .. } => Some(device),
            Self::Device(device) => device.as_mut(),
        }
    }
}

impl Edge {
    pub fn hand_off(from: Party, to: Party, time_ns: i64) -> Self {
        Self {
            kind: EdgeKind::HandOff,
            from,
            from_ns: time_ns,
            to,
            to_ns: time_ns,
        }
    }

    pub fn parties_mut(&mut self) -> [&mut Party; 2] {
        [&mut self.from, &mut self.to]
    }
}
