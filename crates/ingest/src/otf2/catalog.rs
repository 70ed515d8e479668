//! An archive's global definitions, by their ids. They refer to each other only when they are used, so neither
//! their order nor a missing one matters.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read};

use lanescope_otf2::meaning::{Fact, RECORD_PREFIX};
use lanescope_otf2::{Definition, Entry, Reader, UNDEFINED, Value};
use lanescope_spill::{Block, Spool};
use rustc_hash::FxHashMap;

/// Further strings wait in a file.
const MAX_STRING_BYTES: usize = 24 << 20;
const MAX_BYTES: usize = 128 << 20;
const BYTES_PER_STRING: usize = 48;
const BYTES_PER_DEFINITION: usize = 2 * size_of::<Definition>();

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Table {
    Attribute,
    Node,
    LocationGroup,
    Location,
    Region,
    Group,
    MetricMember,
    Metric,
    Comm,
    Parameter,
    Place,
    Context,
    File,
    Handle,
}

/// An event's attributes or a definition's properties, as far as they mean something to us.
#[derive(Default)]
pub struct Facts(pub Vec<(Fact, Value)>);

impl Facts {
    pub fn get(&self, wanted: Fact) -> Option<Value> {
        self.0
            .iter()
            .find(|(fact, _)| *fact == wanted)
            .map(|(_, value)| *value)
    }

    pub fn number<T: TryFrom<u64>>(&self, fact: Fact) -> Option<T> {
        self.get(fact)?.unsigned()?.try_into().ok()
    }

    pub fn text<'a>(&self, fact: Fact, catalog: &'a Catalog) -> Option<Cow<'a, str>> {
        if let Value::Text(id) = self.get(fact)? {
            catalog.text(id)
        } else {
            None
        }
    }
}

enum Text {
    Held(Box<str>),
    Spooled(Block),
}

#[derive(Default)]
pub struct Catalog {
    pub ticks_per_second: u64,
    pub first_tick: u64,
    strings: FxHashMap<u32, Text>,
    spool: Spool,
    definitions: BTreeMap<(Table, u64), Definition>,
    /// The ids of their names, and their values.
    properties: FxHashMap<(Table, u64), Vec<(u32, Value)>>,
    /// By the id of the attribute.
    facts: FxHashMap<u32, Fact>,
    bytes: usize,
    pub is_damaged: bool,
    /// For want of memory.
    pub dropped: u64,
}

impl Catalog {
    pub fn read(input: impl Read, chunk_len: usize) -> io::Result<Self> {
        let mut catalog = Self::default();
        for entry in Reader::of_definitions(input, chunk_len) {
            match entry {
                Entry::Record(_) if catalog.bytes > MAX_BYTES => catalog.dropped += 1,
                Entry::Record(definition) => catalog.add(definition)?,
                Entry::Damage => catalog.is_damaged = true,
                Entry::Time(_) | Entry::Unknown => {}
            }
        }
        let fact = |attribute: &Definition| match attribute {
            Definition::Attribute { id, name, .. } => {
                Some((*id, Fact::named(&catalog.text(*name)?)?))
            }
            _ => None,
        };
        catalog.facts = catalog.all(Table::Attribute).filter_map(fact).collect();
        Ok(catalog)
    }

    fn add(&mut self, definition: Definition) -> io::Result<()> {
        let (table, id) = match definition {
            Definition::String { id, text } => return self.add_string(id, text),
            Definition::Clock {
                ticks_per_second,
                first_tick,
                ..
            } => {
                (self.ticks_per_second, self.first_tick) = (ticks_per_second, first_tick.0);
                return Ok(());
            }
            Definition::LocationGroupProperty {
                group,
                name,
                legacy,
                value,
            } => {
                self.add_property(
                    (Table::LocationGroup, group.into()),
                    name,
                    value.unwrap_or(Value::Text(legacy)),
                );
                return Ok(());
            }
            Definition::LocationProperty {
                location,
                name,
                legacy,
                value,
            } => {
                self.add_property(
                    (Table::Location, location),
                    name,
                    value.unwrap_or(Value::Text(legacy)),
                );
                return Ok(());
            }
            Definition::Location { id, .. } => (Table::Location, id),
            Definition::Attribute { id, .. } => (Table::Attribute, id.into()),
            Definition::SystemNode { id, .. } => (Table::Node, id.into()),
            Definition::LocationGroup { id, .. } => (Table::LocationGroup, id.into()),
            Definition::Region { id, .. } => (Table::Region, id.into()),
            Definition::Group {
                id, ref members, ..
            } => {
                self.bytes += size_of_val(&members[..]);
                (Table::Group, id.into())
            }
            Definition::MetricMember { id, .. } => (Table::MetricMember, id.into()),
            Definition::MetricClass {
                id, ref members, ..
            } => {
                self.bytes += size_of_val(&members.0[..]);
                (Table::Metric, id.into())
            }
            Definition::MetricInstance { id, .. } => (Table::Metric, id.into()),
            Definition::Comm { id, .. } | Definition::InterComm { id, .. } => {
                (Table::Comm, id.into())
            }
            Definition::Parameter { id, .. } => (Table::Parameter, id.into()),
            Definition::SourceCodeLocation { id, .. } => (Table::Place, id.into()),
            Definition::CallingContext { id, .. } => (Table::Context, id.into()),
            Definition::IoFile { id, .. } | Definition::IoDirectory { id, .. } => {
                (Table::File, id.into())
            }
            Definition::IoHandle { id, .. } => (Table::Handle, id.into()),
            _ => return Ok(()),
        };
        self.bytes += BYTES_PER_DEFINITION;
        self.definitions.insert((table, id), definition);
        Ok(())
    }

    fn add_string(&mut self, id: u32, text: String) -> io::Result<()> {
        self.bytes += BYTES_PER_STRING;
        let text = if self.bytes < MAX_STRING_BYTES {
            self.bytes += text.len();
            Text::Held(text.into())
        } else {
            Text::Spooled(self.spool.write(&[text])?)
        };
        self.strings.insert(id, text);
        Ok(())
    }

    fn add_property(&mut self, owner: (Table, u64), name: u32, value: Value) {
        self.bytes += BYTES_PER_DEFINITION;
        self.properties
            .entry(owner)
            .or_default()
            .push((name, value));
    }

    /// For a location whose events are there, but whose definition was lost.
    pub fn assume_location(&mut self, id: u64) {
        let location = Definition::Location {
            id,
            name: UNDEFINED,
            kind: 0,
            events: 0,
            group: UNDEFINED,
        };
        self.definitions
            .entry((Table::Location, id))
            .or_insert(location);
    }

    pub fn get(&self, table: Table, id: u32) -> Option<&Definition> {
        self.definitions.get(&(table, id.into()))
    }

    pub fn location(&self, id: u64) -> Option<&Definition> {
        self.definitions.get(&(Table::Location, id))
    }

    /// In the order of their ids.
    pub fn all(&self, table: Table) -> impl Iterator<Item = &Definition> {
        self.definitions
            .range((table, 0)..=(table, u64::MAX))
            .map(|(_, definition)| definition)
    }

    pub fn text(&self, id: u32) -> Option<Cow<'_, str>> {
        match self.strings.get(&id)? {
            Text::Held(text) => Some(Cow::Borrowed(text)),
            Text::Spooled(block) => self
                .spool
                .read::<String>(*block)
                .ok()?
                .pop()
                .map(Cow::Owned),
        }
    }

    pub fn name(&self, id: u32) -> Cow<'_, str> {
        self.text(id).unwrap_or("(unknown)".into())
    }

    /// `None` for an empty one too.
    pub fn filled_text(&self, id: u32) -> Option<Cow<'_, str>> {
        self.text(id).filter(|text| !text.is_empty())
    }

    pub fn fact(&self, attribute: u32) -> Option<Fact> {
        self.facts.get(&attribute).copied()
    }

    /// The rows that one of our exports carried for the process that is this location group, as JSON.
    pub fn records(&self, group: u32) -> impl Iterator<Item = Cow<'_, str>> {
        let properties = self
            .properties
            .get(&(Table::LocationGroup, group.into()))
            .into_iter()
            .flatten();
        properties.filter_map(|(name, value)| match value {
            Value::Text(json) if self.text(*name)?.starts_with(RECORD_PREFIX) => self.text(*json),
            _ => None,
        })
    }

    pub fn properties(&self, table: Table, id: u64) -> Facts {
        let properties = self.properties.get(&(table, id)).into_iter().flatten();
        Facts(
            properties
                .filter_map(|(name, value)| Some((Fact::named(&self.text(*name)?)?, *value)))
                .collect(),
        )
    }
}
