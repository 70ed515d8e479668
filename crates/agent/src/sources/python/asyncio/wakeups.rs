//! Works out when a suspended task became ready, and who made it so.
//!
//! A task waits for a future. If another task completes that, it is the cause. But often a callback
//! of the loop does, on behalf of someone else: `gather` has one that runs when a child has ended,
//! and a worker thread hands its result over in one. Such a callback has its cause among its
//! arguments, as the future that was completed before, or as an object that the thread passed. So
//! each of those objects is remembered with its cause, which the next future inherits.
//!
//! Objects are known only by address, and none is kept alive. A stale entry does no harm, because
//! a cause must be later than the start of the turn that came before the wait.

use lanescope_format::record::python::{Cause, Readiness};
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use super::super::api::Object;
use super::super::layout::TYPE_OFFSET;
use super::super::{Interpreter, field, stack};
use super::{Suspension, module, running_task, tasks};
use crate::core::{clock, guard, os};

/// Up to twice this many objects are remembered. Addresses are soon reused, so only a program with
/// so many futures at once comes near it.
const MAX_REMEMBERED: usize = 100_000;
/// A callback is looked for among this many of the innermost frames.
const MAX_CALLBACK_FRAMES: usize = 4;

/// The last thing that happened to an object.
#[derive(Clone, Copy)]
struct Event {
    /// The address of the object's type, which tells it from most later objects at its address.
    object_type: usize,
    readiness: Readiness,
    /// When the object, a future, was completed. It is `None` if a thread has passed the object to
    /// the loop.
    completed: Option<Ticks>,
}

#[derive(Default)]
pub struct Wakeups {
    /// The events, by the addresses of their objects.
    recent: FxHashMap<usize, Event>,
    /// The table from before the last fresh start.
    older: FxHashMap<usize, Event>,
}

impl Wakeups {
    fn event_at(&self, address: usize) -> Option<Event> {
        let recent = self.recent.get(&address);
        recent.or_else(|| self.older.get(&address)).copied()
    }

    /// # Safety
    /// `object` must be live.
    unsafe fn event_of(&self, object: Object) -> Option<Event> {
        // SAFETY: every object has its type at this offset.
        let object_type: usize = unsafe { field(object, TYPE_OFFSET) };
        self.event_at(object.addr())
            .filter(|event| event.object_type == object_type)
    }

    /// # Safety
    /// `object` must be live.
    unsafe fn note(&mut self, object: Object, readiness: Readiness, completed: Option<Ticks>) {
        if self.recent.len() == MAX_REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
        let event = Event {
            // SAFETY: every object has its type at this offset.
            object_type: unsafe { field(object, TYPE_OFFSET) },
            readiness,
            completed,
        };
        self.recent.insert(object.addr(), event);
    }

    /// Notes that a future or a task has just been completed.
    ///
    /// # Safety
    /// `future` must be live.
    pub unsafe fn note_completion(&mut self, future: Object, readiness: Readiness) {
        // SAFETY: the future is live.
        unsafe { self.note(future, readiness, Some(clock::now())) };
    }

    /// Tells what ended a suspension, as its task goes on.
    pub(super) fn readiness(&self, suspension: Suspension) -> Option<Readiness> {
        let by_loop = |time| Readiness {
            time,
            cause: Cause::Loop,
        };
        let Some(future) = suspension.future else {
            return Some(by_loop(suspension.start));
        };
        let event = self.event_at(future)?;
        let completed = event.completed.filter(|time| *time >= suspension.start)?;
        let is_fresh = event.readiness.time >= suspension.turn_start;
        Some(if is_fresh {
            event.readiness
        } else {
            by_loop(completed)
        })
    }

    /// Finds the cause behind the callback that is running, and has just completed `future`.
    /// `children` are the futures that it gathers.
    ///
    /// # Safety
    /// The caller must hold the GIL, and all the futures must be live.
    unsafe fn cause_of_callback(
        &self,
        interpreter: &Interpreter,
        future: Object,
        children: Vec<Object>,
    ) -> Option<Readiness> {
        // SAFETY: the future is live, the frames keep their arguments alive, and the caller holds
        // the GIL.
        unsafe {
            let passed = self
                .event_of(future)
                .filter(|event| event.completed.is_none());
            let frames = stack::own_frames(interpreter).take(MAX_CALLBACK_FRAMES);
            let arguments = frames.flat_map(|frame| frame.arguments(interpreter));
            let others = arguments.filter(|argument| *argument != future);
            let events = others
                .chain(children)
                .filter_map(|argument| self.event_of(argument));
            let causes = events.chain(passed).map(|event| event.readiness);
            causes.max_by_key(|readiness| readiness.time)
        }
    }
}

/// Notes that the calling thread has just given a future its result, or has cancelled it.
///
/// # Safety
/// The caller must hold the GIL, and `future` must be live.
pub unsafe fn on_completion(interpreter: &Interpreter, future: Object) {
    // SAFETY: the caller holds the GIL, and the future is live.
    let children = unsafe { children_of(interpreter, future) }.unwrap_or_default();
    let wakeups = &mut tasks().wakeups;
    let now = |cause| Readiness {
        time: clock::now(),
        cause,
    };
    // SAFETY: the caller holds the GIL, and the future is live.
    unsafe {
        let readiness = match running_task() {
            Some(task) => now(Cause::Task(task)),
            None => wakeups
                .cause_of_callback(interpreter, future, children)
                .unwrap_or_else(|| now(Cause::Loop)),
        };
        wakeups.note_completion(future, readiness);
    }
}

/// Returns borrowed references to the futures that a `gather` waits for, if `future` is its result.
/// Its callback has overwritten its own argument by the time that it sets the result.
///
/// # Safety
/// The caller must hold the GIL, and `future` must be live.
unsafe fn children_of(interpreter: &Interpreter, future: Object) -> Option<Vec<Object>> {
    let Interpreter { api, layout, .. } = interpreter;
    // SAFETY: the caller holds the GIL. The future keeps its list alive, and that its items.
    unsafe {
        (interpreter.type_name(future) == b"_GatheringFuture").then_some(())?;
        api.with_attribute(future, c"_children", |list| {
            let item = |index| (api.list_item)(list, index);
            api.has_type(list, api.list_type)
                .then(|| (0..field(list, layout.object.len)).map(item).collect())
        })?
    }
}

/// Whether the function is the `call_soon_threadsafe` of asyncio's own loop.
pub fn is_threadsafe_scheduler(file: &[u8], name: &[u8]) -> bool {
    name == b"BaseEventLoop.call_soon_threadsafe" && file.ends_with(b"asyncio/base_events.py")
}

/// Handles the entry to the function that [`is_threadsafe_scheduler`].
///
/// # Safety
/// The caller must hold the GIL, and that function's frame must be the innermost.
pub unsafe fn on_threadsafe_scheduler(interpreter: &Interpreter) {
    // SAFETY: the frame keeps its arguments alive, and the caller holds the GIL.
    guard::run(None, || unsafe {
        let mut arguments = stack::own_frames(interpreter)
            .next()?
            .arguments(interpreter);
        on_hand_over(interpreter, arguments.next()?, arguments)
    });
}

/// Notes that the calling thread asks `event_loop` to run a callback, which is the first of
/// `arguments`. The object that the callback is bound to is remembered, and so is each future among
/// the other arguments.
///
/// # Safety
/// The caller must hold the GIL, and all the objects must be live.
pub unsafe fn on_hand_over(
    interpreter: &Interpreter,
    event_loop: Object,
    mut arguments: impl Iterator<Item = Object>,
) -> Option<()> {
    let Interpreter { api, layout, .. } = interpreter;
    let future_type = module::future_type()?;
    let callback = arguments.next()?;
    let readiness = Readiness {
        time: clock::now(),
        cause: running_task().map_or_else(|| Cause::Thread(os::tid()), Cause::Task),
    };
    // SAFETY: the caller holds the GIL, the objects are live, and each type is checked.
    unsafe {
        let bound_to: Option<Object> = if api.has_type(callback, api.method_type) {
            Some(field(callback, layout.object.method_self))
        } else {
            api.is_instance(callback, api.built_in_type)
                .then(|| field(callback, layout.object.built_in_self))
        };
        // The loop is an argument of the frames beneath every callback.
        let bound_to = bound_to.filter(|object| !object.is_null() && *object != event_loop);
        let futures = arguments.filter(|argument| api.is_instance(*argument, future_type));
        let wakeups = &mut tasks().wakeups;
        for object in futures.chain(bound_to) {
            wakeups.note(object, readiness, None);
        }
    }
    Some(())
}
