//! Metric tracers, which record events as they happen on the device, and the decoders of their
//! data.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::api::{bytes, call, list, output, split};
use super::error::gave;
use super::handle::{Handle, raw_handles};
use super::{Activation, Error, Event, Metric, MetricGroup, Result, Value};
use crate::*;

/// Records the events of some groups. It starts disabled.
pub struct MetricTracer {
    handle: Arc<Handle<zet_metric_tracer_exp_handle_t>>,
}

/// Turns a tracer's data into entries.
pub struct Decoder {
    handle: Arc<Handle<zet_metric_decoder_exp_handle_t>>,
    tracer: zet_metric_tracer_exp_handle_t,
}

raw_handles!(MetricTracer: zet_metric_tracer_exp_handle_t, Decoder: zet_metric_decoder_exp_handle_t);

/// What a tracer gave, and has not been decoded yet.
pub struct TraceData {
    tracer: Arc<Handle<zet_metric_tracer_exp_handle_t>>,
    bytes: Vec<u8>,
    /// Whether a buffer overflowed, so that events are missing.
    pub has_dropped: bool,
}

/// One event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    /// The index of its metric among those that [`Decoder::decode`] was given.
    pub metric: usize,
    /// The metric's value.
    pub value: Value,
    /// The time, on the device's clock.
    pub timestamp: u64,
    /// Where it happened, on a device that has several.
    pub sub_device: Option<u32>,
}

/// Entries, in a set for each sub-device.
pub type Decoded = Vec<Vec<Entry>>;

impl Activation {
    /// Makes a tracer for some of the groups, which signals `event` whenever it has `batch_bytes`.
    pub fn tracer(
        &self,
        groups: &[MetricGroup],
        batch_bytes: u32,
        event: Option<&Event>,
    ) -> Result<MetricTracer> {
        if !groups
            .iter()
            .all(|group| self.groups.iter().any(|active| active.raw() == group.raw()))
        {
            return Err(Error::Invalid("a tracer's groups must be active"));
        }
        let stype = ZET_STRUCTURE_TYPE_METRIC_TRACER_EXP_DESC;
        let how = &mut zet_metric_tracer_exp_desc_t {
            stype,
            pNext: null(),
            notifyEveryNBytes: batch_bytes,
        };
        let mut handles: Vec<_> = groups.iter().map(MetricGroup::raw).collect();
        let count = handles.len() as u32;
        let handles = handles.as_mut_ptr();
        let signal = Event::raw_or_null(event);
        let api = self.context.api();
        let context = self.context.raw();
        let device = self.device.raw();
        let raw = output(Default::default(), |raw| {
            call!(
                api,
                zetMetricTracerCreateExp(context, device, count, handles, how, signal, raw)
            )
        })?;
        let handle = Handle::owned(api, raw, (self.clone(), event.cloned()), |api, raw| {
            let _ = call!(api, zetMetricTracerDisableExp(raw, true.into()));
            call!(api, zetMetricTracerDestroyExp(raw))
        });
        Ok(MetricTracer { handle })
    }
}

impl MetricTracer {
    /// Starts it. Unless `wait`, it may not have started by the time that this returns.
    pub fn enable(&mut self, wait: bool) -> Result<()> {
        call!(
            self.api(),
            zetMetricTracerEnableExp(self.raw(), wait.into())
        )
    }

    /// Stops it. What it has recorded can still be read.
    pub fn disable(&mut self, wait: bool) -> Result<()> {
        call!(
            self.api(),
            zetMetricTracerDisableExp(self.raw(), wait.into())
        )
    }

    /// Takes all that it has. `None` if it is disabled and has been emptied.
    pub fn read(&mut self) -> Result<Option<TraceData>> {
        let mut has_dropped = false;
        let read = bytes(|size, to| {
            let result = call!(self.api(), zetMetricTracerReadDataExp(self.raw(), size, to));
            gave(ZE_RESULT_WARNING_DROPPED_DATA, result).map(|dropped| has_dropped |= dropped)
        });
        match read {
            Err(error) if error.status() == Some(ZE_RESULT_NOT_READY) => Ok(None),
            read => Ok(Some(TraceData {
                tracer: self.handle.clone(),
                bytes: read?,
                has_dropped,
            })),
        }
    }

    /// Makes a decoder for its data.
    pub fn decoder(&self) -> Result<Decoder> {
        let api = self.api();
        let raw = output(Default::default(), |raw| {
            call!(api, zetMetricDecoderCreateExp(self.raw(), raw))
        })?;
        let destroy = |api: &super::Api, raw| call!(api, zetMetricDecoderDestroyExp(raw));
        Ok(Decoder {
            handle: Handle::owned(api, raw, self.handle.clone(), destroy),
            tracer: self.raw(),
        })
    }
}

impl TraceData {
    /// Returns the bytes that have yet to be decoded.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Decoder {
    /// The metrics that it can decode, which may be more than those of the tracer's groups.
    pub fn metrics(&self) -> Result<Vec<Metric>> {
        let api = self.api();
        let all = list(Default::default(), |count, to| {
            call!(
                api,
                zetMetricDecoderGetDecodableMetricsExp(self.raw(), count, to)
            )
        })?;
        Ok(all
            .into_iter()
            .map(|raw| Metric {
                handle: Handle::borrowed(api, raw, self.handle.clone()),
            })
            .collect())
    }

    /// Decodes at most `limit` entries of `metrics`, and takes the bytes that it used out of
    /// `data`.
    pub fn decode(
        &mut self,
        data: &mut TraceData,
        metrics: &[Metric],
        limit: u32,
    ) -> Result<Decoded> {
        if data.tracer.raw != self.tracer {
            return Err(Error::Invalid("the data comes from another tracer"));
        }
        if data.bytes.is_empty() || limit == 0 {
            return Ok(Vec::new());
        }
        let types: Vec<_> = metrics
            .iter()
            .map(|metric| Ok(metric.properties()?.value_type))
            .collect::<Result<_>>()?;
        let mut handles: Vec<_> = metrics.iter().map(Metric::raw).collect();
        let count = handles.len() as u32;
        let handles = handles.as_mut_ptr();
        let len = data.bytes.len();
        let bytes = data.bytes.as_mut_ptr();
        let decode = |sets: &mut u32, lengths, total: &mut u32, entries| {
            output(len, |used| {
                call!(
                    self.api(),
                    zetMetricTracerDecodeExp(
                        self.raw(),
                        used,
                        bytes,
                        count,
                        handles,
                        sets,
                        lengths,
                        total,
                        entries
                    )
                )
            })
        };
        let mut sets = 0;
        let mut total = 0;
        decode(&mut sets, null_mut(), &mut total, null_mut())?;
        total = total.min(limit);
        let mut lengths = vec![0; sets as usize];
        let mut entries = vec![zet_metric_entry_exp_t::default(); total as usize];
        let used = match sets.min(total) {
            0 => len,
            _ => decode(
                &mut sets,
                lengths.as_mut_ptr(),
                &mut total,
                entries.as_mut_ptr(),
            )?,
        };
        data.bytes.drain(..used.min(len));
        lengths.truncate(sets as usize);
        let entry = |raw: &zet_metric_entry_exp_t| Entry {
            metric: raw.metricIndex as usize,
            value: Value::from_raw(
                *types
                    .get(raw.metricIndex as usize)
                    .unwrap_or(&ZET_VALUE_TYPE_UINT64),
                raw.value,
            ),
            timestamp: raw.timeStamp,
            sub_device: (raw.onSubdevice != 0).then_some(raw.subdeviceId),
        };
        Ok(split(
            entries.iter().take(total as usize).map(entry),
            &lengths,
        ))
    }
}
