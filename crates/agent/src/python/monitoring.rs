//! The hook from 3.12: `sys.monitoring`, which serves every thread, beside any other tool.

use std::ffi::{c_int, c_long};
use std::ptr::{null, null_mut};

use super::api::{Api, MethodDefinition, Object, TYPE_OFFSET};
use super::{INTERPRETER, Interpreter, calls, field, set_field};
use crate::clock;

/// Debuggers, coverage, profilers and optimisers have 0, 1, 2 and 5; tools with no number tend to take 3.
const TOOL_IDS: [c_int; 2] = [4, 3];
/// Where a type says where its instances keep their vectorcall function.
const TYPE_VECTORCALL_OFFSET: usize = 56;
const TAKES_ARRAY: c_int = 0x80;

type Vectorcall = unsafe extern "C" fn(Object, *const Object, usize, Object) -> Object;

/// Needs the GIL.
pub unsafe fn install(Interpreter { api, .. }: &Interpreter) -> Result<(), &'static str> {
    // SAFETY: the caller holds the GIL, and each format matches its arguments.
    unsafe {
        let monitoring =
            api.checked((api.system_object)(c"monitoring".as_ptr())).ok_or("sys.monitoring is missing")?;
        let take = |id: &c_int| {
            let arguments = c"is".as_ptr();
            api.checked((api.call_method)(
                monitoring,
                c"use_tool_id".as_ptr(),
                arguments,
                *id,
                c"lanescope".as_ptr(),
            ))
            .is_some()
        };
        let tool =
            TOOL_IDS.into_iter().find(take).ok_or("other tools hold the free ids of sys.monitoring")?;
        register(api, monitoring, tool).ok_or("sys.monitoring refused the agent's callbacks")
    }
}

unsafe fn register(api: &Api, monitoring: Object, tool: c_int) -> Option<()> {
    // SAFETY: the caller holds the GIL, and each format matches its arguments.
    unsafe {
        let (enter, exit) = (callable(api, on_event::<true>)?, callable(api, on_event::<false>)?);
        let events = api.attribute(monitoring, c"events")?;
        let mut mask: c_long = 0;
        for (name, callback) in [
            (c"PY_START", enter),
            (c"PY_RESUME", enter),
            (c"PY_THROW", enter),
            (c"PY_RETURN", exit),
            (c"PY_YIELD", exit),
            (c"PY_UNWIND", exit),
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
            mask |= event;
        }
        api.checked((api.call_method)(monitoring, c"set_events".as_ptr(), c"il".as_ptr(), tool, mask))
            .map(drop)
    }
}

/// A built-in function whose vectorcall is `function` itself, which spares each event the generic
/// dispatcher and its recursion check.
unsafe fn callable(api: &Api, function: Vectorcall) -> Option<Object> {
    let (name, documentation) = (c"lanescope".as_ptr(), null());
    let definition =
        MethodDefinition { name, function: function as *const (), flags: TAKES_ARRAY, documentation };
    // SAFETY: the definition is never freed, and the new object's type says where its vectorcall is.
    unsafe {
        let object =
            api.checked((api.new_function)(Box::leak(Box::new(definition)), null_mut(), null_mut()))?;
        set_field(object, field(field(object, TYPE_OFFSET), TYPE_VECTORCALL_OFFSET), function);
        Some(object)
    }
}

unsafe extern "C" fn on_event<const ENTERS: bool>(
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
        if count << 1 != 0 && interpreter.api.has_type(*arguments, interpreter.api.code_type) {
            if ENTERS {
                calls::enter(interpreter, *arguments, now)
            } else {
                calls::exit(interpreter, *arguments, now)
            }
        }
        interpreter.none as Object
    }
}
