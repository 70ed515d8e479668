//! Tracks where each thread of a process stands, at the moment that the sweep has reached.

use lanescope_knowledge::role::Role;
use lanescope_model::{Process, ProcessId, SpanKind};
use rustc_hash::FxHashMap;

use crate::intervals::Interval;
use crate::why::cause::Cause;
use crate::why::process::places::{Name, PlaceKey};
use crate::why::process::timeline::{Event, What};
use crate::why::process::tree::{Blame, Context, Kind, Node, NodeId, Tree};

/// A chain of threads that wait for each other is followed this far, since it may be a cycle.
pub const MAX_HOPS: usize = 8;

/// An API call that may have held up its thread.
#[derive(Clone, Copy)]
pub struct Call {
    pub start_ns: i64,
    pub end_ns: i64,
    pub place_key: PlaceKey,
}

pub struct Thread {
    node: NodeId,
    /// The thread of the same process that it is waiting for.
    holder: Option<u32>,
    /// The calls of the user's functions that it may still be in, from the outermost.
    users_functions: Vec<Interval>,
    /// The latest call that waits for a device.
    pub last_sync: Option<Call>,
    pub last_copy: Option<Call>,
    /// The latest API call of any kind, leaving out those within another.
    pub last_call: Option<Call>,
}

impl Thread {
    /// Returns the start and end of the innermost function of the user's.
    pub fn users_function(&self) -> Option<Interval> {
        self.users_functions.last().copied()
    }

    fn move_to(&mut self, node: NodeId, now_ns: i64) {
        self.node = node;
        self.holder = None;
        while self
            .users_functions
            .pop_if(|call| call.end_ns <= now_ns)
            .is_some()
        {}
    }
}

pub struct Threads<'a> {
    tree: &'a Tree,
    by_tid: FxHashMap<u32, Thread>,
    process: ProcessId,
    main: u32,
    /// The thread that last entered the user's code other than to wait.
    last_worker: u32,
    /// The latest garbage collection. It stops every Python thread, whichever it runs on.
    collection: Option<Call>,
}

impl<'a> Threads<'a> {
    pub fn new(tree: &'a Tree, process: &Process) -> Self {
        Self {
            tree,
            by_tid: FxHashMap::default(),
            process: process.id,
            main: process.pid,
            last_worker: process.pid,
            collection: None,
        }
    }

    pub fn apply(&mut self, Event { time_ns, what }: Event) {
        self.collection
            .take_if(|collection| collection.end_ns <= time_ns);
        let (tid, node, end_ns, holder) = match what {
            What::Enter {
                tid,
                node,
                end_ns,
                holder,
            } => (tid, node, end_ns, holder),
            What::Return { tid, node } => {
                if let Some(thread) = self.by_tid.get_mut(&tid) {
                    thread.move_to(node, time_ns);
                }
                return;
            }
            What::Launch(_) | What::Dependency(_) => return,
        };
        let thread = self.by_tid.entry(tid).or_insert(Thread {
            node,
            holder: None,
            users_functions: Vec::new(),
            last_sync: None,
            last_copy: None,
            last_call: None,
        });
        thread.move_to(node, time_ns);
        thread.holder = holder
            .filter(|holder| holder.process == self.process)
            .map(|holder| holder.tid);
        let Node { frame, context, .. } = &self.tree[node];
        let start_ns = time_ns;
        if frame.is_users_function() {
            thread.users_functions.push(Interval { start_ns, end_ns });
        }
        let place_key = frame.place_key().or_line_of(context.place_key);
        let call = Call {
            start_ns,
            end_ns,
            place_key: PlaceKey {
                name: context.operator.unwrap_or(place_key.name),
                ..place_key
            },
        };
        match frame.role {
            // The runtime's call within an operator that waits is part of the same wait.
            Role::Sync if thread.last_sync.is_some_and(|outer| outer.end_ns >= end_ns) => {}
            Role::Sync => thread.last_sync = Some(call),
            Role::Copy => thread.last_copy = Some(call),
            Role::GarbageCollection if context.cause() == Cause::GarbageCollection => {
                self.collection = Some(Call { place_key, ..call });
            }
            _ => {}
        }
        if frame.kind == Kind::Span(SpanKind::Api)
            && thread.last_call.is_none_or(|outer| outer.end_ns < end_ns)
        {
            thread.last_call = Some(call);
        }
        if context.is_in_users_code() && context.wait.is_none() {
            self.last_worker = tid;
        }
    }

    pub fn get(&self, tid: u32) -> Option<&Thread> {
        self.by_tid.get(&tid)
    }

    fn context(&self, thread: &Thread) -> &Context {
        &self.tree[thread.node].context
    }

    fn active(&self, tid: u32) -> Option<&Thread> {
        self.get(tid).filter(|thread| !thread.node.is_root())
    }

    /// Picks the thread that answers for this moment: the first of `suspects` that is in some span,
    /// or else the main thread. If that one only waits for another thread, the one at work answers.
    pub fn to_blame(&self, suspects: impl IntoIterator<Item = u32>) -> Option<&Thread> {
        let mut tids = suspects.into_iter().chain([self.main]);
        let mut first = tids.find_map(|tid| self.active(tid));
        // A compiler's own threads try kernels out on behalf of the thread that called it.
        let is_compiling = |thread: &&Thread| self.context(thread).cause() == Cause::Compilation;
        if first.is_some_and(|thread| !self.context(thread).is_under_function) {
            first = self.active(self.main).filter(is_compiling).or(first);
        }
        let waits = |thread: &Thread| self.context(thread).cause() == Cause::Waiting;
        let mut thread = first;
        for _ in 0..MAX_HOPS {
            match thread {
                Some(thread) if !waits(thread) => return Some(thread),
                _ => {
                    let holder = thread.and_then(|thread| thread.holder);
                    thread = self.active(holder.unwrap_or(self.last_worker));
                }
            }
        }
        first
    }

    /// Says what a thread's time goes to. A wait for the GIL or a lock has the holder's place.
    pub fn blame(&self, thread: Option<&Thread>) -> Blame {
        let own = thread.map_or((Cause::Unknown, Name::NOTHING_RECORDED.into()), |thread| {
            self.context(thread).blame()
        });
        let holder = thread.and_then(|thread| self.active(thread.holder?));
        match (own, self.collection, holder) {
            ((Cause::Compilation | Cause::StartUp, _), ..) => own,
            (_, Some(collection), _) => (Cause::GarbageCollection, collection.place_key),
            ((cause @ (Cause::WaitingForGil | Cause::Lock), _), _, Some(holder)) => {
                (cause, self.context(holder).blame().1)
            }
            _ => own,
        }
    }
}
