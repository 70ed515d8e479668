//! Takes from a process's batches what the causes depend on, and sorts it by time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use lanescope_knowledge::api::Api;
use lanescope_knowledge::role::{Role, StepSource};
use lanescope_model::{
    Batch, Detail, DeviceOp, OpKind, Pause, Process, SiteCache, Sites, Span, SpanKind,
};
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::places::{DeviceId, Line, Name, PlaceKey, Places};
use super::ranks::{ArrivalLog, Evidence, SeriesId};
use crate::intervals::Interval;
use crate::steps::StepFinder;

/// What the rules need of a span.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct HostSpan {
    pub start_ns: i64,
    pub end_ns: i64,
    pub tid: u32,
    depth: u32,
    pub kind: SpanKind,
    pub role: Role,
    pub place_key: PlaceKey,
}

impl Keyed for HostSpan {
    type Key = (i64, Reverse<i64>, u32);

    fn key(&self) -> Self::Key {
        (self.start_ns, Reverse(self.end_ns), self.depth)
    }
}

/// What the rules need of a device op.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Op {
    pub device: DeviceId,
    pub start_ns: i64,
    pub end_ns: i64,
    pub stream: u64,
    pub place_key: PlaceKey,
    pub launch: Option<Launch>,
    pub class: OpClass,
}

/// The thread that launched an op, and the start of its call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Launch {
    pub tid: u32,
    pub time_ns: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OpClass {
    Compute,
    /// A kernel of a collective.
    Communication,
    CopyToHost,
    /// A fill, or a copy in any other direction.
    OtherTransfer,
}

impl Op {
    /// Returns the time of the launch, or the op's own start if the launch is not known.
    pub fn launch_ns(&self) -> i64 {
        self.launch.map_or(self.start_ns, |launch| launch.time_ns)
    }
}

impl Keyed for Op {
    type Key = (DeviceId, i64, i64);

    fn key(&self) -> Self::Key {
        (self.device, self.start_ns, self.launch_ns())
    }
}

/// All that has been kept of one process's batches.
#[derive(Default)]
pub struct Gathered {
    pub places: Places,
    pub spans: Sorter<HostSpan>,
    pub ops: Sorter<Op>,
    pub steps: StepFinder,
    pub arrivals: ArrivalLog,
    pub pauses: Vec<Pause>,
    pub product_names: BTreeMap<DeviceId, String>,
    roles: SiteCache<Role>,
    span_names: SiteCache<Name>,
    op_names: SiteCache<OpName>,
    lines: SiteCache<Option<Line>>,
}

/// What an op's name says of it.
#[derive(Clone, Copy)]
struct OpName {
    name: Name,
    communicates: bool,
    /// The series of collectives that it belongs to.
    series: Option<SeriesId>,
}

/// Returns the length of the shortest span that is kept. A shorter one counts as its caller.
fn shortest_ns(kind: SpanKind, role: Role) -> i64 {
    match role {
        Role::Plain | Role::Wait | Role::Step(_) => 10_000,
        // Reading a value that is on the host already takes less.
        Role::Sync if kind != SpanKind::Api => 50_000,
        // A call that only starts the collective takes less.
        Role::CollectiveCall if kind != SpanKind::Api => 1_000_000,
        Role::CollectiveCall => 10_000,
        _ => 1,
    }
}

impl Gathered {
    pub fn add(&mut self, batch: &Batch, process: &Process) -> io::Result<()> {
        self.arrivals.begin(batch, process, &mut self.places);
        self.steps.add(batch);
        for span in batch.spans.iter().filter(|span| !span.detached) {
            let role = self.roles.get(&batch.sites, span.site, |site| {
                site.span_name(span.kind).role()
            });
            if span.duration_ns() >= shortest_ns(span.kind, role) {
                self.add_span(span, role, &batch.sites)?;
            }
        }
        let mut ops = batch
            .device_ops
            .iter()
            .filter(|op| op.kind != OpKind::Barrier);
        ops.try_for_each(|op| self.add_op(op, &batch.sites))?;
        for device in &batch.devices {
            self.product_names
                .insert(self.places.device(&device.device), device.name.clone());
        }
        self.pauses.extend(&batch.pauses);
        self.places.flush()
    }

    fn add_span(&mut self, span: &Span, role: Role, sites: &Sites) -> io::Result<()> {
        let Span {
            start_ns,
            end_ns,
            tid,
            depth,
            kind,
            ..
        } = *span;
        let location = if let Detail::Caller(caller) = span.detail {
            caller
        } else {
            span.location
        };
        let place_key = PlaceKey {
            name: self.span_names.get(sites, span.site, |site| {
                self.places.name(site.span_name(kind).common_name())
            }),
            // A profiler's step has the line that ended the step before, which would mislead.
            line: self
                .lines
                .get(sites, location, |site| self.places.line(site))
                .filter(|_| {
                    !matches!(
                        role,
                        Role::Step(StepSource::FirstProfiled | StepSource::Profiled)
                    )
                }),
        };
        if role == Role::Collective && !span.unfinished {
            let name = &sites[span.site].name;
            let evidence = if Api::of(name) == Some(Api::Mpi) {
                Evidence::MpiCallName
            } else {
                Evidence::Name
            };
            self.arrivals.add_named(
                SeriesId::named(name),
                None,
                evidence,
                Interval { start_ns, end_ns },
            );
        }
        self.spans.push(HostSpan {
            start_ns,
            end_ns,
            tid,
            depth,
            kind,
            role,
            place_key,
        })
    }

    fn add_op(&mut self, op: &DeviceOp, sites: &Sites) -> io::Result<()> {
        let DeviceOp {
            start_ns,
            end_ns,
            stream,
            ..
        } = *op;
        let OpName {
            name,
            communicates,
            series,
        } = self.op_names.get(sites, op.site, |site| {
            let series = site
                .kernel()
                .collective_series()
                .map(|series| SeriesId::named(&series));
            OpName {
                name: self.places.name(&lanescope_symbols::shorten(&site.name)),
                communicates: site.kernel().is_communication(),
                series,
            }
        });
        let device = self.places.device(&op.device);
        if let Some(series) = series {
            let evidence = if op.graph_node.is_some() {
                Evidence::ReplayedKernel
            } else {
                Evidence::Name
            };
            self.arrivals.add_named(
                series,
                Some(device),
                evidence,
                Interval { start_ns, end_ns },
            );
        }
        self.ops.push(Op {
            device,
            start_ns,
            end_ns,
            stream,
            place_key: PlaceKey {
                name,
                line: self
                    .lines
                    .get(sites, op.location, |site| self.places.line(site)),
            },
            launch: op.launch.map(|launch| Launch {
                tid: launch.tid,
                time_ns: launch.time_ns,
            }),
            class: match op.kind {
                OpKind::Kernel if communicates => OpClass::Communication,
                OpKind::Kernel => OpClass::Compute,
                _ if op.direction == Some("DtoH") => OpClass::CopyToHost,
                _ => OpClass::OtherTransfer,
            },
        })
    }
}
