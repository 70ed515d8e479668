//! The program's events and their pools.

use std::ffi::c_void;
use std::rc::Rc;

use lanescope_level_zero::*;

use super::Tracker;
use super::cell::{Place, StampCell};
use crate::core::peek;
use crate::sources::shared::edges;

const STAMP_FLAGS: u32 =
    ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP | ZE_EVENT_POOL_FLAG_KERNEL_MAPPED_TIMESTAMP;
const MAX_EXTENSIONS: usize = 64;

/// What the events of a pool are like.
#[derive(Clone, Copy)]
pub struct EventKind {
    /// Whether the event has stamps that the host can read.
    pub has_stamps: bool,
    /// Whether the program asked for stamps, so that its event must stay on its own command.
    pub is_profiled: bool,
    /// Whether the event loses its stamps as soon as it is submitted again, so that no command can
    /// save them.
    pub is_counter_based: bool,
    /// The flags that the agent has added to the pool's.
    pub added_flags: ze_event_pool_flags_t,
}

pub struct Pool {
    context: ze_context_handle_t,
    kind: EventKind,
    live_events: usize,
}

pub struct Event {
    pub cell: Rc<StampCell>,
    pub kind: EventKind,
    pool: ze_event_pool_handle_t,
    /// Whether a copy engine resets the event, and so cannot save its stamps first.
    pub is_reset_unseen: bool,
}

impl EventKind {
    /// Describes a pool that is made as the program asked.
    pub fn of_pool(descriptor: &ze_event_pool_desc_t) -> Self {
        let extension = |next: *const c_void| peek::value(next.cast::<ze_base_desc_t>());
        let is_counter_based =
            std::iter::successors(extension(descriptor.pNext), |link| extension(link.pNext))
                .take(MAX_EXTENSIONS)
                .any(|link| link.stype == ZE_STRUCTURE_TYPE_COUNTER_BASED_EVENT_POOL_EXP_DESC);
        let is_profiled = descriptor.flags & STAMP_FLAGS != 0;
        let is_readable = descriptor.flags
            & (ZE_EVENT_POOL_FLAG_HOST_VISIBLE | ZE_EVENT_POOL_FLAG_IPC)
            == ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
        Self {
            has_stamps: is_profiled && is_readable,
            is_profiled,
            is_counter_based,
            added_flags: 0,
        }
    }

    /// Describes the same pool with stamps that the host can read, or returns `None` if it must
    /// stay as it is.
    pub fn with_stamps(self, flags: ze_event_pool_flags_t) -> Option<Self> {
        let stamps = if self.is_profiled {
            0
        } else {
            ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP
        };
        let added_flags = (stamps | ZE_EVENT_POOL_FLAG_HOST_VISIBLE) & !flags;
        let may_change = !self.is_counter_based && flags & ZE_EVENT_POOL_FLAG_IPC == 0;
        (may_change && added_flags != 0).then_some(Self {
            has_stamps: true,
            added_flags,
            ..self
        })
    }

    pub fn of_counter_based(flags: ze_event_counter_based_flags_t) -> Self {
        let stamps = ZE_EVENT_COUNTER_BASED_FLAG_DEVICE_TIMESTAMP;
        let is_profiled = flags & (stamps | ZE_EVENT_COUNTER_BASED_FLAG_HOST_TIMESTAMP) != 0;
        Self {
            has_stamps: flags & stamps != 0,
            is_profiled,
            is_counter_based: true,
            added_flags: 0,
        }
    }
}

impl Tracker {
    pub fn add_pool(
        &mut self,
        pool: ze_event_pool_handle_t,
        context: ze_context_handle_t,
        kind: EventKind,
    ) {
        self.pools.insert(
            pool,
            Pool {
                context,
                kind,
                live_events: 0,
            },
        );
    }

    pub fn added_flags(&self, pool: ze_event_pool_handle_t) -> ze_event_pool_flags_t {
        self.pools
            .get(&pool)
            .map_or(0, |pool| pool.kind.added_flags)
    }

    pub fn remove_pool(&mut self, pool: ze_event_pool_handle_t) {
        if self
            .pools
            .remove(&pool)
            .is_some_and(|pool| pool.live_events > 0)
        {
            let left: Vec<_> = self
                .events
                .iter()
                .filter(|(_, event)| event.pool == pool)
                .map(|(key, _)| *key)
                .collect();
            left.into_iter().for_each(|event| self.remove_event(event));
        }
    }

    pub fn add_pooled_event(&mut self, handle: ze_event_handle_t, pool: ze_event_pool_handle_t) {
        if let Some(known) = self.pools.get_mut(&pool) {
            known.live_events += 1;
            let Pool { context, kind, .. } = *known;
            self.add_event(handle, context, kind).pool = pool;
        }
    }

    pub fn add_event(
        &mut self,
        handle: ze_event_handle_t,
        context: ze_context_handle_t,
        kind: EventKind,
    ) -> &mut Event {
        let cell = StampCell::new(Place::ProgramsEvent(handle), &self.resources(context));
        let event = Event {
            cell,
            kind,
            pool: ze_event_pool_handle_t::NULL,
            is_reset_unseen: false,
        };
        self.events.entry(handle).insert_entry(event).into_mut()
    }

    /// Saves the stamps of an event that the host is about to reset.
    pub fn save_event(&mut self, handle: ze_event_handle_t) {
        if let Some(Event { cell, .. }) = self
            .events
            .get(&handle)
            .filter(|event| !event.kind.is_counter_based)
        {
            if cell.collect_before_reset(self.pending.per_tile) {
                self.pending.evict(cell);
            }
            cell.is_stale.set(false);
        }
    }

    /// Notes that the host is about to signal the event, which may give it stamps.
    pub fn note_host_signal(&mut self, handle: ze_event_handle_t) {
        if let Some(Event { cell, .. }) = self.events.get(&handle) {
            cell.collect(self.pending.per_tile);
            cell.is_stale.set(true);
        }
    }

    /// Notes that the event is about to be given to something that will signal it and is not timed:
    /// some lists, or a graph.
    pub fn note_late_signal(&mut self, handle: ze_event_handle_t) {
        if let Some(Event { cell, .. }) = self.events.get(&handle) {
            self.pending.evict(cell);
            cell.is_stale.set(true);
        }
    }

    pub fn remove_event(&mut self, handle: ze_event_handle_t) {
        edges::forget(handle.0);
        if let Some(Event { cell, pool, .. }) = self.events.remove(&handle) {
            self.pools
                .entry(pool)
                .and_modify(|pool| pool.live_events = pool.live_events.saturating_sub(1));
            cell.collect_finally(self.pending.per_tile);
            self.pending.evict(&cell);
        }
    }
}
