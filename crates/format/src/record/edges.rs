//! What records say of waits for a device's work, in the same terms for every vendor.

use serde::{Deserialize, Serialize};

use crate::time::Ticks;

/// A stream or queue, by the numbers that its ops have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceStream {
    /// It is `None` where the call does not say. Readers then take the device of the stream's ops.
    pub device: Option<u32>,
    pub stream: u64,
}

/// The work that had been launched into a stream by some time, which is what an event stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamPoint {
    pub stream: DeviceStream,
    pub time: Ticks,
}

/// A wait for a device's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edge {
    /// What is launched into a stream after the point `to` waits for `from`.
    Stream { from: StreamPoint, to: StreamPoint },
    /// The thread has just waited for a stream to reach this point.
    StreamSync(StreamPoint),
    /// The thread has just waited for all that a device had been given by `time`.
    DeviceSync { device: Option<u32>, time: Ticks },
    /// A launch by the thread `tid` was blocked because the driver's queue was full.
    QueueFull { tid: u32, start: Ticks, end: Ticks },
}
