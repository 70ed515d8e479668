//! What the page opens on: the summary and the causes, cut to what a person can read, and the list
//! of lanes.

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

use crate::index::{Label, LabelId, Lane, LaneKey, ThreadPart};

/// The rows of each of the summary's lists.
const MAX_ROWS: usize = 2000;
/// The devices, and the hosts, whose causes are sent.
const MAX_EXPLAINED: usize = 16;

/// `undrawn` is the number of items that passed a limit of the timeline.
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
            host.causes
                .iter()
                .all(|share| share.cause == Cause::Unknown),
            host.rank.is_none(),
        )
    });
    why.hosts.truncate(MAX_EXPLAINED);
    why.losses.clear();
    why.failures.clear();
    let mut losses = trust::sum(&summary.losses);
    losses.truncate(MAX_ROWS);

    let mut summary = json!(summary);
    let row_counts = shorten_lists(&mut summary);
    let shown: BTreeSet<_> = lanes.iter().map(|lane| lane.process).collect();
    let overview = json!({
        "zero_ns": trace.start_ns(),
        "start_ns": lanes.iter().map(|lane| lane.start_ns).fold(0, i64::min),
        "end_ns": lanes.iter().map(|lane| lane.end_ns).fold(trace.end_ns() - trace.start_ns(), i64::max),
        "summary": summary,
        "row_counts": row_counts,
        "losses": Loss::serialize_list(&losses, serde_json::value::Serializer).ok(),
        "why": why,
        "explained": explained,
        "undrawn": undrawn,
        "processes": shown.into_iter().map(|id| trace.process(id)).collect::<Vec<_>>(),
        "lanes": lanes.iter().map(describe).collect::<Vec<_>>(),
    });
    overview.to_string().into_bytes()
}

/// Cuts the summary's lists, and adds short names for compiled code. Returns each list's full
/// length.
fn shorten_lists(summary: &mut Value) -> BTreeMap<String, usize> {
    let mut row_counts = BTreeMap::new();
    for (name, list) in summary.as_object_mut().into_iter().flatten() {
        let Value::Array(rows) = list else { continue };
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
    row_counts
}

fn describe(lane: &Lane) -> Value {
    let device = if let LaneKey::Device { device, .. } = &lane.key {
        Some(device)
    } else {
        None
    };
    let unit = if let LaneKey::Counter { unit, .. } = &lane.key {
        unit.as_ref()
    } else {
        None
    };
    json!({
        "process": lane.process,
        "kind": lane.key.kind(),
        "name": name_of(lane),
        "levels": lane.levels,
        "device": device,
        "unit": unit,
        "readings": lane.readings,
    })
}

fn name_of(lane: &Lane) -> String {
    let with_thread_name =
        |what: &str, tid: &u32| match lane.thread_name.as_deref().unwrap_or_default() {
            "" => format!("{what} {tid}"),
            // PyTorch's profiler repeats the number in the name.
            name => format!(
                "{what} {tid} {}",
                name.trim_start_matches(&format!("thread {tid} "))
            ),
        };
    match &lane.key {
        LaneKey::Device { device, stream } => match stream {
            None => format!("Device {device} idle"),
            // A stream with a number this large is known by its address.
            Some(stream) if stream >> 16 > 0 => format!("Device {device}, queue {stream:#x}"),
            Some(stream) => format!("Device {device}, stream {stream}"),
        },
        LaneKey::Causes => "Time by cause".into(),
        LaneKey::Thread { tid, part } => match part {
            ThreadPart::Spans => with_thread_name("Thread", tid),
            ThreadPart::Overlapping => format!("Ranges of {tid}"),
            ThreadPart::Samples => with_thread_name("Samples of", tid),
        },
        LaneKey::FurtherThreads { part, .. } => match part {
            ThreadPart::Spans => "Further threads".into(),
            ThreadPart::Overlapping => "Ranges of further threads".into(),
            ThreadPart::Samples => "Samples of further threads".into(),
        },
        LaneKey::Counter {
            device: None, name, ..
        } => name.to_string(),
        LaneKey::Counter {
            device: Some(device),
            name,
            ..
        } => format!("{name}, device {device}"),
    }
}

fn shortened(name: &str) -> Option<String> {
    Some(lanescope_symbols::shorten(name)).filter(|short| short != name)
}

#[derive(Serialize)]
pub struct LegendEntry<'a> {
    #[serde(flatten)]
    label: &'a Label,
    /// A shorter form of the name, for where room is scarce.
    #[serde(skip_serializing_if = "Option::is_none")]
    short: Option<String>,
}

/// The labels that an answer refers to, by id.
pub type Legend<'a> = BTreeMap<u32, LegendEntry<'a>>;

pub fn legend(labels: &[Label], ids: impl IntoIterator<Item = LabelId>) -> io::Result<Legend<'_>> {
    let mut legend = Legend::new();
    for LabelId(id) in ids {
        let label = labels.get(id as usize).ok_or(io::ErrorKind::InvalidData)?;
        legend.entry(id).or_insert_with(|| {
            let is_compiled = matches!(&*label.kind, "kernel" | "native" | "sample");
            LegendEntry {
                label,
                short: is_compiled.then(|| shortened(&label.name)).flatten(),
            }
        });
    }
    Ok(legend)
}
