//! `lanescope scan`, through which the Python package reads a table. It takes a request as JSON on
//! stdin, and writes Arrow streams to stdout, one after another. The first has only the schema.
//! Each of the others has some rows, in types that the reader must cast to that schema.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use lanescope_export::destination;
use lanescope_export::tables::arrow::{Batcher, Stream};
use lanescope_sql::{RowFilter, Selection};
use serde::Deserialize;

use crate::input;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a run, or another tool's trace
    trace: PathBuf,
}

#[derive(Deserialize)]
struct Request {
    table: String,
    /// All columns are written if none is named.
    columns: Vec<String>,
    filters: Vec<RowFilter>,
    batch_size: NonZeroUsize,
    /// No rows are wanted.
    schema_only: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let request: Request = serde_json::from_reader(io::stdin().lock()).map_err(|cause| {
        anyhow!(
            "cannot scan: {cause}\n  fix: give columns as a list of names, filters as a list like \
             [(\"depth\", \"<\", 3)], and a batch size of 1 or more"
        )
    })?;
    let trace = input::open(&arguments.trace)?;
    let selection = Selection::new(&trace, &request.table, &request.columns, &request.filters)?;
    let columns = selection
        .columns()
        .into_iter()
        .map(|column| (column.name, column.kind));
    let batcher = Batcher::new(columns, request.batch_size.get());
    destination::file(Path::new("-"), |out| {
        Stream::new(&mut *out, &batcher)?.finish()?;
        if !request.schema_only {
            for stream in selection.map(move |columns| batcher.compact_stream(columns))? {
                out.write_all(&stream??)?;
            }
        }
        Ok(())
    })?;
    input::mention_losses(&trace, &arguments.trace);
    Ok(())
}
