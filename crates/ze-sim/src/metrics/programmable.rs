//! Metrics that users make from programmables, and the groups that they make of those.

use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use super::catalog::{EVENT_BASED, TIME_BASED};
use super::report::{Formula, Source, counter};
use super::{Group, Metric, enabled_device, has_metrics};
use crate::device::{Device, name};
use crate::{Result, array, enumerate, give_bytes, implement, lock, objects, out, require, text};

/// The hardware has this many counters for a group.
const MAX_METRICS: usize = 4;

enum Values {
    /// One of these, numbered from 0, which is the default.
    Choices(&'static [&'static str]),
    /// A number from 1, which is the default, up to this.
    UpTo(u64),
}

struct Parameter {
    name: &'static str,
    kind: zet_metric_programmable_param_type_exp_t,
    values: Values,
}

struct Template {
    name: &'static str,
    description: &'static str,
    parameters: &'static [Parameter],
    /// Gives the unit and the formula, from a value for each parameter.
    program: fn(&[u64]) -> (&'static str, Formula),
}

const TEMPLATES: &[Template] = &[
    Template {
        name: "MemoryBytes",
        description: "Traffic to or from memory",
        parameters: &[
            Parameter {
                name: "Direction",
                kind: ZET_METRIC_PROGRAMMABLE_PARAM_TYPE_EXP_GENERIC,
                values: Values::Choices(&["read", "written"]),
            },
            Parameter {
                name: "Rate",
                kind: ZET_METRIC_PROGRAMMABLE_PARAM_TYPE_EXP_NORMALIZATION_RATE,
                values: Values::Choices(&["in all", "per nanosecond"]),
            },
        ],
        program: |values| {
            let index = if values[0] == 0 {
                counter::READ
            } else {
                counter::WRITTEN
            };
            if values[1] == 0 {
                ("bytes", Formula::Count(index))
            } else {
                ("GBpS", Formula::PerNanosecond(index))
            }
        },
    },
    Template {
        name: "WorkGroups",
        description: "Work groups run, over a number of instances",
        parameters: &[Parameter {
            name: "Instances",
            kind: ZET_METRIC_PROGRAMMABLE_PARAM_TYPE_EXP_NORMALIZATION_AVERAGE,
            values: Values::UpTo(1024),
        }],
        program: |values| ("events", Formula::Part(counter::GROUPS, values[0])),
    },
];

struct Programmable {
    device: usize,
    template: &'static Template,
}

impl Values {
    fn default(&self) -> u64 {
        matches!(self, Self::UpTo(_)).into()
    }

    fn count(&self) -> usize {
        if let Self::Choices(choices) = self {
            choices.len()
        } else {
            1
        }
    }

    fn accept(&self, given: &zet_metric_programmable_param_value_exp_t) -> Result<u64> {
        // SAFETY: the caller has set the member that the parameter's type names.
        let (value, allowed) = unsafe {
            match self {
                Self::Choices(choices) => (given.value.ui32.into(), 0..choices.len() as u64),
                Self::UpTo(most) => (given.value.ui64, 1..most + 1),
            }
        };
        require(allowed.contains(&value), ZE_RESULT_ERROR_INVALID_ARGUMENT).map(|()| value)
    }
}

fn template(programmable: zet_metric_programmable_exp_handle_t) -> Result<&'static Template> {
    objects::get::<Programmable>(programmable.0).map(|programmable| programmable.template)
}

/// Reads a C string that must fit `room` with its final zero.
fn short_text(pointer: *const c_char, room: usize) -> Result<String> {
    let text = text(pointer)?;
    require(text.count_bytes() < room, ZE_RESULT_ERROR_INVALID_ARGUMENT)
        .map(|()| text.to_string_lossy().into())
}

fn make_metric(
    programmable: zet_metric_programmable_exp_handle_t,
    given: &[zet_metric_programmable_param_value_exp_t],
    [name, description]: [*const c_char; 2],
    (count, handles): (*mut u32, *mut zet_metric_handle_t),
) -> Result {
    let Programmable { device, template } = *objects::get::<Programmable>(programmable.0)?;
    require(
        given.len() <= template.parameters.len(),
        ZE_RESULT_ERROR_INVALID_ARGUMENT,
    )?;
    let value = |(index, Parameter { values, .. }): (usize, &Parameter)| {
        given
            .get(index)
            .map_or(Ok(values.default()), |given| values.accept(given))
    };
    let values = template
        .parameters
        .iter()
        .enumerate()
        .map(value)
        .collect::<Result<Vec<_>>>()?;
    let (unit, formula) = (template.program)(&values);
    let name = short_text(name, ZET_MAX_METRIC_NAME)?;
    let description = short_text(description, ZET_MAX_METRIC_DESCRIPTION)?;
    let metric = Metric {
        name,
        description,
        unit,
        kind: ZET_METRIC_TYPE_EVENT,
        formula,
        made_for: Some(device),
    };
    enumerate(count, handles, 1, |_, handle| {
        handle.0 = objects::add(Arc::new(metric.clone()))
    })
}

/// Makes a user's group, which starts closed if it has metrics.
fn make_group(
    device: &Arc<Device>,
    name: String,
    description: &str,
    sampling: u32,
    metrics: &[Arc<Metric>],
) -> usize {
    objects::add(Arc::new(Group {
        device: device.clone(),
        name,
        description: description.into(),
        source: Source::Counters,
        sampling,
        is_user_made: true,
        is_closed: AtomicBool::new(!metrics.is_empty()),
        metrics: Mutex::new(metrics.to_vec()),
    }))
}

fn changeable(group: zet_metric_group_handle_t) -> Result<Arc<Group>> {
    let group = Group::get(group)?;
    require(group.is_user_made, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
    require(!group.is_active(), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE).map(|()| group)
}

fn place_in(metrics: &[Arc<Metric>], metric: &Arc<Metric>) -> Option<usize> {
    metrics
        .iter()
        .position(|member| Arc::ptr_eq(member, metric))
}

/// Adds a metric to a group, or returns the reason for refusing it.
fn add_metric(
    group: &Group,
    metric: Arc<Metric>,
) -> std::result::Result<(), &'static std::ffi::CStr> {
    let mut metrics = lock(&group.metrics);
    match metric.made_for {
        None => return Err(c"the metric belongs to a predefined group"),
        Some(device) if device != group.device.number => {
            return Err(c"the metric was made for another device");
        }
        _ if place_in(&metrics, &metric).is_some() => return Ok(()),
        _ if metrics.len() == MAX_METRICS => return Err(c"the group has no counter left"),
        _ => metrics.push(metric),
    }
    group.is_closed.store(false, Relaxed);
    Ok(())
}

implement! {
    zetMetricProgrammableGetExp(device, count, programmables) {
        let device = enabled_device(device)?;
        let make = |template| objects::add(Arc::new(Programmable { device: device.number, template }));
        let all =
            device.metrics.programmables.get_or_init(|| TEMPLATES.iter().filter(|_| has_metrics()).map(make).collect());
        enumerate(count, programmables, all.len(), |index, programmable| programmable.0 = all[index])
    }
    zetMetricProgrammableGetPropertiesExp(programmable, properties) {
        let template = template(programmable)?;
        let properties = out(properties)?;
        properties.name = name(template.name);
        properties.description = name(template.description);
        properties.component = name("GPU");
        properties.tierNumber = 1;
        properties.domain = Source::Counters as u32;
        properties.sourceId = Source::Counters as u32;
        properties.parameterCount = template.parameters.len() as u32;
        properties.samplingType = TIME_BASED | EVENT_BASED;
        Ok(())
    }
    zetMetricProgrammableGetParamInfoExp(programmable, count, infos) {
        let parameters = template(programmable)?.parameters;
        enumerate(count, infos, parameters.len(), |index, info| {
            let Parameter { name: title, kind, values } = &parameters[index];
            info.type_ = *kind;
            info.name = name(title);
            info.valueInfoCount = values.count() as u32;
            info.defaultValue.ui64 = values.default();
            info.valueInfoType = match values {
                Values::Choices(_) => ZET_VALUE_INFO_TYPE_EXP_UINT32,
                Values::UpTo(_) => ZET_VALUE_INFO_TYPE_EXP_UINT64_RANGE,
            };
        })
    }
    zetMetricProgrammableGetParamValueInfoExp(programmable, ordinal, count, infos) {
        let parameter = template(programmable)?.parameters.get(ordinal as usize);
        let values = &parameter.ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?.values;
        enumerate(count, infos, values.count(), |index, info| match values {
            Values::Choices(choices) => (info.valueInfo.ui32, info.description) = (index as u32, name(choices[index])),
            Values::UpTo(most) => {
                info.valueInfo.ui64Range = zet_value_uint64_range_exp_t { ui64Min: 1, ui64Max: *most };
                info.description = name("any in the range");
            }
        })
    }

    zetMetricCreateFromProgrammableExp(programmable, values, given, name, description, count, metrics) {
        make_metric(programmable, array(values, given as usize)?, [name, description], (count, metrics))
    }
    zetMetricCreateFromProgrammableExp2(programmable, given, values, name, description, count, metrics) {
        make_metric(programmable, array(values, given as usize)?, [name, description], (count, metrics))
    }
    zetMetricDestroyExp(metric) {
        require(objects::get::<Metric>(metric.0)?.made_for.is_some(), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        objects::remove_unless::<Metric>(metric.0, |metric| {
            objects::all::<Group>().iter().any(|group| place_in(&lock(&group.metrics), metric).is_some())
        })
    }

    zetDeviceCreateMetricGroupsFromMetricsExp(device, given, metrics, prefix, description, count, groups) {
        let device = enabled_device(device)?;
        let count = out(count)?;
        let prefix = short_text(prefix, ZET_MAX_METRIC_GROUP_NAME_PREFIX_EXP)?;
        let description = short_text(description, ZET_MAX_METRIC_GROUP_DESCRIPTION)?;
        let metrics = array(metrics, given as usize)?.iter().map(|metric| objects::get::<Metric>(metric.0));
        let metrics = metrics.collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = metrics.chunks(MAX_METRICS).collect();
        let are_ours = metrics.iter().all(|metric| metric.made_for == Some(device.number));
        require(are_ours && (*count == 0 || *count as usize >= parts.len()), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        enumerate(count, groups, parts.len(), |index, group| {
            let name = format!("{prefix}{index}");
            group.0 = make_group(&device, name, &description, TIME_BASED | EVENT_BASED, parts[index]);
        })
    }
    zetMetricGroupCreateExp(device, name, description, sampling, group) {
        let device = enabled_device(device)?;
        let group = out(group)?;
        require((1..=TIME_BASED | EVENT_BASED).contains(&sampling), ZE_RESULT_ERROR_INVALID_ENUMERATION)?;
        let name = short_text(name, ZET_MAX_METRIC_GROUP_NAME)?;
        let description = short_text(description, ZET_MAX_METRIC_GROUP_DESCRIPTION)?;
        group.0 = make_group(&device, name, &description, sampling, &[]);
        Ok(())
    }
    zetMetricGroupAddMetricExp(group, metric, size, room) {
        let group = changeable(group)?;
        let metric = objects::get(metric.0)?;
        let refusal = add_metric(&group, metric).err();
        if !size.is_null() {
            give_bytes(size, room.cast(), refusal.map_or(&[], |reason| reason.to_bytes_with_nul()))?;
        }
        require(refusal.is_none(), ZE_RESULT_ERROR_INVALID_ARGUMENT)
    }
    zetMetricGroupRemoveMetricExp(group, metric) {
        let group = changeable(group)?;
        let metric = objects::get(metric.0)?;
        let mut metrics = lock(&group.metrics);
        let place = place_in(&metrics, &metric).ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        metrics.remove(place);
        group.is_closed.store(false, Relaxed);
        Ok(())
    }
    zetMetricGroupCloseExp(group) { changeable(group).map(|group| group.is_closed.store(true, Relaxed)) }
    zetMetricGroupDestroyExp(group) { changeable(group).and_then(|_| objects::remove::<Group>(group.0)) }
}
