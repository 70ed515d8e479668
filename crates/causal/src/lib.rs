//! `lanescope causal`.

mod conductor;
pub mod files;
mod locations;
mod summary;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use lanescope_analysis::causal::Experiment;
use lanescope_format::causal::Board;
use lanescope_format::settings::{ApiLevel, Options, Runtimes};
use lanescope_format::time::Nanos;
use lanescope_launch::Recording;

use self::conductor::Conductor;
use self::locations::Location;
pub use self::summary::Summary;
use crate::functions::pattern;
use crate::record::Warnings;
use crate::{AGENT, ui};

/// The first run, and then two rounds of the default speedups for each of two locations.
const END_TO_END_RUNS: u32 = 25;
/// A thread that is held back frees its core, which a real speedup would not do for it.
const MAX_STARVED_SHARE: f64 = 0.1;

/// Find the native code whose speedup would make the program faster, by virtual speedups
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope causal --end-to-end -- ./solver input.dat")]
pub struct Arguments {
    /// The folder for summary.json, and for experiments.json and experiments.coz, which grow with each profile
    #[arg(short, long, value_name = "DIR", default_value = "lanescope-causal")]
    output: PathBuf,
    /// Drop the experiments that the folder holds
    #[arg(long)]
    reset: bool,
    /// What an experiment speeds up
    #[arg(long, value_enum, default_value_t = Granularity::Line)]
    by: Granularity,
    /// The speedups to try, in percent
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "50,100,25,75"
    )]
    #[arg(value_parser = clap::value_parser!(u8).range(0..=100))]
    speedups: Vec<u8>,
    /// Measure whole runs, and no progress points
    #[arg(long)]
    end_to_end: bool,
    /// How often to run the program [default: 1, or 25 with --end-to-end]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Use only the progress points that match
    #[arg(long, value_name = "REGEX", value_parser = pattern, conflicts_with = "end_to_end")]
    progress: Vec<String>,
    /// Speed up only the functions that match; the time of what they call counts as theirs
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    functions: Vec<String>,
    /// The same for source files [default: all but the system's headers]
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    sources: Vec<String>,
    /// The same for programs and libraries [default: all but the system's and vendors']
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    binaries: Vec<String>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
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

pub fn run(arguments: Arguments) -> Result<u8> {
    let only = |only| Scope {
        only,
        never: Vec::new(),
    };
    let settings = Settings {
        command: arguments.command,
        granularity: arguments.by,
        speedups: arguments.speedups,
        end_to_end: arguments.end_to_end,
        runs: arguments.runs.unwrap_or(if arguments.end_to_end {
            END_TO_END_RUNS
        } else {
            1
        }),
        points: arguments.progress,
        binaries: only(arguments.binaries),
        sources: only(arguments.sources),
        functions: only(arguments.functions),
        delay: Duration::ZERO,
        duration: None,
    };
    if settings.end_to_end && settings.runs < 3 {
        bail!(
            "--end-to-end compares whole runs, and needs three or more\n  fix: raise --runs, or leave it out"
        );
    }
    let files = files::Files::open(&arguments.output.join("experiments"), arguments.reset)?;
    let profile = profile(&settings)?;
    match profile.check() {
        Err(error) if profile.status != 0 => ui::say("warning", &format!("{error:#}")),
        Err(error) => return Err(error),
        Ok(()) => {
            let summary = Summary::of(&profile);
            files.add(&profile)?;
            files::replace(
                &arguments.output.join("summary.json"),
                &serde_json::to_string_pretty(&summary)?,
            )?;
            std::io::stdout().write_all(summary.text(&arguments.output).as_bytes())?;
        }
    }
    Ok(profile.status)
}

/// The calling process must have one thread.
pub fn profile(settings: &Settings) -> Result<Profile> {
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
            ..Recording::new(AGENT, &settings.command, &folder, options)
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
        ui::warn(
            "progress points after the first 256 names were not counted",
            "keep step numbers out of their names",
        );
    }
    let [running_ns, starved_ns] = board
        .scheduled_ns
        .each_ref()
        .map(|it| it.load(Relaxed) as f64);
    if starved_ns > MAX_STARVED_SHARE * (running_ns + starved_ns) {
        let share = ui::units::share(starved_ns as i64, (running_ns + starved_ns) as i64);
        ui::warn(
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
