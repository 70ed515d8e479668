//! The summary tables.

use std::collections::BTreeMap;

use lanescope_model::Stats;
use lanescope_model::text::printable;
use regex_lite::Regex;

use super::process::ProcessData;
use super::records::Domain;
use super::stats::{self, scientific};

pub struct Tables {
    pub per_domain: bool,
    /// Each pattern gets a table, for the domains whose whole name it matches.
    pub groups: Vec<Regex>,
    pub overall: bool,
    /// The unit's name, and its length in nanoseconds.
    pub unit: (&'static str, i64),
}

impl Tables {
    pub fn render(&self, data: &ProcessData) -> String {
        let all: Vec<_> = data.domains().collect();
        let alone = all
            .iter()
            .filter(|_| self.per_domain)
            .map(|domain| vec![*domain]);
        let groups = self.groups.iter().map(|pattern| {
            all.iter()
                .copied()
                .filter(|domain| pattern.is_match(domain.words().domain))
                .collect::<Vec<_>>()
        });
        let titled = alone.chain(groups).map(|domains| {
            let names: Vec<_> = domains.iter().map(|domain| domain.words().domain).collect();
            (format!("{} SUMMARY", names.join(" + ")), domains)
        });
        let tables = titled.chain(self.overall.then(|| ("SUMMARY".into(), all.clone())));
        let tables = tables.filter(|(_, domains)| !domains.is_empty());
        tables
            .map(|(title, domains)| {
                format!("\nROCPROFV3 {title}:\n\n{}\n", self.table(data, &domains))
            })
            .collect()
    }

    fn table(&self, data: &ProcessData, domains: &[Domain]) -> String {
        let mut by_name = BTreeMap::<_, (&str, Stats)>::new();
        for domain in domains {
            for (name, stats) in data.statistics.rows(*domain) {
                by_name
                    .entry(name)
                    .or_insert((domain.words().domain, Stats::default()))
                    .1
                    .merge(&stats);
            }
        }
        let rows = stats::sorted(
            by_name
                .into_iter()
                .map(|(name, (domain, stats))| ((name, domain), stats)),
        );
        let whole = stats::total(&rows);
        // One endless name does not widen every row.
        const MAX_WIDTH: usize = 1024;
        let name_width = rows
            .iter()
            .map(|((name, _), _)| printable(name).chars().count())
            .fold(40, usize::max)
            .min(MAX_WIDTH);
        let domain_width = rows
            .iter()
            .map(|((_, domain), _)| domain.len())
            .fold(12, usize::max);
        let widths = [name_width, domain_width, 15, 15, 15, 13, 15, 15, 15];

        let (unit, unit_ns) = self.unit;
        let headings = [
            "NAME",
            "DOMAIN",
            "CALLS",
            "DURATION (_)",
            "AVERAGE (_)",
            "PERCENT (INC)",
            "MIN (_)",
            "MAX (_)",
            "STDDEV",
        ];
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let mut text = line(
            headings
                .iter()
                .zip(widths)
                .map(|(heading, width)| format!("{:^width$}", heading.replace('_', unit)))
                .collect(),
        );
        text += &format!(
            "|{}|\n",
            widths.map(|width| "-".repeat(width + 2)).join("|")
        );
        let time = |ns: i64| {
            if unit_ns == 1 {
                ns.to_string()
            } else {
                shortest(ns as f64 / unit_ns as f64)
            }
        };
        for ((name, domain), stats) in rows {
            let cells = [
                printable(name),
                domain.into(),
                stats.count().to_string(),
                time(stats.sum()),
                scientific(stats.mean() / unit_ns as f64, 3),
                format!("{:.6}", stats::percent(&stats, &whole)),
                time(stats.min()),
                time(stats.max()),
                scientific(stats.std_dev() / unit_ns as f64, 3),
            ];
            let padded = cells
                .iter()
                .zip(widths)
                .enumerate()
                .map(|(column, (cell, width))| {
                    if column < 2 {
                        format!("{cell:<width$}")
                    } else {
                        format!("{cell:>width$}")
                    }
                });
            text += &line(padded.collect());
        }
        text
    }
}

/// The fewest digits that read back as `value`, with an exponent where it is small, as C++'s `{}`
/// has it.
fn shortest(value: f64) -> String {
    if value == 0.0 || value >= 1e-4 {
        return value.to_string();
    }
    let digits = format!("{value:e}")
        .chars()
        .take_while(|character| *character != 'e')
        .filter(char::is_ascii_digit)
        .count();
    scientific(value, digits - 1)
}
