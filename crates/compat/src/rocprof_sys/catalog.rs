//! Every setting that is known, by its name after `ROCPROFSYS_`: those that are honoured, those
//! that are refused, and those that have nothing to act on.

pub const PREFIX: &str = "ROCPROFSYS_";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Number,
    Text,
    OneOf(&'static [&'static str]),
}

pub struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub default: &'static str,
    pub about: &'static str,
}

macro_rules! settings {
    ($($name:ident: $kind:expr, $default:literal, $about:literal;)*) => {{
        use Kind::*;
        &[$(Setting { name: stringify!($name), kind: $kind, default: $default, about: $about }),*]
    }};
}

pub const HONOURED: &[Setting] = settings! {
    CONFIG_FILE: Text, "", "Files of settings, with colons between them; unset, ~/.rocprof-sys.cfg or .json";
    STRICT_CONFIG: Switch, "true", "An unknown setting in a file is an error";
    MODE: OneOf(&["trace", "sampling"]), "trace", "sampling turns USE_SAMPLING on by default";
    VERBOSE: Number, "0", "Below 0, the files are not announced";
    INIT_ENABLED: Switch, "true", "Record from the start, and not only after rocprofsys_user_start_trace";

    TRACE: Switch, "true", "Write a Perfetto trace; by default, unless PROFILE is on";
    PROFILE: Switch, "false", "Write call-path profiles; by default, if TRACE is off";
    USE_ROCPD: Switch, "false", "Write a rocpd database";
    OUTPUT_PATH: Text, "rocprofsys-%tag%-output", "The folder for the files";
    OUTPUT_PREFIX: Text, "", "Comes before each file's name";
    USE_PID: Switch, "true", "Add the rank or the pid to each file's name";
    TIME_OUTPUT: Switch, "true", "Put the files in a dated folder";
    TIME_FORMAT: Text, "%F_%H.%M", "That folder's name, for strftime";

    USE_ROCM: Switch, "true", "Trace the GPU, of whichever vendor";
    ROCM_DOMAINS: Text, "hip_runtime_api,marker_api,kernel_dispatch,memory_copy", "What to trace of it; also memory_allocation";
    ROCM_GROUP_BY_QUEUE: Switch, "true", "Tracks by device and queue, and not by stream alone";
    USE_ROCTX: Switch, "true", "Off leaves out marker_api";
    USE_MPIP: Switch, "true", "Trace MPI calls";
    ENABLE_CATEGORIES: Text, "", "Write only these categories";
    DISABLE_CATEGORIES: Text, "", "Leave out these categories";
    TRACE_DELAY: Number, "0", "Seconds before the first call that is written";
    TRACE_DURATION: Number, "0", "Seconds after that in which calls are written; 0 is all";
    TRACE_PERIODS: Text, "", "Further stretches, each DELAY:DURATION or DELAY:DURATION:REPEATS";
    PERFETTO_FILE: Text, "perfetto-trace.proto", "The name of the Perfetto trace";
    PERFETTO_ANNOTATIONS: Switch, "true", "Slices have their arguments";

    USE_SAMPLING: Switch, "false", "Sample call stacks";
    SAMPLING_FREQ: Number, "300", "Samples a second";
    SAMPLING_DELAY: Number, "0", "Seconds before the first sample";
    SAMPLING_DURATION: Number, "0", "Seconds of sampling; 0 is all";
    SAMPLING_TIDS: Text, "", "The threads to sample, counted from 0, as in 0,2-5";
    SAMPLING_CPUTIME: Switch, "false", "Sample threads that run; that is the default";
    SAMPLING_CPUTIME_FREQ: Number, "-1", "If above 0, replaces SAMPLING_FREQ";
    SAMPLING_CPUTIME_DELAY: Number, "-1", "If above 0, replaces SAMPLING_DELAY";
    SAMPLING_CPUTIME_TIDS: Text, "", "If set, replaces SAMPLING_TIDS";
    SAMPLING_REALTIME: Switch, "false", "Sample threads that wait too";
    SAMPLING_REALTIME_FREQ: Number, "-1", "If above 0, replaces SAMPLING_FREQ";
    SAMPLING_REALTIME_DELAY: Number, "-1", "If above 0, replaces SAMPLING_DELAY";
    SAMPLING_REALTIME_TIDS: Text, "", "If set, replaces SAMPLING_TIDS";
    USE_PROCESS_SAMPLING: Switch, "true", "Read each process's CPU use and memory";
    PROCESS_SAMPLING_FREQ: Number, "0", "Readings a second; 0 is SAMPLING_FREQ";
    PROCESS_SAMPLING_DELAY: Number, "0", "Seconds before the first reading";
    PROCESS_SAMPLING_DURATION: Number, "-1", "Seconds of readings; below 0 is SAMPLING_DURATION";

    TIMEMORY_COMPONENTS: Text, "wall_clock", "The profiles of calls: wall_clock, trip_count";
    FLAT_PROFILE: Switch, "false", "Every function is at depth 0";
    COLLAPSE_THREADS: Switch, "false", "All threads share one tree";
    MAX_DEPTH: Number, "256", "Deeper calls become one node; 256 at most";
    FILE_OUTPUT: Switch, "true", "Write the profiles to files";
    TEXT_OUTPUT: Switch, "true", "As tables";
    JSON_OUTPUT: Switch, "true", "As JSON, in the flat layout";
    TREE_OUTPUT: Switch, "true", "As JSON, in the tree layout";
    COUT_OUTPUT: Switch, "false", "Print the tables";
    TIMING_UNITS: OneOf(&["sec", "msec", "usec", "nsec", "min"]), "sec", "Of the profiles' times";
    TIMING_PRECISION: Number, "6", "Decimals in the tables";
    MAX_WIDTH: Number, "120", "Longer labels are cut in the tables";

    CAUSAL_MODE: OneOf(&["function", "func", "line"]), "function", "What an experiment speeds up";
    CAUSAL_END_TO_END: Switch, "false", "Each run is one experiment";
    CAUSAL_DELAY: Number, "0", "Seconds before the first experiment";
    CAUSAL_DURATION: Number, "0", "Seconds of experiments; 0 is all";
    CAUSAL_FILE: Text, "experiments", "The name of the results";
    CAUSAL_FILE_RESET: Switch, "false", "Replace the results, and do not add to them";
    CAUSAL_FIXED_SPEEDUP: Text, "", "The virtual speedups to choose from, as in 0,10,20-50:10";
    CAUSAL_BINARY_SCOPE: Text, "%MAIN%", "Patterns for the binaries to experiment on";
    CAUSAL_SOURCE_SCOPE: Text, "", "The same for FILE or FILE:LINE";
    CAUSAL_FUNCTION_SCOPE: Text, "", "The same for functions";
    CAUSAL_BINARY_EXCLUDE: Text, "", "Patterns for the binaries to leave alone";
    CAUSAL_SOURCE_EXCLUDE: Text, "", "The same for FILE or FILE:LINE";
    CAUSAL_FUNCTION_EXCLUDE: Text, "", "The same for functions";
};

/// Each older name of a setting, with its present one.
pub const RENAMED: [(&str, &str); 7] = [
    ("USE_PERFETTO", "TRACE"),
    ("USE_TIMEMORY", "PROFILE"),
    ("USE_THREAD_SAMPLING", "USE_PROCESS_SAMPLING"),
    ("OUTPUT_FILE", "PERFETTO_FILE"),
    ("USE_ROCTRACER", "USE_ROCM"),
    ("USE_ROCM_SMI", "USE_AMD_SMI"),
    ("ROCM_SMI_METRICS", "AMD_SMI_METRICS"),
];

pub const NO_COUNTERS: &str =
    "this stand-in reads no hardware counters; `lanescope record --metrics` reads a GPU's";

/// The settings that are refused, grouped by the reason. Each is still accepted if it is off or
/// empty, or has AMD's default, which follows `=`.
pub const REFUSED: &[(&str, &str)] = &[
    (
        NO_COUNTERS,
        "PAPI_EVENTS ROCM_EVENTS SAMPLING_OVERFLOW NETWORK_INTERFACE",
    ),
    (
        "this stand-in reads no sensors; `lanescope record --metrics power` reads a GPU's",
        "USE_AMD_SMI=true SAMPLING_GPUS=all SAMPLING_CPUS CPU_FREQ_ENABLED",
    ),
    (
        "this stand-in has no such back end",
        "USE_KOKKOSP USE_OMPT USE_RCCLP USE_UCX USE_SHMEM ROCTRACER_HSA_API ROCTRACER_HSA_ACTIVITY \
         TRACE_THREAD_LOCKS TRACE_THREAD_RW_LOCKS TRACE_THREAD_SPIN_LOCKS TRACE_THREAD_BARRIERS=true \
         TRACE_THREAD_JOIN=true",
    ),
    ("lanescope measures no coverage", "USE_CODE_COVERAGE"),
    ("only rocprof-sys-causal runs experiments", "USE_CAUSAL"),
    (
        "each process has files of its own",
        "PERFETTO_COMBINE_TRACES COLLAPSE_PROCESSES NODE_COUNT",
    ),
    (
        "the trace is a file, with no daemon",
        "PERFETTO_BACKEND=inprocess PERFETTO_BACKEND_SYSTEM",
    ),
    (
        "periods go by the wall clock",
        "TRACE_PERIOD_CLOCK_ID=CLOCK_REALTIME",
    ),
    (
        "`lanescope diff` compares runs",
        "DIFF_OUTPUT INPUT_PATH INPUT_PREFIX",
    ),
    (
        "the profiles have one form",
        "TIMELINE_PROFILE SCIENTIFIC TIMING_SCIENTIFIC PRECISION WIDTH TIMING_WIDTH",
    ),
    (
        "every call is recorded, on whichever CPU",
        "INSTRUMENTATION_INTERVAL=1 ENABLED=true CPU_AFFINITY",
    ),
    (
        "a choice of regions is not supported",
        "SELECTED_REGIONS TRACE_REGION",
    ),
];

/// The settings that are accepted and ignored. They tune machinery that lanescope does not have, or
/// matter only beside a setting that is refused. A name that ends in `_` stands for all that begin
/// with it.
pub const WITHOUT_EFFECT: &str = "\
    CI CI_ DEBUG DEBUG_ DL_VERBOSE LOG_LEVEL MONOCHROME NUM_THREADS NUM_THREADS_HINT THREAD_POOL_SIZE RECYCLE_TIDS \
    TMPDIR USE_TEMPORARY_FILES ENABLE_SIGNAL_HANDLER IGNORE_DYNINST_TRAMPOLINE SUPPRESS_ TRACE_LEGACY \
    PERFETTO_BUFFER_SIZE_KB PERFETTO_FILL_POLICY PERFETTO_SHMEM_SIZE_HINT_KB PERFETTO_FLUSH_PERIOD_MS \
    SAMPLING_ALLOCATOR_SIZE SAMPLING_KEEP_ SAMPLING_INCLUDE_INLINES SAMPLING_CPUTIME_SIGNAL SAMPLING_REALTIME_SIGNAL \
    SAMPLING_OVERFLOW_ PAPI_ KOKKOSP_ AMD_SMI_ MEMORY_ INPUT_EXTENSIONS ROOT PATH INSTALL_DIR BUILD_DIR \
    KEEP_TEST_OUTPUT TRACE_PROC_SHELL CAUSAL_BACKEND CAUSAL_RANDOM_SEED CAUSAL_FUNCTION_EXCLUDE_DEFAULTS";

pub fn honoured(name: &str) -> Option<&'static Setting> {
    HONOURED.iter().find(|setting| setting.name == name)
}

/// Lists each refused setting's name, AMD's default for it, and the reason.
pub fn refused() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    REFUSED.iter().flat_map(|(reason, names)| {
        names
            .split(' ')
            .map(|entry| entry.split_once('=').unwrap_or((entry, "")))
            .map(|(name, usual)| (name, usual, *reason))
    })
}

pub fn is_without_effect(name: &str) -> bool {
    WITHOUT_EFFECT
        .split(' ')
        .any(|pattern| pattern == name || pattern.ends_with('_') && name.starts_with(pattern))
}
