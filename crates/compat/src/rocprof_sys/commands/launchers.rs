//! `rocprof-sys-run` and `rocprof-sys-sample`, which differ in a few names and in whether they
//! sample by default.

use std::ffi::OsString;

use anyhow::{Result, bail};

use crate::Tracer;
use crate::rocprof_sys::catalog::{self, Kind};
use crate::rocprof_sys::flags::Takes::*;
use crate::rocprof_sys::flags::{CommandLine, Flag, GENERAL, Tool, flag};
use crate::rocprof_sys::plan::Plan;
use crate::rocprof_sys::settings::{Settings, refusal};
use crate::rocprof_sys::{or_refuse, record, scratch_run};

const SHARED: &[Flag] = &[
    flag(
        "output o",
        Many("PATH [PREFIX]"),
        "",
        "The folder for the files, and how their names begin",
    ),
    flag("trace T", Switch, "TRACE", "Write a Perfetto trace"),
    flag("profile P", Switch, "PROFILE", "Write call-path profiles"),
    flag(
        "flat-profile F",
        Switch,
        "PROFILE FLAT_PROFILE",
        "The same, with every function at depth 0",
    ),
    flag(
        "profile-format",
        SomeOf(&["text", "json", "console"]),
        "",
        "The forms of the profiles",
    ),
    flag("use-rocpd", Switch, "USE_ROCPD", "Write a rocpd database"),
    flag(
        "host H",
        Switch,
        "USE_PROCESS_SAMPLING",
        "Read each process's CPU use and memory",
    ),
    flag(
        "wait w",
        One("SECONDS"),
        "TRACE_DELAY SAMPLING_DELAY",
        "Leave out the start",
    ),
    flag(
        "duration d",
        One("SECONDS"),
        "TRACE_DURATION SAMPLING_DURATION",
        "Leave out all after this much",
    ),
    flag(
        "include I",
        Many("BACKEND"),
        "",
        "Turn on mpip, rocm or roctx",
    ),
    flag("exclude E", Many("BACKEND"), "", "Turn those off"),
    flag(
        "launcher l",
        One("REGEX"),
        "",
        "Write files only for the programs that match, not for their launcher",
    ),
    flag(
        "trace-file",
        One("FILE"),
        "PERFETTO_FILE",
        "The name of the Perfetto trace",
    ),
    flag(
        "trace-wait",
        One("SECONDS"),
        "TRACE_DELAY",
        "As --wait, for calls alone",
    ),
    flag(
        "trace-duration",
        One("SECONDS"),
        "TRACE_DURATION",
        "As --duration, for calls alone",
    ),
    flag(
        "trace-periods periods",
        Many("DELAY:DURATION[:REPEATS]"),
        "TRACE_PERIODS",
        "Further stretches",
    ),
    flag(
        "sampling-freq f freq",
        One("HZ"),
        "SAMPLING_FREQ",
        "Samples a second [default: 300]",
    ),
    flag(
        "sampling-wait",
        One("SECONDS"),
        "SAMPLING_DELAY",
        "As --wait, for samples alone",
    ),
    flag(
        "sampling-duration",
        One("SECONDS"),
        "SAMPLING_DURATION",
        "As --duration, for samples alone",
    ),
    flag(
        "tids t",
        Many("NUMBER"),
        "SAMPLING_TIDS",
        "The threads to sample, counted from 0",
    ),
    flag(
        "cputime sample-cputime",
        Any("HZ [DELAY [TIDS]]"),
        "",
        "Sample threads that run",
    ),
    flag(
        "realtime sample-realtime",
        Any("HZ [DELAY [TIDS]]"),
        "",
        "Sample threads that wait too",
    ),
    flag(
        "process-freq",
        One("HZ"),
        "PROCESS_SAMPLING_FREQ",
        "Readings a second of CPU use and memory",
    ),
    flag(
        "process-wait",
        One("SECONDS"),
        "PROCESS_SAMPLING_DELAY",
        "As --wait, for those alone",
    ),
    flag(
        "process-duration",
        One("SECONDS"),
        "PROCESS_SAMPLING_DURATION",
        "As --duration, for those alone",
    ),
    flag("device D", Switch, "USE_AMD_SMI", ""),
    flag("cpus", Many("NUMBER"), "SAMPLING_CPUS", ""),
    flag("gpus", Many("NUMBER"), "SAMPLING_GPUS", ""),
    flag("cpu-events C", Many("EVENT"), "PAPI_EVENTS", ""),
    flag("gpu-events G", Many("EVENT"), "ROCM_EVENTS", ""),
    flag("inlines i", Switch, "SAMPLING_INCLUDE_INLINES", ""),
    flag(
        "trace-buffer-size",
        One("KB"),
        "PERFETTO_BUFFER_SIZE_KB",
        "",
    ),
    flag(
        "trace-fill-policy",
        One("POLICY"),
        "PERFETTO_FILL_POLICY",
        "",
    ),
    flag("trace-clock-id", One("CLOCK"), "", ""),
    flag("fork", Switch, "", ""),
];

const SAMPLE: Flag = flag(
    "sample S",
    SomeOf(&["cputime", "realtime"]),
    "",
    "Sample call stacks",
);

const REFUSED: &[(&str, &str)] = &[
    (catalog::NO_COUNTERS, "sample-overflow"),
    ("`lanescope diff` compares runs", "profile-diff"),
    (
        "it is a setting of the runtime, so set HSA_ENABLE_INTERRUPT",
        "hsa-interrupt",
    ),
];

/// What `--include` and `--exclude` may name.
const BACKENDS: [(&str, &str); 12] = [
    ("mpip", "USE_MPIP"),
    ("rocm", "USE_ROCM"),
    ("roctracer", "USE_ROCM"),
    ("roctx", "USE_ROCTX"),
    ("kokkosp", "USE_KOKKOSP"),
    ("ompt", "USE_OMPT"),
    ("rcclp", "USE_RCCLP"),
    ("amd-smi", "USE_AMD_SMI"),
    ("rocm-smi", "USE_AMD_SMI"),
    ("mutex-locks", "TRACE_THREAD_LOCKS"),
    ("rw-locks", "TRACE_THREAD_RW_LOCKS"),
    ("spin-locks", "TRACE_THREAD_SPIN_LOCKS"),
];

pub fn run(tracer: Tracer) -> Result<u8> {
    launch(
        tracer,
        "rocprof-sys-run",
        "Record a program, which may have been rewritten.",
        false,
    )
}

pub fn sample(tracer: Tracer) -> Result<u8> {
    launch(
        tracer,
        "rocprof-sys-sample",
        "Sample a program's call stacks.",
        true,
    )
}

fn launch(tracer: Tracer, name: &'static str, about: &'static str, samples: bool) -> Result<u8> {
    let flags = [SHARED, &[SAMPLE], GENERAL]
        .concat()
        .into_iter()
        .chain(one_for_each_setting())
        .collect();
    let tool = Tool {
        name,
        about,
        operands: "<program> <args>",
        flags,
        refused: REFUSED,
    };
    let (plan, command) = or_refuse(tool.parse().and_then(|line| plan(line, samples)));
    record(&plan, &command, scratch_run(tracer)?)
}

/// Makes a hidden option for each setting, such as `--use-pid` for `USE_PID`.
fn one_for_each_setting() -> impl Iterator<Item = Flag> {
    let honoured = catalog::HONOURED
        .iter()
        .map(|setting| (setting.name, setting.kind == Kind::Switch));
    let is_switch = |name: &str| {
        ["USE_", "TRACE_THREAD_"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    honoured
        .chain(catalog::refused().map(move |(name, ..)| (name, is_switch(name))))
        .map(|(name, is_switch)| {
            let takes = if is_switch { Switch } else { Many("VALUE") };
            flag(
                name.to_lowercase().replace('_', "-").leak(),
                takes,
                name,
                "",
            )
        })
}

fn plan(mut line: CommandLine, samples: bool) -> Result<(Plan, Vec<OsString>)> {
    line.require_command()?;
    set_outputs(&mut line)?;
    set_sampling(&mut line, samples);
    set_backends(&mut line)?;
    let is_wall_clock =
        |clock: &str| ["0", "realtime", "clock_realtime"].contains(&&*clock.to_lowercase());
    if !line.value("trace-clock-id").is_none_or(is_wall_clock) {
        return Err(refusal("--trace-clock-id", "periods go by the wall clock"));
    }
    let programs = line.patterns("launcher")?.pop();
    let plan = Plan {
        programs,
        ..Plan::new(Settings::complete(line.settings)?)?
    };
    Ok((plan, line.command))
}

fn owned(values: Vec<&str>) -> Vec<String> {
    values.into_iter().map(Into::into).collect()
}

fn set_outputs(line: &mut CommandLine) -> Result<()> {
    let place = owned(line.values("output"));
    if place.len() > 2 {
        bail!(
            "--output takes a folder and a prefix, and got more\n  fix: put -- before the program"
        );
    }
    ["OUTPUT_PATH", "OUTPUT_PREFIX"]
        .iter()
        .zip(&place)
        .for_each(|(name, value)| line.set("output", name, value));
    if line.has("profile-format") {
        line.set("profile-format", "PROFILE", "true");
        let names = [
            ("text", "TEXT"),
            ("json", "JSON"),
            ("json", "TREE"),
            ("console", "COUT"),
        ];
        for (format, name) in names {
            let is_chosen = line.values("profile-format").contains(&format);
            line.set(
                "profile-format",
                &format!("{name}_OUTPUT"),
                &is_chosen.to_string(),
            );
        }
    }
    Ok(())
}

fn set_sampling(line: &mut CommandLine, by_default: bool) {
    if by_default
        || ["sample", "cputime", "realtime"]
            .iter()
            .any(|option| line.has(option))
    {
        line.set("sample", "USE_SAMPLING", "true");
    }
    for clock in ["cputime", "realtime"] {
        let name = format!("SAMPLING_{}", clock.to_uppercase());
        let values = owned(line.values(clock));
        if line.has(clock) || line.values("sample").contains(&clock) {
            line.set(clock, &name, "true");
        }
        let threads = values.get(2..).map(|threads| threads.join(","));
        for (ending, value) in ["FREQ", "DELAY", "TIDS"]
            .iter()
            .zip(values.iter().take(2).chain(&threads))
        {
            line.set(clock, &format!("{name}_{ending}"), value);
        }
    }
}

fn set_backends(line: &mut CommandLine) -> Result<()> {
    for (option, is_on) in [("include", true), ("exclude", false)] {
        for backend in owned(line.values(option)) {
            let chosen: Vec<_> = BACKENDS
                .iter()
                .filter(|(name, _)| *name == backend || backend == "all")
                .collect();
            if chosen.is_empty() && (is_on || backend != "rocprofiler") {
                return Err(refusal(
                    &format!("--{option} {backend}"),
                    "the back ends are mpip, rocm and roctx",
                ));
            }
            for (name, setting) in chosen {
                line.set(&format!("{option} {name}"), setting, &is_on.to_string());
            }
        }
    }
    Ok(())
}
