//! Walks through the tracks of all processes in order of time, and says what each thread's time
//! goes to.
//!
//! A thread that waits for the GIL, a lock or a reply spends that time on whatever the holder is
//! doing. So does one that waits for a framework's own threads, or for a thread that the trace does not name, for which the threads at work
//! stand in. The walk *follows* these waits. Other waits depend on one moment, when their holder
//! ends them, and are left to the listener.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use lanescope_model::{Holder, ProcessId};
use lanescope_spill::Cursor;
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use super::{Change, Model, Phase, Track, members};
use crate::why::cause::Cause;
use crate::why::idle::rules::MAX_LAUNCH_PERIOD_NS;
use crate::why::idle::threads::MAX_HOPS;
use crate::why::process::gather::{Dependency};
use crate::why::process::timeline::Launched;
use crate::why::process::tree::{Kind, NodeId};
use crate::why::ranks::Attendance;

/// Followed waits are brought up to date at most this often, which bounds their cost.
const FOLLOW_PERIOD_NS: i64 = 100_000;
/// A framework's own code is there to launch, so it counts as launching even at this slow a pace.
const MAX_FRAMEWORK_PERIOD_NS: i64 = 5_000_000;
/// The most threads that are looked at to find those that a wait with no holder may be for.
const MAX_GUESSED: usize = 256;

/// A thread's place in [`Walk::threads`]. The program's own come first, in the order of their ranks.
pub type ThreadId = usize;

/// What a thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Doing {
    pub node: NodeId,
    /// Whether it launches work on a device as fast as it can.
    pub is_launching: bool,
}

/// What a stretch of a thread's time goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Activity {
    pub own: Doing,
    /// For a followed wait, what the thread at its far end is doing.
    pub behind: Option<Doing>,
}

#[derive(Clone, Copy)]
pub struct Stretch {
    pub thread: ThreadId,
    pub activity: Activity,
    /// The thread that it waits for, by the trace or by a guess.
    pub awaited: Option<ThreadId>,
    pub phase: Phase,
    pub time_ns: i64,
}

pub struct Thread {
    pub process: ProcessId,
    pub tid: u32,
    pub node: NodeId,
    pub holder: Option<ThreadId>,
    /// The time at which it came to `node`.
    pub entered_ns: i64,
    /// The time up to which the listener has heard of it.
    pub told_ns: i64,
    /// The later of its latest launch and the end of its latest wait for a device.
    free_to_launch_ns: i64,
    next_launch_ns: i64,
    /// The phase of the request that it is serving.
    request: Phase,
    is_followed: bool,
}

/// Hears of a walk. Before each call, it has heard of all the time of the thread in question.
pub trait Listener {
    fn spend(&mut self, walk: &Walk, stretch: &Stretch);
    /// A thread is about to move to `node`.
    fn shift(&mut self, _walk: &Walk, _thread: ThreadId, _node: NodeId) {}
    /// The program is about to enter another phase.
    fn change_phase(&mut self, _walk: &Walk, _phase: Phase) {}
    fn launch(
        &mut self,
        _walk: &Walk,
        _process: ProcessId,
        _thread: Option<ThreadId>,
        _op: &Launched,
    ) {
    }
    fn depend(&mut self, _walk: &Walk, _process: ProcessId, _dependency: &Dependency) {}
    /// `thread` is the one that runs the steps of the process.
    fn attend(&mut self, _walk: &Walk, _thread: ThreadId, _attendance: &Attendance) {}
}

/// Lets two listeners share a walk.
impl<A: Listener, B: Listener> Listener for (A, B) {
    fn spend(&mut self, walk: &Walk, stretch: &Stretch) {
        self.0.spend(walk, stretch);
        self.1.spend(walk, stretch);
    }

    fn shift(&mut self, walk: &Walk, thread: ThreadId, node: NodeId) {
        self.0.shift(walk, thread, node);
        self.1.shift(walk, thread, node);
    }

    fn change_phase(&mut self, walk: &Walk, phase: Phase) {
        self.0.change_phase(walk, phase);
        self.1.change_phase(walk, phase);
    }

    fn launch(&mut self, walk: &Walk, process: ProcessId, thread: Option<ThreadId>, op: &Launched) {
        self.0.launch(walk, process, thread, op);
        self.1.launch(walk, process, thread, op);
    }

    fn depend(&mut self, walk: &Walk, process: ProcessId, dependency: &Dependency) {
        self.0.depend(walk, process, dependency);
        self.1.depend(walk, process, dependency);
    }

    fn attend(&mut self, walk: &Walk, thread: ThreadId, attendance: &Attendance) {
        self.0.attend(walk, thread, attendance);
        self.1.attend(walk, thread, attendance);
    }
}

pub struct Walk<'a> {
    pub model: &'a Model,
    pub trace: &'a Trace,
    pub program: &'a [&'a Track],
    pub threads: Vec<Thread>,
    pub now_ns: i64,
    /// The phase of the program's first process, which stands for all.
    pub phase: Phase,
    /// Whether only the time within requests counts. Every wait with a holder is followed then.
    pub serves_requests: bool,
    ids: FxHashMap<(ProcessId, u32), ThreadId>,
    /// The threads of each process and of its descendants that are in some call.
    families: FxHashMap<ProcessId, Vec<ThreadId>>,
    followed: Vec<ThreadId>,
    followed_ns: i64,
}

impl<'a> Walk<'a> {
    pub fn run(
        model: &'a Model,
        trace: &'a Trace,
        program: &'a [&'a Track],
        listener: &mut impl Listener,
    ) -> io::Result<Self> {
        let mut walk = Self {
            model,
            trace,
            program,
            threads: Vec::new(),
            now_ns: i64::MIN,
            phase: Phase::SetAside,
            serves_requests: program.first().is_some_and(|track| track.serves_requests()),
            ids: FxHashMap::default(),
            families: FxHashMap::default(),
            followed: Vec::new(),
            followed_ns: i64::MIN,
        };
        for track in program {
            let id = walk.id_of(track.process, track.tid);
            walk.threads[id].node = NodeId::MAIN;
        }
        // Each track has the number of its next block, and what is left of the last one.
        let mut readers = vec![(0, Vec::new().into_iter()); model.tracks.len()];
        let firsts = model.tracks.iter().enumerate();
        let mut due: BinaryHeap<_> = firsts
            .map(|(index, track)| Reverse((track.first_ns, index)))
            .collect();
        let mut attendances = Cursor::default();
        let mut attended = 0;
        while let Some(Reverse((_, index))) = due.pop() {
            let track = &model.tracks[index];
            let limit_ns = due
                .peek()
                .map_or(i64::MAX, |Reverse((time_ns, _))| *time_ns);
            let (block, rows) = &mut readers[index];
            loop {
                if rows.len() == 0 {
                    *rows = track.read(model, *block)?.into_iter();
                    *block += 1;
                }
                let Some(&(time_ns, change)) = rows.as_slice().first() else {
                    break;
                };
                if time_ns > limit_ns {
                    due.push(Reverse((time_ns, index)));
                    break;
                }
                rows.next();
                while attended < model.attendances.len()
                    && let attendance = attendances.get(&model.attendances, attended)?
                    && attendance.time_ns <= time_ns
                {
                    walk.attend(attendance, listener);
                    attended += 1;
                }
                walk.advance(time_ns, listener);
                walk.apply(track.process, change, listener);
            }
        }
        Ok(walk)
    }

    pub fn find(&self, process: ProcessId, tid: u32) -> Option<ThreadId> {
        self.ids.get(&(process, tid)).copied()
    }

    pub fn is_programs(&self, thread: ThreadId) -> bool {
        thread < self.program.len()
    }

    /// Returns the phase that a thread's time belongs to.
    pub fn phase_of(&self, thread: Option<ThreadId>) -> Phase {
        let request = thread.filter(|_| self.serves_requests);
        request.map_or(self.phase, |thread| self.threads[thread].request)
    }

    /// Returns why the thread is not running, if it is not.
    pub fn wait_of(&self, thread: ThreadId) -> Option<Cause> {
        self.model.tree[self.threads[thread].node].context.wait
    }

    /// Whether a thread that serves the program is waiting for the program's next message.
    pub fn awaits_program(&self, id: ThreadId) -> bool {
        let is_for_program = self.threads[id]
            .holder
            .is_some_and(|holder| self.is_programs(holder));
        is_for_program
            && !self.is_programs(id)
            && !self.serves_requests
            && self.wait_of(id) == Some(Cause::Network)
    }

    fn id_of(&mut self, process: ProcessId, tid: u32) -> ThreadId {
        *self.ids.entry((process, tid)).or_insert_with(|| {
            self.threads.push(Thread {
                process,
                tid,
                node: NodeId::OTHERS,
                holder: None,
                entered_ns: self.now_ns,
                told_ns: self.now_ns,
                free_to_launch_ns: i64::MIN,
                next_launch_ns: i64::MAX,
                request: Phase::SetAside,
                is_followed: false,
            });
            self.threads.len() - 1
        })
    }

    fn attend(&mut self, attendance: &Attendance, listener: &mut impl Listener) {
        let tracks = &self.model.tracks;
        if let Ok(index) = tracks.binary_search_by_key(&attendance.process, |track| track.process) {
            self.advance(attendance.time_ns, listener);
            let thread = self.id_of(attendance.process, tracks[index].tid);
            self.tell(thread, listener);
            listener.attend(self, thread, attendance);
        }
    }

    fn advance(&mut self, time_ns: i64, listener: &mut impl Listener) {
        self.now_ns = self.now_ns.max(time_ns);
        if self.followed.is_empty()
            || self.now_ns.saturating_sub(self.followed_ns) < FOLLOW_PERIOD_NS
        {
            return;
        }
        self.followed_ns = self.now_ns;
        let mut followed = std::mem::take(&mut self.followed);
        followed.retain(|thread| {
            self.tell(*thread, listener);
            self.threads[*thread].is_followed = self.is_to_follow(*thread);
            self.threads[*thread].is_followed
        });
        self.followed = followed;
    }

    fn apply(&mut self, process: ProcessId, change: Change, listener: &mut impl Listener) {
        match change {
            Change::Move { tid, node, holder } => self.shift(process, tid, node, holder, listener),
            Change::Launch(op) => {
                let id = op.tid.map(|tid| self.id_of(process, tid));
                if let Some(id) = id {
                    self.tell(id, listener);
                    let thread = &mut self.threads[id];
                    thread.free_to_launch_ns = self.now_ns;
                    thread.next_launch_ns = self.now_ns.saturating_add(op.next_after_ns);
                }
                listener.launch(self, process, id, &op);
            }
            Change::Dependency(dependency) => listener.depend(self, process, &dependency),
            Change::Phase {
                tid: Some(tid),
                phase,
            } if self.serves_requests => {
                let id = self.id_of(process, tid);
                self.tell(id, listener);
                self.threads[id].request = phase;
                self.follow_if_need_be(id);
            }
            Change::Phase { tid: None, phase }
                if self
                    .program
                    .first()
                    .is_some_and(|track| track.process == process) =>
            {
                (0..self.threads.len()).for_each(|thread| self.tell(thread, listener));
                listener.change_phase(self, phase);
                self.phase = phase;
            }
            Change::Phase { .. } => {}
        }
    }

    fn shift(
        &mut self,
        process: ProcessId,
        tid: u32,
        node: NodeId,
        holder: Option<Holder>,
        listener: &mut impl Listener,
    ) {
        let id = self.id_of(process, tid);
        let holder = holder.map(|holder| self.id_of(holder.process, holder.tid));
        self.tell(id, listener);
        if let Some(waker) = self.threads[id].holder {
            self.tell(waker, listener);
        }
        listener.shift(self, id, node);
        if self.threads[id].node.is_root() != node.is_root() {
            for process in members::ancestors(self.trace, process).chain([process]) {
                let family = self.families.entry(process).or_default();
                if !node.is_root() {
                    family.push(id);
                } else if let Some(place) = family.iter().rposition(|thread| *thread == id) {
                    family.swap_remove(place);
                }
            }
        }
        let was_in_sync = self.wait_of(id) == Some(Cause::BlockingSync);
        let thread = &mut self.threads[id];
        if was_in_sync {
            thread.free_to_launch_ns = self.now_ns;
        }
        thread.node = node;
        thread.holder = holder.filter(|holder| *holder != id);
        thread.entered_ns = self.now_ns;
        self.follow_if_need_be(id);
    }

    fn follow_if_need_be(&mut self, id: ThreadId) {
        if !self.threads[id].is_followed && self.is_to_follow(id) {
            self.threads[id].is_followed = true;
            self.followed.push(id);
        }
    }

    fn is_to_follow(&self, id: ThreadId) -> bool {
        let thread = &self.threads[id];
        let Some(cause) = self.wait_of(id) else {
            return false;
        };
        match thread.holder {
            _ if self.serves_requests && thread.request == Phase::SetAside => false,
            Some(_) if cause == Cause::Waiting => {
                self.serves_requests || self.model.tree[thread.node].context.is_framework
            }
            Some(_) => {
                cause.is_contention() || (cause == Cause::Network && !self.awaits_program(id))
            }
            None if self.serves_requests => false,
            None => {
                cause == Cause::WaitingForGil || (cause == Cause::Waiting && self.is_programs(id))
            }
        }
    }

    fn doing(&self, id: ThreadId) -> Doing {
        let thread = &self.threads[id];
        let node = &self.model.tree[thread.node];
        let gap_ns = thread
            .next_launch_ns
            .saturating_sub(thread.free_to_launch_ns);
        let can_launch = match node.context.cause() {
            Cause::HostBusy | Cause::Unknown => true,
            Cause::Waiting => !thread
                .holder
                .and_then(|holder| self.wait_of(holder))
                .is_some_and(Cause::is_contention),
            _ => false,
        };
        let period_ns = match node.context.is_framework {
            true => MAX_FRAMEWORK_PERIOD_NS,
            false => MAX_LAUNCH_PERIOD_NS,
        };
        Doing {
            node: thread.node,
            is_launching: can_launch && gap_ns <= period_ns,
        }
    }

    /// Tells the listener of the thread's time up to now.
    fn tell(&mut self, id: ThreadId, listener: &mut impl Listener) {
        let thread = &mut self.threads[id];
        let time_ns = self
            .now_ns
            .saturating_sub(std::mem::replace(&mut thread.told_ns, self.now_ns));
        let phase = self.phase_of(Some(id));
        if time_ns <= 0 || phase == Phase::SetAside {
            return;
        }
        let own = self.doing(id);
        let mut spend = |own, behind, awaited, time_ns| {
            let stretch = Stretch {
                thread: id,
                activity: Activity { own, behind },
                awaited,
                phase,
                time_ns,
            };
            listener.spend(self, &stretch);
        };
        let holder = self.threads[id].holder;
        if own.is_launching || !self.is_to_follow(id) {
            return spend(own, None, holder, time_ns);
        }
        if holder.is_some() {
            let (waiter, last) = self.chain_from(id);
            let behind = Some(self.doing(last)).filter(|doing| !doing.node.is_root());
            return spend(self.doing(waiter), behind, Some(last), time_ns);
        }
        let guesses = self.guess_holders(id);
        if guesses.is_empty() {
            spend(own, None, None, time_ns);
        }
        for (index, guess) in (0..).zip(&guesses) {
            let share_ns = (time_ns + index) / guesses.len() as i64;
            spend(own, Some(self.doing(*guess)), Some(*guess), share_ns);
        }
    }

    /// Follows a thread's wait from holder to holder. Returns the first thread on the way that
    /// waits for the GIL or a lock, or else the thread itself; and the thread at the far end.
    fn chain_from(&self, id: ThreadId) -> (ThreadId, ThreadId) {
        let mut contender = None;
        let mut last = id;
        for _ in 0..MAX_HOPS {
            let (Some(holder), Some(cause)) = (self.threads[last].holder, self.wait_of(last))
            else {
                break;
            };
            // A thread that took the GIL and has since begun to wait for it is not holding it.
            let is_stale = contender
                .is_some_and(|contender| self.wait_of(contender) == Some(Cause::WaitingForGil));
            let leads_on = cause.is_contention() || cause == Cause::Waiting || last == id;
            if holder == id || is_stale || !leads_on {
                break;
            }
            contender = contender.or(cause.is_contention().then_some(last));
            last = holder;
        }
        (contender.unwrap_or(id), last)
    }

    /// Lists the threads that one with no known holder is likely to be waiting for: those in the
    /// user's code or in a process below its own that are working, or else that wait for the world.
    fn guess_holders(&self, id: ThreadId) -> Vec<ThreadId> {
        let process = self.threads[id].process;
        let is_for_gil = self.wait_of(id) == Some(Cause::WaitingForGil);
        let merit = |other: ThreadId| {
            let thread = &self.threads[other];
            let node = &self.model.tree[thread.node];
            let is_likely = match thread.process == process {
                true => {
                    is_for_gil
                        || node.context.is_in_users_code()
                        || node.frame.kind == Kind::Sampled
                }
                false => !is_for_gil && !self.is_programs(other),
            };
            match node.context.wait {
                _ if other == id || !is_likely => None,
                None | Some(Cause::WaitingForCore) => Some((true, node.context.is_in_users_code())),
                Some(Cause::Sleeping | Cause::FileIo | Cause::Network) if !is_for_gil => {
                    Some((false, node.context.is_in_users_code()))
                }
                Some(_) => None,
            }
        };
        let family = self.families.get(&process).map_or(&[][..], Vec::as_slice);
        let family = family.iter().copied().take(MAX_GUESSED);
        let best = family.clone().filter_map(merit).max();
        family
            .filter(|other| best.is_some() && merit(*other) == best)
            .collect()
    }
}
