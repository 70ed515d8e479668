//! Goes through the events of a process's tasks in order of time, and writes their spans.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::io;

use lanescope_model::{Holder, ProcessId, SpanKind, TaskNumber, WaitKind, Waker};
use lanescope_spill::Sorter;
use rustc_hash::FxHashMap;

use super::{Await, AwaitPlace, BlockingTurn, LoopEvent, TaskEvent, Tasks, What};
use crate::why::process::gather::HostSpan;
use crate::why::process::places::{Name, Places};
use crate::why::process::tree::{Frame, Kind};

/// The tids of tasks count from here. Linux gives none above 2²².
const FIRST_TID: u32 = 1 << 30;
/// A loop that was blocked has polled its sockets by this long afterwards.
const POLL_DELAY_NS: i64 = 2_000_000;
/// The most tasks that are searched for an `await` of the user's, from a task to its creator.
const MAX_ANCESTORS: usize = 8;

/// The depths of a task's spans, which order those that begin and end together.
const TASK_DEPTH: u32 = 0;
const MARKER_DEPTH: u32 = 1;
const COROUTINE_DEPTH: u32 = u32::MAX - 1;
const WAIT_DEPTH: u32 = u32::MAX;

pub fn run(tasks: Tasks, places: &mut Places, spans: &mut Sorter<HostSpan>) -> io::Result<()> {
    let mut sweep = Sweep {
        process: tasks.process,
        blocking_turns: tasks.blocking_turns,
        loop_events: tasks.loop_events,
        spans,
        has_timelines: tasks.has_request_tasks || tasks.has_request_markers,
        // Middleware may mark a request that the server's task already stands for.
        markers_are_requests: !tasks.has_request_tasks,
        event_loop: places.name("(event loop)"),
        live: FxHashMap::default(),
        ends: BinaryHeap::new(),
        free_tids: Vec::new(),
        next_tid: FIRST_TID,
    };
    tasks.events.drain(|event| sweep.add(event))?;
    sweep.end_tasks_before(i64::MAX)?;
    sweep.add_polls()
}

/// A task that has begun or is being waited for, and has not ended.
struct LiveTask {
    own_tid: u32,
    /// The thread of its event loop, and since when it has been ready or running there.
    on_loop: Option<(u32, i64)>,
    parent: Option<TaskNumber>,
    /// The place of its latest suspension.
    place: Option<AwaitPlace>,
}

struct Sweep<'a> {
    process: ProcessId,
    blocking_turns: BTreeSet<BlockingTurn>,
    loop_events: Sorter<LoopEvent>,
    spans: &'a mut Sorter<HostSpan>,
    has_timelines: bool,
    markers_are_requests: bool,
    /// The name of a task's wait for the thread of its loop.
    event_loop: Name,
    live: FxHashMap<TaskNumber, LiveTask>,
    ends: BinaryHeap<Reverse<(i64, TaskNumber)>>,
    /// Tids are used again, so that the model has no more threads than there were tasks at once.
    free_tids: Vec<u32>,
    next_tid: u32,
}

impl Sweep<'_> {
    fn live(&mut self, task: TaskNumber) -> &mut LiveTask {
        self.live.entry(task).or_insert_with(|| LiveTask {
            own_tid: self.free_tids.pop().unwrap_or_else(|| {
                self.next_tid += 1;
                self.next_tid - 1
            }),
            on_loop: None,
            parent: None,
            place: None,
        })
    }

    fn holder(&self, tid: u32) -> Option<Holder> {
        Some(Holder {
            process: self.process,
            tid,
        })
    }

    /// Adds a span to a task's timeline.
    fn push(&mut self, span: HostSpan) -> io::Result<()> {
        if self.has_timelines && span.start_ns < span.end_ns {
            self.spans.push(span)?;
        }
        Ok(())
    }

    fn add(&mut self, event: TaskEvent) -> io::Result<()> {
        let TaskEvent {
            task,
            tid,
            start_ns,
            end_ns,
            ..
        } = event;
        self.end_tasks_before(start_ns)?;
        let own_tid = self.live(task).own_tid;
        let span = |depth, frame| HostSpan {
            start_ns,
            end_ns,
            tid: own_tid,
            depth,
            frame,
            holder: None,
        };
        match event.what {
            What::Life { function, parent } => {
                let live = self.live(task);
                live.parent = parent;
                live.on_loop = Some((tid, start_ns));
                self.ends.push(Reverse((end_ns, task)));
                self.push(span(TASK_DEPTH, function))
            }
            What::Request(frame) if self.markers_are_requests => {
                self.push(span(MARKER_DEPTH, frame))
            }
            What::Request(_) => Ok(()),
            What::Suspension { awaiting, ready_ns } => self.suspend(event, awaiting, ready_ns),
        }
    }

    fn suspend(&mut self, event: TaskEvent, mut awaiting: Await, ready_ns: i64) -> io::Result<()> {
        let TaskEvent {
            task,
            tid,
            start_ns,
            end_ns,
            ..
        } = event;
        self.leave_loop(task, start_ns)?;
        self.live(task).place = awaiting.place;
        awaiting.place = self.nearest_place(task);
        let has_waited = start_ns < ready_ns;
        self.loop_events.push(LoopEvent::Resumption {
            tid,
            time_ns: end_ns,
            awaiting: has_waited.then_some(awaiting),
        })?;
        let ready_ns = match awaiting.waker {
            None => self.arrival_ns(tid, ready_ns).max(start_ns),
            Some(_) => ready_ns,
        };
        let holder = match awaiting.waker.filter(|_| has_waited) {
            Some(Waker::Task(waker)) => Some(self.live(waker).own_tid),
            Some(Waker::Thread(tid)) => Some(tid),
            Some(Waker::Timer) | None => None,
        };
        let holder = holder.and_then(|tid| self.holder(tid));
        let live = self.live(task);
        live.on_loop = Some((tid, ready_ns));
        let wait = HostSpan {
            start_ns,
            end_ns: ready_ns,
            tid: live.own_tid,
            depth: WAIT_DEPTH,
            frame: awaiting.frame(),
            holder,
        };
        awaiting
            .coroutine_around(wait)
            .into_iter()
            .chain([wait])
            .try_for_each(|span| self.push(span))
    }

    /// Returns the place of a task's `await`. A task that runs only a library's code, as one that
    /// `gather` makes may, takes the place at which its creator waits.
    fn nearest_place(&self, task: TaskNumber) -> Option<AwaitPlace> {
        let ancestors =
            std::iter::successors(self.live.get(&task), |task| self.live.get(&task.parent?));
        ancestors.take(MAX_ANCESTORS).find_map(|task| task.place)
    }

    /// Returns when the data is taken to have come that a loop found at `found_ns`. Data that is
    /// found right after a blocking turn came at some time within it, and the turn gets the blame.
    fn arrival_ns(&self, tid: u32, found_ns: i64) -> i64 {
        let bound = |end_ns| BlockingTurn {
            tid,
            end_ns,
            start_ns: i64::MIN,
        };
        let mut recent = self
            .blocking_turns
            .range(bound(found_ns - POLL_DELAY_NS)..bound(found_ns + 1));
        recent.next_back().map_or(found_ns, |turn| turn.start_ns)
    }

    /// Ends a task's wait for the thread of its loop.
    fn leave_loop(&mut self, task: TaskNumber, end_ns: i64) -> io::Result<()> {
        let live = self.live(task);
        let own_tid = live.own_tid;
        let Some((tid, start_ns)) = live.on_loop.take() else {
            return Ok(());
        };
        self.push(HostSpan {
            start_ns,
            end_ns,
            tid: own_tid,
            depth: WAIT_DEPTH,
            frame: Frame {
                kind: Kind::Wait(WaitKind::Thread),
                ..Frame::named(self.event_loop)
            },
            holder: self.holder(tid),
        })
    }

    fn end_tasks_before(&mut self, time_ns: i64) -> io::Result<()> {
        while let Some(&Reverse((end_ns, task))) = self.ends.peek()
            && end_ns < time_ns
        {
            self.ends.pop();
            self.leave_loop(task, end_ns)?;
            self.free_tids
                .extend(self.live.remove(&task).map(|task| task.own_tid));
        }
        Ok(())
    }

    /// Adds each poll to its thread, as a wait in the `await` of the task that runs next.
    fn add_polls(self) -> io::Result<()> {
        let mut next: Option<(u32, Await)> = None;
        self.loop_events.drain(|event| match event {
            LoopEvent::Resumption { tid, awaiting, .. } => {
                let is_users = |awaiting: &Await| awaiting.place.is_some();
                next = awaiting.filter(is_users).map(|awaiting| (tid, awaiting));
                Ok(())
            }
            LoopEvent::Poll(mut wait) => {
                if let Some((_, awaiting)) = next.filter(|(tid, _)| *tid == wait.tid) {
                    awaiting.explain_poll(&mut wait, self.process);
                    awaiting
                        .coroutine_around(wait)
                        .into_iter()
                        .try_for_each(|span| self.spans.push(span))?;
                }
                self.spans.push(wait)
            }
        })
    }
}

impl Await {
    fn frame(&self) -> Frame {
        Frame {
            kind: Kind::Wait(self.kind),
            line: self.place.map(|place| place.line),
            ..Frame::named(self.awaited)
        }
    }

    /// Returns the span of the user's coroutine that encloses a wait for this `await`.
    fn coroutine_around(&self, wait: HostSpan) -> Option<HostSpan> {
        let AwaitPlace { function, line } = self.place?;
        Some(HostSpan {
            depth: COROUTINE_DEPTH,
            frame: Frame {
                kind: Kind::Span(SpanKind::Python),
                definition: Some(line.without_number()),
                ..Frame::named(function)
            },
            holder: None,
            ..wait
        })
    }

    /// Makes a poll of the loop a wait for this `await`. If a descriptor or another task ends it,
    /// then the poll knows better what kind of wait it is, and for whom.
    fn explain_poll(&self, poll: &mut HostSpan, process: ProcessId) {
        match self.waker {
            Some(Waker::Timer) => {
                poll.frame = self.frame();
                poll.holder = None;
            }
            Some(Waker::Thread(tid)) => {
                poll.frame = self.frame();
                poll.holder = Some(Holder { process, tid });
            }
            Some(Waker::Task(_)) | None => {
                poll.frame = Frame {
                    kind: poll.frame.kind,
                    ..self.frame()
                }
            }
        }
    }
}
