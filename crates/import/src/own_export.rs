//! What our own timelines say in words, because neither Chrome's format nor Perfetto's has a field for it.

use lanescope_trace::carried::{Record, Row};
use lanescope_trace::{LossCode, Process};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::slices::Reason;

/// Stands for the tid 0, which Perfetto takes for the idle task.
const TID_FOR_ZERO: u32 = 1 << 23;

/// A process as it was before the export gave it a pid that no other has.
pub struct Origin {
    pid: u32,
    rank: Option<u32>,
    host: String,
}

impl Origin {
    /// From `lanescope: pid 12, rank 3, host node1`.
    pub fn parse(text: &str) -> Option<Self> {
        let (numbers, host) = text.strip_prefix("lanescope: pid ")?.split_once(", host ")?;
        let (pid, rank) = numbers.split_once(", rank ").unwrap_or((numbers, ""));
        Some(Self { pid: pid.parse().ok()?, rank: rank.parse().ok(), host: host.into() })
    }

    pub fn tid(&self, written_pid: u32, written_tid: u32) -> u32 {
        match written_tid {
            _ if written_tid == written_pid => self.pid,
            TID_FOR_ZERO => 0,
            _ => written_tid,
        }
    }

    pub fn restore(&self, process: &mut Process) {
        (process.pid, process.rank, process.host) = (self.pid, self.rank, self.host.clone());
        if let Some(command) =
            self.rank.and_then(|rank| process.command.strip_prefix(&format!("rank {rank}: ")))
        {
            process.command = command.into();
        }
    }
}

/// Holds those of a thread's spans that do not nest with its calls.
pub struct SideTrack {
    pub tid: u32,
    pub detached: bool,
}

pub fn side_track(name: &str) -> Option<SideTrack> {
    let (what, tid) = name.split_once(" of thread ")?;
    let side = SideTrack { tid: tid.parse().ok()?, detached: what == "ranges" };
    matches!(what, "markers" | "overlapping calls" | "ranges").then_some(side)
}

/// For the exports of version 0.1, which drew samples and did not carry them.
pub const SAMPLES_NOT_READ: Reason =
    Reason::new(LossCode::NotRead, "slices that were drawn from samples are not read");

pub fn is_track_of_samples(name: &str) -> bool {
    name.starts_with("samples of thread ")
}

/// Of a counter, as in `device 0: power`.
pub fn device_and_name(counter: &str) -> (Option<&str>, &str) {
    let parts = counter.strip_prefix("device ").and_then(|rest| rest.split_once(": "));
    parts.map_or((None, counter), |(device, name)| (Some(device), name))
}

/// The row that one of Chrome's events carries as its arguments.
pub fn carried_record(event: &str) -> Option<&str> {
    #[derive(Deserialize)]
    struct Carrier<'a> {
        #[serde(borrow)]
        args: &'a RawValue,
    }
    serde_json::from_str::<Carrier>(event).ok().map(|carrier| carrier.args.get())
}

/// Whether the record is an allocation or a kernel's count. AMD's formats have lists of those too, which an export
/// that carries them has only for AMD's readers.
pub fn carries_what_amd_lists(json: &str) -> bool {
    serde_json::from_str(json)
        .is_ok_and(|record: Record| matches!(record.row, Row::Allocations(_) | Row::KernelMetrics(_)))
}
