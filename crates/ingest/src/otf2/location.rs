//! Reads the events of one location, which is OTF2's word for a thread or a stream, in their order.
//!
//! `stack`, `mpi` and `files` each handle some kinds of event.

use std::io::{self, Read};

use lanescope_model::{CommandLine, Number, ParameterValue, Site};
use lanescope_otf2::codes::{mapping, measurement, metric};
use lanescope_otf2::meaning::Fact;
use lanescope_otf2::{Definition, Entry, Event, Reading, Value};

use super::Reader;
use super::catalog::{Catalog, DefinitionKind, Facts};
use super::local::Local;
use super::process::Process;
use super::stack::Stack;
use crate::MAX_TIME_NS;
use crate::collector::{self, Name, What};

/// Whose events a location holds.
pub struct Identity {
    pub tid: u32,
    /// Whether the definitions gave no tid. The first event's attributes may yet give one.
    pub is_tid_made_up: bool,
    /// Whether it is the first thread of its process.
    pub is_master: bool,
    pub is_thread: bool,
    pub device: Option<Name>,
    pub stream: Option<u64>,
}

/// The state of reading one location.
pub struct Location<'a, 'b> {
    pub catalog: &'a Catalog,
    pub reader: &'a mut Reader<'b>,
    pub process: &'a mut Process,
    pub local: Local,
    identity: Identity,
    pub tid: u32,
    /// The device and the stream, if the location is one.
    pub stream: Option<(Name, u64)>,
    pub now_ns: i64,
    /// The attributes of the event at hand.
    pub facts: Facts,
    pub stack: Stack,
    pub collective_start_ns: Option<i64>,
    /// The time at which measurement went off, and the length of the stretch that a rewind dropped.
    off: Option<(i64, Option<i64>)>,
}

impl<'a, 'b> Location<'a, 'b> {
    pub fn new(
        catalog: &'a Catalog,
        reader: &'a mut Reader<'b>,
        process: &'a mut Process,
        local: Local,
        identity: Identity,
    ) -> Self {
        Self {
            catalog,
            reader,
            process,
            local,
            tid: identity.tid,
            stream: identity.device.zip(identity.stream),
            identity,
            now_ns: 0,
            facts: Facts::default(),
            stack: Stack::default(),
            collective_start_ns: None,
            off: None,
        }
    }

    /// Reads the location's file of events. Returns whether it was whole.
    pub fn read(&mut self, input: impl Read, chunk_len: usize) -> io::Result<bool> {
        let mut is_whole = true;
        let mut has_time = false;
        for entry in lanescope_otf2::Reader::of_events(input, chunk_len) {
            match entry {
                Entry::Time(tick) => {
                    let time_ns = self.local.nanoseconds(tick);
                    is_whole &= time_ns.is_some_and(|time_ns| !has_time || time_ns >= self.now_ns);
                    has_time = time_ns.is_some();
                    self.now_ns = time_ns.unwrap_or(self.now_ns);
                    continue;
                }
                Entry::Record(Event::Attributes { values }) => {
                    let known = |(id, value)| {
                        Some((
                            self.catalog.fact(self.local.id(mapping::ATTRIBUTE, id))?,
                            self.local.value(value),
                        ))
                    };
                    self.facts = Facts(values.into_iter().filter_map(known).collect());
                    continue;
                }
                Entry::Record(event) if has_time => self.read_event(event)?,
                Entry::Unknown => self.reader.without_table += 1,
                Entry::Record(_) => is_whole = false,
                Entry::Damage => {
                    is_whole = false;
                    has_time = false;
                    self.leave_all()?;
                }
            }
            self.facts.0.clear();
        }
        self.leave_all()?;
        self.switch_on()?;
        Ok(is_whole)
    }

    fn read_event(&mut self, event: Event) -> io::Result<()> {
        use Event::*;
        if std::mem::take(&mut self.identity.is_tid_made_up) {
            let pid = self
                .facts
                .number(Fact::Pid)
                .filter(|_| self.identity.is_master);
            self.tid = self.facts.number(Fact::Tid).or(pid).unwrap_or(self.tid);
        }
        match event {
            Enter { region } => self.enter(self.local.id(mapping::REGION, region)),
            Leave { region } => self.leave(self.local.id(mapping::REGION, region))?,
            ContextEnter { context, .. } => self.enter(self.region_of(context)),
            ContextLeave { context } => self.leave(self.region_of(context))?,
            Measurement {
                mode: measurement::OFF,
            } => {
                self.off
                    .get_or_insert((self.now_ns, self.facts.number(Fact::After)));
            }
            Measurement { .. } => self.switch_on()?,
            Metric { metric, readings } => self.read_metric(metric, &readings.0)?,
            ParameterSigned { parameter, value } => {
                self.read_parameter(parameter, ParameterValue::Number(Number::Signed(value)))?
            }
            ParameterUnsigned { parameter, value } => {
                self.read_parameter(parameter, ParameterValue::Number(Number::Unsigned(value)))?
            }
            ParameterString { parameter, text } => {
                let value = match self.facts.get(Fact::Real) {
                    Some(Value::Real(value)) => ParameterValue::Number(Number::Real(value)),
                    _ => ParameterValue::Text(self.text(text)),
                };
                self.read_parameter(parameter, value)?;
            }
            ProgramBegin { name, arguments } => self.begin_program(name, arguments),
            ProgramEnd { status } => {
                self.process.job.process.exit = status.try_into().ok();
                self.show_life();
            }
            ThreadBegin { .. } | ThreadEnd { .. } => self.show_life(),
            Send { .. }
            | Isend { .. }
            | IsendComplete { .. }
            | IrecvRequest { .. }
            | Recv { .. }
            | Irecv { .. }
            | RequestCancelled { .. }
            | CollectiveBegin {}
            | CollectiveEnd { .. }
            | CollectiveRequest { .. }
            | CollectiveComplete { .. } => self.read_mpi(event)?,
            IoCreate { .. }
            | IoDestroy { .. }
            | IoSeek { .. }
            | IoBegin { .. }
            | IoComplete { .. } => self.read_io(event)?,
            // The calls around these events say as much as they do.
            Attributes { .. }
            | RequestTest { .. }
            | ThreadCreate { .. }
            | ThreadWait { .. }
            | IoTest { .. }
            | IoIssued { .. }
            | CommCreate { .. }
            | CommDestroy { .. } => {}
        }
        Ok(())
    }

    pub fn add(&mut self, name: Name, start_ns: i64, end_ns: i64, what: What) -> io::Result<()> {
        self.add_on(self.tid, name, start_ns, end_ns, what)
    }

    pub fn add_on(
        &mut self,
        tid: u32,
        name: Name,
        start_ns: i64,
        end_ns: i64,
        what: What,
    ) -> io::Result<()> {
        let event = collector::Event {
            name,
            start_ns,
            end_ns: end_ns.max(start_ns),
            what,
        };
        self.process
            .job
            .add_event(Some(tid), event, self.reader.collector)
    }

    /// Moves a time by an offset from an event's attributes, unless that would put it out of range.
    pub fn shifted(&self, time_ns: i64, by_ns: Option<i64>) -> i64 {
        let shifted_ns = by_ns.and_then(|by_ns| time_ns.checked_add(by_ns));
        shifted_ns
            .filter(|time_ns| time_ns.unsigned_abs() <= MAX_TIME_NS)
            .unwrap_or(time_ns)
    }

    fn text(&self, id: u32) -> String {
        self.catalog.name(self.local.id(mapping::STRING, id)).into()
    }

    fn region_of(&self, context: u32) -> u32 {
        match self.catalog.get(
            DefinitionKind::Context,
            self.local.id(mapping::CALLING_CONTEXT, context),
        ) {
            Some(Definition::CallingContext { region, .. }) => *region,
            _ => lanescope_otf2::UNDEFINED,
        }
    }

    fn show_life(&mut self) {
        self.process
            .job
            .show_life(self.tid, self.now_ns, self.reader.collector);
    }

    fn begin_program(&mut self, name: u32, arguments: Vec<u32>) {
        const MAX_COMMAND_BYTES: usize = 2 << 20;
        if self.process.job.process.command.is_empty() {
            let mut bytes = 0;
            let words = std::iter::once(name)
                .chain(arguments)
                .map(|id| self.text(id))
                .take_while(|word| {
                    bytes += word.len() + 1;
                    bytes < MAX_COMMAND_BYTES
                });
            let words: Vec<_> = words.collect();
            self.process.job.process.command =
                CommandLine::from_words(words.iter().map(String::as_bytes));
        }
        self.process.job.process.pid = self.facts.number(Fact::Pid).unwrap_or(0);
        self.show_life();
    }

    /// Ends a stretch in which measurement was off. That is a pause, unless it took no time, which
    /// is how Score-P marks a rewind.
    fn switch_on(&mut self) -> io::Result<()> {
        let Some((start_ns, dropped_ns)) = self.off.take() else {
            return Ok(());
        };
        let name = self.reader.collector.name(Site::default());
        if start_ns == self.now_ns {
            self.add(
                name,
                start_ns,
                self.shifted(start_ns, dropped_ns),
                What::Rewind,
            )
        } else {
            self.add(name, start_ns, self.now_ns, What::Pause)
        }
    }

    fn read_parameter(&mut self, id: u32, value: ParameterValue) -> io::Result<()> {
        let name = match self.catalog.get(
            DefinitionKind::Parameter,
            self.local.id(mapping::PARAMETER, id),
        ) {
            Some(Definition::Parameter { name, .. }) => *name,
            _ => lanescope_otf2::UNDEFINED,
        };
        self.set_parameter(&self.catalog.name(name), value)
    }

    fn read_metric(&mut self, id: u32, readings: &[Reading]) -> io::Result<()> {
        let catalog = self.catalog;
        let class = match catalog.get(DefinitionKind::Metric, self.local.id(mapping::METRIC, id)) {
            Some(Definition::MetricInstance { class, .. }) => {
                catalog.get(DefinitionKind::Metric, *class)
            }
            class => class,
        };
        let members = if let Some(Definition::MetricClass { members, .. }) = class {
            &members.0[..]
        } else {
            &[]
        };
        for (index, Reading(value)) in readings.iter().enumerate() {
            let member = members
                .get(index)
                .and_then(|member| catalog.get(DefinitionKind::MetricMember, *member));
            let Some(&Definition::MetricMember {
                name,
                base,
                exponent,
                unit,
                ..
            }) = member
            else {
                self.reader.undefined += 1;
                continue;
            };
            let thread = if self.identity.is_thread {
                format!("thread {}: ", self.tid)
            } else {
                String::new()
            };
            let name = self
                .reader
                .collector
                .name(Site::named(&(thread + &catalog.name(name))));
            let unit = catalog
                .filled_text(unit)
                .map(|unit| self.reader.collector.name(Site::named(&unit)));
            let base: f64 = if base == metric::BASE_BINARY {
                2.0
            } else {
                10.0
            };
            let what = What::Counter {
                device: self.identity.device,
                value: value * base.powf(exponent as f64),
                unit,
            };
            self.add(name, self.now_ns, self.now_ns, what)?;
        }
        Ok(())
    }
}
