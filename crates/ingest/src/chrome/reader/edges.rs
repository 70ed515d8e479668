//! Reads the events that say what waited for what: the PyTorch profiler's `cuda_sync`, and arrows
//! between threads.

use std::io;

use lanescope_model::{Site, shared_hash};
use serde::Deserialize;

use super::{Reader, Skip};
use crate::chrome::dialect::RawEvent;
use crate::chrome::event::{Arguments, Field, Record, id, text};
use crate::chrome::owners::Track;
use crate::collector::{Clue, FlowPoint, Name, Stream, What};
use crate::json::Scalar;

/// The categories of the arrows that are no hand-offs. Most lead from a launch to its op, which the
/// correlations say too. PyTorch's `fwdbwd` leads from an operator to its gradient's.
const OTHER_ARROWS: [&str; 6] = [
    "ac2g",
    "async",
    "async_cpu_to_gpu",
    "async_gpu",
    "DataFlow",
    "fwdbwd",
];

/// The arguments that only a `cuda_sync` has. Each is -1 where the profiler does not know it.
#[derive(Default, Deserialize)]
#[serde(bound = "'de: 'a")]
struct SyncArguments<'a> {
    wait_on_stream: Field<'a>,
    wait_on_cuda_event_record_corr_id: Field<'a>,
}

/// Returns the flow that an event is a point of, by its id, and which point it is.
///
/// A point is either an event of its own, or rides on a span that has a `bind_id`.
pub fn flow_point<'a>(
    record: &Record<'a>,
    phase: &str,
    category: &str,
) -> Option<(Scalar<'a>, FlowPoint)> {
    let is_set = |flag| text(flag) == "true";
    let (flow, point) = match phase {
        "s" => (record.id?, FlowPoint::Start),
        "t" => (record.id?, FlowPoint::Step),
        "f" => (record.id?, FlowPoint::End),
        _ => match (
            record.bind_id?,
            is_set(record.flow_in),
            is_set(record.flow_out),
        ) {
            (flow, false, true) => (flow, FlowPoint::Start),
            (flow, true, true) => (flow, FlowPoint::Step),
            (flow, true, false) => (flow, FlowPoint::End),
            (_, false, false) => return None,
        },
    };
    (!OTHER_ARROWS.contains(&category)).then_some((flow, point))
}

impl Reader<'_> {
    pub(super) fn add_flow_point(
        &mut self,
        record: &Record,
        (flow, point): (Scalar, FlowPoint),
        track: Track,
        time_ns: i64,
    ) -> Result<(), Skip> {
        // Our own export draws only launches as arrows, and carries its edges as rows.
        if self.labels.origins.contains_key(&track.pid) {
            return Ok(());
        }
        let flow = id(Some(flow));
        let category = record.bind_id.is_none().then(|| text(record.cat));
        let pid = flow.contains("\"local\"").then_some(track.pid);
        let flow = shared_hash((self.file_number, category, pid, flow));
        self.add_moment(track, Name::UNKNOWN, time_ns, What::Flow { flow, point })
    }

    /// Takes a `cuda_sync`. The correlation of the call that recorded an event serves as the
    /// event's number.
    pub(super) fn add_sync(
        &mut self,
        track: Track,
        raw: &RawEvent,
        arguments: &Arguments,
    ) -> io::Result<()> {
        let Some((correlation, device)) = arguments
            .correlation
            .and_then(Scalar::parse)
            .zip(arguments.device)
        else {
            return Ok(());
        };
        let device = self.collector.name(Site::named(&device.id()));
        let stream = |number: Field| {
            Some(Stream {
                device,
                number: number?.parse()?,
            })
        };
        let own: SyncArguments = raw.arguments();
        let event = own
            .wait_on_cuda_event_record_corr_id
            .and_then(Scalar::parse);
        let wait = match raw.name {
            "Stream Wait Event" => (event.zip(stream(arguments.stream)))
                .map(|(event, stream)| Clue::StreamWait { event, stream }),
            "Event Sync" => event.map(|event| Clue::EventSync { event }),
            "Stream Sync" => stream(arguments.stream).map(Clue::StreamSync),
            "Context Sync" => Some(Clue::DeviceSync(device)),
            _ => None,
        };
        let lane = self.contents_of(track).lane;
        if let Some((event, stream)) = event.zip(stream(own.wait_on_stream)) {
            self.collector
                .add_clue(lane, event, Clue::Record { event, stream })?;
        }
        wait.map_or(Ok(()), |clue| {
            self.collector.add_clue(lane, correlation, clue)
        })
    }
}
