//! The functions of CUPTI's profiler. Each takes one structure, which starts with its own size.
//! These are the layouts of CUDA 12.6, which later versions accept.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;

pub type Handle = *mut c_void;
type Name = *const c_char;

pub trait Parameters {
    /// The index of the structure's function in [`FUNCTIONS`].
    const INDEX: usize;
}

macro_rules! functions {
    ($($name:ident = $function:literal { $($field:ident: $type:ty),* })*) => {
        enum Index { $($name),* }

        pub const FUNCTIONS: &[&CStr] = &[$($function),*];

        $(
            #[repr(C)]
            pub struct $name {
                pub size: usize,
                pub reserved: Handle,
                $(pub $field: $type,)*
            }

            impl Parameters for $name {
                const INDEX: usize = Index::$name as usize;
            }

            impl Default for $name {
                fn default() -> Self {
                    // CUPTI's sizes leave out the padding at the end.
                    let ends = [2 * size_of::<usize>(), $(offset_of!(Self, $field) + size_of::<$type>()),*];
                    // SAFETY: every field is a number or a raw pointer.
                    Self { size: ends[ends.len() - 1], ..unsafe { std::mem::zeroed() } }
                }
            }
        )*
    };
}

functions! {
    Initialize = c"cuptiProfilerInitialize" {}
    ChipName = c"cuptiDeviceGetChipName" { device: usize, name: Name }

    HostOpen = c"cuptiProfilerHostInitialize" { method: c_int, chip: Name, availability: *const u8, host: Handle }
    HostClose = c"cuptiProfilerHostDeinitialize" { host: Handle }
    BaseMetrics = c"cuptiProfilerHostGetBaseMetrics" { host: Handle, kind: c_int, names: *const Name, count: usize }
    SubMetrics = c"cuptiProfilerHostGetSubMetrics" {
        host: Handle, kind: c_int, name: Name, count: usize, suffixes: *const Name
    }
    Properties = c"cuptiProfilerHostGetMetricProperties" {
        host: Handle, name: Name, description: Name, hardware: Name, unit: Name, kind: c_int
    }
    AddMetrics = c"cuptiProfilerHostConfigAddMetrics" { host: Handle, names: *const Name, count: usize }
    ConfigSize = c"cuptiProfilerHostGetConfigImageSize" { host: Handle, bytes: usize }
    Config = c"cuptiProfilerHostGetConfigImage" { host: Handle, bytes: usize, config: *mut u8 }
    Passes = c"cuptiProfilerHostGetNumOfPasses" { bytes: usize, config: *const u8, passes: usize }
    Evaluate = c"cuptiProfilerHostEvaluateToGpuValues" {
        host: Handle, image: *const u8, bytes: usize, index: usize, names: *const Name, count: usize, values: *mut f64
    }

    Availability = c"cuptiPmSamplingGetCounterAvailability" { device: usize, bytes: usize, image: *mut u8 }
    SamplerOpen = c"cuptiPmSamplingEnable" { device: usize, sampler: Handle }
    SamplerClose = c"cuptiPmSamplingDisable" { sampler: Handle }
    SamplerConfigure = c"cuptiPmSamplingSetConfig" {
        sampler: Handle, config_bytes: usize, config: *const u8, buffer_bytes: usize, interval: u64, trigger: c_int
    }
    SamplerStart = c"cuptiPmSamplingStart" { sampler: Handle }
    SamplerStop = c"cuptiPmSamplingStop" { sampler: Handle }
    SamplerImageSize = c"cuptiPmSamplingGetCounterDataSize" {
        sampler: Handle, names: *const Name, count: usize, samples: u32, bytes: usize
    }
    SamplerClear = c"cuptiPmSamplingCounterDataImageInitialize" { sampler: Handle, bytes: usize, image: *mut u8 }
    SamplerDecode = c"cuptiPmSamplingDecodeData" {
        sampler: Handle, image: *mut u8, bytes: usize, stop_reason: c_int, overflow: u8
    }
    SampleCount = c"cuptiPmSamplingGetCounterDataInfo" {
        image: *const u8, bytes: usize, room: usize, begun: usize, complete: usize
    }
    SampleTimes = c"cuptiPmSamplingCounterDataGetSampleInfo" {
        sampler: Handle, image: *const u8, bytes: usize, index: usize, start: u64, end: u64
    }

    RangesOpen = c"cuptiRangeProfilerEnable" { context: Handle, ranges: Handle }
    RangesClose = c"cuptiRangeProfilerDisable" { ranges: Handle }
    RangesConfigure = c"cuptiRangeProfilerSetConfig" {
        ranges: Handle, config_bytes: usize, config: *const u8, bytes: usize, image: *mut u8, mode: c_int, replay: c_int,
        ranges_per_pass: usize, levels: u16, lowest_level: u16, pass: usize, level: u16
    }
    RangesStart = c"cuptiRangeProfilerStart" { ranges: Handle }
    RangesStop = c"cuptiRangeProfilerStop" { ranges: Handle, pass: usize, level: usize, has_all_passes: u8 }
    RangesImageSize = c"cuptiRangeProfilerGetCounterDataSize" {
        ranges: Handle, names: *const Name, count: usize, max_ranges: usize, max_nodes: u32, bytes: usize
    }
    RangesClear = c"cuptiRangeProfilerCounterDataImageInitialize" { ranges: Handle, bytes: usize, image: *mut u8 }
    RangesDecode = c"cuptiRangeProfilerDecodeData" { ranges: Handle, dropped: usize }
    RangeCount = c"cuptiRangeProfilerGetCounterDataInfo" { image: *const u8, bytes: usize, count: usize }
}
