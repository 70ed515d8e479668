//! The definitions that lanescope writes or reads. Names are ids of strings, and a `legacy` field
//! serves only readers of version 1. Each kind counts from 0, and comes before whatever refers to
//! it.

use crate::field::{Few, Fixed, IdMap, Value, Wide};
use crate::record::records;

records! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum Definition {
        /// `date` is the first tick's, in nanoseconds since the Unix epoch.
        0x05 Clock { ticks_per_second: u64, first_tick: Wide, length: Wide, date: Option<Wide> },
        0x06 Paradigm { paradigm: u8, name: u32, class: u8 },
        0x08 IoParadigm { id: u8, identification: u32, name: u32, class: u8, flags: u32, properties: Few<(u8, Value)> },
        0x0a String { id: u32, text: String },
        0x0b Attribute { id: u32, name: u32, value_type: u8, description: Option<u32> },
        0x0c SystemNode { id: u32, name: u32, class: u32, parent: u32 },
        0x0d LocationGroup { id: u32, name: u32, kind: u8, node: u32, creator: Option<u32> },
        0x0e Location { id: u64, name: u32, kind: u8, events: u64, group: u32 },
        0x0f Region {
            id: u32, name: u32, description: u32, legacy: u8, file: u32, first_line: u32, last_line: u32,
            canonical_name: u32, role: u8, paradigm: u8, flags: u32
        },
        0x12 Group { id: u32, name: u32, legacy: u8, members: Vec<u64>, kind: u8, paradigm: u8, flags: u32 },
        /// One metric, whose values are to be multiplied by `base` to the power of `exponent`.
        0x13 MetricMember {
            id: u32, name: u32, description: u32, kind: u8, mode: u8, value_type: u8, base: u8, exponent: i64,
            unit: u32
        },
        0x14 MetricClass { id: u32, members: Few<u32>, occurrence: u8, recorder_kind: Option<u8> },
        /// An instance shares its range of ids with the classes.
        0x15 MetricInstance { id: u32, class: u32, recorder: u64, scope_kind: u8, scope: u64 },
        0x16 Comm { id: u32, name: u32, group: u32, parent: u32, flags: Option<u32> },
        0x17 Parameter { id: u32, name: u32, kind: u8 },
        0x1b SystemNodeDomain { node: u32, domain: u8 },
        0x1c LocationGroupProperty { group: u32, name: u32, legacy: u32, value: Option<Value> },
        0x1d LocationProperty { location: u64, name: u32, legacy: u32, value: Option<Value> },
        0x21 SourceCodeLocation { id: u32, file: u32, line: u32 },
        0x22 CallingContext { id: u32, region: u32, place: u32, parent: u32 },
        0x26 IoFile { id: u32, name: u32, node: u32 },
        /// A directory shares its range of ids with the files.
        0x27 IoDirectory { id: u32, name: u32, node: u32 },
        0x28 IoHandle { id: u32, name: u32, file: u32, paradigm: u8, flags: u32, comm: u32, parent: u32 },
        0x29 IoPreCreatedHandle { handle: u32, mode: u8, status_flags: u32 },
        /// An intercommunicator shares its range of ids with the other communicators.
        0x2b InterComm { id: u32, name: u32, first_group: u32, second_group: u32 },
    }
}

records! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum LocalDefinition {
        0x05 Mapping { kind: u8, ids: IdMap },
        /// What to add to the location's clock at that time.
        0x06 ClockOffset { time: Fixed, offset: i64, deviation_bits: Fixed },
    }
}
