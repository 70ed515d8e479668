//! Tells a device's start-up from its steady work. Start-up lasts through the first step, or, where nothing
//! names the steps, until each op of the main loop has run once. It counts only if it is slower than a step.

use rustc_hash::FxHashMap;

use super::gather::Op;
use super::places::Spot;
use crate::steps::Steps;

/// An op that runs fewer times is in no loop.
const MIN_REPEATS: u64 = 3;
/// How many steady steps' idle time start-up must exceed.
const MIN_SLOWNESS: i64 = 2;
/// Without named steps, the layers of one pass could look like a loop with a slow first round.
const MIN_UNNAMED_IDLE_NS: i64 = 10_000_000;

#[derive(Clone, Copy)]
pub struct StartUp {
    /// The start of its last op.
    pub end_ns: i64,
    pub idle_ns: i64,
}

/// The ops of one name from one line.
struct Recurrence {
    count: u64,
    first_index: u64,
    last_index: u64,
    until_first: StartUp,
}

pub struct StartUpFinder<'a> {
    steps: Option<&'a Steps>,
    /// Those that steady steps launched.
    ops_in_steps: u64,
    through_first_step: Option<StartUp>,
    /// It grows with the kernels and lines of the program, and not with how long that runs.
    recurrences: FxHashMap<Spot, Recurrence>,
}

impl<'a> StartUpFinder<'a> {
    pub fn new(steps: Option<&'a Steps>) -> Self {
        Self {
            steps,
            ops_in_steps: 0,
            through_first_step: None,
            recurrences: FxHashMap::default(),
        }
    }

    /// With the device's ops and idle time before this one.
    pub fn add(&mut self, op: &Op, index: u64, idle_ns: i64) {
        let so_far = StartUp {
            end_ns: op.start_ns,
            idle_ns,
        };
        if self
            .steps
            .is_some_and(|steps| op.launch_ns() <= steps.first_end_ns)
        {
            self.through_first_step = Some(so_far);
        }
        let steady = self.steps.and_then(Steps::steady);
        self.ops_in_steps +=
            u64::from(steady.is_some_and(|(window, _)| window.contains(&op.launch_ns())));
        if let Some(recurrence) = self.recurrences.get_mut(&op.spot) {
            (recurrence.count, recurrence.last_index) = (recurrence.count + 1, index);
        } else {
            let first = Recurrence {
                count: 1,
                first_index: index,
                last_index: index,
                until_first: so_far,
            };
            self.recurrences.insert(op.spot, first);
        }
    }

    pub fn steps(&self, ops: u64) -> Option<&'a Steps> {
        self.steps
            .filter(|steps| self.ops_in_steps > 0 && steps.are_main_loop(self.ops_in_steps, ops))
    }

    pub fn finish(self, ops: u64, idle_ns: i64) -> Option<StartUp> {
        let (start_up, rounds) = match self.steps(ops) {
            Some(steps) if steps.is_past_start_up() => return None,
            Some(steps) => (self.through_first_step?, steps.count),
            None => self
                .first_round(ops)
                .filter(|(start_up, _)| start_up.idle_ns >= MIN_UNNAMED_IDLE_NS)?,
        };
        let idle_per_round_ns = (idle_ns - start_up.idle_ns) / (rounds as i64 - 1);
        (start_up.idle_ns / MIN_SLOWNESS > idle_per_round_ns).then_some(start_up)
    }

    /// The main loop's ops are those that recur over half of all ops, less rare ones such as a periodic log's.
    fn first_round(&self, ops: u64) -> Option<(StartUp, u64)> {
        let is_in_loop =
            |it: &&Recurrence| it.count >= MIN_REPEATS && it.last_index - it.first_index >= ops / 2;
        let mut in_loop: Vec<_> = self.recurrences.values().filter(is_in_loop).collect();
        in_loop.sort_by_key(|recurrence| recurrence.count);
        let median = in_loop.get(in_loop.len() / 2)?.count;
        in_loop.retain(|recurrence| recurrence.count >= median / 8);
        Some((
            in_loop.iter().max_by_key(|it| it.first_index)?.until_first,
            in_loop.first()?.count,
        ))
    }
}
