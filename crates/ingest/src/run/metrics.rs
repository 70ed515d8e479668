//! Turns the records of metrics into a row for each value.

use std::sync::Arc;

use lanescope_format::record::Text;
use lanescope_format::record::code::unpack;
use lanescope_format::record::metrics::{self, KernelCounts, MetricId, MetricSample, Stalls};
use rustc_hash::FxHashMap;

use super::clock::Clock;
use super::definitions::Definitions;
use lanescope_model::{Batch, Counter, DeviceFault, KernelMetric, Metric, Sampled, Stall, text};

const MAX_METRICS: usize = 1 << 16;

#[derive(Default)]
pub struct Metrics {
    by_id: FxHashMap<MetricId, Arc<Metric>>,
    dispatches: u64,
    /// Counts the values whose metric was not defined, or that could not be read.
    pub unreadable: u64,
}

impl Metrics {
    pub fn define(
        &mut self,
        id: MetricId,
        metrics::Metric {
            name,
            unit,
            summing,
            role,
        }: metrics::Metric,
    ) {
        if self.by_id.len() < MAX_METRICS {
            let name = text::from_bytes(name.0);
            let unit = text::unless_empty(unit.0);
            self.by_id.insert(
                id,
                Arc::new(Metric {
                    name,
                    unit,
                    summing,
                    role,
                }),
            );
        }
    }

    fn values(&mut self, packed: Text) -> Vec<(Arc<Metric>, f64)> {
        let values = unpack::<(MetricId, f64)>(packed);
        let count = values.as_ref().map_or(1, Vec::len);
        let known = values
            .into_iter()
            .flatten()
            .filter_map(|(id, value)| Some((self.by_id.get(&id)?.clone(), value)));
        let known: Vec<_> = known.collect();
        self.unreadable += (count - known.len()) as u64;
        known
    }

    pub fn sample(
        &mut self,
        sample: MetricSample,
        device: Arc<str>,
        clock: &Clock,
        batch: &mut Batch,
    ) {
        let time_ns = clock.shift(sample.start);
        let duration_ns = (clock.shift(sample.end) - time_ns).max(0);
        batch.counters.extend(
            self.values(sample.values)
                .into_iter()
                .map(|(metric, value)| Counter {
                    device: Some(device.clone()),
                    name: metric.name.clone(),
                    time_ns,
                    value,
                    unit: metric.unit.clone(),
                    sampled: Some(Sampled {
                        metric,
                        duration_ns,
                    }),
                }),
        );
    }

    pub fn counts(
        &mut self,
        counts: KernelCounts,
        device: Arc<str>,
        definitions: &Definitions,
        batch: &mut Batch,
    ) {
        self.dispatches += 1;
        let dispatch = self.dispatches;
        let kernel = definitions.site(counts.kernel);
        batch
            .kernel_metrics
            .extend(
                self.values(counts.values)
                    .into_iter()
                    .map(|(metric, value)| KernelMetric {
                        device: device.clone(),
                        dispatch,
                        kernel,
                        correlation: counts.correlation.map(|correlation| correlation.0),
                        metric,
                        value,
                    }),
            );
    }

    pub fn stalls(
        &mut self,
        stalls: Stalls,
        device: Arc<str>,
        definitions: &Definitions,
        batch: &mut Batch,
    ) {
        let values = self
            .values(stalls.values)
            .into_iter()
            .filter(|(_, count)| *count > 0.0);
        batch.stalls.extend(values.map(|(reason, count)| Stall {
            device: device.clone(),
            kernel: stalls.kernel.map(|kernel| definitions.site(kernel)),
            address: stalls.address,
            location: definitions.location(stalls.line),
            reason,
            count: count as u64,
        }));
    }
}

pub fn fault(
    fault: metrics::DeviceFault,
    device: Arc<str>,
    clock: &Clock,
    definitions: &Definitions,
) -> DeviceFault {
    DeviceFault {
        device,
        time_ns: clock.shift(fault.time),
        reason: text::from_bytes(fault.reason.0),
        kernel: fault.kernel.map(|kernel| definitions.site(kernel)),
        location: definitions.location(fault.line),
        address: fault.address,
        instruction: fault.instruction,
        thread: text::unless_empty(fault.thread.0),
        registers: text::unless_empty(fault.registers.0),
    }
}
