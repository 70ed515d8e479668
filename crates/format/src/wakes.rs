//! Tables in which a thread leaves its name before it wakes another, so that the one that was
//! waiting can tell who ended its wait.
//!
//! A table is a cache: a note may be overwritten by one for another key, and its holder is then
//! unknown. Tables hold only atomics, start as zeros, and are safe in a signal handler.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_sys::stack_text::StackText;
use rustix::fs::{self, MemfdFlags, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use crate::record::waits::HostThread;
use crate::time::Ticks;

const INDEX_BITS: u32 = 12;
const ENTRIES: usize = 1 << INDEX_BITS;
/// Linux gives no process or thread an id that needs more bits than this.
const ID_BITS: u32 = 22;

/// Says which thread last did something, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    pub thread: HostThread,
    pub time: Ticks,
}

/// A hash of what a note is about. Its top bits choose the entry, and the rest are kept there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u32);

impl Key {
    #[inline(always)]
    pub fn of(words: &[u64]) -> Self {
        let mix = |hash: u64, word: &u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        Self((words.iter().fold(0, mix) >> u32::BITS) as u32)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 >> (u32::BITS - INDEX_BITS)) as usize
    }

    fn tag(self) -> u64 {
        u64::from(self.0 << INDEX_BITS >> INDEX_BITS)
    }
}

impl HostThread {
    /// Packs both ids into the low 44 bits of a word.
    pub fn pack(self) -> u64 {
        u64::from(self.pid) << ID_BITS | u64::from(self.tid)
    }

    /// Undoes [`Self::pack`], and ignores the word's other bits.
    pub fn unpack(word: u64) -> Self {
        let id = |bits: u64| bits as u32 & ((1 << ID_BITS) - 1);
        Self {
            pid: id(word >> ID_BITS),
            tid: id(word),
        }
    }
}

struct Entry {
    /// The key's tag, above the packed thread.
    tagged_thread: AtomicU64,
    time: AtomicU64,
}

/// The latest note for each key.
pub struct Notes([Entry; ENTRIES]);

impl Notes {
    /// The number of values that [`Key::index`] can have.
    pub const LEN: usize = ENTRIES;

    #[expect(clippy::new_without_default, reason = "a table is only ever a static")]
    pub const fn new() -> Self {
        let entries = [const {
            Entry {
                tagged_thread: AtomicU64::new(0),
                time: AtomicU64::new(0),
            }
        }; _];
        Self(entries)
    }

    pub fn leave(&self, key: Key, note: Note) {
        let entry = &self.0[key.index()];
        let tagged_thread = key.tag() << (2 * ID_BITS) | note.thread.pack();
        entry.tagged_thread.store(tagged_thread, Relaxed);
        entry.time.store(note.time.0, Relaxed);
    }

    pub fn read(&self, key: Key) -> Option<Note> {
        let entry = &self.0[key.index()];
        let word = entry.tagged_thread.load(Relaxed);
        (word != 0 && word >> (2 * ID_BITS) == key.tag()).then(|| Note {
            thread: HostThread::unpack(word),
            time: Ticks(entry.time.load(Relaxed)),
        })
    }
}

/// The table that all processes under one launcher share.
pub struct SharedTable {
    /// The notes on pipes, local sockets, file locks and children's exits.
    pub notes: Notes,
    /// Each entry has the inode of one socket of a pair, above that of the pair's first socket.
    socket_pairs: [AtomicU64; ENTRIES],
}

/// Says where a [`SharedTable`] can be opened: it is a file in memory that the launcher holds. So
/// it takes no room in `/dev/shm`, and nothing is left behind if the launcher is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TablePlace {
    pid: u32,
    descriptor: i32,
}

fn file_name(run_id: u64) -> StackText<48> {
    StackText::formatted(format_args!("lanescope-wakes-{run_id:x}"))
}

impl SharedTable {
    /// Makes the table of a run. Processes can open it for as long as the descriptor stays open.
    pub fn create(run_id: u64) -> Option<(OwnedFd, TablePlace)> {
        let file = fs::memfd_create(file_name(run_id).as_c_str()?, MemfdFlags::CLOEXEC).ok()?;
        // This fails under `ulimit -f`, where growing the file in another way would raise a signal.
        let last_byte = size_of::<Self>() as u64 - 1;
        lanescope_sys::file::write_all_at(std::os::fd::AsFd::as_fd(&file), &[0], last_byte).ok()?;
        let place = TablePlace {
            pid: rustix::process::getpid().as_raw_pid() as u32,
            descriptor: file.as_raw_fd(),
        };
        Some((file, place))
    }

    /// Maps the launcher's table. A process that cannot reach it, as on another host, gets a table
    /// that it shares only with the children that it forks.
    pub fn open(run_id: u64, place: Option<TablePlace>) -> Option<&'static Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let anywhere = std::ptr::null_mut();
        let bytes = size_of::<Self>();
        // SAFETY: the mapping is a whole table, is never undone, and holds only atomics, for which
        // any bytes do.
        unsafe {
            let table = match place.and_then(|place| place.open(run_id)) {
                Some(file) => mm::mmap(anywhere, bytes, protection, MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(anywhere, bytes, protection, MapFlags::SHARED),
            };
            Some(&*table.ok()?.cast())
        }
    }

    /// Notes that the sockets with these inodes are the two ends of a pair.
    pub fn add_socket_pair(&self, inodes: [u32; 2]) {
        for inode in inodes {
            let entry = u64::from(inode) << u32::BITS | u64::from(inodes[0]);
            self.socket_pairs[inode as usize % ENTRIES].store(entry, Relaxed);
        }
    }

    /// Returns the inode of the first socket of the pair that this one belongs to.
    pub fn first_of_socket_pair(&self, inode: u32) -> Option<u32> {
        let entry = self.socket_pairs[inode as usize % ENTRIES].load(Relaxed);
        (entry >> u32::BITS == u64::from(inode)).then_some(entry as u32)
    }
}

impl TablePlace {
    /// The link is read first, because on another host the same numbers are another's file.
    fn open(self, run_id: u64) -> Option<OwnedFd> {
        let Self { pid, descriptor } = self;
        let path = StackText::<48>::formatted(format_args!("/proc/{pid}/fd/{descriptor}"));
        let mut link = [0; 64];
        let len = fs::readlinkat_raw(fs::CWD, path.as_c_str()?, &mut link).ok()?;
        let name = link[..len].strip_prefix(b"/memfd:")?;
        name.starts_with(file_name(run_id).as_bytes())
            .then_some(())?;
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        fs::open(path.as_c_str()?, flags, Mode::empty()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTE: Note = Note {
        thread: HostThread {
            pid: (1 << ID_BITS) - 1,
            tid: 7,
        },
        time: Ticks(9),
    };

    #[test]
    fn a_note_is_not_taken_for_that_of_another_key_in_its_entry() {
        static NOTES: Notes = Notes::new();
        assert_eq!(NOTES.read(Key(0)), None);
        NOTES.leave(Key(u32::MAX), NOTE);
        assert_eq!(NOTES.read(Key(u32::MAX)), Some(NOTE));
        assert_eq!(NOTES.read(Key(u32::MAX - 1)), None);
    }

    #[test]
    fn only_processes_of_the_same_run_share_a_table() {
        let (_file, place) = SharedTable::create(0x11).unwrap();
        let open = |run_id| &SharedTable::open(run_id, Some(place)).unwrap().notes;
        open(0x11).leave(Key(5), NOTE);
        assert_eq!(open(0x11).read(Key(5)), Some(NOTE));
        assert_eq!(open(0x12).read(Key(5)), None);
    }
}
