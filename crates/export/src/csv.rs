//! CSV, for exports and for queries.

use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_model::Batch;
use lanescope_model::table::{Cell, Table};
use lanescope_store::Trace;

use crate::{LeftOut, TableWriter};

/// Writes a folder with a file for each table, so no row is left out.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    crate::write_tables::<Writer>(trace, window, path)?;
    Ok(LeftOut::default())
}

pub struct Rows<W: Write> {
    csv: csv::Writer<W>,
    field: Vec<u8>,
}

impl<W: Write> Rows<W> {
    pub fn new(out: W) -> Self {
        Self {
            csv: csv::Writer::from_writer(out),
            field: Vec::new(),
        }
    }

    /// Text that a spreadsheet would run as a formula gets an apostrophe in front.
    pub fn write<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        for cell in cells {
            self.field.clear();
            match cell {
                Cell::Null => {}
                // As in SQL, where it is null.
                Cell::Real(value) if value.is_nan() => {}
                Cell::Integer(value) => write!(self.field, "{value}")?,
                Cell::Real(value) => write!(self.field, "{value:?}")?,
                Cell::Text(text) => {
                    self.field
                        .extend(lanescope_model::text::is_formula(&text).then_some(b'\''));
                    self.field.extend(text.as_bytes());
                }
            }
            self.csv.write_field(&self.field).map_err(into_io)?;
        }
        self.csv.write_record(None::<&[u8]>).map_err(into_io)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.csv.flush()
    }
}

/// Keeps the kind, so that a closed pipe is still known for one.
fn into_io(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}

pub(crate) struct Writer {
    table: &'static Table,
    rows: Rows<File>,
}

impl TableWriter for Writer {
    const EXTENSION: &str = "csv";

    fn create(table: &'static Table, path: &Path) -> Result<Self> {
        let mut rows = Rows::new(File::create(path)?);
        rows.write(table.columns.iter().map(|column| column.name.into()))?;
        Ok(Self { table, rows })
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        for row in 0..(self.table.rows)(batch) {
            self.rows.write(
                self.table
                    .columns
                    .iter()
                    .map(|column| (column.cell)(batch, row)),
            )?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        Ok(self.rows.flush()?)
    }
}
