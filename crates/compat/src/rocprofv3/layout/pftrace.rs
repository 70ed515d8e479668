//! Perfetto's format, in AMD's layout. Every track is a named child of its process's, the main
//! thread's too: only then does AMD's reader find it with every version of the trace processor.

use std::io::Write;

use anyhow::Result;
use lanescope_analysis::packing::Tracks;
use lanescope_export::locations::ThreadNumbers;
use lanescope_export::packets::{Interned, Packets, annotation};
use lanescope_export::timeline::FIRST_SPARE_ID;
use lanescope_perfetto::{
    self as proto, CounterDescriptor, DebugAnnotation, InternedData, LeanEvent,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Feed;
use super::allocated::Allocated;
use super::counts::Count;
use super::process::ProcessData;
use super::records::{Record, Stamp, What};

const BYTES_UNIT: i32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Thread(u32),
    Stream(u64),
    Queue { agent: usize, queue: u64 },
    Copies { agent: usize, tid: u32 },
}

struct Process<'a, 'b> {
    data: &'a ProcessData<'a>,
    packets: &'a mut Packets<'b>,
    uuid: u64,
    /// Slices that overlap without nesting go to further tracks of the same name.
    lanes: Tracks<Lane, u64>,
    thread_numbers: ThreadNumbers,
    counters: FxHashMap<(&'static str, usize), u64>,
    /// The tracks of hardware counters, by id.
    counted: FxHashMap<usize, u64>,
    allocated: Allocated,
}

pub fn write(feed: Feed, out: &mut dyn Write) -> Result<()> {
    let mut packets = Packets::new(out);
    let mut pids = FxHashSet::from_iter([0]);
    feed(&mut |data| {
        let lanescope_model::Process {
            id, pid, command, ..
        } = data.process;
        let pid = if pids.insert(*pid) {
            *pid
        } else {
            FIRST_SPARE_ID + id.0
        };
        let mut process = Process {
            data,
            uuid: packets.process_track(pid, command)?,
            packets: &mut packets,
            lanes: Tracks::default(),
            thread_numbers: ThreadNumbers::new(data.process.pid),
            counters: FxHashMap::default(),
            counted: FxHashMap::default(),
            allocated: Allocated::default(),
        };
        let index = data.selection.agent_index;
        data.each_carried(index, |json| {
            process.packets.store_record(process.uuid, json)
        })?;
        data.each_record(&data.selection.domains, |record| process.add(record))?;
        std::mem::take(&mut process.allocated)
            .finish(|node, time_ns, bytes| process.count("ALLOCATE BYTES on", node, time_ns, bytes))
    })?;
    packets.finish()
}

impl Process<'_, '_> {
    /// Gives an agent's name, as in `Agent [1]`, and its kind.
    fn agent_words(&self, node: usize) -> (String, &'static str) {
        let agent = &self.data.agents[node];
        let (word, index) = agent.label(self.data.selection.agent_index);
        (format!("{word} [{index}]"), agent.kind())
    }

    fn track(
        &mut self,
        lane: Lane,
        Stamp {
            start_ns, end_ns, ..
        }: Stamp,
    ) -> Result<u64> {
        if let Some(uuid) =
            self.lanes
                .place(&lane, matches!(lane, Lane::Thread(_)), start_ns, end_ns)
        {
            return Ok(uuid);
        }
        let name = match lane {
            Lane::Thread(tid) => format!("THREAD {} ({tid})", self.thread_numbers.of(tid)),
            Lane::Stream(stream) => format!("STREAM [\" {stream} \"] "),
            Lane::Queue { agent, queue } => {
                let (agent, kind) = self.agent_words(agent);
                format!("COMPUTE {agent} QUEUE [{queue}] {kind}")
            }
            Lane::Copies { agent, tid } => {
                let (agent, kind) = self.agent_words(agent);
                format!(
                    "COPY to {} THREAD [{}] ({kind})",
                    agent.to_uppercase(),
                    self.thread_numbers.of(tid)
                )
            }
        };
        Ok(self
            .lanes
            .add(&lane, self.packets.child_track(self.uuid, &name, None)?))
    }

    fn count(&mut self, what: &'static str, node: usize, time_ns: i64, bytes: u64) -> Result<()> {
        if !self.counters.contains_key(&(what, node)) {
            let (agent, kind) = self.agent_words(node);
            let counter = CounterDescriptor {
                unit: BYTES_UNIT,
                unit_multiplier: 1024,
                ..CounterDescriptor::default()
            };
            let uuid = self.packets.child_track(
                self.uuid,
                &format!("{what} {agent} ({kind})"),
                Some(counter),
            )?;
            self.counters.insert((what, node), uuid);
        }
        self.packets
            .value(self.counters[&(what, node)], time_ns, bytes as f64 / 1024.0)
    }

    fn add_count(
        &mut self,
        id: usize,
        name: &str,
        node: usize,
        steps: [(i64, f64); 2],
    ) -> Result<()> {
        if !self.counted.contains_key(&id) {
            let name = format!("{} PMC {name}", self.agent_words(node).0);
            self.counted.insert(
                id,
                self.packets
                    .child_track(self.uuid, &name, Some(CounterDescriptor::default()))?,
            );
        }
        steps
            .into_iter()
            .try_for_each(|(time_ns, value)| self.packets.value(self.counted[&id], time_ns, value))
    }

    fn add(&mut self, record: &Record) -> Result<()> {
        let stamp @ Stamp {
            tid,
            start_ns,
            end_ns,
            correlation,
        } = record.stamp;
        let selection = self.data.selection;
        let data = self.data;
        let words = record.domain().words();
        let number = |key, value: u64| {
            (
                key,
                DebugAnnotation {
                    uint_value: Some(value),
                    ..DebugAnnotation::default()
                },
            )
        };
        let text = |key, value: String| {
            (
                key,
                DebugAnnotation {
                    string_value: Some(value.into()),
                    ..DebugAnnotation::default()
                },
            )
        };
        let agent = |key, node: usize| {
            let (word, index) = data.agents[node].label(selection.agent_index);
            text(key, format!("{word}-{index}"))
        };
        let mut facts = vec![
            number("begin_ns", start_ns as u64),
            number("end_ns", end_ns as u64),
            number("delta_ns", (end_ns - start_ns) as u64),
            number("tid", tid.into()),
            number("kind", words.kind as u64),
            number("corr_id", correlation),
        ];
        let operation = number("operation", record.operation as u64);
        let by_stream = |stream, by_queue| {
            if selection.groups_by_queue {
                by_queue
            } else {
                Lane::Stream(stream)
            }
        };
        let lane = match record.what {
            What::Allocation {
                agent,
                address,
                bytes,
            } => {
                return Ok(self.allocated.add(stamp, agent, address, bytes)?);
            }
            What::Call | What::Marker => {
                facts.extend([operation, number("ancestor_id", 0)]);
                facts.extend(matches!(record.what, What::Call).then(|| number("stream_ID", 0)));
                Lane::Thread(tid)
            }
            What::Copy {
                stream,
                source,
                destination,
                bytes,
            } => {
                facts.extend([
                    operation,
                    agent("src_agent", source),
                    agent("dst_agent", destination),
                ]);
                facts.extend([number("copy_bytes", bytes), number("stream_ID", stream)]);
                self.count("COPY BYTES to", destination, start_ns, bytes)?;
                self.count("COPY BYTES to", destination, end_ns, 0)?;
                by_stream(
                    stream,
                    Lane::Copies {
                        agent: destination,
                        tid,
                    },
                )
            }
            What::Kernel(dispatch) => {
                for Count { id, name, value } in data.names.counts.at(dispatch.counts)? {
                    facts.push((
                        name,
                        DebugAnnotation {
                            double_value: Some(value),
                            ..DebugAnnotation::default()
                        },
                    ));
                    self.add_count(id, name, dispatch.agent, [(start_ns, value), (end_ns, 0.0)])?;
                }
                facts.extend([
                    agent("agent", dispatch.agent),
                    text("agent_type", self.data.agents[dispatch.agent].kind().into()),
                ]);
                facts.extend([
                    number("queue", dispatch.stream),
                    number("kernel_id", dispatch.kernel as u64),
                    number("Scratch_Size", 0),
                    number("LDS_Block_Size", dispatch.lds_block_size()),
                    number("VGPR_Count", dispatch.registers.into()),
                    number("Accum_VGPR_Count", 0),
                    number("SGPR_Count", 0),
                    number("workgroup_size", dispatch.sizes()[0]),
                    number("grid_size", dispatch.sizes()[1]),
                    number("stream_ID", dispatch.stream),
                ]);
                by_stream(
                    dispatch.stream,
                    Lane::Queue {
                        agent: dispatch.agent,
                        queue: dispatch.stream,
                    },
                )
            }
        };
        let track_uuid = self.track(lane, stamp)?;
        let mut fresh = InternedData::default();
        let keyed = |(key, fact)| DebugAnnotation {
            name_iid: self.packets.intern(Interned::Keys, key, &mut fresh),
            ..fact
        };
        let mut debug_annotations: Vec<_> = facts.into_iter().map(keyed).collect();
        for (key, value) in record.arguments.iter().flatten() {
            let key = self.packets.intern(Interned::Keys, key, &mut fresh);
            debug_annotations.push(annotation(key, value.clone()));
        }
        let begin = LeanEvent {
            kind: proto::SLICE_BEGIN,
            track_uuid,
            debug_annotations,
            name_iid: Some(
                self.packets
                    .intern(Interned::Names, record.name, &mut fresh),
            ),
            category_iid: Some(
                self.packets
                    .intern(Interned::Categories, words.list, &mut fresh),
            ),
            flow_id: Some((u64::from(self.data.process.id.0) + 1) << 48 ^ correlation),
            ..LeanEvent::default()
        };
        self.packets.event(start_ns, begin, fresh)?;
        self.packets.end(track_uuid, end_ns)
    }
}
