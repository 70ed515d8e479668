//! Tracks the spans that each thread of a process is in, at the moment that the sweep has reached.
//!
//! The innermost span is seldom the one to tell the user of: it lies deep in some library. So each
//! open span has a [`Context`], which inherits from the spans around it the best place to name.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use lanescope_knowledge::role::Role;
use lanescope_model::SpanKind;
use rustc_hash::FxHashMap;

use super::cause::Cause;
use super::gather::HostSpan;
use super::ledger::Blame;
use super::places::{Name, PlaceKey};
use crate::intervals::Interval;

/// Ending a span may search its thread's stack, so the stack holds only this many of the innermost.
const MAX_SEARCHED_DEPTH: usize = 1 << 12;

/// How well a span tells the user where the host was, from the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Clarity {
    Step,
    Library,
    Operator,
    UsersCode,
}

/// An open span, with what it inherits from those around it.
#[derive(Clone, Copy, PartialEq)]
pub struct Context {
    span: HostSpan,
    /// The place of the clearest span on the stack up to here.
    pub place_key: PlaceKey,
    clarity: Clarity,
    /// The start and end of the innermost function of the user's.
    pub users_function: Option<Interval>,
    /// The outermost operator, whose name users know better than that of an API call within it.
    operator: Option<Name>,
    /// The outermost span that is a cause by itself.
    pub activity: Option<Blame>,
    /// Whether this span, or one around it, waits for another thread or process.
    pub is_waiting: bool,
}

/// An API call that may have held up its thread.
#[derive(Clone, Copy)]
pub struct Call {
    pub start_ns: i64,
    pub end_ns: i64,
    pub place_key: PlaceKey,
}

#[derive(Default)]
pub struct Thread {
    stack: Vec<Context>,
    /// The outer spans of a very deep stack. They move back to `stack` when that is empty.
    buried: Vec<Context>,
    /// The latest call that waits for a device.
    pub last_sync: Option<Call>,
    pub last_copy: Option<Call>,
    /// The latest API call of any kind, leaving out those within another.
    pub last_call: Option<Call>,
}

impl Thread {
    pub fn context(&self) -> Option<&Context> {
        self.stack.last()
    }

    /// Ends the innermost span that ends at this time. Markers need not nest with calls, so it may
    /// lie below others, which then inherit afresh.
    fn close(&mut self, end_ns: i64) {
        let Some(index) = self
            .stack
            .iter()
            .rposition(|open| open.span.end_ns == end_ns)
        else {
            return;
        };
        self.stack.remove(index);
        for index in index..self.stack.len() {
            let outer = self.stack[..index].last().or(self.buried.last());
            let renewed = Context::new(self.stack[index].span, outer);
            if std::mem::replace(&mut self.stack[index], renewed) == renewed {
                break;
            }
        }
        while self.stack.is_empty() && !self.buried.is_empty() {
            let innermost = self
                .buried
                .drain(self.buried.len().saturating_sub(MAX_SEARCHED_DEPTH / 2)..);
            self.stack
                .extend(innermost.filter(|open| open.span.end_ns > end_ns));
        }
    }
}

pub struct Threads {
    by_tid: FxHashMap<u32, Thread>,
    /// The end and the thread of each open span.
    ends: BinaryHeap<Reverse<(i64, u32)>>,
    main: u32,
    /// The thread that last entered the user's code other than to wait.
    last_worker: u32,
    /// The garbage collection in progress. It stops every Python thread, whichever it runs on.
    collection: Option<Call>,
}

impl Context {
    fn new(span: HostSpan, outer: Option<&Self>) -> Self {
        let is_function = matches!(span.kind, SpanKind::Python | SpanKind::Native);
        let is_users_function = is_function
            && span.place_key.is_users()
            && matches!(span.role, Role::Plain | Role::Step(_));
        let clarity = match (span.kind, span.role) {
            _ if is_users_function => Clarity::UsersCode,
            (_, Role::Step(_)) => Clarity::Step,
            (SpanKind::Marker, _) => Clarity::UsersCode,
            (SpanKind::Api, _) if span.place_key.is_users() => Clarity::UsersCode,
            (SpanKind::Operator, _) => Clarity::Operator,
            _ => Clarity::Library,
        };
        let own = outer.map_or(span.place_key, |outer| {
            span.place_key.or_line_of(outer.place_key)
        });
        // Of nested operators the outermost is named, since that is the one that the user called.
        let clearer = outer.filter(|outer| {
            outer.clarity > clarity
                || (outer.clarity, clarity) == (Clarity::Operator, Clarity::Operator)
        });
        let activity = match outer.and_then(|outer| outer.activity) {
            Some((Cause::DataLoading, _)) if is_users_function => Some((Cause::DataLoading, own)),
            // A program may do all its work as it is imported, and that is no start-up.
            Some((Cause::StartUp, _)) if is_users_function => None,
            None => cause_of(span.role).map(|cause| (cause, own)),
            inherited => inherited,
        };
        let is_operator = span.kind == SpanKind::Operator && clarity == Clarity::Operator;
        Self {
            span,
            place_key: clearer.map_or(own, |outer| outer.place_key),
            clarity: clearer.map_or(clarity, |outer| outer.clarity),
            operator: outer
                .and_then(|outer| outer.operator)
                .or(is_operator.then_some(span.place_key.name)),
            users_function: is_users_function
                .then_some(Interval {
                    start_ns: span.start_ns,
                    end_ns: span.end_ns,
                })
                .or(outer.and_then(|outer| outer.users_function)),
            activity,
            is_waiting: span.role == Role::Wait || outer.is_some_and(|outer| outer.is_waiting),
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

    pub fn open(&mut self, span: HostSpan) {
        let thread = self.by_tid.entry(span.tid).or_default();
        if thread.stack.len() == MAX_SEARCHED_DEPTH {
            thread
                .buried
                .extend(thread.stack.drain(..MAX_SEARCHED_DEPTH / 2));
        }
        let context = Context::new(span, thread.context());
        let HostSpan {
            start_ns, end_ns, ..
        } = span;
        let place_key = span.place_key.or_line_of(context.place_key);
        let call = Call {
            start_ns,
            end_ns,
            place_key: PlaceKey {
                name: context.operator.unwrap_or(place_key.name),
                ..place_key
            },
        };
        match span.role {
            // The runtime's call within an operator that waits is part of the same wait.
            Role::Sync if thread.last_sync.is_some_and(|outer| outer.end_ns >= end_ns) => {}
            Role::Sync => thread.last_sync = Some(call),
            Role::Copy => thread.last_copy = Some(call),
            Role::GarbageCollection => self.collection = Some(Call { place_key, ..call }),
            _ => {}
        }
        if span.kind == SpanKind::Api && thread.last_call.is_none_or(|outer| outer.end_ns < end_ns)
        {
            thread.last_call = Some(call);
        }
        if context.clarity == Clarity::UsersCode && !context.is_waiting {
            self.last_worker = span.tid;
        }
        thread.stack.push(context);
        self.ends.push(Reverse((end_ns, span.tid)));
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

    pub fn collection(&self) -> Option<PlaceKey> {
        self.collection.map(|collection| collection.place_key)
    }

    pub fn get(&self, tid: u32) -> Option<&Thread> {
        self.by_tid.get(&tid)
    }

    /// Picks the thread that answers for this moment: the first of `suspects` that is in some span,
    /// or else the main thread. If that one only waits for another thread, the thread at work
    /// answers instead.
    pub fn to_blame(&self, suspects: impl IntoIterator<Item = u32>) -> Option<&Thread> {
        let active = |tid| self.get(tid).filter(|thread| thread.context().is_some());
        let waits = |thread: &Thread| {
            thread
                .context()
                .is_some_and(|context| context.is_waiting && context.activity.is_none())
        };
        match suspects.into_iter().chain([self.main]).find_map(active) {
            Some(thread) if !waits(thread) => Some(thread),
            waiting => active(self.last_worker)
                .filter(|worker| !waits(worker))
                .or(waiting),
        }
    }
}
