//! What ops do to the counters, and the ledger of those that are running or not yet sampled.
//!
//! No op starts before the time up to which its device has been sampled. So samples agree exactly
//! with the log, however late an engine's thread is.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::device::Device;
use crate::metrics::report::{Counts, Source, counter};
use crate::metrics::stream::Stream;
use crate::module::{Program, SIMD_WIDTH};
use crate::{clock, lock};

#[derive(Clone)]
pub struct Launch {
    pub program: Arc<Program>,
    pub groups: u64,
    pub group_size: u64,
}

#[derive(Clone)]
pub enum Load {
    Kernel(Launch),
    Transfer { read: u64, written: u64 },
    Marker { source: Source, value: u32 },
}

#[derive(Clone)]
pub struct Work {
    /// The units that it runs on, as in [`Device::units`].
    pub units: Range<usize>,
    pub time: Range<i64>,
    pub load: Load,
}

pub struct Ledger {
    pub work: Vec<Work>,
    pub streams: Vec<Stream>,
}

pub static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
    work: Vec::new(),
    streams: Vec::new(),
});

/// Enters work, at the first time from `ready_ns` that has not been sampled.
pub fn begin(device: &Device, ready_ns: i64, duration_ns: i64, load: Load) -> Work {
    let mut ledger = lock(&LEDGER);
    let sampled = ledger
        .streams
        .iter()
        .filter(|stream| stream.device.overlaps(device));
    let start_ns = sampled
        .map(|stream| stream.sampled_ns)
        .fold(ready_ns, i64::max);
    let work = Work {
        units: device.units(),
        time: start_ns..start_ns.saturating_add(duration_ns),
        load,
    };
    if ledger.streams.is_empty() {
        ledger.forget_before(clock::now_ns());
    }
    ledger.work.push(work.clone());
    work
}

impl Ledger {
    pub fn forget_before(&mut self, time_ns: i64) {
        self.work.retain(|work| work.time.end >= time_ns);
    }
}

impl Work {
    pub fn launch(&self) -> Option<&Launch> {
        if let Load::Kernel(launch) = &self.load {
            Some(launch)
        } else {
            None
        }
    }

    /// Returns the part of `total` that is done at this time, at an even pace.
    fn done_at(&self, time_ns: i64, total: u64) -> u64 {
        let Range { start, end } = self.time;
        if time_ns >= end {
            return total;
        }
        let part = u128::from(total) * (time_ns - start).max(0) as u128;
        (part / (end - start).max(1) as u128) as u64
    }

    /// Adds what it does on one unit in a stretch of time. Tiles share amounts evenly, and are all
    /// busy throughout.
    pub fn add_to(&self, counts: &mut Counts, unit: usize, during: Range<i64>) {
        if !self.units.contains(&unit) || self.time.start >= during.end {
            return;
        }
        let units = self.units.len() as u64;
        let place = (unit - self.units.start) as u64;
        let mut add = |counter: usize, total: u64| {
            let share = total / units + u64::from(place < total % units);
            let before = if during.start <= self.time.start {
                0
            } else {
                self.done_at(during.start, share)
            };
            counts[counter] =
                counts[counter].wrapping_add(self.done_at(during.end, share) - before);
        };
        match &self.load {
            Load::Marker { .. } => {}
            Load::Transfer { read, written } => {
                add(counter::READ, *read);
                add(counter::WRITTEN, *written);
            }
            Load::Kernel(Launch {
                program,
                groups,
                group_size,
            }) => {
                let profile = &program.profile;
                let items = groups.saturating_mul(*group_size);
                add(counter::READ, items.saturating_mul(profile.read_bytes));
                add(
                    counter::WRITTEN,
                    items.saturating_mul(profile.written_bytes),
                );
                add(counter::GROUPS, *groups);
                add(
                    counter::THREADS,
                    groups.saturating_mul(group_size.div_ceil(SIMD_WIDTH.into())),
                );
                let running_ns =
                    (self.time.end.min(during.end) - self.time.start.max(during.start)).max(0);
                counts[counter::ACTIVE] += running_ns as u64 * profile.active;
                counts[counter::STALLED] += running_ns as u64 * profile.stalled;
                counts[counter::OCCUPIED] += running_ns as u64 * profile.occupancy;
            }
        }
    }

    /// Returns the instruction that a kernel has reached. It goes through its code once.
    pub fn address_at(&self, time_ns: i64) -> Option<u64> {
        let code = &self.launch()?.program.code;
        let first = code.start.next_multiple_of(8);
        let last = self.done_at(
            time_ns.min(self.time.end - 1),
            code.end.saturating_sub(first),
        );
        Some(first + (last & !7))
    }
}
