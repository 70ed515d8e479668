//! Reads rocprofv3's `*_results.json`.
//!
//! Records name things by number, and the tables of those may stand anywhere in the file. So it is
//! read twice: for the tables, and then for the records.

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use lanescope_model::{CommandLine, LossCode, Site, carried};
use lanescope_spill::{Keyed, Sorter};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{copying_agent, direction, is_process_range, shape};
use crate::Stop;
use crate::collector::{Clue, Collector, Name, Stream};
use crate::job::{Job, Record, Stamp};
use crate::json::Values;
use crate::own_export::CarriedTables;

pub const ROOT_KEY: &str = "rocprofiler-sdk-tool";
/// The most agents, and the most kernels. Further rows are counted as damaged, since no real file
/// has so many.
const MAX_TABLE_ROWS: usize = 1 << 22;

#[derive(Clone, Copy, Default, Deserialize)]
struct Handle {
    handle: u64,
}

#[derive(Deserialize)]
struct Metadata {
    pid: u32,
    #[serde(default)]
    node: Node,
    #[serde(default)]
    command: Vec<String>,
}

#[derive(Default, Deserialize)]
struct Node {
    hostname: String,
}

#[derive(Deserialize)]
struct Agent {
    id: Handle,
    logical_node_id: u32,
    product_name: String,
}

#[derive(Deserialize)]
struct Symbol {
    kernel_id: u64,
    formatted_kernel_name: String,
    #[serde(default)]
    arch_vgpr_count: u32,
}

#[derive(Deserialize)]
struct Kind {
    operations: Vec<String>,
}

#[derive(Deserialize)]
struct MarkerText {
    key: u64,
    value: String,
}

#[derive(Deserialize)]
struct Entry {
    kind: usize,
    operation: usize,
    thread_id: u32,
    start_timestamp: i64,
    end_timestamp: i64,
    correlation_id: Correlation,
    stream_id: Option<Handle>,
    dispatch_info: Option<Dispatch>,
    src_agent_id: Option<Handle>,
    dst_agent_id: Option<Handle>,
    bytes: Option<u64>,
}

#[derive(Deserialize)]
struct Correlation {
    internal: u64,
}

#[derive(Deserialize)]
struct Dispatch {
    agent_id: Handle,
    queue_id: Handle,
    kernel_id: u64,
    group_segment_size: u32,
    workgroup_size: Size,
    grid_size: Size,
}

#[derive(Deserialize)]
struct Size {
    x: u32,
    y: u32,
    z: u32,
}

/// One process, with the tables that its records refer to.
#[derive(Default)]
struct Tables {
    job: Job,
    agents: FxHashMap<u64, u32>,
    /// Each kernel's name and number of registers, by its id.
    kernels: FxHashMap<u64, (Name, u32)>,
    kinds: Vec<Option<Kind>>,
    /// The markers' texts and records. There are as many of each, too many to hold, so they are
    /// joined by a sort.
    markers: Sorter<MarkerPart>,
    carried: CarriedTables,
    /// The device of each stream's latest kernel. Kernels are listed before calls.
    stream_devices: FxHashMap<u64, Name>,
}

#[derive(Serialize, Deserialize)]
enum MarkerPart {
    Text {
        correlation: u64,
        name: Name,
    },
    Record {
        correlation: u64,
        tid: u32,
        start_ns: i64,
        end_ns: i64,
        function: Name,
        detached: bool,
    },
}

impl Keyed for MarkerPart {
    type Key = u64;

    /// The sort is stable, and all texts are read before any record.
    fn key(&self) -> u64 {
        let (Self::Text { correlation, .. } | Self::Record { correlation, .. }) = self;
        *correlation
    }
}

pub fn read<R: BufRead>(
    file_name: &str,
    [first, second]: [R; 2],
    collector: &mut Collector,
) -> Result<(), Stop> {
    let mut processes = BTreeMap::<usize, Tables>::new();
    each_section(first, |process, key, values| {
        processes
            .entry(process)
            .or_default()
            .read(key, values, collector)
    })?;
    let is_cut = each_section(second, |process, key, values| {
        match processes.get_mut(&process) {
            Some(tables) if key.ends_with("_records") => values
                .members(|list, values| tables.read_records(file_name, list, values, collector)),
            _ => Ok(values.skip()?),
        }
    })?;
    for mut tables in processes.into_values() {
        tables.join_markers(collector)?;
        tables.job.finish(file_name, collector);
    }
    collector.lose_rest_if(is_cut, file_name);
    Ok(())
}

pub fn is_cut(input: impl BufRead) -> bool {
    each_section(input, |_, _, values| Ok(values.skip()?)).unwrap_or(true)
}

/// Visits each member of each process. Returns whether the file is cut.
fn each_section<R: BufRead>(
    input: R,
    mut visit: impl FnMut(usize, &str, &mut Values<R>) -> Result<(), Stop>,
) -> Result<bool, Stop> {
    let mut values = Values::new(input);
    let mut process = 0;
    values.members(|key, values| match key {
        ROOT_KEY => values.items(|values| {
            process += 1;
            values.members(|key, values| visit(process, key, values))
        }),
        _ => Ok(values.skip()?),
    })?;
    Ok(values.peek().is_some() || values.is_cut())
}

impl Tables {
    fn read(
        &mut self,
        key: &str,
        values: &mut Values<impl BufRead>,
        collector: &mut Collector,
    ) -> Result<(), Stop> {
        let process = &mut self.job.process;
        match key {
            "metadata" => {
                if let Some(Metadata { pid, node, command }) = values.parse()? {
                    process.pid = pid;
                    process.host = node.hostname;
                    process.command = CommandLine::from_words(command.iter().map(String::as_bytes));
                }
                Ok(())
            }
            "agents" => each_row(values, &mut self.job.damaged, |agent: Agent| {
                self.agents.insert(agent.id.handle, agent.logical_node_id);
                self.job
                    .product_names
                    .insert(agent.logical_node_id.to_string(), agent.product_name);
            }),
            "kernel_symbols" => each_row(values, &mut self.job.damaged, |symbol: Symbol| {
                let name = collector.name(Site::named(&symbol.formatted_kernel_name));
                self.kernels
                    .insert(symbol.kernel_id, (name, symbol.arch_vgpr_count));
            }),
            carried::LABEL => values.items(|values| {
                let json: Option<Box<RawValue>> = values.parse()?;
                let json = json.as_ref().map_or("", |json| json.get());
                self.carried.note(json);
                Ok(self.job.carry(json, collector)?)
            }),
            "strings" => values.members(|key, values| match key {
                "buffer_records" => {
                    self.kinds = values.parse()?.unwrap_or_default();
                    Ok(())
                }
                "marker_api" => values.items(|values| {
                    let Some(MarkerText { key, value }) = values.parse()? else {
                        self.job.damaged += 1;
                        return Ok(());
                    };
                    Ok(self.markers.push(MarkerPart::Text {
                        correlation: key,
                        name: collector.name(Site::named(&value)),
                    })?)
                }),
                _ => Ok(values.skip()?),
            }),
            _ => Ok(values.skip()?),
        }
    }

    fn read_records(
        &mut self,
        file_name: &str,
        list: &str,
        values: &mut Values<impl BufRead>,
        collector: &mut Collector,
    ) -> Result<(), Stop> {
        if self.carried.cover(list) {
            return Ok(values.skip()?);
        }
        if !list.ends_with("_api") && !matches!(list, "kernel_dispatch" | "memory_copy") {
            collector.lose(
                LossCode::NotRead,
                format!("{file_name}: records of {list} are not read"),
                values.count_items()?,
                "",
            );
            return Ok(());
        }
        values.items(|values| match values.parse()? {
            Some(entry) if list == "marker_api" => Ok(self.add_marker(entry, collector)?),
            entry => {
                if let Some((correlation, clue)) = entry.as_ref().and_then(|entry| self.clue(entry))
                {
                    self.job.add_clue(correlation, clue, collector)?;
                }
                let record = entry.and_then(|entry| self.record(list, entry, collector));
                Ok(self.job.add(record, collector)?)
            }
        })
    }

    /// Returns the correlation of a call that waits for a stream, and which stream that is.
    fn clue(&self, call: &Entry) -> Option<(u64, Clue)> {
        let is_sync = operation(&self.kinds, call).starts_with("hipStreamSynchronize");
        let number = call.stream_id.filter(|_| is_sync)?.handle;
        let device = *self.stream_devices.get(&number)?;
        Some((
            call.correlation_id.internal,
            Clue::StreamSync(Stream { device, number }),
        ))
    }

    fn add_marker(&mut self, entry: Entry, collector: &mut Collector) -> io::Result<()> {
        let function = operation(&self.kinds, &entry);
        self.markers.push(MarkerPart::Record {
            correlation: entry.correlation_id.internal,
            tid: entry.thread_id,
            start_ns: entry.start_timestamp,
            end_ns: entry.end_timestamp,
            function: collector.name(Site::named(function)),
            detached: is_process_range(function),
        })
    }

    /// Gives each marker's record its text. A record with no text is a call, such as one that
    /// pauses the profiler.
    fn join_markers(&mut self, collector: &mut Collector) -> io::Result<()> {
        let mut latest_text = None;
        std::mem::take(&mut self.markers).drain(|part| match part {
            MarkerPart::Text { correlation, name } => {
                latest_text = Some((correlation, name));
                Ok(())
            }
            MarkerPart::Record {
                correlation,
                tid,
                start_ns,
                end_ns,
                function,
                detached,
            } => {
                let record = match latest_text {
                    Some((key, name)) if key == correlation => Record::Marker {
                        tid,
                        name,
                        detached,
                        unfinished: false,
                    },
                    _ => Record::Call {
                        tid,
                        name: function,
                    },
                };
                self.job.add(
                    Stamp::new(start_ns, end_ns, Some(correlation)).zip(Some(record)),
                    collector,
                )
            }
        })
    }

    fn record(
        &mut self,
        list: &str,
        entry: Entry,
        collector: &mut Collector,
    ) -> Option<(Stamp, Record)> {
        let stamp = Stamp::new(
            entry.start_timestamp,
            entry.end_timestamp,
            Some(entry.correlation_id.internal),
        )?;
        let operation = operation(&self.kinds, &entry);
        let tid = entry.thread_id;
        let mut device = |agent: Handle, collector: &mut Collector| {
            let label = self
                .agents
                .get(&agent.handle)
                .map_or(agent.handle, |node| u64::from(*node));
            self.job.device(&label.to_string(), collector)
        };
        let record = match list {
            "kernel_dispatch" => {
                let Dispatch {
                    agent_id,
                    queue_id,
                    kernel_id,
                    group_segment_size,
                    workgroup_size,
                    grid_size,
                } = entry.dispatch_info?;
                let unknown = || {
                    (
                        collector.name(Site::named(&format!("kernel {kernel_id}"))),
                        0,
                    )
                };
                let (name, registers) = self
                    .kernels
                    .get(&kernel_id)
                    .copied()
                    .unwrap_or_else(unknown);
                let [items, block] = [grid_size, workgroup_size].map(|Size { x, y, z }| [x, y, z]);
                let device = device(agent_id, collector);
                if self.stream_devices.len() < MAX_TABLE_ROWS {
                    self.stream_devices
                        .extend(entry.stream_id.map(|stream| (stream.handle, device)));
                }
                Record::Kernel {
                    device,
                    stream: entry.stream_id.unwrap_or(queue_id).handle,
                    name,
                    shape: shape(items, block, registers, group_segment_size),
                }
            }
            "memory_copy" => {
                let direction = direction(operation);
                let device = device(
                    copying_agent(direction, entry.src_agent_id, entry.dst_agent_id)?,
                    collector,
                );
                Record::Copy {
                    device,
                    stream: entry.stream_id.unwrap_or_default().handle,
                    direction,
                    pageable: None,
                    bytes: entry.bytes,
                }
            }
            _ => Record::Call {
                tid,
                name: collector.name(Site::named(operation)),
            },
        };
        Some((stamp, record))
    }
}

fn operation<'a>(kinds: &'a [Option<Kind>], entry: &Entry) -> &'a str {
    let operation = kinds
        .get(entry.kind)
        .and_then(|kind| kind.as_ref()?.operations.get(entry.operation));
    operation.map_or("(unknown)", String::as_str)
}

fn each_row<T: for<'a> Deserialize<'a>>(
    values: &mut Values<impl BufRead>,
    skipped: &mut u64,
    mut take: impl FnMut(T),
) -> Result<(), Stop> {
    let mut rows = 0;
    values.items(|values| {
        rows += 1;
        values
            .parse()?
            .filter(|_| rows <= MAX_TABLE_ROWS)
            .map_or_else(|| *skipped += 1, &mut take);
        Ok(())
    })
}
