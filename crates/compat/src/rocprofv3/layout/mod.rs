//! rocprofv3's files, from any trace. A [`ProcessData`] gives one process as AMD's records, as
//! often as a format needs them, so that no writer holds them in memory.

pub mod agents;
mod allocated;
pub mod counts;
mod csv;
mod fates;
mod json;
pub mod names;
mod otf2;
mod pass;
mod pftrace;
pub mod process;
pub mod records;
mod renaming;
pub mod rocpd;
mod selection;
mod stats;
pub mod summary;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_export::notes::Purpose;
use lanescope_export::{LeftOut, destination};
use lanescope_model::Process;
use lanescope_store::Trace;

pub use self::agents::AgentIndex;
pub use self::csv::{Extras, write as write_csv};
pub use self::otf2::write as write_otf2;
pub use self::process::ProcessData;
pub use self::records::Domain;
pub use self::selection::{KernelNames, Period, Selection};

/// The formats that are one file, for any number of processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Json,
    Pftrace,
    Rocpd,
}

/// Calls the writer that it is given with each process in turn.
type Feed<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&ProcessData) -> Result<()>) -> Result<()>;

impl Document {
    pub fn write(self, data: &ProcessData, path: &Path) -> Result<()> {
        self.write_all(&mut |add| add(data), path)
    }

    fn write_all(self, feed: Feed, path: &Path) -> Result<()> {
        match self {
            Self::Json => destination::file(path, |out| json::write(feed, out)),
            Self::Pftrace => destination::file(path, |out| pftrace::write(feed, out)),
            Self::Rocpd => destination::named_file(path, |draft| rocpd::write(feed, draft)),
        }
    }
}

/// Writes one file of results JSON.
pub fn export_json(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    export(trace, window, |feed| Document::Json.write_all(feed, path))
}

/// Writes one Perfetto file in rocprofv3's layout.
pub fn export_pftrace(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    export(trace, window, |feed| {
        Document::Pftrace.write_all(feed, path)
    })
}

/// Writes one rocpd database.
pub fn export_rocpd(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    export(trace, window, |feed| Document::Rocpd.write_all(feed, path))
}

/// Writes a folder with each process's CSV files and statistics.
pub fn export_csv(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    export(trace, window, |feed| {
        destination::folder(path, csv::is_file_name, |folder| {
            let mut pids = BTreeSet::new();
            feed(&mut |data| {
                let Process { pid, id, .. } = data.process;
                // A pid repeats after an exec, and across hosts.
                let prefix = if pids.insert(*pid) {
                    pid.to_string()
                } else {
                    format!("{pid}.{}", id.0)
                };
                let path_of =
                    |stem: &str| folder.join(format!("{}{prefix}_{stem}", csv::EXPORT_PREFIX));
                csv::write(
                    data,
                    Extras {
                        stats: true,
                        notes: true,
                    },
                    path_of,
                )
                .map(drop)
            })
        })
    })
}

/// Lets `write` take every process, and returns the rows that AMD's formats have no place for.
fn export(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    write: impl FnOnce(Feed) -> Result<()>,
) -> Result<LeftOut> {
    let selection = Selection {
        window: window.clone(),
        ..Selection::default()
    };
    let mut left_out = LeftOut::default();
    write(&mut |add| {
        left_out = ProcessData::each(trace, &selection, Purpose::Export, |data| add(data))?;
        Ok(())
    })?;
    Ok(left_out)
}
