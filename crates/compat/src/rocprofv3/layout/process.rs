//! One process, surveyed so that it can be written as AMD's records.

use anyhow::Result;
use lanescope_export::fates::Fates;
use lanescope_export::notes::{Notes, Purpose};
use lanescope_export::{LeftOut, Pass, Rows};
use lanescope_model::carried::{self, Row};
use lanescope_model::{Batch, Metric, OpKind, Process, SpanKind, TableSet};
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

use super::agents::{self, Agent, AgentIndex};
use super::fates;
use super::names::Names;
use super::records::Domain;
use super::selection::Selection;
use super::stats::{Statistics, Tallies};

/// The spans that rocprofv3 has no record for.
pub const FUNCTIONS: Rows = Rows::some("spans", "Python calls, native calls and operators");

/// Which events are stored as lanescope's own records, beside the notes. A stand-in carries only
/// what its files hold anyway in tables that lanescope does not import.
#[derive(Clone, Copy, Default)]
pub struct Carrying {
    /// Whether every table but the counters is carried.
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

/// What the writers need to know of a process before its first record: its names, agents and
/// statistics. The records themselves are read anew by each [`Self::each_record`].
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
    /// Whether there are rows to carry beside the notes, which takes another scan.
    has_carried_events: bool,
    pub left_out: LeftOut,
}

impl<'a> ProcessData<'a> {
    /// Visits each process that has records, or else the first one, for its agents. The notes of
    /// the others are stored with the last that is visited. Returns the rows that AMD's formats
    /// have no place for.
    pub fn each(
        trace: &'a Trace,
        selection: &'a Selection,
        purpose: Purpose,
        mut visit: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<LeftOut> {
        let mut left_out = LeftOut::default();
        let mut guests = Notes::default();
        // A process is visited only once the next one is found, so that the last can take in the
        // notes of those after it.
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
        let mut tallies = Tallies::default();
        data.each_record(&selection.domains, |record| Ok(tallies.add(record)?))?;
        let statistics = tallies.finish()?;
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
        Pass::over_process(trace, process.id, &selection.window)
            .needing(TableSet::ALL)
            .each_batch(|batch| {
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
                has_carried_events =
                    has_carried_events || carrying.records_of(batch).next().is_some();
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

    /// Lists the domains that have records.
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

    /// Gives the node of a device's agent, or the CPU's for a device that is not known.
    pub fn node_of(&self, device: &str) -> usize {
        self.nodes.get(device).copied().unwrap_or(0)
    }

    /// Lists each hardware counter's id, its metric and its agent.
    pub fn counters(&self) -> impl Iterator<Item = (usize, &Metric, usize)> {
        (1..)
            .zip(&self.names.counts.counters)
            .map(move |(id, (metric, device))| (id, &**metric, self.node_of(device)))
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
        // Where threads stood at the end is carried too, and it comes only with all tables.
        Pass::over_process(self.trace, self.process.id, &self.selection.window)
            .needing(TableSet::ALL)
            .each_batch(|batch| {
                self.carrying
                    .records_of(batch)
                    .try_for_each(|record| visit(&self.json_of(record, index)))
            })
    }

    fn json_of(&self, mut record: carried::Record, index: AgentIndex) -> String {
        record
            .row
            .times_mut()
            .into_iter()
            .for_each(|time_ns| *time_ns += self.selection.shift_ns);
        if record.guest.is_none() {
            for device in record.row.devices_mut() {
                if let Some(node) = self.nodes.get(&**device) {
                    *device = self.agents[*node].label_when_read(index).into();
                }
            }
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
}
