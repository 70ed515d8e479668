//! Encodes the fields of records. Most integers are packed: a count of bytes, and then that many
//! low-order ones.

use lanescope_model::text;
use serde::{Deserialize, Serialize};

use crate::codes::value_type;

/// The count that stands for an unsigned integer with all its bits set.
const ALL_BITS: u8 = 0xff;

pub trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    /// Decodes a field, and moves `bytes` past it.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

fn take_array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (array, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*array)
}

#[inline(always)]
fn put_packed(value: u64, out: &mut Vec<u8>) {
    let len = 8 - value.leading_zeros() as usize / 8;
    out.push(len as u8);
    // A copy of a fixed size needs no call.
    out.extend_from_slice(&value.to_le_bytes());
    out.truncate(out.len() - (8 - len));
}

fn take_packed(bytes: &mut &[u8], max_len: u8) -> Option<u64> {
    match u8::take(bytes)? {
        ALL_BITS => Some(u64::MAX),
        len if len <= max_len => {
            let digits = bytes.split_off(..usize::from(len))?;
            Some(
                digits
                    .iter()
                    .rfold(0, |value, digit| value << 8 | u64::from(*digit)),
            )
        }
        _ => None,
    }
}

impl Field for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off_first().copied()
    }
}

impl Field for u32 {
    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>) {
        if *self == Self::MAX {
            out.push(ALL_BITS)
        } else {
            put_packed((*self).into(), out)
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        take_packed(bytes, 4).map(|value| value as Self)
    }
}

impl Field for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        if *self == Self::MAX {
            out.push(ALL_BITS)
        } else {
            put_packed(*self, out)
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        take_packed(bytes, 8)
    }
}

impl Field for i64 {
    fn put(&self, out: &mut Vec<u8>) {
        put_packed(self.cast_unsigned(), out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u64::take(bytes).map(u64::cast_signed)
    }
}

/// An integer in eight bytes, with no count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fixed(pub u64);

impl Field for Fixed {
    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0.to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        take_array(bytes).map(u64::from_le_bytes).map(Self)
    }
}

/// A packed integer that always takes all its eight bytes, so that another value can be written
/// over it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wide(pub u64);

impl Field for Wide {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(8);
        Fixed(self.0).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u64::take(bytes).map(Self)
    }
}

/// A string ends in a zero byte, so any within it is spelled out.
impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.replace('\0', r"\x00").bytes().chain([0]));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let with_end = bytes.split_off(..=bytes.iter().position(|byte| *byte == 0)?)?;
        Some(text::from_bytes(&with_end[..with_end.len() - 1]))
    }
}

/// An optional field is the last of its record, and earlier versions of the format lack it.
impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|value| value.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            Some(None)
        } else {
            T::take(bytes).map(Some)
        }
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

/// The list grows only as items are found, so a wrong `count` allocates nothing.
fn take_items<T: Field>(count: u64, bytes: &mut &[u8]) -> Option<Vec<T>> {
    (0..count).map(|_| T::take(bytes)).collect()
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        take_items(u64::take(bytes)?, bytes)
    }
}

/// A list whose count is one plain byte.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Few<T>(pub Vec<T>);

impl<T: Field> Field for Few<T> {
    fn put(&self, out: &mut Vec<u8>) {
        let count = u8::try_from(self.0.len()).unwrap_or(u8::MAX);
        out.push(count);
        self.0[..count.into()].iter().for_each(|item| item.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        take_items(u8::take(bytes)?.into(), bytes).map(Self)
    }
}

/// Pairs of a location's own id and the global one.
#[derive(Clone, Debug, PartialEq)]
pub struct IdMap(pub Vec<(u64, u64)>);

impl IdMap {
    const DENSE: u8 = 0;
    const SPARSE: u8 = 1;
}

impl Field for IdMap {
    fn put(&self, out: &mut Vec<u8>) {
        (self.0.len() as u64, Self::SPARSE).put(out);
        self.0.iter().for_each(|pair| pair.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        match Field::take(bytes)? {
            (count, Self::DENSE) => Some(Self((0..).zip(take_items(count, bytes)?).collect())),
            (count, Self::SPARSE) => take_items(count, bytes).map(Self),
            _ => None,
        }
    }
}

/// The value of an attribute or a property. Narrow numbers are read as wide ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Unsigned(u64),
    Signed(i64),
    Real(f64),
    /// The id of a string.
    Text(u32),
    /// The id of a source code location.
    Place(u32),
    /// The [`value_type`] and the id of any other definition.
    Other(u8, u64),
}

impl Value {
    pub fn value_type(self) -> u8 {
        match self {
            Self::Unsigned(_) => value_type::UINT64,
            Self::Signed(_) => value_type::INT64,
            Self::Real(_) => value_type::DOUBLE,
            Self::Text(_) => value_type::STRING,
            Self::Place(_) => value_type::SOURCE_CODE_LOCATION,
            Self::Other(value_type, _) => value_type,
        }
    }

    pub fn unsigned(self) -> Option<u64> {
        match self {
            Self::Unsigned(value) => Some(value),
            Self::Signed(value) => value.try_into().ok(),
            _ => None,
        }
    }
}

impl Field for Value {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.value_type());
        match self {
            Self::Unsigned(value) | Self::Other(_, value) => value.put(out),
            Self::Signed(value) => value.put(out),
            Self::Real(value) => Fixed(value.to_bits()).put(out),
            Self::Text(id) | Self::Place(id) => id.put(out),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(match u8::take(bytes)? {
            value_type::UINT8 => Self::Unsigned(u8::take(bytes)?.into()),
            value_type::UINT16 => Self::Unsigned(u16::from_le_bytes(take_array(bytes)?).into()),
            value_type::UINT32 => Self::Unsigned(u32::take(bytes)?.into()),
            value_type::UINT64 => Self::Unsigned(u64::take(bytes)?),
            value_type::INT8 => Self::Signed(u8::take(bytes)?.cast_signed().into()),
            value_type::INT16 => Self::Signed(i16::from_le_bytes(take_array(bytes)?).into()),
            value_type::INT32 => Self::Signed(u32::take(bytes)?.cast_signed().into()),
            value_type::INT64 => Self::Signed(i64::take(bytes)?),
            value_type::FLOAT => Self::Real(f32::from_le_bytes(take_array(bytes)?).into()),
            value_type::DOUBLE => Self::Real(f64::from_le_bytes(take_array(bytes)?)),
            value_type::STRING => Self::Text(u32::take(bytes)?),
            value_type::SOURCE_CODE_LOCATION => Self::Place(u32::take(bytes)?),
            other => Self::Other(other, u64::take(bytes)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_is<T: Field + PartialEq + std::fmt::Debug>(value: T, mut bytes: &[u8]) {
        let mut written = Vec::new();
        value.put(&mut written);
        assert_eq!(written, bytes);
        assert_eq!((T::take(&mut bytes), bytes.len()), (Some(value), 0));
    }

    #[test]
    fn integers_are_packed_as_the_library_packs_them() {
        assert_is(0_u32, &[0]);
        assert_is(16384_u64, &[2, 0, 0x40]);
        assert_is(u32::MAX, &[0xff]);
        assert_is(u64::from(u32::MAX), &[4, 0xff, 0xff, 0xff, 0xff]);
        assert_is(-1_i64, &[8, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
    }

    #[test]
    fn a_count_beyond_the_bytes_is_refused() {
        assert_eq!(Vec::<u64>::take(&mut &[0xff, 1, 7][..]), None);
        assert_eq!(u32::take(&mut &[5, 1, 2, 3, 4, 5][..]), None);
    }
}
