//! Where a dead or hung job stood: what each thread and stream was in, and which rank the others were waiting for.
//! These structures are `last --json`, so their fields only ever grow.

mod absences;
mod collect;
mod progress;
mod stacks;

use lanescope_model::{Loss, ProcessId};
use lanescope_store::Trace;
use serde::Serialize;

pub(crate) use self::collect::Endings;
use crate::why::Place;
use crate::{Result, fold};

pub fn last_state(trace: &Trace) -> Result<LastState> {
    fold::over_trace(trace, || Endings::new(trace))?.into_state()
}

#[derive(Debug, Serialize)]
pub struct LastState {
    /// The longest wait first.
    pub absences: Vec<Absence>,
    /// The odd ones first: those that others wait for, and then the smallest.
    pub groups: Vec<Group>,
    #[serde(serialize_with = "Loss::serialize_list")]
    pub losses: Vec<Loss>,
}

/// Ranks that never reached a collective in which others were waiting.
#[derive(Clone, Debug, Serialize)]
pub struct Absence {
    pub ranks: Vec<u32>,
    /// Empty if the trace has nothing reliable of those ranks, which are then suspects only because all others came.
    pub processes: Vec<ProcessId>,
    /// They may still come.
    pub running: bool,
    /// As the first to wait called it.
    pub collective: CollectiveCall,
    pub waiting_ranks: Vec<u32>,
    pub waited_ns: i64,
    /// Where the first of `ranks` was instead.
    pub place: Option<Place>,
}

#[derive(Clone, Debug, Serialize)]
pub struct CollectiveCall {
    pub library: &'static str,
    pub kind: &'static str,
    pub communicator: String,
    pub sequence: Option<u64>,
    pub bytes: Option<u64>,
    pub start_ns: i64,
}

/// Processes that ended alike, in the same places. The details are those of the first.
#[derive(Debug, Serialize)]
pub struct Group {
    pub ranks: Vec<u32>,
    pub processes: Vec<ProcessId>,
    pub odd: bool,
    pub host: String,
    pub pid: u32,
    pub command: String,
    pub running: bool,
    pub exit: Option<u8>,
    pub end_ns: i64,
    /// The first that it had not finished, on each communicator.
    pub collectives: Vec<CollectiveCall>,
    pub threads: Vec<ThreadState>,
    pub streams: Vec<StreamState>,
    /// Those whose work had not finished, and the oldest's line.
    pub pending_launches: u64,
    pub oldest_launch: Option<Place>,
}

#[derive(Debug, Serialize)]
pub struct ThreadState {
    pub tid: u32,
    pub name: Option<String>,
    /// When it last began or ended a span.
    pub since_ns: Option<i64>,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Frame {
    /// A span's, or `sample`.
    pub kind: &'static str,
    #[serde(flatten)]
    pub place: Place,
    /// The line is the one that it had reached, and not the first of its function.
    pub reached: bool,
    pub library: bool,
    pub start_ns: Option<i64>,
}

#[derive(Debug, Serialize)]
pub struct StreamState {
    pub device: String,
    pub stream: u64,
    /// The op that holds it up, where the runtime tells, with the line and the time of its launch.
    pub pending: Option<Place>,
    pub launch_ns: Option<i64>,
    pub last_finished: Option<Place>,
    pub last_end_ns: Option<i64>,
}

impl ThreadState {
    /// The innermost, the user's own, and all but Python's.
    pub fn telling_frames(&self) -> impl Iterator<Item = &Frame> {
        let tells = |(index, frame): &(usize, &Frame)| *index == 0 || !frame.library;
        self.frames
            .iter()
            .enumerate()
            .filter(tells)
            .map(|(_, frame)| frame)
    }
}
