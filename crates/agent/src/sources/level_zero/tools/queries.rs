//! The queries that go around kernels, which are made in batches and used again.

use std::sync::{Arc, Mutex, Weak};

use lanescope_format::record::metrics::{MetricId, Summing};
use lanescope_level_zero::zet::{self, Activation, CommandList, Event, Query, QueryKind, Value};
use lanescope_level_zero::*;

use super::Target;
use super::choice::{self, ChosenGroup};
use crate::core::guard::lock;
use crate::sources::level_zero::commands::{Waits, append_barrier};
use crate::sources::level_zero::driver::ze;

const BATCH: u32 = 64;
const MAX_SLOTS: u32 = 1 << 14;

/// What counts kernels on one device.
#[derive(Clone)]
pub struct Counter {
    pub target: Target,
    activation: Activation,
    groups: Arc<[ChosenGroup]>,
}

/// The slots of one device in one context of the program's.
pub struct QuerySupply {
    counter: Counter,
    context: zet::Context,
    api: zet::Api,
    free: Arc<Mutex<Vec<Queries>>>,
    made: u32,
    /// Whether the driver has refused to make more, which has been reported.
    is_refused: bool,
}

/// A query for each group, and the event that the last one signals.
struct Queries(Vec<Query>, Event);

/// Room for the counts of one dispatch. It goes back to its supply when dropped.
pub struct QuerySlot {
    queries: Mutex<Option<Queries>>,
    home: Weak<Mutex<Vec<Queries>>>,
    api: zet::Api,
    pub counter: Counter,
    pub context: ze_context_handle_t,
}

/// What a slot's queries counted.
pub struct Reading {
    pub values: Vec<(MetricId, f64)>,
    /// The beginning and the end on the device's clock, if the groups say.
    pub stretch: Option<(u64, u64)>,
    /// Whether a report says that it should be ignored.
    pub is_invalid: bool,
}

impl Counter {
    pub(super) fn new(
        target: &Target,
        activation: &Activation,
        groups: &Arc<[ChosenGroup]>,
    ) -> Option<Self> {
        (!groups.is_empty()).then(|| Self {
            target: target.clone(),
            activation: activation.clone(),
            groups: groups.clone(),
        })
    }
}

impl QuerySupply {
    pub fn new(counter: Counter, context: ze_context_handle_t) -> Self {
        let api = super::api();
        // SAFETY: the tracker drops every supply and slot of a context before the context is
        // destroyed.
        let context = unsafe { zet::Context::from_raw(&api, context) };
        Self {
            counter,
            context,
            api,
            free: Arc::default(),
            made: 0,
            is_refused: false,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.made >= MAX_SLOTS && lock(&self.free).is_empty()
    }

    pub fn take(&mut self) -> Option<QuerySlot> {
        if lock(&self.free).is_empty()
            && self.made < MAX_SLOTS
            && !self.is_refused
            && let Err(error) = self.grow()
        {
            self.is_refused = true;
            self.counter
                .target
                .report("counts for each kernel were", zet::Obstacle::behind(&error));
        }
        let queries = Mutex::new(Some(lock(&self.free).pop()?));
        let home = Arc::downgrade(&self.free);
        Some(QuerySlot {
            queries,
            home,
            api: self.api.clone(),
            counter: self.counter.clone(),
            context: self.context.raw(),
        })
    }

    fn grow(&mut self) -> zet::Result<()> {
        let Counter {
            activation, groups, ..
        } = &self.counter;
        let pool = |chosen: &ChosenGroup| {
            activation.query_pool(&self.context, &chosen.group, QueryKind::Performance, BATCH)
        };
        let mut pools: Vec<_> = groups.iter().map(pool).collect::<Result<_, _>>()?;
        for event in self.context.events(BATCH)? {
            let queries = pools
                .iter_mut()
                .map(zet::QueryPool::query)
                .collect::<Result<_, _>>()?;
            lock(&self.free).push(Queries(queries, event));
        }
        self.made += BATCH;
        Ok(())
    }
}

impl QuerySlot {
    /// Appends a barrier and then `work`. Returns whether both went through.
    fn append(
        &self,
        list: ze_command_list_handle_t,
        work: impl Fn(&CommandList, &Queries) -> zet::Result<()>,
    ) -> bool {
        // SAFETY: the program is in an append to this list, and the slot is kept until the device
        // is done with it.
        let wrapped = unsafe { CommandList::from_raw(&self.api, list) };
        append_barrier(list) == ZE_RESULT_SUCCESS
            && lock(&self.queries)
                .as_ref()
                .is_some_and(|queries| work(&wrapped, queries).is_ok())
    }

    /// Appends the beginning of the queries, after all that the kernel waits for.
    pub fn begin(&self, list: ze_command_list_handle_t, Waits(count, events): Waits) -> bool {
        (count == 0
            || ze!(zeCommandListAppendWaitOnEvents(list, count, events)) == ZE_RESULT_SUCCESS)
            && self.append(list, |list, Queries(queries, _)| {
                queries.iter().try_for_each(|query| list.begin_query(query))
            })
    }

    pub fn end(&self, list: ze_command_list_handle_t) -> bool {
        let has_ended = self.append(list, |list, Queries(queries, event)| {
            let signal = |index: usize| (index + 1 == queries.len()).then_some(event);
            queries
                .iter()
                .enumerate()
                .try_for_each(|(index, query)| list.end_query(query, signal(index)))
        });
        has_ended && append_barrier(list) == ZE_RESULT_SUCCESS
    }

    /// Leaks the queries, since the device may yet write to them.
    pub fn spoil(&self) {
        std::mem::forget(
            self.queries
                .try_lock()
                .ok()
                .and_then(|mut queries| queries.take()),
        );
    }

    pub fn is_spoiled(&self) -> bool {
        self.queries
            .try_lock()
            .is_ok_and(|queries| queries.is_none())
    }

    /// Reads the counts and makes the slot ready for another run. Returns `None` while the device
    /// has not got past it.
    pub fn read(&self) -> Option<zet::Result<Reading>> {
        let mut guard = self.queries.try_lock().ok()?;
        let Queries(queries, event) = guard.as_mut()?;
        match event.is_signalled() {
            Ok(true) => {}
            other => return other.err().map(Err),
        }
        let mut reading = Reading {
            values: Vec::new(),
            stretch: None,
            is_invalid: false,
        };
        let result =
            queries
                .iter_mut()
                .zip(&*self.counter.groups)
                .try_for_each(|(query, chosen)| {
                    reading.add(chosen, &choice::calculate(&query.read()?)?.sets)?;
                    query.reset()
                });
        Some(event.reset().and(result).map(|()| reading))
    }
}

impl Drop for QuerySlot {
    fn drop(&mut self) {
        if let Some(free) = self.home.upgrade() {
            lock(&free).extend(lock(&self.queries).take());
        }
    }
}

impl Reading {
    /// Makes one report of those of all tiles: counts add up, shares are averaged, and times run
    /// side by side.
    fn add(&mut self, chosen: &ChosenGroup, sets: &[Vec<Value>]) -> zet::Result<()> {
        let reports: Vec<_> = sets
            .iter()
            .filter_map(|set| set.get(..chosen.metrics.len()))
            .collect();
        let first = reports
            .first()
            .ok_or(zet::Error::Invalid("the query has no report"))?;
        let error = chosen.position_named("ReportError");
        if error.is_some_and(|index| reports.iter().any(|report| report[index].as_f64() != 0.0)) {
            self.is_invalid = true;
            return Ok(());
        }
        self.stretch = self.stretch.or(chosen
            .stretch(first)
            .and_then(|(begin, ns)| Some((begin, begin.checked_add(ns?)?))));
        for column in &chosen.columns {
            let metric = &chosen.metrics[column.index];
            let values = reports.iter().map(|report| report[column.index].as_f64());
            let is_time = metric.kind == ZET_METRIC_TYPE_DURATION || metric.unit == "ns";
            let value = match column.summing {
                Summing::Mean => values.sum::<f64>() / reports.len() as f64,
                Summing::Sum if !is_time => values.sum(),
                Summing::Sum | Summing::Never => values.fold(f64::NAN, f64::max),
            };
            self.values
                .extend(value.is_finite().then_some((column.id, value)));
        }
        Ok(())
    }
}
