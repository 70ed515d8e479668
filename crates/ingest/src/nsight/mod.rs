//! Reads the SQLite export of Nsight Systems.
//!
//! Its times count from the session's start. That start is added to them, so that the files of
//! several ranks line up.

mod waits;

use std::collections::BTreeMap;
use std::io;

use lanescope_model::{KernelShape, LossCode, Site};

use crate::collector::{Collector, Name};
use crate::database::{Database, Lookup, NamedRow};
use crate::job::{Job, Jobs, Record, Stamp};
use crate::{MAX_TIME_NS, Stop};

const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
const FILLS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
/// Nsight's default is to time each launch of a graph as a whole.
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
/// This table has the calls of CUDA's driver as well as its runtime.
const CUDA_CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
const OTHER_CALLS: [&str; 3] = ["OSRT_API", "CUDNN_EVENTS", "CUBLAS_EVENTS"];
/// Tables with times that hold no events of the program, or only repeat those that we read.
const PASSED_OVER: [&str; 3] = [
    "CUDA_GRAPH_EVENTS",
    "CUDA_GRAPH_NODE_EVENTS",
    "DIAGNOSTIC_EVENT",
];

/// Values of `severity` in `DIAGNOSTIC_EVENT`. The other levels only inform.
const WARNING: u8 = 2;
const ERROR: u8 = 3;

/// Values of `eventType` in `NVTX_EVENTS`.
const MARK: u32 = 34;
const PUSH_POP_RANGE: u32 = 59;
const START_END_RANGE: u32 = 60;
const DOMAIN_CREATE: u32 = 75;
/// The types of NVTX event that only name a category, a thread, a domain, a device, a context or a
/// stream.
const NAMINGS: [u32; 7] = [33, 39, DOMAIN_CREATE, 76, 97, 98, 99];

/// Nsight's id for a thread: a host, a pid and a tid, of which the last two take 24 bits each.
#[derive(Clone, Copy)]
struct GlobalId(i64);

impl GlobalId {
    const MASK: i64 = (1 << 24) - 1;

    fn of(row: &NamedRow) -> Self {
        Self(
            row.number("globalTid")
                .or_else(|| row.number("globalPid"))
                .unwrap_or(0),
        )
    }

    fn process(self) -> i64 {
        self.0 >> 24
    }

    fn tid(self) -> u32 {
        (self.0 & Self::MASK) as u32
    }
}

struct Reader<'a, 'b> {
    database: &'a Database,
    strings: &'b Lookup<'a>,
    collector: &'b mut Collector,
    /// The host, the time base and the devices that every process of the file shares.
    host: String,
    base_ns: i64,
    product_names: BTreeMap<String, String>,
    jobs: Jobs<i64>,
    /// The latest time so far, at which a range that never ended is taken to end.
    last_ns: i64,
    unread_markers: u64,
}

/// Reads the database. Returns false, having added nothing, if it is not Nsight's.
pub fn read(file_name: &str, database: &Database, collector: &mut Collector) -> Result<bool, Stop> {
    if !database.has("StringIds") {
        return Ok(false);
    }
    let strings = database.lookup("StringIds");
    let mut reader = Reader {
        database,
        strings: &strings,
        collector,
        host: String::new(),
        base_ns: 0,
        product_names: BTreeMap::new(),
        jobs: Jobs::default(),
        last_ns: i64::MIN,
        unread_markers: 0,
    };
    reader.read_target()?;
    reader.read_ops()?;
    reader.read_calls()?;
    reader.read_markers()?;
    let unexplained_switches = reader.read_waits()?;
    reader.read_names()?;

    let Reader {
        jobs,
        unread_markers,
        ..
    } = reader;
    jobs.finish(file_name, collector);
    collector.lose(
        LossCode::NotRead,
        format!("{file_name}: NVTX events of other kinds are not read"),
        unread_markers,
        "",
    );
    collector.lose(
        LossCode::NotRead,
        format!(
            "{file_name}: records of {} do not say why their thread stopped, and are not read",
            waits::SCHEDULING
        ),
        unexplained_switches,
        "",
    );
    let known = [
        &[KERNELS, GRAPHS, COPIES, FILLS, CUDA_CALLS, "NVTX_EVENTS"][..],
        &OTHER_CALLS,
        &PASSED_OVER,
        &waits::TABLES,
    ]
    .concat();
    let has_events = |table: &&str| {
        ["start", "timestamp"]
            .iter()
            .any(|column| database.has_column(table, column))
    };
    for table in database
        .tables()
        .filter(|table| !known.contains(table))
        .filter(has_events)
    {
        collector.lose(
            LossCode::NotRead,
            format!("{file_name}: records of {table} are not read"),
            database.count(table),
            "",
        );
    }
    let reason = format!(
        "{file_name}: graphs were timed as a whole, so each is one op, and its gaps count as busy"
    );
    collector.lose(
        LossCode::DeviceOpsInexact,
        reason,
        database.count(GRAPHS),
        "record with --cuda-graph-trace=node",
    );
    report_diagnostics(file_name, database, collector)?;
    collector.lose_rest_if(database.is_damaged(), file_name);
    Ok(true)
}

/// Keeps Nsight's own warnings and errors, which are the only sign that it dropped events.
fn report_diagnostics(
    file_name: &str,
    database: &Database,
    collector: &mut Collector,
) -> io::Result<()> {
    database.each_row("DIAGNOSTIC_EVENT", |row| {
        let Some(severity @ (WARNING | ERROR)) = row.number("severity") else {
            return Ok(());
        };
        let text = row.text("text").unwrap_or_default();
        // Nsight says these of nearly every recording: of each API that a process did not use, and
        // of its own view of the scheduler, which no other row depends on.
        let is_routine = severity == WARNING
            && (text.contains("Does the process use")
                || text.starts_with("Scheduling information is absent"));
        let code = if is_routine {
            LossCode::WriterRemark
        } else {
            LossCode::WriterLostData
        };
        let text = text.trim_end().trim_end_matches('.');
        collector.lose(
            code,
            format!("{file_name}: Nsight Systems warns: {text}"),
            1,
            "",
        );
        Ok(())
    })
}

impl Reader<'_, '_> {
    fn read_target(&mut self) -> io::Result<()> {
        self.database
            .each_row("TARGET_INFO_SESSION_START_TIME", |row| {
                self.base_ns = row
                    .number::<u64>("utcEpochNs")
                    .filter(|time_ns| *time_ns <= MAX_TIME_NS)
                    .unwrap_or(0) as i64;
                Ok(())
            })?;
        self.database.each_row("TARGET_INFO_SYSTEM_ENV", |row| {
            if row.text("name").as_deref() == Some("Hostname") {
                self.host = row.text("value").unwrap_or_default();
            }
            Ok(())
        })?;
        self.database.each_row("TARGET_INFO_GPU", |row| {
            self.product_names.extend(
                row.number::<u8>("id")
                    .map(|id| id.to_string())
                    .zip(row.text("name")),
            );
            Ok(())
        })
    }

    /// Adds what `record` makes of the row, to the row's process.
    fn add(
        &mut self,
        row: &NamedRow,
        end_ns: Option<i64>,
        record: impl FnOnce(&mut Job, &mut Collector) -> Option<Record>,
    ) -> io::Result<()> {
        let process = GlobalId::of(row).process();
        let start = |job: &mut Job| {
            job.process.pid = (process & GlobalId::MASK) as u32;
            job.process.host = self.host.clone();
            job.base_ns = self.base_ns;
            job.product_names = self.product_names.clone();
        };
        let Some(job) = self.jobs.of_record(process, start) else {
            return Ok(());
        };
        let stamp = row
            .number("start")
            .zip(end_ns)
            .and_then(|(start, end)| Stamp::new(start, end, row.number("correlationId")));
        self.last_ns = self.last_ns.max(stamp.and(end_ns).unwrap_or(i64::MIN));
        let record = record(job, self.collector);
        job.add(stamp.zip(record), self.collector)
    }

    fn read_ops(&mut self) -> io::Result<()> {
        let database = self.database;
        let strings = self.strings;
        [KERNELS, GRAPHS, COPIES, FILLS]
            .into_iter()
            .try_for_each(|table| {
                database.each_row(table, |row| {
                    self.add(row, row.number("end"), |job, collector| {
                        let device =
                            job.device(&row.number::<u32>("deviceId")?.to_string(), collector);
                        let stream = row.number("streamId")?;
                        let bytes = row.number("bytes");
                        Some(match table {
                            KERNELS => {
                                let name = row
                                    .number("demangledName")
                                    .or_else(|| row.number("shortName"));
                                Record::Kernel {
                                    device,
                                    stream,
                                    name: name_of(name, strings, collector),
                                    shape: shape(row),
                                }
                            }
                            GRAPHS => {
                                let name = format!(
                                    "CUDA graph {}",
                                    row.number::<u64>("graphId").unwrap_or(0)
                                );
                                let name = collector.name(Site::named(&name));
                                Record::Kernel {
                                    device,
                                    stream,
                                    name,
                                    shape: shape(row),
                                }
                            }
                            COPIES => Record::Copy {
                                device,
                                stream,
                                direction: direction(row.number("copyKind")),
                                pageable: is_pageable(row),
                                bytes,
                            },
                            _ => Record::Fill {
                                device,
                                stream,
                                bytes,
                            },
                        })
                    })
                })
            })
    }

    fn read_calls(&mut self) -> io::Result<()> {
        let database = self.database;
        let strings = self.strings;
        [CUDA_CALLS]
            .into_iter()
            .chain(OTHER_CALLS)
            .try_for_each(|table| {
                database.each_row(table, |row| {
                    self.add(row, row.number("end"), |job, collector| {
                        let name = name_of(row.number("nameId"), strings, collector);
                        let has_failed = row
                            .number::<i64>("returnValue")
                            .is_some_and(|status| status != 0);
                        job.failed_launches += u64::from(has_failed && collector.is_launch(name));
                        Some(Record::Call {
                            tid: GlobalId::of(row).tid(),
                            name,
                        })
                    })
                })
            })
    }

    fn read_markers(&mut self) -> io::Result<()> {
        let database = self.database;
        let strings = self.strings;
        let text = |row: &NamedRow| {
            row.text("text")
                .or_else(|| strings.text(row.number("textId"), "value"))
        };
        let domain_of =
            |row: &NamedRow| (GlobalId::of(row).process(), row.number::<i64>("domainId"));
        let mut domains = BTreeMap::<_, Name>::new();
        database.each_row("NVTX_EVENTS", |row| {
            if row.number("eventType") == Some(DOMAIN_CREATE) {
                domains.extend(
                    text(row).map(|name| (domain_of(row), self.collector.name(Site::named(&name)))),
                );
            }
            self.last_ns = self.last_ns.max(
                row.number("end")
                    .or_else(|| row.number("start"))
                    .unwrap_or(i64::MIN),
            );
            Ok(())
        })?;
        database.each_row("NVTX_EVENTS", |row| {
            let kind = row.number("eventType").unwrap_or(PUSH_POP_RANGE);
            let end_ns = match kind {
                MARK => row.number("start"),
                PUSH_POP_RANGE | START_END_RANGE => row.number("end"),
                _ => {
                    self.unread_markers += u64::from(!NAMINGS.contains(&kind));
                    return Ok(());
                }
            };
            self.add(row, end_ns.or(Some(self.last_ns)), |_, collector| {
                let domain = domains
                    .get(&domain_of(row))
                    .map(|name| collector.text(*name).into());
                let name = collector.name(Site {
                    domain,
                    ..Site::named(without_ids(&text(row).unwrap_or_default()))
                });
                let detached = kind == START_END_RANGE;
                let unfinished = end_ns.is_none();
                Some(Record::Marker {
                    tid: GlobalId::of(row).tid(),
                    name,
                    detached,
                    unfinished,
                })
            })
        })
    }

    fn read_names(&mut self) -> io::Result<()> {
        ["PROCESSES", "MPI_RANKS", "ThreadNames"]
            .into_iter()
            .try_for_each(|table| {
                self.database.each_row(table, |row| {
                    let id = GlobalId::of(row);
                    let Some(job) = self.jobs.existing(&id.process()) else {
                        return Ok(());
                    };
                    match table {
                        "PROCESSES" => {
                            job.process.command = row.text("name").unwrap_or_default().into()
                        }
                        "MPI_RANKS" => job.process.rank = row.number("rank"),
                        _ => job.thread_names.extend(
                            self.strings
                                .text(row.number("nameId"), "value")
                                .map(|name| (id.tid(), name)),
                        ),
                    }
                    Ok(())
                })
            })
    }
}

/// Returns the string with this id, less the version that CUPTI adds to a function's name, as in
/// `cudaMalloc_v3020`.
fn name_of(id: Option<i64>, strings: &Lookup, collector: &mut Collector) -> Name {
    let name = strings
        .text(id, "value")
        .unwrap_or_else(|| "(unknown)".into());
    let is_version =
        |digits: &str| digits.len() >= 4 && digits.bytes().all(|digit| digit.is_ascii_digit());
    let plain = name
        .rsplit_once("_v")
        .filter(|(start, digits)| start.starts_with("cuda") && is_version(digits));
    collector.name(Site::named(plain.map_or(&name, |(start, _)| start)))
}

/// Drops the numbers that PyTorch's `emit_nvtx` gives to every range, which would make each a
/// marker of its own.
fn without_ids(text: &str) -> &str {
    let end = [", seq = ", ", op_id = "]
        .iter()
        .filter_map(|id| text.find(id))
        .min();
    &text[..end.unwrap_or(text.len())]
}

fn shape(row: &NamedRow) -> KernelShape {
    let number = |column| row.number::<u32>(column).unwrap_or(0);
    KernelShape {
        grid: ["gridX", "gridY", "gridZ"].map(number),
        block: ["blockX", "blockY", "blockZ"].map(number),
        registers: number("registersPerThread"),
        shared_bytes: number("staticSharedMemory").saturating_add(number("dynamicSharedMemory")),
    }
}

/// Returns `None` for a copy with no end in the host's memory, or none of a known kind.
fn is_pageable(copy: &NamedRow) -> Option<bool> {
    /// Values of `ENUM_CUDA_MEM_KIND`, which are one less than CUPTI's.
    const PAGEABLE: Option<u8> = Some(0);
    const PINNED: Option<u8> = Some(1);
    let ends = ["srcKind", "dstKind"].map(|column| copy.number(column));
    (ends.contains(&PAGEABLE) || ends.contains(&PINNED)).then(|| ends.contains(&PAGEABLE))
}

/// Translates a value of `ENUM_CUDA_MEMCPY_OPER`. A CUDA array counts as device memory.
fn direction(copy_kind: Option<u8>) -> &'static str {
    match copy_kind {
        Some(1 | 3 | 11) => "HtoD",
        Some(2 | 4 | 12) => "DtoH",
        Some(5..=8 | 13) => "DtoD",
        Some(9) => "HtoH",
        Some(10) => "PtoP",
        _ => "unknown",
    }
}
