//! `lanescope causal`.

mod conductor;

mod locations;
mod prediction;
mod summary;

use std::ffi::OsString;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use lanescope_format::causal::Board;
use lanescope_format::settings::{ApiLevel, Options, Runtimes};
use lanescope_format::time::Nanos;
use lanescope_launch::{Agent, Recording};
use lanescope_model::units;
use lanescope_terminal::{self as terminal, Warnings};

use self::conductor::Conductor;

pub use self::locations::Location;
pub use self::prediction::{Experiment, Progress};
pub use self::summary::Summary;

/// A thread that is held back frees its core, which a real speedup would not do for it.
const MAX_STARVED_SHARE: f64 = 0.1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Granularity {
    /// A source line; a function where there is no debug info
    Line,
    Function,
}

/// Regular expressions.
#[derive(Default)]
pub struct Scope {
    pub only: Vec<String>,
    pub never: Vec<String>,
}

pub struct Settings {
    pub command: Vec<OsString>,
    pub granularity: Granularity,
    /// In percent. Experiments with none are always added.
    pub speedups: Vec<u8>,
    pub end_to_end: bool,
    pub runs: u32,
    /// If there are any, a progress point must match one.
    pub points: Vec<String>,
    pub binaries: Scope,
    pub sources: Scope,
    pub functions: Scope,
    /// From each run's start to its first experiment, and from then to its last.
    pub delay: Duration,
    pub duration: Option<Duration>,
}

impl Settings {
    /// Each location goes through these speedups in turn.
    pub fn cycle(&self) -> Vec<u8> {
        let speedups: Vec<_> = self
            .speedups
            .iter()
            .copied()
            .filter(|speedup| *speedup > 0)
            .collect();
        let cycle: Vec<_> = speedups
            .chunks(2)
            .flat_map(|two| [&two[..1], &[0], &two[1..]].concat())
            .collect();
        if cycle.is_empty() { vec![0] } else { cycle }
    }
}

pub struct Profile {
    /// Of the last run. One that fails is the last.
    pub status: u8,
    pub end_to_end: bool,
    /// Since the Unix epoch.
    pub start_ns: i64,
    pub runtime: Duration,
    /// Each with its CPU time. Experiments refer to them, and to the points, by index.
    pub locations: Vec<(Location, u64)>,
    /// `None` for one that was not wanted.
    pub points: Vec<Option<String>>,
    pub has_progress: bool,
    pub experiments: Vec<Experiment>,
}

/// The calling process must have one thread.
pub fn profile(agent: Agent, settings: &Settings) -> Result<Profile> {
    let scratch = tempfile::Builder::new()
        .prefix("lanescope-causal-")
        .tempdir();
    let scratch = scratch
        .map_err(|cause| anyhow!("cannot make a scratch folder: {cause}\n  fix: set TMPDIR"))?;
    let folder = scratch.path().join("run");
    let board =
        Board::create(&Board::path_for(&folder)).context("cannot share memory with the program")?;
    let options = Options {
        causal: true,
        python_calls: false,
        api: ApiLevel::Off,
        gpu: Runtimes::None,
        ..Options::default()
    };
    if std::env::var_os("OMP_WAIT_POLICY").is_none() {
        // SAFETY: there is no other thread. libgomp sleeps by a bare system call, which an agent cannot see.
        unsafe { std::env::set_var("OMP_WAIT_POLICY", "active") };
    }

    let (start_ns, start) = (Nanos::since_unix_epoch().0, Instant::now());
    let (mut conductor, mut warnings, mut status) =
        (Conductor::new(board, settings)?, Warnings::default(), 0);
    for _ in 0..settings.runs {
        let recording = Recording {
            force: true,
            ..Recording::new(agent, &settings.command, &folder, options)
        };
        let kept = conductor.experiments.len();
        status = conductor.run_once(&recording, &mut warnings)?;
        if status != 0 {
            // A run that failed took its time for another reason.
            conductor.experiments.truncate(if settings.end_to_end {
                kept
            } else {
                usize::MAX
            });
            break;
        }
    }
    if board.points.has_overflowed.load(Relaxed) {
        terminal::warn(
            "progress points after the first 256 names were not counted",
            "keep step numbers out of their names",
        );
    }
    let [running_ns, starved_ns] = board
        .scheduled_ns
        .each_ref()
        .map(|it| it.load(Relaxed) as f64);
    if starved_ns > MAX_STARVED_SHARE * (running_ns + starved_ns) {
        let share = units::share(starved_ns as i64, (running_ns + starved_ns) as i64);
        terminal::warn(
            &format!(
                "threads waited for a core for {share} of their time, which skews the predictions"
            ),
            "give each thread a core of its own, on a machine that is otherwise idle",
        );
    }
    Ok(Profile {
        status,
        end_to_end: settings.end_to_end,
        start_ns,
        runtime: start.elapsed(),
        has_progress: settings.end_to_end || conductor.visits() > 0,
        locations: conductor
            .locations
            .all
            .iter()
            .cloned()
            .zip(conductor.sampled_ns())
            .collect(),
        points: if settings.end_to_end {
            vec![Some("end to end".into())]
        } else {
            conductor.points
        },
        experiments: conductor.experiments,
    })
}

impl Profile {
    /// Says why there is nothing to learn from it.
    pub fn check(&self) -> Result<()> {
        if self.status != 0 && self.experiments.is_empty() {
            bail!(
                "the program failed with status {} before any experiment ended\n  fix: check that it runs by itself",
                self.status
            );
        }
        if !self.has_progress {
            bail!(
                "the program reached no progress point\n  fix: mark each unit of work with lanescope_mark, a ROCTx \
                 range or COZ_PROGRESS; or measure whole runs with --end-to-end"
            );
        }
        if self
            .locations
            .iter()
            .skip(1)
            .all(|(_, sampled_ns)| *sampled_ns == 0)
        {
            bail!(
                "no sample fell in code that is in scope\n  fix: build the program with symbols (-g), or widen \
                 --functions, --sources or --binaries"
            );
        }
        if self.experiments.is_empty() {
            bail!(
                "the program ended before any experiment did\n  fix: give it more work, or run it more often"
            );
        }
        Ok(())
    }
}
