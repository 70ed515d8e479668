//! Joins each end to its begin, a track at a time, and gives the collector the result.

use std::io;

use lanescope_model::{LossCode, Site, SpanKind, shared_hash};
use lanescope_spill::Sorter;

use super::edges::{Edge, Kind};
use super::slice::Slice;
use super::tracks::{Place, ThreadId, Track, Tracks};
use crate::collector::{Collector, Event, Name, What};
use crate::own_export;
use crate::slices::{self, MAX_OPEN, Reason, Skipped};

pub struct Pairing<'a> {
    pub tracks: &'a mut Tracks,
    pub collector: &'a mut Collector,
    pub skipped: &'a mut Skipped,
    /// The time given as the end of slices that never ended.
    pub last_ns: i64,
}

struct Open {
    slice: Slice,
    name_hash: u64,
    start_ns: i64,
    writer: Option<ThreadId>,
}

impl Pairing<'_> {
    pub fn run(mut self, edges: Sorter<Edge>) -> io::Result<()> {
        self.tracks.find_gpus(self.collector);
        let mut edges = edges.into_sorted()?;
        let mut open = Vec::<Open>::new();
        while let Some(Edge {
            track,
            time_ns,
            writer,
            kind,
        }) = edges.pop()?
        {
            match kind {
                Kind::Begin { .. } if open.len() == MAX_OPEN => {
                    self.skipped.add(Reason::new(
                        LossCode::EventsDropped,
                        "slices began while too many were open, and were skipped",
                    ));
                }
                Kind::Begin {
                    mut slice,
                    name_hash,
                } => {
                    slice.what.rank_in_ties(open.len() as u32);
                    open.push(Open {
                        slice,
                        name_hash,
                        start_ns: time_ns,
                        writer,
                    })
                }
                Kind::End { name_hash } => {
                    match slices::take_ended(&mut open, |begin| {
                        name_hash.is_none_or(|hash| hash == begin.name_hash)
                    }) {
                        Some(begin) => self.add_slice(
                            track,
                            begin.writer,
                            begin.slice,
                            (begin.start_ns, time_ns),
                        )?,
                        None => self.skipped.add(Reason::new(
                            LossCode::SpansInexact,
                            "ends of slices have no begin, and were skipped",
                        )),
                    }
                }
                Kind::Whole { slice, duration_ns } => {
                    self.add_slice(track, writer, slice, (time_ns, time_ns + duration_ns))?
                }
                Kind::Flow { flow, point } => {
                    self.add_flow_point(track, time_ns, What::Flow { flow, point })?
                }
                Kind::Value { name, value } => self.add_value(track, name, value, time_ns)?,
            }
            if edges.next_key().is_none_or(|(next, _)| *next != track) {
                for Open {
                    mut slice,
                    start_ns,
                    writer,
                    ..
                } in open.drain(..)
                {
                    if slices::keep_unfinished(&mut slice.what, self.skipped) {
                        self.add_slice(track, writer, slice, (start_ns, self.last_ns))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn add_slice(
        &mut self,
        track: Track,
        writer: Option<ThreadId>,
        slice: Slice,
        (start_ns, end_ns): (i64, i64),
    ) -> io::Result<()> {
        let (
            Slice {
                name,
                mut what,
                amd,
            },
            place,
        ) = (slice, self.tracks.place(track, writer, self.collector));
        if place
            .name
            .is_some_and(|name| own_export::is_track_of_samples(&self.collector.text(name)))
        {
            self.skipped.add_many(
                own_export::SAMPLES_NOT_READ,
                (!self.collector.has_carried_rows()).into(),
            );
            return Ok(());
        }
        if let Some(gaps) = amd {
            place.hints.fill(gaps, &mut what, self.collector);
        }
        let mut tid = None;
        if let What::Span(span) = &mut what {
            let (thread, detached) = self.tracks.thread(track, &place, self.collector);
            tid = Some(thread);
            span.detached = span.detached || detached && span.kind == SpanKind::Marker;
        }
        let event = Event {
            name,
            start_ns,
            end_ns,
            what,
        };
        // The slices of an async track nest. Our own export packs unrelated ranges onto one track.
        let is_chained = matches!(what, What::Span(span) if span.detached)
            && !self.tracks.is_ours
            && amd.is_none();
        match (tid.filter(|_| is_chained), self.tracks.job(place.pid)) {
            (Some(tid), Some(job)) => {
                job.add_chained(tid, shared_hash(track).max(1), event, self.collector)
            }
            _ => self.add(&place, tid, event),
        }
    }

    /// Adds a point of a flow, if it lies on a thread's own track and so can end a hand-off.
    fn add_flow_point(&mut self, track: Track, time_ns: i64, what: What) -> io::Result<()> {
        let place = self.tracks.place(track, None, self.collector);
        if place.thread.is_none() || place.name.is_some() {
            return Ok(());
        }
        let (tid, _) = self.tracks.thread(track, &place, self.collector);
        let event = Event {
            name: Name::UNKNOWN,
            start_ns: time_ns,
            end_ns: time_ns,
            what,
        };
        self.add(&place, Some(tid), event)
    }

    fn add_value(
        &mut self,
        track: Track,
        name: Option<Name>,
        value: f64,
        time_ns: i64,
    ) -> io::Result<()> {
        let place = self.tracks.place(track, None, self.collector);
        let text = name
            .or(place.name)
            .map_or("(unknown)".into(), |name| self.collector.text(name));
        let (device, text) = if self.tracks.is_ours {
            own_export::device_and_name(&text)
        } else {
            (None, &*text)
        };
        let name = match place.thread.filter(|_| name.is_none()) {
            Some(tid) => Site::named(&format!("thread {tid}: {text}")),
            None => Site::named(text),
        };
        let device = device
            .map(Site::named)
            .map(|device| self.collector.name(device));
        let (value, unit) = place.scale.map_or((value, None), |scale| {
            (value * scale.multiplier, scale.unit)
        });
        let name = self.collector.name(name);
        let what = What::Counter {
            device,
            value,
            unit,
        };
        self.add(
            &place,
            None,
            Event {
                name,
                start_ns: time_ns,
                end_ns: time_ns,
                what,
            },
        )
    }

    fn add(&mut self, place: &Place, tid: Option<u32>, event: Event) -> io::Result<()> {
        let Some(job) = self.tracks.job(place.pid) else {
            self.skipped.add(Reason::new(
                LossCode::ProcessMissing,
                "events of too many processes were skipped",
            ));
            return Ok(());
        };
        job.add_event(tid, event, self.collector)
    }
}
