//! Tells the program from the other processes of a trace: launchers, probes and workers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use lanescope_model::ProcessId;
use lanescope_store::Trace;

use super::{Model, Track};

/// A launcher's main thread works for less than one part in this many of its time.
const LAUNCHER_PARTS: i64 = 10;
/// A launcher and its child wait for each other no more often than this.
const MAX_LAUNCHERS_HAND_OFFS: u64 = 3;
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
    tracks.retain(|track| !is_launcher(track, below(track)));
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

/// Whether a process only starts the program and waits for it. The user's own process is the program
/// itself if it shares work out among several children, or keeps handing things to and from one.
fn is_launcher(track: &Track, descendants: &[&Track]) -> bool {
    let mut children = descendants.to_vec();
    if children.iter().any(|other| other.has_users_code) {
        children.retain(|other| other.has_users_code);
    }
    let is_lasting = |other: &&Track| other.active_ns >= track.active_ns / 3;
    let only_starts = match children[..] {
        _ if !children.iter().any(is_lasting) => false,
        [child] if track.has_users_code => {
            track.steps.is_none() || track.hand_offs.max(child.hand_offs) <= MAX_LAUNCHERS_HAND_OFFS
        }
        _ => !track.has_users_code,
    };
    only_starts && track.working_ns < track.active_ns / LAUNCHER_PARTS
}

/// Whether a process is a command that the program runs now and then. What the user can change is
/// then the call, and not what the command does inside.
pub fn is_command(model: &Model, trace: &Trace, program: &Track, process: ProcessId) -> bool {
    let own = trace.process(process);
    let lifetime_ns = own.end_ns - own.start_ns;
    let users_ns = model.track_of(process).map_or(0, |track| track.users_ns);
    own.command != trace.process(program.process).command
        && lifetime_ns < program.active_ns / 3
        && users_ns < lifetime_ns / 2
}
