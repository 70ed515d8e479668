//! Carries the line of a `.backward()` call to the thread that launches its kernels.
//!
//! PyTorch runs backward passes on a thread per device, which has no Python frames and may serve
//! several callers at once. It does copy each caller's `c10::ThreadLocalDebugInfo` to that thread
//! for each piece of work. So the agent wraps the engine's entry point, and puts the caller's site
//! there.

use std::ffi::c_int;
use std::sync::OnceLock;

use lanescope_format::loss::LossCode;
use lanescope_format::record::SiteId;

use super::api::{MethodDefinition, Object};
use super::layout::{METH_KEYWORDS, METH_VARARGS};
use super::{Interpreter, field};
use crate::core::guard;
use crate::core::recorder::report_once;
use crate::hook::libraries::{self, functions};

/// A `DebugInfoKind` that PyTorch does not use, so nothing else ever looks at what is stored under
/// it.
const KIND: usize = 0x4c;
const TAKES_TUPLE_AND_KEYWORDS: c_int = METH_VARARGS | METH_KEYWORDS;

/// A `std::shared_ptr` that owns nothing, and so is only a number that copies carry along.
#[repr(C)]
struct Carrier {
    value: usize,
    control_block: usize,
}

/// Room for a `c10::DebugInfoGuard`, with plenty to spare.
type Guard = [usize; 16];
type RunBackward = unsafe extern "C-unwind" fn(Object, Object, Object) -> Object;

functions! {
    struct DebugInfo {
        begin = c"_ZN3c1014DebugInfoGuardC1ENS_13DebugInfoKindESt10shared_ptrINS_13DebugInfoBaseEE":
            unsafe extern "C" fn(*mut Guard, usize, *mut Carrier);
        end = c"_ZN3c1014DebugInfoGuardD1Ev": unsafe extern "C" fn(*mut Guard);
        get = c"_ZN3c1020ThreadLocalDebugInfo3getENS_13DebugInfoKindE": unsafe extern "C" fn(usize) -> usize;
    }
}

/// PyTorch's functions and the original `run_backward`, or `None` if this PyTorch is not known.
static ENGINE: OnceLock<Option<(DebugInfo, RunBackward)>> = OnceLock::new();

/// Wraps the engine's `run_backward`. This does nothing until `torch._C` has its engine, and
/// nothing after the first time that it has.
///
/// # Safety
/// The caller must hold the GIL.
pub unsafe fn install(Interpreter { api, layout, .. }: &Interpreter) {
    if ENGINE.get().is_some() {
        return;
    }
    // SAFETY: the caller holds the GIL. A method descriptor points to its definition, which is read
    // at each call, and lies in torch's writable data.
    unsafe {
        let Some(engine) = api
            .module(c"torch._C")
            .and_then(|torch| api.attribute(torch, c"_ImperativeEngine"))
        else {
            return;
        };
        let method = api.attribute(engine, c"run_backward");
        let descriptor = method.filter(|method| api.has_type(*method, api.method_descriptor_type));
        let definition = descriptor.map(|descriptor| {
            &mut *field::<*mut MethodDefinition>(descriptor, layout.object.descriptor_definition)
        });
        let debug_info =
            libraries::loaded("libc10.so").and_then(|library| DebugInfo::load(library).ok());
        match (
            definition.filter(|definition| definition.flags == TAKES_TUPLE_AND_KEYWORDS),
            debug_info,
        ) {
            (Some(definition), Some(debug_info)) => {
                let original = std::mem::transmute::<*const (), RunBackward>(definition.function);
                let _ = ENGINE.set(Some((debug_info, original)));
                definition.function = run_backward as *const ();
            }
            _ => {
                let _ = ENGINE.set(None);
                report_once!(
                    LossCode::NamesMissing,
                    "backward kernels have no Python line: this version of PyTorch is not known",
                    "please report the version",
                );
            }
        }
    }
}

/// Runs a backward pass with the caller's line stored in PyTorch's debug info. It holds nothing to
/// drop, since Python ends a daemon thread by unwinding it.
///
/// # Safety
/// Only the interpreter may call this, in place of the original method.
unsafe extern "C-unwind" fn run_backward(
    engine: Object,
    arguments: Object,
    keywords: Object,
) -> Object {
    // SAFETY: this function is installed only after `ENGINE` is filled. The guard is built and
    // destroyed in place, in order, on one thread; C++ passes a `shared_ptr` argument by its
    // address.
    unsafe {
        let (debug_info, original) = ENGINE.get().and_then(Option::as_ref).unwrap_unchecked();
        let Some(SiteId(site)) = guard::run(None, super::origin) else {
            return original(engine, arguments, keywords);
        };
        let mut guard = Guard::default();
        (debug_info.begin)(
            &mut guard,
            KIND,
            &mut Carrier {
                value: site as usize + 1,
                control_block: 0,
            },
        );
        let result = original(engine, arguments, keywords);
        (debug_info.end)(&mut guard);
        result
    }
}

/// Returns the line that asked for the backward pass which this thread is working on.
pub fn backward_caller() -> Option<SiteId> {
    let (debug_info, _) = ENGINE.get()?.as_ref()?;
    // SAFETY: the function only walks this thread's own list.
    unsafe { (debug_info.get)(KIND) }
        .checked_sub(1)
        .map(|site| SiteId(site as u32))
}
