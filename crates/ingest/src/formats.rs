//! The one list of other tools' formats: how each is recognised, and which module reads it.

use std::collections::{BTreeMap, BTreeSet};

use lanescope_otf2::Anchor;

use crate::collector::Collector;
use crate::database::Database;
use crate::files::{Input, SQLITE_MAGIC};
use crate::job::Job;
use crate::{Result, archive, chrome, nsight, otf2, perfetto, rocprof, xla};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Any JSON that is not rocprofv3's. Only reading it tells whether it is a trace.
    Chrome,
    RocprofJson,
    RocprofCsv {
        header_at: u64,
        delimiter: u8,
    },
    Perfetto,
    /// A database of rocprofv3 or of Nsight Systems.
    Sqlite,
    /// The anchor file of an OTF2 archive.
    Otf2,
    XPlane,
    Unknown,
}

impl Format {
    /// Tells the format from the first few kilobytes of a file's content. The first match counts.
    pub fn of(start: &[u8]) -> Self {
        let first_key = |object: &[u8], key: &str| {
            object.split(|byte| *byte == b'"').nth(1) == Some(key.as_bytes())
        };
        match start.trim_ascii_start() {
            _ if Anchor::is_start(start) => Self::Otf2,
            _ if archive::Kind::of(start).is_some() => Self::Unknown,
            _ if xla::xplane::is_start(start) => Self::XPlane,
            _ if perfetto::is_start(start) => Self::Perfetto,
            [b'{', rest @ ..] if first_key(rest, rocprof::json::ROOT_KEY) => Self::RocprofJson,
            [b'{' | b'[', ..] => Self::Chrome,
            _ if start.starts_with(SQLITE_MAGIC) => Self::Sqlite,
            _ => rocprof::csv::find_header(start).map_or(Self::Unknown, |(offset, delimiter)| {
                Self::RocprofCsv {
                    header_at: offset as u64,
                    delimiter,
                }
            }),
        }
    }
}

/// Reads the files of one job, and keeps what several files of one format have in common.
#[derive(Default)]
pub struct Readers {
    /// rocprofv3 writes a CSV file for each table. Those of one process share a prefix.
    csv_jobs: BTreeMap<String, Job>,
    rocpd_suffixes: BTreeSet<String>,
}

impl Readers {
    /// Gives a file's events to the collector. Returns false if it turns out to be no trace.
    pub fn read(&mut self, input: &Input, collector: &mut Collector) -> Result<bool> {
        let name = &input.name;
        let content = input.content()?;
        let is_trace = match input.format {
            Format::Chrome => chrome::read(name, [content, input.content()?], collector),
            Format::RocprofJson => {
                rocprof::json::read(name, [content, input.content()?], collector).map(|()| true)
            }
            Format::RocprofCsv { delimiter, .. } => {
                let job = self
                    .csv_jobs
                    .entry(rocprof::outputs::prefix(name).into())
                    .or_default();
                rocprof::csv::read(name, content, delimiter, job, collector).map(|()| true)
            }
            Format::Perfetto => perfetto::read(name, content, collector).map(|()| true),
            Format::Sqlite => match Database::open(input.unpacked()?.path()) {
                Some(database) if rocprof::rocpd::is_one(&database) => {
                    rocprof::rocpd::read(name, &database, &mut self.rocpd_suffixes, collector)
                        .map(|()| true)
                }
                Some(database) => nsight::read(name, &database, collector),
                None => Ok(false),
            },
            Format::Otf2 => Ok(otf2::read(input, collector).map(|()| true)?),
            Format::XPlane => {
                xla::xplane::read(name, [content, input.content()?], collector).map(|()| true)
            }
            Format::Unknown => Ok(false),
        };
        is_trace.map_err(|stop| stop.in_file(input))
    }

    pub fn finish(self, collector: &mut Collector) {
        for (prefix, job) in self.csv_jobs {
            job.finish(&prefix, collector);
        }
    }
}
