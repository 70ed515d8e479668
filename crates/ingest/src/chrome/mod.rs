//! Reads Chrome's trace event JSON, as the PyTorch profiler (Kineto), viztracer, our own export and
//! the tools in `dialect` write it.
//!
//! This file walks the document, whose other keys may come before or after `traceEvents`. `events`
//! cuts that array into events, `reader` interprets each, `pairs` joins begins to ends, and
//! `owners` groups the tracks into processes at the end.

mod dialect;
mod event;
mod events;
mod labels;
mod owners;
mod pairs;
mod reader;

use std::io::BufRead;

use serde::Deserialize;
use serde_json::Value;

pub use self::event::dimensions;
use self::owners::Header;
use self::reader::Reader;
use crate::collector::Collector;
use crate::json::Values;
use crate::{Stop, number};

/// Reads one file. Returns false, having added nothing, if it is no such trace.
///
/// Both `inputs` are the same file. The second is read only if metadata came after the events that
/// it describes.
pub fn read(
    file_name: &str,
    inputs: [impl BufRead; 2],
    collector: &mut Collector,
) -> Result<bool, Stop> {
    let [input, again] = inputs;
    let mut reader = Reader::new(collector);
    let Some(mut header) = read_document(input, &mut reader)? else {
        return Ok(false);
    };
    if reader.restart_if_misread() {
        header = read_document(again, &mut reader)?.unwrap_or(header);
    }
    let is_cut = header.is_cut;
    reader.finish(Header {
        file_name: file_name.into(),
        ..header
    })?;
    collector.lose_rest_if(is_cut, file_name);
    Ok(true)
}

/// Returns `None` if the document has no list of events.
fn read_document(input: impl BufRead, reader: &mut Reader) -> Result<Option<Header>, Stop> {
    let mut values = Values::new(input);
    let mut header = Header::default();
    let mut has_events = false;
    if values.accept(b'[') {
        events::read(&mut values, reader)?;
        has_events = reader.has_events();
    } else {
        values.members(|key, values| match key {
            "traceEvents" if values.accept(b'[') => {
                has_events = true;
                events::read(values, reader)
            }
            _ => read_header(key, values, &mut header),
        })?;
    }
    // Looking past the end also makes gzip check its sum.
    Ok(has_events.then(|| Header {
        is_cut: values.peek().is_some() || values.is_cut(),
        ..header
    }))
}

fn read_header(
    key: &str,
    values: &mut Values<impl BufRead>,
    header: &mut Header,
) -> Result<(), Stop> {
    #[derive(Deserialize)]
    struct Properties {
        id: Value,
        name: String,
    }
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    match key {
        "baseTimeNanoseconds" => {
            header.base_ns = {
                let base = values
                    .parse()?
                    .map(|value| text(&value))
                    .unwrap_or_default();
                number::parse(&base).unwrap_or_else(|| base.parse::<f64>().unwrap_or(0.0) as i64)
            }
        }
        "distributedInfo" => {
            header.rank = values
                .parse()?
                .and_then(|info: Value| number::parse(&text(&info["rank"])))
        }
        "samples" => header.samples = values.count_items()?,
        "systemTraceEvents" => header.has_system_events = values.skip_content()?,
        "host_name" => header.host = values.parse()?.unwrap_or_default(),
        "deviceProperties" => {
            let devices: Vec<Properties> = values.parse()?.unwrap_or_default();
            let label =
                |id: String| number::parse::<u32>(&id).map_or(id, |number| number.to_string());
            header.device_names = devices
                .into_iter()
                .map(|device| (label(text(&device.id)), device.name))
                .collect();
        }
        _ => values.skip()?,
    }
    Ok(())
}
