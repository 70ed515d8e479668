//! The table of functions behind `lanescope.h` and the Python package. It only ever grows at its
//! end.

use std::ffi::c_char;

use lanescope_format::record::{Marker, Number, ParameterTask, Record, Text, Value};

use super::{Scope, Token, c_text};
use crate::core::{guard, life_cycle, recorder};
use crate::sources::python;

/// The table, as `lanescope.h` declares it. `size` tells a newer header which functions there are.
#[repr(C)]
struct Api {
    size: usize,
    begin: unsafe extern "C" fn(*const c_char, usize, *const c_char, u32) -> Token,
    end: extern "C" fn(Token),
    mark: unsafe extern "C" fn(*const c_char, usize, *const c_char, u32),
    counter: unsafe extern "C" fn(*const c_char, usize, f64, *const c_char),
    set_paused: extern "C" fn(u32),
    parameter: unsafe extern "C" fn(*const c_char, usize, u32, *const c_char, usize),
    /// This and `parameter_in_task` also look for the running Python task. A signal handler could
    /// not do that safely, so only the Python packages call them, with the GIL.
    begin_in_task: unsafe extern "C" fn(*const c_char, usize, *const c_char, u32) -> Token,
    parameter_in_task: unsafe extern "C" fn(*const c_char, usize, u32, *const c_char, usize),
}

/// Returns the table, or null when nothing is being recorded.
#[unsafe(no_mangle)]
extern "C" fn lanescope_agent_api() -> Option<&'static Api> {
    static API: Api = Api {
        size: size_of::<Api>(),
        begin,
        end,
        mark,
        counter,
        set_paused,
        parameter,
        begin_in_task,
        parameter_in_task,
    };
    life_cycle::session().map(|_| &API)
}

/// Borrows a text that comes with its length, as a name does because Python's may hold a NUL.
///
/// # Safety
/// `name` must be null, or point to `len` bytes that outlive the result.
pub unsafe fn text_of<'a>(name: *const c_char, len: usize) -> Text<'a> {
    if name.is_null() {
        Text::default()
    } else {
        // SAFETY: the caller passes `len` readable bytes.
        Text(unsafe { std::slice::from_raw_parts(name.cast(), len) })
    }
}

/// # Safety
/// `name` must be null or point to `len` bytes, and `file` must be null or a C string. Both must
/// outlive the result.
pub unsafe fn marker<'a>(
    name: *const c_char,
    len: usize,
    file: *const c_char,
    line: u32,
) -> Marker<'a> {
    // SAFETY: `name` has `len` bytes and `file` is a C string, unless they are null.
    unsafe {
        Marker {
            name: text_of(name, len),
            file: c_text(file),
            line,
            ..Marker::default()
        }
    }
}

/// # Safety
/// `name` must be null or point to `len` bytes, and `file` must be null or a C string.
unsafe extern "C" fn begin(
    name: *const c_char,
    len: usize,
    file: *const c_char,
    line: u32,
) -> Token {
    guard::run(Token::default(), || {
        // SAFETY: `name` has `len` bytes and `file` is a C string, unless they are null.
        super::begin(unsafe { marker(name, len, file, line) }, Scope::Thread)
    })
}

/// # Safety
/// `name` must be null or point to `len` bytes, and `file` must be null or a C string. The caller
/// must not be a signal handler.
unsafe extern "C" fn begin_in_task(
    name: *const c_char,
    len: usize,
    file: *const c_char,
    line: u32,
) -> Token {
    // SAFETY: `name` has `len` bytes and `file` is a C string, unless they are null.
    let marker = unsafe { marker(name, len, file, line) };
    guard::run(Token::default(), || {
        super::in_current_task(|scope| super::begin(marker, scope))
    })
}

extern "C" fn end(token: Token) {
    guard::run((), || super::end(token, false));
}

/// # Safety
/// `name` must be null or point to `len` bytes, and `file` must be null or a C string.
unsafe extern "C" fn mark(name: *const c_char, len: usize, file: *const c_char, line: u32) {
    // SAFETY: `name` has `len` bytes and `file` is a C string, unless they are null.
    guard::run((), || super::mark(unsafe { marker(name, len, file, line) }));
}

/// # Safety
/// `name` must be null or point to `len` bytes, and `unit` must be null or a C string.
unsafe extern "C" fn counter(name: *const c_char, len: usize, value: f64, unit: *const c_char) {
    // SAFETY: `name` has `len` bytes and `unit` is a C string, unless they are null.
    guard::run((), || unsafe {
        super::counter(text_of(name, len), value, c_text(unit))
    });
}

/// Decodes a parameter's value, which comes as the bytes of a number or a text, as its `kind` says.
fn value_of(kind: u32, bytes: Text) -> Value {
    match (kind, bytes.0.try_into()) {
        (0, Ok(bytes)) => Value::Number(Number::Signed(i64::from_ne_bytes(bytes))),
        (1, Ok(bytes)) => Value::Number(Number::Unsigned(u64::from_ne_bytes(bytes))),
        (2, Ok(bytes)) => Value::Number(Number::Real(f64::from_ne_bytes(bytes))),
        _ => Value::Text(bytes),
    }
}

/// # Safety
/// `name` and `value` must each be null, or point to as many bytes as their lengths say.
unsafe extern "C" fn parameter(
    name: *const c_char,
    len: usize,
    kind: u32,
    value: *const c_char,
    value_len: usize,
) {
    // SAFETY: the name is null or has the given length.
    let name = unsafe { text_of(name, len) };
    // SAFETY: the value is null or has the given length.
    let value = value_of(kind, unsafe { text_of(value, value_len) });
    guard::run((), || {
        super::write_unless_paused(Record::Parameter {
            name,
            value,
            task: None,
        })
    });
}

/// # Safety
/// `name` and `value` must each be null, or point to as many bytes as their lengths say. The caller
/// must hold the GIL.
unsafe extern "C" fn parameter_in_task(
    name: *const c_char,
    len: usize,
    kind: u32,
    value: *const c_char,
    value_len: usize,
) {
    // SAFETY: the name is null or has the given length.
    let name = unsafe { text_of(name, len) };
    // SAFETY: the value is null or has the given length.
    let value = value_of(kind, unsafe { text_of(value, value_len) });
    let write = |scope: Scope| {
        let task = match scope {
            Scope::Task(tasks) => {
                // SAFETY: the package calls with the GIL.
                let is_resumable = unsafe { python::tasks::is_in_resumable_call() };
                Some(ParameterTask {
                    tasks,
                    is_resumable,
                })
            }
            Scope::Thread | Scope::Process => None,
        };
        super::write_unless_paused(Record::Parameter { name, value, task })
    };
    guard::run((), || super::in_current_task(write));
}

extern "C" fn set_paused(paused: u32) {
    guard::run((), || recorder::set_paused(paused != 0));
}
