//! One item, with all that explains it: its arguments, the stack that it ran under or was launched from, and its ops.

use std::io;

use lanescope_analysis::why::Cause;
use serde::{Serialize, Serializer};

use crate::find::{Filter, Goal, Position, find};
use crate::index::{Extra, Index, Item, Lane, MAX_TIME_NS, ThreadPart, Track};
use crate::overview::Legend;

const MAX_THREADS_TRIED: usize = 64;
const MAX_OPS_SHOWN: usize = 20;
/// In each row of a stream, from a call's start on. No queue is as deep as this.
const MAX_OPS_TRIED: usize = 1 << 13;

#[derive(Clone, Copy)]
pub struct Found {
    pub lane: usize,
    pub level: u32,
    pub item: Item,
}

impl Found {
    pub fn position(&self) -> Position {
        (self.item.start_ns, self.lane, self.level)
    }
}

impl Serialize for Found {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            lane,
            level,
            item:
                Item {
                    start_ns,
                    end_ns,
                    label,
                    ..
                },
        } = *self;
        serde_json::json!({"lane": lane, "level": level, "start_ns": start_ns, "end_ns": end_ns, "label": label})
            .serialize(serializer)
    }
}

#[derive(Serialize)]
pub struct Selection<'a> {
    item: Found,
    unfinished: bool,
    reading: Option<f64>,
    arguments: Vec<(String, String)>,
    /// For an op, when its launch began.
    launch_ns: Option<i64>,
    /// From the root: the spans around it, around an op's launch, or around the middle of a gap.
    stack: Vec<Found>,
    /// What a call launched.
    ops: Vec<Found>,
    labels: Legend<'a>,
}

/// The item under a pointer, which is `reach_ns` wide to either side.
pub fn pick(
    index: &Index,
    lane: usize,
    level: u32,
    time_ns: i64,
    reach_ns: i64,
) -> io::Result<Option<Found>> {
    let (from_ns, to_ns, mut best) = (time_ns - reach_ns, time_ns + reach_ns, None::<Item>);
    // One that can be seen under the pointer; else the longest near it, which gave its crowd the colour.
    let merit = |item: &Item| {
        let is_hit =
            (item.start_ns..=item.end_ns).contains(&time_ns) && item.duration_ns() >= reach_ns / 2;
        if is_hit {
            (2, item.start_ns)
        } else {
            (i64::from(item.duration_ns() < reach_ns), item.duration_ns())
        }
    };
    for row in index.lanes()[lane]
        .rows(&index.file)?
        .iter()
        .filter(|row| row.level == level)
    {
        let mut cursor = row.forwards(&index.file);
        while let Some(item) = cursor.next(|group| {
            let may_win = group.touches(time_ns, time_ns)
                || best.is_none_or(|best| merit(&best) < (1, group.longest_ns));
            may_win && group.touches(from_ns, to_ns)
        })? {
            if item.as_group().touches(from_ns, to_ns)
                && best.is_none_or(|best| merit(&item) > merit(&best))
            {
                best = Some(item);
            }
        }
    }
    Ok(best.map(|item| Found { lane, level, item }))
}

pub fn describe(index: &Index, found: Found) -> io::Result<Selection<'_>> {
    let (Found { item, level, .. }, lane, detail) = (
        found,
        &index.lanes()[found.lane],
        index.detail(&found.item)?,
    );
    let siblings = || {
        index
            .lanes()
            .iter()
            .enumerate()
            .filter(|(_, other)| other.process == lane.process)
    };
    let (mut stack, mut ops) = (Vec::new(), Vec::new());
    match (&lane.track, detail.launch) {
        (Track::Device { .. }, Some((tid, time_ns))) => {
            if let Some((thread, _)) = siblings().find(|(_, it)| {
                it.track
                    == Track::Thread {
                        tid,
                        part: ThreadPart::Spans,
                    }
            }) {
                stack = spans_around(index, thread, time_ns, time_ns + 1)?;
            }
        }
        (
            Track::Thread {
                part: ThreadPart::Spans | ThreadPart::Samples,
                ..
            }
            | Track::FurtherThreads {
                part: ThreadPart::Spans | ThreadPart::Samples,
                ..
            },
            _,
        ) => {
            stack = spans_around(index, found.lane, item.start_ns, item.end_ns)?;
            stack.retain(|outer| outer.level < level);
            let streams = siblings().filter(|(_, it)| {
                matches!(
                    it.track,
                    Track::Device {
                        stream: Some(_),
                        ..
                    }
                )
            });
            for (stream, correlation) in
                streams.filter_map(|stream| Some((stream, detail.correlation?)))
            {
                add_launched(index, stream, item.start_ns, correlation, &mut ops)?;
            }
            ops.sort_by_key(Found::position);
            ops.truncate(MAX_OPS_SHOWN);
        }
        (Track::Device { stream: None, .. } | Track::Causes, _) => {
            let name = |item: &Item| {
                index
                    .labels()
                    .get(item.label.0 as usize)
                    .map(|label| &label.name)
            };
            let middle_ns = item.start_ns.midpoint(item.end_ns);
            // The thread that is in the place to blame, or else the first that is in any.
            for (thread, _) in siblings()
                .filter(|(_, it)| it.track.kind() == "thread")
                .take(MAX_THREADS_TRIED)
            {
                let around = spans_around(index, thread, middle_ns, middle_ns + 1)?;
                let is_blamed = around.iter().any(|span| name(&span.item) == name(&item));
                if is_blamed || stack.is_empty() {
                    stack = around;
                }
                if is_blamed {
                    break;
                }
            }
            // That call has returned by the time of the gap which it causes.
            if let Some(label) = index.labels().get(item.label.0 as usize)
                && label.cause.as_deref() == Some(Cause::BlockingSync.name())
                && !stack.iter().any(|span| name(&span.item) == name(&item))
                && let filter = Filter::of_name(lane.process, "api,operator,python", &label.name)
                && let Some(call) = find(index, &filter, Goal::Before((middle_ns, 0, 0)))?
            {
                stack = spans_around(index, call.lane, call.item.start_ns, call.item.end_ns)?;
                stack.retain(|span| span.level <= call.level);
            }
        }
        _ => {}
    }
    Ok(Selection {
        item: found,
        unfinished: detail.unfinished,
        reading: if let Extra::Reading(value) = item.extra {
            Some(value)
        } else {
            None
        },
        arguments: detail.arguments(),
        launch_ns: detail.launch.map(|(_, time_ns)| time_ns),
        labels: index.legend(
            stack
                .iter()
                .chain(&ops)
                .chain([&found])
                .map(|it| it.item.label),
        )?,
        stack,
        ops,
    })
}

fn spans_around(index: &Index, lane: usize, start_ns: i64, end_ns: i64) -> io::Result<Vec<Found>> {
    let mut stack = Vec::new();
    for row in index.lanes()[lane].rows(&index.file)? {
        let item = row.backwards(&index.file).next_within(start_ns, start_ns)?;
        stack.extend(item.filter(|item| item.end_ns >= end_ns).map(|item| Found {
            lane,
            level: row.level,
            item,
        }));
    }
    Ok(stack)
}

fn add_launched(
    index: &Index,
    (number, lane): (usize, &Lane),
    from_ns: i64,
    correlation: u64,
    ops: &mut Vec<Found>,
) -> io::Result<()> {
    for row in lane.rows(&index.file)? {
        let mut cursor = row.forwards(&index.file);
        for _ in 0..MAX_OPS_TRIED {
            let Some(item) = cursor.next_within(from_ns, MAX_TIME_NS)? else {
                break;
            };
            if index.detail(&item)?.correlation == Some(correlation) {
                ops.push(Found {
                    lane: number,
                    level: row.level,
                    item,
                });
            }
        }
    }
    Ok(())
}
