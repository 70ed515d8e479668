//! Follows the switches between greenlets, on which gevent, eventlet and SQLAlchemy's asyncio are built.
//!
//! A switch replaces the thread's whole stack, and Python's hooks say nothing of it. greenlet has a trace
//! function of its own for that, one for each thread. At each switch the agent ends the open calls and begins
//! those of the new stack again, so a greenlet's calls look like a coroutine's: a span for each resumption.
//!
//! Nothing here runs in a program that does not import greenlet. The program's own trace function still gets
//! every event, and `settrace` and `gettrace` show it nothing of ours.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_format::record::{Record, TaskId};
use lanescope_format::time::Nanos;

use super::api::{Api, MethodDefinition, Object, TAKES_ARRAY, TAKES_ONE_ARGUMENT};
use super::{HAS_ENDED, INTERPRETER, Interpreter, calls, field, set_field, stack, switch};
use crate::core::recorder::{self, Thread};
use crate::core::{clock, guard, life_cycle};
use crate::sources::shared::pause_history;

/// `METH_VARARGS` and `METH_NOARGS`.
const TAKES_TUPLE: c_int = 1;
const TAKES_NOTHING: c_int = 4;
/// Where a type has `tp_new`, and where a built-in function has `m_self`.
const TYPE_NEW_OFFSET: usize = 312;
const BOUND_OBJECT_OFFSET: usize = 24;

type Method = unsafe extern "C-unwind" fn(Object, Object) -> Object;
type Constructor = unsafe extern "C-unwind" fn(Object, Object, Object) -> Object;

/// greenlet's own functions, which the wrappers below stand in front of.
struct Greenlet {
    api: &'static Api,
    module: usize,
    set_trace: Method,
    get_trace: Method,
    new: Constructor,
    /// The definition of the agent's trace function. Each instance is bound to the program's own, or to `None`.
    tracer: usize,
}

/// What `_imp.exec_dynamic` called before the agent wrapped it.
static EXECUTE_EXTENSION: OnceLock<Method> = OnceLock::new();
static GREENLET: OnceLock<Greenlet> = OnceLock::new();

thread_local! {
    /// The address of the thread's main greenlet, once the thread has switched.
    static MAIN: Cell<Option<usize>> = const { Cell::new(None) };
    static CURRENT: Cell<TaskId> = const { Cell::new(TaskId::THREAD) };
    /// The time of the last switch, if that was during a pause.
    static PAUSED_SWITCH: Cell<Option<Nanos>> = const { Cell::new(None) };
}

/// The greenlet that is running on this thread.
pub fn current() -> TaskId {
    CURRENT.get()
}

/// An address in greenlet's code, once it is imported. Safe in a signal handler.
pub fn code_address() -> Option<usize> {
    GREENLET.get().map(|greenlet| greenlet.new as usize)
}

/// Has the agent told of each extension module as it is imported. The audit hook comes too early for that.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn watch_for_import(api: &Api) -> Option<()> {
    // SAFETY: the caller holds the GIL, and the flags say what the function's signature is.
    unsafe {
        let execute = api.attribute(api.module(c"_imp")?, c"exec_dynamic")?;
        let definition = api.definition_of(execute, TAKES_ONE_ARGUMENT)?;
        EXECUTE_EXTENSION
            .set(std::mem::transmute::<*const (), Method>(
                definition.function,
            ))
            .ok()?;
        definition.function = execute_extension as *const ();
    }
    Some(())
}

unsafe extern "C-unwind" fn execute_extension(importer: Object, module: Object) -> Object {
    // SAFETY: this is installed only after both are set, and is called as the original would be.
    unsafe {
        let (Interpreter { api, layout, .. }, original) = INTERPRETER
            .get()
            .zip(EXECUTE_EXTENSION.get())
            .unwrap_unchecked();
        let result = original(importer, module);
        let is_ours =
            !HAS_ENDED.load(Relaxed) && (api.current_interpreter)() == (api.main_interpreter)();
        let names_greenlet = |name| {
            api.is_text(name) && matches!(&*layout.text(name), b"greenlet._greenlet" | b"greenlet")
        };
        if !result.is_null()
            && is_ours
            && api.with_attribute(module, c"__name__", names_greenlet) == Some(true)
        {
            guard::run(None, || install(api, module));
        }
        result
    }
}

/// If this fails, readers count the calls that never return.
///
/// # Safety
/// `module` must be greenlet's extension, and the caller must hold the GIL.
unsafe fn install(api: &'static Api, module: Object) -> Option<()> {
    let tracer = MethodDefinition {
        name: c"lanescope".as_ptr(),
        function: on_switch as *const (),
        flags: TAKES_ARRAY,
        documentation: null(),
    };
    // SAFETY: the caller's promise, and the flags say what the signatures are. The type has no subclass yet
    // that could have copied its constructor.
    unsafe {
        let definition_of =
            |name: &CStr, flags| api.definition_of(api.attribute(module, name)?, flags);
        let setter = definition_of(c"settrace", TAKES_TUPLE)?;
        let getter = definition_of(c"gettrace", TAKES_NOTHING)?;
        let class = api.attribute(module, c"greenlet")?;
        let greenlet = Greenlet {
            api,
            module: module.addr(),
            set_trace: std::mem::transmute::<*const (), Method>(setter.function),
            get_trace: std::mem::transmute::<*const (), Method>(getter.function),
            new: field(class, TYPE_NEW_OFFSET),
            tracer: Box::into_raw(Box::new(tracer)).addr(),
        };
        GREENLET.set(greenlet).ok()?;
        (api.retain)(module);
        setter.function = set_trace as *const ();
        getter.function = get_trace as *const ();
        set_field::<Constructor>(class, TYPE_NEW_OFFSET, new_greenlet);
        GREENLET.get()?.follow_this_thread()
    }
}

/// # Safety
/// Each of these needs the GIL, and live objects.
impl Greenlet {
    unsafe fn is_ours(&self, tracer: Object) -> bool {
        // SAFETY: the caller's promise.
        let definition = unsafe { self.api.definition_of(tracer, TAKES_ARRAY) };
        definition.is_some_and(|definition| std::ptr::from_mut(definition).addr() == self.tracer)
    }

    /// Sets the agent's trace function in front of the program's. Returns the one before, or null on an error.
    unsafe fn set_in_front_of(&self, programs_tracer: Object) -> Object {
        let api = self.api;
        // SAFETY: the caller's promise. Each new reference is given back, and releasing null does nothing.
        unsafe {
            let tracer = (api.new_function)(self.tracer as *const _, programs_tracer, null_mut());
            let arguments = if tracer.is_null() {
                tracer
            } else {
                (api.new_tuple)(1, tracer)
            };
            let before = if arguments.is_null() {
                arguments
            } else {
                (self.set_trace)(self.module as Object, arguments)
            };
            (api.release)(arguments);
            (api.release)(tracer);
            before
        }
    }

    /// Exchanges a reference to a trace function for one to what the program had set.
    unsafe fn as_the_program_knows(&self, tracer: Object) -> Object {
        // SAFETY: the caller's promise. The agent's function is always bound to an object.
        unsafe {
            if tracer.is_null() || !self.is_ours(tracer) {
                return tracer;
            }
            let programs_tracer = field(tracer, BOUND_OBJECT_OFFSET);
            (self.api.retain)(programs_tracer);
            (self.api.release)(tracer);
            programs_tracer
        }
    }

    unsafe fn follow_this_thread(&self) -> Option<()> {
        // SAFETY: the caller's promise, and each new reference is given back.
        unsafe {
            let tracer = self
                .api
                .checked((self.get_trace)(self.module as Object, null_mut()))?;
            if !self.is_ours(tracer) {
                self.api
                    .checked(self.set_in_front_of(tracer))
                    .inspect(|before| (self.api.release)(*before));
            }
            (self.api.release)(tracer);
        }
        Some(())
    }
}

/// A thread makes a greenlet before its first switch, so this is where the agent meets each thread.
unsafe extern "C-unwind" fn new_greenlet(
    class: Object,
    arguments: Object,
    keywords: Object,
) -> Object {
    // SAFETY: this is installed only after `GREENLET` is set, and is called as the original would be.
    unsafe {
        let greenlet = GREENLET.get().unwrap_unchecked();
        greenlet.follow_this_thread();
        (greenlet.new)(class, arguments, keywords)
    }
}

unsafe extern "C-unwind" fn set_trace(module: Object, arguments: Object) -> Object {
    // SAFETY: as above. The original raises the error for a wrong number of arguments.
    unsafe {
        let greenlet = GREENLET.get().unwrap_unchecked();
        let mut items = greenlet.api.items(arguments);
        match (items.next(), items.next()) {
            (Some(tracer), None) => greenlet.as_the_program_knows(greenlet.set_in_front_of(tracer)),
            _ => (greenlet.set_trace)(module, arguments),
        }
    }
}

unsafe extern "C-unwind" fn get_trace(module: Object, nothing: Object) -> Object {
    // SAFETY: as above.
    unsafe {
        let greenlet = GREENLET.get().unwrap_unchecked();
        greenlet.as_the_program_knows((greenlet.get_trace)(module, nothing))
    }
}

/// greenlet calls this on the new stack, with the kind of event and a tuple of the old greenlet and the new.
unsafe extern "C-unwind" fn on_switch(
    programs_tracer: Object,
    arguments: *const Object,
    _: isize,
) -> Object {
    // SAFETY: only greenlet holds this function, and calls it with the GIL and those two arguments.
    unsafe {
        let interpreter @ Interpreter { api, none, .. } = INTERPRETER.get().unwrap_unchecked();
        let [event, greenlets] = *arguments.cast::<[Object; 2]>();
        let (origin, target) = (
            (api.tuple_item)(greenlets, 0),
            (api.tuple_item)(greenlets, 1),
        );
        let main = MAIN.get().unwrap_or(origin.addr());
        MAIN.set(Some(main));
        CURRENT.set(if target.addr() == main {
            TaskId::THREAD
        } else {
            TaskId(target.addr() as u64)
        });
        if life_cycle::session().is_some_and(|session| session.settings.options.python_calls)
            && !HAS_ENDED.load(Relaxed)
        {
            guard::run((), || record_switch(interpreter));
        }
        if programs_tracer.addr() == *none {
            (api.retain)(programs_tracer);
            return programs_tracer;
        }
        (api.call)(programs_tracer, event, greenlets, null_mut::<Object>())
    }
}

/// # Safety
/// The caller must hold the GIL.
unsafe fn record_switch(interpreter: &Interpreter) {
    let paused_now = recorder::is_paused().then(Nanos::now);
    // No call is open if the pause has lasted since the last switch, so a long one costs no space.
    if let Some((then, now)) = PAUSED_SWITCH.replace(paused_now).zip(paused_now)
        && !pause_history::was_recording(then, now)
    {
        return;
    }
    Thread::current().exit_with(Record::GreenletSwitch(current()));
    if paused_now.is_some() || !switch::is_on() {
        return;
    }
    let frames: Vec<_> = stack::own_frames(interpreter).collect();
    for frame in frames.iter().rev() {
        // SAFETY: the caller holds the GIL, and the frame has a code object.
        unsafe { calls::enter(interpreter, frame.code, clock::now()) };
    }
    if !frames.is_empty() {
        Thread::current().write(Record::CallsResumed);
    }
}
