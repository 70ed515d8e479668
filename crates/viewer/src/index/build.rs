//! Builds the index, with the summary and the causes: in one pass, or in two at once where there are cores to spare.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;

use lanescope_analysis::chart::{self, Chart};
use lanescope_analysis::fold::{self, Fold};
use lanescope_analysis::summary::Summary;
use lanescope_analysis::why::{BlameId, Explanation, Observer, Piece};
use lanescope_analysis::{Error, Result, diff, observe};
use lanescope_model::{Batch, Process, Sample, Site, SiteCache, SiteRef, Sites, SpanKind};
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use super::file::Writer;
use super::labels::Interner;
use super::layout::{LaneId, Layout};
use super::{
    Catalogue, Detail, Extra, Index, Item, Label, LabelId, Lane, MAX_TIME_NS, ThreadPart, Track,
};
use crate::flames::Flames;
use crate::overview;

const MAX_REMEMBERED_PAIRS: usize = 1 << 18;

impl Index {
    /// Fills `file`, which is empty and open for reading too.
    pub fn build(trace: &Trace, file: File, fingerprint: u64) -> Result<Self> {
        let shared = Shared {
            file: Writer::new(file),
            labels: Interner::default(),
            zero_ns: trace.start_ns(),
        };
        let (
            summary,
            explanation,
            Builder {
                mut lanes,
                flames,
                undrawn,
                ..
            },
        ) = read(trace, &shared)?;
        let (file, labels) = (shared.file, shared.labels.into_labels());

        lanes.retain(|lane| lane.track != Track::Causes || explanation.devices.is_empty());
        lanes.sort_by_cached_key(|lane| {
            let process = trace.process(lane.process);
            let is_main = |tid| tid == process.pid;
            let place = match &lane.track {
                // Device 10 comes after device 9.
                Track::Device { device, .. } => (0, device.len()),
                Track::Causes => (0, 0),
                Track::Thread { tid, .. } => (1, usize::from(!is_main(*tid))),
                Track::FurtherThreads { .. } | Track::Counter { .. } => (2, 0),
            };
            (
                process.rank.is_none(),
                process.rank,
                process.id,
                place,
                lane.track.clone(),
            )
        });
        let overview = file.append(&overview::to_json(
            trace,
            summary,
            explanation,
            &lanes,
            undrawn,
        ));
        let flames = file.append(&flames.into_json(&labels).map_err(Error::Spill)?);
        let catalogue = Catalogue {
            fingerprint,
            labels,
            lanes,
            overview,
            flames,
        };
        Ok(Self {
            file: file.finish(&catalogue).map_err(Error::Output)?,
            catalogue,
        })
    }
}

fn read<'a>(trace: &Trace, shared: &'a Shared) -> Result<(Summary, Explanation, Builder<'a>)> {
    let new = |draws_events| {
        move || Builder {
            shared,
            draws_events,
            lanes: Vec::new(),
            flames: Flames::default(),
            undrawn: 0,
        }
    };
    if !fold::leaves_cores_idle(trace) {
        return observe(trace, new(true));
    }
    std::thread::scope(|scope| {
        let causes = scope.spawn(|| observe(&trace.without_progress(), new(false)));
        let events = fold::over_trace(trace, new(true));
        let (summary, explanation, mut all) = causes
            .join()
            .unwrap_or_else(|it| std::panic::resume_unwind(it))?;
        all.merge(events?);
        Ok((summary, explanation, all))
    })
}

struct Shared {
    file: Writer,
    labels: Interner,
    zero_ns: i64,
}

impl Shared {
    #[inline]
    fn relative(&self, time_ns: i64) -> i64 {
        time_ns
            .saturating_sub(self.zero_ns)
            .clamp(-MAX_TIME_NS, MAX_TIME_NS)
    }

    #[inline]
    fn item(&self, start_ns: i64, end_ns: i64, label: LabelId) -> Item {
        Item {
            start_ns: self.relative(start_ns),
            end_ns: self.relative(end_ns.max(start_ns)),
            label,
            extra: Extra::None,
        }
    }

    fn keep(&self, detail: &Detail) -> Extra {
        Extra::Detail(self.file.append_value(detail))
    }
}

struct Builder<'a> {
    shared: &'a Shared,
    /// If not, only the causes that it is told of.
    draws_events: bool,
    lanes: Vec<Lane>,
    flames: Flames,
    undrawn: u64,
}

#[derive(Default)]
struct InProcess {
    layout: Layout,
    span_labels: Labels,
    op_labels: Labels,
    sample_labels: SiteCache<LabelId>,
    blame_labels: FxHashMap<BlameId, LabelId>,
    charts: FxHashMap<u32, (Option<LaneId>, Chart<LabelId>)>,
    /// For each device, the piece that the next may lengthen.
    blamed: Vec<(Option<Box<str>>, Item)>,
    thread_names: FxHashMap<u32, String>,
    device_names: FxHashMap<Box<str>, String>,
}

/// The labels of events that have their name from one site, and their line from the same or another.
#[derive(Default)]
struct Labels {
    names: SiteCache<LabelId>,
    lines: SiteCache<LabelId>,
    pairs: FxHashMap<(LabelId, LabelId), LabelId>,
}

impl Labels {
    #[inline]
    fn get(
        &mut self,
        all: &Interner,
        sites: &Sites,
        [site, location]: [SiteRef; 2],
        name: impl Fn(&Site) -> Label,
    ) -> LabelId {
        let named = self
            .names
            .get(sites, site, |site| all.id(name(site).at(site)));
        if location == site {
            return named;
        }
        if self.pairs.len() > MAX_REMEMBERED_PAIRS {
            self.pairs.clear();
        }
        let line = self
            .lines
            .get(sites, location, |site| all.id(Label::default().at(site)));
        *self
            .pairs
            .entry((named, line))
            .or_insert_with(|| all.id(name(&sites[site]).at(&sites[location])))
    }
}

impl InProcess {
    fn add_spans(&mut self, batch: &Batch, shared: &Shared) -> io::Result<()> {
        for spans in batch.spans.chunk_by(|span, next| span.tid == next.tid) {
            let lane = self.layout.lane(Track::Thread {
                tid: spans[0].tid,
                part: ThreadPart::Spans,
            });
            for span in spans {
                let label = self.span_labels.get(
                    &shared.labels,
                    &batch.sites,
                    [span.site, span.location],
                    |site| {
                        Label::new(span.kind.name(), &site.name)
                            .also_called(diff::name_of_span(span.kind, site))
                    },
                );
                let mut item = shared.item(span.start_ns, span.end_ns, label);
                if Detail::is_in(span) {
                    item.extra = shared.keep(&Detail::of_span(batch, span));
                }
                let is_marker = span.kind == SpanKind::Marker;
                if lane.is_none() && !span.detached {
                    let level = span.depth as usize;
                    self.layout
                        .add_further(ThreadPart::Spans, span.tid, level, is_marker, item)?;
                } else if span.detached
                    || !self
                        .layout
                        .nest(lane, span.depth as usize, is_marker, &item, &shared.file)
                {
                    self.layout.add_overlapping(span.tid, item)?;
                }
            }
        }
        Ok(())
    }

    fn add_ops(&mut self, batch: &Batch, shared: &Shared) -> io::Result<()> {
        for ops in batch
            .device_ops
            .chunk_by(|op, next| (op.stream, &op.device) == (next.stream, &next.device))
        {
            let lane = self.layout.lane(Track::Device {
                device: (*ops[0].device).into(),
                stream: Some(ops[0].stream),
            });
            for op in ops {
                let label = self.op_labels.get(
                    &shared.labels,
                    &batch.sites,
                    [op.site, op.location],
                    |site| {
                        Label::new(op.kind.name(), &site.name)
                            .also_called(diff::name_of_op(op, site))
                    },
                );
                let extra = shared.keep(&Detail::of_op(op, |time_ns| shared.relative(time_ns)));
                self.layout.add_loose(
                    lane,
                    Item {
                        extra,
                        ..shared.item(op.start_ns, op.end_ns, label)
                    },
                )?;
            }
        }
        Ok(())
    }

    fn add_counters(&mut self, batch: &Batch, shared: &Shared) -> io::Result<()> {
        let label = shared.labels.id(Label::new("counter", ""));
        for counter in &batch.counters {
            let (device, unit) = (
                counter.device.as_deref().map(Into::into),
                counter.unit.as_deref().map(Into::into),
            );
            let track = Track::Counter {
                device,
                name: counter.name.as_str().into(),
                unit,
            };
            let lane = counter
                .value
                .is_finite()
                .then(|| self.layout.lane(track))
                .flatten();
            let item = shared.item(counter.time_ns, counter.time_ns, label);
            self.layout.add_loose(
                lane,
                Item {
                    extra: Extra::Reading(counter.value),
                    ..item
                },
            )?;
        }
        Ok(())
    }

    fn add_sample(&mut self, sample: &Sample, sites: &Sites, shared: &Shared) -> io::Result<()> {
        let label = |site: &Site| shared.labels.id(Label::new("sample", &site.name).at(site));
        let functions = sample
            .functions
            .iter()
            .map(|function| self.sample_labels.get(sites, *function, label));
        let waiting =
            (!sample.on_cpu).then(|| shared.labels.id(Label::new("sample", Sample::WAITING)));
        let stack: Vec<_> = functions.chain(waiting).collect();
        let track = Track::Thread {
            tid: sample.tid,
            part: ThreadPart::Samples,
        };
        let (lane, chart) = self
            .charts
            .entry(sample.tid)
            .or_insert_with(|| (self.layout.lane(track), Chart::default()));
        let (lane, ended) = (*lane, chart.add(sample, &stack));
        self.add_sampled(sample.tid, lane, ended, shared)
    }

    fn add_sampled(
        &mut self,
        tid: u32,
        lane: Option<LaneId>,
        slices: Vec<chart::Slice<LabelId>>,
        shared: &Shared,
    ) -> io::Result<()> {
        for chart::Slice {
            function,
            depth,
            start_ns,
            end_ns,
        } in slices
        {
            let item = shared.item(start_ns, end_ns, function);
            if lane.is_none() {
                self.layout
                    .add_further(ThreadPart::Samples, tid, depth, false, item)?;
            } else if !self.layout.nest(lane, depth, false, &item, &shared.file) {
                self.layout.undrawn += 1;
            }
        }
        Ok(())
    }

    fn add_blamed(&mut self, device: Option<Box<str>>, item: &Item, shared: &Shared) {
        let lane = self
            .layout
            .lane(device.map_or(Track::Causes, |device| Track::Device {
                device,
                stream: None,
            }));
        self.layout.undrawn += u64::from(!self.layout.nest(lane, 0, false, item, &shared.file));
    }
}

impl Fold for Builder<'_> {
    type InProcess = InProcess;

    fn add(&mut self, state: &mut InProcess, batch: &mut Batch) -> Result<()> {
        if self.draws_events {
            state.add_spans(batch, self.shared).map_err(Error::Spill)?;
            state.add_ops(batch, self.shared).map_err(Error::Spill)?;
            state
                .add_counters(batch, self.shared)
                .map_err(Error::Spill)?;
            for sample in &batch.samples {
                state
                    .add_sample(sample, &batch.sites, self.shared)
                    .map_err(Error::Spill)?;
            }
        }
        state.thread_names.extend(
            batch
                .threads
                .iter()
                .map(|thread| (thread.tid, thread.name.clone())),
        );
        state.device_names.extend(
            batch
                .devices
                .iter()
                .map(|it| ((*it.device).into(), it.name.clone())),
        );
        self.shared.file.check().map_err(Error::Output)
    }

    fn end_process(&mut self, mut state: InProcess, process: &Process) -> Result<()> {
        let Self { shared, .. } = *self;
        for (tid, (lane, chart)) in std::mem::take(&mut state.charts) {
            state
                .add_sampled(tid, lane, chart.finish(), shared)
                .map_err(Error::Spill)?;
        }
        for (device, item) in std::mem::take(&mut state.blamed) {
            state.add_blamed(device, &item, shared);
        }
        let lanes = state.layout.finish(&shared.file).map_err(Error::Spill)?;
        self.undrawn += state.layout.undrawn;
        let written = shared.file.reader().map_err(Error::Output)?;
        for (track, rows) in lanes {
            let lane = Lane {
                process: process.id,
                name: match &track {
                    Track::Device { device, .. } => state.device_names.get(device).cloned(),
                    Track::Thread { tid, .. } => state.thread_names.get(tid).cloned(),
                    _ => None,
                },
                track,
                levels: rows.last().map_or(0, |row| row.level + 1),
                start_ns: rows.iter().map(|row| row.whole.start_ns).min().unwrap_or(0),
                end_ns: rows.iter().map(|row| row.whole.end_ns).max().unwrap_or(0),
                readings: rows.first().and_then(|row| row.whole.readings),
                kept_from_ns: process
                    .kept_from_ns
                    .map_or(-MAX_TIME_NS, |time_ns| shared.relative(time_ns)),
                rows: shared.file.append_value(&rows),
            };
            self.flames
                .add(&lane, &rows, &written, -MAX_TIME_NS, MAX_TIME_NS)
                .map_err(Error::Output)?;
            self.lanes.push(lane);
        }
        Ok(())
    }

    fn merge(&mut self, mut other: Self) {
        self.lanes.append(&mut other.lanes);
        self.flames.merge(other.flames);
        self.undrawn += other.undrawn;
    }
}

impl Observer for Builder<'_> {
    fn blame(&mut self, state: &mut InProcess, piece: Piece) -> io::Result<()> {
        if piece.start_ns >= piece.end_ns {
            return Ok(());
        }
        if state.blame_labels.len() > MAX_REMEMBERED_PAIRS {
            state.blame_labels.clear();
        }
        let label = match state.blame_labels.entry(piece.id) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let place = piece.place()?;
                *new.insert(self.shared.labels.id(Label {
                    file: place.file.map(Into::into),
                    line: place.line,
                    library: piece.is_in_library(),
                    cause: Some(piece.cause().name().into()),
                    ..Label::new("cause", &place.name)
                }))
            }
        };
        let item = self.shared.item(piece.start_ns, piece.end_ns, label);
        match state
            .blamed
            .iter_mut()
            .find(|(device, _)| device.as_deref() == piece.device)
        {
            Some((_, last)) if (last.label, last.end_ns) == (label, item.start_ns) => {
                last.end_ns = item.end_ns
            }
            Some((_, last)) => {
                let ended = std::mem::replace(last, item);
                state.add_blamed(piece.device.map(Into::into), &ended, self.shared);
            }
            None => state.blamed.push((piece.device.map(Into::into), item)),
        }
        Ok(())
    }
}
