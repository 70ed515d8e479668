//! Sums one track's visits, times and bytes by node.

use std::io;

use lanescope_analysis::call_tree::{NodeId, ROOT};
use lanescope_analysis::nesting::{Item, Listener};
use lanescope_model::{Pauses, Stats};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::settings::Setting;
use super::survey::Key;
use super::{Label, PathId, Tree};
use crate::left_out::{LeftOut, Rows};

const TOO_DEEP: Rows = Rows::some("spans", "too deep for a node of their own");
const TOO_MANY: Rows = Rows::some(
    "spans",
    "summed in one node, on the paths with the least time",
);
const TOO_MANY_VALUES: Rows =
    Rows::some("parameters", "too deep, or the values with the least time");

/// What happens at a point of a track.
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

impl Bytes {
    fn merge(&mut self, other: Self) {
        self.sent = self.sent.saturating_add(other.sent);
        self.received = self.received.saturating_add(other.received);
        self.read = self.read.saturating_add(other.read);
        self.written = self.written.saturating_add(other.written);
    }
}

/// The time that a track spent in one node.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Times {
    /// This differs from the sum of `visits` where a marker was cut into pieces.
    pub sum_ns: u64,
    /// The length of each visit, in nanoseconds.
    pub visits: Stats,
}

impl Times {
    #[inline]
    fn add(&mut self, time_ns: u64, visit_ns: Option<u64>) {
        self.sum_ns = self.sum_ns.saturating_add(time_ns);
        if let Some(visit_ns) = visit_ns {
            self.visits.add(visit_ns.try_into().unwrap_or(i64::MAX));
        }
    }

    fn merge(&mut self, other: &Self) {
        self.sum_ns = self.sum_ns.saturating_add(other.sum_ns);
        self.visits.merge(&other.visits);
    }
}

/// The sums of one node on one track.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cell {
    /// The time with that of the node's children.
    pub inclusive: Times,
    pub exclusive: Times,
    pub bytes: Bytes,
}

impl Cell {
    pub fn visits(&self) -> u64 {
        self.inclusive.visits.count()
    }

    pub fn merge(&mut self, other: &Self) {
        self.inclusive.merge(&other.inclusive);
        self.exclusive.merge(&other.exclusive);
        self.bytes.merge(other.bytes);
    }

    /// `visit_ns` is the length of the whole visit, which a marker's further pieces do not count
    /// again.
    #[inline]
    fn add(&mut self, time_ns: u64, own_ns: u64, visit_ns: Option<u64>) {
        self.inclusive.add(time_ns, visit_ns);
        self.exclusive.add(own_ns, visit_ns.map(|_| own_ns));
    }
}

/// A span or a setting that has begun.
struct Visit {
    /// This is a collapsed node if the visit's path has no node of its own.
    node: NodeId,
    /// The visit's path, if that has no node.
    unlisted: Option<PathId>,
    /// This is false if a visit around it already counts its time in the collapsed node.
    is_counted: bool,
    start_ns: i64,
    /// The time of its children, less what was paused.
    children_ns: u64,
    /// A setting ends with the span that it is in.
    setting: Option<Setting>,
}

/// Listens to one track.
pub struct Measure<'a> {
    tree: &'a mut Tree,
    max_depth: usize,
    /// Paused time is no node's own.
    pauses: &'a Pauses,
    /// Set this to make every node a child of the root.
    pub is_flat: bool,
    cells: FxHashMap<NodeId, Cell>,
    /// The open visits below the root, the outermost first.
    open: Vec<Visit>,
    /// The time of the root's children.
    outermost_ns: u64,
    /// How many open spans the innermost visit stands for, if it is at the depth limit.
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
            open: Vec::new(),
            outermost_ns: 0,
            too_deep: 0,
            left_out: LeftOut::default(),
        }
    }

    /// Returns the cells by node. Only a master thread counts as a visit of the root.
    pub fn finish(
        mut self,
        [start_ns, end_ns]: [i64; 2],
        is_master: bool,
        left_out: &mut LeftOut,
    ) -> io::Result<FxHashMap<NodeId, Cell>> {
        self.end_settings(0, end_ns)?;
        // Items overlap on a track that is not nested, and their sum may then exceed its length.
        let time_ns = end_ns.abs_diff(start_ns).max(self.outermost_ns);
        let root = self.cells.entry(ROOT).or_default();
        root.add(
            time_ns,
            time_ns - self.outermost_ns,
            is_master.then_some(time_ns),
        );
        for (node, cell) in &self.cells {
            let total_ns = &mut self.tree.weights[*node as usize].total_ns;
            *total_ns = total_ns.saturating_add(cell.inclusive.sum_ns);
        }
        left_out.merge(&self.left_out);
        Ok(self.cells)
    }

    /// The visit under whose node the next one goes.
    fn caller(&self) -> Option<&Visit> {
        self.open.last().filter(|_| !self.is_flat)
    }

    fn caller_node(&self) -> NodeId {
        self.caller().map_or(ROOT, |visit| visit.node)
    }

    /// Returns whether the visit's path has a node of its own.
    #[inline]
    fn open_visit(&mut self, label: Label, start_ns: i64, setting: Option<Setting>) -> bool {
        let parent = self.caller_node();
        let mut visit = Visit {
            node: parent,
            unlisted: None,
            is_counted: true,
            start_ns,
            children_ns: 0,
            setting,
        };
        if let Some(path) = self.caller().and_then(|caller| caller.unlisted) {
            visit.unlisted = Some(path.then(label));
            visit.is_counted = false;
        } else if let Some(node) = self.tree.child(parent, label) {
            visit.node = node;
        } else {
            visit.unlisted = Some(self.tree.weights[parent as usize].path.then(label));
            visit.node = self.tree.child(parent, Label::Collapse).unwrap_or(parent);
        }
        self.open.push_mut(visit).unlisted.is_none()
    }

    #[inline]
    fn close_visit(&mut self, visit: &Visit, end_ns: i64, visit_ns: Option<u64>) -> io::Result<()> {
        let time_ns = end_ns.abs_diff(visit.start_ns);
        if let Some(path) = visit.unlisted {
            self.tree.paths.note(path.key(), time_ns)?;
        }
        if visit.is_counted {
            let recorded_ns = self
                .pauses
                .recorded_ns(visit.start_ns, end_ns)
                .unsigned_abs();
            let own_ns = recorded_ns.saturating_sub(visit.children_ns);
            self.cells
                .entry(visit.node)
                .or_default()
                .add(time_ns, own_ns, visit_ns);
            let siblings_ns = self
                .open
                .last_mut()
                .map_or(&mut self.outermost_ns, |parent| &mut parent.children_ns);
            *siblings_ns = siblings_ns.saturating_add(recorded_ns);
        }
        Ok(())
    }

    fn is_at_depth_limit(&self) -> bool {
        self.open.len() >= self.max_depth
    }

    /// Hears that a span is entered, for a caller whose items have notes of another type.
    #[inline]
    pub fn begin(&mut self, start_ns: i64, region: u32, is_first: bool) {
        if self.is_at_depth_limit() {
            self.left_out.add(TOO_DEEP, is_first.into());
            self.too_deep += 1;
            if self.too_deep == 1 {
                self.open_visit(Label::Collapse, start_ns, None);
            }
        } else if !self.open_visit(Label::Region(region), start_ns, None) {
            self.left_out.add(TOO_MANY, is_first.into());
        }
    }

    /// Hears that the innermost span is left.
    #[inline]
    pub fn end<N>(&mut self, time_ns: i64, item: &Item<N>, is_first: bool) -> io::Result<()> {
        crate::check_cancelled()?;
        self.too_deep = self.too_deep.saturating_sub(1);
        if self.too_deep > 0 {
            return Ok(());
        }
        self.end_settings(0, time_ns)?;
        let visit_ns = is_first.then(|| item.end_ns().abs_diff(item.start_ns));
        self.open
            .pop()
            .map_or(Ok(()), |visit| self.close_visit(&visit, time_ns, visit_ns))
    }

    /// Ends the settings of the innermost span, but leaves at least `kept` visits open.
    #[inline]
    fn end_settings(&mut self, kept: usize, time_ns: i64) -> io::Result<()> {
        while self.open.len() > kept
            && let Some(
                visit @ Visit {
                    setting: Some(setting),
                    ..
                },
            ) = self.open.pop_if(|visit| visit.setting.is_some())
        {
            let length_ns = time_ns.abs_diff(visit.start_ns);
            let key = Key {
                group: setting.parameter,
                depth: 0,
                id: setting.number.into(),
            };
            self.tree.values.note(key, length_ns)?;
            self.close_visit(&visit, time_ns, Some(length_ns))?;
        }
        Ok(())
    }

    /// A parameter that is set again in the same span ends its earlier node, or a loop would nest
    /// them.
    fn begin_setting(&mut self, time_ns: i64, setting: Setting) -> io::Result<()> {
        let settings = self
            .open
            .iter()
            .rev()
            .take_while(|visit| visit.setting.is_some())
            .count();
        let first = self.open.len() - settings;
        let is_same_parameter = |visit: &Visit| {
            visit
                .setting
                .is_some_and(|set| set.parameter == setting.parameter)
        };
        if let Some(at) = self.open[first..].iter().position(is_same_parameter) {
            self.end_settings(first + at, time_ns)?;
        }
        let has_node = !self.is_at_depth_limit()
            && self.tree.has_value(setting)
            && self.open_visit(Label::Setting(setting.number), time_ns, Some(setting));
        self.left_out.add(TOO_MANY_VALUES, (!has_node).into());
        Ok(())
    }
}

impl Listener<Note> for Measure<'_> {
    fn enter(&mut self, start_ns: i64, item: &Item<Note>, is_first: bool) -> io::Result<()> {
        self.begin(start_ns, item.label, is_first);
        Ok(())
    }

    fn leave(&mut self, time_ns: i64, item: &Item<Note>, is_first: bool) -> io::Result<()> {
        self.end(time_ns, item, is_first)
    }

    fn point(&mut self, time_ns: i64, note: Note) -> io::Result<()> {
        match note {
            Note::Setting(setting) => self.begin_setting(time_ns, setting)?,
            Note::Bytes(bytes) => self
                .cells
                .entry(self.caller_node())
                .or_default()
                .bytes
                .merge(bytes),
        }
        Ok(())
    }
}
