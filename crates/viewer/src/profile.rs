//! Walks the items of a lane within a window, and sums them by label for a range's statistics.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::json;

use crate::index::{Index, Item, LabelId, Lane, Reader, Row, Track};

const MAX_TOTALS_SENT: usize = 2000;

/// Gives each item that touches the window, cut to it, with how many others enclose it, callers first.
pub fn walk(
    lane: &Lane,
    rows: &[Row],
    file: &Reader,
    from_ns: i64,
    to_ns: i64,
    mut visit: impl FnMut(usize, LabelId, i64) -> io::Result<()>,
) -> io::Result<()> {
    let (from_ns, nests) = (from_ns.max(lane.kept_from_ns), is_nested(lane));
    let mut cursors: Vec<_> = rows.iter().map(|row| row.forwards(file)).collect();
    let (mut heads, mut items, mut open_ends) = (
        BinaryHeap::new(),
        vec![(0, LabelId(0)); rows.len()],
        Vec::new(),
    );
    let mut advance = |row: usize, items: &mut [_]| -> io::Result<_> {
        Ok(cursors[row].next_within(from_ns, to_ns)?.map(
            |Item {
                 start_ns,
                 end_ns,
                 label,
                 ..
             }| {
                items[row] = (end_ns, label);
                Reverse(Head::new(start_ns, row))
            },
        ))
    };
    for row in (0..rows.len()).filter(|_| from_ns <= to_ns) {
        heads.extend(advance(row, &mut items)?);
    }
    while let Some(mut head) = heads.peek_mut() {
        let (start_ns, row) = head.0.parts();
        let (end_ns, label) = items[row];
        while open_ends
            .pop_if(|open_ns| *open_ns < end_ns || *open_ns <= start_ns)
            .is_some()
        {}
        visit(
            open_ends.len(),
            label,
            end_ns.min(to_ns) - start_ns.max(from_ns),
        )?;
        if nests {
            open_ends.push(end_ns);
        }
        match advance(row, &mut items)? {
            Some(next) => *head = next,
            None => _ = PeekMut::pop(head),
        }
    }
    Ok(())
}

/// A start and a row in one number, which compares without a branch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head(i128);

impl Head {
    fn new(start_ns: i64, row: usize) -> Self {
        Self(i128::from(start_ns) << 64 | row as i128)
    }

    fn parts(self) -> (i64, usize) {
        ((self.0 >> 64) as i64, self.0 as usize)
    }
}

fn is_nested(lane: &Lane) -> bool {
    matches!(lane.track.kind(), "thread" | "samples")
}

#[derive(Clone, Default, Serialize)]
struct Total {
    count: u64,
    /// A recursive function's time is counted once.
    total_ns: i64,
    self_ns: i64,
    max_ns: i64,
    #[serde(skip)]
    open: u32,
}

/// Only the part of an item that lies within the window counts.
pub fn statistics(index: &Index, from_ns: i64, to_ns: i64) -> io::Result<Vec<u8>> {
    let (mut totals, mut gaps_ns) = (
        vec![Total::default(); index.labels().len()],
        FxHashMap::default(),
    );
    let lanes = index.lanes().iter();
    for lane in lanes
        .filter(|lane| lane.readings.is_none() && lane.start_ns <= to_ns && lane.end_ns >= from_ns)
    {
        let (mut path, mut lane_ns) = (Vec::<usize>::new(), 0_i64);
        walk(
            lane,
            &lane.rows(&index.file)?,
            &index.file,
            from_ns,
            to_ns,
            |depth, LabelId(label), time_ns| {
                path.drain(depth.min(path.len())..)
                    .for_each(|ended| totals[ended].open -= 1);
                if let Some(caller) = path.last() {
                    totals[*caller].self_ns = totals[*caller].self_ns.saturating_sub(time_ns);
                }
                let Some(total) = totals.get_mut(label as usize) else {
                    return Ok(());
                };
                total.total_ns =
                    total
                        .total_ns
                        .saturating_add(if total.open == 0 { time_ns } else { 0 });
                (total.self_ns, total.max_ns) = (
                    total.self_ns.saturating_add(time_ns),
                    total.max_ns.max(time_ns),
                );
                (total.count, total.open, lane_ns) = (
                    total.count + 1,
                    total.open + 1,
                    lane_ns.saturating_add(time_ns),
                );
                path.push(label as usize);
                Ok(())
            },
        )?;
        path.into_iter().for_each(|ended| totals[ended].open -= 1);
        if let Track::Device {
            device,
            stream: None,
        } = &lane.track
        {
            gaps_ns.insert((lane.process, device), lane_ns);
        }
    }
    let mut bounds = BTreeMap::new();
    for lane in index.lanes() {
        if let Track::Device {
            device,
            stream: Some(_),
        } = &lane.track
        {
            let (first_ns, last_ns) = bounds
                .entry((lane.process, device))
                .or_insert((lane.start_ns, lane.end_ns));
            (*first_ns, *last_ns) = (lane.start_ns.min(*first_ns), lane.end_ns.max(*last_ns));
        }
    }
    // There are gaps only between a device's first op and its last.
    let devices = Vec::from_iter(bounds.into_iter().map(
        |(key @ (process, device), (first_ns, last_ns))| {
            let busy_ns =
                last_ns.min(to_ns) - first_ns.max(from_ns) - gaps_ns.get(&key).unwrap_or(&0);
            json!({"process": process, "device": device, "busy_ns": busy_ns.max(0)})
        },
    ));
    let mut rows: Vec<_> = (0..)
        .map(LabelId)
        .zip(totals)
        .filter(|(_, total)| total.count > 0)
        .collect();
    rows.iter_mut()
        .for_each(|(_, total)| total.self_ns = total.self_ns.max(0));
    rows.sort_by_key(|(_, total)| Reverse(total.self_ns));
    let row_count = rows.len();
    rows.truncate(MAX_TOTALS_SENT);
    let labels = index.legend(rows.iter().map(|(label, _)| *label))?;
    Ok(serde_json::to_vec(
        &json!({"rows": rows, "row_count": row_count, "devices": devices, "labels": labels}),
    )?)
}
