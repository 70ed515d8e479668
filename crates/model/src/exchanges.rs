//! The rows for what a process exchanges with other ranks and with files.

use std::sync::Arc;

pub use lanescope_format::record::files::Request as FileRequest;
pub use lanescope_format::record::mpi::Operation;
use serde::{Deserialize, Serialize};

/// One process's view of an MPI communicator. It comes before the process's last batch ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Communicator {
    /// The name is the same on all its ranks, and unique among a job's communicators but for
    /// `MPI_COMM_SELF`.
    pub name: Arc<str>,
    /// The process's own rank in `MPI_COMM_WORLD`.
    pub rank: u32,
    /// Their ranks in `MPI_COMM_WORLD`, in the communicator's order. An intercommunicator has both
    /// groups, sorted.
    pub members: Vec<u32>,
}

/// One rank's part in a message or a collective. Its times lie within the calls that started and
/// completed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The thread that started it.
    pub tid: u32,
    pub operation: Operation,
    pub communicator: Arc<str>,
    /// The other end, or a collective's root, by its rank in `MPI_COMM_WORLD`.
    pub peer: Option<u32>,
    pub tag: Option<i32>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub start_ns: i64,
    pub end_ns: i64,
    /// It is `None` if the call that started the message also completed it.
    pub wait: Option<Wait>,
    pub cancelled: bool,
}

/// The call that completed a non-blocking operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub tid: u32,
    pub start_ns: i64,
}

impl Message {
    /// Returns the time from which its thread could do nothing else.
    pub fn blocked_from_ns(&self) -> i64 {
        self.wait.map_or(self.start_ns, |wait| wait.start_ns)
    }
}

/// A POSIX I/O call. Its times lie within those of its span.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileOp {
    pub tid: u32,
    pub request: FileRequest,
    pub path: Arc<str>,
    /// It is `None` for an open that failed.
    pub descriptor: Option<u32>,
    pub start_ns: i64,
    pub end_ns: i64,
    /// The bytes that were moved, or the offset that a seek reached; or else the `errno`.
    pub result: Result<u64, u32>,
}

impl FileOp {
    pub fn bytes(&self) -> Option<u64> {
        self.result.ok().filter(|_| {
            matches!(
                self.request,
                FileRequest::Read { .. } | FileRequest::Write { .. }
            )
        })
    }

    pub fn offset(&self) -> Option<i64> {
        match self.request {
            FileRequest::Read { offset, .. } | FileRequest::Write { offset, .. } => offset,
            FileRequest::Seek { .. } => self.result.ok().map(|offset| offset as i64),
            _ => None,
        }
    }
}
