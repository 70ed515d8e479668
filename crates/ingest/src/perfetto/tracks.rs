//! Holds the tree of tracks, which says to which process and thread each event belongs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use lanescope_model::{Site, text};
use lanescope_perfetto::{CounterDescriptor, ProcessDescriptor, ThreadDescriptor, TrackDescriptor};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::amd::{self, Hints};
use crate::MAX_REAL_ID;
use crate::collector::{Collector, Name};
use crate::job::Job;
use crate::own_export::{self, Origin};

const MAX_TRACKS: usize = 1 << 19;
const MAX_PROCESSES: usize = 1 << 17;
const MAX_ANCESTORS: usize = 128;
const MAX_LABEL_LEN: usize = 4096;
/// The most tids that are made up. It leaves room below those that the export makes up.
const MAX_MADE_UP_IDS: usize = 1 << 18;

/// A thread's ids, as the file has them.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ThreadId {
    pub pid: i32,
    pub tid: i64,
}

/// A row of slices, within which an end belongs to the latest begin.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Track {
    Uuid(u64),
    /// A thread that a legacy event names. Such events also have `Async` tracks.
    Thread(ThreadId),
    Async {
        pid: Option<i32>,
        id: u64,
        scope_hash: u64,
    },
}

/// What the descriptors have said of one track.
#[derive(Clone, Copy, Default)]
struct Described {
    parent: Option<u64>,
    name: Option<Name>,
    pid: Option<i32>,
    tid: Option<i64>,
    counter: Option<Scale>,
}

#[derive(Clone, Copy)]
pub struct Scale {
    pub unit: Option<Name>,
    pub multiplier: f64,
    is_incremental: bool,
}

/// One process of the file.
#[derive(Default)]
struct Member {
    job: Job,
    uuid: u64,
    origin: Option<Origin>,
    gpus: BTreeSet<u32>,
}

/// Where a track's events go.
pub struct Place {
    pub pid: i32,
    /// The tid of the thread that the track is, or lies under.
    pub thread: Option<i64>,
    pub name: Option<Name>,
    pub scale: Option<Scale>,
    pub hints: Hints,
    is_thread: bool,
}

#[derive(Default)]
pub struct Tracks {
    described: FxHashMap<u64, Described>,
    members: BTreeMap<i32, Member>,
    thread_names: FxHashMap<ThreadId, Name>,
    made_up_ids: FxHashMap<Track, u32>,
    /// The number of descriptions that were beyond the limits.
    pub dropped: u64,
    /// Whether lanescope wrote the file.
    pub is_ours: bool,
}

fn label(bytes: &[u8]) -> String {
    text::from_bytes(&bytes[..bytes.len().min(MAX_LABEL_LEN)])
}

fn scale(counter: &CounterDescriptor, collector: &mut Collector) -> Scale {
    let builtin = match (counter.builtin, counter.unit) {
        (1, _) | (_, 1) => Some("ns".into()),
        (_, 3) => Some("bytes".into()),
        _ => None,
    };
    let unit = counter
        .unit_name
        .as_deref()
        .and_then(text::unless_empty::<String>)
        .or(builtin);
    Scale {
        unit: unit.map(|unit| collector.name(Site::named(&unit))),
        multiplier: if counter.unit_multiplier == 0 {
            1.0
        } else {
            counter.unit_multiplier as f64
        },
        is_incremental: counter.is_incremental,
    }
}

impl Tracks {
    fn member(&mut self, pid: i32) -> Option<&mut Member> {
        let has_room = self.members.len() < MAX_PROCESSES || self.members.contains_key(&pid);
        has_room.then(|| self.members.entry(pid).or_default())
    }

    pub fn job(&mut self, pid: i32) -> Option<&mut Job> {
        self.member(pid).map(|member| &mut member.job)
    }

    /// Takes a descriptor, and keeps what earlier ones said. Writers describe a track again and
    /// again, and not always with its name.
    pub fn describe(&mut self, track: &TrackDescriptor, collector: &mut Collector) {
        if self.described.len() == MAX_TRACKS && !self.described.contains_key(&track.uuid) {
            self.dropped += 1;
            return;
        }
        let builtin = track
            .counter
            .as_ref()
            .and_then(|counter| match counter.builtin {
                1 => Some("thread time".into()),
                2 => Some("instructions".into()),
                _ => None,
            });
        let name = track
            .name
            .as_ref()
            .or(track.static_name.as_ref())
            .or(track.atrace_name.as_ref());
        let name = name
            .and_then(|name| text::unless_empty::<String>(name))
            .or(builtin);
        let name = name.map(|name| collector.name(Site::named(&name)));
        let known = self.described.entry(track.uuid).or_default();
        *known = Described {
            parent: track.parent_uuid.or(known.parent),
            name: name.or(known.name),
            pid: track
                .thread
                .as_ref()
                .map(|thread| thread.pid)
                .or(track.process.as_ref().map(|process| process.pid))
                .or(known.pid),
            tid: track.thread.as_ref().map(|thread| thread.tid).or(known.tid),
            counter: track
                .counter
                .as_ref()
                .map(|counter| scale(counter, collector))
                .or(known.counter),
        };
        if let Some(thread) = &track.thread {
            self.describe_thread(thread, name, collector);
        } else if let Some(process) = &track.process {
            self.describe_process(process);
            let origin = track
                .description
                .as_deref()
                .and_then(|text| Origin::parse(&label(text)));
            self.is_ours |= origin.is_some();
            if let Some(member) = self.member(process.pid) {
                member.uuid = track.uuid;
                member.origin = origin;
            }
        }
    }

    pub fn describe_process(&mut self, process: &ProcessDescriptor) {
        let command = match &process.cmdline[..] {
            [] => label(&process.process_name),
            words => label(text::command_line(words.iter().map(Vec::as_slice)).as_bytes()),
        };
        if let Some(job) = self.job(process.pid).filter(|_| !command.is_empty()) {
            job.process.command = command.into();
        }
    }

    pub fn describe_thread(
        &mut self,
        thread: &ThreadDescriptor,
        track_name: Option<Name>,
        collector: &mut Collector,
    ) {
        let name = thread
            .thread_name
            .as_deref()
            .filter(|name| !name.is_empty());
        let Some(name) = name
            .map(|name| collector.name(Site::named(&label(name))))
            .or(track_name)
        else {
            return;
        };
        if self.thread_names.len() < MAX_TRACKS {
            self.thread_names.insert(
                ThreadId {
                    pid: thread.pid,
                    tid: thread.tid,
                },
                name,
            );
        } else {
            self.dropped += 1;
        }
    }

    pub fn is_described(&self, uuid: u64) -> bool {
        self.described.contains_key(&uuid)
    }

    /// Gives a carried row to the process that a track is, or lies under.
    pub fn carry(&mut self, uuid: u64, json: &str, collector: &mut Collector) -> io::Result<()> {
        let pid = self.owner(uuid).and_then(|owner| owner.pid).unwrap_or(0);
        match self.job(pid) {
            Some(job) => job.carry(json, collector)?,
            None => self.dropped += 1,
        }
        Ok(())
    }

    /// Counts the tracks that lie so deep, or in such a loop, that the process above them cannot be
    /// found.
    pub fn count_too_deep(&self) -> u64 {
        let is_too_deep = |uuid: &&u64| {
            self.ancestors(**uuid).nth(MAX_ANCESTORS).is_some() && self.owner(**uuid).is_none()
        };
        self.described.keys().filter(is_too_deep).count() as u64
    }

    pub fn is_incremental(&self, uuid: u64) -> bool {
        self.described
            .get(&uuid)
            .and_then(|track| track.counter)
            .is_some_and(|scale| scale.is_incremental)
    }

    pub fn thread_id(&self, uuid: u64) -> Option<ThreadId> {
        self.described.get(&uuid).and_then(|track| {
            Some(ThreadId {
                pid: track.pid?,
                tid: track.tid?,
            })
        })
    }

    /// Returns the thread or process that a track is, or lies under.
    fn owner(&self, uuid: u64) -> Option<&Described> {
        self.ancestors(uuid)
            .take(MAX_ANCESTORS)
            .find(|track| track.pid.is_some())
    }

    /// Returns the track itself, and then those above it. A damaged file can make this endless.
    fn ancestors(&self, uuid: u64) -> impl Iterator<Item = &Described> {
        std::iter::successors(self.described.get(&uuid), |track| {
            self.described.get(&track.parent?)
        })
    }

    /// Notes which GPUs each process has tracks for. Call it once, when all tracks are described.
    pub fn find_gpus(&mut self, collector: &Collector) {
        let gpus = self.described.iter().filter_map(|(uuid, track)| {
            Some((
                amd::gpu_of(&collector.text(track.name?))?,
                self.owner(*uuid)?.pid?,
            ))
        });
        for (gpu, pid) in gpus.collect::<Vec<_>>() {
            self.member(pid)
                .into_iter()
                .for_each(|member| member.gpus.extend([gpu]));
        }
    }

    /// Tells where a track's events go. A track that belongs to no process goes to the only one, or
    /// else to one with the pid 0.
    pub fn place(&self, track: Track, writer: Option<ThreadId>, collector: &Collector) -> Place {
        let (own, pid, thread) = match track {
            Track::Uuid(uuid) => {
                let owner = self.owner(uuid).copied().unwrap_or_default();
                (
                    self.described.get(&uuid).copied().unwrap_or_default(),
                    owner.pid,
                    owner.tid,
                )
            }
            Track::Thread(ThreadId { pid, tid }) => (
                Described {
                    tid: Some(tid),
                    ..Described::default()
                },
                Some(pid),
                Some(tid),
            ),
            Track::Async { pid, .. } => (
                Described::default(),
                pid.or(writer.map(|thread| thread.pid)),
                writer.map(|thread| thread.tid),
            ),
        };
        let only_pid = || {
            self.members
                .keys()
                .next()
                .copied()
                .filter(|_| self.members.len() == 1)
        };
        let pid = pid.or_else(only_pid).unwrap_or(0);
        let hints = self.members.get(&pid).map(|member| {
            let only_gpu = member
                .gpus
                .first()
                .copied()
                .filter(|_| member.gpus.len() == 1);
            Hints::new(
                &own.name
                    .map(|name| collector.text(name))
                    .unwrap_or_default(),
                member.uuid,
                only_gpu,
            )
        });
        let name = own.name.filter(|_| own.pid.is_none());
        let is_thread = own.tid.is_some();
        Place {
            pid,
            thread,
            name,
            scale: own.counter,
            hints: hints.unwrap_or_default(),
            is_thread,
        }
    }

    /// Returns the thread for a track's spans, and whether they are detached from it. A track with
    /// a name counts as a thread of its own, so that its name and its nesting stay.
    pub fn thread(&mut self, track: Track, place: &Place, collector: &Collector) -> (u32, bool) {
        let name = place.name.map(|name| collector.text(name));
        let name = name.as_deref();
        if let Some(side) = name.and_then(own_export::side_track) {
            return (side.tid, side.detached);
        }
        if let Some(tid) = name.and_then(amd::tid_of) {
            return (tid, false);
        }
        if let Some((name, tid)) = name.and_then(|name| Some((name, self.made_up_id(track)?))) {
            self.name_thread(place.pid, tid, name);
            return (tid, false);
        }
        (
            self.tid(ThreadId {
                pid: place.pid,
                tid: place.thread.unwrap_or(place.pid.into()),
            }),
            !place.is_thread,
        )
    }

    fn name_thread(&mut self, pid: i32, tid: u32, name: &str) {
        const MAX_NAME_LEN: usize = 256;
        if let Some(job) = self.job(pid) {
            job.thread_names
                .entry(tid)
                .or_insert_with(|| name[..name.floor_char_boundary(MAX_NAME_LEN)].into());
        }
    }

    fn tid(&mut self, thread: ThreadId) -> u32 {
        let origin = self
            .members
            .get(&thread.pid)
            .and_then(|member| member.origin.as_ref());
        match (u32::try_from(thread.tid), origin) {
            (Ok(tid), Some(origin)) => origin.tid(thread.pid as u32, tid),
            (Ok(tid @ ..=MAX_REAL_ID), None) => tid,
            _ => self
                .made_up_id(Track::Thread(thread))
                .unwrap_or(thread.tid as u32),
        }
    }

    fn made_up_id(&mut self, track: Track) -> Option<u32> {
        let count = self.made_up_ids.len();
        let has_room = count < MAX_MADE_UP_IDS || self.made_up_ids.contains_key(&track);
        self.dropped += u64::from(!has_room);
        has_room.then(|| {
            *self
                .made_up_ids
                .entry(track)
                .or_insert(MAX_REAL_ID + 1 + count as u32)
        })
    }

    pub fn finish(mut self, file_name: &str, collector: &mut Collector) {
        for (thread, name) in std::mem::take(&mut self.thread_names) {
            let tid = self.tid(thread);
            self.name_thread(thread.pid, tid, &collector.text(name));
        }
        for (
            pid,
            Member {
                mut job, origin, ..
            },
        ) in self.members
        {
            job.process.pid = pid as u32;
            if let Some(origin) = origin {
                origin.restore(&mut job.process);
            }
            job.finish(file_name, collector);
        }
    }
}
