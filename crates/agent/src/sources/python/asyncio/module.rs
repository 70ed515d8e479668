//! Asks asyncio's C module which task is running, and wraps the functions through which tasks are
//! created and futures are completed. Each wrapper only passes its call on, and takes a note.
//!
//! No Python code is run from here, since that could release the GIL or handle a signal.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::super::api::{MethodDefinition, Object};
use super::super::layout::{METH_FASTCALL, METH_KEYWORDS, METH_VARARGS, TYPE_OFFSET};
use super::super::{HAS_ENDED, INTERPRETER, Interpreter, field, set_field};
use super::wakeups;
use crate::core::{guard, peek};

/// A method with any calling convention. None has more than five arguments, each of which is passed
/// in a register, so a wrapper can pass on those that the method lacks as well.
type Method = unsafe extern "C-unwind" fn(Object, usize, usize, usize, usize) -> Object;
type Initializer = unsafe extern "C-unwind" fn(Object, Object, Object) -> c_int;

/// The methods of `Future` that complete it, each with its wrapper.
const COMPLETERS: [(&CStr, Method); 3] = [
    (c"set_result", complete::<0>),
    (c"set_exception", complete::<1>),
    (c"cancel", complete::<2>),
];
const SCHEDULER: &CStr = c"call_soon_threadsafe";

/// The addresses of objects of the module `_asyncio`, to which the agent holds references.
struct Module {
    get_running_loop: usize,
    /// From 3.12 the function `current_task`, and before that the dictionary of each loop's task.
    current_task: usize,
    future_type: usize,
}

/// The `call_soon_threadsafe` of a loop that is written in C or Cython, as uvloop is.
struct Scheduler {
    original: Method,
    takes_tuple: bool,
}

static MODULE: OnceLock<Module> = OnceLock::new();
static ORIGINAL_COMPLETERS: [OnceLock<Method>; COMPLETERS.len()] = [const { OnceLock::new() }; _];
static ORIGINAL_INITIALIZER: OnceLock<Initializer> = OnceLock::new();
static COMPILED_SCHEDULER: OnceLock<Scheduler> = OnceLock::new();

/// Returns the address of the class `asyncio.Future`, once a coroutine has run since its import.
pub fn future_type() -> Option<usize> {
    MODULE.get().map(|module| module.future_type)
}

/// Returns the address of the task that is running on this thread. The first time that asyncio is
/// found imported, this installs the wrappers.
///
/// # Safety
/// The caller must hold the GIL, with no exception pending.
pub unsafe fn current_task(interpreter: &Interpreter) -> Option<usize> {
    static LAST_LOOP_TYPE: AtomicUsize = AtomicUsize::new(0);
    let api = interpreter.api;
    let end = null_mut::<Object>();
    // SAFETY: the caller holds the GIL. Each new reference is released at once, since the thread's
    // state keeps both the running loop and the running task alive.
    unsafe {
        let borrowed = |new| {
            let object = api.checked(new)?;
            (api.release)(object);
            Some(object).filter(|object| object.addr() != api.none)
        };
        let module = MODULE.get().or_else(|| install(interpreter))?;
        let event_loop = borrowed((api.call)(module.get_running_loop as Object, end))?;
        let loop_type: Object = field(event_loop, TYPE_OFFSET);
        if LAST_LOOP_TYPE.load(Relaxed) != loop_type.addr() {
            LAST_LOOP_TYPE.store(loop_type.addr(), Relaxed);
            api.with_attribute(loop_type, SCHEDULER, |method| {
                wrap_scheduler(interpreter, method)
            });
        }
        let task = if interpreter.layout.minor >= 12 {
            borrowed((api.call)(module.current_task as Object, event_loop, end))
        } else {
            api.checked((api.dictionary_value)(
                module.current_task as Object,
                event_loop,
            ))
        };
        task.map(Object::addr)
    }
}

/// # Safety
/// The caller must hold the GIL.
unsafe fn install(interpreter: &Interpreter) -> Option<&'static Module> {
    let Interpreter { api, layout, .. } = interpreter;
    let current_task = if layout.minor >= 12 {
        c"current_task"
    } else {
        c"_current_tasks"
    };
    // SAFETY: the caller holds the GIL. A method descriptor points to its definition, which is read
    // at each call and is writable, as a type's initialiser is.
    unsafe {
        let asyncio = api.module(c"_asyncio")?;
        let task_type = api.attribute(asyncio, c"Task")?;
        let future_type = api.attribute(asyncio, c"Future")?;
        let module = Module {
            get_running_loop: api.attribute(asyncio, c"_get_running_loop")?.addr(),
            current_task: api.attribute(asyncio, current_task)?.addr(),
            future_type: future_type.addr(),
        };
        MODULE.set(module).ok()?;
        for ((name, wrapper), original) in COMPLETERS.into_iter().zip(&ORIGINAL_COMPLETERS) {
            let method = api.attribute(future_type, name);
            if let Some(method) =
                method.filter(|method| api.has_type(*method, api.method_descriptor_type))
            {
                let definition = &mut *field::<*mut MethodDefinition>(
                    method,
                    layout.object.descriptor_definition,
                );
                let _ = original.set(std::mem::transmute::<*const (), Method>(
                    definition.function,
                ));
                definition.function = wrapper as *const ();
            }
        }
        if api.has_type(task_type, api.type_type) {
            let _ = ORIGINAL_INITIALIZER.set(field(task_type, layout.object.type_init));
            set_field::<Initializer>(task_type, layout.object.type_init, initialize_task);
        }
    }
    MODULE.get()
}

/// Wraps a loop's `call_soon_threadsafe` if it is compiled. The hook for calls sees one that is
/// written in Python.
///
/// # Safety
/// The caller must hold the GIL, and `method` must be live.
unsafe fn wrap_scheduler(interpreter: &Interpreter, method: Object) -> Option<()> {
    let Interpreter { api, layout, .. } = interpreter;
    // SAFETY: the caller holds the GIL. Cython's functions begin as a built-in one does in most
    // builds, and the definition is used only if it has the method's name.
    unsafe {
        let offset = if api.has_type(method, api.method_descriptor_type) {
            layout.object.descriptor_definition
        } else if interpreter.type_name(method) == b"cython_function_or_method" {
            layout.object.built_in_definition
        } else {
            return None;
        };
        let definition: *mut MethodDefinition = field(method, offset);
        let MethodDefinition {
            name,
            function,
            flags,
            ..
        } = peek::value(definition)?;
        let takes_tuple = flags == METH_VARARGS | METH_KEYWORDS;
        if peek::text(name, 2 * SCHEDULER.count_bytes())? != SCHEDULER.to_bytes()
            || !takes_tuple && flags != METH_FASTCALL | METH_KEYWORDS
        {
            return None;
        }
        let scheduler = Scheduler {
            original: std::mem::transmute::<*const (), Method>(function),
            takes_tuple,
        };
        COMPILED_SCHEDULER.set(scheduler).ok()?;
        (*definition).function = schedule as *const ();
    }
    Some(())
}

/// Runs `note`, unless the caller is another interpreter than the one that is recorded.
///
/// # Safety
/// The caller must hold the GIL.
unsafe fn if_recorded(note: impl FnOnce(&Interpreter)) {
    if let Some(interpreter @ Interpreter { api, .. }) = INTERPRETER.get()
        && !HAS_ENDED.load(Relaxed)
        // SAFETY: the caller holds the GIL, so there is a current interpreter.
        && unsafe { (api.current_interpreter)() == (api.main_interpreter)() }
    {
        guard::run((), || note(interpreter));
    }
}

/// # Safety
/// Only the interpreter may call this, in place of the method with this index in [`COMPLETERS`].
unsafe extern "C-unwind" fn complete<const INDEX: usize>(
    future: Object,
    second: usize,
    third: usize,
    fourth: usize,
    fifth: usize,
) -> Object {
    // SAFETY: this is installed only after the original is stored, and is called as that would be.
    unsafe {
        let original = ORIGINAL_COMPLETERS[INDEX].get().unwrap_unchecked();
        let result = original(future, second, third, fourth, fifth);
        if_recorded(|interpreter| {
            // A future that was done already raises an error, or in `cancel` returns false.
            if !result.is_null() && result.addr() != interpreter.api.false_value {
                wakeups::on_completion(interpreter, future);
            }
        });
        result
    }
}

/// # Safety
/// Only the interpreter may call this, in place of the `tp_init` of `Task`.
unsafe extern "C-unwind" fn initialize_task(
    task: Object,
    arguments: Object,
    keywords: Object,
) -> c_int {
    // SAFETY: this is installed only after the original is stored, and is called as that would be.
    unsafe {
        if_recorded(|_| super::on_creation(task.addr()));
        ORIGINAL_INITIALIZER.get().unwrap_unchecked()(task, arguments, keywords)
    }
}

/// # Safety
/// Only the interpreter may call this, in place of the [`COMPILED_SCHEDULER`].
unsafe extern "C-unwind" fn schedule(
    event_loop: Object,
    arguments: usize,
    third: usize,
    fourth: usize,
    fifth: usize,
) -> Object {
    // SAFETY: this is installed only after the original is stored, and is called as that would be:
    // with a tuple of arguments, or else with an array of them and its length.
    unsafe {
        let scheduler = COMPILED_SCHEDULER.get().unwrap_unchecked();
        if_recorded(|interpreter| {
            if scheduler.takes_tuple {
                let items = interpreter.items(arguments as Object);
                wakeups::on_hand_over(interpreter, event_loop, items);
            } else {
                let items = (0..third).map(|index| *(arguments as *const Object).add(index));
                wakeups::on_hand_over(interpreter, event_loop, items);
            }
        });
        (scheduler.original)(event_loop, arguments, third, fourth, fifth)
    }
}
