//! `rocprof-sys-causal`: a causal profile for each combination of the scopes that are given.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lanescope_causal::{Granularity, Scope, Summary};
use lanescope_terminal as terminal;
use regex_lite::Regex;

use crate::Tracer;
use crate::placeholders::Values;
use crate::rocprof_sys::causal_files::CausalFiles;
use crate::rocprof_sys::flags::Takes::*;
use crate::rocprof_sys::flags::{CommandLine, Flag, GENERAL, Tool, flag};
use crate::rocprof_sys::settings::{Origin, Settings};
use crate::rocprof_sys::{or_refuse, outputs, scratch_run};

const USUAL_SPEEDUPS: [u8; 4] = [50, 100, 25, 75];
const USUAL_STEP: usize = 5;
const MAIN: &str = "%MAIN%";

const FLAGS: &[Flag] = &[
    flag(
        "mode m",
        OneOf(&["function", "func", "line"]),
        "CAUSAL_MODE",
        "What an experiment speeds up",
    ),
    flag(
        "speedups s",
        Many("LIST"),
        "CAUSAL_FIXED_SPEEDUP",
        "In percent, as in 0,10,20-50:10; a run for each list",
    ),
    flag(
        "iterations n",
        One("N"),
        "",
        "How often to go through all runs",
    ),
    flag(
        "end-to-end e",
        Switch,
        "CAUSAL_END_TO_END",
        "Each run is one experiment, and needs no progress point",
    ),
    flag(
        "wait w",
        One("SECONDS"),
        "CAUSAL_DELAY",
        "Before each run's first experiment",
    ),
    flag(
        "duration d",
        One("SECONDS"),
        "CAUSAL_DURATION",
        "From then to its last",
    ),
    flag(
        "output-name o",
        One("NAME"),
        "CAUSAL_FILE",
        "The name of the results [default: experiments]",
    ),
    flag(
        "reset r",
        Switch,
        "CAUSAL_FILE_RESET",
        "Replace the results, and do not add to them",
    ),
    flag(
        "no-defaults",
        Switch,
        "",
        "Name the results by date and pid, as other files are",
    ),
    flag(
        "binary-scope B",
        Many("REGEX"),
        "",
        "The programs and libraries to experiment on; runs for each",
    ),
    flag(
        "source-scope S",
        Many("REGEX"),
        "",
        "The same for FILE or FILE:LINE",
    ),
    flag(
        "function-scope F",
        Many("REGEX"),
        "",
        "The same for functions",
    ),
    flag(
        "binary-exclude BE",
        Many("REGEX"),
        "",
        "The programs and libraries to leave alone; runs for each",
    ),
    flag(
        "source-exclude SE",
        Many("REGEX"),
        "",
        "The same for FILE or FILE:LINE",
    ),
    flag(
        "function-exclude FE",
        Many("REGEX"),
        "",
        "The same for functions",
    ),
    // The sampler takes perf where it may, and else a timer.
    flag(
        "backend b",
        OneOf(&["auto", "perf", "timer"]),
        "CAUSAL_BACKEND",
        "",
    ),
    // Every process under a launcher takes part anyway.
    flag("launcher l", One("REGEX"), "", ""),
];

const REFUSED: &[(&str, &str)] = &[(
    "no file of settings lies between the runs",
    "generate-configs g",
)];

pub fn run(tracer: Tracer) -> Result<u8> {
    let tool = Tool {
        name: "rocprof-sys-causal",
        about: "Find the code whose speedup would make a program faster.",
        operands: "<program> <args>",
        flags: [FLAGS, GENERAL].concat(),
        refused: REFUSED,
    };
    let line = or_refuse(tool.parse());
    let settings = or_refuse(settings(&line));
    let combinations = combinations(&line, &settings)
        .into_iter()
        .map(|combination| profile_settings(&line, &combination));
    let profiles: Vec<_> = or_refuse(combinations.collect());

    let values = Values::of_command(&line.command, Timestamp::now());
    let number = values
        .rank
        .filter(|_| values.size > 1)
        .or(settings.is_on("USE_PID").then_some(values.pid));
    let name = values.expand(settings.text("CAUSAL_FILE"))
        + &number
            .map(|number| format!("-{number}"))
            .unwrap_or_default();
    let stem = outputs::with_name(&outputs::prefix(&settings, &values, "causal"), &name);
    let _user_library = scratch_run(tracer)?;
    let mut resets = settings.is_on("CAUSAL_FILE_RESET");
    let mut status = 0;
    for wanted in &profiles {
        let files = CausalFiles::open(&stem, resets)?;
        let mut profile = lanescope_causal::profile(tracer.agent, wanted)?;
        if wanted.end_to_end {
            profile.points = vec![Some(values.tag.clone())];
        }
        if let Err(error) = profile.check() {
            terminal::say("error", &format!("{error:#}"));
            status = 1;
        } else {
            files.add(&profile)?;
            resets = false;
            let summary = Summary::of(&profile).text(stem.parent().unwrap_or(Path::new(".")));
            let _ = std::io::stderr().write_all(summary.as_bytes());
            ["json", "coz"].iter().for_each(|ending| {
                outputs::announce(&settings, &stem.with_added_extension(ending))
            });
        }
        if profile.status != 0 {
            return Ok(profile.status);
        }
    }
    Ok(status)
}

fn settings(line: &CommandLine) -> Result<Settings> {
    line.require_command()?;
    let mut given = line.settings.clone();
    // These two only say that this is a causal profile, so they are cleared rather than refused.
    ["MODE", "USE_CAUSAL"]
        .iter()
        .for_each(|name| given.set(name, "", Origin::Environment));
    let mut settings = given.complete()?;
    if !line.is_on("no-defaults") {
        ["TIME_OUTPUT", "USE_PID"]
            .iter()
            .for_each(|name| settings.set_default(name, "false"));
    }
    Ok(settings)
}

/// Gives the settings once for each combination of the patterns of the scope and exclude options.
fn combinations(line: &CommandLine, settings: &Settings) -> Vec<Settings> {
    let options = FLAGS
        .iter()
        .map(Flag::long)
        .filter(|name| name.ends_with("-scope") || name.ends_with("-exclude"));
    options
        .filter(|option| line.has(option))
        .fold(vec![settings.clone()], |so_far, option| {
            let name = format!("CAUSAL_{}", option.to_uppercase().replace('-', "_"));
            let with = |pattern| {
                let mut all = so_far.clone();
                all.iter_mut().for_each(|settings| {
                    settings.set(&name, pattern, Origin::Option(format!("--{option}")))
                });
                all
            };
            line.values(option).into_iter().flat_map(with).collect()
        })
}

fn profile_settings(line: &CommandLine, settings: &Settings) -> Result<lanescope_causal::Settings> {
    let scope = |what| -> Result<_> {
        let [only, never] = ["SCOPE", "EXCLUDE"]
            .map(|how| patterns(line, settings, &format!("CAUSAL_{what}_{how}")));
        Ok(Scope {
            only: only?,
            never: never?,
        })
    };
    let speedups = speedups(&settings.list("CAUSAL_FIXED_SPEEDUP"));
    let speedups = speedups.ok_or_else(|| {
        settings.invalid(
            "CAUSAL_FIXED_SPEEDUP",
            "give percentages, as in 0,10,20-50:10",
        )
    })?;
    let mut wanted = lanescope_causal::Settings {
        command: line.command.clone(),
        granularity: if settings.text("CAUSAL_MODE") == "line" {
            Granularity::Line
        } else {
            Granularity::Function
        },
        speedups: if speedups.is_empty() {
            USUAL_SPEEDUPS.into()
        } else {
            speedups
        },
        end_to_end: settings.is_on("CAUSAL_END_TO_END"),
        runs: 0,
        points: Vec::new(),
        binaries: scope("BINARY")?,
        sources: scope("SOURCE")?,
        functions: scope("FUNCTION")?,
        delay: Duration::from_nanos(settings.nanos("CAUSAL_DELAY")),
        duration: Some(settings.nanos("CAUSAL_DURATION"))
            .filter(|ns| *ns > 0)
            .map(Duration::from_nanos),
    };
    let iterations = line.count("iterations")?.unwrap_or(1).max(1);
    wanted.runs = match wanted.end_to_end {
        // The first run only shows where the time goes.
        true => iterations
            .saturating_mul(wanted.cycle().len() as u32)
            .saturating_add(1),
        false => iterations.saturating_mul(line.values("speedups").len().max(1) as u32),
    };
    Ok(wanted)
}

/// Reads the regular expressions of one setting. `%MAIN%` alone stands for lanescope's default
/// scope, which has the program's own libraries too.
fn patterns(line: &CommandLine, settings: &Settings, name: &str) -> Result<Vec<String>> {
    let program = Path::new(&line.command[0])
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let text = Some(settings.text(name))
        .filter(|text| *text != MAIN)
        .unwrap_or_default();
    let checked = |pattern: &str| {
        let pattern = pattern.replace(MAIN, &format!("(^|/){}$", regex_lite::escape(&program)));
        let problem =
            |cause| settings.invalid(name, &format!("give a regular expression ({cause})"));
        Regex::new(&pattern).map_err(problem).map(|_| pattern)
    };
    text.split(['\t', ';', '"', '\''])
        .map(str::trim)
        .filter(|pattern| !pattern.is_empty())
        .map(checked)
        .collect()
}

/// Parses speedups from numbers and from ranges with an optional step, as in `20-50:10`.
fn speedups(items: &[&str]) -> Option<Vec<u8>> {
    let mut all = Vec::new();
    for item in items {
        let (range, step) = item
            .split_once(':')
            .map_or((*item, Some(USUAL_STEP)), |(range, step)| {
                (range, step.parse().ok())
            });
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = Some(first.parse().ok()?..=last.parse().ok()?)
            .filter(|range| !range.is_empty() && *range.end() <= 100)?;
        for speedup in range.step_by(step.filter(|step| *step > 0)?) {
            all.extend((!all.contains(&speedup)).then_some(speedup));
        }
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::speedups;

    #[test]
    fn speedups_are_numbers_and_ranges() {
        assert_eq!(
            speedups(&["0", "10-20", "20-40:10"]),
            Some(vec![0, 10, 15, 20, 30, 40])
        );
        for item in ["101", "20-10", "1-2:0", "fast", "-5"] {
            assert_eq!(speedups(&[item]), None, "{item}");
        }
    }
}
