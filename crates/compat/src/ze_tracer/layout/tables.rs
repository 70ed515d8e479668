//! The three tables, with ze_tracer's headings and widths, since scripts read them.

use std::io::Write;

use anyhow::Result;
use lanescope_analysis::durations::{self, Durations, Rows};
use lanescope_model::text;
use lanescope_store::Trace;

use super::Layout;

const MIN_NAME_WIDTH: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    HostTiming,
    DeviceTiming,
    KernelSubmission,
}

enum Column {
    Calls,
    Nanos(fn(&Durations) -> i64),
    Share(fn(&Durations) -> i64),
}

const TIMING: [(&str, Column); 6] = [
    ("Calls", Column::Calls),
    ("Time (ns)", Column::Nanos(|row| row.running.sum())),
    ("Time (%)", Column::Share(|row| row.running.sum())),
    (
        "Average (ns)",
        Column::Nanos(|row| row.running.sum() / row.running.count() as i64),
    ),
    ("Min (ns)", Column::Nanos(|row| row.running.min())),
    ("Max (ns)", Column::Nanos(|row| row.running.max())),
];

const SUBMISSION: [(&str, Column); 7] = [
    ("Calls", Column::Calls),
    ("Append (ns)", Column::Nanos(|row| row.appended_ns)),
    ("Append (%)", Column::Share(|row| row.appended_ns)),
    ("Submit (ns)", Column::Nanos(|row| row.submitted_ns)),
    ("Submit (%)", Column::Share(|row| row.submitted_ns)),
    ("Execute (ns)", Column::Nanos(|row| row.running.sum())),
    ("Execute (%)", Column::Share(|row| row.running.sum())),
];

fn sum(rows: &Rows, of: fn(&Durations) -> i64) -> i64 {
    rows.iter()
        .fold(0, |sum, (_, row)| sum.saturating_add(of(row)))
}

impl Layout {
    pub fn write_table(&self, trace: &Trace, table: Table, out: &mut dyn Write) -> Result<()> {
        let of_ops =
            || durations::of_ops(trace, |batch, op| text::printable(&self.op_name(batch, op)));
        let (title, total, subject, rows) = match table {
            Table::HostTiming => (
                "API Timing",
                "API",
                "Function",
                durations::of_api_calls(trace)?,
            ),
            Table::DeviceTiming => ("Device Timing", "Device", "Kernel", of_ops()?),
            Table::KernelSubmission => ("Kernel Submission", "Device", "Kernel", of_ops()?),
        };
        let (columns, share_width, line_end) = match table {
            Table::KernelSubmission => (&SUBMISSION[..], 12, ","),
            _ => (&TIMING[..], 10, ""),
        };
        writeln!(out, "\n=== {title} Results: ===\n")?;
        writeln!(
            out,
            "Total Execution Time (ns): {:>20}",
            trace.end_ns() - trace.start_ns()
        )?;
        writeln!(
            out,
            "{:>27}{:>20}\n",
            format!("Total {total} Time (ns): "),
            sum(&rows, |row| row.running.sum())
        )?;

        let name_width = rows
            .iter()
            .map(|(name, _)| name.chars().count())
            .fold(MIN_NAME_WIDTH, usize::max);
        let mut write_line = |name: &str, cell: &dyn Fn(usize) -> String| -> Result<()> {
            // A format's width may not pass 65,535.
            write!(
                out,
                "{}{name}",
                " ".repeat(name_width - name.chars().count())
            )?;
            for (index, (_, column)) in columns.iter().enumerate() {
                let width = match column {
                    Column::Calls => 12,
                    Column::Nanos(_) => 20,
                    Column::Share(_) => share_width,
                };
                write!(out, ",{:>width$}", cell(index))?;
            }
            Ok(writeln!(out, "{line_end}")?)
        };
        write_line(subject, &|index| columns[index].0.into())?;
        let wholes: Vec<_> = columns
            .iter()
            .map(|(_, column)| {
                if let Column::Share(of) = column {
                    sum(&rows, *of)
                } else {
                    0
                }
            })
            .collect();
        rows.iter().try_for_each(|(name, row)| {
            write_line(name, &|index| match columns[index].1 {
                Column::Calls => row.running.count().to_string(),
                Column::Nanos(of) => of(row).to_string(),
                Column::Share(of) => format!(
                    "{:.2}",
                    100.0 * of(row) as f64 / wholes[index].max(1) as f64
                ),
            })
        })
    }
}
