//! Decides which process each track belongs to.
//!
//! In plain Chrome JSON a pid is a process. Kineto gives each device a pid of its own, and writes
//! one process to a file, so there a rank is a process.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use lanescope_model::{Device, LossCode, Process, Thread};

use super::dialect::Description;
use super::labels::Labels;
use crate::collector::{Collector, Lane, Owner};

/// What the document says beside its events.
#[derive(Default)]
pub struct Header {
    pub file_name: String,
    pub base_ns: i64,
    pub is_cut: bool,
    pub samples: u64,
    pub has_system_events: bool,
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

/// What has been seen on one track.
pub struct TrackContents {
    pub lane: Lane,
    pub spans: u64,
    pub has_launches: bool,
    pub device: Option<String>,
}

/// The tid of the track that holds the rows which our export carries for a pid. No thread has it.
const CARRIER: u32 = u32::MAX;

#[derive(Default)]
pub struct Owners {
    pub is_kineto: bool,
    tracks: BTreeMap<Track, TrackContents>,
}

impl Owners {
    pub fn contents_of(&mut self, track: Track, collector: &mut Collector) -> &mut TrackContents {
        self.tracks.entry(track).or_insert_with(|| TrackContents {
            lane: collector.add_lane(track.tid),
            spans: 0,
            has_launches: false,
            device: None,
        })
    }

    /// Takes a row that one of our exports carried for the pid, as JSON.
    pub fn carry(&mut self, pid: u32, json: &str, collector: &mut Collector) -> io::Result<()> {
        let lane = self
            .contents_of(
                Track {
                    rank: None,
                    pid,
                    tid: CARRIER,
                },
                collector,
            )
            .lane;
        collector.carry(lane, json)
    }

    /// Forgets all events, and keeps the carried rows.
    pub fn with_only_carriers(mut self) -> Self {
        self.tracks.retain(|track, _| track.tid == CARRIER);
        Self {
            is_kineto: false,
            ..self
        }
    }

    /// Groups the tracks into processes. Each takes the pid of its main track: the one that
    /// launches, or else has the most spans.
    pub fn finish(
        self,
        header: &Header,
        labels: &Labels,
        descriptions: &BTreeMap<u32, Description>,
        collector: &mut Collector,
    ) {
        let borrows_base = self.is_kineto && header.is_cut && header.base_ns == 0;
        let reason = "may have lost its baseTimeNanoseconds in the cut; another file's stands in, if any has one";
        collector.lose(
            LossCode::ClocksDisagree,
            format!("{} {reason}", header.file_name),
            borrows_base.into(),
            "",
        );
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (track, contents) in &self.tracks {
            let key = if self.is_kineto {
                (track.rank.or(header.rank), None)
            } else {
                (header.rank, Some(track.pid))
            };
            groups.entry(key).or_default().push((track, contents));
        }
        for ((rank, _), tracks) in groups {
            // MTIA puts some calls under the device's pid.
            let device_pids: BTreeSet<_> = tracks
                .iter()
                .filter(|(_, contents)| contents.device.is_some())
                .map(|(track, _)| track.pid)
                .collect();
            let callers = tracks
                .iter()
                .filter(|(_, contents)| contents.has_launches)
                .map(|(track, _)| track.pid);
            let launchers: BTreeSet<_> = callers.filter(|pid| !device_pids.contains(pid)).collect();
            let reason =
                "has launches of several processes and no ranks, so ops may have the wrong launch";
            collector.lose(
                LossCode::DeviceOpsInexact,
                format!("{} {reason}", header.file_name),
                (launchers.len() > 1).into(),
                "give a folder with a file for each rank",
            );
            let main = tracks
                .iter()
                .max_by_key(|(_, contents)| (contents.has_launches, contents.spans));
            let pid = main
                .filter(|(_, contents)| contents.spans > 0 || !self.is_kineto)
                .map(|(track, _)| track.pid);
            let description = pid.and_then(|pid| descriptions.get(&pid));

            let threads = tracks
                .iter()
                .filter(|(_, contents)| contents.spans > 0)
                .filter_map(|(track, _)| {
                    let name = match description {
                        Some(description) => description
                            .thread_names
                            .get(&track.tid)
                            .filter(|name| !name.is_empty())?,
                        None => labels.thread_name(track.pid, track.tid)?,
                    };
                    Some(Thread {
                        tid: track.tid,
                        name: name.into(),
                    })
                });
            let used_devices: BTreeSet<_> = tracks
                .iter()
                .flat_map(|(_, contents)| &contents.device)
                .collect();
            let devices = (header.device_names.iter())
                .filter(|(device, name)| used_devices.contains(device) && !name.is_empty())
                .chain(
                    description
                        .iter()
                        .flat_map(|description| &description.product_names),
                )
                .map(|(device, name)| Device {
                    device: device.as_str().into(),
                    name: name.clone(),
                });
            let command = pid
                .filter(|_| description.is_none())
                .and_then(|pid| labels.process_name(pid));
            let mut process = Process {
                host: description
                    .map_or(&header.host, |description| &description.host)
                    .clone(),
                pid: pid.unwrap_or(0),
                rank: rank.or(description.and_then(|description| description.rank)),
                command: command.unwrap_or(&header.file_name).into(),
                ..Process::default()
            };
            if let Some(origin) = labels.origins.get(&process.pid) {
                origin.restore(&mut process);
            }
            collector.add_owner(Owner {
                process,
                threads: threads.collect(),
                devices: devices.collect(),
                lanes: tracks.iter().map(|(_, contents)| contents.lane).collect(),
                base_ns: header.base_ns,
                borrows_base,
                ..Owner::default()
            });
        }
    }
}
