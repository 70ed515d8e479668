//! The pieces from which both `timing` and `tools` build commands of their own.

use std::ptr::null_mut;

use lanescope_level_zero::*;

use super::driver::ze;
use crate::core::peek;

pub const NO_EVENT: ze_event_handle_t = ze_event_handle_t::NULL;

/// The events that one of the program's commands waits for: their number, and their array.
#[derive(Clone, Copy)]
pub struct Waits(pub u32, pub *mut ze_event_handle_t);

impl Waits {
    pub const NONE: Self = Self(0, null_mut());

    /// Returns the events' handles, or none if the array cannot be read.
    pub fn handles(self) -> impl Iterator<Item = usize> {
        let events = peek::slice(self.1, self.0 as usize).unwrap_or_default();
        events.iter().map(|event| event.0)
    }
}

pub fn append_barrier(list: ze_command_list_handle_t) -> ze_result_t {
    ze!(zeCommandListAppendBarrier(list, NO_EVENT, 0, null_mut()))
}
