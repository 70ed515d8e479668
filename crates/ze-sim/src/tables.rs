//! The tables that the loader asks for. A function with no implementation says that it is
//! unsupported.

#![allow(non_snake_case, unused_variables, dead_code)]

use std::ffi::{c_char, c_void};
use std::sync::{Once, OnceLock};

use lanescope_level_zero::*;

use crate::{
    Result, api_tracer, commands, debug, device, event, graph, list, memory, metrics, module,
};

/// Turns an implementation's outcome into what the function returns.
trait Returned: Default {
    fn from_outcome(_: Result) -> Self {
        Self::default()
    }
}

impl Returned for ze_result_t {
    fn from_outcome(outcome: Result) -> Self {
        outcome.err().unwrap_or(ZE_RESULT_SUCCESS)
    }
}

impl Returned for ze_context_handle_t {}
impl Returned for ze_device_handle_t {}

/// Writes only the slots that the loader's table has.
///
/// # Safety
///
/// `slots` must be null, or a table that has a slot for each of `functions` that `version` has.
unsafe fn fill(
    version: ze_api_version_t,
    slots: *mut usize,
    functions: &[(u32, *const ())],
) -> ze_result_t {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        let modules = [
            api_tracer::register,
            commands::register,
            debug::register,
            debug::access::register,
            device::register,
            event::register,
            graph::register,
            list::register,
            memory::register,
            metrics::register,
            metrics::calculate::register,
            metrics::programmable::register,
            metrics::query::register,
            metrics::streamer::register,
            metrics::tracer::register,
            module::register,
        ];
        modules.into_iter().for_each(|register| register());
    });
    if slots.is_null() {
        return ZE_RESULT_ERROR_INVALID_NULL_POINTER;
    }
    for (index, (_, function)) in functions
        .iter()
        .enumerate()
        .filter(|(_, (since, _))| has_slot(version, *since))
    {
        // SAFETY: the table has this slot at this version.
        unsafe { *slots.add(index) = function.addr() };
    }
    ZE_RESULT_SUCCESS
}

macro_rules! export_tables {
    ($($getter:ident {
        $($since:literal $name:ident($($parameter:ident: $type:ty $([$($target:tt)*])?),*) -> $result:ty;)*
    })*) => {$(
        $(pub mod $name {
            use super::*;

            static BODY: OnceLock<fn($($type),*) -> Result> = OnceLock::new();

            pub fn implement(body: fn($($type),*) -> Result) {
                let _ = BODY.set(body);
            }

            pub extern "C" fn entry($(mut $parameter: $type),*) -> $result {
                let arguments: &[*mut c_void] = &[$((&raw mut $parameter).cast()),*];
                let traced = api_tracer::Call::enter(stringify!($name), arguments);
                let unsupported = Err(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
                let outcome = BODY.get().map_or(unsupported, |body| body($($parameter),*));
                if let Some(call) = traced {
                    call.leave(arguments, Returned::from_outcome(outcome));
                }
                Returned::from_outcome(outcome)
            }
        })*

        /// # Safety
        ///
        /// `slots` must be null, or this table as it is at `version`.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $getter(version: ze_api_version_t, slots: *mut usize) -> ze_result_t {
            // SAFETY: the loader passes this table.
            unsafe { fill(version, slots, &[$(($since, $name::entry as *const ())),*]) }
        }
    )*};
}

each_table!(export_tables);
