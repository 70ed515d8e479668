//! Cuts a stream into packets, and unpacks the compressed ones. One damaged packet costs only
//! itself, and the limits apply before anything is allocated.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::ZlibDecoder;
use lanescope_perfetto::{PACKET_FIELD, TracePacket};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use crate::Stop;
use crate::json::{Limit, MAX_VALUE_LEN};

const PACKET_KEY: u8 = (PACKET_FIELD as u8) << 3 | WireType::LengthDelimited as u8;
/// The most fields that a packet may have. A field of two bytes may take a hundred once it is
/// decoded.
const MAX_FIELDS: usize = 1 << 19;

/// Whether a file that starts so is a trace. The format has no magic number, and a packet's key is
/// a newline.
pub fn is_start(start: &[u8]) -> bool {
    let is_binary = start
        .iter()
        .any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    // A time, a sequence, an event, a track or compressed packets, which other protobuf files
    // number otherwise.
    let is_telling = |field: Field| match field.content {
        None => matches!(field.number, 8 | 10),
        Some(_) => matches!(field.number, 11 | 50 | 60 | 133),
    };
    let packets =
        fields(start).map_while(|field| field.content.filter(|_| field.number == PACKET_FIELD));
    is_binary && packets.flat_map(fields).any(is_telling)
}

struct Field<'a> {
    number: u32,
    /// The bytes of a message or a string, as far as they are there.
    content: Option<&'a [u8]>,
}

fn fields(mut bytes: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::from_fn(move || {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        let len = match wire_type {
            WireType::Varint => decode_varint(&mut bytes).ok().and(Some(0))?,
            WireType::LengthDelimited => decode_varint(&mut bytes).ok()?,
            WireType::SixtyFourBit => 8,
            WireType::ThirtyTwoBit => 4,
            WireType::StartGroup | WireType::EndGroup => 0,
        };
        let content = bytes.split_off(..len.min(bytes.len() as u64) as usize)?;
        Some(Field {
            number,
            content: (wire_type == WireType::LengthDelimited).then_some(content),
        })
    })
}

/// Counts the fields of a packet's events, descriptors, snapshots and interned data, which is where
/// its lists are.
fn count_fields(packet: &[u8]) -> usize {
    let within = |message, numbers: &'static [u32]| {
        fields(message)
            .filter(move |field| numbers.contains(&field.number))
            .filter_map(|field| field.content)
    };
    let processes = within(packet, &[60]).flat_map(|track| within(track, &[3]));
    within(packet, &[6, 11, 12, 35, 43])
        .chain(processes)
        .flat_map(fields)
        .count()
}

/// Visits each packet, or `None` for a damaged one. Returns whether the input is cut.
pub fn each(
    input: impl BufRead,
    mut visit: impl FnMut(Option<&TracePacket>) -> io::Result<()>,
) -> Result<bool, Stop> {
    each_outermost(input, |packet| {
        let Some(inner) = packet.and_then(unpacked) else {
            return Ok(visit(packet)?);
        };
        // No writer compresses twice, and each level would hold a buffer.
        let is_plain = |packet: &&TracePacket| {
            packet.compressed_packets.is_none() && packet.zstd_compressed_packets.is_none()
        };
        let is_cut = each_outermost(BufReader::new(inner?), |packet| {
            Ok(visit(packet.filter(is_plain))?)
        })?;
        if is_cut { Ok(visit(None)?) } else { Ok(()) }
    })
}

fn unpacked(packet: &TracePacket) -> Option<io::Result<Box<dyn Read + '_>>> {
    match (&packet.compressed_packets, &packet.zstd_compressed_packets) {
        (Some(bytes), _) => Some(Ok(Box::new(ZlibDecoder::new(&bytes[..])))),
        (_, Some(bytes)) => {
            Some(zstd::Decoder::with_buffer(&bytes[..]).map(|decoder| Box::new(decoder) as _))
        }
        _ => None,
    }
}

fn each_outermost(
    mut input: impl BufRead,
    mut visit: impl FnMut(Option<&TracePacket>) -> Result<(), Stop>,
) -> Result<bool, Stop> {
    let mut bytes = Vec::new();
    while !matches!(input.fill_buf(), Ok([])) {
        let Some(len) = packet_len(&mut input) else {
            return Ok(true);
        };
        let mut content = input.by_ref().take(len);
        if len > MAX_VALUE_LEN as u64 {
            // A length that reaches past the end is damage, and what came before it is good.
            let is_there = io::copy(&mut content, &mut io::sink()).is_ok_and(|found| found == len);
            return if is_there {
                Err(Limit::Length.into())
            } else {
                Ok(true)
            };
        }
        bytes.resize(len as usize, 0);
        if content.read_exact(&mut bytes).is_err() {
            return Ok(true);
        }
        let fits = bytes.len() <= MAX_FIELDS || count_fields(&bytes) <= MAX_FIELDS;
        let mut packet = TracePacket::default();
        let is_sound = fits && packet.merge(&bytes[..]).is_ok();
        visit(is_sound.then_some(&packet))?;
    }
    Ok(false)
}

fn packet_len(input: &mut impl BufRead) -> Option<u64> {
    let mut bytes = input.bytes().map_while(Result::ok);
    bytes.next().filter(|key| *key == PACKET_KEY)?;
    let mut len = 0;
    for (shift, byte) in (0..63).step_by(7).zip(bytes) {
        len |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(len);
        }
    }
    None
}
