//! Tells which of a run's processes a pid meant at some time.

use lanescope_model::{Process, ProcessId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Owner {
    process: ProcessId,
    start_ns: i64,
}

/// The processes that had each pid of each host, in order of their start.
#[derive(Default, Serialize, Deserialize)]
pub struct Pids(FxHashMap<String, FxHashMap<u32, Vec<Owner>>>);

impl Pids {
    /// The processes must be in order of their start.
    pub fn of(processes: &[Process]) -> Self {
        let mut pids = Self::default();
        for process in processes {
            let of_host = pids.0.entry(process.host.clone()).or_default();
            of_host.entry(process.pid).or_default().push(Owner {
                process: process.id,
                start_ns: process.start_ns,
            });
        }
        pids
    }

    /// Returns `None` if no process of the run had taken the pid by then.
    pub fn owner_at(&self, host: &str, pid: u32, time_ns: i64) -> Option<ProcessId> {
        let owners = self.0.get(host)?.get(&pid)?;
        let started = owners.partition_point(|owner| owner.start_ns <= time_ns);
        owners[..started].last().map(|owner| owner.process)
    }
}
