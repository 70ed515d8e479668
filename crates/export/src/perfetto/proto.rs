//! The few messages and fields of Perfetto's trace format that the export uses.

use prost::Message;

pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

pub const SLICE_BEGIN: i32 = 1;
pub const SLICE_END: i32 = 2;
pub const INSTANT: i32 = 3;
pub const COUNTER: i32 = 4;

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
        "8" timestamp: [uint64, optional] Option<u64>,
        "10" trusted_packet_sequence_id: [uint32] u32,
        "11" track_event: [message, optional] Option<TrackEvent>,
        "12" interned_data: [message, optional] Option<InternedData>,
        "13" sequence_flags: [uint32] u32,
        "60" track_descriptor: [message, optional] Option<TrackDescriptor>,
    }
    TrackDescriptor {
        "1" uuid: [uint64] u64,
        "2" name: [string, optional] Option<String>,
        "3" process: [message, optional] Option<ProcessDescriptor>,
        "4" thread: [message, optional] Option<ThreadDescriptor>,
        "5" parent_uuid: [uint64, optional] Option<u64>,
        "8" counter: [message, optional] Option<CounterDescriptor>,
    }
    ProcessDescriptor {
        "1" pid: [int32] i32,
        "6" process_name: [string] String,
    }
    ThreadDescriptor {
        "1" pid: [int32] i32,
        "2" tid: [int32] i32,
        "5" thread_name: [string, optional] Option<String>,
    }
    CounterDescriptor {
        "6" unit_name: [string, optional] Option<String>,
    }
    TrackEvent {
        "3" category_iid: [uint64, optional] Option<u64>,
        "4" debug_annotations: [message, repeated] Vec<DebugAnnotation>,
        "9" kind: [int32] i32,
        "10" name_iid: [uint64, optional] Option<u64>,
        "11" track_uuid: [uint64] u64,
        "34" source_location_iid: [uint64, optional] Option<u64>,
        "44" double_counter_value: [double, optional] Option<f64>,
        "47" flow_id: [fixed64, optional] Option<u64>,
    }
    DebugAnnotation {
        "1" name_iid: [uint64] u64,
        "2" bool_value: [bool, optional] Option<bool>,
        "4" int_value: [int64, optional] Option<i64>,
        "5" double_value: [double, optional] Option<f64>,
        "6" string_value: [string, optional] Option<String>,
    }
    InternedData {
        "1" event_categories: [message, repeated] Vec<InternedName>,
        "2" event_names: [message, repeated] Vec<InternedName>,
        "3" debug_annotation_names: [message, repeated] Vec<InternedName>,
        "4" source_locations: [message, repeated] Vec<SourceLocation>,
    }
    InternedName {
        "1" iid: [uint64] u64,
        "2" name: [string] String,
    }
    SourceLocation {
        "1" iid: [uint64] u64,
        "2" file_name: [string] String,
        "4" line_number: [uint32, optional] Option<u32>,
    }
}
