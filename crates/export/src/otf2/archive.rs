//! An archive that is being written. Definitions go to their file as they are made, so none is
//! kept.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;

use anyhow::Result;
use lanescope_model::Site;
use lanescope_otf2::codes::region_flag;
use lanescope_otf2::meaning::{CREATOR, Description, Fact, RECORD_PREFIX};
use lanescope_otf2::{
    Anchor, Definition, DefinitionWriter, EventWriter, Paths, UNDEFINED, UNDEFINED_64, Value, Wide,
};
use rustc_hash::FxHashMap;

use super::location::Location;
use crate::destination;
use crate::regions::Region;

/// This is the least that libotf2 allows. Its readers hold a chunk for every location.
const EVENT_CHUNK_LEN: usize = 256 << 10;
const DEFINITION_CHUNK_LEN: usize = 4 << 20;
/// Longer strings are cut, so that any string fits in a chunk even if each of its bytes must be
/// spelled out.
const MAX_STRING_LEN: usize = DEFINITION_CHUNK_LEN / 8;
/// Past this, strings are forgotten, and one that comes again gets a second id.
const MAX_REMEMBERED_BYTES: usize = 16 << 20;

/// The kinds of definitions whose ids are handed out here.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Id {
    String,
    Attribute,
    Node,
    LocationGroup,
    Group,
    Metric,
    Parameter,
    Place,
    File,
    Handle,
    Record,
}

pub struct Archive {
    paths: Paths,
    definitions: DefinitionWriter<File>,
    /// The first failure to write a definition. It is reported when a location or the archive is
    /// finished.
    failure: io::Result<()>,
    counts: FxHashMap<Id, u32>,
    locations: u64,
    strings: FxHashMap<Box<str>, u32>,
    string_bytes: usize,
    attributes: FxHashMap<Fact, u32>,
    /// This is added to every time, since the format has none below 0.
    shift_ns: i64,
    first_tick: u64,
    last_tick: u64,
}

/// When the archive's time starts, on the trace's clock and, if that is known, since the Unix
/// epoch.
#[derive(Clone, Copy)]
pub struct Start {
    pub time_ns: i64,
    pub date_ns: Option<i64>,
}

impl Archive {
    /// The archive appears at `anchor` once `fill` has succeeded.
    pub fn write(
        anchor: &Path,
        machine: &str,
        start: Start,
        fill: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        destination::archive(anchor, |paths| {
            fs::create_dir(&paths.folder)?;
            let first_tick = start.time_ns.max(0).cast_unsigned();
            let mut archive = Self {
                definitions: DefinitionWriter::new(
                    File::create(&paths.definitions)?,
                    DEFINITION_CHUNK_LEN,
                ),
                paths,
                failure: Ok(()),
                counts: FxHashMap::default(),
                locations: 0,
                strings: FxHashMap::default(),
                string_bytes: 0,
                attributes: FxHashMap::default(),
                shift_ns: start.time_ns.min(0).saturating_neg(),
                first_tick,
                last_tick: first_tick,
            };
            archive.define(archive.clock(start));
            // Tools take string 0 for the empty one.
            archive.string("");
            fill(&mut archive)?;
            Ok(archive.finish(machine, start)?)
        })
    }

    fn clock(&self, start: Start) -> Definition {
        let early_ns = (start.time_ns + self.shift_ns).cast_unsigned() - self.first_tick;
        let date = start
            .date_ns
            .and_then(|date_ns| u64::try_from(date_ns).ok()?.checked_sub(early_ns));
        Definition::Clock {
            ticks_per_second: 1_000_000_000,
            first_tick: Wide(self.first_tick),
            length: Wide(self.last_tick - self.first_tick),
            date: Some(Wide(date.unwrap_or(UNDEFINED_64))),
        }
    }

    fn finish(self, machine: &str, start: Start) -> io::Result<()> {
        let clock = self.clock(start);
        self.failure?;
        let anchor = Anchor {
            event_chunk_len: EVENT_CHUNK_LEN,
            definition_chunk_len: DEFINITION_CHUNK_LEN,
            locations: self.locations,
            definitions: self.definitions.finish_with_first(&clock)?,
            machine: machine.into(),
            creator: format!("{CREATOR} {}", env!("CARGO_PKG_VERSION")),
        };
        fs::write(
            &self.paths.anchor,
            anchor.to_bytes(RandomState::new().hash_one(self.first_tick)),
        )
    }

    pub fn next_id(&mut self, kind: Id) -> u32 {
        let count = self.counts.entry(kind).or_default();
        std::mem::replace(count, *count + 1)
    }

    pub fn define(&mut self, definition: Definition) {
        if self.failure.is_ok() {
            self.failure = self.definitions.write(&definition);
        }
    }

    /// Defines the next of its kind, and returns the id.
    pub fn add(&mut self, kind: Id, definition: impl FnOnce(u32) -> Definition) -> u32 {
        let id = self.next_id(kind);
        self.define(definition(id));
        id
    }

    /// Returns the id of a string, which it defines if it is new.
    pub fn string(&mut self, text: &str) -> u32 {
        let text = &text[..text.floor_char_boundary(MAX_STRING_LEN)];
        if let Some(id) = self.strings.get(text) {
            return *id;
        }
        self.string_bytes += text.len() + 2 * size_of::<(Box<str>, u32)>();
        if self.string_bytes > MAX_REMEMBERED_BYTES {
            self.strings.clear();
            self.string_bytes = 0;
        }
        let id = self.add(Id::String, |id| Definition::String {
            id,
            text: text.into(),
        });
        self.strings.insert(text.into(), id);
        id
    }

    pub fn text(&mut self, text: &str) -> Value {
        Value::Text(self.string(text))
    }

    /// Pairs a value with the id of the fact's attribute, which it defines on first use.
    pub fn attribute(&mut self, fact: Fact, value: Value) -> (u32, Value) {
        let id = self.attributes.get(&fact).copied().unwrap_or_else(|| {
            let [name, description] = fact.name_and_description().map(|text| self.string(text));
            let value_type = value.value_type();
            let description = Some(description);
            let id = self.add(Id::Attribute, |id| Definition::Attribute {
                id,
                name,
                value_type,
                description,
            });
            self.attributes.insert(fact, id);
            id
        });
        (id, value)
    }

    /// Makes an attribute whose value is a number.
    pub fn number(&mut self, fact: Fact, value: impl Into<u64>) -> (u32, Value) {
        self.attribute(fact, Value::Unsigned(value.into()))
    }

    /// Makes an attribute whose value is a text.
    pub fn words(&mut self, fact: Fact, text: &str) -> (u32, Value) {
        let text = self.text(text);
        self.attribute(fact, text)
    }

    /// Defines a node of the system tree.
    pub fn node(&mut self, name: &str, class: &str, parent: u32) -> u32 {
        let name = self.string(name);
        let class = self.string(class);
        self.add(Id::Node, |id| Definition::SystemNode {
            id,
            name,
            class,
            parent,
        })
    }

    pub fn location_group(&mut self, name: &str, kind: u8, node: u32, creator: u32) -> u32 {
        let name = self.string(name);
        let creator = Some(creator);
        self.add(Id::LocationGroup, |id| Definition::LocationGroup {
            id,
            name,
            kind,
            node,
            creator,
        })
    }

    pub fn group(&mut self, name: &str, kind: u8, paradigm: u8, members: Vec<u64>) -> u32 {
        let name = self.string(name);
        self.add(Id::Group, |id| Definition::Group {
            id,
            name,
            legacy: 0,
            members,
            kind,
            paradigm,
            flags: 0,
        })
    }

    /// Returns the id of a property's name, and the value for the field that OTF2 version 1 had.
    fn property(&mut self, fact: Fact, value: Value) -> (u32, u32) {
        (
            self.string(fact.name_and_description()[0]),
            if let Value::Text(id) = value {
                id
            } else {
                UNDEFINED
            },
        )
    }

    pub fn group_property(&mut self, group: u32, fact: Fact, value: Value) {
        let (name, legacy) = self.property(fact, value);
        self.define(Definition::LocationGroupProperty {
            group,
            name,
            legacy,
            value: Some(value),
        });
    }

    /// Stores a [record](lanescope_model::carried) for the process that is this location group.
    pub fn store_record(&mut self, group: u32, json: &str) {
        let name = format!("{RECORD_PREFIX}{}", self.next_id(Id::Record));
        let [name, text] = [&name, json].map(|text| self.string(text));
        self.define(Definition::LocationGroupProperty {
            group,
            name,
            legacy: text,
            value: Some(Value::Text(text)),
        });
    }

    pub fn location_property(&mut self, location: u64, fact: Fact, value: Value) {
        let (name, legacy) = self.property(fact, value);
        self.define(Definition::LocationProperty {
            location,
            name,
            legacy,
            value: Some(value),
        });
    }

    pub fn region(&mut self, id: u32, region: &Region, (paradigm, role): (u8, u8)) -> Result<()> {
        let Site {
            name,
            file,
            line,
            domain,
            category,
            ..
        } = &*region.site;
        let domain = domain.clone();
        let category = category.clone();
        let flags = if category.as_deref() == Some(lanescope_otf2::meaning::PHASE_CATEGORY) {
            region_flag::PHASE
        } else {
            0
        };
        let description = Description {
            kind: region.work,
            library: region.is_library,
            domain,
            category,
        };
        let definition = Definition::Region {
            id,
            name: self.string(name),
            description: self.string(&serde_json::to_string(&description)?),
            legacy: 0,
            file: file.as_ref().map_or(UNDEFINED, |file| self.string(file)),
            first_line: line.unwrap_or(0),
            last_line: 0,
            canonical_name: self.string(region.canonical_name()),
            role,
            paradigm,
            flags,
        };
        self.define(definition);
        Ok(())
    }

    /// Defines a location, with the events that `fill` gives it. Returns its id.
    pub fn location(
        &mut self,
        name: &str,
        kind: u8,
        group: u32,
        fill: impl FnOnce(&mut Location) -> io::Result<()>,
    ) -> io::Result<u64> {
        let id = self.locations;
        self.locations += 1;
        // All ids are global, so a location's own definitions are empty. Readers still want the
        // file.
        DefinitionWriter::new(
            File::create(self.paths.local_definitions(id))?,
            DEFINITION_CHUNK_LEN,
        )
        .finish()?;
        let events = EventWriter::new(File::create(self.paths.events(id))?, EVENT_CHUNK_LEN);
        let shift_ns = self.shift_ns;
        let mut location = Location::new(self, events, shift_ns);
        fill(&mut location)?;
        let (events, [first_tick, last_tick]) = location.finish()?;
        self.first_tick = self.first_tick.min(first_tick);
        self.last_tick = self.last_tick.max(last_tick);
        let name = self.string(name);
        self.define(Definition::Location {
            id,
            name,
            kind,
            events,
            group,
        });
        std::mem::replace(&mut self.failure, Ok(())).map(|()| id)
    }
}
