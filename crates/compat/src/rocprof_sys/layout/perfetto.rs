//! Perfetto's format, in rocprof-sys's layout. A thread's calls and markers nest on its own track,
//! since AMD's checks go by a slice's depth.

use std::io::{self, Write};

use anyhow::Result;
use lanescope_analysis::nesting::Track;
use lanescope_analysis::packing::Tracks;
use lanescope_export::locations::ThreadNumbers;
use lanescope_export::packets::{Interned, Packets, annotation};
use lanescope_model::table::Arguments;
use lanescope_perfetto::{
    self as proto, CounterDescriptor, InternedData, LeanEvent, ThreadDescriptor, TrackDescriptor,
};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::calls::{self, Labels, Lane};
use super::{Choice, category_of, counters};
use crate::rocprofv3::layout::records::{Record, What};
use crate::rocprofv3::layout::{AgentIndex, ProcessData};

const STREAM_CATEGORY: &str = "rocm_hip_stream";

struct Writer<'a> {
    data: &'a ProcessData<'a>,
    choice: &'a Choice,
    packets: Packets<'a>,
    uuid: u64,
    threads: ThreadNumbers<Lane>,
    /// The tracks by name. Slices that overlap go to further tracks of the same name.
    packed_tracks: Tracks<String, u64>,
}

struct Begin<'a> {
    track_uuid: u64,
    time_ns: i64,
    category: &'a str,
    name: &'a str,
    correlation: Option<u64>,
    arguments: Arguments,
}

pub fn write<'a>(
    data: &'a ProcessData,
    choice: &'a Choice,
    labels: &mut Labels,
    out: &'a mut dyn Write,
) -> Result<()> {
    let process = data.process;
    let mut packets = Packets::new(out);
    let uuid = packets.process_track(process.pid, &process.command)?;
    data.each_note(AgentIndex::Node, |json| packets.store_record(uuid, json))?;
    let threads = ThreadNumbers::new(Lane::Thread(process.pid));
    let mut writer = Writer {
        data,
        choice,
        packets,
        uuid,
        threads,
        packed_tracks: Tracks::default(),
    };
    writer.add_calls(labels)?;
    choice.each_device_record(data, |record| writer.add_op(record))?;
    writer.add_counters()?;
    writer.packets.finish()
}

fn side_track_name(lane: &Lane) -> String {
    let (Lane::Thread(tid) | Lane::Samples { tid, .. }) = lane else {
        unreachable!("ops are not gathered")
    };
    format!("ranges of thread {tid}")
}

impl Writer<'_> {
    fn named_track(&mut self, name: &str, counter: Option<CounterDescriptor>) -> Result<u64> {
        self.packets.child_track(self.uuid, name, counter)
    }

    fn thread_track(
        &mut self,
        Track {
            owner: lane, side, ..
        }: &Track<Lane>,
    ) -> Result<u64> {
        let number = self.threads.of(lane.owner());
        match (lane, side) {
            (Lane::Thread(tid), 0) => {
                let thread = Some(ThreadDescriptor {
                    pid: self.data.process.pid as i32,
                    tid: (*tid).into(),
                    thread_name: self
                        .data
                        .names
                        .threads
                        .get(tid)
                        .map(|name| name.clone().into()),
                    ..ThreadDescriptor::default()
                });
                let parent_uuid = Some(self.uuid);
                self.packets.describe(TrackDescriptor {
                    thread,
                    parent_uuid,
                    ..TrackDescriptor::default()
                })
            }
            (Lane::Thread(_), _) => self.named_track(&side_track_name(lane), None),
            (Lane::Samples { tid, .. }, _) => {
                self.named_track(&format!("Thread {number} (S) {tid}"), None)
            }
            (Lane::Stream { .. }, _) => unreachable!("ops are not gathered"),
        }
    }

    fn begin(
        &mut self,
        Begin {
            track_uuid,
            time_ns,
            category,
            name,
            correlation,
            arguments,
        }: Begin,
    ) -> Result<()> {
        let mut fresh = InternedData::default();
        let mut intern = |table, text: &str| self.packets.intern(table, text, &mut fresh);
        let annotations = (arguments
            .into_iter()
            .chain(correlation.map(|id| ("corr_id".into(), id.into()))))
        .filter(|_| self.choice.annotates)
        .map(|(key, value)| annotation(intern(Interned::Keys, &key), value));
        let event = LeanEvent {
            kind: proto::SLICE_BEGIN,
            track_uuid,
            debug_annotations: annotations.collect(),
            name_iid: Some(intern(Interned::Names, name)),
            category_iid: Some(intern(Interned::Categories, category)),
            // Perfetto's library mixes the two like this, and readers get the correlation back from
            // it.
            flow_id: correlation.map(|id| id ^ self.uuid),
            ..LeanEvent::default()
        };
        self.packets.event(time_ns, event, fresh)
    }

    fn add_calls(&mut self, labels: &mut Labels) -> Result<()> {
        let playback = calls::gather(
            self.data.trace,
            self.data.process,
            self.choice,
            labels,
            false,
        )?
        .playback;
        playback.play(|player| {
            let track = player.track;
            let mut track_uuid = self.thread_track(track).map_err(io::Error::other)?;
            calls::play(player, labels, |edge| {
                if !edge.is_enter {
                    return self.packets.end(track_uuid, edge.time_ns);
                }
                if !track.is_nested() {
                    track_uuid = self.free_track(
                        side_track_name(&track.owner),
                        edge.time_ns,
                        edge.row.end_ns(),
                    )?;
                }
                self.begin(Begin {
                    track_uuid,
                    time_ns: edge.time_ns,
                    category: labels.category(edge.row.label),
                    name: &labels.label(edge.row.label),
                    correlation: edge.correlation(),
                    arguments: edge.arguments().unwrap_or_default(),
                })
            })
        })?;
        labels.check()
    }

    /// Finds or makes a track of that name which has nothing else at that time.
    fn free_track(&mut self, name: String, start_ns: i64, end_ns: i64) -> Result<u64> {
        if let Some(uuid) = self.packed_tracks.place(&name, false, start_ns, end_ns) {
            return Ok(uuid);
        }
        self.named_track(&name, None)
            .map(|uuid| self.packed_tracks.add(&name, uuid))
    }

    fn add_op(
        &mut self,
        record @ Record {
            name, stamp, what, ..
        }: &Record,
    ) -> Result<()> {
        let (queue, stream, facts) = match *what {
            What::Kernel(dispatch) => {
                let sides = |[x, y, z]: [u64; 3]| format!("({x},{y},{z})");
                let gpu = self.data.agents[dispatch.agent].index_in_kind();
                let facts = json!({
                    "dispatch_id": dispatch.number, "kernel_id": dispatch.kernel, "queue": dispatch.stream,
                    "group_segment_size": dispatch.shared_bytes, "private_segment_size": 0,
                    "workgroup_size": sides(dispatch.block.map(u64::from)), "grid_size": sides(dispatch.grid),
                });
                let queue = format!("GPU Kernel Dispatch [{gpu}] Queue {}", dispatch.stream);
                (queue, dispatch.stream, facts)
            }
            What::Copy {
                stream,
                source,
                destination,
                bytes,
            } => {
                let thread = self.threads.of(Lane::Thread(stamp.tid));
                let queue = format!("GPU Memory Copy to Agent [{destination}] Thread {thread}");
                let facts = json!({"src_agent": source, "dst_agent": destination, "bytes": bytes});
                (queue, stream, facts)
            }
            _ => return Ok(()),
        };
        let (track, category) = match self.choice.selection.groups_by_queue {
            true => (queue, category_of(record.domain())),
            false => (format!("HIP Activity Stream {stream}"), STREAM_CATEGORY),
        };
        let mut arguments = if let Value::Object(facts) = facts {
            facts
        } else {
            Arguments::new()
        };
        let shared = [
            ("begin_ns", stamp.start_ns),
            ("end_ns", stamp.end_ns),
            ("stream_id", stream as i64),
        ];
        arguments.extend(shared.map(|(key, value)| (key.into(), value.into())));
        let track_uuid = self.free_track(track, stamp.start_ns, stamp.end_ns)?;
        let correlation = Some(stamp.correlation);
        self.begin(Begin {
            track_uuid,
            time_ns: stamp.start_ns,
            category,
            name,
            correlation,
            arguments,
        })?;
        self.packets.end(track_uuid, stamp.end_ns)
    }

    fn add_counters(&mut self) -> Result<()> {
        let mut tracks = FxHashMap::default();
        counters::each(self.data, self.choice, |reading| {
            if !tracks.contains_key(&reading.name) {
                if tracks.len() == counters::MAX_NAMES {
                    tracks.clear();
                }
                let unit_name = Some(reading.unit.into_bytes()).filter(|unit| !unit.is_empty());
                let counter = CounterDescriptor {
                    unit_name,
                    ..CounterDescriptor::default()
                };
                tracks.insert(
                    reading.name.clone(),
                    self.named_track(&reading.name, Some(counter))?,
                );
            }
            self.packets
                .value(tracks[&reading.name], reading.time_ns, reading.value)
        })
    }
}
