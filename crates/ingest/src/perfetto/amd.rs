//! Interprets the slices of rocprofv3, `rocpd convert` and rocprof-sys.
//!
//! rocprof-sys has `rocm_` before its categories. It may write no annotations, so that only the
//! names of tracks and the flows are left to go by.

use std::io;

use lanescope_model::{OpKind, Site, SpanKind};
use serde::{Deserialize, Serialize};

use super::slice::{Resolved, Slice};
use crate::chrome::dimensions;
use crate::collector::{Collector, OpFacts, SpanFacts, What};
use crate::rocprof::{copying_agent, direction, shape};

/// Values of the annotation `kind`, which are rocprofiler-sdk's kinds of record.
const MARKER_CORE: u32 = 7;
const MARKER_CONTROL: u32 = 8;
const MARKER_NAME: u32 = 9;
const MARKER_CORE_RANGE: u32 = 32;
/// The kinds and operations that start or stop a range of the process.
const PROCESS_RANGES: [(u32, u32); 3] =
    [(MARKER_CORE, 3), (MARKER_CORE, 4), (MARKER_CORE_RANGE, 2)];

/// What a slice takes from its track, which may not be described yet.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Gaps {
    /// The flow's id, which stands in for the correlation. The writer made it by XOR with the uuid
    /// of the process's track.
    flow: Option<u64>,
    lacks_device: bool,
    lacks_stream: bool,
}

/// Returns the call, marker or op that an event is, or `None` if it is none of AMD's.
pub fn slice(event: &Resolved, collector: &mut Collector) -> Option<Slice> {
    let (category, is_sys) = event
        .category
        .strip_prefix("rocm_")
        .map_or((&*event.category, false), |category| (category, true));
    let is_op = matches!(category, "kernel_dispatch" | "memory_copy" | "hip_stream");
    if !is_op && !category.ends_with("_api") {
        return None;
    }
    let correlation = event.value::<u64>("corr_id");
    if !is_sys && correlation.is_none() {
        return None;
    }
    let flow = event
        .event
        .flow_ids
        .first()
        .copied()
        .filter(|_| correlation.is_none());
    let correlation = correlation.filter(|id| *id > 0);
    if !is_op {
        let gaps = Gaps {
            flow,
            lacks_device: false,
            lacks_stream: false,
        };
        let what = What::Span(span(event, category, correlation));
        return Some(Slice {
            name: collector.name(Site::named(event.name())),
            what,
            amd: Some(gaps),
        });
    }

    let first_of = |keys: &[&str]| keys.iter().find_map(|key| event.text(key));
    let stream =
        first_of(&["stream_ID", "stream_id", "queue"]).and_then(|stream| stream.parse().ok());
    let is_copy = category == "memory_copy"
        || category == "hip_stream" && event.name().starts_with("MEMORY_COPY_");
    let direction = direction(event.name());
    let agent = match is_copy {
        true => first_of(copying_agent(
            direction,
            &["src_agent", "src_agent_id"],
            &["dst_agent", "dst_agent_id"],
        )),
        false => event.text("agent"),
    };
    let device = agent.as_deref().map_or("unknown".into(), |agent| {
        agent.trim_start_matches("Agent-").replace('-', " ")
    });
    let device = collector.name(Site::named(&device));
    let op = |kind| OpFacts::new(kind, device, stream.unwrap_or(0), correlation);
    let (name, op) = if is_copy {
        let bytes = first_of(&["copy_bytes", "bytes"]).and_then(|bytes| bytes.parse().ok());
        (
            Site::named(&format!("Memcpy {direction}")),
            OpFacts {
                bytes,
                ..op(OpKind::Copy).copying(direction)
            },
        )
    } else {
        let number = |keys| {
            first_of(keys)
                .and_then(|number| number.parse().ok())
                .unwrap_or(0)
        };
        let shape = event
            .text("grid_size")
            .zip(event.text("workgroup_size"))
            .map(|(items, block)| {
                let shared_bytes = number(&["LDS_Block_Size", "group_segment_size"]);
                shape(
                    dimensions(&items),
                    dimensions(&block),
                    number(&["VGPR_Count"]),
                    shared_bytes,
                )
            });
        (
            Site::named(event.name()),
            OpFacts {
                shape,
                ..op(OpKind::Kernel)
            },
        )
    };
    let gaps = Gaps {
        flow,
        lacks_device: is_sys,
        lacks_stream: stream.is_none(),
    };
    Some(Slice {
        name: collector.name(name),
        what: What::Op(op),
        amd: Some(gaps),
    })
}

/// Gives rocprof-sys's spans their category and their annotations, which its users' checks go by.
pub fn add_details(
    event: &Resolved,
    slice: &mut Slice,
    collector: &mut Collector,
) -> io::Result<()> {
    let What::Span(span) = &mut slice.what else {
        return Ok(());
    };
    span.kind = match &*event.category {
        "host" => SpanKind::Native,
        "mpi" | "pthread" => SpanKind::Api,
        "python" | "user" | "ompt" | "kokkos" | "timer_sampling" | "overflow_sampling" => span.kind,
        category if category.starts_with("rocm_") => span.kind,
        _ => return Ok(()),
    };
    slice.name = collector.name(Site {
        category: Some((*event.category).into()),
        ..Site::named(event.name())
    });
    span.arguments = collector.arguments(&event.arguments().0)?;
    Ok(())
}

fn span(event: &Resolved, category: &str, correlation: Option<u64>) -> SpanFacts {
    let call = SpanFacts {
        correlation,
        ..SpanFacts::new(SpanKind::Api)
    };
    let kind = event.value("kind");
    if category != "marker_api" || matches!(kind, Some(MARKER_CONTROL | MARKER_NAME)) {
        return call;
    }
    let detached = kind
        .zip(event.value("operation"))
        .is_some_and(|operation| PROCESS_RANGES.contains(&operation));
    SpanFacts {
        kind: SpanKind::Marker,
        correlation: None,
        detached,
        ..call
    }
}

/// Parses the name of one of rocprofv3's tracks, such as `THREAD 1 (4242)`.
pub fn tid_of(track_name: &str) -> Option<u32> {
    track_name
        .strip_prefix("THREAD ")?
        .strip_suffix(')')?
        .split_once(" (")?
        .1
        .parse()
        .ok()
}

/// Parses the name of one of rocprof-sys's tracks, such as `GPU Kernel Dispatch [0] Queue 3`.
pub fn gpu_of(track_name: &str) -> Option<u32> {
    track_name
        .strip_prefix("GPU Kernel Dispatch [")?
        .split_once(']')?
        .0
        .parse()
        .ok()
}

/// What the name of a track and its process say.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    process_uuid: u64,
    gpu: Option<u32>,
    stream: Option<u64>,
    has_no_device: bool,
}

impl Hints {
    /// Reads the hints in a track's name.
    ///
    /// rocprof-sys counts GPUs for kernels but all agents for copies, and does not say which agent
    /// is which GPU. So a copy's device is known only if the process has all its kernels on one,
    /// `only_gpu`.
    pub fn new(track_name: &str, process_uuid: u64, only_gpu: Option<u32>) -> Self {
        let stream = ["] Queue ", "HIP Activity Stream "]
            .iter()
            .find_map(|before| track_name.split_once(before));
        Self {
            process_uuid,
            gpu: gpu_of(track_name).or(only_gpu),
            stream: stream.and_then(|(_, number)| number.parse().ok()),
            has_no_device: track_name.starts_with("HIP Activity Stream "),
        }
    }

    pub fn fill(&self, gaps: Gaps, what: &mut What, collector: &mut Collector) {
        let correlation = gaps.flow.map(|flow| flow ^ self.process_uuid);
        match what {
            What::Span(span) if span.kind == SpanKind::Api => {
                span.correlation = span.correlation.or(correlation)
            }
            What::Op(op) => {
                op.correlation = op.correlation.or(correlation);
                op.stream = self
                    .stream
                    .filter(|_| gaps.lacks_stream)
                    .unwrap_or(op.stream);
                if gaps.lacks_device {
                    let gpu = self.gpu.map(|gpu| format!("GPU {gpu}"));
                    let device = gpu.or_else(|| self.has_no_device.then(|| "unknown".into()));
                    op.device =
                        device.map_or(op.device, |device| collector.name(Site::named(&device)));
                }
            }
            _ => {}
        }
    }
}
