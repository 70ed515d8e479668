//! What the page opens on: the summary and the causes, cut to what a person can read, and the list of lanes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use lanescope_analysis::summary::Summary;
use lanescope_analysis::trust;
use lanescope_analysis::why::{Cause, Explanation};
use lanescope_model::Loss;
use lanescope_store::Trace;
use serde::Serialize;
use serde_json::{Value, json};

use crate::index::{Index, Label, LabelId, Lane, ThreadPart, Track};

const MAX_ROWS: usize = 2000;
/// Of devices or hosts, each of which comes with its causes.
const MAX_EXPLAINED: usize = 16;

pub fn to_json(
    trace: &Trace,
    summary: Summary,
    mut why: Explanation,
    lanes: &[Lane],
    undrawn: u64,
) -> Vec<u8> {
    let explained = why.devices.len() + why.hosts.len();
    why.devices
        .sort_by_key(|device| Reverse(device.steady_idle_ns));
    why.devices.truncate(MAX_EXPLAINED);
    // A launcher or a shell tells less than the program that it waits for.
    why.hosts.sort_by_key(|host| {
        (
            host.causes.iter().all(|it| it.cause == Cause::Unknown),
            host.rank.is_none(),
        )
    });
    why.hosts.truncate(MAX_EXPLAINED);
    why.losses.clear();
    why.failures.clear();
    let losses = trust::sum(&summary.losses);

    let (mut summary, mut row_counts) = (json!(summary), BTreeMap::new());
    for (name, list) in summary.as_object_mut().into_iter().flatten() {
        if let Value::Array(rows) = list {
            row_counts.insert(name.clone(), rows.len());
            rows.truncate(MAX_ROWS);
            for row in rows
                .iter_mut()
                .filter(|row| name == "kernels" || row["kind"] == "native")
            {
                if let Some(short) = row["name"].as_str().and_then(shortened) {
                    row["short"] = short.into();
                }
            }
        }
    }
    let shown: BTreeSet<_> = lanes.iter().map(|lane| lane.process).collect();
    let overview = json!({
        "zero_ns": trace.start_ns(),
        "start_ns": lanes.iter().map(|lane| lane.start_ns).fold(0, i64::min),
        "end_ns": lanes.iter().map(|lane| lane.end_ns).fold(trace.end_ns() - trace.start_ns(), i64::max),
        "summary": summary,
        "row_counts": row_counts,
        "losses": Loss::serialize_list(&losses[..losses.len().min(MAX_ROWS)], serde_json::value::Serializer).ok(),
        "why": why,
        "explained": explained,
        "undrawn": undrawn,
        "processes": shown.into_iter().map(|id| trace.process(id)).collect::<Vec<_>>(),
        "lanes": lanes.iter().map(describe).collect::<Vec<_>>(),
    });
    overview.to_string().into_bytes()
}

fn describe(lane: &Lane) -> Value {
    let named = |what: &str, tid: &u32| match lane.name.as_deref().unwrap_or_default() {
        "" => format!("{what} {tid}"),
        // PyTorch's profiler has the number in the name.
        name => format!(
            "{what} {tid} {}",
            name.trim_start_matches(&format!("thread {tid} "))
        ),
    };
    let (name, device, unit) = match &lane.track {
        Track::Device { device, stream } => {
            let name = match stream {
                None => format!("Device {device} idle"),
                // A stream with a number this large is known by its address.
                Some(stream) if stream >> 16 > 0 => format!("Device {device}, queue {stream:#x}"),
                Some(stream) => format!("Device {device}, stream {stream}"),
            };
            (name, Some(device), None)
        }
        Track::Causes => ("Time by cause".into(), None, None),
        Track::Thread {
            tid,
            part: ThreadPart::Spans,
        } => (named("Thread", tid), None, None),
        Track::Thread {
            tid,
            part: ThreadPart::Overlapping,
        } => (format!("Ranges of {tid}"), None, None),
        Track::Thread {
            tid,
            part: ThreadPart::Samples,
        } => (named("Samples of", tid), None, None),
        Track::FurtherThreads { part, .. } => {
            let name = match part {
                ThreadPart::Spans => "Further threads",
                ThreadPart::Overlapping => "Ranges of further threads",
                ThreadPart::Samples => "Samples of further threads",
            };
            (name.into(), None, None)
        }
        Track::Counter {
            device: None,
            name,
            unit,
        } => (name.to_string(), None, unit.as_ref()),
        Track::Counter {
            device: Some(device),
            name,
            unit,
        } => (format!("{name}, device {device}"), None, unit.as_ref()),
    };
    let Lane {
        process,
        levels,
        readings,
        ..
    } = lane;
    json!({"process": process, "kind": lane.track.kind(), "name": name, "levels": levels, "device": device, "unit": unit, "readings": readings})
}

fn shortened(name: &str) -> Option<String> {
    Some(lanescope_symbols::shorten(name)).filter(|short| short != name)
}

#[derive(Serialize)]
pub struct Shown<'a> {
    #[serde(flatten)]
    label: &'a Label,
    /// The name, for where room is short.
    #[serde(skip_serializing_if = "Option::is_none")]
    short: Option<String>,
}

/// The labels that an answer refers to, by id.
pub type Legend<'a> = BTreeMap<u32, Shown<'a>>;

pub fn legend(labels: &[Label], ids: impl IntoIterator<Item = LabelId>) -> io::Result<Legend<'_>> {
    let mut legend = Legend::new();
    for LabelId(id) in ids {
        let label = labels.get(id as usize).ok_or(io::ErrorKind::InvalidData)?;
        legend.entry(id).or_insert_with(|| {
            let is_compiled = matches!(&*label.kind, "kernel" | "native" | "sample");
            Shown {
                label,
                short: shortened(&label.name).filter(|_| is_compiled),
            }
        });
    }
    Ok(legend)
}

impl Index {
    pub(crate) fn legend(&self, ids: impl IntoIterator<Item = LabelId>) -> io::Result<Legend<'_>> {
        legend(self.labels(), ids)
    }
}
