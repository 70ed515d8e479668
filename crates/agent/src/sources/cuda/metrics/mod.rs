//! Hardware metrics. A device's sampling starts with its first context, and its exact counts with
//! the first kernel that is wanted. Whatever fails here is reported, and leaves the rest of the
//! recording as it is.

pub mod counted_ops;
pub mod dispatches;
pub mod sampling;

use std::sync::OnceLock;

use lanescope_format::loss::LossCode;
use lanescope_format::record::metrics::MetricId;
use lanescope_nvidia::catalogue::{Chip, Method};
use lanescope_nvidia::profiler::Profiler;
use lanescope_nvidia::{Metric, Problem, plan};

use super::cupti::{CONTEXT_CREATED, CONTEXT_ENDING, Handle, RESOURCE_DOMAIN};
use super::{CONNECTION, Connection};
use crate::core::recorder;
use crate::sources::shared::metrics;

/// Asks CUPTI for the callbacks that the requested metrics need.
pub fn enable(connection: &Connection) {
    let Some(request) = metrics::request() else {
        return;
    };
    for event in [CONTEXT_CREATED, CONTEXT_ENDING] {
        connection.listen(RESOURCE_DOMAIN, event);
    }
    if !request.per_kernel.is_empty() {
        dispatches::enable(connection);
    }
}

/// Handles the creation or the end of a context.
pub fn on_context(event: u32, context: Handle) -> Option<()> {
    let request = metrics::request()?;
    if event == CONTEXT_ENDING {
        dispatches::forget(context);
    } else if !request.sampled.is_empty() || !request.per_kernel.is_empty() {
        metrics::note_device();
        sampling::watch(device_of(context)?, request);
    }
    Some(())
}

fn device_of(context: Handle) -> Option<u32> {
    let device = CONNECTION.get()?.cupti.device_of(context);
    if device.is_none() {
        recorder::report_once!(
            LossCode::MetricsMissing,
            "a CUDA context got no metrics: CUPTI cannot tell its device",
            "use a CUPTI as new as the driver; LANESCOPE_CUPTI chooses one",
        );
    }
    device
}

fn chip(device: u32) -> Result<Chip<'static>, Problem> {
    static PROFILER: OnceLock<Result<Profiler, Problem>> = OnceLock::new();
    let library = CONNECTION.wait().library;
    // SAFETY: the library is CUPTI, and is never closed.
    let profiler =
        PROFILER.get_or_init(|| unsafe { Profiler::open(&|name| library.address(name)) });
    Chip::of_device(profiler.as_ref().map_err(Problem::clone)?, device)
}

/// Reports each name that cannot be had, and returns the metrics for the rest.
fn choose(
    chip: &Chip,
    device: u32,
    method: Method,
    names: &[&str],
) -> Result<Vec<Metric>, Problem> {
    let choice = plan::choose(chip, method, names)?;
    choice
        .refusals
        .into_iter()
        .for_each(|refusal| report(device, "left out a metric", refusal));
    Ok(choice.metrics)
}

fn report(device: u32, outcome: &str, Problem { cause, fix }: Problem) {
    recorder::report_loss(
        LossCode::MetricsMissing,
        format!("CUDA device {device} {outcome}: {cause}"),
        &fix,
    );
}

fn define(metric: &Metric) -> MetricId {
    metrics::define(metric.definition())
}

/// Pairs values with their metrics. It drops those that are not finite, such as a ratio of two
/// counts that are both zero.
fn with_ids(ids: &[MetricId], values: Vec<f64>) -> Vec<(MetricId, f64)> {
    ids.iter()
        .copied()
        .zip(values)
        .filter(|(_, value)| value.is_finite())
        .collect()
}
