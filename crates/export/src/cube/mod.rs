//! Cube 4, Score-P's call-path profile: a tar file with `anchor.xml`, and two files for each
//! metric.

mod anchor;
mod metrics;

use std::io::{self, Read, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_analysis::nesting::{Item, Kind, Playback};
use lanescope_model::{Batch, FileRequest, Loss, Pause, Pauses, Process, Site, SpanKind};
use lanescope_otf2::meaning::Work;
use lanescope_spill::{Block, ScratchFile, Spool};
use lanescope_store::Trace;

use self::metrics::{METRICS, Matrix};
use crate::Pass;
use crate::locations::{DEFAULT_MACHINE, Locations, Owner};
use crate::profile::measure::{Bytes, Measure, Note};
use crate::profile::settings::Settings;
use crate::profile::{self, Tree};
use crate::regions::Regions;
use crate::{LeftOut, destination, fates, notes};

const TAR_BLOCK_LEN: u64 = 512;

#[derive(Clone, Debug)]
pub struct Options {
    /// Deeper calls become one node, `COLLAPSE`.
    pub max_depth: usize,
    /// The name for the root of the system tree.
    pub machine: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_depth: 100,
            machine: None,
        }
    }
}

/// Writes the profile of the whole trace. Returns the rows that had no place.
pub fn write(trace: &Trace, path: &Path, options: &Options) -> Result<LeftOut> {
    write_within(trace, &crate::WHOLE, path, options)
}

/// Writes one `.cubex` file, with the default options.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    write_within(trace, window, path, &Options::default())
}

fn write_within(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    path: &Path,
    options: &Options,
) -> Result<LeftOut> {
    destination::file(path, |out| {
        let (tree, mut sums) =
            profile::grow(|tree| Sums::of(trace, window, options.max_depth, tree))?;
        sums.groups
            .sort_by(|a, b| (&a.host, a.rank).cmp(&(&b.host, b.rank)));
        let profile = Profile {
            program: trace
                .processes()
                .first()
                .map(Process::program_name)
                .unwrap_or_default(),
            machine: options.machine.as_deref().unwrap_or(DEFAULT_MACHINE).into(),
            troubles: notes::troubles(trace, &sums.losses),
            tree,
            sums,
        };
        profile.write(out)?;
        profile
            .sums
            .regions
            .check()
            .and(profile.sums.settings.check())?;
        Ok(profile.sums.left_out)
    })
}

/// A process, which Cube calls a location group.
struct Group {
    host: String,
    name: String,
    rank: Option<u32>,
    locations: Vec<Location>,
}

/// A thread, a stream, or a side track of one.
struct Location {
    name: String,
    is_stream: bool,
    /// Where the location's pairs of a node and its cell lie in [`Sums::cells`].
    cells: Block,
}

struct Profile {
    program: String,
    machine: String,
    /// The trace's losses and failed processes, if it has any.
    troubles: Option<serde_json::Value>,
    tree: Tree,
    sums: Sums,
}

/// What one measurement of the trace gives, beside the tree.
#[derive(Default)]
struct Sums {
    regions: Regions,
    settings: Settings,
    groups: Vec<Group>,
    cells: Spool,
    losses: Vec<Loss>,
    left_out: LeftOut,
}

impl Sums {
    fn of(
        trace: &Trace,
        window: &RangeInclusive<i64>,
        max_depth: usize,
        tree: &mut Tree,
    ) -> Result<Self> {
        let mut sums = Self {
            losses: trace.known_losses().to_vec(),
            ..Self::default()
        };
        sums.left_out
            .add_tables(&fates::CUBE, &trace.header_batch());
        trace
            .processes()
            .iter()
            .try_for_each(|process| sums.add(trace, process, window, max_depth, tree))?;
        Ok(sums)
    }

    fn add(
        &mut self,
        trace: &Trace,
        process: &Process,
        window: &RangeInclusive<i64>,
        max_depth: usize,
        tree: &mut Tree,
    ) -> Result<()> {
        let (mut locations, mut playback) = Locations::new(process);
        let master = locations.master();
        let mut pauses = Vec::new();
        Pass::over_process(trace, process.id, window)
            .with_dropped_time_as_pause()
            .each_batch(|batch| {
                locations.learn(batch);
                pauses.extend_from_slice(&batch.pauses);
                self.losses.extend_from_slice(&batch.losses);
                self.left_out.add_tables(&fates::CUBE, batch);
                Ok(self.add_items(batch, &mut playback)?)
            })?;
        self.add_pauses(&Pauses::new(pauses), &master, &mut playback)?;
        let Some(process_times_ns) = locations.times_ns(&playback) else {
            return Ok(());
        };
        let host = process.host.clone();
        let name = locations.group_name();
        let rank = locations.rank;
        let mut group = Group {
            host,
            name,
            rank,
            locations: Vec::new(),
        };
        // Cube derives a node's own time from its children, so a pause is a child, and is not taken
        // off.
        let no_pauses = Pauses::default();
        playback.play(|player| {
            let track = player.track;
            let mut measure = Measure::new(tree, max_depth, &no_pauses);
            player.play(&mut measure)?;
            let is_master = track.owner == master && track.side == 0;
            let times_ns = if is_master {
                process_times_ns
            } else {
                [track.start_ns, track.end_ns]
            };
            let cells = measure.finish(times_ns, is_master, &mut self.left_out)?;
            group.locations.push(Location {
                name: locations.name(track),
                is_stream: track.owner.device().is_some(),
                cells: self.cells.write(&Vec::from_iter(cells))?,
            });
            Ok(())
        })?;
        self.groups.push(group);
        Ok(())
    }

    /// Puts each pause on the master thread, and on every other thread that lived through some of
    /// it.
    fn add_pauses(
        &mut self,
        pauses: &Pauses,
        master: &Owner,
        playback: &mut Playback<Owner, Note>,
    ) -> io::Result<()> {
        let threads = playback
            .tracks()
            .iter()
            .filter(|track| matches!(track.owner, Owner::Thread(_)));
        let lifetimes = threads.map(|track| {
            let lifetime = if track.owner == *master {
                crate::WHOLE
            } else {
                track.start_ns..=track.end_ns
            };
            (track.owner.clone(), lifetime)
        });
        let lifetimes: Vec<_> = lifetimes.collect();
        for Pause { start_ns, end_ns } in pauses.iter() {
            let region = self.regions.number(
                &Site::named("MEASUREMENT OFF"),
                Work::Span(SpanKind::Marker),
            );
            for (owner, lifetime) in &lifetimes {
                let start_ns = start_ns.max(*lifetime.start());
                let end_ns = end_ns.min(*lifetime.end());
                if start_ns <= end_ns {
                    playback.push(owner, Item::span(Kind::Marker, region, start_ns, end_ns))?;
                }
            }
        }
        Ok(())
    }

    fn add_items(&mut self, batch: &Batch, playback: &mut Playback<Owner, Note>) -> io::Result<()> {
        for span in &batch.spans {
            let region = self
                .regions
                .of_site(&batch.sites, span.site, Work::Span(span.kind));
            playback.push(&Owner::Thread(span.tid), Item::of_span(span, region))?;
        }
        for op in &batch.device_ops {
            let region = self
                .regions
                .of_site(&batch.sites, op.site, Work::Op(op.kind));
            playback.push(
                &Owner::of_op(op),
                Item::span(Kind::Op, region, op.start_ns, op.end_ns),
            )?;
        }
        for parameter in &batch.parameters {
            let setting = Note::Setting(self.settings.of(parameter));
            playback.push(
                &Owner::Thread(parameter.tid),
                Item::point(parameter.time_ns, setting),
            )?;
        }
        // As in Score-P, bytes count in the call that sends them, and in the one that completes
        // their receipt.
        for message in batch.messages.iter().filter(|message| !message.cancelled) {
            let sent = Note::Bytes(Bytes {
                sent: message.sent_bytes,
                ..Bytes::default()
            });
            playback.push(
                &Owner::Thread(message.tid),
                Item::point(message.start_ns, sent),
            )?;
            let received = Note::Bytes(Bytes {
                received: message.received_bytes,
                ..Bytes::default()
            });
            let owner = Owner::Thread(message.wait.map_or(message.tid, |wait| wait.tid));
            playback.push(
                &owner,
                Item::end_point(message.blocked_from_ns(), message.end_ns, received),
            )?;
        }
        for op in &batch.file_ops {
            let bytes = match (op.request, op.bytes()) {
                (FileRequest::Read { .. }, Some(read)) => Bytes {
                    read,
                    ..Bytes::default()
                },
                (_, Some(written)) => Bytes {
                    written,
                    ..Bytes::default()
                },
                (_, None) => continue,
            };
            playback.push(
                &Owner::Thread(op.tid),
                Item::point(op.start_ns, Note::Bytes(bytes)),
            )?;
        }
        Ok(())
    }
}

impl Profile {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for (id, metric) in METRICS.iter().enumerate() {
            if let Some(matrix) = Matrix::of(metric, self)? {
                let index = matrix.index();
                add_member(out, &format!("{id}.index"), index.len() as u64, |out| {
                    out.write_all(&index)
                })?;
                add_member(out, &format!("{id}.data"), matrix.data_len(), |out| {
                    matrix.write_data(out)
                })?;
            }
        }
        // A tar header has the member's length, so the XML is first written to a temporary file.
        let mut xml = ScratchFile::default();
        anchor::write(self, &mut xml)?;
        add_member(out, "anchor.xml", xml.size_bytes(), |out| {
            xml.pieces().try_for_each(|piece| out.write_all(&piece?))
        })?;
        pad(out, 2 * TAR_BLOCK_LEN)
    }
}

/// Appends one member to the tar file. `tar::Builder` would need to seek, or to be given a reader.
fn add_member(
    out: &mut dyn Write,
    name: &str,
    len: u64,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = tar::Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(0o644);
    header.set_size(len);
    header.set_cksum();
    out.write_all(header.as_bytes())?;
    write(out)?;
    pad(out, len.next_multiple_of(TAR_BLOCK_LEN) - len)
}

fn pad(out: &mut dyn Write, len: u64) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(len), out).map(drop)
}
