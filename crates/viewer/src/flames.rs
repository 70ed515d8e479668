//! Flame graphs of calls and of samples.
//!
//! An import of PyTorch alone has more call paths than a page can hold. All are summed exactly, and
//! the largest are sent. Under each of those, the callees that were too small stand as one frame,
//! so that self times stay true.

use std::cmp::Reverse;
use std::io;

use anyhow::Result;
use lanescope_analysis::call_tree::{self, CallTree, Sink};
use lanescope_analysis::tally::{Key, Sums, Tally};
use lanescope_model::{Process, ProcessId};
use lanescope_store::Trace;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::index::{Index, Label, LabelId, LabelIds, Lane, Reader};
use crate::overview::legend;
use crate::stacks;
use crate::time::Window;

const MAX_PATHS_SENT: usize = 20_000;

#[derive(Default)]
pub struct Flames {
    calls: Graph,
    samples: Graph,
}

impl Flames {
    /// Sums a window of one process, or of all.
    pub fn of(index: &Index, only: Option<ProcessId>, window: Window) -> Result<Self> {
        let is_wanted = |process| only.is_none_or(|only| only == process);
        let mut flames = Self::default();
        for process in index
            .trace
            .processes()
            .iter()
            .filter(|process| is_wanted(process.id))
        {
            flames.add_calls(&index.trace, process, window, index.labels())?;
        }
        let lanes = index.lanes.iter().filter(|lane| is_wanted(lane.process));
        flames.add_samples(&index.trace, lanes, &index.file, window)?;
        Ok(flames)
    }

    pub fn add_calls(
        &mut self,
        trace: &Trace,
        process: &Process,
        window: Window,
        ids: &impl LabelIds,
    ) -> Result<()> {
        stacks::sum_calls(trace, process, window, ids, &mut self.calls)
    }

    pub fn add_samples<'a>(
        &mut self,
        trace: &Trace,
        lanes: impl IntoIterator<Item = &'a Lane>,
        file: &Reader,
        window: Window,
    ) -> Result<()> {
        lanes
            .into_iter()
            .try_for_each(|lane| stacks::sum_samples(trace, lane, file, window, &mut self.samples))
    }

    pub fn merge(&mut self, other: Self) {
        self.calls.merge(other.calls);
        self.samples.merge(other.samples);
    }

    pub fn into_json(self, labels: &[Label]) -> Result<Vec<u8>> {
        let smaller = LabelId(labels.len() as u32);
        let calls = self.calls.into_largest(smaller)?;
        let samples = self.samples.into_largest(smaller)?;
        let used = calls.iter().chain(&samples).map(|(_, label, ..)| *label);
        let mut legend = json!(legend(labels, used.filter(|label| *label != smaller))?);
        legend[smaller.0.to_string()] = json!(Label {
            library: true,
            ..Label::new("smaller", "(smaller calls)")
        });
        Ok(serde_json::to_vec(
            &json!({"calls": calls, "samples": samples, "labels": legend}),
        )?)
    }
}

/// A hash of all the labels along a call path, which identifies it from one tree to the next.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct PathId(u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Path {
    caller: PathId,
    label: LabelId,
    /// An outermost call has depth 1.
    depth: u32,
}

impl Path {
    const ROOT: Self = Self {
        caller: PathId(0),
        label: LabelId(0),
        depth: 0,
    };

    /// This is one step of SplitMix64, which mixes well enough for hashes to stand for paths.
    fn id(self) -> PathId {
        let step = (u64::from(self.label.0) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.caller.0.wrapping_add(step);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        PathId(bits ^ bits >> 31)
    }
}

impl Key for Path {
    fn overflow(&self) -> Self {
        Self {
            label: LabelId(u32::MAX),
            depth: u32::MAX,
            ..Self::ROOT
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct PathSums {
    total_ns: i64,
    self_ns: i64,
    count: u64,
}

impl Sums for PathSums {
    fn merge(&mut self, other: Self) {
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.self_ns = self.self_ns.saturating_add(other.self_ns);
        self.count += other.count;
    }

    fn weight(&self) -> i64 {
        self.total_ns
    }
}

/// A frame as the page gets it: its caller's place in the list or -1, its label, its time and its
/// count.
type Frame = (i64, LabelId, i64, u64);

/// The sum of any number of call trees.
#[derive(Default)]
struct Graph {
    paths: Tally<Path, PathSums>,
    /// The time of all outermost calls.
    total_ns: i64,
}

impl Sink for Graph {
    fn take(&mut self, tree: &CallTree<u32>, times: &[call_tree::Times]) -> io::Result<()> {
        let mut paths = vec![Path::ROOT];
        for (
            node,
            &call_tree::Times {
                total_ns,
                self_ns,
                count,
                ..
            },
        ) in (0..).zip(times).skip(1)
        {
            let caller = paths[tree.parent(node) as usize];
            let path = Path {
                caller: caller.id(),
                label: LabelId(tree.label(node)),
                depth: caller.depth + 1,
            };
            paths.push(path);
            if path.depth == 1 {
                self.total_ns = self.total_ns.saturating_add(total_ns);
            }
            self.paths.add(
                path,
                PathSums {
                    total_ns,
                    self_ns,
                    count,
                },
            );
            self.paths.make_room()?;
        }
        Ok(())
    }
}

impl Graph {
    fn merge(&mut self, other: Self) {
        self.paths.merge(other.paths);
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
    }

    /// `smaller` is the label for the callees that are not in the list.
    fn into_largest(self, smaller: LabelId) -> io::Result<Vec<Frame>> {
        let mut paths = self.paths.into_rows()?;
        paths.retain(|(path, _)| *path != path.overflow());
        // A caller takes at least as long as its callee, so it is kept whenever its callee is.
        paths.sort_unstable_by_key(|(path, sums)| {
            (
                Reverse(sums.total_ns),
                path.depth,
                path.label,
                path.caller.0,
            )
        });
        paths.truncate(MAX_PATHS_SENT);
        paths.sort_by_key(|(path, _)| path.depth);

        let mut frames = Vec::new();
        let mut places = FxHashMap::from_iter([(Path::ROOT.id(), -1)]);
        // The time of each frame's callees that is in no frame yet. The root's entry comes first.
        let mut unlisted_ns = vec![self.total_ns];
        for (path, sums) in paths {
            if let Some(caller) = places.get(&path.caller).copied() {
                places.insert(path.id(), frames.len() as i64);
                frames.push((caller, path.label, sums.total_ns, sums.count));
                let siblings_ns = &mut unlisted_ns[(caller + 1) as usize];
                *siblings_ns = siblings_ns.saturating_sub(sums.total_ns);
                unlisted_ns.push(sums.total_ns - sums.self_ns);
            }
        }
        let rests = (-1..).zip(unlisted_ns).filter(|(_, time_ns)| *time_ns > 0);
        frames.extend(rests.map(|(caller, time_ns)| (caller, smaller, time_ns, 0)));
        Ok(frames)
    }
}
