//! Turns the turns of asyncio tasks into the rows of `tasks` and `suspensions`.

use lanescope_format::record::python::{Cause, Readiness, Turn};
use lanescope_model::{Batch, SiteRef, Suspension, Task, TaskNumber, Waker};
use rustc_hash::FxHashMap;

use super::calls::ThreadState;
use super::clock::Clock;
use super::definitions::Definitions;

/// Past this many unfinished tasks, the older half of them is ended.
const MAX_OPEN: usize = 500_000;
/// Turns nest deeper than this only in a damaged run.
const MAX_NESTED_TURNS: usize = 1000;
/// uvloop counts whole milliseconds, so its timers may fire this much before their time.
const TIMER_SLACK_NS: i64 = 2_000_000;

/// A task that has not finished. The `end_ns` of its row is when it was last seen.
struct OpenTask {
    row: Task,
    suspension: Option<Suspension>,
    /// When the timer that ends the suspension is due.
    deadline_ns: Option<i64>,
}

#[derive(Default)]
pub struct Tasks {
    open: FxHashMap<TaskNumber, OpenTask>,
    /// Counts the tasks that were ended early for lack of room.
    pub ended_early: u64,
}

impl Tasks {
    /// Reads the start or the end of a turn, at the thread's present time.
    pub fn add(
        &mut self,
        turn: Turn,
        thread: &mut ThreadState,
        clock: &mut Clock,
        definitions: &Definitions,
        batch: &mut Batch,
    ) -> Option<()> {
        let ThreadState { tid, now_ns, .. } = *thread;
        let suspension = |task| Suspension {
            task,
            tid,
            start_ns: now_ns,
            end_ns: now_ns,
            location: SiteRef::UNKNOWN,
            awaited: SiteRef::UNKNOWN,
            ready_ns: None,
            waker: None,
            unfinished: false,
        };
        match turn {
            Turn::First {
                task,
                function,
                parent,
                created,
            } => {
                let created_ns = created.map(|ticks| clock.nanos(ticks).min(now_ns));
                let row = &mut self.begin_turn(task, thread, batch).row;
                row.function = definitions.location(function);
                row.parent = parent;
                row.start_ns = created_ns.unwrap_or(now_ns);
                batch
                    .suspensions
                    .extend(created_ns.map(|start_ns| Suspension {
                        start_ns,
                        ready_ns: Some(start_ns),
                        ..suspension(task)
                    }));
            }
            Turn::Resumed { task, ready } => {
                let open = self.begin_turn(task, thread, batch);
                let mut ended = open.suspension.take()?;
                ended.end_ns = now_ns.max(ended.start_ns);
                if let Some(Readiness { time, cause }) = ready {
                    set_readiness(&mut ended, clock.nanos(time), cause, open.deadline_ns);
                }
                batch.suspensions.push(ended);
            }
            Turn::Suspended(place) => {
                let open = self.end_turn(thread)?;
                open.suspension = Some(Suspension {
                    location: definitions.location(place.location),
                    awaited: definitions.location(place.awaited),
                    ..suspension(open.row.task)
                });
                open.deadline_ns = place
                    .delay_ns
                    .map(|delay_ns| now_ns.saturating_add_unsigned(delay_ns));
            }
            Turn::Interrupted => _ = self.end_turn(thread),
            Turn::Finished => {
                let row = self.end_turn(thread)?.row;
                self.open.remove(&row.task);
                batch.tasks.push(Task {
                    unfinished: false,
                    ..row
                });
            }
        }
        Some(())
    }

    fn begin_turn(
        &mut self,
        task: TaskNumber,
        thread: &mut ThreadState,
        batch: &mut Batch,
    ) -> &mut OpenTask {
        let ThreadState { tid, now_ns, .. } = *thread;
        if thread.turns.len() == MAX_NESTED_TURNS {
            thread.turns.clear();
        }
        thread.turns.push(task);
        if self.open.len() == MAX_OPEN {
            self.ended_early += MAX_OPEN as u64 / 2;
            self.end_oldest(MAX_OPEN / 2, now_ns, batch);
        }
        let open = self.open.entry(task).or_insert(OpenTask {
            row: Task {
                task,
                tid,
                function: SiteRef::UNKNOWN,
                parent: None,
                start_ns: now_ns,
                end_ns: now_ns,
                unfinished: true,
            },
            suspension: None,
            deadline_ns: None,
        });
        open.row.end_ns = open.row.end_ns.max(now_ns);
        open
    }

    fn end_turn(&mut self, thread: &mut ThreadState) -> Option<&mut OpenTask> {
        let open = self.open.get_mut(&thread.turns.pop()?)?;
        open.row.end_ns = open.row.end_ns.max(thread.now_ns);
        Some(open)
    }

    /// Notes that the tasks which were running on a thread did so until its end.
    pub fn end_thread(&mut self, thread: &mut ThreadState, end_ns: i64) {
        for task in thread.turns.drain(..) {
            if let Some(open) = self.open.get_mut(&task) {
                open.row.end_ns = open.row.end_ns.max(end_ns);
            }
        }
    }

    /// Adds the rows of the tasks that were not seen to finish.
    pub fn finish(&mut self, end_ns: i64, batch: &mut Batch) {
        self.end_oldest(self.open.len(), end_ns, batch);
    }

    fn end_oldest(&mut self, count: usize, end_ns: i64, batch: &mut Batch) {
        let mut numbers: Vec<_> = self.open.keys().copied().collect();
        numbers.sort_unstable();
        for mut open in numbers[..count]
            .iter()
            .filter_map(|task| self.open.remove(task))
        {
            if let Some(suspension) = open.suspension {
                open.row.end_ns = open.row.end_ns.max(end_ns);
                batch.suspensions.push(Suspension {
                    end_ns: open.row.end_ns,
                    unfinished: true,
                    ..suspension
                });
            }
            batch.tasks.push(open.row);
        }
    }
}

/// Fills in when a suspension's task became ready. A loop looks at its timers only when it is free,
/// so a sleep was over at its deadline, however late its future was completed.
fn set_readiness(
    suspension: &mut Suspension,
    time_ns: i64,
    cause: Cause,
    deadline_ns: Option<i64>,
) {
    let passed_ns = deadline_ns.filter(|deadline_ns| *deadline_ns <= time_ns + TIMER_SLACK_NS);
    let (ready_ns, waker) = match (cause, passed_ns) {
        (Cause::Task(task), _) => (time_ns, Some(Waker::Task(task))),
        (_, Some(deadline_ns)) => (time_ns.min(deadline_ns), Some(Waker::Timer)),
        (Cause::Thread(tid), None) => (time_ns, Some(Waker::Thread(tid))),
        (Cause::Loop, None) => (time_ns, None),
    };
    suspension.ready_ns = Some(ready_ns.clamp(suspension.start_ns, suspension.end_ns));
    suspension.waker = waker;
}
