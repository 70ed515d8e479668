//! timemory's call-path profiles, as rocprof-sys writes them. A process is a rank, and each thread
//! or stream has a tree of its own in it.

mod json;
mod metrics;
mod table;

use std::hash::BuildHasher;
use std::io;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use lanescope_analysis::call_tree::ROOT;
use lanescope_export::fates::without_place;
use lanescope_export::locations::ThreadNumbers;
use lanescope_export::profile::measure::{Cell, Measure};
use lanescope_export::profile::{self, Label, Tree};
use lanescope_export::{LeftOut, Pass, destination, notes};
use lanescope_model::{Loss, Pauses, Process, TableSet};
use lanescope_spill::{Block, Spool};
use lanescope_store::Trace;
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::metrics::Source;
use crate::rocprof_sys::layout::calls::{self, Gathered, Labels, Lane};
use crate::rocprof_sys::layout::{Choice, fates};
use crate::rocprofv3::layout::Selection;
use crate::scan;

pub use self::metrics::{METRICS, Metric, TIME_UNITS};

/// The tree layout nests two levels for each call, and Python's reader gives up at about a
/// thousand.
pub const MAX_DEPTH: usize = 256;
const TOO_DEEP: &str = "(deeper calls)";

#[derive(Clone)]
pub struct Options {
    /// Deeper calls become one node.
    pub max_depth: usize,
    /// Every function is at depth 0.
    pub is_flat: bool,
    pub collapses_threads: bool,
    pub has_list_layout: bool,
    pub has_tree_layout: bool,
    /// One of [`TIME_UNITS`].
    pub time_unit: (&'static str, u64),
    /// The decimals of a table's numbers.
    pub precision: usize,
    /// The width at which a table's labels are cut.
    pub max_width: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_depth: MAX_DEPTH,
            is_flat: false,
            collapses_threads: false,
            has_list_layout: true,
            has_tree_layout: true,
            time_unit: TIME_UNITS[0],
            precision: 6,
            max_width: 120,
        }
    }
}

/// One thread's cells, as pairs of a node and its cell.
struct Location {
    source: Source,
    thread: usize,
    nodes: usize,
    cells: Block,
}

struct Rank {
    pid: u32,
    locations: Vec<Location>,
}

pub struct Profile {
    options: Options,
    tree: Tree,
    sums: Sums,
    /// The trace's losses and failed processes, if it has any: as JSON, and as the last lines of a
    /// table.
    troubles: Option<serde_json::Value>,
    loss_lines: String,
}

/// What one measurement of the processes gives, beside the tree.
#[derive(Default)]
struct Sums {
    labels: Labels,
    ranks: Vec<Rank>,
    cells: Spool,
    left_out: LeftOut,
}

/// A node as one thread has it.
struct Visit<'a> {
    thread: usize,
    depth: usize,
    label: &'a str,
    cell: &'a Cell,
    /// The time of all the thread's outermost nodes.
    total_ns: u64,
}

/// Gives the hash that identifies a label. It is never 0, since readers skip such a node.
pub fn hash(label: &str) -> u64 {
    FxBuildHasher.hash_one(label).max(1)
}

/// Writes one JSON file with every metric that the trace has. Returns the rows that had no place.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    let selection = Selection {
        window: window.clone(),
        ..Selection::default()
    };
    let choice = Choice {
        selection,
        ..Choice::default()
    };
    let mut processes = Vec::from_iter(trace.processes());
    processes.sort_by_key(|process| (process.rank.is_none(), process.rank));
    destination::file(path, |out| {
        let mut left_out = LeftOut::default();
        let without_place = TableSet::of(&without_place(&fates::TIMEMORY));
        Pass::over_trace(trace, window)
            .needing(without_place)
            .each_batch(|batch| {
                left_out.add_tables(&fates::TIMEMORY, batch);
                Ok(())
            })?;
        let losses = scan::losses(trace)?;
        let mut profile = Profile::new(trace, &processes, &losses, &choice, Options::default())?;
        profile.sums.ranks.retain(|rank| !rank.locations.is_empty());
        let metrics = METRICS.iter().filter(|metric| profile.has(metric));
        profile.write_json(&Vec::from_iter(metrics), out)?;
        left_out.merge(profile.left_out());
        Ok(left_out)
    })
}

impl Sums {
    /// Measures one process, as the next rank.
    fn add(
        &mut self,
        trace: &Trace,
        process: &Process,
        choice: &Choice,
        options: &Options,
        tree: &mut Tree,
    ) -> Result<()> {
        let Gathered { playback, pauses } =
            calls::gather(trace, process, choice, &mut self.labels, true)?;
        let mut threads = ThreadNumbers::new(Lane::Thread(process.pid));
        let mut locations = Vec::new();
        // An op goes on through a pause, and a sample stands only for time that was recorded.
        let no_pauses = Pauses::default();
        playback.play(|player| {
            let lane = &player.track.owner;
            let thread = if options.collapses_threads {
                0
            } else {
                threads.of(lane.owner())
            };
            let pauses = if matches!(lane, Lane::Thread(_)) {
                &pauses
            } else {
                &no_pauses
            };
            let mut measure = Measure::new(tree, options.max_depth, pauses);
            measure.is_flat = options.is_flat;
            calls::play(player, &self.labels, |edge| {
                match edge.is_enter {
                    true => measure.begin(edge.time_ns, edge.row.label, edge.is_first),
                    false => measure.end(edge.time_ns, edge.row, edge.is_first)?,
                }
                Ok(())
            })?;
            let mut cells = measure.finish([0; 2], false, &mut self.left_out)?;
            cells.remove(&ROOT);
            let sources: &[_] = match lane {
                Lane::Samples {
                    is_waiting: true, ..
                } => &[Source::Samples],
                Lane::Samples { .. } => &[Source::Samples, Source::CpuSamples],
                _ => &[Source::Calls],
            };
            sources.iter().try_for_each(|source| {
                store(
                    &mut self.cells,
                    &mut locations,
                    *source,
                    thread,
                    cells.clone(),
                )
            })
        })?;
        locations.sort_by_key(|location| location.thread);
        self.ranks.push(Rank {
            pid: process.pid,
            locations,
        });
        Ok(())
    }
}

impl Profile {
    /// Measures the processes, each as one rank. `losses` are those of the whole trace, which the
    /// files repeat.
    pub fn new(
        trace: &Trace,
        processes: &[&Process],
        losses: &[Loss],
        choice: &Choice,
        options: Options,
    ) -> Result<Self> {
        let (tree, sums) = profile::grow(|tree| {
            let mut sums = Sums::default();
            processes
                .iter()
                .try_for_each(|process| sums.add(trace, process, choice, &options, tree))?;
            Ok(sums)
        })?;
        Ok(Self {
            options,
            tree,
            sums,
            troubles: notes::troubles(trace, losses),
            loss_lines: notes::loss_lines(losses),
        })
    }

    /// The calls that have no node of their own.
    pub fn left_out(&self) -> &LeftOut {
        &self.sums.left_out
    }

    pub fn into_labels(self) -> Labels {
        self.sums.labels
    }

    pub fn has(&self, metric: &Metric) -> bool {
        self.sums
            .ranks
            .iter()
            .any(|rank| rank.locations_of(metric).next().is_some())
    }

    fn label(&self, node: u32) -> Arc<str> {
        match self.tree.nodes.label(node) {
            Label::Region(number) => self.sums.labels.label(number),
            _ => TOO_DEEP.into(),
        }
    }

    /// Visits a rank's nodes thread by thread, each node before its children.
    fn walk(
        &self,
        rank: &Rank,
        metric: &Metric,
        mut visit: impl FnMut(Visit) -> io::Result<()>,
    ) -> io::Result<()> {
        for Location { thread, cells, .. } in rank.locations_of(metric) {
            let mut cells = self.sums.cells.read::<(u32, Cell)>(*cells)?;
            cells.sort_by_key(|(node, _)| *node);
            let total_ns = cells.iter().fold(0_u64, |sum, (_, cell)| {
                sum.saturating_add(cell.exclusive.sum_ns)
            });
            let mut children = FxHashMap::<u32, Vec<_>>::default();
            for (node, cell) in cells.iter().rev() {
                children
                    .entry(self.tree.nodes.parent(*node))
                    .or_default()
                    .push((*node, cell));
            }
            let mut below = |node, depth| {
                children
                    .remove(&node)
                    .into_iter()
                    .flatten()
                    .map(move |child| (child, depth))
            };
            let mut stack: Vec<_> = below(ROOT, 0).collect();
            while let Some(((node, cell), depth)) = stack.pop() {
                visit(Visit {
                    thread: *thread,
                    depth,
                    label: &self.label(node),
                    cell,
                    total_ns,
                })?;
                stack.extend(below(node, depth + 1));
            }
        }
        self.sums.labels.check().map_err(io::Error::other)
    }
}

/// Stores one location's cells. If the location has cells already, from a side track or a collapsed
/// thread, the two are merged.
fn store(
    spool: &mut Spool,
    locations: &mut Vec<Location>,
    source: Source,
    thread: usize,
    mut cells: FxHashMap<u32, Cell>,
) -> io::Result<()> {
    if let Some(at) = locations
        .iter()
        .position(|location| (location.source, location.thread) == (source, thread))
    {
        for (node, earlier) in spool.read::<(u32, Cell)>(locations.remove(at).cells)? {
            cells.entry(node).or_default().merge(&earlier);
        }
    }
    if !cells.is_empty() {
        let nodes = cells.len();
        locations.push(Location {
            source,
            thread,
            nodes,
            cells: spool.write(&Vec::from_iter(cells))?,
        });
    }
    Ok(())
}

impl Rank {
    fn locations_of(&self, metric: &Metric) -> impl Iterator<Item = &Location> {
        self.locations
            .iter()
            .filter(|location| location.source == metric.source)
    }

    /// How many digits its threads' numbers take.
    fn thread_width(&self) -> usize {
        self.locations
            .last()
            .map_or(1, |last| last.thread.to_string().len())
    }
}

impl Visit<'_> {
    /// Gives the label with its thread and its indentation, as in `|0>>>   |_solve`.
    fn prefix(&self, thread_width: usize) -> String {
        let branch = self
            .depth
            .checked_sub(1)
            .map(|levels| "  ".repeat(levels) + "|_")
            .unwrap_or_default();
        format!("|{:0thread_width$}>>> {branch}{}", self.thread, self.label)
    }
}
