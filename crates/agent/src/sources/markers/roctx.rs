//! ROCTx. The agent's functions come before a linked library's, and take the place of those of a
//! library that the program opens by itself.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Marker, Record, Text};
use rustc_hash::FxHashMap;

use super::stack::{self, Begun};
use super::{Scope, Token, c_text, known_names};
use crate::core::guard::{self, lock};
use crate::core::recorder::{self, PerProcess, Thread};
use crate::hook::objects::Object;
use crate::sources::python;

pub const LIBRARIES: [&str; 2] = ["libroctx64", "librocprofiler-sdk-roctx"];
/// The most ranges from `roctxRangeStartA` that may be open at once.
const MAX_STARTED: usize = 1 << 20;

static LAST_ID: AtomicU64 = AtomicU64::new(0);
/// The open ranges from `roctxRangeStartA`, by id.
static STARTED: PerProcess<Mutex<FxHashMap<u64, Token>>> = PerProcess::new();

/// All ROCTx ranges share one stack, for which any address of this module's will do as a name.
fn owner() -> stack::Owner {
    (&raw const LAST_ID).cast()
}

/// Makes `dlsym` find the agent's functions in `library`.
pub fn interpose(library: &Object) {
    let functions: [(&CStr, *const ()); 8] = [
        (c"roctxMarkA", roctxMarkA as _),
        (c"roctxRangePushA", roctxRangePushA as _),
        (c"roctxRangePop", roctxRangePop as _),
        (c"roctxRangeStartA", roctxRangeStartA as _),
        (c"roctxRangeStop", roctxRangeStop as _),
        (c"roctxProfilerPause", roctxProfilerPause as _),
        (c"roctxProfilerResume", roctxProfilerResume as _),
        (c"roctxNameOsThread", roctxNameOsThread as _),
    ];
    for (name, function) in functions {
        // SAFETY: each has the signature that ROCTx gives its name.
        if library.export(name).is_some() && !unsafe { library.redirect_export(name, function) } {
            let reason =
                "ROCTx calls through dlsym were not recorded: their library could not be hooked";
            return crate::core::recorder::report_once!(
                LossCode::MarkersMissing,
                reason,
                "link the program to the library"
            );
        }
    }
}

/// Describes a message as a marker and passes that to `write`, unless recording is paused.
///
/// # Safety
/// `message` must be null or a C string.
#[inline(always)]
unsafe fn describe<T: Default>(message: *const c_char, write: impl FnOnce(Marker) -> T) -> T {
    if recorder::is_paused() {
        return T::default();
    }
    recorder::count_loss(
        LossCode::NamesMissing,
        "ROCTx messages were null, and are recorded as empty",
        message.is_null().into(),
    );
    let caller = python::caller();
    let (file, line) = caller
        .as_ref()
        .map_or((&[][..], 0), |caller| (&caller.file, caller.line));
    write(Marker {
        // SAFETY: `message` is null or a C string.
        name: unsafe { c_text(message) },
        file: Text(file),
        line,
        ..Marker::default()
    })
}

/// # Safety
/// `message` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn roctxMarkA(message: *const c_char) {
    // SAFETY: `message` is null or a C string.
    guard::run((), || unsafe { describe(message, super::mark) });
}

/// # Safety
/// `message` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn roctxRangePushA(message: *const c_char) -> c_int {
    // Under Python a range has its line too, which a known name cannot carry.
    let is_plain = !message.is_null() && !recorder::is_paused() && !python::is_present();
    // SAFETY: `message` is null or a C string.
    let begun = unsafe {
        let site = if is_plain {
            known_names::recall(message)
        } else {
            None
        };
        site.map_or_else(|| begin_slowly(message, is_plain), Begun::known)
    };
    stack::push(owner(), begun)
}

/// Begins a range whose name has no site yet, or cannot have one.
///
/// # Safety
/// `message` must be a C string, or null if `is_plain` is false.
#[cold]
unsafe fn begin_slowly(message: *const c_char, is_plain: bool) -> Begun {
    // SAFETY: the caller passes null or a C string, and only the latter is plain.
    guard::run(Begun::default(), || unsafe {
        let site = is_plain
            .then(|| known_names::learn(CStr::from_ptr(message)))
            .flatten();
        site.map_or_else(|| describe(message, super::begin_pushed), Begun::known)
    })
}

#[unsafe(no_mangle)]
extern "C" fn roctxRangePop() -> c_int {
    stack::pop(owner(), "ROCTx pops had no range to end")
}

/// # Safety
/// `message` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn roctxRangeStartA(message: *const c_char) -> u64 {
    let id = LAST_ID.fetch_add(1, Relaxed) + 1;
    guard::run((), || {
        // SAFETY: `message` is null or a C string.
        let token = unsafe { describe(message, |marker| super::begin(marker, Scope::Process)) };
        let mut started = lock(STARTED.get());
        if started.len() < MAX_STARTED {
            started.insert(id, token);
        } else {
            recorder::count_loss(
                LossCode::SpansInexact,
                "ROCTx ranges stay unfinished, because a million others were open",
                1,
            );
        }
    });
    id
}

#[unsafe(no_mangle)]
extern "C" fn roctxRangeStop(id: u64) {
    guard::run((), || {
        let token = lock(STARTED.get()).remove(&id);
        match token {
            Some(token) => super::end(token, true),
            None => recorder::count_loss(
                LossCode::MarkersMissing,
                "ROCTx stops named no open range",
                1,
            ),
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn roctxProfilerPause(_thread: u64) -> c_int {
    guard::run((), || recorder::set_paused(true));
    0
}

#[unsafe(no_mangle)]
extern "C" fn roctxProfilerResume(_thread: u64) -> c_int {
    guard::run((), || recorder::set_paused(false));
    0
}

/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn roctxNameOsThread(name: *const c_char) -> c_int {
    guard::run((), || {
        let tid = rustix::thread::gettid().as_raw_pid() as u32;
        Thread::current().write(Record::ThreadName {
            tid,
            // SAFETY: `name` is null or a C string.
            name: unsafe { c_text(name) },
            chosen: true,
        });
    });
    0
}
