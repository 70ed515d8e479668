//! The report's rows for devices' metrics, stalls and faults.

use lanescope_analysis::summary::{
    Fault, KernelMetrics, Limit, MetricValue, StalledLine, Withheld,
};
use lanescope_model::units::{bytes, count, reading, share};
use lanescope_terminal::table::Field;

use super::{quantity, source_line};

pub const LIMITS: &[&str] = &[
    "bandwidth",
    "compute",
    "occupancy",
    "DRAM each",
    "limit",
    "Kernels, by what limits them",
];
pub const VALUES: &[&str] = &[
    "mean",
    "unit",
    "metric",
    "Kernels' metrics, for one dispatch (~ is an estimate)",
];
pub const STALLS: &[&str] = &["samples", "mostly", "Stalls", ""];
pub const FAULTS: &[&str] = &["Device faults", "address", "kernel", "", "thread"];

fn text(text: Option<&str>) -> Field {
    text.map_or(Field::Blank, |text| Field::Text(text.into()))
}

pub fn limit(kernel: &KernelMetrics) -> Vec<Field> {
    let mark = if kernel.estimate { "~" } else { "" };
    let percents = [
        kernel.bandwidth_percent,
        kernel.compute_percent,
        kernel.occupancy_percent,
    ];
    let figures = percents.map(|percent| percent.map(|percent| format!("{percent:.0}%")));
    let figures = figures
        .into_iter()
        .chain([kernel.memory_bytes.map(|amount| bytes(amount as u64))]);
    let verdict = match (kernel.withheld, kernel.limit) {
        (Some(Withheld::Short), _) => "withheld: too short",
        (Some(Withheld::Overlapping), _) => "withheld: overlaps other work",
        (Some(Withheld::TooFewSamples), _) => "withheld: too few samples",
        (_, Some(Limit::Memory)) => "memory-bound",
        (_, Some(Limit::Compute)) => "compute-bound",
        (_, Some(Limit::Occupancy)) => "occupancy-bound",
        (_, None) => "not clear",
    };
    let verdict = if kernel.estimate {
        format!("{verdict} (estimate)")
    } else {
        verdict.into()
    };
    let figures = figures.map(|figure| {
        figure.map_or(Field::Blank, |figure| {
            Field::Number(format!("{mark}{figure}"))
        })
    });
    figures
        .chain([verdict, lanescope_symbols::shorten(&kernel.name)].map(Field::Text))
        .collect()
}

pub fn value(
    (
        kernel,
        MetricValue {
            name,
            unit,
            value,
            estimate,
        },
    ): &(&KernelMetrics, &MetricValue),
) -> Vec<Field> {
    let (amount, unit) = match quantity(*value, unit.as_deref()) {
        Some(with_unit) => (with_unit, None),
        None => (reading(*value), unit.as_deref()),
    };
    let mark = if *estimate { "~" } else { "" };
    vec![
        Field::Number(format!("{mark}{amount}")),
        text(unit),
        text(Some(name)),
        Field::Text(lanescope_symbols::shorten(&kernel.name)),
    ]
}

pub fn stall(
    StalledLine {
        place,
        samples,
        reasons,
    }: &StalledLine,
) -> Vec<Field> {
    let mostly = reasons.first().map(|stall| {
        format!(
            "{} {}",
            share(stall.samples as i64, *samples as i64),
            stall.reason
        )
    });
    let line = place
        .file
        .as_deref()
        .map(|file| source_line(file, place.line));
    let texts = [
        mostly,
        place.kernel.as_deref().map(lanescope_symbols::shorten),
        line,
    ];
    [Field::Number(count(*samples))]
        .into_iter()
        .chain(texts.map(|field| text(field.as_deref())))
        .collect()
}

pub fn fault(fault: &Fault) -> Vec<Field> {
    let texts = [
        Some(format!("device {}: {}", fault.device, fault.reason)),
        fault.address.map(|address| format!("{address:#x}")),
        fault.kernel.as_deref().map(lanescope_symbols::shorten),
        fault
            .file
            .as_deref()
            .map(|file| source_line(file, fault.line)),
        fault.thread.clone(),
    ];
    texts.map(|field| text(field.as_deref())).into()
}
