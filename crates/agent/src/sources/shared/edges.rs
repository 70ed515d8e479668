//! Records what streams and threads wait for, for every GPU runtime.
//!
//! An event stands for the work that its stream had been given when it was last recorded. A wait is
//! written with that point in place of the event, so readers never see an event's handle, and the
//! order in which threads' records are saved does not matter.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use lanescope_format::record::Record;
use lanescope_format::record::edges::{DeviceStream, Edge, StreamPoint};
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use crate::core::clock;
use crate::core::guard::lock;
use crate::core::recorder::{self, PerProcess, Thread};

/// At least this many of the latest events are remembered, and at most twice as many. Runtimes
/// reuse the handles of destroyed events, so only a program that leaks them comes near it.
const GENERATION: usize = 1 << 16;

/// The point that each event stands for, by the event's handle.
#[derive(Default)]
struct Events {
    young: FxHashMap<usize, StreamPoint>,
    old: FxHashMap<usize, StreamPoint>,
}

static EVENTS: PerProcess<Mutex<Events>> = PerProcess::new();

/// Notes that the event now stands for all that has been launched into the stream.
pub fn signal(event: usize, stream: DeviceStream) {
    let Events { young, old } = &mut *lock(EVENTS.get());
    if young.len() == GENERATION {
        *old = std::mem::take(young);
    }
    let time = clock::now();
    young.insert(event, StreamPoint { stream, time });
}

/// Notes that the event no longer stands for any work that is known.
pub fn forget(event: usize) {
    if let Some(events) = EVENTS.existing() {
        let Events { young, old } = &mut *lock(events);
        young.remove(&event);
        old.remove(&event);
    }
}

/// Returns the point that the event stands for.
fn point_of(event: usize) -> Option<StreamPoint> {
    let Events { young, old } = &*lock(EVENTS.existing()?);
    young.get(&event).or_else(|| old.get(&event)).copied()
}

fn write(edge: Edge) {
    if !recorder::is_paused() {
        Thread::current().write(Record::Edge(edge));
    }
}

/// Records that what is launched into the stream from `time` on waits for these events. A stream
/// runs in order, so a wait for one of its own events says nothing new.
pub fn stream_waits(stream: DeviceStream, time: Ticks, events: impl IntoIterator<Item = usize>) {
    let to = StreamPoint { stream, time };
    for from in events.into_iter().filter_map(point_of) {
        if from.stream != stream {
            write(Edge::Stream { from, to });
        }
    }
}

/// Records that this thread has just waited for the event.
pub fn event_synchronized(event: usize) {
    if let Some(point) = point_of(event) {
        write(Edge::StreamSync(point));
    }
}

/// Records that this thread has waited for the stream, in a call that began at `time`.
pub fn stream_synchronized(stream: DeviceStream, time: Ticks) {
    write(Edge::StreamSync(StreamPoint { stream, time }));
}

/// Records that this thread has waited for the whole device, in a call that began at `time`.
pub fn device_synchronized(device: Option<u32>, time: Ticks) {
    write(Edge::DeviceSync { device, time });
}

/// A function of CUDA or HIP that bears on what waits for what. The two runtimes and CUDA's driver
/// name these alike, and give their parameters in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ordering {
    RecordEvent,
    StreamWaitEvent,
    SynchronizeEvent,
    SynchronizeStream,
    SynchronizeDevice,
    BeginCapture,
    EndCapture,
}

/// Reads the parameters of a call that has succeeded.
pub trait Parameters {
    /// Returns the parameter at this position, which is a handle.
    fn handle(&self, position: usize) -> Option<usize>;
    /// Returns the stream that the parameter at this position names.
    fn stream(&self, position: usize) -> Option<DeviceStream>;
    /// Returns the device that the call applies to, if that is known.
    fn device(&self) -> Option<u32>;
}

/// How many streams are being captured. An event that is recorded meanwhile may be part of a graph,
/// and then stands for no work that has been launched.
static CAPTURES: AtomicU32 = AtomicU32::new(0);

/// Whether some stream is being captured, so that a launch may go into a graph and give no op.
pub fn is_capturing() -> bool {
    CAPTURES.load(Relaxed) > 0
}

impl Ordering {
    /// Classifies a function by its name, less any suffix such as `_ptsz`.
    pub fn of(function: &str) -> Option<Self> {
        let action = &function[function.find(char::is_uppercase)?..];
        Some(match action.split('_').next()? {
            "EventRecord" | "EventRecordWithFlags" => Self::RecordEvent,
            "StreamWaitEvent" => Self::StreamWaitEvent,
            "EventSynchronize" => Self::SynchronizeEvent,
            "StreamSynchronize" => Self::SynchronizeStream,
            "DeviceSynchronize" | "CtxSynchronize" | "ThreadSynchronize" => Self::SynchronizeDevice,
            "StreamBeginCapture" | "StreamBeginCaptureToGraph" => Self::BeginCapture,
            "StreamEndCapture" => Self::EndCapture,
            _ => return None,
        })
    }

    /// Records what a call that began at `start` has done. `parameters` is `None` if it failed.
    pub fn on_return(self, start: Ticks, parameters: Option<impl Parameters>) -> Option<()> {
        if self == Self::EndCapture {
            // The end of a capture that has been invalidated fails, and still ends it.
            let _ = CAPTURES.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        }
        let call = parameters?;
        match self {
            Self::RecordEvent => match call.stream(1).filter(|_| !is_capturing()) {
                Some(stream) => signal(call.handle(0)?, stream),
                None => forget(call.handle(0)?),
            },
            Self::StreamWaitEvent => stream_waits(call.stream(0)?, clock::now(), call.handle(1)),
            Self::SynchronizeEvent => event_synchronized(call.handle(0)?),
            Self::SynchronizeStream => stream_synchronized(call.stream(0)?, start),
            Self::SynchronizeDevice => device_synchronized(call.device(), start),
            Self::BeginCapture => _ = CAPTURES.fetch_add(1, Relaxed),
            Self::EndCapture => {}
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_known_under_every_prefix_and_suffix() {
        for (function, ordering) in [
            ("cuEventRecordWithFlags", Some(Ordering::RecordEvent)),
            ("hipStreamWaitEvent_spt", Some(Ordering::StreamWaitEvent)),
            ("cuCtxSynchronize", Some(Ordering::SynchronizeDevice)),
            ("cudaGraphAddEventRecordNode", None),
            ("cuStreamWaitValue32", None),
        ] {
            assert_eq!(Ordering::of(function), ordering, "{function}");
        }
    }
}
