//! The messages and fields of Perfetto's trace format that the export writes or the importer reads.
//!
//! Text is bytes, since other writers' names need not be UTF-8. No message holds itself, so
//! decoding never recurses.

#![forbid(unsafe_code)]

use prost::Message;

/// The one field of a trace, which repeats.
pub const PACKET_FIELD: u32 = 1;

/// The bits of a packet's `sequence_flags`.
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

/// The values of a track event's `kind`. An event with none is a legacy event.
pub const SLICE_BEGIN: i32 = 1;
pub const SLICE_END: i32 = 2;
pub const INSTANT: i32 = 3;
pub const COUNTER: i32 = 4;

pub type Text = Vec<u8>;

/// Declares messages as `tag name: encoding Type`.
macro_rules! messages {
    ($($name:ident { $($tag:literal $field:ident: [$($encoding:tt)*] $type:ty,)* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        pub struct $name {
            $(#[prost($($encoding)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

messages! {
    TracePacket {
        "1" ftrace_events: [message, optional] Option<Unread>,
        "5" chrome_events: [message, optional] Option<Unread>,
        "6" clock_snapshot: [message, optional] Option<ClockSnapshot>,
        "7" sys_stats: [message, optional] Option<Unread>,
        "8" timestamp: [uint64, optional] Option<u64>,
        "9" process_stats: [message, optional] Option<Unread>,
        "10" trusted_packet_sequence_id: [uint32] u32,
        "11" track_event: [message, optional] Option<TrackEvent>,
        "12" interned_data: [message, optional] Option<InternedData>,
        "13" sequence_flags: [uint32] u32,
        "35" trace_stats: [message, optional] Option<TraceStats>,
        "37" profile_packet: [message, optional] Option<Unread>,
        "41" incremental_state_cleared: [bool] bool,
        "42" previous_packet_dropped: [uint32] u32,
        "43" process_descriptor: [message, optional, boxed] Option<Box<ProcessDescriptor>>,
        "44" thread_descriptor: [message, optional, boxed] Option<Box<ThreadDescriptor>>,
        "50" compressed_packets: [bytes = "vec", optional] Option<Vec<u8>>,
        "52" gpu_counter_event: [message, optional] Option<Unread>,
        "53" gpu_render_stage_event: [message, optional] Option<Unread>,
        "54" streaming_profile_packet: [message, optional] Option<Unread>,
        "58" timestamp_clock_id: [uint32, optional] Option<u32>,
        "59" trace_packet_defaults: [message, optional, boxed] Option<Box<TracePacketDefaults>>,
        "60" track_descriptor: [message, optional, boxed] Option<Box<TrackDescriptor>>,
        "66" perf_sample: [message, optional] Option<Unread>,
        "87" first_packet_on_sequence: [bool] bool,
        "98" machine_id: [uint32] u32,
        "133" zstd_compressed_packets: [bytes = "vec", optional] Option<Vec<u8>>,
        "135" stack_sample: [message, optional] Option<Unread>,
        "50017" lanescope_note: [message, optional, boxed] Option<Box<LanescopeNote>>,
    }
    // Our own addition to the format. Its field's number is far beyond Perfetto's, whose readers
    // skip it.
    LanescopeNote {
        "1" process_track_uuid: [uint64] u64,
        "2" row_json: [bytes = "vec"] Text,
        "3" is_end_of_trace: [bool] bool,
    }
    Unread {}
    TracePacketDefaults {
        "11" track_event_defaults: [message, optional] Option<TrackEventDefaults>,
        "58" timestamp_clock_id: [uint32, optional] Option<u32>,
    }
    TrackEventDefaults {
        "11" track_uuid: [uint64, optional] Option<u64>,
        "31" extra_counter_track_uuids: [uint64, repeated] Vec<u64>,
        "45" extra_double_counter_track_uuids: [uint64, repeated] Vec<u64>,
    }
    ClockSnapshot {
        "1" clocks: [message, repeated] Vec<Clock>,
        "2" primary_trace_clock: [uint32] u32,
    }
    Clock {
        "1" clock_id: [uint32] u32,
        "2" timestamp: [uint64] u64,
        "3" is_incremental: [bool] bool,
        "4" unit_multiplier_ns: [uint64] u64,
    }
    TraceStats {
        "1" buffer_stats: [message, repeated] Vec<BufferStats>,
    }
    BufferStats {
        "3" chunks_overwritten: [uint64] u64,
        "18" chunks_discarded: [uint64] u64,
    }
    TrackDescriptor {
        "1" uuid: [uint64] u64,
        "2" name: [bytes = "vec", optional] Option<Text>,
        "3" process: [message, optional] Option<ProcessDescriptor>,
        "4" thread: [message, optional] Option<ThreadDescriptor>,
        "5" parent_uuid: [uint64, optional] Option<u64>,
        "8" counter: [message, optional] Option<CounterDescriptor>,
        "10" static_name: [bytes = "vec", optional] Option<Text>,
        "13" atrace_name: [bytes = "vec", optional] Option<Text>,
        "14" description: [bytes = "vec", optional] Option<Text>,
    }
    ProcessDescriptor {
        "1" pid: [int32] i32,
        "2" cmdline: [bytes = "vec", repeated] Vec<Text>,
        "6" process_name: [bytes = "vec"] Text,
    }
    ThreadDescriptor {
        "1" pid: [int32] i32,
        "2" tid: [int64] i64,
        "5" thread_name: [bytes = "vec", optional] Option<Text>,
        "6" reference_timestamp_us: [int64] i64,
    }
    CounterDescriptor {
        "1" builtin: [int32] i32,
        "3" unit: [int32] i32,
        "4" unit_multiplier: [int64] i64,
        "5" is_incremental: [bool] bool,
        "6" unit_name: [bytes = "vec", optional] Option<Text>,
    }
    TrackEvent {
        "1" timestamp_delta_us: [int64, optional] Option<i64>,
        "3" category_iids: [uint64, repeated] Vec<u64>,
        "4" debug_annotations: [message, repeated] Vec<DebugAnnotation>,
        "6" legacy_event: [message, optional, boxed] Option<Box<LegacyEvent>>,
        "9" kind: [int32] i32,
        "10" name_iid: [uint64, optional] Option<u64>,
        "11" track_uuid: [uint64, optional] Option<u64>,
        "12" extra_counter_values: [int64, repeated] Vec<i64>,
        "16" timestamp_absolute_us: [int64, optional] Option<i64>,
        "22" category: [bytes = "vec", optional] Option<Text>,
        "23" name: [bytes = "vec", optional] Option<Text>,
        "30" counter_value: [int64, optional] Option<i64>,
        "31" extra_counter_track_uuids: [uint64, repeated] Vec<u64>,
        "33" source_location: [message, optional, boxed] Option<Box<SourceLocation>>,
        "34" source_location_iid: [uint64, optional] Option<u64>,
        "36" flow_ids_old: [uint64, repeated] Vec<u64>,
        "42" terminating_flow_ids_old: [uint64, repeated] Vec<u64>,
        "44" double_counter_value: [double, optional] Option<f64>,
        "45" extra_double_counter_track_uuids: [uint64, repeated] Vec<u64>,
        "46" extra_double_counter_values: [double, repeated] Vec<f64>,
        "47" flow_ids: [fixed64, repeated] Vec<u64>,
        "48" terminating_flow_ids: [fixed64, repeated] Vec<u64>,
    }
    LegacyEvent {
        "1" name_iid: [uint64, optional] Option<u64>,
        "2" phase: [int32] i32,
        "3" duration_us: [int64] i64,
        "6" unscoped_id: [uint64, optional] Option<u64>,
        "7" id_scope: [bytes = "vec"] Text,
        "10" local_id: [uint64, optional] Option<u64>,
        "11" global_id: [uint64, optional] Option<u64>,
        "18" pid_override: [int32, optional] Option<i32>,
        "19" tid_override: [int32, optional] Option<i32>,
    }
    DebugAnnotation {
        "1" name_iid: [uint64] u64,
        "2" bool_value: [bool, optional] Option<bool>,
        "3" uint_value: [uint64, optional] Option<u64>,
        "4" int_value: [int64, optional] Option<i64>,
        "5" double_value: [double, optional] Option<f64>,
        "6" string_value: [bytes = "vec", optional] Option<Text>,
        "9" legacy_json_value: [bytes = "vec", optional] Option<Text>,
        "10" name: [bytes = "vec", optional] Option<Text>,
        "17" string_value_iid: [uint64, optional] Option<u64>,
    }
    InternedData {
        "1" event_categories: [message, repeated] Vec<InternedName>,
        "2" event_names: [message, repeated] Vec<InternedName>,
        "3" debug_annotation_names: [message, repeated] Vec<InternedName>,
        "4" source_locations: [message, repeated] Vec<SourceLocation>,
        "29" debug_annotation_string_values: [message, repeated] Vec<InternedName>,
    }
    InternedName {
        "1" iid: [uint64] u64,
        "2" name: [bytes = "vec"] Text,
    }
    SourceLocation {
        "1" iid: [uint64] u64,
        "2" file_name: [bytes = "vec"] Text,
        "4" line_number: [uint32, optional] Option<u32>,
    }
}

// A packet and an event with only what the export writes. Fields cost time even when they are
// empty.
messages! {
    LeanPacket {
        "8" timestamp: [uint64, optional] Option<u64>,
        "10" trusted_packet_sequence_id: [uint32] u32,
        "11" track_event: [message, optional] Option<LeanEvent>,
        "12" interned_data: [message, optional] Option<InternedData>,
        "13" sequence_flags: [uint32] u32,
        "60" track_descriptor: [message, optional, boxed] Option<Box<TrackDescriptor>>,
        "50017" lanescope_note: [message, optional, boxed] Option<Box<LanescopeNote>>,
    }
    LeanEvent {
        "3" category_iid: [uint64, optional] Option<u64>,
        "4" debug_annotations: [message, repeated] Vec<DebugAnnotation>,
        "9" kind: [int32] i32,
        "10" name_iid: [uint64, optional] Option<u64>,
        "11" track_uuid: [uint64] u64,
        "34" source_location_iid: [uint64, optional] Option<u64>,
        "44" double_counter_value: [double, optional] Option<f64>,
        "47" flow_id: [fixed64, optional] Option<u64>,
    }
}
