//! Chooses among the files of AMD's profilers, which write the same records in several formats,
//! side by side.
//!
//! The names tell which files are of one process, and only the fullest format is read.

use std::collections::BTreeMap;

use lanescope_model::LossCode;

use super::json;
use crate::collector::Collector;
use crate::files::{Input, plain_name};
use crate::formats::Format;
use crate::{COPY_AGAIN, database};

const STEMS: [&str; 10] = [
    "agent_info",
    "lanescope_notes",
    "kernel_trace",
    "memory_copy_trace",
    "marker_api_trace",
    "hip_api_trace",
    "hsa_api_trace",
    "rccl_api_trace",
    "rocdecode_api_trace",
    "rocjpeg_api_trace",
];

const RESULTS: [&str; 4] = [
    "results.json",
    "results.db",
    "results.pftrace",
    "results.otf2",
];

/// Returns what the names of one process's files share: `out` of `out_kernel_trace.csv` and of
/// `out_results.json`.
pub fn prefix(file_name: &str) -> &str {
    let lower = file_name.to_ascii_lowercase();
    let stem = STEMS
        .iter()
        .chain(&RESULTS)
        .find_map(|stem| lower.rfind(stem));
    stem.map_or(file_name, |at| file_name[..at].trim_end_matches('_'))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Writer<'a> {
    Rocprofv3 {
        prefix: &'a str,
    },
    /// Its files are `rocpd-12.db` and `perfetto-trace-12.proto`.
    RocprofSys {
        suffix: &'a str,
    },
}

fn writer(file_name: &str) -> Writer<'_> {
    let name = plain_name(file_name);
    let between = |(start, end)| name.strip_prefix(start)?.strip_suffix(end);
    let suffix = [("rocpd", ".db"), ("perfetto-trace", ".proto")]
        .into_iter()
        .find_map(between);
    suffix.map_or(
        Writer::Rocprofv3 {
            prefix: prefix(file_name),
        },
        |suffix| Writer::RocprofSys { suffix },
    )
}

pub fn is_rocprof_sys(file_name: &str) -> bool {
    matches!(writer(file_name), Writer::RocprofSys { .. })
}

/// Whether it is one of the files that rocprof-sys writes beside its traces.
pub fn is_digest(file_name: &str) -> bool {
    let stems = [
        "metadata",
        "functions",
        "wall_clock",
        "trip_count",
        "sampling_",
        "instrumentation",
    ];
    stems.iter().any(|stem| file_name.starts_with(stem))
}

/// Ranks a format, the fullest first, and gives the words for having read it. CSV has no sizes for
/// copies, Perfetto's has moved the kernels that overlap, and OTF2 has no marks.
fn preference(format: Format) -> Option<(u8, &'static str)> {
    match format {
        Format::RocprofJson => Some((0, "the JSON beside it was read")),
        Format::Sqlite => Some((1, "the database beside it was read")),
        Format::RocprofCsv { .. } => Some((2, "the CSV files beside it were read")),
        Format::Perfetto => Some((3, "the Perfetto trace beside it was read")),
        Format::Otf2 => Some((4, "the OTF2 archive beside it was read")),
        _ => None,
    }
}

fn is_cut(input: &Input) -> bool {
    match input.format {
        Format::RocprofJson => input.content().is_ok_and(json::is_cut),
        Format::Sqlite => input.content().is_ok_and(database::is_cut),
        _ => false,
    }
}

/// Keeps, for each process, the files of the fullest format that is not cut short.
pub fn keep_one_of_each(inputs: &mut Vec<Input>, collector: &mut Collector) {
    let mut by_writer = BTreeMap::<_, Vec<_>>::new();
    for (index, input) in inputs.iter().enumerate() {
        if let Some(place) = preference(input.format) {
            by_writer
                .entry(writer(&input.name))
                .or_default()
                .push((place, index));
        }
    }
    let has_parts = inputs
        .iter()
        .any(|input| input.name.starts_with("perfetto-trace"));
    // rocprof-sys joins its ranks' files into one more.
    let is_merged = |input: &Input| has_parts && plain_name(&input.name) == "merged.proto";
    let mut is_kept: Vec<_> = inputs.iter().map(|input| !is_merged(input)).collect();
    for mut files in by_writer.into_values() {
        files.sort();
        let cut = files[..files.len() - 1]
            .iter()
            .take_while(|(_, index)| is_cut(&inputs[*index]))
            .count();
        let (best @ (_, was_read), _) = files[cut];
        for (_, index) in &files[..cut] {
            collector.lose(
                LossCode::Damaged,
                format!("{} is cut short, so {was_read}", inputs[*index].name),
                1,
                COPY_AGAIN,
            );
        }
        files
            .iter()
            .for_each(|(place, index)| is_kept[*index] &= *place == best);
    }
    let mut is_kept = is_kept.into_iter();
    inputs.retain(|_| is_kept.next() == Some(true));
}
