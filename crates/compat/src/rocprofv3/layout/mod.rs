//! rocprofv3's outputs, from any trace. A [`Subject`] gives one process as AMD's records, as often as a format
//! needs them, so that no writer holds any.

mod agents;
mod allocated;
mod counts;
mod csv;
mod json;
mod names;
mod otf2;
mod pftrace;
mod records;
mod renaming;
mod rocpd;
mod selection;
mod stats;
mod subject;
pub mod summary;
pub mod sys;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_store::Trace;

pub use self::agents::AgentIndex;
pub use self::csv::{Extras, write as write_csv};
pub use self::otf2::write as write_otf2;
pub use self::records::Domain;
pub use self::selection::{KernelNames, Period, Selection};
pub use self::subject::Subject;
use crate::notes::Purpose;
use crate::{LeftOut, destination};

/// The formats that are one file, for any number of processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Json,
    Pftrace,
    Rocpd,
}

/// Hands each subject to a writer.
type Feed<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&Subject) -> Result<()>) -> Result<()>;

impl Document {
    pub fn write(self, subject: &Subject, path: &Path) -> Result<()> {
        self.write_all(&mut |add| add(subject), path)
    }

    fn write_all(self, feed: Feed, path: &Path) -> Result<()> {
        match self {
            Self::Json => destination::file(path, |out| json::write(feed, out)),
            Self::Pftrace => destination::file(path, |out| pftrace::write(feed, out)),
            Self::Rocpd => destination::named_file(path, |draft| rocpd::write(feed, draft)),
        }
    }
}

/// Writes a document, or with none a folder of CSV files. Returns the rows that AMD's formats have no place for.
pub(crate) fn export(
    trace: &Trace,
    document: Option<Document>,
    window: &RangeInclusive<i64>,
    path: &Path,
) -> Result<LeftOut> {
    let selection = Selection {
        window: window.clone(),
        ..Selection::default()
    };
    let mut left_out = LeftOut::default();
    let mut feed = |add: &mut dyn FnMut(&Subject) -> Result<()>| {
        Subject::each(trace, &selection, Purpose::Export, |subject| add(subject))
            .map(|rows| left_out = rows)
    };
    match document {
        Some(document) => document.write_all(&mut feed, path)?,
        None => destination::folder(path, csv::is_file_name, |folder| {
            let mut taken = BTreeSet::new();
            feed(&mut |subject| {
                let (pid, number) = (subject.process.pid, subject.process.id.0);
                let prefix = if taken.insert(pid) {
                    pid.to_string()
                } else {
                    format!("{pid}.{number}")
                };
                csv::write(
                    subject,
                    Extras {
                        stats: true,
                        notes: true,
                    },
                    |stem| folder.join(format!("{}{prefix}_{stem}", csv::EXPORT_PREFIX)),
                )
                .map(drop)
            })
        })?,
    }
    Ok(left_out)
}
