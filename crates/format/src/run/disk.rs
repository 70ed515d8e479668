//! The room on the run's disk. A recording leaves a reserve of it free for the program, and drops its oldest events
//! rather than take from that.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::process::{Resource, getegid, geteuid, getrlimit};

/// An empty file in the run, once events have been dropped for the reserve's sake.
pub const MARKER_FILE_NAME: &str = "run.cramped";
pub const LOSS_REASON: &str = "the run's disk is nearly full, so the oldest events were dropped to leave room for the program";
pub const LOSS_FIX: &str =
    "record to a larger disk (-o), or record less (--throttle, --python off, --keep)";

/// A lane is not cut into smaller parts than this.
pub const MIN_PART_BYTES: u64 = 32 << 10;

/// A lane is not cut to fit a lower `ulimit -f` than this. A busy process would make hundreds of thousands of files
/// an hour, and take the inodes that the program needs. What does not fit is dropped and counted.
const MIN_FILE_SIZE_LIMIT: u64 = 1 << 20;

/// What a recording leaves free. It is fixed as the recording begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reserve {
    pub bytes: u64,
    /// Whether the user or their group has a quota on the disk, so that it is worth asking for it again.
    pub has_quota: bool,
}

impl Reserve {
    pub fn for_run_in(folder: &Path) -> Self {
        let quota_left = quota_left(folder);
        let bytes = |space: Space| {
            reserve_bytes(space.total, space.free.min(quota_left.unwrap_or(u64::MAX)))
        };
        Self {
            bytes: Space::of(folder).map_or(0, bytes),
            has_quota: quota_left.is_some(),
        }
    }

    /// Asks the file system how much is free now.
    pub fn measure(self, folder: &Path) -> Room {
        let limits = [
            Space::of(folder).map(|space| space.free),
            self.has_quota.then(|| quota_left(folder)).flatten(),
        ];
        Room {
            free: limits.into_iter().flatten().min().unwrap_or(u64::MAX),
            reserve: self.bytes,
        }
    }
}

/// A tenth of the disk, from 4 GiB to 1 TiB, since checkpoints grow with the machine. A disk that is small or already
/// nearly full must still take a run, so the reserve is never more than half of what is free.
fn reserve_bytes(total: u64, free: u64) -> u64 {
    (total / 10).clamp(4 << 30, 1 << 40).min(free / 2)
}

struct Space {
    total: u64,
    free: u64,
}

impl Space {
    /// `None` if the file system does not say. One that has a quota for the folder gives the quota's figures.
    fn of(folder: &Path) -> Option<Self> {
        let space = rustix::fs::statvfs(folder)
            .ok()
            .filter(|space| space.f_blocks > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(space.f_frsize);
        Some(Self {
            total: bytes(space.f_blocks),
            free: bytes(space.f_bavail),
        })
    }
}

/// The bytes that the quotas of the user and their group still allow, where the kernel tells: on local disks, from Linux 5.14.
fn quota_left(folder: &Path) -> Option<u64> {
    const USER: i32 = 0;
    const GROUP: i32 = 1;
    const LIMIT_UNIT_BYTES: u64 = 1024;
    let folder = File::open(folder).ok()?;
    let left = |(kind, id): (i32, u32)| {
        // SAFETY: zeros are a valid `dqblk`, and the kernel writes no more than one.
        let quota = unsafe {
            let mut quota: libc::dqblk = std::mem::zeroed();
            let command = libc::QCMD(libc::Q_GETQUOTA, kind);
            (libc::syscall(
                libc::SYS_quotactl_fd,
                folder.as_raw_fd(),
                command,
                id,
                &raw mut quota,
            ) == 0)
                .then_some(quota)?
        };
        let limit = [quota.dqb_bsoftlimit, quota.dqb_bhardlimit]
            .into_iter()
            .filter(|limit| *limit > 0)
            .min()?;
        Some(
            limit
                .saturating_mul(LIMIT_UNIT_BYTES)
                .saturating_sub(quota.dqb_curspace),
        )
    };
    [(USER, geteuid().as_raw()), (GROUP, getegid().as_raw())]
        .into_iter()
        .filter_map(left)
        .min()
}

/// The disk at one moment.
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

    /// How much of its newest events a process keeps whatever the shortfall. When it is the program or another user
    /// that fills the disk, dropping a trace that is tiny beside what is still free, or beside the reserve that it
    /// is meant to restore, would help nobody.
    pub fn bytes_worth_keeping(self) -> u64 {
        (self.free / 64)
            .max(self.reserve / 1024)
            .clamp(MIN_PART_BYTES / 2, 256 << 20)
    }

    /// The size at which a lane that takes `lane_bytes` should begin a new part, since events are dropped a part at a time.
    ///
    /// A part is a small share of what the lane may come to hold. On a large disk parts grow with the lane: a short run
    /// stays one file, a long one has few, and there is always an old part to drop if the disk fills suddenly.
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

/// Lets readers and the launcher know that events have been dropped. The file is empty, so a full disk can take it.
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
            let (reserve, mut lane_bytes, mut parts) = (free / 2, 0, 0);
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
