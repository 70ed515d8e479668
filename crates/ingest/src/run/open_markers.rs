//! One thread's open markers, and how they nest.
//!
//! Tasks take turns on a thread, so a marker that lies within another in time need not be a part of
//! it. Each task has a stack of its own. A marker's recursion and self time involve only that
//! stack, and those of the tasks that were running around it when it began. Its depth is a matter
//! of time alone.
//!
//! Nothing is recorded when a coroutine or a generator is suspended. That shows only when the
//! thread next begins a region or sets a parameter, and the task is not among those that are
//! running. The task's open markers are then detached, since other work lies within them. The
//! exception is a generator that has yielded to a loop: a region around its `yield` is meant to
//! enclose the loop's body, so it counts as still running.
//!
//! Native code has no tasks that the agent can see. But recursion never ends an outer region before
//! an inner one, so once a site's regions have done that, they are known to be concurrent.

use std::collections::VecDeque;

use lanescope_format::record::{MarkerId, RunningTasks, StreamId, TaskId, TaskKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::Open;
use lanescope_model::SiteRef;

/// This stands in the id of a range that only its own thread can end.
pub const NO_STREAM: StreamId = StreamId(0);

/// Up to this many markers of a stack are searched for a site. The rest are counted by site
/// instead.
const SEARCHED: usize = 32;
const MAX_CONCURRENT_SITES: usize = 10_000;

#[derive(Clone, Copy)]
struct Entry {
    id: MarkerId,
    marker: Open,
    is_counted: bool,
}

/// The markers are in order of their starts and of their serials. They may end in any order.
#[derive(Clone, Default)]
struct Stack {
    entries: VecDeque<Entry>,
    counts: FxHashMap<SiteRef, u32>,
}

impl Stack {
    fn push(&mut self, id: MarkerId, marker: Open) {
        let is_counted = self.entries.len() >= SEARCHED;
        if is_counted {
            *self.counts.entry(marker.site).or_default() += 1;
        }
        self.entries.push_back(Entry {
            id,
            marker,
            is_counted,
        });
    }

    fn position(&self, id: MarkerId) -> Option<usize> {
        let oldest = self.entries.front()?.id.serial;
        let age = |id: MarkerId| id.serial.wrapping_sub(oldest);
        let index = self
            .entries
            .partition_point(|entry| age(entry.id) < age(id));
        (self.entries.get(index)?.id == id).then_some(index)
    }

    fn remove(&mut self, index: usize) -> Option<Entry> {
        let entry = self.entries.remove(index)?;
        if entry.is_counted
            && let Some(count @ 2..) = self.counts.remove(&entry.marker.site)
        {
            self.counts.insert(entry.marker.site, count - 1);
        }
        Some(entry)
    }

    fn count_before(&self, time_ns: i64) -> usize {
        self.entries
            .partition_point(|entry| entry.marker.start_ns < time_ns)
    }

    fn last_start_ns(&self) -> Option<i64> {
        self.entries.back().map(|entry| entry.marker.start_ns)
    }

    /// Counts the markers of the same site on either side of one that is not in the stack. Only the
    /// shorter side is searched, so a long stack is cheap to end from either end.
    fn namesakes(&self, marker: &Open) -> Namesakes {
        let is_namesake = |entry: &&Entry| entry.marker.site == marker.site;
        let uncounted = self
            .entries
            .iter()
            .take(SEARCHED)
            .filter(is_namesake)
            .filter(|entry| !entry.is_counted);
        let all = uncounted.count()
            + self
                .counts
                .get(&marker.site)
                .map_or(0, |count| *count as usize);
        if all == 0 {
            return Namesakes { outer: 0, inner: 0 };
        }
        let place = self.count_before(marker.start_ns);
        let outer = if place <= self.entries.len() / 2 {
            self.entries.range(..place).filter(is_namesake).count()
        } else {
            all - self.entries.range(place..).filter(is_namesake).count()
        };
        Namesakes {
            outer,
            inner: all - outer,
        }
    }
}

/// How many open markers of a site began before and after some other.
struct Namesakes {
    outer: usize,
    inner: usize,
}

/// A task that has open markers.
#[derive(Clone, Default)]
struct Task {
    stack: Stack,
    /// The tasks that were running around it when it last began a marker.
    outer: Vec<TaskId>,
    last_running_ns: Option<i64>,
    last_suspended_ns: Option<i64>,
}

impl Task {
    fn was_suspended_since(&self, time_ns: i64) -> bool {
        self.last_suspended_ns > Some(time_ns)
    }
}

/// A marker that has just ended, and its place among the others.
pub struct Ended {
    pub id: MarkerId,
    pub marker: Open,
    /// How many open markers began before it. `None` if its greenlet was suspended, and so it has
    /// no depth.
    pub depth: Option<usize>,
    pub is_recursive: bool,
    pub was_suspended: bool,
}

#[derive(Clone, Default)]
pub struct OpenMarkers {
    /// The markers of [`TaskId::THREAD`], which are all that most programs have.
    own: Stack,
    last_serial: u32,
    tasks: FxHashMap<TaskId, Task>,
    task_by_serial: FxHashMap<u32, TaskId>,
    /// The starts of the tasks' markers, in order, less those whose greenlet has been suspended.
    task_starts_ns: VecDeque<i64>,
    /// As last heard, innermost first. It begins with any generators that have yielded to
    /// `current`.
    running: Vec<TaskId>,
    /// The innermost task that is really on the stack.
    current: TaskId,
    /// The sites whose markers have ended out of turn.
    concurrent: FxHashSet<SiteRef>,
}

impl OpenMarkers {
    pub fn len(&self) -> usize {
        self.own.entries.len() + self.task_by_serial.len()
    }

    /// The sites that must keep their meaning: those of open markers, and those known to be
    /// concurrent.
    pub fn sites_in_use(&self) -> impl Iterator<Item = SiteRef> {
        let stacks = self
            .tasks
            .values()
            .map(|task| &task.stack)
            .chain([&self.own]);
        let open = stacks
            .flat_map(|stack| &stack.entries)
            .map(|entry| entry.marker.site);
        open.chain(self.concurrent.iter().copied())
    }

    /// How many markers enclose a span that begins now.
    pub fn depth(&self) -> usize {
        self.own.entries.len() + self.task_starts_ns.len()
    }

    /// Returns how many markers enclose a span that began at `start_ns` and ends now.
    pub fn depth_at(&self, start_ns: i64) -> usize {
        self.own.count_before(start_ns)
            + self
                .task_starts_ns
                .partition_point(|other_ns| *other_ns < start_ns)
    }

    /// The start of the latest marker that counts in [`Self::depth`].
    pub fn last_start_ns(&self) -> Option<i64> {
        self.own
            .last_start_ns()
            .max(self.task_starts_ns.back().copied())
    }

    fn stack_of(&self, task: TaskId) -> Option<&Stack> {
        if task == TaskId::THREAD {
            Some(&self.own)
        } else {
            self.tasks.get(&task).map(|task| &task.stack)
        }
    }

    fn stack_of_mut(&mut self, task: TaskId) -> Option<&mut Stack> {
        match task {
            TaskId::THREAD => Some(&mut self.own),
            _ => self.tasks.get_mut(&task).map(|task| &mut task.stack),
        }
    }

    /// The start of the innermost marker of the innermost running task.
    pub fn innermost_of_task_ns(&self) -> Option<i64> {
        self.stack_of(self.current)?.last_start_ns()
    }

    /// The start of the innermost marker of the thread and all its running tasks.
    pub fn innermost_running_ns(&self) -> Option<i64> {
        let of_tasks = self
            .running
            .iter()
            .filter_map(|task| self.stack_of(*task)?.last_start_ns());
        of_tasks.max().max(self.own.last_start_ns())
    }

    /// Notes which tasks are running, and so that all the others are suspended.
    pub fn set_running(&mut self, running: RunningTasks, now_ns: i64) {
        self.current = running.innermost();
        if self.has_only_yielded_to(running) {
            return;
        }
        for id in running.innermost_first() {
            self.tasks
                .get_mut(&id)
                .into_iter()
                .for_each(|task| task.last_running_ns = Some(now_ns));
        }
        let has_switched = self
            .running
            .last()
            .is_some_and(|greenlet| *greenlet != running.greenlet);
        for id in self.running.drain(..) {
            let is_suspended = |task: &&mut Task| task.last_running_ns != Some(now_ns);
            let Some(task) = self.tasks.get_mut(&id).filter(is_suspended) else {
                continue;
            };
            task.last_suspended_ns = Some(now_ns);
            if has_switched {
                // Those further out have left the depth at an earlier switch.
                let mut innermost_first = task.stack.entries.iter().rev();
                innermost_first.all(|entry| take(&mut self.task_starts_ns, entry.marker.start_ns));
            }
        }
        self.running.extend(running.innermost_first());
    }

    /// Whether `running` is what was last heard, less any generators at its inner end.
    fn has_only_yielded_to(&self, running: RunningTasks) -> bool {
        let has_yielded =
            |task: &TaskId| task.is(TaskKind::Generator) && *task != running.innermost();
        self.running
            .iter()
            .copied()
            .skip_while(has_yielded)
            .eq(running.innermost_first())
    }

    /// `running` is `None` where the agent did not look, and the marker is then the thread's own.
    pub fn begin(&mut self, id: MarkerId, marker: Open, running: Option<RunningTasks>) {
        self.last_serial = id.serial;
        running.inspect(|running| self.set_running(*running, marker.start_ns));
        let owner = running.map_or(TaskId::THREAD, RunningTasks::innermost);
        if owner == TaskId::THREAD {
            return self.own.push(id, marker);
        }
        let task = self.tasks.entry(owner).or_default();
        task.stack.push(id, marker);
        task.outer.clear();
        task.outer
            .extend(self.running.iter().filter(|other| **other != owner));
        self.task_by_serial.insert(id.serial, owner);
        self.task_starts_ns.push_back(marker.start_ns);
    }

    /// A range that has no id. It shares the serial before it, which keeps the markers in order.
    pub fn begin_range(&mut self, range: Open) {
        self.own.push(
            MarkerId {
                stream: NO_STREAM,
                serial: self.last_serial,
            },
            range,
        );
    }

    /// `recorded_ns` gives a marker's length, which is taken from the self time of the marker
    /// around it.
    pub fn end(&mut self, id: MarkerId, recorded_ns: impl Fn(&Open) -> i64) -> Option<Ended> {
        let owner = self
            .task_by_serial
            .remove(&id.serial)
            .unwrap_or(TaskId::THREAD);
        self.end_at(owner, self.stack_of(owner)?.position(id)?, recorded_ns)
    }

    pub fn end_range(
        &mut self,
        site: SiteRef,
        recorded_ns: impl Fn(&Open) -> i64,
    ) -> Option<Ended> {
        let index = self
            .own
            .entries
            .iter()
            .rposition(|entry| entry.id.stream == NO_STREAM)?;
        (self.own.entries[index].marker.site == site)
            .then(|| self.end_at(TaskId::THREAD, index, recorded_ns))?
    }

    /// Ends them all, innermost first.
    pub fn end_all(mut self, recorded_ns: impl Fn(&Open) -> i64) -> Vec<Ended> {
        let stacks = self
            .tasks
            .iter()
            .map(|(id, task)| (*id, &task.stack))
            .chain([(TaskId::THREAD, &self.own)]);
        let mut owners: Vec<_> = stacks
            .flat_map(|(owner, stack)| {
                stack
                    .entries
                    .iter()
                    .map(move |entry| (entry.marker.start_ns, owner))
            })
            .collect();
        owners.sort_by_key(|(start_ns, _)| std::cmp::Reverse(*start_ns));
        let end_last_of = |(_, owner)| {
            let index = self.stack_of(owner)?.entries.len().checked_sub(1)?;
            self.end_at(owner, index, &recorded_ns)
        };
        owners.into_iter().filter_map(end_last_of).collect()
    }

    fn end_at(
        &mut self,
        owner: TaskId,
        index: usize,
        recorded_ns: impl Fn(&Open) -> i64,
    ) -> Option<Ended> {
        let Entry { id, marker, .. } = self.stack_of_mut(owner)?.remove(index)?;
        let namesakes = self.stack_of(owner)?.namesakes(&marker);
        if namesakes.inner > 0 {
            // Each site is learnt again at its next crossing, so the set can start afresh.
            if self.concurrent.len() == MAX_CONCURRENT_SITES {
                self.concurrent.clear();
            }
            self.concurrent.insert(marker.site);
        }
        let is_concurrent = self.concurrent.contains(&marker.site);
        let task = self.tasks.get(&owner);
        let was_suspended = task.is_some_and(|task| task.was_suspended_since(marker.start_ns));
        // An eager task begins on the stack of the task that makes it, but is no part of that one.
        let outer = task
            .filter(|_| !owner.is(TaskKind::Coroutine))
            .map_or(&[][..], |task| &task.outer);
        let mut outer_stacks = outer.iter().filter_map(|task| self.stack_of(*task));
        let is_recursive = !is_concurrent
            && (namesakes.outer > 0
                || outer_stacks.any(|stack| stack.namesakes(&marker).outer > 0));
        if let Some((task, index)) = self.parent(owner, marker.start_ns, was_suspended) {
            let parent = &mut self.stack_of_mut(task)?.entries[index].marker;
            if !is_concurrent || parent.site != marker.site {
                parent.inner_ns = parent.inner_ns.saturating_add(recorded_ns(&marker));
            }
        }
        let has_depth = owner == TaskId::THREAD || take(&mut self.task_starts_ns, marker.start_ns);
        if self
            .tasks
            .get(&owner)
            .is_some_and(|task| task.stack.entries.is_empty())
        {
            self.tasks.remove(&owner);
        }
        let depth = has_depth.then(|| self.depth_at(marker.start_ns));
        Some(Ended {
            id,
            marker,
            depth,
            is_recursive,
            was_suspended,
        })
    }

    /// The task and the index of the open marker whose self time excludes that of a marker of
    /// `owner`'s.
    fn parent(&self, owner: TaskId, start_ns: i64, was_suspended: bool) -> Option<(TaskId, usize)> {
        let task = self.tasks.get(&owner);
        // A marker from native code is the thread's own, even within a task's region.
        let around = task.map_or(&self.running, |task| &task.outer);
        let has_left_its_maker = was_suspended && owner.is(TaskKind::Coroutine);
        let around = if has_left_its_maker { &[][..] } else { around };
        let candidates = [owner]
            .into_iter()
            .chain(around.iter().copied())
            .filter_map(|id| {
                let stack = self.stack_of(id)?;
                let index = stack.count_before(start_ns).checked_sub(1)?;
                let other_start_ns = stack.entries[index].marker.start_ns;
                let is_detached = self
                    .tasks
                    .get(&id)
                    .is_some_and(|other| other.was_suspended_since(other_start_ns));
                // A marker that was suspended overlaps the other children of one that was not.
                let encloses = if task.is_some() {
                    is_detached || !was_suspended
                } else {
                    !is_detached
                };
                encloses.then_some((other_start_ns, id, index))
            });
        candidates
            .max_by_key(|(start_ns, ..)| *start_ns)
            .map(|(_, task, index)| (task, index))
    }

    /// Visits each stack's markers, innermost first.
    pub fn for_each_stack(&mut self, mut visit: impl FnMut(&mut dyn Iterator<Item = &mut Open>)) {
        for stack in self
            .tasks
            .values_mut()
            .map(|task| &mut task.stack)
            .chain([&mut self.own])
        {
            visit(
                &mut stack
                    .entries
                    .iter_mut()
                    .rev()
                    .map(|entry| &mut entry.marker),
            );
        }
    }
}

/// Removes a time from a sorted list, and returns whether it was there.
fn take(times_ns: &mut VecDeque<i64>, time_ns: i64) -> bool {
    times_ns
        .binary_search(&time_ns)
        .is_ok_and(|index| times_ns.remove(index).is_some())
}
