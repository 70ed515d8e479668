//! A wrapper for every function, and how each type is taken down for `--args`.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use lanescope_format::record::Text;
use lanescope_format::record::arguments::Item;
use lanescope_format::settings::Runtimes;
use lanescope_level_zero::*;

use crate::core::life_cycle;
use crate::core::session::Session;
use crate::sources::shared::api::arguments::{Arguments, Describe};
use crate::sources::shared::api::{Function, Outcome, wrap};

macro_rules! wrap_tables {
    ($($getter:ident { $($since:literal $name:ident $parameters:tt -> $result:ty;)* })*) => {
        $($(wrap!($name $parameters -> $result);)*)*

        /// Returns the state and the wrapper of the function of this name.
        pub fn function(name: &[u8]) -> Option<(&'static Function, *const ())> {
            match str::from_utf8(name).ok()? {
                $($(stringify!($name) => Some((&$name::FUNCTION, $name::wrapper as *const ())),)*)*
                _ => None,
            }
        }
    };
}

each_table!(wrap_tables);

macro_rules! wrap_extensions {
    ($($name:ident $parameters:tt;)*) => {
        $(wrap!($name $parameters -> ze_result_t);)*

        /// Returns the state and the wrapper of a function that is in no table.
        pub fn extension(name: &[u8]) -> Option<(&'static Function, *const ())> {
            match str::from_utf8(name).ok()? {
                $(stringify!($name) => Some((&$name::FUNCTION, $name::wrapper as *const ())),)*
                _ => None,
            }
        }
    };
}

// Intel's extensions, by which SYCL makes its events and graphs. The descriptor of a counter-based
// event has the layout and the flags of the standard one that followed it.
wrap_extensions! {
    zexCounterBasedEventCreate2(
        hContext: ze_context_handle_t,
        hDevice: ze_device_handle_t,
        desc: *const ze_event_counter_based_desc_t [input],
        phEvent: *mut ze_event_handle_t [output]
    );
    zeCommandListBeginGraphCaptureExp(hCommandList: ze_command_list_handle_t, pNext: *const c_void);
    zeCommandListBeginCaptureIntoGraphExp(
        hCommandList: ze_command_list_handle_t,
        hGraph: ze_graph_handle_t,
        pNext: *const c_void
    );
    zeCommandListIsGraphCaptureEnabledExp(hCommandList: ze_command_list_handle_t);
    zeCommandListAppendGraphExp(
        hCommandList: ze_command_list_handle_t,
        hGraph: ze_executable_graph_handle_t,
        pNext: *const c_void,
        hSignalEvent: ze_event_handle_t,
        numWaitEvents: u32,
        phWaitEvents: *mut ze_event_handle_t [input numWaitEvents]
    );
}

trait Returned {
    fn outcome(self, type_name: &str) -> Outcome;
}

impl Returned for u32 {
    fn outcome(self, type_name: &str) -> Outcome {
        macro_rules! name_of {
            ($($name:ident)*) => { match self { $($name => stringify!($name),)* _ => "" } };
        }
        if type_name != "ze_result_t" {
            return (Some(Item::Unsigned(self.into())), true);
        }
        let name = each_result!(name_of);
        (
            Some(Item::Status {
                code: self.into(),
                name: name.into(),
            }),
            self == ZE_RESULT_SUCCESS,
        )
    }
}

macro_rules! describe {
    ($($kind:ident $name:ident { $($field:ident: $type:ty),* })*) => { $(describe!(@$kind $name $($field)*);)* };
    (@handle $name:ident) => {
        impl Describe for $name {
            fn describe(&self, out: &mut Arguments) {
                out.push(Item::Address(self.0 as u64));
            }
        }

        impl Returned for $name {
            fn outcome(self, _: &str) -> Outcome {
                (Some(Item::Address(self.0 as u64)), true)
            }
        }
    };
    // An IPC handle's `data` is bytes, though C calls them characters.
    (@struct $name:ident data) => { describe!(@union $name); };
    (@struct $name:ident $($field:ident)*) => {
        impl Describe for $name {
            const IS_SCALAR: bool = false;

            fn describe(&self, out: &mut Arguments) {
                out.push(Item::Fields);
                $(out.field(stringify!($field), &self.$field);)*
                out.push(Item::End);
            }
        }
    };
    (@union $name:ident $($field:ident)*) => {
        impl Describe for $name {
            const IS_SCALAR: bool = false;

            fn describe(&self, out: &mut Arguments) {
                let start = std::ptr::from_ref(self).cast();
                // SAFETY: the value was copied whole from the program's memory.
                let bytes = unsafe { std::slice::from_raw_parts(start, size_of::<Self>()) };
                out.push(Item::Bytes(Text(bytes)));
            }
        }
    };
}

each_aggregate!(describe);

/// Calls the driver, unseen by the trace. The arguments are the program's own, passed on, or else
/// handles that the driver gave and has not taken back, and pointers to the caller's variables.
macro_rules! ze {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match $crate::sources::level_zero::driver::$name::below() {
            // SAFETY: as the macro's documentation says.
            Some(function) => unsafe { function($($argument),*) },
            None => lanescope_level_zero::ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
        }
    };
}
pub(super) use ze;

pub fn tracing_session() -> Option<&'static Session> {
    life_cycle::session().filter(|session| session.settings.options.gpu != Runtimes::None)
}

/// Whether the function launches, copies, allocates, compiles or waits.
pub fn is_work(name: &str) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    has(&[
        "Append",
        "Execute",
        "Synchronize",
        "zeMemAlloc",
        "zeMemFree",
        "ModuleCreate",
        "DynamicLink",
    ]) || has(&[
        "ImageCreate",
        "PhysicalMemCreate",
        "VirtualMemMap",
        "Resident",
        "Evict",
        "GraphInstantiate",
    ])
}
