//! Walks each device's ops in order of time, and finds the intervals in which none ran.

use std::io;

use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::start_up::{StartUp, StartUpFinder};
use crate::intervals::Union;
use crate::why::process::op::{Op, OpClass};
use crate::why::process::places::DeviceId;
use crate::why::process::steps::Steps;

/// An interval in which a device ran none of the process's ops.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Gap {
    /// An index into the list of [`Device`]s that [`find`] returns.
    pub device: usize,
    /// The op whose end begins the gap.
    pub before: Op,
    /// The op whose start ends the gap.
    pub after: Op,
}

impl Gap {
    pub fn until_ns(&self) -> i64 {
        self.after.start_ns
    }
}

impl Keyed for Gap {
    type Key = i64;

    fn key(&self) -> i64 {
        self.before.end_ns
    }
}

/// The totals of one device, as one process used it.
pub struct Device {
    pub name: DeviceId,
    pub ops: u64,
    pub start_ns: i64,
    pub end_ns: i64,
    pub idle_ns: i64,
    pub communication_ns: i64,
    pub unhidden_communication_ns: i64,
    /// The number of steps, if they launched enough of its ops to be its main loop.
    pub steps: Option<u64>,
    pub start_up: Option<StartUp>,
}

/// Returns the devices and the gaps of them all, and adds each op to its step. `on_busy` gets each
/// op, with the time from which no earlier op keeps the device busy.
pub fn find(
    ops: Sorter<Op>,
    mut steps: Option<&mut Steps>,
    mut on_busy: impl FnMut(&Op, i64) -> io::Result<()>,
) -> io::Result<(Vec<Device>, Sorter<Gap>)> {
    let mut ops = ops.into_sorted()?;
    let mut devices = Vec::new();
    let mut gaps = Sorter::default();
    while let Some(first) = ops.pop()? {
        let mut next = Some(first);
        let mut last_to_end = Op {
            end_ns: first.start_ns,
            ..first
        };
        let mut count = 0;
        let mut idle_ns = 0;
        let mut start_up = StartUpFinder::new(steps.as_deref());
        let [mut compute, mut communication, mut kernels] = [Union::default(); 3];
        while let Some(op) = next {
            if op.start_ns > last_to_end.end_ns {
                idle_ns += op.start_ns - last_to_end.end_ns;
                gaps.push(Gap {
                    device: devices.len(),
                    before: last_to_end,
                    after: op,
                })?;
            }
            let busy_from_ns = op.start_ns.max(last_to_end.end_ns);
            on_busy(&op, busy_from_ns)?;
            if let Some(steps) = &mut steps {
                steps.add_op(op.launch_ns(), op.end_ns, (op.end_ns - busy_from_ns).max(0));
            }
            start_up.add(&op, count, idle_ns);
            if let OpClass::Compute | OpClass::Communication = op.class {
                let own = if op.class == OpClass::Compute {
                    &mut compute
                } else {
                    &mut communication
                };
                own.add(op.start_ns, op.end_ns);
                kernels.add(op.start_ns, op.end_ns);
            }
            count += 1;
            if op.end_ns >= last_to_end.end_ns {
                last_to_end = op;
            }
            let has_more = ops
                .next_key()
                .is_some_and(|(device, ..)| *device == first.device);
            next = if has_more { ops.pop()? } else { None };
        }
        devices.push(Device {
            name: first.device,
            ops: count,
            start_ns: first.start_ns,
            end_ns: last_to_end.end_ns,
            idle_ns,
            communication_ns: communication.total_ns,
            unhidden_communication_ns: kernels.total_ns - compute.total_ns,
            steps: start_up.steps(count).map(|steps| steps.count),
            start_up: start_up.finish(count, idle_ns),
        });
    }
    Ok((devices, gaps))
}
