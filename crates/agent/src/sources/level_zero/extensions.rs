//! Functions that pass through none of the tables that the agent wraps: those that the program
//! looks up by name, and those that are newer than the agent.

use std::ffi::{CStr, c_char, c_void};

use lanescope_level_zero::*;

use super::driver::{self, is_work, tracing_session, ze};
use crate::core::peek;
use crate::hook::objects::{self, Object};
use crate::hook::tripwire;
use crate::sources::shared::api::ops;

/// Whether a function of this name gives a device a kernel, a copy or a fill to do.
fn gives_work(name: &str) -> bool {
    let words = [
        "Launch",
        "MemoryCopy",
        "MemoryFill",
        "ImageCopy",
        "CommandLists",
        "Graph",
    ];
    name.split_once("Append")
        .is_some_and(|(_, command)| words.iter().any(|word| command.contains(word)))
}

/// Replaces the address that the driver has just given the program, by a wrapper or else by a
/// tripwire.
pub fn on_lookup(
    owner: ze_driver_handle_t,
    name: *const c_char,
    address: *mut *mut c_void,
) -> Option<()> {
    let name = str::from_utf8(peek::text(name, 200)?).ok()?;
    let found = peek::value(address).filter(|found| !found.is_null())?;
    if name.starts_with("zeCommandListBegin") {
        // The agent must be able to ask whether a list is capturing, even if the program never
        // does.
        look_up(owner, c"zeCommandListIsGraphCaptureEnabledExp");
    }
    // SAFETY: an append takes only integers and pointers, and the driver has just written to
    // `address`.
    unsafe {
        let counted = || {
            gives_work(name)
                .then(|| tripwire::in_place_of(found.cast(), name, ops::count_unknown_call))
        };
        *address = wrap(name, found).or_else(counted)?.cast_mut().cast();
    }
    Some(())
}

/// Asks the driver for an extension function, so that the agent can call it.
fn look_up(owner: ze_driver_handle_t, name: &CStr) {
    let mut found = std::ptr::null_mut();
    if ze!(zeDriverGetExtensionFunctionAddress(
        owner,
        name.as_ptr(),
        &mut found
    )) == ZE_RESULT_SUCCESS
    {
        wrap(&name.to_string_lossy(), found);
    }
}

/// Returns the wrapper for the function at `found`. A wrapper can lead to one function only, so
/// this is `None` if it already leads to another that is still loaded, such as a second driver's.
fn wrap(name: &str, found: *mut c_void) -> Option<*const ()> {
    let (function, wrapper) =
        driver::function(name.as_bytes()).or_else(|| driver::extension(name.as_bytes()))?;
    let mut leads_elsewhere = false;
    objects::find(|object| {
        leads_elsewhere =
            function.below() != found.addr() && object.contains(function.below() as *const c_void);
        leads_elsewhere
    });
    let options = tracing_session()
        .filter(|_| !leads_elsewhere)?
        .settings
        .options;
    Some(function.stand_in(found.addr(), wrapper.addr(), is_work(name), options) as *const ())
}

/// Counts the calls of the loader's appends that are newer than the agent.
pub fn watch_newer_functions(loader: &Object) {
    let is_newer_append = |symbol: &&CStr| {
        symbol
            .to_str()
            .is_ok_and(|name| name.starts_with("zeCommandList") && gives_work(name))
            && driver::function(symbol.to_bytes()).is_none()
    };
    // SAFETY: an append takes only integers and pointers.
    unsafe {
        tripwire::on_exports(
            loader,
            loader.symbol_names().filter(is_newer_append),
            ops::count_unknown_call,
        )
    };
}
