//! Ties: moments on one host that must come before moments on another. No rank leaves a
//! synchronising collective before the last has entered it, and no message arrives before it is
//! sent.

use lanescope_model::{Batch, Collective, Operation, Process, ProcessId, shared_hash};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Result, Trace};

/// The most ties that are kept over all processes. More would not make a fit better.
const MAX_TIES: usize = 1 << 21;
const MIN_TIES_EACH: usize = 256;
const MAX_ROUTES: usize = 1 << 18;

/// One process's side of a tie. The sides of a tie have the same series and number.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Side {
    pub series: u64,
    pub number: u64,
    /// A side that has no start has the least time here, and one that has no end the greatest
    /// below.
    pub start_ns: i64,
    pub end_ns: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Ties {
    most_each: usize,
    pub by_process: Vec<(ProcessId, Vec<Side>)>,
}

#[derive(Default)]
struct Route {
    count: u64,
    last_ns: Option<i64>,
    /// Its messages ended in another order than they began, so their numbers are not known.
    is_shuffled: bool,
}

#[derive(Default)]
struct InProcess {
    sides: Vec<Side>,
    /// Only one tie in two to the power of this is kept. All ranks choose the same ones.
    thinning: u32,
    routes: FxHashMap<u64, Route>,
    mpi_rank: Option<u32>,
    /// Messages have no numbers of their own, so they count only where none can be missing.
    has_gaps: bool,
}

fn synchronises(collective: &Collective) -> bool {
    use Operation::*;
    let has_data = collective.bytes.is_some_and(|bytes| bytes > 0);
    collective.operation == Barrier
        || has_data
            && matches!(
                collective.operation,
                Allreduce | Allgather | Alltoall | ReduceScatterBlock
            )
}

impl Side {
    fn survives(&self, thinning: u32) -> bool {
        thinning == 0 || shared_hash((self.series, self.number)).trailing_zeros() >= thinning
    }
}

impl Ties {
    /// Makes room for some of the processes of a trace that has this many.
    pub fn new(processes: usize) -> Self {
        Self {
            most_each: (MAX_TIES / processes.max(1)).max(MIN_TIES_EACH),
            by_process: Vec::new(),
        }
    }

    fn push(&self, state: &mut InProcess, side: Side) {
        state
            .sides
            .extend(side.survives(state.thinning).then_some(side));
        if state.sides.len() > self.most_each {
            state.thinning += 1;
            state.sides.retain(|side| side.survives(state.thinning));
        }
    }

    pub(super) fn add_process(&mut self, trace: &Trace, process: &Process) -> Result<()> {
        let mut state = InProcess::default();
        let mut batches = trace.batches_of(process.id);
        while let Some(batch) = batches.advance()? {
            self.add_batch(&mut state, batch);
        }
        self.end_process(state, process);
        Ok(())
    }

    fn add_batch(&self, state: &mut InProcess, batch: &Batch) {
        for collective in batch.collectives.iter().filter(|row| synchronises(row)) {
            if let Some((number, (start_ns, end_ns))) =
                collective.sequence.zip(collective.active_ns())
            {
                self.push(
                    state,
                    Side {
                        series: shared_hash(&collective.communicator),
                        number,
                        start_ns,
                        end_ns,
                    },
                );
            }
        }
        state.mpi_rank = state.mpi_rank.or(batch
            .communicators
            .first()
            .map(|communicator| communicator.rank));
        state.has_gaps |= !batch.pauses.is_empty() || !batch.losses.is_empty();
        for message in batch
            .messages
            .iter()
            .filter(|message| !message.operation.is_collective() && !message.cancelled)
        {
            let Some((own, peer)) = state
                .mpi_rank
                .zip(message.peer)
                .filter(|(own, peer)| own != peer)
            else {
                continue;
            };
            let (ends, time_ns, start_ns, end_ns) = match message.operation {
                Operation::Send => ((own, peer), message.start_ns, message.start_ns, i64::MAX),
                _ => ((peer, own), message.end_ns, i64::MIN, message.end_ns),
            };
            let series = shared_hash((&message.communicator, message.tag, ends));
            if state.routes.len() < MAX_ROUTES || state.routes.contains_key(&series) {
                let route = state.routes.entry(series).or_default();
                route.is_shuffled |= route.last_ns.replace(time_ns) > Some(time_ns);
                route.count += 1;
                let number = route.count;
                self.push(
                    state,
                    Side {
                        series,
                        number,
                        start_ns,
                        end_ns,
                    },
                );
            }
        }
    }

    fn end_process(&mut self, mut state: InProcess, process: &Process) {
        let is_whole = !state.has_gaps && process.kept_from_ns.is_none();
        state.sides.retain(|side| {
            state
                .routes
                .get(&side.series)
                .is_none_or(|route| is_whole && !route.is_shuffled)
        });
        state.sides.shrink_to_fit();
        self.by_process.push((process.id, state.sides));
    }
}
