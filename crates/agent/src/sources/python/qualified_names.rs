//! Works out qualified names, such as `Trainer.step`, before Python 3.11.
//!
//! In those versions a code object knows only its bare name. But a module runs before its functions
//! do, and holds their code among its constants, so their qualified names follow from the nesting.

use std::ffi::c_void;
use std::sync::OnceLock;

use super::api::Object;
use super::layout::{CO_OPTIMIZED, code_slot};
use super::{Interpreter, field};

/// The slot of a code object's extra data that holds a boxed name. It is unset where Python has the
/// names itself.
static SLOT: OnceLock<isize> = OnceLock::new();

/// A qualified name. The sampler reads `start` and `len` by address, as it reads the interpreter's
/// own fields.
#[repr(C)]
pub struct StoredName {
    pub start: *const u8,
    pub len: usize,
    bytes: Vec<u8>,
}

pub fn slot() -> Option<usize> {
    SLOT.get().map(|slot| *slot as usize)
}

/// Reserves a slot for the names, if this Python needs them.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn prepare(interpreter: &Interpreter) {
    /// Frees a name when its code object dies.
    ///
    /// # Safety
    /// `name` must be the value of the slot.
    unsafe extern "C" fn free_name(name: *mut c_void) {
        // SAFETY: the slot holds null, or a box from `assign`.
        drop((!name.is_null()).then(|| unsafe { Box::from_raw(name.cast::<StoredName>()) }));
    }
    if interpreter.layout.minor < 11
        // SAFETY: the caller holds the GIL.
        && let slot @ 0.. = unsafe { (interpreter.api.request_code_slot)(Some(free_name)) }
    {
        let _ = SLOT.set(slot);
    }
}

/// Returns the qualified name that `code` has been given, if any. This needs no GIL.
///
/// # Safety
/// `code` must be a code object that outlives the result. Unless the caller holds the GIL, the code
/// must be running, so that its slots have been made.
pub unsafe fn if_known<'a>(interpreter: &Interpreter, code: Object) -> Option<&'a [u8]> {
    // SAFETY: `code` is a code object, and the slot holds null or a box from `assign`.
    unsafe {
        let name = code_slot(code, interpreter.layout.code.extra, *SLOT.get()?);
        Some(&(name as *const StoredName).as_ref()?.bytes)
    }
}

/// Returns the qualified name of `code`, or `None` where Python has the names itself.
///
/// # Safety
/// `code` must be a code object that outlives the result, and the caller must hold the GIL.
pub unsafe fn of<'a>(interpreter: &Interpreter, code: Object) -> Option<&'a [u8]> {
    let slot = *SLOT.get()?;
    // SAFETY: `code` is a code object, and the caller holds the GIL.
    unsafe {
        if_known(interpreter, code).or_else(|| {
            assign(interpreter, slot, code);
            if_known(interpreter, code)
        })
    }
}

/// Names `root` and all the code nested in it.
///
/// # Safety
/// `root` must be a live code object, and the caller must hold the GIL.
unsafe fn assign(interpreter: &Interpreter, slot: isize, root: Object) {
    let Interpreter { api, layout, .. } = interpreter;
    let mut pending = vec![(root, Vec::new())];
    while let Some((code, prefix)) = pending.pop() {
        // SAFETY: `root` keeps every nested code object alive, and the caller holds the GIL.
        unsafe {
            let bare = layout.text(field(code, layout.code.name));
            let name = [&prefix, &*bare].concat();
            let is_comprehension = bare.starts_with(b"<") && *bare != *b"<lambda>";
            // Only a function has this flag, and not a class body or a module.
            let inner_prefix = match field::<i32>(code, layout.code.flags) & CO_OPTIMIZED {
                0 if *bare == *b"<module>" => Vec::new(),
                CO_OPTIMIZED if !is_comprehension => [&name[..], b".<locals>."].concat(),
                _ => [&name[..], b"."].concat(),
            };
            let nested = interpreter
                .items(field(code, layout.code.constants))
                .filter(|constant| api.has_type(*constant, api.code_type));
            let unnamed = nested.filter(|code| code_slot(*code, layout.code.extra, slot) == 0);
            pending.extend(unnamed.map(|code| (code, inner_prefix.clone())));
            (api.set_code_slot)(
                code,
                slot,
                Box::into_raw(Box::new(StoredName {
                    start: name.as_ptr(),
                    len: name.len(),
                    bytes: name,
                })) as usize,
            );
        }
    }
}
