//! `lanescope causal`.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use lanescope_causal::{Granularity, Scope, Settings, Summary};
use lanescope_compat::rocprof_sys::CausalFiles;
use lanescope_export::destination;
use lanescope_terminal as terminal;

use super::record::functions::pattern;
use crate::AGENT;

/// The default number of runs with `--end-to-end`: one to see where the time goes, and then two
/// rounds of the default speedups for each of two locations.
const END_TO_END_RUNS: u32 = 25;

/// Find the native code whose speedup would make the program faster, by virtual speedups
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope causal --end-to-end -- ./solver input.dat")]
pub struct Arguments {
    /// The folder for summary.json, and for experiments.json and experiments.coz, which grow with
    /// each profile
    #[arg(short, long, value_name = "DIR", default_value = "lanescope-causal")]
    output: PathBuf,
    /// Drop the experiments that the folder holds
    #[arg(long)]
    reset: bool,
    /// What an experiment speeds up
    #[arg(long, value_enum, default_value_t = SpeedUp::Line)]
    by: SpeedUp,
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
    /// Speed up only the code of the source files that match [default: all but the system's
    /// headers]
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    sources: Vec<String>,
    /// Speed up only the programs and libraries that match [default: all but the system's and
    /// vendors']
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    binaries: Vec<String>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SpeedUp {
    /// A source line; a function where there is no debug info
    Line,
    Function,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let only = |only| Scope {
        only,
        never: Vec::new(),
    };
    let settings = Settings {
        command: arguments.command,
        granularity: match arguments.by {
            SpeedUp::Line => Granularity::Line,
            SpeedUp::Function => Granularity::Function,
        },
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
    lanescope_compat::refresh_folders(Some(&settings.command[0]));
    let files = CausalFiles::open(&arguments.output.join("experiments"), arguments.reset)?;
    let profile = lanescope_causal::profile(AGENT, &settings)?;
    match profile.check() {
        Err(error) if profile.status != 0 => terminal::say("warning", &format!("{error:#}")),
        Err(error) => return Err(error),
        Ok(()) => {
            let summary = Summary::of(&profile);
            files.add(&profile)?;
            write_summary(&summary, &arguments.output.join("summary.json"))?;
            std::io::stdout().write_all(summary.text(&arguments.output).as_bytes())?;
        }
    }
    Ok(profile.status)
}

fn write_summary(summary: &Summary, path: &Path) -> Result<()> {
    let json = serde_json::to_string_pretty(summary)?;
    destination::file(path, |out| Ok(writeln!(out, "{json}")?)).map_err(|cause| {
        anyhow!(
            "cannot write {}: {cause}\n  fix: choose another folder with -o",
            path.display()
        )
    })
}
