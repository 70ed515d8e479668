//! The groups that every device has, under the names that Intel's driver uses where it has such a
//! group.

use lanescope_level_zero::*;

use super::report::Formula::{self, BeginTime, Count, Megahertz, PerNanosecond, Percent};
use super::report::counter::*;
use super::report::{Event, Source};

pub const EVENT_BASED: u32 = ZET_METRIC_GROUP_SAMPLING_TYPE_FLAG_EVENT_BASED;
pub const TIME_BASED: u32 = ZET_METRIC_GROUP_SAMPLING_TYPE_FLAG_TIME_BASED;
pub const TRACER_BASED: u32 = ZET_METRIC_GROUP_SAMPLING_TYPE_FLAG_EXP_TRACER_BASED;
/// Indices into the counts of [`Source::Stalls`].
pub const STALL_IP: usize = 0;
pub const STALL_ACTIVE: usize = 1;
pub const STALL_SCOREBOARD: usize = 6;

const DURATION: u32 = ZET_METRIC_TYPE_DURATION;
const EVENT: u32 = ZET_METRIC_TYPE_EVENT;
const THROUGHPUT: u32 = ZET_METRIC_TYPE_THROUGHPUT;

/// A metric's name, description, unit, type and formula.
pub type MetricDefinition = (
    &'static str,
    &'static str,
    &'static str,
    zet_metric_type_t,
    Formula,
);

pub struct Entry {
    pub name: &'static str,
    pub description: &'static str,
    pub source: Source,
    /// The ways in which the group can be collected. It is listed once for each.
    pub samplings: &'static [u32],
    pub metrics: &'static [&'static [MetricDefinition]],
}

const TIMES: &[MetricDefinition] = &[
    (
        "GpuTime",
        "Length of the report",
        "ns",
        DURATION,
        Count(TIME),
    ),
    (
        "GpuCoreClocks",
        "Cycles of the core's clock",
        "cycles",
        EVENT,
        Count(TIME),
    ),
    (
        "AvgGpuCoreFrequencyMHz",
        "Mean rate of the core's clock",
        "MHz",
        EVENT,
        Megahertz,
    ),
    (
        "GpuBusy",
        "Time with a kernel, copy or fill running",
        "percent",
        DURATION,
        Percent(BUSY),
    ),
];
const ENGINES: &[MetricDefinition] = &[
    (
        "GPGPU_THREADGROUP_COUNT",
        "Work groups run",
        "events",
        EVENT,
        Count(GROUPS),
    ),
    (
        "GPGPU_THREAD_COUNT",
        "Hardware threads run",
        "events",
        EVENT,
        Count(THREADS),
    ),
    (
        "XVE_ACTIVE",
        "Time that the vector engines executed",
        "percent",
        DURATION,
        Percent(ACTIVE),
    ),
    (
        "XVE_STALL",
        "Time that they had threads and all waited",
        "percent",
        DURATION,
        Percent(STALLED),
    ),
    (
        "XVE_THREADS_OCCUPANCY_ALL",
        "Thread slots in use",
        "percent",
        DURATION,
        Percent(OCCUPIED),
    ),
];
const MEMORY: &[MetricDefinition] = &[
    (
        "GPU_MEMORY_BYTE_READ",
        "Bytes read from memory",
        "bytes",
        THROUGHPUT,
        Count(READ),
    ),
    (
        "GPU_MEMORY_BYTE_WRITE",
        "Bytes written to memory",
        "bytes",
        THROUGHPUT,
        Count(WRITTEN),
    ),
];
const RATES: &[MetricDefinition] = &[
    (
        "GPU_MEMORY_BYTE_READ_RATE",
        "Rate of reading memory",
        "GBpS",
        THROUGHPUT,
        PerNanosecond(READ),
    ),
    (
        "GPU_MEMORY_BYTE_WRITE_RATE",
        "Rate of writing memory",
        "GBpS",
        THROUGHPUT,
        PerNanosecond(WRITTEN),
    ),
];
const PLACE: &[MetricDefinition] = &[
    (
        "QueryBeginTime",
        "Start of the report",
        "ns",
        ZET_METRIC_TYPE_TIMESTAMP,
        BeginTime,
    ),
    (
        "StreamMarker",
        "Value of a marker, or 0",
        "",
        ZET_METRIC_TYPE_RAW,
        Count(MARKER),
    ),
];
const FLAGS: &[MetricDefinition] = &[(
    "ReportError",
    "The report is to be ignored",
    "",
    ZET_METRIC_TYPE_FLAG,
    Count(ERROR),
)];
const STALLS: &[MetricDefinition] = &[
    (
        "IP",
        "Offset of the instruction, over 8",
        "Address",
        ZET_METRIC_TYPE_IP,
        Count(STALL_IP),
    ),
    (
        "Active",
        "Threads that executed",
        "Events",
        EVENT,
        Count(STALL_ACTIVE),
    ),
    (
        "ControlStall",
        "Threads that waited for a branch",
        "Events",
        EVENT,
        Count(2),
    ),
    (
        "PipeStall",
        "Threads that waited for a pipe",
        "Events",
        EVENT,
        Count(3),
    ),
    (
        "SendStall",
        "Threads that waited to send",
        "Events",
        EVENT,
        Count(4),
    ),
    (
        "DistStall",
        "Threads that waited for an operand",
        "Events",
        EVENT,
        Count(5),
    ),
    (
        "SbidStall",
        "Threads that waited for memory",
        "Events",
        EVENT,
        Count(STALL_SCOREBOARD),
    ),
    (
        "SyncStall",
        "Threads that waited at a barrier",
        "Events",
        EVENT,
        Count(7),
    ),
    (
        "InstrFetchStall",
        "Threads that waited for code",
        "Events",
        EVENT,
        Count(8),
    ),
    (
        "OtherStall",
        "Threads that waited for something else",
        "Events",
        EVENT,
        Count(9),
    ),
];

const fn event(event: Event) -> Formula {
    Formula::Event(event as u64)
}

const KERNELS: &[MetricDefinition] = &[
    (
        "KernelStart",
        "A kernel began",
        "groups",
        ZET_METRIC_TYPE_EVENT_EXP_START,
        event(Event::KernelStart),
    ),
    (
        "KernelEnd",
        "A kernel ended",
        "groups",
        ZET_METRIC_TYPE_EVENT_EXP_END,
        event(Event::KernelEnd),
    ),
    ("Marker", "A marker ran", "", EVENT, event(Event::Marker)),
];
const TRANSFERS: &[MetricDefinition] = &[(
    "Transfer",
    "A copy or a fill began",
    "bytes",
    EVENT,
    event(Event::Transfer),
)];

pub const GROUPS_OF_A_DEVICE: &[Entry] = &[
    Entry {
        name: "ComputeBasic",
        description: "Use of the vector engines and of memory",
        source: Source::Counters,
        samplings: &[TIME_BASED, EVENT_BASED],
        metrics: &[TIMES, ENGINES, MEMORY, PLACE],
    },
    Entry {
        name: "MemoryProfile",
        description: "Traffic to and from memory",
        source: Source::Counters,
        samplings: &[TIME_BASED, EVENT_BASED],
        metrics: &[TIMES, MEMORY, RATES, PLACE, FLAGS],
    },
    Entry {
        name: "EuStallSampling",
        description: "Where threads execute and wait",
        source: Source::Stalls,
        samplings: &[TIME_BASED],
        metrics: &[STALLS],
    },
    Entry {
        name: "KernelTrace",
        description: "The start and the end of each kernel",
        source: Source::KernelEvents,
        samplings: &[TRACER_BASED],
        metrics: &[KERNELS],
    },
    Entry {
        name: "TransferTrace",
        description: "The start of each copy and fill",
        source: Source::TransferEvents,
        samplings: &[TRACER_BASED],
        metrics: &[TRANSFERS],
    },
];
