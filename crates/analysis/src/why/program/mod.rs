//! The model of a whole trace: one tree of calls, and for each process a track of changes over it.
//!
//! A track is a process's timeline without the functions that take a negligible time. It lies in a
//! temporary file, so the model can be walked again and again in bounded memory.

mod import;
pub mod members;
mod track;
pub mod walk;

use std::io;

use lanescope_model::{Process, ProcessId, Step};
use lanescope_spill::{List, Spool};
use rustc_hash::FxHashMap;

use self::import::Importer;
pub use self::track::{Change, Phase, Source, Track};
use super::cause::Cause;
use super::process::places::{Line, Name, Places};
use super::process::timeline::SampledLines;
use super::process::tree::{Kind, NodeId, Tree};
use super::ranks::{Attendance, Meetings};

#[derive(Default)]
pub struct Model {
    pub tree: Tree,
    pub places: Places,
    sampled_lines: SampledLines,
    /// The processes that did anything, in order of their ids once the model is finished.
    pub tracks: Vec<Track>,
    /// The first is this model's own, and the others are of those that it has absorbed.
    files: Vec<TrackFile>,
    attendances: List<Attendance>,
    /// The user's line behind a call into a library, where only a launch within the call has it.
    inferred_lines: FxHashMap<NodeId, Line>,
    /// The line with the most samples, by the name and file of its function.
    hottest_lines: FxHashMap<(Name, Name), Line>,
    /// How the self time of a node divides among its brief calls, where it has any.
    brief_shares: FxHashMap<NodeId, Vec<(NodeId, f64)>>,
}

#[derive(Default)]
struct TrackFile {
    spool: Spool,
    /// The node in this model of each that the file names. It is empty if they are the same.
    nodes: Vec<NodeId>,
}

impl Model {
    pub fn add_process(&mut self, source: &Source, process: &Process) -> io::Result<()> {
        if self.files.is_empty() {
            self.files.push(TrackFile::default());
        }
        let track = Track::write(self, source, process)?;
        self.tracks.extend(track);
        self.places.flush()
    }

    /// Takes over the processes of another model, without copying their tracks.
    pub fn absorb(&mut self, other: Self) -> io::Result<()> {
        let mut importer = Importer::new(&other.tree, &other.places);
        let mut nodes = Vec::with_capacity(other.tree.len());
        for id in other.tree.ids() {
            let node = importer.node(self, id)?;
            importer.add_times(self, id, node);
            nodes.push(node);
        }
        importer.add_lines(self, &other.sampled_lines)?;
        let first_file = self.files.len();
        for mut track in other.tracks {
            track.file += first_file;
            if let Some(steps) = &mut track.steps {
                steps
                    .anchors
                    .iter_mut()
                    .for_each(|node| *node = nodes[node.index()]);
            }
            self.tracks.push(track);
        }
        for mut file in other.files {
            file.nodes = match file.nodes.is_empty() {
                true => nodes.clone(),
                false => file.nodes.iter().map(|node| nodes[node.index()]).collect(),
            };
            self.files.push(file);
        }
        self.places.flush()
    }

    /// Adds what the ranks waited for, after the last process.
    pub fn finish(&mut self, meetings: Meetings) -> io::Result<()> {
        self.tracks.sort_by_key(|track| track.process);
        meetings.rows.drain(|row| self.attendances.push(row))?;
        let mut lines: Vec<_> = self.sampled_lines.iter().collect();
        lines.sort_by_key(|((_, line), count)| (**count, *line));
        let lines = lines
            .into_iter()
            .map(|((function, line), _)| ((*function, line.file()), *line));
        self.hottest_lines = lines.collect();
        for node in self.tree.ids() {
            let line = self.tree[node].context.users_line;
            if let Some((line, call)) = line.zip(self.call_into_library(node)) {
                self.inferred_lines.entry(call).or_insert(line);
            }
        }
        let is_brief = |node: &NodeId| self.tree[*node].frame.kind == Kind::Brief;
        for brief in self.tree.ids().filter(is_brief) {
            if let Some(host) = self.tree.stack(brief).find(|node| !is_brief(node)) {
                let share = self.tree[brief].self_ns as f64 / self.tree[host].self_ns.max(1) as f64;
                self.brief_shares
                    .entry(host)
                    .or_default()
                    .push((brief, share));
            }
        }
        for (host, shares) in &mut self.brief_shares {
            let sum: f64 = shares.iter().map(|(_, share)| share).sum();
            shares
                .iter_mut()
                .for_each(|(_, share)| *share /= sum.max(1.0));
            shares.push((*host, (1.0 - sum).max(0.0)));
        }
        Ok(())
    }

    /// Lists the nodes among which the self time of `node` divides, each with its share.
    pub fn parts_of(&self, node: NodeId) -> impl Iterator<Item = (NodeId, f64)> {
        let shares = self.brief_shares.get(&node);
        let whole = shares.is_none().then_some((node, 1.0));
        shares.into_iter().flatten().copied().chain(whole)
    }

    /// Returns the outermost frame below the user's innermost function on the stack of `node`.
    fn call_into_library(&self, node: NodeId) -> Option<NodeId> {
        let stack = self.tree.stack(node);
        stack
            .take_while(|node| !self.tree[*node].frame.is_users_function())
            .last()
    }

    /// Returns the user's line behind a node in a library, for traces that have no lines of calls.
    pub fn inferred_line(&self, node: NodeId) -> Option<Line> {
        let call = self
            .call_into_library(node)
            .filter(|call| self.tree[*call].frame.is_function())?;
        self.inferred_lines.get(&call).copied()
    }

    /// Returns the line on which samples found a function most often.
    pub fn hottest_line(&self, function: Name, file: Name) -> Option<Line> {
        self.hottest_lines.get(&(function, file)).copied()
    }

    /// Lists each sampled line with its function, and its share of that function's own time.
    pub fn line_shares(&self) -> impl Iterator<Item = (Name, Line, f64)> {
        let mut totals = FxHashMap::<(Name, Name), u64>::default();
        for ((function, line), count) in &self.sampled_lines {
            *totals.entry((*function, line.file())).or_default() += count;
        }
        self.sampled_lines
            .iter()
            .map(move |((function, line), count)| {
                (
                    *function,
                    *line,
                    *count as f64 / totals[&(*function, line.file())] as f64,
                )
            })
    }

    pub fn track_of(&self, process: ProcessId) -> Option<&Track> {
        let index = self
            .tracks
            .binary_search_by_key(&process, |track| track.process);
        Some(&self.tracks[index.ok()?])
    }

    /// Whether these are several ranks of whose waits for each other the trace has nothing.
    pub fn hides_waits_between(&self, program: &[&Track]) -> bool {
        let is_wait = |node| self.tree[node].context.cause() == Cause::WaitingForRank;
        program.len() > 1 && !self.has_meetings() && !self.tree.ids().any(is_wait)
    }

    /// Whether the trace tells which rank waited for which.
    pub fn has_meetings(&self) -> bool {
        !self.attendances.is_empty()
    }

    /// Lists the steps of one process.
    pub fn steps_of(&self, track: &Track) -> io::Result<Vec<Step>> {
        let mut steps = Vec::new();
        for block in track.step_blocks() {
            steps.extend(self.files[track.file].spool.read::<Step>(*block)?);
        }
        Ok(steps)
    }
}
