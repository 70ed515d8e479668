//! Gives the rows of one table from its CSV or Parquet files, with each cell checked against its
//! column's type. So a number that a spreadsheet has rounded or respelled makes its row count as
//! damaged, and is never misread.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use lanescope_model::table::{Cell, Table, Type};
use lanescope_model::text;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use crate::MAX_TIME_NS;

#[derive(Clone, Copy)]
pub enum Form {
    Csv,
    Parquet,
}

/// One row. A column that the file lacks, being older, is null.
pub struct Fields {
    table: &'static Table,
    cells: Vec<Cell<'static>>,
}

#[derive(Default)]
pub struct Outcome {
    pub skipped: u64,
    /// Whether a file is missing, or could not be read to its end.
    pub is_cut: bool,
    pub size_bytes: u64,
}

type Visit<'a> = &'a mut dyn FnMut(&Fields) -> io::Result<bool>;

impl Fields {
    fn cell(&self, column: &str) -> Option<&Cell<'static>> {
        self.cells.get(position_of(self.table, column)?)
    }

    pub fn number<T: TryFrom<i64>>(&self, column: &str) -> Option<T> {
        if let Cell::Integer(number) = self.cell(column)? {
            (*number).try_into().ok()
        } else {
            None
        }
    }

    /// Reads an id or an address, the upper half of whose range a table shows as negative.
    pub fn bits(&self, column: &str) -> Option<u64> {
        self.number(column).map(i64::cast_unsigned)
    }

    pub fn time(&self, column: &str) -> Option<i64> {
        self.number(column)
            .filter(|time_ns: &i64| time_ns.unsigned_abs() <= MAX_TIME_NS)
    }

    pub fn is_true(&self, column: &str) -> bool {
        self.number(column) == Some(1)
    }

    /// Reads a real number. A table has null for NaN.
    pub fn real(&self, column: &str) -> f64 {
        if let Some(Cell::Real(value)) = self.cell(column) {
            *value
        } else {
            f64::NAN
        }
    }

    /// Reads a text, unless it is null or empty. CSV does not tell those two apart.
    pub fn text(&self, column: &str) -> Option<&str> {
        if let Cell::Text(text) = self.cell(column)? {
            Some(&**text).filter(|text| !text.is_empty())
        } else {
            None
        }
    }

    pub fn text_or_empty(&self, column: &str) -> &str {
        self.text(column).unwrap_or_default()
    }

    pub fn may_lack_process(&self) -> bool {
        ["losses", "clocks"].contains(&self.table.name)
    }
}

fn position_of(table: &Table, column: &str) -> Option<usize> {
    table.columns.iter().position(|known| known.name == column)
}

impl Form {
    pub fn of(folder: &Path) -> Option<Self> {
        let has = |form: Self, table| {
            folder
                .join(format!("{table}.{}", form.extension()))
                .exists()
        };
        [Self::Parquet, Self::Csv]
            .into_iter()
            .find(|form| has(*form, "processes") && has(*form, "device_ops"))
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Parquet => "parquet",
        }
    }

    pub fn file_name(self, table: &Table) -> String {
        format!("{}.{}", table.name, self.extension())
    }

    /// Visits each row of a table, in all of its files. `visit` returns whether the row made sense.
    pub fn each_row(
        self,
        folder: &Path,
        table: &'static Table,
        mut visit: impl FnMut(&Fields) -> io::Result<bool>,
    ) -> io::Result<Outcome> {
        let paths = files_at(folder.join(self.file_name(table)), 2);
        let mut outcome = Outcome {
            is_cut: paths.is_empty(),
            ..Outcome::default()
        };
        for path in paths {
            let Ok(file) = File::open(&path) else {
                outcome.is_cut = true;
                continue;
            };
            outcome.size_bytes += file.metadata()?.len();
            let is_whole = match self {
                Self::Csv => read_csv(file, table, &mut visit, &mut outcome.skipped),
                Self::Parquet => read_parquet(file, table, &mut visit, &mut outcome.skipped),
            };
            outcome.is_cut |= !is_whole?;
        }
        Ok(outcome)
    }
}

/// Returns the file itself, or for a partitioned table the files up to `levels` below that folder.
fn files_at(path: PathBuf, levels: u32) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path];
    }
    let Some(levels) = levels.checked_sub(1) else {
        return Vec::new();
    };
    let entries = crate::entries(&path).unwrap_or_default();
    entries
        .into_iter()
        .flat_map(|entry| files_at(entry, levels))
        .collect()
}

/// Returns the table's column for each of a file's, or `None` if no version of lanescope would have
/// written those.
fn positions<'a>(
    table: &Table,
    names: impl Iterator<Item = &'a str>,
) -> Option<Vec<Option<usize>>> {
    let positions: Vec<_> = names.map(|name| position_of(table, name)).collect();
    let known = positions.iter().flatten().count();
    // Columns are only ever added at the end, so those that a file has must be the table's first.
    (known > 1 && (0..known).all(|position| positions.contains(&Some(position))))
        .then_some(positions)
}

/// Fills a row from its values, each of which `convert` checks against its column's type.
fn fields<T>(
    table: &'static Table,
    positions: &[Option<usize>],
    values: impl ExactSizeIterator<Item = T>,
    convert: fn(T, Type) -> Option<Cell<'static>>,
) -> Option<Fields> {
    let mut cells = vec![Cell::Null; table.columns.len()];
    (values.len() == positions.len()).then_some(())?;
    for (position, value) in positions
        .iter()
        .zip(values)
        .filter_map(|(position, value)| Some(((*position)?, value)))
    {
        cells[position] = convert(value, table.columns[position].kind)?;
    }
    Some(Fields { table, cells })
}

/// Returns whether the file was whole.
fn read_csv(
    file: File,
    table: &'static Table,
    visit: Visit,
    skipped: &mut u64,
) -> io::Result<bool> {
    let convert = |field: &[u8], kind| match (str::from_utf8(field).ok()?, kind) {
        ("", _) => Some(Cell::Null),
        (digits, Type::Integer) => digits.parse().ok().map(Cell::Integer),
        (digits, Type::Real) => digits.parse().ok().map(Cell::Real),
        (words, Type::Text) => {
            let guarded = words
                .strip_prefix('\'')
                .filter(|rest| text::is_formula(rest));
            Some(guarded.unwrap_or(words).to_owned().into())
        }
    };
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(file);
    let Some(positions) = reader
        .headers()
        .ok()
        .and_then(|names| positions(table, names.iter()))
    else {
        return Ok(false);
    };
    for record in reader.byte_records() {
        let Ok(record) = record else { return Ok(false) };
        let values: Vec<_> = record.iter().collect();
        let row = fields(table, &positions, values.into_iter(), convert);
        *skipped += u64::from(!row.map_or(Ok(false), |row| visit(&row))?);
    }
    Ok(true)
}

/// Returns whether the file was whole.
fn read_parquet(
    file: File,
    table: &'static Table,
    visit: Visit,
    skipped: &mut u64,
) -> io::Result<bool> {
    let convert = |(_, field): (String, Field), kind| match (field, kind) {
        (Field::Null, _) => Some(Cell::Null),
        (Field::Long(number), Type::Integer) => Some(number.into()),
        (Field::Double(value), Type::Real) => Some(value.into()),
        (Field::Str(words), Type::Text) => Some(words.into()),
        _ => None,
    };
    let Ok(reader) = SerializedFileReader::new(file) else {
        return Ok(false);
    };
    let columns = reader
        .metadata()
        .file_metadata()
        .schema_descr()
        .root_schema()
        .get_fields();
    let positions = positions(table, columns.iter().map(|column| column.name()));
    let Some((positions, rows)) = positions.zip(reader.get_row_iter(None).ok()) else {
        return Ok(false);
    };
    for row in rows {
        let Ok(row) = row else { return Ok(false) };
        let row = fields(table, &positions, row.into_columns().into_iter(), convert);
        *skipped += u64::from(!row.map_or(Ok(false), |row| visit(&row))?);
    }
    Ok(true)
}
