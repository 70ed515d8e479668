//! The conventions by which the tables' columns are written in OTF2, which the export and the
//! importer must share.

use lanescope_model::{KernelShape, OpKind, Operation, SpanKind};
use serde::{Deserialize, Serialize};

/// The start of the creator's name in the anchor of our own archives.
pub const CREATOR: &str = "lanescope";
/// A location group's property whose name starts so holds a row that the format has no field for,
/// as JSON. A number follows, since readers refuse two properties of one name.
pub const RECORD_PREFIX: &str = "lanescope::row::";
/// The category of a marker whose region is flagged as a phase of the program.
pub const PHASE_CATEGORY: &str = "phase";
pub const RANK_PREFIX: &str = "MPI Rank ";
pub const MASTER_THREAD: &str = "Master thread";
pub const SELF_COMMUNICATOR: &str = "MPI_COMM_SELF";

macro_rules! facts {
    ($($variant:ident $name:literal $description:literal,)*) => {
        /// What the format has no field for: an attribute of an event, or a property of a location
        /// or a group.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Fact {
            $(#[doc = $description] $variant,)*
        }

        impl Fact {
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name_and_description(self) -> [&'static str; 2] {
                match self {
                    $(Self::$variant => [$name, $description],)*
                }
            }
        }
    };
}

// The first four are Score-P's, and the fifth is rocprofv3's.
facts! {
    Place "SOURCE_CODE_LOCATION" "Source code location",
    Offset "Offset" "Absolute read/write offset within a file",
    Pid "ProcessId" "Process identifier",
    Tid "ThreadId" "Thread identifier",
    Category "category" "Tracing category",
    Rank "lanescope::rank" "The rank that the process's environment gave",
    Command "lanescope::command" "The process's command line",
    Name "lanescope::name" "The name of the thread, or the device's product name",
    Device "lanescope::device" "The device's label",
    Stream "lanescope::stream" "The stream's number",
    Kind "lanescope::kind" "The kind of span, where it is not the region's",
    Correlation "lanescope::correlation" "Joins an API call to its device work",
    Unfinished "lanescope::unfinished" "It was still open when its process ended",
    Detached "lanescope::detached" "It belongs to the process, and not to the nesting of a thread",
    Continued "lanescope::continued" "A further piece of a marker that had to be split",
    Before "lanescope::before" "Nanoseconds from its true start to this event",
    After "lanescope::after" "Nanoseconds from this event to its true end",
    Arguments "lanescope::arguments" "The call's arguments, as JSON",
    Real "lanescope::real" "The parameter's value, as a number",
    Communicator "lanescope::communicator" "That of a receive that was cancelled",
    Descriptor "lanescope::descriptor" "The file descriptor",
    Errno "lanescope::errno" "Why the call failed",
    Bytes "lanescope::bytes" "Bytes copied or filled",
    Direction "lanescope::direction" "The copy's direction",
    GridX "lanescope::grid_x" "Blocks along x",
    GridY "lanescope::grid_y" "Blocks along y",
    GridZ "lanescope::grid_z" "Blocks along z",
    BlockX "lanescope::block_x" "A block's threads along x",
    BlockY "lanescope::block_y" "A block's threads along y",
    BlockZ "lanescope::block_z" "A block's threads along z",
    Registers "lanescope::registers" "Registers per thread",
    SharedBytes "lanescope::shared_bytes" "Shared memory per block",
}

impl Fact {
    const OF_SHAPE: [Self; 8] = {
        use Fact::*;
        [
            GridX,
            GridY,
            GridZ,
            BlockX,
            BlockY,
            BlockZ,
            Registers,
            SharedBytes,
        ]
    };

    pub fn of_shape(shape: KernelShape) -> impl Iterator<Item = (Self, u32)> {
        let numbers = shape
            .grid
            .into_iter()
            .chain(shape.block)
            .chain([shape.registers, shape.shared_bytes]);
        Self::OF_SHAPE.into_iter().zip(numbers)
    }

    pub fn shape(number: impl Fn(Self) -> Option<u32>) -> Option<KernelShape> {
        let [grid_x, grid_y, grid_z, x, y, z, registers, shared_bytes] = Self::OF_SHAPE.map(number);
        Some(KernelShape {
            grid: [grid_x?, grid_y?, grid_z?],
            block: [x?, y?, z?],
            registers: registers?,
            shared_bytes: shared_bytes?,
        })
    }
}

/// What runs in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Work {
    Span(SpanKind),
    Op(OpKind),
}

/// A region can have no properties, so its description is this, as JSON.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub kind: Work,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub library: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub category: Option<Box<str>>,
}

/// The collective operations, in the order of the format's numbers for them.
pub const COLLECTIVES: [Operation; 19] = {
    use Operation::*;
    [
        Barrier,
        Broadcast,
        Gather,
        Gatherv,
        Scatter,
        Scatterv,
        Allgather,
        Allgatherv,
        Alltoall,
        Alltoallv,
        Alltoallw,
        Allreduce,
        Reduce,
        ReduceScatter,
        Scan,
        Exscan,
        ReduceScatterBlock,
        Create,
        Free,
    ]
};

/// The flags of `open`, as the format has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenFlags {
    pub mode: u8,
    pub creation: u32,
    pub status: u32,
}

impl OpenFlags {
    /// Linux's flags, in the order of the format's bits for them.
    const CREATION: [i32; 8] = {
        use libc::*;
        [
            O_CREAT,
            O_TRUNC,
            O_DIRECTORY,
            O_EXCL,
            O_NOCTTY,
            O_NOFOLLOW,
            O_PATH,
            O_TMPFILE,
        ]
    };
    const STATUS: [i32; 8] = {
        use libc::*;
        [
            O_CLOEXEC, O_APPEND, O_NONBLOCK, O_ASYNC, O_SYNC, O_DSYNC, O_DIRECT, O_NOATIME,
        ]
    };

    pub fn from_linux(flags: u32) -> Self {
        let flags = flags.cast_signed();
        let bits = |table: [i32; 8]| {
            (0..)
                .zip(table)
                .filter(|(_, flag)| flags & flag == *flag)
                .map(|(bit, _)| 1 << bit)
                .sum()
        };
        Self {
            mode: (flags & libc::O_ACCMODE) as u8,
            creation: bits(Self::CREATION),
            status: bits(Self::STATUS),
        }
    }

    pub fn to_linux(self) -> u32 {
        let flags = |table: [i32; 8], bits: u32| {
            (0..)
                .zip(table)
                .filter(|(bit, _)| bits >> bit & 1 == 1)
                .fold(0, |all, (_, flag)| all | flag)
        };
        // The modes beyond, to execute and to search, write nothing.
        let mode = Some(i32::from(self.mode))
            .filter(|mode| *mode <= libc::O_RDWR)
            .unwrap_or(libc::O_RDONLY);
        (mode | flags(Self::CREATION, self.creation) | flags(Self::STATUS, self.status))
            .cast_unsigned()
    }
}
