//! Parquet for a job of many processes: each table is a folder, partitioned by rank as Hive does, with a file for each
//! process that has rows. So any number of threads or machines can write it at once.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use lanescope_model::table::{TABLES, Table};
use lanescope_model::{Batch, Process};
use lanescope_store::Trace;
use serde::{Deserialize, Serialize};

use crate::parquet::Writer;
use crate::{TableWriter, destination, each_batch};

/// Each holds a row group of every table.
const MAX_THREADS: usize = 4;
/// Files are written here and then renamed, so a task that is killed and redone leaves no half file in a table.
const DRAFTS: &str = "drafts";
/// What readers take for null.
const NO_RANK: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Layout {
    /// `None` for a trace with no ranks, which gets no partitions.
    first_rank: Option<u32>,
}

impl Layout {
    /// A table with a rank of its own, or with rows of no process, has no partitions.
    fn folder(self, root: &Path, table: &Table, rank: Option<u32>) -> PathBuf {
        let folder = root.join(format!("{}.{}", table.name, Writer::EXTENSION));
        let is_plain = table.columns.iter().any(|column| column.name == "rank")
            || ["losses", "clocks"].contains(&table.name);
        match (self.first_rank, rank) {
            (Some(_), Some(rank)) if !is_plain => folder.join(format!("rank={rank}")),
            (Some(_), None) if !is_plain => folder.join(format!("rank={NO_RANK}")),
            _ => folder,
        }
    }
}

pub(crate) fn is_own_name(name: &str) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    name == "run.parquet"
        || name
            .strip_prefix("rank=")
            .is_some_and(|rank| rank == NO_RANK || is_number(rank))
        || name
            .strip_prefix("process-")
            .and_then(|it| it.strip_suffix(".parquet"))
            .is_some_and(is_number)
}

pub fn has_ranks(trace: &Trace) -> bool {
    trace
        .processes()
        .iter()
        .any(|process| process.rank.is_some())
}

/// `fill` is to have [`write_processes`] called for all of the trace's processes.
pub fn export(
    trace: &Trace,
    path: &Path,
    fill: impl FnOnce(&Path, Layout) -> Result<()>,
) -> Result<()> {
    let layout = Layout {
        first_rank: trace
            .processes()
            .iter()
            .filter_map(|process| process.rank)
            .min(),
    };
    destination::folder(path, crate::is_table_file::<Writer>, |root| {
        fs::create_dir(root.join(DRAFTS))?;
        fill(&std::path::absolute(root)?, layout)?;
        let mut batches = trace.batches();
        let first = batches.advance()?.map(std::mem::take).unwrap_or_default();
        for table in TABLES {
            let folder = layout.folder(root, table, layout.first_rank);
            // An empty table still has its columns.
            if (table.rows)(&first) > 0
                || !root
                    .join(format!("{}.{}", table.name, Writer::EXTENSION))
                    .exists()
            {
                fs::create_dir_all(&folder)?;
                let mut writer = Writer::create(table, &folder.join("run.parquet"))?;
                writer.write(&first)?;
                writer.finish()?;
            }
        }
        Ok(fs::remove_dir_all(root.join(DRAFTS))?)
    })
}

pub fn write_processes(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    root: &Path,
    layout: Layout,
) -> Result<()> {
    trace
        .share_out_processes(
            MAX_THREADS,
            || (),
            |(), process| write_process(trace, process, window, root, layout),
        )
        .map(drop)
}

fn write_process(
    trace: &Trace,
    process: &Process,
    window: &RangeInclusive<i64>,
    root: &Path,
    layout: Layout,
) -> Result<()> {
    let drafts = tempfile::tempdir_in(root.join(DRAFTS))?;
    let mut writers: Vec<Option<Writer>> = TABLES.iter().map(|_| None).collect();
    each_batch(trace.batches_of(process.id), window, |batch: &Batch| {
        for (table, slot) in TABLES
            .iter()
            .zip(&mut writers)
            .filter(|(table, _)| (table.rows)(batch) > 0)
        {
            match slot {
                Some(writer) => writer,
                None => slot.insert(Writer::create(table, &drafts.path().join(table.name))?),
            }
            .write(batch)?;
        }
        Ok(())
    })?;
    for (table, writer) in TABLES
        .iter()
        .zip(writers)
        .filter_map(|(table, writer)| Some((table, writer?)))
    {
        writer.finish()?;
        let folder = layout.folder(root, table, process.rank);
        fs::create_dir_all(&folder)?;
        fs::rename(
            drafts.path().join(table.name),
            folder.join(format!("process-{}.parquet", process.id.0)),
        )?;
    }
    Ok(())
}
