//! The I/O of C's streams. A row is a buffer that was filled or emptied, so no byte is counted
//! twice.

use std::ffi::{c_int, c_void};

use lanescope_format::loss::LossCode;

use super::calls::{Function, Shape};
use super::paths;
use crate::core::{guard, peek, recorder};
use crate::hook::imports::{self, Arguments, wrapper};
use crate::sources::shared::wrappers::{self, descriptor_of};

static READ: Function = Function::new();
static WRITE: Function = Function::new();
static SEEK: Function = Function::new();
static CLOSE: Function = Function::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fcloseall() -> c_int;
}

pub fn prepare() {
    // To find the first thread's stack the C library reads a file, which is not the program's
    // doing.
    peek::thread_stack();
    imports::add([
        wrapper!(_IO_file_read, &READ.original, |arguments| {
            call_on_stream(&READ, "read", Shape::READ, arguments)
        }),
        wrapper!(_IO_file_seek, &SEEK.original, |arguments| {
            call_on_stream(&SEEK, "lseek", Shape::Seek, arguments)
        }),
        wrapper!(_IO_file_close, &CLOSE.original, |arguments| {
            call_on_stream(&CLOSE, "close", Shape::Close, arguments)
        }),
        wrapper!(_IO_file_write, &WRITE.original, |arguments| write(
            arguments
        )),
    ]);
}

pub fn start() {
    if !wrappers::has_streams() {
        recorder::report_loss(
            LossCode::IoMissing,
            "the I/O of C's streams, as by fwrite and printf, was not recorded: this C library is not known",
            "please report the version of the C library",
        );
    }
    // SAFETY: the handler has the right type, and the agent is never unloaded.
    unsafe { on_exit(flush_before_the_recording_ends, std::ptr::null_mut()) };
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

/// Records an entry of the table as the system call `name`, which takes a descriptor in place of
/// the stream.
///
/// # Safety
/// These must be the C library's own arguments to the original.
unsafe fn call_on_stream(
    function: &Function,
    name: &str,
    shape: Shape,
    [stream, b, c, ..]: Arguments,
) -> isize {
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe {
        let call = || function.original.call([stream, b, c, 0, 0, 0]);
        function.record(name, shape, [descriptor_of(stream), b, c, 0, 0, 0], call)
    }
}

/// Records a write. The original returns how much it wrote even when it fails, so having written
/// nothing is taken for an error.
///
/// # Safety
/// These must be the C library's own arguments to the original.
unsafe fn write([stream, buffer, len, ..]: Arguments) -> isize {
    let mut written = 0;
    // SAFETY: these are the C library's own arguments, of which the first is a stream.
    unsafe {
        WRITE.record(
            "write",
            Shape::WRITE,
            [descriptor_of(stream), buffer, len, 0, 0, 0],
            || {
                written = WRITE.original.call([stream, buffer, len, 0, 0, 0]);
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
                stream = function.original.call(arguments);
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
