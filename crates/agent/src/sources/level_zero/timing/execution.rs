//! Turns the steps of regular lists into ops, each time that the lists are run.

use std::rc::Rc;

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Correlation, Record};
use lanescope_format::time::Nanos;
use lanescope_level_zero::*;
use rustc_hash::FxHashSet;

use super::Tracker;
use super::cell::{OVERWRITTEN, Place, StampCell};
use super::list::{List, Step, UNKNOWN_LIST};
use super::op::{Op, StampSource};
use super::pending::Pending;
use super::prologue::Prologue;
use super::resources::Slot;
use crate::core::recorder::{self, Thread};
use crate::sources::level_zero::driver::ze;
use crate::sources::shared::api::ops;

/// What was done for one submission, kept so that it can be undone if that fails. It holds no `Rc`,
/// since it leaves the lock.
#[derive(Default)]
pub struct Execution {
    /// The program's lists, with any prologues among them.
    pub lists: Vec<ze_command_list_handle_t>,
    /// The serials of the ops that were added.
    serials: Vec<u64>,
    /// The serials of ops from earlier submissions that were told to look elsewhere.
    moved: Vec<u64>,
    /// The reason for each op that will not be timed.
    untimed: Vec<&'static str>,
    /// The slots that show when the prologues have run.
    prologues: Vec<Slot>,
}

impl Execution {
    /// Counts the ops that are not timed, once the submission has gone through.
    pub fn count_untimed(&self, correlation: Option<Correlation>) {
        self.untimed
            .iter()
            .for_each(|reason| ops::lose(correlation, reason));
    }
}

impl Tracker {
    /// Notes the ops of lists that are about to be submitted, and makes room for their stamps.
    pub fn plan_execution(
        &mut self,
        stream: u64,
        handles: &[ze_command_list_handle_t],
        correlation: Option<Correlation>,
    ) -> Execution {
        let mut execution = Execution::default();
        let submit_ns = Nanos::now().0;
        let submission = Submission {
            stream,
            correlation,
            submit_ns,
        };
        for handle in handles {
            match self.lists.get(handle) {
                Some(list) => {
                    let prologue = make_room(list, self.pending.per_tile, &mut execution);
                    execution
                        .lists
                        .extend(prologue.iter().map(|prologue| prologue.list));
                    execution
                        .prologues
                        .extend(prologue.iter().map(|prologue| prologue.marker()));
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

    /// Undoes the plan of a submission that failed.
    pub fn cancel_execution(&mut self, stream: u64, execution: &Execution) {
        execution
            .serials
            .iter()
            .rev()
            .for_each(|serial| _ = self.pending.remove(stream, *serial));
        self.pending
            .undo_moves(&execution.moved.iter().copied().collect());
        execution
            .prologues
            .iter()
            .for_each(|marker| marker.write([0; 2]));
    }
}

/// Frees every place that the list will write. Stamps that cannot be read yet are left to a
/// prologue.
fn make_room(list: &List, per_tile: bool, execution: &mut Execution) -> Option<Rc<Prologue>> {
    // These are the ops that are in the way, each with its cell and the place where it looks.
    let mut in_the_way = Vec::new();
    // The list itself saves what is in these, before it writes them.
    let mut saved = FxHashSet::default();
    for step in &list.steps {
        match step {
            Step::Op { cell, .. } if saved.insert(Rc::as_ptr(cell)) => {
                cell.collect(per_tile);
                match (cell.waiting.borrow().back(), cell.place) {
                    (Some(op), place) if op.is_in_own_cell() => {
                        in_the_way.push((cell, op.serial, place))
                    }
                    (None, Place::OwnEvent(event)) if !cell.is_stale.get() => {
                        _ = ze!(zeEventHostReset(event))
                    }
                    _ => {}
                }
            }
            Step::Snapshot { event, slot } => {
                if saved.insert(Rc::as_ptr(event)) {
                    event.collect(per_tile);
                }
                let is_there = |op: &&Op| {
                    op.source
                        .copied_to
                        .as_ref()
                        .is_some_and(|copied_to| Rc::ptr_eq(copied_to, slot))
                };
                in_the_way.extend(
                    event
                        .waiting
                        .borrow()
                        .iter()
                        .rfind(is_there)
                        .map(|op| (event, op.serial, slot.place)),
                );
            }
            _ => {}
        }
    }
    in_the_way.sort_by_key(|(.., place)| place.as_event().is_none());
    let places: Vec<_> = in_the_way.iter().map(|(.., place)| *place).collect();
    let prologue = (!places.is_empty())
        .then(|| Prologue::new(&list.engine, &places))
        .flatten();
    for (index, (cell, serial, _)) in in_the_way.into_iter().enumerate() {
        let Some(prologue) = &prologue else {
            cell.abandon(OVERWRITTEN, |op| op.serial == serial);
            continue;
        };
        if let Some(op) = cell
            .waiting
            .borrow_mut()
            .iter_mut()
            .rfind(|op| op.serial == serial)
        {
            op.move_to(StampSource::private(StampCell::in_prologue(
                prologue, index,
            )));
            execution.moved.push(serial);
        }
    }
    prologue
}

struct Submission {
    stream: u64,
    correlation: Option<Correlation>,
    submit_ns: i64,
}

impl Submission {
    /// Plays the list's steps, as the device is about to.
    fn add_ops(&self, list: &List, pending: &mut Pending, execution: &mut Execution) {
        for step in &list.steps {
            match step {
                Step::Op { cell, .. } if pending.is_full() => {
                    cell.is_stale.set(true);
                    execution.untimed.push(ops::TOO_MANY);
                }
                Step::Op {
                    cell,
                    command,
                    append_ns,
                } => {
                    let times = [*append_ns, self.submit_ns];
                    let op = Op::new(
                        *command,
                        &list.engine.device,
                        self.stream,
                        self.correlation,
                        times,
                    );
                    execution.serials.push(pending.add(cell, op));
                }
                Step::Untimed(reason) => execution.untimed.push(reason),
                Step::Snapshot { event, slot } if event.is_occupied() => {
                    let copied_to = Some(slot.clone());
                    let is_doubtful = slot.is_stale.take();
                    execution.moved.extend(event.move_occupant(StampSource {
                        copied_to,
                        is_private: false,
                        is_doubtful,
                    }));
                }
                // The slot may get stamps that are not the event's latest claimed ones.
                Step::Snapshot { event, slot } => slot
                    .is_stale
                    .update(|is_stale| is_stale || event.is_stale.get()),
                Step::Overwrite(event) => pending.evict(event),
                Step::Bypass(event) => {
                    pending.evict(event);
                    event.is_stale.set(true);
                }
            }
        }
    }
}

/// Counts a graph's replay as a loss, since its ops carry no event that the agent could add.
pub fn count_graph_replay() {
    recorder::count_loss(
        LossCode::DeviceOpsMissing,
        "Level Zero graphs were replayed, and their ops were not timed",
        u64::from(!recorder::is_paused()),
    );
}
