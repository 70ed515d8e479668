//! `lanescope diff`.

mod repeats;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use lanescope_analysis::diff::{Difference, Digest, Gate, compare};
use lanescope_terminal as terminal;

use crate::{input, ui};

/// Show what changed between two traces, or two folders of repeated runs
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope diff runs/main runs/branch --fail-over 3")]
pub struct Arguments {
    /// A run, another tool's trace, or a folder with one of those for each repeat
    before: PathBuf,
    /// The run, trace or folder of repeats from after the change
    after: PathBuf,
    /// Print every row, as JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 if the time grew by more than both this and the noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_over: Option<f64>,
    /// Rows in each table
    #[arg(long, value_name = "N", default_value_t = 8, conflicts_with = "json")]
    top: usize,
}

fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|percent| (0.0..f64::INFINITY).contains(percent));
    percent.ok_or_else(|| "give a percentage of 0 or more, as in 3".into())
}

/// What changed between two sides, for `diff` and `view`.
pub struct Comparison {
    pub difference: Difference,
    /// The path of one trace of each side, before and after.
    pub first_repeats: [PathBuf; 2],
}

impl Comparison {
    pub fn of(before: &Path, after: &Path) -> Result<Self> {
        let (mut before_paths, before) = digests(before)?;
        let (mut after_paths, after) = digests(after)?;
        let difference = compare(&before, &after);
        ensure!(
            difference.per_step || !before.iter().chain(&after).any(|digest| digest.has_window),
            "a run whose oldest events were dropped can be compared only step by step\n  fix: mark each step with a region called `step`, or record without --keep and --max-size"
        );
        let first_repeats = [before_paths.swap_remove(0), after_paths.swap_remove(0)];
        Ok(Self {
            difference,
            first_repeats,
        })
    }
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let Comparison { mut difference, .. } = Comparison::of(&arguments.before, &arguments.after)?;
    let objection = ui::changes::objection(&difference);
    let limit = arguments.fail_over.filter(|_| objection.is_none());
    difference.gate = limit.map(|limit| Gate::judge(&difference.time, limit));
    let printed = if arguments.json {
        ui::print_json(&difference)
    } else {
        io::stdout().write_all(ui::changes::render(&difference, arguments.top).as_bytes())
    };
    // A closed pipe must not open the gate, and nor must a run that was quick because it crashed.
    if let Some(objection) = objection.filter(|_| arguments.fail_over.is_some()) {
        bail!("the gate cannot judge: {objection}\n  fix: mend the program, and record it again");
    }
    let Some(gate) = &difference.gate else {
        return Ok(printed.map(|()| 0)?);
    };
    let outcome = format!(
        "{}, and the limit is {}%",
        ui::changes::verdict(&difference.time),
        gate.limit_percent
    );
    if difference.time.noise_ns.is_none() {
        terminal::warn(
            "with one run a side the noise is unknown, so --fail-over goes by its percentage alone",
            "give folders of repeated runs, five a side",
        );
    }
    if gate.too_noisy {
        terminal::warn(
            &format!(
                "the noise is too large to tell whether the time grew by more than the limit: {outcome}"
            ),
            "record more runs a side, in turn, or on a quieter machine",
        );
    }
    if gate.failed {
        terminal::say("failed", &outcome);
        return Ok(1);
    }
    Ok(printed.map(|()| 0)?)
}

/// Reads each repeat of one side, and warns of those that have losses or failed.
fn digests(side: &Path) -> Result<(Vec<PathBuf>, Vec<Digest>)> {
    let repeats = repeats::digest_each(side, |trace, path| {
        let name = path.display();
        ensure!(
            !trace.processes().is_empty(),
            "{name} holds no events\n  fix: record it again"
        );
        let digest = ui::with_progress(trace, || Digest::of(trace))?;
        input::mention_losses(trace, path);
        if let Some(failure) = digest.failures.first() {
            let ending = failure.exit.map_or("was killed".into(), |status| {
                format!("ended with status {status}")
            });
            terminal::warn(&format!("the program in {name} {ending}"), "");
        }
        Ok((path.into(), digest))
    });
    Ok(repeats?.into_iter().unzip())
}
