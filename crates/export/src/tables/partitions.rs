//! Parquet for a job of many processes. Each table is a folder, partitioned by rank as Hive does,
//! with a file for each process that has rows. So any number of machines can write it at once.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use lanescope_model::ProcessId;
use lanescope_model::table::{TABLES, Table};
use lanescope_store::Trace;
use serde::{Deserialize, Serialize};

use super::parquet::Parquet;
use super::{Format, Source, TableFile, TableReader, write_files};
use crate::{WHOLE, destination};

/// Files are written here and then renamed, so a task that is killed and redone leaves no half
/// file in a table.
const DRAFTS: &str = "drafts";
/// The file for the rows that belong to the whole trace.
const HEADER_FILE: &str = "run.parquet";
/// Readers take this partition's rank for null.
const NO_RANK: &str = "__HIVE_DEFAULT_PARTITION__";

/// What a writer must know of the whole trace, to put its own processes in the right folders.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Layout {
    /// A trace with no ranks has none, and gets no partitions.
    first_rank: Option<u32>,
}

impl Layout {
    /// A table with a rank of its own, or with rows of no process, has no partitions.
    fn folder(self, root: &Path, table: &Table, rank: Option<u32>) -> PathBuf {
        let folder = root.join(Parquet::file_name(table));
        let is_plain =
            table.position_of("rank").is_some() || ["losses", "clocks"].contains(&table.name);
        match (self.first_rank, rank) {
            (Some(_), Some(rank)) if !is_plain => folder.join(format!("rank={rank}")),
            (Some(_), None) if !is_plain => folder.join(format!("rank={NO_RANK}")),
            _ => folder,
        }
    }
}

/// Whether this module gives that name to a file or a folder within a table.
pub(crate) fn is_own_name(name: &str) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let rank = name.strip_prefix("rank=");
    let process = (name.strip_prefix("process-")).and_then(|rest| rest.strip_suffix(".parquet"));
    name == HEADER_FILE
        || rank.is_some_and(|rank| rank == NO_RANK || is_number(rank))
        || process.is_some_and(is_number)
}

pub(super) fn has_ranks(trace: &Trace) -> bool {
    trace
        .processes()
        .iter()
        .any(|process| process.rank.is_some())
}

/// `fill` must see to it that [`write_processes`] is called for all of the trace's processes.
pub fn export(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    path: &Path,
    fill: impl FnOnce(&Path, Layout) -> Result<()>,
) -> Result<()> {
    let ranks = trace.processes().iter().filter_map(|process| process.rank);
    let layout = Layout {
        first_rank: ranks.min(),
    };
    destination::folder(path, Parquet::is_file_name, |root| {
        fs::create_dir(root.join(DRAFTS))?;
        fill(&std::path::absolute(root)?, layout)?;
        let derived = TABLES.iter().filter(|table| table.is_derived());
        write_tables(trace, window, root, layout, derived)?;
        let header = trace.header_batch();
        for table in TABLES {
            // An empty table gets a file too, so that it still has its columns.
            if (table.rows)(&header) > 0 || !root.join(Parquet::file_name(table)).exists() {
                let folder = layout.folder(root, table, layout.first_rank);
                fs::create_dir_all(&folder)?;
                let file = TableFile {
                    path: folder.join(HEADER_FILE),
                    sources: vec![Source::Header],
                };
                write_files::<Parquet>(TableReader::new(trace, table, &WHOLE), vec![file])?;
            }
        }
        Ok(fs::remove_dir_all(root.join(DRAFTS))?)
    })
}

/// Writes the files of the processes in `trace`, which may be a share of a larger one.
pub fn write_processes(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    root: &Path,
    layout: Layout,
) -> Result<()> {
    let recorded = TABLES.iter().filter(|table| !table.is_derived());
    write_tables(trace, window, root, layout, recorded)
}

fn write_tables(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    root: &Path,
    layout: Layout,
    tables: impl Iterator<Item = &'static Table>,
) -> Result<()> {
    let drafts = tempfile::tempdir_in(root.join(DRAFTS))?;
    let name_of = |process: ProcessId| format!("process-{}.parquet", process.0);
    for table in tables {
        let reader = TableReader::new(trace, table, window);
        let sources = reader.sources()?;
        let by_process = || {
            let chunks = sources.chunk_by(|source, next| source.process() == next.process());
            chunks.filter_map(|own| Some((own[0].process()?, own)))
        };
        let files = by_process().map(|(process, own)| TableFile {
            path: drafts.path().join(name_of(process)),
            sources: own.into(),
        });
        let row_counts = write_files::<Parquet>(reader, files.collect())?;
        for ((process, _), _) in by_process().zip(row_counts).filter(|(_, rows)| *rows > 0) {
            let process = trace.process(process);
            let folder = layout.folder(root, table, process.rank);
            let name = name_of(process.id);
            fs::create_dir_all(&folder)?;
            fs::rename(drafts.path().join(&name), folder.join(name))?;
        }
    }
    Ok(())
}
