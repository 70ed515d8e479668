//! Reads OTF2 archives: Score-P's, rocprofv3's and our own.
//!
//! The global definitions are read first, into the `catalog`, and then the locations, a process at
//! a time.

mod catalog;
mod files;
mod local;
mod location;
mod mpi;
mod pairs;
mod process;
mod ranks;
mod regions;
mod stack;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use lanescope_model::LossCode;
use lanescope_model::Progress;
use lanescope_otf2::meaning::{CREATOR, Fact};
use lanescope_otf2::{Anchor, BadAnchor, Paths};
use rustc_hash::FxHashMap;

use self::catalog::{Catalog, DefinitionKind};
use self::local::Local;
use self::location::Location;
use self::process::{Member, Process};
use self::ranks::Ranks;
use self::regions::Regions;
use crate::collector::Collector;
use crate::files::{Counted, Input};
use crate::{COPY_AGAIN, Error, Result};

const MAX_ANCHOR_LEN: u64 = 1 << 20;

/// Returns the files that are read with an anchor. A file that is no anchor has none.
pub fn files_beside(anchor: &Path) -> Vec<PathBuf> {
    if !Paths::is_anchor(anchor) {
        return Vec::new();
    }
    let paths = Paths::of(anchor);
    let entries = paths.folder.read_dir().into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .chain([paths.definitions])
        .collect()
}

/// What the locations of an archive share.
struct Reader<'a> {
    collector: &'a mut Collector,
    anchor: Anchor,
    paths: Paths,
    progress: Progress,
    ranks: Ranks,
    regions: Regions,
    /// The number of files that were damaged. The fields after it count events that were left out.
    damaged: u64,
    without_table: u64,
    unpaired: u64,
    undefined: u64,
    too_deep: u64,
}

pub fn read(input: &Input, collector: &mut Collector) -> Result<()> {
    let paths = Paths::of(&input.path);
    let anchor = read_anchor(input)?;
    let definitions =
        open(&paths.definitions, &input.progress).map_err(|cause| Error::Unreadable {
            path: paths.definitions.clone(),
            cause,
        })?;
    let mut catalog =
        Catalog::read(definitions, anchor.definition_chunk_len).map_err(Error::Spill)?;
    if catalog.is_damaged {
        let files = files_beside(&input.path);
        let locations = files
            .iter()
            .filter_map(|path| Paths::location_of(path.file_name()?.to_str()?));
        locations.for_each(|id| catalog.assume_location(id));
    }
    let mut reader = Reader {
        ranks: Ranks::new(&catalog, anchor.creator.starts_with(CREATOR), collector),
        collector,
        anchor,
        paths,
        progress: input.progress.clone(),
        regions: Regions::default(),
        damaged: (catalog.is_damaged || catalog.ticks_per_second == 0).into(),
        without_table: 0,
        unpaired: 0,
        undefined: 0,
        too_deep: 0,
    };
    reader
        .read_processes(&catalog, &input.name)
        .map_err(Error::Spill)?;
    for (code, count, reason, fix) in [
        (
            LossCode::Damaged,
            reader.damaged,
            "files of the archive are missing, cut short or damaged; the rest was read",
            COPY_AGAIN,
        ),
        (
            LossCode::NotRead,
            reader.without_table,
            "events that no table holds, such as samples, locks and RMA, were left out",
            "",
        ),
        (
            LossCode::SpansInexact,
            reader.unpaired,
            "events lack the one that should begin or end them",
            "",
        ),
        (
            LossCode::NotRead,
            reader.undefined,
            "events of communicators or metrics that are not defined were skipped",
            "",
        ),
        (
            LossCode::EventsDropped,
            reader.too_deep,
            "regions that lie too deep were skipped",
            "",
        ),
        (
            LossCode::NamesMissing,
            catalog.dropped,
            "definitions beyond 128 MiB of them were skipped",
            "",
        ),
    ] {
        reader
            .collector
            .lose(code, format!("{}: {reason}", input.name), count, fix);
    }
    Ok(())
}

fn read_anchor(input: &Input) -> Result<Anchor> {
    let mut bytes = Vec::new();
    let read = input
        .content()?
        .take(MAX_ANCHOR_LEN)
        .read_to_end(&mut bytes);
    read.map_err(|cause| Error::Unreadable {
        path: input.path.clone(),
        cause,
    })?;
    Anchor::from_bytes(&bytes).map_err(|bad| {
        let (what, fix) = match bad {
            BadAnchor::Damaged => ("has a damaged anchor file", COPY_AGAIN),
            BadAnchor::BigEndian => (
                "is big-endian",
                "read and write it again with the OTF2 library on this machine",
            ),
            BadAnchor::Compressed => ("is compressed", "write it again without compression"),
            BadAnchor::Sion => (
                "is kept in SIONlib's containers",
                "record again with SCOREP_TRACING_USE_SION=false",
            ),
        };
        Error::Otf2 {
            path: input.path.clone(),
            what,
            fix,
        }
    })
}

/// Opens a plain file. A pipe in its place would never end.
fn open(path: &Path, progress: &Progress) -> io::Result<Counted> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    Ok(Counted(File::open(path)?, progress.clone()))
}

impl Reader<'_> {
    fn read_processes(&mut self, catalog: &Catalog, label: &str) -> io::Result<()> {
        let mut owners = FxHashMap::default();
        for (group, members) in process::members(catalog) {
            let mut process = Process::new(group, catalog, &self.ranks);
            members
                .into_iter()
                .try_for_each(|member| self.read_location(member, &mut process, catalog))?;
            for json in catalog.records(group) {
                process.job.carry(&json, self.collector)?;
            }
            self.unpaired += process.requests.unpaired() + process.transfers.unpaired();
            process.job.parent = process
                .creator
                .and_then(|creator| owners.get(&creator))
                .copied();
            owners.extend(
                process
                    .job
                    .finish(label, self.collector)
                    .map(|owner| (group, owner)),
            );
        }
        Ok(())
    }

    fn read_location(
        &mut self,
        member: Member,
        process: &mut Process,
        catalog: &Catalog,
    ) -> io::Result<()> {
        let Ok(events) = open(&self.paths.events(member.id), &self.progress) else {
            self.damaged += u64::from(member.events > 0);
            return Ok(());
        };
        let mut local = Local::new(catalog);
        // Not every writer makes this file.
        match open(&self.paths.local_definitions(member.id), &self.progress) {
            Ok(definitions) => local.read(definitions, self.anchor.definition_chunk_len),
            Err(cause) => local.is_damaged = cause.kind() != io::ErrorKind::NotFound,
        }
        self.damaged += u64::from(local.is_damaged);
        let identity = process.identify(member, catalog, self.collector);
        let chunk_len = self.anchor.event_chunk_len;
        // In our own archives, a location's name is not its thread's.
        let own_name = catalog
            .properties(DefinitionKind::Location, member.id)
            .text(Fact::Name, catalog);
        let name = own_name.or_else(|| {
            catalog
                .text(member.name)
                .filter(|_| !self.anchor.creator.starts_with(CREATOR))
        });
        let name = name.filter(|_| identity.is_thread);
        let mut location = Location::new(catalog, self, process, local, identity);
        let is_whole = location.read(events, chunk_len)?;
        let tid = location.tid;
        self.damaged += u64::from(!is_whole);
        process
            .job
            .thread_names
            .extend(name.map(|name| (tid, name.into())));
        Ok(())
    }
}
