//! AMD's records, and the numbers and names that its formats give their kinds.

use lanescope_model::table::Arguments;
use serde::{Deserialize, Serialize};

/// A kind of record. Each has files, lists and statistics of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Domain {
    /// The calls of whichever runtime ran.
    HipApi,
    Marker,
    Kernel,
    Copy,
    Allocation,
}

/// What AMD's formats call a domain.
pub struct Words {
    /// The domain's name in statistics.
    pub domain: &'static str,
    /// The domain's position in [`KINDS`].
    pub kind: usize,
    /// The JSON list, and the Perfetto category.
    pub list: &'static str,
    /// How the names of its CSV files begin.
    pub stem: &'static str,
}

impl Domain {
    pub const ALL: [Self; 5] = [
        Self::HipApi,
        Self::Marker,
        Self::Kernel,
        Self::Copy,
        Self::Allocation,
    ];

    pub fn words(self) -> Words {
        let (domain, kind, list, stem) = match self {
            Self::HipApi => ("HIP_API", 21, "hip_api", "hip_api"),
            Self::Marker => ("MARKER_API", 32, "marker_api", "marker_api"),
            Self::Kernel => ("KERNEL_DISPATCH", 11, "kernel_dispatch", "kernel"),
            Self::Copy => ("MEMORY_COPY", 10, "memory_copy", "memory_copy"),
            Self::Allocation => (
                "MEMORY_ALLOCATION",
                16,
                "memory_allocation",
                "memory_allocation",
            ),
        };
        Words {
            domain,
            kind,
            list,
            stem,
        }
    }

    pub fn kind_name(self) -> &'static str {
        KINDS[self.words().kind]
    }

    /// Names the domain's operations by number. API calls have none here, since each process
    /// numbers its own functions.
    pub fn operations(self) -> &'static [&'static str] {
        match self {
            Self::HipApi => &[],
            Self::Marker => &[
                "roctxMarkA",
                "roctxThreadRangeA",
                "roctxProcessRangeA",
                "roctxGetThreadId",
            ],
            Self::Kernel => &[
                "KERNEL_DISPATCH_NONE",
                "KERNEL_DISPATCH_ENQUEUE",
                "KERNEL_DISPATCH_COMPLETE",
            ],
            Self::Copy => &[
                "MEMORY_COPY_NONE",
                "MEMORY_COPY_HOST_TO_HOST",
                "MEMORY_COPY_HOST_TO_DEVICE",
                "MEMORY_COPY_DEVICE_TO_HOST",
                "MEMORY_COPY_DEVICE_TO_DEVICE",
            ],
            Self::Allocation => &[
                "MEMORY_ALLOCATION_NONE",
                "MEMORY_ALLOCATION_ALLOCATE",
                "MEMORY_ALLOCATION_VMEM_ALLOCATE",
                "MEMORY_ALLOCATION_FREE",
                "MEMORY_ALLOCATION_VMEM_FREE",
            ],
        }
    }
}

#[rustfmt::skip]
pub const KINDS: [&str; 33] = [
    "NONE", "HSA_CORE_API", "HSA_AMD_EXT_API", "HSA_IMAGE_EXT_API", "HSA_FINALIZE_EXT_API", "HIP_RUNTIME_API",
    "HIP_COMPILER_API", "MARKER_CORE_API", "MARKER_CONTROL_API", "MARKER_NAME_API", "MEMORY_COPY",
    "KERNEL_DISPATCH", "SCRATCH_MEMORY", "CORRELATION_ID_RETIREMENT", "RCCL_API", "OMPT", "MEMORY_ALLOCATION",
    "RUNTIME_INITIALIZATION", "ROCDECODE_API", "ROCJPEG_API", "HIP_STREAM", "HIP_RUNTIME_API_EXT",
    "HIP_COMPILER_API_EXT", "ROCDECODE_API_EXT", "KFD_EVENT_PAGE_MIGRATE", "KFD_EVENT_PAGE_FAULT",
    "KFD_EVENT_QUEUE", "KFD_EVENT_UNMAP_FROM_GPU", "KFD_EVENT_DROPPED_EVENTS", "KFD_PAGE_MIGRATE",
    "KFD_PAGE_FAULT", "KFD_QUEUE", "MARKER_CORE_RANGE_API",
];

/// This and the constants below are positions in [`Domain::operations`].
pub const MARK: usize = 0;
pub const THREAD_RANGE: usize = 1;
pub const PROCESS_RANGE: usize = 2;
pub const DISPATCH_COMPLETE: usize = 2;
pub const ALLOCATE: usize = 1;
pub const FREE: usize = 3;

/// What every record has.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stamp {
    pub tid: u32,
    pub start_ns: i64,
    pub end_ns: i64,
    pub correlation: u64,
}

pub struct Record<'a> {
    /// The name of the function, marker or kernel. For copies and allocations it is the
    /// operation's.
    pub name: &'a str,
    pub operation: usize,
    pub stamp: Stamp,
    pub what: What,
    /// The arguments of a call or a marker.
    pub arguments: Option<Arguments>,
}

/// What a record stands for. An agent is given by its node, and the CPU's is 0.
#[derive(Clone, Copy)]
pub enum What {
    Call,
    Marker,
    Kernel(Dispatch),
    Copy {
        stream: u64,
        source: usize,
        destination: usize,
        bytes: u64,
    },
    Allocation {
        agent: Option<usize>,
        address: u64,
        bytes: u64,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Dispatch {
    pub number: u64,
    pub agent: usize,
    /// The stream, which also serves as the queue, since a trace knows only one of the two.
    pub stream: u64,
    pub kernel: usize,
    /// The number of the range that the kernel is named after.
    pub region: Option<usize>,
    pub registers: u32,
    pub shared_bytes: u32,
    pub block: [u32; 3],
    /// The grid's sides, in work-items.
    pub grid: [u64; 3],
    /// Where its process's [`Counts`](super::counts::Counts) have its values.
    pub counts: (usize, usize),
}

impl Dispatch {
    /// Counts the work-items of a workgroup and of the grid.
    pub fn sizes(&self) -> [u64; 2] {
        [self.block.map(u64::from), self.grid]
            .map(|sides| sides.into_iter().fold(1, u64::saturating_mul))
    }

    /// The shared memory, rounded up to the 512 bytes in which AMD's GPUs hand it out.
    pub fn lds_block_size(&self) -> u64 {
        u64::from(self.shared_bytes).next_multiple_of(512)
    }
}

impl<'a> Record<'a> {
    pub fn new(name: &'a str, operation: usize, stamp: Stamp, what: What) -> Self {
        Self {
            name,
            operation,
            stamp,
            what,
            arguments: None,
        }
    }

    pub fn domain(&self) -> Domain {
        match self.what {
            What::Call => Domain::HipApi,
            What::Marker => Domain::Marker,
            What::Kernel(_) => Domain::Kernel,
            What::Copy { .. } => Domain::Copy,
            What::Allocation { .. } => Domain::Allocation,
        }
    }
}

/// Gives the type, the name and the value of each argument. AMD's formats have all three as text.
pub fn typed(arguments: Option<&Arguments>) -> impl Iterator<Item = (&'static str, &str, String)> {
    arguments
        .into_iter()
        .flatten()
        .map(|(name, value)| match value.as_str() {
            Some(text) => ("string", &**name, text.into()),
            None if value.is_i64() => ("int64_t", &**name, value.to_string()),
            None if value.is_u64() => ("uint64_t", &**name, value.to_string()),
            None if value.is_f64() => ("double", &**name, value.to_string()),
            None => ("json", &**name, value.to_string()),
        })
}
