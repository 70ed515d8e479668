//! The call tree of a profile, which all its locations share, for Cube and timemory alike.
//!
//! The tree is bounded. A trace with more paths than fit is measured again, this time with the paths that took
//! the most time, so that a program's start cannot crowd out its main loop. The rest are summed in a collapsed
//! node under the last node of their path that stays.

pub mod measure;
pub mod settings;
mod survey;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use anyhow::Result;
use rustc_hash::FxHashMap;

use self::settings::Setting;
use self::survey::{Chosen, Key, Survey};

/// How many paths get a node of their own.
const MAX_PATHS: usize = 1 << 18;
/// How many values of one parameter get nodes. What runs under any other counts as if none were set.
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
struct Path {
    hash: u64,
    depth: u32,
}

impl Path {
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

pub struct Node {
    pub label: Label,
    /// It has a lower number. The root is its own.
    pub parent: u32,
    pub children: Vec<u32>,
    path: Path,
    /// With its children, over all locations.
    total_ns: u64,
}

/// How it is decided which paths, or which values, get a node.
enum Admission {
    /// All that fit, while their times are noted in case there are too many.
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

pub struct Tree {
    pub nodes: Vec<Node>,
    numbers: FxHashMap<(u32, Label), u32>,
    max_paths: usize,
    /// A path found no room while all were admitted.
    has_overflowed: bool,
    paths: Admission,
    values: Admission,
}

/// Calls `measure` with an empty tree, and again for as long as that has to choose what to keep.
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
                let mut listed = tree
                    .nodes
                    .iter()
                    .skip(1)
                    .filter(|node| node.label != Label::Collapse);
                listed.try_for_each(|node| survey.add(node.path.key(), node.total_ns))?;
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
    pub const ROOT: u32 = 0;

    fn new(max_paths: usize, paths: Admission, values: Admission) -> Self {
        let root = Node {
            label: Label::Program,
            parent: Self::ROOT,
            children: Vec::new(),
            path: Path::default(),
            total_ns: 0,
        };
        Self {
            nodes: vec![root],
            numbers: FxHashMap::default(),
            max_paths,
            has_overflowed: false,
            paths,
            values,
        }
    }

    /// `None` if the path gets no node.
    #[inline]
    fn child(&mut self, parent: u32, label: Label) -> Option<u32> {
        self.numbers
            .get(&(parent, label))
            .copied()
            .or_else(|| self.admit(parent, label))
    }

    fn admit(&mut self, parent: u32, label: Label) -> Option<u32> {
        let path = self.nodes[parent as usize].path.then(label);
        let is_admitted = label == Label::Collapse
            || match &self.paths {
                Admission::Surveying(_) => self.nodes.len() <= self.max_paths,
                Admission::Chosen(chosen) => chosen.has(0, path.hash),
            };
        self.has_overflowed |= !is_admitted;
        is_admitted.then(|| {
            let number = self.nodes.len() as u32;
            self.nodes.push(Node {
                label,
                parent,
                children: Vec::new(),
                path,
                total_ns: 0,
            });
            self.nodes[parent as usize].children.push(number);
            self.numbers.insert((parent, label), number);
            number
        })
    }

    fn has_value(&self, setting: Setting) -> bool {
        match &self.values {
            Admission::Surveying(_) => true,
            Admission::Chosen(chosen) => chosen.has(setting.parameter, setting.number.into()),
        }
    }

    /// Each node before its children, with its depth. Cube stores exclusive metrics in this order.
    pub fn depth_first(&self) -> impl Iterator<Item = (u32, usize)> {
        let mut stack = vec![(Self::ROOT, 0)];
        std::iter::from_fn(move || {
            let (node, depth) = stack.pop()?;
            stack.extend(
                self.nodes[node as usize]
                    .children
                    .iter()
                    .rev()
                    .map(|child| (*child, depth + 1)),
            );
            Some((node, depth))
        })
    }

    /// All children of a node side by side. Cube stores inclusive metrics in this order.
    pub fn siblings_together(&self) -> impl Iterator<Item = u32> {
        let children = self
            .depth_first()
            .flat_map(|(node, _)| &self.nodes[node as usize].children);
        std::iter::once(Self::ROOT).chain(children.copied())
    }
}

#[cfg(test)]
mod tests {
    use lanescope_model::Pauses;

    use super::measure::Measure;
    use super::*;
    use crate::nested::{Kind, Row, Script};

    #[test]
    fn the_paths_with_the_most_time_stay_and_the_rest_are_summed_under_them() {
        const IMPORTS: u32 = 1000;
        const TRAIN: u32 = 1001;
        const STEP: u32 = 1002;
        let (tree, cells) = grow_within(4, |tree| {
            let mut script = Script::default();
            let mut call = |region, start_ns, end_ns| {
                script.push(&(), Row::span(Kind::Call, region, start_ns, end_ns))
            };
            (0..50).try_for_each(|module| {
                call(module, 2 * i64::from(module) + 1, 2 * i64::from(module) + 2)
            })?;
            call(IMPORTS, 0, 101)?;
            call(STEP, 201, 900)?;
            call(TRAIN, 200, 1000)?;
            let mut cells = FxHashMap::default();
            script.play(|player| {
                let pauses = Pauses::default();
                let mut measure = Measure::new(tree, 100, &pauses);
                player.play(&mut measure)?;
                cells = measure.finish([0, 1000], true, &mut Default::default())?;
                Ok(())
            })?;
            Ok(cells)
        })
        .unwrap();
        let own_ns = |label| {
            let node = tree
                .nodes
                .iter()
                .position(|node| node.label == label)
                .unwrap();
            cells[&(node as u32)].exclusive.sum_ns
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
