//! Translates one location's own ids and ticks into the archive's ids and nanoseconds.

use std::io::Read;

use lanescope_otf2::codes::mapping;
use lanescope_otf2::{Entry, LocalDefinition, Reader, Value};
use rustc_hash::FxHashMap;

use super::catalog::Catalog;
use crate::MAX_TIME_NS;

/// The most mapped ids and clock offsets that one location may have together.
const MAX_ENTRIES: usize = 1 << 22;
const NS_PER_SECOND: i128 = 1_000_000_000;

#[derive(Default)]
pub struct Local {
    /// The global id for each kind of mapping and local id, where the two differ.
    ids: FxHashMap<(u8, u32), u32>,
    /// Times in ticks, rising, with what to add at each.
    offsets: Vec<(u64, i64)>,
    ticks_per_second: i128,
    /// The tick that is subtracted from every time. It is 0 unless times would not fit otherwise.
    zero: i128,
    pub is_damaged: bool,
}

impl Local {
    pub fn new(catalog: &Catalog) -> Self {
        let ticks_per_second = if catalog.ticks_per_second > 0 {
            catalog.ticks_per_second.into()
        } else {
            NS_PER_SECOND
        };
        let first_tick = i128::from(catalog.first_tick);
        let fits = first_tick * NS_PER_SECOND / ticks_per_second
            < i128::from(MAX_TIME_NS - MAX_TIME_NS / 16);
        Self {
            ticks_per_second,
            zero: if fits { 0 } else { first_tick },
            ..Self::default()
        }
    }

    pub fn read(&mut self, input: impl Read, chunk_len: usize) {
        for entry in Reader::of_definitions(input, chunk_len) {
            let has_room = self.ids.len() + self.offsets.len() < MAX_ENTRIES;
            match entry {
                Entry::Record(LocalDefinition::Mapping { kind, ids }) if has_room => {
                    let changed = ids.0.into_iter().filter(|(own, global)| own != global);
                    self.ids
                        .extend(changed.map(|(own, global)| ((kind, own as u32), global as u32)));
                }
                Entry::Record(LocalDefinition::ClockOffset { time, offset, .. })
                    if has_room && self.offsets.last().is_none_or(|(last, _)| *last < time.0) =>
                {
                    self.offsets.push((time.0, offset));
                }
                Entry::Record(_) | Entry::Damage => self.is_damaged = true,
                Entry::Time(_) | Entry::Unknown => {}
            }
        }
    }

    /// Returns the global id for a local one.
    pub fn id(&self, kind: u8, own: u32) -> u32 {
        self.ids.get(&(kind, own)).copied().unwrap_or(own)
    }

    pub fn value(&self, value: Value) -> Value {
        match value {
            Value::Text(id) => Value::Text(self.id(mapping::STRING, id)),
            Value::Place(id) => Value::Place(self.id(mapping::SOURCE_CODE_LOCATION, id)),
            _ => value,
        }
    }

    /// Converts a time, or returns `None` if it cannot be right.
    pub fn nanoseconds(&self, tick: u64) -> Option<i64> {
        let ticks = i128::from(tick) + self.offset(tick) - self.zero;
        let time_ns = if self.ticks_per_second == NS_PER_SECOND {
            ticks
        } else {
            ticks * NS_PER_SECOND / self.ticks_per_second
        };
        (time_ns.unsigned_abs() <= MAX_TIME_NS.into()).then_some(time_ns as i64)
    }

    /// Returns the clock's offset at a time, on the line through the two nearest that were
    /// measured. As in libotf2, a single offset has no effect.
    fn offset(&self, tick: u64) -> i128 {
        if self.offsets.len() < 2 {
            return 0;
        }
        let next = self
            .offsets
            .partition_point(|(time, _)| *time < tick)
            .clamp(1, self.offsets.len() - 1);
        let [(from, first), (to, second)] = [next - 1, next].map(|at| {
            (
                i128::from(self.offsets[at].0),
                i128::from(self.offsets[at].1),
            )
        });
        let slope = (second - first) as f64 / (to - from) as f64;
        first + i128::from((slope * (i128::from(tick) - from) as f64).round_ties_even() as i64)
    }
}
