//! A second table of functions, for the Python packages that stand in for other tools'. It is not
//! public and may change, since those packages and the agent come from one binary.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};

use lanescope_format::record::{Marker, Record, Text};
use lanescope_format::time::Ticks;

use super::c_api::{marker, text_of};
use super::{Token, c_text};
use crate::core::{clock, filter, guard, life_cycle, recorder};
use crate::sources::python;

#[repr(C)]
struct Api {
    begin: unsafe extern "C" fn(*const c_char, usize, *const c_char, u32, &Style) -> Token,
    set_tracing: unsafe extern "C" fn(bool),
    is_tracing: extern "C" fn(bool) -> bool,
    enter_function: unsafe extern "C" fn(*mut c_void, *const c_char, usize),
    exit_function: unsafe extern "C" fn(*mut c_void),
    now: extern "C" fn() -> u64,
    rewind: extern "C" fn(u64),
    save: extern "C" fn(),
}

/// What all regions of one kind have in common. It is passed by address, because each argument of a
/// call through `ctypes` takes time.
#[repr(C)]
struct Style {
    /// The domain and the category are each null or a C string.
    domain: *const c_char,
    category: *const c_char,
    /// Whether the user's filter may drop the region. Its rules see the name with no prefix.
    is_filtered: bool,
    /// Whether the file is a path, which is to be made absolute.
    has_path: bool,
}

/// Returns the table, or null when nothing is being recorded.
#[unsafe(no_mangle)]
extern "C" fn lanescope_agent_python_api() -> Option<&'static Api> {
    static API: Api = Api {
        begin,
        set_tracing,
        is_tracing,
        enter_function,
        exit_function,
        now,
        rewind,
        save,
    };
    life_cycle::session().map(|_| &API)
}

/// Begins a region in the running task. The public table's `end` ends it.
///
/// # Safety
/// `name` must have `len` readable bytes. `file` and the style's texts must each be null or a C
/// string.
unsafe extern "C" fn begin(
    name: *const c_char,
    len: usize,
    file: *const c_char,
    line: u32,
    style: &Style,
) -> Token {
    // SAFETY: all four texts are valid until this call returns, and the marker lives no longer.
    let given = unsafe {
        Marker {
            domain: c_text(style.domain),
            category: c_text(style.category),
            ..marker(name, len, file, line)
        }
    };
    guard::run(Token::default(), || {
        let file = if style.has_path {
            Cow::Owned(python::absolute(given.file.0))
        } else {
            Cow::Borrowed(given.file.0)
        };
        if style.is_filtered && !filter::keeps_marker(b"", given.name.0, &file) {
            return Token::default();
        }
        let region = Marker {
            file: Text(&file),
            ..given
        };
        super::in_current_task(|scope| super::begin_unfiltered(region, scope))
    })
}

/// Turns the recording of Python calls on or off.
///
/// # Safety
/// The caller must hold the GIL.
unsafe extern "C" fn set_tracing(is_on: bool) {
    // SAFETY: the caller holds the GIL.
    guard::run((), || unsafe { python::switch::set(is_on) });
}

/// Whether Python calls are recorded on this thread, or else on the threads that start from now on.
extern "C" fn is_tracing(on_this_thread: bool) -> bool {
    if on_this_thread {
        python::switch::is_on()
    } else {
        python::switch::is_on_for_new_threads()
    }
}

/// Begins a call on behalf of a decorated function, even where Python calls are off.
///
/// # Safety
/// The caller must hold the GIL. `code` must be a code object, and `module` must have `len`
/// readable bytes.
unsafe extern "C" fn enter_function(code: *mut c_void, module: *const c_char, len: usize) {
    // SAFETY: the caller holds the GIL, and passes a code object and a name of that length.
    unsafe { python::enter_function(code, text_of(module, len).0) }
}

/// # Safety
/// The caller must hold the GIL, and `code` must be a code object.
unsafe extern "C" fn exit_function(code: *mut c_void) {
    // SAFETY: the caller holds the GIL, and passes a code object.
    unsafe { python::exit_function(code) }
}

extern "C" fn now() -> u64 {
    clock::now().0
}

/// Has readers drop what this thread has recorded since `from`, which is a result of [`now`].
extern "C" fn rewind(from: u64) {
    let tid = rustix::thread::gettid().as_raw_pid() as u32;
    guard::run((), || {
        recorder::write_ahead(Record::Rewind {
            tid,
            from: Ticks(from),
        })
    });
}

/// Returns once all that has been recorded so far is in the run's files.
extern "C" fn save() {
    guard::run(None, || recorder::current().map(recorder::Recorder::save));
}
