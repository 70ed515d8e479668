//! CUDA's devices, with lanescope's presets as they come out on each chip, every other counter, and
//! the sensors.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::path::Path;

use lanescope_nvidia::catalogue::{Chip, Method};
use lanescope_nvidia::driver::Driver;
use lanescope_nvidia::nvml::{self, Sensors};
use lanescope_nvidia::presets::PRESETS;
use lanescope_nvidia::profiler::Profiler;
use lanescope_nvidia::{self as nvidia, plan, search};
use lanescope_sys::executable;
use libloading::Library;

use super::{Device, Group, Metric, Problem};

/// Loads a library for good, and returns a way to look up its functions.
fn open(path: &Path) -> Option<impl Fn(&CStr) -> Option<*mut c_void> + use<>> {
    // SAFETY: only NVIDIA's libraries are opened, and a symbol is read as a bare address.
    unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new(path).ok()?);
        Some(move |name: &CStr| {
            library
                .get::<*mut c_void>(name)
                .ok()
                .map(|address| *address)
        })
    }
}

pub fn devices() -> Result<Vec<Device>, Problem> {
    let Some(library) = open(Path::new("libcuda.so.1")) else {
        return Ok(Vec::new());
    };
    let broken = |cause: String| Problem {
        cause,
        fix: "check the driver with nvidia-smi".into(),
    };
    // SAFETY: the library is the driver.
    let driver =
        unsafe { Driver::open(&library) }.ok_or_else(|| broken("lacks a function".into()))?;
    let count = driver
        .start()
        .map_err(|error| broken(format!("starting it fails with error {error}")))?;
    if count == 0 {
        return Ok(Vec::new());
    }
    // The Python on the path may have CUPTI in its environment.
    let python = executable::find("python3").unwrap_or_default();
    let cupti = search::find_cupti(&python, &[], Some(&driver), open);
    // SAFETY: the library is CUPTI.
    let profiler = cupti.and_then(|cupti| unsafe { Profiler::open(&cupti) });
    let nvml = open(Path::new(nvml::LIBRARY));

    let describe = |device| {
        let mut groups = Vec::new();
        let chip = profiler
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|profiler| Chip::of_device(profiler, device));
        let counters = chip.and_then(|chip| add_counters(chip, &mut groups));
        // SAFETY: the library is NVML.
        let sensors = unsafe { Sensors::open(&|name| nvml.as_ref()?(name), &driver, device) };
        let sensors = sensors.map(|sensors| groups.push(sensor_group(&sensors)));
        Device {
            backend: "cuda",
            device: device.to_string(),
            name: driver.name(device).unwrap_or_default(),
            memory_bytes: driver.memory_bytes(device),
            groups,
            problem: counters
                .and(sensors)
                .err()
                .map(|nvidia::Problem { cause, fix }| Problem { cause, fix }),
        }
    };
    Ok((0..count).map(describe).collect())
}

/// Adds the chip's groups of counters. They are listed even if they cannot be read now, and the
/// error then says why.
fn add_counters(mut chip: Chip, groups: &mut Vec<Group>) -> Result<(), nvidia::Problem> {
    let readable = chip.check_counters();
    let methods = [Method::Sampled, Method::PerKernel];
    for preset in &PRESETS {
        let chosen = methods.map(|method| {
            plan::choose(&chip, method, &[preset.name])
                .unwrap_or_default()
                .metrics
        });
        groups.extend(by_use(preset.name, preset.description, chosen));
    }
    let all = methods.map(|method| {
        let Ok(catalogue) = chip.catalogue(method) else {
            return Vec::new();
        };
        catalogue
            .names()
            .iter()
            .filter_map(|name| catalogue.find(name))
            .collect()
    });
    groups.extend(by_use(
        "(single)",
        "Counters to be asked for by their own names",
        all,
    ));
    readable
}

/// Makes groups from the metrics that can be sampled and those that can be counted per kernel: one
/// group if the two lists are the same, and otherwise one for each.
fn by_use(name: &str, description: &str, lists: [Vec<nvidia::Metric>; 2]) -> Vec<Group> {
    let [sampled, counted] = lists.map(|list| {
        list.into_iter()
            .map(|metric| (metric.name.clone(), metric))
            .collect::<BTreeMap<_, _>>()
    });
    let uses = match sampled.keys().eq(counted.keys()) {
        true => vec![(true, true, sampled)],
        false => vec![(true, false, sampled), (false, true, counted)],
    };
    let group = |(sampled, per_kernel, metrics): (_, _, BTreeMap<_, _>)| Group {
        name: name.into(),
        description: description.into(),
        domain: None,
        sampled,
        per_kernel,
        metrics: metrics.into_values().map(listed).collect(),
    };
    uses.into_iter()
        .map(group)
        .filter(|group| !group.metrics.is_empty())
        .collect()
}

fn sensor_group(sensors: &Sensors) -> Group {
    Group {
        name: nvml::GROUP.into(),
        description: "Power, clocks, memory and use; needs no privilege".into(),
        domain: None,
        sampled: true,
        per_kernel: false,
        metrics: sensors
            .metrics()
            .into_iter()
            .map(|(_, metric)| listed(metric))
            .collect(),
    }
}

fn listed(
    nvidia::Metric {
        name,
        unit,
        description,
        ..
    }: nvidia::Metric,
) -> Metric {
    Metric {
        name,
        unit: Some(unit).filter(|unit| !unit.is_empty()),
        description,
    }
}
