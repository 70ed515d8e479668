//! Shows the imbalance that sums hide, by giving each rank, thread or step a row of its own.
//!
//! The public structures here are the output of `report --by --json`, so fields are only ever added.

mod collect;
mod ledger;

use std::cmp::Reverse;

use lanescope_model::{Answer, Loss, Part, ProcessId, Step, parts};
use lanescope_store::Trace;
use serde::{Deserialize, Serialize};

use self::collect::Collector;
use crate::trust::{Failure, doubts, failures};
use crate::{Result, fold};

/// A thread that works for less than one part in this many of the busiest thread's time is no
/// member of a team, but a timer or a listener. It is left out of the mean.
const TEAM_PARTS: i64 = 100;

/// What each row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    Rank,
    Thread,
    Step,
}

#[derive(Debug, Serialize)]
pub struct Breakdown {
    pub by: Grouping,
    /// The largest row is first: the longest step, or else the one with the most work.
    pub rows: Vec<Row>,
    pub imbalance: Imbalances,
    #[serde(serialize_with = "Loss::serialize_list")]
    pub losses: Vec<Loss>,
    #[serde(serialize_with = "Loss::serialize_list")]
    pub doubts: Vec<Loss>,
    pub failures: Vec<Failure>,
}

/// One rank, thread or step. The fields that name another kind of row are `None`.
#[derive(Debug, Default, Serialize)]
pub struct Row {
    pub process: ProcessId,
    pub rank: Option<u32>,
    pub tid: Option<u32>,
    pub thread_name: Option<String>,
    pub step: Option<u64>,
    /// Whether the row counts toward the means. The steps of start-up do not, and nor do threads
    /// that hardly work. Workers count only if the busiest thread is one, and then the program does not.
    pub in_mean: bool,
    /// The length of the step or of the rank's life, or all that is known of the thread's time.
    pub time_ns: i64,
    /// The time in which threads ran, summed over them. Only a step's includes imports.
    pub working_ns: i64,
    /// The time in which the thread waited, be it by spinning. A rank's or a step's is that of its
    /// main thread.
    pub waiting_ns: i64,
    /// The time in which that thread had work to do, but lacked a core or the GIL.
    pub ready_ns: i64,
    pub import_ns: i64,
    /// The time in which devices ran its ops. A rank's or a thread's leaves out the kernels of
    /// collectives, which run for as long as they wait for other ranks.
    pub device_ns: Option<i64>,
    /// The function with the most self time at work.
    pub top_function: Option<TopFunction>,
    /// The function in which most of `waiting_ns` was spent.
    pub top_wait: Option<TopFunction>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopFunction {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub time_ns: i64,
}

/// Each is `None` with fewer than two rows to compare, or with no such time in any.
#[derive(Debug, Serialize)]
pub struct Imbalances {
    pub time: Option<Imbalance>,
    pub working: Option<Imbalance>,
    pub device: Option<Imbalance>,
}

/// How the largest of some times compares with their mean, and with the smallest.
#[derive(Debug, Serialize)]
pub struct Imbalance {
    /// The position in `rows` of the row with the largest time.
    pub row: usize,
    /// How many rows were compared.
    pub count: u64,
    pub max_ns: i64,
    pub mean_ns: i64,
    pub min_ns: i64,
    pub max_over_mean: f64,
}

impl Imbalance {
    fn of(rows: &[Row], time_of: fn(&Row) -> Option<i64>) -> Option<Self> {
        let compared = rows.iter().enumerate().filter(|(_, row)| row.in_mean);
        let times = compared.filter_map(|(position, row)| Some((position, time_of(row)?)));
        let stats: lanescope_model::Stats = times.clone().map(|(_, time_ns)| time_ns).collect();
        let (row, max_ns) = times.min_by_key(|(_, time_ns)| Reverse(*time_ns))?;
        (stats.count() > 1 && max_ns > 0).then(|| Self {
            row,
            count: stats.count(),
            max_ns,
            mean_ns: stats.mean().round() as i64,
            min_ns: stats.min(),
            max_over_mean: max_ns as f64 / stats.mean(),
        })
    }
}

/// Gives a row to each rank. `program` has the processes that are no launchers and no helpers, and
/// one of those with no rank gets a row of its own.
pub fn by_rank(trace: &Trace, program: &[ProcessId]) -> Result<Breakdown> {
    let (mut rows, losses) = collect(trace, Grouping::Rank, &[], |id| program.contains(&id))?;
    // A rank has several processes if it was restarted, or went on through an exec.
    rows.sort_by_key(|row| (row.rank, row.process));
    rows.dedup_by(|later, kept| {
        let is_same = kept.rank.is_some() && kept.rank == later.rank;
        if is_same {
            kept.absorb(std::mem::take(later));
        }
        is_same
    });
    rows.sort_by_key(|row| Reverse(row.working_ns.saturating_add(row.device_ns.unwrap_or(0))));
    Ok(Breakdown::new(trace, Grouping::Rank, rows, losses))
}

/// Gives a row to each thread that is not a launcher's.
pub fn by_thread(trace: &Trace, program: &[ProcessId]) -> Result<Breakdown> {
    let parts = parts(trace.processes());
    let is_wanted =
        |id: ProcessId| program.contains(&id) || parts.get(id.0 as usize) != Some(&Part::Launcher);
    let (mut rows, losses) = collect(trace, Grouping::Thread, &[], is_wanted)?;
    rows.sort_by_key(|row| (Reverse(row.working_ns), row.process, row.tid));
    // The busiest thread is compared with its like: the program's threads, or else the workers'.
    let is_programs = |row: &Row| program.contains(&row.process);
    let team = rows.first().map(is_programs);
    let least_ns = rows.first().map_or(0, |row| row.working_ns / TEAM_PARTS);
    for row in &mut rows {
        row.in_mean = Some(is_programs(row)) == team && row.working_ns > least_ns;
    }
    Ok(Breakdown::new(trace, Grouping::Thread, rows, losses))
}

/// Gives a row to each of the steps, which must be in order of their process.
pub fn by_step(trace: &Trace, steps: &[Step]) -> Result<Breakdown> {
    let has_steps = |id| steps.binary_search_by_key(&id, |step| step.process).is_ok();
    let (mut rows, losses) = collect(trace, Grouping::Step, steps, has_steps)?;
    rows.sort_by_key(|row| (Reverse(row.time_ns), row.process, row.step));
    Ok(Breakdown::new(trace, Grouping::Step, rows, losses))
}

fn collect(
    trace: &Trace,
    by: Grouping,
    steps: &[Step],
    is_wanted: impl Fn(ProcessId) -> bool + Sync,
) -> Result<(Vec<Row>, Vec<Loss>)> {
    let new = || Collector::new(trace, by, steps, &is_wanted);
    let Collector { rows, losses, .. } = fold::over_trace(trace, new)?;
    Ok((rows, losses))
}

impl Breakdown {
    fn new(trace: &Trace, by: Grouping, rows: Vec<Row>, mut losses: Vec<Loss>) -> Self {
        losses.extend_from_slice(trace.known_losses());
        losses.sort();
        Self {
            by,
            imbalance: Imbalances {
                time: Imbalance::of(&rows, |row| Some(row.time_ns)),
                working: Imbalance::of(&rows, |row| Some(row.working_ns)),
                device: Imbalance::of(&rows, |row| row.device_ns),
            },
            rows,
            doubts: doubts(&losses, &[Answer::HostTime, Answer::DeviceTime], None),
            losses,
            failures: failures(trace),
        }
    }
}

impl Row {
    /// Adds the times of another process of the same rank.
    fn absorb(&mut self, other: Self) {
        let larger = |one: Option<TopFunction>, other| {
            one.into_iter().chain(other).max_by_key(|top| top.time_ns)
        };
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
        self.working_ns = self.working_ns.saturating_add(other.working_ns);
        self.waiting_ns = self.waiting_ns.saturating_add(other.waiting_ns);
        self.ready_ns = self.ready_ns.saturating_add(other.ready_ns);
        self.import_ns = self.import_ns.saturating_add(other.import_ns);
        self.device_ns = (self.device_ns.into_iter())
            .chain(other.device_ns)
            .reduce(i64::saturating_add);
        self.top_function = larger(self.top_function.take(), other.top_function);
        self.top_wait = larger(self.top_wait.take(), other.top_wait);
    }
}
