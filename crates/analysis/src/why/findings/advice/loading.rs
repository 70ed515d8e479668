//! Works out what a loader's workers do, and how many would keep up.

use super::Adviser;
use crate::why::cause::Cause;
use crate::why::findings::place::{Nodes, Spot, heaviest};
use crate::why::findings::ranking::Verdict;
use crate::why::program::walk::ThreadId;
use lanescope_model::units::share;
use std::collections::BTreeMap;

/// What the loaders' workers do.
pub struct Loading {
    workers: usize,
    busy_ns: i64,
    /// The time of the one owner that takes most of `busy_ns`, and its nodes.
    heaviest_ns: i64,
    pub nodes: Nodes,
}

impl Adviser<'_> {
    pub(super) fn loading(&self) -> Option<Loading> {
        let ledger = self.facts.ledger;
        let busy = ledger.loaders.iter().filter(|(topic, _)| {
            !matches!(
                topic.cause,
                Cause::Waiting | Cause::WaitingForCore | Cause::WaitingForGil
            )
        });
        let mut by_thread = BTreeMap::<ThreadId, i64>::new();
        for (thread, time_ns) in busy.clone().flat_map(|(_, sums)| &sums.threads) {
            *by_thread.entry(*thread).or_default() += time_ns;
        }
        let nodes = || busy.clone().flat_map(|(_, sums)| &sums.nodes);
        let is_users = |node| self.model().tree[node].context.is_under_users_function;
        // Threads that only pass batches on, or wait for the workers' sockets, are no workers.
        let has_users_code = nodes().any(|(node, _)| is_users(*node));
        let is_working = |node| self.model().tree[node].context.wait.is_none();
        let nodes = || {
            nodes().filter(move |(node, _)| {
                is_users(**node) || (!has_users_code && is_working(**node))
            })
        };
        let owner = heaviest(nodes().map(|(node, time_ns)| (self.topics.owner(*node), *time_ns)))?;
        let mut owned = Nodes::default();
        let mut workers = BTreeMap::<ThreadId, i64>::new();
        for (topic, sums) in busy {
            let nodes = sums.nodes.iter();
            for (node, time_ns) in nodes.filter(|(node, _)| self.topics.owner(**node) == owner) {
                *owned.entry(*node).or_default() += time_ns;
            }
            for (thread, time_ns) in sums.threads.iter().filter(|_| topic.owner == Some(owner)) {
                *workers.entry(*thread).or_default() += time_ns;
            }
        }
        // A thread that has only now and then waited behind a worker is none itself.
        let most_ns = workers.values().max().copied()?;
        workers.retain(|_, time_ns| *time_ns > most_ns / 10);
        let busy_ns: i64 = workers.keys().map(|thread| by_thread[thread]).sum();
        // Each epoch may start its workers afresh, so those that are at work together are counted.
        let together =
            (busy_ns as f64 / self.facts.profile.whole_ns.max(1) as f64 - 0.05).ceil() as usize;
        Some(Loading {
            workers: workers.len().min(together.max(1)),
            busy_ns,
            heaviest_ns: owned.values().sum(),
            nodes: owned,
        })
    }

    pub(super) fn of_workers(&self, verdict: &Verdict, loading: &Loading, spot: &Spot) -> String {
        let name = &spot.place.name;
        let ranks = self.facts.walk.program.len();
        let workers = loading.workers.div_ceil(ranks);
        let mended_ns = (self.facts.outcome.time_ns(0) * (1.0 - verdict.gain)).max(1.0);
        let needed =
            ((loading.busy_ns as f64 / ranks as f64 / mended_ns).ceil() as usize).max(workers + 1);
        let allowed_ns =
            mended_ns * loading.workers as f64 - (loading.busy_ns - loading.heaviest_ns) as f64;
        let speed_up = loading.heaviest_ns as f64 / allowed_ns;
        let or_faster = match speed_up {
            1.05.. => format!(", or make {name} {speed_up:.1} times as fast"),
            _ => String::new(),
        };
        format!(
            "The program waits {} for its batches. The {} {} of {} time in {name}. Use {needed} workers or more{or_faster}.",
            self.per_step(verdict.time_ns),
            match workers {
                1 => "one worker spends".into(),
                _ => format!("{workers} workers spend"),
            },
            share(loading.heaviest_ns, loading.busy_ns),
            if workers == 1 { "its" } else { "their" },
        )
    }
}
