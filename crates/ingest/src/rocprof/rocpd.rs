//! Reads the rocpd database of rocprofv3 and rocprof-sys.
//!
//! A file has a set of tables for each recording in it, whose names end in the recording's GUID.
//! Rows name things by id, and each is looked up when it is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use lanescope_model::{LossCode, Process, RANK_VARIABLES, Site};
use serde::Deserialize;

use super::{copying_agent, direction, is_process_range, shape};
use crate::Stop;
use crate::collector::{Collector, Name};
use crate::database::{Database, Lookup, NamedRow};
use crate::job::{Job, Jobs, Record, Stamp};
use crate::own_export::CarriedTables;

const PROCESSES: &str = "rocpd_info_process";
/// The tables that are read, beside the `info` ones. The rows of any other are counted as a loss.
const READ: [&str; 9] = [
    "metadata",
    "string",
    "track",
    "event",
    "arg",
    "region",
    "sample",
    "kernel_dispatch",
    "memory_copy",
];
const MAX_LABEL_LEN: usize = 4096;

fn suffixes(database: &Database) -> impl Iterator<Item = &str> {
    database
        .tables()
        .filter_map(|table| table.strip_prefix(PROCESSES))
}

pub fn is_one(database: &Database) -> bool {
    suffixes(database).next().is_some()
}

/// Reads each recording whose GUID is not yet in `seen`, since a merged database may lie beside its
/// parts.
pub fn read(
    file_name: &str,
    database: &Database,
    seen: &mut BTreeSet<String>,
    collector: &mut Collector,
) -> Result<(), Stop> {
    for suffix in
        suffixes(database).filter(|suffix| suffix.is_empty() || seen.insert((*suffix).into()))
    {
        let tables = Tables::new(database, suffix);
        let mut reader = Reader {
            tables: &tables,
            collector,
            jobs: Jobs::default(),
            unread: 0,
            carried: CarriedTables::default(),
        };
        reader.read()?;
        let Reader {
            jobs,
            unread,
            carried,
            ..
        } = reader;
        jobs.finish(file_name, collector);
        collector.lose(
            LossCode::NotRead,
            format!("{file_name}: samples of stacks and counters are not read"),
            if carried.cover("sample") { 0 } else { unread },
            "",
        );
        tables.count_the_rest(file_name, &carried, collector)?;
    }
    collector.lose_rest_if(database.is_damaged(), file_name);
    Ok(())
}

struct Tables<'a> {
    database: &'a Database,
    suffix: &'a str,
    strings: Lookup<'a>,
    nodes: Lookup<'a>,
    processes: Lookup<'a>,
    threads: Lookup<'a>,
    agents: Lookup<'a>,
    symbols: Lookup<'a>,
    tracks: Lookup<'a>,
    events: Lookup<'a>,
}

/// What a record's row in `event` adds.
#[derive(Default)]
struct Details {
    /// The category, in upper case. rocprof-sys writes it in lower case.
    category: String,
    correlation: Option<u64>,
    /// A marker's text.
    message: Option<String>,
}

fn label(row: &NamedRow, column: &str) -> Option<String> {
    row.text(column)
        .map(|text| text[..text.floor_char_boundary(MAX_LABEL_LEN)].into())
}

impl<'a> Tables<'a> {
    fn new(database: &'a Database, suffix: &'a str) -> Self {
        let lookup = |name| database.lookup(&format!("rocpd_{name}{suffix}"));
        Self {
            database,
            suffix,
            strings: lookup("string"),
            nodes: lookup("info_node"),
            processes: lookup("info_process"),
            threads: lookup("info_thread"),
            agents: lookup("info_agent"),
            symbols: lookup("info_kernel_symbol"),
            tracks: lookup("track"),
            events: lookup("event"),
        }
    }

    fn each_row(
        &self,
        name: &str,
        visit: impl FnMut(&NamedRow) -> io::Result<()>,
    ) -> io::Result<()> {
        self.database
            .each_row(&format!("rocpd_{name}{}", self.suffix), visit)
    }

    fn string(&self, row: &NamedRow, column: &str) -> Option<String> {
        self.strings.text(row.number(column), "string")
    }

    fn details(&self, row: &NamedRow) -> Details {
        #[derive(Deserialize)]
        struct Extra {
            message: String,
        }
        let details = self.events.find(row.number("event_id"), |event| {
            let extra = event.text("extdata").filter(|json| json != "{}");
            Some(Details {
                category: self
                    .string(event, "category_id")
                    .unwrap_or_default()
                    .to_uppercase(),
                // `correlation_id` is the program's own number, and mostly 0.
                correlation: event.number("stack_id"),
                message: extra
                    .and_then(|json| serde_json::from_str(&json).ok())
                    .map(|extra: Extra| extra.message),
            })
        });
        details.unwrap_or_default()
    }

    fn process(&self, id: Option<i64>) -> Process {
        let process = self.processes.find(id, |row| {
            let environment = row
                .text("environment")
                .and_then(|json| serde_json::from_str(&json).ok());
            let environment: BTreeMap<String, String> = environment.unwrap_or_default();
            Some(Process {
                host: self
                    .nodes
                    .find(row.number("nid"), |node| label(node, "hostname"))
                    .unwrap_or_default(),
                pid: row.number("pid")?,
                rank: RANK_VARIABLES
                    .iter()
                    .find_map(|name| environment.get(*name)?.parse().ok()),
                command: label(row, "command").unwrap_or_default().into(),
                ..Process::default()
            })
        });
        process.unwrap_or_else(|| Process {
            pid: id.unwrap_or(0) as u32,
            ..Process::default()
        })
    }

    /// Returns the tid of the thread with this row id. Where the row is lost the id stands in,
    /// since rocprofv3 uses the tid for it.
    fn tid(&self, id: Option<i64>, job: &mut Job) -> Option<u32> {
        let tid = self.threads.find(id, |thread| {
            let tid = thread.number("tid")?;
            if !job.thread_names.contains_key(&tid) {
                job.thread_names.extend(
                    label(thread, "name")
                        .filter(|name| !name.is_empty())
                        .map(|name| (tid, name)),
                );
            }
            Some(tid)
        });
        tid.or_else(|| id?.try_into().ok())
    }

    fn device(&self, id: Option<i64>, job: &mut Job, collector: &mut Collector) -> Option<Name> {
        let node = self.agents.find(id, |agent| {
            let node = agent.number::<u16>("logical_index")?.to_string();
            if !job.product_names.contains_key(&node) {
                job.product_names
                    .extend(label(agent, "product_name").map(|name| (node.clone(), name)));
            }
            Some(node)
        });
        Some(job.device(&node.or_else(|| Some(id?.to_string()))?, collector))
    }

    /// Reports the tables that were not read, and a schema that we do not know.
    fn count_the_rest(
        &self,
        file_name: &str,
        carried: &CarriedTables,
        collector: &mut Collector,
    ) -> io::Result<()> {
        for table in self.database.tables() {
            if let Some(name) = table.strip_prefix("rocpd_").and_then(|rest| rest.strip_suffix(self.suffix))
                && !name.starts_with("info_")
                && !READ.contains(&name)
                && !carried.cover(name)
                // Every name ends in the empty suffix.
                && (!self.suffix.is_empty() || suffixes(self.database).all(|suffix| suffix.is_empty() || !table.ends_with(suffix)))
            {
                collector.lose(
                    LossCode::NotRead,
                    format!("{file_name}: records of {name} are not read"),
                    self.database.count(table),
                    "",
                );
            }
        }
        self.each_row("metadata", |row| {
            if row.text("tag").as_deref() == Some("schema_version")
                && let Some(version) =
                    label(row, "value").filter(|version| version.split('.').next() != Some("3"))
            {
                let reason =
                    format!("{file_name} has rocpd's schema {version}, and was read as schema 3");
                collector.lose(
                    LossCode::NotRead,
                    reason,
                    1,
                    "if records are missing, give the output of `rocpd convert -f pftrace`",
                );
            }
            Ok(())
        })
    }
}

struct Reader<'a, 'b> {
    tables: &'b Tables<'a>,
    collector: &'b mut Collector,
    /// The processes, by the id of their row.
    jobs: Jobs<Option<i64>>,
    unread: u64,
    carried: CarriedTables,
}

impl Reader<'_, '_> {
    fn read(&mut self) -> io::Result<()> {
        let tables = self.tables;
        tables
            .database
            .each_row(&format!("lanescope_rows{}", tables.suffix), |row| {
                self.add_carried(row)
            })?;
        tables.each_row("kernel_dispatch", |row| self.add_kernel(row))?;
        tables.each_row("memory_copy", |row| self.add_copy(row))?;
        tables.each_row("region", |row| self.add_region(row))?;
        tables.each_row("sample", |row| self.add_sample(row))
    }

    /// Adds what `record` makes, to the process with that id.
    fn add(
        &mut self,
        process: Option<i64>,
        stamp: Option<Stamp>,
        record: impl FnOnce(&mut Job, &mut Collector) -> Option<Record>,
    ) -> io::Result<()> {
        let start = |job: &mut Job| job.process = self.tables.process(process);
        let Some(job) = self.jobs.of_record(process, start) else {
            return Ok(());
        };
        let record = record(job, self.collector);
        job.add(stamp.zip(record), self.collector)
    }

    fn add_carried(&mut self, row: &NamedRow) -> io::Result<()> {
        let process = row.number("pid");
        let json = row.text("record").unwrap_or_default();
        self.carried.note(&json);
        let start = |job: &mut Job| job.process = self.tables.process(process);
        self.jobs
            .of_record(process, start)
            .map_or(Ok(()), |job| job.carry(&json, self.collector))
    }

    fn add_kernel(&mut self, row: &NamedRow) -> io::Result<()> {
        let tables = self.tables;
        self.add(
            row.number("pid"),
            stamp(row, &tables.details(row)),
            |job, collector| {
                let symbol = tables.symbols.find(row.number("kernel_id"), |symbol| {
                    let name = symbol.text("display_name").filter(|name| !name.is_empty());
                    Some((
                        name.or_else(|| symbol.text("kernel_name"))?,
                        symbol.number("arch_vgpr_count").unwrap_or(0),
                    ))
                });
                let unknown = || Some((format!("kernel {}", row.number::<i64>("kernel_id")?), 0));
                let (name, registers) = symbol.or_else(unknown)?;
                let number = |column| row.number(column).unwrap_or(0);
                let items = ["grid_size_x", "grid_size_y", "grid_size_z"].map(number);
                let block =
                    ["workgroup_size_x", "workgroup_size_y", "workgroup_size_z"].map(number);
                Some(Record::Kernel {
                    device: tables.device(row.number("agent_id"), job, collector)?,
                    stream: stream(row),
                    name: collector.name(Site::named(&name)),
                    shape: shape(items, block, registers, number("group_segment_size")),
                })
            },
        )
    }

    fn add_copy(&mut self, row: &NamedRow) -> io::Result<()> {
        let tables = self.tables;
        self.add(
            row.number("pid"),
            stamp(row, &tables.details(row)),
            |job, collector| {
                let direction = direction(&tables.string(row, "name_id").unwrap_or_default());
                let agent = row.number(copying_agent(direction, "src_agent_id", "dst_agent_id"));
                let device =
                    tables.device(agent.or_else(|| row.number("dst_agent_id")), job, collector)?;
                Some(Record::Copy {
                    device,
                    stream: stream(row),
                    direction,
                    pageable: None,
                    bytes: row.number("size"),
                })
            },
        )
    }

    fn add_region(&mut self, row: &NamedRow) -> io::Result<()> {
        let tables = self.tables;
        let details = self.tables.details(row);
        if details.category.ends_with("SAMPLING") {
            self.unread += 1;
            return Ok(());
        }
        self.add(row.number("pid"), stamp(row, &details), |job, collector| {
            let function = tables
                .string(row, "name_id")
                .unwrap_or_else(|| "(unknown)".into());
            Some(details.span(tables.tid(row.number("tid"), job)?, &function, collector))
        })
    }

    /// Adds a mark, or a call that took no time. The call's name is not in the file.
    fn add_sample(&mut self, row: &NamedRow) -> io::Result<()> {
        let tables = self.tables;
        let details = self.tables.details(row);
        if !details.category.contains("_API") {
            self.unread += 1;
            return Ok(());
        }
        let owner = tables.tracks.find(row.number("track_id"), |track| {
            Some((track.number("pid"), track.number("tid")))
        });
        let (process, thread) = owner.unwrap_or_default();
        let stamp = row
            .number("timestamp")
            .and_then(|time_ns| Stamp::new(time_ns, time_ns, details.correlation));
        self.add(process, stamp, |job, collector| {
            Some(details.span(tables.tid(thread, job)?, &details.category, collector))
        })
    }
}

impl Details {
    /// Makes a region's record. What is no call to a library counts as a marker, such as
    /// rocprof-sys's functions and regions.
    fn span(&self, tid: u32, function: &str, collector: &mut Collector) -> Record {
        let is_marker =
            self.category.starts_with("MARKER_CORE") || self.category == "ROCM_MARKER_API";
        if self.category.contains("_API") && !is_marker {
            return Record::Call {
                tid,
                name: collector.name(Site::named(function)),
            };
        }
        let name = collector.name(Site::named(self.message.as_deref().unwrap_or(function)));
        Record::Marker {
            tid,
            name,
            detached: is_process_range(function),
            unfinished: false,
        }
    }
}

fn stamp(row: &NamedRow, details: &Details) -> Option<Stamp> {
    Stamp::new(
        row.number("start")?,
        row.number("end")?,
        details.correlation,
    )
}

fn stream(row: &NamedRow) -> u64 {
    row.number("stream_id")
        .or_else(|| row.number("queue_id"))
        .unwrap_or(0)
}
