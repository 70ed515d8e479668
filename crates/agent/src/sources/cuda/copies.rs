//! Leads the functions of any other copy of CUPTI into the one that the agent uses.
//!
//! Once CUPTI 13.0 has had a subscriber, the driver refuses every other copy, even after it has
//! been finalized. A profiler that brings its own, as Triton's Proton does, would then fail to
//! start. CUPTI 13.5 lets go.

use std::ffi::CStr;

use rustc_hash::FxHashMap;

use super::CONNECTION;
use crate::hook::objects::{self, Object, Redirection};

/// A function of CUPTI's second interface. A copy that has it is either new enough to let go, or
/// too new for the agent's to stand in for it.
const SECOND_INTERFACE_FUNCTION: &CStr = c"cuptiActivityEnable_v2";

/// Forwards the functions of `copy`, if it is a CUPTI other than the agent's. This does nothing
/// until the agent has subscribed.
pub fn forward_if_other(copy: &Object) {
    let Some(connection) = CONNECTION.get() else {
        return;
    };
    let in_agents_copy = connection.cupti.flush as *const _;
    if copy.contains(in_agents_copy) || copy.own_export(c"cuptiUnsubscribe").is_none() {
        return;
    }
    objects::find(|object| {
        object
            .contains(in_agents_copy)
            .then(|| forward(copy, object))
            .is_some()
    });
}

fn forward(copy: &Object, target: &Object) {
    if [copy, target]
        .iter()
        .any(|library| library.export(SECOND_INTERFACE_FUNCTION).is_some())
    {
        return;
    }
    let mut redirections = FxHashMap::default();
    for name in copy
        .symbol_names()
        .filter(|name| name.to_bytes().starts_with(b"cupti"))
    {
        if let Some((original, replacement)) = copy.export(name).zip(target.export(name)) {
            redirections.insert(
                name,
                Redirection {
                    original: original.addr(),
                    replacement: replacement.addr(),
                },
            );
            // SAFETY: CUPTI keeps a function's signature for as long as it keeps its name.
            unsafe { copy.redirect_export(name, replacement) };
        }
    }
    objects::find(|object| {
        // SAFETY: each replacement is the function of the same name in the other copy, and so has
        // the same signature.
        unsafe { object.redirect_imports(|name| redirections.get(name).copied()) };
        false
    });
}
