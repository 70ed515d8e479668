//! Metric groups: enabling, listing and activating them.

pub mod calculate;
mod catalog;
pub mod programmable;
pub mod query;
pub mod report;
pub mod stream;
pub mod streamer;
pub mod tracer;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use lanescope_level_zero::*;

use self::report::{Formula, Source};
use crate::device::{Device, name};
use crate::memory::Context;
use crate::settings::{self, ToolsFault};
use crate::work::LEDGER;
use crate::{Result, array, at, clock, engine, enumerate, implement, lock, objects, out, require};

/// The metric state of one device.
#[derive(Default)]
pub struct State {
    was_enabled: AtomicBool,
    groups: OnceLock<Vec<usize>>,
    programmables: OnceLock<Vec<usize>>,
    active: Mutex<Vec<Arc<Group>>>,
}

pub struct Group {
    device: Arc<Device>,
    name: String,
    description: String,
    source: Source,
    sampling: zet_metric_group_sampling_type_flags_t,
    is_user_made: bool,
    /// Whether the group is ready. One that a user has changed must be closed before it is
    /// activated.
    is_closed: AtomicBool,
    metrics: Mutex<Vec<Arc<Metric>>>,
}

#[derive(Clone)]
pub struct Metric {
    name: String,
    description: String,
    unit: &'static str,
    kind: zet_metric_type_t,
    formula: Formula,
    /// The number of the device that a user made it for.
    made_for: Option<usize>,
}

impl Metric {
    fn register(self) -> Arc<Self> {
        let metric = Arc::new(self);
        objects::add(metric.clone());
        metric
    }
}

impl Group {
    fn get(handle: zet_metric_group_handle_t) -> Result<Arc<Self>> {
        objects::get(handle.0)
    }

    /// Returns the group, if it can be collected on this device in this way.
    fn get_for(
        handle: zet_metric_group_handle_t,
        device: &Arc<Device>,
        sampling: u32,
    ) -> Result<Arc<Self>> {
        let group = Self::get(handle)?;
        check_enabled(device)?;
        let fits = Arc::ptr_eq(&group.device, device) && group.sampling & sampling != 0;
        require(fits, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        match settings::get().tools_fault {
            Some(ToolsFault::NoPermission) => Err(ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS),
            Some(ToolsFault::Busy) => Err(ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE),
            _ => Ok(group),
        }
    }

    fn is_active(self: &Arc<Self>) -> bool {
        lock(&self.device.metrics.active)
            .iter()
            .any(|group| Arc::ptr_eq(group, self))
    }

    /// Refuses a group that is not active. The specification names no result for that, so this
    /// gives the one that Intel's driver does.
    fn check_active(self: &Arc<Self>) -> Result {
        require(self.is_active(), ZE_RESULT_NOT_READY)
    }

    fn takes_markers(&self) -> bool {
        matches!(self.source, Source::Counters | Source::KernelEvents) && !self.is_user_made
    }

    fn describe_extension(&self, extension: *mut zet_base_properties_t) -> Result {
        match at(extension)?.stype {
            ZET_STRUCTURE_TYPE_METRIC_GLOBAL_TIMESTAMPS_RESOLUTION_EXP => {
                let clock = out(extension.cast::<zet_metric_global_timestamps_resolution_exp_t>())?;
                clock.timerResolution = settings::get().hertz;
                clock.timestampValidBits = settings::get()
                    .metric_bits
                    .unwrap_or(settings::get().global_bits)
                    .into();
            }
            ZET_STRUCTURE_TYPE_METRIC_GROUP_TYPE_EXP => {
                out(extension.cast::<zet_metric_group_type_exp_t>())?.type_ =
                    match self.is_user_made {
                        true => ZET_METRIC_GROUP_TYPE_EXP_FLAG_USER_CREATED,
                        false if self.takes_markers() => ZET_METRIC_GROUP_TYPE_EXP_FLAG_MARKER,
                        false => ZET_METRIC_GROUP_TYPE_EXP_FLAG_OTHER,
                    }
            }
            ZET_STRUCTURE_TYPE_METRIC_SOURCE_ID_EXP => {
                out(extension.cast::<zet_metric_source_id_exp_t>())?.sourceId = self.source as u32
            }
            _ => {}
        }
        Ok(())
    }
}

fn check_enabled(device: &Device) -> Result {
    let is_enabled = settings::get().enables_metrics || device.metrics.was_enabled.load(Relaxed);
    require(is_enabled, ZE_RESULT_ERROR_UNINITIALIZED)
}

fn enabled_device(handle: zet_device_handle_t) -> Result<Arc<Device>> {
    let device = objects::get::<Device>(handle.0)?;
    check_enabled(&device).map(|()| device)
}

fn has_metrics() -> bool {
    settings::get().tools_fault != Some(ToolsFault::NoMetrics)
}

fn with_tiles(handle: zet_device_handle_t) -> Result<Vec<Arc<Device>>> {
    let device = objects::get::<Device>(handle.0)?;
    [handle.0]
        .iter()
        .chain(&device.tiles)
        .map(|handle| objects::get(*handle))
        .collect()
}

fn make_groups(device: &Arc<Device>) -> Vec<usize> {
    let make_metric = |&(name, description, unit, kind, formula): &catalog::MetricDefinition| {
        Metric {
            name: name.into(),
            description: description.into(),
            unit,
            kind,
            formula,
            made_for: None,
        }
        .register()
    };
    let make_group = |entry: &catalog::Entry, sampling| Group {
        device: device.clone(),
        name: entry.name.into(),
        description: entry.description.into(),
        source: entry.source,
        sampling,
        is_user_made: false,
        is_closed: AtomicBool::new(true),
        metrics: Mutex::new(
            entry
                .metrics
                .iter()
                .copied()
                .flatten()
                .map(make_metric)
                .collect(),
        ),
    };
    let entries = catalog::GROUPS_OF_A_DEVICE.iter().filter(|_| has_metrics());
    entries
        .flat_map(|entry| {
            entry
                .samplings
                .iter()
                .map(|sampling| make_group(entry, *sampling))
        })
        .map(|group| objects::add(Arc::new(group)))
        .collect()
}

fn groups_of(
    device: &Arc<Device>,
    handles: *const zet_metric_group_handle_t,
    count: u32,
) -> Result<Vec<Arc<Group>>> {
    let handles = array(handles, count as usize).or(Err(ZE_RESULT_ERROR_INVALID_SIZE))?;
    let groups = handles
        .iter()
        .map(|handle| Group::get(*handle))
        .collect::<Result<Vec<_>>>()?;
    require(
        groups
            .iter()
            .all(|group| Arc::ptr_eq(&group.device, device)),
        ZE_RESULT_ERROR_INVALID_ARGUMENT,
    )?;
    Ok(groups)
}

/// For each group, how many of those before it have its domain.
fn turns(groups: &[Arc<Group>]) -> Vec<usize> {
    let turn = |index: usize| {
        groups[..index]
            .iter()
            .filter(|earlier| earlier.source == groups[index].source)
            .count()
    };
    (0..groups.len()).map(turn).collect()
}

implement! {
    zetDeviceEnableMetricsExp(device) {
        let devices = with_tiles(device)?;
        require(has_metrics(), ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        devices.iter().for_each(|device| device.metrics.was_enabled.store(true, Relaxed));
        Ok(())
    }
    zetDeviceDisableMetricsExp(device) {
        let devices = with_tiles(device)?;
        let is_used = |device: &Arc<Device>| !lock(&device.metrics.active).is_empty() || query::has_pool(device);
        require(!devices.iter().any(is_used), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)?;
        devices.iter().for_each(|device| device.metrics.was_enabled.store(false, Relaxed));
        Ok(())
    }

    zetMetricGroupGet(device, count, groups) {
        let device = enabled_device(device)?;
        let all = device.metrics.groups.get_or_init(|| make_groups(&device));
        enumerate(count, groups, all.len(), |index, group| group.0 = all[index])
    }
    zetMetricGroupGetProperties(group, properties) {
        let group = Group::get(group)?;
        let properties = out(properties)?;
        properties.name = name(&group.name);
        properties.description = name(&group.description);
        properties.samplingType = group.sampling;
        properties.domain = group.source as u32;
        properties.metricCount = lock(&group.metrics).len() as u32;
        let mut next = properties.pNext.cast::<zet_base_properties_t>();
        while !next.is_null() {
            group.describe_extension(next)?;
            next = at(next)?.pNext.cast();
        }
        Ok(())
    }
    zetMetricGet(group, count, metrics) {
        let group = Group::get(group)?;
        let all = lock(&group.metrics);
        enumerate(count, metrics, all.len(), |index, metric| metric.0 = Arc::as_ptr(&all[index]).addr())
    }
    zetMetricGetProperties(metric, properties) {
        let metric = objects::get::<Metric>(metric.0)?;
        let properties = out(properties)?;
        properties.name = name(&metric.name);
        properties.description = name(&metric.description);
        properties.component = name("GPU");
        properties.tierNumber = 1;
        properties.metricType = metric.kind;
        properties.resultType = metric.formula.value_type();
        properties.resultUnits = name(metric.unit);
        Ok(())
    }
    zetMetricGroupGetGlobalTimestampsExp(group, wants_host, global, metric) {
        let (group, (now_ns, raw_ns)) = (Group::get(group)?, clock::now_on_both());
        require(settings::get().has_clock, ZE_RESULT_ERROR_DEVICE_LOST).and(engine::check_not_lost())?;
        let ticks = group.device.ticks(now_ns);
        (*out(global)?, *out(metric)?) = (if wants_host == 0 { ticks } else { raw_ns as u64 }, ticks);
        Ok(())
    }

    zetContextActivateMetricGroups(context, device, count, handles) {
        let device = objects::get::<Context>(context.0).and(enabled_device(device))?;
        let groups = groups_of(&device, handles, count)?;
        let are_ready = groups.iter().all(|group| group.is_closed.load(Relaxed));
        require(are_ready && turns(&groups).iter().all(|turn| *turn == 0), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        // Taking away a group that is collecting is undefined.
        let ledger = lock(&LEDGER);
        let streams = ledger.streams.iter().filter(|stream| Arc::ptr_eq(&stream.device, &device));
        let stays = |used: &Arc<Group>| groups.iter().any(|group| Arc::ptr_eq(group, used));
        require(streams.flat_map(|stream| &stream.groups).all(stays), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)?;
        *lock(&device.metrics.active) = groups;
        Ok(())
    }
    zetDeviceGetConcurrentMetricGroupsExp(device, count, handles, sizes, set_count) {
        let groups = groups_of(&enabled_device(device)?, handles, count)?;
        let set_count = out(set_count)?;
        let mut sorted: Vec<_> = turns(&groups).into_iter().zip(&groups).collect();
        sorted.sort_by_key(|(turn, _)| *turn);
        for (index, (_, group)) in sorted.iter().enumerate() {
            out(handles.wrapping_add(index))?.0 = Arc::as_ptr(group).addr();
        }
        let sets: Vec<_> = sorted.chunk_by(|one, next| one.0 == next.0).collect();
        enumerate(set_count, sizes, sets.len(), |index, size| *size = sets[index].len() as u32)
    }
}
