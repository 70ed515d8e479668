//! When the disk runs short in a run with no window, the processes that have ended give up their
//! events first.

use std::cmp::Reverse;
use std::path::Path;
use std::time::SystemTime;

use lanescope_sys::folder;

use super::removal::Removal;
use super::{Fate, LaneFiles, paced};
use crate::run::disk::{self, Room};
use crate::run::parts::{Index, LaneParts};
use crate::run::{lane, roster};

/// Removes the lanes of the processes of `host` that ended first, and before the time `before`,
/// until the reserve is free.
///
/// A lane that still has several parts is not removed whole, since its newest events may be the
/// run's. The oldest such lane that is due is returned, for a caller that can replace its first
/// part by a summary.
pub fn remove_oldest(
    run: &Path,
    host: &str,
    room: Room,
    before: Option<SystemTime>,
) -> Option<LaneParts> {
    paced(run, host, room, || sweep(run, host, room, before))?
}

fn sweep(run: &Path, host: &str, room: Room, before: Option<SystemTime>) -> Option<LaneParts> {
    let mut index = Index::of_folders([run.into()]);
    let with_parts = |name: String| {
        let stem = name.strip_suffix(lane::EXTENSION)?.strip_suffix('.')?;
        let parts = index.0.remove(stem).unwrap_or_else(|| LaneParts {
            stem: stem.into(),
            ..LaneParts::default()
        });
        LaneFiles::of(run, parts)
    };
    let names = folder::names(run).filter(|name| roster::host_of(name) == Some(host));
    let mut lanes: Vec<_> = names.filter_map(with_parts).collect();
    lanes.sort_by_key(|lane| Reverse(lane.last().written));

    // Sweeps are spaced, so each frees a little more than is needed now.
    let mut wanted = room.shortfall() + room.reserve / 16;
    let protected_bytes = room.bytes_worth_keeping().max(room.free / 4);
    let mut newer_bytes: u64 = lanes.iter().map(LaneFiles::total_bytes).sum();
    let mut removal = Removal::new(run);
    let mut to_shorten = None;
    while wanted > 0
        && let Some(lane) =
            lanes.pop_if(|lane| before.is_none_or(|time| lane.last().written < time))
    {
        newer_bytes -= lane.total_bytes();
        let has_older_parts = lane.names.end_of_oldest().is_some();
        if has_older_parts {
            to_shorten =
                to_shorten.or_else(|| (lane.fate() != Fate::MayGoOn).then(|| lane.names.clone()));
        } else if newer_bytes >= protected_bytes && lane.fate() != Fate::MayGoOn {
            removal.remove(&lane);
            wanted = wanted.saturating_sub(lane.total_bytes());
        }
    }
    if !removal.is_empty() {
        disk::mark_cramped(run);
    }
    removal.finish();
    to_shorten
}
