//! Collecting metrics: activation, streamers with their markers, and queries.

use std::ptr::null;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::api::{bytes, call, output};
use super::error::gave;
use super::handle::{Handle, raw_handles};
use super::{Api, CommandList, Context, Device, Error, Event, MetricGroup, Reports, Result};
use crate::*;

/// The groups that a device counts. They stay active until this, and all that collects them, has
/// been dropped.
#[derive(Clone)]
pub struct Activation {
    _handle: Arc<Handle<ze_device_handle_t>>,
    pub(super) context: Context,
    pub(super) device: Device,
    pub(super) groups: Arc<[MetricGroup]>,
}

/// Samples a group at a fixed period, into a buffer of the driver's.
pub struct Streamer {
    handle: Arc<Handle<zet_metric_streamer_handle_t>>,
    group: MetricGroup,
    period: Duration,
}

/// What the queries of a pool do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum QueryKind {
    /// They count what the commands between their begin and end do.
    Performance = ZET_METRIC_QUERY_POOL_TYPE_PERFORMANCE,
    /// They make the device skip those commands.
    Execution = ZET_METRIC_QUERY_POOL_TYPE_EXECUTION,
}

/// The memory for a number of queries.
pub struct QueryPool {
    handle: Arc<Handle<zet_metric_query_pool_handle_t>>,
    group: MetricGroup,
    unused: std::ops::Range<u32>,
}

/// Counts what the device does between two points of a command list.
pub struct Query {
    handle: Arc<Handle<zet_metric_query_handle_t>>,
    group: MetricGroup,
}

raw_handles! {
    Streamer: zet_metric_streamer_handle_t,
    QueryPool: zet_metric_query_pool_handle_t,
    Query: zet_metric_query_handle_t,
}

impl Context {
    /// Makes the device count `groups`, which must be of different domains. A device has one
    /// activation at a time, since the driver would take the groups of the first from under its
    /// streamers.
    pub fn activate(&self, device: &Device, groups: &[MetricGroup]) -> Result<Activation> {
        let mut active = self.active.lock().unwrap_or_else(PoisonError::into_inner);
        if active.contains(&device.raw()) {
            return Err(Error::Invalid(
                "the device has active metric groups already",
            ));
        }
        let mut handles: Vec<_> = groups.iter().map(MetricGroup::raw).collect();
        let count = handles.len() as u32;
        let handles = handles.as_mut_ptr();
        call!(
            self.api(),
            zetContextActivateMetricGroups(self.raw(), device.raw(), count, handles)
        )?;
        active.insert(device.raw());
        let context = self.clone();
        let groups = Arc::<[_]>::from(groups);
        let deactivate = move |api: &Api, device| {
            let mut active = context
                .active
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            active.remove(&device);
            call!(
                api,
                zetContextActivateMetricGroups(context.raw(), device, 0, std::ptr::null_mut())
            )
        };
        let _handle = Handle::owned(self.api(), device.raw(), groups.clone(), deactivate);
        Ok(Activation {
            _handle,
            context: self.clone(),
            device: device.clone(),
            groups,
        })
    }
}

impl Activation {
    /// Starts to sample one of the groups. The driver keeps room for at least `batch` reports, and
    /// signals `event` when it has that many.
    pub fn streamer(
        &self,
        group: &MetricGroup,
        period: Duration,
        batch: u32,
        event: Option<&Event>,
    ) -> Result<Streamer> {
        let mut descriptor = zet_metric_streamer_desc_t {
            stype: ZET_STRUCTURE_TYPE_METRIC_STREAMER_DESC,
            pNext: null(),
            notifyEveryNReports: batch,
            samplingPeriod: period.as_nanos().try_into().unwrap_or(u32::MAX),
        };
        let api = group.api();
        let context = self.context.raw();
        let device = self.device.raw();
        let signal = Event::raw_or_null(event);
        let raw = output(Default::default(), |raw| {
            call!(
                api,
                zetMetricStreamerOpen(context, device, group.raw(), &mut descriptor, signal, raw)
            )
        })?;
        let parents = (self.clone(), group.clone(), event.cloned());
        let handle = Handle::owned(api, raw, parents, |api, raw| {
            call!(api, zetMetricStreamerClose(raw))
        });
        Ok(Streamer {
            handle,
            group: group.clone(),
            period: Duration::from_nanos(descriptor.samplingPeriod.into()),
        })
    }

    /// Makes room for `count` queries of one of the groups, for the command lists of `context`.
    pub fn query_pool(
        &self,
        context: &Context,
        group: &MetricGroup,
        kind: QueryKind,
        count: u32,
    ) -> Result<QueryPool> {
        let stype = ZET_STRUCTURE_TYPE_METRIC_QUERY_POOL_DESC;
        let descriptor = zet_metric_query_pool_desc_t {
            stype,
            pNext: null(),
            type_: kind as u32,
            count,
        };
        let api = group.api();
        let device = self.device.raw();
        let raw = output(Default::default(), |raw| {
            call!(
                api,
                zetMetricQueryPoolCreate(context.raw(), device, group.raw(), &descriptor, raw)
            )
        })?;
        let parents = (self.clone(), group.clone(), context.clone());
        let handle = Handle::owned(api, raw, parents, |api, raw| {
            call!(api, zetMetricQueryPoolDestroy(raw))
        });
        Ok(QueryPool {
            handle,
            group: group.clone(),
            unused: 0..count,
        })
    }
}

impl Streamer {
    /// The period that the driver chose, which may differ from the one asked for.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// Takes the oldest reports out of the driver's buffer, at most `max_reports` of them.
    pub fn read(&mut self, max_reports: u32) -> Result<Reports> {
        let mut has_dropped = false;
        let bytes = bytes(|size, to| {
            let result = call!(
                self.api(),
                zetMetricStreamerReadData(self.raw(), max_reports, size, to)
            );
            gave(ZE_RESULT_WARNING_DROPPED_DATA, result).map(|dropped| has_dropped |= dropped)
        })?;
        Ok(Reports {
            group: self.group.clone(),
            bytes,
            has_dropped,
        })
    }
}

impl QueryPool {
    /// Makes the query of the next slot. A query can be used again after [`Query::reset`].
    pub fn query(&mut self) -> Result<Query> {
        let index = self
            .unused
            .next()
            .ok_or(Error::Invalid("the pool has no slot left for a query"))?;
        let api = self.api();
        let raw = output(Default::default(), |raw| {
            call!(api, zetMetricQueryCreate(self.raw(), index, raw))
        })?;
        let handle = Handle::owned(api, raw, self.handle.clone(), |api, raw| {
            call!(api, zetMetricQueryDestroy(raw))
        });
        Ok(Query {
            handle,
            group: self.group.clone(),
        })
    }
}

impl Query {
    /// Returns what it counted. Wait for the event of [`CommandList::end_query`] first.
    pub fn read(&self) -> Result<Reports> {
        let bytes =
            bytes(|size, to| call!(self.api(), zetMetricQueryGetData(self.raw(), size, to)))?;
        Ok(Reports {
            group: self.group.clone(),
            bytes,
            has_dropped: false,
        })
    }

    /// Forgets what it counted.
    pub fn reset(&mut self) -> Result<()> {
        call!(self.api(), zetMetricQueryReset(self.raw()))
    }
}

impl CommandList {
    /// Puts `value` among the streamer's reports, when the device gets here.
    pub fn mark_stream(&self, streamer: &Streamer, value: u32) -> Result<()> {
        call!(
            self.api(),
            zetCommandListAppendMetricStreamerMarker(self.raw(), streamer.raw(), value)
        )
    }

    /// Puts `value` among the data of the source that `group` belongs to, which must be a group of
    /// markers.
    pub fn mark(&self, group: &MetricGroup, value: u32) -> Result<()> {
        call!(
            self.api(),
            zetCommandListAppendMarkerExp(self.raw(), group.raw(), value)
        )
    }

    /// Starts to count.
    pub fn begin_query(&self, query: &Query) -> Result<()> {
        call!(
            self.api(),
            zetCommandListAppendMetricQueryBegin(self.raw(), query.raw())
        )
    }

    /// Stops counting, and signals `event` once the data can be read.
    pub fn end_query(&self, query: &Query, event: Option<&Event>) -> Result<()> {
        // The specification allows no events to wait for here.
        let signal = Event::raw_or_null(event);
        let waits = std::ptr::null_mut();
        call!(
            self.api(),
            zetCommandListAppendMetricQueryEnd(self.raw(), query.raw(), signal, 0, waits)
        )
    }

    /// Flushes the device's caches.
    pub fn metric_memory_barrier(&self) -> Result<()> {
        call!(
            self.api(),
            zetCommandListAppendMetricMemoryBarrier(self.raw())
        )
    }
}
