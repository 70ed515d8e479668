//! Numbers for the names and lines of one process, which outlast the batches that they came in.

use lanescope_trace::Site;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Place;
use crate::tally::OVERFLOW_NAME;

const MAX_BYTES: usize = 16 << 20;
const BYTES_PER_ENTRY: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(u32);

impl Name {
    pub const NOTHING_RECORDED: Self = Self(0);
    pub const NO_LAUNCH: Self = Self(1);
    pub const PAUSE: Self = Self(2);
    pub const FURTHER: Self = Self(3);
    pub const BEFORE_FIRST_CALL: Self = Self(4);
}

const FIXED_NAMES: [&str; 5] = [
    "(host code that was not recorded)",
    "(ops with no launch record)",
    "(pause)",
    OVERFLOW_NAME,
    "(before the first call)",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Line {
    file: Name,
    number: Option<u32>,
    pub is_users: bool,
}

/// A [`Place`], in numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Spot {
    pub name: Name,
    pub line: Option<Line>,
}

impl From<Name> for Spot {
    fn from(name: Name) -> Self {
        Self { name, line: None }
    }
}

impl Spot {
    pub fn is_users(self) -> bool {
        self.line.is_some_and(|line| line.is_users)
    }

    /// Takes the line of `other`, unless its own is the user's.
    pub fn or_line_of(self, other: Self) -> Self {
        if self.is_users() || !other.is_users() { self } else { Self { line: other.line, ..self } }
    }
}

pub struct Places {
    texts: Vec<Box<str>>,
    names: FxHashMap<Box<str>, Name>,
    bytes: usize,
}

impl Default for Places {
    fn default() -> Self {
        Self { texts: FIXED_NAMES.map(Into::into).into(), names: FxHashMap::default(), bytes: 0 }
    }
}

impl Places {
    pub fn name(&mut self, text: &str) -> Name {
        match self.names.get(text) {
            Some(name) => *name,
            None if self.bytes > MAX_BYTES => Name::FURTHER,
            None => {
                self.bytes += 2 * text.len() + BYTES_PER_ENTRY;
                self.texts.push(text.into());
                *self.names.entry(text.into()).or_insert(Name(self.texts.len() as u32 - 1))
            }
        }
    }

    pub fn line(&mut self, site: &Site) -> Option<Line> {
        let file = self.name(site.file.as_deref()?);
        (file != Name::FURTHER).then_some(Line { file, number: site.line, is_users: !site.is_library })
    }

    pub fn text(&self, name: Name) -> &str {
        &self.texts[name.0 as usize]
    }

    pub fn place(&self, Spot { name, line }: Spot) -> Place {
        Place {
            name: self.text(name).into(),
            file: line.map(|line| self.text(line.file).into()),
            line: line.and_then(|line| line.number),
        }
    }
}
