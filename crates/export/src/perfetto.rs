//! Perfetto's protobuf format, a packet at a time. Perfetto sorts by time as it loads, so a slice's
//! begin and end are written together.

use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_model::carried::{LABEL, Record};
use lanescope_model::{Counter, SiteCache};
use lanescope_perfetto::{
    self as proto, CounterDescriptor, InternedData, InternedName, LeanEvent, ProcessDescriptor,
    SourceLocation, ThreadDescriptor, TrackDescriptor,
};
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use crate::packets::{Interned, Packets, annotation, exact_annotation};
use crate::timeline::{self, Canvas, Drawing, Pid, Slice, Track};
use crate::{LeftOut, destination};

/// Writes one file for ui.perfetto.dev.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    destination::file(path, |out| timeline::write(trace, window, Writer::new(out)))
}

/// Past this many counters they are forgotten, and one that comes again gets a second track.
const MAX_COUNTERS: usize = 100_000;

pub struct Writer<'a> {
    packets: Packets<'a>,
    /// Each track's uuid. A process's own track has the tid 0.
    tracks: FxHashMap<Track, u64>,
    /// The uuid of each counter's track, by its process, name and unit.
    counters: FxHashMap<(Pid, String, Option<String>), u64>,
    names: SiteCache<u64>,
    locations: SiteCache<Option<u64>>,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self {
            packets: Packets::new(out),
            tracks: FxHashMap::default(),
            counters: FxHashMap::default(),
            names: SiteCache::default(),
            locations: SiteCache::default(),
        }
    }

    fn uuid(&mut self, track: Track) -> u64 {
        *self
            .tracks
            .entry(track)
            .or_insert_with(|| self.packets.next_id())
    }
}

impl Canvas for Writer<'_> {
    fn process(&mut self, pid: Pid, name: &str, origin: &str) -> Result<()> {
        let process = Some(ProcessDescriptor {
            pid: pid as i32,
            process_name: name.into(),
            cmdline: Vec::new(),
        });
        let uuid = self.uuid(Track { pid, tid: 0 });
        let description = Some(origin.into());
        self.packets
            .describe(TrackDescriptor {
                uuid,
                process,
                description,
                ..TrackDescriptor::default()
            })
            .map(drop)
    }

    fn thread(&mut self, track: Track, name: Option<&str>) -> Result<()> {
        let thread = Some(ThreadDescriptor {
            pid: track.pid as i32,
            tid: track.tid.into(),
            thread_name: name.map(Into::into),
            ..ThreadDescriptor::default()
        });
        let uuid = self.uuid(track);
        self.packets
            .describe(TrackDescriptor {
                uuid,
                thread,
                ..TrackDescriptor::default()
            })
            .map(drop)
    }

    fn track(&mut self, track: Track, name: &str, under: Option<Track>) -> Result<()> {
        let uuid = self.uuid(track);
        let parent_uuid = Some(self.uuid(under.unwrap_or(Track { tid: 0, ..track })));
        self.packets
            .describe(TrackDescriptor {
                uuid,
                name: Some(name.into()),
                parent_uuid,
                ..TrackDescriptor::default()
            })
            .map(drop)
    }

    fn slice(&mut self, slice: Slice) -> Result<()> {
        let track_uuid = self.uuid(slice.track);
        let mut fresh = InternedData::default();
        let packets = &mut self.packets;
        let name_iid = self.names.get(slice.sites, slice.site, |site| {
            fresh
                .event_names
                .push_mut(InternedName {
                    iid: packets.next_id(),
                    name: site.name.as_bytes().into(),
                })
                .iid
        });
        let source_location_iid = self.locations.get(slice.sites, slice.location, |site| {
            let location = SourceLocation {
                file_name: site.file.as_deref()?.into(),
                line_number: site.line,
                iid: packets.next_id(),
            };
            Some(fresh.source_locations.push_mut(location).iid)
        });
        let category_iid = packets.intern(Interned::Categories, slice.category, &mut fresh);
        let arguments = slice.arguments.into_iter();
        let annotations = arguments.map(|(name, value)| {
            annotation(packets.intern(Interned::Keys, &name, &mut fresh), value)
        });
        let has_length = slice.end_ns > slice.start_ns;
        let begin = LeanEvent {
            kind: if has_length {
                proto::SLICE_BEGIN
            } else {
                proto::INSTANT
            },
            track_uuid,
            name_iid: Some(name_iid),
            category_iid: Some(category_iid),
            source_location_iid,
            debug_annotations: annotations.collect(),
            flow_id: slice.flow,
            double_counter_value: None,
        };
        self.packets.event(slice.start_ns, begin, fresh)?;
        if has_length {
            self.packets.end(track_uuid, slice.end_ns)
        } else {
            Ok(())
        }
    }

    fn counter(&mut self, pid: Pid, name: &str, counter: &Counter) -> Result<bool> {
        let key = (pid, name.to_owned(), counter.unit.clone());
        if !self.counters.contains_key(&key) {
            if self.counters.len() == MAX_COUNTERS {
                self.counters.clear();
            }
            let unit_name = counter.unit.clone().map(Into::into);
            let descriptor = CounterDescriptor {
                unit_name,
                ..CounterDescriptor::default()
            };
            let process = self.uuid(Track { pid, tid: 0 });
            self.counters.insert(
                key.clone(),
                self.packets.child_track(process, name, Some(descriptor))?,
            );
        }
        self.packets
            .value(self.counters[&key], counter.time_ns, counter.value)
            .map(|()| true)
    }

    fn draw_record(&mut self, track: Track, drawing: &Drawing, record: &Record) -> Result<()> {
        let track_uuid = self.uuid(track);
        let mut fresh = InternedData::default();
        let mut intern = |kind, text: &str| self.packets.intern(kind, text, &mut fresh);
        let fields = record.to_fields().into_iter();
        let has_length = drawing.length_ns > 0;
        let begin = LeanEvent {
            kind: if has_length {
                proto::SLICE_BEGIN
            } else {
                proto::INSTANT
            },
            track_uuid,
            name_iid: Some(intern(Interned::Names, drawing.name)),
            category_iid: Some(intern(Interned::Categories, LABEL)),
            debug_annotations: fields
                .map(|(key, value)| exact_annotation(intern(Interned::Keys, &key), value))
                .collect(),
            ..LeanEvent::default()
        };
        self.packets.event(drawing.start_ns, begin, fresh)?;
        if has_length {
            self.packets
                .end(track_uuid, drawing.start_ns + drawing.length_ns)
        } else {
            Ok(())
        }
    }

    fn store_record(&mut self, pid: Pid, record: &Record) -> Result<()> {
        let process = self.uuid(Track { pid, tid: 0 });
        self.packets.store_record(process, &record.to_json())
    }

    fn finish(self) -> Result<()> {
        self.packets.finish()
    }
}
