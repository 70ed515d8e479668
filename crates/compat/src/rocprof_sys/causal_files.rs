//! A causal profile as rocprof-sys's JSON and as coz's text. Each profile is added to what the
//! files hold.

use std::fmt::Write as _;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use lanescope_causal::{Experiment, Location, Profile, Progress};
use serde_json::{Value, json};

/// The CPU time that one sample stands for in the files.
const PERIOD_NS: u64 = 1_000_000;
const RECORDS: &str = "/rocprofsys/causal/records";

/// The two files that a causal profile is added to.
pub struct CausalFiles {
    json: PathBuf,
    coz: PathBuf,
    reset: bool,
}

fn cannot_write(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {cause}\n  fix: choose another place, or drop what is there with --reset",
        path.display()
    )
}

fn draft_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    tempfile::Builder::new()
        .prefix(".lanescope-")
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(folder)
}

/// Writes a file by rename, so that a failure leaves the old one whole.
fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let mut draft = draft_beside(path)?;
        writeln!(draft, "{}", text.trim_end())?;
        draft.persist(path).map(drop).map_err(io::Error::from)
    };
    write().map_err(|cause| cannot_write(path, cause))
}

impl CausalFiles {
    /// Names the files by adding `.json` and `.coz` to `stem`, and checks now, before the program
    /// runs, that they can be written. With `reset`, what they hold is dropped.
    pub fn open(stem: &Path, reset: bool) -> Result<Self> {
        let files = Self {
            json: stem.with_added_extension("json"),
            coz: stem.with_added_extension("coz"),
            reset,
        };
        draft_beside(stem).map_err(|cause| cannot_write(&files.json, cause))?;
        files
            .old_text(&files.coz)
            .and(files.old_document())
            .map(|_| files)
    }

    fn old_text(&self, path: &Path) -> Result<Option<String>> {
        match fs::read_to_string(path) {
            _ if self.reset => Ok(None),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|cause| cannot_write(path, cause)),
        }
    }

    fn old_document(&self) -> Result<Value> {
        let Some(text) = self.old_text(&self.json)? else {
            return Ok(json!({"rocprofsys": {"causal": {"records": []}}}));
        };
        let document = serde_json::from_str::<Value>(&text).ok();
        let document =
            document.filter(|document| document.pointer(RECORDS).is_some_and(Value::is_array));
        document.ok_or_else(|| cannot_write(&self.json, "it is there, and is no causal profile"))
    }

    pub fn add(&self, profile: &Profile) -> Result<()> {
        let mut document = self.old_document()?;
        document
            .pointer_mut(RECORDS)
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|records| records.push(record(profile)));
        replace(&self.json, &serde_json::to_string_pretty(&document)?)?;
        replace(
            &self.coz,
            &(self.old_text(&self.coz)?.unwrap_or_default() + &coz_text(profile)?),
        )
    }
}

/// Lists each location in scope that has samples, with their number.
fn samples(profile: &Profile) -> impl Iterator<Item = (&Location, u64)> {
    let counts = profile
        .locations
        .iter()
        .skip(1)
        .map(|(location, ns)| (location, ns.div_ceil(PERIOD_NS)));
    counts.filter(|(_, count)| *count > 0)
}

fn selected_samples(experiment: &Experiment) -> u64 {
    experiment
        .sampled_ns
        .get(&experiment.location)
        .map_or(0, |ns| ns.div_ceil(PERIOD_NS))
}

fn points<'a>(
    profile: &'a Profile,
    experiment: &'a Experiment,
) -> impl Iterator<Item = (&'a str, &'a Progress)> {
    let points = profile.points.iter().zip(&experiment.progress);
    points
        .filter_map(|(name, progress)| Some((name.as_deref()?, progress)))
        .filter(|(_, progress)| progress.visits + progress.departures > 0)
}

fn info(location: &Location) -> Value {
    json!({
        "address": {"low": location.address, "high": location.address + 1},
        "load_address": 0,
        "line": location.line.unwrap_or(0),
        "func": location.symbol,
        "file": location.file.as_deref().unwrap_or(&location.binary),
        "inlines": [],
        "dwarf_info": [],
        "dfunc": location.function,
    })
}

fn record(profile: &Profile) -> Value {
    let experiments = profile
        .experiments
        .iter()
        .enumerate()
        .map(|(index, experiment)| {
            let location = &profile.locations[experiment.location].0;
            let speedup = u64::from(experiment.speedup_percent);
            let points = points(profile, experiment).map(|(name, progress)| {
                json!({
                    "hash": BuildHasherDefault::<DefaultHasher>::new().hash_one(name),
                    "name": name,
                    "delta": progress.visits + progress.departures,
                    "arrival": progress.arrivals,
                    "departure": progress.departures,
                })
            });
            json!({
                "index": index + 1,
                "virtual_speedup": speedup,
                "sampling_period": PERIOD_NS,
                "start_time": experiment.start_ns,
                "end_time": experiment.start_ns + experiment.elapsed_ns,
                "experiment_time": experiment.elapsed_ns,
                "batch_size": 1,
                "duration": experiment.duration_ns(),
                "scaling_factor": 1,
                "selected": selected_samples(experiment),
                "sample_delay": PERIOD_NS * speedup / 100,
                "delay_scaling": speedup as f64 / 100.0,
                "total_delay": experiment.delay_ns,
                "global_delay": experiment.delay_ns,
                "selection": {
                    "address": location.address,
                    "symbol_address": if location.is_line { 0 } else { location.address.max(1) },
                    "info": info(location),
                },
                "progress_points": Vec::from_iter(points),
            })
        });
    let samples = samples(profile).map(|(location, count)| {
        let binary = json!({"name": location.binary, "symbol": location.symbol});
        json!({"count": count, "location": location.name(), "info": info(location), "dlinfo": binary})
    });
    json!({
        "startup_time": profile.start_ns,
        "experiments": Vec::from_iter(experiments),
        "runtime": profile.runtime.as_nanos() as u64,
        "samples": Vec::from_iter(samples),
    })
}

fn coz_text(profile: &Profile) -> Result<String> {
    // The format has no way to escape its separators.
    let field = |text: &str| text.replace(['\t', '\n', '='], " ");
    let mut text = format!("startup\ttime={}\n", profile.start_ns);
    for experiment in &profile.experiments {
        writeln!(
            text,
            "experiment\tselected={}\tspeedup={:.2}\tduration={}\tselected-samples={}",
            field(&profile.locations[experiment.location].0.name()),
            f64::from(experiment.speedup_percent) / 100.0,
            experiment.duration_ns(),
            selected_samples(experiment),
        )?;
        for (
            name,
            Progress {
                visits,
                arrivals,
                departures,
                open,
                ..
            },
        ) in points(profile, experiment)
        {
            let name = field(name);
            writeln!(
                text,
                "throughput-point\tname={name}\tdelta={}",
                visits + departures
            )?;
            if *departures > 0 {
                writeln!(
                    text,
                    "latency-point\tname={name}\tarrivals={arrivals}\tdepartures={departures}\tdifference={open}"
                )?;
            }
        }
    }
    writeln!(text, "runtime\ttime={}", profile.runtime.as_nanos())?;
    samples(profile).try_for_each(|(location, count)| {
        writeln!(
            text,
            "samples\tlocation={}\tcount={count}",
            field(&location.name())
        )
    })?;
    Ok(text)
}
