//! The driver, its devices and their tiles.

use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use lanescope_level_zero::*;

use crate::{
    at, clock, engine, enumerate, implement, metrics, module, objects, out, require, settings,
    tables, text,
};

/// The queue group that does everything. The other one only copies.
pub const COMPUTE_GROUP: u32 = 0;
pub const QUEUES_PER_GROUP: [u32; 2] = [4, 2];
pub const MAX_GROUP_SIZE: u32 = 1024;
pub const MAX_ALLOCATION_BYTES: u64 = 4 << 30;
pub const MAX_PATTERN_BYTES: usize = 128;
pub const LOCAL_MEMORY_BYTES: u32 = 64 << 10;
/// Slices, subslices in each, EUs in each, and threads in each.
pub const THREAD_SHAPE: [u32; 4] = [2, 4, 8, 8];

pub struct Driver {
    devices: Vec<usize>,
}

pub struct Device {
    /// The device's number among all devices and tiles.
    pub number: usize,
    /// The device's label in the log, such as `0` or `0.1`.
    pub label: String,
    pub tile: Option<u32>,
    pub tiles: Vec<usize>,
    pub metrics: metrics::State,
}

impl Device {
    /// Returns the numbers of the units that do the device's work: its tiles, or else itself.
    pub fn units(&self) -> Range<usize> {
        self.number + usize::from(!self.tiles.is_empty())..self.number + 1 + self.tiles.len()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.units().any(|unit| other.units().contains(&unit))
    }

    pub fn ticks(&self, time_ns: i64) -> u64 {
        clock::ticks(self.number, time_ns, settings::get().global_bits)
    }
}

static DRIVER: LazyLock<usize> = LazyLock::new(|| {
    let settings = settings::get();
    let add_device = |index: usize| {
        let number = index * (1 + settings.tiles);
        let add_tile = |tile| {
            let label = format!("{index}.{tile}");
            objects::add(Arc::new(Device {
                number: number + 1 + tile,
                label,
                tile: Some(tile as u32),
                tiles: Vec::new(),
                metrics: Default::default(),
            }))
        };
        let tiles = (0..settings.tiles).map(add_tile).collect();
        objects::add(Arc::new(Device {
            number,
            label: index.to_string(),
            tile: None,
            tiles,
            metrics: Default::default(),
        }))
    };
    clock::ticks(0, clock::now_ns(), 64);
    objects::add(Arc::new(Driver {
        devices: (0..settings.devices).map(add_device).collect(),
    }))
});

pub fn name<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |byte| *byte as c_char))
}

/// Sets fields of a structure that the caller has begun, once its device has proved to be one.
macro_rules! describe {
    ($device:ident, $structure:expr, { $($field:ident: $value:expr),* $(,)? }) => {{
        objects::get::<Device>($device.0)?;
        let structure = $structure;
        $(structure.$field = $value;)*
        Ok(())
    }};
}

implement! {
    zeInit(flags) {
        require(flags <= ZE_INIT_FLAG_GPU_ONLY | ZE_INIT_FLAG_VPU_ONLY, ZE_RESULT_ERROR_INVALID_ENUMERATION)?;
        require(flags != ZE_INIT_FLAG_VPU_ONLY && settings::are_sound(), ZE_RESULT_ERROR_UNINITIALIZED)
    }
    zeInitDrivers(count, drivers, descriptor) {
        let wants_gpus = at(descriptor)?.flags & ZE_INIT_DRIVER_TYPE_FLAG_GPU != 0;
        require(wants_gpus && settings::are_sound(), ZE_RESULT_ERROR_UNINITIALIZED)?;
        enumerate(count, drivers, 1, |_, driver| driver.0 = *DRIVER)
    }
    zeDriverGet(count, drivers) { enumerate(count, drivers, 1, |_, driver| driver.0 = *DRIVER) }
    zeDriverGetApiVersion(driver, version) {
        objects::get::<Driver>(driver.0)?;
        out(version).map(|version| *version = settings::get().api_version)
    }
    zeDriverGetProperties(driver, properties) {
        objects::get::<Driver>(driver.0)?;
        let properties = out(properties)?;
        properties.uuid.id = *b"lanescope ze-sim";
        properties.driverVersion = 0x0103_8000;
        Ok(())
    }
    zeDriverGetIpcProperties(_, properties) { out(properties).map(|properties| properties.flags = 0) }
    zeDriverGetExtensionProperties(driver, count, extensions) {
        objects::get::<Driver>(driver.0)?;
        let names = [
            "ZE_experimental_event_pool_counter_based",
            "ZE_experimental_event_query_timestamps",
            "ZE_experimental_record_replay_graph",
            ZET_API_TRACING_EXP_NAME,
            ZET_CONCURRENT_METRIC_GROUPS_EXP_NAME,
            ZET_EXPORT_METRICS_DATA_EXP_NAME,
            ZET_GLOBAL_METRICS_TIMESTAMPS_EXP_NAME,
            ZET_METRIC_GROUP_MARKER_EXP_NAME,
            ZET_METRICS_RUNTIME_ENABLE_DISABLE_EXP_NAME,
            ZET_METRICS_TRACER_EXP_NAME,
            ZET_MULTI_METRICS_EXP_NAME,
            ZET_PROGRAMMABLE_METRICS_EXP_NAME,
        ];
        enumerate(count, extensions, names.len(), |index, extension| {
            extension.name = name(names[index]);
            extension.version = ZE_API_VERSION_1_0;
        })
    }
    zeDriverGetExtensionFunctionAddress(_, name, address) {
        *out(address)? = match text(name)?.to_bytes() {
            b"zeCommandListImmediateAppendCommandListsExp" => {
                tables::zeCommandListImmediateAppendCommandListsExp::entry as *mut c_void
            }
            b"zexKernelGetBaseAddress" => module::zexKernelGetBaseAddress as *mut c_void,
            b"zexCounterBasedEventCreate2" => tables::zeEventCounterBasedCreate::entry as *mut c_void,
            b"zexCommandListAppendMemoryFillWithParameters" => {
                tables::zeCommandListAppendMemoryFillWithParameters::entry as *mut c_void
            }
            other => crate::graph::experimental(other).unwrap_or_default(),
        };
        require(!at(address)?.is_null(), ZE_RESULT_ERROR_INVALID_ARGUMENT)
    }

    zeDeviceGet(driver, count, devices) {
        let all = &objects::get::<Driver>(driver.0)?.devices;
        enumerate(count, devices, all.len(), |index, device| device.0 = all[index])
    }
    zeDeviceGetSubDevices(device, count, tiles) {
        let all = &objects::get::<Device>(device.0)?.tiles;
        enumerate(count, tiles, all.len(), |index, tile| tile.0 = all[index])
    }
    zeDeviceGetStatus(device) { objects::get::<Device>(device.0).and(engine::check_not_lost()) }
    zeDeviceGetGlobalTimestamps(device, host, reading) {
        let (device, (now_ns, raw_ns)) = (objects::get::<Device>(device.0)?, clock::now_on_both());
        require(settings::get().has_clock, ZE_RESULT_ERROR_DEVICE_LOST).and(engine::check_not_lost())?;
        (*out(host)?, *out(reading)?) =
            (raw_ns as u64, device.ticks(now_ns));
        Ok(())
    }
    zeDeviceGetProperties(handle, properties) {
        let device = objects::get::<Device>(handle.0)?;
        let settings = settings::get();
        let is_in_hertz = at(properties)?.stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
        describe!(handle, out(properties)?, {
            type_: ZE_DEVICE_TYPE_GPU,
            vendorId: 0x8086,
            deviceId: 0,
            flags: if device.tile.is_some() { ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE } else { 0 },
            subdeviceId: device.tile.unwrap_or(0),
            coreClockRate: 1000,
            maxMemAllocSize: MAX_ALLOCATION_BYTES,
            maxHardwareContexts: 1024,
            maxCommandQueuePriority: 0,
            numThreadsPerEU: THREAD_SHAPE[3],
            physicalEUSimdWidth: 16,
            numEUsPerSubslice: THREAD_SHAPE[2],
            numSubslicesPerSlice: THREAD_SHAPE[1],
            numSlices: THREAD_SHAPE[0],
            timerResolution: if is_in_hertz { settings.hertz } else { 1_000_000_000 / settings.hertz },
            timestampValidBits: settings.global_bits,
            kernelTimestampValidBits: settings.kernel_bits,
            uuid: ze_device_uuid_t { id: (device.number as u128 + 1).to_le_bytes() },
            name: name("Simulated GPU (ze-sim)"),
        })
    }
    zeDeviceGetComputeProperties(device, properties) {
        describe!(device, out(properties)?, {
            maxTotalGroupSize: MAX_GROUP_SIZE,
            maxGroupSizeX: MAX_GROUP_SIZE,
            maxGroupSizeY: MAX_GROUP_SIZE,
            maxGroupSizeZ: MAX_GROUP_SIZE,
            maxGroupCountX: u32::MAX,
            maxGroupCountY: u32::MAX,
            maxGroupCountZ: u32::MAX,
            maxSharedLocalMemory: LOCAL_MEMORY_BYTES,
            numSubGroupSizes: 2,
            subGroupSizes: [16, 32, 0, 0, 0, 0, 0, 0],
        })
    }
    zeDeviceGetModuleProperties(device, properties) {
        let floats =
            ZE_DEVICE_FP_FLAG_DENORM | ZE_DEVICE_FP_FLAG_INF_NAN | ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST;
        describe!(device, out(properties)?, {
            spirvVersionSupported: ZE_API_VERSION_1_2,
            flags: ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_FP64,
            fp16flags: floats,
            fp32flags: floats,
            fp64flags: floats,
            maxArgumentsSize: 2048,
            printfBufferSize: 1 << 20,
        })
    }
    zeDeviceGetMemoryAccessProperties(device, properties) {
        describe!(device, out(properties)?, {
            hostAllocCapabilities: ZE_MEMORY_ACCESS_CAP_FLAG_RW,
            deviceAllocCapabilities: ZE_MEMORY_ACCESS_CAP_FLAG_RW,
            sharedSingleDeviceAllocCapabilities: ZE_MEMORY_ACCESS_CAP_FLAG_RW,
            sharedCrossDeviceAllocCapabilities: ZE_MEMORY_ACCESS_CAP_FLAG_RW,
            sharedSystemAllocCapabilities: 0,
        })
    }
    zeDeviceGetImageProperties(device, properties) {
        describe!(device, out(properties)?, {
            maxImageDims1D: 16384,
            maxImageDims2D: 16384,
            maxImageDims3D: 2048,
            maxImageBufferSize: 1 << 28,
            maxImageArraySlices: 2048,
            maxSamplers: 16,
            maxReadImageArgs: 128,
            maxWriteImageArgs: 128,
        })
    }
    zeDeviceGetP2PProperties(device, _, properties) {
        describe!(device, out(properties)?, { flags: ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS })
    }
    zeDeviceCanAccessPeer(_, _, answer) { out(answer).map(|answer| *answer = 1) }
    zeDevicePciGetPropertiesExt(handle, properties) {
        let bus = objects::get::<Device>(handle.0)?.number as u32 + 1;
        describe!(handle, out(properties)?, { address: ze_pci_address_ext_t { bus, ..Default::default() } })
    }
    zeDeviceGetCommandQueueGroupProperties(device, count, groups) {
        objects::get::<Device>(device.0)?;
        let computing = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE
            | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS;
        enumerate(count, groups, QUEUES_PER_GROUP.len(), |index, group| {
            group.flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY
                | if index as u32 == COMPUTE_GROUP { computing } else { 0 };
            group.maxMemoryFillPatternSize = MAX_PATTERN_BYTES;
            group.numQueues = QUEUES_PER_GROUP[index];
        })
    }
    zeDeviceGetMemoryProperties(device, count, memories) {
        objects::get::<Device>(device.0)?;
        enumerate(count, memories, 1, |_, memory| {
            memory.flags = 0;
            memory.maxClockRate = 1000;
            memory.maxBusWidth = 64;
            memory.totalSize = 4 * MAX_ALLOCATION_BYTES;
            memory.name = name("host memory");
        })
    }
    zeDeviceGetCacheProperties(device, count, caches) {
        objects::get::<Device>(device.0)?;
        enumerate(count, caches, 1, |_, cache| (cache.flags, cache.cacheSize) = (0, 1 << 20))
    }
}
