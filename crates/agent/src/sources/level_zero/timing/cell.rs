//! A cell is a place where the device leaves an op's stamps: an event, or a slot of host memory.
//!
//! Several ops may await the same cell, when a list runs again or the program reuses an event. They
//! take their turns in order, and stamps belong to an op only if they are newer than its
//! predecessor's. Before a cell is overwritten the device copies it to a slot, where its op then
//! looks. So nothing here ever waits.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use lanescope_format::record::Work;
use lanescope_format::time::Nanos;
use lanescope_level_zero::*;

use super::device::list_of;
use super::op::{Op, StampSource};
use super::prologue::Prologue;
use super::resources::{ContextResources, Slot};
use crate::sources::level_zero::driver::ze;
use crate::sources::shared::api::ops;

/// Stamps from longer than this before the submission are left over from earlier work.
const MAX_EARLY_NS: i64 = 10_000_000;
/// How long a doubtful op may wait. This is well under a wrap of the counter, after which stamps
/// cannot be placed.
const MAX_DOUBT_NS: i64 = 100_000_000_000;

pub const OVERWRITTEN: &str =
    "device ops were not timed: their event was reset, reused or destroyed first";
const DEVICE_LOST: &str = "device ops were not timed: the device was lost";
const UNREADABLE: &str = "device ops were not timed: the driver failed to give their timestamps";

/// The event or the memory that holds a cell's stamps.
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

/// A place for stamps, and the ops that wait on it.
pub struct StampCell {
    pub place: Place,
    pub resources: Rc<RefCell<ContextResources>>,
    /// Whether the device may still write here, so that the place must not be reused.
    is_spoiled: Cell<bool>,
    /// Whether the device is sure to write here, perhaps after the last reader has gone.
    will_be_written: Cell<bool>,
    /// Whether stamps that belong to no op are here, or will come. That makes the next op doubtful.
    pub is_stale: Cell<bool>,
    /// Whether the driver is changing the event, so that routine polls must keep off.
    pub is_in_append: Cell<bool>,
    /// The prologue that owns the slot's memory, if the context's resources do not.
    prologue: Option<Rc<Prologue>>,
    /// The ops that await stamps here, oldest first.
    pub waiting: RefCell<VecDeque<Op>>,
    /// The stamps of the last op that was read, and its start on the host's clock.
    last: Cell<Option<([u64; 2], i64)>>,
}

enum Reading {
    NotYet,
    /// The raw stamps, and the times that they stand for on the host's clock.
    Times([u64; 2], [i64; 2]),
    Lost(&'static str),
}

impl StampCell {
    pub fn new(place: Place, resources: &Rc<RefCell<ContextResources>>) -> Rc<Self> {
        Self::with(place, resources, None)
    }

    pub fn in_prologue(prologue: &Rc<Prologue>, index: usize) -> Rc<Self> {
        Self::with(
            Place::Slot(prologue.slot(index)),
            &prologue.resources,
            Some(prologue.clone()),
        )
    }

    fn with(
        place: Place,
        resources: &Rc<RefCell<ContextResources>>,
        prologue: Option<Rc<Prologue>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            place,
            resources: resources.clone(),
            is_spoiled: Cell::new(false),
            will_be_written: Cell::new(false),
            is_stale: Cell::new(false),
            is_in_append: Cell::new(false),
            prologue,
            waiting: RefCell::new(VecDeque::with_capacity(1)),
            last: Cell::new(None),
        })
    }

    pub fn own_event(resources: &Rc<RefCell<ContextResources>>) -> Option<Rc<Self>> {
        let event = resources.borrow_mut().take_event()?;
        Some(Self::new(Place::OwnEvent(event), resources))
    }

    pub fn slot(resources: &Rc<RefCell<ContextResources>>) -> Option<Rc<Self>> {
        let slot = resources.borrow_mut().take_slot()?;
        Some(Self::new(Place::Slot(slot), resources))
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

    /// Polls for the start and end stamps. An error is the reason for a loss.
    fn read(&self) -> Result<Option<[u64; 2]>, &'static str> {
        if self.resources.borrow().is_closed() {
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

    /// Decides whether the stamps that `op` can see are its own.
    ///
    /// They are if they differ from the last op's, and begin after it and not long before the
    /// submission. A doubtful op looks only when `is_final`, since until then another command's
    /// stamps may pass those tests.
    fn reading_for(&self, op: &Op, is_final: bool) -> Reading {
        let StampSource {
            copied_to,
            is_private,
            is_doubtful,
        } = &op.source;
        if *is_doubtful && !is_final {
            let is_too_old = Nanos::now().0 - op.submit_ns > MAX_DOUBT_NS;
            return if is_too_old {
                Reading::Lost(OVERWRITTEN)
            } else {
                Reading::NotYet
            };
        }
        let stamps = match copied_to.as_deref().unwrap_or(self).read() {
            // A copy of an event that was not signalled holds one of these.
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

    /// Records the ops whose stamps have come, doubtful ones included. This is for when the program
    /// has seen the end of its work here.
    pub fn collect_finally(&self, per_tile: bool) {
        while self.collect_front(per_tile, true) {}
    }

    /// Records or loses the oldest op, if its fate is known. Returns whether it was.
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
                    next.source.is_doubtful = !next.source.is_private;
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

    /// Collects before the host resets the event. Returns whether the reset will destroy stamps
    /// that no op has read.
    pub fn collect_before_reset(&self, per_tile: bool) -> bool {
        self.collect_finally(per_tile);
        // If the first op's stamps have not been copied yet, then the event still has them.
        let source = self.waiting.borrow_mut().front_mut().map(|op| {
            let in_own_cell = StampSource {
                is_doubtful: op.source.is_doubtful,
                ..StampSource::default()
            };
            std::mem::replace(&mut op.source, in_own_cell)
        });
        let Some(source) = source else { return false };
        if self.collect_front(per_tile, true) {
            source
                .copied_to
                .filter(|_| source.is_private)
                .inspect(|slot| slot.reuse_only_once_written());
            return false;
        }
        self.waiting.borrow_mut()[0].source = source;
        let Some(event) = self.place.as_event() else {
            return false;
        };
        // An op that has not signalled the event yet will do so after the reset.
        self.waiting.borrow()[0].is_in_own_cell()
            && ze!(zeEventQueryStatus(event)) == ZE_RESULT_SUCCESS
            && self
                .last
                .get()
                .is_none_or(|(last, _)| self.read() != Ok(Some(last)))
    }

    /// Records a kernel once for each tile that ran it. Returns false, having done nothing, unless
    /// the op is a kernel whose event has stamps for each tile.
    fn record_tiles(&self, op: &Op) -> bool {
        let Some(event) = self.place.as_event() else {
            return false;
        };
        if op.device.tiles.is_empty()
            || !op.is_in_own_cell()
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

    /// Counts an op as lost. Its stamps may still come, so its places are never reused.
    pub fn lose(&self, op: &Op, reason: &str) {
        ops::lose(op.correlation, reason);
        for cell in op.source.copied_to.as_deref().into_iter().chain([self]) {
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
        self.waiting.borrow().back().is_some_and(Op::is_in_own_cell)
    }

    /// Tells the op that occupies the cell to look elsewhere, and returns its serial.
    pub fn move_occupant(&self, source: StampSource) -> Option<u64> {
        let mut waiting = self.waiting.borrow_mut();
        let op = waiting.back_mut().filter(|op| op.is_in_own_cell())?;
        op.move_to(source);
        Some(op.serial)
    }

    pub fn holds(&self, serial: u64) -> bool {
        self.waiting
            .borrow()
            .binary_search_by_key(&serial, |op| op.serial)
            .is_ok()
    }
}

impl Drop for StampCell {
    fn drop(&mut self) {
        match self.place {
            _ if self.is_spoiled.get() || self.prologue.is_some() => {}
            Place::ProgramsEvent(_) => {}
            Place::OwnEvent(event) => self.resources.borrow_mut().give_back_event(event),
            Place::Slot(slot) => self
                .resources
                .borrow_mut()
                .give_back_slot(slot, self.will_be_written.get()),
        }
    }
}
