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

    /// What the tables call one of its communicators.
    pub fn name_of(self, communicator: CommunicatorId) -> String {
        match self {
            Self::Mpi => communicator.to_string(),
            _ => format!("{}-{:012x}", self.name(), communicator.0 >> 16),
        }
    }
}

/// One rank's part in a collective. It is written before the call, so it is there if that never returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    pub library: Library,
    pub operation: Operation,
    pub communicator: CommunicatorId,
    /// The same on all ranks, and rising: 0 makes the communicator. A send or a receive has none.
    pub sequence: Option<u64>,
    /// Its own rank in the communicator, and how many that has.
    pub member: Option<(u32, u32)>,
    /// The root or the other end, by its rank in the communicator.
    pub peer: Option<u32>,
    /// Known at the entry, or else at the end.
    pub bytes: Option<u64>,
    pub origin: Option<SiteId>,
}

/// One rank of one communicator. A thread that drives several GPUs is several members of the same communicator.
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
    /// It goes on by itself, in the device ops that the call launched. So do the thread's `Grouped` ones.
    Started,
    /// It starts when its group ends.
    Grouped,
}
