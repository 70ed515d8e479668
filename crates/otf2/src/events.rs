//! The events that lanescope writes or reads. A `peer` or a `root` is a rank in the communicator.

use serde::{Deserialize, Serialize};

use crate::codes::value_type;
use crate::field::{Few, Field, Value};
use crate::record::records;

/// An event's attributes, each as its id and its value.
pub type Attributes = Vec<(u32, Value)>;

records! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub enum Event {
        /// The attributes of the next event. This record is no event itself.
        0x06 Attributes { values: Attributes },
        0x0b Measurement { mode: u8 },
        0x0c Enter { region: u32 },
        0x0d Leave { region: u32 },
        0x0e Send { peer: u32, comm: u32, tag: u32, bytes: u64 },
        0x0f Isend { peer: u32, comm: u32, tag: u32, bytes: u64, request: u64 },
        0x10 IsendComplete { request: u64 },
        0x11 IrecvRequest { request: u64 },
        0x12 Recv { peer: u32, comm: u32, tag: u32, bytes: u64 },
        0x13 Irecv { peer: u32, comm: u32, tag: u32, bytes: u64, request: u64 },
        0x14 RequestTest { request: u64 },
        0x15 RequestCancelled { request: u64 },
        0x16 CollectiveBegin {},
        0x17 CollectiveEnd { operation: u8, comm: u32, root: u32, sent: u64, received: u64 },
        0x1f Metric { metric: u32, readings: Few<Reading> },
        0x20 ParameterString { parameter: u32, text: u32 },
        0x21 ParameterSigned { parameter: u32, value: i64 },
        0x22 ParameterUnsigned { parameter: u32, value: u64 },
        0x3e ThreadCreate { threads: u32, number: u64 },
        0x3f ThreadBegin { threads: u32, number: u64 },
        0x40 ThreadWait { threads: u32, number: u64 },
        0x41 ThreadEnd { threads: u32, number: u64 },
        0x42 ContextEnter { context: u32, unwind_distance: u32 },
        0x43 ContextLeave { context: u32 },
        0x45 IoCreate { handle: u32, mode: u8, creation_flags: u32, status_flags: u32 },
        0x46 IoDestroy { handle: u32 },
        0x48 IoSeek { handle: u32, offset: i64, whence: u8, result: u64 },
        0x4b IoBegin { handle: u32, mode: u8, flags: u32, bytes: u64, matching: u64 },
        0x4c IoTest { handle: u32, matching: u64 },
        0x4d IoIssued { handle: u32, matching: u64 },
        0x4e IoComplete { handle: u32, bytes: u64, matching: u64 },
        0x53 ProgramBegin { name: u32, arguments: Vec<u32> },
        /// `i64::MIN` is an unknown status.
        0x54 ProgramEnd { status: i64 },
        0x55 CollectiveRequest { request: u64 },
        0x56 CollectiveComplete { operation: u8, comm: u32, root: u32, sent: u64, received: u64, request: u64 },
        0x57 CommCreate { comm: u32 },
        0x58 CommDestroy { comm: u32 },
    }

    // The last four are version 1's events for OpenMP.
    const BARE: &[u8] = &[0x0c, 0x0d, 0x10, 0x11, 0x14, 0x15, 0x18, 0x1c, 0x1d, 0x1e];
}

/// One value of a metric. Its bits are packed, whatever its type.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading(pub f64);

impl Field for Reading {
    fn put(&self, out: &mut Vec<u8>) {
        (value_type::DOUBLE, self.0.to_bits()).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self(match <(u8, u64)>::take(bytes)? {
            (value_type::DOUBLE, bits) => f64::from_bits(bits),
            (value_type::INT64, bits) => bits.cast_signed() as f64,
            (_, bits) => bits as f64,
        }))
    }
}
