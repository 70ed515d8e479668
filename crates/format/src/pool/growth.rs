//! A pool takes memory a chunk at a time as writers need it, and gives it back when they are idle.
//!
//! The pool's file is sparse. Touching a hole of it on a full file system raises SIGBUS, even for a
//! read. So nothing may look at the slot or the words of a chunk that is `ABSENT`, and the kernel
//! is asked for its pages first.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustix::io::Errno;

use super::room::{self, Need};
use super::{ABSENT, CLAIMED, FREE, Pool, Size, pages};
use crate::word::Word;

/// Up to this size a pool can be saved in the background while writers go on. More only absorbs
/// bursts.
const WORKING_BYTES: usize = 1 << 20;

impl Size {
    /// A pool always has this many chunks, so it can take any record even if it is never allowed to
    /// grow.
    const fn base_chunks(self) -> usize {
        match self {
            _ if cfg!(test) => 0,
            Self::Small => 16,
            Self::Large => 1,
        }
    }

    const fn bytes(self) -> usize {
        self.words() * size_of::<Word>()
    }
}

/// How many of a pool's chunks writers may keep between events. The rest serve any number of
/// further threads.
fn most_kept(chunks: usize) -> usize {
    chunks * 3 / 4
}

impl Pool {
    /// Gives a new pool its header and its base chunks.
    pub(super) fn allocate_base(&self) -> Result<(), Errno> {
        pages::allocate(
            std::ptr::from_ref(self).cast(),
            std::mem::offset_of!(Self, slots),
        )?;
        Size::ALL
            .into_iter()
            .try_for_each(|size| (0..size.base_chunks()).try_for_each(|_| self.add_chunk(size)))
    }

    fn present(&self, size: Size) -> usize {
        self.present[size as usize].load(SeqCst) as usize
    }

    /// The memory that the chunks take at present.
    pub fn chunk_bytes(&self) -> usize {
        Size::ALL
            .into_iter()
            .map(|size| self.present(size) * size.bytes())
            .sum()
    }

    /// Whether writers hold so many chunks that further ones must give theirs back after each
    /// event.
    pub fn is_crowded(&self, size: Size) -> bool {
        self.owned(size) > most_kept(self.present(size))
    }

    /// Grows the pool until one more writer could keep its chunk, and returns whether that worked.
    pub fn make_room_for_writer(&self, size: Size) -> bool {
        while self.owned(size) >= most_kept(self.present(size)) {
            let has_grown = if size == Size::Small {
                self.grow_for(size, Need::Thread)
            } else {
                self.grow(size)
            };
            if !has_grown {
                return false;
            }
        }
        true
    }

    /// Adds a free chunk, unless the pool has its full size or the program may need the memory.
    pub(super) fn grow(&self, size: Size) -> bool {
        self.grow_for(
            size,
            if self.chunk_bytes() < WORKING_BYTES {
                Need::Pool
            } else {
                Need::Burst
            },
        )
    }

    /// Adds a free chunk if the file system can spare it for this need.
    fn grow_for(&self, size: Size, need: Need) -> bool {
        // The pool may grow if it has no folder, or if that cannot be asked, as after a `chroot`.
        let is_short = || {
            self.home
                .folder()
                .is_some_and(|folder| room::has_room(folder, need) == Ok(false))
        };
        self.present(size) < size.indices().len() && !is_short() && self.add_chunk(size).is_ok()
    }

    fn add_chunk(&self, size: Size) -> Result<(), Errno> {
        let index = size
            .indices()
            .find(|index| self.take(*index, ABSENT))
            .ok_or(Errno::NOSPC)?;
        let slot = &self.slots[index];
        pages::allocate(std::ptr::from_ref(slot).cast(), size_of_val(slot))
            .and_then(|()| pages::allocate(self.words_of(index).cast(), size.bytes()))
            .inspect_err(|_| self.states[index].store(ABSENT, Release))?;
        self.present[size as usize].fetch_add(1, SeqCst);
        self.states[index].store(FREE, Release);
        Ok(())
    }

    /// Moves a chunk from the state `from` to `CLAIMED`, and returns whether this caller did so.
    pub(super) fn take(&self, index: usize, from: u8) -> bool {
        let state = &self.states[index];
        state.load(Relaxed) == from
            && state
                .compare_exchange(from, CLAIMED, Acquire, Relaxed)
                .is_ok()
    }

    /// Gives the memory of free chunks back to the system.
    pub fn shrink(&self) {
        // SAFETY: `shrink_with` passes only chunks that it has claimed, and whose words have been
        // saved.
        self.shrink_with(|start, bytes| unsafe { pages::release(start.cast(), bytes) });
    }

    /// Shrinks the pool, and calls `release` with the start and the bytes of each piece of memory
    /// that is no longer needed.
    pub(super) fn shrink_with(&self, release: impl Fn(*mut Word, usize)) {
        for size in Size::ALL
            .into_iter()
            .filter(|size| self.present(*size) > size.base_chunks())
        {
            // Chunks that share a page can only go together.
            let per_page = (rustix::param::page_size() / size.bytes()).max(1);
            let Range { start, end } = size.indices();
            let first = start + size.base_chunks().next_multiple_of(per_page);
            for group in (first..end).step_by(per_page).rev() {
                self.remove_if_free(size, group..end.min(group + per_page), &release);
            }
        }
    }

    fn remove_if_free(&self, size: Size, group: Range<usize>, release: impl Fn(*mut Word, usize)) {
        let taken = group
            .clone()
            .take_while(|index| self.take(*index, FREE))
            .count();
        if taken == 0 {
            return;
        }
        // A writer counts itself in and then looks at `present`, and this goes the other way round.
        // So one of the two sees the other, and the chunks that are left are never all kept.
        let present = &self.present[size as usize];
        present.fetch_sub(taken as u32, SeqCst);
        let state = if taken == group.len() && !self.is_crowded(size) {
            release(self.words_of(group.start), taken * size.bytes());
            ABSENT
        } else {
            present.fetch_add(taken as u32, SeqCst);
            FREE
        };
        self.states[group][..taken]
            .iter()
            .for_each(|chunk| chunk.store(state, Release));
    }
}
