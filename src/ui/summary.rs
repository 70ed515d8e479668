//! The report as text, whole or cut to one screen.

use std::collections::BTreeMap;

use lanescope_analysis::summary::Summary;
use lanescope_model::RankSet;
use lanescope_model::text::printable;
use lanescope_model::units::{bytes, count, counted, duration};
use lanescope_terminal::table::cut;
use lanescope_terminal::{self as terminal, width};

use super::tables::{Section, Tables};
use super::{job, trust};

/// The height of a terminal as it opens.
const SCREEN_LINES: usize = 24;
/// A table takes a blank line and a line of headings before its rows.
const LINES_PER_TABLE: usize = 2;
/// A table on the screen has at least this many rows, if there are so many, and at most that many.
const MIN_SCREEN_ROWS: usize = 2;
const MAX_SCREEN_ROWS: usize = 6;
const MAX_SCREEN_LOSSES: usize = 4;

/// Renders the whole report, with at most `top` rows in each table.
pub fn render(summary: &Summary, size_bytes: u64, top: usize) -> String {
    let width = width();
    let mut text = opening(summary, size_bytes, width) + &job::time_lines(summary);
    let sections = Tables { summary, most: top }.all().into_iter();
    for section in sections.filter(|section| !section.rows.is_empty()) {
        let hidden = section.total_rows - section.rows.len();
        text += &format!("\n{}", section.into_text(width));
        if hidden > 0 {
            text += &format!("(and {} more)\n", count(hidden as u64));
        }
    }
    text + &closing(summary, usize::MAX)
}

/// Renders the summary that follows a recording: the findings, and then the tables that there is
/// room for. `run` is the trace's path as a shell word, for the commands that it suggests.
pub fn one_screen(summary: &Summary, findings: &str, run: &str, size_bytes: u64) -> String {
    let width = width();
    let mut head = format!("\n{}", opening(summary, size_bytes, width));
    if !findings.is_empty() {
        head += &format!("\n{findings}");
    }
    let foot = format!(
        "{}More:      lanescope why {run}, or lanescope report {run}\n\
         Timeline:  lanescope view {run}\n",
        closing(summary, MAX_SCREEN_LOSSES)
    );
    let lines = head.lines().chain(foot.lines());
    let used: usize = lines
        .map(|line| line.chars().count().div_ceil(width).max(1))
        .sum();
    let tables = Tables {
        summary,
        most: MAX_SCREEN_ROWS,
    };
    let sections = fit(tables.for_one_screen(), SCREEN_LINES.saturating_sub(used));
    let sections = sections.into_iter();
    let middle = sections.map(|section| format!("\n{}", section.into_text(width)));
    head + &middle.collect::<String>() + &foot
}

/// Keeps as many of the first tables as fit in so many lines with a few rows each, and deals out the
/// other lines among them. The first table stays even if there is no room.
fn fit(sections: Vec<Section>, mut lines: usize) -> Vec<Section> {
    let mut kept = Vec::new();
    for section in sections {
        let rows = section.rows.len().min(MIN_SCREEN_ROWS);
        if rows > 0 && (kept.is_empty() || LINES_PER_TABLE + rows <= lines) {
            lines = lines.saturating_sub(LINES_PER_TABLE + rows);
            kept.push((section, rows));
        }
    }
    for _ in MIN_SCREEN_ROWS..MAX_SCREEN_ROWS {
        for (section, rows) in &mut kept {
            if lines > 0 && *rows < section.rows.len() {
                *rows += 1;
                lines -= 1;
            }
        }
    }
    let shorten = |(mut section, rows): (Section, usize)| {
        section.rows.truncate(rows);
        section
    };
    kept.into_iter().map(shorten).collect()
}

fn opening(summary: &Summary, size_bytes: u64, width: usize) -> String {
    heading(summary, size_bytes, width)
        + &trust::failures(&summary.failures)
        + &trust::doubts(&summary.doubts)
}

fn closing(summary: &Summary, most_losses: usize) -> String {
    let hint = job::throttle_hint(summary).unwrap_or_default();
    let losses = losses(summary, most_losses);
    format!("\n{}{losses}{hint}", job::lines(summary))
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
        counted(
            summary.living_processes().count() as u64,
            "process",
            "processes",
        ),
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

/// Renders the losses, summed over the processes and the most severe first. Their lines are never
/// cut to the width, since each ends in what the user needs.
fn losses(summary: &Summary, most: usize) -> String {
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
