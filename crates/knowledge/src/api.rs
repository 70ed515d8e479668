//! The functions of GPU runtimes, communication libraries and POSIX.

use crate::role::Role;
use crate::{Fragments, first_match, starts_with_any};

/// The name of the MPI communicator whose only member is the calling process.
pub const MPI_COMM_SELF: &str = "MPI_COMM_SELF";

/// The programming interface that a function belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
    OpenCl,
    Mpi,
}

/// GPU runtimes name their functions with a prefix in lower case, as in `cudaMalloc`.
const PREFIXES: &[(&str, Api)] = &[
    ("cu", Api::Cuda),
    ("cuda", Api::Cuda),
    ("hip", Api::Hip),
    ("cl", Api::OpenCl),
];
const MPI_PREFIX: &str = "MPI_";
const COLLECTIVE_LIBRARY_PREFIXES: &[&str] = &["gloo::", "nccl"];

impl Api {
    /// The interface that has a function of this name, if it is one of those listed.
    pub fn of(function: &str) -> Option<Self> {
        if function.starts_with(MPI_PREFIX) {
            return Some(Self::Mpi);
        }
        let prefix = &function[..function.find(char::is_uppercase)?];
        PREFIXES
            .iter()
            .find(|(known, _)| *known == prefix)
            .map(|(_, api)| *api)
    }
}

/// Removes the prefix in which the names of CUDA's and HIP's twin functions differ.
pub fn without_vendor(function: &str) -> &str {
    ["cuda", "hip"]
        .iter()
        .find_map(|prefix| function.strip_prefix(prefix))
        .unwrap_or(function)
}

#[rustfmt::skip]
const RUNTIME_ROLES: Fragments<Role> = &[
    (Role::Sync, &["Synchronize", "clFinish", "clWaitForEvents", "QueueFinish", "urEventWait", "signal_wait"]),
    (Role::Compilation, &[
        "ModuleLoad", "LibraryLoad", "LinkAdd", "LinkComplete", "GraphInstantiate", "ModuleCreate",
        "BuildProgram", "CompileProgram", "LinkProgram", "ProgramBuild",
    ]),
    // These only mention an allocation or a copy, as `cudaGraphAddMemcpyNode` does.
    (Role::Plain, &["Graph", "Get"]),
    (Role::Allocation, &["FreeAsync"]),
    (Role::Free, &["cudaFree", "cuMemFree", "hipFree"]),
    (Role::Allocation, &[
        "Malloc", "Alloc", "Free", "HostRegister", "HostUnregister", "MemCreate", "MemRelease",
        "MemMap", "MemUnmap", "clCreateBuffer", "clCreateImage", "clReleaseMemObject",
    ]),
    (Role::Copy, &["Memcpy", "MemoryCopy", "EnqueueRead", "EnqueueWrite", "EnqueueMap"]),
];

/// The role of a call into a GPU runtime, NCCL or gloo.
pub(crate) fn runtime_role(function: &str) -> Role {
    if starts_with_any(function, COLLECTIVE_LIBRARY_PREFIXES) {
        return Role::CollectiveCall;
    }
    first_match(RUNTIME_ROLES, function).unwrap_or(Role::Plain)
}

#[rustfmt::skip]
const BLOCKING_MPI_COLLECTIVES: &[&str] = &[
    "Allgather", "Allgatherv", "Allreduce", "Alltoall", "Alltoallv", "Alltoallw", "Barrier",
    "Bcast", "Exscan", "Gather", "Gatherv", "Reduce", "Reduce_scatter", "Reduce_scatter_block",
    "Scan", "Scatter", "Scatterv",
];

/// The other MPI functions that may wait for a rank have names that begin with one of these.
#[rustfmt::skip]
const MPI_WAITS: &[&str] = &[
    "Comm_dup", "Comm_split", "Finalize", "Mprobe", "Neighbor", "Probe", "Recv", "Send", "Ssend",
    "Wait",
];

/// The role of an MPI function. Returns `None` for any other name.
pub(crate) fn mpi_role(function: &str) -> Option<Role> {
    Some(match function.strip_prefix(MPI_PREFIX)? {
        call if BLOCKING_MPI_COLLECTIVES.contains(&call) => Role::Collective,
        call if starts_with_any(call, MPI_WAITS) => Role::CollectiveCall,
        "Init" | "Init_thread" => Role::Import,
        _ => Role::Plain,
    })
}

/// How a function moves data between ranks, or to and from files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataFlow {
    Barrier,
    AllToAll,
    OneToAll,
    AllToOne,
    /// Each rank receives from the ranks before it.
    Scan,
    PointToPoint,
    /// The function reads, writes or flushes a file.
    FileContents,
    /// The function opens or closes a file, or moves within it.
    FileMetadata,
}

/// The fragments are matched against the name in lower case.
const MPI_FLOWS: Fragments<DataFlow> = &[
    (DataFlow::Barrier, &["barrier"]),
    (
        DataFlow::AllToAll,
        &["allgather", "allreduce", "alltoall", "reduce_scatter"],
    ),
    (DataFlow::OneToAll, &["bcast", "scatter"]),
    (DataFlow::AllToOne, &["gather", "reduce"]),
    (DataFlow::Scan, &["scan"]),
    (DataFlow::PointToPoint, &["send", "recv", "probe"]),
];

const POSIX_FLOWS: Fragments<DataFlow> = &[
    (DataFlow::FileMetadata, &["open", "creat", "close", "seek"]),
    (DataFlow::FileContents, &["read", "write", "sync"]),
];

impl DataFlow {
    /// The flow of an MPI or POSIX function. Returns `None` if it has none, or is of another API.
    pub fn of(function: &str) -> Option<Self> {
        // POSIX names have no capitals. Those of threads contain `read` and `creat` by accident.
        let is_posix_io = !function.contains(char::is_uppercase) && !function.contains("thread");
        match Api::of(function) {
            Some(Api::Mpi) => first_match(MPI_FLOWS, &function.to_lowercase()),
            _ if is_posix_io => first_match(POSIX_FLOWS, function),
            _ => None,
        }
    }
}

/// Whether the C library's function waits for any of several descriptors, as an idle event loop does.
pub fn is_poll(name: &str) -> bool {
    matches!(name, "poll" | "ppoll" | "select" | "pselect") || name.starts_with("epoll_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_belongs_to_the_api_of_its_whole_prefix() {
        for (function, api, flow) in [
            ("cuLaunchKernel", Some(Api::Cuda), None),
            ("cudaMemcpy", Some(Api::Cuda), None),
            ("hipMalloc", Some(Api::Hip), None),
            ("clEnqueueReadBuffer", Some(Api::OpenCl), None),
            ("cublasSgemm", None, None),
            (
                "MPI_Ireduce_scatter",
                Some(Api::Mpi),
                Some(DataFlow::AllToAll),
            ),
            ("MPI_Reduce", Some(Api::Mpi), Some(DataFlow::AllToOne)),
            ("MPI_Init", Some(Api::Mpi), None),
            ("close", None, Some(DataFlow::FileMetadata)),
            ("pread64", None, Some(DataFlow::FileContents)),
            ("pthread_create", None, None),
        ] {
            assert_eq!(
                (Api::of(function), DataFlow::of(function)),
                (api, flow),
                "{function}"
            );
        }
    }
}
