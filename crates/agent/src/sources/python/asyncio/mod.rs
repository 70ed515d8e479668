//! Follows asyncio's tasks: when each runs, at which `await` it is suspended, and who ends the wait.
//!
//! A *turn* is a stretch in which a task runs. It begins when the event loop enters a coroutine, and
//! ends when that coroutine yields or returns. The hook for calls sees both, so this works alike
//! for asyncio's own loop and for uvloop, and costs nothing in a program with no coroutines.

mod module;
mod wakeups;

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard};

use lanescope_format::record::Record;
use lanescope_format::record::python::{Await, Cause, Readiness, TaskNumber, Turn};
use lanescope_format::time::Ticks;
use lanescope_knowledge::ownership::Owner;
use rustc_hash::FxHashMap;

use self::wakeups::Wakeups;
pub use self::wakeups::{is_threadsafe_scheduler, on_threadsafe_scheduler};
use super::api::Object;
use super::layout::{CO_ASYNC_GENERATOR, CO_GENERATOR};
use super::stack::{self, CAN_AWAIT, OwnFrame};
use super::{Interpreter, field, lines};
use crate::core::recorder::{self, PerProcess, Thread};
use crate::core::{clock, guard};

/// All that is known of the process's tasks.
#[derive(Default)]
struct Tasks {
    /// The tasks that have not finished, by the addresses of their objects. One that is destroyed
    /// unfinished stays until another takes its address.
    by_address: FxHashMap<usize, Task>,
    /// The number that was given out last.
    last_number: u32,
    wakeups: Wakeups,
}

#[derive(Clone, Copy, Default)]
struct Task {
    /// It is `None` until a turn of the task has been recorded.
    number: Option<TaskNumber>,
    created: Option<Ticks>,
    parent: Option<TaskNumber>,
    /// The address of the frame of its outermost coroutine, from its first turn on.
    root_frame: usize,
    /// Its present suspension, if the run has that.
    suspension: Option<Suspension>,
}

#[derive(Clone, Copy)]
struct Suspension {
    /// The start of the turn that ended with it.
    turn_start: Ticks,
    start: Ticks,
    /// The address of the future that the task awaits. It is `None` if the task only gave way.
    future: Option<usize>,
}

/// A turn that is under way on this thread.
#[derive(Clone, Copy)]
struct OpenTurn {
    /// The address of the task's object. It is `None` for a coroutine that no asyncio task drives.
    task: Option<usize>,
    /// The task's number, if the run has the start of this turn.
    number: Option<TaskNumber>,
    /// The address of the `contextvars.Context` that was current at the start. Each task enters its
    /// own, so a coroutine that is entered in this one belongs to this turn.
    context: usize,
    /// The frame whose exit ends the turn.
    frame: OwnFrame,
    /// The address of the frame of the task's outermost coroutine.
    root_frame: usize,
    start: Ticks,
    /// The address of the last value that was yielded, and the `await` at which that began.
    yielded: Option<(usize, Await)>,
}

thread_local! {
    /// The thread's open turns, the innermost last. It has no destructor, as registering one would
    /// call the program's `malloc`.
    static TURNS: RefCell<ManuallyDrop<Vec<OpenTurn>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Locks the tasks. Nothing may call into the interpreter meanwhile, as that could come back here.
fn tasks() -> MutexGuard<'static, Tasks> {
    static TASKS: PerProcess<Mutex<Tasks>> = PerProcess::new();
    guard::lock(TASKS.get())
}

fn innermost_turn() -> Option<OpenTurn> {
    TURNS.with_borrow(|turns| turns.last().copied())
}

/// Returns the task that is running on this thread.
fn running_task() -> Option<TaskNumber> {
    TURNS.with_borrow(|turns| turns.iter().rev().find_map(|turn| turn.number))
}

/// Drops the thread's open turns, as it ends or once a fork has made their tasks void.
pub fn forget_turns() {
    TURNS.with_borrow_mut(|turns| **turns = Vec::new());
}

/// Handles the entry to a coroutine, before that is written. Returns whether a turn may have begun.
///
/// # Safety
/// The caller must hold the GIL, and the coroutine's frame must be the innermost.
pub unsafe fn on_entry(interpreter: &Interpreter) -> bool {
    let Interpreter { api, layout, .. } = interpreter;
    // SAFETY: the function only reads a thread-specific value.
    let state = unsafe { (api.this_thread_state)() };
    if state.is_null() {
        return false;
    }
    // SAFETY: the state is this thread's own.
    let context = unsafe { field(state, layout.thread.context) };
    let is_in_turn =
        TURNS.with_borrow(|turns| turns.last().is_some_and(|turn| turn.context == context));
    if !is_in_turn {
        // SAFETY: the caller holds the GIL.
        guard::run(None, || unsafe { begin_turn(interpreter, context) });
    }
    !is_in_turn
}

/// # Safety
/// The caller must hold the GIL.
unsafe fn begin_turn(interpreter: &Interpreter, context: usize) -> Option<()> {
    let frame = stack::own_frames(interpreter).next()?;
    // SAFETY: the caller holds the GIL.
    let task = unsafe { module::current_task(interpreter) };
    let outer = innermost_turn();
    if outer.is_some_and(|outer| outer.task == task) {
        return None;
    }
    let mut turn = OpenTurn {
        task,
        number: None,
        context,
        frame,
        root_frame: frame.address.addr(),
        start: clock::now(),
        yielded: None,
    };
    if let Some(address) = task {
        let Tasks {
            by_address,
            last_number,
            wakeups,
        } = &mut *tasks();
        let task = by_address.entry(address).or_default();
        let suspension = task.suspension.take();
        // A turn in a pause is recorded only to end a suspension that the run has.
        let record = match task.number {
            _ if suspension.is_none() && recorder::is_paused() => None,
            Some(number) => Some(Turn::Resumed {
                task: number,
                ready: suspension.and_then(|suspension| wakeups.readiness(suspension)),
            }),
            None => {
                // The frames beyond an eager task's first coroutine are those of its creator.
                let root = if outer.is_some() {
                    frame
                } else {
                    outermost_coroutine(interpreter).unwrap_or(frame)
                };
                *last_number = last_number.checked_add(1)?;
                task.number = TaskNumber::new(*last_number);
                task.root_frame = root.address.addr();
                Some(Turn::First {
                    task: task.number?,
                    // SAFETY: the caller holds the GIL.
                    function: unsafe { lines::first(interpreter, root) },
                    parent: task.parent,
                    created: task.created.filter(|_| outer.is_none()),
                })
            }
        };
        if let Some(record) = record {
            Thread::current().write(Record::Turn(record));
            turn.number = task.number;
            turn.root_frame = task.root_frame;
        }
    }
    TURNS.with_borrow_mut(|turns| turns.push(turn));
    Some(())
}

/// Iterates over the innermost frames for as long as each can be suspended. A plain generator counts
/// too, since `__await__` is often one.
fn awaiting_frames(interpreter: &Interpreter) -> impl Iterator<Item = OwnFrame> {
    stack::own_frames(interpreter)
        .take_while(|frame| frame.flags(interpreter) & (CAN_AWAIT | CO_GENERATOR) != 0)
}

fn outermost_coroutine(interpreter: &Interpreter) -> Option<OwnFrame> {
    awaiting_frames(interpreter)
        .filter(|frame| frame.flags(interpreter) & CAN_AWAIT != 0)
        .last()
}

/// Handles the exit from a coroutine, after that was written. `yielded` is the value that it yields,
/// unless it has returned or raised.
///
/// # Safety
/// The caller must hold the GIL, `code` must be that of the innermost frame, and `yielded` must be
/// live.
pub unsafe fn on_exit(interpreter: &Interpreter, code: Object, yielded: Option<Object>) {
    let Some(mut turn) = innermost_turn() else {
        return;
    };
    // SAFETY: `code` is a code object, and the value is live.
    let awaited = yielded.filter(|value| unsafe { !is_generated_item(interpreter, code, *value) });
    // The value goes out through each coroutine of the task. The first has all others on its stack.
    if let Some(value) = awaited.map(Object::addr)
        && turn.number.is_some()
        && turn.yielded.is_none_or(|(known, _)| known != value)
    {
        // SAFETY: the caller holds the GIL.
        let describe = || unsafe { describe_await(interpreter, turn.root_frame) };
        turn.yielded = Some((value, guard::run(Await::default(), describe)));
        TURNS.with_borrow_mut(|turns| turns.last_mut().map(|last| *last = turn));
    }
    let is_turns_frame = |frame: OwnFrame| frame.address == turn.frame.address;
    if code == turn.frame.code
        && stack::own_frames(interpreter)
            .next()
            .is_none_or(is_turns_frame)
    {
        TURNS.with_borrow_mut(|turns| turns.pop());
        guard::run(None, || end_turn(interpreter, turn, awaited));
    }
}

/// Whether the value comes from the `yield` of an asynchronous generator, which suspends no task.
///
/// # Safety
/// `code` must be a live code object, and `value` a live object.
unsafe fn is_generated_item(interpreter: &Interpreter, code: Object, value: Object) -> bool {
    // SAFETY: `code` is a code object, and `value` is live.
    unsafe {
        field::<i32>(code, interpreter.layout.code.flags) & CO_ASYNC_GENERATOR != 0
            && interpreter.type_name(value) == b"async_generator_wrapped_value"
    }
}

/// # Safety
/// The caller must hold the GIL.
unsafe fn describe_await(interpreter: &Interpreter, root_frame: usize) -> Await {
    let mut innermost = None;
    let mut callee = None;
    let mut users = None;
    for frame in awaiting_frames(interpreter) {
        innermost.get_or_insert(frame);
        if frame.owner(interpreter) != Owner::Library {
            users = Some(frame);
            break;
        }
        callee = Some(frame);
        if frame.address.addr() == root_frame {
            break;
        }
    }
    let awaited = if users.is_some() { callee } else { innermost };
    // SAFETY: the caller holds the GIL.
    unsafe {
        Await {
            location: users.and_then(|frame| lines::reached(interpreter, frame)),
            awaited: awaited.and_then(|frame| lines::first(interpreter, frame)),
            delay_ns: innermost.and_then(|frame| delay_of_sleep_ns(interpreter, frame)),
        }
    }
}

/// Returns the delay, if the frame is one of `asyncio.sleep`. Its future is completed only once the
/// loop is free to look at its timers, which may be much later.
///
/// # Safety
/// The caller must hold the GIL.
unsafe fn delay_of_sleep_ns(interpreter: &Interpreter, frame: OwnFrame) -> Option<u64> {
    let Interpreter { api, layout, .. } = interpreter;
    // SAFETY: the frame keeps its code and its arguments alive, and the caller holds the GIL. The
    // conversion of a float or an `int` runs no code of the program's.
    unsafe {
        let is_sleep = *layout.text(field(frame.code, layout.code.name)) == *b"sleep"
            && layout
                .text(field(frame.code, layout.code.file))
                .ends_with(b"asyncio/tasks.py");
        let delay = is_sleep.then(|| frame.arguments(interpreter).next())??;
        if !api.is_instance(delay, api.float_type) && !api.has_type(delay, api.integer_type) {
            return None;
        }
        let seconds = (api.as_double)(delay);
        if seconds < 0.0 {
            (api.clear_error)();
        }
        (seconds > 0.0).then_some((seconds * 1e9) as u64)
    }
}

fn end_turn(interpreter: &Interpreter, turn: OpenTurn, awaited: Option<Object>) -> Option<()> {
    let address = turn.task?;
    let now = clock::now();
    let has_finished = awaited.is_none() && turn.frame.address.addr() == turn.root_frame;
    let mut tasks = tasks();
    if has_finished {
        tasks.by_address.remove(&address);
    }
    let number = turn.number?;
    let record = match awaited.zip(turn.yielded) {
        _ if has_finished => {
            let cause = Cause::Task(number);
            // SAFETY: the task is running, and so is alive.
            unsafe {
                tasks
                    .wakeups
                    .note_completion(address as Object, Readiness { time: now, cause })
            };
            Turn::Finished
        }
        Some((value, (_, place))) if !recorder::is_paused() => {
            tasks.by_address.get_mut(&address)?.suspension = Some(Suspension {
                turn_start: turn.start,
                start: now,
                future: Some(value.addr()).filter(|value| *value != interpreter.none),
            });
            Turn::Suspended(place)
        }
        _ => Turn::Interrupted,
    };
    Thread::current().write(Record::Turn(record));
    Some(())
}

/// Notes that the object at `address` is becoming a new task.
fn on_creation(address: usize) {
    let task = Task {
        created: (!recorder::is_paused()).then(clock::now),
        parent: running_task(),
        ..Task::default()
    };
    tasks().by_address.insert(address, task);
}
