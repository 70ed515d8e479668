//! The rows whose form in a record differs from their form in a batch.

use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{
    Backlog, Batch, DeviceOp, Launch, Loss, MAX_NAME_BYTES, Number, OpKind, Parameter,
    ParameterValue, Process, ProcessId, Sample, SiteRef, Span,
};

/// Tells a process from all others. Its id would not do, since a folder may hold files of several
/// traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    process: u32,
    pid: u32,
    start_ns: i64,
}

impl Identity {
    pub fn of(process: &Process) -> Self {
        Self {
            process: process.id.0,
            pid: process.pid,
            start_ns: process.start_ns,
        }
    }

    pub fn pid(self) -> u32 {
        self.pid
    }

    /// Returns the id that the process had in the trace that was exported.
    pub fn exported_id(self) -> ProcessId {
        ProcessId(self.process)
    }

    pub fn start_ns(self) -> i64 {
        self.start_ns
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CarriedProcess {
    pub identity: Identity,
    pub parent: Option<Identity>,
    pub host: String,
    pub rank: Option<u32>,
    /// `None` for one that is too long for a record. The format's own field for it then stands.
    pub command: Option<String>,
    pub start_ns: i64,
    pub end_ns: i64,
    pub exit: Option<u8>,
    #[serde(default)]
    pub has_vanished: bool,
    pub kept_from_ns: Option<i64>,
    pub cores: Option<f32>,
    #[serde(default)]
    pub is_own_recording: bool,
}

impl CarriedProcess {
    /// The part of the process that lies in the window, if any does. It has an exit status only if
    /// its end does.
    pub fn new(
        process: &Process,
        processes: &[Process],
        window: &RangeInclusive<i64>,
    ) -> Option<Self> {
        let start_ns = process.start_ns.max(*window.start());
        let end_ns = process.end_ns.min(*window.end());
        let parent = process
            .parent
            .map(|parent| Identity::of(parent.find_in(processes)));
        let has_end = end_ns == process.end_ns;
        let exit = process.exit.filter(|_| has_end);
        let has_vanished = process.has_vanished && has_end;
        (start_ns <= end_ns).then(|| Self {
            start_ns,
            end_ns,
            exit,
            has_vanished,
            ..Self::whole(process, parent)
        })
    }

    pub fn whole(process: &Process, parent: Option<Identity>) -> Self {
        Self {
            identity: Identity::of(process),
            parent,
            host: process.host.clone(),
            rank: process.rank,
            command: Some(process.command.to_string())
                .filter(|command| command.len() <= MAX_NAME_BYTES),
            start_ns: process.start_ns,
            end_ns: process.end_ns,
            exit: process.exit,
            has_vanished: process.has_vanished,
            kept_from_ns: process.kept_from_ns,
            cores: process.cores,
            is_own_recording: process.is_own_recording,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CarriedLoss {
    /// `None` for a loss of the whole trace.
    pub owner: Option<Identity>,
    #[serde(flatten)]
    pub loss: Loss,
}

impl CarriedLoss {
    pub fn new(loss: &Loss, processes: &[Process]) -> Self {
        Self {
            owner: loss
                .process
                .map(|process| Identity::of(process.find_in(processes))),
            loss: loss.clone(),
        }
    }
}

/// Finds a span among those of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SpanPlace {
    pub tid: u32,
    pub start_ns: i64,
    pub end_ns: i64,
}

impl From<&Span> for SpanPlace {
    fn from(span: &Span) -> Self {
        Self {
            tid: span.tid,
            start_ns: span.start_ns,
            end_ns: span.end_ns,
        }
    }
}

/// Its value is text, since JSON has no number for an infinity or a NaN.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CarriedParameter {
    tid: u32,
    pub(super) time_ns: i64,
    name: String,
    kind: String,
    value: String,
}

impl From<&Parameter> for CarriedParameter {
    fn from(
        Parameter {
            tid,
            time_ns,
            name,
            value,
        }: &Parameter,
    ) -> Self {
        let kind = value.type_name().into();
        Self {
            tid: *tid,
            time_ns: *time_ns,
            name: name.clone(),
            kind,
            value: value.to_string(),
        }
    }
}

impl From<CarriedParameter> for Parameter {
    fn from(
        CarriedParameter {
            tid,
            time_ns,
            name,
            kind,
            value,
        }: CarriedParameter,
    ) -> Self {
        Self {
            tid,
            time_ns,
            name,
            value: ParameterValue::parse(&kind, &value),
        }
    }
}

impl ParameterValue {
    /// From its [type's name](Self::type_name) and its text.
    pub fn parse(kind: &str, text: &str) -> Self {
        let number = match kind {
            "int" => text.parse().ok().map(Number::Signed),
            "uint" => text.parse().ok().map(Number::Unsigned),
            "real" => text.parse().ok().map(Number::Real),
            _ => None,
        };
        number.map_or_else(|| Self::Text(text.into()), Self::Number)
    }
}

/// Many samples, with each distinct stack once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CarriedSamples {
    stacks: Vec<Vec<SiteRef>>,
    samples: Vec<CarriedSample>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct CarriedSample {
    tid: u32,
    time_ns: i64,
    weight_ns: i64,
    on_cpu: bool,
    /// An index into the stacks.
    stack: usize,
    location: SiteRef,
    user_location: Option<SiteRef>,
}

impl From<&[Sample]> for CarriedSamples {
    fn from(samples: &[Sample]) -> Self {
        let mut stacks = Vec::new();
        let mut numbers = FxHashMap::default();
        let samples = samples.iter().map(|sample| {
            let stack = *numbers.entry(&*sample.functions).or_insert_with(|| {
                stacks.push(sample.functions.to_vec());
                stacks.len() - 1
            });
            let Sample {
                tid,
                time_ns,
                weight_ns,
                on_cpu,
                location,
                ..
            } = *sample;
            CarriedSample {
                tid,
                time_ns,
                weight_ns,
                on_cpu,
                stack,
                location,
                user_location: Some(sample.user_location).filter(|line| *line != SiteRef::UNKNOWN),
            }
        });
        Self {
            samples: samples.collect(),
            stacks,
        }
    }
}

impl CarriedSamples {
    pub(super) fn sites_mut(&mut self) -> impl Iterator<Item = &mut SiteRef> {
        self.stacks
            .iter_mut()
            .flatten()
            .chain(self.samples.iter_mut().flat_map(|sample| {
                sample
                    .user_location
                    .iter_mut()
                    .chain([&mut sample.location])
            }))
    }

    pub(super) fn times_mut(&mut self) -> impl Iterator<Item = &mut i64> {
        self.samples.iter_mut().map(|sample| &mut sample.time_ns)
    }

    pub(super) fn add_to(self, batch: &mut Batch) {
        /// No sample stands for more than this, and sums of times then cannot overflow.
        const LONGEST_WEIGHT_NS: i64 = 1 << 52;
        let spelled = |functions: Vec<SiteRef>| -> (Arc<str>, Arc<[SiteRef]>) {
            let names = functions
                .iter()
                .map(|function| &*batch.sites[*function].name);
            (Sample::join(names).into(), functions.into())
        };
        let stacks: Vec<_> = self.stacks.into_iter().map(spelled).collect();
        for CarriedSample {
            tid,
            time_ns,
            weight_ns,
            on_cpu,
            stack,
            location,
            user_location,
        } in self.samples
        {
            let (stack, functions) = stacks.get(stack).cloned().unwrap_or_default();
            let weight_ns = weight_ns.clamp(0, LONGEST_WEIGHT_NS);
            batch.samples.push(Sample {
                tid,
                time_ns,
                stack,
                functions,
                weight_ns,
                on_cpu,
                location,
                user_location: user_location.unwrap_or(SiteRef::UNKNOWN),
            });
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CarriedBacklog {
    ops: Vec<PendingOp>,
    launches: u64,
    oldest: Option<(i64, SiteRef)>,
}

/// An op that never finished, and so has no times.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct PendingOp {
    device: Arc<str>,
    stream: u64,
    kind: OpKind,
    site: SiteRef,
    location: SiteRef,
    launch_tid: Option<u32>,
    launch_ns: Option<i64>,
}

impl From<&Backlog> for CarriedBacklog {
    fn from(backlog: &Backlog) -> Self {
        let pending = |op: &DeviceOp| {
            let DeviceOp {
                stream,
                kind,
                site,
                location,
                launch,
                ..
            } = *op;
            let launch_tid = launch.map(|launch| launch.tid);
            let launch_ns = launch.map(|launch| launch.time_ns);
            PendingOp {
                device: op.device.clone(),
                stream,
                kind,
                site,
                location,
                launch_tid,
                launch_ns,
            }
        };
        Self {
            ops: backlog.ops.iter().map(pending).collect(),
            launches: backlog.launches,
            oldest: backlog.oldest,
        }
    }
}

impl From<CarriedBacklog> for Backlog {
    fn from(
        CarriedBacklog {
            ops,
            launches,
            oldest,
        }: CarriedBacklog,
    ) -> Self {
        let op = |PendingOp {
                      device,
                      stream,
                      kind,
                      site,
                      location,
                      launch_tid,
                      launch_ns,
                  }| DeviceOp {
            device,
            stream,
            kind,
            site,
            location,
            start_ns: 0,
            end_ns: 0,
            bytes: None,
            direction: None,
            pageable: None,
            shape: None,
            correlation: None,
            launch: launch_tid.zip(launch_ns).map(|(tid, time_ns)| Launch {
                tid,
                time_ns,
                has_span: false,
            }),
            graph_node: None,
            queued: None,
        };
        Self {
            ops: ops.into_iter().map(op).collect(),
            launches,
            oldest,
        }
    }
}

impl CarriedBacklog {
    pub(super) fn times_mut(&mut self) -> impl Iterator<Item = &mut i64> {
        let launches = self.ops.iter_mut().filter_map(|op| op.launch_ns.as_mut());
        launches.chain(self.oldest.iter_mut().map(|(time_ns, _)| time_ns))
    }

    pub(super) fn sites_mut(&mut self) -> impl Iterator<Item = &mut SiteRef> {
        let of_ops = self
            .ops
            .iter_mut()
            .flat_map(|op| [&mut op.site, &mut op.location]);
        of_ops.chain(self.oldest.iter_mut().map(|(_, line)| line))
    }
}
