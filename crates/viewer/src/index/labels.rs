//! What items are called. One list serves all processes, since the ranks of a job run the same
//! code.

use std::ops::Deref;
use std::sync::{Mutex, OnceLock, PoisonError};

use lanescope_analysis::diff;
use lanescope_knowledge::api::without_vendor;
use lanescope_model::{DeviceOp, OpKind, Site, SiteCache, SiteRef, Sites, Span, SpanKind};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The memory allowed for the names of one kind. Past it, further ones share a label. So a program
/// that invents markers without end leaves room for its functions and kernels.
const MAX_BYTES: usize = 64 << 20;
const BYTES_PER_ENTRY: usize = 200;
const FURTHER_NAMES: &str = "(further names)";
/// Past this, a [`Labeller`] forgets what it has worked out.
const MAX_REMEMBERED: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LabelId(pub u32);

impl LabelId {
    /// A search passes over the groups that have the bit of none of its labels.
    pub fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Label {
    /// The kind of a span or an op, or else `sample`, `counter` or `cause`.
    pub kind: Box<str>,
    pub name: Box<str>,
    pub file: Option<Box<str>>,
    pub line: Option<u32>,
    pub library: bool,
    /// The cause of a piece of idle time. Its `name` is then the place to blame.
    pub cause: Option<Box<str>>,
    /// What `diff` calls the item, if that differs from `name`.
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

    /// Takes the file and the line from a site.
    pub fn at(self, location: &Site) -> Self {
        Self {
            file: location.file.clone(),
            line: location.line,
            library: location.is_library,
            ..self
        }
    }

    fn also_called(self, alias: Box<str>) -> Self {
        Self {
            alias: Some(alias).filter(|alias| *alias != self.name),
            ..self
        }
    }

    /// The label that stands in for this one if there is no room for it.
    fn overflow(self) -> Self {
        Self {
            cause: self.cause,
            ..Self::new(&self.kind, FURTHER_NAMES)
        }
    }

    /// Whether a row of a diff with this name counts the label's items. The row of an API call has
    /// the name that one of the two vendors has for it.
    pub fn is_like(&self, name: &str) -> bool {
        let alias = self.alias.as_deref();
        *self.name == *name
            || alias == Some(name)
            || &*self.kind == "api" && alias.unwrap_or(&self.name) == without_vendor(name)
    }
}

/// Numbers labels. A label has the same id while the index is built and when it is read.
pub trait LabelIds {
    fn id(&self, label: Label) -> LabelId;
}

/// The labels of an index that is being built, shared by all workers.
#[derive(Default)]
pub struct Interner(Mutex<Interned>);

#[derive(Default)]
struct Interned {
    ids: FxHashMap<Label, LabelId>,
    bytes_by_kind: FxHashMap<Box<str>, usize>,
}

impl LabelIds for Interner {
    fn id(&self, mut label: Label) -> LabelId {
        let Interned { ids, bytes_by_kind } =
            &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(id) = ids.get(&label) {
            return *id;
        }
        let bytes = bytes_by_kind.entry(label.kind.clone()).or_default();
        if *bytes > MAX_BYTES {
            label = label.overflow();
        }
        let next = LabelId(ids.len() as u32);
        *ids.entry(label).or_insert_with_key(|label| {
            *bytes +=
                BYTES_PER_ENTRY + 2 * label.name.len() + label.file.as_deref().map_or(0, str::len);
            next
        })
    }
}

impl Interner {
    /// Returns the labels in order of their ids.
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

/// The labels of a finished index, as a slice in order of their ids.
pub struct Labels {
    by_id: Vec<Label>,
    /// The ids in order of their labels. They are sorted when an event is first read from the
    /// store.
    sorted: OnceLock<Vec<LabelId>>,
}

impl Labels {
    pub fn new(by_id: Vec<Label>) -> Self {
        Self {
            by_id,
            sorted: OnceLock::new(),
        }
    }

    fn find(&self, label: &Label) -> Option<LabelId> {
        let label_of = |id: &LabelId| &self.by_id[id.0 as usize];
        let sorted = self.sorted.get_or_init(|| {
            let mut ids: Vec<_> = (0..self.by_id.len() as u32).map(LabelId).collect();
            ids.sort_unstable_by_key(label_of);
            ids
        });
        sorted
            .binary_search_by_key(&label, label_of)
            .ok()
            .map(|at| sorted[at])
    }
}

impl Deref for Labels {
    type Target = [Label];

    fn deref(&self) -> &[Label] {
        &self.by_id
    }
}

impl LabelIds for Labels {
    /// The build met every label of the trace, and kept either it or its overflow. Any other gets
    /// an id that no label has, which an answer then reports as damage.
    fn id(&self, label: Label) -> LabelId {
        self.find(&label)
            .or_else(|| self.find(&label.overflow()))
            .unwrap_or(LabelId(u32::MAX))
    }
}

/// What a label depends on, beside its two sites.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Span(SpanKind),
    Op(OpKind, Option<&'static str>),
}

/// Gives spans and ops their labels, and spells out each distinct one only once.
#[derive(Default)]
pub struct Labeller {
    /// The label of an event whose site also gives its line, as a function's does.
    plain: SiteCache<(Kind, LabelId)>,
    /// A number for each site that, unlike a `SiteRef`, holds from one block to the next.
    site_numbers: SiteCache<u64>,
    site_count: u64,
    others: FxHashMap<(Kind, [u64; 2]), LabelId>,
}

impl Labeller {
    #[inline]
    pub fn of_span(&mut self, span: &Span, sites: &Sites, ids: &impl LabelIds) -> LabelId {
        self.get(
            Kind::Span(span.kind),
            sites,
            span.site,
            span.location,
            || {
                let site = &sites[span.site];
                let label = Label::new(span.kind.name(), &site.name).at(&sites[span.location]);
                ids.id(label.also_called(diff::name_of_span(span.kind, site)))
            },
        )
    }

    #[inline]
    pub fn of_op(&mut self, op: &DeviceOp, sites: &Sites, ids: &impl LabelIds) -> LabelId {
        self.get(
            Kind::Op(op.kind, op.direction),
            sites,
            op.site,
            op.location,
            || {
                let site = &sites[op.site];
                let label = Label::new(op.kind.name(), &site.name).at(&sites[op.location]);
                ids.id(label.also_called(diff::name_of_op(op, site)))
            },
        )
    }

    #[inline]
    fn get(
        &mut self,
        kind: Kind,
        sites: &Sites,
        site: SiteRef,
        location: SiteRef,
        spell_out: impl Fn() -> LabelId,
    ) -> LabelId {
        if location == site {
            let (known_kind, id) = self.plain.get(sites, site, |_| (kind, spell_out()));
            if known_kind == kind {
                return id;
            }
        }
        if self.others.len() > MAX_REMEMBERED {
            self.others.clear();
        }
        let numbers = [site, location].map(|site| {
            self.site_numbers.get(sites, site, |_| {
                self.site_count += 1;
                self.site_count
            })
        });
        *self.others.entry((kind, numbers)).or_insert_with(spell_out)
    }
}
