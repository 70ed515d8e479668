//! The buffer behind a streamer or a metric tracer, and the thread that fills all such buffers from
//! the ledger.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use lanescope_level_zero::*;

use super::Group;
use super::catalog::{STALL_ACTIVE, STALL_IP, STALL_SCOREBOARD};
use super::report::{self, Counts, REPORT_BYTES, Report, Source, counter};
use crate::code::INSTRUCTION_BASE;
use crate::device::Device;
use crate::event::{self, Event, Signalled};
use crate::memory::Context;
use crate::settings::ToolsFault;
use crate::work::{LEDGER, Ledger, Load, Work};
use crate::{Result, clock, give_bytes, lock, out, require, settings};

const FILL_PERIOD: Duration = Duration::from_millis(1);

pub struct Stream {
    /// The handle of the streamer or the tracer.
    handle: usize,
    pub device: Arc<Device>,
    pub groups: Vec<Arc<Group>>,
    /// The streamer's period. A tracer has none.
    period_ns: Option<i64>,
    pub is_enabled: bool,
    pub sampled_ns: i64,
    reports: VecDeque<Report>,
    has_dropped: bool,
    /// An event to signal when this many reports are waiting.
    notification: Option<(Arc<Event>, usize)>,
}

impl Stream {
    /// Makes a stream, and brings `every` into the range that the buffer allows.
    pub fn new(
        context: &Arc<Context>,
        groups: Vec<Arc<Group>>,
        period_ns: Option<i64>,
        (event, every): (ze_event_handle_t, &mut u32),
    ) -> Result<Self> {
        groups.iter().try_for_each(Group::check_active)?;
        let device = groups
            .first()
            .ok_or(ZE_RESULT_ERROR_INVALID_SIZE)?
            .device
            .clone();
        let event = (event != ze_event_handle_t::NULL)
            .then(|| event::for_host(event))
            .transpose()?;
        require(
            event.iter().all(|event| event.is_in(context)),
            ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT,
        )?;
        *every = (*every).clamp(1, settings::get().buffer_reports as u32);
        Ok(Self {
            handle: 0,
            device,
            groups,
            period_ns,
            is_enabled: period_ns.is_some(),
            sampled_ns: 0,
            reports: VecDeque::new(),
            has_dropped: false,
            notification: event.map(|event| (event, *every as usize)),
        })
    }

    /// Starts the stream under the handle that `register` gives, unless another has one of its
    /// sources.
    pub fn open(mut self, register: impl FnOnce() -> usize) -> Result<usize> {
        let mut ledger = lock(&LEDGER);
        let neighbours = ledger
            .streams
            .iter()
            .filter(|other| other.device.overlaps(&self.device));
        let mut taken = neighbours.flat_map(|other| &other.groups);
        let is_busy =
            taken.any(|other| self.groups.iter().any(|group| group.source == other.source));
        require(!is_busy, ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)?;
        let handle = register();
        self.handle = handle;
        self.sampled_ns = clock::now_ns();
        ledger.streams.push(self);
        let fill = move || {
            while with(handle, |_| ()).is_ok() {
                std::thread::sleep(FILL_PERIOD);
            }
        };
        let started = std::thread::Builder::new()
            .name("ze-sim".into())
            .spawn(fill);
        started
            .map(|_| handle)
            .or(Err(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY))
    }

    pub fn is_empty(&self) -> bool {
        self.reports.is_empty()
    }

    /// Takes as many whole reports as fit. With no room, it gives the size of those that wait.
    pub fn read(&mut self, most: usize, size: *mut usize, room: *mut u8) -> Result {
        let size = out(size)?;
        let waiting = self.reports.len().min(most);
        if *size == 0 || room.is_null() {
            *size = waiting * REPORT_BYTES;
            return Ok(());
        }
        let waiting = if self.has_dropped && tells_of_drops_alone() {
            0
        } else {
            waiting
        };
        let taken = self.reports.drain(..waiting.min(*size / REPORT_BYTES));
        give_bytes(size, room, &report::to_bytes(taken.flat_map(Report::words)))?;
        require(
            !std::mem::take(&mut self.has_dropped),
            ZE_RESULT_WARNING_DROPPED_DATA,
        )
    }

    fn catch_up(&mut self, work: &[Work], now_ns: i64) {
        let step_ns = self.period_ns.unwrap_or(now_ns - self.sampled_ns).max(1);
        while self.sampled_ns + step_ns <= now_ns {
            let during = self.sampled_ns..self.sampled_ns + step_ns;
            self.sampled_ns = during.end;
            if self.is_enabled {
                self.sample(work, during)
                    .into_iter()
                    .for_each(|report| self.push(report));
            }
        }
    }

    fn sample(&self, work: &[Work], during: Range<i64>) -> Vec<Report> {
        let mut found = Vec::new();
        for (set, unit) in self.device.units().enumerate() {
            let is_near =
                |work: &&Work| work.time.start < during.end && work.time.end >= during.start;
            let work: Vec<_> = work
                .iter()
                .filter(is_near)
                .filter(|work| work.units.contains(&unit))
                .collect();
            for source in self.groups.iter().map(|group| group.source) {
                let readings = match source {
                    Source::Counters => counters(&work, unit, &during),
                    Source::Stalls => work
                        .iter()
                        .filter_map(|work| stalls(work, during.start))
                        .collect(),
                    _ => work.iter().flat_map(|work| events(work, source)).collect(),
                };
                let inside = readings
                    .into_iter()
                    .filter(|(time_ns, _)| during.contains(time_ns));
                found.extend(inside.map(|(time_ns, counts)| {
                    (
                        time_ns,
                        Report {
                            source,
                            set,
                            ticks: self.device.ticks(time_ns),
                            follows_gap: false,
                            counts,
                        },
                    )
                }));
            }
        }
        found.sort_by_key(|(time_ns, _)| *time_ns);
        found.into_iter().map(|(_, report)| report).collect()
    }

    /// Adds a report. A full buffer loses its oldest. As with i915, lost stall samples show only in
    /// the calculation.
    fn push(&mut self, report: Report) {
        self.reports.push_back(report);
        if self.reports.len() > settings::get().buffer_reports {
            self.reports.pop_front();
            match report.source {
                Source::Stalls if !tells_of_drops_alone() => self.reports[0].follows_gap = true,
                _ => self.has_dropped = true,
            }
        }
        if let Some((event, _)) = self
            .notification
            .as_ref()
            .filter(|(_, every)| self.reports.len() >= *every)
        {
            event.signal().set(Some(Signalled {
                time_ns: self.sampled_ns,
                stamps: [0; 2],
            }));
        }
    }
}

fn tells_of_drops_alone() -> bool {
    settings::get().tools_fault == Some(ToolsFault::EmptyRead)
}

/// Brings a stream up to now, and then uses it.
pub fn with<T>(handle: usize, task: impl FnOnce(&mut Stream) -> T) -> Result<T> {
    let mut ledger = lock(&LEDGER);
    let Ledger { work, streams } = &mut *ledger;
    let stream = streams
        .iter_mut()
        .find(|stream| stream.handle == handle)
        .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
    stream.catch_up(work, clock::now_ns());
    let outcome = task(stream);
    let oldest_ns = streams
        .iter()
        .map(|stream| stream.sampled_ns)
        .fold(i64::MAX, i64::min);
    ledger.forget_before(oldest_ns);
    Ok(outcome)
}

pub fn close(handle: usize) {
    lock(&LEDGER)
        .streams
        .retain(|stream| stream.handle != handle);
}

type Reading = (i64, Counts);

fn reading(time_ns: i64, values: &[(usize, u64)]) -> Reading {
    let mut counts = Counts::default();
    values
        .iter()
        .for_each(|(index, value)| counts[*index] = *value);
    (time_ns, counts)
}

/// Returns a reading for the period, and one of no length for each marker.
fn counters(work: &[&Work], unit: usize, during: &Range<i64>) -> Vec<Reading> {
    let mut stretches: Vec<_> = work
        .iter()
        .map(|work| (work.time.start, work.time.end.min(during.end)))
        .collect();
    stretches.sort_unstable();
    let (busy_ns, _) =
        stretches
            .iter()
            .fold((0, during.start), |(busy_ns, reached_ns), (start, end)| {
                (
                    busy_ns + (end - reached_ns.max(*start)).max(0) as u64,
                    reached_ns.max(*end),
                )
            });
    let length_ns = (during.end - during.start) as u64;
    let mut period = reading(
        during.start,
        &[(counter::TIME, length_ns), (counter::BUSY, 100 * busy_ns)],
    );
    work.iter()
        .for_each(|work| work.add_to(&mut period.1, unit, during.clone()));
    let markers = work.iter().filter_map(|work| match work.load {
        Load::Marker {
            source: Source::Counters,
            value,
        } => Some(reading(work.time.start, &[(counter::MARKER, value.into())])),
        _ => None,
    });
    [period].into_iter().chain(markers).collect()
}

fn stalls(work: &Work, time_ns: i64) -> Option<Reading> {
    let profile = &work
        .launch()
        .filter(|_| work.time.contains(&time_ns))?
        .program
        .profile;
    let pointer = (work.address_at(time_ns)? - INSTRUCTION_BASE) >> 3;
    Some(reading(
        time_ns,
        &[
            (STALL_IP, pointer),
            (STALL_ACTIVE, profile.active),
            (STALL_SCOREBOARD, profile.stalled),
        ],
    ))
}

fn events(work: &Work, wanted: Source) -> Vec<Reading> {
    use report::Event::{KernelEnd, KernelStart, Marker, Transfer};
    let event =
        |time_ns, event: report::Event, value| reading(time_ns, &[(0, event as u64), (1, value)]);
    let Range { start, end } = work.time;
    match (&work.load, wanted) {
        (Load::Kernel(launch), Source::KernelEvents) => {
            vec![
                event(start, KernelStart, launch.groups),
                event(end, KernelEnd, launch.groups),
            ]
        }
        (Load::Transfer { written, .. }, Source::TransferEvents) => {
            vec![event(start, Transfer, *written)]
        }
        (Load::Marker { source, value }, _) if *source == wanted => {
            vec![event(start, Marker, (*value).into())]
        }
        _ => Vec::new(),
    }
}
