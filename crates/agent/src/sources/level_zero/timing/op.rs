//! An op that was submitted, and awaits its stamps.

use std::rc::Rc;

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Command, Correlation, QueuedOp, Record};
use lanescope_format::time::Nanos;

use super::cell::Cell;
use super::device::Device;
use crate::core::recorder;

const MAY_BE_CUT: &str = "device ops may be longer than they seem: they ended more than a wrap of the device's counter after they could begin";

pub struct Op {
    /// Rises with each op of the process.
    pub serial: u64,
    pub command: Command,
    pub device: Rc<Device>,
    pub stream: u64,
    /// `None` for an op from a pause, which only keeps its cell's turns in order.
    pub correlation: Option<Correlation>,
    pub append_ns: i64,
    pub submit_ns: i64,
    pub lookout: Lookout,
    /// The one before, in case the submission that moved the op fails.
    pub earlier_lookout: Lookout,
    /// The slot of a bracket around the op.
    pub fallback: Option<Rc<Cell>>,
}

/// Where an op looks for its stamps.
#[derive(Clone, Default)]
pub struct Lookout {
    /// The slot that they are copied to, or else the op's own cell.
    pub refuge: Option<Rc<Cell>>,
    /// The refuge is written just once. A list's slots are written at each of its runs.
    pub is_private: bool,
    /// Another command's stamps may come there first. So the op looks only once the program has done with it.
    pub is_doubtful: bool,
}

impl Lookout {
    pub fn private(slot: Rc<Cell>) -> Self {
        Self {
            refuge: Some(slot),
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
        let (device, (serial, lookout, earlier_lookout, fallback)) =
            (device.clone(), Default::default());
        Self {
            serial,
            command,
            device,
            stream,
            correlation,
            append_ns,
            submit_ns,
            lookout,
            earlier_lookout,
            fallback,
        }
    }

    /// Whether it expects its stamps in its own cell.
    pub fn is_at_home(&self) -> bool {
        self.lookout.refuge.is_none()
    }

    pub fn move_to(&mut self, lookout: Lookout) {
        self.earlier_lookout = std::mem::replace(&mut self.lookout, lookout);
    }

    pub fn move_back(&mut self) {
        self.lookout = std::mem::take(&mut self.earlier_lookout);
    }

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
