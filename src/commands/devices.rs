//! `lanescope devices`.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use lanescope_devices::{Device, Group, Metric, level_zero_switches};
use lanescope_model::text::printable;
use lanescope_model::units;
use lanescope_terminal as terminal;
use lanescope_terminal::table::{Field, Table};

use crate::ui;

/// List every GPU, with its metric groups, metrics and units
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope devices --metrics dram")]
pub struct Arguments {
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    /// Show the metrics of the groups that match, or those that match themselves, with what they
    /// mean
    #[arg(long, value_name = "REGEX", num_args = 0..=1, default_missing_value = "", conflicts_with = "json")]
    metrics: Option<regex_lite::Regex>,
    /// Print what Level Zero can do under the present variables; lanescope runs this in a child
    #[arg(long, hide = true)]
    try_level_zero: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    if arguments.try_level_zero {
        level_zero_switches::print_census();
        return Ok(());
    }
    let devices = lanescope_devices::all(terminal::warn);
    if arguments.json {
        return Ok(ui::print_json(&serde_json::json!({"devices": devices}))?);
    }
    let blocks: Vec<_> = devices
        .iter()
        .map(|device| describe(device, arguments.metrics.as_ref()))
        .collect();
    let text = if blocks.is_empty() {
        "No device was found.\n".into()
    } else {
        blocks.join("\n")
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Describes one device. With `wanted` it lists the metrics that match, and otherwise the groups.
fn describe(device: &Device, wanted: Option<&regex_lite::Regex>) -> String {
    let memory = device
        .memory_bytes
        .map(|bytes| format!(", {}", units::bytes(bytes)))
        .unwrap_or_default();
    let mut text = format!(
        "{} {}: {}{memory}\n",
        device.backend,
        device.device,
        printable(&device.name)
    );
    let mut table = match wanted {
        Some(_) => Table::new(&["  group", "metric", "unit", ""]),
        None => Table::new(&["  group", "use", "metrics"]),
    };
    for group in &device.groups {
        let name = format!("  {}", group.name);
        match wanted {
            Some(wanted) => {
                for metric in group
                    .metrics
                    .iter()
                    .filter(|metric| wanted.is_match(&group.name) || wanted.is_match(&metric.name))
                {
                    let Metric {
                        name: own,
                        unit,
                        description,
                    } = metric;
                    table.push(
                        [&name, own, &unit.clone().unwrap_or_default(), description]
                            .map(|text| Field::Text(text.clone())),
                    );
                }
            }
            None => {
                table.push([name, uses(group).into(), in_brief(&group.metrics)].map(Field::Text))
            }
        }
    }
    if table.row_count() > 1 {
        text += &table.take_text(io::stdout().is_terminal().then(terminal::width));
    }
    text.extend(
        device
            .problem
            .iter()
            .map(|problem| format!("  {}\n  fix: {}\n", printable(&problem.cause), problem.fix)),
    );
    text
}

fn uses(group: &Group) -> &'static str {
    match (group.sampled, group.per_kernel) {
        (true, true) => "in time, per kernel",
        (true, false) => "in time",
        (false, true) => "per kernel",
        (false, false) => "neither",
    }
}

fn in_brief(metrics: &[Metric]) -> String {
    const MOST: usize = 40;
    let with_unit = |metric: &Metric| {
        metric.unit.as_ref().map_or(metric.name.clone(), |unit| {
            format!("{} ({unit})", metric.name)
        })
    };
    let more = metrics
        .len()
        .checked_sub(MOST + 1)
        .map(|rest| format!("and {} more, for --metrics to show", rest + 1));
    metrics
        .iter()
        .take(MOST)
        .map(with_unit)
        .chain(more)
        .collect::<Vec<_>>()
        .join(", ")
}
