//! What one writer has said so far, which its later packets build on until it clears it.

use lanescope_model::text;
use lanescope_perfetto::{InternedData, SourceLocation, TrackEventDefaults};
use rustc_hash::FxHashMap;

use super::tracks::ThreadId;

/// What an entry of a table costs, beside its text.
const ENTRY_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Interned {
    Categories,
    Names,
    AnnotationNames,
    AnnotationValues,
    Files,
}

#[derive(Default)]
pub struct Sequence {
    /// Whether the state was cleared, and no packet has been lost since.
    pub is_whole: bool,
    pub clock: Option<u32>,
    pub defaults: TrackEventDefaults,
    pub thread: Option<ThreadId>,
    /// The time of the last legacy event. The next one's is a step from it.
    pub last_us: i64,
    /// An estimate of the memory that the state takes.
    pub bytes: usize,
    /// The texts that the writer has numbered. A file comes with a line.
    interned: FxHashMap<(Interned, u64), (Box<str>, Option<u32>)>,
    /// The running total of each counter whose values are steps, by track.
    totals: FxHashMap<u64, f64>,
}

impl Sequence {
    pub fn intern(&mut self, data: &InternedData) {
        for (table, entries) in [
            (Interned::Categories, &data.event_categories),
            (Interned::Names, &data.event_names),
            (Interned::AnnotationNames, &data.debug_annotation_names),
            (
                Interned::AnnotationValues,
                &data.debug_annotation_string_values,
            ),
        ] {
            entries
                .iter()
                .for_each(|entry| self.insert((table, entry.iid), &entry.name, None));
        }
        for SourceLocation {
            iid,
            file_name,
            line_number,
        } in &data.source_locations
        {
            self.insert((Interned::Files, *iid), file_name, *line_number);
        }
    }

    fn insert(&mut self, key: (Interned, u64), bytes: &[u8], line: Option<u32>) {
        let text = text::from_bytes(bytes);
        self.bytes += ENTRY_BYTES + text.len();
        let old = self.interned.insert(key, (text.into(), line));
        self.bytes -= old.map_or(0, |(text, _)| ENTRY_BYTES + text.len());
    }

    pub fn text(&self, table: Interned, iid: u64) -> Option<&str> {
        self.interned.get(&(table, iid)).map(|(text, _)| &**text)
    }

    pub fn file_and_line(&self, iid: u64) -> Option<(&str, Option<u32>)> {
        self.interned
            .get(&(Interned::Files, iid))
            .map(|(file, line)| (&**file, *line))
    }

    pub fn set_defaults(&mut self, defaults: TrackEventDefaults) {
        let bytes = |defaults: &TrackEventDefaults| {
            size_of_val(&defaults.extra_counter_track_uuids[..])
                + size_of_val(&defaults.extra_double_counter_track_uuids[..])
        };
        self.bytes = self.bytes + bytes(&defaults) - bytes(&self.defaults);
        self.defaults = defaults;
    }

    pub fn total(&mut self, track_uuid: u64, step: f64) -> f64 {
        let total = self.totals.entry(track_uuid).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            0.0
        });
        *total += step;
        *total
    }
}
