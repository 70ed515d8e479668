//! Holds an archive's global definitions, by their ids.
//!
//! References between them are followed only when they are used, so neither their order nor a
//! missing one matters.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read};

use lanescope_otf2::meaning::{Fact, RECORD_PREFIX};
use lanescope_otf2::{Definition, Entry, Reader, UNDEFINED, Value};
use lanescope_spill::{Block, Spool};
use rustc_hash::FxHashMap;

/// The memory in which strings are held. Further ones go to a temporary file.
const MAX_STRING_BYTES: usize = 24 << 20;
/// The memory allowed for all definitions. Further ones are dropped and counted.
const MAX_BYTES: usize = 128 << 20;
const BYTES_PER_STRING: usize = 48;
const BYTES_PER_DEFINITION: usize = 2 * size_of::<Definition>();

/// The kinds of definition that each have their own range of ids.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DefinitionKind {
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
    definitions: BTreeMap<(DefinitionKind, u64), Definition>,
    /// Each definition's properties, as the id of a name and a value.
    properties: FxHashMap<(DefinitionKind, u64), Vec<(u32, Value)>>,
    /// What each attribute that we know means, by its id.
    facts: FxHashMap<u32, Fact>,
    bytes: usize,
    pub is_damaged: bool,
    /// The number of definitions that were dropped for want of memory.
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
        catalog.facts = catalog
            .all(DefinitionKind::Attribute)
            .filter_map(fact)
            .collect();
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
                self.ticks_per_second = ticks_per_second;
                self.first_tick = first_tick.0;
                return Ok(());
            }
            Definition::LocationGroupProperty {
                group,
                name,
                legacy,
                value,
            } => {
                self.add_property(
                    (DefinitionKind::LocationGroup, group.into()),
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
                    (DefinitionKind::Location, location),
                    name,
                    value.unwrap_or(Value::Text(legacy)),
                );
                return Ok(());
            }
            Definition::Location { id, .. } => (DefinitionKind::Location, id),
            Definition::Attribute { id, .. } => (DefinitionKind::Attribute, id.into()),
            Definition::SystemNode { id, .. } => (DefinitionKind::Node, id.into()),
            Definition::LocationGroup { id, .. } => (DefinitionKind::LocationGroup, id.into()),
            Definition::Region { id, .. } => (DefinitionKind::Region, id.into()),
            Definition::Group {
                id, ref members, ..
            } => {
                self.bytes += size_of_val(&members[..]);
                (DefinitionKind::Group, id.into())
            }
            Definition::MetricMember { id, .. } => (DefinitionKind::MetricMember, id.into()),
            Definition::MetricClass {
                id, ref members, ..
            } => {
                self.bytes += size_of_val(&members.0[..]);
                (DefinitionKind::Metric, id.into())
            }
            Definition::MetricInstance { id, .. } => (DefinitionKind::Metric, id.into()),
            Definition::Comm { id, .. } | Definition::InterComm { id, .. } => {
                (DefinitionKind::Comm, id.into())
            }
            Definition::Parameter { id, .. } => (DefinitionKind::Parameter, id.into()),
            Definition::SourceCodeLocation { id, .. } => (DefinitionKind::Place, id.into()),
            Definition::CallingContext { id, .. } => (DefinitionKind::Context, id.into()),
            Definition::IoFile { id, .. } | Definition::IoDirectory { id, .. } => {
                (DefinitionKind::File, id.into())
            }
            Definition::IoHandle { id, .. } => (DefinitionKind::Handle, id.into()),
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

    fn add_property(&mut self, owner: (DefinitionKind, u64), name: u32, value: Value) {
        self.bytes += BYTES_PER_DEFINITION;
        self.properties
            .entry(owner)
            .or_default()
            .push((name, value));
    }

    /// Makes up a definition for a location whose events are there, but whose own definition was
    /// lost.
    pub fn assume_location(&mut self, id: u64) {
        let location = Definition::Location {
            id,
            name: UNDEFINED,
            kind: 0,
            events: 0,
            group: UNDEFINED,
        };
        self.definitions
            .entry((DefinitionKind::Location, id))
            .or_insert(location);
    }

    pub fn get(&self, table: DefinitionKind, id: u32) -> Option<&Definition> {
        self.definitions.get(&(table, id.into()))
    }

    pub fn location(&self, id: u64) -> Option<&Definition> {
        self.definitions.get(&(DefinitionKind::Location, id))
    }

    /// Returns the definitions of one kind, in the order of their ids.
    pub fn all(&self, table: DefinitionKind) -> impl Iterator<Item = &Definition> {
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

    /// Returns a string, unless it is missing or empty.
    pub fn filled_text(&self, id: u32) -> Option<Cow<'_, str>> {
        self.text(id).filter(|text| !text.is_empty())
    }

    pub fn fact(&self, attribute: u32) -> Option<Fact> {
        self.facts.get(&attribute).copied()
    }

    /// Returns, as JSON, the rows that one of our exports carried for the process that is this
    /// location group.
    pub fn records(&self, group: u32) -> impl Iterator<Item = Cow<'_, str>> {
        let properties = self
            .properties
            .get(&(DefinitionKind::LocationGroup, group.into()))
            .into_iter()
            .flatten();
        properties.filter_map(|(name, value)| match value {
            Value::Text(json) if self.text(*name)?.starts_with(RECORD_PREFIX) => self.text(*json),
            _ => None,
        })
    }

    pub fn properties(&self, table: DefinitionKind, id: u64) -> Facts {
        let properties = self.properties.get(&(table, id)).into_iter().flatten();
        Facts(
            properties
                .filter_map(|(name, value)| Some((Fact::named(&self.text(*name)?)?, *value)))
                .collect(),
        )
    }
}
