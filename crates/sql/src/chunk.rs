//! Rows on their way to SQLite, held as columns, and their packed form for temporary files.

use std::io;

use lanescope_model::table::Type;
use lanescope_model::values::{Data, Values};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::condition::real_ordinal;

/// Some rows of a table. The columns are those that the query uses, any partial results, and
/// then the rowids.
#[derive(Clone)]
pub struct Chunk {
    pub columns: Vec<Values>,
}

impl Chunk {
    pub fn new(kinds: &[Type]) -> Self {
        Self {
            columns: kinds.iter().copied().map(Values::new).collect(),
        }
    }

    pub fn rowids(&self) -> &Values {
        &self.columns[self.columns.len() - 1]
    }

    pub fn without_rowids(mut self) -> Vec<Values> {
        self.columns.pop();
        self.columns
    }

    pub fn len(&self) -> usize {
        self.rowids().len()
    }

    pub fn size_bytes(&self) -> usize {
        self.columns.iter().map(Values::size_bytes).sum()
    }

    pub fn push_row_of(&mut self, other: &Self, row: usize) {
        for (own, others) in self.columns.iter_mut().zip(&other.columns) {
            own.push(&others.cell(row));
        }
    }

    /// Appends the rows that one call of [`Packer::pack`] wrote.
    pub fn unpack(&mut self, packed: &[u8]) -> io::Result<()> {
        let mut input = Input(packed);
        let rows: usize = input.take()?;
        for Values { nulls, data } in &mut self.columns {
            input.numbers(rows, nulls, |flag| flag != 0)?;
            match data {
                Data::Integer(numbers) => input.numbers(rows, numbers, |number| number)?,
                Data::Real(numbers) => {
                    input.numbers(rows, numbers, |bits| f64::from_bits(bits as u64))?;
                }
                Data::Text { codes, words } => {
                    let first = words.count() as u32;
                    for _ in 0..input.take::<usize>()? {
                        words.add(input.take()?);
                    }
                    input.numbers(rows, codes, |code| first + code as u32)?;
                }
            }
        }
        Ok(())
    }
}

/// Divides a chunk's rows into groups that have equal values in some columns.
pub struct Groups {
    /// The group of each row. Not every number below `count` need be in use.
    pub of_row: Vec<u32>,
    pub count: usize,
}

impl Groups {
    /// Splits the rows by one column after another.
    pub fn new<'a>(rows: usize, columns: impl IntoIterator<Item = &'a Values>) -> Self {
        let mut groups = Self {
            of_row: vec![0; rows],
            count: 1,
        };
        for Values { nulls, data } in columns {
            match data {
                Data::Text { codes, words } if groups.count == 1 => {
                    groups.count = words.count() + 1;
                    let null_group = words.count() as u32;
                    for ((group, code), is_null) in groups.of_row.iter_mut().zip(codes).zip(nulls) {
                        *group = if *is_null { null_group } else { *code };
                    }
                }
                Data::Text { codes, .. } => groups.split(nulls, |row| codes[row].into()),
                Data::Integer(numbers) => groups.split(nulls, |row| numbers[row]),
                Data::Real(numbers) => groups.split(nulls, |row| real_ordinal(numbers[row])),
            }
        }
        groups
    }

    pub fn singletons(rows: usize) -> Self {
        Self {
            of_row: (0..rows as u32).collect(),
            count: rows,
        }
    }

    /// Makes each row of the marked groups a group of its own.
    pub fn dissolve(&mut self, is_marked: &[bool]) {
        for group in self
            .of_row
            .iter_mut()
            .filter(|group| is_marked[**group as usize])
        {
            *group = self.count as u32;
            self.count += 1;
        }
    }

    /// Numbers the groups without gaps, in the order of their first rows, and returns those rows.
    pub fn number_by_first_row(&mut self) -> Vec<usize> {
        let mut numbers = vec![None; self.count];
        let mut first_rows = Vec::new();
        for (row, group) in self.of_row.iter_mut().enumerate() {
            *group = *numbers[*group as usize].get_or_insert_with(|| {
                first_rows.push(row);
                first_rows.len() as u32 - 1
            });
        }
        self.count = first_rows.len();
        first_rows
    }

    fn split(&mut self, nulls: &[bool], value: impl Fn(usize) -> i64) {
        let mut numbers = FxHashMap::default();
        let mut previous_key = None;
        let mut number = 0;
        for (row, group) in self.of_row.iter_mut().enumerate() {
            let key = Some((*group, nulls[row], value(row)));
            if key != previous_key {
                let next = numbers.len() as u32;
                number = *numbers.entry(key).or_insert(next);
                previous_key = key;
            }
            *group = number;
        }
        self.count = numbers.len();
    }

    /// Gives the rows of each group in turn, in their order. This is a counting sort.
    pub fn for_each(&self, mut visit: impl FnMut(&[u32])) {
        let mut ends = vec![0_u32; self.count + 1];
        for group in &self.of_row {
            ends[*group as usize + 1] += 1;
        }
        for group in 1..ends.len() {
            ends[group] += ends[group - 1];
        }
        let mut rows = vec![0; self.of_row.len()];
        for (row, group) in (0..).zip(&self.of_row) {
            let end = &mut ends[*group as usize];
            rows[*end as usize] = row;
            *end += 1;
        }
        let mut start = 0;
        for end in &ends[..self.count] {
            if *end as usize > start {
                visit(&rows[start..*end as usize]);
            }
            start = *end as usize;
        }
    }
}

/// Packs any rows of one chunk, a column after another. Numbers take the fewest bytes that span
/// their range, so a column that is constant takes none, and each distinct text is written once.
pub struct Packer<'a> {
    columns: Vec<PackedColumn<'a>>,
    numbers: Vec<i64>,
    /// For each word of a column, its number from 1 among those in use, or 0.
    word_numbers: Vec<u32>,
    used_words: Vec<u32>,
}

struct PackedColumn<'a> {
    values: &'a Values,
    has_nulls: bool,
}

impl<'a> Packer<'a> {
    pub fn new(chunk: &'a Chunk) -> Self {
        let columns = chunk.columns.iter().map(|values| PackedColumn {
            values,
            has_nulls: values
                .nulls
                .iter()
                .fold(false, |any, is_null| any | is_null),
        });
        Self {
            columns: columns.collect(),
            numbers: Vec::new(),
            word_numbers: Vec::new(),
            used_words: Vec::new(),
        }
    }

    pub fn pack(&mut self, rows: &[u32], out: &mut Vec<u8>) {
        put(&rows.len(), out);
        let numbers = &mut self.numbers;
        for PackedColumn { values, has_nulls } in &self.columns {
            let rows = || rows.iter().map(|row| *row as usize);
            if *has_nulls {
                numbers.extend(rows().map(|row| i64::from(values.nulls[row])));
            }
            put_numbers(numbers, out);
            match &values.data {
                Data::Integer(all) => numbers.extend(rows().map(|row| all[row])),
                Data::Real(all) => numbers.extend(rows().map(|row| all[row].to_bits() as i64)),
                Data::Text { codes, words } => {
                    let word_count = words.count().max(self.word_numbers.len());
                    self.word_numbers.resize(word_count, 0);
                    numbers.extend(rows().map(|row| {
                        let number = &mut self.word_numbers[codes[row] as usize];
                        if *number == 0 {
                            self.used_words.push(codes[row]);
                            *number = self.used_words.len() as u32;
                        }
                        i64::from(*number - 1)
                    }));
                    put(&self.used_words.len(), out);
                    for code in self.used_words.drain(..) {
                        self.word_numbers[code as usize] = 0;
                        put(words.get(code), out);
                    }
                }
            }
            put_numbers(numbers, out);
        }
    }
}

/// Comes before a list of numbers, each of which is written as its distance from the least.
#[derive(Serialize, Deserialize)]
struct Spread {
    least: i64,
    bytes_each: u8,
}

fn put(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    postcard::to_io(value, out).expect("a vector takes any bytes");
}

/// Empties `numbers`. An empty list reads back as zeros.
fn put_numbers(numbers: &mut Vec<i64>, out: &mut Vec<u8>) {
    fn put_distances<const BYTES: usize>(numbers: &[i64], least: i64, out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + BYTES * numbers.len(), 0);
        for (bytes, number) in out[start..]
            .as_chunks_mut::<BYTES>()
            .0
            .iter_mut()
            .zip(numbers)
        {
            bytes.copy_from_slice(&number.wrapping_sub(least).to_le_bytes()[..BYTES]);
        }
    }
    let mut least = numbers.first().copied().unwrap_or(0);
    let mut greatest = least;
    for number in &*numbers {
        least = least.min(*number);
        greatest = greatest.max(*number);
    }
    let bytes_each = match greatest.abs_diff(least) {
        0 => 0,
        1..=0xff => 1,
        0x100..=0xffff => 2,
        0x1_0000..=0xffff_ffff => 4,
        _ => 8,
    };
    put(&Spread { least, bytes_each }, out);
    match bytes_each {
        0 => {}
        1 => put_distances::<1>(numbers, least, out),
        2 => put_distances::<2>(numbers, least, out),
        4 => put_distances::<4>(numbers, least, out),
        _ => put_distances::<8>(numbers, least, out),
    }
    numbers.clear();
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take<T: Deserialize<'a>>(&mut self) -> io::Result<T> {
        let (value, rest) = postcard::take_from_bytes(self.0).map_err(io::Error::other)?;
        self.0 = rest;
        Ok(value)
    }

    fn numbers<T: Clone>(
        &mut self,
        count: usize,
        out: &mut Vec<T>,
        convert: impl Fn(i64) -> T,
    ) -> io::Result<()> {
        fn distances<const BYTES: usize>(bytes: &[u8]) -> impl Iterator<Item = i64> {
            bytes.as_chunks::<BYTES>().0.iter().map(|low_bytes| {
                let mut all_bytes = [0; 8];
                all_bytes[..BYTES].copy_from_slice(low_bytes);
                i64::from_le_bytes(all_bytes)
            })
        }
        let Spread { least, bytes_each } = self.take()?;
        let bytes = self.0.split_off(..count * usize::from(bytes_each));
        let bytes = bytes.ok_or(io::ErrorKind::UnexpectedEof)?;
        let value = |distance: i64| convert(least.wrapping_add(distance));
        match bytes_each {
            0 => out.resize(out.len() + count, value(0)),
            1 => out.extend(distances::<1>(bytes).map(value)),
            2 => out.extend(distances::<2>(bytes).map(value)),
            4 => out.extend(distances::<4>(bytes).map(value)),
            _ => out.extend(distances::<8>(bytes).map(value)),
        }
        Ok(())
    }
}
