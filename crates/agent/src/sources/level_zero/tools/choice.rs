//! Finds a device's groups for the names that the user gave, and maps their metrics to the run's.

use lanescope_format::record::metrics::{Metric, MetricId, Role, Summing};
use lanescope_knowledge::spelling::near_matches;
use lanescope_level_zero::zet::{
    self, GroupProperties, MetricGroup, MetricProperties, Obstacle, Sampling, Value,
};
use lanescope_level_zero::*;

use super::Target;
use crate::sources::shared::metrics;

/// The name that also works on other vendors' devices, and the group that it stands for.
const PRESET: (&str, &str) = ("basic", "ComputeBasic");

/// A group to collect.
#[derive(Clone)]
pub struct ChosenGroup {
    pub group: MetricGroup,
    pub name: String,
    /// All of the group's metrics, in the order of a report's values.
    pub metrics: Vec<MetricProperties>,
    /// The metrics that go into the run.
    pub columns: Vec<RecordedMetric>,
}

/// A metric that goes into the run, with the index of its value in a report.
#[derive(Clone, Copy)]
pub struct RecordedMetric {
    pub index: usize,
    pub id: MetricId,
    pub summing: Summing,
}

struct Candidate<'a> {
    group: &'a MetricGroup,
    properties: GroupProperties,
    metrics: Vec<MetricProperties>,
}

impl Candidate<'_> {
    fn has_metric(&self, name: &str) -> bool {
        self.metrics.iter().any(|metric| metric.name == name)
    }
}

/// Chooses the groups to collect.
///
/// Each name is a group's, or a metric's, which brings in a group that has it. `taken` holds the
/// domain and name of each group so far. A name that cannot be had is reported, and the others are
/// still taken.
pub fn choose(
    target: &Target,
    groups: &[MetricGroup],
    names: &[String],
    sampling: Sampling,
    taken: &mut Vec<(u32, String)>,
) -> zet::Result<Vec<ChosenGroup>> {
    let candidate = |group| -> zet::Result<Candidate> {
        let metrics = MetricGroup::metrics(group)?
            .iter()
            .map(zet::Metric::properties)
            .collect::<Result<_, _>>()?;
        Ok(Candidate {
            group,
            properties: group.properties()?,
            metrics,
        })
    };
    let all: Vec<_> = groups
        .iter()
        .filter(|_| !names.is_empty())
        .map(candidate)
        .collect::<Result<_, _>>()?;
    let fitting = || {
        all.iter()
            .filter(|candidate| candidate.properties.sampling.contains(&sampling))
    };
    // These are the groups so far, each with the names that it answers.
    let mut picks: Vec<(&Candidate, Vec<&str>)> = Vec::new();
    for name in names
        .iter()
        .map(|name| if name == PRESET.0 { PRESET.1 } else { name })
    {
        let refuse = |obstacle| target.report(&format!("{name} was"), obstacle);
        let found = fitting().find(|candidate| candidate.properties.name == name);
        let found = found.or_else(|| {
            picks
                .iter()
                .map(|pick| pick.0)
                .chain(fitting())
                .find(|candidate| candidate.has_metric(name))
        });
        let Some(found) = found else {
            refuse(not_found(name, &all, sampling));
            continue;
        };
        let GroupProperties {
            domain,
            name: group,
            ..
        } = &found.properties;
        if let Some((_, names)) = picks.iter_mut().find(|pick| std::ptr::eq(pick.0, found)) {
            names.push(name);
        } else if let Some((_, other)) = taken.iter().find(|(other, _)| other == domain) {
            let cause = format!(
                "{group} and {other} are of one domain, so the device can count only one of them"
            );
            refuse(Obstacle {
                cause,
                fix: "record each in a run of its own".into(),
            });
        } else {
            taken.push((*domain, group.clone()));
            picks.push((found, vec![name]));
        }
    }
    Ok(picks
        .into_iter()
        .map(|(candidate, names)| ChosenGroup::new(candidate, &names))
        .collect())
}

fn not_found(name: &str, all: &[Candidate], sampling: Sampling) -> Obstacle {
    if all
        .iter()
        .any(|candidate| candidate.properties.name == name || candidate.has_metric(name))
    {
        let (cause, fix) = match sampling {
            Sampling::Event => (
                "the device cannot count it exactly for each kernel",
                "sample it with --metrics",
            ),
            _ => (
                "the device cannot sample it in time",
                "see its use in `lanescope devices`",
            ),
        };
        return Obstacle {
            cause: cause.into(),
            fix: fix.into(),
        };
    }
    let fitting = || {
        all.iter()
            .filter(|candidate| candidate.properties.sampling.contains(&sampling))
    };
    let mut near = near_matches(name, fitting().map(|candidate| &*candidate.properties.name));
    if near.is_empty() {
        near = near_matches(
            name,
            fitting()
                .flat_map(|candidate| &candidate.metrics)
                .map(|metric| &*metric.name),
        );
    }
    let hint = if near.is_empty() {
        String::new()
    } else {
        format!("did you mean {}? ", near.join(", "))
    };
    Obstacle {
        cause: "the device has no such group or metric".into(),
        fix: hint + "`lanescope devices` lists them all",
    }
}

/// Says how the values of a metric add up over time.
fn summing(metric: &MetricProperties) -> Summing {
    let unit = metric.unit.to_lowercase();
    let is_rate =
        unit == "percent" || unit.contains('/') || unit.ends_with("hz") || unit.ends_with("bps");
    match metric.kind {
        ZET_METRIC_TYPE_RAW | ZET_METRIC_TYPE_FLAG => Summing::Never,
        // This is a mask of bits, which Intel's driver gives as an event.
        _ if metric.name == "ReportReason" => Summing::Never,
        kind if is_rate || kind == ZET_METRIC_TYPE_RATIO => Summing::Mean,
        _ => Summing::Sum,
    }
}

/// Says what a metric means, by its names in Intel's older generations and in the newer.
fn role(name: &str) -> Role {
    match name {
        "GpuBusy" | "GPU_BUSY" => Role::Activity,
        "EuThreadOccupancy" | "XveThreadOccupancy" | "XVE_THREADS_OCCUPANCY_ALL" => Role::Occupancy,
        "EuActive" | "XveActive" | "XVE_ACTIVE" => Role::Compute,
        "GtiReadThroughput"
        | "GtiWriteThroughput"
        | "GPU_MEMORY_BYTE_READ"
        | "GPU_MEMORY_BYTE_WRITE" => Role::MemoryBytes,
        _ => Role::Other,
    }
}

impl ChosenGroup {
    fn new(
        Candidate {
            group,
            properties,
            metrics,
        }: &Candidate,
        names: &[&str],
    ) -> Self {
        let is_wanted = |(_, metric): &(usize, &MetricProperties)| {
            ![ZET_METRIC_TYPE_TIMESTAMP, ZET_METRIC_TYPE_IP].contains(&metric.kind)
                && names
                    .iter()
                    .any(|name| *name == properties.name || *name == metric.name)
        };
        let column = |(index, metric): (usize, &MetricProperties)| {
            let name = (*metric.name).into();
            let unit = (*metric.unit).into();
            let summing = summing(metric);
            RecordedMetric {
                index,
                summing,
                id: metrics::define(Metric {
                    name,
                    unit,
                    summing,
                    role: role(&metric.name),
                }),
            }
        };
        let columns = metrics
            .iter()
            .enumerate()
            .filter(is_wanted)
            .map(column)
            .collect();
        Self {
            group: (*group).clone(),
            name: properties.name.clone(),
            metrics: metrics.clone(),
            columns,
        }
    }

    pub fn position_of(&self, kind: zet_metric_type_t) -> Option<usize> {
        self.metrics.iter().position(|metric| metric.kind == kind)
    }

    pub fn position_named(&self, name: &str) -> Option<usize> {
        self.metrics.iter().position(|metric| metric.name == name)
    }

    /// Returns when a report begins, in nanoseconds on the device's clock, and how long it lasts if
    /// it says.
    pub fn stretch(&self, report: &[Value]) -> Option<(u64, Option<u64>)> {
        let begin = self
            .position_named("QueryBeginTime")
            .or_else(|| self.position_of(ZET_METRIC_TYPE_TIMESTAMP))?;
        Some((
            report[begin].as_u64()?,
            self.position_named("GpuTime")
                .and_then(|index| report[index].as_u64()),
        ))
    }

    pub fn values(&self, report: &[Value]) -> Vec<(MetricId, f64)> {
        self.columns
            .iter()
            .map(|column| (column.id, report[column.index].as_f64()))
            .filter(|(_, value)| value.is_finite())
            .collect()
    }
}

/// Turns raw reports into values, with a set for each tile. A driver before version 1.2 cannot
/// calculate sets.
pub fn calculate(reports: &zet::Reports) -> zet::Result<zet::Calculated> {
    match reports.calculate_sets(zet::Calculation::Values) {
        Err(error) if error.is_unsupported() => reports.calculate(zet::Calculation::Values),
        other => other,
    }
}
