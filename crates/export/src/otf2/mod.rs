//! OTF2 in Score-P's layout: all processes in one archive, written one after the other.

mod archive;
mod communicators;
mod files;
mod items;
mod location;
mod mpi;
mod process;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_model::carried::Row;
use lanescope_model::{Process, ProcessId};
use lanescope_otf2::codes::{group, node_domain, paradigm};
use lanescope_otf2::{Definition, Paths, UNDEFINED};
use lanescope_store::Trace;
use rustc_hash::FxHashMap;

pub use self::archive::{Archive, Start};
use self::communicators::Communicators;
use self::files::Files;
use self::items::Items;
pub use self::location::{Note, TrackWriter};
pub use self::mpi::Routes;
use self::process::ProcessWriter;
use crate::Pass;
use crate::left_out::{self, LeftOut};
use crate::locations::{DEFAULT_MACHINE, Locations};
use crate::notes::{Notes, Purpose};
use crate::{destination, fates};

/// Groups are defined after each so many regions, and a name that comes again gets a second group.
/// So a group fits in a chunk.
const REGIONS_PER_ROUND: u32 = 1 << 18;
/// Readers open a file for each location, so rows that overlap without end cannot each get one.
pub const TOO_MANY_AT_ONCE: &str = "over 512 overlap on one thread or stream";

/// Writes the archive whose anchor is `anchor`, such as `DIR/traces.otf2`, in place of any earlier
/// one of that name. `machine` names the root of the system tree. Returns the rows that had no
/// place.
pub fn write(trace: &Trace, anchor: &Path, machine: Option<&str>) -> Result<LeftOut> {
    write_within(
        trace,
        &crate::WHOLE,
        anchor,
        machine.unwrap_or(DEFAULT_MACHINE),
        Purpose::StandIn,
    )
}

/// `path` is the anchor, or the folder that is to hold it.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    let write =
        |anchor: &Path| write_within(trace, window, anchor, DEFAULT_MACHINE, Purpose::Export);
    if Paths::is_anchor(path) {
        write(path)
    } else {
        destination::shared_folder(path, || write(&path.join("traces.otf2")))
    }
}

fn write_within(
    trace: &Trace,
    window: &RangeInclusive<i64>,
    anchor: &Path,
    machine: &str,
    purpose: Purpose,
) -> Result<LeftOut> {
    let time_ns = trace.start_ns();
    let wall_ns = trace.clock_offsets().wall_ns;
    let start = Start {
        time_ns,
        date_ns: (wall_ns != 0).then(|| time_ns.saturating_add(wall_ns)),
    };
    let mut left_out = LeftOut::default();
    Archive::write(anchor, machine, start, |archive| {
        let mut writer = Writer::new(archive, machine, purpose);
        trace
            .processes()
            .iter()
            .try_for_each(|process| writer.add(trace, process, window))?;
        writer.finish(trace).map(|counts| left_out = counts)
    })?;
    Ok(left_out)
}

struct Writer<'a> {
    archive: &'a mut Archive,
    machine: u32,
    hosts: FxHashMap<String, u32>,
    groups: FxHashMap<ProcessId, u32>,
    items: Items,
    files: Files,
    communicators: Communicators,
    purpose: Purpose,
    /// The notes of the processes that get no location group.
    guests: Notes,
    left_out: LeftOut,
}

impl<'a> Writer<'a> {
    fn new(archive: &'a mut Archive, machine: &str, purpose: Purpose) -> Self {
        let machine = archive.node(machine, "machine", UNDEFINED);
        archive.define(Definition::SystemNodeDomain {
            node: machine,
            domain: node_domain::MACHINE,
        });
        Self {
            archive,
            machine,
            hosts: FxHashMap::default(),
            groups: FxHashMap::default(),
            items: Items::default(),
            files: Files::default(),
            communicators: Communicators::default(),
            purpose,
            guests: Notes::default(),
            left_out: LeftOut::default(),
        }
    }

    fn node(&mut self, host: &str) -> u32 {
        *self.hosts.entry(host.into()).or_insert_with(|| {
            let node = self.archive.node(host, "node", self.machine);
            self.archive.define(Definition::SystemNodeDomain {
                node,
                domain: node_domain::SHARED_MEMORY,
            });
            node
        })
    }

    fn add(
        &mut self,
        trace: &Trace,
        process: &Process,
        window: &RangeInclusive<i64>,
    ) -> Result<()> {
        let ((mut locations, mut script), mut routes) =
            (Locations::new(process), Routes::default());
        let node = self.node(&process.host);
        let mut notes = Notes::new(trace, process, window);
        Pass::over_process(trace, process.id, window)
            .with_dropped_time_as_pause()
            .each_batch(|batch| {
                locations.learn(batch);
                batch
                    .communicators
                    .iter()
                    .for_each(|communicator| routes.learn(communicator));
                self.items
                    .add(batch, &locations.master(), self.archive, &mut script)?;
                batch
                    .messages
                    .iter()
                    .try_for_each(|message| routes.add(message, self.archive, &mut script))?;
                batch
                    .file_ops
                    .iter()
                    .try_for_each(|op| self.files.add(op, node, self.archive, &mut script))?;
                notes.add_context(trace, batch);
                self.left_out.add_tables(&fates::OTF2, batch);
                let failed_opens = batch
                    .file_ops
                    .iter()
                    .filter(|op| op.descriptor.is_none())
                    .count();
                self.left_out.add(
                    left_out::Rows::some("file_ops", "opens that failed"),
                    failed_opens as u64,
                );
                Ok(())
            })?;
        self.files.define_handles(self.archive);
        notes.retain(|row| !matches!(row, Row::Pauses(_)));
        if let Some(times_ns) = locations.times_ns(&script) {
            let parent = process
                .parent
                .and_then(|parent| self.groups.get(&parent))
                .copied();
            let writer = ProcessWriter::new(self.archive, locations, times_ns, node, parent);
            let group = writer.group;
            self.groups.insert(process.id, group);
            writer.write(
                script,
                &mut routes,
                &mut self.communicators,
                &mut self.left_out,
            )?;
            notes
                .iter()
                .for_each(|record| self.archive.store_record(group, &record.to_json()));
        } else {
            self.guests.host(process, notes, self.purpose);
        }
        routes.count_left_out(&mut self.left_out);
        Ok(())
    }

    fn finish(mut self, trace: &Trace) -> Result<LeftOut> {
        self.guests.add_whole_trace(trace);
        if self.purpose == Purpose::Export {
            self.guests.add_left_out(trace, &self.left_out);
        }
        if let Some(first_group) = self.groups.values().min() {
            self.guests
                .iter()
                .for_each(|record| self.archive.store_record(*first_group, &record.to_json()));
        }
        self.communicators.define(self.archive, self.machine)?;
        let mut groups = BTreeMap::<String, Vec<u64>>::new();
        let define_groups = |archive: &mut Archive, groups: &mut BTreeMap<String, Vec<u64>>| {
            for (name, members) in std::mem::take(groups) {
                archive.group(&name, group::REGIONS, paradigm::USER, members);
            }
        };
        for (id, region) in (0_u32..).zip(self.items.regions.iter()) {
            self.archive
                .region(id, &region, region.paradigm_and_role())?;
            if let Some(name) = region.group() {
                groups.entry(name.into()).or_default().push(id.into());
            }
            if (id + 1).is_multiple_of(REGIONS_PER_ROUND) {
                define_groups(self.archive, &mut groups);
            }
        }
        define_groups(self.archive, &mut groups);
        self.items.regions.check()?;
        Ok(self.left_out)
    }
}
