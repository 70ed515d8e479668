//! The report as text, whole or cut to one screen.

use std::collections::BTreeMap;

use lanescope_analysis::summary::{Function, SampledFunction, Summary, Timing};
use lanescope_model::RankSet;
use lanescope_model::text::printable;
use lanescope_model::units::{bytes, count, counted, duration, reading, share};
use lanescope_terminal::table::{Field, Table, cut};
use lanescope_terminal::{self as terminal, width};

use super::{hardware, job, source_line, trust};

/// The lines that all tables of a one-screen summary share, headings and gaps included.
const SCREEN_LINES: usize = 26;
const MAX_SCREEN_ROWS: usize = 8;
const MAX_SCREEN_LOSSES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    OneScreen,
    /// At most this many rows in each table.
    Rows(usize),
}

/// One table of the report.
struct Section {
    headings: &'static [&'static str],
    rows: Vec<Vec<Field>>,
    /// How many rows there would be if none were cut.
    total_rows: usize,
}

impl Section {
    fn new<T>(
        headings: &'static [&'static str],
        items: &[T],
        most: usize,
        row: impl Fn(&T) -> Vec<Field>,
    ) -> Self {
        Self {
            headings,
            rows: items.iter().take(most).map(row).collect(),
            total_rows: items.len(),
        }
    }
}

/// Renders the report. `run` is the trace's path as a shell word, for the commands that it
/// suggests.
pub fn render(summary: &Summary, run: &str, size_bytes: u64, extent: Extent) -> String {
    let width = width();
    let mut sections = sections(summary, extent);
    sections.retain(|section| !section.rows.is_empty());
    if extent == Extent::OneScreen {
        while sections
            .iter()
            .map(|section| section.rows.len() + 2)
            .sum::<usize>()
            > SCREEN_LINES
            && let Some(longest) = sections.iter_mut().max_by_key(|section| section.rows.len())
        {
            longest.rows.pop();
        }
    }

    let mut text = if extent == Extent::OneScreen {
        "\n".to_owned()
    } else {
        String::new()
    };
    text += &heading(summary, size_bytes, width);
    text += &trust::failures(&summary.failures);
    text += &trust::doubts(&summary.doubts);
    for Section {
        headings,
        rows,
        total_rows,
    } in sections
    {
        let mut table = Table::new(headings);
        let hidden = total_rows - rows.len();
        rows.into_iter().for_each(|row| table.push(row));
        text += &format!("\n{}", table.take_text(Some(width)));
        if hidden > 0 && extent != Extent::OneScreen {
            text += &format!("(and {} more)\n", count(hidden as u64));
        }
    }
    text += &format!("\n{}{}", job::lines(summary), losses(summary, extent));
    text.extend(job::throttle_hint(summary));
    if extent == Extent::OneScreen {
        text += &format!("More:      lanescope report {run}, or lanescope why {run}\n");
        text += &format!("Timeline:  lanescope view {run}\n");
    }
    text
}

fn heading(summary: &Summary, size_bytes: u64, width: usize) -> String {
    let Some(first) = summary.processes.first() else {
        return "No process was recorded.\n".into();
    };
    let last = summary
        .processes
        .iter()
        .rfind(|process| (&process.host, process.pid) == (&first.host, first.pid))
        .unwrap_or(first);
    let ending = last.exit.map_or("exit status unknown".into(), |status| {
        format!("exit {status}")
    });
    let paused = if summary.paused_ns > 0 {
        format!(" ({} paused)", duration(summary.paused_ns))
    } else {
        String::new()
    };
    let outcome = format!(": {}{paused}, {ending}", duration(summary.duration_ns));
    let mut counts = vec![
        counted(summary.processes.len() as u64, "process", "processes"),
        counted(summary.threads, "thread", "threads"),
        counted(summary.spans, "span", "spans"),
    ];
    counts.extend(
        (summary.device_ops > 0).then(|| counted(summary.device_ops, "device op", "device ops")),
    );
    counts.extend((summary.samples > 0).then(|| counted(summary.samples, "sample", "samples")));
    let command = cut(
        printable(&first.command),
        width.saturating_sub(outcome.chars().count()),
    );
    format!(
        "{command}{outcome}\n{}, {} on disk\n",
        counts.join(", "),
        bytes(size_bytes)
    )
}

fn sections(summary: &Summary, extent: Extent) -> Vec<Section> {
    let (is_brief, most) = match extent {
        Extent::OneScreen => (true, MAX_SCREEN_ROWS),
        Extent::Rows(rows) => (false, rows),
    };
    let time = |nanos| Field::Number(duration(nanos));
    let number = |value| Field::Number(count(value));
    let timed = |timing: &Timing, rest: Vec<Field>| {
        let mean_ns = timing.total_ns / timing.count.max(1) as i64;
        [time(timing.total_ns), time(mean_ns), number(timing.count)]
            .into_iter()
            .chain(rest)
            .collect::<Vec<_>>()
    };
    let at = |file: &Option<String>, line| {
        file.as_deref()
            .map_or(Field::Blank, |file| Field::Text(source_line(file, line)))
    };
    let function = |function: &&Function| {
        vec![
            time(function.timing.total_ns),
            time(function.self_ns),
            number(function.timing.count),
            Field::Text(function.name.clone()),
            at(&function.file, function.line),
        ]
    };
    let all: Vec<_> = summary.functions.iter().collect();
    let mut own: Vec<_> = summary
        .functions
        .iter()
        .filter(|function| !function.library)
        .collect();
    own.sort_by_key(|function| std::cmp::Reverse(function.timing.total_ns));
    let sampled = |function: &&SampledFunction| {
        let times = [function.cpu_ns, function.self_cpu_ns, function.off_cpu_ns];
        let times = times.map(|nanos| if nanos > 0 { time(nanos) } else { Field::Blank });
        times
            .into_iter()
            .chain([
                Field::Text(function.name.clone()),
                at(&function.file, function.line),
            ])
            .collect()
    };
    let all_sampled: Vec<_> = summary
        .sampled_functions
        .iter()
        .filter(|function| function.self_cpu_ns > 0)
        .collect();
    let mut own_sampled: Vec<_> = summary
        .sampled_functions
        .iter()
        .filter(|function| !function.library)
        .collect();
    own_sampled.sort_by_key(|function| {
        std::cmp::Reverse(function.cpu_ns.saturating_add(function.off_cpu_ns))
    });
    let only_in_full = if is_brief { 0 } else { most };

    let values = summary
        .kernel_metrics
        .iter()
        .flat_map(|kernel| kernel.metrics.iter().map(move |metric| (kernel, metric)));
    let values: Vec<_> = values.collect();

    vec![
        Section::new(
            hardware::FAULTS,
            &summary.device_faults,
            most,
            hardware::fault,
        ),
        Section::new(
            &["busy", "of", "ops", "Device, from its first op to its last"],
            &summary.devices,
            most,
            |device| {
                let rank = device
                    .rank
                    .map(|rank| format!("rank {rank}, "))
                    .unwrap_or_default();
                let name = format!(
                    "{rank}device {}: {}",
                    device.device,
                    device.name.as_deref().unwrap_or("unnamed")
                );
                vec![
                    Field::Number(share(device.busy_ns, device.span_ns)),
                    time(device.span_ns),
                    number(device.ops),
                    Field::Text(name),
                ]
            },
        ),
        Section::new(
            &["total", "mean", "ops", "Device time by line"],
            &summary.lines,
            most,
            |line| {
                timed(
                    &line.timing,
                    vec![Field::Text(source_line(&line.file, line.line))],
                )
            },
        ),
        Section::new(
            &["total", "mean", "count", "Kernels"],
            &summary.kernels,
            most,
            |kernel| {
                let name = if is_brief {
                    lanescope_symbols::shorten(&kernel.name)
                } else {
                    kernel.name.clone()
                };
                timed(&kernel.timing, vec![Field::Text(name)])
            },
        ),
        Section::new(
            hardware::LIMITS,
            &summary.kernel_metrics,
            most,
            hardware::limit,
        ),
        Section::new(hardware::VALUES, &values, only_in_full, hardware::value),
        Section::new(hardware::STALLS, &summary.stalls, most, hardware::stall),
        Section::new(
            &["total", "mean", "count", "bytes", "Copies and fills"],
            &summary.copies,
            if is_brief { 2 } else { most },
            |copy| {
                timed(
                    &copy.timing,
                    vec![
                        Field::Number(bytes(copy.bytes)),
                        Field::Text(copy.name.clone()),
                    ],
                )
            },
        ),
        Section::new(
            &["total", "self", "calls", "Your functions", ""],
            &own,
            most,
            function,
        ),
        Section::new(
            &["total", "self", "calls", "All functions, by self time", ""],
            &all,
            most,
            function,
        ),
        Section::new(
            &["CPU", "self", "off CPU", "Your sampled functions", ""],
            &own_sampled,
            most,
            sampled,
        ),
        Section::new(
            &[
                "CPU",
                "self",
                "off CPU",
                "All sampled functions, by self time",
                "",
            ],
            &all_sampled,
            most,
            sampled,
        ),
        Section::new(
            &["total", "mean", "calls", "API calls"],
            &summary.api_calls,
            if is_brief { 2 } else { most },
            |call| timed(&call.timing, vec![Field::Text(call.name.clone())]),
        ),
        Section::new(
            &["total", "mean", "count", "Markers"],
            &summary.markers,
            most,
            |marker| {
                let domain = marker
                    .domain
                    .as_ref()
                    .map(|domain| format!("{domain}: "))
                    .unwrap_or_default();
                timed(&marker.timing, vec![Field::Text(domain + &marker.name)])
            },
        ),
        Section::new(
            &["min", "max", "last", "count", "Counters"],
            &summary.counters,
            only_in_full,
            |counter| {
                let unit = counter
                    .unit
                    .as_ref()
                    .map(|unit| format!(" ({unit})"))
                    .unwrap_or_default();
                let values = [counter.min, counter.max, counter.last]
                    .map(|value| Field::Number(reading(value)));
                values
                    .into_iter()
                    .chain([
                        number(counter.count),
                        Field::Text(counter.name.clone() + &unit),
                    ])
                    .collect()
            },
        ),
        Section::new(
            &["time", "pid", "exit", "Processes"],
            &summary.processes,
            only_in_full,
            |process| {
                let exit = process
                    .exit
                    .map_or(Field::Blank, |status| Field::Number(status.to_string()));
                vec![
                    time(process.end_ns - process.start_ns),
                    Field::Number(process.pid.to_string()),
                    exit,
                    Field::Text(process.command.to_string()),
                ]
            },
        ),
    ]
}

/// Renders the losses, summed over the processes and the most severe first. Their lines are never
/// cut to the width, since each ends in what the user needs.
fn losses(summary: &Summary, extent: Extent) -> String {
    let losses = lanescope_analysis::trust::sum(&summary.losses);
    if losses.is_empty() {
        return "Losses:    none\n".into();
    }
    let mut ranks_by_reason = BTreeMap::<_, Vec<_>>::new();
    for loss in &summary.losses {
        let rank = loss
            .process
            .and_then(|process| summary.processes.get(process.0 as usize)?.rank);
        ranks_by_reason
            .entry(&loss.reason)
            .or_default()
            .extend(rank);
    }
    let most = if extent == Extent::OneScreen {
        MAX_SCREEN_LOSSES
    } else {
        usize::MAX
    };
    let mut text = "Losses:\n".to_owned();
    for loss in losses.iter().take(most) {
        let ranks = RankSet::from_iter(ranks_by_reason[&loss.reason].iter().copied());
        let ranks = if ranks.is_empty() {
            String::new()
        } else {
            format!("{}: ", ranks.phrase())
        };
        let kind = format!("{}: {}", loss.severity().name(), loss.code.name());
        text += &format!(
            "  {ranks}{} [{kind}]\n",
            printable(&terminal::loss_line(loss))
        );
        text.extend(
            loss.fix
                .iter()
                .map(|fix| format!("    fix: {}\n", printable(fix))),
        );
    }
    text.extend((losses.len() > most).then(|| format!("  (and {} more)\n", losses.len() - most)));
    text
}
