//! The commands that copy stamps out of the way of work that would overwrite them.

use std::cell::RefCell;
use std::ptr::{null, null_mut};
use std::rc::Rc;

use lanescope_level_zero::*;

use super::cell::Place;
use super::list::Engine;
use super::resources::{ContextResources, Slot};
use crate::sources::level_zero::commands::{NO_EVENT, Waits, append_barrier};
use crate::sources::level_zero::driver::ze;

/// Appends commands that copy each place's stamps to the slots from `first` on. In `places` the
/// events must come before the slots.
///
/// The copies come after all that is in the list and after `waits`, and before all that follows.
/// They wait for no other event: the program could reset one first, and the list would hang.
pub fn append_copies(
    list: ze_command_list_handle_t,
    places: &[Place],
    first: Slot,
    waits: Waits,
) -> bool {
    let mut events: Vec<_> = places.iter().map_while(|place| place.as_event()).collect();
    let count = events.len() as u32;
    let to = first.0.cast();
    let copy = |(index, place): (usize, &Place)| {
        let Place::Slot(Slot(from)) = *place else {
            return true;
        };
        let to = first.nth(index).0.cast();
        let bytes = size_of::<ze_kernel_timestamp_data_t>();
        ze!(zeCommandListAppendMemoryCopy(
            list,
            to,
            from.cast(),
            bytes,
            NO_EVENT,
            0,
            null_mut()
        )) == ZE_RESULT_SUCCESS
    };
    // One query for all, since each costs Intel's driver 64 KiB for as long as the list lasts.
    let events = events.as_mut_ptr();
    let query = || {
        ze!(zeCommandListAppendQueryKernelTimestamps(
            list,
            count,
            events,
            to,
            null(),
            NO_EVENT,
            0,
            null_mut()
        ))
    };
    (waits.0 == 0
        || ze!(zeCommandListAppendWaitOnEvents(list, waits.0, waits.1)) == ZE_RESULT_SUCCESS)
        && append_barrier(list) == ZE_RESULT_SUCCESS
        && (count == 0 || query() == ZE_RESULT_SUCCESS)
        && places.iter().enumerate().all(copy)
        && append_barrier(list) == ZE_RESULT_SUCCESS
}

/// Appends a write of the device's clock to a slot's start (`side` 0) or end (1).
pub fn append_clock(
    list: ze_command_list_handle_t,
    slot: Slot,
    side: usize,
    Waits(count, events): Waits,
) -> ze_result_t {
    ze!(zeCommandListAppendWriteGlobalTimestamp(
        list,
        slot.address_of(side),
        NO_EVENT,
        count,
        events
    ))
}

/// A list of copies of stamps, which runs ahead of one of the program's, with the memory that it
/// copies to.
pub struct Prologue {
    pub list: ze_command_list_handle_t,
    pub resources: Rc<RefCell<ContextResources>>,
    /// The memory. Its first slot is written last, which shows that the list has run.
    block: Slot,
}

impl Prologue {
    pub fn new(engine: &Engine, places: &[Place]) -> Option<Rc<Self>> {
        let descriptor = ze_command_list_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
            pNext: null(),
            commandQueueGroupOrdinal: engine.ordinal,
            flags: if engine.is_in_order {
                ZE_COMMAND_LIST_FLAG_IN_ORDER
            } else {
                0
            },
        };
        let block = engine
            .resources
            .borrow_mut()
            .begin_prologue(1 + places.len())?;
        let context = engine.resources.borrow().context();
        let mut list = ze_command_list_handle_t::NULL;
        let is_ready = ze!(zeCommandListCreate(
            context,
            engine.device.handle,
            &descriptor,
            &mut list
        )) == ZE_RESULT_SUCCESS
            && append_copies(list, places, block.nth(1), Waits::NONE)
            && (0..2).all(|side| append_clock(list, block, side, Waits::NONE) == ZE_RESULT_SUCCESS)
            && ze!(zeCommandListClose(list)) == ZE_RESULT_SUCCESS;
        let prologue = Rc::new(Self {
            list,
            resources: engine.resources.clone(),
            block,
        });
        if !is_ready {
            block.write([0; 2]);
        }
        is_ready.then_some(prologue)
    }

    pub fn slot(&self, index: usize) -> Slot {
        self.block.nth(1 + index)
    }

    /// Returns the slot that shows that the list has run. The host must write it if the list will
    /// not run.
    pub fn marker(&self) -> Slot {
        self.block
    }
}

impl Drop for Prologue {
    fn drop(&mut self) {
        self.resources
            .borrow_mut()
            .retire_prologue(self.list, self.block);
    }
}
