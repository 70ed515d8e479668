//! Parquet, a row group at a time.

use std::fs::File;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use lanescope_model::Batch;
use lanescope_model::table::{Cell, Table, Type};
use lanescope_store::Trace;
use parquet::basic::{Compression, Encoding, LogicalType, Repetition, Type as Physical, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type as Schema;
use rustc_hash::FxHashMap;

use crate::{LeftOut, TableWriter, partitions};

/// Writes a folder with every table, so no row is left out. A job with ranks is partitioned.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    if partitions::has_ranks(trace) {
        partitions::export(trace, path, |root, layout| {
            partitions::write_processes(trace, window, root, layout)
        })?;
    } else {
        crate::write_tables::<Writer>(trace, window, path)?;
    }
    Ok(LeftOut::default())
}

const GROUP_ROWS: usize = 200_000;
const GROUP_TEXT_BYTES: usize = 32 << 20;

/// One column of the row group. Only the list of its own type is used.
#[derive(Default)]
struct Values {
    /// Per row: 1 if it has a value, 0 for null.
    levels: Vec<i16>,
    integers: Vec<i64>,
    reals: Vec<f64>,
    texts: Vec<ByteArray>,
    /// So that a name which repeats is stored once.
    shared: FxHashMap<String, ByteArray>,
}

pub struct Rows<W: Write + Send> {
    file: SerializedFileWriter<W>,
    columns: Vec<(Type, Values)>,
    rows: usize,
    text_bytes: usize,
}

impl<W: Write + Send> Rows<W> {
    pub fn new<'a>(
        out: W,
        name: &str,
        columns: impl Iterator<Item = (&'a str, Type)>,
    ) -> Result<Self> {
        let mut properties =
            WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
        let (mut fields, mut values) = (Vec::new(), Vec::new());
        for (name, kind) in columns {
            let field = |physical| {
                Schema::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL)
            };
            let field = match kind {
                Type::Integer => field(Physical::INT64),
                Type::Real => field(Physical::DOUBLE),
                Type::Text => {
                    field(Physical::BYTE_ARRAY).with_logical_type(Some(LogicalType::String))
                }
            };
            fields.push(Arc::new(field.build()?));
            values.push((kind, Values::default()));
            if name.ends_with("_ns") && kind == Type::Integer {
                properties = properties
                    .set_column_dictionary_enabled(name.into(), false)
                    .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema = Schema::group_type_builder(name)
            .with_fields(fields)
            .build()?;
        let file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties.build()))?;
        Ok(Self {
            file,
            columns: values,
            rows: 0,
            text_bytes: 0,
        })
    }

    /// Each cell is null or of its column's type.
    pub fn write<'a>(&mut self, cells: impl Iterator<Item = Cell<'a>>) -> Result<()> {
        for (cell, (_, values)) in cells.zip(&mut self.columns) {
            values.levels.push((cell != Cell::Null).into());
            match cell {
                Cell::Null => {}
                Cell::Integer(value) => values.integers.push(value),
                Cell::Real(value) => values.reals.push(value),
                Cell::Text(text) => {
                    values
                        .texts
                        .push(values.shared.get(&*text).cloned().unwrap_or_else(|| {
                            self.text_bytes += text.len();
                            values
                                .shared
                                .entry(text.to_string())
                                .or_insert(ByteArray::from(&*text))
                                .clone()
                        }))
                }
            }
        }
        self.rows += 1;
        if self.rows >= GROUP_ROWS || self.text_bytes >= GROUP_TEXT_BYTES {
            self.write_group()
        } else {
            Ok(())
        }
    }

    pub fn finish(mut self) -> Result<()> {
        if self.rows > 0 {
            self.write_group()?;
        }
        Ok(self.file.into_inner()?.flush()?)
    }

    fn write_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (kind, values) in self
            .columns
            .iter_mut()
            .map(|(kind, values)| (*kind, std::mem::take(values)))
        {
            let Some(mut writer) = group.next_column()? else {
                break;
            };
            let levels = Some(&values.levels[..]);
            match kind {
                Type::Integer => {
                    writer
                        .typed::<Int64Type>()
                        .write_batch(&values.integers, levels, None)
                }
                Type::Real => writer
                    .typed::<DoubleType>()
                    .write_batch(&values.reals, levels, None),
                Type::Text => {
                    writer
                        .typed::<ByteArrayType>()
                        .write_batch(&values.texts, levels, None)
                }
            }?;
            writer.close()?;
        }
        group.close()?;
        (self.rows, self.text_bytes) = (0, 0);
        Ok(())
    }
}

pub struct Writer {
    table: &'static Table,
    rows: Rows<File>,
}

impl TableWriter for Writer {
    const EXTENSION: &str = "parquet";

    fn create(table: &'static Table, path: &Path) -> Result<Self> {
        let columns = table
            .columns
            .iter()
            .map(|column| (column.name, column.kind));
        Ok(Self {
            table,
            rows: Rows::new(File::create(path)?, table.name, columns)?,
        })
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        let Table { columns, rows, .. } = self.table;
        (0..rows(batch)).try_for_each(|row| {
            self.rows
                .write(columns.iter().map(|column| (column.cell)(batch, row)))
        })
    }

    fn finish(self) -> Result<()> {
        self.rows.finish()
    }
}
