//! The rows that say why a thread was not running, and who held it up.

pub use lanescope_format::record::waits::WaitKind;
use serde::{Deserialize, Serialize};

use crate::{ProcessId, SiteRef};

/// The thread that held the GIL or a lock, or that ended a wait by posting, writing or exiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Holder {
    pub process: ProcessId,
    pub tid: u32,
}

/// A stretch in which a thread did not run its own code. One thread's waits never overlap, and they
/// may come in any order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadWait {
    pub tid: u32,
    pub kind: WaitKind,
    pub start_ns: i64,
    pub end_ns: i64,
    /// The site is named after the call that blocked, such as `recv`. It is unknown for a core.
    pub site: SiteRef,
    /// The site gives the name, file and line of the user's function that was running.
    pub location: SiteRef,
    pub holder: Option<Holder>,
    /// For the GIL, the site gives the user's line that the holder was on. Otherwise it is unknown.
    pub holder_location: SiteRef,
    /// How many bytes the call read or wrote.
    pub bytes: Option<u64>,
    /// The site is named after the file's path or the peer's address. It may be unknown.
    pub target: SiteRef,
    /// The thread was still waiting when its process or the recording ended.
    pub unfinished: bool,
    /// The row stands for many short waits near this time. Its length is their total, but its start
    /// and end were not observed.
    pub estimated: bool,
}

impl ThreadWait {
    /// Makes a wait of which nothing else is known.
    pub fn new(tid: u32, kind: WaitKind, start_ns: i64, end_ns: i64) -> Self {
        Self {
            tid,
            kind,
            start_ns,
            end_ns,
            site: SiteRef::UNKNOWN,
            location: SiteRef::UNKNOWN,
            holder: None,
            holder_location: SiteRef::UNKNOWN,
            bytes: None,
            target: SiteRef::UNKNOWN,
            unfinished: false,
            estimated: false,
        }
    }

    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }

    pub fn sites_mut(&mut self) -> [&mut SiteRef; 4] {
        [
            &mut self.site,
            &mut self.location,
            &mut self.holder_location,
            &mut self.target,
        ]
    }
}
