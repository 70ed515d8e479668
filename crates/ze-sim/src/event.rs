//! Events, their pools, and fences.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::device::Device;
use crate::list::Queue;
use crate::memory::Context;
use crate::{
    Result, at, clock, engine, enumerate, implement, lock, objects, out, require, settings,
};

const STAMP_FLAGS: u32 =
    ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP | ZE_EVENT_POOL_FLAG_KERNEL_MAPPED_TIMESTAMP;

/// When something was signalled, and the stamps of the command that did it.
#[derive(Clone, Copy, Default)]
pub struct Signalled {
    pub time_ns: i64,
    pub stamps: [u64; 2],
}

/// The state of an event or a fence, which commands share.
#[derive(Default)]
pub struct Signal(pub Mutex<Option<Signalled>>);

impl Signal {
    pub fn set(&self, state: Option<Signalled>) {
        *lock(&self.0) = state;
    }

    pub fn check(&self) -> Result<Signalled> {
        let state = *lock(&self.0);
        state.ok_or_else(|| {
            engine::check_not_lost()
                .err()
                .unwrap_or(ZE_RESULT_NOT_READY)
        })
    }
}

pub struct Pool {
    context: Arc<Context>,
    flags: ze_event_pool_flags_t,
    is_counter_based: bool,
    /// Whether each index has an event.
    is_taken: Mutex<Vec<bool>>,
}

pub struct Event {
    pool: Arc<Pool>,
    index: usize,
    /// Whether the event was last appended to an in-order immediate list.
    pub is_in_order: AtomicBool,
    /// The event's state. A counter-based event takes a new one each time that it is submitted.
    signal: Mutex<Arc<Signal>>,
}

pub struct Fence {
    pub queue: Arc<Queue>,
    pub signal: Arc<Signal>,
}

impl Event {
    /// Makes an event, and returns its handle. A counter-based event starts complete.
    fn create(pool: Arc<Pool>, index: usize) -> usize {
        let signal = Arc::new(Signal(Mutex::new(
            pool.is_counter_based.then(Signalled::default),
        )));
        objects::add(Arc::new(Self {
            pool,
            index,
            is_in_order: AtomicBool::new(false),
            signal: Mutex::new(signal),
        }))
    }

    pub fn signal(&self) -> Arc<Signal> {
        lock(&self.signal).clone()
    }

    /// Returns the signal that a command which is being submitted will set.
    pub fn next_signal(&self) -> Arc<Signal> {
        let mut signal = lock(&self.signal);
        if self.pool.is_counter_based {
            *signal = Arc::default();
        }
        signal.clone()
    }

    pub fn is_in(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.pool.context, context)
    }

    pub fn is_counter_based(&self) -> bool {
        self.pool.is_counter_based
    }

    pub fn check_has_stamps(&self) -> Result {
        require(
            self.pool.flags & STAMP_FLAGS != 0,
            ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT,
        )
    }

    fn stamps(&self) -> Result<[u64; 2]> {
        self.check_has_stamps()?;
        // As Intel's driver does, it waits for an event that an in-order list will signal.
        let patience_ns = if self.is_in_order.load(Relaxed) {
            5_000_000_000
        } else {
            0
        };
        let signal = self.signal();
        let stamps = signal
            .check()
            .or_else(|_| clock::wait(patience_ns, || signal.check()))?
            .stamps;
        require(settings::get().has_stamps, ZE_RESULT_NOT_READY).map(|()| stamps)
    }
}

pub fn stamp_result([start, end]: [u64; 2]) -> ze_kernel_timestamp_result_t {
    let data = ze_kernel_timestamp_data_t {
        kernelStart: start,
        kernelEnd: end,
    };
    ze_kernel_timestamp_result_t {
        global: data,
        context: data,
    }
}

pub fn for_host(event: ze_event_handle_t) -> Result<Arc<Event>> {
    let event = objects::get::<Event>(event.0)?;
    let is_visible = event.pool.flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE != 0;
    require(is_visible, ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT).map(|()| event)
}

fn set_from_host(event: ze_event_handle_t, state: Option<Signalled>) -> Result {
    let event = objects::get::<Event>(event.0)?;
    require(
        !event.is_counter_based(),
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
    )
    .map(|()| event.signal().set(state))
}

implement! {
    zeEventPoolCreate(context, descriptor, _, _, pool) {
        let (context, ze_event_pool_desc_t { flags, count, pNext: next, .. }) =
            (objects::get(context.0)?, *at(descriptor)?);
        require(
            flags < ZE_EVENT_POOL_FLAG_KERNEL_MAPPED_TIMESTAMP << 1,
            ZE_RESULT_ERROR_INVALID_ENUMERATION,
        )?;
        require(count > 0, ZE_RESULT_ERROR_INVALID_SIZE)?;
        require(
            (flags & (STAMP_FLAGS | ZE_EVENT_POOL_FLAG_IPC)).count_ones() <= 1,
            ZE_RESULT_ERROR_INVALID_ARGUMENT,
        )?;
        let is_counter_based = at(next.cast::<ze_base_desc_t>())
            .is_ok_and(|extension| extension.stype == ZE_STRUCTURE_TYPE_COUNTER_BASED_EVENT_POOL_EXP_DESC);
        let is_taken = Mutex::new(vec![false; count as usize]);
        out(pool)
            .map(|pool| pool.0 = objects::add(Arc::new(Pool { context, flags, is_counter_based, is_taken })))
    }
    zeEventPoolDestroy(pool) {
        objects::remove_unless::<Pool>(pool.0, |pool| lock(&pool.is_taken).contains(&true))
    }
    zeEventPoolGetFlags(pool, flags) {
        *out(flags)? = objects::get::<Pool>(pool.0)?.flags;
        Ok(())
    }
    zeEventCreate(pool, descriptor, event) {
        let pool = objects::get::<Pool>(pool.0)?;
        let index = at(descriptor)?.index as usize;
        let event = out(event)?;
        let was_taken = lock(&pool.is_taken).get_mut(index).map(|is_taken| std::mem::replace(is_taken, true));
        require(was_taken == Some(false), ZE_RESULT_ERROR_INVALID_ARGUMENT)
            .map(|()| event.0 = Event::create(pool, index))
    }
    zeEventCounterBasedCreate(context, device, descriptor, event) {
        objects::get::<Device>(device.0)?;
        let stamped =
            ZE_EVENT_COUNTER_BASED_FLAG_DEVICE_TIMESTAMP | ZE_EVENT_COUNTER_BASED_FLAG_HOST_TIMESTAMP;
        let stamps =
            if at(descriptor)?.flags & stamped == 0 { 0 } else { ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP };
        let flags = stamps | ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
        let is_taken = Mutex::new(vec![true]);
        let pool = Pool { context: objects::get(context.0)?, flags, is_counter_based: true, is_taken };
        out(event).map(|event| event.0 = Event::create(Arc::new(pool), 0))
    }
    zeEventGetEventPool(event, pool) {
        out(pool)?.0 = Arc::as_ptr(&objects::get::<Event>(event.0)?.pool).addr();
        Ok(())
    }
    zeEventDestroy(handle) {
        let event = objects::get::<Event>(handle.0)?;
        lock(&event.pool.is_taken)[event.index] = false;
        objects::remove::<Event>(handle.0)
    }
    zeEventHostSignal(event) {
        set_from_host(event, Some(Signalled { time_ns: clock::now_ns(), stamps: [0; 2] }))
    }
    zeEventHostReset(event) { set_from_host(event, None) }
    zeEventQueryStatus(event) { for_host(event)?.signal().check().map(drop) }
    zeEventHostSynchronize(event, timeout_ns) {
        let signal = for_host(event)?.signal();
        clock::wait(timeout_ns, || signal.check()).map(drop)
    }
    zeEventQueryKernelTimestamp(event, result) {
        *out(result)? = stamp_result(objects::get::<Event>(event.0)?.stamps()?);
        Ok(())
    }
    zeEventQueryTimestampsExp(event, device, count, results) {
        let [start, end] = objects::get::<Event>(event.0)?.stamps()?;
        let tiles = objects::get::<Device>(device.0)?.tiles.len().max(1);
        let mask = u64::MAX >> (64 - settings::get().kernel_bits);
        // The tiles start together, and the first is the last to end.
        enumerate(count, results, tiles, |tile, result| {
            *result = stamp_result([
                start,
                start.wrapping_add((end.wrapping_sub(start) & mask) / (tile as u64 + 1)) & mask,
            ]);
        })
    }

    zeFenceCreate(queue, descriptor, fence) {
        let state = (at(descriptor)?.flags & ZE_FENCE_FLAG_SIGNALED != 0).then(Signalled::default);
        let made = Fence { queue: objects::get(queue.0)?, signal: Arc::new(Signal(Mutex::new(state))) };
        out(fence).map(|fence| fence.0 = objects::add(Arc::new(made)))
    }
    zeFenceDestroy(fence) { objects::remove::<Fence>(fence.0) }
    zeFenceReset(fence) { objects::get::<Fence>(fence.0).map(|fence| fence.signal.set(None)) }
    zeFenceQueryStatus(fence) { objects::get::<Fence>(fence.0)?.signal.check().map(drop) }
    zeFenceHostSynchronize(fence, timeout_ns) {
        let fence = objects::get::<Fence>(fence.0)?;
        clock::wait(timeout_ns, || fence.signal.check()).map(drop)
    }
}
