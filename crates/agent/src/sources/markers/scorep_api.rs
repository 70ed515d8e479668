//! What the `scorep` package needs beyond the public table. The two always come from one binary.

use std::ffi::{c_char, c_void};

use lanescope_format::record::{Marker, PHASE, Record, Text};
use lanescope_format::time::Ticks;

use super::Token;
use super::c_api::{marker, name_of};
use crate::core::{clock, filter, guard, life_cycle, recorder};
use crate::sources::python;

#[repr(C)]
struct Api {
    begin: unsafe extern "C" fn(*const c_char, usize, *const c_char, u32, Kind) -> Token,
    set_tracing: unsafe extern "C" fn(bool),
    is_tracing: extern "C" fn(bool) -> bool,
    enter_function: unsafe extern "C" fn(*mut c_void, *const c_char, usize),
    exit_function: unsafe extern "C" fn(*mut c_void),
    now: extern "C" fn() -> u64,
    rewind: extern "C" fn(u64),
    save: extern "C" fn(),
}

#[repr(u32)]
#[expect(dead_code, reason = "Python makes them")]
enum Kind {
    Plain,
    Phase,
    Error,
}

#[unsafe(no_mangle)]
extern "C" fn lanescope_agent_scorep_api() -> Option<&'static Api> {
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

unsafe extern "C" fn begin(
    name: *const c_char,
    len: usize,
    file: *const c_char,
    line: u32,
    kind: Kind,
) -> Token {
    // SAFETY: the package passes a name with its length, and a C string.
    let given = unsafe { marker(name, len, file, line) };
    guard::run(Token::default(), || {
        let path = if given.file.0 == b"None" {
            given.file.0.into()
        } else {
            python::absolute(given.file.0)
        };
        let region = Marker {
            file: Text(&path),
            ..given
        };
        let begin = |marker| super::in_current_task(|scope| super::begin_unfiltered(marker, scope));
        match kind {
            Kind::Error => begin(Marker {
                domain: "error".into(),
                ..given
            }),
            _ if !filter::keeps_marker(b"", region.name.0, &path) => Token::default(),
            Kind::Phase => begin(Marker {
                category: PHASE.into(),
                ..region
            }),
            Kind::Plain => begin(region),
        }
    })
}

unsafe extern "C" fn set_tracing(is_on: bool) {
    // SAFETY: the package calls with the GIL.
    guard::run((), || unsafe { python::switch::set(is_on) });
}

extern "C" fn is_tracing(on_this_thread: bool) -> bool {
    if on_this_thread {
        python::switch::is_on()
    } else {
        python::switch::is_on_for_new_threads()
    }
}

unsafe extern "C" fn enter_function(code: *mut c_void, module: *const c_char, len: usize) {
    // SAFETY: the package calls with the GIL, a code object, and a name with its length.
    unsafe { python::enter_function(code, name_of(module, len).0) }
}

unsafe extern "C" fn exit_function(code: *mut c_void) {
    // SAFETY: as above.
    unsafe { python::exit_function(code) }
}

extern "C" fn now() -> u64 {
    clock::now().0
}

extern "C" fn rewind(from: u64) {
    let tid = rustix::thread::gettid().as_raw_pid() as u32;
    guard::run((), || {
        recorder::write_ahead(Record::Rewind {
            tid,
            from: Ticks(from),
        })
    });
}

extern "C" fn save() {
    guard::run(None, || recorder::current().map(recorder::Recorder::save));
}
