//! What each thread of a process is in, at the moment that the sweep has reached.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lanescope_knowledge::role::Role;
use lanescope_model::SpanKind;
use rustc_hash::FxHashMap;

use super::cause::Cause;
use super::gather::Frame;
use super::ledger::Blame;
use super::places::{Name, Spot};

/// Ending a frame may search its thread's stack, so only this many of the innermost frames are in it.
const MAX_SEARCHED_DEPTH: usize = 1 << 12;

/// How well a frame tells the user where the host was, from the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Clarity {
    Step,
    Library,
    Operator,
    UsersCode,
}

/// A frame, with what it inherits from those around it.
#[derive(Clone, Copy, PartialEq)]
pub struct Context {
    frame: Frame,
    /// The clearest frame so far.
    pub spot: Spot,
    clarity: Clarity,
    /// The start and end of the innermost function of the user's.
    pub users_function_ns: Option<(i64, i64)>,
    /// The outermost operator, whose name users know better than that of an API call within it.
    operator: Option<Name>,
    /// The outermost frame that is a cause by itself.
    pub activity: Option<Blame>,
    pub is_waiting: bool,
}

/// An API call that may have held up its thread.
#[derive(Clone, Copy)]
pub struct Call {
    pub start_ns: i64,
    pub end_ns: i64,
    pub spot: Spot,
}

#[derive(Default)]
pub struct Thread {
    stack: Vec<Context>,
    /// The outer frames of a very deep stack. They move back to `stack` when that is empty.
    buried: Vec<Context>,
    pub last_sync: Option<Call>,
    pub last_copy: Option<Call>,
    /// Of any kind.
    pub last_call: Option<Call>,
}

impl Thread {
    pub fn context(&self) -> Option<&Context> {
        self.stack.last()
    }

    /// Ends the innermost frame that ends at this time. Markers need not nest with calls, so it may lie below
    /// others, which then inherit afresh.
    fn close(&mut self, end_ns: i64) {
        let Some(index) = self
            .stack
            .iter()
            .rposition(|open| open.frame.end_ns == end_ns)
        else {
            return;
        };
        self.stack.remove(index);
        for index in index..self.stack.len() {
            let outer = self.stack[..index].last().or(self.buried.last());
            let renewed = Context::new(self.stack[index].frame, outer);
            if std::mem::replace(&mut self.stack[index], renewed) == renewed {
                break;
            }
        }
        while self.stack.is_empty() && !self.buried.is_empty() {
            let innermost = self
                .buried
                .drain(self.buried.len().saturating_sub(MAX_SEARCHED_DEPTH / 2)..);
            self.stack
                .extend(innermost.filter(|open| open.frame.end_ns > end_ns));
        }
    }
}

pub struct Threads {
    by_tid: FxHashMap<u32, Thread>,
    /// The end and the thread of each open frame.
    ends: BinaryHeap<Reverse<(i64, u32)>>,
    main: u32,
    /// The latest to enter the user's code without waiting.
    last_worker: u32,
    /// Stops every Python thread, whichever it runs on.
    collection: Option<Call>,
}

impl Context {
    fn new(frame: Frame, outer: Option<&Self>) -> Self {
        let is_function = matches!(frame.kind, SpanKind::Python | SpanKind::Native);
        let is_users_function = is_function
            && frame.spot.is_users()
            && matches!(frame.role, Role::Plain | Role::Step(_));
        let clarity = match (frame.kind, frame.role) {
            _ if is_users_function => Clarity::UsersCode,
            (_, Role::Step(_)) => Clarity::Step,
            (SpanKind::Marker, _) => Clarity::UsersCode,
            (SpanKind::Api, _) if frame.spot.is_users() => Clarity::UsersCode,
            (SpanKind::Operator, _) => Clarity::Operator,
            _ => Clarity::Library,
        };
        let own = outer.map_or(frame.spot, |outer| frame.spot.or_line_of(outer.spot));
        let clearer = outer.filter(|outer| {
            outer.clarity > clarity
                || (outer.clarity, clarity) == (Clarity::Operator, Clarity::Operator)
        });
        let activity = match outer.and_then(|outer| outer.activity) {
            Some((Cause::DataLoading, _)) if is_users_function => Some((Cause::DataLoading, own)),
            // A program may do all its work as it is imported.
            Some((Cause::StartUp, _)) if is_users_function => None,
            None => cause_of(frame.role).map(|cause| (cause, own)),
            inherited => inherited,
        };
        let is_operator = frame.kind == SpanKind::Operator && clarity == Clarity::Operator;
        Self {
            frame,
            spot: clearer.map_or(own, |outer| outer.spot),
            clarity: clearer.map_or(clarity, |outer| outer.clarity),
            operator: outer
                .and_then(|outer| outer.operator)
                .or(is_operator.then_some(frame.spot.name)),
            users_function_ns: is_users_function
                .then_some((frame.start_ns, frame.end_ns))
                .or(outer.and_then(|outer| outer.users_function_ns)),
            activity,
            is_waiting: frame.role == Role::Wait || outer.is_some_and(|outer| outer.is_waiting),
        }
    }
}

fn cause_of(role: Role) -> Option<Cause> {
    match role {
        Role::DataLoading => Some(Cause::DataLoading),
        Role::Compilation => Some(Cause::Compilation),
        Role::Import => Some(Cause::StartUp),
        Role::Allocation => Some(Cause::Allocation),
        Role::Collective | Role::CollectiveCall => Some(Cause::WaitingForRank),
        _ => None,
    }
}

impl Threads {
    pub fn new(main: u32) -> Self {
        Self {
            by_tid: FxHashMap::default(),
            ends: BinaryHeap::new(),
            main,
            last_worker: main,
            collection: None,
        }
    }

    pub fn open(&mut self, frame: Frame) {
        let thread = self.by_tid.entry(frame.tid).or_default();
        if thread.stack.len() == MAX_SEARCHED_DEPTH {
            thread
                .buried
                .extend(thread.stack.drain(..MAX_SEARCHED_DEPTH / 2));
        }
        let context = Context::new(frame, thread.context());
        let Frame {
            start_ns, end_ns, ..
        } = frame;
        let spot = frame.spot.or_line_of(context.spot);
        let call = Call {
            start_ns,
            end_ns,
            spot: Spot {
                name: context.operator.unwrap_or(spot.name),
                ..spot
            },
        };
        match frame.role {
            // The runtime's call within an operator that waits is part of the same wait.
            Role::Sync if thread.last_sync.is_some_and(|outer| outer.end_ns >= end_ns) => {}
            Role::Sync => thread.last_sync = Some(call),
            Role::Copy => thread.last_copy = Some(call),
            Role::GarbageCollection => self.collection = Some(Call { spot, ..call }),
            _ => {}
        }
        if frame.kind == SpanKind::Api && thread.last_call.is_none_or(|outer| outer.end_ns < end_ns)
        {
            thread.last_call = Some(call);
        }
        if context.clarity == Clarity::UsersCode && !context.is_waiting {
            self.last_worker = frame.tid;
        }
        thread.stack.push(context);
        self.ends.push(Reverse((end_ns, frame.tid)));
    }

    pub fn next_end_ns(&self) -> Option<i64> {
        self.ends.peek().map(|Reverse((end_ns, _))| *end_ns)
    }

    pub fn close_until(&mut self, time_ns: i64) {
        while self.next_end_ns().is_some_and(|end_ns| end_ns <= time_ns)
            && let Some(Reverse((end_ns, tid))) = self.ends.pop()
            && let Some(thread) = self.by_tid.get_mut(&tid)
        {
            thread.close(end_ns);
        }
        self.collection
            .take_if(|collection| collection.end_ns <= time_ns);
    }

    pub fn collection(&self) -> Option<Spot> {
        self.collection.map(|collection| collection.spot)
    }

    pub fn get(&self, tid: u32) -> Option<&Thread> {
        self.by_tid.get(&tid)
    }

    /// The first of `suspects` that is in some frame, or else the main thread. If that only waits for
    /// another thread, the one that is at work.
    pub fn to_blame(&self, suspects: impl IntoIterator<Item = u32>) -> Option<&Thread> {
        let active = |tid| self.get(tid).filter(|thread| thread.context().is_some());
        let waits = |thread: &Thread| {
            thread
                .context()
                .is_some_and(|it| it.is_waiting && it.activity.is_none())
        };
        match suspects.into_iter().chain([self.main]).find_map(active) {
            Some(thread) if !waits(thread) => Some(thread),
            waiting => active(self.last_worker)
                .filter(|worker| !waits(worker))
                .or(waiting),
        }
    }
}
