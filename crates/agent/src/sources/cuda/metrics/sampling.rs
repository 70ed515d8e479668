//! Metrics in time: counters that the GPU samples by itself, and sensors that are read at each
//! collection.
//!
//! The program's thread starts them, so that its first kernel is covered. The collector owns them
//! from then on.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, Once};
use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_format::record::metrics::MetricId;
use lanescope_format::settings::metrics::Request;
use lanescope_format::time::{ClockPair, Nanos};
use lanescope_nvidia::Problem;
use lanescope_nvidia::catalogue::Method;
use lanescope_nvidia::nvml::{self, Sensors};
use lanescope_nvidia::sampler::Sampler;

use super::{chip, choose, define, report, with_ids};
use crate::core::guard::{self, lock};
use crate::core::{clock, recorder};
use crate::hook::libraries::Library;
use crate::sources::cuda::{COLLECTOR, search};
use crate::sources::shared::collector::Pass;
use crate::sources::shared::metrics;

const OVERFLOWED: &str =
    "samples of GPU counters were lost to a full buffer; a lower rate needs less room";
/// How long an exit may wait for the sample that covers the last kernel's end.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// The samplers that have started, and that the collector has not yet picked up.
static NEW: Mutex<Vec<DeviceSampler>> = Mutex::new(Vec::new());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

enum DeviceSampler {
    Counters(Counters),
    Sensors {
        device: u32,
        sensors: Sensors,
        ids: Vec<(MetricId, usize)>,
    },
}

struct Counters {
    device: u32,
    sampler: Sampler<'static>,
    ids: Vec<MetricId>,
    began: ClockPair,
    period_ns: i64,
    /// The end of the latest sample.
    covered_until: Nanos,
    /// Whether samples are missing after `covered_until`. How many shows when the next one comes.
    has_gap: bool,
}

/// Starts sampling a device, unless it has been met before.
pub fn watch(device: u32, request: &Request) {
    static MET: Mutex<Vec<u32>> = Mutex::new(Vec::new());
    let mut met = lock(&MET);
    if met.contains(&device) {
        return;
    }
    met.push(device);
    let (sensors, counters): (Vec<_>, Vec<_>) = request
        .sampled
        .iter()
        .map(String::as_str)
        .partition(|name| *name == nvml::GROUP);
    if !sensors.is_empty() {
        match open_sensors(device) {
            Ok(source) => lock(&NEW).push(source),
            Err(problem) => report(device, "has no power readings", problem),
        }
    }
    if !counters.is_empty() {
        match Counters::start(device, &counters, request) {
            Ok(counters) => lock(&NEW).extend(counters.map(DeviceSampler::Counters)),
            Err(problem) => report(device, "was not sampled", problem),
        }
    }
}

fn open_sensors(device: u32) -> Result<DeviceSampler, Problem> {
    let driver = search::driver()
        .ok_or_else(|| Problem::new("libcuda.so is not loaded", "use NVIDIA's driver"))?;
    let library = Library::open(Path::new(nvml::LIBRARY));
    // SAFETY: the library is NVML, and is never closed.
    let sensors = unsafe { Sensors::open(&|name| library?.address(name), &driver, device) }?;
    let ids = sensors
        .metrics()
        .iter()
        .map(|(sensor, metric)| (define(metric), *sensor))
        .collect();
    Ok(DeviceSampler::Sensors {
        device,
        sensors,
        ids,
    })
}

/// Makes sampling end before the profiler's libraries are torn down at exit.
///
/// They are loaded after the collector has registered its own handler, so their destructors would
/// run before that. Each call of this puts the end of sampling ahead of all the destructors so far.
fn finish_before_destructors() {
    extern "C" fn finish() {
        if !IS_EXITING.swap(true, SeqCst) {
            guard::run((), || COLLECTOR.flush());
        }
    }
    // SAFETY: the handler has the right type, and the agent is never unloaded.
    unsafe { libc::atexit(finish) };
}

/// The samplers that the collector owns.
#[derive(Default)]
pub struct Samplers(Vec<DeviceSampler>);

impl Samplers {
    pub fn collect(&mut self, pass: Pass) {
        let is_last = pass == Pass::Last || IS_EXITING.load(SeqCst);
        self.0.append(&mut lock(&NEW));
        self.0
            .retain_mut(|source| source.collect(is_last) && !is_last);
    }
}

impl DeviceSampler {
    /// Records what is new, and returns whether the sampler still works.
    fn collect(&mut self, is_last: bool) -> bool {
        match self {
            Self::Counters(counters) => {
                let outcome = counters.collect(is_last);
                outcome
                    .map_err(|problem| report(counters.device, "stopped sampling", problem))
                    .is_ok()
            }
            Self::Sensors {
                device,
                sensors,
                ids,
            } => {
                let now = Nanos::now();
                let values: Vec<_> = ids
                    .iter()
                    .filter_map(|(id, sensor)| Some((*id, sensors.read(*sensor)?)))
                    .collect();
                recorder::count_loss(
                    LossCode::MetricsMissing,
                    "readings of GPU sensors failed",
                    (ids.len() - values.len()) as u64,
                );
                metrics::write_sample(*device, now, now, &values);
                true
            }
        }
    }
}

impl Counters {
    /// Starts sampling the named metrics. Returns `None` if every name has been refused.
    fn start(device: u32, names: &[&str], request: &Request) -> Result<Option<Self>, Problem> {
        if !request.per_kernel.is_empty() {
            let fix =
                "record --metrics and --metrics-per-kernel in two runs; only power goes with both";
            return Err(Problem::new(
                "its counters serve one purpose at a time, and are counting kernels",
                fix,
            ));
        }
        let began = clock::pair();
        let mut chip = chip(device)?;
        chip.check_counters()?;
        let chosen = choose(&chip, device, Method::Sampled, names)?;
        if chosen.is_empty() {
            return Ok(None);
        }
        let ids = chosen.iter().map(define).collect();
        let sampler = Sampler::start(&chip, &chosen, request.hz)?;
        finish_before_destructors();
        let period_ns = 1_000_000_000 / i64::from(request.hz.max(1));
        Ok(Some(Self {
            device,
            sampler,
            ids,
            began,
            period_ns,
            covered_until: Nanos::now(),
            has_gap: false,
        }))
    }

    fn collect(&mut self, is_last: bool) -> Result<(), Problem> {
        if is_last {
            std::thread::sleep(Duration::from_nanos(self.period_ns as u64).min(LONGEST_WAIT));
            self.sampler.stop();
        }
        let batch = self.sampler.take()?;
        let now = clock::pair();
        let ns_per_tick = clock::ns_per_tick(self.began, now);
        let nanos = |ticks: u64| {
            Nanos(
                now.nanos.0 + (ticks.wrapping_sub(now.ticks.0) as i64 as f64 * ns_per_tick) as i64,
            )
        };
        for sample in batch.samples {
            static EVALUATED: Once = Once::new();
            EVALUATED.call_once(finish_before_destructors);
            let end = nanos(sample.end);
            let start = sample.start.map_or(Nanos(end.0 - self.period_ns), nanos);
            self.count_gap(start);
            self.covered_until = end;
            self.period_ns = (end.0 - start.0).max(1);
            metrics::write_sample(self.device, start, end, &with_ids(&self.ids, sample.values));
        }
        self.has_gap |= batch.overflowed;
        if is_last {
            self.count_gap(now.nanos);
        }
        Ok(())
    }

    /// Counts the samples that an overflow lost before `until`, if there was one.
    fn count_gap(&mut self, until: Nanos) {
        if std::mem::take(&mut self.has_gap) {
            let missing = (until.0 - self.covered_until.0 + self.period_ns / 2) / self.period_ns;
            recorder::count_loss(LossCode::MetricsMissing, OVERFLOWED, missing.max(0) as u64);
        }
    }
}
