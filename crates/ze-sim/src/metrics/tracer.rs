//! Metric tracers, which collect events, and their decoders.

use std::sync::Arc;

use lanescope_level_zero::*;

use super::calculate::give_sets;
use super::catalog::TRACER_BASED;
use super::report::{Formula, REPORT_BYTES, Report};
use super::stream::{self, Stream};
use super::{Group, Metric, turns};
use crate::device::Device;
use crate::{Result, array, at, enumerate, implement, lock, objects, out, require};

struct Tracer {
    device: Arc<Device>,
    groups: Vec<Arc<Group>>,
}

struct Decoder {
    device: Arc<Device>,
    /// The decoder's own metrics, whose handles differ from those of the groups' metrics.
    metrics: Vec<Arc<Metric>>,
}

impl Decoder {
    /// Returns the event that each of these metrics stands for.
    fn events_of(&self, handles: &[zet_metric_handle_t]) -> Result<Vec<u64>> {
        let event_of = |handle: &zet_metric_handle_t| match self
            .metrics
            .iter()
            .find(|metric| Arc::as_ptr(metric).addr() == handle.0)?
            .formula
        {
            Formula::Event(event) => Some(event),
            _ => None,
        };
        handles
            .iter()
            .map(event_of)
            .collect::<Option<_>>()
            .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)
    }

    fn decode(&self, report: &Report, events: &[u64]) -> Option<zet_metric_entry_exp_t> {
        let tile = if self.device.tiles.is_empty() {
            self.device.tile
        } else {
            Some(report.set as u32)
        };
        Some(zet_metric_entry_exp_t {
            value: zet_value_t {
                ui64: report.counts[1],
            },
            timeStamp: report.ticks,
            metricIndex: events.iter().position(|event| *event == report.counts[0])? as u32,
            onSubdevice: tile.is_some().into(),
            subdeviceId: tile.unwrap_or(0),
        })
    }
}

fn with_stream<T>(
    tracer: zet_metric_tracer_exp_handle_t,
    task: impl FnOnce(&mut Stream) -> T,
) -> Result<T> {
    objects::get::<Tracer>(tracer.0).and_then(|_| stream::with(tracer.0, task))
}

implement! {
    zetMetricTracerCreateExp(context, device, count, groups, descriptor, event, handle) {
        let context = objects::get(context.0)?;
        let device = objects::get(device.0)?;
        let descriptor = out(descriptor)?;
        let handle = out(handle)?;
        let groups = array(groups, count as usize)?.iter().map(|group| Group::get_for(*group, &device, TRACER_BASED));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        require(turns(&groups).iter().all(|turn| *turn == 0), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        let mut every = descriptor.notifyEveryNBytes / REPORT_BYTES as u32;
        let stream = Stream::new(&context, groups.clone(), None, (event, &mut every))?;
        descriptor.notifyEveryNBytes = every * REPORT_BYTES as u32;
        handle.0 = stream.open(|| objects::add(Arc::new(Tracer { device, groups })))?;
        Ok(())
    }
    zetMetricTracerDestroyExp(tracer) {
        objects::get::<Tracer>(tracer.0)?;
        stream::close(tracer.0);
        objects::remove::<Tracer>(tracer.0)
    }
    zetMetricTracerEnableExp(tracer, _) { with_stream(tracer, |stream| stream.is_enabled = true) }
    zetMetricTracerDisableExp(tracer, _) { with_stream(tracer, |stream| stream.is_enabled = false) }
    zetMetricTracerReadDataExp(tracer, size, room) {
        with_stream(tracer, |stream| {
            let is_drained = !stream.is_enabled && stream.is_empty();
            stream.read(usize::MAX, size, room).and(require(!is_drained, ZE_RESULT_NOT_READY))
        })?
    }

    zetMetricDecoderCreateExp(tracer, decoder) {
        let tracer = objects::get::<Tracer>(tracer.0)?;
        let decoder = out(decoder)?;
        let originals = tracer.groups.iter().flat_map(|group| lock(&group.metrics).clone());
        let metrics = originals.map(|metric| Metric::clone(&metric).register()).collect();
        decoder.0 = objects::add(Arc::new(Decoder { device: tracer.device.clone(), metrics }));
        Ok(())
    }
    zetMetricDecoderDestroyExp(decoder) {
        for metric in &objects::get::<Decoder>(decoder.0)?.metrics {
            objects::remove::<Metric>(Arc::as_ptr(metric).addr())?;
        }
        objects::remove::<Decoder>(decoder.0)
    }
    zetMetricDecoderGetDecodableMetricsExp(decoder, count, metrics) {
        let all = &objects::get::<Decoder>(decoder.0)?.metrics;
        enumerate(count, metrics, all.len(), |index, metric| metric.0 = Arc::as_ptr(&all[index]).addr())
    }
    zetMetricTracerDecodeExp(decoder, size, raw, count, metrics, set_count, sizes, total, entries) {
        let decoder = objects::get::<Decoder>(decoder.0)?;
        let size = out(size)?;
        let events = decoder.events_of(array(metrics, count as usize)?)?;
        let mut sets = vec![Vec::new(); decoder.device.units().len()];
        let reports = Report::parse_all(array(raw, *size)?, sets.len())?;
        let Ok(&room) = at(total) else { return out(set_count).map(|count| *count = sets.len() as u32) };
        let room = if room == 0 || entries.is_null() { usize::MAX } else { room as usize };
        let decoded = reports.iter().enumerate().filter_map(|(at, report)| Some((at, decoder.decode(report, &events)?)));
        for (taken, (index, entry)) in decoded.enumerate() {
            if taken == room {
                *size = index * REPORT_BYTES;
                break;
            }
            sets[reports[index].set].push(entry);
        }
        give_sets(&sets, (set_count, sizes), (total, entries))
    }
}
