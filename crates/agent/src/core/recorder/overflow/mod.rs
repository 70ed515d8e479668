//! Saves a lane that has no window, and turns it into a flight recorder when the disk's reserve is
//! reached.
//!
//! Until then this costs nothing for each event: a long lane is only cut into parts. Once the disk
//! is short, the oldest part is read back and replaced by a [`summary`] of what later events need
//! from it.

mod claim;
mod summary;

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use lanescope_format::pool::Pool;
use lanescope_format::pool::saver::{Store, Tail};
use lanescope_format::run::disk::{MIN_PART_BYTES, Room};
use lanescope_format::run::lane::Identity;
use lanescope_format::run::parts::LaneParts;
use lanescope_format::run::trim::ended;
use lanescope_format::settings::Settings;
use rustix::io::Errno;

use self::summary::{Cut, Summariser};
use super::disk_watch::{DiskWatch, LaneSize};
use super::part_writer::{OpenPart, PartWriter};

/// While the disk is short, this many old bytes are read for each new one, so that dropping outruns
/// writing.
const READ_PER_WRITTEN: u64 = 8;
/// Between two saves this much is read. It takes some tens of milliseconds, for which the pool has
/// room.
const READ_BETWEEN_SAVES: u64 = 2 << 20;
const MAX_SWEEP_PAUSE: Duration = Duration::from_secs(60);

pub struct Overflow {
    settings: &'static Settings,
    identity: &'static Identity,
    pool: &'static Pool,
    disk: DiskWatch,
    parts: LaneParts,
    /// This is `None` while blocks go to the lane file itself.
    last_part: Option<PartWriter>,
    /// When each file that is still there was closed, the oldest first.
    closed_at: VecDeque<SystemTime>,
    summary_bytes: u64,
    /// The summary that is being made, of this lane or of that of a process that has ended.
    summariser: Option<Summariser>,
    /// When the processes that have ended were last found to have no part to drop.
    fruitless_sweep: Option<Instant>,
}

impl Overflow {
    pub fn new(
        settings: &'static Settings,
        identity: &'static Identity,
        pool: &'static Pool,
    ) -> Self {
        Self {
            settings,
            identity,
            pool,
            disk: DiskWatch::new(settings),
            parts: LaneParts::new(&settings.run_folder, identity),
            last_part: None,
            closed_at: VecDeque::new(),
            summary_bytes: 0,
            summariser: None,
            fruitless_sweep: None,
        }
    }

    fn size(&self) -> LaneSize {
        let length = self.pool.lane_length();
        LaneSize {
            length,
            bytes: self.summary_bytes + length - self.parts.summary().unwrap_or(0),
        }
    }

    fn last_file_bytes(&self) -> u64 {
        self.pool.lane_length() - self.last_part.as_ref().map_or(0, |part| part.offset)
    }

    /// Writes one block. If the disk is full, old events are dropped only for a save that
    /// `is_urgent`, since the disk may soon have room again.
    pub fn write(
        &mut self,
        mut lane: Tail,
        block: &[u8],
        offset: u64,
        is_urgent: bool,
    ) -> Result<(), Errno> {
        let coming_bytes = block.len() as u64;
        self.keep_reserve_free(coming_bytes, READ_PER_WRITTEN * coming_bytes);
        loop {
            let written =
                self.disk
                    .admit(block, self.size())
                    .and_then(|()| match &mut self.last_part {
                        Some(part) => part.write(block, offset),
                        None => lane.write(block, offset),
                    });
            if !written.is_err_and(|error| is_urgent && self.make_room_after(error, coming_bytes)) {
                return written;
            }
        }
    }

    /// Must come before [`Self::write`] and [`Self::between_saves`]. It takes what the same thread
    /// had from [`Self::end_turn`].
    pub fn begin_turn(&mut self, kept: Option<OpenPart>) {
        if let Some(part) = &mut self.last_part {
            part.reuse_file(kept);
        }
    }

    /// Hands over the only descriptor that is open. Its number would mean another file to the next
    /// thread.
    pub fn end_turn(&mut self) -> Option<OpenPart> {
        self.last_part.as_mut()?.take_file()
    }

    /// Gives room back even when there is nothing to save, since the program may be filling the
    /// disk. Returns whether there is more to do.
    pub fn between_saves(&mut self) -> bool {
        self.keep_reserve_free(0, READ_BETWEEN_SAVES);
        self.summariser.is_some()
    }

    /// Begins a new part if the last is full, and drops old events if the disk is short. It reads
    /// about `budget` bytes of old blocks at most. A block of `coming_bytes` is about to be
    /// written.
    fn keep_reserve_free(&mut self, coming_bytes: u64, mut budget: u64) {
        while self.size().bytes >= MIN_PART_BYTES {
            let room = self.disk.room(self.size());
            // Each summary copies all names, which must not come to outweigh the events that it
            // replaces.
            let is_full = self.last_file_bytes()
                >= room
                    .part_bytes(self.size().bytes)
                    .max(2 * self.summary_bytes);
            let is_only_way = self.closed_at.is_empty()
                && room.shortfall() > room.free
                && coming_bytes >= room.bytes_worth_keeping();
            if is_full || is_only_way && self.last_file_bytes() > 0 {
                self.begin_part();
            }
            if self.summariser.is_none() && room.shortfall() > 0 {
                let cut = Cut {
                    keep_bytes: room.bytes_worth_keeping(),
                    is_forced: false,
                };
                self.summariser = self.choose_what_to_drop(room, cut, coming_bytes);
            }
            if !self.summarise(&mut budget) {
                return;
            }
        }
    }

    /// Drops old events at once after a write has failed for want of room, so that the newest can
    /// be saved. It returns whether any were dropped.
    fn make_room_after(&mut self, error: Errno, coming_bytes: u64) -> bool {
        let room = self.disk.room_after_failure(error, self.size());
        let Some(room) = room.filter(|_| self.size().bytes >= MIN_PART_BYTES) else {
            return false;
        };
        if self.closed_at.is_empty() && self.last_file_bytes() > 0 {
            self.begin_part();
        }
        if self.summariser.is_none() {
            let cut = Cut {
                keep_bytes: room.bytes_worth_keeping(),
                is_forced: true,
            };
            self.summariser = self.choose_what_to_drop(room, cut, coming_bytes);
        }
        self.summarise(&mut { u64::MAX })
    }

    /// Begins a new part. If that fails, the present file goes on, and a save says what is wrong
    /// with the disk.
    fn begin_part(&mut self) {
        if let Ok(part) = PartWriter::begin(&self.parts, self.pool, &[]) {
            self.parts.offsets.push(part.offset);
            self.closed_at.push_back(SystemTime::now());
            self.last_part = Some(part);
        }
    }

    /// Chooses the lane to summarise next. Older events of processes that have ended go before this
    /// lane's own.
    fn choose_what_to_drop(
        &mut self,
        mut room: Room,
        cut: Cut,
        coming_bytes: u64,
    ) -> Option<Summariser> {
        let own_oldest = self
            .closed_at
            .front()
            .copied()
            .filter(|_| self.size().bytes > 2 * cut.keep_bytes);
        let of_ended = self.sweep_ended_processes(room, own_oldest);
        if !cut.is_forced {
            self.disk.forget();
            room = self.disk.room(self.size());
        }
        (room.shortfall() > 0).then_some(())?;
        of_ended
            .and_then(|parts| {
                Summariser::new(
                    parts,
                    None,
                    Cut {
                        is_forced: false,
                        ..cut
                    },
                )
            })
            .or_else(|| {
                Summariser::new(
                    self.parts.clone(),
                    Some(self.pool.lane_length() + coming_bytes),
                    cut,
                )
            })
    }

    /// Removes old lanes of processes that have ended, and returns one of theirs that has a part to
    /// drop.
    fn sweep_ended_processes(
        &mut self,
        room: Room,
        before: Option<SystemTime>,
    ) -> Option<LaneParts> {
        // A shared file system can stay under the reserve for days, and must not be listed by every
        // rank all that time.
        let pause = Duration::from_millis(room.free >> 20).min(MAX_SWEEP_PAUSE);
        if self
            .fruitless_sweep
            .is_some_and(|time| time.elapsed() < pause)
        {
            return None;
        }
        let found =
            ended::remove_oldest(&self.settings.run_folder, &self.identity.host, room, before);
        self.fruitless_sweep = found.is_none().then(Instant::now);
        found
    }

    /// Works on the summary in hand. It returns whether that was finished, and so some room made.
    fn summarise(&mut self, budget: &mut u64) -> bool {
        let Some(mut summariser) = self.summariser.take() else {
            return false;
        };
        match summariser.read(budget) {
            Ok(false) => self.summariser = Some(summariser),
            Ok(true) => {
                let Ok(replaced) = summariser.replace() else {
                    return false;
                };
                if replaced.parts.stem == self.parts.stem {
                    self.parts.summaries = replaced.parts.summaries;
                    self.parts.offsets = self.parts.current_offsets().into();
                    self.summary_bytes = replaced.summary_bytes;
                    self.closed_at.pop_front();
                }
                self.disk.forget();
                return true;
            }
            Err(_) => {}
        }
        false
    }
}
