//! Chrome's trace event JSON, with the dialects of the PyTorch profiler (Kineto), viztracer and our own
//! export. This file walks the document; the keys around `traceEvents` may come before or after it.

mod event;
mod frames;
mod owners;
mod reader;

use std::io::BufRead;
use std::path::Path;

use serde::Deserialize;

use self::owners::Header;
use self::reader::Reader;
use crate::json::{Limit, Scalar, Values};
use crate::store::Store;
use crate::{Error, Result};

/// Returns false, having added nothing, if this is no such trace.
pub fn read(path: &Path, input: impl BufRead, store: &mut Store) -> Result<bool> {
    let mut document = Document { path, values: Values::new(input), reader: Reader::new(store) };
    let mut header = Header { file_name: crate::file_name(path), ..Header::default() };
    let (mut has_events, mut is_closed) = (false, true);
    if document.values.accept(b'[') {
        // The format lets a bare array stay open.
        document.read_events()?;
        has_events = document.reader.has_events();
    } else if document.values.accept(b'{') {
        while document.values.peek().is_some_and(|next| next != b'}') {
            has_events |= document.read_member(&mut header)?;
        }
        is_closed = document.values.accept(b'}');
    }
    if !has_events {
        return Ok(false);
    }
    // Looking past the end also makes gzip check its sum.
    let has_more = document.values.peek().is_some();
    let is_cut = document.values.is_cut() || !is_closed;
    let file_name = header.file_name.clone();
    document.reader.finish(header)?;
    if is_cut || has_more {
        let what = if is_cut { "is cut short or damaged" } else { "goes on after the trace's end" };
        store.lose(
            format!("{file_name} {what}; it was read up to there"),
            1,
            "if this is a copy, copy it again",
        );
    }
    Ok(true)
}

struct Document<'a, R> {
    path: &'a Path,
    values: Values<R>,
    reader: Reader<'a>,
}

impl<R: BufRead> Document<'_, R> {
    fn read_events(&mut self) -> Result<()> {
        while !self.values.accept(b']')
            && let Some(text) = self.values.take().map_err(over_limit(self.path))?
        {
            self.reader.add(text)?;
        }
        Ok(())
    }

    /// Returns whether it was the events.
    fn read_member(&mut self, header: &mut Header) -> Result<bool> {
        #[derive(Deserialize)]
        struct Distributed<'a> {
            #[serde(borrow)]
            rank: Scalar<'a>,
        }
        #[derive(Deserialize)]
        struct Properties<'a> {
            #[serde(borrow)]
            id: Scalar<'a>,
            name: String,
        }

        match self.value::<String>()?.as_deref() {
            Some("traceEvents") if self.values.accept(b'[') => return self.read_events().map(|()| true),
            Some("baseTimeNanoseconds") => {
                header.base_ns = self.value()?.and_then(Scalar::parse).unwrap_or(0)
            }
            Some("distributedInfo") => {
                header.rank = self.value::<Distributed>()?.and_then(|it| it.rank.parse())
            }
            Some("host_name") => header.host = self.value()?.unwrap_or_default(),
            Some("deviceProperties") => {
                let devices: Vec<Properties> = self.value()?.unwrap_or_default();
                header.device_names = devices.into_iter().map(|it| (it.id.text().into(), it.name)).collect();
            }
            _ => self.values.skip().map_err(over_limit(self.path))?,
        }
        Ok(false)
    }

    fn value<'v, T: Deserialize<'v>>(&'v mut self) -> Result<Option<T>> {
        let text = self.values.take().map_err(over_limit(self.path))?;
        Ok(text.and_then(|text| serde_json::from_slice(text).ok()))
    }
}

fn over_limit(path: &Path) -> impl FnOnce(Limit) -> Error {
    move |limit| Error::OverLimit { path: path.into(), limit }
}
