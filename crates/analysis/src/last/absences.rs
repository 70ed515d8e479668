//! Finds the ranks that others are waiting for: those that have not entered a collective in which
//! another rank is held up.
//!
//! A hang spreads, since a rank that waits in one collective is absent from the next. So of all the
//! absent ranks, only those most likely to be the cause are named.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lanescope_model::{Collective, Process, ProcessId, RankSet};

use super::Absence;
use super::progress::{Progress, Reached, call};
use crate::why::Place;

/// A shorter wait is no hang. Ranks save their events at different moments, and in a healthy job
/// one is always a little behind.
const MIN_WAIT_NS: i64 = 500_000_000;

/// The last state of a process that has taken part in collectives, or is the main one of its rank.
pub struct RankState {
    pub process: Process,
    pub progress: Progress,
    pub place: Option<Place>,
}

type ByRank<'a> = BTreeMap<u32, &'a RankState>;

/// The ranks that are held up in one collective, each with its call.
type Waiters<'a> = BTreeMap<u32, &'a Collective>;

impl RankState {
    /// Returns the process's rank. Where no variable gave it one, that is its place in its largest
    /// communicator.
    fn rank(&self) -> Option<u32> {
        let members = self
            .progress
            .by_communicator
            .values()
            .filter_map(|reached| reached.latest.member);
        self.process.rank.or_else(|| {
            members
                .max_by_key(|(_, size)| *size)
                .map(|(member, _)| member)
        })
    }

    /// Returns the collectives of one communicator that hold the process up, or that it has queued
    /// with no word of their end.
    fn awaited<'a>(&self, reached: &'a Reached) -> impl Iterator<Item = &'a Collective> + use<'a> {
        let may_wait = !reached.latest.blocking
            && reached.latest.on_device.is_none()
            && self.process.exit != Some(0);
        reached
            .first_unfinished
            .iter()
            .chain((reached.latest.unfinished || may_wait).then_some(&reached.latest))
    }

    pub fn awaited_communicators(&self) -> impl Iterator<Item = &Arc<str>> {
        let all = self.progress.by_communicator.iter();
        all.filter(|(_, reached)| self.awaited(reached).next().is_some())
            .map(|(name, _)| name)
    }

    fn is_held_up(&self) -> bool {
        self.progress
            .by_communicator
            .values()
            .any(|reached| reached.first_unfinished.is_some())
    }
}

/// Returns the absences, the longest wait first. `damaged` holds the processes whose files are
/// damaged, and `None` if some process is missing altogether.
pub fn absences(rank_states: &[RankState], damaged: &BTreeSet<Option<ProcessId>>) -> Vec<Absence> {
    let mut by_rank = last_attempt(rank_states);
    // The silence of a damaged process may be that of its file. And if a process is missing, one
    // with no collectives may only be the shell that started it.
    by_rank.retain(|_, state| {
        !(damaged.contains(&Some(state.process.id))
            || damaged.contains(&None) && state.progress.is_empty())
    });
    let mut communicators = BTreeMap::<_, BTreeMap<u32, &Reached>>::new();
    for (rank, state) in &by_rank {
        for (name, reached) in &state.progress.by_communicator {
            communicators
                .entry(name)
                .or_default()
                .insert(*rank, reached);
        }
    }
    let mut found: Vec<_> = communicators
        .values()
        .flat_map(|members| on_communicator(members, &by_rank))
        .collect();
    // A rank that is free to come is the best suspect, then one that was not recorded. A rank that
    // is itself held up is to blame only if all are.
    let suspicion = |rank: &u32| {
        by_rank
            .get(rank)
            .map_or(1, |state| if state.is_held_up() { 0 } else { 2 })
    };
    let most = found
        .iter()
        .flat_map(|(ranks, _)| ranks)
        .map(suspicion)
        .max();
    found
        .iter_mut()
        .for_each(|(ranks, _)| ranks.retain(|rank| Some(suspicion(rank)) == most));
    let mut absences: Vec<_> = found
        .into_iter()
        .filter_map(|(ranks, waiters)| absence(ranks, &waiters, &by_rank))
        .collect();
    absences.sort_by_key(|absence| std::cmp::Reverse(absence.waited_ns));
    absences
}

/// Returns each rank's process in the last job. A run may hold several jobs in a row, or one that
/// was started again.
fn last_attempt(rank_states: &[RankState]) -> ByRank<'_> {
    let mut in_order: Vec<_> = rank_states.iter().collect();
    in_order.sort_by_key(|state| state.process.id);
    let mut by_rank = ByRank::new();
    for (rank, state) in in_order
        .into_iter()
        .filter_map(|state| Some((state.rank()?, state)))
    {
        let best = by_rank.entry(rank).or_insert(state);
        if best.process.end_ns <= state.process.start_ns || !state.progress.is_empty() {
            *best = state;
        }
    }
    let began_ns = by_rank
        .values()
        .filter(|state| state.is_held_up())
        .map(|state| state.process.start_ns)
        .min();
    by_rank
        .retain(|_, state| state.process.exit != Some(0) || Some(state.process.end_ns) >= began_ns);
    by_rank
}

/// Returns, for each collective that is awaited on one communicator, the ranks that are absent from
/// it and those that wait.
fn on_communicator<'a>(
    members: &BTreeMap<u32, &'a Reached>,
    by_rank: &ByRank,
) -> Vec<(Vec<u32>, Waiters<'a>)> {
    let mut awaited = BTreeMap::<u64, Waiters>::new();
    for (rank, reached) in members {
        for (sequence, collective) in by_rank[rank]
            .awaited(reached)
            .filter_map(|collective| Some((collective.sequence?, collective)))
        {
            awaited
                .entry(sequence)
                .or_default()
                .insert(*rank, collective);
        }
    }
    let Some((first_sequence, first_waiters)) = awaited.first_key_value() else {
        return Vec::new();
    };
    // A communicator of all ranks also has those that have left no trace on it.
    let size = first_waiters
        .values()
        .find_map(|collective| collective.member)
        .map(|(_, size)| size.min(RankSet::MAX_SIZE));
    let is_in_order = members.iter().all(|(rank, reached)| {
        reached
            .latest
            .member
            .is_some_and(|(member, _)| member == *rank)
    });
    let world = size.filter(|size| is_in_order && by_rank.keys().next_back() < Some(size));
    let ranks: Vec<_> = world.map_or_else(
        || members.keys().copied().collect(),
        |size| (0..size).collect(),
    );

    let mut absent = BTreeMap::<u64, Vec<u32>>::new();
    for rank in ranks {
        let latest = members.get(&rank).map(|reached| &reached.latest);
        let next = latest
            .and_then(|collective| collective.sequence)
            .map_or(0, |sequence| sequence.saturating_add(1));
        let Some((sequence, waiters)) = awaited.range(next..).next() else {
            continue;
        };
        // A rank that paused after its latest collective may have entered this one unseen.
        let paused_ns = match members.get(&rank) {
            Some(reached) => reached.next_pause_ns,
            None => by_rank
                .get(&rank)
                .and_then(|state| state.progress.first_pause_ns),
        };
        let awaited_from_ns = first_of(waiters).map_or(i64::MAX, |(_, call)| call.start_ns);
        if paused_ns.is_none_or(|paused_ns| paused_ns >= awaited_from_ns) {
            absent.entry(*sequence).or_default().push(rank);
        }
    }
    let mut found: Vec<_> = absent
        .into_iter()
        .map(|(sequence, ranks)| (ranks, awaited[&sequence].clone()))
        .collect();
    found.extend(mismatch(&awaited[first_sequence]));
    found
}

/// Returns the ranks that called another operation than most did, and the majority that waits for
/// them.
fn mismatch<'a>(waiters: &Waiters<'a>) -> Option<(Vec<u32>, Waiters<'a>)> {
    let mut counts = BTreeMap::<_, usize>::new();
    waiters
        .values()
        .for_each(|collective| *counts.entry(collective.operation).or_default() += 1);
    let (usual, _) = counts.into_iter().max_by_key(|(_, count)| *count)?;
    let (most, others): (Waiters, Waiters) = waiters
        .clone()
        .into_iter()
        .partition(|(_, collective)| collective.operation == usual);
    (!others.is_empty()).then(|| (others.into_keys().collect(), most))
}

fn first_of<'a>(waiters: &Waiters<'a>) -> Option<(u32, &'a Collective)> {
    waiters
        .iter()
        .map(|(rank, collective)| (*rank, *collective))
        .min_by_key(|(_, collective)| collective.start_ns)
}

/// Describes the wait for `ranks`, unless it is so short that a healthy job could have it.
fn absence(ranks: Vec<u32>, waiters: &Waiters, by_rank: &ByRank) -> Option<Absence> {
    let ((rank, first), absent) = (
        first_of(waiters)?,
        ranks.iter().filter_map(|rank| by_rank.get(rank)),
    );
    let waiter = &by_rank[&rank].process;
    let is_queued = first.library.runs_on_devices() || !first.unfinished;
    let waited_ns = (if is_queued {
        waiter.end_ns
    } else {
        first.end_ns
    } - first.start_ns)
        .max(0);
    // The wait for one that has died may be short, since the library or the launcher then ends it.
    let has_failed = first.unfinished && !is_queued && first.end_ns < waiter.end_ns;
    let has_died = absent
        .clone()
        .any(|state| state.process.exit.is_some() && state.process.exit != waiter.exit);
    (!ranks.is_empty() && (waited_ns >= MIN_WAIT_NS || has_failed || has_died)).then(|| Absence {
        processes: absent.clone().map(|state| state.process.id).collect(),
        running: absent.clone().any(|state| state.process.is_running),
        place: absent.clone().next().and_then(|state| state.place.clone()),
        ranks: ranks.clone(),
        collective: call(first),
        waiting_ranks: waiters.keys().copied().collect(),
        waited_ns,
    })
}
