//! Level Zero's devices, with their metric groups.

use lanescope_format::settings::environment::ZE_METRICS;
use lanescope_level_zero::zet::{self, Api, MetricGroup, Obstacle, Sampling};
use lanescope_level_zero::{ZE_RESULT_ERROR_UNINITIALIZED, ZET_METRIC_TYPE_TIMESTAMP};

use super::{Device, Group, Metric, Problem, level_zero_switches};

/// Lists each device and each of its tiles. It must be called before anything starts a thread.
pub fn devices() -> Result<Vec<Device>, Problem> {
    if level_zero_switches::metrics_need_the_switch() {
        // SAFETY: the process has one thread.
        unsafe { std::env::set_var(ZE_METRICS, "1") };
    }
    let Ok(api) = Api::open() else {
        return Ok(Vec::new());
    };
    let list = || -> zet::Result<_> {
        let mut all = Vec::new();
        let mut roots = 0;
        for driver in api.drivers()? {
            for device in driver.devices()? {
                all.push(describe(&device, format!("ze:{roots}"))?);
                for (index, tile) in device.sub_devices()?.iter().enumerate() {
                    all.push(describe(tile, format!("ze:{roots}.{index}"))?);
                }
                roots += 1;
            }
        }
        Ok(all)
    };
    match list() {
        // This is how the loader says that no driver has a device.
        Err(error) if error.status() == Some(ZE_RESULT_ERROR_UNINITIALIZED) => Ok(Vec::new()),
        listed => listed.map_err(|error| Problem {
            cause: error.to_string(),
            fix: "check that you may open /dev/dri/renderD*, and that the driver suits the loader"
                .into(),
        }),
    }
}

fn describe(device: &zet::Device, label: String) -> zet::Result<Device> {
    let groups = device
        .enabled_metric_groups()
        .and_then(|groups| merged(&groups).map_err(|error| Obstacle::behind(&error)));
    let (groups, problem) = match groups {
        Ok(groups) => (groups, None),
        Err(Obstacle { cause, fix }) => (Vec::new(), Some(Problem { cause, fix })),
    };
    let memory_bytes = device.memory_bytes().ok().filter(|bytes| *bytes > 0);
    Ok(Device {
        backend: "level-zero",
        device: label,
        name: device.name()?,
        memory_bytes,
        groups,
        problem,
    })
}

/// Merges the groups of the same name. A driver lists a group once for each way of collecting it.
fn merged(groups: &[MetricGroup]) -> zet::Result<Vec<Group>> {
    let mut merged = Vec::<Group>::new();
    for group in groups {
        let zet::GroupProperties {
            name,
            description,
            sampling,
            domain,
            ..
        } = group.properties()?;
        let index = merged
            .iter()
            .position(|other| other.name == name)
            .unwrap_or(merged.len());
        if index == merged.len() {
            merged.push(Group {
                name,
                description,
                domain: Some(domain),
                sampled: false,
                per_kernel: false,
                metrics: Vec::new(),
            });
        }
        let entry = &mut merged[index];
        entry.sampled |= sampling.contains(&Sampling::Time);
        entry.per_kernel |= sampling.contains(&Sampling::Event);
        for metric in group.metrics()? {
            let zet::MetricProperties {
                name,
                description,
                unit,
                kind,
                ..
            } = metric.properties()?;
            // A report's timestamp becomes the time of its row, so it is not listed as a metric.
            if kind != ZET_METRIC_TYPE_TIMESTAMP
                && entry.metrics.iter().all(|other| other.name != name)
            {
                entry.metrics.push(Metric {
                    name,
                    unit: Some(unit).filter(|unit| !unit.is_empty()),
                    description,
                });
            }
        }
    }
    Ok(merged)
}
