//! Joins device ops to the launches and graph nodes that they came from, and counts what never arrived.

use std::sync::Arc;

use lanescope_wire::record::{self, Correlation, Memory, Work, Yield};
use lanescope_wire::time::Ticks;
use rustc_hash::FxHashMap;

use super::Losses;
use super::clock::Clock;
use super::definitions::Definitions;
use super::recent::Recent;
use crate::{DeviceOp, Launch, OpKind, ProcessId, Site, SiteRef, Sites};

#[derive(Clone, Copy)]
struct Pending {
    launch: Launch,
    location: SiteRef,
    yields: Yield,
    has_op: bool,
}

#[derive(Default)]
pub struct Devices {
    pending: Recent<Correlation, Pending>,
    graph_nodes: Recent<u64, SiteRef>,
    labels: FxHashMap<u32, Arc<str>>,
    /// The names of copies and fills.
    sites: FxHashMap<(&'static str, bool), SiteRef>,
    /// Launches that have had no op yet: those that may rightly have none, and those that must have one.
    unanswered: [u64; 2],
    ahead_of_launch: u64,
}

impl Devices {
    pub fn launch(&mut self, record: record::Launch, launch: Launch, definitions: &Definitions) {
        if let Some(correlation) = record.correlation.filter(|_| record.yields != Yield::Nothing) {
            let pending = Pending {
                launch,
                location: definitions.location(record.origin),
                yields: record.yields,
                has_op: false,
            };
            *self.unanswered(record.yields) += 1;
            self.pending.insert(correlation, pending);
        }
    }

    /// Removes a launch, and its promise.
    pub fn settle(&mut self, correlation: Correlation) {
        self.take(correlation);
    }

    fn take(&mut self, correlation: Correlation) -> Option<Pending> {
        let pending = self.pending.take(correlation)?;
        *self.unanswered(pending.yields) -= u64::from(!pending.has_op);
        Some(pending)
    }

    fn unanswered(&mut self, yields: Yield) -> &mut u64 {
        &mut self.unanswered[usize::from(yields != Yield::Any)]
    }

    pub fn add_graph_node(&mut self, node: u64, location: SiteRef) {
        self.graph_nodes.insert(node, location);
    }

    pub fn copy_graph_node(&mut self, node: u64, original: u64) {
        if let Some(location) = self.graph_nodes.get(original) {
            self.graph_nodes.insert(node, location);
        }
    }

    pub fn label(&mut self, device: u32) -> Arc<str> {
        self.labels.entry(device).or_insert_with(|| device.to_string().into()).clone()
    }

    pub fn op(
        &mut self,
        op: record::DeviceOp,
        clock: &mut Clock,
        definitions: &Definitions,
        sites: &mut Sites,
    ) -> DeviceOp {
        let cause = op.correlation.and_then(|correlation| {
            let pending = self.take(correlation)?;
            if pending.yields != Yield::One {
                self.pending.insert(correlation, Pending { has_op: true, ..pending });
            }
            Some(pending)
        });
        let captured_at = op.graph_node.and_then(|node| self.graph_nodes.get(node));
        let start_ns = clock.nanos(op.start);
        self.ahead_of_launch += u64::from(cause.is_some_and(|cause| start_ns < cause.launch.time_ns));

        let mut site_of = |key, name: &dyn Fn() -> String| {
            *self.sites.entry(key).or_insert_with(|| sites.add(Site::named(&name())))
        };
        let (kind, site, bytes, direction, shape) = match op.work {
            Work::Kernel { name, shape } => (OpKind::Kernel, definitions.site(name), None, None, Some(shape)),
            Work::Fill { bytes } => {
                (OpKind::Fill, site_of(("fill", false), &|| "fill".into()), Some(bytes), None, None)
            }
            Work::Copy { bytes, from, to } => {
                let (direction, is_pageable) =
                    (direction(from, to), from == Memory::Pageable || to == Memory::Pageable);
                let name = || format!("copy {direction}{}", if is_pageable { " (pageable)" } else { "" });
                (OpKind::Copy, site_of((direction, is_pageable), &name), Some(bytes), Some(direction), None)
            }
        };
        DeviceOp {
            device: self.label(op.device),
            stream: op.stream,
            kind,
            site,
            location: captured_at.or(cause.map(|cause| cause.location)).unwrap_or(SiteRef::UNKNOWN),
            start_ns,
            end_ns: clock.nanos(Ticks(op.start.0.saturating_add(op.ticks))).max(start_ns),
            bytes,
            direction,
            shape,
            correlation: op.correlation.map(|correlation| correlation.0),
            launch: cause.map(|cause| cause.launch),
            graph_node: op.graph_node,
        }
    }

    /// At an exit the agent counts the ops that are still running, so a copy with no op was an empty one.
    pub fn finish(&self, process: ProcessId, has_exited: bool, losses: &mut Losses) {
        let [maybe, surely] = self.unanswered;
        let reason =
            "launches have no device op: their work was not finished or not collected when recording ended";
        losses.add(Some(process), reason, if has_exited { surely } else { surely + maybe }, "");
        let reason =
            "device ops seem to start before their launch, as the driver's clock has drifted; they are kept";
        losses.add(Some(process), reason, self.ahead_of_launch, "");
    }
}

fn direction(from: Memory, to: Memory) -> &'static str {
    use Memory::{Device, Pageable, Peer, Pinned, Unknown};
    match (from, to) {
        (Unknown, _) | (_, Unknown) => "unknown",
        (Peer, _) | (_, Peer) => "PtoP",
        (Device, Device) => "DtoD",
        (Device, Pageable | Pinned) => "DtoH",
        (Pageable | Pinned, Device) => "HtoD",
        (Pageable | Pinned, Pageable | Pinned) => "HtoH",
    }
}
