//! The metric groups of a device, and their metrics.

use std::sync::Arc;

use super::api::{call, list, output, split, text};
use super::handle::{Handle, raw_handles};
use super::{Device, Error, Obstacle, Result};
use crate::*;

/// Metrics that are collected together. A device may have two of one name, which are sampled
/// differently.
#[derive(Clone)]
pub struct MetricGroup {
    pub(super) handle: Arc<Handle<zet_metric_group_handle_t>>,
}

/// A counter, or something that is worked out from counters.
#[derive(Clone)]
pub struct Metric {
    pub(super) handle: Arc<Handle<zet_metric_handle_t>>,
}

raw_handles!(MetricGroup: zet_metric_group_handle_t, Metric: zet_metric_handle_t);

/// A way to collect a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Sampling {
    /// A [`Query`](super::Query) counts it around commands.
    Event = ZET_METRIC_GROUP_SAMPLING_TYPE_FLAG_EVENT_BASED,
    /// A [`Streamer`](super::Streamer) samples it in time.
    Time = ZET_METRIC_GROUP_SAMPLING_TYPE_FLAG_TIME_BASED,
    /// A [`MetricTracer`](super::MetricTracer) records its events.
    Tracer = ZET_METRIC_GROUP_SAMPLING_TYPE_FLAG_EXP_TRACER_BASED,
}

impl Sampling {
    pub(super) fn all_in(flags: zet_metric_group_sampling_type_flags_t) -> Vec<Self> {
        [Self::Event, Self::Time, Self::Tracer]
            .into_iter()
            .filter(|way| flags & *way as u32 != 0)
            .collect()
    }
}

/// What a group says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupProperties {
    /// The group's name, such as `ComputeBasic`.
    pub name: String,
    /// A description for people.
    pub description: String,
    /// The ways in which it can be collected.
    pub sampling: Vec<Sampling>,
    /// The group's domain. Only one group of a domain can be active at a time.
    pub domain: u32,
    /// The number of values in each of its reports.
    pub metric_count: u32,
}

/// What a metric says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MetricProperties {
    /// The metric's name, such as `GpuTime`.
    pub name: String,
    /// A description for people.
    pub description: String,
    /// The part of the device that it measures.
    pub component: String,
    /// The metric's tier. Lower tiers are more general.
    pub tier: u32,
    /// A `ZET_METRIC_TYPE_`.
    pub kind: zet_metric_type_t,
    /// A `ZET_VALUE_TYPE_`.
    pub value_type: zet_value_type_t,
    /// The unit, such as `ns` or `percent`.
    pub unit: String,
}

/// The counter that stamps a group's reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MetricClock {
    /// The counter's rate, or 0 if the driver does not say.
    pub hertz: u64,
    /// The counter's width, beyond which it wraps, or 0 if the driver does not say.
    pub valid_bits: u64,
}

impl Device {
    /// Switches metrics on for it and its sub-devices, as `ZET_ENABLE_METRICS=1` does for all at
    /// the start.
    pub fn enable_metrics(&self) -> Result<()> {
        call!(self.api(), zetDeviceEnableMetricsExp(self.raw()))
    }

    /// Switches metrics off again. The driver refuses while any are being collected.
    pub fn disable_metrics(&self) -> Result<()> {
        call!(self.api(), zetDeviceDisableMetricsExp(self.raw()))
    }

    /// The groups that the driver defines.
    pub fn metric_groups(&self) -> Result<Vec<MetricGroup>> {
        let api = self.api();
        let groups = list(Default::default(), |count, to| {
            call!(api, zetMetricGroupGet(self.raw(), count, to))
        })?;
        Ok(groups
            .into_iter()
            .map(|raw| MetricGroup {
                handle: Handle::borrowed(api, raw, ()),
            })
            .collect())
    }

    /// Enables metrics where that can be done at run time, and gives the groups, or else why there
    /// are none.
    pub fn enabled_metric_groups(&self) -> std::result::Result<Vec<MetricGroup>, Obstacle> {
        let enabling = self
            .enable_metrics()
            .err()
            .filter(|error| !error.is_unsupported());
        match (self.metric_groups(), enabling) {
            (Ok(groups), _) if !groups.is_empty() => Ok(groups),
            (_, Some(error)) | (Err(error), None) => Err(Obstacle::behind(&error)),
            (Ok(_), None) => Err(Obstacle::no_metrics()),
        }
    }

    /// The group of this name that can be collected in this way.
    pub fn metric_group(&self, name: &str, sampling: Sampling) -> Result<Option<MetricGroup>> {
        for group in self.metric_groups()? {
            let properties = group.properties()?;
            if properties.name == name && properties.sampling.contains(&sampling) {
                return Ok(Some(group));
            }
        }
        Ok(None)
    }

    /// Sorts `groups` into sets that can be collected at once. Each set needs its own run of the
    /// work.
    pub fn concurrent_groups(&self, groups: &[MetricGroup]) -> Result<Vec<Vec<MetricGroup>>> {
        let mut order: Vec<_> = groups.iter().map(MetricGroup::raw).collect();
        let count = order.len() as u32;
        let sorted = order.as_mut_ptr();
        let lengths = list(0, |sets, lengths| {
            call!(
                self.api(),
                zetDeviceGetConcurrentMetricGroupsExp(self.raw(), count, sorted, lengths, sets)
            )
        })?;
        let find = |raw| groups.iter().find(|group| group.raw() == raw).cloned();
        let sorted: Option<Vec<_>> = order.into_iter().map(find).collect();
        Ok(split(
            sorted.ok_or(Error::Invalid("the groups belong to another device"))?,
            &lengths,
        ))
    }
}

impl MetricGroup {
    /// Asks for the properties. `extension` is null, or a structure for the driver to fill in as
    /// well.
    fn raw_properties(&self, extension: *mut c_void) -> Result<zet_metric_group_properties_t> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_GROUP_PROPERTIES;
        let blank = zet_metric_group_properties_t {
            stype,
            pNext: extension,
            ..Default::default()
        };
        output(blank, |to| {
            call!(self.api(), zetMetricGroupGetProperties(self.raw(), to))
        })
    }

    /// Returns the group's name, domain and other properties.
    pub fn properties(&self) -> Result<GroupProperties> {
        let raw = self.raw_properties(std::ptr::null_mut())?;
        Ok(GroupProperties {
            name: text(&raw.name),
            description: text(&raw.description),
            sampling: Sampling::all_in(raw.samplingType),
            domain: raw.domain,
            metric_count: raw.metricCount,
        })
    }

    /// Returns the group's `ZET_METRIC_GROUP_TYPE_EXP_FLAG_`s, which say whether it is user-made or
    /// takes markers.
    pub fn type_flags(&self) -> Result<zet_metric_group_type_exp_flags_t> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_GROUP_TYPE_EXP;
        let blank = zet_metric_group_type_exp_t {
            stype,
            ..Default::default()
        };
        Ok(output(blank, |to| self.raw_properties(to.cast()).map(drop))?.type_)
    }

    /// The source of its metrics. Those of different sources cannot share a group.
    pub fn source(&self) -> Result<u32> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_SOURCE_ID_EXP;
        let blank = zet_metric_source_id_exp_t {
            stype,
            ..Default::default()
        };
        Ok(output(blank, |to| self.raw_properties(to.cast()).map(drop))?.sourceId)
    }

    /// The rate and width of the counter that stamps its reports.
    pub fn clock(&self) -> Result<MetricClock> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_GLOBAL_TIMESTAMPS_RESOLUTION_EXP;
        let blank = zet_metric_global_timestamps_resolution_exp_t {
            stype,
            ..Default::default()
        };
        let raw = output(blank, |to| self.raw_properties(to.cast()).map(drop))?;
        Ok(MetricClock {
            hertz: raw.timerResolution,
            valid_bits: raw.timestampValidBits,
        })
    }

    /// Returns the host's time in nanoseconds, and the group's counter at the same moment.
    pub fn host_and_metric_timestamps(&self) -> Result<(u64, u64)> {
        self.timestamps(true)
    }

    /// The device's global counter, and the group's at the same moment.
    pub fn device_and_metric_timestamps(&self) -> Result<(u64, u64)> {
        self.timestamps(false)
    }

    fn timestamps(&self, of_host: bool) -> Result<(u64, u64)> {
        let mut global = 0;
        let mut metric = 0;
        call!(
            self.api(),
            zetMetricGroupGetGlobalTimestampsExp(
                self.raw(),
                of_host.into(),
                &mut global,
                &mut metric
            )
        )?;
        Ok((global, metric))
    }

    /// Returns the group's metrics, in the order of a report's values.
    pub fn metrics(&self) -> Result<Vec<Metric>> {
        let api = self.api();
        let metrics = list(Default::default(), |count, to| {
            call!(api, zetMetricGet(self.raw(), count, to))
        })?;
        Ok(metrics
            .into_iter()
            .map(|raw| Metric {
                handle: Handle::borrowed(api, raw, self.clone()),
            })
            .collect())
    }
}

impl Metric {
    /// Returns the metric's name, unit and other properties.
    pub fn properties(&self) -> Result<MetricProperties> {
        let blank = zet_metric_properties_t {
            stype: ZET_STRUCTURE_TYPE_METRIC_PROPERTIES,
            ..Default::default()
        };
        let raw = output(blank, |to| {
            call!(self.api(), zetMetricGetProperties(self.raw(), to))
        })?;
        Ok(MetricProperties {
            name: text(&raw.name),
            description: text(&raw.description),
            component: text(&raw.component),
            tier: raw.tierNumber,
            kind: raw.metricType,
            value_type: raw.resultType,
            unit: text(&raw.resultUnits),
        })
    }
}
