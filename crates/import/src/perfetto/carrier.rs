//! Finds the rows that our own files carry: in the descriptions of empty tracks, and in the annotations of the
//! events that draw them.

use std::io;

use lanescope_perfetto::{DebugAnnotation, END_MARK, RECORD_PREFIX, TrackDescriptor};
use lanescope_trace::carried::LABEL;
use rustc_hash::FxHashSet;
use serde_json::{Map, Value};

use super::slice::Resolved;
use super::tracks::Tracks;
use crate::store::Store;

#[derive(Default)]
pub struct Carrier {
    /// The tracks that draw rows. The ends of their slices say nothing more.
    drawing_tracks: FxHashSet<u64>,
    /// A row has been seen, and no end mark since.
    pub awaits_end: bool,
}

impl Carrier {
    /// Returns false for any other track.
    pub fn take_track(
        &mut self,
        track: &TrackDescriptor,
        tracks: &mut Tracks,
        store: &mut Store,
    ) -> io::Result<bool> {
        let description = track.description.as_deref().unwrap_or_default();
        let Some(json) = description.strip_prefix(RECORD_PREFIX) else {
            self.awaits_end &= description != END_MARK;
            return Ok(description == END_MARK);
        };
        self.awaits_end = true;
        tracks.carry(track.parent_uuid.unwrap_or(0), &String::from_utf8_lossy(json), store).map(|()| true)
    }

    /// Returns false for any other event.
    pub fn take_event(
        &mut self,
        event: &Resolved,
        tracks: &mut Tracks,
        store: &mut Store,
    ) -> io::Result<bool> {
        let uuid = event.event.track_uuid.unwrap_or(0);
        if event.category != LABEL || !tracks.is_described(uuid) {
            return Ok(self.drawing_tracks.contains(&uuid));
        }
        self.drawing_tracks.insert(uuid);
        let fields: Map<_, _> =
            event.annotations().map(|(key, field)| (key.into(), value_of(field))).collect();
        tracks.carry(uuid, &Value::Object(fields).to_string(), store).map(|()| true)
    }
}

pub fn value_of(annotation: &DebugAnnotation) -> Value {
    let text = annotation.string_value.as_deref().map(|bytes| String::from_utf8_lossy(bytes).into());
    let nested = annotation.legacy_json_value.as_deref().and_then(|json| serde_json::from_slice(json).ok());
    text.or(nested)
        .or(annotation.int_value.map(Value::from))
        .or(annotation.uint_value.map(Value::from))
        .or(annotation.double_value.map(Value::from))
        .or(annotation.bool_value.map(Value::from))
        .unwrap_or_default()
}
