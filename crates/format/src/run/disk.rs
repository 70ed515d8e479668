//! The room on the run's disk. A recording leaves a reserve of it free for the program, and drops
//! its oldest events rather than take from that.

use std::fs::File;
use std::path::Path;

use lanescope_sys::disk::{Space, quota_left};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// This empty file appears in the run once events have been dropped to keep the reserve free.
pub const MARKER_FILE_NAME: &str = "run.cramped";
pub const LOSS_REASON: &str = "the run's disk is nearly full, so the oldest events were dropped to leave room for the program";
pub const LOSS_FIX: &str =
    "record to a larger disk (-o), or record less (--throttle, --python off, --keep)";

/// A lane is not cut into smaller parts than this.
pub const MIN_PART_BYTES: u64 = 32 << 10;

/// A lane is not cut to fit a lower `ulimit -f` than this. A busy process would make hundreds of
/// thousands of files an hour, and take the inodes that the program needs. What does not fit is
/// dropped and counted.
const MIN_FILE_SIZE_LIMIT: u64 = 1 << 20;

/// What a recording leaves free. It is fixed as the recording begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserve {
    pub bytes: u64,
    /// Whether the user or their group has a quota on the disk, so that it is worth asking for it
    /// again.
    pub has_quota: bool,
}

impl Reserve {
    /// Works out the reserve for a run that is about to begin in `folder`.
    pub fn for_run_in(folder: &Path) -> Self {
        let quota_left = quota_left(folder);
        let bytes = |space: Space| {
            reserve_bytes(
                space.total_bytes,
                space.free_bytes.min(quota_left.unwrap_or(u64::MAX)),
            )
        };
        Self {
            bytes: Space::of(folder).unwrap_or_default().map_or(0, bytes),
            has_quota: quota_left.is_some(),
        }
    }

    /// Asks the file system how much is free now.
    pub fn measure(self, folder: &Path) -> Room {
        let limits = [
            Space::of(folder)
                .unwrap_or_default()
                .map(|space| space.free_bytes),
            self.has_quota.then(|| quota_left(folder)).flatten(),
        ];
        Room {
            free: limits.into_iter().flatten().min().unwrap_or(u64::MAX),
            reserve: self.bytes,
        }
    }
}

/// A tenth of the disk, from 4 GiB to 1 TiB, since checkpoints grow with the machine. A disk that
/// is small or already nearly full must still take a run, so the reserve is never more than half of
/// what is free.
fn reserve_bytes(total: u64, free: u64) -> u64 {
    (total / 10).clamp(4 << 30, 1 << 40).min(free / 2)
}

/// The free bytes of the disk at one moment, and how many of them are reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub free: u64,
    pub reserve: u64,
}

impl Room {
    /// What the recording may still write before it reaches the reserve.
    pub fn headroom(self) -> u64 {
        self.free.saturating_sub(self.reserve)
    }

    /// What the recording should give back.
    pub fn shortfall(self) -> u64 {
        self.reserve.saturating_sub(self.free)
    }

    /// How much of its newest events a process keeps whatever the shortfall. When it is the program
    /// or another user that fills the disk, dropping a trace that is tiny beside what is still
    /// free, or beside the reserve that it is meant to restore, would help nobody.
    pub fn bytes_worth_keeping(self) -> u64 {
        (self.free / 64)
            .max(self.reserve / 1024)
            .clamp(MIN_PART_BYTES / 2, 256 << 20)
    }

    /// The size at which a lane that takes `lane_bytes` should begin a new part, since events are
    /// dropped a part at a time.
    ///
    /// A part is a small share of what the lane may come to hold. On a large disk parts grow with
    /// the lane: a short run stays one file, a long one has few, and there is always an old part to
    /// drop if the disk fills suddenly.
    pub fn part_bytes(self, lane_bytes: u64) -> u64 {
        let share = lane_bytes.max(self.headroom()) / 16;
        // A part ends with the block that passes its size, which must still fit under `ulimit -f`.
        let limit = getrlimit(Resource::Fsize)
            .current
            .filter(|limit| *limit >= MIN_FILE_SIZE_LIMIT);
        let allowed = limit.map_or(u64::MAX, |limit| limit / 2);
        share
            .min(allowed)
            .clamp(MIN_PART_BYTES, (lane_bytes / 4).clamp(64 << 20, 1 << 30))
    }
}

/// Lets readers and the launcher know that events have been dropped. The file is empty, so a full
/// disk can take it.
pub fn mark_cramped(run: &Path) {
    let _ = File::create_new(run.join(MARKER_FILE_NAME));
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;
    const TIB: u64 = 1 << 40;

    #[test]
    fn the_reserve_suits_each_size_of_disk() {
        assert_eq!(reserve_bytes(4 * MIB, 4 * MIB), 2 * MIB);
        assert_eq!(reserve_bytes(20 * GIB, 15 * GIB), 4 * GIB);
        assert_eq!(reserve_bytes(500 * GIB, 400 * GIB), 50 * GIB);
        assert_eq!(reserve_bytes(500 * GIB, 2 * GIB), GIB);
        assert_eq!(reserve_bytes(1024 * TIB, 100 * TIB), TIB);
    }

    #[test]
    fn a_lane_has_few_parts_on_any_disk() {
        for (free, most_parts) in [(4 * MIB, 40), (10 * GIB, 40), (200 * GIB, 130)] {
            let reserve = free / 2;
            let mut lane_bytes = 0;
            let mut parts = 0;
            while lane_bytes < free - reserve {
                lane_bytes += Room {
                    free: free - lane_bytes,
                    reserve,
                }
                .part_bytes(lane_bytes);
                parts += 1;
            }
            assert!(
                (16..most_parts).contains(&parts),
                "{parts} parts on {free} bytes"
            );
        }
    }
}
