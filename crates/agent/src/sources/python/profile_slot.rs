//! The hook before 3.12: each thread's one profile function.
//!
//! The agent sets only the function, and leaves the object beside it to the program, so `sys.getprofile()`
//! shows nothing of ours. When the program sets a profiler of its own, the agent steps back in front and
//! passes every event on. After a profiler written in C, such as cProfile, Python offers a moment to do that
//! only on the main thread, so on any other the gap is reported.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lanescope_format::loss::LossCode;

use super::api::{Object, TAKES_ONE_ARGUMENT};
use super::{HAS_ENDED, INTERPRETER, Interpreter, calls, field, set_field};
use crate::core::recorder::{Thread, report_once};
use crate::core::{clock, os};
use crate::hook::libraries;

type ProfileFunction = unsafe extern "C-unwind" fn(Object, Object, c_int, Object) -> c_int;

const CALL: c_int = 0;
const RETURN: c_int = 3;
const BUILT_IN_RETURN: c_int = 6;

thread_local! {
    /// The program's own profile function on this thread, and the object that it was set with.
    static CHAINED: Cell<Option<(ProfileFunction, Object)>> = const { Cell::new(None) };
    static IS_IN_SETTER: Cell<bool> = const { Cell::new(false) };
    /// The return of `sys.setprofile` is about to be reported only because the agent's function was set.
    static HAS_EXTRA_RETURN: Cell<bool> = const { Cell::new(false) };
}

type Setter = unsafe extern "C-unwind" fn(Object, Object) -> Object;

/// What `sys.setprofile` called before the agent wrapped it.
static SETTER: OnceLock<Setter> = OnceLock::new();

/// The thread that runs pending calls, in the process that started the interpreter.
static FIRST_THREAD: AtomicUsize = AtomicUsize::new(0);

struct ThreadState<'a>(&'a Interpreter, Object);

impl ThreadState<'_> {
    const IS_TRACING: usize = 44;
    const INTERPRETER: usize = 16;

    fn function_offset(&self) -> usize {
        if self.0.layout.minor == 11 { 64 } else { 56 }
    }

    unsafe fn profiler(&self) -> (Option<ProfileFunction>, Object) {
        // SAFETY: the profile function, the trace function and the profile object follow each other.
        unsafe {
            (
                field(self.1, self.function_offset()),
                field(self.1, self.function_offset() + 16),
            )
        }
    }

    /// What `PyEval_SetProfile` does, less its audit event and its need for the GIL.
    unsafe fn set_function(&self, function: ProfileFunction) {
        // SAFETY: the state is the calling thread's own. The flag that makes the interpreter look at the
        // function is in the state in 3.9, and in the current C frame after that.
        unsafe {
            set_field(self.1, self.function_offset(), function);
            if field::<c_int>(self.1, Self::IS_TRACING) == 0 {
                match self.0.layout.minor {
                    9 => set_field::<c_int>(self.1, 48, 1),
                    10 => set_field::<c_int>(field(self.1, 48), 0, 1),
                    _ => set_field::<u8>(field(self.1, 56), 0, 255),
                }
            }
        }
    }
}

/// On the thread that started the interpreter.
pub fn prepare() {
    // SAFETY: no preconditions.
    FIRST_THREAD.store(unsafe { libc::pthread_self() } as usize, Relaxed);
}

/// Needs the GIL.
pub unsafe fn install(interpreter: &Interpreter) {
    let api = interpreter.api;
    // SAFETY: the state is this thread's, and the replacement has the original's signature.
    unsafe {
        step_in(interpreter);
        wrap_setter(interpreter);
        let in_interpreter = api.this_thread_state as *const c_void;
        if !libraries::redirect_import(
            in_interpreter,
            c"pthread_setspecific",
            on_thread_value as *const (),
        ) {
            report_once!(
                LossCode::PythonMissing,
                "Python calls were recorded only on the main thread",
                "use Python 3.12 or later"
            );
        }
    }
}

/// Python binds each new thread state to its thread with this call, for `threading` and for C threads alike.
unsafe extern "C" fn on_thread_value(key: libc::pthread_key_t, value: *const c_void) -> c_int {
    // SAFETY: the interpreter's own call, passed on. A value that then reads back as this thread's state is one.
    unsafe {
        let result = libc::pthread_setspecific(key, value);
        if let Some(interpreter) = INTERPRETER.get()
            && !value.is_null()
            && !HAS_ENDED.load(Relaxed)
            && (interpreter.api.this_thread_state)().cast_const() == value
            && field::<Object>(value.cast_mut(), ThreadState::INTERPRETER)
                == (interpreter.api.main_interpreter)()
        {
            let state = ThreadState(interpreter, value.cast_mut());
            if state.profiler().0.is_none() {
                state.set_function(on_event);
            }
        }
        result
    }
}

unsafe fn wrap_setter(Interpreter { api, .. }: &Interpreter) {
    // SAFETY: the caller holds the GIL, and the flags say what the function's signature is.
    unsafe {
        let setter = api.checked((api.system_object)(c"setprofile".as_ptr()));
        if let Some(definition) =
            setter.and_then(|setter| api.definition_of(setter, TAKES_ONE_ARGUMENT))
            && SETTER
                .set(std::mem::transmute::<*const (), Setter>(
                    definition.function,
                ))
                .is_ok()
        {
            definition.function = set_profile as *const ();
        }
    }
}

unsafe extern "C-unwind" fn set_profile(module: Object, profiler: Object) -> Object {
    // SAFETY: this is installed only after both are set, and is called as the original would be.
    unsafe {
        let (interpreter, original) = INTERPRETER.get().zip(SETTER.get()).unwrap_unchecked();
        let api = interpreter.api;
        if HAS_ENDED.load(Relaxed) || (api.current_interpreter)() != (api.main_interpreter)() {
            return original(module, profiler);
        }
        let before = ThreadState(interpreter, (api.this_thread_state)())
            .profiler()
            .0;
        IS_IN_SETTER.set(true);
        let result = original(module, profiler);
        IS_IN_SETTER.set(false);
        step_in(interpreter);
        HAS_EXTRA_RETURN.set(
            before.is_some_and(|before| before as usize == on_event as ProfileFunction as usize),
        );
        result
    }
}

/// The program is about to set or clear the profile function. Needs the GIL.
pub unsafe fn on_takeover(interpreter: &Interpreter) {
    if IS_IN_SETTER.get() {
        return;
    }
    // SAFETY: no preconditions; a pending call runs with the GIL, on the main thread, once the setter returns.
    let comes_back = unsafe {
        let is_main = libc::pthread_self() as usize == FIRST_THREAD.load(Relaxed)
            || rustix::thread::gettid().as_raw_pid() as u32 == os::pid();
        is_main && (interpreter.api.add_pending_call)(after_takeover, null_mut()) == 0
    };
    if !comes_back {
        Thread::current().abandon_calls();
        report_once!(
            LossCode::PythonMissing,
            "Python calls are missing on a thread where the program set its own profiler",
            "use Python 3.12 or later, where profilers do not displace each other",
        );
    }
}

unsafe extern "C" fn after_takeover(_: *mut c_void) -> c_int {
    let Some(interpreter @ Interpreter { api, .. }) = INTERPRETER.get() else {
        return 0;
    };
    // SAFETY: a pending call holds the GIL, and the state is this thread's.
    unsafe {
        // Inside one of the program's own audit hooks the takeover is still to come.
        if field::<c_int>((api.this_thread_state)(), ThreadState::IS_TRACING) == 0
            || (api.add_pending_call)(after_takeover, null_mut()) != 0
        {
            step_in(interpreter);
        }
    }
    0
}

/// Takes the calling thread's slot, in front of any profiler of the program's. Needs the GIL.
pub unsafe fn step_in(interpreter: &Interpreter) {
    // SAFETY: the caller holds the GIL, and the state is this thread's.
    unsafe {
        let state = ThreadState(interpreter, (interpreter.api.this_thread_state)());
        let is_ours = |function: ProfileFunction| {
            [on_event as ProfileFunction, on_chained_event]
                .iter()
                .any(|own| *own as usize == function as usize)
        };
        match state.profiler() {
            (None, _) => state.set_function(on_event),
            (Some(function), _) if is_ours(function) => {}
            (Some(function), object) => {
                CHAINED.set(Some((function, object)));
                state.set_function(on_chained_event);
            }
        }
    }
}

unsafe extern "C-unwind" fn on_event(_: Object, frame: Object, event: c_int, _: Object) -> c_int {
    if event != CALL && event != RETURN {
        return 0;
    }
    let now = clock::now();
    // SAFETY: the hook is installed only after `INTERPRETER` is set, and is called with the GIL and a frame
    // object. In 3.11 that object only points to the frame proper.
    unsafe {
        let interpreter = INTERPRETER.get().unwrap_unchecked();
        let frame = if interpreter.layout.minor == 11 {
            field(frame, 24)
        } else {
            frame
        };
        let code = field(frame, interpreter.layout.frame.code);
        if event == CALL {
            calls::enter(interpreter, code, now)
        } else {
            calls::exit(interpreter, code, now)
        };
    }
    0
}

unsafe extern "C-unwind" fn on_chained_event(
    object: Object,
    frame: Object,
    event: c_int,
    argument: Object,
) -> c_int {
    // SAFETY: the interpreter's own call, passed on to the function that was set with this very object.
    unsafe {
        on_event(object, frame, event, argument);
        match CHAINED.get() {
            _ if HAS_EXTRA_RETURN.take() && event == BUILT_IN_RETURN => 0,
            Some((function, expected)) if expected == object => {
                function(object, frame, event, argument)
            }
            _ => 0,
        }
    }
}
