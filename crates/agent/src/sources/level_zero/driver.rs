//! A wrapper for every function, a getter for every table, and how each type is taken down for `--args`.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_void};

use lanescope_format::record::Text;
use lanescope_format::record::arguments::Item;
use lanescope_level_zero::*;

use super::loader::Table;
use crate::sources::shared::api::arguments::{Arguments, Describe};
use crate::sources::shared::api::{Function, Outcome, wrap};

pub type Getter = unsafe extern "C" fn(ze_api_version_t, *mut usize) -> ze_result_t;

macro_rules! wrap_tables {
    ($($getter:ident { $($since:literal $name:ident $parameters:tt -> $result:ty;)* })*) => {
        $($(wrap!($name $parameters -> $result);)*)*

        /// The state and the wrapper of the function of this name.
        pub fn function(name: &[u8]) -> Option<(&'static Function, *const ())> {
            match str::from_utf8(name).ok()? {
                $($(stringify!($name) => Some((&$name::FUNCTION, $name::wrapper as *const ())),)*)*
                _ => None,
            }
        }

        /// The function that wraps the table of this name.
        pub fn getter(name: &CStr) -> Option<Getter> {
            $(unsafe extern "C" fn $getter(version: ze_api_version_t, slots: *mut usize) -> ze_result_t {
                // SAFETY: the loader passes this table, as long as it is at this version.
                unsafe {
                    Table::fill(concat!(stringify!($getter), "\0"), version, slots, &|table| {
                        $(
                            let name = concat!(stringify!($name), "\0");
                            table.slot($since, name, &$name::FUNCTION, $name::wrapper as *const ());
                        )*
                    })
                }
            })*
            match name.to_str().ok()? {
                $(stringify!($getter) => Some($getter),)*
                _ => None,
            }
        }
    };
}

each_table!(wrap_tables);

macro_rules! wrap_extensions {
    ($($name:ident $parameters:tt;)*) => {
        $(wrap!($name $parameters -> ze_result_t);)*

        /// Like [`function`], for the functions that are in no table.
        pub fn extension(name: &[u8]) -> Option<(&'static Function, *const ())> {
            match str::from_utf8(name).ok()? {
                $(stringify!($name) => Some((&$name::FUNCTION, $name::wrapper as *const ())),)*
                _ => None,
            }
        }
    };
}

// Intel's extensions, by which SYCL makes its events and graphs. The descriptor of a counter-based event has the
// layout and the flags of the standard one that followed it.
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
