//! Why each device was idle, and which rank the others waited for. These structures are `why --json`, so
//! their fields only ever grow.
//!
//! For each process, `gather` sorts the ops and the spans that matter by time, `gaps` finds the idle intervals,
//! and `sweep` walks both, with `threads` holding what the host was in and `rules` naming the cause.

mod cause;
mod findings;
mod gaps;
mod gather;
mod ledger;
mod observer;
mod places;
mod ranks;
mod rules;
mod start_up;
mod straggler;
mod sweep;
mod threads;
mod windows;

use lanescope_model::{Loss, ProcessId};
use lanescope_store::Trace;
use serde::Serialize;

pub use self::cause::Cause;
pub(crate) use self::findings::Findings;
pub use self::observer::{BlameId, Observer, Piece};
use crate::last::Absence;
use crate::trust::Failure;
use crate::{Result, fold};

pub fn explain(trace: &Trace) -> Result<Explanation> {
    Ok(fold::over_trace(trace, || Findings::new(trace, ()))?
        .into_explanation(trace)?
        .0)
}

#[derive(Debug, Default, Serialize)]
pub struct Explanation {
    /// By rank, process and device.
    pub devices: Vec<DeviceIdle>,
    /// Those that took part in a collective or a message.
    pub ranks: Vec<Rank>,
    pub straggler: Option<Straggler>,
    /// Only for a trace with no device ops; the longest first.
    pub hosts: Vec<HostTime>,
    /// What could not be told, or had to be assumed.
    pub notes: Vec<String>,
    #[serde(serialize_with = "Loss::serialize_list")]
    pub losses: Vec<Loss>,
    /// For a job that hung or was killed.
    pub absences: Vec<Absence>,
    /// The losses that put `ranks` and `straggler` in doubt.
    #[serde(serialize_with = "Loss::serialize_list")]
    pub rank_doubts: Vec<Loss>,
    pub failures: Vec<Failure>,
}

#[derive(Debug, Serialize)]
pub struct DeviceIdle {
    pub process: ProcessId,
    pub rank: Option<u32>,
    pub device: String,
    pub name: Option<String>,
    pub ops: u64,
    /// From the first op's start to the last one's end.
    pub span_ns: i64,
    pub idle_ns: i64,
    /// What is left of those two without start-up and pauses.
    pub steady_span_ns: i64,
    pub steady_idle_ns: i64,
    /// How many lie in the steady part, where markers or functions name them.
    pub steps: Option<u64>,
    /// Its steady part has too little idle time to be worth a look.
    pub well_fed: bool,
    /// The time in which collectives ran, and the part of it in which no other kernel did.
    pub communication_ns: i64,
    pub unhidden_communication_ns: i64,
    /// The largest first. They sum to `idle_ns`.
    pub causes: Vec<CauseTime>,
    /// The losses that put these figures in doubt.
    #[serde(serialize_with = "Loss::serialize_list")]
    pub doubts: Vec<Loss>,
}

#[derive(Debug, Serialize)]
pub struct CauseTime {
    #[serde(serialize_with = "Cause::serialize_name")]
    pub cause: Cause,
    /// That of the first of `places`.
    #[serde(flatten)]
    pub place: Place,
    pub idle_ns: i64,
    pub advice: &'static str,
    /// The largest few.
    pub places: Vec<PlaceTime>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Place {
    /// A function, marker, API call or kernel.
    #[serde(rename = "where")]
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct PlaceTime {
    #[serde(flatten)]
    pub place: Place,
    pub idle_ns: i64,
}

#[derive(Debug, Serialize)]
pub struct HostTime {
    pub process: ProcessId,
    pub rank: Option<u32>,
    pub command: String,
    pub span_ns: i64,
    /// The largest first. Their `idle_ns` is wall time here, and sums to `span_ns`.
    pub causes: Vec<CauseTime>,
    /// The losses that put in doubt these figures, or that there was no device work.
    #[serde(serialize_with = "Loss::serialize_list")]
    pub doubts: Vec<Loss>,
}

#[derive(Debug, Default, Serialize)]
pub struct Rank {
    pub rank: u32,
    pub process: ProcessId,
    /// Those that were matched with another rank's.
    pub collectives: u64,
    pub arrived_last: u64,
    /// From this rank's arrival to the last rank's, or to its own end if that comes first. Time in
    /// several collectives at once counts once, here and in the other figures.
    pub wait_ns: i64,
    /// The rest of the time that this rank spent in collectives.
    pub transfer_ns: i64,
    /// The others' `wait_ns` in the collectives to which this rank came last, and their `message_wait_ns` for it.
    pub caused_wait_ns: i64,
    pub unhidden_communication_ns: i64,
    /// Its sends and receives that were matched.
    pub messages: u64,
    /// The time that it was blocked on one whose other side had not begun.
    pub message_wait_ns: i64,
}

/// The rank that caused the most waiting.
#[derive(Debug, Serialize)]
pub struct Straggler {
    pub rank: u32,
    /// The time in which another rank was waiting for it.
    pub late_ns: i64,
    /// What it did in that time, the largest first.
    pub doing: Vec<Activity>,
}

#[derive(Debug, Serialize)]
pub struct Activity {
    /// A cause of idle time, or `device work`.
    pub activity: &'static str,
    #[serde(flatten)]
    pub place: Place,
    pub time_ns: i64,
}
