//! An op that was submitted, and awaits its stamps.

use std::rc::Rc;

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Command, Correlation, QueuedOp, Record};
use lanescope_format::time::Nanos;

use super::cell::StampCell;
use super::device::Device;
use crate::core::recorder;

const MAY_BE_CUT: &str = "device ops may be longer than they seem: they ended more than a wrap of the device's counter after they could begin";

pub struct Op {
    /// A number that rises with each op of the process.
    pub serial: u64,
    pub command: Command,
    pub device: Rc<Device>,
    pub stream: u64,
    /// The op's launch. It is `None` for an op from a pause, which only keeps its cell's turns in
    /// order.
    pub correlation: Option<Correlation>,
    pub append_ns: i64,
    pub submit_ns: i64,
    pub source: StampSource,
    /// Where the op looked before it was last moved, in case the submission that moved it fails.
    pub earlier_source: StampSource,
    /// The slot of a bracket around the op.
    pub fallback: Option<Rc<StampCell>>,
}

/// The place in which an op looks for its stamps.
#[derive(Clone, Default)]
pub struct StampSource {
    /// The slot that the stamps are copied to. With none, the op looks in its own cell.
    pub copied_to: Option<Rc<StampCell>>,
    /// Whether that slot is written just once. A list's slots are written at each of its runs.
    pub is_private: bool,
    /// Whether another command's stamps may come there first. If so, the op looks only once the
    /// program is done with it.
    pub is_doubtful: bool,
}

impl StampSource {
    pub fn private(slot: Rc<StampCell>) -> Self {
        Self {
            copied_to: Some(slot),
            is_private: true,
            is_doubtful: false,
        }
    }
}

impl Op {
    pub fn new(
        command: Command,
        device: &Rc<Device>,
        stream: u64,
        correlation: Option<Correlation>,
        [append_ns, submit_ns]: [i64; 2],
    ) -> Self {
        Self {
            serial: 0,
            command,
            device: device.clone(),
            stream,
            correlation,
            append_ns,
            submit_ns,
            source: StampSource::default(),
            earlier_source: StampSource::default(),
            fallback: None,
        }
    }

    /// Whether the op expects its stamps in its own cell.
    pub fn is_in_own_cell(&self) -> bool {
        self.source.copied_to.is_none()
    }

    pub fn move_to(&mut self, source: StampSource) {
        self.earlier_source = std::mem::replace(&mut self.source, source);
    }

    pub fn move_back(&mut self) {
        self.source = std::mem::take(&mut self.earlier_source);
    }

    /// Writes the op to the run. `has_more` says that another tile's share of it follows.
    pub fn record(&self, device: &Device, [start_ns, end_ns]: [i64; 2], has_more: bool) {
        let may_be_cut = device.may_have_wrapped(self.stream, self.submit_ns, [start_ns, end_ns]);
        if let Some(correlation) = self.correlation {
            recorder::count_loss(LossCode::DeviceOpsMissing, MAY_BE_CUT, may_be_cut.into());
            recorder::write_shared_record(Record::QueuedOp(QueuedOp {
                device: device.number(),
                stream: self.stream,
                correlation,
                command: self.command,
                start: Nanos(start_ns),
                append_to_submit_ns: self.submit_ns - self.append_ns,
                submit_to_start_ns: start_ns - self.submit_ns,
                duration_ns: (end_ns - start_ns) as u64,
                has_more,
            }));
        }
    }
}
