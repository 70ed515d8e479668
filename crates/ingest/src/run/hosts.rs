//! Brings the hosts' clocks onto one: by their wall clocks, and then by any fit to what their ranks
//! exchanged. `run.clocks` keeps the fits, since finding them takes a pass over the run.

use std::collections::BTreeMap;
use std::path::Path;

use lanescope_format::run::CLOCKS_FILE;
use serde::{Deserialize, Serialize};

use super::catalog::Recording;
use super::clock::{Shift, TIME_LIMIT};
use super::{Losses, read_small, replace_file};
use lanescope_model::{ClockOffsets, Fit, HostClock, LossCode, ProcessId};

const MAX_FILE_BYTES: usize = 64 << 20;
/// No working clock drifts more, so a fit beyond this is not believed.
const MAX_DRIFT_PPM: f64 = 10_000.0;

/// A fit for each clock, in the order of [`Header::clocks`](crate::Header::clocks).
#[derive(Serialize, Deserialize)]
pub struct Fits {
    /// The total size of the lanes that were fitted. The fits are stale once that changes.
    pub lane_bytes: u64,
    pub fits: Vec<Fit>,
}

impl Fits {
    pub fn read(folder: &Path) -> Option<Self> {
        let bytes = read_small(&folder.join(CLOCKS_FILE), MAX_FILE_BYTES)?;
        postcard::from_bytes(&zstd::bulk::decompress(&bytes, MAX_FILE_BYTES).ok()?).ok()
    }

    /// Keeps the fits in the run. If its folder cannot take them, they serve only this command.
    pub fn write(&self, folder: &Path) {
        let _ = replace_file(folder, CLOCKS_FILE, self);
    }
}

/// The trace's clock is the monotonic clock of the host that started first. With `wall_clock`, all
/// of it is then moved by one amount, so a step of the wall clock changes no duration. Returns each
/// clock, by its boot id.
pub fn align(
    recordings: &mut [Recording],
    wall_clock: bool,
    fits: &[Fit],
) -> (ClockOffsets, Vec<(String, HostClock)>) {
    recordings.sort_by_key(|recording| recording.identity.start_since_unix_epoch);
    let first_boot_ns = recordings.first().map_or(0, Recording::boot_ns);
    let shift_ns = if wall_clock { first_boot_ns } else { 0 };
    let mut shifts = BTreeMap::new();
    let mut clocks = Vec::new();
    for recording in recordings {
        recording.shift = *shifts
            .entry(recording.identity.boot_id.clone())
            .or_insert_with_key(|boot_id| {
                let fit = fits
                    .get(clocks.len())
                    .copied()
                    .filter(|fit| fit.drift_ppm.abs() < MAX_DRIFT_PPM)
                    .unwrap_or_default();
                clocks.push((
                    boot_id.clone(),
                    HostClock {
                        host: recording.identity.host.clone(),
                        fit,
                        processes: Vec::new(),
                    },
                ));
                let offset_ns = (recording.boot_ns() - first_boot_ns).saturating_add(fit.offset_ns);
                Shift {
                    offset_ns: offset_ns.clamp(-TIME_LIMIT, TIME_LIMIT) + shift_ns,
                    drift: fit.drift_ppm / 1e6,
                    anchor_ns: recording.identity.start.nanos.0,
                }
            });
    }
    (
        ClockOffsets {
            monotonic_ns: -shift_ns,
            wall_ns: first_boot_ns - shift_ns,
        },
        clocks,
    )
}

/// Returns the rows of the table `clocks`, which has none for a single clock. `recordings` must be in
/// order of their process's id.
pub fn rows(
    clocks: Vec<(String, HostClock)>,
    recordings: &[Recording],
    losses: &mut Losses,
) -> Vec<HostClock> {
    let mut processes = BTreeMap::<_, Vec<_>>::new();
    for (recording, id) in recordings.iter().zip(0..) {
        processes
            .entry(&recording.identity.boot_id)
            .or_default()
            .push(ProcessId(id));
    }
    let reason = "collectives or messages seem to end before they begin on another host: no one offset and drift fits its clock";
    clocks.iter().for_each(|(_, clock)| {
        losses.add(
            None,
            LossCode::ClocksDisagree,
            reason,
            clock.fit.violations,
            "keep a shorter stretch, with --keep",
        )
    });
    let row = |(boot_id, clock)| HostClock {
        processes: processes.remove(&boot_id).unwrap_or_default(),
        ..clock
    };
    if clocks.len() > 1 {
        clocks.into_iter().map(row).collect()
    } else {
        Vec::new()
    }
}
