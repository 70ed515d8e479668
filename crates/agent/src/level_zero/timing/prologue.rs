//! The commands that copy stamps out of the way of work that would overwrite them.

use std::cell::{Cell as Flag, RefCell};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use lanescope_level_zero::*;

use super::cell::Place;
use super::list::Engine;
use super::supplies::{Slot, Supplies};
use crate::level_zero::ze;

pub const NO_EVENT: ze_event_handle_t = ze_event_handle_t::NULL;

/// The events that one of the program's commands waits for.
#[derive(Clone, Copy)]
pub struct Waits(pub u32, pub *mut ze_event_handle_t);

impl Waits {
    pub const NONE: Self = Self(0, null_mut());
}

pub fn append_barrier(list: ze_command_list_handle_t) -> ze_result_t {
    ze!(zeCommandListAppendBarrier(list, NO_EVENT, 0, null_mut()))
}

/// The copies come after all that is in the list and after `waits`, and before all that follows. They wait for
/// no other event: the program could reset one first, and the list would hang.
pub fn append_copies(list: ze_command_list_handle_t, copies: &[(Place, Slot)], waits: Waits) -> bool {
    let copy = |(from, Slot(to)): &(Place, Slot)| match *from {
        Place::Slot(Slot(from)) => {
            let bytes = size_of::<ze_kernel_timestamp_data_t>();
            ze!(zeCommandListAppendMemoryCopy(list, to.cast(), from.cast(), bytes, NO_EVENT, 0, null_mut()))
        }
        Place::ProgramsEvent(mut event) | Place::OwnEvent(mut event) => {
            ze!(zeCommandListAppendQueryKernelTimestamps(
                list,
                1,
                &mut event,
                to.cast(),
                null(),
                NO_EVENT,
                0,
                null_mut()
            ))
        }
    };
    (waits.0 == 0 || ze!(zeCommandListAppendWaitOnEvents(list, waits.0, waits.1)) == ZE_RESULT_SUCCESS)
        && append_barrier(list) == ZE_RESULT_SUCCESS
        && copies.iter().all(|each| copy(each) == ZE_RESULT_SUCCESS)
        && append_barrier(list) == ZE_RESULT_SUCCESS
}

/// A list of such copies, which runs ahead of one of the program's.
pub struct Prologue {
    pub list: ze_command_list_handle_t,
    supplies: Rc<RefCell<Supplies>>,
    /// Only the end of a later op shows that the list is no longer running. Until then it is never destroyed.
    pub is_over: Flag<bool>,
}

impl Prologue {
    pub fn new(engine: &Engine, copies: &[(Place, Slot)]) -> Option<Rc<Self>> {
        let descriptor = ze_command_list_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
            pNext: null(),
            commandQueueGroupOrdinal: engine.ordinal,
            flags: if engine.is_in_order { ZE_COMMAND_LIST_FLAG_IN_ORDER } else { 0 },
        };
        let (context, mut list) = (engine.supplies.borrow().context(), ze_command_list_handle_t::NULL);
        if ze!(zeCommandListCreate(context, engine.device.handle, &descriptor, &mut list))
            != ZE_RESULT_SUCCESS
        {
            return None;
        }
        let is_ready =
            append_copies(list, copies, Waits::NONE) && ze!(zeCommandListClose(list)) == ZE_RESULT_SUCCESS;
        let prologue =
            Rc::new(Self { list, supplies: engine.supplies.clone(), is_over: Flag::new(!is_ready) });
        is_ready.then_some(prologue)
    }
}

impl Drop for Prologue {
    fn drop(&mut self) {
        if self.is_over.get() && !self.supplies.borrow().is_closed() {
            ze!(zeCommandListDestroy(self.list));
        }
    }
}
