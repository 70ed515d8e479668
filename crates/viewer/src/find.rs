//! Finds the next, the previous or the longest item of some labels.

use std::io;

use lanescope_model::ProcessId;
use serde::Deserialize;

use crate::index::{Group, Index, Label, LabelId, Track};
use crate::selection::Found;

/// An item must match all that is given.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// Part of a name, a cause or a file, in any case.
    text: Option<String>,
    name: Option<String>,
    /// Joined by commas.
    kinds: Option<String>,
    cause: Option<String>,
    file: Option<String>,
    line: Option<u32>,
    process: Option<ProcessId>,
    device: Option<String>,
    lane: Option<usize>,
    level: Option<u32>,
    /// Its name in a diff.
    alike: Option<String>,
    from: Option<i64>,
    to: Option<i64>,
}

/// Puts all items in one order: the start, the lane and the level.
pub type Position = (i64, usize, u32);

#[derive(Clone, Copy)]
pub enum Goal {
    After(Position),
    Before(Position),
    Longest,
}

impl Filter {
    pub fn of_name(process: ProcessId, kinds: &str, name: &str) -> Self {
        Self {
            process: Some(process),
            kinds: Some(kinds.into()),
            name: Some(name.into()),
            ..Self::default()
        }
    }

    fn matcher(&self) -> impl Fn(&Label) -> bool {
        let text = self.text.as_ref().map(|text| text.to_lowercase());
        let is = |wanted: &Option<String>, actual: Option<&str>| {
            wanted.is_none() || wanted.as_deref() == actual
        };
        move |label| {
            let mut words = match &label.cause {
                // Its name is that of the kernel or the call to blame, which a search for those should pass over.
                Some(cause) => [Some(cause), None],
                None => [Some(&label.name), label.file.as_ref()],
            }
            .into_iter()
            .flatten();
            is(&self.name, Some(&label.name))
                && self.alike.as_ref().is_none_or(|name| label.is_like(name))
                && is(&self.cause, label.cause.as_deref())
                && is(&self.file, label.file.as_deref())
                && (self.line.is_none() || self.line == label.line)
                && self
                    .kinds
                    .as_ref()
                    .is_none_or(|kinds| kinds.split(',').any(|kind| *kind == *label.kind))
                && text
                    .as_ref()
                    .is_none_or(|text| words.any(|word| word.to_lowercase().contains(text)))
        }
    }
}

pub fn find(index: &Index, filter: &Filter, goal: Goal) -> io::Result<Option<Found>> {
    let matches: Vec<_> = index.labels().iter().map(filter.matcher()).collect();
    let matching = (0..).zip(&matches).filter(|(_, matches)| **matches);
    let bits = matching.fold(0, |bits, (id, _)| bits | LabelId(id).bit());
    let (from_ns, to_ns) = (
        filter.from.unwrap_or(i64::MIN),
        filter.to.unwrap_or(i64::MAX),
    );
    let mut best: Option<Found> = None;
    for (number, lane) in index.lanes().iter().enumerate() {
        let device = if let Track::Device { device, .. } = &lane.track {
            Some(&**device)
        } else {
            None
        };
        let is_wanted = filter.lane.is_none_or(|it| it == number)
            && filter.process.is_none_or(|it| it == lane.process)
            && (filter.device.is_none() || filter.device.as_deref() == device);
        let rows = if is_wanted && bits != 0 {
            lane.rows(&index.file)?
        } else {
            Vec::new()
        };
        for row in rows
            .iter()
            .filter(|row| filter.level.is_none_or(|it| it == row.level))
        {
            // Whether anything that starts between these two times could be better.
            let could_win = |best: &Option<Found>, first_ns, last_ns, longest_ns| {
                let (first, last) = ((first_ns, number, row.level), (last_ns, number, row.level));
                match goal {
                    Goal::After(from) => {
                        last > from && best.is_none_or(|best| first < best.position())
                    }
                    Goal::Before(from) => {
                        first < from && best.is_none_or(|best| last > best.position())
                    }
                    Goal::Longest => best.is_none_or(|best| longest_ns > best.item.duration_ns()),
                }
            };
            let opens = |best: &_, it: &Group| {
                it.label_bits & bits != 0
                    && it.touches(from_ns, to_ns)
                    && could_win(best, it.start_ns, it.end_ns, it.longest_ns)
            };
            let mut cursor = if let Goal::Before(_) = goal {
                row.backwards(&index.file)
            } else {
                row.forwards(&index.file)
            };
            while let Some(item) = cursor.next(|group| opens(&best, group))? {
                if matches.get(item.label.0 as usize) == Some(&true)
                    && item.as_group().touches(from_ns, to_ns)
                    && could_win(&best, item.start_ns, item.start_ns, item.duration_ns())
                {
                    best = Some(Found {
                        lane: number,
                        level: row.level,
                        item,
                    });
                }
            }
        }
    }
    Ok(best)
}
