//! Brings the hosts' clocks onto one: by their wall clocks, and then by any fit to what their ranks exchanged.
//! `run.clocks` keeps the fits, since finding them takes a pass over the run.

use std::collections::BTreeMap;
use std::path::Path;

use lanescope_format::run::CLOCKS_FILE;
use serde::{Deserialize, Serialize};

use super::catalog::Image;
use super::clock::{Shift, TIME_LIMIT};
use super::{Losses, read_small, replace_file};
use lanescope_model::{ClockOffsets, Fit, HostClock, LossCode, ProcessId};

const MAX_FILE_BYTES: usize = 64 << 20;
/// No clock that works is off by more.
const MAX_DRIFT_PPM: f64 = 10_000.0;

/// In the order of [`Header::clocks`](crate::Header::clocks).
#[derive(Serialize, Deserialize)]
pub struct Fits {
    /// They hold for as long as the lanes are this large, together.
    pub lane_bytes: u64,
    pub fits: Vec<Fit>,
}

impl Fits {
    pub fn read(folder: &Path) -> Option<Self> {
        let bytes = read_small(&folder.join(CLOCKS_FILE), MAX_FILE_BYTES)?;
        postcard::from_bytes(&zstd::bulk::decompress(&bytes, MAX_FILE_BYTES).ok()?).ok()
    }

    /// If the folder cannot take them, they serve only this once.
    pub fn write(&self, folder: &Path) {
        let _ = replace_file(folder, CLOCKS_FILE, self);
    }
}

/// The trace's clock is the monotonic clock of the host that started first. With `wall_clock`, all of it is then moved
/// by one amount, so a step of the wall clock changes no duration. Returns each clock, by its boot id.
pub fn align(
    images: &mut [Image],
    wall_clock: bool,
    fits: &[Fit],
) -> (ClockOffsets, Vec<(String, HostClock)>) {
    images.sort_by_key(|image| image.identity.start_since_unix_epoch);
    let first_boot_ns = images.first().map_or(0, Image::boot_ns);
    let shift_ns = if wall_clock { first_boot_ns } else { 0 };
    let (mut shifts, mut clocks) = (BTreeMap::new(), Vec::new());
    for image in images {
        image.shift = *shifts
            .entry(image.identity.boot_id.clone())
            .or_insert_with_key(|boot_id| {
                let fit = fits
                    .get(clocks.len())
                    .copied()
                    .filter(|fit| fit.drift_ppm.abs() < MAX_DRIFT_PPM)
                    .unwrap_or_default();
                clocks.push((
                    boot_id.clone(),
                    HostClock {
                        host: image.identity.host.clone(),
                        fit,
                        processes: Vec::new(),
                    },
                ));
                let offset_ns = (image.boot_ns() - first_boot_ns).saturating_add(fit.offset_ns);
                Shift {
                    offset_ns: offset_ns.clamp(-TIME_LIMIT, TIME_LIMIT) + shift_ns,
                    drift: fit.drift_ppm / 1e6,
                    anchor_ns: image.identity.start.nanos.0,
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

/// None, unless there are several. `images` are by process id.
pub fn rows(
    clocks: Vec<(String, HostClock)>,
    images: &[Image],
    losses: &mut Losses,
) -> Vec<HostClock> {
    let mut processes = BTreeMap::<_, Vec<_>>::new();
    for (image, id) in images.iter().zip(0..) {
        processes
            .entry(&image.identity.boot_id)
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
