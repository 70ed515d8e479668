//! The owner's end of a chunk. An event is written whole, then published with one release store.

use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::Ordering::Release;

use super::{AtomicU32, Pool, Size};
use crate::record::Record;
use crate::time::Ticks;
use crate::word::{Head, Tag, Word};

/// Appends events to the one chunk that it owns. All zeros is [`ChunkWriter::NONE`].
///
/// Dropping a writer does not give its chunk back; [`Self::release`] does.
pub struct ChunkWriter {
    words: *mut Word,
    published: *const AtomicU32,
    last: Ticks,
    len: u32,
    capacity: u32,
    index: u32,
    pool: Option<&'static Pool>,
}

// SAFETY: the pointers lead into a pool that lives for ever, at a chunk that only this writer owns.
unsafe impl Send for ChunkWriter {}

impl ChunkWriter {
    /// This offset and the next four are for the machine code that does what
    /// [`Self::try_write_head`] does.
    pub const WORDS: usize = offset_of!(Self, words);
    pub const PUBLISHED: usize = offset_of!(Self, published);
    pub const LAST: usize = offset_of!(Self, last);
    pub const LEN: usize = offset_of!(Self, len);
    pub const CAPACITY: usize = offset_of!(Self, capacity);

    /// A writer that owns no chunk, so that nothing fits.
    pub const NONE: Self = Self {
        words: ptr::null_mut(),
        published: ptr::null(),
        last: Ticks(0),
        len: 0,
        capacity: 0,
        index: 0,
        pool: None,
    };

    pub(super) fn new(pool: &'static Pool, index: usize, base: Ticks) -> Self {
        Self {
            words: pool.words_of(index),
            published: &pool.slots[index].len,
            last: base,
            len: 0,
            capacity: Size::of(index).words() as u32,
            index: index as u32,
            pool: Some(pool),
        }
    }

    /// The fast path. Returns false, having written nothing, if [`Self::write_head`] is needed.
    #[inline(always)]
    pub fn try_write_head(&mut self, head: Head, now: Ticks) -> bool {
        match u32::try_from(now.0.wrapping_sub(self.last.0)) {
            Ok(delta) if self.len < self.capacity => {
                self.last = now;
                self.publish(Word { head, delta }, 1);
                true
            }
            _ => false,
        }
    }

    /// Writes a call or a return, however long ago the last event was. Returns false if the chunk
    /// is full.
    pub fn write_head(&mut self, head: Head, now: Ticks) -> bool {
        self.catch_up(now)
            .is_some_and(|now| self.try_write_head(head, now))
    }

    /// Writes a record, or returns false if it does not fit.
    pub fn write_record(&mut self, record: &Record, now: Ticks) -> bool {
        let Some(now) = self.catch_up(now) else {
            return false;
        };
        let free_bytes = (self.capacity - self.len - 1) as usize * size_of::<Word>();
        // SAFETY: these are the unpublished words after the next one, which `catch_up` found to
        // exist.
        let room = unsafe {
            std::slice::from_raw_parts_mut(self.words.add(self.len as usize + 1).cast(), free_bytes)
        };
        let Some(len) = record.encode(room) else {
            return false;
        };
        let head = Head::new(Tag::Record, len as u32);
        let delta = (now.0 - self.last.0) as u32;
        self.last = now;
        self.publish(Word { head, delta }, head.words() as u32);
        true
    }

    /// Makes sure of a free word, and of a time for it whose delta fits 32 bits. Time never runs
    /// backwards.
    fn catch_up(&mut self, now: Ticks) -> Option<Ticks> {
        let now = now.max(self.last);
        let elapsed = now.0 - self.last.0;
        if elapsed > u64::from(u32::MAX) && self.len < self.capacity {
            self.last = now;
            self.publish(
                Word {
                    head: Head::new(Tag::Wait, (elapsed >> 32) as u32),
                    delta: elapsed as u32,
                },
                1,
            );
        }
        (self.len < self.capacity).then_some(now)
    }

    #[inline(always)]
    fn publish(&mut self, first: Word, words: u32) {
        // SAFETY: every caller has checked that `len < capacity`, which also means that a chunk is
        // owned.
        unsafe {
            self.words.add(self.len as usize).write(first);
            self.len += words;
            (*self.published).store(self.len, Release);
        }
    }

    #[cfg(test)]
    pub(super) fn next_word(&self) -> *const Word {
        self.words.wrapping_add(self.len as usize)
    }

    pub fn holds_chunk(&self) -> bool {
        self.pool.is_some()
    }

    /// Hands the chunk to the saver, and returns how many words it holds.
    pub fn release(&mut self) -> u64 {
        let writer = std::mem::replace(self, Self::NONE);
        if let Some(pool) = writer.pool {
            pool.release(writer.index as usize);
        }
        writer.len.into()
    }
}
