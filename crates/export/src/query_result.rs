//! A query's result as Parquet. A column there has one type, and in SQLite each value has its own. So the
//! rows wait in a temporary file until the last of them has been seen.

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use lanescope_model::table::{Cell, Type};
use lanescope_spill::{Block, Spool};
use lanescope_sql::declared_types;
use serde::{Deserialize, Serialize};

use crate::parquet::Rows;

const BLOCK_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
enum Kept<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(&'a str),
}

#[derive(Default)]
pub struct QueryResult {
    names: Vec<String>,
    /// The narrowest that hold all values so far.
    types: Vec<Type>,
    pending: Vec<u8>,
    spool: Spool,
    blocks: Vec<Block>,
}

impl QueryResult {
    /// `sql` is a statement that the trace has accepted.
    pub fn new(sql: &str, names: Vec<String>) -> Self {
        let mut types = declared_types(sql).unwrap_or_default();
        types.resize(names.len(), Type::Integer);
        Self {
            names,
            types,
            ..Self::default()
        }
    }

    pub fn push(&mut self, cells: &[Cell]) -> Result<()> {
        for (cell, kind) in cells.iter().zip(&mut self.types) {
            let kept;
            (kept, *kind) = match cell {
                Cell::Null => (Kept::Null, *kind),
                Cell::Integer(value) => (Kept::Integer(*value), *kind),
                Cell::Real(value) => (
                    Kept::Real(*value),
                    if *kind == Type::Text {
                        Type::Text
                    } else {
                        Type::Real
                    },
                ),
                Cell::Text(text) => (Kept::Text(text), Type::Text),
            };
            postcard::to_io(&kept, &mut self.pending)?;
        }
        if self.pending.len() >= BLOCK_BYTES {
            self.blocks.push(
                self.spool
                    .write(&zstd::bulk::compress(&self.pending, 1)?)
                    .map_err(no_room)?,
            );
            self.pending.clear();
        }
        Ok(())
    }

    pub fn write_parquet(self, out: impl Write + Send) -> Result<()> {
        let Self {
            names,
            types,
            pending,
            spool,
            blocks,
        } = self;
        let mut rows = Rows::new(
            out,
            "result",
            names.iter().map(String::as_str).zip(types.iter().copied()),
        )?;
        let spilled = blocks
            .into_iter()
            .map(|block| zstd::decode_all(&spool.read::<u8>(block)?[..]));
        for block in spilled.chain([Ok(pending)]) {
            let block = block?;
            let (mut rest, mut cells) = (&block[..], Vec::new());
            while !rest.is_empty() {
                for kind in &types {
                    let kept;
                    (kept, rest) = postcard::take_from_bytes(rest)?;
                    cells.push(widened(kept, *kind));
                }
                rows.write(cells.drain(..))?;
            }
        }
        rows.finish()
    }
}

fn no_room(cause: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot keep the result in a temporary file: {cause}\n  fix: set TMPDIR to a folder with free space"
    )
}

fn widened(kept: Kept, kind: Type) -> Cell {
    match (kept, kind) {
        (Kept::Null, _) => Cell::Null,
        (Kept::Integer(value), Type::Integer) => value.into(),
        (Kept::Integer(value), Type::Real) => (value as f64).into(),
        (Kept::Integer(value), Type::Text) => value.to_string().into(),
        (Kept::Real(value), Type::Text) => format!("{value:?}").into(),
        (Kept::Real(value), _) => value.into(),
        (Kept::Text(text), _) => text.into(),
    }
}
