//! Finds the next, the previous or the longest item of some labels.
//!
//! The items that the index lists are searched first, strip by strip. The others are in bursts, and
//! take a block of the store to read. So the blocks' digests are ranked by the best match that each
//! could hold, and blocks are read in that order until none is left that could do better.

use std::cmp::Reverse;

use anyhow::Result;
use lanescope_model::ProcessId;
use serde::Deserialize;

use crate::index::{
    BlockDigest, Direction, Index, Item, Label, LabelId, Lane, LaneKey, Leaf, Strip, Summary,
};
use crate::selection::{Found, Position};
use crate::time::Window;

/// An item must match all that is given.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Criteria {
    /// Part of a name, a cause or a file, in upper or lower case.
    text: Option<String>,
    name: Option<String>,
    /// Kinds of labels, joined by commas.
    kinds: Option<String>,
    cause: Option<String>,
    file: Option<String>,
    line: Option<u32>,
    process: Option<ProcessId>,
    device: Option<String>,
    lane: Option<usize>,
    level: Option<u32>,
    /// The name of a row of a diff.
    alike: Option<String>,
    from: Option<i64>,
    to: Option<i64>,
}

#[derive(Clone, Copy)]
pub enum Goal {
    After(Position),
    Before(Position),
    Longest,
}

impl Criteria {
    pub fn of_name(process: ProcessId, kinds: &str, name: &str) -> Self {
        Self {
            process: Some(process),
            kinds: Some(kinds.into()),
            name: Some(name.into()),
            ..Self::default()
        }
    }

    fn label_matcher(&self) -> impl Fn(&Label) -> bool {
        let text = self.text.as_ref().map(|text| text.to_lowercase());
        let is = |wanted: &Option<String>, actual: Option<&str>| {
            wanted.is_none() || wanted.as_deref() == actual
        };
        move |label| {
            let words = match &label.cause {
                // The name is that of the kernel or call to blame. A search for those must not stop
                // here.
                Some(cause) => [Some(cause), None],
                None => [Some(&label.name), label.file.as_ref()],
            };
            let has_text = |text: &String| {
                words
                    .iter()
                    .flatten()
                    .any(|word| word.to_lowercase().contains(text))
            };
            is(&self.name, Some(&label.name))
                && self.alike.as_ref().is_none_or(|name| label.is_like(name))
                && is(&self.cause, label.cause.as_deref())
                && is(&self.file, label.file.as_deref())
                && (self.line.is_none() || self.line == label.line)
                && self
                    .kinds
                    .as_ref()
                    .is_none_or(|kinds| kinds.split(',').any(|kind| *kind == *label.kind))
                && text.as_ref().is_none_or(has_text)
        }
    }

    fn matches_lane(&self, number: usize, lane: &Lane) -> bool {
        let device = if let LaneKey::Device { device, .. } = &lane.key {
            Some(&**device)
        } else {
            None
        };
        self.lane.is_none_or(|wanted| wanted == number)
            && self.process.is_none_or(|wanted| wanted == lane.process)
            && (self.device.is_none() || self.device.as_deref() == device)
    }
}

pub fn find(index: &Index, criteria: &Criteria, goal: Goal) -> Result<Option<Found>> {
    let is_match: Vec<_> = index
        .labels()
        .iter()
        .map(criteria.label_matcher())
        .collect();
    let matching = (0..).zip(&is_match).filter(|(_, is_match)| **is_match);
    let label_bits = matching.fold(0, |bits, (id, _)| bits | LabelId(id).bit());
    if label_bits == 0 {
        return Ok(None);
    }
    let window = Window {
        from_ns: criteria.from.unwrap_or(i64::MIN),
        to_ns: criteria.to.unwrap_or(i64::MAX),
    };
    let mut search = Search {
        index,
        criteria,
        goal,
        is_match,
        window,
        best: None,
    };
    let lanes =
        (0..index.lanes.len()).filter(|lane| criteria.matches_lane(*lane, &index.lanes[*lane]));
    let lanes: Vec<_> = lanes.collect();
    for lane in &lanes {
        search.try_listed_items(*lane, label_bits)?;
    }
    for candidate in search.rank_blocks(&lanes)? {
        if search.could_win_anywhere(candidate.digest.window, candidate.longest_ns) {
            search.try_bursts(&candidate, &lanes)?;
        }
    }
    Ok(search.best)
}

struct Search<'a> {
    index: &'a Index,
    criteria: &'a Criteria,
    goal: Goal,
    /// Whether each label matches, by its id.
    is_match: Vec<bool>,
    window: Window,
    best: Option<Found>,
}

/// A block whose bursts may hold a match.
struct Candidate<'a> {
    digest: &'a BlockDigest,
    process: ProcessId,
    /// No match in those bursts is longer than this.
    longest_ns: i64,
}

impl<'a> Search<'a> {
    fn matches(&self, label: LabelId) -> bool {
        self.is_match.get(label.0 as usize) == Some(&true)
    }

    /// Whether an item between two positions, and no longer than `longest_ns`, could beat the best.
    fn could_win(&self, first: Position, last: Position, longest_ns: i64) -> bool {
        match self.goal {
            Goal::After(from) => {
                last > from && self.best.is_none_or(|best| first < best.position())
            }
            Goal::Before(from) => {
                first < from && self.best.is_none_or(|best| last > best.position())
            }
            Goal::Longest => self
                .best
                .is_none_or(|best| longest_ns > best.item.duration_ns()),
        }
    }

    fn could_win_anywhere(&self, window: Window, longest_ns: i64) -> bool {
        let first = Position {
            start_ns: window.from_ns,
            lane: 0,
            level: 0,
        };
        let last = Position {
            start_ns: window.to_ns,
            lane: usize::MAX,
            level: u32::MAX,
        };
        self.window.touches(window.from_ns, window.to_ns) && self.could_win(first, last, longest_ns)
    }

    fn is_promising(&self, summary: &Summary, lane: usize, level: u32) -> bool {
        let at = |start_ns| Position {
            start_ns,
            lane,
            level,
        };
        summary.touches(self.window)
            && self.could_win(at(summary.start_ns), at(summary.end_ns), summary.longest_ns)
    }

    fn try_item(&mut self, item: Item, lane: usize, level: u32) {
        let found = Found { lane, level, item };
        if self.matches(item.label)
            && item.touches(self.window)
            && self.could_win(found.position(), found.position(), item.duration_ns())
        {
            self.best = Some(found);
        }
    }

    fn wanted_strips(&self, lane: usize) -> Result<Vec<Strip>> {
        let mut strips = self.index.strips(lane)?;
        strips.retain(|strip| {
            self.criteria
                .level
                .is_none_or(|wanted| wanted == strip.level)
        });
        Ok(strips)
    }

    fn direction(&self) -> Direction {
        if let Goal::Before(_) = self.goal {
            Direction::Backwards
        } else {
            Direction::Forwards
        }
    }

    fn try_listed_items(&mut self, lane: usize, label_bits: u64) -> Result<()> {
        for strip in self.wanted_strips(lane)? {
            let mut cursor = self.index.cursor(&strip, self.direction());
            while let Some(leaf) = cursor.next_leaf(|group| {
                group.label_bits & label_bits != 0
                    && self.is_promising(&group.summary, lane, strip.level)
            })? {
                if let Leaf::Item(item) = leaf {
                    self.try_item(item, lane, strip.level);
                }
            }
        }
        Ok(())
    }

    /// The blocks that could beat the best so far, the most promising first.
    fn rank_blocks(&self, lanes: &[usize]) -> Result<Vec<Candidate<'a>>> {
        let mut processes: Vec<_> = lanes
            .iter()
            .map(|lane| self.index.lanes[*lane].process)
            .collect();
        processes.sort_unstable();
        let mut candidates = Vec::new();
        for digest in &self.index.digests {
            if let Some(process) = self.index.events.process_of(digest.block)
                && processes.binary_search(&process).is_ok()
                && self
                    .could_win_anywhere(digest.window, digest.window.to_ns - digest.window.from_ns)
            {
                let labels = digest.longest_by_label(&self.index.file)?.into_iter();
                let longest_ns = labels
                    .filter(|(label, _)| self.matches(*label))
                    .map(|(_, ns)| ns)
                    .max();
                candidates.extend(longest_ns.map(|longest_ns| Candidate {
                    digest,
                    process,
                    longest_ns,
                }));
            }
        }
        match self.goal {
            Goal::After(_) => candidates.sort_by_key(|block| block.digest.window.from_ns),
            Goal::Before(_) => candidates.sort_by_key(|block| Reverse(block.digest.window.to_ns)),
            Goal::Longest => candidates.sort_by_key(|block| Reverse(block.longest_ns)),
        }
        Ok(candidates)
    }

    /// Reads one block's bursts, as far as they are in the given lanes and could beat the best.
    fn try_bursts(
        &mut self,
        Candidate {
            digest, process, ..
        }: &Candidate,
        lanes: &[usize],
    ) -> Result<()> {
        let index = self.index;
        let is_near = |lane: &&usize| {
            let lane = &index.lanes[**lane];
            lane.process == *process && digest.window.touches(lane.start_ns, lane.end_ns)
        };
        for &lane in lanes.iter().filter(is_near) {
            for strip in self.wanted_strips(lane)? {
                let mut cursor = index.cursor(&strip, self.direction());
                while let Some(leaf) = cursor.next_leaf(|group| {
                    group.summary.touches(digest.window)
                        && self.is_promising(&group.summary, lane, strip.level)
                })? {
                    if let Leaf::Burst(burst) = leaf
                        && burst.first.block == digest.block
                        && self.is_promising(&burst.summary, lane, strip.level)
                    {
                        for item in index.events.items_of(&burst)? {
                            self.try_item(item, lane, strip.level);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
