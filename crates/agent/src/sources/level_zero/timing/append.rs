//! What the agent adds to one of the program's commands, so that it can be timed.

use std::ptr::null_mut;
use std::rc::Rc;

use lanescope_format::record::Command;
use lanescope_format::time::Nanos;
use lanescope_level_zero::*;

use super::Tracker;
use super::cell::{Place, StampCell};
use super::events::Event;
use super::list::{List, Step, UNKNOWN_LIST};
use super::op::{Op, StampSource};
use super::pending::Pending;
use super::prologue::{append_clock, append_copies};
use super::resources::Slot;
use crate::sources::level_zero::commands::{NO_EVENT, Waits, append_barrier};
use crate::sources::level_zero::driver::ze;
use crate::sources::shared::api::{Current, ops};

pub const NO_RESOURCES: &str =
    "device ops were not timed: the driver refused the event or memory for it";
const NO_CLOCK: &str = "device ops were not timed: the driver cannot read the device's clock";
const MUTABLE: &str =
    "device ops were not timed: they are in a command list that the program may rewrite";

/// Each snapshot costs Intel's driver 64 KiB for as long as its list lasts. From this many, a
/// list's ops are timed in ways that need none.
const MANY_SNAPSHOTS: u32 = 64;
/// The most snapshots in one list.
const MAX_SNAPSHOTS: u32 = 256;

/// The way in which an op gets its stamps.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// The stamps are read from the event that the program gave.
    ProgramsEvent,
    /// The op signals an event of the agent's. If the program gave one too, that is signalled just
    /// after.
    OwnEvent,
    /// The device's clock is written before the op and after it. That is exact in a regular list.
    /// On an idle immediate list it takes in the host's time between the appends.
    Bracket,
    /// The program's event is read, and a bracket serves if the event is reused before that.
    EventOrBracket,
}

impl Method {
    /// Picks the cheapest method whose stamps are sure to be readable.
    fn choose(list: &List, signal: ze_event_handle_t, event: Option<&Event>) -> Self {
        // A copy engine cannot save an event's stamps, as a list that runs again needs it to.
        let can_save = list.engine.can_compute;
        let Some(Event {
            cell,
            kind,
            is_reset_unseen,
            ..
        }) = event
        else {
            let is_free = signal == NO_EVENT && (can_save || list.is_immediate);
            return if is_free {
                Self::OwnEvent
            } else {
                Self::Bracket
            };
        };
        let is_readable =
            kind.has_stamps && !cell.is_stale.get() && !list.bypassed.contains(&signal);
        // On an in-order immediate list, Intel's driver makes any event counter-based.
        let is_renewed = kind.is_counter_based || list.is_immediate && list.engine.is_in_order;
        if is_readable
            && can_save
            && !is_renewed
            && !is_reset_unseen
            && list.snapshots < MANY_SNAPSHOTS
        {
            Self::ProgramsEvent
        } else if list.is_immediate && !kind.is_profiled {
            Self::OwnEvent
        } else if list.is_immediate && is_readable {
            Self::EventOrBracket
        } else {
            Self::Bracket
        }
    }
}

/// The commands to add around one append. A plan is carried out with no lock held, since an append
/// to a synchronous list waits for the device.
#[derive(Clone, Copy, Default)]
pub struct Plan {
    /// The agent's event, for the command to signal in place of the program's.
    pub own_event: Option<ze_event_handle_t>,
    /// Stamps to copy to a slot first, because the command would overwrite them.
    snapshot: Option<(Place, Slot)>,
    /// The slot for the two writes of the clock.
    bracket: Option<Slot>,
    is_in_order: bool,
    /// The serial of the op, if it goes to an immediate list.
    serial: Option<u64>,
    /// How many steps a regular list had before the op.
    steps_before: Option<usize>,
    /// The reason why the op will not be timed.
    untimed: Option<&'static str>,
}

impl Plan {
    /// Appends what must come before the program's command.
    pub fn before(&self, list: ze_command_list_handle_t, waits: Waits) {
        if let Some((place, slot)) = self.snapshot {
            append_copies(list, &[place], slot, waits);
        }
        if let Some(slot) = self.bracket {
            append_clock(list, slot, 0, waits);
        }
    }

    /// Appends what must follow a command that went through. `signal` is the program's event, and
    /// the result is the status of signalling it.
    pub fn after(&self, list: ze_command_list_handle_t, signal: ze_event_handle_t) -> ze_result_t {
        if let Some(slot) = self.bracket {
            (!self.is_in_order).then(|| append_barrier(list));
            append_clock(list, slot, 1, Waits::NONE);
        }
        match self.own_event.filter(|_| signal != NO_EVENT) {
            Some(_) if self.is_in_order => ze!(zeCommandListAppendSignalEvent(list, signal)),
            Some(_) => ze!(zeCommandListAppendBarrier(list, signal, 0, null_mut())),
            None => ZE_RESULT_SUCCESS,
        }
    }
}

impl List {
    fn can_snapshot(&self) -> bool {
        self.engine.can_compute && !self.is_mutable && self.snapshots < MAX_SNAPSHOTS
    }
}

/// Saves the event's stamps from the next command of the list, and returns the copy to append for
/// that.
fn save_stamps(
    list: &mut List,
    Event { cell, kind, .. }: &Event,
    pending: &mut Pending,
) -> Option<(Place, Slot)> {
    if list.is_immediate {
        cell.collect(pending.per_tile);
        cell.is_occupied().then_some(())?;
    }
    kind.has_stamps.then_some(())?;
    let has_fallback = list.is_immediate
        && cell
            .waiting
            .borrow()
            .back()
            .is_some_and(|op| op.fallback.is_some());
    let can_copy = list.can_snapshot() && !kind.is_counter_based && !has_fallback;
    list.snapshots += u32::from(can_copy);
    let slot = can_copy
        .then(|| StampCell::slot(&list.engine.resources))
        .flatten();
    let copy = slot
        .as_ref()
        .and_then(|slot| Some((cell.place, slot.as_slot()?)));
    match (slot, list.is_immediate) {
        (Some(slot), true) => _ = cell.move_occupant(StampSource::private(slot)),
        (Some(slot), false) => list.steps.push(Step::Snapshot {
            event: cell.clone(),
            slot,
        }),
        (None, true) => pending.evict(cell),
        (None, false) => list.steps.push(Step::Overwrite(cell.clone())),
    }
    copy
}

impl Tracker {
    /// Notes an op that is about to be appended. It is noted first, since another thread may see
    /// its event signalled, and reset it, before the append returns.
    pub fn plan_op(
        &mut self,
        handle: ze_command_list_handle_t,
        signal: ze_event_handle_t,
        current: Current,
        command: Command,
    ) -> Plan {
        let stream = handle.0 as u64;
        if self.is_capturing(handle) {
            self.note_late_signal(signal);
            current.void();
            return Plan::default();
        }
        let Some(list) = self.lists.get_mut(&handle) else {
            return Plan {
                untimed: Some(UNKNOWN_LIST),
                ..Plan::default()
            };
        };
        let event = self.events.get(&signal);
        let pending = &mut self.pending;
        let mut plan = Plan {
            is_in_order: list.engine.is_in_order,
            ..Plan::default()
        };
        if let Some(event) = event.filter(|_| list.is_immediate || list.signalled.remove(&signal)) {
            plan.snapshot = save_stamps(list, event, pending);
        }
        if list.is_immediate && current.correlation.is_none() && event.is_none() {
            return plan;
        }
        if list.is_immediate && !list.engine.resources.borrow().has_free_event() {
            pending.collect_front_of(stream);
        }

        let cells = cells_for(Method::choose(list, signal, event), list, event, pending);
        let (cell, fallback) = match cells {
            Ok((cell, fallback)) => (Ok(cell), fallback),
            Err(reason) => (Err(reason), None),
        };
        let place = cell.as_ref().ok().map(|cell| cell.place);
        plan.own_event = if let Some(Place::OwnEvent(own)) = place {
            Some(own)
        } else {
            None
        };
        plan.bracket = fallback
            .as_ref()
            .or(cell.as_ref().ok())
            .and_then(|cell| cell.as_slot());
        // The program's event is then signalled by something that the agent does not read.
        let bypassed = event
            .filter(|event| Some(event.cell.place) != place)
            .map(|event| &event.cell);

        let append_ns = Nanos::now().0;
        if !list.is_immediate {
            current.void();
            plan.steps_before = Some(list.steps.len());
            list.signalled
                .extend(event.filter(|_| bypassed.is_none()).map(|_| signal));
            list.bypassed.extend(bypassed.map(|_| signal));
            list.steps.extend(bypassed.cloned().map(Step::Bypass));
            list.steps
                .push(cell.map_or_else(Step::Untimed, |cell| Step::Op {
                    cell,
                    command,
                    append_ns,
                }));
            return plan;
        }
        bypassed.inspect(|cell| cell.is_stale.set(true));
        match cell {
            Err(reason) => plan.untimed = Some(reason),
            Ok(cell) => {
                let op = Op::new(
                    command,
                    &list.engine.device,
                    stream,
                    current.correlation,
                    [append_ns; 2],
                );
                plan.serial = Some(pending.add(&cell, Op { fallback, ..op }));
                cell.is_in_append.set(true);
            }
        }
        plan
    }

    /// Notes that the append went through.
    pub fn confirm_op(&self, handle: ze_command_list_handle_t, plan: &Plan, current: Current) {
        plan.serial
            .inspect(|serial| self.pending.confirm(handle.0 as u64, *serial));
        plan.untimed
            .inspect(|reason| ops::lose(current.correlation, reason));
    }

    /// Takes back an op whose append failed. A bracket's slot is left to the write that is already
    /// in the list.
    pub fn cancel_op(&mut self, handle: ze_command_list_handle_t, plan: &Plan) {
        if let Some((list, len)) = self.lists.get_mut(&handle).zip(plan.steps_before) {
            for step in list.steps.drain(len.min(list.steps.len())..) {
                if let (Step::Op { cell, .. }, Some(_)) = (step, plan.bracket) {
                    cell.spoil();
                }
            }
        }
        let cell = plan
            .serial
            .and_then(|serial| self.pending.remove(handle.0 as u64, serial));
        cell.filter(|_| plan.bracket.is_some())
            .inspect(|cell| cell.spoil());
    }

    /// Plans for a command that is no op, but will reset the event or else signal it.
    pub fn plan_change(
        &mut self,
        handle: ze_command_list_handle_t,
        event: ze_event_handle_t,
        is_reset: bool,
    ) -> Option<Plan> {
        if self.is_capturing(handle) {
            self.note_late_signal(event);
            return None;
        }
        let (list, known) = (self.lists.get_mut(&handle)?, self.events.get_mut(&event)?);
        let is_in_use = list.signalled.remove(&event) || is_reset || list.is_immediate;
        known.is_reset_unseen |= is_reset && !list.can_snapshot();
        let snapshot = is_in_use
            .then(|| save_stamps(list, known, &mut self.pending))
            .flatten();
        match (is_reset, list.is_immediate) {
            (true, _) => {}
            (false, true) => known.cell.is_stale.set(true),
            (false, false) => {
                list.bypassed.insert(event);
                list.steps.push(Step::Bypass(known.cell.clone()));
            }
        }
        Some(Plan {
            snapshot,
            ..Plan::default()
        })
    }
}

/// Returns the op's cell and its fallback, or the reason why it cannot be timed.
fn cells_for(
    method: Method,
    list: &List,
    event: Option<&Event>,
    pending: &Pending,
) -> Result<(Rc<StampCell>, Option<Rc<StampCell>>), &'static str> {
    let resources = &list.engine.resources;
    let programs = || event.map(|event| event.cell.clone());
    let (cell, fallback) = match method {
        _ if list.is_mutable => return Err(MUTABLE),
        _ if !list.engine.device.has_clock() => return Err(NO_CLOCK),
        _ if list.is_immediate && pending.is_full() => return Err(ops::TOO_MANY),
        Method::ProgramsEvent => (programs(), None),
        Method::OwnEvent => (StampCell::own_event(resources), None),
        Method::Bracket => (StampCell::slot(resources), None),
        Method::EventOrBracket => (
            programs(),
            StampCell::slot(resources).inspect(|slot| slot.reuse_only_once_written()),
        ),
    };
    Ok((cell.ok_or(NO_RESOURCES)?, fallback))
}
