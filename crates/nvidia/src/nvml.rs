//! Reads power, clocks, memory and use through NVML, which comes with the driver and needs no
//! privilege.

use std::ffi::{c_char, c_int, c_uint, c_void};

use lanescope_format::record::metrics::{Role, Summing};

use crate::driver::Driver;
use crate::{Lookup, Metric, Problem, function};

/// The name by which a user asks for all the sensors.
pub const GROUP: &str = "power";
pub const LIBRARY: &str = "libnvidia-ml.so.1";

const POWER_NOW: c_uint = 186;
const SM_CLOCK: c_uint = 1;
const MEMORY_CLOCK: c_uint = 2;
const DIE: c_uint = 0;

type Device = *mut c_void;
type Indexed = unsafe extern "C" fn(Device, c_uint, *mut c_uint) -> c_int;

/// `nvmlFieldValue_t`, for a field that is an `unsigned int`.
#[derive(Default)]
#[repr(C)]
struct Field {
    id: c_uint,
    scope: c_uint,
    times: [i64; 2],
    kind: c_int,
    status: c_int,
    value: c_uint,
}

/// `nvmlMemory_v2_t`. The first version counts what the driver reserves as used.
#[derive(Default)]
#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

type Reading = fn(&Sensors) -> Option<f64>;

/// Each sensor's name, unit and meaning, and how to read it.
const SENSORS: [(&str, &str, &str, Reading); 7] = [
    ("power", "W", "What the board draws", Sensors::watts),
    ("sm_clock", "MHz", "The clock of the SMs", |sensors| {
        sensors.indexed(sensors.clock, SM_CLOCK)
    }),
    (
        "memory_clock",
        "MHz",
        "The clock of the memory",
        |sensors| sensors.indexed(sensors.clock, MEMORY_CLOCK),
    ),
    (
        "temperature",
        "°C",
        "The temperature of the die",
        |sensors| sensors.indexed(sensors.temperature, DIE),
    ),
    (
        "memory_used",
        "bytes",
        "Memory that all processes hold",
        Sensors::used_bytes,
    ),
    (
        "gpu_use",
        "percent",
        "The share of recent time in which a kernel ran",
        |sensors| sensors.usage(0),
    ),
    (
        "memory_use",
        "percent",
        "The share of recent time in which memory was read or written",
        |sensors| sensors.usage(1),
    ),
];

pub struct Sensors {
    device: Device,
    fields: unsafe extern "C" fn(Device, c_int, *mut Field) -> c_int,
    mean_power: unsafe extern "C" fn(Device, *mut c_uint) -> c_int,
    memory: unsafe extern "C" fn(Device, *mut Memory) -> c_int,
    usage: unsafe extern "C" fn(Device, *mut [c_uint; 2]) -> c_int,
    clock: Indexed,
    temperature: Indexed,
}

// SAFETY: NVML may be called from any thread.
unsafe impl Send for Sensors {}

impl Sensors {
    /// Opens the sensors of the device that has this number in CUDA.
    ///
    /// # Safety
    /// `lookup` must search [`LIBRARY`], which must stay loaded, or find nothing.
    pub unsafe fn open(lookup: Lookup, driver: &Driver, device: u32) -> Result<Self, Problem> {
        type Start = unsafe extern "C" fn() -> c_int;
        type Find = unsafe extern "C" fn(*const c_char, *mut Device) -> c_int;
        // SAFETY: the types are those of nvml.h.
        let load = || unsafe {
            let sensors = Self {
                device: std::ptr::null_mut(),
                fields: function(lookup, c"nvmlDeviceGetFieldValues")?,
                mean_power: function(lookup, c"nvmlDeviceGetPowerUsage")?,
                memory: function(lookup, c"nvmlDeviceGetMemoryInfo_v2")?,
                usage: function(lookup, c"nvmlDeviceGetUtilizationRates")?,
                clock: function(lookup, c"nvmlDeviceGetClockInfo")?,
                temperature: function(lookup, c"nvmlDeviceGetTemperature")?,
            };
            let find: Find = function(lookup, c"nvmlDeviceGetHandleByPciBusId_v2")?;
            Some((function::<Start>(lookup, c"nvmlInit_v2")?, find, sensors))
        };
        let (start, find, mut sensors) = load().ok_or_else(|| {
            Problem::new(
                format!("NVML ({LIBRARY}) is missing or too old"),
                "install it with the driver; in a container, add utility to NVIDIA_DRIVER_CAPABILITIES",
            )
        })?;
        let bus_id = driver.bus_id(device).unwrap_or_default();
        let broken = |cause| {
            Problem::new(
                cause,
                "check that nvidia-smi -q shows this GPU's power and clocks",
            )
        };
        // SAFETY: the first takes no pointer, and the second writes one handle.
        match unsafe { (start(), find(bus_id.as_ptr(), &mut sensors.device)) } {
            (0, 0) if sensors.metrics().is_empty() => {
                Err(broken("NVML can read none of its sensors".into()))
            }
            (0, 0) => Ok(sensors),
            (0, error) | (error, _) => Err(broken(format!("NVML failed with error {error}"))),
        }
    }

    /// Returns the sensors that this device has, each with the number to [`read`](Self::read) it
    /// by.
    pub fn metrics(&self) -> Vec<(usize, Metric)> {
        let describe = |(index, (name, unit, description, _)): (usize, (&str, &str, &str, _))| {
            let [name, unit, description] = [name, unit, description].map(String::from);
            (
                index,
                Metric {
                    name,
                    unit,
                    description,
                    summing: Summing::Never,
                    role: Role::Other,
                },
            )
        };
        SENSORS
            .into_iter()
            .enumerate()
            .filter(|(index, _)| self.read(*index).is_some())
            .map(describe)
            .collect()
    }

    pub fn read(&self, sensor: usize) -> Option<f64> {
        SENSORS[sensor].3(self)
    }

    /// Reads the present power, or where the driver is too old for that, the mean of the last
    /// second.
    fn watts(&self) -> Option<f64> {
        let mut field = Field {
            id: POWER_NOW,
            ..Field::default()
        };
        // SAFETY: each fills what it is given.
        let is_read = unsafe {
            (self.fields)(self.device, 1, &mut field) == 0 && field.status == 0
                || (self.mean_power)(self.device, &mut field.value) == 0
        };
        is_read.then(|| f64::from(field.value) / 1000.0)
    }

    fn indexed(&self, query: Indexed, index: c_uint) -> Option<f64> {
        let mut value = 0;
        // SAFETY: it writes one number.
        (unsafe { query(self.device, index, &mut value) } == 0).then(|| value.into())
    }

    fn used_bytes(&self) -> Option<f64> {
        let mut memory = Memory {
            version: size_of::<Memory>() as c_uint | 2 << 24,
            ..Memory::default()
        };
        // SAFETY: the structure says its version.
        (unsafe { (self.memory)(self.device, &mut memory) } == 0).then_some(memory.used as f64)
    }

    fn usage(&self, index: usize) -> Option<f64> {
        let mut shares = [0; 2];
        // SAFETY: it writes two numbers.
        (unsafe { (self.usage)(self.device, &mut shares) } == 0).then(|| shares[index].into())
    }
}
