//! Tells a thread's work from its imports and its waiting, for the tables of `report` and
//! `diff`.
//!
//! Most calls are too short to hold a wait, and far too many to sort. So their self times are summed
//! as they come, and `imports` and `stretches` divide them up on the way. Only the long calls are
//! sorted by time with the waits, in `waiting`. `apart` then judges which waits hold nobody up.

pub mod apart;
mod ended;
mod imports;
mod stretches;
mod waiting;

use lanescope_knowledge::role::{self, Role};
use lanescope_model::{Sample, SiteCache, Sites};
use serde::{Deserialize, Serialize};

pub use self::imports::Imports;
pub use self::stretches::{SelfByStretch, Stretches};
pub use self::waiting::{Piece, Waiting};

/// A number that the caller gives to each function.
pub type FunctionId = u64;

/// What a thread does for as long as it is in a call.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Work,
    Import,
    /// It waits until another thread or process has something for it.
    Idle,
    /// It waits for a device or for other ranks, perhaps by spinning.
    Synchronize,
}

impl Purpose {
    pub fn of(role: Role) -> Self {
        match role {
            Role::Import => Self::Import,
            Role::Wait | Role::WaitForProcess => Self::Idle,
            Role::Sync | Role::Collective | Role::CollectiveCall => Self::Synchronize,
            _ => Self::Work,
        }
    }
}

/// Whether a sample with this purpose found its thread idle. A sample does not say what a thread
/// waited for, so only a main thread's wait is taken to hold the program up.
pub fn is_idle(sample: &Sample, purpose: Purpose, main_tid: u32) -> bool {
    purpose == Purpose::Idle
        || (purpose == Purpose::Work && !sample.on_cpu && sample.tid != main_tid)
}

/// Judges samples by the functions on their stacks.
#[derive(Default)]
pub struct SamplePurposes(SiteCache<Purpose>);

impl SamplePurposes {
    /// Returns the sample's purpose, and the position on its stack of the function that decides it.
    /// For work, that is the leaf.
    pub fn of(&mut self, sample: &Sample, sites: &Sites) -> (Purpose, usize) {
        let leaf = sample.functions.len().saturating_sub(1);
        let mut found = (Purpose::Work, leaf);
        for (position, function) in sample.functions.iter().enumerate() {
            let purpose = self.0.get(sites, *function, |site| {
                let file = site.file.as_deref().unwrap_or_default();
                Purpose::of(role::of_sampled(&site.name, file, site.is_library))
            });
            // A runtime's threads wait in it, but they also run the program's code from it. So they
            // are idle only if they spin in the runtime itself, or block in a library below it.
            match purpose {
                Purpose::Import | Purpose::Synchronize => return (purpose, position),
                Purpose::Idle if sample.on_cpu && position < leaf => {}
                Purpose::Idle if found.0 == Purpose::Work => found = (purpose, position),
                Purpose::Work if !sites[*function].is_library => found = (purpose, leaf),
                Purpose::Idle | Purpose::Work => {}
            }
        }
        found
    }
}
