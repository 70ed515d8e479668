//! CSV, for exports and for queries.

use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_model::table::{Cell, Table};
use lanescope_model::text::is_formula;
use lanescope_store::Trace;

use super::{Format, Selected};
use crate::LeftOut;

/// Writes a folder with a file for each table.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    super::write_folder::<Csv>(trace, window, path)?;
    Ok(LeftOut::default())
}

/// Writes cells as lines of CSV.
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
                // SQL shows it as null too.
                Cell::Real(value) if value.is_nan() => {}
                Cell::Integer(value) => self
                    .field
                    .extend(itoa::Buffer::new().format(value).as_bytes()),
                Cell::Real(value) => write!(self.field, "{value:?}")?,
                Cell::Text(text) => {
                    self.field.extend(is_formula(&text).then_some(b'\''));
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

struct Csv(&'static Table);

impl Format for Csv {
    const EXTENSION: &str = "csv";
    /// Lines are large, so a stretch is one block.
    const STRETCH_ROWS: usize = 1;
    type Encoded = Vec<u8>;
    type File = File;

    fn new(table: &'static Table) -> Result<Self> {
        Ok(Self(table))
    }

    fn encode(&self, stretch: impl Iterator<Item = Result<Selected>>) -> Result<Vec<u8>> {
        let mut lines = Rows::new(Vec::new());
        for selected in stretch {
            let Selected { batch, rows } = selected?;
            for row in rows {
                let columns = self.0.columns.iter();
                lines.write(columns.map(|column| (column.cell)(&batch, row as usize)))?;
            }
        }
        Ok(lines.csv.into_inner()?)
    }

    fn create(&self, path: &Path) -> Result<File> {
        let mut heading = Rows::new(File::create(path)?);
        heading.write(self.0.columns.iter().map(|column| column.name.into()))?;
        Ok(heading
            .csv
            .into_inner()
            .map_err(|error| error.into_error())?)
    }

    fn append(file: &mut File, lines: Vec<u8>) -> Result<()> {
        Ok(file.write_all(&lines)?)
    }

    fn finish(_: File) -> Result<()> {
        Ok(())
    }
}
