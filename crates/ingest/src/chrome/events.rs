//! Reads the array of events on two threads. While one cuts the next stretch out of the file and
//! parses half of it, the other gives the last stretch to the reader.

use std::io::{self, BufRead};

use super::event::Record;
use super::reader::Reader;
use crate::Stop;
use crate::json::Values;

/// The size of a stretch: small enough to stay in the CPU's cache, and large enough to be worth a
/// thread.
const STRETCH_BYTES: usize = 256 << 10;

/// Some events in a row: the text of each, and the first half of them parsed.
struct Stretch<'a> {
    texts: Vec<&'a [u8]>,
    parsed: Vec<Option<(Record<'a>, &'a str)>>,
    is_last: bool,
}

pub fn read(values: &mut Values<impl BufRead>, reader: &mut Reader) -> Result<(), Stop> {
    let mut one_buffer = Vec::new();
    let mut other_buffer = Vec::new();
    let mut one = cut(values, &mut one_buffer)?;
    while !one.is_last {
        let other = while_adding(one, reader, || cut(values, &mut other_buffer))?;
        if other.is_last {
            return Ok(add(&other, reader)?);
        }
        one = while_adding(other, reader, || cut(values, &mut one_buffer))?;
    }
    Ok(add(&one, reader)?)
}

/// Takes the next stretch from the file. The format allows the array to lack its closing bracket.
fn cut<'a>(
    values: &mut Values<impl BufRead>,
    buffer: &'a mut Vec<u8>,
) -> Result<Stretch<'a>, Stop> {
    buffer.clear();
    let mut bounds = vec![0];
    while buffer.len() < STRETCH_BYTES
        && !values.accept(b']')
        && let Some(text) = values.take()?
    {
        buffer.extend_from_slice(text);
        bounds.push(buffer.len());
    }
    let texts: Vec<_> = bounds
        .windows(2)
        .map(|bounds| &buffer[bounds[0]..bounds[1]])
        .collect();
    let parsed = texts[..texts.len() / 2]
        .iter()
        .map(|text| Record::parse(text))
        .collect();
    Ok(Stretch {
        texts,
        parsed,
        is_last: buffer.len() < STRETCH_BYTES,
    })
}

fn add(stretch: &Stretch, reader: &mut Reader) -> io::Result<()> {
    let mut parsed = stretch.parsed.iter();
    stretch
        .texts
        .iter()
        .try_for_each(|text| match parsed.next() {
            Some(parsed) => reader.add(text, parsed),
            None => reader.add(text, &Record::parse(text)),
        })
}

/// Does `work` while another thread gives `stretch` to the reader.
fn while_adding<T>(
    stretch: Stretch,
    reader: &mut Reader,
    work: impl FnOnce() -> Result<T, Stop>,
) -> Result<T, Stop> {
    let mut added = None;
    let done = std::thread::scope(|scope| {
        let _ =
            std::thread::Builder::new().spawn_scoped(scope, || added = Some(add(&stretch, reader)));
        work()
    });
    // With no thread to be had, this one does both.
    added.unwrap_or_else(|| add(&stretch, reader))?;
    done
}
