//! Counts single kernels exactly, with CUPTI's range profiler.
//!
//! Between `begin` and `end` it runs each kernel of its context alone and inside the launch, once
//! for each pass, with the device's memory put back in between.

use std::ffi::{c_int, c_void};

use crate::catalogue::{Chip, Method};
use crate::parameters::{
    Handle, RangeCount, RangesClear, RangesClose, RangesConfigure, RangesDecode, RangesImageSize,
    RangesOpen, RangesStart, RangesStop,
};
use crate::plan::Plan;
use crate::profiler::{Image, Profiler};
use crate::{Metric, Problem};

const RANGE_FOR_EACH_KERNEL: c_int = 1;
/// The other modes leave the instructions that time a kernel for its activity record in the counts.
const KERNEL_REPLAY: c_int = 2;
/// Room for more ranges than the one that is wanted, so that a stray kernel shows.
const MAX_RANGES: u32 = 4;
const DURATION: &str = "gpu__time_duration.sum";

pub struct Counts {
    /// A value for each metric.
    pub values: Vec<f64>,
    /// The kernel's duration, which its activity record lacks.
    pub duration_ns: f64,
}

pub struct KernelCounter<'a> {
    profiler: &'a Profiler,
    plan: Plan<'a>,
    /// The number of metrics that were asked for. The plan may have the duration after them.
    wanted: usize,
    duration_at: usize,
    ranges: Handle,
    image: Image,
}

// SAFETY: CUPTI ties a range profiler to a context, and not to a thread.
unsafe impl Send for KernelCounter<'_> {}
// SAFETY: nothing can be done through a shared reference.
unsafe impl Sync for KernelCounter<'_> {}

impl<'a> KernelCounter<'a> {
    /// # Safety
    /// `context` must be a CUDA context on this chip, which outlives the counter.
    pub unsafe fn open(
        chip: &Chip<'a>,
        context: *mut c_void,
        metrics: &[Metric],
    ) -> Result<Self, Problem> {
        let profiler = chip.profiler;
        let wanted = metrics.len();
        let duration_at = metrics
            .iter()
            .position(|metric| metric.name == DURATION)
            .unwrap_or(wanted);
        let duration = chip
            .catalogue(Method::PerKernel)?
            .find(DURATION)
            .filter(|_| duration_at == wanted);
        let plan = Plan::new(chip, Method::PerKernel, metrics.iter().chain(&duration))?;
        // SAFETY: the context is on this chip and outlives the counter, and the names have the
        // length given with them.
        unsafe {
            let ranges = profiler
                .call(RangesOpen {
                    context,
                    ..<_>::default()
                })?
                .ranges;
            let mut counter = Self {
                profiler,
                plan,
                wanted,
                duration_at,
                ranges,
                image: Image::default(),
            };
            let size = profiler.call(RangesImageSize {
                ranges,
                names: counter.plan.names.as_ptr(),
                count: counter.plan.names.len(),
                max_ranges: MAX_RANGES as usize,
                max_nodes: MAX_RANGES,
                ..<_>::default()
            })?;
            counter.image = Image::new(size.bytes);
            Ok(counter)
        }
    }

    /// Starts counting. No graph may be launched before `end`, since CUPTI would run only a part of
    /// it.
    pub fn begin(&mut self) -> Result<(), Problem> {
        let ranges = self.ranges;
        let bytes = self.image.bytes;
        let image = self.image.start_mut();
        // SAFETY: the profiler is open, and both images last as long as it does.
        unsafe {
            self.profiler.call(RangesClear {
                ranges,
                bytes,
                image,
                ..<_>::default()
            })?;
            self.profiler.call(RangesConfigure {
                ranges,
                config_bytes: self.plan.config.bytes,
                config: self.plan.config.start(),
                bytes,
                image,
                mode: RANGE_FOR_EACH_KERNEL,
                replay: KERNEL_REPLAY,
                ranges_per_pass: MAX_RANGES as usize,
                levels: 1,
                lowest_level: 1,
                level: 1,
                ..<_>::default()
            })?;
            self.profiler.call(RangesStart {
                ranges,
                ..<_>::default()
            })?;
        }
        Ok(())
    }

    /// Stops counting. Returns `None` unless exactly one kernel ran, in all of its passes.
    pub fn end(&mut self) -> Result<Option<Counts>, Problem> {
        let ranges = self.ranges;
        let bytes = self.image.bytes;
        let image = self.image.start();
        // SAFETY: the profiler is open, and decodes into the image that `begin` gave it.
        let mut values = unsafe {
            let is_whole = self
                .profiler
                .call(RangesStop {
                    ranges,
                    ..<_>::default()
                })?
                .has_all_passes
                != 0;
            let dropped = self
                .profiler
                .call(RangesDecode {
                    ranges,
                    ..<_>::default()
                })?
                .dropped;
            let count = self
                .profiler
                .call(RangeCount {
                    image,
                    bytes,
                    ..<_>::default()
                })?
                .count;
            if !is_whole || dropped != 0 || count != 1 {
                return Ok(None);
            }
            self.plan.evaluate(&self.image, 0)?
        };
        let duration_ns = values.get(self.duration_at).copied().unwrap_or_default();
        values.truncate(self.wanted);
        Ok(Some(Counts {
            values,
            duration_ns,
        }))
    }
}

impl Drop for KernelCounter<'_> {
    fn drop(&mut self) {
        // SAFETY: it is open, and not used again.
        let _ = unsafe {
            self.profiler.call(RangesClose {
                ranges: self.ranges,
                ..<_>::default()
            })
        };
    }
}
