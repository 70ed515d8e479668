//! What the records say of MPI. Ranks are always those of `MPI_COMM_WORLD`.

use serde::{Deserialize, Serialize};

use crate::time::Ticks;

/// Identifies a communicator. All of its ranks have the same id for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommunicatorId(pub u64);

impl CommunicatorId {
    pub const WORLD: Self = Self(0);
    pub const SELF: Self = Self(1);
}

impl std::fmt::Display for CommunicatorId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Self::WORLD => formatter.write_str("MPI_COMM_WORLD"),
            Self::SELF => formatter.write_str("MPI_COMM_SELF"),
            Self(id) => write!(formatter, "comm-{id:016x}"),
        }
    }
}

/// Some of a communicator's members: `count` ranks from `first`, in steps of `stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub first: u32,
    pub stride: i32,
    pub count: u32,
}

impl Members {
    /// Splits a list of ranks into runs with a constant stride.
    pub fn runs_of(mut ranks: &[u32]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let step = |pair: &[u32]| pair[1].wrapping_sub(pair[0]) as i32;
            let first = *ranks.first()?;
            let stride = ranks.get(..2).map_or(0, step);
            let count = 1 + ranks
                .windows(2)
                .take_while(|pair| step(pair) == stride)
                .count();
            ranks = &ranks[count..];
            Some(Self {
                first,
                stride,
                count: count as u32,
            })
        })
    }

    pub fn ranks(self) -> impl Iterator<Item = u32> {
        (0..self.count).map(move |index| {
            self.first
                .wrapping_add(index.wrapping_mul(self.stride as u32))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Operation {
    Send,
    Receive,
    Barrier,
    Broadcast,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Alltoallw,
    Allreduce,
    Reduce,
    ReduceScatter,
    Scan,
    Exscan,
    ReduceScatterBlock,
    /// Makes a communicator.
    Create,
    /// Frees a communicator.
    Free,
}

impl Operation {
    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Receive)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Barrier => "barrier",
            Self::Broadcast => "bcast",
            Self::Gather => "gather",
            Self::Gatherv => "gatherv",
            Self::Scatter => "scatter",
            Self::Scatterv => "scatterv",
            Self::Allgather => "allgather",
            Self::Allgatherv => "allgatherv",
            Self::Alltoall => "alltoall",
            Self::Alltoallv => "alltoallv",
            Self::Alltoallw => "alltoallw",
            Self::Allreduce => "allreduce",
            Self::Reduce => "reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::Scan => "scan",
            Self::Exscan => "exscan",
            Self::ReduceScatterBlock => "reduce_scatter_block",
            Self::Create => "create",
            Self::Free => "free",
        }
    }
}

/// One rank's part in a message or a collective. It is written in the call that completes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub operation: Operation,
    pub communicator: CommunicatorId,
    /// The other end, or a collective's root.
    pub peer: Option<u32>,
    pub tag: Option<i32>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The thread and the time of the call that started the transfer, if that was an earlier one.
    pub posted: Option<(u32, Ticks)>,
    pub cancelled: bool,
}

impl Transfer {
    pub fn new(operation: Operation, communicator: CommunicatorId) -> Self {
        Self {
            operation,
            communicator,
            peer: None,
            tag: None,
            sent_bytes: 0,
            received_bytes: 0,
            posted: None,
            cancelled: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_survive_as_runs() {
        let ranks = [0, 1, 2, 3, 8, 6, 4, 9];
        assert_eq!(Members::runs_of(&ranks).count(), 3);
        assert_eq!(
            Members::runs_of(&ranks)
                .flat_map(Members::ranks)
                .collect::<Vec<_>>(),
            ranks
        );
    }
}
