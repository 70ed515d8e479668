//! Each kernel's metrics, and what they say limits it.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanescope_model::{Batch, Metric, Role, Summing};
use serde::{Deserialize, Serialize};

use super::Named;

/// A unit that is this busy, in percent of its peak, is the limit if no other is known to be
/// busier.
const BUSY: f64 = 60.0;
/// A unit that is this busy is the limit even if the other kind of unit was not measured.
const SATURATED: f64 = 80.0;
/// With less than this of the cores or of their places for threads in use, a kernel is too small to
/// fill the device.
const SPARSE: f64 = 35.0;
/// A kernel that fills the device leans on a unit that is this busy, and twice as busy as the other
/// kind.
const LEANING: f64 = 35.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Memory,
    Compute,
    Occupancy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Withheld {
    Short,
    Overlapping,
    TooFewSamples,
}

/// A kernel's metrics. A count is the mean of one dispatch.
#[derive(Debug, Serialize)]
pub struct KernelMetrics {
    pub name: String,
    /// It is `None` where the metrics do not tell.
    pub limit: Option<Limit>,
    /// Whether any of the values comes from time samples.
    pub estimate: bool,
    /// The reason why the time samples say nothing of this kernel.
    pub withheld: Option<Withheld>,
    pub bandwidth_percent: Option<f64>,
    pub compute_percent: Option<f64>,
    pub occupancy_percent: Option<f64>,
    pub memory_bytes: Option<f64>,
    pub metrics: Vec<MetricValue>,
}

#[derive(Debug, Serialize)]
pub struct MetricValue {
    pub name: String,
    pub unit: Option<String>,
    pub value: f64,
    pub estimate: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Evidence {
    Counted,
    Sampled,
}

#[derive(Default, Serialize, Deserialize)]
struct Known {
    /// A total and what to divide it by, for each metric's name and kind of evidence.
    values: BTreeMap<(String, Evidence), (Arc<Metric>, f64, f64)>,
    withheld: Option<Withheld>,
}

/// What is known of each kernel. It grows with the program's kernels, and not with how long that
/// runs.
#[derive(Default, Serialize, Deserialize)]
pub struct Kernels(BTreeMap<String, Known>);

impl Kernels {
    fn known(&mut self, kernel: &str) -> &mut Known {
        self.0.entry(kernel.into()).or_default()
    }

    pub fn add_counts(&mut self, batch: &Batch) {
        for row in batch
            .kernel_metrics
            .iter()
            .filter(|row| row.value.is_finite() && row.metric.summing != Summing::Never)
        {
            self.add_value(
                &batch.sites[row.kernel].name,
                Evidence::Counted,
                &row.metric,
                row.value,
                1.0,
            );
        }
    }

    pub fn add_value(
        &mut self,
        kernel: &str,
        evidence: Evidence,
        metric: &Arc<Metric>,
        total: f64,
        weight: f64,
    ) {
        let (_, known_total, known_weight) = self
            .known(kernel)
            .values
            .entry((metric.name.clone(), evidence))
            .or_insert((metric.clone(), 0.0, 0.0));
        *known_total += total;
        *known_weight += weight;
    }

    pub fn withhold(&mut self, kernel: &str, reason: Withheld) {
        self.known(kernel).withheld.get_or_insert(reason);
    }

    pub fn absorb(&mut self, other: Self) {
        for (kernel, Known { values, withheld }) in other.0 {
            for ((_, evidence), (metric, total, weight)) in values {
                self.add_value(&kernel, evidence, &metric, total, weight);
            }
            withheld
                .into_iter()
                .for_each(|reason| self.withhold(&kernel, reason));
        }
    }

    /// Returns the rows in the order of `kernels`, and then those that were counted but never
    /// timed.
    pub fn into_rows(mut self, kernels: &[Named]) -> Vec<KernelMetrics> {
        let timed: Vec<_> = kernels
            .iter()
            .filter_map(|kernel| self.0.remove_entry(&kernel.name))
            .collect();
        timed
            .into_iter()
            .chain(self.0)
            .map(|(name, known)| known.into_row(name))
            .collect()
    }
}

impl Known {
    fn into_row(self, name: String) -> KernelMetrics {
        let values = self
            .values
            .into_iter()
            .map(|((_, evidence), (metric, total, weight))| {
                // The clocks of samples and of ops differ a little.
                let most = if matches!(metric.role, Role::Other | Role::MemoryBytes) {
                    f64::MAX
                } else {
                    100.0
                };
                (
                    metric,
                    (total / weight).min(most),
                    evidence == Evidence::Sampled,
                )
            });
        let mut values: Vec<_> = values.collect();
        // An exact count stands before an estimate of the same metric.
        values.dedup_by(|later, first| later.0.name == first.0.name);
        let of = |role| {
            values
                .iter()
                .filter(move |(metric, ..)| metric.role == role)
                .map(|(_, value, _)| *value)
        };
        let [bandwidth, compute, occupancy, activity] = [
            Role::Bandwidth,
            Role::Compute,
            Role::Occupancy,
            Role::Activity,
        ]
        .map(|role| of(role).reduce(f64::max));
        KernelMetrics {
            name,
            limit: limit(
                bandwidth,
                compute,
                occupancy.into_iter().chain(activity).reduce(f64::min),
            ),
            estimate: values.iter().any(|(.., estimate)| *estimate),
            withheld: self.withheld.filter(|_| values.is_empty()),
            bandwidth_percent: bandwidth,
            compute_percent: compute,
            occupancy_percent: occupancy,
            memory_bytes: of(Role::MemoryBytes).reduce(|sum, bytes| sum + bytes),
            metrics: Vec::from_iter(values.iter().map(|(metric, value, estimate)| MetricValue {
                name: metric.name.clone(),
                unit: metric.unit.clone(),
                value: *value,
                estimate: *estimate,
            })),
        }
    }
}

/// Decides what limits a kernel, from percentages of the peak. `filled` is the lesser of the shares
/// in use of the cores and of their places for threads.
fn limit(bandwidth: Option<f64>, compute: Option<f64>, filled: Option<f64>) -> Option<Limit> {
    let (busier, most, other) = match bandwidth >= compute {
        true => (Limit::Memory, bandwidth?, compute),
        false => (Limit::Compute, compute?, bandwidth),
    };
    match other {
        None => (most >= SATURATED).then_some(busier),
        Some(_) if most >= BUSY => Some(busier),
        Some(_) if filled? < SPARSE => Some(Limit::Occupancy),
        Some(other) => (most >= LEANING && most >= 2.0 * other).then_some(busier),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_named_only_where_the_metrics_tell() {
        for (bandwidth, compute, filled, expected) in [
            (Some(85.0), Some(3.0), Some(90.0), Some(Limit::Memory)),
            (Some(20.0), Some(75.0), Some(12.0), Some(Limit::Compute)),
            (Some(2.0), Some(5.0), Some(3.0), Some(Limit::Occupancy)),
            (Some(45.0), Some(5.0), Some(90.0), Some(Limit::Memory)),
            (Some(30.0), Some(25.0), Some(90.0), None),
            (Some(2.0), Some(5.0), None, None),
            (Some(70.0), None, Some(3.0), None),
            (None, Some(95.0), None, Some(Limit::Compute)),
            (None, None, Some(3.0), None),
        ] {
            assert_eq!(
                limit(bandwidth, compute, filled),
                expected,
                "{bandwidth:?} {compute:?} {filled:?}"
            );
        }
    }
}
