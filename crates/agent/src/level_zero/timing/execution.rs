//! Turns the steps of regular lists into ops, each time that the lists are run.

use std::rc::Rc;

use lanescope_level_zero::*;
use lanescope_wire::record::{Correlation, Record};
use lanescope_wire::time::Nanos;
use rustc_hash::FxHashSet;

use super::Tracker;
use super::cell::{Cell, OVERWRITTEN, Op, Place, Refuge};
use super::list::{List, Step, UNKNOWN_LIST};
use super::pending::Pending;
use super::prologue::Prologue;
use crate::api::ops;
use crate::level_zero::ze;
use crate::recorder::{self, Thread};

/// What was done for one submission, in case it fails. It holds no `Rc`, since it leaves the lock.
#[derive(Default)]
pub struct Execution {
    /// The program's lists, with any prologues among them.
    pub lists: Vec<ze_command_list_handle_t>,
    serials: Vec<u64>,
    /// Ops of earlier submissions that were told to look elsewhere.
    moved: Vec<u64>,
    untimed: Vec<&'static str>,
}

impl Execution {
    /// The submission went through.
    pub fn count_untimed(&self, correlation: Option<Correlation>) {
        self.untimed.iter().for_each(|reason| ops::lose(correlation, reason));
    }
}

impl Tracker {
    pub fn plan_execution(
        &mut self,
        stream: u64,
        handles: &[ze_command_list_handle_t],
        correlation: Option<Correlation>,
    ) -> Execution {
        let (mut execution, submit_ns) = (Execution::default(), Nanos::now().0);
        for handle in handles {
            match self.lists.get(handle) {
                Some(list) => {
                    let prologue = make_room(list, self.pending.per_tile, &mut execution);
                    execution.lists.extend(prologue.iter().map(|prologue| prologue.list));
                    let submission = Submission { stream, correlation, submit_ns, prologue };
                    submission.add_ops(list, &mut self.pending, &mut execution);
                }
                None => execution.untimed.push(UNKNOWN_LIST),
            }
            execution.lists.push(*handle);
        }
        if let Some(correlation) = correlation {
            let count = (execution.serials.len() + execution.untimed.len()) as u32;
            Thread::current().write(Record::LaunchCount { correlation, count });
        }
        execution
    }

    pub fn cancel_execution(&mut self, stream: u64, execution: &Execution) {
        execution.serials.iter().rev().for_each(|serial| _ = self.pending.remove(stream, *serial));
        self.pending.undo_moves(&execution.moved.iter().copied().collect());
    }
}

/// Frees every place that the list will write. Stamps that cannot be read yet are left to a prologue.
fn make_room(list: &List, per_tile: bool, execution: &mut Execution) -> Option<Rc<Prologue>> {
    let (mut copies, mut rescues) = (Vec::new(), Vec::new());
    // The list itself saves what is in these, before it writes them.
    let mut saved = FxHashSet::default();
    let mut rescue = |home: &Rc<Cell>, from: &Cell, serial: u64| match Cell::slot(&list.engine.supplies) {
        Some(slot) if list.engine.can_compute || from.as_slot().is_some() => {
            copies.extend(slot.as_slot().map(|to| (from.place, to)));
            rescues.push((home.clone(), serial, slot));
        }
        _ => home.abandon(OVERWRITTEN, |op| op.serial == serial),
    };
    for step in &list.steps {
        match step {
            Step::Op { cell, .. } if saved.insert(Rc::as_ptr(cell)) => {
                cell.collect(per_tile);
                let occupant =
                    cell.waiting.borrow().back().filter(|op| op.refuge.is_none()).map(|op| op.serial);
                match (occupant, cell.place) {
                    (Some(serial), _) => rescue(cell, cell, serial),
                    (None, Place::OwnEvent(event)) if cell.waiting.borrow().is_empty() => {
                        _ = ze!(zeEventHostReset(event))
                    }
                    _ => {}
                }
            }
            Step::Snapshot { event, slot } => {
                saved.insert(Rc::as_ptr(event));
                event.collect(per_tile);
                let is_there =
                    |op: &&Op| op.refuge.as_ref().is_some_and(|refuge| Rc::ptr_eq(&refuge.slot, slot));
                let occupant = event.waiting.borrow().iter().rfind(is_there).map(|op| op.serial);
                occupant.into_iter().for_each(|serial| rescue(event, slot, serial));
            }
            _ => {}
        }
    }
    let prologue = (!copies.is_empty()).then(|| Prologue::new(&list.engine, &copies)).flatten();
    for (home, serial, slot) in rescues {
        if prologue.is_none() {
            home.abandon(OVERWRITTEN, |op| op.serial == serial);
        } else if let Some(op) = home.waiting.borrow_mut().iter_mut().rfind(|op| op.serial == serial) {
            op.move_to(Refuge { slot, is_private: true });
            execution.moved.push(serial);
        } else {
            // The op has been collected since, but the copy is still made.
            slot.spoil();
        }
    }
    prologue
}

struct Submission {
    stream: u64,
    correlation: Option<Correlation>,
    submit_ns: i64,
    prologue: Option<Rc<Prologue>>,
}

impl Submission {
    fn add_ops(self, list: &List, pending: &mut Pending, execution: &mut Execution) {
        for step in &list.steps {
            match step {
                Step::Op { .. } if pending.is_full() => execution.untimed.push(ops::TOO_MANY),
                Step::Op { cell, command, append_ns } => {
                    let times = [*append_ns, self.submit_ns];
                    let mut op = Op::new(*command, &list.engine.device, self.stream, self.correlation, times);
                    op.prologue = self.prologue.clone();
                    execution.serials.push(pending.add(cell, op));
                }
                Step::Untimed(reason) => execution.untimed.push(reason),
                Step::Snapshot { event, slot } => {
                    execution
                        .moved
                        .extend(event.move_occupant(Refuge { slot: slot.clone(), is_private: false }));
                }
                Step::Overwrite(event) => pending.evict(event),
                Step::Bypass(event) => {
                    pending.evict(event);
                    event.is_stale.set(true);
                }
            }
        }
    }
}

/// A graph's ops carry no event that the agent could add.
pub fn count_graph_replay() {
    recorder::count_loss("Level Zero graphs were replayed, and their ops were not timed", 1);
}
