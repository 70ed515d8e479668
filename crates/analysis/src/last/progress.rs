//! Tracks how far one process has come on each of its communicators.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanescope_model::{Batch, Collective, Communicator, Library, Operation, Pause, SiteRef};

use super::CollectiveCall;

const MAX_COMMUNICATORS: usize = 4096;
const MIN_COMMUNICATORS: usize = 16;

/// How far the process has come on one communicator.
pub struct Reached {
    /// The collective with the highest sequence number.
    pub latest: Collective,
    /// The earliest collective that never finished, unless the process has gone on since.
    pub first_unfinished: Option<Collective>,
    /// The start of the first pause that ended after `latest` began.
    pub next_pause_ns: Option<i64>,
}

#[derive(Default)]
pub struct Progress {
    pub by_communicator: BTreeMap<Arc<str>, Reached>,
    /// Whether some communicators were left out of `by_communicator`, to save memory.
    pub has_dropped: bool,
    pub first_pause_ns: Option<i64>,
    pauses: Vec<Pause>,
}

pub fn call(collective: &Collective) -> CollectiveCall {
    CollectiveCall {
        library: collective.library.name(),
        kind: collective.operation.name(),
        communicator: collective.communicator.to_string(),
        sequence: collective.sequence,
        bytes: collective.bytes,
        start_ns: collective.start_ns,
    }
}

/// Returns a collective that stands for the creation of an MPI communicator. It shows that the
/// process is a member, even before the process has used it.
fn creation(communicator: &Communicator, time_ns: i64) -> Collective {
    let member = communicator
        .members
        .iter()
        .position(|rank| *rank == communicator.rank);
    Collective {
        tid: 0,
        library: Library::Mpi,
        operation: Operation::Create,
        communicator: communicator.name.clone(),
        sequence: Some(0),
        member: member.map(|member| (member as u32, communicator.members.len() as u32)),
        peer: None,
        bytes: None,
        location: SiteRef::UNKNOWN,
        start_ns: time_ns,
        end_ns: time_ns,
        blocking: true,
        on_device: None,
        unfinished: false,
    }
}

impl Progress {
    /// Takes a batch. If there are very many communicators, only those used last are kept.
    pub fn add(&mut self, batch: &Batch) {
        self.add_all(batch);
        if self.by_communicator.len() > MAX_COMMUNICATORS {
            self.keep_latest(MAX_COMMUNICATORS / 2);
        }
    }

    /// Takes a batch, and keeps every communicator.
    pub fn add_all(&mut self, batch: &Batch) {
        let now_ns = batch.collectives.first().map_or(0, |row| row.start_ns);
        let made: Vec<_> = batch
            .communicators
            .iter()
            .map(|communicator| creation(communicator, now_ns))
            .collect();
        let matters =
            |row: &&Collective| row.member.is_none_or(|(_, size)| size > 1) || row.unfinished;
        for row in made.iter().chain(&batch.collectives).filter(matters) {
            if !self.by_communicator.contains_key(&row.communicator) {
                self.by_communicator.insert(
                    row.communicator.clone(),
                    Reached {
                        latest: row.clone(),
                        first_unfinished: None,
                        next_pause_ns: None,
                    },
                );
            }
            let Some(reached) = self.by_communicator.get_mut(&row.communicator) else {
                continue;
            };
            if row.sequence > reached.latest.sequence {
                reached.latest = row.clone();
            }
            // A program may go on after a failure.
            reached.first_unfinished.take_if(|failed| {
                row.active_ns()
                    .is_some_and(|(start_ns, _)| start_ns > failed.end_ns)
            });
            if row.unfinished
                && reached
                    .first_unfinished
                    .as_ref()
                    .is_none_or(|first| row.start_ns < first.start_ns)
            {
                reached.first_unfinished = Some(row.clone());
            }
        }
        self.pauses.extend(&batch.pauses);
    }

    /// Ends the process, and keeps about `count` communicators.
    pub fn finish(&mut self, count: usize) {
        self.keep_latest(count);
        let pauses = std::mem::take(&mut self.pauses);
        self.first_pause_ns = pauses.first().map(|pause| pause.start_ns);
        for reached in self.by_communicator.values_mut() {
            let next = pauses.partition_point(|pause| pause.end_ns <= reached.latest.start_ns);
            reached.next_pause_ns = pauses.get(next).map(|pause| pause.start_ns);
        }
    }

    /// Keeps the `count` communicators that were used last, and all that have an unfinished
    /// collective.
    fn keep_latest(&mut self, count: usize) {
        let mut starts: Vec<_> = self
            .by_communicator
            .values()
            .map(|reached| reached.latest.start_ns)
            .collect();
        if let Some(surplus @ 1..) = starts.len().checked_sub(count.max(MIN_COMMUNICATORS)) {
            self.has_dropped = true;
            let from_ns = *starts.select_nth_unstable(surplus).1;
            self.by_communicator.retain(|_, reached| {
                reached.latest.start_ns >= from_ns || reached.first_unfinished.is_some()
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_communicator.is_empty()
    }

    pub fn unfinished(&self) -> Vec<CollectiveCall> {
        self.by_communicator
            .values()
            .filter_map(|reached| reached.first_unfinished.as_ref())
            .map(call)
            .collect()
    }
}
