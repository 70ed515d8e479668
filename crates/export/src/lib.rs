//! Writes a trace in other tools' formats, a module to each. All of them stream, and all appear by rename.
//!
//! No row is dropped in silence: `fates` says what each format does with each table, and [`LeftOut`] names the rest.

mod call_tree;
mod chrome;
pub mod csv;
pub mod cube;
pub mod destination;
mod fates;
mod folded;
mod left_out;
mod locations;
mod nested;
pub mod notes;
pub mod otf2;
mod packets;
mod parquet;
pub mod partitions;
mod perfetto;
pub mod query_result;
mod regions;
pub mod rocprof;
mod timeline;
pub mod timemory;
pub mod ze_tracer;

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use lanescope_model::Batch;
use lanescope_model::table::{TABLES, Table};
use lanescope_store::{Batches, Trace};

pub use self::left_out::LeftOut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Perfetto,
    Chrome,
    Parquet,
    Csv,
    Otf2,
    Cube,
    Folded,
    Timemory,
    RocprofCsv,
    Rocprof(rocprof::Document),
}

const WHOLE: RangeInclusive<i64> = i64::MIN..=i64::MAX;

static CANCELLED: AtomicBool = AtomicBool::new(false);

/// Makes exports fail at their next batch, which removes their drafts. Safe in a signal handler.
pub fn cancel() {
    CANCELLED.store(true, Relaxed);
}

fn check_cancelled() -> io::Result<()> {
    if CANCELLED.load(Relaxed) {
        Err(io::Error::other("the export was interrupted"))
    } else {
        Ok(())
    }
}

/// Events that touch `window` are written whole. Returns the rows that the format has no place for.
pub fn export(
    trace: &Trace,
    format: Format,
    window: &RangeInclusive<i64>,
    path: &Path,
) -> Result<LeftOut> {
    // The formats of tables are written from the list of tables itself, so they have a place for every row.
    let with_every_row = |written: Result<()>| written.map(|()| LeftOut::default());
    match format {
        Format::Otf2 => otf2::export(trace, window, path),
        Format::Cube => cube::export(trace, window, path, &cube::Options::default()),
        Format::Timemory => timemory::export(trace, window, path),
        Format::RocprofCsv => rocprof::export(trace, None, window, path),
        Format::Rocprof(document) => rocprof::export(trace, Some(document), window, path),
        Format::Perfetto => destination::file(path, |out| {
            timeline::write(trace, window, perfetto::Writer::new(out))
        }),
        Format::Chrome => {
            let base_ns = -trace.clock_offsets().monotonic_ns;
            destination::file(path, |out| {
                timeline::write(trace, window, chrome::Writer::new(out, base_ns)?)
            })
        }
        Format::Folded => destination::file(path, |out| folded::write(trace, window, out)),
        Format::Parquet if partitions::has_ranks(trace) => {
            with_every_row(partitions::export(trace, path, |root, layout| {
                partitions::write_processes(trace, window, root, layout)
            }))
        }
        Format::Parquet => with_every_row(write_tables::<parquet::Writer>(trace, window, path)),
        Format::Csv => with_every_row(write_tables::<csv::Writer>(trace, window, path)),
    }
}

/// Writes one table to one file.
trait TableWriter: Sized {
    const EXTENSION: &str;

    fn create(table: &'static Table, path: &Path) -> Result<Self>;
    fn write(&mut self, batch: &Batch) -> Result<()>;
    fn finish(self) -> Result<()>;
}

fn is_table_file<W: TableWriter>(name: &str) -> bool {
    TABLES
        .iter()
        .any(|table| name == format!("{}.{}", table.name, W::EXTENSION))
}

fn write_tables<W: TableWriter>(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    path: &Path,
) -> Result<()> {
    let names: Vec<_> = TABLES
        .iter()
        .map(|table| format!("{}.{}", table.name, W::EXTENSION))
        .collect();
    destination::folder(path, is_table_file::<W>, |folder| {
        let writers = TABLES
            .iter()
            .zip(&names)
            .map(|(table, name)| W::create(table, &folder.join(name)));
        let mut writers = writers.collect::<Result<Vec<_>>>()?;
        each_batch(trace.batches(), window, |batch| {
            writers
                .iter_mut()
                .try_for_each(|writer| writer.write(batch))
        })?;
        writers.into_iter().try_for_each(W::finish)
    })
}

fn each_batch(
    mut batches: Batches,
    window: &RangeInclusive<i64>,
    mut write: impl FnMut(&Batch) -> Result<()>,
) -> Result<()> {
    while let Some(batch) = batches.advance()? {
        check_cancelled()?;
        batch.keep_within(window);
        write(batch)?;
    }
    Ok(())
}
