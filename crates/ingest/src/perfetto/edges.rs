//! Collects the begins, ends and values of a file on the trace's clock, to be sorted by track and
//! time.

use std::collections::BTreeMap;
use std::io;

use lanescope_model::LossCode;
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::clocks::{Clocks, Time};
use super::slice::Slice;
use super::tracks::{ThreadId, Track};
use crate::collector::{FlowPoint, Name};
use crate::slices::{Reason, Skipped};

/// The begin or the end of a slice, a whole slice, a counter's value, or a point of a flow.
#[derive(Serialize, Deserialize)]
pub struct Edge {
    pub track: Track,
    pub time_ns: i64,
    /// The thread that wrote it, for an asynchronous legacy event.
    pub writer: Option<ThreadId>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    Begin {
        slice: Slice,
        name_hash: u64,
    },
    End {
        name_hash: Option<u64>,
    },
    Whole {
        slice: Slice,
        duration_ns: i64,
    },
    /// A counter's value. Only a legacy counter has a name that is not its track's.
    Value {
        name: Option<Name>,
        value: f64,
    },
    Flow {
        flow: u64,
        point: FlowPoint,
    },
}

/// The sort is stable, so edges of one time keep the order of the file.
impl Keyed for Edge {
    type Key = (Track, i64);

    fn key(&self) -> Self::Key {
        (self.track, self.time_ns)
    }
}

impl Edge {
    pub fn new(track: Track, time: Time, kind: Kind) -> Self {
        Self {
            track,
            time_ns: time.ns,
            writer: None,
            kind,
        }
    }
}

/// An edge whose time is still on the clock with this id.
#[derive(Serialize, Deserialize)]
struct OnClock(u32, Edge);

impl Keyed for OnClock {
    type Key = ();

    fn key(&self) {}
}

#[derive(Default)]
pub struct Edges {
    pub clocks: Clocks,
    placed: Sorter<Edge>,
    /// The edges that wait for a snapshot of their clock.
    early: Sorter<OnClock>,
    /// For each sequence, a begin whose end should come next.
    held: BTreeMap<u32, OnClock>,
    last_ns: Option<i64>,
}

impl Edges {
    pub fn add(&mut self, clock: u32, edge: Edge) -> io::Result<()> {
        match self.clocks.on_trace_clock(Time {
            clock,
            ns: edge.time_ns,
        }) {
            Some(time_ns) => self.place(Edge { time_ns, ..edge }),
            None => self.early.push(OnClock(clock, edge)),
        }
    }

    fn place(&mut self, edge: Edge) -> io::Result<()> {
        let duration_ns = if let Kind::Whole { duration_ns, .. } = edge.kind {
            duration_ns
        } else {
            0
        };
        self.last_ns = self.last_ns.max(Some(edge.time_ns + duration_ns));
        self.placed.push(edge)
    }

    /// Adds an edge, and with `writes_pairs` joins it at once to a begin that came just before.
    ///
    /// Some writers put each end right after its begin. Their slices may half overlap on one track,
    /// and would swap ends if they were paired by time.
    pub fn add_from(
        &mut self,
        sequence: u32,
        clock: u32,
        edge: Edge,
        writes_pairs: bool,
    ) -> io::Result<()> {
        if let Some(OnClock(held_clock, begin)) = self.held.remove(&sequence) {
            if let (Kind::Begin { slice, .. }, Kind::End { .. }) = (begin.kind, edge.kind)
                && (held_clock, begin.track) == (clock, edge.track)
                && let Some(Time {
                    ns: duration_ns @ 0..,
                    ..
                }) = Time::new(clock, edge.time_ns - begin.time_ns)
            {
                return self.add(
                    clock,
                    Edge {
                        kind: Kind::Whole { slice, duration_ns },
                        ..begin
                    },
                );
            }
            self.add(held_clock, begin)?;
        }
        if writes_pairs && matches!(edge.kind, Kind::Begin { .. }) {
            self.held.insert(sequence, OnClock(clock, edge));
            return Ok(());
        }
        self.add(clock, edge)
    }

    /// Returns all edges, and the last time that any reaches.
    pub fn finish(mut self, skipped: &mut Skipped) -> io::Result<(Sorter<Edge>, i64)> {
        for OnClock(clock, begin) in std::mem::take(&mut self.held).into_values() {
            self.add(clock, begin)?;
        }
        let ignored = "readings of clocks came after too many others, so later times may be off";
        skipped.add_many(
            Reason::new(LossCode::BadTimes, ignored),
            self.clocks.ignored,
        );
        // A file that is all on one clock needs no snapshot.
        let is_alone = self.last_ns.is_none();
        let mut first_clock = None;
        std::mem::take(&mut self.early).drain(|OnClock(clock, edge)| {
            let time_ns = self.clocks.on_trace_clock(Time { clock, ns: edge.time_ns });
            let is_only_clock = *first_clock.get_or_insert(clock) == clock && is_alone;
            if time_ns.is_none() && !is_only_clock {
                skipped.add(Reason::new(
                    LossCode::BadTimes,
                    "events are on a clock that no snapshot relates to the others, so their times may be off",
                ));
            }
            self.place(Edge { time_ns: time_ns.unwrap_or(edge.time_ns), ..edge })
        })?;
        Ok((self.placed, self.last_ns.unwrap_or(0)))
    }
}
