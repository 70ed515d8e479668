//! What every vendor's metrics share: the user's request, and the way into the run. None of it is
//! safe in a signal handler.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use lanescope_format::loss::LossCode;
use lanescope_format::record::code::pack;
use lanescope_format::record::metrics::{KernelCounts, Metric, MetricId, MetricSample};
use lanescope_format::record::{Correlation, Record, SiteId, Text};
use lanescope_format::settings::metrics::{self, KernelChoice, KernelNames, Request};
use lanescope_format::time::Nanos;
use regex_lite::Regex;
use rustc_hash::FxHashMap;

use crate::core::guard::lock;
use crate::core::life_cycle;
use crate::core::recorder::{self, PerProcess};
use crate::sources::shared::pause_history;

/// No record holds more values than this, so that it fits a chunk.
const MAX_VALUES: usize = 2048;
const MAX_COUNTED_KERNELS: usize = 100_000;

/// Returns the user's request, or `None` if no metrics are asked for.
pub fn request() -> Option<&'static Request> {
    static REQUEST: OnceLock<Option<Request>> = OnceLock::new();
    let load = || {
        let session = life_cycle::session().filter(|session| session.settings.options.metrics)?;
        let bytes = std::fs::read(session.settings.run_folder.join(metrics::FILE_NAME)).ok();
        let request = bytes.and_then(|bytes| Request::decode(&bytes));
        if request.is_none() {
            recorder::report_loss(
                LossCode::MetricsMissing,
                "the choice of metrics could not be read",
                "leave the run's files in place",
            );
        }
        request
    };
    REQUEST.get_or_init(load).as_ref()
}

/// Tells the launcher that a device has had the request, whatever came of it. Without this it warns
/// that none has.
pub fn note_device() {
    if let Some(session) = life_cycle::session() {
        let _ = std::fs::File::create(session.settings.run_folder.join(metrics::HEARD_FILE_NAME));
    }
}

/// Saves a metric's description. Each call gives a new id, which holds until a fork.
pub fn define(metric: Metric) -> MetricId {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let id = MetricId(NEXT.fetch_add(1, Relaxed));
    recorder::write_shared_record(Record::Metric { id, metric });
    id
}

pub fn write_sample(device: u32, start: Nanos, end: Nanos, values: &[(MetricId, f64)]) {
    for values in values
        .chunks(MAX_VALUES)
        .map(pack)
        .filter(|_| pause_history::was_recording(start, end))
    {
        recorder::write_shared_record(Record::MetricSample(MetricSample {
            device,
            start,
            end,
            values: Text(&values),
        }));
    }
}

pub fn write_counts(
    device: u32,
    kernel: SiteId,
    correlation: Option<Correlation>,
    values: &[(MetricId, f64)],
) {
    for values in values.chunks(MAX_VALUES).map(pack) {
        let counts = KernelCounts {
            device,
            kernel,
            correlation,
            values: Text(&values),
        };
        recorder::write_shared_record(Record::KernelCounts(counts));
    }
}

/// Whether any dispatch of the kernel with this symbol or name may be counted.
pub fn wants_kernel(kernel: &str) -> bool {
    with_choice(kernel, |_, _| true)
}

/// Whether the kernel's next dispatch is to be counted. Ask once for each dispatch.
pub fn wants_dispatch(kernel: &str) -> bool {
    with_choice(kernel, |KernelChoice { iterations, .. }, count| {
        *count += u64::from(!recorder::is_paused());
        !recorder::is_paused()
            && (iterations.is_empty()
                || iterations
                    .iter()
                    .any(|(first, last)| (*first..=*last).contains(count)))
    })
}

/// Returns false if the kernel is not wanted by its name. Otherwise `decide` gets the count of its
/// dispatches, and decides.
fn with_choice(kernel: &str, decide: impl FnOnce(&KernelChoice, &mut u64) -> bool) -> bool {
    static PATTERNS: OnceLock<[Option<Regex>; 2]> = OnceLock::new();
    /// Maps a kernel to whether its name is wanted, and how often it has been dispatched.
    type Kernels = FxHashMap<Box<str>, (bool, u64)>;
    static KERNELS: PerProcess<Mutex<Kernels>> = PerProcess::new();
    let Some(Request {
        kernels: choice, ..
    }) = request().filter(|request| !request.per_kernel.is_empty())
    else {
        return false;
    };
    let [include, exclude] = PATTERNS.get_or_init(|| {
        [&choice.include, &choice.exclude].map(|pattern| Regex::new(pattern.as_ref()?).ok())
    });
    let mut kernels = lock(KERNELS.get());
    if kernels.len() == MAX_COUNTED_KERNELS {
        kernels.clear();
    }
    let (is_wanted, count) = kernels.entry(kernel.into()).or_insert_with(|| {
        let name = match choice.names {
            KernelNames::Demangled => lanescope_symbols::demangle(kernel).to_string(),
            KernelNames::Mangled => kernel.into(),
            KernelNames::Truncated => {
                lanescope_symbols::truncate(&lanescope_symbols::demangle(kernel))
            }
        };
        let matches = |regex: &Regex| regex.is_match(&name);
        (
            include.as_ref().is_none_or(matches) && !exclude.as_ref().is_some_and(matches),
            0,
        )
    });
    *is_wanted && decide(choice, count)
}
