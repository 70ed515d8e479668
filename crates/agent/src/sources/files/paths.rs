//! The path behind each descriptor. It takes no lock and no heap, since signal handlers read and
//! write.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use lanescope_sys::stack_text::StackText;

/// The length at which a path is cut.
pub const MAX_BYTES: usize = 1024;
/// The room for a path in the cache. Longer paths, and those of descriptors beyond the cache, are
/// looked up at each call.
const KEPT_WORDS: usize = 31;

const UNKNOWN: usize = 0;
const NO_FILE: usize = usize::MAX;

struct Entry {
    /// The path's length, or else `UNKNOWN` or `NO_FILE`.
    len: AtomicUsize,
    words: [AtomicU64; KEPT_WORDS],
}

static ENTRIES: [Entry; 4096] = [const {
    Entry {
        len: AtomicUsize::new(UNKNOWN),
        words: [const { AtomicU64::new(0) }; _],
    }
}; _];
/// One more than the highest descriptor that has been cached.
static IN_USE: AtomicUsize = AtomicUsize::new(0);

fn entry(descriptor: i32) -> Option<&'static Entry> {
    ENTRIES.get(usize::try_from(descriptor).ok()?)
}

/// Whether the descriptor is known to be a socket, a pipe or the like.
pub fn is_no_file(descriptor: i32) -> bool {
    entry(descriptor).is_some_and(|entry| entry.len.load(Relaxed) == NO_FILE)
}

pub fn forget(descriptor: i32) {
    entry(descriptor).inspect(|entry| entry.len.store(UNKNOWN, Relaxed));
}

pub fn forget_all() {
    (0..IN_USE.load(Relaxed)).for_each(|descriptor| forget(descriptor as i32));
}

/// Copies the descriptor's path into `room`. Returns `None` for what is neither a file nor a
/// standard stream.
pub fn of(descriptor: i32, room: &mut [u8; MAX_BYTES]) -> Option<&[u8]> {
    let entry = entry(descriptor);
    let chunks = room.as_chunks_mut::<8>().0;
    match entry.map(|entry| (entry, entry.len.load(Acquire))) {
        Some((_, NO_FILE)) => return None,
        Some((entry, len @ 1..)) => {
            let words = entry.words.iter().take(len.div_ceil(8));
            words
                .zip(chunks)
                .for_each(|(word, chunk)| *chunk = word.load(Relaxed).to_ne_bytes());
            return Some(&room[..len]);
        }
        _ => {}
    }
    // `/proc/self` would mean the first thread, which may have ended.
    let link = StackText::<48>::formatted(format_args!("/proc/thread-self/fd/{descriptor}"));
    let len = rustix::fs::readlinkat_raw(rustix::fs::CWD, link.as_c_str()?, &mut room[..]).ok()?;
    let is_wanted = room[0] == b'/' || descriptor <= libc::STDERR_FILENO;
    if let Some(entry) = entry.filter(|_| len <= 8 * KEPT_WORDS) {
        let chunks = room.as_chunks::<8>().0;
        entry
            .words
            .iter()
            .zip(chunks)
            .for_each(|(word, chunk)| word.store(u64::from_ne_bytes(*chunk), Relaxed));
        IN_USE.fetch_max(descriptor as usize + 1, Relaxed);
        entry
            .len
            .store(if is_wanted { len } else { NO_FILE }, Release);
    }
    is_wanted.then_some(&room[..len])
}
