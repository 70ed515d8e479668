//! Follows a run while it is being recorded, and gives each API call's entry and exit as they are
//! saved. So a call that never returns shows while it hangs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lanescope_format::block::{BlockReader, Damaged, Events};
use lanescope_format::record::{Record, SiteId, SiteKind, StreamId};
use lanescope_format::run::lane::{self, Backlog};
use lanescope_format::word::Tag;
use rustc_hash::FxHashMap;

use super::catalog::{self, Recording};
use super::clock::{Clock, Shift};
use super::lane_file::Blocks;
use super::legacy;
use super::read_manifest;
use crate::run::{Error, Result};
use lanescope_model::text;

/// A poll takes no further block of a lane once it has this many of its events, so memory is
/// bounded.
const MAX_EVENTS_PER_LANE: usize = 20_000;

pub struct CallEvent {
    pub pid: u32,
    pub tid: u32,
    pub name: Arc<str>,
    /// The time, on the run's clock.
    pub time_ns: i64,
    /// The length of the call, for an exit. It is `None` for an entry.
    pub duration_ns: Option<i64>,
    /// The inputs of an entry, or the outputs and result of an exit: see
    /// [`lanescope_model::arguments`].
    pub arguments: Vec<u8>,
}

pub struct Follower {
    folder: PathBuf,
    wall_clock: bool,
    /// The first process's start, and the offset from the monotonic clock to the run's. Only one
    /// host is followed.
    origin: Option<(i64, i64)>,
    /// The state of each lane, or `None` once it has ended and has been read to its end.
    lanes: BTreeMap<PathBuf, Option<Lane>>,
    reader: BlockReader,
}

struct Lane {
    pid: u32,
    offset: u64,
    /// A lock on the lane file. It is held while the follower is behind, which makes the writer
    /// wait.
    lock: Option<File>,
    clock: Clock,
    names: FxHashMap<SiteId, Arc<str>>,
    open_calls: FxHashMap<StreamId, Vec<(SiteId, i64)>>,
}

impl Follower {
    pub fn new(folder: &Path) -> Result<Self> {
        let wall_clock = read_manifest(folder)?
            .ok_or_else(|| Error::NotARun(folder.into()))?
            .has_wall_clock();
        Ok(Self {
            folder: folder.into(),
            wall_clock,
            origin: None,
            lanes: BTreeMap::new(),
            reader: BlockReader::default(),
        })
    }

    /// Returns when the first process started, once a poll has seen one.
    pub fn start_ns(&self) -> Option<i64> {
        self.origin.map(|(start_ns, _)| start_ns)
    }

    /// Returns the events that are new since the last poll, in order of time. To catch up, poll
    /// until there are none. Damage is passed over here, and is reported when the run is opened.
    pub fn poll(&mut self) -> Result<Vec<CallEvent>> {
        let mut recordings = Vec::new();
        for entry in std::fs::read_dir(&self.folder)
            .map_err(Error::reading(&self.folder))?
            .flatten()
        {
            let path = entry.path();
            if path
                .extension()
                .is_some_and(|extension| extension == lane::EXTENSION)
                && !matches!(self.lanes.get(&path), Some(None))
            {
                // A head or a status that is being written reads as damaged, and is tried again.
                recordings.extend(
                    Recording::read(&path, true)?.filter(|recording| recording.status.is_some()),
                );
            }
        }
        catalog::find_parts(&self.folder, &mut recordings);
        recordings.sort_by_key(|recording| recording.identity.start.nanos);
        let mut events = Vec::new();
        for recording in &recordings {
            let own_offset_ns = if self.wall_clock {
                recording.boot_ns()
            } else {
                0
            };
            let (_, offset_ns) = *self.origin.get_or_insert((
                recording.identity.start.nanos.0 + own_offset_ns,
                own_offset_ns,
            ));
            let slot = self
                .lanes
                .entry(recording.path.clone())
                .or_insert_with(|| Some(Lane::new(recording, offset_ns)));
            let Some(lane) = slot else { continue };
            lane.read(recording, &mut self.reader, &mut events)
                .map_err(Error::reading(&recording.path))?;
            let has_ended = |status: lane::Status| {
                status.exit.is_some()
                    && status.backlog == Backlog::None
                    && !recording.identity.is_running()
            };
            if lane.offset >= recording.file_len && recording.status.is_some_and(has_ended) {
                *slot = None;
            }
        }
        events.sort_by_key(|event| event.time_ns);
        Ok(events)
    }
}

impl Lane {
    fn new(recording: &Recording, offset_ns: i64) -> Self {
        let clock = Clock::new(
            recording.identity.start,
            Shift {
                offset_ns,
                ..Shift::default()
            },
        );
        Self {
            pid: recording.identity.pid,
            offset: 0,
            lock: None,
            clock,
            names: Default::default(),
            open_calls: Default::default(),
        }
    }

    fn read(
        &mut self,
        recording: &Recording,
        reader: &mut BlockReader,
        out: &mut Vec<CallEvent>,
    ) -> io::Result<()> {
        let mut blocks = Blocks::resume(recording, self.offset)?;
        let mut payload = Vec::new();
        let before = out.len();
        while out.len() - before < MAX_EVENTS_PER_LANE
            && let Some(header) = blocks.next_header()?
        {
            self.clock.extend(header.clock);
            blocks.read_payload(&header, &mut payload)?;
            let _ = reader
                .open(&header, &payload)
                .and_then(|events| self.read_events(events, out));
        }
        if out.len() == before {
            self.lock = None;
        } else if self.lock.is_none() {
            self.lock = File::open(&recording.path)
                .ok()
                .filter(|file| file.try_lock().is_ok());
        }
        self.offset = blocks.offset();
        Ok(())
    }

    fn read_events(
        &mut self,
        mut events: Events,
        out: &mut Vec<CallEvent>,
    ) -> std::result::Result<(), Damaged> {
        while let Some(segment) = events.next_segment()? {
            while let Some(event) = events.next_event()? {
                let (site, is_entry, arguments) =
                    match (event.head.tag(), legacy::decode_record(event.record).ok()) {
                        (tag @ (Tag::Enter | Tag::Exit), _) => {
                            (SiteId(event.head.argument()), tag == Tag::Enter, &[][..])
                        }

                        (
                            _,
                            Some(Record::ApiEnter {
                                site, arguments, ..
                            }),
                        ) => (site, true, arguments.0),
                        (_, Some(Record::ApiExit { site, arguments })) => {
                            (site, false, arguments.0)
                        }
                        (_, Some(Record::Site { id, site }))
                            if site.kind == SiteKind::ApiFunction =>
                        {
                            self.names.insert(id, text::from_bytes(site.name.0).into());
                            continue;
                        }
                        (_, Some(Record::StreamEnd | Record::Gap)) => {
                            self.open_calls.remove(&segment.stream);
                            continue;
                        }
                        _ => continue,
                    };
                let Some(name) = self.names.get(&site).cloned() else {
                    continue;
                };
                let time_ns = self.clock.nanos(event.ticks);
                let open = self.open_calls.entry(segment.stream).or_default();
                let duration_ns = if is_entry {
                    open.push((site, time_ns));
                    None
                } else {
                    let Some(index) = open.iter().rposition(|(open, _)| *open == site) else {
                        continue;
                    };
                    open.drain(index..)
                        .next()
                        .map(|(_, start_ns)| (time_ns - start_ns).max(0))
                };
                out.push(CallEvent {
                    pid: self.pid,
                    tid: segment.tid,
                    name,
                    time_ns,
                    duration_ns,
                    arguments: arguments.into(),
                });
            }
        }
        Ok(())
    }
}
