//! Follows the switches between greenlets, on which gevent, eventlet and SQLAlchemy's asyncio are
//! built.
//!
//! A switch replaces the thread's whole stack, and Python's hooks say nothing of it. greenlet has a
//! trace function of its own for that, one for each thread. At each switch the agent ends the open
//! calls and begins those of the new stack again, so a greenlet's calls look like a coroutine's: a
//! span for each resumption.
//!
//! Nothing here runs in a program that does not import greenlet. The program's own trace function
//! still gets every event, and `settrace` and `gettrace` show it nothing of ours.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_format::record::{Record, TaskId};
use lanescope_format::time::Nanos;

use super::api::{MethodDefinition, Object};
use super::layout::{METH_FASTCALL, METH_NOARGS, METH_O, METH_VARARGS};
use super::{HAS_ENDED, INTERPRETER, Interpreter, calls, field, set_field, stack, switch};
use crate::core::recorder::{self, Thread};
use crate::core::{clock, guard, life_cycle};
use crate::sources::shared::pause_history;

type Method = unsafe extern "C-unwind" fn(Object, Object) -> Object;
type Constructor = unsafe extern "C-unwind" fn(Object, Object, Object) -> Object;

/// greenlet's own functions, which the wrappers below stand in front of.
struct Greenlet {
    interpreter: &'static Interpreter,
    module: usize,
    set_trace: Method,
    get_trace: Method,
    new: Constructor,
    /// The definition of the agent's trace function. Each instance is bound to the program's own,
    /// or to `None`.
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

/// Returns the greenlet that is running on this thread.
pub fn current() -> TaskId {
    CURRENT.get()
}

/// Returns an address in greenlet's code, once it is imported. This is safe in a signal handler.
pub fn code_address() -> Option<usize> {
    GREENLET.get().map(|greenlet| greenlet.new as usize)
}

/// Wraps `_imp.exec_dynamic`, so that the agent sees each extension module once it has been
/// executed. The audit hook's `import` event comes too early for that.
///
/// # Safety
/// The caller must hold the GIL.
pub(super) unsafe fn watch_for_import(interpreter: &Interpreter) -> Option<()> {
    let api = interpreter.api;
    // SAFETY: the caller holds the GIL, and the flags say what the function's signature is.
    unsafe {
        let execute = api.attribute(api.module(c"_imp")?, c"exec_dynamic")?;
        let definition = interpreter.definition_of(execute, METH_O)?;
        EXECUTE_EXTENSION
            .set(std::mem::transmute::<*const (), Method>(
                definition.function,
            ))
            .ok()?;
        definition.function = execute_extension as *const ();
    }
    Some(())
}

/// Executes an extension module, and hooks it if it is greenlet's.
///
/// # Safety
/// Only the interpreter may call this, in place of `_imp.exec_dynamic`.
unsafe extern "C-unwind" fn execute_extension(importer: Object, module: Object) -> Object {
    // SAFETY: this is installed only after `INTERPRETER` and `EXECUTE_EXTENSION` are set, and is
    // called as the original would be.
    unsafe {
        let (interpreter @ Interpreter { api, layout, .. }, original) = INTERPRETER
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
            guard::run(None, || install(interpreter, module));
        }
        result
    }
}

/// Wraps greenlet's `settrace`, `gettrace` and constructor. If this fails, readers count the calls
/// that never return.
///
/// # Safety
/// `module` must be greenlet's extension, and the caller must hold the GIL.
unsafe fn install(interpreter: &'static Interpreter, module: Object) -> Option<()> {
    let Interpreter { api, layout, .. } = interpreter;
    let tracer = MethodDefinition {
        name: c"lanescope".as_ptr(),
        function: on_switch as *const (),
        flags: METH_FASTCALL,
        documentation: null(),
    };
    // SAFETY: the caller holds the GIL, and the flags say what the signatures are. The type has no
    // subclass yet that could have copied its constructor.
    unsafe {
        let definition_of =
            |name: &CStr, flags| interpreter.definition_of(api.attribute(module, name)?, flags);
        let setter = definition_of(c"settrace", METH_VARARGS)?;
        let getter = definition_of(c"gettrace", METH_NOARGS)?;
        let class = api.attribute(module, c"greenlet")?;
        let greenlet = Greenlet {
            interpreter,
            module: module.addr(),
            set_trace: std::mem::transmute::<*const (), Method>(setter.function),
            get_trace: std::mem::transmute::<*const (), Method>(getter.function),
            new: field(class, layout.object.type_new),
            tracer: Box::into_raw(Box::new(tracer)).addr(),
        };
        GREENLET.set(greenlet).ok()?;
        (api.retain)(module);
        setter.function = set_trace as *const ();
        getter.function = get_trace as *const ();
        set_field::<Constructor>(class, layout.object.type_new, new_greenlet);
        GREENLET.get()?.follow_this_thread()
    }
}

impl Greenlet {
    /// Whether `tracer` is an instance of the agent's trace function.
    ///
    /// # Safety
    /// The caller must hold the GIL, and `tracer` must be live.
    unsafe fn is_ours(&self, tracer: Object) -> bool {
        // SAFETY: the caller holds the GIL, and `tracer` is live.
        let definition = unsafe { self.interpreter.definition_of(tracer, METH_FASTCALL) };
        definition.is_some_and(|definition| std::ptr::from_mut(definition).addr() == self.tracer)
    }

    /// Sets the agent's trace function in front of the program's. Returns the one before, or null
    /// on an error.
    ///
    /// # Safety
    /// The caller must hold the GIL, and `programs_tracer` must be live.
    unsafe fn set_in_front_of(&self, programs_tracer: Object) -> Object {
        let api = self.interpreter.api;
        // SAFETY: the caller holds the GIL. Each new reference is released, and releasing null does
        // nothing.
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

    /// Exchanges a reference to the agent's trace function for one to the program's own, which it
    /// is bound to. Anything else is returned as it is.
    ///
    /// # Safety
    /// The caller must hold the GIL, and `tracer` must be null or a reference that it owns.
    unsafe fn unwrap_tracer(&self, tracer: Object) -> Object {
        // SAFETY: the caller holds the GIL, and the agent's function is always bound to an object.
        unsafe {
            if tracer.is_null() || !self.is_ours(tracer) {
                return tracer;
            }
            let programs_tracer = field(tracer, self.interpreter.layout.object.built_in_self);
            (self.interpreter.api.retain)(programs_tracer);
            (self.interpreter.api.release)(tracer);
            programs_tracer
        }
    }

    /// Sets the agent's trace function on the calling thread, unless it is set already.
    ///
    /// # Safety
    /// The caller must hold the GIL.
    unsafe fn follow_this_thread(&self) -> Option<()> {
        // SAFETY: the caller holds the GIL, and each new reference is released.
        unsafe {
            let tracer = self
                .interpreter
                .api
                .checked((self.get_trace)(self.module as Object, null_mut()))?;
            if !self.is_ours(tracer) {
                self.interpreter
                    .api
                    .checked(self.set_in_front_of(tracer))
                    .inspect(|before| (self.interpreter.api.release)(*before));
            }
            (self.interpreter.api.release)(tracer);
        }
        Some(())
    }
}

/// Constructs a greenlet. A thread makes one before its first switch, so this is where the agent
/// meets each thread.
///
/// # Safety
/// Only the interpreter may call this, in place of the type's `tp_new`.
unsafe extern "C-unwind" fn new_greenlet(
    class: Object,
    arguments: Object,
    keywords: Object,
) -> Object {
    // SAFETY: this is installed only after `GREENLET` is set, and is called as the original would
    // be.
    unsafe {
        let greenlet = GREENLET.get().unwrap_unchecked();
        greenlet.follow_this_thread();
        (greenlet.new)(class, arguments, keywords)
    }
}

/// Sets the program's trace function behind the agent's.
///
/// # Safety
/// Only the interpreter may call this, in place of `greenlet.settrace`.
unsafe extern "C-unwind" fn set_trace(module: Object, arguments: Object) -> Object {
    // SAFETY: this is installed only after `GREENLET` is set. The original raises the error for a
    // wrong number of arguments.
    unsafe {
        let greenlet = GREENLET.get().unwrap_unchecked();
        let mut items = greenlet.interpreter.items(arguments);
        match (items.next(), items.next()) {
            (Some(tracer), None) => greenlet.unwrap_tracer(greenlet.set_in_front_of(tracer)),
            _ => (greenlet.set_trace)(module, arguments),
        }
    }
}

/// Returns the program's own trace function.
///
/// # Safety
/// Only the interpreter may call this, in place of `greenlet.gettrace`.
unsafe extern "C-unwind" fn get_trace(module: Object, nothing: Object) -> Object {
    // SAFETY: this is installed only after `GREENLET` is set, and is called as the original would
    // be.
    unsafe {
        let greenlet = GREENLET.get().unwrap_unchecked();
        greenlet.unwrap_tracer((greenlet.get_trace)(module, nothing))
    }
}

/// The agent's trace function, which runs on the new stack.
///
/// # Safety
/// Only greenlet may call this, with the kind of event and a tuple of the old greenlet and the new.
unsafe extern "C-unwind" fn on_switch(
    programs_tracer: Object,
    arguments: *const Object,
    _: isize,
) -> Object {
    // SAFETY: only greenlet holds this function, and calls it with the GIL and those two arguments.
    unsafe {
        let interpreter @ Interpreter { api, none, .. } = INTERPRETER.get().unwrap_unchecked();
        let [event, greenlets] = *arguments.cast::<[Object; 2]>();
        let origin = (api.tuple_item)(greenlets, 0);
        let target = (api.tuple_item)(greenlets, 1);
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

/// Ends the calls of the old greenlet, and begins those of the new one again.
///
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
