//! Metrics and device faults, through the Tools API. Each device is set up when the program first
//! makes a command list for it, in a context of the agent's own, which no call of the program's can
//! take away.
//!
//! The tracker's lock comes before this module's, and that before the one of `code`.

mod choice;
mod code;
mod counts;
mod faults;
mod queries;
mod samples;
mod stalls;
mod streams;

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use lanescope_format::loss::LossCode;
use lanescope_format::settings::metrics::Request;
use lanescope_level_zero::zet::{self, Activation, Api, Obstacle, Sampling};
use lanescope_level_zero::*;
use rustc_hash::FxHashMap;

use self::choice::ChosenGroup;
pub use self::code::add_module;
pub use self::counts::{Counted, Counts, Dispatch, count_refusal};
use self::faults::Watcher;
pub use self::queries::Counter;
use self::streams::Stream;
use super::driver;
use crate::core::guard::lock;
use crate::core::peek;
use crate::core::recorder::{self, PerProcess};
use crate::sources::shared::collector::Pass;
use crate::sources::shared::metrics;

const MAX_NAME_BYTES: usize = 1 << 16;

/// A device or a tile, as the run knows it.
#[derive(Clone)]
pub struct Target {
    pub handle: ze_device_handle_t,
    pub root: ze_device_handle_t,
    pub number: u32,
    pub label: String,
}

#[derive(Default)]
struct Tools {
    drivers: FxHashMap<ze_device_handle_t, ze_driver_handle_t>,
    /// What is active on each device, or `None` where nothing could be activated.
    units: FxHashMap<ze_device_handle_t, Option<ActiveGroups>>,
    streams: FxHashMap<ze_device_handle_t, Vec<Stream>>,
    watchers: FxHashMap<ze_device_handle_t, Option<Watcher>>,
    has_ended: bool,
}

/// What is active on one device.
struct ActiveGroups {
    activation: Activation,
    sampled: Vec<ChosenGroup>,
    per_kernel: Arc<[ChosenGroup]>,
}

static TOOLS: PerProcess<Mutex<Tools>> = PerProcess::new();

/// Returns the functions below the agent's wrappers, so that its own calls are not recorded.
fn api() -> Api {
    let below =
        |name: &str| driver::function(name.as_bytes()).map_or(0, |(function, _)| function.below());
    // SAFETY: each address comes from that function's slot, and `finish` ends all use before the
    // loader goes.
    unsafe { Api::from_lookup(&|name| below(name) as *const _) }
}

impl Target {
    fn device(&self) -> zet::Device {
        // SAFETY: the driver has given out this handle, and devices are never destroyed.
        unsafe { zet::Device::from_raw(&api(), self.handle) }
    }

    fn report(&self, what: &str, Obstacle { cause, fix }: Obstacle) {
        recorder::report_loss(
            LossCode::MetricsMissing,
            format!("{what} not recorded on {}: {cause}", self.label),
            &fix,
        );
    }
}

pub fn is_wanted() -> bool {
    metrics::request().is_some()
}

pub fn add_devices(driver: ze_driver_handle_t, devices: &[ze_device_handle_t]) {
    if is_wanted() {
        lock(TOOLS.get())
            .drivers
            .extend(devices.iter().map(|device| (*device, driver)));
    }
}

/// Starts the metrics and the watch for faults on a device that the program is about to give work.
/// Returns what counts its kernels.
pub fn start(device: &Target, tiles: &[Target]) -> Option<Counter> {
    let request = metrics::request()?;
    let mut tools = lock(TOOLS.get());
    if tools.has_ended {
        return None;
    }
    if tools.units.is_empty() && tools.watchers.is_empty() {
        metrics::note_device();
    }
    if request.faults {
        tools
            .watchers
            .entry(device.root)
            .or_insert_with(|| Watcher::start(device));
    }
    // The device comes before its tiles, whose groups its activation would replace.
    let unit = (!request.per_kernel.is_empty())
        .then(|| tools.unit(device, request))
        .flatten();
    let counter = unit.and_then(|unit| Counter::new(device, &unit.activation, &unit.per_kernel));
    // A tile has one streamer, whether the program uses it alone or as part of the whole.
    for target in if tiles.is_empty() {
        std::slice::from_ref(device)
    } else {
        tiles
    } {
        if !request.sampled.is_empty() && !tools.streams.contains_key(&target.handle) {
            let open = |unit: &ActiveGroups| {
                unit.sampled
                    .iter()
                    .filter_map(|chosen| Stream::open(target, &unit.activation, chosen, request.hz))
                    .collect()
            };
            let streams = tools.unit(target, request).map(open).unwrap_or_default();
            tools.streams.insert(target.handle, streams);
        }
    }
    counter
}

impl Tools {
    fn unit(&mut self, target: &Target, request: &Request) -> Option<&ActiveGroups> {
        let driver = self
            .drivers
            .get(&target.root)
            .or(self.drivers.values().next())
            .copied();
        let activate = || {
            ActiveGroups::activate(target, driver, request)
                .map_err(|obstacle| target.report("metrics were", obstacle))
        };
        self.units
            .entry(target.handle)
            .or_insert_with(|| activate().ok().flatten())
            .as_ref()
    }

    fn drain(&mut self) {
        self.streams
            .values_mut()
            .for_each(|streams| streams.retain_mut(Stream::drain));
    }
}

impl ActiveGroups {
    fn activate(
        target: &Target,
        driver: Option<ze_driver_handle_t>,
        request: &Request,
    ) -> Result<Option<Self>, Obstacle> {
        let device = target.device();
        let behind = |error| Obstacle::behind(&error);
        let groups = device.enabled_metric_groups()?;
        let mut taken = Vec::new();
        let mut choose =
            |names, sampling| choice::choose(target, &groups, names, sampling, &mut taken);
        let per_kernel = choose(&request.per_kernel, Sampling::Event).map_err(behind)?;
        let sampled = choose(&request.sampled, Sampling::Time).map_err(behind)?;
        let groups: Vec<_> = per_kernel
            .iter()
            .chain(&sampled)
            .map(|chosen| chosen.group.clone())
            .collect();
        if groups.is_empty() {
            return Ok(None);
        }
        let unknown = || Obstacle {
            cause: "the program did not get it from zeDeviceGet".into(),
            fix: String::new(),
        };
        // SAFETY: the program has listed this driver's devices.
        let driver = unsafe { zet::Driver::from_raw(&api(), driver.ok_or_else(unknown)?) };
        let activation = driver
            .context()
            .and_then(|context| context.activate(&device, &groups))
            .map_err(behind)?;
        Ok(Some(Self {
            activation,
            sampled,
            per_kernel: per_kernel.into(),
        }))
    }
}

pub fn add_kernel(module: ze_module_handle_t, name: *const c_char) {
    if let Some(name) = is_wanted()
        .then(|| peek::text(name, MAX_NAME_BYTES))
        .flatten()
    {
        code::add_kernel(module, &String::from_utf8_lossy(name));
    }
}

/// Forgets a module. Its addresses may go to another, so the samples that have them are read first.
pub fn remove_module(module: ze_module_handle_t) {
    if let Some(tools) = TOOLS.existing() {
        lock(tools).drain();
        code::remove_module(module);
    }
}

pub fn collect(pass: Pass) {
    let Some(mut tools) = TOOLS.existing().map(lock) else {
        return;
    };
    tools.drain();
    if pass == Pass::Last {
        // The activations stay, since the program may yet run lists that hold queries.
        tools.has_ended = true;
        tools.streams.clear();
        tools.watchers.clear();
    }
}
