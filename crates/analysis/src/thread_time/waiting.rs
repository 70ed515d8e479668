//! Finds the time in which each thread of a process imported or waited, and the calls that it was in.
//!
//! A wait may be known in several ways at once: as a row of `waits`, as a call of a function that is
//! known to wait, and as a sample off the CPU. Each moment is in at most one [`Piece`].

use std::cmp::Reverse;
use std::io;

use lanescope_model::{Holder, Sample, Span, SpanKind, ThreadWait, WaitKind};
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::{FunctionId, Purpose};

/// A wait within a shorter call is charged to that call's caller.
const SHORTEST_CALL_NS: i64 = 100_000;

#[derive(Serialize, Deserialize)]
struct Event {
    tid: u32,
    start_ns: i64,
    end_ns: i64,
    depth: u32,
    what: What,
}

#[derive(Serialize, Deserialize)]
enum What {
    Call(Call),
    /// A marker or a sample, which tells the purpose but is no call.
    Sign(Purpose),
    Wait(Blocked),
    OffCpu,
    /// The main thread is waiting for this one.
    Awaited,
}

impl Keyed for Event {
    type Key = (u32, i64, Reverse<i64>, u32);

    fn key(&self) -> Self::Key {
        (self.tid, self.start_ns, Reverse(self.end_ns), self.depth)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Call {
    pub function: FunctionId,
    pub purpose: Purpose,
    /// Whether a call of the same function encloses this one.
    pub is_recursive: bool,
}

/// What a row of `waits` says of a piece.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Blocked {
    pub kind: WaitKind,
    pub holder: Option<Holder>,
}

/// A stretch in which a thread imported or waited, and in which nothing about that changed.
pub struct Piece<'a> {
    pub tid: u32,
    pub start_ns: i64,
    pub end_ns: i64,
    /// The long calls that the thread was in, from the outermost.
    pub calls: &'a [Call],
    pub is_import: bool,
    /// The thread was in a call whose purpose is [`Purpose::Idle`].
    pub is_idle: bool,
    pub is_synchronizing: bool,
    pub blocked: Option<Blocked>,
    pub is_off_cpu: bool,
    /// The process's main thread was waiting for this one.
    pub is_awaited: bool,
}

impl Piece<'_> {
    /// Whether the thread had work to do, and waited only for a core or the GIL.
    pub fn is_ready(&self) -> bool {
        let kind = self.blocked.map(|blocked| blocked.kind);
        matches!(kind, Some(WaitKind::Core | WaitKind::Gil))
            && !(self.is_idle || self.is_synchronizing)
    }

    pub fn is_waiting(&self) -> bool {
        self.is_idle || self.is_synchronizing || self.blocked.is_some() || self.is_off_cpu
    }
}

/// Gathers the events of one process.
#[derive(Default)]
pub struct Waiting(Sorter<Event>);

impl Waiting {
    /// Whether a span is long enough for a wait to be charged to it.
    #[inline]
    pub fn is_long(span: &Span) -> bool {
        span.duration_ns() >= SHORTEST_CALL_NS
    }

    /// Takes a span that is long, or whose purpose is not work.
    pub fn add_span(
        &mut self,
        span: &Span,
        function: FunctionId,
        purpose: Purpose,
    ) -> io::Result<()> {
        let what = match span.kind {
            _ if span.detached => return Ok(()),
            SpanKind::Marker if purpose == Purpose::Work => return Ok(()),
            SpanKind::Marker => What::Sign(purpose),
            _ => What::Call(Call {
                function,
                purpose,
                is_recursive: span.recursive,
            }),
        };
        self.0.push(Event {
            tid: span.tid,
            start_ns: span.start_ns,
            end_ns: span.end_ns,
            depth: span.depth,
            what,
        })
    }

    /// Takes a wait in the process whose main thread is `main`.
    pub fn add_wait(&mut self, wait: &ThreadWait, main: Holder) -> io::Result<()> {
        let ThreadWait { kind, holder, .. } = *wait;
        let awaited = holder.filter(|holder| {
            wait.tid == main.tid && holder.process == main.process && kind != WaitKind::Gil
        });
        if let Some(holder) = awaited {
            self.push(holder.tid, wait.start_ns, wait.end_ns, What::Awaited)?;
        }
        let what = What::Wait(Blocked { kind, holder });
        self.push(wait.tid, wait.start_ns, wait.end_ns, what)
    }

    pub fn add_sample(&mut self, sample: &Sample, purpose: Purpose) -> io::Result<()> {
        let what = match purpose {
            Purpose::Work if sample.on_cpu => return Ok(()),
            Purpose::Work => What::OffCpu,
            _ => What::Sign(purpose),
        };
        let start_ns = sample.time_ns.saturating_sub(sample.weight_ns);
        self.push(sample.tid, start_ns, sample.time_ns, what)
    }

    fn push(&mut self, tid: u32, start_ns: i64, end_ns: i64, what: What) -> io::Result<()> {
        self.0.push(Event {
            tid,
            start_ns,
            end_ns,
            depth: u32::MAX,
            what,
        })
    }

    /// Gives `visit` the pieces of one thread after another, each thread's in order of time.
    pub fn sweep(self, mut visit: impl FnMut(&Piece) -> io::Result<()>) -> io::Result<()> {
        let mut current: Option<Thread> = None;
        self.0.drain(|event| {
            if let Some(mut finished) = current.take_if(|thread| thread.tid != event.tid) {
                finished.advance_to(i64::MAX, &mut visit)?;
            }
            let thread = current.get_or_insert_with(|| Thread::new(event.tid));
            thread.advance_to(event.start_ns, &mut visit)?;
            thread.begin(event);
            Ok(())
        })?;
        current.map_or(Ok(()), |mut last| last.advance_to(i64::MAX, &mut visit))
    }
}

/// The states that a thread can be in, several at once.
#[derive(Clone, Copy)]
enum State {
    Import,
    Idle,
    Synchronizing,
    Blocked,
    OffCpu,
    Awaited,
}

/// The state of the sweep on one thread.
struct Thread {
    tid: u32,
    now_ns: i64,
    calls: Vec<Call>,
    /// The end of each of `calls`.
    call_ends: Vec<i64>,
    /// The time until which each [`State`] holds.
    until_ns: [i64; State::Awaited as usize + 1],
    latest_wait: Option<Blocked>,
}

impl Thread {
    fn new(tid: u32) -> Self {
        Self {
            tid,
            now_ns: i64::MIN,
            calls: Vec::new(),
            call_ends: Vec::new(),
            until_ns: [i64::MIN; _],
            latest_wait: None,
        }
    }

    fn begin(&mut self, event: Event) {
        let state_of = |purpose| match purpose {
            Purpose::Work => None,
            Purpose::Import => Some(State::Import),
            Purpose::Idle => Some(State::Idle),
            Purpose::Synchronize => Some(State::Synchronizing),
        };
        let state = match event.what {
            What::Call(call) => {
                self.calls.push(call);
                self.call_ends.push(event.end_ns);
                state_of(call.purpose)
            }
            What::Sign(purpose) => state_of(purpose),
            What::Wait(blocked) => {
                self.latest_wait = Some(blocked);
                Some(State::Blocked)
            }
            What::OffCpu => Some(State::OffCpu),
            What::Awaited => Some(State::Awaited),
        };
        if let Some(state) = state {
            let until_ns = &mut self.until_ns[state as usize];
            *until_ns = event.end_ns.max(*until_ns);
        }
    }

    fn advance_to(
        &mut self,
        time_ns: i64,
        visit: &mut impl FnMut(&Piece) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            let now_ns = self.now_ns;
            while self.call_ends.pop_if(|end_ns| *end_ns <= now_ns).is_some() {
                self.calls.pop();
            }
            if now_ns >= time_ns {
                return Ok(());
            }
            let changes = self.until_ns.iter().chain(self.call_ends.last());
            let next_ns = changes.filter(|change_ns| **change_ns > now_ns).min();
            let holds = |state: State| self.until_ns[state as usize] > now_ns;
            let piece = Piece {
                tid: self.tid,
                start_ns: now_ns,
                end_ns: next_ns.map_or(time_ns, |next_ns| time_ns.min(*next_ns)),
                calls: &self.calls,
                is_import: holds(State::Import),
                is_idle: holds(State::Idle),
                is_synchronizing: holds(State::Synchronizing),
                blocked: self.latest_wait.filter(|_| holds(State::Blocked)),
                is_off_cpu: holds(State::OffCpu),
                is_awaited: holds(State::Awaited),
            };
            if piece.is_import || piece.is_waiting() {
                visit(&piece)?;
            }
            self.now_ns = piece.end_ns;
        }
    }
}
