//! Measures the time that is lost because some of those who share a job finish before the others.
//!
//! The job is all that ranks do between their waits for each other, or one function that several
//! threads run side by side. It takes as long as any worker is at it. Shared out evenly, it would
//! take the sum of their times over their number.

use rustc_hash::FxHashMap;

use super::topics::{Owner, Topics};
use crate::why::cause::Cause;
use crate::why::process::tree::NodeId;
use crate::why::program::Phase;
use crate::why::program::walk::{Listener, Stretch, ThreadId, Walk};

/// The number of threads is the most that are at the job together for one part in this many of it.
const TOGETHER_PARTS: i64 = 50;

pub struct Job {
    /// The function that threads share, or `None` for the work of ranks.
    pub owner: Option<Owner>,
    /// The time for which exactly so many workers were at it.
    by_workers: Vec<i64>,
    workers: usize,
    since_ns: i64,
}

impl Job {
    pub fn new(owner: Option<Owner>) -> Self {
        Self {
            owner,
            by_workers: Vec::new(),
            workers: 0,
            since_ns: 0,
        }
    }

    fn advance(&mut self, walk: &Walk) {
        if walk.phase != Phase::SetAside {
            self.by_workers
                .resize(self.by_workers.len().max(self.workers + 1), 0);
            self.by_workers[self.workers] += walk.now_ns - self.since_ns;
        }
        self.since_ns = walk.now_ns;
    }

    /// Returns the number of workers, and the time that an even share would save. Threads beyond
    /// the number of cores add nothing.
    pub fn loss(&self, ranks: usize, cores: Option<usize>) -> (usize, i64) {
        let busy_ns: i64 = self.by_workers.iter().skip(1).sum();
        let mut together_ns = 0;
        let most = self.by_workers.iter().rposition(|time_ns| {
            together_ns += time_ns;
            together_ns > busy_ns / TOGETHER_PARTS
        });
        let workers = most.unwrap_or(0).max(ranks);
        let useful = workers.min(cores.unwrap_or(workers)).max(1);
        let idle = self.by_workers.iter().enumerate().take(useful).skip(1);
        let idle_ns = idle.map(|(at_work, time_ns)| *time_ns as f64 * (useful - at_work) as f64);
        (workers, (idle_ns.sum::<f64>() / useful as f64) as i64)
    }
}

pub struct Jobs<'a> {
    pub list: Vec<Job>,
    topics: &'a Topics<'a>,
    /// The job that a thread is at when it stands at each node.
    at_node: FxHashMap<NodeId, Option<usize>>,
}

impl<'a> Jobs<'a> {
    pub fn new(list: Vec<Job>, topics: &'a Topics) -> Self {
        Self {
            list,
            topics,
            at_node: FxHashMap::default(),
        }
    }

    fn job_at(&mut self, walk: &Walk, node: NodeId) -> Option<usize> {
        *self.at_node.entry(node).or_insert_with(|| {
            let cause = walk.model.tree[node].context.cause();
            self.list.iter().position(|job| match job.owner {
                _ if node.is_root() => false,
                None => !matches!(cause, Cause::WaitingForRank | Cause::StartUp),
                Some(owner) => cause != Cause::Waiting && self.topics.owner(node) == owner,
            })
        })
    }
}

impl Listener for Jobs<'_> {
    fn spend(&mut self, _: &Walk, _: &Stretch) {}

    fn shift(&mut self, walk: &Walk, thread: ThreadId, node: NodeId) {
        let is_of_ranks = walk.program.len() > 1;
        if self.list.is_empty() || (is_of_ranks && !walk.is_programs(thread)) {
            return;
        }
        let left = self.job_at(walk, walk.threads[thread].node);
        let entered = self.job_at(walk, node);
        if left != entered {
            for (index, change) in [(left, -1), (entered, 1)] {
                if let Some(job) = index.map(|index| &mut self.list[index]) {
                    job.advance(walk);
                    job.workers = job.workers.saturating_add_signed(change);
                }
            }
        }
    }

    fn change_phase(&mut self, walk: &Walk, _: Phase) {
        self.list.iter_mut().for_each(|job| job.advance(walk));
    }
}
