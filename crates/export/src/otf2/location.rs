//! Writes one location's events.

use std::fs::File;
use std::io;

use lanescope_analysis::nesting::{Item, Listener};
use lanescope_otf2::meaning::Fact;
use lanescope_otf2::{Attributes, Event, EventWriter, Value};
use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::mpi::{Route, Routes};

/// A span's attributes, or a point's event.
#[derive(Default, Serialize, Deserialize)]
pub struct Note {
    pub attributes: Attributes,
    pub event: Option<Event>,
    /// An MPI event is addressed only when it is written, since its communicator may come after it.
    pub route: Option<Route>,
}

impl Note {
    pub fn of(event: Event, attributes: impl IntoIterator<Item = (u32, Value)>) -> Self {
        Self {
            attributes: attributes.into_iter().collect(),
            event: Some(event),
            route: None,
        }
    }
}

/// The file of events of one thread or stream.
pub struct Location<'a> {
    pub archive: &'a mut Archive,
    events: EventWriter<File>,
    shift_ns: i64,
    first_tick: u64,
    last_tick: u64,
}

impl<'a> Location<'a> {
    pub(super) fn new(archive: &'a mut Archive, events: EventWriter<File>, shift_ns: i64) -> Self {
        Self {
            archive,
            events,
            shift_ns,
            first_tick: u64::MAX,
            last_tick: 0,
        }
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        time_ns: i64,
        attributes: &[(u32, Value)],
        event: &Event,
    ) -> io::Result<()> {
        self.last_tick = time_ns.saturating_add(self.shift_ns).max(0).cast_unsigned();
        self.first_tick = self.first_tick.min(self.last_tick);
        self.events.write(self.last_tick, attributes, event)
    }

    /// Returns how many events there are, and the first and last of their times.
    pub(super) fn finish(self) -> io::Result<(u64, [u64; 2])> {
        Ok((self.events.finish()?, [self.first_tick, self.last_tick]))
    }
}

/// Turns a track into events. The first piece of a marker says when the whole began and ended.
pub struct TrackWriter<'a, 'b> {
    pub location: &'a mut Location<'b>,
    pub routes: &'a mut Routes,
}

impl Listener<Note> for TrackWriter<'_, '_> {
    #[inline]
    fn enter(&mut self, time_ns: i64, item: &Item<Note>, is_first: bool) -> io::Result<()> {
        crate::check_cancelled()?;
        let enter = Event::Enter { region: item.label };
        let archive = &mut *self.location.archive;
        let attributes = item.note.as_ref().map_or(&[][..], |note| &note.attributes);
        if is_first && time_ns == item.start_ns {
            return self.location.write(time_ns, attributes, &enter);
        }
        let attributes = if is_first {
            [
                attributes,
                &[archive.number(Fact::Before, time_ns.abs_diff(item.start_ns))],
            ]
            .concat()
        } else {
            vec![archive.number(Fact::Continued, true)]
        };
        self.location.write(time_ns, &attributes, &enter)
    }

    #[inline]
    fn leave(&mut self, time_ns: i64, item: &Item<Note>, is_first: bool) -> io::Result<()> {
        let is_early = is_first && time_ns < item.end_ns();
        let after = is_early.then(|| {
            self.location
                .archive
                .number(Fact::After, item.end_ns().abs_diff(time_ns))
        });
        self.location.write(
            time_ns,
            after.as_slice(),
            &Event::Leave { region: item.label },
        )
    }

    fn point(
        &mut self,
        time_ns: i64,
        Note {
            attributes,
            event,
            route,
        }: Note,
    ) -> io::Result<()> {
        let event = if let Some(route) = route {
            event.and_then(|event| self.routes.address(event, route))
        } else {
            event
        };
        event.map_or(Ok(()), |event| {
            self.location.write(time_ns, &attributes, &event)
        })
    }
}
