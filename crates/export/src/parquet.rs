//! Parquet, a row group at a time.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use lanescope_trace::Batch;
use lanescope_trace::table::{Cell, Table, Type};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rustc_hash::FxHashMap;

use crate::TableWriter;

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

pub struct Writer {
    table: &'static Table,
    file: SerializedFileWriter<File>,
    columns: Vec<Values>,
    rows: usize,
    text_bytes: usize,
}

impl TableWriter for Writer {
    const EXTENSION: &str = "parquet";

    fn create(table: &'static Table, path: &Path) -> Result<Self> {
        let mut properties =
            WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
        let mut fields = String::new();
        for column in table.columns {
            let name = column.name;
            fields += &match column.kind {
                Type::Integer => format!("optional int64 {name};"),
                Type::Real => format!("optional double {name};"),
                Type::Text => format!("optional binary {name} (STRING);"),
            };
            if name.ends_with("_ns") {
                properties = properties
                    .set_column_dictionary_enabled(name.into(), false)
                    .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema = parse_message_type(&format!("message {} {{ {fields} }}", table.name))?;
        let file =
            SerializedFileWriter::new(File::create(path)?, Arc::new(schema), Arc::new(properties.build()))?;
        let columns = table.columns.iter().map(|_| Values::default()).collect();
        Ok(Self { table, file, columns, rows: 0, text_bytes: 0 })
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        let rows = (self.table.rows)(batch);
        for (column, values) in self.table.columns.iter().zip(&mut self.columns) {
            for cell in (0..rows).map(|row| (column.cell)(batch, row)) {
                values.levels.push((cell != Cell::Null).into());
                match cell {
                    Cell::Null => {}
                    Cell::Integer(value) => values.integers.push(value),
                    Cell::Real(value) => values.reals.push(value),
                    Cell::Text(text) => {
                        values.texts.push(values.shared.get(&*text).cloned().unwrap_or_else(|| {
                            self.text_bytes += text.len();
                            values.shared.entry(text.to_string()).or_insert(ByteArray::from(&*text)).clone()
                        }))
                    }
                }
            }
        }
        self.rows += rows;
        if self.rows >= GROUP_ROWS || self.text_bytes >= GROUP_TEXT_BYTES {
            self.write_group()
        } else {
            Ok(())
        }
    }

    fn finish(mut self) -> Result<()> {
        if self.rows > 0 {
            self.write_group()?;
        }
        self.file.close()?;
        Ok(())
    }
}

impl Writer {
    fn write_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (column, values) in self.table.columns.iter().zip(self.columns.iter_mut().map(std::mem::take)) {
            let Some(mut writer) = group.next_column()? else { break };
            let levels = Some(&values.levels[..]);
            match column.kind {
                Type::Integer => writer.typed::<Int64Type>().write_batch(&values.integers, levels, None),
                Type::Real => writer.typed::<DoubleType>().write_batch(&values.reals, levels, None),
                Type::Text => writer.typed::<ByteArrayType>().write_batch(&values.texts, levels, None),
            }?;
            writer.close()?;
        }
        group.close()?;
        (self.rows, self.text_bytes) = (0, 0);
        Ok(())
    }
}
