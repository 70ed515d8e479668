//! The I/O of C's streams, which the C library does without going through any import.
//!
//! glibc reaches a file from a stream through a table of functions, and the agent takes the four
//! entries that make system calls. So a row is a buffer that was filled or emptied, whichever of
//! the many functions caused that. No byte is counted twice, and a `putc` into the buffer costs
//! nothing.

use std::ffi::{CStr, c_int, c_void};

use lanescope_format::loss::LossCode;

use super::calls::{Arguments, Function, Shape};
use super::paths;
use crate::core::{guard, peek, recorder};
use crate::hook::objects::{self, Object};

/// The tables for streams of bytes and of wide characters.
const TABLES: [&CStr; 2] = [c"_IO_file_jumps", c"_IO_wfile_jumps"];
/// The number of words in glibc's `struct _IO_jump_t`.
const TABLE_LEN: usize = 21;

static READ: Function = Function::new();
static WRITE: Function = Function::new();
static SEEK: Function = Function::new();
static CLOSE: Function = Function::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fcloseall() -> c_int;
}

pub fn start() {
    // To find the first thread's stack the C library reads a file, which is not the program's
    // doing.
    peek::thread_stack();
    let mut is_hooked = false;
    objects::find(|object| {
        let is_c_library = object.export(TABLES[0]).is_some();
        is_hooked = is_c_library && take_entries(object).is_some();
        is_c_library
    });
    if !is_hooked {
        recorder::report_loss(
            LossCode::IoMissing,
            "the I/O of C's streams, as by fwrite and printf, was not recorded: this C library is not known",
            "please report the version of the C library",
        );
    }
    // SAFETY: the handler has the right type, and the agent is never unloaded.
    unsafe { on_exit(flush_before_the_recording_ends, std::ptr::null_mut()) };
}

/// Replaces the four entries in both tables.
fn take_entries(c_library: &Object) -> Option<()> {
    let entries = [
        (c"_IO_file_read", &READ, read as *const ()),
        (c"_IO_file_write", &WRITE, write as *const ()),
        (c"_IO_file_seek", &SEEK, seek as *const ()),
        (c"_IO_file_close", &CLOSE, close as *const ()),
    ];
    for (name, function, replacement) in entries {
        let original = c_library.export(name)?.addr();
        function.set_original(original);
        for table in TABLES {
            let table = c_library.export(table)?.cast::<usize>();
            // SAFETY: the table has this many words, and the replacement has the signature of the
            // function whose entry it takes.
            unsafe {
                let entry = (0..TABLE_LEN)
                    .map(|index| table.add(index))
                    .find(|entry| **entry == original)?;
                c_library
                    .store(entry.addr(), replacement.addr())
                    .then_some(())?;
            }
        }
    }
    Some(())
}

/// Flushes the streams while their writes can still be recorded.
///
/// `exit` flushes them after all handlers, when the recording has ended. This handler runs after
/// the program's own and its destructors, and glibc's `fcloseall` is that very flush: it closes
/// nothing.
extern "C" fn flush_before_the_recording_ends(_: c_int, _: *mut c_void) {
    // SAFETY: the function has no preconditions, and in glibc it leaves every stream open.
    unsafe { fcloseall() };
}

/// # Safety
/// `stream` must be a `FILE`.
unsafe fn descriptor_of(stream: usize) -> usize {
    // SAFETY: `stream` is a `FILE`, and `fileno` takes no lock.
    guard::run(-1, || unsafe { libc::fileno(stream as *mut libc::FILE) }) as usize
}

/// Records an entry of the table as the system call `name`, which takes a descriptor in place of
/// the stream.
///
/// # Safety
/// These must be the C library's own arguments to the original.
unsafe fn call_on_stream(
    function: &Function,
    name: &str,
    shape: Shape,
    [stream, b, c]: [usize; 3],
) -> isize {
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe {
        let call = || function.call_original([stream, b, c, 0, 0, 0]);
        function.record(name, shape, [descriptor_of(stream), b, c, 0, 0, 0], call)
    }
}

/// # Safety
/// Only the C library may call this, through its table.
unsafe extern "C-unwind" fn read(stream: usize, buffer: usize, len: usize) -> isize {
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe { call_on_stream(&READ, "read", Shape::READ, [stream, buffer, len]) }
}

/// # Safety
/// Only the C library may call this, through its table.
unsafe extern "C-unwind" fn seek(stream: usize, offset: usize, whence: usize) -> isize {
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe { call_on_stream(&SEEK, "lseek", Shape::Seek, [stream, offset, whence]) }
}

/// # Safety
/// Only the C library may call this, through its table.
unsafe extern "C-unwind" fn close(stream: usize) -> isize {
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe { call_on_stream(&CLOSE, "close", Shape::Close, [stream, 0, 0]) }
}

/// Records a write. The original returns how much it wrote even when it fails, so having written
/// nothing is taken for an error.
///
/// # Safety
/// Only the C library may call this, through its table.
unsafe extern "C-unwind" fn write(stream: usize, buffer: usize, len: usize) -> isize {
    let mut written = 0;
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe {
        WRITE.record(
            "write",
            Shape::WRITE,
            [descriptor_of(stream), buffer, len, 0, 0, 0],
            || {
                written = WRITE.call_original([stream, buffer, len, 0, 0, 0]);
                if written == 0 && len > 0 { -1 } else { written }
            },
        );
    }
    written
}

/// Records `fopen` or `freopen` as the `open` that it makes.
///
/// # Safety
/// These must be the program's own arguments to the original.
pub unsafe fn open(
    function: &Function,
    name: &str,
    arguments @ [path, mode, ..]: Arguments,
) -> isize {
    const MAX_MODE_BYTES: usize = 8;
    let flags = guard::run(0, || {
        flags_of(peek::text(mode as *const _, MAX_MODE_BYTES).unwrap_or_default())
    });
    let mut stream = 0;
    // SAFETY: these are the program's own arguments, and a result that is not null is a stream.
    unsafe {
        function.record(
            name,
            Shape::Open(0),
            [path, flags as usize, 0, 0, 0, 0],
            || {
                stream = function.call_original(arguments);
                if stream == 0 {
                    -1
                } else {
                    descriptor_of(stream as usize) as isize
                }
            },
        );
    }
    // A failed `freopen` has closed the stream's old descriptor.
    if stream == 0 {
        paths::forget_all();
    }
    stream
}

/// Translates the mode of `fopen` to the flags of `open`.
fn flags_of(mode: &[u8]) -> c_int {
    let mode = mode
        .split(|letter| *letter == b',')
        .next()
        .unwrap_or_default();
    let flag_of = |letter: &u8| match letter {
        b'w' => libc::O_CREAT | libc::O_TRUNC,
        b'a' => libc::O_CREAT | libc::O_APPEND,
        b'x' => libc::O_EXCL,
        b'e' => libc::O_CLOEXEC,
        _ => 0,
    };
    let access = match mode.first() {
        _ if mode.contains(&b'+') => libc::O_RDWR,
        Some(b'r') => libc::O_RDONLY,
        _ => libc::O_WRONLY,
    };
    mode.iter()
        .map(flag_of)
        .fold(access, |flags, flag| flags | flag)
}
