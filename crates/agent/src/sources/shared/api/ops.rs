//! Writes the records about devices and their ops that several GPU sources have in common.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Command, Correlation, Record, Site, SiteId, SiteKind, Text, Work};

use super::Current;
use crate::core::recorder::{self, Thread};

/// At most this many ops await their times. Further ones are not timed, so memory stays bounded.
pub const MAX_PENDING: usize = 1 << 17;
pub const TOO_MANY: &str =
    "device ops were not timed: 131,072 earlier ones still awaited their timestamps";
pub const UNFINISHED: &str =
    "device ops had not finished, or their timestamps never came, when recording ended";

/// Saves a device, and returns its number in the run, which is above any of CUDA's.
pub fn define_device(label: &str, name: &[u8]) -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1 << 10);
    let device = NEXT.fetch_add(1, Relaxed);
    recorder::write_shared_record(Record::DeviceName {
        device,
        label: label.into(),
        name: Text(name),
    });
    device
}

/// Returns the site of a kernel, whose name may come with or without its NUL.
pub fn define_kernel(name: &[u8]) -> Option<SiteId> {
    recorder::define(Site::named(
        SiteKind::Kernel,
        if until_nul(name).is_empty() {
            b"(unnamed)"
        } else {
            until_nul(name)
        },
    ))
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// Counts one op of a launch as lost. An op from a pause has no correlation, and is not missed.
pub fn lose(correlation: Option<Correlation>, reason: &str) {
    lose_as(LossCode::DeviceOpsMissing, correlation, reason);
}

/// Counts a barrier that has no times. It is no work, so no answer depends on it.
pub fn lose_barrier(correlation: Option<Correlation>, reason: &str) {
    lose_as(LossCode::BarriersUntimed, correlation, reason);
}

fn lose_as(code: LossCode, correlation: Option<Correlation>, reason: &str) {
    if let Some(correlation) = correlation {
        recorder::write_shared_record(Record::OpLost(correlation));
        recorder::count_loss(code, reason, 1);
    }
}

/// Counts a call of a function that gives a device work, and that the agent has no wrapper for.
pub fn count_unknown_call(name: &str) {
    if !recorder::is_paused() {
        let reason = format!(
            "calls of {name} and their device work were not recorded: the function is unknown"
        );
        recorder::count_loss(LossCode::DeviceOpsMissing, &reason, 1);
    }
}

impl Current {
    pub fn command(&self, work: Work, simd_width: u32) -> Command {
        Command {
            call: self.site,
            origin: self.origin,
            simd_width,
            work,
        }
    }

    /// Tells readers to expect no op from this call, because it failed or only added to a list.
    pub fn void(&self) {
        if let Some(correlation) = self.correlation {
            Thread::current().write(Record::LaunchVoid(correlation));
        }
    }
}
