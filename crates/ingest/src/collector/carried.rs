//! Takes back the rows that one of our exports [carried](lanescope_model::carried) beside its
//! events.
//!
//! A reader gives each record with any lane of the process that it was stored with. The few that
//! describe a process are applied to its owner. The others wait in a file, and come before the
//! process's own batches.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use lanescope_model::carried::{CarriedLoss, CarriedProcess, Identity, Record, Row, SpanPlace};
use lanescope_model::{Device, HostClock, Loss, Pause, Pauses, Process, ProcessId, Thread};
use lanescope_spill::{BLOCK_ROWS, Block, Spool};
use rustc_hash::FxHashSet;

use super::{Lane, Owner, OwnerId};
use crate::MAX_TIME_NS;

/// A block of records is written once it has this much text.
const BLOCK_BYTES: usize = 1 << 20;

/// Whom a record belongs to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Lane(Lane),
    /// A process that has no events in the file, and so no lane.
    Guest(Identity),
}

/// What was carried for one holder, or for all lanes of a process.
#[derive(Default)]
struct Share {
    /// There are several where a format has one process for a pid, and an exec made more.
    processes: Vec<CarriedProcess>,
    devices: Vec<Device>,
    /// The pauses that the format itself has. Like all its events, they count from the owner's
    /// `base_ns`.
    own_pauses: Vec<Pause>,
    rows: ProcessRows,
}

/// What is added to one process's own rows.
#[derive(Default)]
pub struct ProcessRows {
    /// One of our exports wrote the process, so its spans' arguments may hold more than arguments.
    pub is_ours: bool,
    pub threads: Vec<Thread>,
    pub pauses: Vec<Pause>,
    pub unfinished: FxHashSet<SpanPlace>,
    /// Each is a list of records, as JSON.
    pub blocks: Vec<Block>,
}

#[derive(Default)]
pub struct Carried {
    shares: BTreeMap<Holder, Share>,
    /// The losses are a set, since each file of a job repeats those of the whole run.
    losses: BTreeSet<CarriedLoss>,
    clocks: Vec<HostClock>,
    spool: Spool,
    pending: Vec<String>,
    pending_holder: Option<Holder>,
    pending_bytes: usize,
    pub has_records: bool,
    /// How many records could not be read.
    pub damaged: u64,
}

/// What [`Carried::finish`] gives.
pub struct Restored {
    /// The pauses of each process, on the clock of its events.
    pub pauses: Vec<Pauses>,
    pub losses: Vec<Loss>,
    pub clocks: Vec<HostClock>,
    pub rows: CarriedRows,
}

fn parse(json: &str) -> Option<Record> {
    let mut record: Record = serde_json::from_str(json).ok()?;
    let is_interval = !matches!(record.row, Row::Samples(_) | Row::Backlog(_));
    let times = record.row.times_mut();
    let runs_backwards =
        is_interval && matches!(&times[..], [start_ns, end_ns, ..] if start_ns > end_ns);
    let is_sound = !runs_backwards
        && times
            .iter()
            .all(|time_ns| time_ns.unsigned_abs() <= MAX_TIME_NS);
    is_sound.then_some(record)
}

impl Carried {
    pub fn add(&mut self, lane: Lane, json: &str) -> io::Result<()> {
        let Some(record) = parse(json) else {
            self.damaged += 1;
            return Ok(());
        };
        self.has_records = true;
        let holder = record.guest.map_or(Holder::Lane(lane), Holder::Guest);
        let share = self.shares.entry(holder).or_default();
        match record.row {
            Row::Processes(process) => share.processes.push(process),
            Row::Threads(thread) => share.rows.threads.push(thread),
            Row::Devices(device) => share.devices.push(device),
            Row::Pauses(pause) => share.rows.pauses.push(pause),
            Row::UnfinishedSpans(place) => _ = share.rows.unfinished.insert(place),
            Row::Losses(loss) => _ = self.losses.insert(loss),
            Row::Clocks(clock) if self.clocks.contains(&clock) => {}
            Row::Clocks(clock) => self.clocks.push(clock),
            _ => return self.spill(holder, json),
        }
        Ok(())
    }

    /// For a pause that is an event of the format's own. It is only noted, so that self times leave
    /// it out.
    pub fn note_pause(&mut self, lane: Lane, pause: Pause) {
        self.shares
            .entry(Holder::Lane(lane))
            .or_default()
            .own_pauses
            .push(pause);
    }

    fn spill(&mut self, holder: Holder, json: &str) -> io::Result<()> {
        let is_full = self.pending.len() == BLOCK_ROWS || self.pending_bytes > BLOCK_BYTES;
        if is_full || self.pending_holder != Some(holder) {
            self.flush()?;
        }
        self.pending_holder = Some(holder);
        self.pending_bytes += json.len();
        self.pending.push(json.into());
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(holder) = self.pending_holder.take() {
            self.shares
                .entry(holder)
                .or_default()
                .rows
                .blocks
                .push(self.spool.write(&self.pending)?);
            self.pending.clear();
            self.pending_bytes = 0;
        }
        Ok(())
    }

    fn processes_of<'a>(&'a self, lanes: &'a [Lane]) -> impl Iterator<Item = &'a CarriedProcess> {
        lanes
            .iter()
            .filter_map(|lane| self.shares.get(&Holder::Lane(*lane)))
            .flat_map(|share| &share.processes)
    }

    /// Whether the owner comes from one of our exports, which says itself what it lacks.
    pub fn has_process_of(&self, owner: &Owner) -> bool {
        self.processes_of(&owner.lanes).next().is_some()
    }

    /// The start and end of each process that was carried for the owner, on the clock of its
    /// events.
    pub fn lifetimes<'a>(&'a self, owner: &'a Owner) -> impl Iterator<Item = [i64; 2]> {
        let processes = self.processes_of(&owner.lanes);
        processes.map(|process| {
            [
                process.start_ns - owner.base_ns,
                process.end_ns - owner.base_ns,
            ]
        })
    }

    /// Gives each owner what was carried of its process, and adds the processes that have no
    /// events.
    pub fn describe(
        &mut self,
        owners: &mut Vec<Owner>,
        mut new_lane: impl FnMut() -> Lane,
    ) -> io::Result<()> {
        self.flush()?;
        let guests = self
            .shares
            .extract_if(.., |holder, _| matches!(holder, Holder::Guest(_)));
        for (_, share) in guests.collect::<Vec<_>>() {
            let Some(&CarriedProcess {
                start_ns, end_ns, ..
            }) = share.processes.last()
            else {
                continue;
            };
            let lane = new_lane();
            let process = Process {
                start_ns,
                end_ns,
                ..Process::default()
            };
            owners.push(Owner {
                process,
                lanes: vec![lane],
                ..Owner::default()
            });
            self.shares.insert(Holder::Lane(lane), share);
        }
        let positions = self.positions(owners);
        for (position, owner) in owners.iter_mut().enumerate() {
            let Some(carried) = self.processes_of(&owner.lanes).last() else {
                continue;
            };
            let parent = carried
                .parent
                .and_then(|parent| positions.get(&parent))
                .copied();
            owner.parent = parent
                .filter(|parent| *parent != position)
                .map(OwnerId)
                .or(owner.parent);
            let process = &mut owner.process;
            process.pid = carried.identity.pid();
            process.host.clone_from(&carried.host);
            process.rank = carried.rank;
            process.exit = carried.exit;
            process.has_vanished = carried.has_vanished;
            process.kept_from_ns = carried.kept_from_ns;
            process.cores = carried.cores;
            process.is_own_recording = carried.is_own_recording;
            if let Some(command) = &carried.command {
                process.command = command.as_str().into();
            }
        }
        Ok(())
    }

    /// Where each carried process is among the owners.
    fn positions(&self, owners: &[Owner]) -> BTreeMap<Identity, usize> {
        let mut positions = BTreeMap::new();
        for (position, owner) in owners.iter().enumerate() {
            positions.extend(
                self.processes_of(&owner.lanes)
                    .map(|process| (process.identity, position)),
            );
        }
        positions
    }

    /// Call it after [`Self::describe`], with the owners in their final order.
    pub fn finish(mut self, owners: &mut [Owner]) -> Restored {
        let positions = self.positions(owners);
        let losses = self.losses.into_iter().map(|CarriedLoss { owner, loss }| {
            let position = owner.and_then(|identity| positions.get(&identity));
            Loss {
                process: position.map(|position| owners[*position].process.id),
                ..loss
            }
        });
        let losses = losses.collect();
        let mut namesakes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (identity, position) in &positions {
            let namesake = Namesake {
                id: owners[*position].process.id,
                start_ns: identity.start_ns(),
            };
            let exported_id = identity.exported_id();
            namesakes.entry(exported_id).or_default().push(namesake);
        }
        let mut pauses = Vec::new();
        let mut by_process = Vec::new();
        for owner in owners {
            let mut share = Share::default();
            owner
                .lanes
                .iter()
                .filter_map(|lane| self.shares.remove(&Holder::Lane(*lane)))
                .for_each(|more| share.merge(more));
            share.rows.is_ours = !share.processes.is_empty();
            remove_replaced(&mut owner.threads, &share.rows.threads, |thread| thread.tid);
            remove_replaced(&mut owner.devices, &share.devices, |device| {
                device.device.clone()
            });
            owner.devices.extend(share.devices);
            share
                .own_pauses
                .extend(share.rows.pauses.iter().map(|pause| Pause {
                    start_ns: pause.start_ns - owner.base_ns,
                    end_ns: pause.end_ns - owner.base_ns,
                }));
            pauses.push(Pauses::new(share.own_pauses));
            by_process.push(share.rows);
        }
        Restored {
            pauses,
            losses,
            clocks: self.clocks,
            rows: CarriedRows {
                spool: self.spool,
                by_process,
                namesakes,
            },
        }
    }
}

impl Share {
    fn merge(&mut self, more: Self) {
        self.processes.extend(more.processes);
        self.rows.threads.extend(more.rows.threads);
        self.devices.extend(more.devices);
        self.own_pauses.extend(more.own_pauses);
        self.rows.pauses.extend(more.rows.pauses);
        self.rows.unfinished.extend(more.rows.unfinished);
        self.rows.blocks.extend(more.rows.blocks);
    }
}

/// A carried row takes the place of the one that the reader made of the same thread or device.
fn remove_replaced<T, K: Ord>(rows: &mut Vec<T>, carried: &[T], key: impl Fn(&T) -> K) {
    let replaced: BTreeSet<_> = carried.iter().map(&key).collect();
    rows.retain(|row| !replaced.contains(&key(row)));
}

/// The rows that were carried for each process.
pub struct CarriedRows {
    spool: Spool,
    pub by_process: Vec<ProcessRows>,
    /// The processes that had each id when they were exported. A folder may hold files of several
    /// traces, so there may be more than one.
    namesakes: BTreeMap<ProcessId, Vec<Namesake>>,
}

struct Namesake {
    id: ProcessId,
    start_ns: i64,
}

impl CarriedRows {
    /// Returns the records of one of the `blocks` of `owner`. Where a row refers to an id that
    /// several processes had, it means the one that started nearest to its owner.
    pub fn read(&self, block: Block, owner: &Process) -> io::Result<Vec<Record>> {
        let renumber = |exported_id| {
            let namesakes = self.namesakes.get(&exported_id)?.iter();
            let nearest =
                namesakes.min_by_key(|namesake| namesake.start_ns.abs_diff(owner.start_ns));
            nearest.map(|namesake| namesake.id)
        };
        let texts = self.spool.read::<String>(block)?;
        let mut records: Vec<_> = texts.iter().filter_map(|json| parse(json)).collect();
        records.retain_mut(|record| record.row.renumber_processes(renumber));
        Ok(records)
    }
}
