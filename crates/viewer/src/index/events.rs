//! The spans, ops and counter readings of the store, a block at a time, as the index refers to
//! them.
//!
//! A block's events are arranged by series, so that the neighbours in a strip are neighbours in the
//! block too. The arrangement depends only on the block, so it is the same when the index is built
//! and when it is read.

use std::collections::VecDeque;
use std::hash::Hash;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use lanescope_model::{Batch, ProcessId, SpanKind, TableSet};
use lanescope_store::{Block, Filter, Trace};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::file::{Extent, Reader, Writer, damaged};
use super::labels::{Label, LabelId, LabelIds, Labeller, Labels};
use super::strip::{Burst, Item};
use crate::time::{Origin, Window};

/// A burst lasts at most this part of the time that its thread or stream covers in the block.
///
/// A picture reads a block only for a burst that is wider than a pixel, and the block then fills at
/// least this many pixels. So a thread on a screen of 2,560 pixels reads some 20 blocks at most, at
/// any zoom. A larger number would make that fewer, and the index larger.
const GRAINS_PER_BLOCK: i64 = 128;
/// The events of the latest blocks that are kept in memory, at 24 bytes each.
const MAX_CACHED_EVENTS: usize = 1 << 20;

/// Where the store has an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventRef {
    /// The block's place among those that the index was built from.
    pub block: u32,
    /// The event's place in the [`ArrangedBlock`].
    pub position: u32,
}

impl EventRef {
    pub fn after(self, count: u32) -> Self {
        Self {
            position: self.position + count,
            ..self
        }
    }
}

/// A row of a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreRow {
    Span(usize),
    Op(usize),
    Counter(usize),
}

/// Events of one block that mostly share a strip: a thread's calls or markers of one depth, a
/// stream's ops, or a counter's readings.
pub struct Series {
    /// The first of its rows, which says what the series is.
    pub first_row: StoreRow,
    pub positions: Range<u32>,
    /// The longest that a burst of these events may last.
    pub grain_ns: i64,
}

#[derive(Clone, Copy)]
struct Event {
    start_ns: i64,
    end_ns: i64,
    label: LabelId,
    /// This counts through the block's spans, then its ops, and then its counters.
    row: u32,
}

pub struct ArrangedBlock {
    number: u32,
    events: Vec<Event>,
    pub series: Vec<Series>,
    span_count: usize,
    op_count: usize,
    /// The value of each row of `counters`.
    readings: Vec<f64>,
}

impl ArrangedBlock {
    pub fn new(
        number: u32,
        batch: &Batch,
        origin: Origin,
        labeller: &mut Labeller,
        ids: &impl LabelIds,
    ) -> Self {
        let mut block = Self {
            number,
            events: Vec::with_capacity(
                batch.spans.len() + batch.device_ops.len() + batch.counters.len(),
            ),
            series: Vec::new(),
            span_count: batch.spans.len(),
            op_count: batch.device_ops.len(),
            readings: batch.counters.iter().map(|counter| counter.value).collect(),
        };
        let times = |start_ns: i64, end_ns: i64| {
            [start_ns, end_ns.max(start_ns)].map(|time_ns| origin.to_page(time_ns))
        };
        block.add_table(
            &batch.spans,
            |span| span.tid,
            |span| (span.depth, span.kind == SpanKind::Marker, span.detached),
            |span| {
                (
                    times(span.start_ns, span.end_ns),
                    labeller.of_span(span, &batch.sites, ids),
                )
            },
        );
        block.add_table(
            &batch.device_ops,
            |op| (&*op.device, op.stream),
            |_| (),
            |op| {
                (
                    times(op.start_ns, op.end_ns),
                    labeller.of_op(op, &batch.sites, ids),
                )
            },
        );
        let mut label = None;
        block.add_table(
            &batch.counters,
            |counter| (&counter.device, &counter.name, &counter.unit),
            |_| (),
            |counter| {
                let label = label.get_or_insert_with(|| ids.id(Label::new("counter", "")));
                (times(counter.time_ns, counter.time_ns), *label)
            },
        );
        block
    }

    /// Appends one table's rows with a counting sort, which keeps their order within a series.
    /// Rows have the same series if they have the same `owner` and the same `part`.
    fn add_table<'a, R, O: Copy + Hash + Eq, P: Hash + Eq>(
        &mut self,
        rows: &'a [R],
        owner: impl Fn(&'a R) -> O,
        part: impl Fn(&R) -> P,
        mut times_and_label: impl FnMut(&R) -> ([i64; 2], LabelId),
    ) {
        let base = self.events.len() as u32;
        let mut numbers = FxHashMap::default();
        let mut counts = Vec::<u32>::new();
        let series_of_rows = rows.iter().map(|row| {
            let number = *numbers
                .entry((owner(row), part(row)))
                .or_insert(counts.len());
            if number == counts.len() {
                counts.push(0);
            }
            counts[number] += 1;
            number
        });
        let series_of_rows: Vec<_> = series_of_rows.collect();

        let mut end = base;
        let empty_ranges = counts.iter().map(|count| {
            end += count;
            end - count..end - count
        });
        let mut filled: Vec<_> = empty_ranges.collect();
        let blank = Event {
            start_ns: 0,
            end_ns: 0,
            label: LabelId(0),
            row: 0,
        };
        self.events.resize(self.events.len() + rows.len(), blank);
        for ((row, number), row_number) in rows.iter().zip(series_of_rows).zip(base..) {
            let ([start_ns, end_ns], label) = times_and_label(row);
            self.events[filled[number].end as usize] = Event {
                start_ns,
                end_ns,
                label,
                row: row_number,
            };
            filled[number].end += 1;
        }

        // Only ends count, since a span may have begun long before its block.
        let owner_of = |positions: &Range<u32>| {
            owner(&rows[(self.events[positions.start as usize].row - base) as usize])
        };
        let mut covered = FxHashMap::default();
        for positions in &filled {
            let [first_ns, last_ns] = covered
                .entry(owner_of(positions))
                .or_insert([i64::MAX, i64::MIN]);
            for event in &self.events[positions.start as usize..positions.end as usize] {
                *first_ns = event.end_ns.min(*first_ns);
                *last_ns = event.end_ns.max(*last_ns);
            }
        }
        let series = filled.into_iter().map(|positions| {
            let [first_ns, last_ns] = covered[&owner_of(&positions)];
            Series {
                first_row: self.row_of(&self.events[positions.start as usize]),
                positions,
                grain_ns: (last_ns - first_ns) / GRAINS_PER_BLOCK,
            }
        });
        let mut series: Vec<_> = series.collect();
        self.series.append(&mut series);
    }

    #[inline]
    fn row_of(&self, event: &Event) -> StoreRow {
        let row = event.row as usize;
        match row.checked_sub(self.span_count) {
            None => StoreRow::Span(row),
            Some(op) if op < self.op_count => StoreRow::Op(op),
            Some(further) => StoreRow::Counter(further - self.op_count),
        }
    }

    /// The events at some positions. A counter's reading has no length yet.
    #[inline]
    pub fn items(&self, positions: Range<u32>) -> impl Iterator<Item = Item> {
        let events = self
            .events
            .get(positions.start as usize..positions.end as usize)
            .unwrap_or_default();
        events.iter().zip(positions).map(|(event, position)| Item {
            start_ns: event.start_ns,
            end_ns: event.end_ns,
            label: event.label,
            reading: match self.row_of(event) {
                StoreRow::Counter(row) => Some(self.readings[row]),
                _ => None,
            },
            event: Some(EventRef {
                block: self.number,
                position,
            }),
        })
    }

    /// Writes what a search needs to know of the events that are short enough to be in bursts.
    pub fn write_digest(&self, file: &Writer) -> Option<BlockDigest> {
        let mut longest = FxHashMap::<LabelId, i64>::default();
        let mut window = Window {
            from_ns: i64::MAX,
            to_ns: i64::MIN,
        };
        for series in &self.series {
            for item in self.items(series.positions.clone()) {
                // A reading lasts until the next, which may be in another block.
                let duration_ns = item.reading.map_or(item.duration_ns(), |_| series.grain_ns);
                if duration_ns <= series.grain_ns {
                    let longest_ns = longest.entry(item.label).or_default();
                    *longest_ns = duration_ns.max(*longest_ns);
                    window.from_ns = window.from_ns.min(item.start_ns);
                    window.to_ns = window.to_ns.max(item.start_ns + duration_ns);
                }
            }
        }
        (!longest.is_empty()).then(|| BlockDigest {
            block: self.number,
            window,
            longest: file.append_value(&longest),
        })
    }
}

/// What a block's bursts may hold. With it, a search reads only the blocks that could have a match.
#[derive(Serialize, Deserialize)]
pub struct BlockDigest {
    pub block: u32,
    /// All of the block's bursts lie within this.
    pub window: Window,
    longest: Extent,
}

impl BlockDigest {
    /// Each label that the bursts may have, with a duration that none of its events there exceeds.
    pub fn longest_by_label(&self, file: &Reader) -> std::io::Result<Vec<(LabelId, i64)>> {
        file.value(self.longest)
    }
}

/// Reads single events from the store, through a small cache of arranged blocks.
pub struct Events {
    trace: Trace,
    blocks: Vec<Block>,
    pub labels: Labels,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// The block that was used longest ago comes first.
    blocks: VecDeque<Arc<ArrangedBlock>>,
    labeller: Labeller,
}

impl Events {
    pub fn new(trace: Trace, blocks: Vec<Block>, labels: Labels) -> Self {
        Self {
            trace,
            blocks,
            labels,
            cache: Mutex::default(),
        }
    }

    pub fn process_of(&self, block: u32) -> Option<ProcessId> {
        self.blocks.get(block as usize).map(Block::process)
    }

    fn read(&self, block: u32) -> Result<Batch> {
        let filter = Filter::new(TableSet::of(&["spans", "device_ops", "counters"]));
        Ok(self.trace.read(
            self.blocks.get(block as usize).ok_or_else(damaged)?,
            &filter,
        )?)
    }

    fn arranged(&self, number: u32) -> Result<Arc<ArrangedBlock>> {
        let Cache { blocks, labeller } =
            &mut *self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = blocks
            .iter()
            .rposition(|block| block.number == number)
            .and_then(|at| blocks.remove(at));
        let block = match cached {
            Some(block) => block,
            None => {
                let origin = Origin::of(&self.trace);
                let block =
                    ArrangedBlock::new(number, &self.read(number)?, origin, labeller, &self.labels);
                let mut kept = block.events.len()
                    + blocks.iter().map(|block| block.events.len()).sum::<usize>();
                while kept > MAX_CACHED_EVENTS
                    && let Some(oldest) = blocks.pop_front()
                {
                    kept -= oldest.events.len();
                }
                Arc::new(block)
            }
        };
        blocks.push_back(block.clone());
        Ok(block)
    }

    /// The burst's items, in order of time.
    pub fn items_of(&self, burst: &Burst) -> Result<Vec<Item>> {
        let positions = burst.first.position..burst.first.position.saturating_add(burst.count);
        let mut items: Vec<_> = self.arranged(burst.first.block)?.items(positions).collect();
        if burst.summary.readings.is_some() {
            let mut next_ns = burst.summary.end_ns;
            for reading in items.iter_mut().rev() {
                reading.end_ns = std::mem::replace(&mut next_ns, reading.start_ns);
            }
        }
        Ok(items)
    }

    /// The batch that holds an event, and the event's row in it.
    pub fn row(&self, event: EventRef) -> Result<(Batch, StoreRow)> {
        let block = self.arranged(event.block)?;
        let row = block.row_of(
            block
                .events
                .get(event.position as usize)
                .ok_or_else(damaged)?,
        );
        Ok((self.read(event.block)?, row))
    }

    /// The item for a row of one of the store's blocks.
    pub fn item_of_row(&self, block: &Block, row: StoreRow) -> Result<Option<Item>> {
        let Some(number) = self
            .blocks
            .iter()
            .position(|known| known.number() == block.number())
        else {
            return Ok(None);
        };
        let block = self.arranged(number as u32)?;
        let position = block
            .events
            .iter()
            .position(|event| block.row_of(event) == row);
        Ok(position.and_then(|position| block.items(position as u32..position as u32 + 1).next()))
    }
}
