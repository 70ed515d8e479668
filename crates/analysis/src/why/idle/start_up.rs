//! Tells a device's start-up from its steady work.
//!
//! The first round of a loop compiles kernels and fills caches, and its idle time would hide that
//! of the later rounds. Start-up lasts through the first step, or, where no steps were found,
//! until each op of the main loop has run once. It counts only if it is much more idle than a later
//! round.

use lanescope_knowledge::role::StepSource;
use rustc_hash::FxHashMap;

use crate::why::process::op::Op;
use crate::why::process::places::PlaceKey;
use crate::why::process::steps::{Evidence, Steps};

/// An op that runs fewer times is in no loop.
const MIN_REPEATS: u64 = 3;
/// Start-up must be idle for longer than this many later rounds together.
const MIN_SLOWNESS: i64 = 2;
/// The least idle time of a start-up where nothing names the steps. Without this bound, the layers
/// of one pass could look like a loop with a slow first round.
const MIN_UNNAMED_IDLE_NS: i64 = 10_000_000;

#[derive(Clone, Copy)]
pub struct StartUp {
    /// The start of the last op that belongs to start-up.
    pub end_ns: i64,
    pub idle_ns: i64,
}

/// How often the ops of one name from one line ran. An index counts all of the device's ops.
struct Recurrence {
    count: u64,
    first_index: u64,
    last_index: u64,
    /// What start-up would be if it ended with the first of these ops.
    until_first: StartUp,
}

/// What start-up depends on of a process's steps.
#[derive(Clone, Copy)]
pub struct MainLoop {
    pub count: u64,
    evidence: Evidence,
    is_past_start_up: bool,
    steady_from_ns: i64,
    end_ns: i64,
}

pub struct StartUpFinder {
    steps: Option<MainLoop>,
    /// The number of ops that steady steps launched.
    ops_in_steps: u64,
    through_first_step: Option<StartUp>,
    /// This map grows with the program's kernels and lines, and not with how long the program runs.
    recurrences: FxHashMap<PlaceKey, Recurrence>,
}

impl StartUpFinder {
    pub fn new(steps: Option<&Steps>) -> Self {
        let main_loop = |steps: &Steps| {
            let first = steps.rounds.first()?;
            let is_past_start_up = steps.is_past_start_up();
            Some(MainLoop {
                count: steps.rounds.len() as u64,
                evidence: steps.evidence,
                is_past_start_up,
                steady_from_ns: if is_past_start_up {
                    first.start_ns
                } else {
                    first.end_ns
                },
                end_ns: steps.rounds.last()?.end_ns,
            })
        };
        Self {
            steps: steps.and_then(main_loop),
            ops_in_steps: 0,
            through_first_step: None,
            recurrences: FxHashMap::default(),
        }
    }

    /// Takes the device's next op. `index` ops ran before it, with `idle_ns` of gaps up to its
    /// start.
    pub fn add(&mut self, op: &Op, index: u64, idle_ns: i64) {
        let so_far = StartUp {
            end_ns: op.start_ns,
            idle_ns,
        };
        match self.steps {
            Some(steps) if op.launch_ns() < steps.steady_from_ns => {
                self.through_first_step = Some(so_far);
            }
            Some(steps) if op.launch_ns() <= steps.end_ns => self.ops_in_steps += 1,
            _ => {}
        }
        if let Some(recurrence) = self.recurrences.get_mut(&op.place_key) {
            recurrence.count += 1;
            recurrence.last_index = index;
        } else {
            let first = Recurrence {
                count: 1,
                first_index: index,
                last_index: index,
                until_first: so_far,
            };
            self.recurrences.insert(op.place_key, first);
        }
    }

    /// Returns the steps, if they are the main loop of a device that ran `ops` ops in all. A marker
    /// is taken at its word.
    pub fn steps(&self, ops: u64) -> Option<MainLoop> {
        self.steps.filter(|steps| {
            let is_marked = steps.evidence >= Evidence::Named(StepSource::Marker);
            self.ops_in_steps > 0 && (is_marked || self.ops_in_steps >= ops / 4)
        })
    }

    /// Returns the start-up, if there was one. `ops` and `idle_ns` are the device's totals.
    pub fn finish(self, ops: u64, idle_ns: i64) -> Option<StartUp> {
        let (start_up, rounds) = match self.steps(ops) {
            Some(steps) if steps.is_past_start_up => return None,
            Some(steps) => (self.through_first_step?, steps.count),
            None => self
                .first_round(ops)
                .filter(|(start_up, _)| start_up.idle_ns >= MIN_UNNAMED_IDLE_NS)?,
        };
        let idle_per_round_ns = (idle_ns - start_up.idle_ns) / (rounds as i64 - 1).max(1);
        (start_up.idle_ns / MIN_SLOWNESS > idle_per_round_ns).then_some(start_up)
    }

    /// Guesses the main loop's first round and its number of rounds, where nothing names the steps.
    ///
    /// An op is in the main loop if its runs are spread over at least half of all ops. Ops that run
    /// far less often than the median, such as those of a periodic log, are left out.
    fn first_round(&self, ops: u64) -> Option<(StartUp, u64)> {
        let is_in_loop = |recurrence: &&Recurrence| {
            recurrence.count >= MIN_REPEATS
                && recurrence.last_index - recurrence.first_index >= ops / 2
        };
        let mut in_loop: Vec<_> = self.recurrences.values().filter(is_in_loop).collect();
        in_loop.sort_by_key(|recurrence| recurrence.count);
        let median = in_loop.get(in_loop.len() / 2)?.count;
        in_loop.retain(|recurrence| recurrence.count >= median / 8);
        Some((
            in_loop
                .iter()
                .max_by_key(|recurrence| recurrence.first_index)?
                .until_first,
            in_loop.first()?.count,
        ))
    }
}
