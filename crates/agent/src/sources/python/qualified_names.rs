//! Before 3.11 a code object knows only its bare name. But a module runs before its functions do, and holds
//! their code among its constants, so their qualified names follow from the nesting.

use std::ffi::c_void;
use std::sync::OnceLock;

use super::api::Object;
use super::layout::code_slot;
use super::{Interpreter, field};

const CODE_FLAGS: usize = 36;
const CODE_CONSTANTS: usize = 56;
/// `CO_OPTIMIZED`: a function, as against a class body or a module.
const IS_FUNCTION: i32 = 1;

/// The slot of a code object's extra data that holds a boxed name. Unset where Python has the names.
static SLOT: OnceLock<isize> = OnceLock::new();

/// A sample reads the first two fields, as it reads the interpreter's own.
#[repr(C)]
struct Name {
    start: *const u8,
    len: usize,
    bytes: Vec<u8>,
}

pub fn slot() -> Option<usize> {
    SLOT.get().map(|slot| *slot as usize)
}

/// Needs the GIL.
pub unsafe fn prepare(interpreter: &Interpreter) {
    unsafe extern "C" fn free_name(name: *mut c_void) {
        // SAFETY: the slot holds null, or a box from `assign`.
        drop((!name.is_null()).then(|| unsafe { Box::from_raw(name.cast::<Name>()) }));
    }
    if interpreter.layout.minor < 11
        // SAFETY: the caller holds the GIL.
        && let slot @ 0.. = unsafe { (interpreter.api.request_code_slot)(Some(free_name)) }
    {
        let _ = SLOT.set(slot);
    }
}

/// Needs a code object that outlives the result, and the GIL.
pub unsafe fn of<'a>(interpreter: &Interpreter, code: Object) -> Option<&'a [u8]> {
    let slot = *SLOT.get()?;
    // SAFETY: the caller's promise; the slot holds null, or a box from `assign`.
    unsafe {
        let name =
            || (code_slot(code, interpreter.layout.code.extra, slot) as *const Name).as_ref();
        if name().is_none() {
            assign(interpreter, slot, code);
        }
        name().map(|name| &name.bytes[..])
    }
}

/// Names `root` and all the code nested in it.
unsafe fn assign(Interpreter { api, layout, .. }: &Interpreter, slot: isize, root: Object) {
    let mut pending = vec![(root, Vec::new())];
    while let Some((code, prefix)) = pending.pop() {
        // SAFETY: `root` keeps every nested code object alive, and the caller holds the GIL.
        unsafe {
            let bare = layout.text(field(code, layout.code.name));
            let name = [&prefix, &*bare].concat();
            let is_comprehension = bare.starts_with(b"<") && *bare != *b"<lambda>";
            let inner_prefix = match field::<i32>(code, CODE_FLAGS) & IS_FUNCTION {
                0 if *bare == *b"<module>" => Vec::new(),
                IS_FUNCTION if !is_comprehension => [&name[..], b".<locals>."].concat(),
                _ => [&name[..], b"."].concat(),
            };
            let nested = api
                .items(field(code, CODE_CONSTANTS))
                .filter(|constant| api.has_type(*constant, api.code_type));
            let unnamed = nested.filter(|code| code_slot(*code, layout.code.extra, slot) == 0);
            pending.extend(unnamed.map(|code| (code, inner_prefix.clone())));
            (api.set_code_slot)(
                code,
                slot,
                Box::into_raw(Box::new(Name {
                    start: name.as_ptr(),
                    len: name.len(),
                    bytes: name,
                })) as usize,
            );
        }
    }
}
