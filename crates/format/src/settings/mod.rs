//! What the launcher tells the agent, through one environment variable that children inherit.

pub mod environment;
pub mod filter;
pub mod metrics;
mod rank_set;
pub mod sampling;
pub mod selection;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

pub use self::rank_set::RankSet;
use crate::run::disk::Reserve;
use crate::settings::sampling::{ThreadChoice, Window};

pub const VARIABLE: &str = "LANESCOPE_RECORDING";
pub const C_VARIABLE: &std::ffi::CStr = c"LANESCOPE_RECORDING";

/// Which calls into a GPU runtime become spans. Device work is recorded at every level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ApiLevel {
    Off,
    /// The calls that launch, copy, allocate, compile or wait.
    #[default]
    Work,
    All,
}

/// Which GPU runtimes are traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtimes {
    All,
    LevelZero,
    None,
}

/// Which work on Level Zero and OpenCL devices is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Off,
    Ops,
    /// A kernel that spans tiles is an op on each.
    Tiles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub python_calls: bool,
    pub api: ApiLevel,
    pub arguments: bool,
    pub gpu: Runtimes,
    pub timing: Timing,
    pub paused: bool,
    /// Level Zero and OpenCL are recorded only while [`CONDITION`] is set in the program's environment.
    pub conditional: bool,
    /// A reader follows the run, so events are saved sooner.
    pub live: bool,
    /// Readers give times since the Unix epoch.
    pub wall_clock: bool,
    /// CUDA's kernels keep their symbols, and it is the reader that demangles them.
    pub symbols: bool,
    /// The run holds a [`Filter`](crate::settings::filter::Filter).
    pub filtered: bool,
    /// Python functions are named as Score-P names them, and garbage collections are left out.
    pub scorep_names: bool,
    /// Python calls are off until the program turns them on.
    pub python_on_request: bool,
    pub mpi: bool,
    pub io: bool,
    /// The run holds a [`Selection`](crate::settings::selection::Selection) of native functions to patch.
    pub functions: bool,
    /// The programs that the process starts are not recorded.
    pub alone: bool,
    /// Markers are progress points, and a [`Board`](crate::causal::Board) says what to speed up.
    pub causal: bool,
    /// The run holds a [`Request`](crate::settings::metrics::Request).
    pub metrics: bool,
    /// Level Zero is to start with its metrics on, and with its debugging on.
    pub ze_metrics: bool,
    pub ze_debugging: bool,
    /// Stack samples a second of each thread; 0 for none.
    pub sample_hz: u32,
    /// A thread that waits is sampled too.
    pub sample_off_cpu: bool,
    pub sample_window: Window,
    pub sample_threads: ThreadChoice,
    /// Readings a second of each process's CPU use and memory; 0 for none.
    pub usage_hz: u32,
    pub usage_window: Window,
    /// How far back events are kept, and how large the run may grow; 0 for no limit.
    pub keep_ns: u64,
    pub max_bytes: u64,
    /// Tiny functions that are called very often stop being recorded.
    pub throttle: bool,
}

/// A function is throttled once this many of its calls have each taken less than so long, on average.
pub const THROTTLE_CALLS: u32 = 100_000;
pub const THROTTLE_NS: u32 = 10_000;

pub(crate) const WALL_CLOCK: &str = "clock=wall";
const FUNCTIONS: &str = "functions";
/// The module that runs a script under `python -m scorep`. It turns Python calls on by itself.
pub const SCOREP_RUNNER: &str = "scorep._script";
pub const CONDITION: &std::ffi::CStr = c"PTI_ENABLE_COLLECTION";

impl Default for Options {
    fn default() -> Self {
        Self {
            python_calls: true,
            api: ApiLevel::Work,
            arguments: false,
            gpu: Runtimes::All,
            timing: Timing::Ops,
            paused: false,
            conditional: false,
            live: false,
            wall_clock: false,
            symbols: false,
            filtered: false,
            scorep_names: false,
            python_on_request: false,
            mpi: false,
            io: false,
            functions: false,
            alone: false,
            causal: false,
            metrics: false,
            ze_metrics: false,
            ze_debugging: false,
            sample_hz: 0,
            sample_off_cpu: true,
            sample_window: Window::default(),
            sample_threads: ThreadChoice::ALL,
            usage_hz: 0,
            usage_window: Window::default(),
            keep_ns: 0,
            max_bytes: 0,
            throttle: false,
        }
    }
}

/// Only what differs from the defaults, as words.
impl fmt::Display for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let words = [
            (!self.python_calls, "python=off"),
            (self.api == ApiLevel::Off, "api=off"),
            (self.api == ApiLevel::All, "api=all"),
            (self.arguments, "args"),
            (self.gpu == Runtimes::None, "gpu=off"),
            (self.gpu == Runtimes::LevelZero, "gpu=level-zero"),
            (self.timing == Timing::Off, "timing=off"),
            (self.timing == Timing::Tiles, "timing=tiles"),
            (self.paused, "paused"),
            (self.conditional, "conditional"),
            (self.live, "live"),
            (self.wall_clock, WALL_CLOCK),
            (self.symbols, "symbols"),
            (self.filtered, "filtered"),
            (self.scorep_names, "names=scorep"),
            (self.python_on_request, "python=on-request"),
            (self.mpi, "mpi"),
            (self.io, "io"),
            (self.functions, FUNCTIONS),
            (self.alone, "alone"),
            (self.causal, "causal"),
            (self.metrics, "metrics"),
            (self.ze_metrics, "ze-metrics"),
            (self.ze_debugging, "ze-debugging"),
            (self.sample_hz > 0, &format!("sample={}", self.sample_hz)),
            (!self.sample_off_cpu, "off-cpu=off"),
            (
                self.sample_window != Window::default(),
                &format!("sample-window={}", self.sample_window),
            ),
            (
                self.sample_threads != ThreadChoice::ALL,
                &format!("threads={:x}", self.sample_threads.0),
            ),
            (self.usage_hz > 0, &format!("usage={}", self.usage_hz)),
            (
                self.usage_window != Window::default(),
                &format!("usage-window={}", self.usage_window),
            ),
            (self.keep_ns > 0, &format!("keep={}", self.keep_ns)),
            (self.max_bytes > 0, &format!("max-size={}", self.max_bytes)),
            (self.throttle, "throttle"),
        ];
        let set: Vec<_> = words
            .iter()
            .filter(|(set, _)| *set)
            .map(|(_, word)| *word)
            .collect();
        formatter.write_str(&set.join(","))
    }
}

impl Options {
    pub fn has_window(&self) -> bool {
        self.keep_ns > 0 || self.max_bytes > 0
    }

    fn parse(words: &str) -> Option<Self> {
        let mut options = Self::default();
        for word in words.split_terminator(',') {
            match word {
                "python=off" => options.python_calls = false,
                "api=off" => options.api = ApiLevel::Off,
                "api=all" => options.api = ApiLevel::All,
                "args" => options.arguments = true,
                "gpu=off" => options.gpu = Runtimes::None,
                "gpu=level-zero" => options.gpu = Runtimes::LevelZero,
                "timing=off" => options.timing = Timing::Off,
                "timing=tiles" => options.timing = Timing::Tiles,
                "conditional" => options.conditional = true,
                "symbols" => options.symbols = true,
                "filtered" => options.filtered = true,
                "names=scorep" => options.scorep_names = true,
                "python=on-request" => options.python_on_request = true,
                "mpi" => options.mpi = true,
                "io" => options.io = true,
                FUNCTIONS => options.functions = true,
                "alone" => options.alone = true,
                "causal" => options.causal = true,
                "metrics" => options.metrics = true,
                "ze-metrics" => options.ze_metrics = true,
                "ze-debugging" => options.ze_debugging = true,
                "throttle" => options.throttle = true,
                "live" => options.live = true,
                WALL_CLOCK => options.wall_clock = true,
                "paused" => options.paused = true,
                "off-cpu=off" => options.sample_off_cpu = false,
                _ => match word.split_once('=')? {
                    ("sample", hz) => options.sample_hz = hz.parse().ok()?,
                    ("sample-window", window) => options.sample_window = Window::parse(window)?,
                    ("threads", bits) => {
                        options.sample_threads.0 = u128::from_str_radix(bits, 16).ok()?
                    }
                    ("keep", nanos) => options.keep_ns = nanos.parse().ok()?,
                    ("max-size", bytes) => options.max_bytes = bytes.parse().ok()?,
                    ("usage", hz) => options.usage_hz = hz.parse().ok()?,
                    ("usage-window", window) => options.usage_window = Window::parse(window)?,
                    _ => return None,
                },
            }
        }
        Some(options)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub run_id: u64,
    pub options: Options,
    /// Processes of other ranks are left alone. `None` is all.
    pub ranks: Option<RankSet>,
    /// What is left free of the run's disk.
    pub reserve: Reserve,
    /// The library itself. Like the next, it has no colon in it.
    pub agent: PathBuf,
    pub spare_pool_folder: PathBuf,
    /// Absolute, since programs change folder.
    pub run_folder: PathBuf,
}

/// Reads one option from encoded [`Settings`], without the heap.
pub fn asks_for_functions(encoded: &[u8]) -> bool {
    let options = encoded
        .split(|byte| *byte == b':')
        .nth(1)
        .unwrap_or_default();
    options
        .split(|byte| *byte == b',')
        .any(|word| word == FUNCTIONS.as_bytes())
}

const QUOTA: &str = ",quota";

fn parse_reserve(text: &str) -> Option<Reserve> {
    Some(Reserve {
        bytes: text.trim_end_matches(QUOTA).parse().ok()?,
        has_quota: text.ends_with(QUOTA),
    })
}

impl Settings {
    pub fn takes(&self, rank: Option<u32>) -> bool {
        self.ranks
            .as_ref()
            .zip(rank)
            .is_none_or(|(ranks, rank)| ranks.contains(rank))
    }

    pub fn encode(&self) -> OsString {
        let ranks = self
            .ranks
            .as_ref()
            .map(|ranks| format!("/{ranks}"))
            .unwrap_or_default();
        let quota = if self.reserve.has_quota { QUOTA } else { "" };
        let head = format!(
            "{:016x}{ranks}:{}:{}{quota}",
            self.run_id, self.options, self.reserve.bytes
        );
        let paths = [&self.agent, &self.spare_pool_folder, &self.run_folder]
            .map(|path| path.as_os_str().as_bytes());
        OsString::from_vec([head.as_bytes(), paths[0], paths[1], paths[2]].join(&b':'))
    }

    pub fn decode(value: &OsStr) -> Option<Self> {
        let mut fields = value
            .as_bytes()
            .splitn(6, |byte| *byte == b':')
            .map(OsStr::from_bytes);
        let mut run = fields.next()?.to_str()?.split('/');
        Some(Self {
            run_id: u64::from_str_radix(run.next()?, 16).ok()?,
            ranks: run.next().map(str::parse).transpose().ok()?,
            options: Options::parse(fields.next()?.to_str()?)?,
            reserve: parse_reserve(fields.next()?.to_str()?)?,
            agent: fields.next()?.into(),
            spare_pool_folder: fields.next()?.into(),
            run_folder: fields.next()?.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_survive_the_environment() {
        let changed = Options {
            python_calls: false,
            api: ApiLevel::All,
            arguments: true,
            gpu: Runtimes::LevelZero,
            timing: Timing::Tiles,
            paused: true,
            conditional: true,
            live: true,
            wall_clock: true,
            symbols: true,
            filtered: true,
            scorep_names: true,
            python_on_request: true,
            mpi: true,
            io: true,
            functions: true,
            alone: true,
            causal: true,
            metrics: true,
            ze_metrics: true,
            ze_debugging: true,
            sample_hz: 250,
            sample_off_cpu: false,
            sample_window: Window {
                delay_ns: 1,
                duration_ns: 2,
            },
            sample_threads: "0,100".parse().unwrap(),
            usage_hz: 20,
            usage_window: Window {
                delay_ns: 3,
                duration_ns: 0,
            },
            keep_ns: 5,
            max_bytes: 6,
            throttle: true,
        };
        for options in [Options::default(), changed] {
            let settings = Settings {
                run_id: 0xfeed,
                options,
                ranks: options.mpi.then(|| RankSet::from_iter([0, 4, 5])),
                reserve: Reserve {
                    bytes: 7,
                    has_quota: options.mpi,
                },
                agent: "/cache/agent.so".into(),
                spare_pool_folder: "/tmp".into(),
                run_folder: OsStr::from_bytes(b"/runs/12:30 a,b\n\xff").into(),
            };
            assert_eq!(Settings::decode(&settings.encode()), Some(settings));
        }
    }
}
