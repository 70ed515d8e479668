//! The JSON of JAX and TensorFlow 2, in which each plane is a pid and each line a tid.

use std::collections::BTreeMap;

use lanescope_model::Site;
use serde::Deserialize;

use super::super::event::Field;
use super::super::labels::Labels;
use super::{Description, Dialect, RawEvent, Role, Track};
use crate::collector::{Collector, Name, OpFacts, SpanFacts};
use crate::json::Scalar;
use crate::xla::{LINE_NOT_READ, Line, Plane, Stats};

/// Whether a file with so many events was probably cut off. The writer keeps the first million, or in other
/// versions five million, and leaves no mark.
pub fn is_at_event_limit(events: u64) -> bool {
    matches!(events, 1_000_000 | 5_000_000)
}

pub(super) fn role(
    track: &Track,
    labels: &mut Labels,
    descriptions: &mut BTreeMap<u32, Description>,
    collector: &mut Collector,
) -> Option<Role> {
    let plane = Plane::named(track.process_name)?;
    // A file of several hosts has a host's name before each plane's.
    let host = track
        .process_name
        .split('/')
        .next()
        .unwrap_or_default()
        .trim();
    if host.contains(' ') {
        return None;
    }
    let pid = labels.id(host)?;
    let description = descriptions.entry(pid).or_default();
    description.host = host.into();
    let line_name = if labels.has_thread_name(track.pid, track.tid) {
        track.thread_name
    } else {
        ""
    };
    Some(match plane.line(line_name) {
        Line::Thread => {
            description
                .thread_names
                .insert(track.tid, track.thread_name.into());
            Role::Thread {
                dialect: Dialect::Xla,
                pid,
                tid: track.tid,
            }
        }
        Line::Stream(stream) => Role::Stream {
            dialect: Dialect::Xla,
            pid,
            device: collector.name(Site::named(plane.device()?)),
            stream: stream.unwrap_or(track.tid.into()),
        },
        Line::Summary => Role::Repeat,
        Line::Unknown => Role::Unread(LINE_NOT_READ),
    })
}

#[derive(Default, Deserialize)]
#[serde(bound = "'de: 'a")]
struct Arguments<'a> {
    correlation_id: Field<'a>,
    kernel_details: Field<'a>,
    memcpy_details: Field<'a>,
    memset_details: Field<'a>,
    hlo_op: Field<'a>,
}

fn with_stats<T>(event: &RawEvent, read: impl FnOnce(&Stats) -> T) -> T {
    let arguments: Arguments = event.arguments();
    let kernel_details = arguments.kernel_details.map(Scalar::text);
    let transfer_details = arguments
        .memcpy_details
        .or(arguments.memset_details)
        .map(Scalar::text);
    read(&Stats {
        correlation: arguments.correlation_id.and_then(Scalar::parse),
        kernel_details: kernel_details.as_deref(),
        transfer_details: transfer_details.as_deref(),
        is_hlo_op: arguments.hlo_op.is_some(),
    })
}

pub fn span(event: &RawEvent) -> (Site, SpanFacts) {
    with_stats(event, |stats| stats.span(event.name))
}

pub fn op(event: &RawEvent, device: Name, stream: u64) -> OpFacts {
    with_stats(event, |stats| stats.op(event.name, device, stream))
}
