//! Tells the program from the other processes of a trace: launchers, probes and workers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use lanescope_model::{Process, ProcessId};
use lanescope_store::Trace;

use super::{Model, Track};
use crate::why::process::steps::Evidence;

/// A launcher's main thread works for less than one part in this many of its time.
const LAUNCHER_PARTS: i64 = 10;
/// A process that uses a device for less than one part in this many of the run only probes it.
const PROBE_PARTS: i64 = 10;

/// Returns the tracks of the program: one for each rank, in their order, or else just one.
pub fn of<'a>(model: &'a Model, trace: &Trace) -> Vec<&'a Track> {
    let mut by_rank = BTreeMap::<Option<u32>, Vec<&Track>>::new();
    for track in &model.tracks {
        let rank = trace.process(track.process).rank;
        by_rank.entry(rank).or_default().push(track);
    }
    if by_rank.len() > 1 {
        by_rank.remove(&None);
    }
    let groups = by_rank.into_values();
    groups.filter_map(|tracks| choose(tracks, trace)).collect()
}

/// Lists the process's parent, that one's parent, and so on, as far as the trace has them.
pub fn ancestors(trace: &Trace, process: ProcessId) -> impl Iterator<Item = ProcessId> {
    let parent_of = |process: &ProcessId| {
        trace
            .process(*process)
            .parent
            .filter(|parent| parent < process && parent.position_in(trace.processes()).is_some())
    };
    std::iter::successors(parent_of(&process), parent_of)
}

fn choose<'a>(mut tracks: Vec<&'a Track>, trace: &Trace) -> Option<&'a Track> {
    let longest_ns = tracks.iter().map(|track| track.active_ns).max()?;
    let uses_device =
        |track: &&&Track| track.launches > 0 && track.active_ns >= longest_ns / PROBE_PARTS;
    if let Some(track) = tracks
        .iter()
        .filter(uses_device)
        .max_by_key(|track| (track.launches, Reverse(track.process)))
    {
        return Some(track);
    }
    tracks.retain(|track| track.active_ns >= longest_ns / PROBE_PARTS);
    let mut descendants = BTreeMap::<ProcessId, Vec<&Track>>::new();
    for track in &tracks {
        for ancestor in ancestors(trace, track.process) {
            descendants.entry(ancestor).or_default().push(track);
        }
    }
    let below = |track: &Track| {
        descendants
            .get(&track.process)
            .map_or(&[][..], Vec::as_slice)
    };
    tracks.retain(|track| !is_launcher(track, below(track), trace.process(track.process), trace));
    let longest_ns = tracks.iter().map(|track| track.active_ns).max()?;
    let first = *tracks
        .iter()
        .find(|track| track.active_ns >= longest_ns / 2)?;
    // A server is what its load is there to measure, unless the load has steps and started it.
    let server = tracks
        .iter()
        .filter(|track| track.serves_requests())
        .find(|server| {
            first.steps.is_none()
                || !ancestors(trace, server.process).any(|ancestor| ancestor == first.process)
        });
    Some(server.unwrap_or(&first))
}

/// Whether a process only starts the program and waits for it. The user's own process that shares
/// work out among several children is the program itself.
fn is_launcher(track: &Track, descendants: &[&Track], process: &Process, trace: &Trace) -> bool {
    let lasting = descendants
        .iter()
        .filter(|other| other.active_ns >= track.active_ns / 3);
    let (forks, others): (Vec<&&Track>, Vec<_>) =
        lasting.partition(|other| trace.process(other.process).command == process.command);
    let evidence = track.steps.as_ref().map(|steps| steps.evidence);
    let is_users_program = evidence > Some(Evidence::LibraryLoop)
        || (track.has_users_code
            && (others.len() != 1 || !forks.is_empty())
            && !others
                .iter()
                .any(|other| other.steps.is_some() && other.has_users_code && others.len() <= 2));
    let has_program = !(forks.is_empty() && others.is_empty());
    has_program && !is_users_program && track.working_ns < track.active_ns / LAUNCHER_PARTS
}
