//! The communicators of all processes. They name their members by a place in one list of locations
//! for each paradigm, so they are defined last.

use std::io;
use std::sync::Arc;

use lanescope_otf2::codes::{group, location, location_group, paradigm, paradigm_class};
use lanescope_otf2::meaning::{MASTER_THREAD, RANK_PREFIX, SELF_COMMUNICATOR};
use lanescope_otf2::{Definition, UNDEFINED};
use rustc_hash::{FxHashMap, FxHashSet};

use super::archive::Archive;

pub const MAX_COMMUNICATORS: usize = 1 << 17;
/// The members of all distinct groups together.
pub const MAX_MEMBERS: usize = 1 << 22;

/// One `mpirun`. A run may hold several.
struct Job {
    size: usize,
    ranks: FxHashSet<u32>,
    end_ns: i64,
}

struct Communicator {
    name: Arc<str>,
    paradigm: u8,
    /// The members' places in the paradigm's list. `MPI_COMM_SELF` has none.
    members: Arc<[u64]>,
}

#[derive(Default)]
pub struct Communicators {
    all: Vec<Communicator>,
    ids: FxHashMap<(usize, Arc<str>), u32>,
    groups: FxHashSet<Arc<[u64]>>,
    members: usize,
    jobs: Vec<Job>,
    /// Each rank's place in MPI's list of locations, by its job and its rank.
    places: FxHashMap<(usize, u32), usize>,
    /// That list: each rank, with its master thread's location if it was recorded.
    ranks: Vec<(u32, Option<u64>)>,
    /// The list of locations for the paradigm of threads.
    threads: Vec<u64>,
}

impl Communicators {
    /// Returns the number of the job: the first of that size which lacks the rank, and still runs
    /// as it starts.
    pub fn join(&mut self, rank: u32, size: usize, [start_ns, end_ns]: [i64; 2]) -> usize {
        let awaits =
            |job: &Job| job.size == size && start_ns <= job.end_ns && !job.ranks.contains(&rank);
        let number = self.jobs.iter().position(awaits).unwrap_or_else(|| {
            self.jobs.push(Job {
                size,
                ranks: FxHashSet::default(),
                end_ns,
            });
            self.jobs.len() - 1
        });
        let job = &mut self.jobs[number];
        job.ranks.insert(rank);
        job.end_ns = job.end_ns.max(end_ns);
        number
    }

    fn place(&mut self, job: usize, rank: u32) -> usize {
        *self.places.entry((job, rank)).or_insert_with(|| {
            self.ranks.push((rank, None));
            self.ranks.len() - 1
        })
    }

    pub fn set_master(&mut self, job: usize, rank: u32, location: u64) {
        let place = self.place(job, rank);
        self.ranks[place].1 = Some(location);
    }

    /// Returns the id of a job's communicator, or `None` if there are too many.
    pub fn id(&mut self, job: usize, name: &Arc<str>, ranks: &[u32]) -> Option<u32> {
        let is_self = &**name == SELF_COMMUNICATOR;
        let key = (if is_self { 0 } else { job }, name.clone());
        if !self.ids.contains_key(&key)
            && self.all.len() < MAX_COMMUNICATORS
            && self.members < MAX_MEMBERS
        {
            let ranks = if is_self { &[] } else { ranks };
            let members: Arc<[u64]> = ranks
                .iter()
                .map(|rank| self.place(job, *rank) as u64)
                .collect();
            let members = self.groups.get(&members).cloned().unwrap_or(members);
            self.members += if self.groups.insert(members.clone()) {
                members.len()
            } else {
                0
            };
            self.ids.insert(key.clone(), self.all.len() as u32);
            self.all.push(Communicator {
                name: name.clone(),
                paradigm: paradigm::MPI,
                members,
            });
        }
        self.ids.get(&key).copied()
    }

    /// The id that the next call of [`Self::add_threads`] will use.
    pub fn next_id(&self) -> u32 {
        self.all.len() as u32
    }

    /// Adds the communicator of one process's threads.
    pub fn add_threads(&mut self, locations: Vec<u64>) {
        let members = (self.threads.len() as u64..)
            .take(locations.len())
            .collect();
        self.threads.extend(locations);
        self.all.push(Communicator {
            name: "Pthreads".into(),
            paradigm: paradigm::PTHREAD,
            members,
        });
    }

    /// A rank that was not recorded gets an empty location under the node `machine`.
    pub fn define(self, archive: &mut Archive, machine: u32) -> io::Result<()> {
        let mut empty_location = |rank| {
            let name = format!("{RANK_PREFIX}{rank}");
            let group = archive.location_group(&name, location_group::PROCESS, machine, UNDEFINED);
            archive.location(MASTER_THREAD, location::THREAD, group, |_| Ok(()))
        };
        let masters = self
            .ranks
            .iter()
            .map(|(rank, master)| master.map_or_else(|| empty_location(*rank), Ok));
        for (paradigm, name, class, locations) in [
            (
                paradigm::MPI,
                "MPI",
                paradigm_class::PROCESS,
                masters.collect::<io::Result<_>>()?,
            ),
            (
                paradigm::PTHREAD,
                "Pthread",
                paradigm_class::THREAD_CREATE_WAIT,
                self.threads,
            ),
        ] {
            if !locations.is_empty() {
                let name = archive.string(name);
                archive.define(Definition::Paradigm {
                    paradigm,
                    name,
                    class,
                });
                archive.group("", group::COMM_LOCATIONS, paradigm, locations);
            }
        }
        let mut groups = FxHashMap::default();
        for (
            id,
            Communicator {
                name,
                paradigm,
                members,
            },
        ) in (0..).zip(&self.all)
        {
            let kind = if &**name == SELF_COMMUNICATOR {
                group::COMM_SELF
            } else {
                group::COMM_GROUP
            };
            let group = *groups
                .entry((paradigm, kind, members))
                .or_insert_with(|| archive.group("", kind, *paradigm, members.to_vec()));
            let name = archive.string(name);
            archive.define(Definition::Comm {
                id,
                name,
                group,
                parent: UNDEFINED,
                flags: Some(0),
            });
        }
        Ok(())
    }
}
