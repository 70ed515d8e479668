//! Command lists, and what the agent adds to each command so that it can be timed.
//!
//! An op is timed by its event: the program's, or else one of the agent's. Where the program's event has no
//! stamps to rely on (it is counter-based, shared between processes or unknown), and on a copy engine, the op
//! is put between two writes of the device's clock instead.

use std::cell::RefCell;
use std::ptr::null_mut;
use std::rc::Rc;

use lanescope_level_zero::*;
use lanescope_wire::record::Command;
use lanescope_wire::time::Nanos;
use rustc_hash::FxHashSet;

use super::Tracker;
use super::cell::{Cell, OVERWRITTEN, Op, Place, Refuge};
use super::device::Device;
use super::prologue::{Waits, append_barrier, append_copies};
use super::supplies::{Slot, Supplies};
use crate::api::{Current, ops};
use crate::level_zero::ze;

pub const UNKNOWN_LIST: &str = "device ops were not timed: their command list was not seen being made";
const NO_CLOCK: &str = "device ops were not timed: the driver cannot read the device's clock";
pub const NO_SUPPLIES: &str = "device ops were not timed: the driver refused the event or memory for it";
const MUTABLE: &str = "device ops were not timed: they are in a command list that the program may rewrite";

/// Where a list runs.
#[derive(Clone)]
pub struct Engine {
    pub supplies: Rc<RefCell<Supplies>>,
    pub device: Rc<Device>,
    pub ordinal: u32,
    pub can_compute: bool,
    pub is_in_order: bool,
}

#[derive(Clone)]
pub struct List {
    pub engine: Engine,
    pub is_immediate: bool,
    /// Its commands have ids, which any command of ours would shift.
    pub is_mutable: bool,
    /// Empty for an immediate list.
    pub steps: Vec<Step>,
    /// The program's events whose stamps the steps leave in place.
    pub signalled: FxHashSet<ze_event_handle_t>,
}

#[derive(Clone)]
pub enum Step {
    Op {
        cell: Rc<Cell>,
        command: Command,
        append_ns: i64,
    },
    Untimed(&'static str),
    /// The list copies the event's stamps to the slot.
    Snapshot {
        event: Rc<Cell>,
        slot: Rc<Cell>,
    },
    /// The list resets the event, and cannot copy its stamps first.
    Overwrite(Rc<Cell>),
}

/// What to append with one of the program's commands. It is carried out with no lock held, since an append to
/// a synchronous list waits for the device.
#[derive(Clone, Copy, Default)]
pub struct Plan {
    pub own_event: Option<ze_event_handle_t>,
    snapshot: Option<(Place, Slot)>,
    bracket: Option<Slot>,
    is_in_order: bool,
    /// The op that was submitted, on an immediate list.
    serial: Option<u64>,
    has_step: bool,
    untimed: Option<&'static str>,
}

impl Plan {
    /// The append went through.
    pub fn count_if_untimed(&self, current: Current) {
        self.untimed.inspect(|reason| ops::lose(current.correlation, reason));
    }

    pub fn before(&self, list: ze_command_list_handle_t, waits: Waits) {
        if let Some(copy) = self.snapshot {
            append_copies(list, &[copy], waits);
        }
        if let Some(slot) = self.bracket {
            let no_event = ze_event_handle_t::NULL;
            ze!(zeCommandListAppendWriteGlobalTimestamp(
                list,
                slot.address_of(0),
                no_event,
                waits.0,
                waits.1
            ));
        }
    }

    pub fn after(&self, list: ze_command_list_handle_t) {
        if let Some(slot) = self.bracket {
            if !self.is_in_order {
                append_barrier(list);
            }
            let no_event = ze_event_handle_t::NULL;
            ze!(zeCommandListAppendWriteGlobalTimestamp(list, slot.address_of(1), no_event, 0, null_mut()));
        }
    }
}

/// What saves the stamps in `cell` from the next command of the list.
fn plan_snapshot(list: &mut List, cell: &Rc<Cell>, per_tile: bool) -> Option<(Place, Slot)> {
    if list.is_immediate {
        cell.collect(per_tile);
        cell.is_occupied().then_some(())?;
    }
    let slot =
        (list.engine.can_compute && !list.is_mutable).then(|| Cell::slot(&list.engine.supplies)).flatten();
    let copy = slot
        .as_ref()
        .and_then(|slot| if let Place::Slot(to) = slot.place { Some((cell.place, to)) } else { None });
    match (slot, list.is_immediate) {
        (Some(slot), true) => _ = cell.move_occupant(Refuge { slot, is_private: true }),
        (Some(slot), false) => list.steps.push(Step::Snapshot { event: cell.clone(), slot }),
        (None, true) => cell.abandon(OVERWRITTEN, |op| op.refuge.is_none()),
        (None, false) => list.steps.push(Step::Overwrite(cell.clone())),
    }
    copy
}

impl Tracker {
    /// Notes an op that is about to be appended. It is noted first, since another thread may see its event
    /// signalled, and reset it, before the append returns.
    pub fn plan_op(
        &mut self,
        handle: ze_command_list_handle_t,
        signal: ze_event_handle_t,
        current: Current,
        command: Command,
    ) -> Plan {
        let stream = handle.0 as u64;
        if self.is_capturing(handle) {
            current.void();
            return Plan::default();
        }
        let Some(list) = self.lists.get_mut(&handle) else {
            return Plan { untimed: Some(UNKNOWN_LIST), ..Plan::default() };
        };
        let (is_immediate, mut plan) = (list.is_immediate, Plan::default());
        let programs = self.events.get(&signal);
        if let Some(event) = programs.filter(|_| is_immediate || list.signalled.remove(&signal)) {
            plan.snapshot = plan_snapshot(list, &event.cell, self.pending.per_tile);
        }
        let Engine { supplies, device, can_compute, is_in_order, .. } = &list.engine;
        if is_immediate && current.correlation.is_none() && programs.is_none() {
            return plan;
        }
        if is_immediate && !supplies.borrow().has_free_event() {
            self.pending.collect_front_of(stream);
        }

        let programs = programs.filter(|event| !event.is_reset_unseen && *can_compute);
        let cell = match programs {
            _ if list.is_mutable => Err(MUTABLE),
            _ if !device.has_clock() => Err(NO_CLOCK),
            _ if is_immediate && self.pending.is_full() => Err(ops::TOO_MANY),
            Some(event) => Ok(event.cell.clone()),
            None if signal == ze_event_handle_t::NULL && *can_compute => {
                Cell::own_event(supplies).ok_or(NO_SUPPLIES)
            }
            None => Cell::slot(supplies).ok_or(NO_SUPPLIES),
        };
        match cell.as_ref().map(|cell| cell.place) {
            Ok(Place::OwnEvent(event)) => plan.own_event = Some(event),
            Ok(Place::Slot(slot)) => (plan.bracket, plan.is_in_order) = (Some(slot), *is_in_order),
            Ok(Place::ProgramsEvent(event)) if !is_immediate => _ = list.signalled.insert(event),
            _ => {}
        }

        let append_ns = Nanos::now().0;
        if !is_immediate {
            current.void();
            plan.has_step = true;
            list.steps.push(cell.map_or_else(Step::Untimed, |cell| Step::Op { cell, command, append_ns }));
            return plan;
        }
        match cell {
            Err(reason) => plan.untimed = Some(reason),
            Ok(cell) => {
                let op = Op::new(command, device, stream, current.correlation, [append_ns; 2]);
                plan.serial = Some(self.pending.add(&cell, op));
            }
        }
        plan
    }

    /// The append failed.
    pub fn cancel_op(&mut self, handle: ze_command_list_handle_t, plan: &Plan) {
        let step = self.lists.get_mut(&handle).filter(|_| plan.has_step).and_then(|list| list.steps.pop());
        let cell = match step {
            Some(Step::Op { cell, .. }) => Some(cell),
            _ => plan.serial.and_then(|serial| self.pending.remove(handle.0 as u64, serial)),
        };
        // The first write of the clock is in the list.
        cell.filter(|_| plan.bracket.is_some()).inspect(|cell| cell.spoil());
    }

    /// A reset of `event` is about to be appended.
    pub fn plan_reset(&mut self, handle: ze_command_list_handle_t, event: ze_event_handle_t) -> Option<Plan> {
        if self.is_capturing(handle) {
            return None;
        }
        let (list, known) = (self.lists.get_mut(&handle)?, self.events.get_mut(&event)?);
        list.signalled.remove(&event);
        known.is_reset_unseen |= !list.engine.can_compute;
        Some(Plan { snapshot: plan_snapshot(list, &known.cell, self.pending.per_tile), ..Plan::default() })
    }
}
