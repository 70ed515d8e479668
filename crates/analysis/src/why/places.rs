//! Numbers for the names and lines of one process, which outlast the batches that they came in.

use std::cell::RefCell;
use std::io;

use lanescope_model::Site;
use lanescope_spill::{Cursor, List};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Place;
use crate::tally::OVERFLOW_NAME;

const MAX_BYTES: usize = 16 << 20;
const BYTES_PER_ENTRY: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(u32);

/// Numbers the devices of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId(u32);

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
        if self.is_users() || !other.is_users() {
            self
        } else {
            Self {
                line: other.line,
                ..self
            }
        }
    }
}

/// A text keeps its number while it is remembered, and gets another if it comes again after [`MAX_BYTES`] of other
/// texts. So sums are merged by text before they are shown.
pub struct Places {
    texts: List<Box<str>>,
    cursor: RefCell<Cursor<Box<str>>>,
    /// The latest texts, which [`Self::flush`] has yet to move to `texts`.
    fresh: Vec<Box<str>>,
    remembered: FxHashMap<Box<str>, Name>,
    remembered_bytes: usize,
    devices: Vec<Box<str>>,
}

impl Default for Places {
    fn default() -> Self {
        Self {
            texts: List::default(),
            cursor: RefCell::default(),
            fresh: FIXED_NAMES.map(Into::into).into(),
            remembered: FxHashMap::default(),
            remembered_bytes: 0,
            devices: Vec::new(),
        }
    }
}

impl Places {
    pub fn name(&mut self, text: &str) -> Name {
        self.remembered.get(text).copied().unwrap_or_else(|| {
            let name = Name((self.texts.len() + self.fresh.len()) as u32);
            self.fresh.push(text.into());
            self.remembered.insert(text.into(), name);
            self.remembered_bytes += text.len() + BYTES_PER_ENTRY;
            name
        })
    }

    /// Keeps the memory bounded, if it is called after each batch.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.remembered_bytes > MAX_BYTES {
            self.remembered.clear();
            self.remembered_bytes = 0;
        }
        self.fresh
            .drain(..)
            .try_for_each(|text| self.texts.push(text))
    }

    pub fn device(&mut self, label: &str) -> DeviceId {
        DeviceId(
            self.devices
                .iter()
                .position(|known| **known == *label)
                .unwrap_or_else(|| {
                    self.devices.push(label.into());
                    self.devices.len() - 1
                }) as u32,
        )
    }

    pub fn device_text(&self, device: DeviceId) -> &str {
        &self.devices[device.0 as usize]
    }

    pub fn line(&mut self, site: &Site) -> Option<Line> {
        Some(Line {
            file: self.name(site.file.as_deref()?),
            number: site.line,
            is_users: !site.is_library,
        })
    }

    fn text(&self, Name(number): Name) -> io::Result<String> {
        Ok(match (number as usize).checked_sub(self.texts.len()) {
            Some(index) => self.fresh[index].to_string(),
            None => self
                .cursor
                .borrow_mut()
                .get(&self.texts, number as usize)?
                .to_string(),
        })
    }

    pub fn place(&self, Spot { name, line }: Spot) -> io::Result<Place> {
        Ok(Place {
            name: self.text(name)?,
            file: line.map(|line| self.text(line.file)).transpose()?,
            line: line.and_then(|line| line.number),
        })
    }
}

impl Place {
    /// Whether it stands for all the places that were too small to keep apart.
    pub(super) fn is_overflow(&self) -> bool {
        self.name == OVERFLOW_NAME
    }
}
