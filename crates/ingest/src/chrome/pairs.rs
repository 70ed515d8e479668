//! Joins each end to its begin. Nearly all writers give a begin before its end, so they are paired
//! in the order of the file. Once an end shows that the file is out of order, as when threads flush
//! their buffers in turn, the remaining edges are sorted by time and paired at the end.

use std::collections::BTreeMap;
use std::io;

use lanescope_model::LossCode;
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use crate::collector::{Collector, Event, Lane};
use crate::slices::{self, MAX_OPEN, Reason, Skipped};

const NO_BEGIN: Reason = Reason::new(
    LossCode::SpansInexact,
    "ends of spans have no begin, and were skipped",
);
const TOO_DEEP: Reason = Reason::new(
    LossCode::EventsDropped,
    "spans began while too many were open on their thread, and were skipped",
);

/// What an end has in common with its begin.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    Thread {
        pid: u32,
        tid: u32,
    },
    /// An async span. `chain` is a hash of its category, scope and id, and is never 0. A global id
    /// has no pid.
    Async {
        pid: Option<u32>,
        chain: u64,
    },
}

impl Key {
    pub fn chain(self) -> u64 {
        if let Self::Async { chain, .. } = self {
            chain
        } else {
            0
        }
    }
}

/// A begin or an end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Edge {
    pub key: Key,
    pub tid: u32,
    /// The hash of the event's name, or `None` if it has none.
    pub name_hash: Option<u64>,
    pub time_ns: i64,
}

#[derive(Serialize, Deserialize)]
struct Begin {
    edge: Edge,
    lane: Lane,
    event: Event,
}

/// An edge that waits to be paired at the end.
#[derive(Serialize, Deserialize)]
enum Leftover {
    Begin(Begin),
    End(Edge),
}

impl Keyed for Leftover {
    type Key = (Key, i64);

    fn key(&self) -> Self::Key {
        let (Self::Begin(Begin { edge, .. }) | Self::End(edge)) = self;
        (edge.key, edge.time_ns)
    }
}

#[derive(Default)]
pub struct Pairs {
    open: BTreeMap<Key, Vec<Begin>>,
    open_count: usize,
    leftovers: Sorter<Leftover>,
    /// Whether the file is out of order, or has too many spans open to hold in memory.
    sorts_all: bool,
}

/// Finds the begin that an end belongs to: the latest of its name on its own thread, or else the
/// latest of its name, or else the latest.
fn position(open: &[Begin], end: &Edge) -> Option<usize> {
    let last = open.len().checked_sub(1)?;
    let is_namesake = |begin: &Begin| {
        end.name_hash
            .is_none_or(|hash| begin.edge.name_hash == Some(hash))
    };
    let on_its_thread = open
        .iter()
        .rposition(|begin| is_namesake(begin) && begin.edge.tid == end.tid);
    Some(
        on_its_thread
            .or_else(|| open.iter().rposition(is_namesake))
            .unwrap_or(last),
    )
}

impl Begin {
    /// Adds the finished span. `depth` is the number of open spans that began before it.
    fn close(mut self, depth: usize, end_ns: i64, collector: &mut Collector) -> io::Result<()> {
        self.event.what.rank_in_ties(depth as u32);
        collector.add_chained(
            self.lane,
            self.edge.key.chain(),
            Event {
                end_ns,
                ..self.event
            },
        )
    }
}

impl Pairs {
    pub fn begin(&mut self, edge: Edge, lane: Lane, event: Event) -> io::Result<()> {
        if self.open_count == MAX_OPEN {
            self.start_sorting()?;
        }
        if self.sorts_all {
            return self
                .leftovers
                .push(Leftover::Begin(Begin { edge, lane, event }));
        }
        self.open_count += 1;
        // Most async ids have one span.
        self.open
            .entry(edge.key)
            .or_insert_with(|| Vec::with_capacity(1))
            .push(Begin { edge, lane, event });
        Ok(())
    }

    pub fn end(&mut self, end: Edge, collector: &mut Collector) -> io::Result<()> {
        let found = self
            .open
            .get_mut(&end.key)
            .and_then(|open| Some((position(open, &end)?, open)));
        let Some((at, open)) = found.filter(|(at, open)| open[*at].edge.time_ns <= end.time_ns)
        else {
            self.start_sorting()?;
            return self.leftovers.push(Leftover::End(end));
        };
        let begin = open.remove(at);
        if open.is_empty() {
            self.open.remove(&end.key);
        }
        self.open_count -= 1;
        begin.close(at, end.time_ns, collector)
    }

    fn start_sorting(&mut self) -> io::Result<()> {
        self.sorts_all = true;
        self.open_count = 0;
        let open = std::mem::take(&mut self.open);
        open.into_values()
            .flatten()
            .try_for_each(|begin| self.leftovers.push(Leftover::Begin(begin)))
    }

    /// Pairs the leftovers. A span that never ended is kept as unfinished, up to `last_ns`.
    pub fn finish(
        mut self,
        last_ns: i64,
        collector: &mut Collector,
        skipped: &mut Skipped,
    ) -> io::Result<()> {
        self.start_sorting()?;
        let mut leftovers = self.leftovers.into_sorted()?;
        let mut open = Vec::new();
        while let Some(leftover) = leftovers.pop()? {
            let (key, _) = leftover.key();
            match leftover {
                Leftover::Begin(_) if open.len() == MAX_OPEN => skipped.add(TOO_DEEP),
                Leftover::Begin(begin) => open.push(begin),
                Leftover::End(end) => match position(&open, &end) {
                    Some(at) => open.remove(at).close(at, end.time_ns, collector)?,
                    None => skipped.add(NO_BEGIN),
                },
            }
            if leftovers.next_key().is_none_or(|(next, _)| *next != key) {
                for (depth, mut begin) in open.drain(..).enumerate() {
                    if slices::keep_unfinished(&mut begin.event.what, skipped) {
                        begin.close(depth, last_ns, collector)?;
                    }
                }
            }
        }
        Ok(())
    }
}
