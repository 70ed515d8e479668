//! The bytes of a strip's leaves and groups. All numbers are varints, and times are differences.

use lanescope_format::block::varint::{put, take};

use super::file::Extent;
use super::{Burst, EventRef, Group, Item, LabelId, Leaf, Summary};

/// A member of a group. Its times count from `before_ns`, the end of the member before it.
pub trait Encoded: Sized {
    fn encode(&self, before_ns: i64, out: &mut Vec<u8>);
    /// Moves `before_ns` on to the member's end. Returns `None` if the bytes are cut short.
    fn decode(bytes: &mut &[u8], before_ns: &mut i64) -> Option<Self>;
}

/// These flags share a varint with the label, and say which fields follow it.
const HAS_READINGS: u64 = 1;
const HAS_EVENT: u64 = 2;
/// The member stands for several items, so it has a busy time and a longest duration.
const IS_SUMMARY: u64 = 4;
const FLAG_BITS: u32 = 3;

fn put_summary(summary: &Summary, mut flags: u64, before_ns: i64, out: &mut Vec<u8>) {
    if summary.readings.is_some() {
        flags |= HAS_READINGS;
    }
    put(out, (summary.start_ns - before_ns) as u64);
    put(out, (summary.end_ns - summary.start_ns) as u64);
    put(out, u64::from(summary.label.0) << FLAG_BITS | flags);
    if flags & IS_SUMMARY != 0 {
        put(out, summary.busy_ns as u64);
        put(out, summary.longest_ns as u64);
    }
    if let Some((low, high)) = summary.readings {
        put(out, low.to_bits());
        // This takes one byte where the two are the same.
        put(out, low.to_bits() ^ high.to_bits());
    }
}

/// Returns the flags too.
#[inline(always)]
fn take_summary(bytes: &mut &[u8], before_ns: &mut i64) -> Option<(Summary, u64)> {
    let start_ns = before_ns.wrapping_add(take(bytes)? as i64);
    let length_ns = take(bytes)? as i64;
    *before_ns = start_ns.wrapping_add(length_ns);
    let label_and_flags = take(bytes)?;
    let flags = label_and_flags % (1 << FLAG_BITS);
    let mut summary = Summary {
        start_ns,
        end_ns: *before_ns,
        busy_ns: length_ns,
        longest_ns: length_ns,
        label: LabelId((label_and_flags >> FLAG_BITS) as u32),
        readings: None,
    };
    if flags & IS_SUMMARY != 0 {
        summary.busy_ns = take(bytes)? as i64;
        summary.longest_ns = take(bytes)? as i64;
    }
    if flags & HAS_READINGS != 0 {
        let low = take(bytes)?;
        summary.readings = Some((f64::from_bits(low), f64::from_bits(low ^ take(bytes)?)));
    }
    Some((summary, flags))
}

fn put_event(event: EventRef, out: &mut Vec<u8>) {
    put(out, event.block.into());
    put(out, event.position.into());
}

fn take_event(bytes: &mut &[u8]) -> Option<EventRef> {
    Some(EventRef {
        block: take(bytes)? as u32,
        position: take(bytes)? as u32,
    })
}

impl Encoded for Leaf {
    fn encode(&self, before_ns: i64, out: &mut Vec<u8>) {
        match self {
            Self::Item(item) => {
                put_summary(
                    &item.summary(),
                    item.event.map_or(0, |_| HAS_EVENT),
                    before_ns,
                    out,
                );
                if let Some(event) = item.event {
                    put_event(event, out);
                }
            }
            Self::Burst(burst) => {
                put_summary(&burst.summary, IS_SUMMARY, before_ns, out);
                put_event(burst.first, out);
                put(out, burst.count.into());
            }
        }
    }

    #[inline(always)]
    fn decode(bytes: &mut &[u8], before_ns: &mut i64) -> Option<Self> {
        let (summary, flags) = take_summary(bytes, before_ns)?;
        if flags & IS_SUMMARY != 0 {
            return Some(Self::Burst(Burst {
                summary,
                first: take_event(bytes)?,
                count: take(bytes)? as u32,
            }));
        }
        Some(Self::Item(Item {
            start_ns: summary.start_ns,
            end_ns: summary.end_ns,
            label: summary.label,
            reading: summary.readings.map(|(value, _)| value),
            event: if flags & HAS_EVENT != 0 {
                Some(take_event(bytes)?)
            } else {
                None
            },
        }))
    }
}

impl Encoded for Group {
    fn encode(&self, before_ns: i64, out: &mut Vec<u8>) {
        put_summary(&self.summary, IS_SUMMARY, before_ns, out);
        put(out, self.label_bits);
        put(out, self.members.offset);
        put(out, self.members.len);
    }

    #[inline(always)]
    fn decode(bytes: &mut &[u8], before_ns: &mut i64) -> Option<Self> {
        Some(Self {
            summary: take_summary(bytes, before_ns)?.0,
            label_bits: take(bytes)?,
            members: Extent {
                offset: take(bytes)?,
                len: take(bytes)?,
            },
        })
    }
}
