//! Parquet. Row groups are encoded apart from their file, so that all cores can work on one table.

use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow_schema::SchemaRef;
use lanescope_model::table::{Table, Type};
use lanescope_model::values::Values;
use lanescope_store::Trace;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;

use super::{Format, Selected, arrow, partitions};
use crate::LeftOut;

/// DuckDB makes its own row groups about this large, and reads one on each core.
pub(super) const GROUP_ROWS: usize = 120_000;

/// Rows go to the encoders in steps that fit the core's cache.
const ROWS_PER_STEP: usize = 4096;

/// Writes a folder with a file for each table, or for a job with ranks a folder of partitions.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    if partitions::has_ranks(trace) {
        partitions::export(trace, window, path, |root, layout| {
            partitions::write_processes(trace, window, root, layout)
        })?;
    } else {
        super::write_folder::<Parquet>(trace, window, path)?;
    }
    Ok(LeftOut::default())
}

/// Encodes row groups for any number of files that have the same columns.
pub(super) struct Encoder {
    arrow_schema: SchemaRef,
    schema: TypePtr,
    properties: WriterPropertiesPtr,
    writers: ArrowRowGroupWriterFactory,
}

pub(super) struct RowGroup(Vec<ArrowColumnChunk>);

impl Encoder {
    pub fn new<'a>(
        name: &str,
        columns: impl Iterator<Item = (&'a str, Type)> + Clone,
    ) -> Result<Self> {
        let mut properties = WriterProperties::builder();
        properties = properties.set_compression(Compression::ZSTD(ZstdLevel::default()));
        for (name, _) in columns
            .clone()
            .filter(|(name, kind)| rarely_repeats(name, *kind))
        {
            properties = properties
                .set_column_dictionary_enabled(name.into(), false)
                .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
        }
        let properties = Arc::new(properties.set_write_batch_size(ROWS_PER_STEP).build());
        let arrow_schema = Arc::new(arrow::schema(columns, &arrow::coded_text()));
        let schema = ArrowSchemaConverter::new()
            .schema_root(name)
            .convert(&arrow_schema)?;
        let schema = schema.root_schema_ptr();
        let any_file = SerializedFileWriter::new(io::sink(), schema.clone(), properties.clone())?;
        Ok(Self {
            writers: ArrowRowGroupWriterFactory::try_new(&any_file, arrow_schema.clone())?,
            arrow_schema,
            schema,
            properties,
        })
    }

    pub fn start_file<W: Write + Send>(&self, out: W) -> Result<SerializedFileWriter<W>> {
        let properties = self.properties.clone();
        Ok(SerializedFileWriter::new(
            out,
            self.schema.clone(),
            properties,
        )?)
    }

    pub fn start_group(&self) -> Result<GroupWriter> {
        Ok(GroupWriter {
            schema: self.arrow_schema.clone(),
            // The group's number matters only to encryption.
            columns: self.writers.create_column_writers(0)?,
        })
    }
}

pub(super) struct GroupWriter {
    schema: SchemaRef,
    columns: Vec<ArrowColumnWriter>,
}

impl GroupWriter {
    /// Takes the values of every column, for some more rows.
    pub fn write(&mut self, columns: Vec<Values>) -> Result<()> {
        let writers = self.columns.iter_mut().zip(self.schema.fields());
        for ((writer, field), values) in writers.zip(columns) {
            for leaf in compute_leaves(field, &arrow::to_array(values))? {
                writer.write(&leaf)?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<RowGroup> {
        let chunks = self.columns.into_iter().map(ArrowColumnWriter::close);
        Ok(RowGroup(chunks.collect::<Result<_, _>>()?))
    }
}

impl RowGroup {
    pub fn append_to<W: Write + Send>(self, file: &mut SerializedFileWriter<W>) -> Result<()> {
        let mut group = file.next_row_group()?;
        for chunk in self.0 {
            chunk.append_to_row_group(&mut group)?;
        }
        group.close()?;
        Ok(())
    }
}

/// Times and ids are near their neighbours, so differences suit them better than a dictionary.
fn rarely_repeats(name: &str, kind: Type) -> bool {
    kind == Type::Integer
        && (name.ends_with("_ns") || ["id", "parent", "correlation"].contains(&name))
}

pub(super) struct Parquet {
    table: &'static Table,
    encoder: Encoder,
}

impl Format for Parquet {
    const EXTENSION: &str = "parquet";
    const STRETCH_ROWS: usize = GROUP_ROWS;
    type Encoded = RowGroup;
    type File = SerializedFileWriter<File>;

    fn new(table: &'static Table) -> Result<Self> {
        let columns = table
            .columns
            .iter()
            .map(|column| (column.name, column.kind));
        let encoder = Encoder::new(table.name, columns)?;
        Ok(Self { table, encoder })
    }

    fn encode(&self, stretch: impl Iterator<Item = Result<Selected>>) -> Result<RowGroup> {
        let columns: Vec<_> = (0..self.table.columns.len()).collect();
        let mut group = self.encoder.start_group()?;
        for selected in stretch {
            let Selected { batch, rows } = selected?;
            for rows in rows.chunks(ROWS_PER_STEP) {
                group.write(self.table.values(&batch, &columns, rows))?;
            }
        }
        group.finish()
    }

    fn create(&self, path: &Path) -> Result<Self::File> {
        self.encoder.start_file(File::create(path)?)
    }

    fn append(file: &mut Self::File, group: RowGroup) -> Result<()> {
        group.append_to(file)
    }

    fn finish(file: Self::File) -> Result<()> {
        Ok(file.into_inner().map(drop)?)
    }
}
