//! The rocpd database. All processes share one set of tables. A row has its natural id, such as a
//! pid or a stream's number, wherever that is free.

mod schema;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use lanescope_model::Metric;
use lanescope_model::table::Arguments;
use rusqlite::{Connection, OptionalExtension, ToSql, params};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;

use super::counts::Count;
use super::process::ProcessData;
use super::records::{Record, Stamp, What, typed};
use super::{AgentIndex, Feed, json};

/// Ids that are not natural ones start here, above every real pid and tid.
const FIRST_SPARE_ID: i64 = 1 << 32;
const MAX_REMEMBERED_STRINGS: usize = 1 << 14;

pub struct Database {
    connection: Connection,
    suffix: String,
    /// The INSERT statement of each target. Targets are static texts, so their address identifies
    /// them.
    statements: FxHashMap<*const u8, String>,
    strings: FxHashMap<Box<str>, i64>,
    hosts: FxHashMap<String, i64>,
    pids: FxHashSet<u32>,
    tids: FxHashSet<u32>,
    streams: FxHashSet<u64>,
    last_spare_id: i64,
    /// How many agents the earlier processes had, and below that how many kernels.
    agents: usize,
    kernels: usize,
}

/// Writes one process's rows, and knows their ids.
pub struct Process<'a> {
    pub database: &'a mut Database,
    pub data: &'a ProcessData<'a>,
    pub node: i64,
    pub id: i64,
    threads: FxHashMap<u32, i64>,
    /// The id of the track of each thread and category.
    tracks: FxHashMap<(i64, i64), i64>,
    /// The row of each hardware counter, in the order of the counters' own ids.
    counters: Vec<i64>,
}

pub fn write(feed: Feed, path: &Path) -> Result<()> {
    fill(path, |database| {
        database.string("")?;
        feed(&mut |data| {
            let mut process = Process::begin(database, data)?;
            data.each_record(&data.selection.domains, |record| {
                process.add(record, record.domain().kind_name())
            })?;
            database.agents += data.agents.len();
            database.kernels += 1 + data.names.kernels.len();
            Ok(())
        })
    })
}

/// Creates the database at `path`, and lets `add` fill it in one transaction.
pub fn fill(path: &Path, add: impl FnOnce(&mut Database) -> Result<()>) -> Result<()> {
    let connection = Connection::open(path)?;
    let guid = guid();
    // The file is a draft until it is whole, so it needs no journal.
    connection.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA foreign_keys = OFF; BEGIN",
    )?;
    connection.execute_batch(&schema::statements(&guid))?;
    let mut database = Database {
        connection,
        suffix: schema::suffix(&guid),
        statements: FxHashMap::default(),
        strings: FxHashMap::default(),
        hosts: FxHashMap::default(),
        pids: FxHashSet::default(),
        tids: FxHashSet::default(),
        streams: FxHashSet::default(),
        last_spare_id: FIRST_SPARE_ID,
        agents: 0,
        kernels: 0,
    };
    for (tag, value) in [
        ("schema_version", "3"),
        ("uuid", &schema::suffix(&guid)),
        ("guid", &guid),
    ] {
        database.insert("metadata(tag, value)", params![tag, value])?;
    }
    add(&mut database)?;
    Ok(database.connection.execute_batch("COMMIT")?)
}

/// Makes a UUID of version 7: the time in milliseconds, and then random bits.
fn guid() -> String {
    let millis = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis();
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    let time_high = millis >> 16;
    let time_low = millis & 0xffff;
    let variant = 0x8000 | high >> 50;
    format!(
        "{time_high:08x}-{time_low:04x}-7{:03x}-{variant:04x}-{:012x}",
        high & 0xfff,
        low >> 16
    )
}

impl Database {
    /// Inserts a row, and returns its id. `target` is a table's plain name with its columns, as in
    /// `string(string)`.
    pub fn insert(&mut self, target: &'static str, values: &[&dyn ToSql]) -> Result<i64> {
        let sql = self.statements.entry(target.as_ptr()).or_insert_with(|| {
            let target = target.replacen('(', &format!("{}(", self.suffix), 1);
            format!(
                "INSERT INTO rocpd_{target} VALUES ({})",
                vec!["?"; values.len()].join(", ")
            )
        });
        Ok(self.connection.prepare_cached(sql)?.insert(values)?)
    }

    /// Gives the id of a string, which is inserted if it is new.
    pub fn string(&mut self, text: &str) -> Result<i64> {
        if let Some(id) = self.strings.get(text) {
            return Ok(*id);
        }
        let known = self.connection.query_row(
            "SELECT id FROM rocpd_string WHERE string = ?",
            [text],
            |row| row.get(0),
        );
        let id = known
            .optional()?
            .map_or_else(|| self.insert("string(string)", &[&text]), Ok)?;
        if self.strings.len() == MAX_REMEMBERED_STRINGS {
            self.strings.clear();
        }
        self.strings.insert(text.into(), id);
        Ok(id)
    }

    fn natural_or_spare(&mut self, natural: u32, is_free: bool) -> i64 {
        self.last_spare_id += 1;
        if is_free {
            natural.into()
        } else {
            self.last_spare_id
        }
    }

    fn node(&mut self, host: &str) -> Result<i64> {
        if !self.hosts.contains_key(host) {
            let hash = (rustc_hash::FxBuildHasher.hash_one(host) >> 1) as i64;
            let id = self.insert(
                "info_node(hash, machine_id, system_name, hostname)",
                params![hash, host, "Linux", host],
            )?;
            self.hosts.insert(host.into(), id);
        }
        Ok(self.hosts[host])
    }
}

impl<'a> Process<'a> {
    pub fn begin(database: &'a mut Database, data: &'a ProcessData) -> Result<Self> {
        let process = data.process;
        let [start_ns, end_ns] = data.times_ns();
        let node = database.node(&process.host)?;
        let is_free = database.pids.insert(process.pid);
        let id = database.natural_or_spare(process.pid, is_free);
        // Runs hold no environment, and this much of it tells readers the rank.
        let environment = process
            .rank
            .map_or(json!({}), |rank| json!({"RANK": rank.to_string()}))
            .to_string();
        let config = data.config.to_string();
        database.insert(
            "info_process(id, nid, ppid, pid, init, fini, start, end, command, environment, extdata)",
            params![
                id,
                node,
                data.parent_pid(),
                process.pid,
                start_ns,
                end_ns,
                start_ns,
                end_ns,
                &*process.command,
                environment,
                config
            ],
        )?;
        let mut this = Self {
            database,
            data,
            node,
            id,
            threads: FxHashMap::default(),
            tracks: FxHashMap::default(),
            counters: Vec::new(),
        };
        this.thread(process.pid)?;
        this.stream(0)?;
        this.add_agents()?;
        this.add_kernels()?;
        this.add_hardware_counters()?;
        this.add_carried()?;
        Ok(this)
    }

    fn add_carried(&mut self) -> Result<()> {
        let insert = format!(
            "INSERT INTO lanescope_rows{}(pid, record) VALUES (?, ?)",
            self.database.suffix
        );
        let mut insert = self.database.connection.prepare(&insert)?;
        self.data.each_carried(AgentIndex::Node, |json| {
            Ok(insert.execute(params![self.id, json]).map(drop)?)
        })
    }

    pub fn agent(&self, node: usize) -> i64 {
        (self.database.agents + node) as i64
    }

    fn add_agents(&mut self) -> Result<()> {
        for agent in &self.data.agents {
            let id = self.agent(agent.node);
            let node = agent.node as i64;
            let product = &agent.product;
            let [model, vendor] = ["Model_Name", "Vendor_Name"].map(|column| agent.value(column));
            let index = agent.index_in_kind() as i64;
            let extra = agent.to_json().to_string();
            self.database.insert(
                "info_agent(id, nid, pid, type, absolute_index, logical_index, type_index, uuid, name, model_name, \
                 vendor_name, product_name, user_name, extdata)",
                params![id, self.node, self.id, agent.kind(), node, node, index, 0, product, model.as_str(), vendor.as_str(), product, product, extra],
            )?;
        }
        Ok(())
    }

    fn add_hardware_counters(&mut self) -> Result<()> {
        for (_, Metric { name, unit, .. }, agent) in self.data.counters() {
            let agent = self.agent(agent);
            self.counters.push(self.database.insert(
                "info_pmc(nid, pid, agent_id, target_arch, name, symbol, units, value_type, is_constant, is_derived)",
                params![self.node, self.id, agent, "GPU", name, name, unit, "ABS", 0, 0],
            )?);
        }
        Ok(())
    }

    fn add_kernels(&mut self) -> Result<()> {
        let agent = self.agent(self.data.agents.len().min(2) - 1);
        let code_object = self.database.insert(
            "info_code_object(nid, pid, agent_id, uri, load_base, load_size, load_delta, storage_type, extdata)",
            params![self.node, self.id, agent, "", 0, 0, 0, "MEMORY", json::code_object(self.data).to_string()],
        )?;
        let symbols = (self.database.kernels as i64..).zip(json::kernel_symbols(self.data));
        for (id, symbol) in symbols.skip(1) {
            let [name, shown] =
                ["kernel_name", "formatted_kernel_name"].map(|key| symbol[key].as_str());
            let registers = symbol["arch_vgpr_count"].as_i64();
            self.database.insert(
                "info_kernel_symbol(id, nid, pid, code_object_id, kernel_name, display_name, kernel_object, \
                 kernarg_segment_size, kernarg_segment_alignment, group_segment_size, private_segment_size, \
                 sgpr_count, arch_vgpr_count, accum_vgpr_count, extdata)",
                params![
                    id,
                    self.node,
                    self.id,
                    code_object,
                    name,
                    shown,
                    0,
                    0,
                    0,
                    0,
                    0,
                    0,
                    registers,
                    0,
                    symbol.to_string()
                ],
            )?;
        }
        Ok(())
    }

    pub fn thread(&mut self, tid: u32) -> Result<i64> {
        if !self.threads.contains_key(&tid) {
            let is_free = self.database.tids.insert(tid);
            let id = self.database.natural_or_spare(tid, is_free);
            let name = self.data.names.threads.get(&tid);
            let [start_ns, end_ns] = self.data.times_ns();
            self.database.insert(
                "info_thread(id, nid, ppid, pid, tid, name, start, end)",
                params![
                    id,
                    self.node,
                    self.data.parent_pid(),
                    self.id,
                    tid,
                    name,
                    start_ns,
                    end_ns
                ],
            )?;
            self.threads.insert(tid, id);
        }
        Ok(self.threads[&tid])
    }

    /// Gives a stream's id, which is also that of its queue. Processes share the rows of both.
    fn stream(&mut self, number: u64) -> Result<i64> {
        if self.database.streams.insert(number) {
            for (target, word) in [
                ("info_stream(id, nid, pid, name)", "Stream"),
                ("info_queue(id, nid, pid, name)", "Queue"),
            ] {
                let name = if number == 0 {
                    format!("Default {word}")
                } else {
                    format!("{word} {number}")
                };
                self.database
                    .insert(target, params![number as i64, self.node, self.id, name])?;
            }
        }
        Ok(number as i64)
    }

    fn add_event(&mut self, record: &Record, category: i64) -> Result<i64> {
        let correlation = record.stamp.correlation as i64;
        let (parent, external) = match record.what {
            What::Kernel(dispatch) => (correlation, dispatch.region.unwrap_or(0) as i64),
            What::Copy { .. } => (correlation, 0),
            _ => (0, 0),
        };
        let extra = if matches!(record.what, What::Marker) {
            json!({"message": record.name})
        } else {
            json!({})
        };
        self.database.insert(
            "event(category_id, stack_id, parent_stack_id, correlation_id, extdata)",
            params![category, correlation, parent, external, extra.to_string()],
        )
    }

    pub fn add_arguments(&mut self, event: i64, arguments: Option<&Arguments>) -> Result<()> {
        for (position, (kind, name, value)) in (0_i64..).zip(typed(arguments)) {
            self.database.insert(
                "arg(event_id, position, type, name, value)",
                params![event, position, kind, name, value],
            )?;
        }
        Ok(())
    }

    pub fn add(&mut self, record: &Record, category: &str) -> Result<()> {
        let Stamp {
            tid,
            start_ns,
            end_ns,
            ..
        } = record.stamp;
        let domain = record.domain();
        let node = self.node;
        let pid = self.id;
        let thread = self.thread(tid)?;
        let category = self.database.string(category)?;
        let event = self.add_event(record, category)?;
        self.add_arguments(event, record.arguments.as_ref())?;
        match record.what {
            What::Marker if start_ns == end_ns => {
                if !self.tracks.contains_key(&(thread, category)) {
                    let track = self.database.insert("track(nid, pid, tid, name_id)", params![node, pid, thread, category])?;
                    self.tracks.insert((thread, category), track);
                }
                self.database.insert("sample(track_id, timestamp, event_id)", params![self.tracks[&(thread, category)], start_ns, event])
            }
            What::Call | What::Marker => {
                let name = self.database.string(domain.operations().get(record.operation).unwrap_or(&record.name))?;
                self.database.insert(
                    "region(nid, pid, tid, start, end, name_id, event_id)",
                    params![node, pid, thread, start_ns, end_ns, name, event],
                )
            }
            What::Kernel(dispatch) => {
                let agent = self.agent(dispatch.agent);
                let kernel = (self.database.kernels + dispatch.kernel) as i64;
                let stream = self.stream(dispatch.stream)?;
                let [bx, by, bz] = dispatch.block;
                let [gx, gy, gz] = dispatch.grid.map(u64::cast_signed);
                for Count { id: counter, value, .. } in self.data.names.counts.at(dispatch.counts)? {
                    self.database.insert("pmc_event(event_id, pmc_id, value)", params![event, self.counters[counter - 1], value])?;
                }
                let region = self.database.string(dispatch.region.map_or("", |_| record.name))?;
                self.database.insert(
                    "kernel_dispatch(nid, pid, tid, agent_id, kernel_id, dispatch_id, queue_id, stream_id, start, \
                     end, private_segment_size, group_segment_size, workgroup_size_x, workgroup_size_y, \
                     workgroup_size_z, grid_size_x, grid_size_y, grid_size_z, region_name_id, event_id)",
                    params![
                        node, pid, thread, agent, kernel, dispatch.number as i64, stream, stream, start_ns, end_ns, 0,
                        dispatch.shared_bytes, bx, by, bz, gx, gy, gz, region, event
                    ],
                )
            }
            What::Copy { stream, source, destination, bytes } => {
                let name = self.database.string(record.name)?;
                let region = self.database.string("")?;
                let stream = self.stream(stream)?;
                let [source, destination] = [source, destination].map(|node| self.agent(node));
                self.database.insert(
                    "memory_copy(nid, pid, tid, start, end, name_id, dst_agent_id, src_agent_id, size, queue_id, \
                     stream_id, region_name_id, event_id)",
                    params![node, pid, thread, start_ns, end_ns, name, destination, source, bytes as i64, 0, stream, region, event],
                )
            }
            What::Allocation { agent, address, bytes } => {
                let kind = agent.map_or("FREE", |_| "ALLOC");
                let agent = agent.map(|node| self.agent(node));
                self.database.insert(
                    "memory_allocate(nid, pid, tid, agent_id, type, level, start, end, address, size, queue_id, \
                     stream_id, event_id)",
                    params![node, pid, thread, agent, kind, "REAL", start_ns, end_ns, address as i64, bytes as i64, 0, 0, event],
                )
            }
        }
        .map(drop)
    }
}
