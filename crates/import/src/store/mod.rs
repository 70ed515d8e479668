//! Turns events in any order into tables. One sort, by lane and time, nests the spans; a second, by
//! correlation, joins each op to its launch.

mod carried;
mod names;
mod nesting;
mod rows;
mod source;
mod teams;

use std::cmp::Reverse;
use std::io;

use lanescope_spill::{Block, Keyed, Sorter, Spool};
use lanescope_trace::{
    ClockOffsets, Contents, Device, LossCode, Losses, Pause, Pauses, Process, ProcessId, Site, Thread,
};
use serde::{Deserialize, Serialize};

use self::carried::{Carried, Restored};
pub use self::names::Name;
use self::names::Names;
pub use self::rows::{DIRECTIONS, Event, MessageFacts, OpFacts, Setting, SpanFacts, What};
use self::rows::{Nesting, Row};
use self::source::Writer;
pub use self::teams::{Membership, Team};
use crate::COPY_AGAIN;

/// A thread or a stream. Whose it is may be known only at the end of the file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane(u32);

#[derive(Clone, Copy)]
pub struct OwnerId(usize);

/// A process, with all that the file says of it. The store sets its id and its times.
#[derive(Default)]
pub struct Owner {
    pub process: Process,
    pub parent: Option<OwnerId>,
    pub membership: Option<Membership>,
    pub threads: Vec<Thread>,
    pub devices: Vec<Device>,
    pub lanes: Vec<Lane>,
    /// Is added to every time.
    pub base_ns: i64,
    /// A cut took its base, so another file's stands in.
    pub borrows_base: bool,
}

struct LaneFacts {
    tid: u32,
    start_ns: i64,
    end_ns: i64,
}

#[derive(Default)]
pub struct Store {
    names: Names,
    lanes: Vec<LaneFacts>,
    owners: Vec<Owner>,
    events: Sorter<OnLane>,
    arguments: Spool,
    carried: Carried,
    losses: Losses,
}

#[derive(Serialize, Deserialize)]
struct OnLane(Lane, Event);

impl Keyed for OnLane {
    type Key = (Lane, i64, Reverse<i64>);

    fn key(&self) -> Self::Key {
        (self.0, self.1.start_ns, Reverse(self.1.end_ns))
    }
}

/// An op, or a span that may have launched one.
#[derive(Serialize, Deserialize)]
struct Correlated {
    process: u32,
    correlation: u64,
    row: Row,
}

impl Keyed for Correlated {
    type Key = (u32, u64, bool, i64);

    /// The outermost launch comes first.
    fn key(&self) -> Self::Key {
        (self.process, self.correlation, matches!(self.row.event.what, What::Op(_)), self.row.event.start_ns)
    }
}

impl Store {
    pub fn name(&mut self, site: Site) -> Name {
        self.names.add(site)
    }

    pub fn text(&self, name: Name) -> &str {
        &self.names[name].name
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    /// Every lane that gets an event must be given to an owner.
    pub fn add_lane(&mut self, tid: u32) -> Lane {
        new_lane(&mut self.lanes, tid)
    }

    pub fn add_event(&mut self, lane: Lane, event: Event) -> io::Result<()> {
        self.widen(lane, event.start_ns, event.end_ns);
        if let What::Pause = event.what {
            self.carried.note_pause(lane, Pause { start_ns: event.start_ns, end_ns: event.end_ns });
        }
        self.events.push(OnLane(lane, event))
    }

    /// Takes a [record](lanescope_trace::carried::Record) as JSON, for the process that the lane will be given to.
    pub fn carry(&mut self, lane: Lane, json: &str) -> io::Result<()> {
        self.carried.add(lane, json)
    }

    pub fn has_carried_rows(&self) -> bool {
        self.carried.has_records
    }

    /// Has the lane's process last for at least this time.
    pub fn widen(&mut self, lane: Lane, start_ns: i64, end_ns: i64) {
        let facts = &mut self.lanes[lane.0 as usize];
        (facts.start_ns, facts.end_ns) = (facts.start_ns.min(start_ns), facts.end_ns.max(end_ns));
    }

    /// Keeps a span's, in the form of [`lanescope_trace::arguments`].
    pub fn arguments(&mut self, bytes: &[u8]) -> io::Result<Option<Block>> {
        (!bytes.is_empty()).then(|| self.arguments.write(bytes)).transpose()
    }

    /// Comes after its events. One that has none is left out.
    pub fn add_owner(&mut self, mut owner: Owner) -> Option<OwnerId> {
        let lanes = owner.lanes.iter().map(|lane| &self.lanes[lane.0 as usize]);
        let lifetimes = lanes.map(|lane| [lane.start_ns, lane.end_ns]).chain(self.carried.lifetimes(&owner));
        let [start_ns, end_ns] =
            lifetimes.fold([i64::MAX, i64::MIN], |all, one| [all[0].min(one[0]), all[1].max(one[1])]);
        (start_ns <= end_ns).then(|| {
            (owner.process.start_ns, owner.process.end_ns) = (start_ns, end_ns);
            self.owners.push(owner);
            OwnerId(self.owners.len() - 1)
        })
    }

    /// An empty `fix` is none.
    pub fn lose(&mut self, code: LossCode, reason: String, count: u64, fix: &'static str) {
        self.losses.add(None, code, &reason, count, fix);
    }

    pub fn lose_rest_if(&mut self, is_cut: bool, file_name: &str) {
        let reason = format!("{file_name} is cut short or damaged; it was read up to there");
        self.lose(LossCode::Damaged, reason, is_cut.into(), COPY_AGAIN);
    }

    pub fn finish(self, size_bytes: u64) -> io::Result<Contents> {
        let Self { names, mut lanes, mut owners, events, arguments, mut carried, mut losses } = self;
        let base_ns = owners.iter().map(|owner| owner.base_ns).max().unwrap_or(0);
        for owner in &mut owners {
            if owner.borrows_base {
                owner.base_ns = base_ns;
            }
            owner.process.start_ns += owner.base_ns;
            owner.process.end_ns += owner.base_ns;
        }
        carried.describe(&mut owners, || new_lane(&mut lanes, 0))?;
        losses.add(
            None,
            LossCode::Damaged,
            "rows that an export carried are damaged, and were skipped",
            carried.damaged,
            COPY_AGAIN,
        );
        let mut owners = in_order(owners);
        let Restored { pauses, losses: carried_losses, clocks, rows: carried_rows } =
            carried.finish(&mut owners);
        let mut homes: Vec<_> = lanes.iter().map(|lane| (0, lane.tid)).collect();
        for owner in &owners {
            owner.lanes.iter().for_each(|lane| homes[lane.0 as usize].0 = owner.process.id.0);
        }

        let mut writer = Writer::new(owners.len());
        let correlated = nest(events, &homes, &pauses, &names, &mut writer)?;
        link(correlated, &mut writer)?;

        losses.add(None, LossCode::NamesMissing, "names over 64 KiB were cut", names.cut, "");
        losses.add(
            None,
            LossCode::NamesMissing,
            "the trace has too many distinct names; later ones are (unknown)",
            names.dropped,
            "",
        );
        Ok(Contents {
            processes: owners.iter().map(|owner| owner.process.clone()).collect(),
            losses: [carried_losses, losses.into_rows()].concat(),
            size_bytes,
            clock_offsets: ClockOffsets::default(),
            clocks,
            source: carried_rows.after(writer.finish(names, arguments, owners, size_bytes)?),
        })
    }
}

fn new_lane(lanes: &mut Vec<LaneFacts>, tid: u32) -> Lane {
    lanes.push(LaneFacts { tid, start_ns: i64::MAX, end_ns: i64::MIN });
    Lane(lanes.len() as u32 - 1)
}

/// Sorts them by their start, and numbers their processes.
fn in_order(owners: Vec<Owner>) -> Vec<Owner> {
    let mut owners: Vec<_> = owners.into_iter().enumerate().collect();
    owners.sort_by_key(|(_, owner)| (owner.process.start_ns, owner.process.rank, owner.process.pid));
    let mut ids = vec![ProcessId::default(); owners.len()];
    (0..).zip(&owners).for_each(|(id, (added, _))| ids[*added] = ProcessId(id));
    let numbered = |(added, mut owner): (usize, Owner)| {
        (owner.process.id, owner.process.parent) = (ids[added], owner.parent.map(|parent| ids[parent.0]));
        owner
    };
    owners.into_iter().map(numbered).collect()
}

/// Writes all but the ops that have a correlation. `homes` has each lane's process and tid.
fn nest(
    events: Sorter<OnLane>,
    homes: &[(u32, u32)],
    pauses: &[Pauses],
    names: &Names,
    writer: &mut Writer,
) -> io::Result<Sorter<Correlated>> {
    let mut correlated = Sorter::default();
    let (mut thread, mut current, mut process) = (nesting::Thread::default(), None, 0);
    events.drain(|OnLane(lane, event)| {
        if current.replace(lane) != Some(lane) {
            std::mem::take(&mut thread)
                .close_until(i64::MAX)
                .try_for_each(|row| writer.push(process, row))?;
        }
        let tid;
        (process, tid) = homes[lane.0 as usize];
        thread.close_until(event.start_ns).try_for_each(|row| writer.push(process, row))?;
        let recorded_ns = pauses[process as usize].recorded_ns(event.start_ns, event.end_ns);
        let nesting = Nesting { self_ns: recorded_ns, ..Nesting::default() };
        let alone = Row { tid, event, nesting };
        match event.what {
            What::Span(span) if !span.detached => {
                let row = thread.open(tid, event, span, recorded_ns, names);
                span.correlation
                    .map_or(Ok(()), |correlation| correlated.push(Correlated { process, correlation, row }))
            }
            What::Op(OpFacts { correlation: Some(correlation), .. }) => {
                correlated.push(Correlated { process, correlation, row: alone })
            }
            _ => writer.push(process, alone),
        }
    })?;
    thread.close_until(i64::MAX).try_for_each(|row| writer.push(process, row))?;
    Ok(correlated)
}

fn link(correlated: Sorter<Correlated>, writer: &mut Writer) -> io::Result<()> {
    let (mut current, mut launch) = (None, None);
    correlated.drain(|Correlated { process, correlation, mut row }| {
        if current.replace((process, correlation)) != Some((process, correlation)) {
            launch = None;
        }
        match &mut row.event.what {
            What::Span(span) => {
                launch.get_or_insert(((row.tid, row.event.start_ns), span.location));
                return Ok(());
            }
            What::Op(op) if let Some((call, location)) = launch => {
                (op.launch, op.location) = (Some(call), op.location.or(location));
            }
            _ => {}
        }
        writer.push(process, row)
    })
}
