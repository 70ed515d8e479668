//! Gives each item of one process a row, in which it hides no other.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::file::Writer;
use super::row::RowWriter;
use super::{Extra, Item, LabelId, Row, ThreadPart, Track};

/// Of each sort, so that many threads leave room for the devices.
const MAX_LANES: usize = 2048;
/// For the threads beyond those, of which as many as this may be in a call at once.
const MAX_SHARED_LANES: usize = 1 << 14;
const MAX_LEVELS: usize = 1024;
/// Each holds a page in memory.
const MAX_NESTED_ROWS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneId(u32);

/// An item that has to wait for all the others of its lane, which come in no order.
#[derive(Serialize, Deserialize)]
struct Loose(LaneId, i64, i64, LabelId, Extra);

impl Keyed for Loose {
    type Key = (LaneId, i64, Reverse<i64>);

    fn key(&self) -> Self::Key {
        (self.0, self.1, Reverse(self.2))
    }
}

/// A nested item of a thread that has no lane of its own.
#[derive(Serialize, Deserialize)]
struct Further {
    part: ThreadPart,
    tid: u32,
    level: usize,
    is_marker: bool,
    start_ns: i64,
    end_ns: i64,
    label: LabelId,
    extra: Extra,
}

impl Keyed for Further {
    type Key = (ThreadPart, i64, Reverse<i64>, usize);

    fn key(&self) -> Self::Key {
        (self.part, self.start_ns, Reverse(self.end_ns), self.level)
    }
}

struct Draft {
    track: Track,
    /// Two to a level. The first is for markers, which begin within one call and end within another.
    rows: Vec<RowWriter>,
}

#[derive(Default)]
pub struct Layout {
    ids: FxHashMap<Track, LaneId>,
    lanes: Vec<Draft>,
    lanes_by_kind: FxHashMap<&'static str, usize>,
    nested_rows: usize,
    loose: Sorter<Loose>,
    further: Sorter<Further>,
    /// Items that passed a limit.
    pub undrawn: u64,
}

impl Layout {
    /// `None` if there is no room for it.
    pub fn lane(&mut self, track: Track) -> Option<LaneId> {
        self.ids.get(&track).copied().or_else(|| {
            let count = self.lanes_by_kind.entry(track.kind()).or_default();
            let has_room = match track {
                Track::FurtherThreads { number, .. } => number < MAX_SHARED_LANES,
                _ => *count < MAX_LANES,
            };
            has_room.then(|| {
                *count += 1;
                self.lanes.push(Draft {
                    track: track.clone(),
                    rows: Vec::new(),
                });
                *self
                    .ids
                    .entry(track)
                    .or_insert(LaneId(self.lanes.len() as u32 - 1))
            })
        })
    }

    /// Returns false, having added nothing, if the item overlaps the last of its row or passes a limit.
    #[inline]
    pub fn nest(
        &mut self,
        lane: Option<LaneId>,
        level: usize,
        is_marker: bool,
        item: &Item,
        file: &Writer,
    ) -> bool {
        let Some(lane) = lane.filter(|_| level < MAX_LEVELS) else {
            return false;
        };
        let (rows, index) = (
            &mut self.lanes[lane.0 as usize].rows,
            2 * level + usize::from(!is_marker),
        );
        if index >= rows.len() {
            if self.nested_rows >= 2 * MAX_NESTED_ROWS && level > 0 {
                return false;
            }
            self.nested_rows += index + 1 - rows.len();
            rows.resize_with(index + 1, RowWriter::default);
        }
        let fits = rows[index].takes(item);
        if fits {
            rows[index].push(item, file);
        }
        fits
    }

    /// For a span that could not be [nested](Self::nest).
    pub fn add_overlapping(&mut self, tid: u32, item: Item) -> io::Result<()> {
        let is_shown = self.ids.contains_key(&Track::Thread {
            tid,
            part: ThreadPart::Spans,
        }) || self
            .lanes_by_kind
            .get("thread")
            .is_none_or(|count| *count < MAX_LANES);
        let own = is_shown
            .then(|| {
                self.lane(Track::Thread {
                    tid,
                    part: ThreadPart::Overlapping,
                })
            })
            .flatten();
        let lane = own.or_else(|| {
            self.lane(Track::FurtherThreads {
                part: ThreadPart::Overlapping,
                number: 0,
            })
        });
        self.add_loose(lane, item)
    }

    /// For an item of a thread that found no room for a lane. It is nested in a shared one at the end.
    pub fn add_further(
        &mut self,
        part: ThreadPart,
        tid: u32,
        level: usize,
        is_marker: bool,
        item: Item,
    ) -> io::Result<()> {
        let Item {
            start_ns,
            end_ns,
            label,
            extra,
        } = item;
        self.further.push(Further {
            part,
            tid,
            level,
            is_marker,
            start_ns,
            end_ns,
            label,
            extra,
        })
    }

    /// A server may start a thread for each request. Such threads take turns on the shared lanes, one outermost call
    /// at a time, so that their calls still nest and count in flame graphs.
    fn share_lanes(&mut self, file: &Writer) -> io::Result<()> {
        struct Turn {
            tid: u32,
            until_ns: i64,
        }
        let mut turns = BTreeMap::<ThreadPart, Vec<Turn>>::new();
        let mut latest_lanes = FxHashMap::<(ThreadPart, u32), usize>::default();
        std::mem::take(&mut self.further).drain(|further| {
            let Further {
                part,
                tid,
                level,
                is_marker,
                start_ns,
                end_ns,
                label,
                extra,
            } = further;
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
            let lane = self.lane(Track::FurtherThreads { part, number });
            let item = Item {
                start_ns,
                end_ns,
                label,
                extra,
            };
            if self.nest(lane, level, is_marker, &item, file) {
                Ok(())
            } else {
                self.add_overlapping(tid, item)
            }
        })
    }

    /// It will get the first level on which it hides no other.
    pub fn add_loose(&mut self, lane: Option<LaneId>, item: Item) -> io::Result<()> {
        self.undrawn += u64::from(lane.is_none());
        lane.map_or(Ok(()), |lane| {
            self.loose.push(Loose(
                lane,
                item.start_ns,
                item.end_ns,
                item.label,
                item.extra,
            ))
        })
    }

    /// Returns the lanes that have items.
    pub fn finish(&mut self, file: &Writer) -> io::Result<Vec<(Track, Vec<Row>)>> {
        self.share_lanes(file)?;
        let (mut loose, mut lanes) = (std::mem::take(&mut self.loose).into_sorted()?, Vec::new());
        for (id, Draft { track, mut rows }) in
            (0..).map(LaneId).zip(std::mem::take(&mut self.lanes))
        {
            let rows_per_level = if rows.is_empty() { 1 } else { 2 };
            let start_of_next = |key: Option<&<Loose as Keyed>::Key>| {
                key.filter(|key| key.0 == id).map(|key| key.1)
            };
            while start_of_next(loose.next_key()).is_some()
                && let Some(Loose(_, start_ns, mut end_ns, label, extra)) = loose.pop()?
            {
                // A reading holds until the next.
                if matches!(extra, Extra::Reading(_)) {
                    end_ns = start_of_next(loose.next_key()).unwrap_or(start_ns);
                }
                let item = Item {
                    start_ns,
                    end_ns,
                    label,
                    extra,
                };
                if rows.len() < MAX_LEVELS && !rows.iter().any(|row| row.takes(&item)) {
                    rows.push(RowWriter::default());
                }
                match rows.iter_mut().find(|row| row.takes(&item)) {
                    Some(row) => row.push(&item, file),
                    None => self.undrawn += 1,
                }
            }
            // A level that only overlapping spans would have had is left out.
            let levels = rows
                .chunks_mut(rows_per_level)
                .filter(|rows| !rows.iter().all(RowWriter::is_empty));
            let rows = (0..).zip(levels).flat_map(|(level, rows)| {
                rows.iter_mut()
                    .filter_map(move |row| std::mem::take(row).finish(level, file))
            });
            lanes.extend(
                Some((track, rows.collect::<Vec<_>>())).filter(|(_, rows)| !rows.is_empty()),
            );
        }
        Ok(lanes)
    }
}
