//! Samples counters in time, with CUPTI's PM sampling: the GPU writes its counters to a buffer at a
//! fixed rate, whatever runs on it.

use std::ffi::c_int;

use crate::catalogue::{Chip, Method};
use crate::parameters::{
    Handle, SampleCount, SampleTimes, SamplerClear, SamplerClose, SamplerConfigure, SamplerDecode,
    SamplerImageSize, SamplerOpen, SamplerStart, SamplerStop,
};
use crate::plan::Plan;
use crate::profiler::{Error, Image, OUT_OF_MEMORY, Profiler};
use crate::{Metric, Problem};

const BY_CYCLES: c_int = 0;
const BY_TIME: c_int = 1;
const IMAGE_IS_FULL: c_int = 1;
/// Turing and the A100 can count only the cycles of a clock that varies, and is about this fast.
const USUAL_CYCLES_PER_SECOND: u64 = 1_400_000_000;
/// The room for one sample in the device's buffer. An H200 writes under half of this.
const BUFFER_BYTES_PER_SAMPLE: usize = 32 << 10;
/// How long samples may gather. While the program loads a large library, the loader's lock can keep
/// the reader away for seconds.
const SECONDS_OF_ROOM: u32 = 4;
const MIN_SAMPLES: u32 = 256;
const MAX_SAMPLES: u32 = 4096;

pub struct Sample {
    /// The start, on the clock of CUPTI's activity records. A sampler's first sample has none, and
    /// counts from the sampler's own start.
    pub start: Option<u64>,
    pub end: u64,
    /// A value for each metric.
    pub values: Vec<f64>,
}

#[derive(Default)]
pub struct Batch {
    pub samples: Vec<Sample>,
    /// Whether later samples found no room, and are lost.
    pub overflowed: bool,
}

pub struct Sampler<'a> {
    profiler: &'a Profiler,
    device: usize,
    plan: Plan<'a>,
    /// What triggers a sample, and after how many cycles or nanoseconds.
    trigger: (c_int, u64),
    /// How many samples may gather between two takes.
    room: u32,
    /// CUPTI's sampler, or null while it is closed.
    sampler: Handle,
    image: Image,
    is_running: bool,
    awaits_first: bool,
}

// SAFETY: CUPTI ties neither a sampler nor a host to a thread.
unsafe impl Send for Sampler<'_> {}

impl<'a> Sampler<'a> {
    /// Starts sampling at `hz`, with room for some seconds' samples.
    pub fn start(chip: &Chip<'a>, metrics: &[Metric], hz: u32) -> Result<Self, Problem> {
        let counts_cycles =
            chip.name.to_bytes().starts_with(b"TU") || chip.name.to_bytes() == b"GA100";
        let (trigger, per_second) = if counts_cycles {
            (BY_CYCLES, USUAL_CYCLES_PER_SECOND)
        } else {
            (BY_TIME, 1_000_000_000)
        };
        let mut sampler = Self {
            profiler: chip.profiler,
            device: chip.device,
            plan: Plan::new(chip, Method::Sampled, metrics)?,
            trigger: (trigger, per_second / u64::from(hz.max(1))),
            room: hz
                .saturating_mul(SECONDS_OF_ROOM)
                .clamp(MIN_SAMPLES, MAX_SAMPLES),
            sampler: std::ptr::null_mut(),
            image: Image::default(),
            is_running: false,
            awaits_first: true,
        };
        sampler.open()?;
        Ok(sampler)
    }

    fn open(&mut self) -> Result<(), Error> {
        let (profiler, Plan { names, config, .. }) = (self.profiler, &self.plan);
        let (trigger, interval) = self.trigger;
        // SAFETY: the sampler is open from the first call on, and each pointer has the length given
        // with it.
        unsafe {
            let sampler = profiler
                .call(SamplerOpen {
                    device: self.device,
                    ..<_>::default()
                })?
                .sampler;
            self.sampler = sampler;
            profiler.call(SamplerConfigure {
                sampler,
                config_bytes: config.bytes,
                config: config.start(),
                buffer_bytes: self.room as usize * BUFFER_BYTES_PER_SAMPLE,
                interval,
                trigger,
                ..<_>::default()
            })?;
            let count = names.len();
            let names = names.as_ptr();
            let samples = self.room;
            let size = profiler.call(SamplerImageSize {
                sampler,
                names,
                count,
                samples,
                ..<_>::default()
            })?;
            self.image = Image::new(size.bytes);
            self.clear()?;
            self.profiler.call(SamplerStart {
                sampler,
                ..<_>::default()
            })?;
        }
        self.is_running = true;
        self.awaits_first = true;
        Ok(())
    }

    fn clear(&mut self) -> Result<(), Error> {
        let sampler = self.sampler;
        let bytes = self.image.bytes;
        let image = self.image.start_mut();
        // SAFETY: the image has the size that this sampler asked for.
        unsafe {
            self.profiler
                .call(SamplerClear {
                    sampler,
                    bytes,
                    image,
                    ..<_>::default()
                })
                .map(drop)
        }
    }

    /// Returns the samples that have gathered since the last take.
    pub fn take(&mut self) -> Result<Batch, Problem> {
        let sampler = self.sampler;
        let bytes = self.image.bytes;
        let image = self.image.start_mut();
        // SAFETY: the image is this sampler's, and only indexes below its count are read.
        unsafe {
            let decoded = match self.profiler.call(SamplerDecode {
                sampler,
                image,
                bytes,
                ..<_>::default()
            }) {
                Ok(decoded) if decoded.overflow == 0 => decoded,
                Err(error) if error.status != OUT_OF_MEMORY => return Err(error.into()),
                _ => return self.recover(),
            };
            // CUPTI throws away what does not fit the image.
            let mut batch = Batch {
                samples: Vec::new(),
                overflowed: decoded.stop_reason == IMAGE_IS_FULL,
            };
            let count = self
                .profiler
                .call(SampleCount {
                    image,
                    bytes,
                    ..<_>::default()
                })?
                .complete;
            for index in 0..count {
                let SampleTimes { start, end, .. } = self.profiler.call(SampleTimes {
                    sampler,
                    image,
                    bytes,
                    index,
                    ..<_>::default()
                })?;
                let start = (!std::mem::take(&mut self.awaits_first)).then_some(start);
                batch.samples.push(Sample {
                    start,
                    end,
                    values: self.plan.evaluate(&self.image, index)?,
                });
            }
            if count > 0 {
                self.clear()?;
            }
            Ok(batch)
        }
    }

    /// Opens the sampler anew. Once its buffer has overflowed a sampler gives nothing more, even if
    /// it is stopped and started.
    fn recover(&mut self) -> Result<Batch, Problem> {
        if self.is_running {
            self.close();
            self.open()?;
        }
        Ok(Batch {
            samples: Vec::new(),
            overflowed: true,
        })
    }

    /// Stops sampling. What has been sampled can still be taken.
    pub fn stop(&mut self) {
        if std::mem::take(&mut self.is_running) {
            // SAFETY: a running sampler is open.
            let _ = unsafe {
                self.profiler.call(SamplerStop {
                    sampler: self.sampler,
                    ..<_>::default()
                })
            };
        }
    }

    fn close(&mut self) {
        self.stop();
        let sampler = std::mem::take(&mut self.sampler);
        if !sampler.is_null() {
            // SAFETY: it is open, and not used again.
            let _ = unsafe {
                self.profiler.call(SamplerClose {
                    sampler,
                    ..<_>::default()
                })
            };
        }
    }
}

impl Drop for Sampler<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
