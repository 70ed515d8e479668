//! One column's values for many rows, which is the form that SQL, Arrow and Parquet work on.
//!
//! Text is held as codes into a list of words, so a name is compared, hashed or copied once for
//! all the rows that share it.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::table::{Cell, Type};

#[derive(Clone, Debug)]
pub struct Values {
    /// Which rows are null. Such a row still has a place in `data`, which holds 0.
    pub nulls: Vec<bool>,
    pub data: Data,
}

#[derive(Clone, Debug)]
pub enum Data {
    Integer(Vec<i64>),
    Real(Vec<f64>),
    Text { codes: Vec<u32>, words: Words },
}

/// Strings that lie end to end and are numbered from 0. Word 0 is always the empty one.
#[derive(Clone, Debug)]
pub struct Words {
    text: String,
    /// Where each word starts, and then where the last one ends.
    offsets: Vec<usize>,
}

impl Default for Words {
    fn default() -> Self {
        Self {
            text: String::new(),
            offsets: vec![0, 0],
        }
    }
}

impl Words {
    /// Adds a word, even if an equal one is there, and returns its code.
    pub fn add(&mut self, word: &str) -> u32 {
        self.text.push_str(word);
        self.offsets.push(self.text.len());
        self.count() as u32 - 1
    }

    #[inline]
    pub fn get(&self, code: u32) -> &str {
        &self.text[self.offsets[code as usize]..self.offsets[code as usize + 1]]
    }

    pub fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.count() as u32).map(|code| self.get(code))
    }
}

impl Values {
    pub fn new(kind: Type) -> Self {
        let data = match kind {
            Type::Integer => Data::Integer(Vec::new()),
            Type::Real => Data::Real(Vec::new()),
            Type::Text => Data::Text {
                codes: Vec::new(),
                words: Words::default(),
            },
        };
        Self {
            nulls: Vec::new(),
            data,
        }
    }

    pub fn len(&self) -> usize {
        self.nulls.len()
    }

    pub fn is_empty(&self) -> bool {
        self.nulls.is_empty()
    }

    #[inline]
    pub fn cell(&self, row: usize) -> Cell<'_> {
        match &self.data {
            _ if self.nulls[row] => Cell::Null,
            Data::Integer(numbers) => Cell::Integer(numbers[row]),
            Data::Real(numbers) => Cell::Real(numbers[row]),
            Data::Text { codes, words } => Cell::Text(words.get(codes[row]).into()),
        }
    }

    /// Appends a cell that is null or of the column's type.
    pub fn push(&mut self, cell: &Cell) {
        self.nulls.push(matches!(cell, Cell::Null));
        match &mut self.data {
            Data::Integer(numbers) => numbers.push(cell.as_integer().unwrap_or(0)),
            Data::Real(numbers) => numbers.push(cell.as_real().unwrap_or(0.0)),
            Data::Text { codes, words } => {
                codes.push(cell.as_text().map_or(0, |text| words.add(text)));
            }
        }
    }

    /// About how much memory the values take.
    pub fn size_bytes(&self) -> usize {
        match &self.data {
            Data::Text { words, .. } => 5 * self.len() + 8 * words.count() + words.text.len(),
            _ => 9 * self.len(),
        }
    }
}

/// Collects one column of a batch. Equal texts get equal codes.
pub(crate) struct Gatherer<'a> {
    values: Values,
    codes: WordCodes<'a>,
}

impl<'a> Gatherer<'a> {
    pub fn new(kind: Type, rows: usize) -> Self {
        let mut values = Values::new(kind);
        let mut codes = WordCodes::default();
        values.nulls.reserve(rows);
        match &mut values.data {
            Data::Integer(numbers) => numbers.reserve(rows),
            Data::Real(numbers) => numbers.reserve(rows),
            Data::Text { codes: held, .. } => {
                held.reserve(rows);
                codes.by_address = vec![("", 0); rows.next_power_of_two().min(MAX_ADDRESSES)];
            }
        }
        Self { values, codes }
    }

    /// Appends the cells of some rows. Each column inlines this with its own `kind` and `cell`,
    /// which leaves one plain loop with no call in it.
    #[inline(always)]
    pub fn extend(&mut self, kind: Type, rows: &[u32], cell: impl Fn(usize) -> Cell<'a>) {
        let Values { nulls, data } = &mut self.values;
        let first = nulls.len();
        nulls.resize(first + rows.len(), false);
        let rows = rows.iter().zip(&mut nulls[first..]);
        let cells = rows.map(|(row, is_null)| {
            let cell = cell(*row as usize);
            if matches!(cell, Cell::Null) {
                *is_null = true;
            }
            cell
        });
        match (kind, data) {
            (Type::Integer, Data::Integer(numbers)) => {
                numbers.extend(cells.map(|cell| cell.as_integer().unwrap_or(0)));
            }
            (Type::Real, Data::Real(numbers)) => {
                numbers.extend(cells.map(|cell| cell.as_real().unwrap_or(0.0)));
            }
            (Type::Text, Data::Text { codes, words }) => {
                codes.extend(cells.map(|cell| match cell {
                    Cell::Text(Cow::Borrowed(text)) => self.codes.of_borrowed(text, words),
                    Cell::Text(text) => self.codes.of(text, words),
                    _ => 0,
                }));
            }
            _ => unreachable!("a column is gathered as its own type"),
        }
    }

    pub fn finish(self) -> Values {
        self.values
    }
}

const MAX_ADDRESSES: usize = 2048;

/// Finds the code of a text. Rows that share a site borrow the very same string, so its address
/// mostly gives the code, and its bytes are hashed only when that fails.
#[derive(Default)]
struct WordCodes<'a> {
    /// The last text seen for each hash of an address. The length is a power of two.
    by_address: Vec<(&'a str, u32)>,
    by_content: FxHashMap<Cow<'a, str>, u32>,
}

impl<'a> WordCodes<'a> {
    #[inline(always)]
    fn of_borrowed(&mut self, text: &'a str, words: &mut Words) -> u32 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = (text.as_ptr().addr() as u64).wrapping_mul(GOLDEN_RATIO) >> 40;
        let slot = hash as usize & (self.by_address.len() - 1);
        if !std::ptr::eq(self.by_address[slot].0, text) {
            self.by_address[slot] = (text, self.of(text.into(), words));
        }
        self.by_address[slot].1
    }

    #[inline(never)]
    fn of(&mut self, text: Cow<'a, str>, words: &mut Words) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let entry = self.by_content.entry(text);
        *entry.or_insert_with_key(|text| words.add(text))
    }
}
