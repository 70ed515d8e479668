//! Builds the index from the store, in three passes that run at the same time: one for the summary
//! and the causes, one for the lanes of events, and one for the flame graph of calls.

use std::fs::File;
use std::io;
use std::thread::{self, ScopedJoinHandle};

use anyhow::Result;
use lanescope_analysis::chart::{self, Chart};
use lanescope_analysis::summary::Summary;
use lanescope_analysis::why::Explanation;
use lanescope_analysis::{Error, observe};
use lanescope_model::{Batch, Process, Sample, Site, SiteCache, Sites, Span, SpanKind, TableSet};
use lanescope_store::{Block, Filter, Trace};
use rustc_hash::FxHashMap;

use super::causes::CauseLanes;
use super::events::{ArrangedBlock, BlockDigest, StoreRow};
use super::file::Writer;
use super::labels::Interner;
use super::layout::{Drawn, Entry, LaneId, Layout, Nesting};
use super::{Catalogue, Item, Label, LabelId, LabelIds, Labeller, Lane, LaneKey, ThreadPart};
use crate::flames::Flames;
use crate::overview;
use crate::time::{Origin, Window};

/// The processes that each pass reads at once. Their number bounds the memory.
const MAX_WORKERS: usize = 4;

/// Selects the blocks that the index is built from.
pub fn filter() -> Filter {
    Filter::new(TableSet::of(&[
        "spans",
        "device_ops",
        "counters",
        "samples",
        "threads",
    ]))
}

/// What all workers write to.
pub struct Shared {
    pub file: Writer,
    pub labels: Interner,
    origin: Origin,
}

impl Shared {
    /// Makes an item that is no row of the store, from times of the trace.
    pub fn derived_item(&self, start_ns: i64, end_ns: i64, label: LabelId) -> Item {
        Item {
            start_ns: self.origin.to_page(start_ns),
            end_ns: self.origin.to_page(end_ns.max(start_ns)),
            label,
            reading: None,
            event: None,
        }
    }
}

/// What the three passes give.
struct Parts {
    summary: Summary,
    explanation: Explanation,
    drawn: Drawn,
    digests: Vec<BlockDigest>,
    flames: Flames,
}

/// Fills `file`, which is empty. `blocks` are those that [`filter`] selects.
pub fn write(trace: &Trace, blocks: &[Block], file: &File) -> io::Result<()> {
    let shared = Shared {
        file: Writer::new(file.try_clone()?),
        labels: Interner::default(),
        origin: Origin::of(trace),
    };
    let parts = read(trace, blocks, &shared);
    // The store tries another folder if this file fails, so no other failure may look like that.
    shared.file.check()?;
    let Parts {
        summary,
        explanation,
        drawn,
        digests,
        mut flames,
    } = parts.map_err(other_failure)?;
    let Drawn { mut lanes, undrawn } = drawn;
    lanes.retain(|lane| lane.key != LaneKey::Causes || explanation.devices.is_empty());
    sort_lanes(&mut lanes, trace);

    let Shared { file, labels, .. } = shared;
    let labels = labels.into_labels();
    let written = file.reader()?;
    let flames = flames
        .add_samples(trace, &lanes, &written, Window::ALL)
        .and_then(|()| flames.into_json(&labels))
        .map_err(other_failure)?;
    let flames = file.append(&flames);
    let overview = file.append(&overview::to_json(
        trace,
        summary,
        explanation,
        &lanes,
        undrawn,
    ));
    file.finish(&Catalogue {
        labels,
        lanes,
        digests,
        overview,
        flames,
    })
}

/// An I/O error that is not the index's own comes from a temporary file.
fn other_failure(error: anyhow::Error) -> io::Error {
    match error.downcast::<io::Error>() {
        Ok(cause) => io::Error::other(Error::Spill(cause)),
        Err(error) => io::Error::other(error),
    }
}

fn read(trace: &Trace, blocks: &[Block], shared: &Shared) -> Result<Parts> {
    // The passes take about as long as each other, so one of them shows the progress of all.
    let counted = trace;
    let trace = &trace.without_progress();
    thread::scope(|scope| {
        let causes = scope.spawn(|| observe(counted, || CauseLanes::new(shared)));
        let flames = scope.spawn(|| {
            trace.share_out_processes(MAX_WORKERS, Flames::default, |flames, process| {
                flames.add_calls(trace, process, Window::ALL, &shared.labels)
            })
        });
        let events =
            trace.share_out_processes(MAX_WORKERS, EventLanes::default, |lanes, process| {
                lanes.add_process(trace, process, blocks, shared)
            });
        let (summary, explanation, causes) = join(causes)?;
        let mut parts = Parts {
            summary,
            explanation,
            drawn: causes.drawn,
            digests: Vec::new(),
            flames: Flames::default(),
        };
        for mut lanes in events? {
            parts.drawn.merge(lanes.drawn);
            parts.digests.append(&mut lanes.digests);
        }
        parts.digests.sort_by_key(|digest| digest.block);
        join(flames)?
            .into_iter()
            .for_each(|flames| parts.flames.merge(flames));
        Ok(parts)
    })
}

fn join<T>(worker: ScopedJoinHandle<T>) -> T {
    worker
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Ranks come in order. Within a process, devices come before threads, and the main thread first.
fn sort_lanes(lanes: &mut [Lane], trace: &Trace) {
    lanes.sort_by_cached_key(|lane| {
        let process = trace.process(lane.process);
        let place = match &lane.key {
            // The length of the name puts device 10 after device 9.
            LaneKey::Device { device, .. } => (0, device.len()),
            LaneKey::Causes => (0, 0),
            LaneKey::Thread { tid, .. } => (1, usize::from(*tid != process.pid)),
            LaneKey::FurtherThreads { .. } | LaneKey::Counter { .. } => (2, 0),
        };
        (
            process.rank.is_none(),
            process.rank,
            process.id,
            place,
            lane.key.clone(),
        )
    });
}

/// The lanes of spans, ops, counters and samples that one worker has made.
#[derive(Default)]
struct EventLanes {
    drawn: Drawn,
    digests: Vec<BlockDigest>,
}

impl EventLanes {
    fn add_process(
        &mut self,
        trace: &Trace,
        process: &Process,
        blocks: &[Block],
        shared: &Shared,
    ) -> Result<()> {
        let filter = filter();
        let mut drawing = Drawing {
            shared,
            layout: Layout::default(),
            sample_labels: SiteCache::default(),
            charts: FxHashMap::default(),
        };
        let mut labeller = Labeller::default();
        let mut thread_names = FxHashMap::default();
        let first = blocks.partition_point(|block| block.process() < process.id);
        let own = blocks[first..]
            .iter()
            .take_while(|block| block.process() == process.id);
        for (number, block) in (first as u32..).zip(own) {
            let batch = trace.read(block, &filter)?;
            let arranged =
                ArrangedBlock::new(number, &batch, shared.origin, &mut labeller, &shared.labels);
            drawing.add_events(&arranged, &batch)?;
            self.digests.extend(arranged.write_digest(&shared.file));
            for sample in &batch.samples {
                drawing.add_sample(sample, &batch.sites)?;
            }
            thread_names.extend(
                batch
                    .threads
                    .into_iter()
                    .map(|thread| (thread.tid, thread.name)),
            );
            shared.file.check()?;
        }
        let mut drawn = drawing.finish(process)?;
        for lane in &mut drawn.lanes {
            if let LaneKey::Thread { tid, .. } = &lane.key {
                lane.thread_name = thread_names.get(tid).cloned();
            }
        }
        self.drawn.merge(drawn);
        Ok(())
    }
}

/// One process, while its blocks are read.
struct Drawing<'a> {
    shared: &'a Shared,
    layout: Layout,
    sample_labels: SiteCache<LabelId>,
    /// Each sampled thread's lane and flame chart, by its tid.
    charts: FxHashMap<u32, (Option<LaneId>, Chart<LabelId>)>,
}

impl Drawing<'_> {
    fn add_events(&mut self, block: &ArrangedBlock, batch: &Batch) -> io::Result<()> {
        for series in &block.series {
            let items = block.items(series.positions.clone());
            let entries = items.map(|item| Entry {
                item,
                grain_ns: series.grain_ns,
            });
            let key = match series.first_row {
                StoreRow::Span(row) => {
                    self.add_spans(&batch.spans[row], entries)?;
                    continue;
                }
                StoreRow::Op(row) => {
                    let op = &batch.device_ops[row];
                    LaneKey::Device {
                        device: (*op.device).into(),
                        stream: Some(op.stream),
                    }
                }
                StoreRow::Counter(row) => {
                    let counter = &batch.counters[row];
                    LaneKey::Counter {
                        device: counter.device.as_deref().map(Into::into),
                        name: counter.name.as_str().into(),
                        unit: counter.unit.as_deref().map(Into::into),
                    }
                }
            };
            let lane = self.layout.lane(key);
            for entry in entries {
                let is_drawable = entry.item.reading.is_none_or(f64::is_finite);
                self.layout
                    .add_unplaced(lane.filter(|_| is_drawable), entry)?;
            }
        }
        Ok(())
    }

    /// Adds the spans of one series, which all have the thread, depth and family of `first`.
    fn add_spans(&mut self, first: &Span, entries: impl Iterator<Item = Entry>) -> io::Result<()> {
        let Span { tid, detached, .. } = *first;
        let nesting = Nesting {
            level: first.depth as usize,
            is_marker: first.kind == SpanKind::Marker,
        };
        let lane = self.layout.lane(LaneKey::Thread {
            tid,
            part: ThreadPart::Spans,
        });
        for entry in entries {
            if lane.is_none() && !detached {
                self.layout
                    .add_laneless(ThreadPart::Spans, tid, nesting, entry)?;
            } else if detached || !self.layout.nest(lane, nesting, &entry, &self.shared.file) {
                self.layout.add_overlapping(tid, entry)?;
            }
        }
        Ok(())
    }

    fn add_sample(&mut self, sample: &Sample, sites: &Sites) -> io::Result<()> {
        let ids = &self.shared.labels;
        let label_of = |site: &Site| ids.id(Label::new("sample", &site.name).at(site));
        let functions = sample
            .functions
            .iter()
            .map(|function| self.sample_labels.get(sites, *function, label_of));
        let waiting = (!sample.on_cpu).then(|| ids.id(Label::new("sample", Sample::WAITING)));
        let stack: Vec<_> = functions.chain(waiting).collect();
        let key = LaneKey::Thread {
            tid: sample.tid,
            part: ThreadPart::Samples,
        };
        let (lane, chart) = self
            .charts
            .entry(sample.tid)
            .or_insert_with(|| (self.layout.lane(key), Chart::default()));
        let lane = *lane;
        let ended = chart.add(sample, &stack);
        self.add_slices(sample.tid, lane, ended)
    }

    fn add_slices(
        &mut self,
        tid: u32,
        lane: Option<LaneId>,
        slices: Vec<chart::Slice<LabelId>>,
    ) -> io::Result<()> {
        for slice in slices {
            let entry = Entry::derived(self.shared.derived_item(
                slice.start_ns,
                slice.end_ns,
                slice.function,
            ));
            let nesting = Nesting::of_call(slice.depth);
            if lane.is_none() {
                self.layout
                    .add_laneless(ThreadPart::Samples, tid, nesting, entry)?;
            } else if !self.layout.nest(lane, nesting, &entry, &self.shared.file) {
                self.layout.undrawn += 1;
            }
        }
        Ok(())
    }

    fn finish(mut self, process: &Process) -> io::Result<Drawn> {
        for (tid, (lane, chart)) in std::mem::take(&mut self.charts) {
            self.add_slices(tid, lane, chart.finish())?;
        }
        self.layout.finish(process.id, &self.shared.file)
    }
}
