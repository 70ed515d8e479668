//! One sequence of Perfetto's packets.

use std::io::Write;

use anyhow::Result;
use lanescope_perfetto::{
    self as proto, CounterDescriptor, DebugAnnotation, InternedData, InternedName, LanescopeNote,
    LeanEvent, LeanPacket, ProcessDescriptor, TrackDescriptor,
};
use rustc_hash::FxHashMap;
use serde_json::Value;

/// Past this many bytes, the interned strings are forgotten, and one that comes again gets a second
/// id.
const MAX_INTERNED_BYTES: usize = 8 << 20;

/// The kinds of strings that Perfetto interns, each under ids of its own.
#[derive(Clone, Copy)]
pub enum Interned {
    Categories,
    Names,
    Keys,
}

pub struct Packets<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    last_id: u64,
    interned: [FxHashMap<Box<str>, u64>; 3],
    interned_bytes: usize,
}

impl<'a> Packets<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self {
            out,
            buffer: Vec::new(),
            last_id: 0,
            interned: Default::default(),
            interned_bytes: 0,
        }
    }

    /// Tracks and interned strings share one series of ids. Small numbers take fewer bytes in every
    /// event.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Returns the string's id. A new string is added to `fresh`, which must go with the next
    /// event.
    pub fn intern(&mut self, kind: Interned, text: &str, fresh: &mut InternedData) -> u64 {
        if let Some(id) = self.interned[kind as usize].get(text) {
            return *id;
        }
        self.interned_bytes += text.len() + size_of::<(Box<str>, u64)>();
        if self.interned_bytes > MAX_INTERNED_BYTES {
            self.interned = Default::default();
            self.interned_bytes = 0;
        }
        let iid = self.next_id();
        self.interned[kind as usize].insert(text.into(), iid);
        let InternedData {
            event_categories,
            event_names,
            debug_annotation_names,
            ..
        } = fresh;
        [event_categories, event_names, debug_annotation_names][kind as usize].push(InternedName {
            iid,
            name: text.into(),
        });
        iid
    }

    fn write(&mut self, mut packet: LeanPacket) -> Result<()> {
        packet.trusted_packet_sequence_id = 1;
        packet.sequence_flags |= if self.buffer.is_empty() {
            proto::STATE_CLEARED
        } else {
            0
        };
        self.buffer.clear();
        prost::encoding::message::encode(proto::PACKET_FIELD, &packet, &mut self.buffer);
        Ok(self.out.write_all(&self.buffer)?)
    }

    /// Announces a track. Returns its uuid, which is a new one unless it has its own.
    pub fn describe(&mut self, track: TrackDescriptor) -> Result<u64> {
        let uuid = if track.uuid == 0 {
            self.next_id()
        } else {
            track.uuid
        };
        let track_descriptor = Some(Box::new(TrackDescriptor { uuid, ..track }));
        self.write(LeanPacket {
            track_descriptor,
            ..LeanPacket::default()
        })
        .map(|()| uuid)
    }

    pub fn process_track(&mut self, pid: u32, name: &str) -> Result<u64> {
        let process = Some(ProcessDescriptor {
            pid: pid as i32,
            process_name: name.into(),
            cmdline: Vec::new(),
        });
        self.describe(TrackDescriptor {
            process,
            ..TrackDescriptor::default()
        })
    }

    pub fn child_track(
        &mut self,
        parent: u64,
        name: &str,
        counter: Option<CounterDescriptor>,
    ) -> Result<u64> {
        let name = Some(name.into());
        let parent_uuid = Some(parent);
        self.describe(TrackDescriptor {
            name,
            parent_uuid,
            counter,
            ..TrackDescriptor::default()
        })
    }

    fn write_note(&mut self, note: LanescopeNote) -> Result<()> {
        self.write(LeanPacket {
            lanescope_note: Some(Box::new(note)),
            ..LeanPacket::default()
        })
    }

    /// Puts a [record](lanescope_model::carried) into a packet that other readers skip.
    pub fn store_record(&mut self, process_track_uuid: u64, json: &str) -> Result<()> {
        self.write_note(LanescopeNote {
            process_track_uuid,
            row_json: json.into(),
            is_end_of_trace: false,
        })
    }

    /// Marks the end, so that a file that was cut between two packets does not pass for a shorter
    /// trace.
    pub fn finish(mut self) -> Result<()> {
        self.write_note(LanescopeNote {
            is_end_of_trace: true,
            ..LanescopeNote::default()
        })
    }

    pub fn end(&mut self, track_uuid: u64, time_ns: i64) -> Result<()> {
        let event = LeanEvent {
            kind: proto::SLICE_END,
            track_uuid,
            ..LeanEvent::default()
        };
        self.event(time_ns, event, InternedData::default())
    }

    pub fn value(&mut self, track_uuid: u64, time_ns: i64, value: f64) -> Result<()> {
        let double_counter_value = Some(value);
        let event = LeanEvent {
            kind: proto::COUNTER,
            track_uuid,
            double_counter_value,
            ..LeanEvent::default()
        };
        self.event(time_ns, event, InternedData::default())
    }

    /// `fresh` has the strings that this event is the first to use.
    pub fn event(&mut self, time_ns: i64, event: LeanEvent, fresh: InternedData) -> Result<()> {
        self.write(LeanPacket {
            timestamp: Some(time_ns.max(0) as u64),
            sequence_flags: if event.name_iid.is_some() {
                proto::NEEDS_STATE
            } else {
                0
            },
            track_event: Some(event),
            interned_data: Some(fresh).filter(|fresh| *fresh != InternedData::default()),
            ..LeanPacket::default()
        })
    }
}

pub fn annotation(name_iid: u64, value: Value) -> DebugAnnotation {
    let mut annotation = DebugAnnotation {
        name_iid,
        ..DebugAnnotation::default()
    };
    match value {
        Value::Bool(value) => annotation.bool_value = Some(value),
        Value::Number(number) if number.is_i64() => annotation.int_value = number.as_i64(),
        // What is left of the integers would read as negative, and goes as text.
        Value::Number(number) if number.is_f64() => annotation.double_value = number.as_f64(),
        Value::String(text) => annotation.string_value = Some(text.into()),
        other => annotation.string_value = Some(other.to_string().into()),
    }
    annotation
}

/// Makes an [`annotation`] from which a reader can tell the value's type.
pub fn exact_annotation(name_iid: u64, value: Value) -> DebugAnnotation {
    let named = DebugAnnotation {
        name_iid,
        ..DebugAnnotation::default()
    };
    match value {
        Value::Number(number) if !number.is_i64() && number.is_u64() => DebugAnnotation {
            uint_value: number.as_u64(),
            ..named
        },
        Value::Array(_) | Value::Object(_) => DebugAnnotation {
            legacy_json_value: Some(value.to_string().into()),
            ..named
        },
        _ => annotation(name_iid, value),
    }
}
