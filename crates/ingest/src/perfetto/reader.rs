//! Follows each writer's state from packet to packet, and turns its events into edges.

use std::hash::BuildHasher;
use std::io;

use lanescope_model::LossCode;
use lanescope_model::Site;
use lanescope_perfetto::{self as proto, LegacyEvent, ThreadDescriptor, TracePacket, TrackEvent};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::carrier::Carrier;
use super::clocks::{MONOTONIC, TRACE_CLOCK, Time};
use super::edges::{Edge, Edges, Kind};
use super::pairing::Pairing;
use super::sequence::Sequence;
use super::slice::Resolved;
use super::tracks::{ThreadId, Track, Tracks};
use crate::collector::{Collector, FlowPoint};
use crate::slices::{NO_TIME, NOT_READ, Reason, Skipped};

const MAX_SEQUENCES: usize = 1 << 17;
/// The memory allowed for the state of all sequences together.
const MAX_STATE_BYTES: usize = 96 << 20;

pub struct Reader<'a> {
    collector: &'a mut Collector,
    sequences: FxHashMap<u32, Box<Sequence>>,
    state_bytes: usize,
    tracks: Tracks,
    edges: Edges,
    skipped: Skipped,
    /// The number of places at which a writer says that it dropped packets.
    writer_gaps: u64,
    lost_chunks: u64,
    carrier: Carrier,
    /// The number of slices so far in a file of our own, which orders those with equal times.
    own_slices: u32,
    file_number: usize,
}

/// Returns the loss for a packet that has events other than track events.
fn unread(packet: &TracePacket) -> Option<Reason> {
    let samples = [
        &packet.perf_sample,
        &packet.stack_sample,
        &packet.streaming_profile_packet,
        &packet.profile_packet,
    ];
    let kinds: [(&[_], _); 5] = [
        (
            &[&packet.ftrace_events],
            "packets of ftrace events are not read",
        ),
        (
            &[&packet.chrome_events],
            "packets of Chrome's metadata and older events are not read",
        ),
        (
            &[&packet.sys_stats, &packet.process_stats],
            "packets of system counters are not read",
        ),
        (
            &[&packet.gpu_counter_event, &packet.gpu_render_stage_event],
            "packets of GPU drivers are not read",
        ),
        (&samples, "packets of stack samples are not read"),
    ];
    kinds
        .iter()
        .find(|(fields, _)| fields.iter().any(|field| field.is_some()))
        .map(|(_, text)| Reason::new(LossCode::NotRead, text))
}

impl<'a> Reader<'a> {
    pub fn new(collector: &'a mut Collector) -> Self {
        Self {
            file_number: collector.file_number(),
            collector,
            sequences: FxHashMap::default(),
            state_bytes: 0,
            tracks: Tracks::default(),
            edges: Edges::default(),
            skipped: Skipped::default(),
            writer_gaps: 0,
            lost_chunks: 0,
            carrier: Carrier::default(),
            own_slices: 0,
        }
    }

    /// Takes the next packet, or `None` for a damaged one.
    pub fn add(&mut self, packet: Option<&TracePacket>) -> io::Result<()> {
        let packet = match packet {
            None => Err("packets are damaged, and were skipped"),
            Some(packet) if packet.machine_id != 0 => Err("packets of other machines are not read"),
            Some(packet) => Ok(packet),
        };
        let Ok(packet) =
            packet.inspect_err(|text| self.skipped.add(Reason::new(LossCode::Damaged, text)))
        else {
            return Ok(());
        };
        let id = packet.trusted_packet_sequence_id;
        let known = self.sequences.remove(&id);
        if self.sequences.len() == MAX_SEQUENCES {
            self.skipped.add(Reason::new(
                LossCode::EventsDropped,
                "packets of too many writers were skipped",
            ));
            return Ok(());
        }
        // A writer's first packet has this flag too.
        let has_gap = packet.previous_packet_dropped != 0;
        self.writer_gaps +=
            u64::from(has_gap && known.is_some() && !packet.first_packet_on_sequence);

        let mut sequence = known.unwrap_or_default();
        self.state_bytes -= sequence.bytes;
        let is_cleared =
            packet.incremental_state_cleared || packet.sequence_flags & proto::STATE_CLEARED != 0;
        if is_cleared || has_gap {
            *sequence = Sequence::default();
            sequence.is_whole = is_cleared;
        }
        let outcome = self.add_to(&mut sequence, packet);
        self.state_bytes += sequence.bytes;
        self.sequences.insert(id, sequence);
        outcome
    }

    fn add_to(&mut self, sequence: &mut Sequence, packet: &TracePacket) -> io::Result<()> {
        unread(packet)
            .into_iter()
            .for_each(|reason| self.skipped.add(reason));
        let id = packet.trusted_packet_sequence_id;
        let has_room = self.state_bytes + sequence.bytes < MAX_STATE_BYTES;
        if let Some(defaults) = &packet.trace_packet_defaults {
            let mut events = defaults.track_event_defaults.clone().unwrap_or_default();
            if !has_room {
                events = proto::TrackEventDefaults {
                    track_uuid: events.track_uuid,
                    ..Default::default()
                };
            }
            sequence.clock = defaults.timestamp_clock_id;
            sequence.set_defaults(events);
        }
        if let Some(data) = packet.interned_data.as_ref().filter(|_| has_room) {
            sequence.intern(data);
        }
        if let Some(snapshot) = &packet.clock_snapshot {
            self.edges.clocks.add(id, snapshot);
            return Ok(());
        }
        if let Some(stats) = &packet.trace_stats {
            let lost = stats
                .buffer_stats
                .iter()
                .flat_map(|buffer| [buffer.chunks_overwritten, buffer.chunks_discarded]);
            // Each report counts from the start.
            self.lost_chunks = self.lost_chunks.max(lost.fold(0, u64::saturating_add));
        }
        if let Some(note) = &packet.lanescope_note {
            self.carrier
                .take_note(note, &mut self.tracks, self.collector)?;
        }
        if let Some(track) = &packet.track_descriptor {
            self.tracks.describe(track, self.collector);
        }
        if let Some(process) = &packet.process_descriptor {
            self.tracks.describe_process(process);
        }
        if let Some(thread) = &packet.thread_descriptor {
            self.tracks.describe_thread(thread, None, self.collector);
        }
        let thread = packet
            .thread_descriptor
            .as_deref()
            .or_else(|| packet.track_descriptor.as_ref()?.thread.as_ref());
        if let Some(ThreadDescriptor {
            pid,
            tid,
            reference_timestamp_us,
            ..
        }) = thread
        {
            sequence.thread = Some(ThreadId {
                pid: *pid,
                tid: *tid,
            });
            sequence.last_us = *reference_timestamp_us;
        }
        if packet.sequence_flags & proto::NEEDS_STATE != 0 && !sequence.is_whole {
            if packet.track_event.is_some() {
                self.skipped.add(Reason::new(
                    LossCode::WriterLostData,
                    "events build on packets that the writer lost, and were skipped",
                ));
            }
            return Ok(());
        }

        let clock = packet
            .timestamp_clock_id
            .or(sequence.clock)
            .unwrap_or(TRACE_CLOCK);
        let time = packet
            .timestamp
            .and_then(|timestamp| self.edges.clocks.read(id, clock, timestamp));
        let Some(event) = &packet.track_event else {
            return Ok(());
        };
        let legacy_us = event.timestamp_absolute_us.or_else(|| {
            sequence.last_us = sequence.last_us.saturating_add(event.timestamp_delta_us?);
            Some(sequence.last_us)
        });
        let Some(time) = legacy_us.map_or(time, |us| Time::new(MONOTONIC, us.saturating_mul(1000)))
        else {
            self.skipped.add(NO_TIME);
            return Ok(());
        };
        self.add_values(sequence, event, time, has_room)?;
        if event.kind == proto::COUNTER {
            Ok(())
        } else {
            self.add_event(id, sequence, event, time)
        }
    }

    /// Adds a counter's own value, and the extra values that any event may carry.
    fn add_values(
        &mut self,
        sequence: &mut Sequence,
        event: &TrackEvent,
        time: Time,
        has_room: bool,
    ) -> io::Result<()> {
        fn tracks<'a>(own: &'a [u64], default: &'a [u64]) -> impl Iterator<Item = u64> {
            if own.is_empty() { default } else { own }.iter().copied()
        }
        let defaults = &sequence.defaults;
        let own = (event.kind == proto::COUNTER).then(|| {
            let value = event
                .double_counter_value
                .unwrap_or(event.counter_value.unwrap_or(0) as f64);
            (event.track_uuid.or(defaults.track_uuid).unwrap_or(0), value)
        });
        let integers = tracks(
            &event.extra_counter_track_uuids,
            &defaults.extra_counter_track_uuids,
        )
        .zip(event.extra_counter_values.iter().map(|value| *value as f64));
        let reals = tracks(
            &event.extra_double_counter_track_uuids,
            &defaults.extra_double_counter_track_uuids,
        )
        .zip(event.extra_double_counter_values.iter().copied());
        for (uuid, mut value) in own
            .into_iter()
            .chain(integers)
            .chain(reals)
            .collect::<Vec<_>>()
        {
            if self.tracks.is_incremental(uuid) {
                if !has_room {
                    self.skipped.add(Reason::new(
                        LossCode::MarkersMissing,
                        "counters came after too many names, and were skipped",
                    ));
                    continue;
                }
                value = sequence.total(uuid, value);
            }
            self.edges.add(
                time.clock,
                Edge::new(Track::Uuid(uuid), time, Kind::Value { name: None, value }),
            )?;
        }
        Ok(())
    }

    fn add_event(
        &mut self,
        id: u32,
        sequence: &Sequence,
        event: &TrackEvent,
        time: Time,
    ) -> io::Result<()> {
        let resolved = Resolved::new(event, sequence);
        let legacy = event.legacy_event.as_deref();
        if self.tracks.is_ours
            && self
                .carrier
                .take_event(&resolved, &mut self.tracks, self.collector)?
        {
            return Ok(());
        }
        let phase = match event.kind {
            proto::SLICE_BEGIN => b'B',
            proto::SLICE_END => b'E',
            proto::INSTANT => b'I',
            _ => legacy
                .and_then(|legacy| u8::try_from(legacy.phase).ok())
                .unwrap_or(0),
        };
        let writer = self.writer(sequence, legacy);
        let asynchronous = legacy.filter(|_| b"benSF".contains(&phase));
        let track = asynchronous
            .and_then(|legacy| async_track(legacy, writer, &resolved))
            .unwrap_or_else(|| {
                // The uuid 0 is the global track, but a legacy event gives it to be on its writer's
                // thread.
                let names_thread = legacy
                    .is_some_and(|legacy| legacy.pid_override.or(legacy.tid_override).is_some());
                let may_be_on_thread =
                    event.track_uuid.is_none() || event.kind == 0 || names_thread;
                match (
                    event
                        .track_uuid
                        .or(sequence.defaults.track_uuid)
                        .unwrap_or(0),
                    writer,
                ) {
                    (0, Some(thread)) if may_be_on_thread => Track::Thread(thread),
                    (uuid, _) => Track::Uuid(uuid),
                }
            });
        let name_hash = FxBuildHasher.hash_one(resolved.name());
        let is_ours = self.tracks.is_ours;
        // Our own export draws only launches as arrows, and carries its edges as rows.
        if !is_ours {
            for (id, point) in flow_points(&resolved, phase) {
                let flow = FxBuildHasher.hash_one((self.file_number, id));
                self.edges.add(
                    time.clock,
                    Edge::new(track, time, Kind::Flow { flow, point }),
                )?;
            }
        }
        let mut kind = match phase {
            b'B' | b'b' | b'S' => Kind::Begin {
                slice: resolved.slice(is_ours, self.collector)?,
                name_hash,
            },
            b'E' | b'e' | b'F' => Kind::End {
                name_hash: (!resolved.name().is_empty()).then_some(name_hash),
            },
            b'I' | b'i' | b'n' | b'R' => Kind::Whole {
                slice: resolved.slice(is_ours, self.collector)?,
                duration_ns: 0,
            },
            b'X' => match Time::new(
                time.clock,
                legacy
                    .map_or(0, |legacy| legacy.duration_us)
                    .saturating_mul(1000),
            ) {
                Some(Time {
                    ns: duration_ns @ 0..,
                    ..
                }) => Kind::Whole {
                    slice: resolved.slice(is_ours, self.collector)?,
                    duration_ns,
                },
                _ => {
                    self.skipped.add(NO_TIME);
                    return Ok(());
                }
            },
            b'C' => return self.add_legacy_counter(track, &resolved, time),
            // Arrows have been added above, and names come from descriptors.
            b's' | b't' | b'f' | b'M' => return Ok(()),
            _ => {
                self.skipped.add(NOT_READ);
                return Ok(());
            }
        };
        if let Kind::Begin { slice, .. } = &mut kind
            && is_ours
        {
            // We write a call before its caller.
            self.own_slices = self.own_slices.wrapping_add(1);
            slice.what.rank_in_ties(!self.own_slices);
        }
        if resolved.has_lost_its_name() {
            self.skipped.add(Reason::new(
                LossCode::NamesMissing,
                "events have a name that was never given, or one of too many, and are (unknown)",
            ));
        }
        let edge = Edge {
            writer: writer.filter(|_| matches!(track, Track::Async { .. })),
            ..Edge::new(track, time, kind)
        };
        let is_amds = matches!(kind, Kind::Begin { slice, .. } if slice.amd.is_some());
        self.edges
            .add_from(id, time.clock, edge, is_amds || self.tracks.is_ours)
    }

    /// Returns the thread that a legacy event speaks for.
    fn writer(&self, sequence: &Sequence, legacy: Option<&LegacyEvent>) -> Option<ThreadId> {
        let own = sequence
            .defaults
            .track_uuid
            .and_then(|uuid| self.tracks.thread_id(uuid))
            .or(sequence.thread);
        match legacy.map_or((None, None), |legacy| {
            (legacy.pid_override, legacy.tid_override)
        }) {
            (None, None) => own,
            (pid, tid) => {
                let pid = pid.unwrap_or(own.unwrap_or_default().pid);
                Some(ThreadId {
                    pid,
                    tid: tid.filter(|tid| *tid >= 0).unwrap_or(pid).into(),
                })
            }
        }
    }

    /// Adds a value for each annotation, which in a legacy counter is a series.
    fn add_legacy_counter(
        &mut self,
        track: Track,
        counter: &Resolved,
        time: Time,
    ) -> io::Result<()> {
        let is_alone = counter.event.debug_annotations.len() == 1;
        for (series, annotation) in counter.annotations() {
            let integer = annotation
                .int_value
                .map(|value| value as f64)
                .or(annotation.uint_value.map(|value| value as f64));
            let Some(value) = annotation.double_value.or(integer) else {
                self.skipped.add(Reason::new(
                    LossCode::MarkersMissing,
                    "counters have values that are no numbers",
                ));
                continue;
            };
            let name = if is_alone {
                counter.name().into()
            } else {
                format!("{} {series}", counter.name())
            };
            let name = Some(self.collector.name(Site::named(&name)));
            self.edges.add(
                time.clock,
                Edge::new(track, time, Kind::Value { name, value }),
            )?;
        }
        Ok(())
    }

    /// Whether it is one of our own files, and lacks the mark that ends those.
    pub fn lacks_end(&self) -> bool {
        self.carrier.awaits_end
    }

    pub fn finish(self, file_name: &str) -> io::Result<()> {
        let Self {
            collector,
            mut tracks,
            edges,
            mut skipped,
            writer_gaps,
            lost_chunks,
            sequences,
            ..
        } = self;
        drop(sequences);
        let (edges, last_ns) = edges.finish(&mut skipped)?;
        Pairing {
            tracks: &mut tracks,
            collector,
            skipped: &mut skipped,
            last_ns,
        }
        .run(edges)?;

        let mut lose = |code, reason, count, fix| {
            collector.lose(code, format!("{file_name}: {reason}"), count, fix)
        };
        let larger_buffer = "record with a larger buffer";
        lose(
            LossCode::WriterLostData,
            "the writer lost packets in some places",
            writer_gaps,
            larger_buffer,
        );
        lose(
            LossCode::WriterLostData,
            "the writer's buffer was full, and lost chunks of packets",
            lost_chunks,
            larger_buffer,
        );
        lose(
            LossCode::NamesMissing,
            "tracks came after too many others, so their events have no thread or process",
            tracks.dropped,
            "",
        );
        let too_deep =
            "tracks are nested deeper than 128, so their events have no thread or process";
        lose(
            LossCode::NamesMissing,
            too_deep,
            tracks.count_too_deep(),
            "",
        );
        skipped.finish(file_name, collector);
        tracks.finish(file_name, collector);
        Ok(())
    }
}

/// Returns the flows that pass through an event. The first event that names a flow starts it.
fn flow_points<'a>(
    resolved: &Resolved<'a>,
    phase: u8,
) -> impl Iterator<Item = (u64, FlowPoint)> + use<'a> {
    let event = resolved.event;
    let legacy = event.legacy_event.as_deref().and_then(|legacy| {
        let point = match phase {
            b's' => FlowPoint::Start,
            b't' => FlowPoint::Step,
            b'f' => FlowPoint::End,
            _ => return None,
        };
        let id = legacy
            .unscoped_id
            .or(legacy.global_id)
            .or(legacy.local_id)?;
        Some((FxBuildHasher.hash_one((&resolved.category, id)), point))
    });
    let steps = event.flow_ids.iter().chain(&event.flow_ids_old);
    let ends = (event.terminating_flow_ids.iter()).chain(&event.terminating_flow_ids_old);
    (steps.map(|id| (*id, FlowPoint::Step)))
        .chain(ends.map(|id| (*id, FlowPoint::End)))
        .chain(legacy)
}

fn async_track(legacy: &LegacyEvent, writer: Option<ThreadId>, event: &Resolved) -> Option<Track> {
    let pid = legacy.local_id.and(writer).map(|thread| thread.pid);
    let scope_hash = FxBuildHasher.hash_one((&event.category, &legacy.id_scope));
    Some(Track::Async {
        pid,
        id: legacy
            .local_id
            .or(legacy.unscoped_id)
            .or(legacy.global_id)?,
        scope_hash,
    })
}
