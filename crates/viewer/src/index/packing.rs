//! The bytes of a row's items and groups. There are so many that serde would take most of the time to build an index.

use lanescope_format::block::varint::{put, take};

use super::file::Extent;
use super::{Extra, Group, Item, LabelId};

/// Times count from `before_ns`, the end of the member before.
pub trait Packed: Sized {
    fn pack(&self, before_ns: i64, out: &mut Vec<u8>);
    fn unpack(bytes: &mut &[u8], before_ns: &mut i64) -> Option<Self>;
}

/// What follows the label, in its two lowest bits.
const NOTHING: u64 = 0;
const READINGS: u64 = 1;
const DETAIL: u64 = 2;

#[inline(always)]
fn put_head(
    out: &mut Vec<u8>,
    [before_ns, start_ns, end_ns]: [i64; 3],
    label: LabelId,
    follows: u64,
) {
    put(out, (start_ns - before_ns) as u64);
    put(out, (end_ns - start_ns) as u64);
    put(out, u64::from(label.0) << 2 | follows);
}

#[inline(always)]
fn take_head(bytes: &mut &[u8], before_ns: &mut i64) -> Option<(i64, i64, LabelId, u64)> {
    let start_ns = before_ns.wrapping_add(take(bytes)? as i64);
    *before_ns = start_ns.wrapping_add(take(bytes)? as i64);
    take(bytes).map(|label| {
        (
            start_ns,
            *before_ns,
            LabelId((label >> 2) as u32),
            label & 3,
        )
    })
}

fn take_real(bytes: &mut &[u8]) -> Option<f64> {
    take(bytes).map(f64::from_bits)
}

impl Packed for Item {
    #[inline(always)]
    fn pack(&self, before_ns: i64, out: &mut Vec<u8>) {
        let (follows, fields): (_, &[u64]) = match self.extra {
            Extra::None => (NOTHING, &[]),
            Extra::Reading(value) => (READINGS, &[value.to_bits()]),
            Extra::Detail(Extent { offset, len }) => (DETAIL, &[offset, len]),
        };
        put_head(
            out,
            [before_ns, self.start_ns, self.end_ns],
            self.label,
            follows,
        );
        fields.iter().for_each(|field| put(out, *field));
    }

    #[inline(always)]
    fn unpack(bytes: &mut &[u8], before_ns: &mut i64) -> Option<Self> {
        let (start_ns, end_ns, label, follows) = take_head(bytes, before_ns)?;
        let extra = match follows {
            NOTHING => Extra::None,
            READINGS => Extra::Reading(take_real(bytes)?),
            _ => Extra::Detail(Extent {
                offset: take(bytes)?,
                len: take(bytes)?,
            }),
        };
        Some(Self {
            start_ns,
            end_ns,
            label,
            extra,
        })
    }
}

impl Packed for Group {
    fn pack(&self, before_ns: i64, out: &mut Vec<u8>) {
        put_head(
            out,
            [before_ns, self.start_ns, self.end_ns],
            self.label,
            self.readings.map_or(NOTHING, |_| READINGS),
        );
        let fields = [
            self.busy_ns as u64,
            self.longest_ns as u64,
            self.label_bits,
            self.members.offset,
            self.members.len,
        ];
        let readings = self
            .readings
            .into_iter()
            .flat_map(|(low, high)| [low.to_bits(), high.to_bits()]);
        fields
            .into_iter()
            .chain(readings)
            .for_each(|field| put(out, field));
    }

    #[inline(always)]
    fn unpack(bytes: &mut &[u8], before_ns: &mut i64) -> Option<Self> {
        let (start_ns, end_ns, label, follows) = take_head(bytes, before_ns)?;
        Some(Self {
            start_ns,
            end_ns,
            label,
            busy_ns: take(bytes)? as i64,
            longest_ns: take(bytes)? as i64,
            label_bits: take(bytes)?,
            members: Extent {
                offset: take(bytes)?,
                len: take(bytes)?,
            },
            readings: if follows == READINGS {
                Some((take_real(bytes)?, take_real(bytes)?))
            } else {
                None
            },
        })
    }
}
