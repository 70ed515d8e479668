//! The dialects of Intel's unitrace and ze_tracer, and of our stand-in for the latter. Both put an
//! op's details into its name, as in `blur[SIMD32 {4; 1; 1} {8; 1; 1}]` and
//! `zeCommandListAppendMemoryCopy(M2D)[4096]`.
//!
//! unitrace gives each device a pid, and joins a call to its ops by flow events. ze_tracer has one
//! pid, in which a queue is a tid that no thread could have, and gives a call and its op the same
//! `id`.

use std::collections::BTreeMap;

use lanescope_model::{KernelShape, OpKind, Site, SpanKind};
use serde::Deserialize;

use super::super::event::{Field, dimensions};
use super::super::labels::Labels;
use super::{Description, Dialect, RawEvent, Role, Track};
use crate::collector::{Collector, Name, OpFacts, SpanFacts};
use crate::{MAX_REAL_ID, MAX_TIME_NS, number};

/// The name of one of unitrace's pids: `RANK 3 HOST<node1>`, or `DEVICE<node1>[product] 0:1:0:0
/// #0.1`.
struct Label<'a> {
    rank: Option<u32>,
    host: &'a str,
    /// What follows the host's name, if this is a device.
    device: Option<&'a str>,
}

impl<'a> Label<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let ranked = name
            .strip_prefix("RANK ")
            .and_then(|rest| rest.split_once(' '));
        let (kind, rest) = ranked.map_or(name, |(_, rest)| rest).split_once('<')?;
        let (host, rest) = rest
            .split_once('>')
            .filter(|_| matches!(kind, "HOST" | "DEVICE"))?;
        let rank = ranked.and_then(|(rank, _)| rank.parse().ok());
        Some(Self {
            rank,
            host,
            device: (kind == "DEVICE").then_some(rest),
        })
    }
}

pub(super) fn unitrace_role(
    track: &Track,
    labels: &Labels,
    descriptions: &mut BTreeMap<u32, Description>,
    collector: &mut Collector,
) -> Option<Role> {
    let label = Label::parse(track.process_name)?;
    let pid = if label.device.is_some() {
        host_pid(track, &label, labels)
    } else {
        track.pid
    };
    let description = descriptions.entry(pid).or_default();
    description.host = label.host.into();
    description.rank = label.rank;
    let Some(rest) = label.device else {
        if labels.has_thread_name(pid, track.tid) {
            description
                .thread_names
                .insert(track.tid, track.thread_name.into());
        }
        return Some(Role::Thread {
            dialect: Dialect::Unitrace,
            pid,
            tid: track.tid,
        });
    };
    // OpenCL's devices have no number, and go by their PCI address.
    let device = rest
        .rsplit(['#', ' '])
        .next()
        .filter(|device| !device.is_empty())
        .unwrap_or("0");
    let product = rest
        .strip_prefix('[')
        .and_then(|rest| rest.rsplit_once(']'));
    description
        .product_names
        .extend(product.map(|(product, _)| (device.into(), product.into())));
    let device = collector.name(Site::named(device));
    let stream = track.tid.saturating_sub(MAX_REAL_ID).into();
    Some(Role::Stream {
        dialect: Dialect::Unitrace,
        pid,
        device,
        stream,
    })
}

/// Returns the pid of the process that used a device. A merged file may have several on one host.
/// Then the engine's name, as in `Thread 500 L0 Compute Engine`, tells which: Linux numbers a
/// process's threads upwards from its pid.
fn host_pid(track: &Track, device: &Label, labels: &Labels) -> u32 {
    let is_its_host =
        |host: Label| host.device.is_none() && host.host == device.host && host.rank == device.rank;
    let hosts = labels
        .named_processes()
        .filter(|(_, name)| Label::parse(name).is_some_and(is_its_host));
    let pids: Vec<_> = hosts.map(|(pid, _)| pid).collect();
    let submitter = track
        .thread_name
        .strip_prefix("Thread ")
        .and_then(|rest| rest.split(' ').next()?.parse().ok());
    pids.iter()
        .rfind(|pid| Some(**pid) <= submitter)
        .or(pids.first())
        .copied()
        .unwrap_or(0)
}

/// If this is the start of a flow from a call to an op, returns the op's id.
pub fn launch_link(category: &str) -> Option<u64> {
    let ids = category
        .strip_prefix("CL_")
        .unwrap_or(category)
        .strip_prefix("Flow_H2D_")?;
    ids.split('_').next()?.parse().ok()
}

/// If this metadata is ze_tracer's `start_time`, returns the time from which the events count.
pub fn ze_tracer_start_ns(event: &RawEvent) -> Option<i64> {
    #[derive(Default, Deserialize)]
    #[serde(bound = "'de: 'a")]
    struct Clocks<'a> {
        /// Only our stand-in writes this.
        #[serde(rename = "baseTimeNanoseconds")]
        base: Field<'a>,
        #[serde(rename = "CLOCK_REALTIME")]
        wall: Field<'a>,
        #[serde(rename = "QueryPerformanceCounter")]
        on_windows: Field<'a>,
        /// The first versions have only this.
        start_time: Field<'a>,
    }
    let clocks: Clocks = event.arguments();
    clocks.wall.or(clocks.on_windows).or(clocks.start_time)?;
    Some(
        clocks
            .base
            .or(clocks.wall)
            .and_then(|time| time.parse::<u64>())
            .filter(|time_ns| *time_ns <= MAX_TIME_NS)
            .unwrap_or(0) as i64,
    )
}

pub(super) fn ze_tracer_role(track: &Track, collector: &mut Collector) -> Role {
    if track.tid <= MAX_REAL_ID {
        return Role::Thread {
            dialect: Dialect::ZeTracer,
            pid: track.pid,
            tid: track.tid,
        };
    }
    // The queue's handle may stand between an op's id and a tile's number.
    let handle = track
        .thread_name
        .split('.')
        .find_map(|part| u64::from_str_radix(part.strip_prefix("0x")?, 16).ok());
    let stream = handle.unwrap_or((track.tid - MAX_REAL_ID).into());
    Role::Stream {
        dialect: Dialect::ZeTracer,
        pid: track.pid,
        device: collector.name(Site::named("0")),
        stream,
    }
}

pub fn is_api_call(name: &str) -> bool {
    let has_prefix = |prefix| {
        name.strip_prefix(prefix)
            .is_some_and(|rest: &str| rest.starts_with(char::is_uppercase))
    };
    ["ze", "zel", "zes", "zet", "zex", "cl", "ur", "pi", "MPI_"]
        .into_iter()
        .any(has_prefix)
}

#[derive(Default, Deserialize)]
#[serde(bound = "'de: 'a")]
struct Arguments<'a> {
    id: Field<'a>,
    /// Only our stand-in writes this. The original's JSON does not tell devices apart.
    device: Field<'a>,
}

/// Returns the correlation of one of ze_tracer's calls or ops.
///
/// It writes `7.2` for the second run of the op that was appended as 7, and `0` for none. A call
/// that runs a whole list has all their ids. That call gets none here, so that each op is joined to
/// its own append.
pub fn id(event: &RawEvent) -> Option<u64> {
    let id = event.arguments::<Arguments>().id?.id();
    id.split('.')
        .next()
        .filter(|_| !id.contains(','))?
        .parse()
        .ok()
        .filter(|id| *id > 0)
}

pub fn span(event: &RawEvent, correlation: Option<u64>) -> (Site, SpanFacts) {
    // What is neither a call nor an operator is a range that a library has marked through ITT.
    let kind = match event.name {
        name if is_api_call(name) => SpanKind::Api,
        name if name.starts_with("aten::") => SpanKind::Operator,
        _ => SpanKind::Marker,
    };
    (
        Site::named(event.name),
        SpanFacts {
            correlation,
            ..SpanFacts::new(kind)
        },
    )
}

/// Returns the op's plain name with its facts, or `None` for the stages in which an op only waited.
pub fn op<'a>(
    event: &RawEvent<'a>,
    device: Name,
    stream: u64,
    collector: &mut Collector,
) -> Option<(&'a str, OpFacts)> {
    if [" (Appended)", " (Submitted)", " (Queued)"]
        .iter()
        .any(|stage| event.name.ends_with(stage))
    {
        return None;
    }
    let name = event
        .name
        .trim_end_matches(" (Execution)")
        .trim_end_matches(" (Executed)");
    let (name, tile) = split_tile(name);
    let (name, details) = split_details(name);
    let parent = collector.text(device).into_owned();
    let device = match tile {
        _ if let Some(named) = event.arguments::<Arguments>().device => {
            collector.name(Site::named(&named.id()))
        }
        Some(tile) if !parent.contains('.') => {
            collector.name(Site::named(&format!("{parent}.{tile}")))
        }
        _ => device,
    };
    let op = |kind| OpFacts::new(kind, device, stream, id(event));
    let Some(command) = ["zeCommandListAppend", "clEnqueue"]
        .iter()
        .find_map(|start| name.strip_prefix(start))
    else {
        return Some((
            name,
            OpFacts {
                shape: shape(details),
                ..op(OpKind::Kernel)
            },
        ));
    };
    let bytes = number::parse(details.trim_end_matches("bytes"));
    let has = |parts: &[&str]| parts.iter().any(|part| command.contains(part));
    let op = match command {
        _ if has(&["Fill"]) => OpFacts {
            bytes,
            ..op(OpKind::Fill)
        },
        _ if has(&["Barrier", "Event", "Timestamp", "Marker"]) => op(OpKind::Barrier),
        _ if has(&["Read"]) => OpFacts {
            bytes,
            ..op(OpKind::Copy).copying("DtoH")
        },
        _ if has(&["Write"]) => OpFacts {
            bytes,
            ..op(OpKind::Copy).copying("HtoD")
        },
        _ => OpFacts {
            bytes,
            ..op(OpKind::Copy).copying_as(command)
        },
    };
    Some((name, op))
}

/// Takes the tile's number off unitrace's `Tile #1: name` or ze_tracer's `name(1T)`.
fn split_tile(name: &str) -> (&str, Option<u32>) {
    let in_front = || {
        let (tile, name) = name.strip_prefix("Tile #")?.split_once(": ")?;
        Some((name, Some(tile.parse().ok()?)))
    };
    let behind = || {
        let (name, tile) = name.strip_suffix("T)")?.rsplit_once('(')?;
        Some((name, Some(tile.parse().ok()?)))
    };
    in_front().or_else(behind).unwrap_or((name, None))
}

/// Takes the last brackets off a name, if they hold a shape or a size.
fn split_details(name: &str) -> (&str, &str) {
    let parts = name
        .strip_suffix(']')
        .and_then(|rest| rest.rsplit_once('['));
    let are_details = |details: &str| details.starts_with("SIMD") || is_api_call(name);
    parts
        .filter(|(_, details)| are_details(details))
        .unwrap_or((name, ""))
}

fn shape(details: &str) -> Option<KernelShape> {
    let mut sizes = details.split('{').skip(1).map(dimensions);
    Some(KernelShape {
        grid: sizes.next()?,
        block: sizes.next()?,
        registers: 0,
        shared_bytes: 0,
    })
}
