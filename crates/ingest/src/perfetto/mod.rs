//! Reads Perfetto's track events.
//!
//! A slice's begin and end may come in any order and from different writers, and a track may be
//! described after its events. So `reader` turns packets into edges, and `pairing` joins those once
//! they are sorted by track and time, as Perfetto itself does.

mod amd;
mod carrier;
mod clocks;
mod edges;
mod packets;
mod pairing;
mod reader;
mod sequence;
mod slice;
mod tracks;

use std::io::BufRead;

pub use self::packets::is_start;
use self::reader::Reader;
use crate::Stop;
use crate::collector::Collector;

pub fn read(file_name: &str, input: impl BufRead, collector: &mut Collector) -> Result<(), Stop> {
    let mut reader = Reader::new(collector);
    let is_cut = packets::each(input, |packet| reader.add(packet))? || reader.lacks_end();
    reader.finish(file_name)?;
    collector.lose_rest_if(is_cut, file_name);
    Ok(())
}
