//! A cell is a place where the device leaves an op's stamps: an event, or a slot of host memory.
//!
//! Several ops may await the same cell, when a list runs again or the program reuses an event. They take their
//! turns in order, and stamps belong to an op only if they are newer than its predecessor's. Before a cell is
//! overwritten the device copies it to a slot, where its op then looks. So nothing here ever waits.

use std::cell::{Cell as Flag, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use lanescope_format::record::Work;
use lanescope_format::time::Nanos;
use lanescope_level_zero::*;

use super::device::list_of;
use super::op::{Lookout, Op};
use super::prologue::Prologue;
use super::supplies::{Slot, Supplies};
use crate::sources::level_zero::driver::ze;
use crate::sources::shared::api::ops;

/// Stamps from further before the submit than this are left over from earlier work.
const MAX_EARLY_NS: i64 = 10_000_000;
/// Well under a wrap, after which stamps cannot be placed.
const MAX_DOUBT_NS: i64 = 100_000_000_000;

pub const OVERWRITTEN: &str =
    "device ops were not timed: their event was reset, reused or destroyed first";
const DEVICE_LOST: &str = "device ops were not timed: the device was lost";
const UNREADABLE: &str = "device ops were not timed: the driver failed to give their timestamps";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    ProgramsEvent(ze_event_handle_t),
    OwnEvent(ze_event_handle_t),
    Slot(Slot),
}

impl Place {
    pub fn as_event(self) -> Option<ze_event_handle_t> {
        if let Self::ProgramsEvent(event) | Self::OwnEvent(event) = self {
            Some(event)
        } else {
            None
        }
    }
}

pub struct Cell {
    pub place: Place,
    pub supplies: Rc<RefCell<Supplies>>,
    /// The device may still write here, so it is not given back for reuse.
    is_spoiled: Flag<bool>,
    /// The device will write here, perhaps after the last reader has gone.
    will_be_written: Flag<bool>,
    /// Stamps that belong to no op are here, or will come. The next op takes that on as its doubt.
    pub is_stale: Flag<bool>,
    /// The driver is changing the event, and routine polls keep off.
    pub is_in_append: Flag<bool>,
    /// Has the memory of the slot, if the supplies do not.
    prologue: Option<Rc<Prologue>>,
    pub waiting: RefCell<VecDeque<Op>>,
    /// The stamps of the last op, and its start.
    last: Flag<Option<([u64; 2], i64)>>,
}

enum Reading {
    NotYet,
    Times([u64; 2], [i64; 2]),
    Lost(&'static str),
}

impl Cell {
    pub fn new(place: Place, supplies: &Rc<RefCell<Supplies>>) -> Rc<Self> {
        Self::with(place, supplies, None)
    }

    pub fn in_prologue(prologue: &Rc<Prologue>, index: usize) -> Rc<Self> {
        Self::with(
            Place::Slot(prologue.slot(index)),
            &prologue.supplies,
            Some(prologue.clone()),
        )
    }

    fn with(
        place: Place,
        supplies: &Rc<RefCell<Supplies>>,
        prologue: Option<Rc<Prologue>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            place,
            supplies: supplies.clone(),
            is_spoiled: Flag::new(false),
            will_be_written: Flag::new(false),
            is_stale: Flag::new(false),
            is_in_append: Flag::new(false),
            prologue,
            waiting: RefCell::new(VecDeque::with_capacity(1)),
            last: Flag::new(None),
        })
    }

    pub fn own_event(supplies: &Rc<RefCell<Supplies>>) -> Option<Rc<Self>> {
        let event = supplies.borrow_mut().take_event()?;
        Some(Self::new(Place::OwnEvent(event), supplies))
    }

    pub fn slot(supplies: &Rc<RefCell<Supplies>>) -> Option<Rc<Self>> {
        let slot = supplies.borrow_mut().take_slot()?;
        Some(Self::new(Place::Slot(slot), supplies))
    }

    pub fn as_slot(&self) -> Option<Slot> {
        if let Place::Slot(slot) = self.place {
            Some(slot)
        } else {
            None
        }
    }

    pub fn reuse_only_once_written(&self) {
        self.will_be_written.set(true);
    }

    pub fn spoil(&self) {
        self.is_spoiled.set(true);
    }

    fn read(&self) -> Result<Option<[u64; 2]>, &'static str> {
        if self.supplies.borrow().is_closed() {
            return Err(OVERWRITTEN);
        }
        let event = match self.place {
            Place::Slot(slot) => return Ok(slot.read()),
            Place::ProgramsEvent(event) | Place::OwnEvent(event) => event,
        };
        let mut stamps = ze_kernel_timestamp_result_t::default();
        // On an in-order list, Intel's driver answers a query for stamps by waiting for them.
        let status = match ze!(zeEventQueryStatus(event)) {
            ZE_RESULT_SUCCESS => ze!(zeEventQueryKernelTimestamp(event, &mut stamps)),
            other => other,
        };
        match status {
            ZE_RESULT_SUCCESS => Ok(Some([stamps.global.kernelStart, stamps.global.kernelEnd])),
            ZE_RESULT_NOT_READY => Ok(None),
            ZE_RESULT_ERROR_DEVICE_LOST => Err(DEVICE_LOST),
            _ => Err(UNREADABLE),
        }
    }

    fn reading_for(&self, op: &Op, is_final: bool) -> Reading {
        let Lookout {
            refuge,
            is_private,
            is_doubtful,
        } = &op.lookout;
        if *is_doubtful && !is_final {
            let is_too_old = Nanos::now().0 - op.submit_ns > MAX_DOUBT_NS;
            return if is_too_old {
                Reading::Lost(OVERWRITTEN)
            } else {
                Reading::NotYet
            };
        }
        let stamps = match refuge.as_deref().unwrap_or(self).read() {
            // What a copy of an event that was not signalled holds.
            Ok(Some([0, 0] | [1, 1])) if *is_private => return Reading::Lost(OVERWRITTEN),
            Ok(Some([0, 0] | [1, 1])) => return Reading::NotYet,
            Ok(Some(stamps)) => stamps,
            Ok(None) => return Reading::NotYet,
            Err(reason) => return Reading::Lost(reason),
        };
        let earliest_ns = op.submit_ns
            - if *is_doubtful {
                MAX_EARLY_NS / 100
            } else {
                MAX_EARLY_NS
            };
        let last = self.last.get();
        let is_new = |start_ns: i64| {
            start_ns > earliest_ns && last.is_none_or(|(_, last_ns)| start_ns > last_ns)
        };
        let has_changed = last.is_none_or(|(last, _)| stamps[0] != last[0] && stamps[1] != last[1]);
        match has_changed
            .then(|| op.device.place(stamps, is_new))
            .flatten()
        {
            Some(times) => Reading::Times(stamps, times),
            None if *is_private => Reading::Lost(OVERWRITTEN),
            None => Reading::NotYet,
        }
    }

    /// Records the ops whose stamps have come.
    pub fn collect(&self, per_tile: bool) {
        while self.collect_front(per_tile, false) {}
    }

    /// The same, when the program has seen the end of its work here.
    pub fn collect_finally(&self, per_tile: bool) {
        while self.collect_front(per_tile, true) {}
    }

    /// Returns whether an op has gone.
    fn collect_front(&self, per_tile: bool, is_final: bool) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        let Some(op) = waiting.front() else {
            return false;
        };
        match self.reading_for(op, is_final) {
            Reading::NotYet => return false,
            Reading::Lost(reason) => {
                self.lose(op, reason);
                waiting.pop_front();
                // Its stamps may yet come, and are not the next op's.
                if let Some(next) = waiting.front_mut() {
                    next.lookout.is_doubtful = !next.lookout.is_private;
                }
            }
            Reading::Times(stamps, times) => {
                self.last.set(Some((stamps, times[0])));
                if !(per_tile && self.record_tiles(op)) {
                    op.record(&op.device, times, false);
                }
                waiting.pop_front();
            }
        }
        true
    }

    /// The host is about to reset the event. Returns whether that takes stamps which no op has read.
    pub fn collect_before_reset(&self, per_tile: bool) -> bool {
        self.collect_finally(per_tile);
        // If the first op's stamps have not been copied yet, then the event still has them.
        let lookout = self.waiting.borrow_mut().front_mut().map(|op| {
            let at_home = Lookout {
                is_doubtful: op.lookout.is_doubtful,
                ..Lookout::default()
            };
            std::mem::replace(&mut op.lookout, at_home)
        });
        let Some(lookout) = lookout else { return false };
        if self.collect_front(per_tile, true) {
            lookout
                .refuge
                .filter(|_| lookout.is_private)
                .inspect(|slot| slot.reuse_only_once_written());
            return false;
        }
        self.waiting.borrow_mut()[0].lookout = lookout;
        let Some(event) = self.place.as_event() else {
            return false;
        };
        // An op that has not signalled the event yet will do so after the reset.
        self.waiting.borrow()[0].is_at_home()
            && ze!(zeEventQueryStatus(event)) == ZE_RESULT_SUCCESS
            && self
                .last
                .get()
                .is_none_or(|(last, _)| self.read() != Ok(Some(last)))
    }

    /// Returns false, having done nothing, unless the op is a kernel whose event has stamps for each tile.
    fn record_tiles(&self, op: &Op) -> bool {
        let Some(event) = self.place.as_event() else {
            return false;
        };
        if op.device.tiles.is_empty()
            || !op.is_at_home()
            || !matches!(op.command.work, Work::Kernel { .. })
        {
            return false;
        }
        let all = list_of(Default::default(), |count, stamps| {
            ze!(zeEventQueryTimestampsExp(
                event,
                op.device.handle,
                count,
                stamps
            ))
        });
        // The stamps are on the clock of the device that was asked.
        let shares = all
            .iter()
            .zip(&op.device.tiles)
            .filter_map(|(stamps, tile)| {
                Some((
                    tile,
                    op.device
                        .place([stamps.global.kernelStart, stamps.global.kernelEnd], |_| {
                            true
                        })?,
                ))
            });
        let shares: Vec<_> = shares.collect();
        for (index, (tile, times)) in shares.iter().enumerate() {
            op.record(tile, *times, index + 1 < shares.len());
        }
        !shares.is_empty()
    }

    pub fn lose(&self, op: &Op, reason: &str) {
        ops::lose(op.correlation, reason);
        for cell in op.lookout.refuge.as_deref().into_iter().chain([self]) {
            cell.spoil();
            cell.is_stale.set(true);
        }
    }

    /// Gives up on the ops that `is_hopeless` picks.
    pub fn abandon(&self, reason: &str, is_hopeless: impl Fn(&Op) -> bool) {
        self.waiting
            .borrow_mut()
            .retain(|op| is_hopeless(op).then(|| self.lose(op, reason)).is_none());
    }

    /// Whether an op expects its stamps in this very place.
    pub fn is_occupied(&self) -> bool {
        self.waiting.borrow().back().is_some_and(Op::is_at_home)
    }

    /// Has the op that occupies the cell look elsewhere, and returns its serial.
    pub fn move_occupant(&self, lookout: Lookout) -> Option<u64> {
        let mut waiting = self.waiting.borrow_mut();
        let op = waiting.back_mut().filter(|op| op.is_at_home())?;
        op.move_to(lookout);
        Some(op.serial)
    }

    pub fn holds(&self, serial: u64) -> bool {
        self.waiting
            .borrow()
            .binary_search_by_key(&serial, |op| op.serial)
            .is_ok()
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        match self.place {
            _ if self.is_spoiled.get() || self.prologue.is_some() => {}
            Place::ProgramsEvent(_) => {}
            Place::OwnEvent(event) => self.supplies.borrow_mut().give_back_event(event),
            Place::Slot(slot) => self
                .supplies
                .borrow_mut()
                .give_back_slot(slot, self.will_be_written.get()),
        }
    }
}
