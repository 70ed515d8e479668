//! Makes the rows of `edges` from the records of waits for a device's work, and from threads' waits
//! for each other.
//!
//! Most runtimes do not say at a call which device a stream is on. Its ops do, but they are saved
//! later. So such an edge is held until an op of the stream has come.

use std::collections::VecDeque;
use std::sync::Arc;

use lanescope_format::record::edges::{self as record, DeviceStream, StreamPoint};
use lanescope_model::{
    Batch, DeviceOp, Edge, EdgeKind, Holder, Party, ProcessId, ThreadWait, WaitKind,
};

use super::clock::Clock;
use super::devices::Devices;
use super::recent::Recent;

/// Past this many held edges, the oldest is placed as it would be at the end.
const MAX_HELD: usize = 1 << 16;

/// The label of a stream's device until that is known. No device has an empty label.
const UNPLACED: &str = "";

#[derive(Default)]
pub struct Edges {
    held: VecDeque<Edge>,
    /// The device of the latest op of each stream.
    devices: Recent<u64, Arc<str>>,
    latest_device: Option<Arc<str>>,
}

/// The thread that wrote a record, and when.
#[derive(Clone, Copy)]
pub struct Writer {
    pub process: ProcessId,
    pub tid: u32,
    pub now_ns: i64,
}

/// Adds an edge for each of the batch's waits that a known thread ended. The GIL gives none, since
/// its holder's work is not what the thread needed.
pub fn add_hand_offs(batch: &mut Batch) {
    let is_exact = |wait: &&ThreadWait| !wait.estimated && !wait.unfinished;
    for wait in batch.waits.iter().filter(is_exact) {
        if let Some(Holder { process, tid }) = wait.holder.filter(|_| wait.kind != WaitKind::Gil) {
            let waiter = Party::Thread {
                process: batch.process,
                tid: wait.tid,
            };
            batch.edges.push(Edge::hand_off(
                Party::Thread { process, tid },
                waiter,
                wait.end_ns,
            ));
        }
    }
}

impl Edges {
    pub fn add(
        &mut self,
        edge: record::Edge,
        Writer {
            process,
            tid,
            now_ns,
        }: Writer,
        clock: &mut Clock,
        devices: &mut Devices,
    ) {
        let thread = |tid| Party::Thread { process, tid };
        let mut stream = |StreamPoint { stream, time }| {
            let DeviceStream { device, stream } = stream;
            let device = device.map_or_else(|| UNPLACED.into(), |device| devices.label(device));
            (Party::Stream { device, stream }, clock.nanos(time))
        };
        let (kind, (from, from_ns), (to, to_ns)) = match edge {
            record::Edge::Stream { from, to } => (EdgeKind::Stream, stream(from), stream(to)),
            record::Edge::StreamSync(from) => (EdgeKind::Sync, stream(from), (thread(tid), now_ns)),
            record::Edge::DeviceSync { device, time } => {
                let device = Party::Device(device.map(|device| devices.label(device)));
                let from = (device, clock.nanos(time));
                (EdgeKind::Sync, from, (thread(tid), now_ns))
            }
            record::Edge::QueueFull { tid, start, end } => {
                let from = (Party::Device(None), clock.nanos(start));
                (EdgeKind::Queue, from, (thread(tid), clock.nanos(end)))
            }
        };
        self.held.push_back(Edge {
            kind,
            from,
            from_ns: from_ns.min(to_ns),
            to,
            to_ns,
        });
    }

    /// Learns from a batch's ops, and moves the edges whose devices are now known into `rows`.
    pub fn release(&mut self, ops: &[DeviceOp], rows: &mut Vec<Edge>) {
        for of_stream in ops.chunk_by(|op, next| op.stream == next.stream) {
            let op = &of_stream[of_stream.len() - 1];
            self.devices.insert(op.stream, op.device.clone());
            self.latest_device = Some(op.device.clone());
        }
        let mut held = std::mem::take(&mut self.held);
        let mut unseen = held.len();
        while unseen > 0
            && let Some(mut edge) = held.pop_front()
        {
            unseen -= 1;
            if self.place(&mut edge, None) {
                rows.push(edge);
            } else {
                held.push_back(edge);
            }
        }
        let excess = held.len().saturating_sub(MAX_HELD);
        self.place_anywhere(held.drain(..excess), rows);
        self.held = held;
    }

    /// Gives all edges that are still held.
    pub fn finish(&mut self, rows: &mut Vec<Edge>) {
        let held = std::mem::take(&mut self.held);
        self.place_anywhere(held.into_iter(), rows);
    }

    /// A stream with no op can still pass a wait on from one stream to another, so it is put on the
    /// device that was last used. If there are no ops at all, there was nothing to wait for.
    fn place_anywhere(&self, edges: impl Iterator<Item = Edge>, rows: &mut Vec<Edge>) {
        for mut edge in edges {
            if self.place(&mut edge, self.latest_device.as_ref()) {
                rows.push(edge);
            }
        }
    }

    /// Gives each stream of the edge its device, and returns whether all now have one.
    fn place(&self, edge: &mut Edge, otherwise: Option<&Arc<str>>) -> bool {
        edge.parties_mut().into_iter().all(|party| match party {
            Party::Stream { device, stream } if &**device == UNPLACED => {
                let known = self.devices.peek(*stream).or(otherwise);
                known.map(|label| device.clone_from(label)).is_some()
            }
            _ => true,
        })
    }
}
