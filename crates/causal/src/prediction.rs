//! Predicts, from the experiments of a profile, what a real speedup of each location would gain.

use std::collections::{BTreeMap, BTreeSet};

use lanescope_analysis::noise;
use serde::Serialize;

/// Code belongs to one phase of the program if its CPU rate over all baselines is under this share
/// of its rate in its own baselines.
const PHASED: f64 = 0.75;
/// A gain is clear only if it is surely at least this many percent.
const LEAST_GAIN: f64 = 1.0;

/// What one progress point counted in one experiment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub visits: u64,
    /// How many ranges began. Coz calls these arrivals, and their ends departures.
    pub arrivals: u64,
    pub departures: u64,
    /// How many ranges were open when the experiment ended.
    pub open: u64,
    /// The sum of the time that each range was open, less the delays.
    pub open_ns: f64,
}

/// A stretch of time in which one location was virtually sped up. Locations and points are indices
/// into the [`Profile`](crate::Profile).
#[derive(Clone, Debug, Default)]
pub struct Experiment {
    pub location: usize,
    pub speedup_percent: u8,
    pub start_ns: u64,
    pub elapsed_ns: u64,
    /// The delay that was inserted to make the speedup.
    pub delay_ns: u64,
    /// What each progress point counted, by its index.
    pub progress: Vec<Progress>,
    /// The CPU time of each location that ran.
    pub sampled_ns: BTreeMap<usize, u64>,
}

impl Experiment {
    /// How long it would have taken, had the speedup been real.
    pub fn duration_ns(&self) -> u64 {
        self.elapsed_ns.saturating_sub(self.delay_ns)
    }

    fn cost_ns(&self, point: usize, measure: Measure) -> Option<f64> {
        let progress = self.progress.get(point)?;
        let (total_ns, count) = match measure {
            Measure::Period => (
                self.duration_ns() as f64,
                progress.visits + progress.departures,
            ),
            Measure::Latency => (progress.open_ns, progress.departures),
        };
        (count > 0).then(|| total_ns / count as f64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// The time from one visit, or one range's end, to the next.
    Period,
    /// The time that a range takes.
    Latency,
}

/// What one speedup of one location would save, in percent of the time that the measure has now.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gain {
    pub speedup_percent: u8,
    pub gain_percent: f64,
    /// Half the width of the gain's 95% interval. It is `None` with only one experiment and one
    /// baseline.
    pub margin_percent: Option<f64>,
    pub experiments: usize,
}

impl Gain {
    /// The lower end of the gain's interval.
    pub fn floor(&self) -> f64 {
        self.gain_percent - self.margin_percent.unwrap_or(f64::INFINITY)
    }

    pub fn is_clear(&self) -> bool {
        self.floor() >= LEAST_GAIN
    }
}

#[derive(Clone, Debug)]
pub struct Prediction {
    pub location: usize,
    /// The measure's time with no speedup.
    pub baseline_ns: f64,
    /// The part of the run in which the code runs, by which its gains are scaled.
    pub phase_share: f64,
    /// The gain of each speedup that was tried, the smallest speedup first.
    pub gains: Vec<Gain>,
}

impl Prediction {
    pub fn best(&self) -> Option<&Gain> {
        self.gains.iter().max_by(|one, other| {
            (one.floor(), one.gain_percent)
                .partial_cmp(&(other.floor(), other.gain_percent))
                .unwrap_or(std::cmp::Ordering::Equal)
        })
    }
}

/// Predicts the gains of each location at one progress point, the most promising location first.
///
/// Each speedup is compared with the baselines of the same location, since those ran in the same
/// phase of the program. Code that runs in only one phase speeds up only that, so its gains are
/// scaled by the phase's share. Set `share_baselines` if the experiments are whole runs, which all
/// cover every phase.
pub fn predict(
    experiments: &[Experiment],
    point: usize,
    measure: Measure,
    share_baselines: bool,
) -> Vec<Prediction> {
    let baselines: Vec<_> = experiments
        .iter()
        .filter(|experiment| experiment.speedup_percent == 0)
        .collect();
    let costs = |some: &[&Experiment]| {
        Vec::from_iter(
            some.iter()
                .filter_map(|experiment| experiment.cost_ns(point, measure)),
        )
    };
    let of_location = |location: usize| {
        let own: Vec<_> = baselines
            .iter()
            .copied()
            .filter(|baseline| share_baselines || baseline.location == location)
            .collect();
        let before = Some(costs(&own)).filter(|costs| !costs.is_empty())?;
        let baseline_ns = Some(noise::typical(&before)).filter(|ns| *ns > 0.0)?;
        let phase_share = Some(rate(&baselines, location) / rate(&own, location))
            .filter(|share| *share < PHASED)
            .unwrap_or(1.0);
        let percent = |ns: f64| 100.0 * phase_share * ns / baseline_ns;

        let mut by_speedup = BTreeMap::<u8, Vec<_>>::new();
        for experiment in experiments
            .iter()
            .filter(|experiment| experiment.location == location && experiment.speedup_percent > 0)
        {
            by_speedup
                .entry(experiment.speedup_percent)
                .or_default()
                .push(experiment);
        }
        let gains = by_speedup
            .into_iter()
            .filter_map(|(speedup_percent, experiments)| {
                let after = Some(costs(&experiments)).filter(|costs| !costs.is_empty())?;
                Some(Gain {
                    speedup_percent,
                    gain_percent: percent(baseline_ns - noise::typical(&after)),
                    margin_percent: noise::of_difference(&before, &after).map(percent),
                    experiments: after.len(),
                })
            });
        Some(Prediction {
            location,
            baseline_ns,
            phase_share,
            gains: gains.collect(),
        })
    };
    let locations: BTreeSet<_> = experiments
        .iter()
        .map(|experiment| experiment.location)
        .collect();
    let mut predictions: Vec<_> = locations
        .into_iter()
        .filter_map(of_location)
        .filter(|prediction| !prediction.gains.is_empty())
        .collect();
    let promise =
        |prediction: &Prediction| prediction.best().map_or(f64::NEG_INFINITY, Gain::floor);
    predictions.sort_by(|one, other| promise(other).total_cmp(&promise(one)));
    predictions
}

/// The location's CPU time for each nanosecond of the experiments.
fn rate(experiments: &[&Experiment], location: usize) -> f64 {
    let sampled_ns: u64 = experiments
        .iter()
        .filter_map(|experiment| experiment.sampled_ns.get(&location))
        .sum();
    sampled_ns as f64
        / experiments
            .iter()
            .map(|experiment| experiment.elapsed_ns)
            .sum::<u64>() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes an experiment of ten visits, during which the locations in `running` ran all the time.
    fn experiment(
        location: usize,
        speedup_percent: u8,
        period_ns: u64,
        running: &[usize],
    ) -> Experiment {
        let delay_ns = u64::from(speedup_percent) * 100;
        Experiment {
            location,
            speedup_percent,
            elapsed_ns: 10 * period_ns + delay_ns,
            delay_ns,
            progress: vec![Progress {
                visits: 10,
                ..Progress::default()
            }],
            sampled_ns: running
                .iter()
                .map(|location| (*location, 10 * period_ns))
                .collect(),
            ..Experiment::default()
        }
    }

    fn jittered(
        location: usize,
        speedup_percent: u8,
        period_ns: u64,
        running: &[usize],
    ) -> [Experiment; 3] {
        [period_ns - 10, period_ns, period_ns + 10]
            .map(|period_ns| experiment(location, speedup_percent, period_ns, running))
    }

    #[test]
    fn only_the_code_that_limits_progress_gains() {
        let cells = [(1, 0, 1000), (1, 50, 1000), (2, 0, 1000), (2, 50, 600)];
        let experiments = cells
            .map(|(location, speedup, period)| jittered(location, speedup, period, &[1, 2]))
            .concat();
        let predictions = predict(&experiments, 0, Measure::Period, false);
        let found = predictions.iter().map(|prediction| {
            (
                prediction.location,
                prediction.gains[0].gain_percent,
                prediction.gains[0].is_clear(),
            )
        });
        assert_eq!(Vec::from_iter(found), [(2, 40.0, true), (1, 0.0, false)]);
        // Student's 2.776 for four degrees of freedom, times a standard error of 8.16 ns.
        assert!((predictions[0].gains[0].margin_percent.unwrap() - 2.27).abs() < 0.05);
    }

    #[test]
    fn code_of_one_phase_gains_only_in_that() {
        let cells = [(1, 0, 1000), (1, 50, 500), (2, 0, 3000), (2, 50, 3000)];
        let experiments = cells
            .map(|(location, speedup, period)| jittered(location, speedup, period, &[location]))
            .concat();
        let best = &predict(&experiments, 0, Measure::Period, false)[0];
        assert_eq!(
            (best.location, best.phase_share, best.gains[0].gain_percent),
            (1, 0.25, 12.5)
        );
    }

    #[test]
    fn two_experiments_prove_nothing() {
        let experiments = [experiment(1, 0, 1000, &[1]), experiment(1, 50, 500, &[1])];
        let gain = predict(&experiments, 0, Measure::Period, false)[0].gains[0];
        assert_eq!(
            (gain.gain_percent, gain.margin_percent, gain.is_clear()),
            (50.0, None, false)
        );
        assert!(predict(&experiments, 0, Measure::Latency, false).is_empty());
    }
}
