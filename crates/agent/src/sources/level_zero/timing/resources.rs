//! What the agent makes in one of the program's contexts: events, and host memory for stamps.
//! Both are reused, and destroyed just before the context.

use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use lanescope_level_zero::*;

use crate::sources::level_zero::driver::ze;

const EVENTS_PER_POOL: u32 = 1024;
const SLOTS_PER_BLOCK: usize = 2048;
const MAX_PROLOGUES: usize = 2048;
/// How long a prologue is kept after its last write, since its list is still running for a moment.
const LINGER: Duration = Duration::from_millis(2);

/// Host memory that the device writes one op's stamps to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(pub *mut ze_kernel_timestamp_result_t);

impl Slot {
    const UNWRITTEN: u64 = u64::MAX;

    pub fn nth(self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }

    /// Writes the slot from the host. Its context must be alive, and the device must not be using
    /// it.
    pub fn write(self, stamps: [u64; 2]) {
        // SAFETY: the slot is in a block of its context.
        unsafe { self.address_of(0).cast::<[u64; 2]>().write_volatile(stamps) };
    }

    /// Returns the address of the start (`side` 0) or of the end (1).
    pub fn address_of(self, side: usize) -> *mut u64 {
        self.0.cast::<u64>().wrapping_add(side)
    }

    /// Returns the stamps, once both have been written. The slot's context must be alive.
    pub fn read(self) -> Option<[u64; 2]> {
        // SAFETY: the slot is in a block of its context. The end is read first, since it is written
        // last.
        let [end, start] = [1, 0].map(|side| unsafe { self.address_of(side).read_volatile() });
        (start != Self::UNWRITTEN && end != Self::UNWRITTEN).then_some([start, end])
    }
}

/// The events and the memory that the agent has made in one context.
#[derive(Default)]
pub struct ContextResources {
    context: ze_context_handle_t,
    is_closed: bool,
    pools: Vec<ze_event_pool_handle_t>,
    events: Vec<ze_event_handle_t>,
    free_events: Vec<ze_event_handle_t>,
    blocks: Vec<Slot>,
    free_slots: Vec<Slot>,
    /// Slots that become free once the device has written them.
    late_slots: Vec<Slot>,
    /// How many prologues are in use or retired.
    prologues: usize,
    retired: Vec<Retired>,
}

/// A prologue that no op needs any more.
struct Retired {
    list: ze_command_list_handle_t,
    block: Slot,
    /// When the list was first seen to have made its last write.
    seen_over: Option<Instant>,
}

impl Retired {
    fn destroy(&self, context: ze_context_handle_t) {
        (self.list != ze_command_list_handle_t::NULL).then(|| ze!(zeCommandListDestroy(self.list)));
        ze!(zeMemFree(context, self.block.0.cast()));
    }
}

impl ContextResources {
    pub fn new(context: ze_context_handle_t) -> Self {
        Self {
            context,
            ..Self::default()
        }
    }

    pub fn context(&self) -> ze_context_handle_t {
        self.context
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn has_free_event(&self) -> bool {
        !self.free_events.is_empty()
    }

    pub fn take_event(&mut self) -> Option<ze_event_handle_t> {
        self.free_events.pop().or_else(|| self.create_event())
    }

    fn create_event(&mut self) -> Option<ze_event_handle_t> {
        let pool_index = self.events.len() / EVENTS_PER_POOL as usize;
        let index = self.events.len() as u32 % EVENTS_PER_POOL;
        if pool_index == self.pools.len() {
            let flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE | ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP;
            let stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC;
            let descriptor = ze_event_pool_desc_t {
                stype,
                pNext: null(),
                flags,
                count: EVENTS_PER_POOL,
            };
            let mut pool = ze_event_pool_handle_t::NULL;
            let status = ze!(zeEventPoolCreate(
                self.context,
                &descriptor,
                0,
                null_mut(),
                &mut pool
            ));
            self.pools
                .push((status == ZE_RESULT_SUCCESS).then_some(pool)?);
        }
        let stype = ZE_STRUCTURE_TYPE_EVENT_DESC;
        let scope = ZE_EVENT_SCOPE_FLAG_HOST;
        let descriptor = ze_event_desc_t {
            stype,
            pNext: null(),
            index,
            signal: scope,
            wait: scope,
        };
        let mut event = ze_event_handle_t::NULL;
        let status = ze!(zeEventCreate(
            self.pools[pool_index],
            &descriptor,
            &mut event
        ));
        (status == ZE_RESULT_SUCCESS).then(|| *self.events.push_mut(event))
    }

    pub fn give_back_event(&mut self, event: ze_event_handle_t) {
        if !self.is_closed && ze!(zeEventHostReset(event)) == ZE_RESULT_SUCCESS {
            self.free_events.push(event);
        }
    }

    pub fn take_slot(&mut self) -> Option<Slot> {
        if self.free_slots.is_empty() {
            self.free_slots
                .extend(self.late_slots.extract_if(.., |slot| slot.read().is_some()));
        }
        if self.free_slots.is_empty() {
            let block = self.allocate(SLOTS_PER_BLOCK)?;
            self.blocks.push(block);
            self.free_slots
                .extend((0..SLOTS_PER_BLOCK).map(|index| block.nth(index)));
        }
        self.free_slots
            .pop()
            .inspect(|slot| slot.write([Slot::UNWRITTEN; 2]))
    }

    /// Allocates a block of slots, and returns the first.
    fn allocate(&self, slots: usize) -> Option<Slot> {
        let descriptor = ze_host_mem_alloc_desc_t {
            stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC,
            ..Default::default()
        };
        let bytes = slots * size_of::<ze_kernel_timestamp_result_t>();
        let mut block = null_mut();
        let status = ze!(zeMemAllocHost(
            self.context,
            &descriptor,
            bytes,
            64,
            &mut block
        ));
        (status == ZE_RESULT_SUCCESS).then_some(Slot(block.cast()))
    }

    /// Returns a block of slots for a new prologue, which must be retired in the end.
    pub fn begin_prologue(&mut self, slots: usize) -> Option<Slot> {
        self.destroy_old_prologues();
        let block = (self.prologues < MAX_PROLOGUES).then(|| self.allocate(slots))??;
        (0..slots).for_each(|index| block.nth(index).write([Slot::UNWRITTEN; 2]));
        self.prologues += 1;
        Some(block)
    }

    pub fn retire_prologue(&mut self, list: ze_command_list_handle_t, block: Slot) {
        self.retired.extend((!self.is_closed).then_some(Retired {
            list,
            block,
            seen_over: None,
        }));
    }

    /// Destroys the retired prologues that have finished running.
    pub fn destroy_old_prologues(&mut self) {
        let now = Instant::now();
        let is_old = |retired: &mut Retired| {
            retired.block.read().is_some() && now - *retired.seen_over.get_or_insert(now) > LINGER
        };
        for retired in self.retired.extract_if(.., is_old) {
            retired.destroy(self.context);
            self.prologues -= 1;
        }
    }

    pub fn give_back_slot(&mut self, slot: Slot, will_be_written: bool) {
        if !self.is_closed {
            if will_be_written {
                &mut self.late_slots
            } else {
                &mut self.free_slots
            }
            .push(slot);
        }
    }

    /// Ends all use of the context. With `destroy` false the driver is gone, and is not called.
    pub fn close(&mut self, destroy: bool) {
        let old = std::mem::replace(
            self,
            Self {
                is_closed: true,
                ..Self::default()
            },
        );
        if destroy {
            old.retired
                .iter()
                .for_each(|retired| retired.destroy(old.context));
            old.events
                .iter()
                .for_each(|event| _ = ze!(zeEventDestroy(*event)));
            old.pools
                .iter()
                .for_each(|pool| _ = ze!(zeEventPoolDestroy(*pool)));
            old.blocks
                .iter()
                .for_each(|block| _ = ze!(zeMemFree(old.context, block.0.cast())));
        }
    }
}
