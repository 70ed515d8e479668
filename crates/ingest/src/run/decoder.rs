//! Turns one image's events into rows, a block to a batch.

use std::collections::BTreeMap;
use std::io;

use lanescope_format::block::{BlockReader, Damaged, Events, Segment};
use lanescope_format::record::{
    self, Marker, MarkerId, PythonLine, Record, RunningTasks, SiteId, StreamId, Value, Yield,
};
use lanescope_format::time::{Nanos, Ticks};
use lanescope_format::word::Tag;
use rustc_hash::FxHashMap;

use super::annotations::{self, LateArguments};
use super::calls::{Open, OpenCounts, Output, ThreadState};
use super::catalog::Image;
use super::clock::Clock;
use super::collectives::Collectives;
use super::definitions::Definitions;
use super::devices::Devices;
use super::exchanges::Exchanges;
use super::lane_file::Blocks;
use super::markers::{self, Markers};
use super::metrics::{self, Metrics};
use super::names::Names;
use super::open_markers::NO_STREAM;
use super::samples::Samples;
use super::version1;
use super::{COPY_AGAIN, Losses};
use crate::Scan;
use crate::run::{Error, Result};
use lanescope_model::{
    Batch, Counter, Detail, Device, FileRequest, Launch, LossCode, Parameter, ParameterValue,
    Process, Progress, Site, SiteRef, Sites, Span, SpanKind, Standstill, Thread, text,
};

pub struct Decoder {
    path: std::path::PathBuf,
    blocks: Blocks,
    reader: BlockReader,
    payload: Vec<u8>,
    progress: Progress,
    /// Until the first batch takes them.
    sites: Option<Sites>,
    /// `None` after the last batch.
    state: Option<State>,
}

struct State {
    process: Process,
    /// By its own call, so the agent had the last word.
    has_exited: bool,
    clock: Clock,
    definitions: Definitions,
    /// The stream that is being read, and all the others.
    stream: StreamId,
    thread: ThreadState,
    parked: FxHashMap<StreamId, ThreadState>,
    counts: OpenCounts,
    markers: Markers,
    devices: Devices,
    exchanges: Exchanges,
    collectives: Collectives,
    /// By tid: when it was seen, and its packed frames.
    standstills: BTreeMap<u32, (i64, Vec<u8>)>,
    samples: Samples,
    metrics: Metrics,
    late_arguments: LateArguments,
    /// By tid, with whether the program chose the name. Ids are reused, which bounds the map.
    thread_names: BTreeMap<u32, (bool, String)>,
    never_returned: u64,
    /// Native and API calls that were open when their thread switched greenlets.
    cut_by_switch: u64,
    losses: Losses,
}

impl Decoder {
    pub fn new(
        image: &Image,
        names: &Names,
        process: &Process,
        progress: Progress,
    ) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let (mut sites, mut losses, mut clock) =
                (Sites::default(), Losses::default(), Clock::read(image)?);
            let definitions =
                Definitions::read(image, names, process, &mut clock, &mut sites, &mut losses)?;
            progress.advance(image.first_block);
            let state = State {
                process: process.clone(),
                has_exited: image.status.is_some_and(|status| status.exit.is_some()),
                clock,
                definitions,
                stream: StreamId(0),
                thread: ThreadState::new(0),
                parked: FxHashMap::default(),
                counts: OpenCounts::default(),
                markers: Markers::default(),
                devices: Devices::default(),
                exchanges: Exchanges::default(),
                collectives: Collectives::default(),
                standstills: BTreeMap::new(),
                samples: Samples::default(),
                metrics: Metrics::default(),
                late_arguments: LateArguments::default(),
                thread_names: BTreeMap::new(),
                never_returned: 0,
                cut_by_switch: 0,
                losses,
            };
            Ok(Self {
                path: image.path.clone(),
                blocks: Blocks::open(image)?,
                reader: BlockReader::default(),
                payload: Vec::new(),
                progress,
                sites: Some(sites),
                state: Some(state),
            })
        };
        open().map_err(Error::reading(&image.path))
    }

    /// Returns false if there was no block left.
    fn read_block(&mut self, state: &mut State, batch: &mut Batch) -> io::Result<bool> {
        let before = self.blocks.offset();
        let header = self.blocks.next_header()?;
        self.progress
            .advance(self.blocks.offset().saturating_sub(before));
        if let Some(header) = header.filter(|header| !header.definitions) {
            self.blocks.read_payload(&header, &mut self.payload)?;
            let decoded = self
                .reader
                .open(&header, &self.payload)
                .and_then(|events| state.read_events(events, batch));
            self.blocks.damaged += u64::from(decoded.is_err());
        }
        Ok(header.is_some())
    }
}

impl Scan for Decoder {
    fn fill(&mut self, batch: &mut Batch) -> Result<bool> {
        let Some(mut state) = self.state.take() else {
            return Ok(false);
        };
        if let Some(sites) = self.sites.take() {
            batch.sites = sites;
        }
        let threads = state.parked.values().chain([&state.thread]);
        state.markers.forget_old_names(
            threads.flat_map(|thread| thread.markers.sites_in_use()),
            &mut batch.sites,
        );
        if self
            .read_block(&mut state, batch)
            .map_err(Error::reading(&self.path))?
        {
            state.annotate(batch);
            self.state = Some(state);
        } else {
            state.count_loss(
                LossCode::Damaged,
                "damaged stretches of the lane file were skipped",
                self.blocks.damaged,
                COPY_AGAIN,
            );
            let reason =
                "the window of this live run moved on as it was read, so its start is missing";
            state.count_loss(
                LossCode::StillRunning,
                reason,
                self.blocks.vanished.min(1),
                "read a copy that `lanescope snapshot` has made",
            );
            state.finish(batch);
        }
        Ok(true)
    }
}

impl State {
    fn count_loss(&mut self, code: LossCode, reason: &str, count: u64, fix: &str) {
        self.losses
            .add(Some(self.process.id), code, reason, count, fix);
    }

    fn with_output<T>(
        &mut self,
        batch: &mut Batch,
        work: impl FnOnce(&mut ThreadState, &mut Output) -> T,
    ) -> T {
        work(
            &mut self.thread,
            &mut Output {
                definitions: &self.definitions,
                counts: &mut self.counts,
                spans: &mut batch.spans,
                arguments: &mut batch.arguments,
            },
        )
    }

    fn annotate(&mut self, batch: &mut Batch) {
        self.late_arguments.attach(batch);
        self.definitions.rewinds.drop_spans(batch);
    }

    fn turn_to(&mut self, stream: StreamId, tid: u32) {
        if stream != self.stream {
            let next = self
                .parked
                .remove(&stream)
                .unwrap_or_else(|| ThreadState::new(tid));
            self.counts.switch(&self.thread, &next);
            let previous = (
                std::mem::replace(&mut self.stream, stream),
                std::mem::replace(&mut self.thread, next),
            );
            // A stream that has ended is back at position 0.
            if previous.1.position > 0 || previous.1.depth() > 0 || previous.1.markers.len() > 0 {
                self.parked.insert(previous.0, previous.1);
            }
        }
    }

    fn read_events(
        &mut self,
        mut events: Events,
        batch: &mut Batch,
    ) -> std::result::Result<(), Damaged> {
        while let Some(Segment {
            stream,
            tid,
            position,
            ..
        }) = events.next_segment()?
        {
            self.turn_to(stream, tid);
            if position != self.thread.position {
                self.with_output(batch, |thread, output| {
                    thread.abandon_calls(thread.now_ns, output)
                });
                self.thread.position = position;
            }
            loop {
                self.thread.read_plain(
                    &mut events,
                    &self.clock,
                    &self.definitions,
                    &mut self.counts,
                    &mut batch.spans,
                );
                let Some(event) = events.next_event()? else {
                    break;
                };
                self.thread.position = self.thread.position.wrapping_add(event.head.words() as u64);
                let (site, kind) = self.definitions.function(SiteId(event.head.argument()));
                let time_ns = self.clock.nanos(event.ticks);
                match event.head.tag() {
                    tag @ (Tag::Enter | Tag::Exit) if kind == SpanKind::Marker => {
                        self.read_range(tag == Tag::Enter, site, time_ns, batch)
                    }
                    Tag::Enter => {
                        let start_ns = self.thread.advance_to(time_ns);
                        self.thread
                            .enter(Open::new(kind, site, start_ns), &mut self.counts);
                    }
                    Tag::Exit => {
                        self.thread.advance_to(time_ns);
                        self.never_returned += self
                            .with_output(batch, |thread, output| thread.exit(site, kind, output));
                    }
                    Tag::Record => self.read_record(
                        Record::decode(event.record).ok_or(Damaged)?,
                        time_ns,
                        batch,
                    ),
                    Tag::Wait => {}
                }
            }
        }
        Ok(())
    }

    fn read_range(&mut self, begins: bool, site: SiteRef, time_ns: i64, batch: &mut Batch) {
        let now_ns = self.thread.advance_to(time_ns);
        if !begins {
            batch
                .spans
                .extend(self.thread.end_range(site, now_ns, &self.definitions));
        } else if self.thread.markers.len() < markers::MAX_OPEN {
            self.thread
                .markers
                .begin_range(Open::new(SpanKind::Marker, site, now_ns));
        } else {
            self.count_loss(
                LossCode::MarkersMissing,
                "ranges were skipped, because too many were open at once",
                1,
                "pop each range",
            );
        }
    }

    #[inline(never)]
    fn read_record(&mut self, record: Record, time_ns: i64, batch: &mut Batch) {
        let previous_ns = self.thread.now_ns;
        let (tid, now_ns) = (self.thread.tid, self.thread.advance_to(time_ns));
        let call = (tid, self.thread.call_start_ns().unwrap_or(now_ns));
        match record {
            Record::Site { .. } | Record::Pause | Record::Resume | Record::Rewind { .. } => {}
            Record::Module { .. } | Record::CodeSite { .. } | Record::Throttled(_) => {}
            Record::KeyframeEnd => self.thread.forget_past(&self.definitions),
            Record::Collective(record) => {
                let location = self.definitions.location(record.origin);
                self.collectives
                    .begin(tid, record, location, now_ns, &mut batch.collectives)
            }
            Record::CollectiveEnd { outcome, bytes } => {
                self.collectives
                    .end(tid, outcome, bytes, now_ns, &mut batch.collectives)
            }
            Record::CollectiveKernel {
                correlation,
                member,
            } => self.collectives.note_kernel(tid, correlation.0, member),
            Record::PendingOp(op) => {
                self.devices
                    .add_pending_op(op, now_ns, &self.definitions, &mut batch.sites)
            }
            Record::BlockedThread { tid, frames } if frames.0.is_empty() => {
                _ = self.standstills.remove(&tid)
            }
            Record::BlockedThread { tid, frames } => {
                _ = self.standstills.insert(tid, (now_ns, frames.0.into()))
            }
            Record::Sample(sample) => {
                let time_ns = self.clock.shift(sample.time);
                // The kernel's copies of stacks go on for a moment into a pause.
                if self.definitions.recorded_ns(time_ns - 1, time_ns) > 0 {
                    batch.samples.push(self.samples.row(
                        sample,
                        time_ns,
                        &self.definitions,
                        &mut batch.sites,
                    ));
                }
            }
            Record::Loss {
                code,
                reason,
                count,
            } => self.count_loss(code, &text::from_bytes(reason.0), count, ""),
            Record::UncodedLoss { reason, count } => {
                let reason = text::from_bytes(reason.0);
                self.count_loss(version1::loss_code(&reason), &reason, count, "");
            }
            Record::ThreadName { tid, name, chosen } => {
                let known = self.thread_names.entry(tid).or_default();
                if chosen || !known.0 {
                    *known = (chosen, text::from_bytes(name.0));
                }
            }
            Record::StreamEnd => self.finish_thread(now_ns, batch),
            Record::HiddenCalls(count) => self.thread.hide_calls(count),
            Record::Gap => {
                self.thread.now_ns = previous_ns;
                self.with_output(batch, |thread, output| {
                    thread.abandon_calls(previous_ns, output)
                });
            }
            Record::ApiEnter { site, launch } => self.enter_api(site, launch),
            Record::EnterFrom { site, origin } => {
                let (site, kind) = self.definitions.function(site);
                let mut call = Open::new(kind, site, now_ns);
                call.detail = Detail::Caller(self.definitions.location(origin));
                self.thread.enter(call, &mut self.counts);
            }
            Record::ApiEnterWith {
                site,
                launch,
                arguments,
            } => {
                self.enter_api(site, launch);
                self.thread
                    .add_arguments(self.definitions.site(site), arguments.0);
            }
            Record::ApiExitWith { site, arguments } => {
                let site = self.definitions.site(site);
                self.thread.add_arguments(site, arguments.0);
                self.never_returned += self.with_output(batch, |thread, output| {
                    thread.exit(site, SpanKind::Api, output)
                });
            }
            Record::LaunchCount { correlation, count } => self.devices.expect(correlation, count),
            Record::OpLost(correlation) => _ = self.devices.answer(correlation, false),
            Record::DeviceLabel {
                device,
                label,
                name,
            } => {
                let device = self.devices.set_label(device, &text::from_bytes(label.0));
                batch.devices.push(Device {
                    device,
                    name: text::from_bytes(name.0),
                });
            }
            Record::QueuedOp(op) => {
                let op =
                    self.devices
                        .queued_op(op, &self.clock, &self.definitions, &mut batch.sites);
                batch.device_ops.push(op);
            }
            Record::Launch(launch) => self.launch(launch, false),
            Record::LaunchVoid(correlation) => {
                self.devices.settle(correlation);
                self.collectives
                    .note_void(correlation.0, &mut batch.collectives);
            }
            Record::MarkerBegin {
                serial,
                detached,
                marker,
            } => {
                self.begin_marker(
                    MarkerId {
                        stream: self.stream,
                        serial,
                    },
                    detached,
                    &marker,
                    None,
                    batch,
                );
            }
            Record::MarkerBeginInTask {
                serial,
                marker,
                tasks,
            } => {
                self.begin_marker(
                    MarkerId {
                        stream: self.stream,
                        serial,
                    },
                    false,
                    &marker,
                    Some(tasks),
                    batch,
                );
            }
            Record::GreenletSwitch(greenlet) => {
                self.cut_by_switch += self.with_output(batch, |thread, output| {
                    thread.switch_greenlet(greenlet, output)
                });
            }
            Record::CallsResumed => self.thread.mark_calls_resumed(),
            Record::MarkerEnd(id) => {
                let owner = if id.stream == self.stream {
                    Some(&mut self.thread)
                } else {
                    self.parked.get_mut(&id.stream)
                };
                let on_thread =
                    owner.and_then(|thread| thread.end_marker(id, now_ns, &self.definitions));
                batch
                    .spans
                    .extend(on_thread.or_else(|| self.markers.end(id, now_ns, &self.definitions)));
            }
            Record::Mark(marker) => {
                let mark = self.markers.open(&marker, now_ns, &mut batch.sites);
                batch.spans.push(
                    mark.close(
                        self.thread.tid,
                        now_ns,
                        self.thread.depth(),
                        &self.definitions,
                    )
                    .0,
                );
            }
            Record::Counter { name, unit, value } => batch.counters.push(Counter {
                device: None,
                name: text::from_bytes(name.0),
                time_ns: now_ns,
                value,
                unit: text::unless_empty(unit.0),
                sampled: None,
            }),
            Record::Metric { id, metric } => self.metrics.define(id, metric),
            Record::MetricSample(it) => {
                self.metrics
                    .sample(it, self.devices.label(it.device), &self.clock, batch)
            }
            Record::KernelCounts(it) => {
                self.metrics
                    .counts(it, self.devices.label(it.device), &self.definitions, batch)
            }
            Record::Stalls(it) => {
                self.metrics
                    .stalls(it, self.devices.label(it.device), &self.definitions, batch)
            }
            Record::DeviceFault(it) => batch.device_faults.push(metrics::fault(
                it,
                self.devices.label(it.device),
                &self.clock,
                &self.definitions,
            )),
            Record::DeviceName { device, name } => {
                batch.devices.push(Device {
                    device: self.devices.label(device),
                    name: text::from_bytes(name.0),
                });
            }
            Record::DeviceOp(op) => {
                let times_ns = [0, op.ticks]
                    .map(|ticks| self.clock.nanos(Ticks(op.start.0.saturating_add(ticks))));
                self.add_op(op, times_ns, batch);
            }
            Record::DeviceOpInNanos(op) => {
                let times_ns = [0, op.ticks].map(|ns| {
                    self.clock
                        .shift(Nanos(op.start.0.saturating_add(ns) as i64))
                });
                self.add_op(op, times_ns, batch);
            }
            Record::Allocation(allocation) => batch
                .allocations
                .push(self.devices.allocation(allocation, &self.clock)),
            Record::GraphNode { node, origin } => self
                .devices
                .add_graph_node(node, self.definitions.site(origin)),
            Record::GraphNodeCopy { node, original } => {
                self.devices.copy_graph_node(node, original)
            }
            Record::Parameter { name, value } => self.add_parameter(name, value, false, batch),
            Record::ParameterInTask {
                name,
                value,
                tasks,
                is_resumable,
            } => {
                self.thread.markers.set_running(tasks, now_ns);
                self.add_parameter(name, value, is_resumable, batch);
            }
            Record::Communicator {
                id,
                rank,
                members,
                has_more,
            } => {
                self.exchanges.add_members(tid, members);
                batch
                    .communicators
                    .extend((!has_more).then(|| self.exchanges.communicator(tid, id, rank)));
            }
            Record::Transfer(transfer) => {
                let posted = transfer
                    .posted
                    .map(|(tid, ticks)| (tid, self.clock.nanos(ticks)));
                batch
                    .messages
                    .push(self.exchanges.message(transfer, call, posted, now_ns));
            }
            Record::FileCall {
                site,
                origin,
                request,
                descriptor,
                path,
            } => {
                self.enter_api(
                    site,
                    record::Launch {
                        correlation: None,
                        origin,
                        yields: Yield::Nothing,
                    },
                );
                // One call of `sendfile` or its kin is recorded as a write within a read.
                if matches!(request, FileRequest::Write { .. })
                    && self.exchanges.is_reading_file(call)
                {
                    self.thread.join_call_to_caller();
                }
                self.exchanges.begin_file_call(
                    (tid, now_ns),
                    request,
                    descriptor,
                    path,
                    &mut self.late_arguments,
                );
            }
            Record::FileResult { site, result, path } => {
                batch.file_ops.extend(self.exchanges.end_file_call(
                    call,
                    now_ns,
                    result,
                    path,
                    &mut self.late_arguments,
                ));
                let site = self.definitions.site(site);
                self.never_returned += self.with_output(batch, |thread, output| {
                    thread.exit(site, SpanKind::Api, output)
                });
            }
        }
    }

    fn add_op(&mut self, op: record::DeviceOp, times_ns: [i64; 2], batch: &mut Batch) {
        let op = self
            .devices
            .op(op, times_ns, &self.definitions, &mut batch.sites);
        self.collectives.note_op(&op, &mut batch.collectives);
        batch.device_ops.push(op);
    }

    fn add_parameter(
        &mut self,
        name: record::Text,
        value: Value,
        is_resumable: bool,
        batch: &mut Batch,
    ) {
        let ThreadState { tid, now_ns, .. } = self.thread;
        if self.definitions.rewinds.cover(tid, now_ns, now_ns) {
            return;
        }
        if let Some(start_ns) = self.thread.parameter_holder_ns(is_resumable) {
            self.late_arguments
                .set((tid, start_ns), name.0, annotations::item_of(value));
        }
        let value = match value {
            Value::Number(number) => ParameterValue::Number(number),
            Value::Text(text) => ParameterValue::Text(text::from_bytes(text.0)),
        };
        batch.parameters.push(Parameter {
            tid,
            time_ns: now_ns,
            name: text::from_bytes(name.0),
            value,
        });
    }

    fn enter_api(&mut self, site: SiteId, launch: record::Launch) {
        let mut call = Open::new(
            SpanKind::Api,
            self.definitions.site(site),
            self.thread.now_ns,
        );
        call.location = self.definitions.location(launch.origin);
        call.detail = launch.correlation.map_or(Detail::None, |correlation| {
            Detail::Correlation(correlation.0)
        });
        self.thread.enter(call, &mut self.counts);
        self.launch(launch, true);
    }

    fn launch(&mut self, record: record::Launch, has_span: bool) {
        let launch = Launch {
            tid: self.thread.tid,
            time_ns: self.thread.now_ns,
            has_span,
        };
        self.devices.launch(record, launch, &self.definitions);
        if let Some(correlation) = record
            .correlation
            .filter(|_| record.yields != Yield::Nothing)
        {
            self.collectives.note_launch(launch.tid, correlation.0);
        }
    }

    fn begin_marker(
        &mut self,
        id: MarkerId,
        is_detached: bool,
        marker: &Marker,
        tasks: Option<RunningTasks>,
        batch: &mut Batch,
    ) {
        let open = self
            .markers
            .open(marker, self.thread.now_ns, &mut batch.sites);
        let known_end = self
            .definitions
            .end_on_another_thread(id)
            .or_else(|| self.markers.take_early_end(id));
        let is_detached = is_detached || known_end.is_some() || self.definitions.is_handed_over(id);
        if !is_detached && self.thread.markers.len() < markers::MAX_OPEN {
            return self.thread.markers.begin(id, open, tasks);
        }
        let end_ns = known_end.unwrap_or(self.process.end_ns);
        let span = Span {
            detached: true,
            ..open.close(self.thread.tid, end_ns, 0, &self.definitions).0
        };
        if known_end.is_some() {
            batch.spans.push(span);
        } else {
            self.hold_marker(id, span, batch);
        }
        self.count_loss(
            LossCode::SpansInexact,
            "markers read as detached, because too many were open on their thread",
            (!is_detached).into(),
            "end each region that begins",
        );
    }

    fn hold_marker(&mut self, id: MarkerId, span: Span, batch: &mut Batch) {
        if let Some(span) = self.markers.hold(id, span) {
            batch.spans.push(span);
            self.count_loss(
                LossCode::SpansInexact,
                "markers read as unfinished, because too many were open at once",
                1,
                "end each range that begins",
            );
        }
    }

    fn finish_thread(&mut self, end_ns: i64, batch: &mut Batch) {
        for (id, span) in self.with_output(batch, |thread, output| thread.finish(end_ns, output)) {
            if id.stream == NO_STREAM {
                batch.spans.push(Span {
                    unfinished: true,
                    ..span
                });
            } else {
                self.hold_marker(id, span, batch);
            }
        }
        self.thread.position = 0;
    }

    fn finish(mut self, batch: &mut Batch) {
        let mut streams: Vec<_> = self.parked.keys().copied().chain([self.stream]).collect();
        streams.sort_by_key(|stream| stream.0);
        for stream in streams {
            self.turn_to(stream, 0);
            self.finish_thread(self.process.end_ns, batch);
        }
        batch.spans.extend(self.markers.finish());
        self.annotate(batch);
        batch.rewinds = self.definitions.rewinds.rows();
        batch.pauses.extend(self.definitions.pauses());
        let reason = "calls were never seen to return, as after a switch of stacks; they end with their caller";
        self.count_loss(LossCode::SpansInexact, reason, self.never_returned, "");
        let reason = "native calls end early, where their greenlet was suspended";
        self.count_loss(LossCode::NativeMissing, reason, self.cut_by_switch, "");
        self.count_loss(
            LossCode::MarkersMissing,
            "parameters and paths are not among their span's arguments, because it had too many",
            self.late_arguments.left_out,
            "read them from the `parameters` and `file_ops` tables",
        );
        let reason =
            "samples have their function's first line, because there were too many different lines";
        self.count_loss(
            LossCode::NamesMissing,
            reason,
            self.samples.without_line,
            "",
        );
        let reason = "members of communicators were left out, because no job has so many";
        self.count_loss(
            LossCode::Damaged,
            reason,
            self.exchanges.members_left_out,
            COPY_AGAIN,
        );
        let reason = "I/O calls have no row in `file_ops`, because their beginning is missing";
        self.count_loss(
            LossCode::IoMissing,
            reason,
            self.exchanges.unmatched_results,
            "",
        );
        self.count_loss(
            LossCode::Damaged,
            "values of metrics could not be read",
            self.metrics.unreadable,
            COPY_AGAIN,
        );
        self.devices
            .finish(self.process.id, self.has_exited, &mut self.losses);
        batch.backlog = self.devices.backlog();
        self.collectives
            .finish(self.process.end_ns, &mut batch.collectives);
        for (tid, (time_ns, frames)) in self.standstills.into_iter().filter(|_| !self.has_exited) {
            let frames = PythonLine::unpack(record::Text(&frames)).map(|frame| {
                batch.sites.add(Site {
                    file: text::unless_empty(frame.file.0),
                    line: Some(frame.line),
                    is_library: frame.is_library,
                    ..Site::named(&text::from_bytes(frame.name.0))
                })
            });
            batch.standstills.push(Standstill {
                tid,
                time_ns,
                frames: frames.collect(),
            });
        }
        batch.threads.extend(
            self.thread_names
                .into_iter()
                .map(|(tid, (_, name))| Thread { tid, name }),
        );
        batch.losses = self.losses.into_rows();
    }
}
