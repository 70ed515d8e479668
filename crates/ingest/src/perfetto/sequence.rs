//! What one writer has said so far, which its later packets build on until it clears it.

use lanescope_model::text;
use lanescope_perfetto::{InternedData, SourceLocation, TrackEventDefaults};
use rustc_hash::FxHashMap;

use super::tracks::ThreadId;

/// What an entry of a table costs, beside its text.
const ENTRY_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Table {
    Categories,
    Names,
    AnnotationNames,
    AnnotationValues,
    Files,
}

#[derive(Default)]
pub struct Sequence {
    /// It was cleared, and no packet has been lost since.
    pub is_whole: bool,
    pub clock: Option<u32>,
    pub defaults: TrackEventDefaults,
    pub thread: Option<ThreadId>,
    /// For legacy events, whose times are steps.
    pub last_us: i64,
    pub bytes: usize,
    /// A file comes with a line.
    interned: FxHashMap<(Table, u64), (Box<str>, Option<u32>)>,
    /// Of the counters whose values are steps, by track.
    totals: FxHashMap<u64, f64>,
}

impl Sequence {
    pub fn intern(&mut self, data: &InternedData) {
        for (table, entries) in [
            (Table::Categories, &data.event_categories),
            (Table::Names, &data.event_names),
            (Table::AnnotationNames, &data.debug_annotation_names),
            (
                Table::AnnotationValues,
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
            self.insert((Table::Files, *iid), file_name, *line_number);
        }
    }

    fn insert(&mut self, key: (Table, u64), bytes: &[u8], line: Option<u32>) {
        let text = text::from_bytes(bytes);
        self.bytes += ENTRY_BYTES + text.len();
        let old = self.interned.insert(key, (text.into(), line));
        self.bytes -= old.map_or(0, |(text, _)| ENTRY_BYTES + text.len());
    }

    pub fn text(&self, table: Table, iid: u64) -> Option<&str> {
        self.interned.get(&(table, iid)).map(|(text, _)| &**text)
    }

    pub fn file_and_line(&self, iid: u64) -> Option<(&str, Option<u32>)> {
        self.interned
            .get(&(Table::Files, iid))
            .map(|(file, line)| (&**file, *line))
    }

    pub fn set_defaults(&mut self, defaults: TrackEventDefaults) {
        let bytes = |it: &TrackEventDefaults| {
            size_of_val(&it.extra_counter_track_uuids[..])
                + size_of_val(&it.extra_double_counter_track_uuids[..])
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
