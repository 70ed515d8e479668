//! Sums one location's visits, times and bytes by node.

use std::io;

use lanescope_model::Pauses;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::settings::Setting;
use super::survey::Key;
use super::{Label, Path, Tree};
use crate::left_out::{LeftOut, Rows};
use crate::nested::{Listener, Row};

#[derive(Serialize, Deserialize)]
pub enum Note {
    Setting(Setting),
    Bytes(Bytes),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Bytes {
    pub sent: u64,
    pub received: u64,
    pub read: u64,
    pub written: u64,
}

/// Of a node's visits.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Times {
    pub sum_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
    pub sum_of_squares: f64,
}

impl Times {
    fn of(sum_ns: u64, visit_ns: u64) -> Self {
        Self {
            sum_ns,
            min_ns: visit_ns,
            max_ns: visit_ns,
            sum_of_squares: (visit_ns as f64).powi(2),
        }
    }

    /// With the visits that each of the two has.
    #[inline]
    fn add(&mut self, visits: u64, more: Self, more_visits: u64) {
        self.sum_ns = self.sum_ns.saturating_add(more.sum_ns);
        if more_visits > 0 {
            self.min_ns = if visits == 0 {
                more.min_ns
            } else {
                self.min_ns.min(more.min_ns)
            };
            self.max_ns = self.max_ns.max(more.max_ns);
            self.sum_of_squares += more.sum_of_squares;
        }
    }
}

/// Of one node on one location.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cell {
    pub visits: u64,
    /// With the node's children.
    pub inclusive: Times,
    pub exclusive: Times,
    pub bytes: Bytes,
}

impl Cell {
    #[inline]
    pub fn add_visits(&mut self, visits: u64, inclusive: Times, exclusive: Times) {
        self.inclusive.add(self.visits, inclusive, visits);
        self.exclusive.add(self.visits, exclusive, visits);
        self.visits += visits;
    }
}

const TOO_DEEP: Rows = Rows::some("spans", "too deep for a node of their own");
const TOO_MANY: Rows = Rows::some(
    "spans",
    "summed in one node, on the paths with the least time",
);
const TOO_MANY_VALUES: Rows =
    Rows::some("parameters", "too deep, or the values with the least time");

struct Frame {
    /// A collapsed node, if its path has none of its own.
    node: u32,
    /// Its path, if that has no node.
    unlisted: Option<Path>,
    /// False if a frame around it already counts its time in the collapsed node.
    is_counted: bool,
    start_ns: i64,
    /// The time of its children, less what was paused.
    children_ns: u64,
    /// A setting ends with the span that it is in.
    setting: Option<Setting>,
}

pub struct Measure<'a> {
    tree: &'a mut Tree,
    max_depth: usize,
    /// Paused time is nobody's own.
    pauses: &'a Pauses,
    /// Every node is a child of the root.
    pub is_flat: bool,
    cells: FxHashMap<u32, Cell>,
    /// Without the root.
    frames: Vec<Frame>,
    /// The time of the root's children.
    outermost_ns: u64,
    /// How many open spans the top frame stands for, if it is at the depth limit.
    too_deep: usize,
    left_out: LeftOut,
}

impl<'a> Measure<'a> {
    pub fn new(tree: &'a mut Tree, max_depth: usize, pauses: &'a Pauses) -> Self {
        Self {
            tree,
            max_depth,
            pauses,
            is_flat: false,
            cells: FxHashMap::default(),
            frames: Vec::new(),
            outermost_ns: 0,
            too_deep: 0,
            left_out: LeftOut::default(),
        }
    }

    /// Returns the cells by node. Only a master thread visits the root.
    pub fn finish(
        mut self,
        [start_ns, end_ns]: [i64; 2],
        is_master: bool,
        left_out: &mut LeftOut,
    ) -> io::Result<FxHashMap<u32, Cell>> {
        self.end_settings(0, end_ns)?;
        // Rows overlap on a track that is not nested, and their sum may then be more than its length.
        let time_ns = end_ns.abs_diff(start_ns).max(self.outermost_ns);
        let inclusive = Times::of(time_ns, time_ns);
        let own_ns = time_ns - self.outermost_ns;
        self.cells.entry(Tree::ROOT).or_default().add_visits(
            is_master.into(),
            inclusive,
            Times::of(own_ns, own_ns),
        );
        for (node, cell) in &self.cells {
            let total_ns = &mut self.tree.nodes[*node as usize].total_ns;
            *total_ns = total_ns.saturating_add(cell.inclusive.sum_ns);
        }
        left_out.merge(&self.left_out);
        Ok(self.cells)
    }

    fn top(&self) -> Option<&Frame> {
        self.frames.last().filter(|_| !self.is_flat)
    }

    fn top_node(&self) -> u32 {
        self.top().map_or(Tree::ROOT, |frame| frame.node)
    }

    /// Returns whether the path has a node of its own.
    #[inline]
    fn open(&mut self, label: Label, start_ns: i64, setting: Option<Setting>) -> bool {
        let parent = self.top_node();
        let mut frame = Frame {
            node: parent,
            unlisted: None,
            is_counted: true,
            start_ns,
            children_ns: 0,
            setting,
        };
        if let Some(path) = self.top().and_then(|top| top.unlisted) {
            frame.unlisted = Some(path.then(label));
            frame.is_counted = false;
        } else if let Some(node) = self.tree.child(parent, label) {
            frame.node = node;
        } else {
            frame.unlisted = Some(self.tree.nodes[parent as usize].path.then(label));
            frame.node = self.tree.child(parent, Label::Collapse).unwrap_or(parent);
        }
        self.frames.push_mut(frame).unlisted.is_none()
    }

    /// `visit_ns` is the length of the whole visit, which a marker's further pieces do not count again.
    #[inline]
    fn close(&mut self, frame: &Frame, end_ns: i64, visit_ns: Option<u64>) -> io::Result<()> {
        let time_ns = end_ns.abs_diff(frame.start_ns);
        if let Some(path) = frame.unlisted {
            self.tree.paths.note(path.key(), time_ns)?;
        }
        if frame.is_counted {
            let recorded_ns = self
                .pauses
                .recorded_ns(frame.start_ns, end_ns)
                .unsigned_abs();
            let own_ns = recorded_ns.saturating_sub(frame.children_ns);
            let inclusive = Times::of(time_ns, visit_ns.unwrap_or(0));
            let cell = self.cells.entry(frame.node).or_default();
            cell.add_visits(
                visit_ns.is_some().into(),
                inclusive,
                Times::of(own_ns, own_ns),
            );
            let siblings_ns = self
                .frames
                .last_mut()
                .map_or(&mut self.outermost_ns, |parent| &mut parent.children_ns);
            *siblings_ns = siblings_ns.saturating_add(recorded_ns);
        }
        Ok(())
    }

    fn is_at_depth_limit(&self) -> bool {
        self.frames.len() >= self.max_depth
    }

    #[inline]
    pub fn begin(&mut self, start_ns: i64, region: u32, is_first: bool) {
        if self.is_at_depth_limit() {
            self.left_out.add(TOO_DEEP, is_first.into());
            self.too_deep += 1;
            if self.too_deep == 1 {
                self.open(Label::Collapse, start_ns, None);
            }
        } else if !self.open(Label::Region(region), start_ns, None) {
            self.left_out.add(TOO_MANY, is_first.into());
        }
    }

    #[inline]
    pub fn end<N>(&mut self, time_ns: i64, row: &Row<N>, is_first: bool) -> io::Result<()> {
        self.too_deep = self.too_deep.saturating_sub(1);
        if self.too_deep > 0 {
            return Ok(());
        }
        self.end_settings(0, time_ns)?;
        let visit_ns = is_first.then(|| row.end_ns().abs_diff(row.start_ns));
        self.frames
            .pop()
            .map_or(Ok(()), |frame| self.close(&frame, time_ns, visit_ns))
    }

    /// How many of the innermost frames are settings.
    fn settings(&self) -> usize {
        self.frames
            .iter()
            .rev()
            .take_while(|frame| frame.setting.is_some())
            .count()
    }

    #[inline]
    fn end_settings(&mut self, kept: usize, time_ns: i64) -> io::Result<()> {
        while self.frames.len() > kept
            && let Some(
                frame @ Frame {
                    setting: Some(setting),
                    ..
                },
            ) = self.frames.pop_if(|frame| frame.setting.is_some())
        {
            let length_ns = time_ns.abs_diff(frame.start_ns);
            let key = Key {
                group: setting.parameter,
                depth: 0,
                id: setting.number.into(),
            };
            self.tree.values.note(key, length_ns)?;
            self.close(&frame, time_ns, Some(length_ns))?;
        }
        Ok(())
    }

    /// A parameter that is set again in the same span ends its earlier node, or a loop would nest them.
    fn begin_setting(&mut self, time_ns: i64, setting: Setting) -> io::Result<()> {
        let first = self.frames.len() - self.settings();
        let is_same_parameter = |frame: &Frame| {
            frame
                .setting
                .is_some_and(|set| set.parameter == setting.parameter)
        };
        if let Some(at) = self.frames[first..].iter().position(is_same_parameter) {
            self.end_settings(first + at, time_ns)?;
        }
        let has_node = !self.is_at_depth_limit()
            && self.tree.has_value(setting)
            && self.open(Label::Setting(setting.number), time_ns, Some(setting));
        self.left_out.add(TOO_MANY_VALUES, (!has_node).into());
        Ok(())
    }
}

impl Listener<Note> for Measure<'_> {
    fn enter(&mut self, start_ns: i64, row: &Row<Note>, is_first: bool) -> io::Result<()> {
        self.begin(start_ns, row.region, is_first);
        Ok(())
    }

    fn leave(&mut self, time_ns: i64, row: &Row<Note>, is_first: bool) -> io::Result<()> {
        self.end(time_ns, row, is_first)
    }

    fn point(&mut self, time_ns: i64, note: Note) -> io::Result<()> {
        match note {
            Note::Setting(setting) => self.begin_setting(time_ns, setting)?,
            Note::Bytes(more) => {
                let Bytes {
                    sent,
                    received,
                    read,
                    written,
                } = &mut self.cells.entry(self.top_node()).or_default().bytes;
                for (sum, more) in [
                    (sent, more.sent),
                    (received, more.received),
                    (read, more.read),
                    (written, more.written),
                ] {
                    *sum = sum.saturating_add(more);
                }
            }
        }
        Ok(())
    }
}
