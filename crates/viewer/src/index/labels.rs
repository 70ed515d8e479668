//! What items are called. One table serves all processes, since the ranks of a job run the same code.

use std::sync::{Mutex, PoisonError};

use lanescope_knowledge::api::without_vendor;
use lanescope_model::Site;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The memory for the names of one kind, past which further ones share a label. A program that invents markers
/// without end so leaves room for its functions and kernels.
const MAX_BYTES: usize = 64 << 20;
const BYTES_PER_ENTRY: usize = 200;
const FURTHER_NAMES: &str = "(further names)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LabelId(pub u32);

impl LabelId {
    /// A search passes over the groups that have the bit of none of its labels.
    pub fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    /// That of a span or an op, or `sample`, `counter` or `cause`.
    pub kind: Box<str>,
    pub name: Box<str>,
    pub file: Option<Box<str>>,
    pub line: Option<u32>,
    pub library: bool,
    /// For a piece of idle time, whose `name` is then the place to blame.
    pub cause: Option<Box<str>>,
    /// What `diff` calls it, if that differs.
    pub alias: Option<Box<str>>,
}

impl Label {
    pub fn new(kind: &str, name: &str) -> Self {
        Self {
            kind: kind.into(),
            name: name.into(),
            ..Self::default()
        }
    }

    pub fn also_called(self, alias: Box<str>) -> Self {
        Self {
            alias: Some(alias).filter(|alias| *alias != self.name),
            ..self
        }
    }

    /// A row of a diff has an API call's name as one of its two vendors spells it.
    pub fn is_like(&self, name: &str) -> bool {
        let alias = self.alias.as_deref();
        *self.name == *name
            || alias == Some(name)
            || &*self.kind == "api" && alias.unwrap_or(&self.name) == without_vendor(name)
    }

    pub fn at(self, location: &Site) -> Self {
        Self {
            file: location.file.clone(),
            line: location.line,
            library: location.is_library,
            ..self
        }
    }
}

#[derive(Default)]
pub struct Interner(Mutex<Known>);

#[derive(Default)]
struct Known {
    ids: FxHashMap<Label, LabelId>,
    bytes_by_kind: FxHashMap<Box<str>, usize>,
}

impl Interner {
    pub fn id(&self, mut label: Label) -> LabelId {
        let Known { ids, bytes_by_kind } =
            &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(id) = ids.get(&label) {
            return *id;
        }
        let bytes = bytes_by_kind.entry(label.kind.clone()).or_default();
        if *bytes > MAX_BYTES {
            label = Label {
                cause: label.cause,
                ..Label::new(&label.kind, FURTHER_NAMES)
            };
        }
        let next = LabelId(ids.len() as u32);
        *ids.entry(label).or_insert_with_key(|label| {
            *bytes +=
                BYTES_PER_ENTRY + 2 * label.name.len() + label.file.as_deref().map_or(0, str::len);
            next
        })
    }

    /// By id.
    pub fn into_labels(self) -> Vec<Label> {
        let mut labels = Vec::from_iter(
            self.0
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner)
                .ids,
        );
        labels.sort_unstable_by_key(|(_, id)| *id);
        labels.into_iter().map(|(label, _)| label).collect()
    }
}
