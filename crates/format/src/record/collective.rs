//! What the records say of a collective, in the same terms for MPI, NCCL and gloo.

use serde::{Deserialize, Serialize};

use crate::record::SiteId;
use crate::record::mpi::{CommunicatorId, Operation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Library {
    Mpi,
    Nccl,
    Gloo,
}

impl Library {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mpi => "mpi",
            Self::Nccl => "nccl",
            Self::Gloo => "gloo",
        }
    }

    /// Whether its calls only queue a collective on a device, which then waits for the other ranks.
    pub fn runs_on_devices(self) -> bool {
        self == Self::Nccl
    }

    /// The name that the tables give one of this library's communicators.
    pub fn name_of(self, communicator: CommunicatorId) -> String {
        match self {
            Self::Mpi => communicator.to_string(),
            _ => format!("{}-{:012x}", self.name(), communicator.0 >> 16),
        }
    }
}

/// One rank's part in a collective. It is written before the call, so it is there if that never
/// returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    pub library: Library,
    pub operation: Operation,
    pub communicator: CommunicatorId,
    /// Counts the communicator's collectives, alike on all ranks. Number 0 makes the communicator,
    /// and a send or a receive has none.
    pub sequence: Option<u64>,
    /// The caller's rank in the communicator, and the communicator's size.
    pub member: Option<(u32, u32)>,
    /// The rank in the communicator of the root, or of the other end.
    pub peer: Option<u32>,
    /// The size of the data, if that is known at the entry. Otherwise it comes with the end.
    pub bytes: Option<u64>,
    /// The user's line behind the call.
    pub origin: Option<SiteId>,
}

/// One rank of one communicator. A thread that drives several GPUs is several members of the same
/// communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub communicator: CommunicatorId,
    pub rank: Option<u32>,
}

impl Member {
    pub fn of(collective: &Collective) -> Self {
        Self {
            communicator: collective.communicator,
            rank: collective.member.map(|(rank, _)| rank),
        }
    }
}

/// How the call of a thread's collective returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Failed,
    /// The collective goes on in the device ops that the call launched, as do the thread's
    /// `Grouped` ones.
    Started,
    /// The collective starts when its group of calls ends.
    Grouped,
}
