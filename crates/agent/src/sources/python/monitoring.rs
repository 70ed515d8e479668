//! The hook from 3.12: `sys.monitoring`, which serves every thread, beside any other tool.

use std::ffi::{c_int, c_long};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::Relaxed};

use lanescope_format::loss::LossCode;

use super::api::{Api, MethodDefinition, Object, TAKES_ARRAY, TYPE_OFFSET};
use super::calls::Verdict;
use super::{HAS_ENDED, INTERPRETER, Interpreter, calls, field, set_field};
use crate::core::clock;
use crate::core::recorder::{self, Thread};

/// Debuggers, coverage, profilers and optimisers have 0, 1, 2 and 5; tools with no number tend to take 3.
const TOOL_IDS: [c_int; 3] = [4, 3, 5];
const NO_FREE_ID: &str = "other tools took the spare ids of sys.monitoring";
/// Where a type says where its instances keep their vectorcall function.
const TYPE_VECTORCALL_OFFSET: usize = 56;

type Vectorcall = unsafe extern "C" fn(Object, *const Object, usize, Object) -> Object;

type TakeToolId = unsafe extern "C-unwind" fn(Object, *const Object, isize) -> Object;

/// The agent's id, or -1.
static TOOL: AtomicI32 = AtomicI32::new(-1);
static DISABLE: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());
/// What `sys.monitoring.use_tool_id` called before the agent wrapped it.
static TAKE_TOOL_ID: OnceLock<TakeToolId> = OnceLock::new();

/// Needs the GIL.
pub unsafe fn install(Interpreter { api, .. }: &Interpreter) -> Result<(), &'static str> {
    // SAFETY: the caller holds the GIL, and the flags say what the function's signature is.
    unsafe {
        let monitoring = api
            .checked((api.system_object)(c"monitoring".as_ptr()))
            .ok_or("sys.monitoring is missing")?;
        let taker = api.attribute(monitoring, c"use_tool_id");
        if let Some(definition) = taker.and_then(|taker| api.definition_of(taker, TAKES_ARRAY))
            && TAKE_TOOL_ID
                .set(std::mem::transmute::<*const (), TakeToolId>(
                    definition.function,
                ))
                .is_ok()
        {
            definition.function = take_tool_id as *const ();
        }
        start(api, monitoring, TOOL_IDS.into_iter()).ok_or(NO_FREE_ID)
    }
}

unsafe fn start(api: &Api, monitoring: Object, mut ids: impl Iterator<Item = c_int>) -> Option<()> {
    // SAFETY: the caller holds the GIL, and the format matches its arguments.
    unsafe {
        let (method, name) = (c"use_tool_id".as_ptr(), c"lanescope".as_ptr());
        let tool = ids.find(|id| {
            api.checked((api.call_method)(
                monitoring,
                method,
                c"is".as_ptr(),
                *id,
                name,
            ))
            .is_some()
        })?;
        TOOL.store(tool, Relaxed);
        DISABLE.store(api.attribute(monitoring, c"DISABLE")?, Relaxed);
        let functions = [
            on_event::<true, true>,
            on_event::<true, false>,
            on_event::<false, true>,
            on_event::<false, false>,
        ];
        let [enter, throw, exit, unwind] = functions.map(|function| callable(api, function));
        register(api, monitoring, tool, [enter?, throw?, exit?, unwind?])
    }
}

/// If the program asks for the agent's id, the agent moves to another first.
unsafe extern "C-unwind" fn take_tool_id(
    monitoring: Object,
    arguments: *const Object,
    count: isize,
) -> Object {
    // SAFETY: this is installed only after both are set, and is called as the original would be.
    unsafe {
        let (Interpreter { api, none, .. }, original) =
            INTERPRETER.get().zip(TAKE_TOOL_ID.get()).unwrap_unchecked();
        let tool = TOOL.load(Relaxed);
        let is_ours = tool >= 0
            && !HAS_ENDED.load(Relaxed)
            && (api.current_interpreter)() == (api.main_interpreter)();
        if is_ours
            && count > 0
            && api.has_type(*arguments, api.integer_type)
            && (api.as_size)(*arguments, null_mut()) == tool as isize
        {
            TOOL.store(-1, Relaxed);
            register(api, monitoring, tool, [*none as Object; 4]);
            api.checked((api.call_method)(
                monitoring,
                c"free_tool_id".as_ptr(),
                c"i".as_ptr(),
                tool,
            ));
            if start(
                api,
                monitoring,
                TOOL_IDS.into_iter().filter(|id| *id != tool),
            )
            .is_none()
            {
                Thread::current().abandon_calls();
                recorder::report_loss(
                    LossCode::PythonMissing,
                    format!("Python calls were recorded only until {NO_FREE_ID}"),
                    "run with fewer tools",
                );
            }
        }
        original(monitoring, arguments, count)
    }
}

/// With `None` for the callbacks, the events are turned off.
unsafe fn register(
    api: &Api,
    monitoring: Object,
    tool: c_int,
    callbacks: [Object; 4],
) -> Option<()> {
    let [enter, throw, exit, unwind] = callbacks;
    // SAFETY: the caller holds the GIL, and each format matches its arguments.
    unsafe {
        let events = api.attribute(monitoring, c"events")?;
        let mut mask: c_long = 0;
        for (name, callback) in [
            (c"PY_START", enter),
            (c"PY_RESUME", enter),
            (c"PY_THROW", throw),
            (c"PY_RETURN", exit),
            (c"PY_YIELD", exit),
            (c"PY_UNWIND", unwind),
        ] {
            let event = (api.as_long)(api.attribute(events, name)?);
            api.checked((api.call_method)(
                monitoring,
                c"register_callback".as_ptr(),
                c"ilO".as_ptr(),
                tool,
                event,
                callback,
            ))?;
            mask |= if callback.addr() == api.none {
                0
            } else {
                event
            };
        }
        api.checked((api.call_method)(
            monitoring,
            c"set_events".as_ptr(),
            c"il".as_ptr(),
            tool,
            mask,
        ))
        .map(drop)
    }
}

/// A built-in function whose vectorcall is `function` itself, which spares each event the generic
/// dispatcher and its recursion check.
unsafe fn callable(api: &Api, function: Vectorcall) -> Option<Object> {
    let (name, documentation) = (c"lanescope".as_ptr(), null());
    let definition = MethodDefinition {
        name,
        function: function as *const (),
        flags: TAKES_ARRAY,
        documentation,
    };
    // SAFETY: the definition is never freed, and the new object's type says where its vectorcall is.
    unsafe {
        let object = api.checked((api.new_function)(
            Box::leak(Box::new(definition)),
            null_mut(),
            null_mut(),
        ))?;
        set_field(
            object,
            field(field(object, TYPE_OFFSET), TYPE_VECTORCALL_OFFSET),
            function,
        );
        Some(object)
    }
}

/// Python lets a tool drop the events of one instruction for good, but not those of exceptions.
unsafe extern "C" fn on_event<const ENTERS: bool, const MAY_DISABLE: bool>(
    _: Object,
    arguments: *const Object,
    count: usize,
    _: Object,
) -> Object {
    // First, so that the loads below overlap it.
    let now = clock::now();
    // SAFETY: the hook is installed only after `INTERPRETER` is set, and is called with the GIL. `None` is
    // immortal in these versions, so it needs no new reference.
    unsafe {
        let interpreter = INTERPRETER.get().unwrap_unchecked();
        // The top bit of the count is a flag. A program can get hold of the callback and pass anything.
        if count << 1 != 0
            && interpreter
                .api
                .has_type(*arguments, interpreter.api.code_type)
        {
            let verdict = if ENTERS {
                calls::enter(interpreter, *arguments, now)
            } else {
                calls::exit(interpreter, *arguments, now)
            };
            if MAY_DISABLE && verdict == Verdict::Skipped {
                (interpreter.api.retain)(DISABLE.load(Relaxed));
                return DISABLE.load(Relaxed);
            }
        }
        interpreter.none as Object
    }
}
