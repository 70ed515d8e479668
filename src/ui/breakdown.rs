//! The rows of `report --by` as text.

use lanescope_analysis::breakdown::{Breakdown, Grouping, Imbalance, Row, TopFunction};
use lanescope_model::Process;
use lanescope_model::text::printable;
use lanescope_model::units::{count, duration};
use lanescope_terminal::table::{Field, Table};
use lanescope_terminal::width;

use super::{capitalized, source_line, trust};

/// Times within this factor of their mean are called even.
const EVEN: f64 = 1.05;

/// Renders at most `top` rows. The processes must be all of the trace's.
pub fn render(breakdown: &Breakdown, processes: &[Process], top: usize) -> String {
    let Breakdown { by, rows, .. } = breakdown;
    let mut text = trust::failures(&breakdown.failures) + &trust::doubts(&breakdown.doubts);
    let Some(first) = rows.first() else {
        return text + &format!("No {} was recorded.\n", noun(*by));
    };
    let labels = Labels {
        processes,
        names_processes: rows.iter().any(|row| row.process != first.process),
    };
    let imbalances = &breakdown.imbalance;
    let compared = match by {
        Grouping::Step => &[(&imbalances.time, "takes")][..],
        Grouping::Rank | Grouping::Thread => &[
            (&imbalances.working, "works for"),
            (&imbalances.device, "keeps a device busy for"),
        ],
    };
    for (imbalance, verb) in compared {
        if let Some(imbalance) = imbalance {
            let largest = capitalized(&labels.of(&rows[imbalance.row]));
            text += &printable(&format!("{largest} {verb} {}.", comparison(imbalance, *by)));
            text += "\n";
        }
    }
    if !text.is_empty() {
        text += "\n";
    }
    text += &table(breakdown, &labels, top);
    if let hidden @ 1.. = rows.len().saturating_sub(top) {
        let hidden = count(hidden as u64);
        text += &format!("(and {hidden} more; --top or --json shows them)\n");
    }
    text
}

fn noun(by: Grouping) -> &'static str {
    match by {
        Grouping::Rank => "rank",
        Grouping::Thread => "thread",
        Grouping::Step => "step",
    }
}

fn comparison(imbalance: &Imbalance, by: Grouping) -> String {
    let Imbalance {
        max_ns,
        mean_ns,
        min_ns,
        max_over_mean,
        ..
    } = *imbalance;
    let rows = match by {
        Grouping::Rank => "ranks",
        Grouping::Thread => "working threads",
        Grouping::Step => "steady steps",
    };
    let rows = format!("{} {rows}", count(imbalance.count));
    if max_over_mean < EVEN {
        return format!("{}, and the {rows} are even", duration(max_ns));
    }
    format!(
        "{}: {max_over_mean:.2} times the {} mean of {rows}, whose least is {}",
        duration(max_ns),
        duration(mean_ns),
        duration(min_ns)
    )
}

struct Labels<'a> {
    processes: &'a [Process],
    /// Whether the rows come from several processes.
    names_processes: bool,
}

impl Labels<'_> {
    fn of(&self, row: &Row) -> String {
        let process = row.process.find_in(self.processes);
        let owner = match row.rank {
            Some(rank) => format!("rank {rank}"),
            None => format!("{} {}", process.program_name(), process.pid),
        };
        let own = match (row.step, row.tid) {
            (Some(step), _) if row.in_mean => format!("step {step}"),
            (Some(step), _) => format!("step {step} (warm-up)"),
            (_, Some(tid)) => {
                let is_telling = |name: &&str| !process.program_name().starts_with(name);
                let name = row.thread_name.as_deref().filter(is_telling);
                let name = if tid == process.pid {
                    Some("main")
                } else {
                    name
                };
                name.map_or(format!("thread {tid}"), |name| {
                    format!("thread {tid} ({name})")
                })
            }
            (None, None) => return owner,
        };
        if self.names_processes {
            format!("{own} of {owner}")
        } else {
            own
        }
    }
}

/// A column of times, which is shown only if some row has such a time.
struct TimeColumn {
    heading: &'static str,
    of: fn(&Row) -> Option<i64>,
}

#[rustfmt::skip]
const TIME_COLUMNS: [TimeColumn; 5] = [
    TimeColumn { heading: "time", of: |row| row.step.and(Some(row.time_ns)) },
    TimeColumn { heading: "working", of: |row| Some(row.working_ns) },
    TimeColumn { heading: "waiting", of: |row| Some(row.waiting_ns) },
    TimeColumn { heading: "imports", of: |row| Some(row.import_ns).filter(|time_ns| *time_ns > 0) },
    TimeColumn { heading: "device", of: |row| row.device_ns },
];

fn table(breakdown: &Breakdown, labels: &Labels, top: usize) -> String {
    let shown = &breakdown.rows[..top.min(breakdown.rows.len())];
    let is_used = |column: &&TimeColumn| shown.iter().any(|row| (column.of)(row).is_some());
    let columns: Vec<_> = TIME_COLUMNS.iter().filter(is_used).collect();
    let (imbalance, compared): (_, fn(&Row) -> i64) = match breakdown.by {
        Grouping::Step => (&breakdown.imbalance.time, |row| row.time_ns),
        Grouping::Rank | Grouping::Thread => (&breakdown.imbalance.working, |row| row.working_ns),
    };
    let mean_ns = imbalance.as_ref().map(|imbalance| imbalance.mean_ns.max(1));

    let title = capitalized(noun(breakdown.by));
    let mut headings: Vec<_> = columns.iter().map(|column| column.heading).collect();
    headings.extend(mean_ns.map(|_| "× mean"));
    headings.extend([&title, "works most in", "", "waits most in"]);
    let mut table = Table::new(&headings);
    for row in shown {
        let time = |column: &&TimeColumn| {
            (column.of)(row).map_or(Field::Blank, |time_ns| Field::Number(duration(time_ns)))
        };
        let ratio = mean_ns.map(|mean_ns| match row.in_mean {
            true => Field::Number(format!("{:.2}", compared(row) as f64 / mean_ns as f64)),
            false => Field::Blank,
        });
        let place = |top: &TopFunction| Some(source_line(top.file.as_deref()?, top.line));
        let texts = [
            Some(labels.of(row)),
            row.top_function.as_ref().map(|top| top.name.clone()),
            row.top_function.as_ref().and_then(place),
            row.top_wait.as_ref().map(|top| top.name.clone()),
        ];
        let texts = texts.map(|text| text.map_or(Field::Blank, Field::Text));
        table.push(columns.iter().map(time).chain(ratio).chain(texts));
    }
    table.take_text(Some(width()))
}
