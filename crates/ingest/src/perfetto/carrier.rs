//! Finds the rows that our own files carry: in packets of our own, and in the annotations of the
//! events that draw them.

use std::io;

use lanescope_model::carried::LABEL;
use lanescope_perfetto::{DebugAnnotation, LanescopeNote};
use rustc_hash::FxHashSet;
use serde_json::{Map, Value};

use super::slice::Resolved;
use super::tracks::Tracks;
use crate::collector::Collector;

#[derive(Default)]
pub struct Carrier {
    /// The tracks that draw rows. The ends of their slices say nothing more.
    drawing_tracks: FxHashSet<u64>,
    /// Whether a carried row has been seen, and no end mark since.
    pub awaits_end: bool,
}

impl Carrier {
    pub fn take_note(
        &mut self,
        note: &LanescopeNote,
        tracks: &mut Tracks,
        collector: &mut Collector,
    ) -> io::Result<()> {
        self.awaits_end = !note.is_end_of_trace;
        if note.is_end_of_trace {
            return Ok(());
        }
        tracks.carry(
            note.process_track_uuid,
            &String::from_utf8_lossy(&note.row_json),
            collector,
        )
    }

    /// Takes an event that carries or draws a row. Returns false for any other event.
    pub fn take_event(
        &mut self,
        event: &Resolved,
        tracks: &mut Tracks,
        collector: &mut Collector,
    ) -> io::Result<bool> {
        let uuid = event.event.track_uuid.unwrap_or(0);
        if event.category != LABEL || !tracks.is_described(uuid) {
            return Ok(self.drawing_tracks.contains(&uuid));
        }
        self.drawing_tracks.insert(uuid);
        let fields: Map<_, _> = event
            .annotations()
            .map(|(key, field)| (key.into(), value_of(field)))
            .collect();
        tracks
            .carry(uuid, &Value::Object(fields).to_string(), collector)
            .map(|()| true)
    }
}

pub fn value_of(annotation: &DebugAnnotation) -> Value {
    let text = annotation
        .string_value
        .as_deref()
        .map(|bytes| String::from_utf8_lossy(bytes).into());
    let nested = annotation
        .legacy_json_value
        .as_deref()
        .and_then(|json| serde_json::from_slice(json).ok());
    text.or(nested)
        .or(annotation.int_value.map(Value::from))
        .or(annotation.uint_value.map(Value::from))
        .or(annotation.double_value.map(Value::from))
        .or(annotation.bool_value.map(Value::from))
        .unwrap_or_default()
}
