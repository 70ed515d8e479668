//! What a causal profile has found, for people and as JSON.

use std::collections::BTreeSet;
use std::path::Path;

use lanescope_model::text::printable;
use lanescope_model::units;
use lanescope_terminal as terminal;
use lanescope_terminal::table::{Field, Table};
use serde::Serialize;

use crate::Profile;
use crate::prediction::{self, Gain, Measure, Prediction};

const MAX_ROWS: usize = 8;
const MAX_TABLES: usize = 4;

/// The predictions of a profile. Its JSON is the content of `summary.json`.
#[derive(Serialize)]
pub struct Summary {
    experiments: usize,
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    name: String,
    measure: Measure,
    /// The locations that were experimented on, the most promising first. It is never empty.
    locations: Vec<Location>,
}

#[derive(Serialize)]
struct Location {
    name: String,
    function: String,
    file: Option<String>,
    line: Option<u32>,
    binary: String,
    /// The location's share of the CPU time of all threads.
    cpu_percent: f64,
    baseline_ns: f64,
    phase_share: f64,
    worth_optimising: bool,
    gains: Vec<Gain>,
}

impl Summary {
    pub fn of(profile: &Profile) -> Self {
        let total_ns: u64 = profile
            .locations
            .iter()
            .map(|(_, sampled_ns)| sampled_ns)
            .sum();
        let describe = |prediction: Prediction| {
            let (location, sampled_ns) = &profile.locations[prediction.location];
            Location {
                name: location.name(),
                function: location.function.clone(),
                file: location.file.clone(),
                line: location.line,
                binary: location.binary.clone(),
                cpu_percent: 100.0 * *sampled_ns as f64 / total_ns as f64,
                baseline_ns: prediction.baseline_ns,
                phase_share: prediction.phase_share,
                worth_optimising: prediction.gains.iter().any(Gain::is_clear),
                gains: prediction.gains,
            }
        };
        let mut points = Vec::new();
        for measure in [Measure::Period, Measure::Latency] {
            for (index, name) in profile
                .points
                .iter()
                .enumerate()
                .filter_map(|(index, name)| Some((index, name.clone()?)))
            {
                let predictions =
                    prediction::predict(&profile.experiments, index, measure, profile.end_to_end);
                let locations: Vec<_> = predictions.into_iter().map(describe).collect();
                points.extend((!locations.is_empty()).then_some(Point {
                    name,
                    measure,
                    locations,
                }));
            }
        }
        Self {
            experiments: profile.experiments.len(),
            points,
        }
    }

    /// Renders a table for each of the first few progress points. `folder` is named as the place of
    /// the experiments.
    pub fn text(&self, folder: &Path) -> String {
        // The latency of ranges that follow each other with no gap says nothing new.
        let is_repeat = |point: &Point| {
            let is_alike = |other: &Point| {
                (other.locations[0].baseline_ns / point.locations[0].baseline_ns - 1.0).abs() < 0.05
            };
            point.measure == Measure::Latency
                && self.points.iter().any(|other| {
                    other.measure == Measure::Period && other.name == point.name && is_alike(other)
                })
        };
        let tables: String = self
            .points
            .iter()
            .filter(|point| !is_repeat(point))
            .take(MAX_TABLES)
            .map(Point::text)
            .collect();
        let count = units::counted(self.experiments as u64, "experiment", "experiments");
        let folder = folder.display();
        match self.points.is_empty() {
            true => format!(
                "{count} in {folder}: too few to compare. Run for longer, or more often with --runs.\n"
            ),
            false => format!(
                "{tables}\n{count} in {folder}. Each ± is half a 95% interval, which more runs narrow.\n"
            ),
        }
    }
}

impl Point {
    fn text(&self) -> String {
        let speedups: BTreeSet<_> = self
            .locations
            .iter()
            .flat_map(|location| &location.gains)
            .map(|gain| gain.speedup_percent)
            .collect();
        let headings: Vec<_> = speedups
            .iter()
            .map(|speedup| format!("if {speedup}% less"))
            .collect();
        let headings = ["CPU"]
            .into_iter()
            .chain(headings.iter().map(String::as_str))
            .chain(["Code", ""]);
        let mut table = Table::new(&Vec::from_iter(headings));
        for location in self.locations.iter().take(MAX_ROWS) {
            let gain = |speedup: &u8| {
                location
                    .gains
                    .iter()
                    .find(|gain| gain.speedup_percent == *speedup)
                    .map(show)
            };
            let numbers = [format!("{:.0}%", location.cpu_percent)].into_iter().chain(
                speedups
                    .iter()
                    .map(|speedup| gain(speedup).unwrap_or_default()),
            );
            let place = location
                .file
                .as_ref()
                .zip(location.line)
                .map(|(file, line)| format!("{file}:{line}"));
            let texts = [
                lanescope_symbols::shorten(&location.function),
                place.unwrap_or_default(),
            ];
            table.push(numbers.map(Field::Number).chain(texts.map(Field::Text)));
        }
        let name = printable(&self.name);
        let now = units::duration(self.locations[0].baseline_ns as i64);
        let title = match self.measure {
            Measure::Period => {
                format!("Time saved for each \"{name}\", of {now}, if the code took less")
            }
            Measure::Latency => {
                format!("Time saved within a \"{name}\", of {now}, if the code took less")
            }
        };
        format!(
            "\n{title}\n{}{}\n",
            table.take_text(Some(terminal::width())),
            self.verdict()
        )
    }

    fn verdict(&self) -> String {
        // The smallest speedup that gets most of the gain is the one worth aiming for.
        let best = &self.locations[0];
        let most = best
            .gains
            .iter()
            .filter(|gain| gain.is_clear())
            .map(|gain| gain.gain_percent)
            .fold(0.0, f64::max);
        match best
            .gains
            .iter()
            .find(|gain| gain.is_clear() && gain.gain_percent >= 0.9 * most)
        {
            Some(gain) => format!(
                "Worth optimising: {}. {}% less time there saves {}.",
                printable(&best.name),
                gain.speedup_percent,
                show(gain),
            ),
            None => "No code shows a clear gain.".into(),
        }
    }
}

fn show(gain: &Gain) -> String {
    let margin = gain
        .margin_percent
        .map_or("?".into(), |margin| format!("{margin:.1}"));
    format!("{:.1}% ± {margin}", gain.gain_percent)
}
