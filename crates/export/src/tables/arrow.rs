//! Columns as Arrow arrays, and Arrow's streaming format, through which Python reads a trace.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int16Type, Int32Type};
use arrow_array::{Array, ArrayRef, DictionaryArray, Float64Array, Int64Array};
use arrow_array::{
    ArrowPrimitiveType, NullArray, PrimitiveArray, RecordBatch, StringArray, UInt32Array,
};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, NullBuffer};
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use lanescope_model::table::Type;
use lanescope_model::values::{Data, Values};

/// A batch ends before its text passes this size, as Arrow's strings have offsets of 32 bits.
const MAX_BATCH_TEXT_BYTES: usize = 64 << 20;

/// Every field may be null. `text` is the type of the columns of text.
pub(super) fn schema<'a>(
    columns: impl Iterator<Item = (&'a str, Type)>,
    text: &DataType,
) -> Schema {
    let field = |(name, kind)| match kind {
        Type::Integer => Field::new(name, DataType::Int64, true),
        Type::Real => Field::new(name, DataType::Float64, true),
        Type::Text => Field::new(name, text.clone(), true),
    };
    Schema::new(columns.map(field).collect::<Vec<_>>())
}

/// The type that [`to_array`] gives to text.
pub(super) fn coded_text() -> DataType {
    DataType::Dictionary(DataType::UInt32.into(), DataType::Utf8.into())
}

/// Takes over the numbers and codes without a copy.
pub(super) fn to_array(Values { nulls, data }: Values) -> ArrayRef {
    let has_nulls = nulls.iter().fold(false, |any, is_null| any | is_null);
    let is_valid = || BooleanBuffer::collect_bool(nulls.len(), |row| !nulls[row]);
    let nulls = has_nulls.then(|| NullBuffer::new(is_valid()));
    match data {
        Data::Integer(numbers) => Arc::new(Int64Array::new(numbers.into(), nulls)),
        Data::Real(numbers) => Arc::new(Float64Array::new(numbers.into(), nulls)),
        Data::Text { codes, words } => {
            let words = StringArray::from_iter_values(words.iter().collect::<Vec<_>>());
            let codes = UInt32Array::new(codes.into(), nulls);
            Arc::new(DictionaryArray::new(codes, Arc::new(words)))
        }
    }
}

/// Makes the batches of a stream. It can do so on any thread.
#[derive(Clone)]
pub struct Batcher {
    schema: SchemaRef,
    max_rows: usize,
}

impl Batcher {
    pub fn new<'a>(columns: impl Iterator<Item = (&'a str, Type)>, max_rows: usize) -> Self {
        let schema = schema(columns, &DataType::Utf8).into();
        Self { schema, max_rows }
    }

    pub fn batches(&self, columns: Vec<Values>) -> Result<Vec<RecordBatch>> {
        let ranges = self.cut(&columns);
        let arrays: Vec<_> = columns.into_iter().map(to_array).collect();
        let batch = |rows: Range<usize>| {
            let arrays = arrays
                .iter()
                .map(|array| spelled_out(array.slice(rows.start, rows.len())));
            RecordBatch::try_new(self.schema.clone(), arrays.collect::<Result<_, _>>()?)
        };
        Ok(ranges.into_iter().map(batch).collect::<Result<_, _>>()?)
    }

    /// Returns a whole stream of these rows alone, in the smallest types that hold their values. It
    /// has about a quarter of the bytes, so a reader that casts it to the true types gets its rows
    /// sooner than if a pipe carried those.
    pub fn compact_stream(&self, columns: Vec<Values>) -> Result<Vec<u8>> {
        let ranges = self.cut(&columns);
        let names = self.schema.fields().iter().map(|field| field.name());
        let arrays = columns
            .into_iter()
            .map(|values| compacted(to_array(values)));
        let whole = RecordBatch::try_from_iter(names.zip(arrays))?;
        let bytes = Vec::with_capacity(whole.get_array_memory_size() * 5 / 4);
        let mut writer = StreamWriter::try_new(bytes, whole.schema_ref())?;
        for rows in ranges {
            writer.write(&whole.slice(rows.start, rows.len()))?;
        }
        Ok(writer.into_inner()?)
    }

    fn cut(&self, columns: &[Values]) -> Vec<Range<usize>> {
        let longest_word = |values: &Values| match &values.data {
            Data::Text { words, .. } => words.iter().map(str::len).max().unwrap_or(0),
            _ => 0,
        };
        let widest_row_bytes: usize = columns.iter().map(longest_word).sum();
        let step = (MAX_BATCH_TEXT_BYTES / widest_row_bytes.max(1))
            .min(self.max_rows)
            .max(1);
        let rows = columns.first().map_or(0, Values::len);
        ((0..rows)
            .step_by(step)
            .map(|start| start..rows.min(start + step)))
        .collect()
    }
}

fn compacted(array: ArrayRef) -> ArrayRef {
    if array.null_count() == array.len() {
        return Arc::new(NullArray::new(array.len()));
    }
    let Some(integers) = array.as_any().downcast_ref::<Int64Array>() else {
        return array;
    };
    let all_bits = integers
        .values()
        .iter()
        .fold(0, |bits, number| bits | number);
    match all_bits {
        0..0x80 => narrowed::<Int8Type>(integers),
        0x80..0x8000 => narrowed::<Int16Type>(integers),
        0x8000..0x8000_0000 => narrowed::<Int32Type>(integers),
        _ => array,
    }
}

fn narrowed<T: ArrowPrimitiveType>(integers: &Int64Array) -> ArrayRef {
    let narrow: PrimitiveArray<T> = integers.unary(|number| T::Native::usize_as(number as usize));
    Arc::new(narrow)
}

/// Replaces the codes of a text by their words.
fn spelled_out(array: ArrayRef) -> Result<ArrayRef, ArrowError> {
    match array.as_any_dictionary_opt() {
        Some(text) => arrow_select::take::take(text.values(), text.keys(), None),
        None => Ok(array),
    }
}

pub struct Stream<W: Write>(StreamWriter<W>);

impl<W: Write> Stream<W> {
    pub fn new(out: W, batcher: &Batcher) -> io::Result<Self> {
        let mut writer = StreamWriter::try_new(out, &batcher.schema).map_err(into_io)?;
        // A reader may want no more than the schema.
        writer.flush().map_err(into_io)?;
        Ok(Self(writer))
    }

    pub fn write(&mut self, batches: &[RecordBatch]) -> io::Result<()> {
        (batches.iter().try_for_each(|batch| self.0.write(batch))).map_err(into_io)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.finish().map_err(into_io)
    }
}

/// Keeps the kind, so that a closed pipe is still known for one.
fn into_io(error: ArrowError) -> io::Error {
    match error {
        ArrowError::IoError(_, error) => error,
        other => io::Error::other(other),
    }
}
