//! The rows of `report --by` as text.

use lanescope_analysis::breakdown::{Breakdown, Grouping, Imbalance, Row, TopFunction};
use lanescope_model::Process;
use lanescope_model::text::printable;
use lanescope_model::units::{count, duration};
use lanescope_terminal::table::{Field, Table};
use lanescope_terminal::width;

use super::{capitalized, trust};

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
        names_processes: *by == Grouping::Rank
            || rows.iter().any(|row| row.process != first.process),
    };
    let imbalances = &breakdown.imbalance;
    let compared = match by {
        Grouping::Step => &[(&imbalances.time, "takes")][..],
        Grouping::Thread => &[(&imbalances.working, "works for")],
        Grouping::Rank => &[
            (&imbalances.working, "works for"),
            (&imbalances.device, "keeps a device busy for"),
        ],
    };
    for (imbalance, verb) in compared {
        if let Some(imbalance) = imbalance {
            let largest = capitalized(&labels.in_sentence(&rows[imbalance.row], *by));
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
    fn process(&self, row: &Row) -> String {
        let process = row.process.find_in(self.processes);
        match row.rank {
            Some(rank) => format!("rank {rank}"),
            None => format!("{} {}", process.program_name(), process.pid),
        }
    }

    /// Names a step or a thread within its process. A rank has no such name.
    fn within_process(&self, row: &Row) -> Option<String> {
        if let Some(step) = row.step {
            let remark = if row.in_mean { "" } else { " (start-up)" };
            return Some(format!("{step}{remark}"));
        }
        let tid = row.tid?;
        let process = row.process.find_in(self.processes);
        if tid == process.pid {
            return Some(format!("{tid} (main)"));
        }
        // A thread that was given no name has the start of its program's.
        let is_telling = |name: &&str| !process.program_name().starts_with(name);
        let name = row.thread_name.as_deref().filter(is_telling);
        Some(name.map_or(tid.to_string(), |name| format!("{tid} ({name})")))
    }

    fn in_sentence(&self, row: &Row, by: Grouping) -> String {
        let process = self.process(row);
        match self.within_process(row) {
            None => process,
            Some(own) if self.names_processes => format!("{} {own} of {process}", noun(by)),
            Some(own) => format!("{} {own}", noun(by)),
        }
    }
}

/// A column of times, which is shown only if some row has such a time.
struct TimeColumn {
    heading: &'static str,
    of: fn(&Row) -> Option<i64>,
}

#[rustfmt::skip]
const TIME_COLUMNS: [TimeColumn; 6] = [
    TimeColumn { heading: "time", of: |row| row.step.and(Some(row.time_ns)) },
    TimeColumn { heading: "working", of: |row| Some(row.working_ns) },
    TimeColumn { heading: "waiting", of: |row| Some(row.waiting_ns) },
    TimeColumn { heading: "ready", of: |row| Some(row.ready_ns).filter(|time_ns| *time_ns > 0) },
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
    headings.extend((breakdown.by != Grouping::Rank).then_some(&*title));
    headings.extend(labels.names_processes.then_some("Process"));
    headings.extend(["works most in", "waits most in"]);
    let mut table = Table::new(&headings);
    for row in shown {
        let time = |column: &&TimeColumn| {
            (column.of)(row).map_or(Field::Blank, |time_ns| Field::Number(duration(time_ns)))
        };
        let ratio = mean_ns.map(|mean_ns| match row.in_mean {
            true => Field::Number(format!("{:.2}", compared(row) as f64 / mean_ns as f64)),
            false => Field::Blank,
        });
        let process = labels.names_processes.then(|| labels.process(row));
        let names = labels.within_process(row).into_iter().chain(process);
        let function = |top: &Option<TopFunction>| {
            (top.as_ref()).map_or(Field::Blank, |top| Field::Text(top.name.clone()))
        };
        let texts = names.map(Field::Text);
        let texts = texts.chain([&row.top_function, &row.top_wait].map(function));
        table.push(columns.iter().map(time).chain(ratio).chain(texts));
    }
    table.take_text(Some(width()))
}
