//! The timeline of TensorFlow 1. It is one process, and has a pid for each of these:
//!
//! | name | holds |
//! |---|---|
//! | `/job:localhost/replica:0/task:0/device:GPU:0 Compute` | the host's work for each of the device's operators |
//! | `/device:GPU:0/stream:13 Compute` | the kernels and copies of one stream |
//! | `/device:GPU:0/stream:all Compute`, `/device:GPU:0/memcpy Compute` | the kernels and the copies, again |
//! | `Allocators`, `... Tensors` | counters of memory, and the lives of tensors |

use std::collections::BTreeMap;

use lanescope_model::{OpKind, Site, SpanKind};

use super::super::labels::Labels;
use super::{Description, Dialect, RawEvent, Role, Track};
use crate::collector::{Collector, Name, OpFacts, SpanFacts};

/// The pid of the one process. The file does not give the real one.
const PID: u32 = 0;

fn place(process_name: &str) -> Option<&str> {
    process_name
        .strip_suffix(" Compute")
        .filter(|place| place.starts_with('/'))
}

/// Returns the device's part of a place, and the stream's number unless the place sums up several
/// streams.
fn device_and_stream(place: &str) -> Option<(&str, Option<u64>)> {
    let (device, stream) = place
        .split_once("/stream")
        .or_else(|| place.split_once("/memcpy"))?;
    let stream = stream
        .trim_start_matches([':', '#'])
        .split(|letter: char| !letter.is_ascii_digit())
        .next();
    Some((device, stream.and_then(|digits| digits.parse().ok())))
}

/// Returns `0` for `/device:GPU:0` or `/gpu:0`. The devices of a cluster's tasks keep the task's
/// name.
fn device_label(device: &str) -> String {
    let lower = device.to_ascii_lowercase();
    let Some((task, rest)) = lower.split_once("gpu:") else {
        return device.into();
    };
    let number = rest
        .split(|letter: char| !letter.is_ascii_digit())
        .next()
        .unwrap_or_default();
    let task = task.trim_end_matches("device:").trim_matches('/');
    if task.is_empty() || task.starts_with("job:localhost") {
        number.into()
    } else {
        format!("{task}/{number}")
    }
}

pub(super) fn role(
    track: &Track,
    labels: &mut Labels,
    descriptions: &mut BTreeMap<u32, Description>,
    collector: &mut Collector,
) -> Option<Role> {
    let places = || labels.named_processes().filter_map(|(_, name)| place(name));
    let is_memory = track.process_name == "Allocators" || track.process_name.ends_with(" Tensors");
    let place = place(track.process_name)
        .or_else(|| (is_memory && places().next().is_some()).then_some(""))?;
    let description = descriptions.entry(PID).or_default();
    let Some((device, stream)) = device_and_stream(place) else {
        // Each pid numbers its own rows from 0.
        let name = format!("{} {}", track.process_name, track.tid);
        let tid = labels.id(&name)?;
        description.thread_names.insert(tid, name);
        return Some(Role::Thread {
            dialect: Dialect::TensorFlow,
            pid: PID,
            tid,
        });
    };
    let has_streams = || {
        places()
            .filter_map(device_and_stream)
            .any(|other| other.0 == device && other.1.is_some())
    };
    if stream.is_none() && has_streams() {
        return Some(Role::Repeat);
    }
    let device = collector.name(Site::named(&device_label(device)));
    Some(Role::Stream {
        dialect: Dialect::TensorFlow,
        pid: PID,
        device,
        stream: stream.unwrap_or(0),
    })
}

pub fn span(event: &RawEvent) -> (Site, SpanFacts) {
    (Site::named(event.name), SpanFacts::new(SpanKind::Operator))
}

/// Tells an op's kind by its name. A kernel has the name of the operator that launched it.
pub fn op(event: &RawEvent, device: Name, stream: u64) -> OpFacts {
    let op = |kind| OpFacts::new(kind, device, stream, None);
    match event.name.to_ascii_lowercase() {
        name if name.starts_with("memcpy") => op(OpKind::Copy).copying_as(event.name),
        name if name.starts_with("memset") => op(OpKind::Fill),
        _ => op(OpKind::Kernel),
    }
}
