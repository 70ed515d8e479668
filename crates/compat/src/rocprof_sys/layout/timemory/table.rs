//! One metric as the text table of `<metric>.txt`.

use std::io::{self, Write};

use lanescope_model::text::printable;

use super::metrics::Metric;
use super::{Profile, Rank, Visit};

const HEADINGS: [&str; 12] = [
    "LABEL", "COUNT", "DEPTH", "METRIC", "UNITS", "SUM", "MEAN", "MIN", "MAX", "VAR", "STDDEV",
    "% SELF",
];
const IS_TEXT: [usize; 3] = [0, 3, 4];

impl Profile {
    pub fn write_table(&self, metric: &Metric, out: &mut dyn Write) -> io::Result<()> {
        let each_row = |take: &mut dyn FnMut([String; 12]) -> io::Result<()>| {
            let walk = |rank| self.walk(rank, metric, |visit| take(self.row(rank, metric, &visit)));
            self.sums.ranks.iter().try_for_each(walk)
        };
        let mut widths = HEADINGS.map(str::len);
        each_row(&mut |row| {
            widths
                .iter_mut()
                .zip(row)
                .for_each(|(width, text)| *width = text.chars().count().max(*width));
            Ok(())
        })?;
        let line = |field: &dyn Fn(usize, usize) -> String| {
            let fields: Vec<_> = widths
                .iter()
                .enumerate()
                .map(|(column, width)| field(column, *width))
                .collect();
            format!("|{}|", fields.join("|"))
        };
        let headings = line(&|column, width| format!(" {:^width$} ", HEADINGS[column]));
        let inner = headings.len() - 2;
        let rule = format!("|{}|", "-".repeat(inner));
        writeln!(
            out,
            "{rule}\n|{:^inner$}|\n{rule}",
            metric.description.to_uppercase()
        )?;
        writeln!(
            out,
            "{headings}\n{}",
            line(&|_, width| "-".repeat(width + 2))
        )?;
        each_row(&mut |row| {
            let field = |column, width| match IS_TEXT.contains(&column) {
                true => format!(" {:<width$} ", row[column]),
                false => format!(" {:>width$} ", row[column]),
            };
            writeln!(out, "{}", line(&field))
        })?;
        write!(out, "{rule}\n{}", self.loss_lines)
    }

    fn row(&self, rank: &Rank, metric: &Metric, visit: &Visit) -> [String; 12] {
        let [all, own] = [visit.cell.inclusive, visit.cell.exclusive]
            .map(|times| metric.numbers(visit, times, &self.options).stats);
        let mut label = printable(&visit.prefix(rank.thread_width()));
        // The indentation does not count, or a deep call would lose its name.
        if let Some((end, _)) = label
            .char_indices()
            .nth(self.options.max_width + 2 * visit.depth)
        {
            label.replace_range(end.., "...");
        }
        let number = |value: f64| format!("{value:.*}", self.options.precision);
        [
            label,
            visit.cell.visits().to_string(),
            visit.depth.to_string(),
            metric.name.into(),
            metric.unit(&self.options).0.into(),
            number(all.sum),
            number(all.mean),
            number(all.min),
            number(all.max),
            number(all.stddev.powi(2)),
            number(all.stddev),
            format!(
                "{:.1}",
                if all.sum > 0.0 {
                    100.0 * own.sum / all.sum
                } else {
                    100.0
                }
            ),
        ]
    }
}
