//! The statistics of a range: its items summed by label, and how busy each device was. Only the
//! part of an item that lies within the range counts.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use anyhow::Result;
use lanescope_analysis::call_tree::{CallTree, Sink, Times};
use lanescope_model::{Process, ProcessId, TableSet};
use lanescope_store::Filter;
use serde::Serialize;
use serde_json::json;

use crate::index::{Index, LabelId, Labeller, Lane, LaneKey, LaneKind};
use crate::overview::legend;
use crate::stacks;
use crate::time::Window;

const MAX_TOTALS_SENT: usize = 2000;

pub fn to_json(index: &Index, window: Window) -> Result<Vec<u8>> {
    let mut totals = Totals(vec![Total::default(); index.labels().len()]);
    let mut devices = BTreeMap::<(ProcessId, &str), DeviceTimes>::new();
    for lanes in index
        .lanes
        .chunk_by(|lane, next| lane.process == next.process)
    {
        let process = index.trace.process(lanes[0].process);
        for lane in lanes {
            if let LaneKey::Device {
                device,
                stream: Some(_),
            } = &lane.key
            {
                devices
                    .entry((process.id, device))
                    .or_default()
                    .add_stream(lane);
            }
        }
        let Some(window) = stacks::kept_part(&index.trace, process, window) else {
            continue;
        };
        stacks::sum_calls(&index.trace, process, window, index.labels(), &mut totals)?;
        totals.add_unnested_events(index, process, lanes, window)?;
        for lane in lanes {
            stacks::sum_samples(&index.trace, lane, &index.file, window, &mut totals)?;
            if matches!(lane.key.kind(), LaneKind::Idle | LaneKind::Causes) {
                let idle_ns = totals.add_causes(index, lane, window)?;
                if let LaneKey::Device { device, .. } = &lane.key
                    && let Some(times) = devices.get_mut(&(process.id, device))
                {
                    times.idle_ns = idle_ns;
                }
            }
        }
    }
    let devices = devices.into_iter().map(|((process, device), times)| {
        json!({"process": process, "device": device, "busy_ns": times.busy_ns(window)})
    });
    let mut rows: Vec<_> = (0..)
        .map(LabelId)
        .zip(totals.0)
        .filter(|(_, total)| total.count > 0)
        .collect();
    rows.sort_by_key(|(_, total)| Reverse(total.self_ns));
    let row_count = rows.len();
    rows.truncate(MAX_TOTALS_SENT);
    Ok(serde_json::to_vec(&json!({
        "labels": legend(index.labels(), rows.iter().map(|(label, _)| *label))?,
        "rows": rows,
        "row_count": row_count,
        "devices": Vec::from_iter(devices),
    }))?)
}

#[derive(Default)]
struct DeviceTimes {
    /// The time from the start of the device's first op to the end of its last.
    active: Option<Window>,
    idle_ns: i64,
}

impl DeviceTimes {
    fn add_stream(&mut self, lane: &Lane) {
        let active = self.active.get_or_insert(Window {
            from_ns: lane.start_ns,
            to_ns: lane.end_ns,
        });
        active.from_ns = active.from_ns.min(lane.start_ns);
        active.to_ns = active.to_ns.max(lane.end_ns);
    }

    /// A device has idle time only while it is active, and is busy for the rest of that.
    fn busy_ns(&self, window: Window) -> i64 {
        let active_ns = self
            .active
            .and_then(|active| window.overlap_ns(active.from_ns, active.to_ns));
        (active_ns.unwrap_or(0) - self.idle_ns).max(0)
    }
}

#[derive(Clone, Default, Serialize)]
struct Total {
    count: u64,
    /// A recursive function's time is counted once.
    total_ns: i64,
    self_ns: i64,
    max_ns: i64,
    /// How often the label is on the path that is being walked.
    #[serde(skip)]
    on_path: u32,
}

impl Total {
    fn add(&mut self, times: &Times) {
        self.count += times.count;
        self.self_ns = self.self_ns.saturating_add(times.self_ns);
        self.max_ns = self.max_ns.max(times.longest_ns);
        if self.on_path == 0 {
            self.total_ns = self.total_ns.saturating_add(times.duration_ns);
        }
    }
}

/// A total for each label, by its id.
struct Totals(Vec<Total>);

impl Totals {
    fn of(&mut self, label: u32) -> io::Result<&mut Total> {
        Ok(self
            .0
            .get_mut(label as usize)
            .ok_or(io::ErrorKind::InvalidData)?)
    }

    /// Adds an item that encloses nothing.
    fn add_leaf(&mut self, label: LabelId, time_ns: i64) -> io::Result<()> {
        let times = Times {
            count: 1,
            duration_ns: time_ns,
            longest_ns: time_ns,
            total_ns: time_ns,
            self_ns: time_ns,
        };
        self.of(label.0).map(|total| total.add(&times))
    }

    /// Returns the time of all the lane's pieces together.
    fn add_causes(&mut self, index: &Index, lane: &Lane, window: Window) -> io::Result<i64> {
        let mut sum_ns = 0;
        lane.each_listed_item(&index.file, window, |piece| {
            let time_ns = window.overlap_ns(piece.start_ns, piece.end_ns).unwrap_or(0);
            sum_ns += time_ns;
            self.add_leaf(piece.label, time_ns)
        })?;
        Ok(sum_ns)
    }

    /// Adds a process's ops and its detached ranges, which are in no call tree.
    fn add_unnested_events(
        &mut self,
        index: &Index,
        process: &Process,
        lanes: &[Lane],
        window: Window,
    ) -> Result<()> {
        // Detached ranges are drawn in lanes of ranges, so without one no span need be read.
        let has_ranges = lanes.iter().any(|lane| {
            lane.key.kind() == LaneKind::Ranges && window.touches(lane.start_ns, lane.end_ns)
        });
        let tables = TableSet::of(if has_ranges {
            &["spans", "device_ops"]
        } else {
            &["device_ops"]
        });
        let origin = index.origin();
        let filter = Filter::new(tables)
            .processes(process.id.0..=process.id.0)
            .touching(origin.to_trace(window));
        let overlap_ns = |start_ns: i64, end_ns: i64| {
            window.overlap_ns(
                origin.to_page(start_ns),
                origin.to_page(end_ns.max(start_ns)),
            )
        };
        let mut labeller = Labeller::default();
        let mut batches = index.trace.scan(&filter)?;
        while let Some(batch) = batches.advance()? {
            for span in batch.spans.iter().filter(|span| span.detached) {
                if let Some(time_ns) = overlap_ns(span.start_ns, span.end_ns) {
                    self.add_leaf(
                        labeller.of_span(span, &batch.sites, index.labels()),
                        time_ns,
                    )?;
                }
            }
            for op in &batch.device_ops {
                if let Some(time_ns) = overlap_ns(op.start_ns, op.end_ns) {
                    self.add_leaf(labeller.of_op(op, &batch.sites, index.labels()), time_ns)?;
                }
            }
        }
        Ok(())
    }
}

impl Sink for Totals {
    fn take(&mut self, tree: &CallTree<u32>, times: &[Times]) -> io::Result<()> {
        let mut path = Vec::new();
        for (node, depth) in tree.depth_first().skip(1) {
            for left in path.drain(depth - 1..) {
                self.of(left)?.on_path -= 1;
            }
            let total = self.of(tree.label(node))?;
            total.add(&times[node as usize]);
            total.on_path += 1;
            path.push(tree.label(node));
        }
        path.into_iter()
            .try_for_each(|left| self.of(left).map(|total| total.on_path -= 1))
    }
}
