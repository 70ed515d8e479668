//! Reads what only runs of format version 1 have: losses that are a sentence with no code.

use lanescope_model::LossCode::{self, *};

/// Words that the agent and the launcher of version 1 used for each kind of loss. The first match decides.
const WORDS: &[(&str, LossCode)] = &[
    ("was not traced", ProcessUntraced),
    ("before its exec", ProcessUntraced),
    ("the agent panicked", InternalError),
    ("the process's events were not recorded", EventsDropped),
    ("--throttle", Throttled),
    // Version 1 said these two of programs that never called the library or the function.
    ("libOpenCL does not load layers", ApiCallsMissing),
    ("looked up the extension", ApiCallsMissing),
    ("device work were", DeviceUnrecorded),
    ("device work was", DeviceUnrecorded),
    ("Level Zero calls were not recorded", DeviceUnrecorded),
    ("HIP was recorded only", DeviceUnrecorded),
    ("HIP's runtime", DeviceUnrecorded),
    ("were not timed", DeviceOpsMissing),
    ("device ops", DeviceOpsMissing),
    ("HIP ops", DeviceOpsMissing),
    ("CUPTI dropped", DeviceOpsMissing),
    ("CUPTI buffers", DeviceOpsMissing),
    ("records of rocprofiler-sdk", DeviceOpsMissing),
    ("rocprofiler-sdk dropped", DeviceOpsMissing),
    ("Python calls", PythonMissing),
    ("collectives", CollectivesMissing),
    ("NCCL", CollectivesMissing),
    ("MPI", CollectivesMissing),
    ("NVTX", MarkersMissing),
    ("ROCTx", MarkersMissing),
    ("metric", MetricsMissing),
    ("CUDA device", MetricsMissing),
    ("sampl", SamplesMissing),
    ("native", NativeMissing),
    ("not patched", NativeMissing),
    ("names", NamesMissing),
];

pub fn loss_code(reason: &str) -> LossCode {
    WORDS
        .iter()
        .find(|(words, _)| reason.contains(words))
        .map_or(Other, |(_, code)| *code)
}
