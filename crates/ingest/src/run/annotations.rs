//! What changes a span's row without being part of its entry or exit: late arguments, and rewinds.

use std::num::NonZeroU32;

use lanescope_format::record::arguments::{Item, Role};
use lanescope_format::record::{Number, Text, Value};
use rustc_hash::FxHashMap;

use super::markers::MAX_OPEN;
use lanescope_model::{Batch, Rewind, SpanKind};

/// A span keeps at most this many named arguments. The `parameters` table has them all.
const MAX_NAMES: usize = 64;

/// A span's thread and start, which tell it apart, since no two spans of a thread begin together.
pub type SpanKey = (u32, i64);

/// The arguments that the program has given to spans which are still open.
#[derive(Default)]
pub struct LateArguments {
    /// Each argument is a label and its value.
    by_span: FxHashMap<SpanKey, Vec<[Vec<u8>; 2]>>,
    /// Counts the arguments that found no room.
    pub left_out: u64,
}

pub fn item_of(value: Value) -> Item {
    match value {
        Value::Number(Number::Signed(number)) => Item::Signed(number),
        Value::Number(Number::Unsigned(number)) => Item::Unsigned(number),
        Value::Number(Number::Real(number)) => Item::Real(number),
        Value::Text(text) => Item::Text(text),
    }
}

impl LateArguments {
    /// A later value replaces an earlier one of the same name.
    pub fn set(&mut self, span: SpanKey, name: &[u8], value: Item) {
        if self.by_span.len() >= 2 * MAX_OPEN && !self.by_span.contains_key(&span) {
            self.left_out += 1;
            return;
        }
        let arguments = self.by_span.entry(span).or_default();
        let label = Item::Label(Role::Own, Text(name)).to_vec();
        match arguments.iter().position(|[known, _]| *known == label) {
            Some(place) => arguments[place][1] = value.to_vec(),
            None if arguments.len() < MAX_NAMES => arguments.push([label, value.to_vec()]),
            None => self.left_out += 1,
        }
    }

    pub fn attach(&mut self, batch: &mut Batch) {
        if self.by_span.is_empty() {
            return;
        }
        for span in &mut batch.spans {
            if let Some(late) = self.by_span.remove(&(span.tid, span.start_ns)) {
                let earlier = span
                    .arguments
                    .map(|number| &batch.arguments[number.get() as usize - 1][..]);
                batch
                    .arguments
                    .push([earlier.unwrap_or_default(), &late.as_flattened().concat()].concat());
                span.arguments = NonZeroU32::new(batch.arguments.len() as u32);
            }
        }
    }
}

/// The rewinds of each thread, disjoint and in order of time.
#[derive(Default)]
pub struct Rewinds {
    by_tid: FxHashMap<u32, Vec<Rewind>>,
    pub count: usize,
}

impl Rewinds {
    pub fn add(&mut self, rewind: Rewind) {
        self.by_tid.entry(rewind.tid).or_default().push(rewind);
        self.count += 1;
    }

    /// Puts the rewinds in order and merges those that overlap. Call it once all are added.
    pub fn sort(&mut self) {
        for rewinds in self.by_tid.values_mut() {
            rewinds.sort_by_key(|rewind| rewind.start_ns);
            rewinds.dedup_by(|later, earlier| {
                let overlaps = later.start_ns <= earlier.end_ns;
                earlier.end_ns = if overlaps {
                    earlier.end_ns.max(later.end_ns)
                } else {
                    earlier.end_ns
                };
                overlaps
            });
        }
    }

    pub fn rows(&self) -> Vec<Rewind> {
        let mut rows: Vec<_> = self.by_tid.values().flatten().copied().collect();
        rows.sort_by_key(|rewind| (rewind.start_ns, rewind.tid));
        rows
    }

    pub fn cover(&self, tid: u32, start_ns: i64, end_ns: i64) -> bool {
        self.by_tid.get(&tid).is_some_and(|all| {
            all[..all.partition_point(|rewind| rewind.start_ns <= start_ns)]
                .last()
                .is_some_and(|rewind| end_ns <= rewind.end_ns)
        })
    }

    /// Drops the spans that were rewound. API calls stay, since ops, messages and open files depend
    /// on them.
    pub fn drop_spans(&self, batch: &mut Batch) {
        if self.count > 0 {
            batch.spans.retain(|span| {
                span.kind == SpanKind::Api || !self.cover(span.tid, span.start_ns, span.end_ns)
            });
        }
    }
}
