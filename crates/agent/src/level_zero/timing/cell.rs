//! A cell is a place where the device leaves an op's stamps: an event, or a slot of host memory.
//!
//! Several ops may await the same cell, when a list runs again or the program reuses an event. They take their
//! turns in order, and stamps belong to an op only if they are newer than its predecessor's. Before a cell is
//! overwritten the device copies it to a slot, where its op then looks. So nothing here ever waits.

use std::cell::{Cell as Flag, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use lanescope_level_zero::*;
use lanescope_wire::record::{Command, Correlation, QueuedOp, Record, Work};
use lanescope_wire::time::Nanos;

use super::device::{Device, list_of};
use super::prologue::Prologue;
use super::supplies::{Slot, Supplies};
use crate::api::ops;
use crate::level_zero::ze;
use crate::recorder;

/// Stamps from further before the submit than this are left over from earlier work.
const MAX_EARLY_NS: i64 = 10_000_000;

pub const OVERWRITTEN: &str = "device ops were not timed: their event was reset, reused or destroyed first";
const DEVICE_LOST: &str = "device ops were not timed: the device was lost";
const UNREADABLE: &str = "device ops were not timed: the driver failed to give their timestamps";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    ProgramsEvent(ze_event_handle_t),
    OwnEvent(ze_event_handle_t),
    Slot(Slot),
}

pub struct Cell {
    pub place: Place,
    pub supplies: Rc<RefCell<Supplies>>,
    /// The device may still write here, so it is not given back for reuse.
    is_spoiled: Flag<bool>,
    /// The device will write here, perhaps after the last reader has gone.
    will_be_written: Flag<bool>,
    /// The event may show stamps that no op has claimed, until the host resets it.
    pub is_stale: Flag<bool>,
    pub waiting: RefCell<VecDeque<Op>>,
    /// The stamps of the last op, and its start.
    last: Flag<Option<([u64; 2], i64)>>,
}

/// An op that was submitted.
pub struct Op {
    /// Rises with each op of the process.
    pub serial: u64,
    pub command: Command,
    pub device: Rc<Device>,
    pub stream: u64,
    /// `None` for an op from a pause, which only keeps its cell's turns in order.
    pub correlation: Option<Correlation>,
    pub append_ns: i64,
    pub submit_ns: i64,
    pub refuge: Option<Refuge>,
    /// The one before, in case the submission that moved the op fails.
    pub earlier_refuge: Option<Refuge>,
    /// The slot of a bracket around the op.
    pub fallback: Option<Rc<Cell>>,
    /// Ran ahead of this op, and can be destroyed once this has ended.
    pub prologue: Option<Rc<Prologue>>,
}

/// The slot that an op's stamps are copied to.
#[derive(Clone)]
pub struct Refuge {
    pub slot: Rc<Cell>,
    /// It is written just once. A list's slots are written at each of its runs.
    pub is_private: bool,
}

enum Reading {
    NotYet,
    Times([u64; 2], [i64; 2]),
    Lost(&'static str),
}

impl Cell {
    pub fn new(place: Place, supplies: &Rc<RefCell<Supplies>>) -> Rc<Self> {
        Rc::new(Self {
            place,
            supplies: supplies.clone(),
            is_spoiled: Flag::new(false),
            will_be_written: Flag::new(false),
            is_stale: Flag::new(false),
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
        if let Place::Slot(slot) = self.place { Some(slot) } else { None }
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
        let mut stamps = ze_kernel_timestamp_result_t::default();
        match self.place {
            Place::Slot(slot) => Ok(slot.read()),
            Place::ProgramsEvent(event) | Place::OwnEvent(event) => {
                match ze!(zeEventQueryKernelTimestamp(event, &mut stamps)) {
                    ZE_RESULT_SUCCESS => Ok(Some([stamps.global.kernelStart, stamps.global.kernelEnd])),
                    ZE_RESULT_NOT_READY => Ok(None),
                    ZE_RESULT_ERROR_DEVICE_LOST => Err(DEVICE_LOST),
                    _ => Err(UNREADABLE),
                }
            }
        }
    }

    fn reading_for(&self, op: &Op) -> Reading {
        let stamps = match op.refuge.as_ref().map_or(self, |refuge| &refuge.slot).read() {
            Ok(Some(stamps)) => stamps,
            Ok(None) => return Reading::NotYet,
            Err(reason) => return Reading::Lost(reason),
        };
        let last = self.last.get();
        let is_new = |start_ns: i64| {
            start_ns > op.submit_ns - MAX_EARLY_NS && last.is_none_or(|(_, last_ns)| start_ns > last_ns)
        };
        let has_changed = last.is_none_or(|(last, _)| stamps[0] != last[0] && stamps[1] != last[1]);
        match has_changed.then(|| op.device.place(stamps, is_new)).flatten() {
            Some(times) => Reading::Times(stamps, times),
            None if op.refuge.as_ref().is_some_and(|refuge| refuge.is_private) => Reading::Lost(OVERWRITTEN),
            None => Reading::NotYet,
        }
    }

    /// Records the ops whose stamps have come.
    pub fn collect(&self, per_tile: bool) {
        let mut waiting = self.waiting.borrow_mut();
        while let Some(op) = waiting.front() {
            match self.reading_for(op) {
                Reading::NotYet => return,
                Reading::Lost(reason) => self.lose(op, reason),
                Reading::Times(stamps, times) => {
                    self.last.set(Some((stamps, times[0])));
                    op.prologue.iter().for_each(|prologue| prologue.is_over.set(true));
                    if !(per_tile && self.record_tiles(op)) {
                        op.record(&op.device, times, false);
                    }
                }
            }
            waiting.pop_front();
        }
    }

    /// Returns false, having done nothing, unless the op is a kernel whose event has stamps for each tile.
    fn record_tiles(&self, op: &Op) -> bool {
        let (Place::ProgramsEvent(event) | Place::OwnEvent(event)) = self.place else { return false };
        if op.device.tiles.is_empty()
            || op.refuge.is_some()
            || !matches!(op.command.work, Work::Kernel { .. })
        {
            return false;
        }
        let all = list_of(Default::default(), |count, stamps| {
            ze!(zeEventQueryTimestampsExp(event, op.device.handle, count, stamps))
        });
        // The stamps are on the clock of the device that was asked.
        let shares = all.iter().zip(&op.device.tiles).filter_map(|(stamps, tile)| {
            Some((tile, op.device.place([stamps.global.kernelStart, stamps.global.kernelEnd], |_| true)?))
        });
        let shares: Vec<_> = shares.collect();
        for (index, (tile, times)) in shares.iter().enumerate() {
            op.record(tile, *times, index + 1 < shares.len());
        }
        !shares.is_empty()
    }

    pub fn lose(&self, op: &Op, reason: &str) {
        ops::lose(op.correlation, reason);
        self.spoil();
        op.refuge.iter().filter(|refuge| refuge.is_private).for_each(|refuge| refuge.slot.spoil());
    }

    /// Gives up on the ops that `is_hopeless` picks.
    pub fn abandon(&self, reason: &str, is_hopeless: impl Fn(&Op) -> bool) {
        self.waiting.borrow_mut().retain(|op| is_hopeless(op).then(|| self.lose(op, reason)).is_none());
    }

    /// Whether an op expects its stamps in this very place.
    pub fn is_occupied(&self) -> bool {
        self.waiting.borrow().back().is_some_and(|op| op.refuge.is_none())
    }

    /// Has the op that occupies the cell look in `refuge`, and returns its serial.
    pub fn move_occupant(&self, refuge: Refuge) -> Option<u64> {
        let mut waiting = self.waiting.borrow_mut();
        let op = waiting.back_mut().filter(|op| op.refuge.is_none())?;
        op.move_to(refuge);
        Some(op.serial)
    }

    pub fn holds(&self, serial: u64) -> bool {
        self.waiting.borrow().binary_search_by_key(&serial, |op| op.serial).is_ok()
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        match self.place {
            _ if self.is_spoiled.get() => {}
            Place::ProgramsEvent(_) => {}
            Place::OwnEvent(event) => self.supplies.borrow_mut().give_back_event(event),
            Place::Slot(slot) => self.supplies.borrow_mut().give_back_slot(slot, self.will_be_written.get()),
        }
    }
}

impl Op {
    pub fn new(
        command: Command,
        device: &Rc<Device>,
        stream: u64,
        correlation: Option<Correlation>,
        [append_ns, submit_ns]: [i64; 2],
    ) -> Self {
        let (device, (refuge, earlier_refuge, fallback, prologue)) = (device.clone(), Default::default());
        Self {
            serial: 0,
            command,
            device,
            stream,
            correlation,
            append_ns,
            submit_ns,
            refuge,
            earlier_refuge,
            fallback,
            prologue,
        }
    }

    pub fn move_to(&mut self, refuge: Refuge) {
        self.earlier_refuge = self.refuge.replace(refuge);
    }

    pub fn move_back(&mut self) {
        self.refuge = self.earlier_refuge.take();
    }

    fn record(&self, device: &Device, [start_ns, end_ns]: [i64; 2], has_more: bool) {
        if let Some(correlation) = self.correlation {
            recorder::write_device_record(Record::QueuedOp(QueuedOp {
                device: device.number(),
                stream: self.stream,
                correlation,
                command: self.command,
                start: Nanos(start_ns),
                append_to_submit_ns: self.submit_ns - self.append_ns,
                submit_to_start_ns: start_ns - self.submit_ns,
                duration_ns: (end_ns - start_ns) as u64,
                has_more,
            }));
        }
    }
}
