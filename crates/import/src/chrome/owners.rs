//! Decides which process each lane belongs to. In plain Chrome JSON a pid is a process. Kineto gives each
//! device a pid of its own, and writes one process to a file, so there a rank is a process.

use std::collections::{BTreeMap, BTreeSet};

use lanescope_trace::{Device, LossCode, Process, Thread};
use rustc_hash::FxHashMap;

use crate::MAX_REAL_ID;
use crate::own_export::Origin;
use crate::store::{Lane, Owner, Store};

const MAX_ENTRIES: usize = 1 << 18;
const MAX_LABEL_LEN: usize = 4096;

/// What stands around the events.
#[derive(Default)]
pub struct Header {
    pub file_name: String,
    pub base_ns: i64,
    pub is_cut: bool,
    pub samples: u64,
    pub rank: Option<u32>,
    pub host: String,
    pub device_names: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Track {
    pub rank: Option<u32>,
    pub pid: u32,
    pub tid: u32,
}

pub struct Use {
    pub lane: Lane,
    pub spans: u64,
    pub has_launches: bool,
    pub device: Option<String>,
}

#[derive(Default)]
pub struct Owners {
    pub is_kineto: bool,
    made_up_ids: FxHashMap<String, u32>,
    tracks: BTreeMap<Track, Use>,
    process_names: FxHashMap<u32, String>,
    pub origins: FxHashMap<u32, Origin>,
    thread_names: FxHashMap<(u32, u32), String>,
}

fn label(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LABEL_LEN)]
}

impl Owners {
    pub fn is_full(&self) -> bool {
        self.made_up_ids.len() + self.tracks.len() + self.process_names.len() + self.thread_names.len()
            > MAX_ENTRIES
    }

    pub fn id(&mut self, text: &str) -> u32 {
        let text = if text.is_empty() { "0" } else { label(text) };
        let known =
            text.parse().ok().filter(|id| *id <= MAX_REAL_ID).or_else(|| self.made_up_ids.get(text).copied());
        known.unwrap_or_else(|| {
            let id = MAX_REAL_ID + 1 + self.made_up_ids.len() as u32;
            *self.made_up_ids.entry(text.into()).or_insert(id)
        })
    }

    pub fn name_process(&mut self, pid: u32, name: &str, origin: &str) {
        self.origins.extend(Origin::parse(label(origin)).map(|origin| (pid, origin)));
        self.process_names.insert(pid, label(name).into());
    }

    pub fn name_thread(&mut self, pid: u32, tid: u32, name: &str) {
        self.thread_names.insert((pid, tid), label(name).into());
    }

    pub fn thread_name(&self, pid: u32, tid: u32) -> Option<&str> {
        self.thread_names.get(&(pid, tid)).map(String::as_str)
    }

    pub fn use_of(&mut self, track: Track, store: &mut Store) -> &mut Use {
        self.tracks.entry(track).or_insert_with(|| Use {
            lane: store.add_lane(track.tid),
            spans: 0,
            has_launches: false,
            device: None,
        })
    }

    pub fn finish(self, header: &Header, store: &mut Store) {
        let borrows_base = self.is_kineto && header.is_cut && header.base_ns == 0;
        let reason =
            "may have lost its baseTimeNanoseconds in the cut; another file's stands in, if any has one";
        store.lose(
            LossCode::ClocksDisagree,
            format!("{} {reason}", header.file_name),
            borrows_base.into(),
            "",
        );
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (track, used) in &self.tracks {
            let key = if self.is_kineto {
                (track.rank.or(header.rank), None)
            } else {
                (header.rank, Some(track.pid))
            };
            groups.entry(key).or_default().push((track, used));
        }
        let written_ids: FxHashMap<_, _> = self.made_up_ids.iter().map(|(text, id)| (*id, text)).collect();
        for ((rank, _), tracks) in groups {
            let launchers: BTreeSet<_> =
                tracks.iter().filter(|(_, it)| it.has_launches).map(|(it, _)| it.pid).collect();
            if launchers.len() > 1 {
                let reason =
                    "has launches of several processes and no ranks, so ops may have the wrong launch";
                store.lose(
                    LossCode::DeviceOpsInexact,
                    format!("{} {reason}", header.file_name),
                    1,
                    "give a folder with a file for each rank",
                );
            }
            let main = tracks.iter().max_by_key(|(_, used)| (used.has_launches, used.spans));
            let pid = main.filter(|(_, used)| used.spans > 0 || !self.is_kineto).map(|(track, _)| track.pid);
            let command = pid.and_then(|pid| self.process_names.get(&pid).or(written_ids.get(&pid).copied()));
            let threads = tracks.iter().filter(|(_, used)| used.spans > 0).filter_map(|(track, _)| {
                let name =
                    self.thread_names.get(&(track.pid, track.tid)).or(written_ids.get(&track.tid).copied());
                Some(Thread { tid: track.tid, name: name?.clone() })
            });
            let devices: BTreeSet<_> = tracks.iter().flat_map(|(_, used)| &used.device).collect();
            let devices = devices.into_iter().filter_map(|device| {
                let name = header.device_names.get(device).filter(|name| !name.is_empty())?;
                Some(Device { device: device.as_str().into(), name: name.clone() })
            });
            let mut process = Process {
                host: header.host.clone(),
                pid: pid.unwrap_or(0),
                rank,
                command: command.unwrap_or(&header.file_name).clone(),
                ..Process::default()
            };
            if let Some(origin) = self.origins.get(&process.pid) {
                origin.restore(&mut process);
            }
            store.add_owner(Owner {
                parent: None,
                membership: None,
                process,
                threads: threads.collect(),
                devices: devices.collect(),
                lanes: tracks.iter().map(|(_, used)| used.lane).collect(),
                base_ns: header.base_ns,
                borrows_base,
            });
        }
    }
}
