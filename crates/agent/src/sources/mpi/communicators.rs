//! Gives each communicator an id that all its ranks agree on, with no message between them: all
//! members take part in making it, so each has made the same number with those members before.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use lanescope_format::loss::LossCode;
use lanescope_format::record::Record;
use lanescope_format::record::mpi::{CommunicatorId, Members};
use lanescope_format::shared_hash;
use rustc_hash::FxHashMap;

use super::abi::{Handle, Library};
use crate::core::guard::lock;
use crate::core::recorder::{PerProcess, Thread, report_once};

/// The most lists of members that are counted. Ranks that forget them at different times disagree
/// on later ids, which is reported.
const MAX_COUNTED: usize = 1 << 20;

#[derive(Clone)]
pub struct Communicator {
    pub id: CommunicatorId,
    /// This process's rank in the local group.
    pub rank: usize,
    /// The world rank of each member of the local group.
    pub local: Arc<[u32]>,
    /// The world ranks of the remote group, for an intercommunicator.
    pub remote: Option<Arc<[u32]>>,
    /// How many collectives this rank has begun on it.
    pub collectives: Arc<AtomicU64>,
}

#[derive(Default)]
struct Communicators {
    by_handle: FxHashMap<Handle, Arc<Communicator>>,
    /// How many communicators have been made with each list of members, by its hash.
    made: FxHashMap<u64, u64>,
}

static COMMUNICATORS: PerProcess<Mutex<Communicators>> = PerProcess::new();

impl Communicator {
    /// Returns the world ranks of the group that the communicator's calls address.
    pub fn peers(&self) -> &[u32] {
        self.remote.as_ref().unwrap_or(&self.local)
    }

    pub fn own_world_rank(&self) -> Option<u32> {
        self.local.get(self.rank).copied()
    }

    pub fn world_rank(&self, peer: c_int) -> Option<u32> {
        self.peers()
            .get(usize::try_from(peer).ok()?)
            .copied()
            .filter(|rank| *rank != u32::MAX)
    }

    /// Returns a communicator that has been met. This asks nothing of the library, so the handle
    /// may be a bad one.
    pub fn if_known(handle: Handle) -> Option<Arc<Self>> {
        lock(COMMUNICATORS.get()).by_handle.get(&handle).cloned()
    }

    pub fn of(library: &Library, handle: Handle) -> Option<Arc<Self>> {
        Self::if_known(handle).or_else(|| Self::add(library, handle))
    }

    /// Asks the library about a communicator, and registers it.
    pub fn add(library: &Library, handle: Handle) -> Option<Arc<Self>> {
        let Some([world, own]) = library.predefined() else {
            report_once!(
                LossCode::CollectivesMissing,
                "MPI messages were not recorded: the program uses only sessions",
                "call MPI_Init too"
            );
            return None;
        };
        let (local, remote) = library.members(handle, world)?;
        let id = [(world, CommunicatorId::WORLD), (own, CommunicatorId::SELF)]
            .into_iter()
            .find(|(predefined, _)| *predefined == handle);
        let rank = library.rank(handle)?;
        let communicator = Self {
            id: CommunicatorId::WORLD,
            rank,
            local: local.into(),
            remote: remote.map(Arc::from),
            collectives: Arc::default(),
        };
        Some(communicator.add_as(handle, id.map(|(_, id)| id)))
    }

    /// Registers the communicator under `handle`, and records its members. With no `id`, it gets
    /// the next one for its list of members.
    pub fn add_as(mut self, handle: Handle, id: Option<CommunicatorId>) -> Arc<Self> {
        self.collectives = Arc::default();
        let mut members = self.local.to_vec();
        if let Some(remote) = &self.remote {
            members.extend(remote.iter());
            members.sort_unstable();
        }
        members.retain(|rank| *rank != u32::MAX);
        let mut known = lock(COMMUNICATORS.get());
        if known.made.len() == MAX_COUNTED {
            known.made.clear();
            report_once!(
                LossCode::CollectivesMissing,
                "communicators after the first million may not match across ranks",
                "reuse communicators"
            );
        }
        self.id = id.unwrap_or_else(|| {
            let count = known.made.entry(shared_hash(&members)).or_default();
            *count += 1;
            // The ids below 2 are those of the predefined communicators.
            CommunicatorId(shared_hash((&members, *count)).max(2))
        });
        let id = self.id;
        let rank = self.own_world_rank().unwrap_or(0);
        let this = known
            .by_handle
            .entry(handle)
            .insert_entry(Arc::new(self))
            .get()
            .clone();
        drop(known);
        let mut runs = Members::runs_of(&members).peekable();
        while let Some(members) = runs.next() {
            Thread::current().write(Record::Communicator {
                id,
                rank,
                members,
                has_more: runs.peek().is_some(),
            });
        }
        this
    }

    pub fn remove(handle: Handle) -> Option<Arc<Self>> {
        lock(COMMUNICATORS.get()).by_handle.remove(&handle)
    }
}
