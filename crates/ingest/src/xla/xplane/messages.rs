//! The parts of XLA's `xplane.proto` that we read. The large messages, which are the space, its
//! planes and their lines, are never decoded whole: [`Fields`] walks them in the stream.

use std::io::{self, BufRead, Read};

use prost::encoding::{WireType, decode_key, decode_varint};
use prost::{Message, Oneof};

use crate::json::MAX_VALUE_LEN;

/// The fields of `XSpace`.
pub mod space {
    pub const PLANE: u32 = 1;
    pub const ERROR: u32 = 2;
    pub const WARNING: u32 = 3;
    pub const HOST: u32 = 4;
}

/// The fields of `XPlane`.
pub mod plane {
    pub const ID: u32 = 1;
    pub const NAME: u32 = 2;
    pub const LINE: u32 = 3;
    pub const EVENT_METADATA: u32 = 4;
    pub const STAT_METADATA: u32 = 5;
    pub const STAT: u32 = 6;
}

/// The fields of `XLine`.
pub mod line {
    pub const ID: u32 = 1;
    pub const NAME: u32 = 2;
    pub const TIMESTAMP_NS: u32 = 3;
    pub const EVENT: u32 = 4;
    pub const DISPLAY_NAME: u32 = 11;
}

#[derive(Message)]
pub struct Event {
    #[prost(int64, tag = "1")]
    pub metadata_id: i64,
    /// The start, counted from the line's timestamp.
    #[prost(int64, tag = "2")]
    pub offset_ps: i64,
    #[prost(int64, tag = "3")]
    pub duration_ps: i64,
    #[prost(message, repeated, tag = "4")]
    pub stats: Vec<Stat>,
    /// An event that has this is a total, and has no time.
    #[prost(int64, optional, tag = "5")]
    pub occurrences: Option<i64>,
}

#[derive(Message)]
pub struct Stat {
    #[prost(int64, tag = "1")]
    pub metadata_id: i64,
    #[prost(oneof = "Value", tags = "3, 4, 5, 7")]
    pub value: Option<Value>,
}

#[derive(Oneof)]
pub enum Value {
    #[prost(uint64, tag = "3")]
    Unsigned(u64),
    #[prost(int64, tag = "4")]
    Signed(i64),
    #[prost(bytes, tag = "5")]
    Text(Vec<u8>),
    /// The id of the stat metadata whose name is the text.
    #[prost(int64, tag = "7")]
    Reference(i64),
}

/// An entry in a plane's map of event metadata or of stat metadata, which both have their name in
/// field 2.
#[derive(Message)]
pub struct MetadataEntry {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(message, required, tag = "2")]
    pub metadata: Metadata,
}

#[derive(Message)]
pub struct Metadata {
    #[prost(bytes, tag = "2")]
    pub name: Vec<u8>,
    /// An event's short name. If there is one, `name` is the whole text of an instruction.
    #[prost(bytes, tag = "4")]
    pub display_name: Vec<u8>,
}

/// Stands for the end of the outermost message, which has no length.
pub const END_OF_STREAM: u64 = u64::MAX;

pub struct Field {
    pub number: u32,
    /// The value of a field that is an integer, and otherwise 0.
    pub integer: u64,
    /// The position in the stream at which the field ends.
    pub end: u64,
}

/// A stream of protobuf fields. Once it meets a cut or damage, it gives nothing more.
pub struct Fields<R> {
    input: R,
    position: u64,
    buffer: Vec<u8>,
    pub is_cut: bool,
}

impl<R: BufRead> Fields<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            position: 0,
            buffer: Vec::new(),
            is_cut: false,
        }
    }

    /// Visits the fields of the message that ends at `end`. What `visit` does not read of a field
    /// is skipped.
    pub fn each(
        &mut self,
        end: u64,
        mut visit: impl FnMut(&mut Self, &Field) -> io::Result<()>,
    ) -> io::Result<()> {
        while let Some(field) = self.next(end) {
            visit(self, &field)?;
            self.skip(&field);
        }
        Ok(())
    }

    /// Reads up to the content of the next field in the message that ends at `end`.
    pub fn next(&mut self, end: u64) -> Option<Field> {
        if self.is_cut
            || self.position == end
            || end == END_OF_STREAM && matches!(self.input.fill_buf(), Ok([]))
        {
            return None;
        }
        let field = self
            .header()
            .filter(|field| field.end <= end && field.end < END_OF_STREAM);
        self.is_cut = field.is_none();
        field
    }

    fn header(&mut self) -> Option<Field> {
        let (number, wire_type) = decode_key(&mut self.varint_bytes()?).ok()?;
        let (integer, len) = match wire_type {
            WireType::Varint => (decode_varint(&mut self.varint_bytes()?).ok()?, 0),
            WireType::LengthDelimited => (0, decode_varint(&mut self.varint_bytes()?).ok()?),
            WireType::SixtyFourBit => (0, 8),
            WireType::ThirtyTwoBit => (0, 4),
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        Some(Field {
            number,
            integer,
            end: self.position.checked_add(len)?,
        })
    }

    fn varint_bytes(&mut self) -> Option<&[u8]> {
        const MAX_LEN: usize = 10;
        self.buffer.clear();
        while self.buffer.len() < MAX_LEN && self.buffer.last().is_none_or(|byte| *byte >= 0x80) {
            self.buffer.push(*self.input.fill_buf().ok()?.first()?);
            self.input.consume(1);
            self.position += 1;
        }
        Some(&self.buffer)
    }

    pub fn skip(&mut self, field: &Field) {
        while !self.is_cut && self.position < field.end {
            let available = self.input.fill_buf().map_or(0, |bytes| bytes.len() as u64);
            let len = available.min(field.end - self.position);
            self.input.consume(len as usize);
            self.position += len;
            self.is_cut = len == 0;
        }
    }

    /// Returns the field's content, unless it is cut or over the limit for one event.
    pub fn bytes(&mut self, field: &Field) -> Option<&[u8]> {
        let len = Some(field.end - self.position).filter(|len| *len <= MAX_VALUE_LEN as u64)?;
        self.buffer.clear();
        let _ = self.input.by_ref().take(len).read_to_end(&mut self.buffer);
        self.position += self.buffer.len() as u64;
        self.is_cut |= self.position < field.end;
        (!self.is_cut).then_some(&self.buffer)
    }

    pub fn text(&mut self, field: &Field) -> String {
        lanescope_model::text::from_bytes(self.bytes(field).unwrap_or_default())
    }

    pub fn decode<T: Message + Default>(&mut self, field: &Field) -> Option<T> {
        T::decode(self.bytes(field)?).ok()
    }
}
