//! Conditions on one column, which are tested a column at a time.
//!
//! A condition passes exactly the rows that SQLite's own comparison would. Where that cannot be
//! promised, as for a number against a column of text, there is no condition and SQLite does the
//! work.

use std::ffi::CString;
use std::hash::BuildHasher;
use std::ops::RangeInclusive;
use std::sync::Arc;

use lanescope_model::table::Type;
use lanescope_model::values::{Data, Values};
use rusqlite::ffi;
use rusqlite::types::ValueRef;
use rustc_hash::{FxBuildHasher, FxHashSet};

/// A range of [ordinals].
pub type Bounds = RangeInclusive<i64>;

pub const EVERYTHING: Bounds = i64::MIN..=i64::MAX;
pub const NOTHING: Bounds = Bounds::new(i64::MAX, i64::MIN);
/// The ordinal that stands for null. It sorts first, as null does.
pub const NULL_ORDINAL: i64 = i64::MIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// The column's position in its table.
    pub column: usize,
    pub test: Test,
}

/// What a value must be. A null passes only [`Test::Null`].
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Null,
    NotNull,
    Not(Box<Test>),
    /// A number's ordinal lies within these bounds.
    Within(Bounds),
    /// A number's ordinal is one of these.
    Numbers(Arc<FxHashSet<i64>>),
    Text(Comparison, Arc<[u8]>),
    Texts(Arc<FxHashSet<Vec<u8>>>),
    /// A text is one of these once it is [`folded`].
    FoldedTexts(Arc<FxHashSet<Vec<u8>>>),
    Like(CString),
    Glob(CString),
}

impl Test {
    /// The test for `column comparison value`, if there is an exact one.
    pub fn comparing(kind: Type, comparison: Comparison, value: ValueRef) -> Option<Self> {
        match (kind, value) {
            (Type::Text, ValueRef::Text(text)) => Some(Self::Text(comparison, text.into())),
            (Type::Text, _) => None,
            _ => bounds(kind, comparison, value).map(Self::Within),
        }
    }

    fn passes_number(&self, ordinal: i64) -> bool {
        match self {
            Self::NotNull => true,
            Self::Not(test) => !test.passes_number(ordinal),
            Self::Within(bounds) => bounds.contains(&ordinal),
            Self::Numbers(members) => members.contains(&ordinal),
            _ => false,
        }
    }

    pub fn passes_text(&self, text: &str) -> bool {
        match self {
            Self::NotNull => true,
            Self::Not(test) => !test.passes_text(text),
            Self::Text(comparison, other) => {
                let order = text.as_bytes().cmp(other);
                match comparison {
                    Comparison::Equal => order.is_eq(),
                    Comparison::Less => order.is_lt(),
                    Comparison::LessOrEqual => order.is_le(),
                    Comparison::Greater => order.is_gt(),
                    Comparison::GreaterOrEqual => order.is_ge(),
                }
            }
            Self::Texts(members) => members.contains(text.as_bytes()),
            Self::FoldedTexts(members) => members.contains(&folded(text.as_bytes())),
            Self::Like(pattern) => {
                let text = up_to_nul(text.as_bytes());
                // SAFETY: both strings end in a NUL, and outlive the call, which only reads them.
                unsafe { ffi::sqlite3_strlike(pattern.as_ptr(), text.as_ptr(), 0) == 0 }
            }
            Self::Glob(pattern) => {
                let text = up_to_nul(text.as_bytes());
                // SAFETY: both strings end in a NUL, and outlive the call, which only reads them.
                unsafe { ffi::sqlite3_strglob(pattern.as_ptr(), text.as_ptr()) == 0 }
            }
            Self::Null | Self::Within(_) | Self::Numbers(_) => false,
        }
    }

    /// Keeps the rows that pass. `values` has a value for each of `rows`.
    pub fn retain(&self, rows: &mut Vec<u32>, values: &Values) {
        let nulls = &values.nulls;
        match (self, &values.data) {
            (Self::Null, _) => keep(rows, |index| nulls[index]),
            (Self::NotNull, _) => keep(rows, |index| !nulls[index]),
            (Self::Within(bounds), Data::Integer(numbers)) => {
                keep(rows, |index| {
                    !nulls[index] & bounds.contains(&numbers[index])
                });
            }
            (_, Data::Text { codes, words }) => {
                let passes: Vec<_> = words.iter().map(|word| self.passes_text(word)).collect();
                keep(rows, |index| !nulls[index] & passes[codes[index] as usize]);
            }
            _ => {
                let ordinals = ordinals(values);
                keep(rows, |index| {
                    !nulls[index] && self.passes_number(ordinals[index])
                });
            }
        }
    }
}

/// Keeps the rows whose index passes. It has no branch, as the outcomes are hard to predict.
pub fn keep(rows: &mut Vec<u32>, passes: impl Fn(usize) -> bool) {
    let mut kept = 0;
    for index in 0..rows.len() {
        rows[kept] = rows[index];
        kept += usize::from(passes(index));
    }
    rows.truncate(kept);
}

/// What SQLite's patterns see of a text.
pub fn up_to_nul(text: &[u8]) -> CString {
    let start = text.split(|byte| *byte == 0).next().unwrap_or_default();
    CString::new(start).unwrap_or_default()
}

/// Makes two texts equal if any of SQLite's collations (BINARY, NOCASE and RTRIM) might.
pub fn folded(text: &[u8]) -> Vec<u8> {
    let start = up_to_nul(text);
    start.as_bytes().trim_ascii_end().to_ascii_lowercase()
}

/// Each value as an integer, so that one kind of range and index serves every column.
///
/// The ordinals of numbers are in the order of the numbers. A text's ordinal is its hash, which is
/// good only for equality and may be another text's too.
pub fn ordinals(values: &Values) -> Vec<i64> {
    let mut ordinals = match &values.data {
        Data::Integer(numbers) => numbers.clone(),
        Data::Real(numbers) => numbers.iter().copied().map(real_ordinal).collect(),
        Data::Text { codes, words } => {
            let hashes: Vec<_> = (words.iter().map(|word| text_ordinal(word.as_bytes()))).collect();
            codes.iter().map(|code| hashes[*code as usize]).collect()
        }
    };
    for (ordinal, is_null) in ordinals.iter_mut().zip(&values.nulls) {
        *ordinal = if *is_null { NULL_ORDINAL } else { *ordinal };
    }
    ordinals
}

pub fn real_ordinal(number: f64) -> i64 {
    let magnitude = number.abs().to_bits() as i64;
    if number < 0.0 { -magnitude } else { magnitude }
}

fn text_ordinal(text: &[u8]) -> i64 {
    FxBuildHasher.hash_one(text) as i64
}

pub fn intersection(first: &Bounds, second: &Bounds) -> Bounds {
    *first.start().max(second.start())..=*first.end().min(second.end())
}

/// The ordinals for which `column comparison value` holds, if that can be told.
#[inline]
pub fn bounds(kind: Type, comparison: Comparison, value: ValueRef) -> Option<Bounds> {
    // A value may lie between two ordinals, as 2.5 does, or beyond them all.
    let between = |floor: i128, ceiling: i128| {
        let (low, high) = match comparison {
            Comparison::Equal => (ceiling, floor),
            Comparison::Less => (i128::MIN, ceiling.saturating_sub(1)),
            Comparison::LessOrEqual => (i128::MIN, floor),
            Comparison::Greater => (floor.saturating_add(1), i128::MAX),
            Comparison::GreaterOrEqual => (ceiling, i128::MAX),
        };
        let low = i64::try_from(low.max(i64::MIN.into())).ok();
        let high = i64::try_from(high.min(i64::MAX.into())).ok();
        Some(low.zip(high).map_or(NOTHING, |(low, high)| low..=high))
    };
    let at = |ordinal: i64| between(ordinal.into(), ordinal.into());
    match (kind, value) {
        (_, ValueRef::Null) => Some(NOTHING),
        (Type::Integer, ValueRef::Integer(number)) => at(number),
        (Type::Integer, ValueRef::Real(number)) => {
            between(number.floor() as i128, number.ceil() as i128)
        }
        (Type::Real, ValueRef::Real(number)) => at(real_ordinal(number)),
        (Type::Real, ValueRef::Integer(number)) if number as f64 as i128 == number.into() => {
            at(real_ordinal(number as f64))
        }
        (Type::Text, ValueRef::Text(text)) if comparison == Comparison::Equal => {
            at(text_ordinal(text))
        }
        // Against a numeric column SQLite takes a text for the number that it spells. Any other
        // text is greater than every number.
        (Type::Integer | Type::Real, ValueRef::Text(text)) => {
            match str::from_utf8(text).map(str::parse) {
                Ok(Ok(number)) => bounds(kind, comparison, ValueRef::Integer(number)),
                _ if text.iter().any(u8::is_ascii_digit) => None,
                _ => between(i128::MAX, i128::MAX),
            }
        }
        _ => None,
    }
}

/// Collects the members of a list, as in `column IN (…)`.
pub struct Members {
    kind: Type,
    numbers: FxHashSet<i64>,
    texts: FxHashSet<Vec<u8>>,
}

impl Members {
    pub fn new(kind: Type) -> Self {
        Self {
            kind,
            numbers: FxHashSet::default(),
            texts: FxHashSet::default(),
        }
    }

    /// Returns `None` if it cannot be told which of the column's values equal this one.
    pub fn add(&mut self, value: ValueRef) -> Option<()> {
        match (self.kind, value) {
            (_, ValueRef::Null) => {}
            (Type::Text, ValueRef::Text(text)) => _ = self.texts.insert(text.into()),
            (Type::Text, _) => return None,
            _ => self
                .numbers
                .extend(bounds(self.kind, Comparison::Equal, value)?),
        }
        Some(())
    }

    pub fn exact_test(self) -> Test {
        match self.kind {
            Type::Text => Test::Texts(self.texts.into()),
            _ => Test::Numbers(self.numbers.into()),
        }
    }

    /// A test that loses no row under any collation, and so may pass too many. SQLite does not say
    /// which collation a subquery brings to `IN`.
    pub fn loose_test(self) -> Test {
        match self.kind {
            Type::Text => Test::FoldedTexts(Arc::new(
                self.texts.iter().map(|text| folded(text)).collect(),
            )),
            _ => self.exact_test(),
        }
    }
}
