//! What the names mean in a recording of the profiler of JAX and TensorFlow 2.
//!
//! It writes a recording as `HOST.xplane.pb`, and again as Chrome JSON. In both, a *plane* is the
//! host or a device, and a *line* is a thread, a stream, or a summary of the streams.

pub mod outputs;
pub mod xplane;

use lanescope_model::{KernelShape, LossCode, OpKind, Site, SpanKind};

use crate::chrome::dimensions;
use crate::collector::{Name, OpFacts, SpanFacts};
use crate::frames;
use crate::slices::Reason;

pub const LINE_NOT_READ: Reason = Reason::new(
    LossCode::NotRead,
    "events on a device's lines that are not its streams are not read",
);

/// The lines that the profiler derives from a device's streams. They repeat the ops in larger
/// units.
#[rustfmt::skip]
const SUMMARY_LINES: [&str; 12] = [
    "Framework Name Scope", "Framework Ops", "Launch Stats", "Source code", "Steps", "TensorFlow Name Scope",
    "TensorFlow Ops", "XLA Modules", "XLA Ops", "XLA TraceMe", "Async XLA Ops", "Name Scope",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plane<'a> {
    Host,
    /// A GPU, with its number.
    Gpu(&'a str),
    Tpu(&'a str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Line {
    Thread,
    /// A stream, with its number if the name has one.
    Stream(Option<u64>),
    Summary,
    Unknown,
}

impl<'a> Plane<'a> {
    /// Parses a name such as `/device:GPU:0`. Viewers may put the host's name before it, and a
    /// remark after it.
    pub fn named(name: &'a str) -> Option<Self> {
        let number_after = |prefix| {
            name.split_once(prefix)?
                .1
                .split(|letter: char| !letter.is_ascii_digit())
                .next()
        };
        let device = number_after("/device:GPU:")
            .map(Self::Gpu)
            .or(number_after("/device:TPU:").map(Self::Tpu));
        device.or(name.contains("/host:").then_some(Self::Host))
    }

    pub fn device(self) -> Option<&'a str> {
        match self {
            Self::Host => None,
            Self::Gpu(number) | Self::Tpu(number) => Some(number),
        }
    }

    pub fn line(self, name: &str) -> Line {
        match self {
            Self::Host => Line::Thread,
            Self::Gpu(_) if name.is_empty() || name.starts_with("Stream") => Line::Stream(
                name.split(|letter: char| !letter.is_ascii_digit())
                    .find_map(|digits| digits.parse().ok()),
            ),
            // A TPU has no streams, and these are what it runs.
            Self::Tpu(_) if name == "XLA Ops" => Line::Stream(Some(0)),
            _ if SUMMARY_LINES
                .iter()
                .any(|summary| name.starts_with(summary)) =>
            {
                Line::Summary
            }
            _ => Line::Unknown,
        }
    }
}

/// The values of an event that we use. The JSON leaves some of them out.
#[derive(Default)]
pub struct Stats<'a> {
    pub correlation: Option<u64>,
    /// A kernel's shape, as in `regs:32 grid:4,1,1 block:64,1,1`.
    pub kernel_details: Option<&'a str>,
    /// The facts of a copy or a fill, as in `kind_src:pinned kind_dst:device size:4096`.
    pub transfer_details: Option<&'a str>,
    pub is_hlo_op: bool,
}

fn detail<'a>(details: &'a str, key: &str) -> Option<&'a str> {
    details
        .split_whitespace()
        .find_map(|pair| pair.strip_prefix(key)?.strip_prefix(':'))
}

impl Stats<'_> {
    pub fn op(&self, name: &str, device: Name, stream: u64) -> OpFacts {
        let op = |kind| OpFacts::new(kind, device, stream, self.correlation);
        if let Some(details) = self.kernel_details {
            let number = |key| {
                detail(details, key)
                    .and_then(|digits| digits.parse::<u32>().ok())
                    .unwrap_or(0)
            };
            let shared_bytes = ["static_shared", "dynamic_shared", "group_mem"].map(number);
            let shape = KernelShape {
                grid: dimensions(detail(details, "grid").unwrap_or_default()),
                block: dimensions(detail(details, "block").unwrap_or_default()),
                registers: number("regs"),
                shared_bytes: shared_bytes.into_iter().fold(0, u32::saturating_add),
            };
            return OpFacts {
                shape: Some(shape),
                ..op(OpKind::Kernel)
            };
        }
        let size = |details| {
            detail(details, "size")
                .or(detail(details, "num_bytes"))?
                .parse()
                .ok()
        };
        let bytes = self.transfer_details.and_then(size);
        let is_copy = ["Memcpy", "CopyHostTo", "CopyDeviceTo"]
            .iter()
            .any(|start| name.starts_with(start));
        match name {
            _ if name.starts_with("Memset") || name == "FillBuffer" => OpFacts {
                bytes,
                ..op(OpKind::Fill)
            },
            _ if is_copy || self.transfer_details.is_some() => OpFacts {
                bytes,
                ..op(OpKind::Copy).copying_as(name)
            },
            _ => op(OpKind::Kernel),
        }
    }

    /// Tells what an event on one of the host's threads is.
    pub fn span(&self, name: &str) -> (Site, SpanFacts) {
        let span = SpanFacts::new;
        match name.strip_prefix('$') {
            Some(frame) => (python_site(frame), span(SpanKind::Python)),
            None if self.correlation.is_some() => (
                Site::named(name),
                SpanFacts {
                    correlation: self.correlation,
                    ..span(SpanKind::Api)
                },
            ),
            None if self.is_hlo_op => (Site::named(name), span(SpanKind::Operator)),
            None => (Site::named(name), span(SpanKind::Marker)),
        }
    }
}

/// Parses `train.py:12 step`, or `builtins len` for a function that is written in C.
fn python_site(frame: &str) -> Site {
    let located = || {
        let (place, name) = frame.rsplit_once(' ')?;
        let (file, line) = place.rsplit_once(':')?;
        Some(frames::site(name, file, Some(line.parse().ok()?)))
    };
    located().unwrap_or_else(|| Site {
        is_library: true,
        ..Site::named(frame)
    })
}
