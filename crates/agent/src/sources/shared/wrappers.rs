//! Puts in the wrappers that sources have [added](imports::add) for the C library's functions.
//!
//! The I/O of C's streams goes through no import. glibc reaches a file from a stream through a
//! table of functions, so the wrappers of the entries that make system calls go into that table. A
//! wrapper then sees a buffer being filled or emptied, whichever of the many functions caused that,
//! and a `putc` into the buffer costs nothing.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::core::session::Session;
use crate::core::source::Source;
use crate::hook::imports;
use crate::hook::objects::{self, Object};

/// The tables for streams of bytes and of wide characters.
const TABLES: [&CStr; 2] = [c"_IO_file_jumps", c"_IO_wfile_jumps"];
/// The number of words in glibc's `struct _IO_jump_t`.
const TABLE_LEN: usize = 21;
const ENTRIES: [&CStr; 4] = [
    c"_IO_file_read",
    c"_IO_file_write",
    c"_IO_file_seek",
    c"_IO_file_close",
];

static HAS_STREAMS: AtomicBool = AtomicBool::new(false);

/// Puts the wrappers in at the start, and after each load.
pub struct Wrappers;

impl Source for Wrappers {
    fn start(&self, _: &'static Session) {
        imports::start();
        objects::find(|object| {
            let is_c_library = object.export(TABLES[0]).is_some();
            HAS_STREAMS.store(is_c_library && take_entries(object).is_some(), Relaxed);
            is_c_library
        });
    }

    fn libraries_changed(&self) {
        imports::enter_new_objects();
    }
}

/// Whether the wrappers for streams are in place.
pub fn has_streams() -> bool {
    HAS_STREAMS.load(Relaxed)
}

/// Replaces the entries that have wrappers, in both tables.
fn take_entries(c_library: &Object) -> Option<()> {
    let redirections = ENTRIES.map(imports::redirection);
    redirections.iter().any(Option::is_some).then_some(())?;
    for redirection in redirections.into_iter().flatten() {
        for table in TABLES {
            let table = c_library.export(table)?.cast::<usize>();
            // SAFETY: the table has this many words, and the replacement has the signature of the
            // function whose entry it takes.
            unsafe {
                let entry = (0..TABLE_LEN)
                    .map(|index| table.add(index))
                    .find(|entry| **entry == redirection.original)?;
                c_library
                    .store(entry.addr(), redirection.replacement)
                    .then_some(())?;
            }
        }
    }
    Some(())
}

/// Returns the descriptor of a stream. `fileno` may set `errno`, and may be another tool's.
///
/// # Safety
/// `stream` must be a `FILE`.
#[inline]
pub unsafe fn descriptor_of(stream: usize) -> usize {
    /// In glibc's public `struct _IO_FILE`, `_fileno` follows this many words.
    const WORDS_BEFORE: usize = 14;
    // SAFETY: `stream` is a `FILE`, which has this field.
    unsafe {
        (stream as *const usize)
            .add(WORDS_BEFORE)
            .cast::<c_int>()
            .read() as usize
    }
}
