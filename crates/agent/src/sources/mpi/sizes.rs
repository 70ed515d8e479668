//! How many bytes a rank puts into a collective, and how many it gets out. An argument is read only
//! on the ranks where the standard gives it a meaning: elsewhere it may be anything.

use lanescope_format::record::mpi::Operation;

use super::call::Call;
use super::communicators::Communicator;
use super::functions::Parameter::{self, *};

/// The parameters that give the count, the counts, the type and the types of one direction.
type Side = [Parameter; 4];
pub const OUT: Side = [sendcount, sendcounts, sendtype, sendtypes];
const IN: Side = [recvcount, recvcounts, recvtype, recvtypes];

impl Call<'_> {
    /// Returns the bytes that go to or come from one peer.
    pub fn block(&self, [one_count, counts, one_type, types]: Side, peer: usize) -> u64 {
        let family = self.library.family;
        // SAFETY: the call has succeeded, so its arrays have an entry for each peer.
        let (items, datatype) = unsafe {
            let items = match (self.get(counts), self.is_large) {
                (Some(counts), true) => *(counts as *const i64).add(peer),
                (Some(counts), false) => (*(counts as *const i32).add(peer)).into(),
                (None, true) => self.get(one_count).unwrap_or(0) as i64,
                (None, false) => self.int(one_count).unwrap_or(0).into(),
            };
            (
                items,
                self.get(types)
                    .map(|types| family.handle_at(types, peer))
                    .or(self.handle(one_type)),
            )
        };
        datatype.map_or(0, |datatype| {
            self.library.bytes(items.max(0) as u64, datatype)
        })
    }

    fn blocks(&self, side: Side, peers: usize) -> u64 {
        match self.get(side[1]) {
            Some(_) => (0..peers).fold(0, |sum, peer| sum.saturating_add(self.block(side, peer))),
            None => self.block(side, 0).saturating_mul(peers as u64),
        }
    }

    /// Returns the bytes that this rank sends, and the bytes that it receives.
    pub fn collective_bytes(
        &self,
        operation: Operation,
        communicator: &Communicator,
    ) -> (u64, u64) {
        use Operation::*;
        let family = self.library.family;
        let rank = communicator.rank;
        // A call with no root makes every rank both. On an intercommunicator the root is no leaf.
        let (is_root, is_leaf) = match (self.int(root), &communicator.remote) {
            (None, _) => (true, true),
            (Some(given), None) => (given as usize == rank, true),
            (Some(given), Some(_)) => (given == family.root(), given >= 0),
        };
        let is_in_place = |buffer| self.get(buffer) == Some(family.in_place());
        let all = |side| {
            if is_root {
                self.blocks(side, communicator.peers().len())
            } else {
                0
            }
        };
        let own = |buffer, side, other| match is_leaf {
            true if is_in_place(buffer) => self.block(other, rank),
            true => self.block(side, 0),
            false => 0,
        };
        let one_if = |takes_part| if takes_part { self.block(OUT, 0) } else { 0 };
        match operation {
            Broadcast => (one_if(is_root), one_if(is_leaf && !is_root)),
            Reduce | Allreduce | Scan => (one_if(is_leaf), one_if(is_root)),
            Exscan => (one_if(true), one_if(rank > 0)),
            Gather | Gatherv | Allgather | Allgatherv => (own(sendbuf, OUT, IN), all(IN)),
            Scatter | Scatterv => (all(OUT), own(recvbuf, IN, OUT)),
            Alltoall | Alltoallv | Alltoallw => {
                (all(if is_in_place(sendbuf) { IN } else { OUT }), all(IN))
            }
            ReduceScatter | ReduceScatterBlock => (
                self.blocks(IN, communicator.local.len()),
                self.block(IN, rank),
            ),
            Send | Receive | Barrier | Create | Free => (0, 0),
        }
    }
}
