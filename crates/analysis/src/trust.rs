//! Finds the caveats of an answer: the losses that put it in doubt, and the crashes that cut the
//! program short.

use std::collections::{BTreeMap, BTreeSet};

use lanescope_model::{Answer, Loss, Part, Process, ProcessId, parts};
use lanescope_store::Trace;
use serde::Serialize;

use crate::exceptions::Exception;

/// Returns the losses that put one of `answers` in doubt, summed over the processes.
///
/// With a `process`, the losses of other processes do not count, and `losses` must be sorted.
pub fn doubts(losses: &[Loss], answers: &[Answer], process: Option<ProcessId>) -> Vec<Loss> {
    let of = |process| {
        let first = losses.partition_point(|loss| loss.process < process);
        &losses[first..losses.partition_point(|loss| loss.process <= process)]
    };
    let candidates = if process.is_some() {
        [of(None), of(process)]
    } else {
        [losses, &[]]
    };
    sum(candidates
        .into_iter()
        .flatten()
        .filter(|loss| answers.iter().any(|answer| loss.code.doubts(*answer))))
}

/// Sums losses into one row for each reason, the most severe first. A row keeps its process only if
/// no other process has that loss.
pub fn sum<'a>(losses: impl IntoIterator<Item = &'a Loss>) -> Vec<Loss> {
    let mut sums = BTreeMap::new();
    for loss in losses {
        let key = (std::cmp::Reverse(loss.severity()), loss.code, &loss.reason);
        let sum = sums.entry(key).or_insert_with(|| Loss {
            count: 0,
            ..loss.clone()
        });
        sum.count = sum.count.saturating_add(loss.count);
        sum.process = sum.process.filter(|_| sum.process == loss.process);
    }
    sums.into_values().collect()
}

/// A process that did not end well, so that the trace may hold only a part of the program's work.
#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub process: ProcessId,
    pub rank: Option<u32>,
    pub command: String,
    /// Its status, or 128 plus the signal. `None` if it was killed together with everything that
    /// could have seen that.
    pub exit: Option<u8>,
    pub end_ns: i64,
    /// The Python exception that ended it, in the reports that look for one.
    pub exception: Option<Exception>,
}

impl Failure {
    fn of(process: &Process) -> Self {
        Self {
            process: process.id,
            rank: process.rank,
            command: process.command.to_string(),
            exit: process.exit,
            end_ns: process.end_ns,
            exception: None,
        }
    }
}

/// The statuses of SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
const CRASHES: [u8; 5] = [132, 134, 135, 136, 139];

/// Returns the processes that failed, the earliest first.
///
/// The program, or a rank of it, fails with any status but 0. A helper fails only by a crash, since
/// programs kill their workers and run commands whose status is an answer.
pub fn failures(trace: &Trace) -> Vec<Failure> {
    let processes = trace.processes();
    // An exec goes on under the same pid, so the last program of a process tells how it ended.
    let identity = |process: &'_ Process| (process.host.clone(), process.pid, process.parent);
    let last_programs: BTreeMap<_, _> = processes
        .iter()
        .map(|process| (identity(process), process))
        .collect();
    let mut failed = BTreeMap::new();
    for (process, part) in processes.iter().zip(parts(processes)) {
        let last = if process.exit.is_some() {
            process
        } else {
            last_programs[&identity(process)]
        };
        let is_main = part == Part::Main || process.parent.is_none();
        let has_failed = match last.exit {
            Some(status) => {
                if is_main {
                    status != 0
                } else {
                    CRASHES.contains(&status)
                }
            }
            None => is_main && last.has_vanished,
        };
        if has_failed {
            failed.insert((last.end_ns, last.id), last);
        }
    }
    failed.into_values().map(Failure::of).collect()
}

/// The statuses of SIGHUP, SIGINT, SIGPIPE and SIGTERM, by which programs end the helpers that they
/// are done with.
const DISMISSALS: [u8; 4] = [129, 130, 141, 143];

/// The processes of a run that ended with a status other than 0.
///
/// A job script goes on after its main command has raised an exception or run out of memory. One
/// run does not tell that from a command whose status is an answer, or from a worker that is always
/// killed. A second run does.
pub(crate) struct BadEndings {
    /// The name of each such program, with a status that it ended with.
    all: BTreeSet<(String, u8)>,
    /// The failed processes that ran for a quarter of the run or more, and so may have been doing
    /// its work.
    lasting: Vec<Failure>,
}

impl BadEndings {
    pub fn of(trace: &Trace) -> Self {
        let has_bad_status = |process: &&Process| {
            process
                .exit
                .is_some_and(|status| status != 0 && !DISMISSALS.contains(&status))
        };
        let ended = trace.processes().iter().filter(has_bad_status);
        let least_ns = (trace.end_ns() - trace.start_ns()) / 4;
        let lasting = ended
            .clone()
            .filter(|process| process.end_ns - process.start_ns >= least_ns);
        Self {
            all: ended
                .filter_map(|process| Some((program_name(&process.command), process.exit?)))
                .collect(),
            lasting: lasting.map(Failure::of).collect(),
        }
    }

    /// Returns a lasting process that ended badly, in a way that the same program did in none of
    /// `others`.
    pub fn unlike<'a>(&self, others: impl Iterator<Item = &'a Self> + Clone) -> Option<&Failure> {
        self.lasting.iter().find(|failure| {
            let ending = (
                program_name(&failure.command),
                failure.exit.unwrap_or_default(),
            );
            others.clone().all(|other| !other.all.contains(&ending))
        })
    }
}

fn program_name(command: &str) -> String {
    let path = command.split(' ').next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default().into()
}
