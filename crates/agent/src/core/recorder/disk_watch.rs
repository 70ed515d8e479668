//! Tracks the free room on the run's disk for one lane, without asking a shared file system at
//! every block.

use std::time::{Duration, Instant};

use lanescope_format::run::disk::{MIN_PART_BYTES, Room};
use lanescope_format::settings::Settings;
use rustix::io::Errno;

const MIN_PERIOD: Duration = Duration::from_millis(200);
const MAX_PERIOD: Duration = Duration::from_secs(10);
/// The disk is looked at again before anyone who writes this fast could have reached the reserve.
const FASTEST_BYTES_PER_MS: u64 = 10 << 20;
/// The disk is also looked at again before this many processes, each as fast as this one, could
/// have reached it.
const MOST_WRITERS: u64 = 1024;
/// A quota that refuses a smaller lane than this was used up by others, and says nothing of what
/// the lane may take.
const MIN_QUOTA_BYTES: u64 = 1 << 20;

pub struct DiskWatch {
    settings: &'static Settings,
    last: Option<Look>,
    /// The size that the lane had when a quota refused it. Network file systems tell of a quota in
    /// no other way.
    quota_bytes: Option<u64>,
    /// The most that the lane has taken of the disk.
    peak_bytes: u64,
}

/// One measurement of the disk, with the lane's length at the time.
struct Look {
    room: Room,
    time: Instant,
    lane_length: u64,
}

/// The two sizes of a lane, which differ once old events have been dropped.
#[derive(Clone, Copy)]
pub struct LaneSize {
    /// The number of bytes that were ever written to the lane.
    pub length: u64,
    /// The number of bytes that the lane takes on the disk now.
    pub bytes: u64,
}

impl Look {
    fn is_fresh(&self, lane_length: u64) -> bool {
        let headroom = self.room.headroom();
        let period =
            Duration::from_millis(headroom / FASTEST_BYTES_PER_MS).clamp(MIN_PERIOD, MAX_PERIOD);
        lane_length - self.lane_length <= headroom / MOST_WRITERS && self.time.elapsed() < period
    }
}

impl DiskWatch {
    pub fn new(settings: &'static Settings) -> Self {
        Self {
            settings,
            last: None,
            quota_bytes: None,
            peak_bytes: 0,
        }
    }

    pub fn room(&mut self, lane: LaneSize) -> Room {
        self.last.take_if(|look| !look.is_fresh(lane.length));
        let look = self.last.get_or_insert_with(|| Look {
            room: self.settings.reserve.measure(&self.settings.run_folder),
            time: Instant::now(),
            lane_length: lane.length,
        });
        let under_quota = self.quota_bytes.map(|quota| Room {
            free: quota.saturating_sub(lane.bytes),
            reserve: quota / 2,
        });
        under_quota
            .filter(|room| room.headroom() < look.room.headroom())
            .unwrap_or(look.room)
    }

    /// Fails if writing a block would take the last of the disk, as when there are so many
    /// processes that not even the newest block of each fits. A lane may always take back room that
    /// it has given up.
    pub fn admit(&mut self, block: &[u8], lane: LaneSize) -> Result<(), Errno> {
        const MIN_FREE_BLOCKS: u64 = 8;
        let bytes = lane.bytes + block.len() as u64;
        let room = self.room(lane);
        let is_last_room = room.shortfall() > 0 && room.free < MIN_FREE_BLOCKS * block.len() as u64;
        if is_last_room && bytes > self.peak_bytes.max(MIN_PART_BYTES / 2) {
            return Err(Errno::NOSPC);
        }
        self.peak_bytes = self.peak_bytes.max(bytes);
        Ok(())
    }

    /// Has the next call measure the disk again, because files have been removed.
    pub fn forget(&mut self) {
        self.last = None;
    }

    /// Returns the room to assume after a write has failed with `error`, if it failed for want of
    /// room.
    pub fn room_after_failure(&mut self, error: Errno, lane: LaneSize) -> Option<Room> {
        self.forget();
        if error == Errno::DQUOT && lane.bytes >= MIN_QUOTA_BYTES {
            self.quota_bytes = Some(lane.bytes);
        }
        matches!(error, Errno::NOSPC | Errno::DQUOT).then_some(Room {
            free: 0,
            reserve: lane.bytes / 2,
        })
    }
}
