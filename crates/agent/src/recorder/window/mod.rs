//! `--keep` and `--max-size`: saves a lane as [parts](lanescope_wire::parts), and lets the oldest go.

mod collectives;
mod facts;
mod restate;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use lanescope_wire::block::Segment;
use lanescope_wire::lane::{Identity, write_all_at};
use lanescope_wire::loss::LossCode;
use lanescope_wire::parts::{self, Part};
use lanescope_wire::pool::Pool;
use lanescope_wire::record::{Record, StreamId};
use lanescope_wire::saver::{Store, Tail};
use lanescope_wire::settings::Settings;
use lanescope_wire::time::{ClockPair, Ticks};
use lanescope_wire::trim;
use rustix::io::Errno;

use self::facts::Facts;
use self::restate::{Encoder, Event, Script};
use super::stacks::Stacks;
use crate::session::report_once;

pub struct Window {
    settings: &'static Settings,
    identity: &'static Identity,
    folder: PathBuf,
    part: Part,
    /// Open during a save only. Closing it is what shows it to the other hosts of an NFS.
    file: Option<File>,
    began: Instant,
    /// Where the part's own events begin, and how many bytes of them fill it.
    events_offset: u64,
    part_bytes: Option<u64>,
    /// The definitions in this part, and the length of the lane file that they will move to.
    names: Vec<Box<[u8]>>,
    archive_len: u64,
    facts: Facts,
    encoder: Encoder,
}

/// A process has its first part from its start, so that the others of its rank find it.
pub fn create_first_part(run: &Path, identity: &Identity, offset: u64) -> io::Result<()> {
    let folder = parts::folder_of(run, identity.rank);
    fs::create_dir_all(&folder)?;
    File::create(Part { stem: identity.file_stem(), offset }.path_in(&folder)).map(drop)
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl Window {
    pub fn new(settings: &'static Settings, identity: &'static Identity, offset: u64) -> Result<Self, Errno> {
        let mut facts = Facts::default();
        facts.last_switch = Some((identity.start.ticks, identity.paused));
        Ok(Self {
            settings,
            identity,
            folder: parts::folder_of(&settings.run_folder, identity.rank),
            part: Part { stem: identity.file_stem(), offset },
            file: None,
            began: Instant::now(),
            events_offset: offset,
            part_bytes: None,
            names: Vec::new(),
            archive_len: offset,
            facts,
            encoder: Encoder::new().map_err(errno)?,
        })
    }

    pub fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let mut options = File::options();
                options.write(true).create(true).truncate(false);
                self.file.insert(options.open(self.part.path_in(&self.folder)).map_err(errno)?)
            }
        };
        Tail { file: file.as_fd(), start: self.part.offset }.write(block, offset)
    }

    pub fn note(&mut self, segment: Segment, record: Record, bytes: &[u8], time: Ticks) {
        match record {
            Record::Site { .. } | Record::CodeSite { .. } | Record::Module { .. } | Record::Throttled(_) => {
                self.names.push(bytes.into())
            }
            _ => self.facts.add(segment, record, bytes, time),
        }
    }

    /// A process that is paused or has nothing new to save begins no part, and so keeps what led up to that.
    pub fn before_block(&mut self, stacks: &Stacks, pool: &Pool, lane: Tail, clock: ClockPair) {
        let filled = pool.lane_length() - self.events_offset;
        let keep = trim::keep(self.settings).filter(|_| self.facts.paused_since().is_none());
        let is_old = keep.is_some_and(|keep| self.began.elapsed() >= keep / trim::PARTS_PER_WINDOW);
        let is_due = filled > 0 && (is_old || self.part_bytes.is_some_and(|bytes| filled >= bytes));
        // If it fails, the present part goes on, and the save says what is wrong with the disk.
        if is_due && self.begin_part(stacks, pool, lane, clock).is_ok() || self.part_bytes.is_none() {
            self.part_bytes =
                Some(trim::trim(self.settings, self.identity, Some(&self.part.path_in(&self.folder))));
            if trim::share(self.settings, self.identity).is_some_and(|share| self.archive_len > share / 2) {
                report_once!(
                    LossCode::OptionIgnored,
                    "the names of a process's functions fill its share of --max-size, so the run may pass that",
                    "allow more, or record fewer ranks or functions",
                );
            }
        }
    }

    pub fn end_save(&mut self) {
        self.file = None;
    }

    fn begin_part(
        &mut self,
        stacks: &Stacks,
        pool: &Pool,
        mut lane: Tail,
        clock: ClockPair,
    ) -> io::Result<()> {
        let alone = |events| [(StreamId(0), Script { events, ..Script::default() })];
        if !self.names.is_empty() {
            let names = self.names.iter().map(|name| (clock.ticks, Event::Record(name[..].into()))).collect();
            let blocks = self.encoder.blocks(&alone(names), true, false, clock)?;
            lane.write(&blocks, self.archive_len)?;
            (self.archive_len, self.names) = (self.archive_len + blocks.len() as u64, Vec::new());
        }
        let pause = Vec::from_iter(self.facts.paused_since().map(|time| (time, Record::Pause.into())));
        let mut blocks = self.encoder.blocks(
            &[(StreamId(0), Script { events: pause, ..Script::default() })],
            true,
            true,
            clock,
        )?;
        blocks.extend(self.encoder.blocks(&restate::of_state(stacks, &self.facts), false, true, clock)?);

        let part = Part { offset: pool.lane_length(), ..self.part.clone() };
        let path = part.path_in(&self.folder);
        let file = File::create(&path)?;
        write_all_at(file.as_fd(), &blocks, 0).inspect_err(|_| _ = fs::remove_file(&path))?;
        pool.commit(blocks.len() as u64);
        (self.part, self.file, self.began, self.events_offset) =
            (part, Some(file), Instant::now(), pool.lane_length());
        Ok(())
    }
}
