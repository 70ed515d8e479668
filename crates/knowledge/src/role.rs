//! What a span or a kernel does, as its name tells. This is where the analyses' knowledge of vendors and
//! frameworks ends.

use lanescope_format::landmarks::{GARBAGE_COLLECTION, Landmark, is_one_of};
use serde::{Deserialize, Serialize};

use crate::{Site, SpanKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Plain,
    DataLoading,
    Compilation,
    GarbageCollection,
    Import,
    Allocation,
    /// Returns when the device has done its work.
    Sync,
    /// May return before or after its copy is done.
    Copy,
    /// Waits for another thread or process.
    Wait,
    /// Lasts until every rank has taken part.
    Collective,
    /// Starts a collective, and may wait for it.
    CollectiveCall,
    Step(StepSource),
}

/// From the least telling to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StepSource {
    Optimizer,
    Function,
    Marker,
    /// A profiler's step 0.
    FirstProfiled,
    /// A later one, so the program had started before the trace did.
    Profiled,
}

#[rustfmt::skip]
const PYTHON_FUNCTIONS: &[(Role, &str, &[&str])] = &[
    (Role::Import, "<frozen importlib._bootstrap>", &["_find_and_load"]),
    (Role::Wait, "threading.py", &["wait", "join", "acquire"]),
    (Role::Wait, "selectors.py", &["select"]),
    (Role::Wait, "subprocess.py", &["wait", "communicate"]),
    (Role::Wait, "multiprocessing/connection.py", &["wait", "recv", "recv_bytes"]),
    (Role::Wait, "multiprocessing/process.py", &["join"]),
    (Role::CollectiveCall, "torch/distributed/distributed_c10d.py", &[
        "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all",
        "all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather", "monitored_barrier",
        "recv", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter", "send",
    ]),
];

/// Parts of the names of runtime functions. The first row that matches decides.
#[rustfmt::skip]
const API_FUNCTIONS: &[(Role, &[&str])] = &[
    (Role::Sync, &["Synchronize", "clFinish", "clWaitForEvents", "QueueFinish", "urEventWait", "signal_wait"]),
    (Role::Compilation, &[
        "ModuleLoad", "LibraryLoad", "LinkAdd", "LinkComplete", "GraphInstantiate", "ModuleCreate",
        "BuildProgram", "CompileProgram", "LinkProgram", "ProgramBuild",
    ]),
    (Role::Plain, &["Graph", "Get"]),
    (Role::Allocation, &[
        "Malloc", "Alloc", "Free", "HostRegister", "HostUnregister", "MemCreate", "MemRelease", "MemMap",
        "MemUnmap", "clCreateBuffer", "clCreateImage", "clReleaseMemObject",
    ]),
    (Role::Copy, &["Memcpy", "MemoryCopy", "EnqueueRead", "EnqueueWrite", "EnqueueMap"]),
];

#[rustfmt::skip]
const MPI_COLLECTIVES: &[&str] = &[
    "Allgather", "Allgatherv", "Allreduce", "Alltoall", "Alltoallv", "Alltoallw", "Barrier", "Bcast", "Exscan",
    "Gather", "Gatherv", "Reduce", "Reduce_scatter", "Reduce_scatter_block", "Scan", "Scatter", "Scatterv",
];

/// How the names of the other MPI calls that wait for a rank begin.
const MPI_WAITS: &[&str] = &[
    "Comm_dup",
    "Comm_split",
    "Finalize",
    "Mprobe",
    "Neighbor",
    "Probe",
    "Recv",
    "Send",
    "Ssend",
    "Wait",
];

impl Role {
    pub fn of(kind: SpanKind, site: &Site) -> Self {
        let name = &*site.name;
        match (kind, name.strip_prefix("MPI_")) {
            (_, Some(call)) if MPI_COLLECTIVES.contains(&call) => Self::Collective,
            (_, Some(call)) if MPI_WAITS.iter().any(|start| call.starts_with(start)) => {
                Self::CollectiveCall
            }
            (_, Some("Init" | "Init_thread")) => Self::Import,
            (_, Some(_)) => Self::Plain,
            _ if name.starts_with(GARBAGE_COLLECTION) => Self::GarbageCollection,
            (SpanKind::Python, _) => Self::of_python(site),
            (SpanKind::Native, _) => Self::Plain,
            (SpanKind::Api, _)
                if ["gloo::", "nccl"]
                    .iter()
                    .any(|start| name.starts_with(start)) =>
            {
                Self::CollectiveCall
            }
            (SpanKind::Api, _) => API_FUNCTIONS
                .iter()
                .find(|(_, parts)| parts.iter().any(|part| name.contains(part)))
                .map_or(Self::Plain, |(role, _)| *role),
            (SpanKind::Marker | SpanKind::Operator, _) => Self::of_annotation(name),
        }
    }

    fn of_python(site: &Site) -> Self {
        let (file, name) = (
            site.file.as_deref().unwrap_or_default().as_bytes(),
            &*site.name,
        );
        let known = PYTHON_FUNCTIONS
            .iter()
            .find(|(_, path, names)| is_one_of(file, name.as_bytes(), path, names));
        match (
            Landmark::of(file, name.as_bytes()),
            name.rsplit(['.', ':']).next(),
        ) {
            (Some(Landmark::DataLoading(_)), _) => Self::DataLoading,
            (Some(Landmark::Compilation(_)), _) => Self::Compilation,
            _ if name == "Optimizer.profile_hook_step.<locals>.wrapper" => {
                Self::Step(StepSource::Optimizer)
            }
            _ if name == "<built-in function collect>" => Self::GarbageCollection,
            (_, Some("step" | "train_step" | "training_step")) if !site.is_library => {
                Self::Step(StepSource::Function)
            }
            _ => known.map_or(Self::Plain, |(role, ..)| *role),
        }
    }

    fn of_annotation(name: &str) -> Self {
        const LOADING: [&str; 5] = [
            "dataload",
            "enumeratedataloader",
            "loaddata",
            "loadbatch",
            "nextbatch",
        ];
        let letters: String = name
            .chars()
            .filter(char::is_ascii_alphabetic)
            .map(|it| it.to_ascii_lowercase())
            .collect();
        let has = |parts: &[&str]| parts.iter().any(|part| letters.contains(part));
        match &*letters {
            "profilerstep" if name.ends_with("#0") => Self::Step(StepSource::FirstProfiled),
            "profilerstep" => Self::Step(StepSource::Profiled),
            "step" | "trainstep" | "trainingstep" | "timestep" | "iteration" | "iter" | "batch" => {
                Self::Step(StepSource::Marker)
            }
            "gc" | "pythongc" | "gccollect" => Self::GarbageCollection,
            "atenitem" | "atenlocalscalardense" => Self::Sync,
            "compile" | "dynamo" | "torchcompile" | "recompile" | "compilation" => {
                Self::Compilation
            }
            "gloosend" | "gloorecv" | "gloorecvanysource" => Self::CollectiveCall,
            _ if name.starts_with("Optimizer.step#") => Self::Step(StepSource::Optimizer),
            _ if name.starts_with("gloo:") || name.starts_with("mpi:") => Self::Collective,
            _ if name.starts_with("c10d::") => Self::CollectiveCall,
            _ if LOADING.iter().any(|start| letters.starts_with(start)) => Self::DataLoading,
            _ if letters.ends_with("dataloading") || letters.ends_with("dataloadernext") => {
                Self::DataLoading
            }
            _ if has(&[
                "dynamotimed",
                "framecompile",
                "compileinner",
                "moduleloading",
                "functionloading",
            ]) =>
            {
                Self::Compilation
            }
            _ => Self::Plain,
        }
    }
}

/// The name under which a span's calls belong together: without a step's number, and in its users' words.
pub fn common_name(kind: SpanKind, site: &Site) -> &str {
    let name = &*site.name;
    match Role::of(kind, site) {
        Role::Import if kind == SpanKind::Python => "import",
        Role::GarbageCollection if name.starts_with(GARBAGE_COLLECTION) => "gc",
        Role::Step(StepSource::Optimizer) => "Optimizer.step",
        Role::DataLoading if name.starts_with("enumerate(DataLoader)") => "enumerate(DataLoader)",
        _ if kind == SpanKind::Python => {
            match Landmark::of(
                site.file.as_deref().unwrap_or_default().as_bytes(),
                name.as_bytes(),
            ) {
                Some(Landmark::DataLoading(name) | Landmark::Compilation(name)) => name,
                None => name,
            }
        }
        Role::Step(_) => name.trim_matches(|it: char| !it.is_ascii_alphabetic()),
        _ => name,
    }
}

/// Whether a kernel moves data between ranks.
pub fn is_communication(kernel: &Site) -> bool {
    let name = kernel.name.trim_start_matches("void ");
    kernel.category.is_some()
        || ["nccl", "rccl", "msccl", "oneccl"]
            .iter()
            .any(|start| name.starts_with(start))
}

pub const UNKNOWN_GROUP: &str = "(unknown group)";

/// What the kernels of one collective have in common on all its ranks, and what orders them: the group and
/// the operation. `None` for a message between two ranks.
pub fn collective_series(kernel: &Site) -> Option<String> {
    let operation = kernel
        .category
        .as_deref()
        .or(kernel.name.split('(').next())?;
    let series = format!(
        "{} {operation}",
        kernel.domain.as_deref().unwrap_or(UNKNOWN_GROUP)
    );
    (is_communication(kernel) && !matches!(operation, "send" | "recv")).then_some(series)
}

/// What a kernel does, in words that hold for every vendor's libraries.
pub fn kernel_family(kernel: &Site) -> &'static str {
    #[rustfmt::skip]
    const FAMILIES: &[(&str, &[&str])] = &[
        ("attention", &["attention", "attn", "fmha", "flash", "sdpa"]),
        ("elementwise", &["elementwise", "_poi_", "multi_tensor_apply"]),
        ("convolution", &["conv_", "conv1d", "conv2d", "conv3d", "convol", "fprop", "dgrad", "wgrad", "winograd", "igemm"]),
        ("matrix multiplication", &["gemm", "gemv", "cijk_", "nvjet", "matmul", "cutlass"]),
        ("normalization", &["norm", "bn_fw", "bn_bw"]),
        ("reduction", &["reduce", "softmax", "_red_"]),
    ];
    let name = kernel.name.to_lowercase();
    let family = FAMILIES
        .iter()
        .find(|(_, parts)| parts.iter().any(|part| name.contains(part)));
    if is_communication(kernel) {
        "communication"
    } else {
        family.map_or("other", |(family, _)| family)
    }
}

/// HIP's functions are CUDA's under another prefix.
pub fn without_vendor(call: &str) -> &str {
    ["cuda", "hip"]
        .iter()
        .find_map(|prefix| call.strip_prefix(prefix))
        .unwrap_or(call)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_has_its_own_words_for_the_same_things() {
        for (role, names) in [
            (
                Role::Sync,
                "cudaStreamSynchronize hipEventSynchronize zeEventHostSynchronize clFinish",
            ),
            (
                Role::Allocation,
                "cudaFreeHost cuMemCreate hipMalloc zeMemAllocDevice clCreateBuffer",
            ),
            (
                Role::Compilation,
                "cuModuleLoadData hipGraphInstantiate zeModuleCreate clBuildProgram",
            ),
            (
                Role::Copy,
                "cudaMemcpy hipMemcpyWithStream zeCommandListAppendMemoryCopy clEnqueueReadBuffer",
            ),
            (Role::Collective, "MPI_Allreduce"),
            (
                Role::Plain,
                "cudaStreamWaitEvent cudaGraphAddMemcpyNode zeMemGetAllocProperties MPI_Iallreduce",
            ),
        ] {
            names.split(' ').for_each(|name| {
                assert_eq!(Role::of(SpanKind::Api, &Site::named(name)), role, "{name}")
            });
        }
    }

    #[test]
    fn running_compiled_code_is_not_compiling_it() {
        let role = |name| Role::of(SpanKind::Marker, &Site::named(name));
        assert_eq!(
            role("_compile.compile_inner (dynamo_timed)"),
            Role::Compilation
        );
        assert_eq!(
            ["Torch-Compiled Region: 0/1", "CompiledFunction"].map(role),
            [Role::Plain; 2]
        );
    }
}
