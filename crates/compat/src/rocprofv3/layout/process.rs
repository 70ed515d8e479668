//! One process as AMD's records.

use anyhow::Result;
use lanescope_export::fates::Fates;
use lanescope_export::notes::{Notes, Purpose};
use lanescope_export::{LeftOut, Rows, each_batch};
use lanescope_model::carried::{self, Row};
use lanescope_model::table::span_arguments;
use lanescope_model::{
    Allocation, Batch, DeviceOp, Metric, OpKind, Process, SiteCache, Span, SpanKind,
};
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use super::agents::{self, Agent, AgentIndex};
use super::names::{Kernel, Names, is_pushed_range};
use super::records::{self, Dispatch, Domain, Record, Stamp, What};
use super::renaming::Renaming;
use super::selection::Selection;
use super::stats::Statistics;
use super::{counts, fates};

pub const FUNCTIONS: Rows = Rows::some("spans", "Python calls, native calls and operators");

/// Which events are carried beside the notes. A stand-in carries only what its files hold anyway,
/// in tables that lanescope does not read.
#[derive(Clone, Copy, Default)]
pub struct Carrying {
    /// All tables but counters.
    pub everything: bool,
    pub allocations: bool,
    pub samples: bool,
    pub counters: bool,
}

impl Carrying {
    fn records_of(self, batch: &Batch) -> impl Iterator<Item = carried::Record> {
        let is_wanted = move |record: &carried::Record| match record.row {
            _ if self.everything => true,
            Row::Allocations(_) => self.allocations,
            Row::Samples(_) => self.samples,
            Row::KernelMetrics(_) => true,
            _ => false,
        };
        let counters = batch
            .counters
            .iter()
            .filter(move |_| self.counters)
            .cloned()
            .map(Row::Counters);
        carried::events_of(batch)
            .filter(is_wanted)
            .chain(counters.map(Into::into))
    }
}

pub struct ProcessData<'a> {
    pub trace: &'a Trace,
    pub process: &'a Process,
    /// What the files say of the options that they were made with.
    pub config: serde_json::Value,
    pub selection: &'a Selection,
    pub names: Names,
    pub agents: Vec<Agent>,
    nodes: FxHashMap<String, usize>,
    pub statistics: Statistics,
    pub notes: Notes,
    purpose: Purpose,
    carrying: Carrying,
    /// It has rows to carry beside its notes, which takes another pass.
    has_carried_events: bool,
    pub left_out: LeftOut,
}

impl<'a> ProcessData<'a> {
    /// Visits the processes that have records, or else the first, for its agents. The others are
    /// guests in the notes of those. Returns the rows that AMD's formats have no place for.
    pub fn each(
        trace: &'a Trace,
        selection: &'a Selection,
        purpose: Purpose,
        mut visit: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<LeftOut> {
        let mut left_out = LeftOut::default();
        let mut guests = Notes::default();
        // A subject is visited only once the next one is found, so that the last can take in what
        // comes after it.
        let mut waiting: Option<Self> = None;
        for process in trace.processes() {
            let data = Self::new(trace, process, selection, purpose)?;
            left_out.merge(&data.left_out);
            let done = if waiting.is_none() || data.is_worth_a_file() {
                waiting.replace(data)
            } else {
                Some(data)
            };
            match done {
                Some(mut done) if done.is_worth_a_file() => visit(done.with_whole_trace())?,
                Some(done) => guests.host(done.process, done.notes, purpose),
                None => {}
            }
        }
        if let Some(mut last) = waiting {
            last.notes.append(guests);
            if purpose == Purpose::Export {
                last.notes.add_left_out(trace, &left_out);
            }
            visit(last.with_whole_trace())?;
        }
        Ok(left_out)
    }

    fn is_worth_a_file(&self) -> bool {
        self.domains().next().is_some()
            || self.purpose == Purpose::Export && self.has_carried_events
    }

    fn with_whole_trace(&mut self) -> &mut Self {
        self.notes.add_whole_trace(self.trace);
        self
    }

    fn new(
        trace: &'a Trace,
        process: &'a Process,
        selection: &'a Selection,
        purpose: Purpose,
    ) -> Result<Self> {
        let carrying = Carrying {
            everything: purpose == Purpose::Export,
            allocations: selection.domains.contains(&Domain::Allocation)
                && selection.periods.is_empty(),
            ..Carrying::default()
        };
        let data = Self::without_statistics(
            trace,
            process,
            selection,
            purpose,
            carrying,
            &fates::ROCPROF,
        )?;
        let mut statistics = Statistics::default();
        data.each_record(&selection.domains, |record| Ok(statistics.add(record)?))?;
        statistics.finish()?;
        Ok(Self { statistics, ..data })
    }

    pub fn without_statistics(
        trace: &'a Trace,
        process: &'a Process,
        selection: &'a Selection,
        purpose: Purpose,
        carrying: Carrying,
        fates: &Fates,
    ) -> Result<Self> {
        let mut names = Names::default();
        let mut notes = Notes::new(trace, process, &selection.window);
        let mut left_out = LeftOut::default();
        let mut has_carried_events = false;
        each_batch(trace.batches_of(process.id), &selection.window, |batch| {
            notes.add(trace, batch);
            left_out.add_tables(fates, batch);
            let functions = batch
                .spans
                .iter()
                .filter(|span| !matches!(span.kind, SpanKind::Api | SpanKind::Marker));
            left_out.add(FUNCTIONS, functions.count() as u64);
            let barriers = batch
                .device_ops
                .iter()
                .filter(|op| op.kind == OpKind::Barrier);
            left_out.add(
                Rows::some("device_ops", "barriers"),
                barriers.count() as u64,
            );
            has_carried_events = has_carried_events || carrying.records_of(batch).next().is_some();
            Ok(names.add(batch, selection)?)
        })?;
        names.counts.sort()?;
        let agents = agents::list(&names.devices, &process.host);
        let nodes = agents
            .iter()
            .filter_map(|agent| Some((agent.device.as_deref()?.into(), agent.node)))
            .collect();
        Ok(Self {
            trace,
            process,
            config: selection.config.clone(),
            selection,
            names,
            agents,
            nodes,
            statistics: Statistics::default(),
            notes,
            purpose,
            carrying,
            has_carried_events,
            left_out,
        })
    }

    /// Those that have records.
    pub fn domains(&self) -> impl Iterator<Item = Domain> {
        self.statistics.domains()
    }

    pub fn parent_pid(&self) -> Option<u32> {
        self.process
            .parent
            .map(|parent| self.trace.processes()[parent.0 as usize].pid)
    }

    /// The process's start and end.
    pub fn times_ns(&self) -> [i64; 2] {
        [self.process.start_ns, self.process.end_ns]
            .map(|time_ns| time_ns + self.selection.shift_ns)
    }

    /// Each counter's id, its metric and its agent.
    pub fn counters(&self) -> impl Iterator<Item = (usize, &Metric, usize)> {
        let node = |device: &str| self.nodes.get(device).copied().unwrap_or(0);
        (1..)
            .zip(&self.names.counts.counters)
            .map(move |(id, (metric, device))| (id, &**metric, node(device)))
    }

    /// Gives the JSON of each note. `index` says how the format's reader names the agents.
    pub fn each_note(
        &self,
        index: AgentIndex,
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        // The stand-ins' files name their devices in ways of their own.
        let is_wanted = |record: &&carried::Record| {
            self.purpose == Purpose::Export || !matches!(record.row, Row::Devices(_))
        };
        self.notes
            .iter()
            .filter(is_wanted)
            .try_for_each(|record| visit(&self.json_of(record.clone(), index)))
    }

    /// Gives the JSON of each note, and then of each row that the format carries as a record.
    pub fn each_carried(
        &self,
        index: AgentIndex,
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        self.each_note(index, &mut visit)?;
        if !self.has_carried_events {
            return Ok(());
        }
        each_batch(
            self.trace.batches_of(self.process.id),
            &self.selection.window,
            |batch| {
                self.carrying
                    .records_of(batch)
                    .try_for_each(|record| visit(&self.json_of(record, index)))
            },
        )
    }

    fn json_of(&self, mut record: carried::Record, index: AgentIndex) -> String {
        record
            .row
            .times_mut()
            .into_iter()
            .for_each(|time_ns| *time_ns += self.selection.shift_ns);
        if let Some(device) = record.row.device_mut().filter(|_| record.guest.is_none())
            && let Some(node) = self.nodes.get(&**device)
        {
            *device = self.agents[*node].label_when_read(index).into();
        }
        record.to_json()
    }

    /// Whether there is reason for a file of notes, in a format that would need a file for them.
    pub fn needs_notes(&self) -> bool {
        let has_gaps = |record: &carried::Record| {
            matches!(record.row, Row::Pauses(_) | Row::UnfinishedSpans(_))
        };
        self.purpose == Purpose::Export
            || self.notes.tells_of_trouble()
            || self.notes.iter().any(has_gaps)
    }

    /// Calls and markers come as they end. Each record is the same in every pass, whatever the
    /// `domains`.
    pub fn each_record(
        &self,
        domains: &[Domain],
        visit: impl FnMut(&Record) -> Result<()>,
    ) -> Result<()> {
        let mut pass = Pass {
            data: self,
            domains,
            visit,
            last_correlation: self.names.last_correlation,
            dispatches: 0,
            iterations: FxHashMap::default(),
            counted: counts::Progress::default(),
            functions: SiteCache::default(),
            kernels: SiteCache::default(),
            renaming: (self.selection.renames_kernels && domains.contains(&Domain::Kernel))
                .then(Renaming::default),
        };
        each_batch(
            self.trace.batches_of(self.process.id),
            &self.selection.window,
            |batch| {
                batch
                    .spans
                    .iter()
                    .try_for_each(|span| pass.add_span(span, batch))?;
                batch
                    .device_ops
                    .iter()
                    .try_for_each(|op| pass.add_op(op, batch))?;
                batch
                    .allocations
                    .iter()
                    .try_for_each(|allocation| pass.add_allocation(allocation))
            },
        )?;
        if let Some(renaming) = pass.renaming.take() {
            renaming.finish(|stamp, kernel| pass.give_kernel(stamp, kernel))?;
        }
        self.names.check()
    }
}

struct Pass<'a, F> {
    data: &'a ProcessData<'a>,
    domains: &'a [Domain],
    visit: F,
    /// A record that has no correlation gets the next.
    last_correlation: u64,
    dispatches: u64,
    iterations: FxHashMap<usize, u64>,
    counted: counts::Progress,
    functions: SiteCache<usize>,
    /// `None` for one that a filter leaves out.
    kernels: SiteCache<Option<usize>>,
    renaming: Option<Renaming>,
}

impl<F: FnMut(&Record) -> Result<()>> Pass<'_, F> {
    /// `None` if what began at `began_ns` is not collected.
    fn stamp(
        &mut self,
        tid: u32,
        times_ns: [i64; 2],
        began_ns: i64,
        correlation: Option<u64>,
    ) -> Option<Stamp> {
        let ProcessData {
            selection, process, ..
        } = self.data;
        self.last_correlation = self
            .last_correlation
            .wrapping_add(correlation.is_none().into());
        let [start_ns, end_ns] = times_ns.map(|time_ns| time_ns + selection.shift_ns);
        let stamp = Stamp {
            tid,
            start_ns,
            end_ns,
            correlation: correlation.unwrap_or(self.last_correlation),
        };
        selection
            .collects_at((began_ns - process.start_ns).max(0))
            .then_some(stamp)
    }

    fn give(&mut self, record: Record) -> Result<()> {
        if self.domains.contains(&record.domain()) {
            (self.visit)(&record)
        } else {
            Ok(())
        }
    }

    fn node(&self, device: &str) -> usize {
        self.data.nodes.get(device).copied().unwrap_or(0)
    }

    fn add_span(&mut self, span: &Span, batch: &Batch) -> Result<()> {
        let Span {
            tid,
            start_ns,
            end_ns,
            ..
        } = *span;
        let names = &self.data.names;
        let name = &batch.sites[span.site].name;
        let (operation, what) = match span.kind {
            SpanKind::Api => {
                let number = self.functions.get(&batch.sites, span.site, |_| {
                    names.functions.number(&name.to_string())
                });
                (number, What::Call)
            }
            SpanKind::Marker if span.detached => (records::PROCESS_RANGE, What::Marker),
            SpanKind::Marker if start_ns == end_ns => (records::MARK, What::Marker),
            SpanKind::Marker => (records::THREAD_RANGE, What::Marker),
            _ => return Ok(()),
        };
        if let Some(renaming) = self.renaming.as_mut().filter(|_| is_pushed_range(span)) {
            renaming.add_range(span, names.ranges.number(&name.to_string()))?;
        }
        let stamp = self.stamp(tid, [start_ns, end_ns], start_ns, span.correlation());
        let arguments = span.arguments.and_then(|_| span_arguments(batch, span));
        stamp.map_or(Ok(()), |stamp| {
            self.give(Record {
                name,
                operation,
                stamp,
                what,
                arguments,
            })
        })
    }

    fn add_op(&mut self, op: &DeviceOp, batch: &Batch) -> Result<()> {
        let ProcessData {
            names,
            selection,
            process,
            ..
        } = self.data;
        let (tid, began_ns) = op.launch.map_or((process.pid, op.start_ns), |launch| {
            (launch.tid, launch.time_ns)
        });
        let Some(stamp) = self.stamp(tid, [op.start_ns, op.end_ns], began_ns, op.correlation)
        else {
            return Ok(());
        };
        let agent = self.node(&op.device);
        let stream = names.stream(op.stream);
        match op.kind {
            OpKind::Barrier => Ok(()),
            OpKind::Copy | OpKind::Fill => {
                // AMD has no operation for a fill, nor for a copy whose ends are unknown.
                let (operation, source, destination) = match op.direction.unwrap_or_default() {
                    "HtoH" => (1, 0, 0),
                    "HtoD" | "HtoS" => (2, 0, agent),
                    "DtoH" | "StoH" => (3, agent, 0),
                    "DtoD" | "PtoP" | "DtoS" | "StoD" | "StoS" => (4, agent, agent),
                    _ => (0, agent, agent),
                };
                let what = What::Copy {
                    stream,
                    source,
                    destination,
                    bytes: op.bytes.unwrap_or(0),
                };
                self.give(Record::new(
                    Domain::Copy.operations()[operation],
                    operation,
                    stamp,
                    what,
                ))
            }
            OpKind::Kernel => {
                self.dispatches += 1;
                let kernel = self.kernels.get(&batch.sites, op.site, |site| {
                    let kernel = Kernel::of(site, op);
                    selection
                        .has_kernel(kernel.name(selection.kernel_names))
                        .then(|| names.kernels.number(&kernel))
                });
                let Some(kernel) = kernel else { return Ok(()) };
                let iteration = self.iterations.entry(kernel).or_default();
                *iteration += 1;
                if !selection.has_iteration(*iteration) {
                    return Ok(());
                }
                let counts = op
                    .correlation
                    .map(|correlation| names.counts.next_of(correlation, &mut self.counted));
                let counts = counts.transpose()?.unwrap_or_default();
                // Where the runtime chose the block, the trace's grid is in work-items already.
                let shape = op.shape.unwrap_or_default();
                let block = op.block().unwrap_or([1; 3]);
                let dispatch = Dispatch {
                    number: self.dispatches,
                    agent,
                    stream,
                    kernel,
                    region: None,
                    counts: (counts.start, counts.end),
                    registers: shape.registers,
                    shared_bytes: shape.shared_bytes,
                    block: shape.block,
                    grid: [0, 1, 2]
                        .map(|axis| u64::from(shape.grid[axis]) * u64::from(block[axis])),
                };
                match &mut self.renaming {
                    Some(renaming) if op.launch.is_some() => {
                        renaming.add_kernel(began_ns, stamp, dispatch)
                    }
                    _ => self.give_kernel(stamp, dispatch),
                }
            }
        }
    }

    fn give_kernel(&mut self, stamp: Stamp, dispatch: Dispatch) -> Result<()> {
        let data = self.data;
        let region = dispatch
            .region
            .and_then(|number| data.names.ranges.get(number));
        let kernel = data.names.kernels.get(dispatch.kernel).unwrap_or_default();
        let name = region
            .as_ref()
            .map_or(kernel.name(data.selection.kernel_names), |region| {
                region.as_str()
            });
        self.give(Record::new(
            name,
            records::DISPATCH_COMPLETE,
            stamp,
            What::Kernel(dispatch),
        ))
    }

    fn add_allocation(&mut self, allocation: &Allocation) -> Result<()> {
        let Allocation {
            tid,
            is_free,
            address,
            bytes,
            start_ns,
            end_ns,
            correlation,
            ..
        } = *allocation;
        let Some(stamp) = self.stamp(tid, [start_ns, end_ns], start_ns, correlation) else {
            return Ok(());
        };
        let agent = (!is_free).then(|| {
            allocation
                .device
                .as_deref()
                .map_or(0, |device| self.node(device))
        });
        let operation = if is_free {
            records::FREE
        } else {
            records::ALLOCATE
        };
        let name = Domain::Allocation.operations()[operation];
        self.give(Record::new(
            name,
            operation,
            stamp,
            What::Allocation {
                agent,
                address,
                bytes,
            },
        ))
    }
}
