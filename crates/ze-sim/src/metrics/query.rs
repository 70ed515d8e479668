//! Queries, which count what one queue does between two commands.

use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use super::Group;
use super::catalog::EVENT_BASED;
use super::report::{self, Counts, REPORT_BYTES, Report, Source, counter};
use crate::device::Device;
use crate::engine::{self, Action};
use crate::list::{Events, List};
use crate::memory::Context;
use crate::settings::{self, ToolsFault};
use crate::work::Work;
use crate::{Result, at, give_bytes, implement, lock, objects, out, require};

struct Pool {
    context: Arc<Context>,
    group: Arc<Group>,
    skips_work: bool,
    size: u32,
    /// The indices that have a query.
    taken: Mutex<rustc_hash::FxHashSet<u32>>,
}

pub struct Query {
    pool: Arc<Pool>,
    index: u32,
    progress: Mutex<Progress>,
}

enum Progress {
    Fresh,
    Counting,
    /// A report for each tile.
    Done(Vec<Report>),
}

/// The queries that have begun on an engine, each with its start and its counts for each tile.
#[derive(Default)]
pub struct OpenQueries(Vec<(Arc<Query>, i64, Vec<Counts>)>);

impl OpenQueries {
    pub fn begin(&mut self, query: &Arc<Query>, time_ns: i64) {
        *lock(&query.progress) = Progress::Counting;
        self.0.retain(|(open, ..)| !Arc::ptr_eq(open, query));
        self.0.push((
            query.clone(),
            time_ns,
            vec![Counts::default(); query.device().units().len()],
        ));
    }

    pub fn skip_work(&self) -> bool {
        self.0.iter().any(|(query, ..)| query.pool.skips_work)
    }

    pub fn count(&mut self, work: &Work) {
        for (query, _, sets) in &mut self.0 {
            for (unit, counts) in query
                .device()
                .units()
                .zip(sets)
                .filter(|(unit, _)| work.units.contains(unit))
            {
                counts[counter::BUSY] += 100 * (work.time.end - work.time.start) as u64;
                work.add_to(counts, unit, work.time.start..work.time.end + 1);
            }
        }
    }

    pub fn end(&mut self, query: &Arc<Query>, time_ns: i64) {
        for (_, start_ns, sets) in self.0.extract_if(.., |(open, ..)| Arc::ptr_eq(open, query)) {
            let ticks = query.device().ticks(start_ns);
            let reports = sets.into_iter().enumerate().map(|(set, mut counts)| {
                counts[counter::TIME] = (time_ns - start_ns) as u64;
                counts[counter::ERROR] =
                    (settings::get().tools_fault == Some(ToolsFault::BadReports)).into();
                Report {
                    source: Source::Counters,
                    set,
                    ticks,
                    follows_gap: false,
                    counts,
                }
            });
            *lock(&query.progress) = Progress::Done(reports.collect());
        }
    }
}

impl Drop for OpenQueries {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|(query, ..)| *lock(&query.progress) = Progress::Fresh);
    }
}

impl Query {
    fn device(&self) -> &Device {
        &self.pool.group.device
    }

    fn get_idle(handle: zet_metric_query_handle_t) -> Result<Arc<Self>> {
        let query = objects::get::<Self>(handle.0)?;
        let is_counting = matches!(*lock(&query.progress), Progress::Counting);
        require(!is_counting, ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE).map(|()| query)
    }

    fn get_for(handle: zet_metric_query_handle_t, list: &List) -> Result<Arc<Self>> {
        let query = objects::get::<Self>(handle.0)?;
        let is_near = Arc::ptr_eq(&query.pool.context, &list.context)
            && query.device().overlaps(&list.device);
        list.check_computes()
            .and(require(is_near, ZE_RESULT_ERROR_INVALID_ARGUMENT))?;
        query.pool.group.check_active().map(|()| query)
    }
}

pub fn has_pool(device: &Device) -> bool {
    objects::all::<Pool>()
        .iter()
        .any(|pool| pool.group.device.overlaps(device))
}

implement! {
    zetMetricQueryPoolCreate(context, device, group, descriptor, pool) {
        let context = objects::get(context.0)?;
        let device = objects::get(device.0)?;
        let pool = out(pool)?;
        let zet_metric_query_pool_desc_t { type_: kind, count: size, .. } = *at(descriptor)?;
        require(kind <= ZET_METRIC_QUERY_POOL_TYPE_EXECUTION, ZE_RESULT_ERROR_INVALID_ENUMERATION)?;
        require(size > 0, ZE_RESULT_ERROR_INVALID_SIZE)?;
        let group = Group::get_for(group, &device, EVENT_BASED)?;
        let skips_work = kind == ZET_METRIC_QUERY_POOL_TYPE_EXECUTION;
        pool.0 = objects::add(Arc::new(Pool { context, group, skips_work, size, taken: Mutex::default() }));
        Ok(())
    }
    zetMetricQueryPoolDestroy(pool) {
        objects::remove_unless::<Pool>(pool.0, |pool| !lock(&pool.taken).is_empty())
    }
    zetMetricQueryCreate(pool, index, query) {
        let pool = objects::get::<Pool>(pool.0)?;
        let query = out(query)?;
        require(index < pool.size && lock(&pool.taken).insert(index), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        query.0 = objects::add(Arc::new(Query { pool, index, progress: Mutex::new(Progress::Fresh) }));
        Ok(())
    }
    zetMetricQueryDestroy(handle) {
        let query = Query::get_idle(handle)?;
        lock(&query.pool.taken).remove(&query.index);
        objects::remove::<Query>(handle.0)
    }
    zetMetricQueryReset(query) { Query::get_idle(query).map(|query| *lock(&query.progress) = Progress::Fresh) }
    zetMetricQueryGetData(query, size, room) {
        let query = objects::get::<Query>(query.0)?;
        let size = out(size)?;
        if *size == 0 || room.is_null() {
            *size = query.device().units().len() * REPORT_BYTES;
            return Ok(());
        }
        let Progress::Done(reports) = &*lock(&query.progress) else {
            return engine::check_not_lost().and(Err(ZE_RESULT_NOT_READY));
        };
        let fitting = reports.iter().take(*size / REPORT_BYTES);
        give_bytes(size, room, &report::to_bytes(fitting.flat_map(|report| report.words())))
    }

    zetCommandListAppendMetricQueryBegin(list, query) {
        let list = List::get(list)?;
        list.append(Action::BeginQuery(Query::get_for(query, &list)?), Events::NONE)
    }
    zetCommandListAppendMetricQueryEnd(list, query, signal, count, waits) {
        let list = List::get(list)?;
        require(count == 0, ZE_RESULT_ERROR_INVALID_SIZE)?;
        list.append(Action::EndQuery(Query::get_for(query, &list)?), Events(signal, count, waits))
    }
    zetCommandListAppendMetricMemoryBarrier(list) {
        let list = List::get(list)?;
        list.check_computes().and_then(|()| list.append(Action::Barrier, Events::NONE))
    }
}
