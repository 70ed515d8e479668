//! Metrics that are made from templates, and groups that are made from those.

use std::ptr::null_mut;
use std::sync::Arc;

use super::api::{c_string, call, known_list, list, output, text};
use super::handle::{Handle, raw_handles};
use super::{Api, Device, Error, Metric, MetricGroup, Result, Sampling, Value};
use crate::*;

/// A template for metrics, with parameters.
#[derive(Clone)]
pub struct Programmable {
    handle: Arc<Handle<zet_metric_programmable_exp_handle_t>>,
}

/// A group that metrics can still be added to and removed from.
pub struct GroupBuilder {
    handle: Arc<Handle<zet_metric_group_handle_t>>,
    /// The metrics in the group. They are dropped after the handle, since a metric cannot be
    /// destroyed while it is in a group.
    metrics: Vec<Metric>,
}

raw_handles!(Programmable: zet_metric_programmable_exp_handle_t, GroupBuilder: zet_metric_group_handle_t);

/// What a template says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProgrammableProperties {
    /// The template's name. Its metrics get their own when they are made.
    pub name: String,
    /// A description for people.
    pub description: String,
    /// The part of the device that it measures.
    pub component: String,
    /// The template's tier. Lower tiers are more general.
    pub tier: u32,
    /// The domain, as in [`GroupProperties`](super::GroupProperties).
    pub domain: u32,
    /// The number of its parameters.
    pub parameter_count: u32,
    /// The ways in which its metrics can be collected.
    pub sampling: Vec<Sampling>,
    /// The source of its metrics. Metrics of different sources cannot share a group.
    pub source: u32,
}

/// A parameter of a template.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// A name for people.
    pub name: String,
    /// A `ZET_METRIC_PROGRAMMABLE_PARAM_TYPE_EXP_`.
    pub kind: zet_metric_programmable_param_type_exp_t,
    /// The default value. Any other must be of the same variant.
    pub default: Value,
    /// The values that it may have.
    pub choices: Vec<Choice>,
}

/// A range of values for a parameter. A single value is both its ends.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The least value.
    pub min: Value,
    /// The greatest value.
    pub max: Value,
    /// A description for people.
    pub description: String,
}

fn value_type(info_type: zet_value_info_type_exp_t) -> zet_value_type_t {
    match info_type {
        ZET_VALUE_INFO_TYPE_EXP_UINT8 => ZET_VALUE_TYPE_UINT8,
        ZET_VALUE_INFO_TYPE_EXP_UINT16 => ZET_VALUE_TYPE_UINT16,
        ZET_VALUE_INFO_TYPE_EXP_UINT32 => ZET_VALUE_TYPE_UINT32,
        ZET_VALUE_INFO_TYPE_EXP_FLOAT32 => ZET_VALUE_TYPE_FLOAT32,
        ZET_VALUE_INFO_TYPE_EXP_FLOAT64 | ZET_VALUE_INFO_TYPE_EXP_FLOAT64_RANGE => {
            ZET_VALUE_TYPE_FLOAT64
        }
        ZET_VALUE_INFO_TYPE_EXP_BOOL8 => ZET_VALUE_TYPE_BOOL8,
        _ => ZET_VALUE_TYPE_UINT64,
    }
}

fn destroy_group(api: &Api, raw: zet_metric_group_handle_t) -> Result<()> {
    call!(api, zetMetricGroupDestroyExp(raw))
}

impl Device {
    /// Returns the device's templates.
    pub fn programmables(&self) -> Result<Vec<Programmable>> {
        let api = self.api();
        let all = list(Default::default(), |count, to| {
            call!(api, zetMetricProgrammableGetExp(self.raw(), count, to))
        })?;
        Ok(all
            .into_iter()
            .map(|raw| Programmable {
                handle: Handle::borrowed(api, raw, ()),
            })
            .collect())
    }

    /// Packs metrics that were made from templates into as few groups as the hardware allows.
    pub fn groups_from_metrics(
        &self,
        metrics: &[Metric],
        prefix: &str,
        description: &str,
    ) -> Result<Vec<MetricGroup>> {
        let prefix = c_string(prefix, ZET_MAX_METRIC_GROUP_NAME_PREFIX_EXP)?;
        let description = c_string(description, ZET_MAX_METRIC_GROUP_DESCRIPTION)?;
        let mut handles: Vec<_> = metrics.iter().map(Metric::raw).collect();
        let api = self.api();
        let len = handles.len() as u32;
        let handles = handles.as_mut_ptr();
        let prefix = prefix.as_ptr();
        let description = description.as_ptr();
        let groups = list(Default::default(), |count, to| {
            call!(
                api,
                zetDeviceCreateMetricGroupsFromMetricsExp(
                    self.raw(),
                    len,
                    handles,
                    prefix,
                    description,
                    count,
                    to
                )
            )
        })?;
        let own = |raw| MetricGroup {
            handle: Handle::owned(api, raw, metrics.to_vec(), destroy_group),
        };
        Ok(groups.into_iter().map(own).collect())
    }

    /// Begins an empty group.
    pub fn group_builder(
        &self,
        name: &str,
        description: &str,
        sampling: Sampling,
    ) -> Result<GroupBuilder> {
        let api = self.api();
        let name = c_string(name, ZET_MAX_METRIC_GROUP_NAME)?;
        let description = c_string(description, ZET_MAX_METRIC_GROUP_DESCRIPTION)?;
        let raw = output(Default::default(), |raw| {
            call!(
                api,
                zetMetricGroupCreateExp(
                    self.raw(),
                    name.as_ptr(),
                    description.as_ptr(),
                    sampling as u32,
                    raw
                )
            )
        })?;
        Ok(GroupBuilder {
            handle: Handle::owned(api, raw, (), destroy_group),
            metrics: Vec::new(),
        })
    }
}

impl Programmable {
    /// Returns the template's name, domain and other properties.
    pub fn properties(&self) -> Result<ProgrammableProperties> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_PROGRAMMABLE_EXP_PROPERTIES;
        let blank = zet_metric_programmable_exp_properties_t {
            stype,
            ..Default::default()
        };
        let raw = output(blank, |to| {
            call!(
                self.api(),
                zetMetricProgrammableGetPropertiesExp(self.raw(), to)
            )
        })?;
        Ok(ProgrammableProperties {
            name: text(&raw.name),
            description: text(&raw.description),
            component: text(&raw.component),
            tier: raw.tierNumber,
            domain: raw.domain,
            parameter_count: raw.parameterCount,
            sampling: Sampling::all_in(raw.samplingType),
            source: raw.sourceId,
        })
    }

    /// Returns the parameters, in the order in which [`Self::metrics`] takes their values.
    pub fn parameters(&self) -> Result<Vec<Parameter>> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_PROGRAMMABLE_PARAM_INFO_EXP;
        let blank = zet_metric_programmable_param_info_exp_t {
            stype,
            ..Default::default()
        };
        let infos = known_list(blank, self.properties()?.parameter_count, |count, to| {
            call!(
                self.api(),
                zetMetricProgrammableGetParamInfoExp(self.raw(), count, to)
            )
        })?;
        let parameter = |(ordinal, info): (u32, &zet_metric_programmable_param_info_exp_t)| {
            let default = Value::from_raw(value_type(info.valueInfoType), info.defaultValue);
            Ok(Parameter {
                name: text(&info.name),
                kind: info.type_,
                default,
                choices: self.choices(ordinal, info)?,
            })
        };
        (0..).zip(&infos).map(parameter).collect()
    }

    fn choices(
        &self,
        ordinal: u32,
        info: &zet_metric_programmable_param_info_exp_t,
    ) -> Result<Vec<Choice>> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_PROGRAMMABLE_PARAM_VALUE_INFO_EXP;
        let blank = zet_metric_programmable_param_value_info_exp_t {
            stype,
            ..Default::default()
        };
        let choices = known_list(blank, info.valueInfoCount, |count, to| {
            call!(
                self.api(),
                zetMetricProgrammableGetParamValueInfoExp(self.raw(), ordinal, count, to)
            )
        })?;
        let ranges = [
            ZET_VALUE_INFO_TYPE_EXP_UINT64_RANGE,
            ZET_VALUE_INFO_TYPE_EXP_FLOAT64_RANGE,
        ];
        let value = |ui64| Value::from_raw(value_type(info.valueInfoType), zet_value_t { ui64 });
        let choice = |raw: &zet_metric_programmable_param_value_info_exp_t| {
            // SAFETY: it began as zeros, and this member covers the bits of every other.
            let bits = unsafe { raw.valueInfo.ui64Range };
            let max = if ranges.contains(&info.valueInfoType) {
                bits.ui64Max
            } else {
                bits.ui64Min
            };
            Choice {
                min: value(bits.ui64Min),
                max: value(max),
                description: text(&raw.description),
            }
        };
        Ok(choices.iter().map(choice).collect())
    }

    /// Makes its metrics for these values of the parameters. A driver before 1.11 is asked in the
    /// older way.
    pub fn metrics(&self, values: &[Value], name: &str, description: &str) -> Result<Vec<Metric>> {
        let name = c_string(name, ZET_MAX_METRIC_NAME)?;
        let about = c_string(description, ZET_MAX_METRIC_DESCRIPTION)?;
        let mut values: Vec<_> = values
            .iter()
            .map(|value| zet_metric_programmable_param_value_exp_t {
                value: value.to_raw(),
            })
            .collect();
        let api = self.api();
        let len = values.len() as u32;
        let values = values.as_mut_ptr();
        let raw = self.raw();
        let name = name.as_ptr();
        let about = about.as_ptr();
        let metrics = list(Default::default(), |count, to| {
            match call!(
                api,
                zetMetricCreateFromProgrammableExp2(raw, len, values, name, about, count, to)
            ) {
                Err(error)
                    if error.is_unsupported()
                        || error.status() == Some(ZE_RESULT_ERROR_UNSUPPORTED_VERSION) =>
                {
                    call!(
                        api,
                        zetMetricCreateFromProgrammableExp(
                            raw, values, len, name, about, count, to
                        )
                    )
                }
                other => other,
            }
        })?;
        let own = |raw| Metric {
            handle: Handle::owned(api, raw, (), |api, raw| {
                call!(api, zetMetricDestroyExp(raw))
            }),
        };
        Ok(metrics.into_iter().map(own).collect())
    }
}

impl GroupBuilder {
    /// Adds a metric that was made from a template. [`Error::Rejected`] has the driver's reason, if
    /// it gives one.
    pub fn add(&mut self, metric: &Metric) -> Result<()> {
        let add = |size, to| {
            call!(
                self.api(),
                zetMetricGroupAddMetricExp(self.raw(), metric.raw(), size, to)
            )
        };
        let mut size = 0;
        match add(&raw mut size, null_mut()) {
            Ok(()) => {
                self.metrics.push(metric.clone());
                Ok(())
            }
            Err(error) if size == 0 => Err(error),
            Err(_) => {
                let mut reason = vec![0; size + 1];
                let _ = add(&raw mut size, reason.as_mut_ptr());
                Err(Error::Rejected(text(&reason)))
            }
        }
    }

    /// Takes a metric out again.
    pub fn remove(&mut self, metric: &Metric) -> Result<()> {
        call!(
            self.api(),
            zetMetricGroupRemoveMetricExp(self.raw(), metric.raw())
        )?;
        self.metrics.retain(|other| other.raw() != metric.raw());
        Ok(())
    }

    /// Ends the changes. The driver may add metrics of its own, such as a timestamp.
    pub fn close(self) -> Result<MetricGroup> {
        call!(self.api(), zetMetricGroupCloseExp(self.raw()))?;
        let api = self.api().clone();
        let raw = self.raw();
        Ok(MetricGroup {
            handle: Handle::borrowed(&api, raw, self),
        })
    }
}
