//! Reads a process's spans from the store so that each thread's come in order of their start.
//!
//! The store has spans in order of their ends. Within a block they are simply sorted. A span that
//! was open when a block ended is a straggler: it comes in a later block than spans that it
//! encloses. There are only about as many stragglers as blocks times the depth of the stack, so a
//! first pass sets them aside, and the second merges each into the block where it belongs.

use std::io;
use std::ops::RangeInclusive;

use lanescope_model::{Batch, ProcessId, Sites, Span, TableSet};
use lanescope_spill::{Keyed, Sorted, Sorter};
use lanescope_store::{Filter, Trace};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Item, PlayOrder};

#[derive(Serialize, Deserialize)]
struct Straggler {
    /// The block into which it is merged, counted in the order of the scan.
    block: usize,
    tid: u32,
    item: Item<()>,
}

impl Keyed for Straggler {
    type Key = (usize, u32, PlayOrder);

    fn key(&self) -> Self::Key {
        (self.block, self.tid, self.item.key())
    }
}

/// The last of a thread's spans, in the order of playing, up to and including one block.
#[derive(Clone, Copy)]
struct Frontier {
    block: usize,
    last: PlayOrder,
}

/// The spans of one process that touch a window, without the detached ones.
pub struct SpansByStart<'a> {
    trace: &'a Trace,
    filter: Filter,
    window: &'a RangeInclusive<i64>,
}

/// What is done with the spans.
pub trait Visitor {
    /// Gives the number for a span's name.
    fn label(&mut self, sites: &Sites, span: &Span) -> io::Result<u32>;
    fn visit(&mut self, tid: u32, item: Item<()>) -> io::Result<()>;
}

impl<'a> SpansByStart<'a> {
    pub fn new(trace: &'a Trace, process: ProcessId, window: &'a RangeInclusive<i64>) -> Self {
        let filter = Filter::new(TableSet::of(&["spans"])).processes(process.0..=process.0);
        Self {
            trace,
            filter: filter.touching(window.clone()),
            window,
        }
    }

    /// Returns the number of detached spans that touch the window.
    pub fn visit<E>(&self, visitor: &mut impl Visitor) -> Result<u64, E>
    where
        E: From<io::Error> + From<lanescope_store::Error>,
    {
        let mut stragglers = self.find_stragglers::<E>(visitor)?;
        let mut frontiers = FxHashMap::<u32, PlayOrder>::default();
        let mut batches = self.trace.scan(&self.filter)?;
        let mut items = Vec::new();
        let mut block = 0;
        let mut detached = 0;
        while let Some(batch) = batches.advance()? {
            detached += self.keep_wanted(batch);
            for spans in by_thread(batch) {
                let tid = spans[0].tid;
                let frontier = frontiers.get(&tid).copied();
                for span in spans.iter().filter(|span| Some(order_of(span)) >= frontier) {
                    items.push(Item::of_span(span, visitor.label(&batch.sites, span)?));
                }
                sort_by_start(&mut items);
                frontiers.extend(items.last().map(|last| (tid, last.key())));
                // Each straggler precedes the last item of its block, so none is left behind.
                for item in items.drain(..) {
                    while stragglers
                        .next_key()
                        .is_some_and(|next| *next < (block, tid, item.key()))
                        && let Some(straggler) = stragglers.pop()?
                    {
                        visitor.visit(tid, straggler.item)?;
                    }
                    visitor.visit(tid, item)?;
                }
            }
            block += 1;
        }
        Ok(detached)
    }

    fn find_stragglers<E>(&self, visitor: &mut impl Visitor) -> Result<Sorted<Straggler>, E>
    where
        E: From<io::Error> + From<lanescope_store::Error>,
    {
        let mut stragglers = Sorter::default();
        let mut frontiers = FxHashMap::<u32, Vec<Frontier>>::default();
        let mut batches = self.trace.scan(&self.filter)?;
        let mut block = 0;
        while let Some(batch) = batches.advance()? {
            self.keep_wanted(batch);
            for spans in by_thread(batch) {
                let tid = spans[0].tid;
                let earlier = frontiers.entry(tid).or_default();
                let frontier = earlier.last().map(|frontier| frontier.last);
                let mut last = None;
                for span in spans {
                    let order = order_of(span);
                    if Some(order) >= frontier {
                        last = last.max(Some(order));
                        continue;
                    }
                    let home = earlier[earlier.partition_point(|frontier| frontier.last <= order)];
                    let item = Item::of_span(span, visitor.label(&batch.sites, span)?);
                    stragglers.push(Straggler {
                        block: home.block,
                        tid,
                        item,
                    })?;
                }
                earlier.extend(last.map(|last| Frontier { block, last }));
            }
            block += 1;
        }
        Ok(stragglers.into_sorted()?)
    }

    /// Leaves the wanted spans in the batch, with each thread's together. Returns how many were
    /// removed for being detached.
    fn keep_wanted(&self, batch: &mut Batch) -> u64 {
        let mut detached = 0;
        batch.spans.retain(|span| {
            let touches =
                span.start_ns <= *self.window.end() && span.end_ns >= *self.window.start();
            detached += u64::from(touches && span.detached);
            touches && !span.detached
        });
        if !batch.spans.is_sorted_by_key(|span| span.tid) {
            batch.spans.sort_by_key(|span| span.tid);
        }
        detached
    }
}

fn by_thread(batch: &Batch) -> impl Iterator<Item = &[Span]> {
    batch.spans.chunk_by(|span, next| span.tid == next.tid)
}

#[inline]
fn order_of(span: &Span) -> PlayOrder {
    Item::<()>::of_span(span, 0).key()
}

/// Sorts items that mostly come in order of their ends.
///
/// Going backwards, an item is met before those within it, and must be placed before them. So it
/// waits on a stack until one comes that starts earlier. That takes linear time, and leaves
/// items that nest sorted, which the general sort then only has to confirm.
fn sort_by_start(items: &mut Vec<Item<()>>) {
    let mut last_first = Vec::with_capacity(items.len());
    let mut waiting = Vec::<Item<()>>::new();
    while let Some(item) = items.pop() {
        while let Some(later) = waiting.pop_if(|top| top.start_ns > item.start_ns) {
            last_first.push(later);
        }
        waiting.push(item);
    }
    items.append(&mut waiting);
    items.extend(last_first.into_iter().rev());
    items.sort_by_key(Item::key);
}
