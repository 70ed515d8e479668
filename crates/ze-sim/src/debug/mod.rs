//! Debug sessions: their events, and stopping and resuming threads. Only a process's own work can
//! be debugged.

pub mod access;
mod thread;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use self::thread::{Cause, Stopped, Thread};
use crate::code::Code;
use crate::device::Device;
use crate::settings::{self, Trap};
use crate::work::{LEDGER, Work};
use crate::{Result, at, clock, engine, implement, lock, objects, out, require};

const PAGE_MASK: u64 = !0xfff;
/// The thread that a kernel's trap stops.
const TRAPPED: Thread = [0, 1, 2, 3];

struct Session {
    device: Arc<Device>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    events: VecDeque<zet_debug_event_t>,
    /// The load addresses of the modules whose kernels wait for an acknowledgement.
    unacknowledged: Vec<u64>,
    stopped: BTreeMap<Thread, Stopped>,
}

/// The sessions, and all that a debugger is told of, even one that attaches later.
pub struct World {
    sessions: Vec<Arc<Session>>,
    /// The device of each queue.
    queues: Vec<Arc<Device>>,
    modules: Vec<(Arc<Device>, Arc<Code>)>,
}

pub static WORLD: Mutex<World> = Mutex::new(World {
    sessions: Vec::new(),
    queues: Vec::new(),
    modules: Vec::new(),
});

impl World {
    fn watching(&self, device: &Device) -> impl Iterator<Item = &Arc<Session>> {
        self.sessions
            .iter()
            .filter(|session| session.device.overlaps(device))
    }

    fn queues_on(&self, device: &Device) -> usize {
        self.queues
            .iter()
            .filter(|other| other.overlaps(device))
            .count()
    }

    /// Sends an event to the sessions for which the queue on this device is the only one.
    fn tell_if_alone(&self, device: &Device, kind: zet_debug_event_type_t) {
        for session in self
            .watching(device)
            .filter(|session| self.queues_on(&session.device) == 1)
        {
            lock(&session.state).tell(kind, 0, Default::default());
        }
    }
}

impl State {
    fn tell(&mut self, kind: zet_debug_event_type_t, flags: u32, info: zet_debug_event_info_t) {
        self.events.push_back(zet_debug_event_t {
            type_: kind,
            flags,
            info,
        });
    }

    fn tell_of_module(&mut self, kind: zet_debug_event_type_t, flags: u32, code: &Code) {
        let std::ops::Range { start, end } = code.file.as_ptr_range();
        let module = zet_debug_event_info_module_t {
            format: ZET_MODULE_DEBUG_INFO_FORMAT_ELF_DWARF,
            moduleBegin: start.addr() as u64,
            moduleEnd: end.addr() as u64,
            load: code.addresses.start,
        };
        self.tell(kind, flags, zet_debug_event_info_t { module });
    }

    fn tell_of_thread(
        &mut self,
        kind: zet_debug_event_type_t,
        [slice, subslice, eu, thread]: Thread,
    ) {
        let thread = zet_debug_event_info_thread_stopped_t {
            thread: ze_device_thread_t {
                slice,
                subslice,
                eu,
                thread,
            },
        };
        self.tell(kind, 0, zet_debug_event_info_t { thread });
    }
}

pub fn queue_made(device: &Arc<Device>) {
    let mut world = lock(&WORLD);
    world.queues.push(device.clone());
    world.tell_if_alone(device, ZET_DEBUG_EVENT_TYPE_PROCESS_ENTRY);
}

pub fn queue_gone(device: &Arc<Device>) {
    let mut world = lock(&WORLD);
    world.tell_if_alone(device, ZET_DEBUG_EVENT_TYPE_PROCESS_EXIT);
    let place = world
        .queues
        .iter()
        .position(|other| Arc::ptr_eq(other, device));
    place.map(|place| world.queues.swap_remove(place));
}

pub fn module_made(device: Arc<Device>, code: Arc<Code>) {
    let mut world = lock(&WORLD);
    for session in world.watching(&device) {
        let mut state = lock(&session.state);
        state.unacknowledged.push(code.addresses.start);
        state.tell_of_module(
            ZET_DEBUG_EVENT_TYPE_MODULE_LOAD,
            ZET_DEBUG_EVENT_FLAG_NEED_ACK,
            &code,
        );
    }
    world.modules.push((device, code));
}

pub fn module_gone(code: &Arc<Code>) {
    let mut world = lock(&WORLD);
    let Some(place) = world
        .modules
        .iter()
        .position(|(_, other)| Arc::ptr_eq(other, code))
    else {
        return;
    };
    let (device, _) = world.modules.remove(place);
    for session in world.watching(&device) {
        lock(&session.state).tell_of_module(ZET_DEBUG_EVENT_TYPE_MODULE_UNLOAD, 0, code);
    }
}

/// Waits while a debugger of this device holds something up. If one did, returns the time at which
/// that ended.
fn wait_while(device: &Device, holds: impl Fn(&State) -> bool) -> Option<i64> {
    let is_held = || {
        lock(&WORLD)
            .watching(device)
            .any(|session| holds(&lock(&session.state)))
    };
    (settings::get().enables_debugging && is_held()).then(|| {
        let _ = clock::wait(u64::MAX, || require(!is_held(), ZE_RESULT_NOT_READY));
        clock::now_ns()
    })
}

/// Holds a kernel back until its module's event is acknowledged.
pub fn wait_for_module(device: &Device, load: u64) -> Option<i64> {
    wait_while(device, |state| state.unacknowledged.contains(&load))
}

/// Ends a kernel whose time is up. It does not end while any of its threads is stopped, and a trap
/// loses the device.
pub fn finish(device: &Device, work: &Work) -> Result<Option<i64>> {
    let trap = work.launch().and_then(|launch| launch.program.trap);
    if let Some(trap) = trap {
        for session in lock(&WORLD).watching(device) {
            let mut state = lock(&session.state);
            if trap == Trap::StrayAccess {
                let address = settings::get().fault_address & PAGE_MASK;
                let reason = ZET_DEBUG_PAGE_FAULT_REASON_MAPPING_ERROR;
                let page_fault = zet_debug_event_info_page_fault_t {
                    address,
                    mask: PAGE_MASK,
                    reason,
                };
                state.tell(
                    ZET_DEBUG_EVENT_TYPE_PAGE_FAULT,
                    0,
                    zet_debug_event_info_t { page_fault },
                );
                continue;
            }
            let halfway_ns = work.time.start.midpoint(work.time.end);
            state
                .stopped
                .insert(TRAPPED, Stopped::new(work, halfway_ns, Cause::Trap(trap)));
            state.tell_of_thread(ZET_DEBUG_EVENT_TYPE_THREAD_STOPPED, TRAPPED);
        }
    }
    let resumed_ns = wait_while(device, |state| {
        state.stopped.values().any(|thread| thread.is_of(work))
    });
    require(trap.is_none(), ZE_RESULT_ERROR_DEVICE_LOST).map(|()| resumed_ns)
}

fn can_attach() -> bool {
    settings::get().enables_debugging && settings::get().has_debugger
}

fn session(handle: zet_debug_session_handle_t) -> Result<Arc<Session>> {
    objects::get(handle.0)
}

implement! {
    zetDeviceGetDebugProperties(device, properties) {
        let properties = objects::get::<Device>(device.0).and(out(properties))?;
        properties.flags = if can_attach() { ZET_DEVICE_DEBUG_PROPERTY_FLAG_ATTACH } else { 0 };
        Ok(())
    }
    zetDebugAttach(device, configuration, handle) {
        let device = objects::get::<Device>(device.0)?;
        let pid = at(configuration)?.pid;
        let handle = out(handle)?;
        require(can_attach() && pid == std::process::id(), ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        let is_denied = settings::get().tools_fault == Some(settings::ToolsFault::NoPermission);
        require(!is_denied, ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS)?;
        let mut world = lock(&WORLD);
        let mut state = State::default();
        require(world.watching(&device).next().is_none(), ZE_RESULT_ERROR_NOT_AVAILABLE)?;
        if world.queues_on(&device) > 0 {
            state.tell(ZET_DEBUG_EVENT_TYPE_PROCESS_ENTRY, 0, Default::default());
        }
        for (_, code) in world.modules.iter().filter(|(owner, _)| owner.overlaps(&device)) {
            state.tell_of_module(ZET_DEBUG_EVENT_TYPE_MODULE_LOAD, 0, code);
        }
        let session = Arc::new(Session { device, state: Mutex::new(state) });
        world.sessions.push(session.clone());
        handle.0 = objects::add(session);
        Ok(())
    }
    zetDebugDetach(handle) {
        let session = session(handle)?;
        lock(&WORLD).sessions.retain(|other| !Arc::ptr_eq(other, &session));
        objects::remove::<Session>(handle.0)
    }

    zetDebugReadEvent(handle, timeout_ms, event) {
        let event = session(handle).and(out(event))?;
        *event = clock::wait(timeout_ms.saturating_mul(1_000_000), || {
            let next = lock(&session(handle)?.state).events.pop_front();
            // The events from before a loss are still given, and only an endless wait is cut short
            // by it.
            let loss = engine::check_not_lost().err().filter(|_| timeout_ms == u64::MAX);
            next.ok_or(loss.unwrap_or(ZE_RESULT_NOT_READY))
        })?;
        Ok(())
    }
    zetDebugAcknowledgeEvent(handle, event) {
        let session = session(handle)?;
        let event = at(event)?;
        require(event.type_ == ZET_DEBUG_EVENT_TYPE_MODULE_LOAD, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        // SAFETY: this is the member for that type.
        let load = unsafe { event.info.module.load };
        let waiting = &mut lock(&session.state).unacknowledged;
        let place = waiting.iter().position(|other| *other == load).ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        waiting.remove(place);
        Ok(())
    }

    zetDebugInterrupt(handle, wanted) {
        let session = session(handle)?;
        let wanted = thread::pattern(wanted)?;
        // An engine takes this lock after a kernel's end, so no kernel ends between the look and
        // the stop.
        let mut state = lock(&session.state);
        let asked: Vec<_> = thread::matching(wanted).filter(|(_, thread)| !state.stopped.contains_key(thread)).collect();
        require(!asked.is_empty(), ZE_RESULT_ERROR_NOT_AVAILABLE)?;
        let ledger = lock(&LEDGER);
        let now_ns = clock::now_ns();
        let before = state.stopped.len();
        let is_here = |work: &&Work| work.time.contains(&now_ns) && session.device.units().any(|unit| work.units.contains(&unit));
        for (number, thread) in asked {
            let uses_it = |work: &&Work| work.launch().is_some_and(|launch| number < launch.groups);
            let Some(work) = ledger.work.iter().filter(is_here).find(uses_it) else { continue };
            state.stopped.insert(thread, Stopped::new(work, now_ns, Cause::Interrupt));
            if thread != wanted {
                state.tell_of_thread(ZET_DEBUG_EVENT_TYPE_THREAD_STOPPED, thread);
            }
        }
        let has_stopped = state.stopped.len() > before;
        let kind = if has_stopped { ZET_DEBUG_EVENT_TYPE_THREAD_STOPPED } else { ZET_DEBUG_EVENT_TYPE_THREAD_UNAVAILABLE };
        state.tell_of_thread(kind, wanted);
        Ok(())
    }
    zetDebugResume(handle, wanted) {
        let session = session(handle)?;
        let wanted = thread::pattern(wanted)?;
        let stopped = &mut lock(&session.state).stopped;
        let resumed = thread::matching(wanted).filter_map(|(_, thread)| stopped.remove(&thread)).count();
        require(resumed > 0, ZE_RESULT_ERROR_NOT_AVAILABLE)
    }
}
