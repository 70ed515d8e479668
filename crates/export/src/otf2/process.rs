//! Writes one process's location groups and locations.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use lanescope_analysis::nesting::{Playback, Player, Track};
use lanescope_otf2::codes::{location, location_group};
use lanescope_otf2::meaning::Fact;
use lanescope_otf2::{Attributes, Event, UNDEFINED, UNDEFINED_64, Value};
use rustc_hash::FxHashMap;

use super::archive::Archive;
use super::communicators::Communicators;
use super::location::{Note, TrackWriter};
use super::mpi::Routes;
use crate::left_out::{LeftOut, Rows};
use crate::locations::{Locations, Owner};

/// Further words of a command are left out, so that its event fits in a chunk. The group's property
/// has the whole command.
const MAX_ARGUMENTS: usize = 4096;

/// The two events that begin and end a thread, around all its others.
struct Lifetime {
    times_ns: [i64; 2],
    attributes: Attributes,
    begin: Event,
    end: Event,
}

pub struct ProcessWriter<'a> {
    archive: &'a mut Archive,
    locations: Locations<'a>,
    times_ns: [i64; 2],
    node: u32,
    pub group: u32,
    device_groups: FxHashMap<Arc<str>, u32>,
    /// The locations of the process's threads, the master's first.
    threads: Vec<u64>,
}

impl<'a> ProcessWriter<'a> {
    pub fn new(
        archive: &'a mut Archive,
        locations: Locations<'a>,
        times_ns: [i64; 2],
        node: u32,
        parent: Option<u32>,
    ) -> Self {
        let name = locations.group_name();
        let process = locations.process;
        let group = archive.location_group(
            &name,
            location_group::PROCESS,
            node,
            parent.unwrap_or(UNDEFINED),
        );
        let command = archive.text(&process.command);
        archive.group_property(group, Fact::Command, command);
        if let Some(rank) = process.rank {
            archive.group_property(group, Fact::Rank, Value::Unsigned(rank.into()));
        }
        Self {
            archive,
            locations,
            times_ns,
            node,
            group,
            device_groups: FxHashMap::default(),
            threads: Vec::new(),
        }
    }

    pub fn write(
        mut self,
        playback: Playback<Owner, Note>,
        routes: &mut Routes,
        communicators: &mut Communicators,
        left_out: &mut LeftOut,
    ) -> Result<()> {
        let job = self
            .locations
            .rank
            .map(|rank| (routes.join(rank, self.times_ns, communicators), rank));
        playback.play(|player| {
            if player.track.is_nested() {
                return self.write_track(player, routes, communicators.next_id());
            }
            let table = if player.track.owner.device().is_some() {
                "device_ops"
            } else {
                "spans"
            };
            player
                .skip()
                .map(|count| left_out.add(Rows::some(table, super::TOO_MANY_AT_ONCE), count))
        })?;
        if let Some((job, rank)) = job {
            communicators.set_master(job, rank, self.threads[0]);
        }
        if self.threads.len() > 1 {
            communicators.add_threads(self.threads);
        }
        Ok(())
    }

    /// `threads` is the communicator of the process's threads.
    fn write_track(
        &mut self,
        player: Player<Owner, Note>,
        routes: &mut Routes,
        threads: u32,
    ) -> io::Result<()> {
        let track = player.track;
        let name = self.locations.name(track);
        let lifetime = self.lifetime(track, threads);
        let group = track
            .owner
            .device()
            .map_or(self.group, |device| self.device_group(device));
        let kind = match track.owner {
            Owner::Thread(_) => location::THREAD,
            Owner::Stream { .. } => location::STREAM,
            Owner::Counters { .. } => location::METRIC,
        };
        let id = self.archive.location(&name, kind, group, |location| {
            lifetime.iter().try_for_each(|ends| {
                location.write(ends.times_ns[0], &ends.attributes, &ends.begin)
            })?;
            player.play(&mut TrackWriter { location, routes })?;
            lifetime
                .iter()
                .try_for_each(|ends| location.write(ends.times_ns[1], &[], &ends.end))
        })?;
        self.threads.extend(lifetime.map(|_| id));
        match track.owner {
            Owner::Thread(tid) => {
                self.archive
                    .location_property(id, Fact::Tid, Value::Unsigned(tid.into()));
                if let Some(name) = self.locations.thread_names.get(&tid) {
                    let name = self.archive.text(name);
                    self.archive.location_property(id, Fact::Name, name);
                }
            }
            Owner::Stream { stream, .. } => {
                self.archive
                    .location_property(id, Fact::Stream, Value::Unsigned(stream))
            }
            Owner::Counters { .. } => {}
        }
        Ok(())
    }

    fn lifetime(&mut self, track: &Track<Owner>, threads: u32) -> Option<Lifetime> {
        let (Owner::Thread(tid), 0) = (&track.owner, track.side) else {
            return None;
        };
        let process = self.locations.process;
        let number = self.locations.thread_numbers.of(*tid) as u64;
        if number > 0 {
            return Some(Lifetime {
                times_ns: [track.start_ns, track.end_ns],
                attributes: vec![self.archive.number(Fact::Tid, *tid)],
                begin: Event::ThreadBegin { threads, number },
                // No thread was seen to wait for it.
                end: Event::ThreadEnd {
                    threads,
                    number: UNDEFINED_64,
                },
            });
        }
        let words = process.command.words();
        let mut words: Vec<_> = words
            .iter()
            .take(MAX_ARGUMENTS)
            .map(|word| self.archive.string(word))
            .collect();
        Some(Lifetime {
            times_ns: self.times_ns,
            attributes: vec![self.archive.number(Fact::Pid, process.pid)],
            begin: Event::ProgramBegin {
                name: words.remove(0),
                arguments: words,
            },
            end: Event::ProgramEnd {
                status: process.exit.map_or(i64::MIN, i64::from),
            },
        })
    }

    fn device_group(&mut self, device: &Arc<str>) -> u32 {
        *self.device_groups.entry(device.clone()).or_insert_with(|| {
            let name = format!("Device {device}");
            let group = self.archive.location_group(
                &name,
                location_group::ACCELERATOR,
                self.node,
                self.group,
            );
            let product = self
                .locations
                .product_names
                .get(device)
                .map(|name| (Fact::Name, name.as_str()));
            for (fact, text) in [(Fact::Device, &**device)].into_iter().chain(product) {
                let text = self.archive.text(text);
                self.archive.group_property(group, fact, text);
            }
            group
        })
    }
}
