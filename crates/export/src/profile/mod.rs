//! Call-path profiles as Score-P and timemory have them: one tree that all threads and streams
//! share, and for each of those the sums by node.
//!
//! The tree is bounded. A trace with more paths than fit is measured again, this time with the
//! paths that took the most time, so that a program's start cannot crowd out its main loop. The
//! rest are summed in a collapsed node, under the last node of their path that stays.

pub mod measure;
pub mod settings;
mod survey;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use anyhow::Result;
use lanescope_analysis::call_tree::{CallTree, NodeId};

use self::settings::Setting;
use self::survey::{Chosen, Key, Survey};

/// How many paths get a node of their own.
const MAX_PATHS: usize = 1 << 18;
/// How many values of one parameter get nodes. What runs under any other counts as if none were
/// set.
const MAX_VALUES_PER_PARAMETER: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Label {
    Program,
    Region(u32),
    /// A parameter with its value.
    Setting(u32),
    /// Stands for all that lies too deep, or on paths that took too little time.
    Collapse,
}

/// Identifies a path whether or not it has a node, and from one measurement to the next.
#[derive(Clone, Copy, Default)]
struct PathId {
    hash: u64,
    depth: u32,
}

impl PathId {
    fn then(self, label: Label) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.hash, label).hash(&mut hasher);
        Self {
            hash: hasher.finish(),
            depth: self.depth + 1,
        }
    }

    fn key(self) -> Key {
        Key {
            group: 0,
            depth: self.depth,
            id: self.hash,
        }
    }
}

/// What decides whether a node stays, should the tree overflow.
#[derive(Default)]
struct Weight {
    path: PathId,
    /// The node's time with its children, over all tracks.
    total_ns: u64,
}

/// How it is decided which paths, or which values, get a node.
enum Admission {
    /// All that fit get one, while their times are noted in case there are too many.
    Surveying(Survey),
    Chosen(Chosen),
}

impl Admission {
    fn note(&mut self, key: Key, time_ns: u64) -> io::Result<()> {
        if let Self::Surveying(survey) = self {
            survey.add(key, time_ns)
        } else {
            Ok(())
        }
    }
}

/// A call tree that admits only so many nodes.
pub struct Tree {
    pub nodes: CallTree<Label>,
    /// There is one for each node.
    weights: Vec<Weight>,
    max_paths: usize,
    /// Some path has found no room.
    has_overflowed: bool,
    paths: Admission,
    values: Admission,
}

/// Calls `measure` with an empty tree, and again for as long as the tree has to choose what to
/// keep.
pub fn grow<T>(measure: impl FnMut(&mut Tree) -> Result<T>) -> Result<(Tree, T)> {
    grow_within(MAX_PATHS, measure)
}

fn grow_within<T>(
    max_paths: usize,
    mut measure: impl FnMut(&mut Tree) -> Result<T>,
) -> Result<(Tree, T)> {
    let surveying = || Admission::Surveying(Survey::default());
    let mut tree = Tree::new(max_paths, surveying(), surveying());
    loop {
        let outcome = measure(&mut tree)?;
        // Values come first, since those that are dropped change the paths below them.
        if let Admission::Surveying(survey) = &mut tree.values {
            let values = std::mem::take(survey).largest(MAX_VALUES_PER_PARAMETER)?;
            if !values.has_all() {
                tree = Tree::new(max_paths, surveying(), Admission::Chosen(values));
                continue;
            }
            tree.values = Admission::Chosen(values);
        }
        match tree.paths {
            Admission::Surveying(mut survey) if tree.has_overflowed => {
                for (label, weight) in tree.nodes.labels().zip(&tree.weights).skip(1) {
                    if label != Label::Collapse {
                        survey.add(weight.path.key(), weight.total_ns)?;
                    }
                }
                tree = Tree::new(
                    max_paths,
                    Admission::Chosen(survey.largest(max_paths)?),
                    tree.values,
                );
            }
            _ => return Ok((tree, outcome)),
        }
    }
}

impl Tree {
    fn new(max_paths: usize, paths: Admission, values: Admission) -> Self {
        Self {
            nodes: CallTree::new(Label::Program),
            weights: vec![Weight::default()],
            max_paths,
            has_overflowed: false,
            paths,
            values,
        }
    }

    /// Returns `None` if the path gets no node.
    #[inline]
    fn child(&mut self, parent: NodeId, label: Label) -> Option<NodeId> {
        self.nodes
            .find_child(parent, label)
            .or_else(|| self.admit(parent, label))
    }

    fn admit(&mut self, parent: NodeId, label: Label) -> Option<NodeId> {
        let path = self.weights[parent as usize].path.then(label);
        let is_admitted = label == Label::Collapse
            || match &self.paths {
                Admission::Surveying(_) => self.nodes.node_count() <= self.max_paths,
                Admission::Chosen(chosen) => chosen.has(0, path.hash),
            };
        self.has_overflowed |= !is_admitted;
        is_admitted.then(|| {
            self.weights.push(Weight { path, total_ns: 0 });
            self.nodes.add_child(parent, label)
        })
    }

    fn has_value(&self, setting: Setting) -> bool {
        match &self.values {
            Admission::Surveying(_) => true,
            Admission::Chosen(chosen) => chosen.has(setting.parameter, setting.number.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use lanescope_analysis::nesting::{Item, Kind, Playback};
    use lanescope_model::Pauses;
    use rustc_hash::FxHashMap;

    use super::measure::Measure;
    use super::*;

    #[test]
    fn the_paths_with_the_most_time_stay_and_the_rest_are_summed_under_them() {
        const IMPORTS: u32 = 1000;
        const TRAIN: u32 = 1001;
        const STEP: u32 = 1002;
        let (tree, cells) = grow_within(4, |tree| {
            let mut playback = Playback::default();
            let mut call = |region, start_ns, end_ns| {
                playback.push(&(), Item::span(Kind::Call, region, start_ns, end_ns))
            };
            for module in 0..50 {
                call(module, 2 * i64::from(module) + 1, 2 * i64::from(module) + 2)?;
            }
            call(IMPORTS, 0, 101)?;
            call(STEP, 201, 900)?;
            call(TRAIN, 200, 1000)?;
            let mut cells = FxHashMap::default();
            playback.play(|player| {
                let pauses = Pauses::default();
                let mut measure = Measure::new(tree, 100, &pauses);
                player.play(&mut measure)?;
                cells = measure.finish([0, 1000], true, &mut Default::default())?;
                Ok(())
            })?;
            Ok(cells)
        })
        .unwrap();
        let own_ns = |wanted| {
            let node = tree
                .nodes
                .labels()
                .position(|label| label == wanted)
                .unwrap();
            cells[&(node as NodeId)].exclusive.sum_ns
        };
        let labels = [
            Label::Region(TRAIN),
            Label::Region(STEP),
            Label::Region(IMPORTS),
            Label::Collapse,
        ];
        assert_eq!(labels.map(own_ns), [101, 699, 51, 49]);
    }
}
