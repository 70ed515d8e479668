//! Sums the time of each call path, for flame graphs.
//!
//! An import of PyTorch alone has more paths than a page can hold. All are summed exactly, the largest are sent, and
//! under each of those the callees that were too small stand as one frame, so that self times stay true.

use std::cmp::Reverse;
use std::io;

use lanescope_analysis::tally::{Key, Sums, Tally};
use lanescope_model::ProcessId;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::index::{Index, Label, LabelId, Lane, Reader, Row};
use crate::overview::legend;
use crate::profile::walk;

const MAX_PATHS_SENT: usize = 20_000;

/// A hash of all the labels along a call path. It stays the same however often the sums are spilled.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct PathId(u64);

impl PathId {
    const ROOT: Self = Self(0);
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Path {
    caller: PathId,
    label: LabelId,
    depth: u32,
}

impl Path {
    /// Mixes with the finalizer of SplitMix64, since this runs once for each span.
    fn id(self) -> PathId {
        let mut bits = self
            .caller
            .0
            .wrapping_add((u64::from(self.label.0) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        PathId(bits ^ bits >> 31)
    }
}

impl Key for Path {
    fn overflow(&self) -> Self {
        Self {
            caller: PathId::ROOT,
            label: LabelId(u32::MAX),
            depth: u32::MAX,
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Times {
    total_ns: i64,
    callees_ns: i64,
    count: u64,
}

impl Sums for Times {
    #[inline]
    fn merge(&mut self, other: Self) {
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.callees_ns = self.callees_ns.saturating_add(other.callees_ns);
        self.count += other.count;
    }

    fn weight(&self) -> i64 {
        self.total_ns
    }
}

/// A frame as the page gets it: its caller's place in the list or -1, its label, its time and its count.
type Node = (i64, LabelId, i64, u64);

#[derive(Default)]
struct Tree {
    paths: Tally<Path, Times>,
    /// The time of all outermost calls.
    total_ns: i64,
}

impl Tree {
    /// `smaller` is the label for the callees that are not in the list.
    fn into_largest(self, smaller: LabelId) -> io::Result<Vec<Node>> {
        let mut rows = self.paths.into_rows()?;
        rows.retain(|(path, _)| *path != path.overflow());
        // A caller takes at least as long as its callee, so it comes first.
        rows.sort_unstable_by_key(|(path, times)| {
            (
                Reverse(times.total_ns),
                path.depth,
                path.label,
                path.caller.0,
            )
        });
        rows.truncate(MAX_PATHS_SENT);
        rows.sort_by_key(|(path, _)| path.depth);

        let mut nodes = Vec::new();
        let mut places = FxHashMap::from_iter([(PathId::ROOT, -1)]);
        // The root comes first in this list, so a node's entry is one after its place.
        let mut unlisted_ns = vec![self.total_ns];
        for (path, times) in rows {
            if let Some(caller) = places.get(&path.caller).copied() {
                places.insert(path.id(), nodes.len() as i64);
                nodes.push((caller, path.label, times.total_ns, times.count));
                unlisted_ns[(caller + 1) as usize] -= times.total_ns;
                unlisted_ns.push(times.callees_ns);
            }
        }
        let rests = (-1..).zip(unlisted_ns).filter(|(_, time_ns)| *time_ns > 0);
        nodes.extend(rests.map(|(caller, time_ns)| (caller, smaller, time_ns, 0)));
        Ok(nodes)
    }

    fn merge(&mut self, other: Self) {
        self.paths.merge(other.paths);
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
    }
}

/// A call whose callees are still being walked.
struct Open {
    path: Path,
    id: PathId,
    times: Times,
}

#[derive(Default)]
pub struct Flames {
    calls: Tree,
    samples: Tree,
}

impl Flames {
    pub fn of(
        index: &Index,
        process: Option<ProcessId>,
        from_ns: i64,
        to_ns: i64,
    ) -> io::Result<Self> {
        let mut flames = Self::default();
        for lane in index
            .lanes()
            .iter()
            .filter(|lane| process.is_none_or(|id| id == lane.process))
        {
            flames.add(lane, &lane.rows(&index.file)?, &index.file, from_ns, to_ns)?;
        }
        Ok(flames)
    }

    pub fn add(
        &mut self,
        lane: &Lane,
        rows: &[Row],
        file: &Reader,
        from_ns: i64,
        to_ns: i64,
    ) -> io::Result<()> {
        let tree = match lane.track.kind() {
            "thread" => &mut self.calls,
            "samples" => &mut self.samples,
            _ => return Ok(()),
        };
        let mut stack = Vec::<Open>::new();
        walk(
            lane,
            rows,
            file,
            from_ns,
            to_ns,
            |depth, label, total_ns| {
                stack
                    .drain(depth..)
                    .for_each(|ended| tree.paths.add(ended.path, ended.times));
                let (caller, callees_ns) = match stack.last_mut() {
                    Some(open) => (open.id, &mut open.times.callees_ns),
                    None => (PathId::ROOT, &mut tree.total_ns),
                };
                *callees_ns = callees_ns.saturating_add(total_ns);
                let path = Path {
                    caller,
                    label,
                    depth: depth as u32,
                };
                stack.push(Open {
                    path,
                    id: path.id(),
                    times: Times {
                        total_ns,
                        callees_ns: 0,
                        count: 1,
                    },
                });
                tree.paths.make_room().map(drop)
            },
        )?;
        stack
            .into_iter()
            .for_each(|ended| tree.paths.add(ended.path, ended.times));
        Ok(())
    }

    pub fn merge(&mut self, other: Self) {
        self.calls.merge(other.calls);
        self.samples.merge(other.samples);
    }

    pub fn into_json(self, labels: &[Label]) -> io::Result<Vec<u8>> {
        let smaller = LabelId(labels.len() as u32);
        let calls = self.calls.into_largest(smaller)?;
        let samples = self.samples.into_largest(smaller)?;
        let used = calls
            .iter()
            .chain(&samples)
            .map(|(_, label, ..)| *label)
            .filter(|label| *label != smaller);
        let mut legend = json!(legend(labels, used)?);
        legend[smaller.0.to_string()] = json!(Label {
            library: true,
            ..Label::new("smaller", "(smaller calls)")
        });
        Ok(serde_json::to_vec(
            &json!({"calls": calls, "samples": samples, "labels": legend}),
        )?)
    }
}
