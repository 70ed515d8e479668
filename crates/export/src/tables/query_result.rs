//! A query's result as Parquet or Arrow. A column there has one type, while in SQLite each value
//! has its own. So the rows wait until the last has been seen, in a temporary file if they are
//! many.

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use lanescope_model::table::{Cell, Type};
use lanescope_model::values::Values;
use lanescope_spill::{Block, Spool};
use serde::{Deserialize, Serialize};

use super::arrow::{Batcher, Stream};
use super::parquet::{Encoder, GROUP_ROWS};

/// The memory allowed for rows. Past it they go to the file.
const MAX_HELD_BYTES: usize = 8 << 20;
/// A row group or a batch ends early once it is this large.
const MAX_PART_BYTES: usize = 32 << 20;

/// A cell, in the form in which it waits.
#[derive(Serialize, Deserialize)]
enum Stored<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(&'a str),
}

#[derive(Default)]
pub struct QueryResult {
    names: Vec<String>,
    /// For each column, the narrowest type that holds all its values so far.
    types: Vec<Type>,
    held: Vec<u8>,
    spool: Spool,
    spilled: Vec<Block>,
}

impl QueryResult {
    /// `types` are those that are known before any row. A column with none starts as an integer.
    pub fn new(names: Vec<String>, mut types: Vec<Type>) -> Self {
        types.resize(names.len(), Type::Integer);
        Self {
            names,
            types,
            ..Self::default()
        }
    }

    pub fn push(&mut self, cells: &[Cell]) -> Result<()> {
        for (cell, kind) in cells.iter().zip(&mut self.types) {
            let stored = match cell {
                Cell::Null => Stored::Null,
                Cell::Integer(value) => Stored::Integer(*value),
                Cell::Real(value) => Stored::Real(*value),
                Cell::Text(text) => Stored::Text(text),
            };
            match (cell, *kind) {
                (Cell::Text(_), _) => *kind = Type::Text,
                (Cell::Real(_), Type::Integer) => *kind = Type::Real,
                _ => {}
            }
            postcard::to_io(&stored, &mut self.held)?;
        }
        if self.held.len() >= MAX_HELD_BYTES {
            let compressed = zstd::bulk::compress(&self.held, 1)?;
            self.spilled
                .push(self.spool.write(&compressed).map_err(no_room)?);
            self.held.clear();
        }
        Ok(())
    }

    pub fn write_parquet(self, out: impl Write + Send) -> Result<()> {
        let encoder = Encoder::new("result", self.columns())?;
        let mut file = encoder.start_file(out)?;
        self.for_each_part(GROUP_ROWS, |columns| {
            let mut group = encoder.start_group()?;
            group.write(columns)?;
            group.finish()?.append_to(&mut file)
        })?;
        Ok(file.into_inner()?.flush()?)
    }

    /// Writes Arrow's streaming format, in batches of at most `batch_rows`.
    pub fn write_arrow(self, out: impl Write, batch_rows: usize) -> Result<()> {
        let batcher = Batcher::new(self.columns(), batch_rows);
        let mut stream = Stream::new(out, &batcher)?;
        self.for_each_part(batch_rows, |columns| {
            Ok(stream.write(&batcher.batches(columns)?)?)
        })?;
        Ok(stream.finish()?)
    }

    fn columns(&self) -> impl Iterator<Item = (&str, Type)> + Clone {
        self.names
            .iter()
            .map(String::as_str)
            .zip(self.types.iter().copied())
    }

    fn for_each_part(
        self,
        max_rows: usize,
        mut take: impl FnMut(Vec<Values>) -> Result<()>,
    ) -> Result<()> {
        let empty = || {
            self.types
                .iter()
                .copied()
                .map(Values::new)
                .collect::<Vec<_>>()
        };
        let spilled = (self.spilled.iter())
            .map(|block| zstd::decode_all(&self.spool.read::<u8>(*block)?[..]));
        let mut columns = empty();
        let mut rows = 0;
        let mut bytes = 0;
        for block in spilled.chain([Ok(self.held)]) {
            let block = block?;
            let mut unread = &block[..];
            while !unread.is_empty() {
                for (values, kind) in columns.iter_mut().zip(&self.types) {
                    let (stored, rest) = postcard::take_from_bytes(unread)?;
                    values.push(&widened(stored, *kind));
                    bytes += unread.len() - rest.len();
                    unread = rest;
                }
                rows += 1;
                if rows == max_rows || bytes >= MAX_PART_BYTES {
                    take(std::mem::replace(&mut columns, empty()))?;
                    rows = 0;
                    bytes = 0;
                }
            }
        }
        if rows > 0 { take(columns) } else { Ok(()) }
    }
}

fn no_room(cause: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot keep the result in a temporary file: {cause}\n  fix: set TMPDIR to a folder with free space"
    )
}

fn widened(stored: Stored, kind: Type) -> Cell {
    match (stored, kind) {
        (Stored::Null, _) => Cell::Null,
        (Stored::Integer(value), Type::Integer) => value.into(),
        (Stored::Integer(value), Type::Real) => (value as f64).into(),
        (Stored::Integer(value), Type::Text) => value.to_string().into(),
        (Stored::Real(value), Type::Text) => format!("{value:?}").into(),
        (Stored::Real(value), _) => value.into(),
        (Stored::Text(text), _) => text.into(),
    }
}
