//! The dialect of rocprof v1's `results.json`.
//!
//! Its pids are sections of the timeline. An event's real process, thread and times in nanoseconds
//! are among its arguments. It has no correlations, so its ops have no launch.

use lanescope_model::{OpKind, Site, SpanKind};
use serde::Deserialize;

use super::super::event::Field;
use super::{RawEvent, Reading};
use crate::collector::{Collector, OpFacts, SpanFacts, What};
use crate::json::Scalar;
use crate::{MAX_TIME_NS, rocprof};

/// What all the events of one pid are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Spans(SpanKind),
    Ops(OpKind),
}

#[derive(Default, Deserialize)]
#[serde(bound = "'de: 'a")]
struct Arguments<'a> {
    #[serde(rename = "BeginNs")]
    start_ns: Field<'a>,
    #[serde(rename = "EndNs")]
    end_ns: Field<'a>,
    pid: Field<'a>,
    tid: Field<'a>,
    /// A trace of HSA alone calls this `gpu-id`.
    #[serde(rename = "dev-id", alias = "gpu-id")]
    device: Field<'a>,
    #[serde(rename = "queue-id")]
    queue: Field<'a>,
    #[serde(rename = "stream-id")]
    stream: Field<'a>,
    #[serde(rename = "grd")]
    work_items: Field<'a>,
    #[serde(rename = "wgr")]
    group_size: Field<'a>,
}

impl Section {
    pub fn named(process_name: &str) -> Option<Self> {
        let is_numbered = |start| {
            process_name
                .strip_prefix(start)
                .is_some_and(|number: &str| number.parse::<u32>().is_ok())
        };
        match process_name {
            "CPU HIP API" | "CPU HSA API" | "CPU KFD API" => Some(Self::Spans(SpanKind::Api)),
            "Markers and Ranges" => Some(Self::Spans(SpanKind::Marker)),
            "COPY" => Some(Self::Ops(OpKind::Copy)),
            _ if is_numbered("GPU") => Some(Self::Ops(OpKind::Kernel)),
            _ if is_numbered("GPU Barriers") => Some(Self::Ops(OpKind::Barrier)),
            _ => None,
        }
    }

    /// Returns `None` if the event lacks rocprof's arguments, as in another tool's section of the
    /// same name.
    pub(super) fn read(self, event: &RawEvent, collector: &mut Collector) -> Option<Reading> {
        let arguments: Arguments = event.arguments();
        let time_ns = |field: Field| {
            field?
                .parse::<i64>()
                .filter(|time_ns| time_ns.unsigned_abs() <= MAX_TIME_NS)
        };
        let times_ns = [time_ns(arguments.start_ns)?, time_ns(arguments.end_ns)?];
        let number = |field: Field| field.and_then(Scalar::parse::<u32>);
        let (tid, what) = match self {
            Self::Spans(kind) => (
                number(arguments.tid).unwrap_or(0),
                What::Span(SpanFacts::new(kind)),
            ),
            Self::Ops(kind) => {
                let device = collector.name(Site::named(
                    &arguments.device.map_or("unknown".into(), Scalar::id),
                ));
                let stream = number(arguments.stream)
                    .or(number(arguments.queue))
                    .unwrap_or(0);
                let kind = if event.name == "FillBuffer" {
                    OpKind::Fill
                } else {
                    kind
                };
                let sizes = number(arguments.work_items).zip(number(arguments.group_size));
                let shape =
                    sizes.map(|(items, group)| rocprof::shape([items, 1, 1], [group, 1, 1], 0, 0));
                let op = OpFacts {
                    shape,
                    ..OpFacts::new(kind, device, stream.into(), None)
                };
                (
                    0,
                    What::Op(if kind == OpKind::Copy {
                        op.copying_as(event.name)
                    } else {
                        op
                    }),
                )
            }
        };
        let name = collector.name(Site::named(event.name));
        Some(Reading {
            pid: number(arguments.pid).unwrap_or(0),
            tid,
            name,
            what,
            times_ns: Some(times_ns),
        })
    }
}
