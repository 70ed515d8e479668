//! A stream is one writer's events, in order, across as many chunks as they take. When there is no
//! room the writer waits, and it drops events, which are counted, only while saving fails.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_format::pool::{ChunkWriter, Claim, Class, Pool, Size};
use lanescope_format::record::{MarkerId, Record, StreamId};
use lanescope_format::time::{Nanos, Ticks};
use lanescope_format::word::{Head, Word};

use super::Recorder;
use super::saver_thread::SaverThread;
use crate::core::{clock, os};

/// The right to write, which [`Thread::with_access`](super::Thread::with_access) grants.
pub struct Access {
    pub recorder: &'static Recorder,
    pub saver: &'static SaverThread,
    /// Whether the writer is a signal handler that has interrupted the recorder.
    pub interrupted: bool,
}

/// Zeroed memory is a valid stream, equal to [`Stream::NEW`].
pub struct Stream {
    pub chunk: ChunkWriter,
    /// How many words the stream wrote before its present chunk.
    position: u64,
    /// The id is 0 until the stream is first used.
    id: u32,
    markers: u32,
    /// Whether events were dropped, and no [`Record::Gap`] says so yet.
    has_gap: bool,
    pace: Pace,
}

/// A new chunk needs this much room for a gap record and a wait, which may come before the event
/// itself.
const SLACK_WORDS: usize = 4;

/// Tells a busy stream, which gets large chunks, from one that would only leave them mostly empty.
struct Pace {
    /// The stream's position and the time when the present stretch began. Both wrap.
    position: u32,
    time_ms: u32,
    is_busy: bool,
}

impl Pace {
    /// A stream is busy if its last stretch of this many words came at this rate or faster.
    const STRETCH_WORDS: u32 = 2048;
    const BUSY_WORDS_PER_MS: u32 = 100;

    fn is_busy_at(&mut self, position: u64) -> bool {
        let words = (position as u32).wrapping_sub(self.position);
        if position == 0 || words >= Self::STRETCH_WORDS {
            let time_ms = (Nanos::now().0 / 1_000_000) as u32;
            let is_busy = time_ms.wrapping_sub(self.time_ms) < words / Self::BUSY_WORDS_PER_MS;
            *self = Self {
                position: position as u32,
                time_ms,
                is_busy,
            };
        }
        self.is_busy
    }
}

impl Stream {
    pub const NEW: Self = Self {
        chunk: ChunkWriter::NONE,
        position: 0,
        id: 0,
        markers: 0,
        has_gap: false,
        pace: Pace {
            position: 0,
            time_ms: 0,
            is_busy: false,
        },
    };

    pub fn is_started(&self) -> bool {
        self.id != 0
    }

    pub fn began(&self, marker: MarkerId) -> bool {
        marker.stream.0 == self.id
    }

    fn id(&mut self) -> StreamId {
        // A forked child counts on, so its markers cannot be taken for those that it inherited.
        static NEXT: AtomicU32 = AtomicU32::new(1);
        if self.id == 0 {
            self.id = NEXT.fetch_add(1, Relaxed);
        }
        StreamId(self.id)
    }

    pub fn next_marker(&mut self) -> MarkerId {
        self.markers = self.markers.wrapping_add(1);
        MarkerId {
            stream: self.id(),
            serial: self.markers,
        }
    }

    pub fn write_head(&mut self, access: &Access, head: Head) {
        self.write(
            access,
            Class::Thread,
            || 1,
            |chunk, now| chunk.write_head(head, now),
        );
    }

    /// Returns false if the record was dropped, which is counted.
    pub fn write_record(&mut self, access: &Access, class: Class, mut record: Record) -> bool {
        let count = record.cut_to_limits();
        if count > 0 {
            self.write_record(
                access,
                class,
                Record::Loss {
                    code: LossCode::NamesMissing,
                    reason: "names were cut for their length".into(),
                    count,
                },
            );
        }
        let words = || 1 + record.encoded_len().div_ceil(size_of::<Word>());
        self.write(access, class, words, |chunk, now| {
            chunk.write_record(&record, now)
        })
    }

    /// Writes a record if there is room at once, and returns whether there was. This is for the
    /// saver itself, which must not wait. The record must fit a small chunk.
    pub fn try_write(&mut self, pool: &'static Pool, class: Class, record: Record) -> bool {
        self.chunk.write_record(&record, clock::now()) || {
            self.position += self.chunk.release();
            let claim = Claim {
                class,
                stream: self.id(),
                tid: 0,
                position: self.position,
                clock: clock::pair(),
            };
            self.chunk = pool.claim(Size::Small, claim).unwrap_or(ChunkWriter::NONE);
            self.chunk.write_record(&record, claim.clock.ticks)
        }
    }

    fn write(
        &mut self,
        access: &Access,
        class: Class,
        words: impl FnOnce() -> usize,
        put: impl Fn(&mut ChunkWriter, Ticks) -> bool,
    ) -> bool {
        if put(&mut self.chunk, clock::now()) {
            return true;
        }
        self.release(access);
        let pool = access.saver.pool;
        let Some((size, now)) = self.claim(access, class, words() + SLACK_WORDS) else {
            pool.count_dropped(1);
            self.has_gap = true;
            return false;
        };
        if std::mem::take(&mut self.has_gap) {
            self.chunk.write_record(&Record::Gap, now);
        }
        let written = put(&mut self.chunk, now);
        if pool.is_crowded(size) {
            self.release(access);
        }
        written
    }

    /// Claims a new chunk, and waits for room for as long as saving works. Small chunks serve a
    /// stream until it proves busy, and always in a run that is followed, where they keep the
    /// backlog short.
    fn claim(&mut self, access: &Access, class: Class, words: usize) -> Option<(Size, Ticks)> {
        let Access {
            recorder,
            saver,
            interrupted,
        } = *access;
        if self.has_gap && saver.is_stalled() {
            return None;
        }
        if recorder.is_followed() && saver.pool.needs_saving() && !saver.is_stalled() {
            saver.save_now(interrupted, Duration::MAX);
        }
        saver.help_if_behind();
        let fits_small = words <= Size::Small.words();
        let is_busy = class != Class::Definitions && self.pace.is_busy_at(self.position);
        if !fits_small
            || is_busy && !recorder.is_followed() && saver.pool.make_room_for_writer(Size::Large)
        {
            let large = self.claim_of_size(access, class, Size::Large);
            if large.is_some() || !fits_small {
                return large;
            }
        }
        saver.pool.make_room_for_writer(Size::Small);
        self.claim_of_size(access, class, Size::Small)
    }

    fn claim_of_size(
        &mut self,
        access: &Access,
        class: Class,
        size: Size,
    ) -> Option<(Size, Ticks)> {
        let Access {
            saver, interrupted, ..
        } = *access;
        let tid = if class == Class::Thread { os::tid() } else { 0 };
        loop {
            let claim = Claim {
                class,
                stream: self.id(),
                tid,
                position: self.position,
                clock: clock::pair(),
            };
            if let Some(chunk) = saver.pool.claim(size, claim) {
                self.chunk = chunk;
                return Some((size, claim.clock.ticks));
            }
            if saver.is_stalled() || !saver.wait_for_room(size, interrupted) {
                return None;
            }
        }
    }

    pub fn release(&mut self, access: &Access) {
        if self.chunk.holds_chunk() {
            self.position += self.chunk.release();
            access.saver.nudge();
        }
    }
}
