//! Gives each item of one process a strip, in which it hides no other.
//!
//! Nested items know their level, and are written at once. Ops, overlapping spans and readings come
//! in no sure order, so they wait until the process ends, and are then sorted and packed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use lanescope_analysis::packing::{MAX_SHARED_TRACKS, Packing};
use lanescope_model::ProcessId;
use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::file::Writer;
use super::strip::StripWriter;
use super::{Item, Lane, LaneKey, LaneKind, Strip, ThreadPart};

/// The limit holds for each kind of lane, so that many threads leave room for the devices.
const MAX_LANES: usize = 2048;
/// Further threads share lanes. This many of them may be in a call at once.
const MAX_SHARED_LANES: usize = 1 << 14;
const MAX_LEVELS: usize = MAX_SHARED_TRACKS;
/// The levels of all nested lanes together. Each holds some pages in memory.
const MAX_NESTED_LEVELS: usize = 1 << 16;

/// A lane's place in its [`Layout`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneId(u32);

/// An item on its way to a strip.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Entry {
    pub item: Item,
    /// The longest that a burst with the item may last.
    pub grain_ns: i64,
}

impl Entry {
    /// For an item that is no row of the store, and so is in no burst.
    pub fn derived(item: Item) -> Self {
        Self { item, grain_ns: 0 }
    }
}

/// The strip of a lane that a nested item belongs in.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Nesting {
    pub level: usize,
    pub is_marker: bool,
}

impl Nesting {
    pub fn of_call(level: usize) -> Self {
        Self {
            level,
            is_marker: false,
        }
    }
}

/// An item that waits for all the others of its lane.
#[derive(Serialize, Deserialize)]
struct Unplaced {
    lane: LaneId,
    entry: Entry,
}

impl Keyed for Unplaced {
    type Key = (LaneId, i64, Reverse<i64>);

    fn key(&self) -> Self::Key {
        (
            self.lane,
            self.entry.item.start_ns,
            Reverse(self.entry.item.end_ns),
        )
    }
}

/// A nested item of a thread that has no lane of its own.
#[derive(Serialize, Deserialize)]
struct Laneless {
    part: ThreadPart,
    tid: u32,
    nesting: Nesting,
    entry: Entry,
}

impl Keyed for Laneless {
    type Key = (ThreadPart, i64, Reverse<i64>, usize);

    fn key(&self) -> Self::Key {
        (
            self.part,
            self.entry.item.start_ns,
            Reverse(self.entry.item.end_ns),
            self.nesting.level,
        )
    }
}

struct Draft {
    key: LaneKey,
    /// The strips of nested items, two to a level. Markers have the first of the two, since one may
    /// begin within a call and end within another.
    strips: Vec<StripWriter>,
}

#[derive(Default)]
pub struct Layout {
    ids: FxHashMap<LaneKey, LaneId>,
    lanes: Vec<Draft>,
    lanes_by_kind: FxHashMap<LaneKind, usize>,
    nested_strips: usize,
    unplaced: Sorter<Unplaced>,
    laneless: Sorter<Laneless>,
    /// The number of items that passed a limit.
    pub undrawn: u64,
}

/// The lanes of some processes.
#[derive(Default)]
pub struct Drawn {
    pub lanes: Vec<Lane>,
    /// The number of items that passed a limit.
    pub undrawn: u64,
}

impl Drawn {
    pub fn merge(&mut self, mut other: Self) {
        self.lanes.append(&mut other.lanes);
        self.undrawn += other.undrawn;
    }
}

impl Layout {
    /// Finds or makes a lane. Returns `None` if there is no room for another.
    pub fn lane(&mut self, key: LaneKey) -> Option<LaneId> {
        self.ids.get(&key).copied().or_else(|| {
            let count = self.lanes_by_kind.entry(key.kind()).or_default();
            let has_room = match key {
                LaneKey::FurtherThreads { number, .. } => number < MAX_SHARED_LANES,
                _ => *count < MAX_LANES,
            };
            has_room.then(|| {
                *count += 1;
                self.lanes.push(Draft {
                    key: key.clone(),
                    strips: Vec::new(),
                });
                *self
                    .ids
                    .entry(key)
                    .or_insert(LaneId(self.lanes.len() as u32 - 1))
            })
        })
    }

    /// Returns false, having added nothing, if the item overlaps the last of its strip or passes a
    /// limit.
    #[inline]
    pub fn nest(
        &mut self,
        lane: Option<LaneId>,
        nesting: Nesting,
        entry: &Entry,
        file: &Writer,
    ) -> bool {
        let Some(lane) = lane.filter(|_| nesting.level < MAX_LEVELS) else {
            return false;
        };
        let strips = &mut self.lanes[lane.0 as usize].strips;
        let number = 2 * nesting.level + usize::from(!nesting.is_marker);
        if number >= strips.len() {
            if self.nested_strips >= 2 * MAX_NESTED_LEVELS && nesting.level > 0 {
                return false;
            }
            self.nested_strips += number + 1 - strips.len();
            strips.resize_with(number + 1, StripWriter::default);
        }
        let fits = strips[number].takes(&entry.item);
        if fits {
            strips[number].push(&entry.item, entry.grain_ns, file);
        }
        fits
    }

    /// Adds a span that could not be [nested](Self::nest) to its thread's lane of ranges.
    pub fn add_overlapping(&mut self, tid: u32, entry: Entry) -> io::Result<()> {
        let part = ThreadPart::Overlapping;
        let is_shown = self.ids.contains_key(&LaneKey::Thread {
            tid,
            part: ThreadPart::Spans,
        }) || self
            .lanes_by_kind
            .get(&LaneKind::Thread)
            .is_none_or(|count| *count < MAX_LANES);
        let own = is_shown
            .then(|| self.lane(LaneKey::Thread { tid, part }))
            .flatten();
        let lane = own.or_else(|| self.lane(LaneKey::FurtherThreads { part, number: 0 }));
        self.add_unplaced(lane, entry)
    }

    /// Adds an item of a thread that found no room for a lane. It is nested in a shared one later.
    pub fn add_laneless(
        &mut self,
        part: ThreadPart,
        tid: u32,
        nesting: Nesting,
        entry: Entry,
    ) -> io::Result<()> {
        self.laneless.push(Laneless {
            part,
            tid,
            nesting,
            entry,
        })
    }

    /// Adds an item that will get the first level on which it hides no other.
    pub fn add_unplaced(&mut self, lane: Option<LaneId>, entry: Entry) -> io::Result<()> {
        self.undrawn += u64::from(lane.is_none());
        lane.map_or(Ok(()), |lane| self.unplaced.push(Unplaced { lane, entry }))
    }

    /// A server may start a thread for each request. Such threads take turns on the shared lanes,
    /// one outermost call at a time, so that their calls still nest.
    fn share_lanes(&mut self, file: &Writer) -> io::Result<()> {
        struct Turn {
            tid: u32,
            until_ns: i64,
        }
        let mut turns = BTreeMap::<ThreadPart, Vec<Turn>>::new();
        let mut latest_lanes = FxHashMap::<(ThreadPart, u32), usize>::default();
        std::mem::take(&mut self.laneless).drain(
            |Laneless {
                 part,
                 tid,
                 nesting,
                 entry,
             }| {
                let Item {
                    start_ns, end_ns, ..
                } = entry.item;
                let turns = turns.entry(part).or_default();
                let own = latest_lanes
                    .get(&(part, tid))
                    .copied()
                    .filter(|number| turns[*number].tid == tid);
                let free = || turns.iter().position(|turn| turn.until_ns <= start_ns);
                let number = own.or_else(free).unwrap_or(turns.len());
                if number == turns.len() {
                    turns.push(Turn {
                        tid,
                        until_ns: end_ns,
                    });
                }
                turns[number] = Turn {
                    tid,
                    until_ns: end_ns.max(turns[number].until_ns),
                };
                latest_lanes.insert((part, tid), number);
                let lane = self.lane(LaneKey::FurtherThreads { part, number });
                if self.nest(lane, nesting, &entry, file) {
                    Ok(())
                } else {
                    self.add_overlapping(tid, entry)
                }
            },
        )
    }

    /// Places the items that have waited, and returns the lanes that have any.
    pub fn finish(mut self, process: ProcessId, file: &Writer) -> io::Result<Drawn> {
        self.share_lanes(file)?;
        let mut unplaced = self.unplaced.into_sorted()?;
        let mut drawn = Drawn {
            lanes: Vec::new(),
            undrawn: self.undrawn,
        };
        for (id, Draft { key, mut strips }) in (0..).map(LaneId).zip(self.lanes) {
            let strips_per_level = if strips.is_empty() { 1 } else { 2 };
            let start_in_lane = |next: Option<&<Unplaced as Keyed>::Key>| {
                next.filter(|key| key.0 == id).map(|key| key.1)
            };
            let mut packing = Packing::new(false);
            while start_in_lane(unplaced.next_key()).is_some()
                && let Some(Unplaced {
                    entry: Entry { mut item, grain_ns },
                    ..
                }) = unplaced.pop()?
            {
                let level = if item.reading.is_some() {
                    // A reading holds until the next, so readings never overlap.
                    item.end_ns = start_in_lane(unplaced.next_key()).unwrap_or(item.start_ns);
                    0
                } else {
                    packing.place(item.start_ns, item.end_ns)
                };
                if level < MAX_LEVELS {
                    strips.resize_with(strips.len().max(level + 1), StripWriter::default);
                    strips[level].push(&item, grain_ns, file);
                } else {
                    drawn.undrawn += 1;
                }
            }
            let strips = finish_strips(strips, strips_per_level, file);
            drawn.lanes.extend(write_lane(process, key, &strips, file));
        }
        Ok(drawn)
    }
}

/// A level that only overlapping spans would have had is empty, and is left out.
fn finish_strips(mut strips: Vec<StripWriter>, per_level: usize, file: &Writer) -> Vec<Strip> {
    let levels = strips
        .chunks_mut(per_level)
        .filter(|level| !level.iter().all(StripWriter::is_empty));
    let finished = (0..).zip(levels).flat_map(|(level, strips)| {
        strips
            .iter_mut()
            .filter_map(move |strip| std::mem::take(strip).finish(level, file))
    });
    finished.collect()
}

/// Returns `None` for a lane that has no strips.
fn write_lane(process: ProcessId, key: LaneKey, strips: &[Strip], file: &Writer) -> Option<Lane> {
    let summaries = || strips.iter().map(|strip| strip.root.summary);
    Some(Lane {
        process,
        key,
        thread_name: None,
        levels: strips.last()?.level + 1,
        start_ns: summaries().map(|summary| summary.start_ns).min()?,
        end_ns: summaries().map(|summary| summary.end_ns).max()?,
        readings: summaries().next()?.readings,
        strips: file.append_value(&strips),
    })
}
