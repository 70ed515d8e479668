//! Every event that is more than a call or a return.
//!
//! Records are encoded with postcard, which numbers variants and fields by position. So released variants
//! never move or change: new ones go at the end.

pub mod arguments;
pub mod code;
pub mod collective;
pub mod files;
pub mod metrics;
pub mod mpi;
mod tasks;

use serde::{Deserialize, Serialize, Serializer};

pub use self::tasks::{RunningTasks, TaskId, TaskKind};
use crate::loss::LossCode;
use crate::record::code::{Module, ModuleId};
use crate::record::collective::{Collective, Member, Outcome};
use crate::record::files::Request;
use crate::record::metrics::{DeviceFault, KernelCounts, Metric, MetricId, MetricSample, Stalls};
use crate::record::mpi::{CommunicatorId, Members, Transfer};
use crate::time::{Nanos, Ticks};

/// The longest name that is kept whole.
pub const MAX_NAME_BYTES: usize = 64 << 10;
/// The same for a path, domain or category.
pub const MAX_LABEL_BYTES: usize = 4 << 10;

/// The category of a marker that is a phase of the program, in Score-P's sense.
pub const PHASE: &str = "phase";
/// The domain of the markers that come through rocprof-sys's user API.
pub const ROCPROF_SYS: &str = "rocprofsys";

/// Bytes from the program, which need not be UTF-8.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub struct Text<'a>(pub &'a [u8]);

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<'a> From<&'a str> for Text<'a> {
    fn from(text: &'a str) -> Self {
        Self(text.as_bytes())
    }
}

/// Numbers a [`Site`] within one process image, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SiteId(pub u32);

/// Ties an API call to the device work that it caused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Correlation(pub u64);

/// Numbers a stream, the events of one writer in order, within one process image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StreamId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MarkerId {
    pub stream: StreamId,
    pub serial: u32,
}

/// Something in the program's code that events refer to by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site<'a> {
    pub kind: SiteKind,
    #[serde(borrow)]
    pub name: Text<'a>,
    pub file: Text<'a>,
    pub line: u32,
    /// The file is part of Python or of an installed package, not the user's own.
    pub is_library: bool,
}

impl<'a> Site<'a> {
    pub fn named(kind: SiteKind, name: &'a [u8]) -> Self {
        Self {
            kind,
            name: Text(name),
            file: Text::default(),
            line: 0,
            is_library: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SiteKind {
    PythonFunction,
    ApiFunction,
    Kernel,
    /// A file and line with no name: where a launch came from.
    Line,
    /// Work of the language's own, such as a garbage collection.
    Runtime,
    /// A pushed marker, which begins and ends as a call does but need not nest with calls.
    Range,
    /// Its name is its symbol.
    NativeFunction,
    /// A place in a sampled stack.
    Frame,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marker<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub domain: Text<'a>,
    pub category: Text<'a>,
    pub file: Text<'a>,
    pub line: u32,
    pub payload: Option<Number>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Number {
    Signed(i64),
    Unsigned(u64),
    Real(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value<'a> {
    Number(Number),
    Text(#[serde(borrow)] Text<'a>),
}

/// An API call, seen as the cause of device work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub correlation: Option<Correlation>,
    /// The user's line behind the call.
    pub origin: Option<SiteId>,
    pub yields: Yield,
}

/// How many device ops a call leads to, which tells a reader when some are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Yield {
    Nothing,
    One,
    AtLeastOne,
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceOp {
    pub device: u32,
    pub stream: u64,
    pub start: Ticks,
    pub ticks: u64,
    pub correlation: Option<Correlation>,
    /// The node that was replayed, for an op from a graph.
    pub graph_node: Option<u64>,
    pub work: Work,
}

/// An op that the agent timed by itself, from the call that put it in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuedOp {
    pub device: u32,
    pub stream: u64,
    /// Of the call that submitted it.
    pub correlation: Correlation,
    pub command: Command,
    pub start: Nanos,
    pub append_to_submit_ns: i64,
    pub submit_to_start_ns: i64,
    pub duration_ns: u64,
    /// This is one tile's share, and the op's last share is still to come.
    pub has_more: bool,
}

/// Memory that a runtime took from a device or the host, or gave back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub tid: u32,
    pub device: Option<u32>,
    pub is_free: bool,
    pub address: u64,
    pub bytes: u64,
    pub start: Nanos,
    pub end: Nanos,
    pub correlation: Option<Correlation>,
}

/// A thread's stack at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample<'a> {
    pub tid: u32,
    pub time: Nanos,
    /// The time that it stands for.
    pub weight_ns: u64,
    pub on_cpu: bool,
    /// What the last frame has reached, if that is Python's; else 0.
    pub line: u32,
    /// [Packed](crate::record::code::pack) site ids, from the root to the leaf.
    #[serde(borrow)]
    pub frames: Text<'a>,
}

/// What is known of an op once it is appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    /// The API function that appended it, and the user's line behind that call.
    pub call: SiteId,
    pub origin: Option<SiteId>,
    /// 0 if unknown.
    pub simd_width: u32,
    pub work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Kernel {
        name: SiteId,
        shape: KernelShape,
    },
    Copy {
        bytes: u64,
        from: Memory,
        to: Memory,
    },
    Fill {
        bytes: u64,
    },
    Barrier,
}

/// A grid, block or count of registers that is not known is zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelShape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Per thread.
    pub registers: u32,
    /// Per block, static and dynamic together.
    pub shared_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    Unknown,
    Pageable,
    Pinned,
    Device,
    /// Another device's.
    Peer,
    /// Moves between the host and a device as it is used.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record<'a> {
    /// Defines a site. Saved before any event that uses it.
    Site {
        id: SiteId,
        #[serde(borrow)]
        site: Site<'a>,
    },
    /// Recording stops, in every thread.
    Pause,
    Resume,
    /// A loss as version 1 wrote it, with no code.
    UncodedLoss {
        reason: Text<'a>,
        count: u64,
    },
    /// `chosen` names come from the program, and win over the operating system's.
    ThreadName {
        tid: u32,
        name: Text<'a>,
        chosen: bool,
    },
    /// The last event of its stream.
    StreamEnd,
    /// This many calls began during a pause and are still open. Their returns will come.
    HiddenCalls(u32),
    /// Events are missing here, so no open call will be seen to return.
    Gap,
    /// An API call begins. It ends with an ordinary exit.
    ApiEnter {
        site: SiteId,
        launch: Launch,
    },
    /// A launch whose API call is not recorded.
    Launch(Launch),
    /// No further op will come of the launch: it failed, went into a graph, or had its op counted as lost.
    LaunchVoid(Correlation),
    /// A `detached` marker takes no part in its thread's nesting.
    MarkerBegin {
        serial: u32,
        detached: bool,
        marker: Marker<'a>,
    },
    MarkerEnd(MarkerId),
    Mark(Marker<'a>),
    Counter {
        name: Text<'a>,
        unit: Text<'a>,
        value: f64,
    },
    DeviceName {
        device: u32,
        name: Text<'a>,
    },
    DeviceOp(DeviceOp),
    /// The line that put a node into a graph.
    GraphNode {
        node: u64,
        origin: SiteId,
    },
    GraphNodeCopy {
        node: u64,
        original: u64,
    },
    /// [`Self::ApiEnter`], with a list of [`arguments`](crate::record::arguments).
    ApiEnterWith {
        site: SiteId,
        launch: Launch,
        arguments: Text<'a>,
    },
    /// The exit of such a call, with its outputs and its result.
    ApiExitWith {
        site: SiteId,
        arguments: Text<'a>,
    },
    /// The launch leads to exactly this many ops.
    LaunchCount {
        correlation: Correlation,
        count: u32,
    },
    /// One of a launch's ops will not come, and is counted in a loss.
    OpLost(Correlation),
    /// [`Self::DeviceName`], for a device that the tables call `label` and not by its number.
    DeviceLabel {
        device: u32,
        label: Text<'a>,
        name: Text<'a>,
    },
    QueuedOp(QueuedOp),
    /// A call begins, with the user's line behind it. It ends with an ordinary exit.
    EnterFrom {
        site: SiteId,
        origin: Option<SiteId>,
    },
    /// [`Self::DeviceOp`], whose ticks are nanoseconds on the monotonic clock.
    DeviceOpInNanos(DeviceOp),
    Allocation(Allocation),
    /// Belongs to the thread's innermost span.
    Parameter {
        name: Text<'a>,
        value: Value<'a>,
    },
    /// The thread's calls, markers and parameters since `from` are to be dropped.
    Rewind {
        tid: u32,
        from: Ticks,
    },
    /// Some members of a communicator, in order, and the process's own `rank`.
    Communicator {
        id: CommunicatorId,
        rank: u32,
        members: Members,
        has_more: bool,
    },
    Transfer(Transfer),
    /// An I/O call begins. An open has no descriptor yet, and the path as the program gave it.
    FileCall {
        site: SiteId,
        origin: Option<SiteId>,
        request: Request,
        descriptor: Option<u32>,
        path: Text<'a>,
    },
    /// Its exit, with what it returned or its `errno`, and the full path of a file that it opened.
    FileResult {
        site: SiteId,
        result: Result<u64, u32>,
        path: Text<'a>,
    },
    /// Saved before any site that lies in it.
    Module {
        id: ModuleId,
        module: Module<'a>,
    },
    /// [`Self::Site`], for native code. Its [packed](crate::record::code::pack) addresses are a function's start, a
    /// frame's place, or for a line the callers of a launch, innermost first.
    CodeSite {
        id: SiteId,
        kind: SiteKind,
        name: Text<'a>,
        addresses: Text<'a>,
    },
    Sample(Sample<'a>),
    /// Comes before any value of it, on the same stream.
    Metric {
        id: MetricId,
        metric: Metric<'a>,
    },
    MetricSample(MetricSample<'a>),
    KernelCounts(KernelCounts<'a>),
    Stalls(Stalls<'a>),
    DeviceFault(DeviceFault<'a>),
    Collective(Collective),
    CollectiveEnd {
        outcome: Outcome,
        bytes: Option<u64>,
    },
    /// The first op of its stream that has not finished, once it has held up the stream for a while. It has no times.
    PendingOp(DeviceOp),
    /// A Python thread stands still in these [frames](PythonLine::pack). With none, it has moved on.
    BlockedThread {
        tid: u32,
        frames: Text<'a>,
    },
    /// Later calls of this function are not recorded.
    Throttled(SiteId),
    /// What came before on this stream only restates the spans that were open at this time.
    KeyframeEnd,
    /// Something happened `count` times and was not recorded.
    Loss {
        code: LossCode,
        reason: Text<'a>,
        count: u64,
    },
    /// [`Self::MarkerBegin`], for a region that belongs to the innermost of these tasks.
    MarkerBeginInTask {
        serial: u32,
        marker: Marker<'a>,
        tasks: RunningTasks<'a>,
    },
    /// [`Self::Parameter`], from the innermost of these tasks. The innermost call `is_resumable` if it is of a
    /// coroutine or a generator.
    ParameterInTask {
        name: Text<'a>,
        value: Value<'a>,
        tasks: RunningTasks<'a>,
        is_resumable: bool,
    },
    /// The thread has switched to this greenlet. The calls that were open are suspended, and their spans end.
    GreenletSwitch(TaskId),
    /// The calls that have begun since the last switch are no new ones, but those of the greenlet's stack.
    CallsResumed,
    /// The launch that the thread has just begun, inside a collective's call, is of a kernel that serves this member.
    CollectiveKernel {
        correlation: Correlation,
        member: Member,
    },
}

/// A frame of a Python thread, with the line that it has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PythonLine<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub file: Text<'a>,
    pub line: u32,
    pub is_library: bool,
}

impl<'a> PythonLine<'a> {
    /// Frames lie end to end, the innermost first.
    pub fn pack(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn unpack(Text(mut bytes): Text<'a>) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let frame;
            (frame, bytes) = postcard::take_from_bytes(bytes).ok()?;
            Some(frame)
        })
    }
}

impl<'a> Record<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    /// Returns the length, or `None` if `room` is too short.
    pub fn encode(&self, room: &mut [u8]) -> Option<usize> {
        postcard::to_slice(self, room).ok().map(|used| used.len())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn encoded_len(&self) -> usize {
        postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default())
            .unwrap_or(usize::MAX)
    }

    /// Cuts each text to its limit, after which any record fits a large chunk. Returns how many were cut.
    pub fn cut_to_limits(&mut self) -> u64 {
        let (name, labels) = match self {
            Self::Site { site, .. } => (&mut site.name, [Some(&mut site.file), None, None]),
            Self::MarkerBegin { marker, .. }
            | Self::MarkerBeginInTask { marker, .. }
            | Self::Mark(marker) => (
                &mut marker.name,
                [&mut marker.domain, &mut marker.category, &mut marker.file].map(Some),
            ),
            Self::Parameter {
                name,
                value: Value::Text(text),
            }
            | Self::ParameterInTask {
                name,
                value: Value::Text(text),
                ..
            } => (text, [Some(name), None, None]),
            Self::DeviceFault(DeviceFault {
                registers,
                reason,
                thread,
                ..
            }) => (registers, [Some(reason), Some(thread), None]),
            Self::Counter { name, unit, .. }
            | Self::Metric {
                metric: Metric { name, unit, .. },
                ..
            } => (name, [Some(unit), None, None]),
            Self::Loss { reason: name, .. }
            | Self::Parameter { name, .. }
            | Self::ParameterInTask { name, .. }
            | Self::CodeSite { name, .. }
            | Self::ThreadName { name, .. }
            | Self::DeviceName { name, .. }
            | Self::DeviceLabel { name, .. } => (name, [None, None, None]),
            _ => return 0,
        };
        let cut = |text: &mut Text, limit: usize| {
            let whole = text.0;
            text.0 = &whole[..whole.len().min(limit)];
            u64::from(whole.len() > limit)
        };
        cut(name, MAX_NAME_BYTES)
            + labels
                .into_iter()
                .flatten()
                .map(|text| cut(text, MAX_LABEL_BYTES))
                .sum::<u64>()
    }
}
