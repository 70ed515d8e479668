//! AMD's rocprofv3, whose results JSON and CSV files hold the same records.

pub mod csv;
pub mod json;

use std::collections::BTreeMap;
use std::io;

use lanescope_trace::{Device, KernelShape, OpKind, Process, Site, SpanKind};

use crate::store::{DIRECTIONS, Event, Lane, Name, OpFacts, Owner, SpanFacts, Store, What};

const MAX_THREADS: usize = 1 << 18;

/// What every record has.
#[derive(Clone, Copy)]
struct Stamp {
    start_ns: i64,
    end_ns: i64,
    correlation: Option<u64>,
}

impl Stamp {
    fn new(start_ns: u64, end_ns: u64, correlation: Option<u64>) -> Option<Self> {
        (start_ns <= end_ns && end_ns <= crate::MAX_TIME_NS).then_some(Self {
            start_ns: start_ns as i64,
            end_ns: end_ns as i64,
            correlation: correlation.filter(|id| *id > 0),
        })
    }
}

enum Record {
    Call { tid: u32, name: Name },
    Marker { tid: u32, name: Name, detached: bool },
    Kernel { device: Name, stream: u64, name: Name, shape: KernelShape },
    Copy { device: Name, stream: u64, direction: &'static str, bytes: Option<u64> },
}

/// AMD's grid counts work-items, and ours counts blocks.
fn shape(items: [u32; 3], block: [u32; 3], registers: u32, shared_bytes: u32) -> KernelShape {
    let grid = [0, 1, 2].map(|axis| items[axis].div_ceil(block[axis].max(1)));
    KernelShape { grid, block, registers, shared_bytes }
}

/// From a name such as `MEMORY_COPY_HOST_TO_DEVICE`.
fn direction(operation: &str) -> &'static str {
    match operation.to_uppercase().trim_start_matches("MEMORY_COPY_") {
        "HOST_TO_DEVICE" => "HtoD",
        "DEVICE_TO_HOST" => "DtoH",
        "DEVICE_TO_DEVICE" => "DtoD",
        "HOST_TO_HOST" => "HtoH",
        _ => "unknown",
    }
}

/// A copy counts for the device at its end, or else for its source.
fn copying_agent<T>(direction: &str, source: T, destination: T) -> T {
    if direction == "HtoD" { destination } else { source }
}

/// One process's records.
#[derive(Default)]
pub struct Job {
    process: Process,
    /// Every agent of the host; the used ones become rows.
    product_names: BTreeMap<String, String>,
    used_devices: BTreeMap<String, Name>,
    /// By tid. All ops share one.
    lanes: BTreeMap<Option<u32>, Lane>,
    damaged: u64,
}

impl Job {
    fn device(&mut self, label: &str, store: &mut Store) -> Name {
        self.used_devices.get(label).copied().unwrap_or_else(|| {
            let name = store.name(Site::named(label));
            self.used_devices.extend(self.product_names.contains_key(label).then(|| (label.into(), name)));
            name
        })
    }

    /// `None` is a record that could not be read.
    fn add(&mut self, record: Option<(Stamp, Record)>, store: &mut Store) -> io::Result<()> {
        let Some((Stamp { start_ns, end_ns, correlation }, record)) =
            record.filter(|_| self.lanes.len() < MAX_THREADS)
        else {
            self.damaged += 1;
            return Ok(());
        };
        let span = |kind, correlation, detached| {
            What::Span(SpanFacts { kind, location: None, correlation, unfinished: false, detached })
        };
        let op = |kind, device, stream| OpFacts {
            kind,
            device,
            stream,
            location: None,
            correlation,
            bytes: None,
            direction: None,
            shape: None,
            launch: None,
        };
        let (tid, name, what) = match record {
            Record::Call { tid, name } => (Some(tid), name, span(SpanKind::Api, correlation, false)),
            Record::Marker { tid, name, detached } => {
                (Some(tid), name, span(SpanKind::Marker, None, detached))
            }
            Record::Kernel { device, stream, name, shape } => {
                (None, name, What::Op(OpFacts { shape: Some(shape), ..op(OpKind::Kernel, device, stream) }))
            }
            Record::Copy { device, stream, direction, bytes } => {
                let name = store.name(Site::named(&format!("Memcpy {direction}")));
                let direction =
                    DIRECTIONS.iter().position(|known| *known == direction).map(|index| index as u8);
                (None, name, What::Op(OpFacts { bytes, direction, ..op(OpKind::Copy, device, stream) }))
            }
        };
        let lane = *self.lanes.entry(tid).or_insert_with(|| store.add_lane(tid.unwrap_or(0)));
        store.add_event(lane, Event { name, start_ns, end_ns, what })
    }

    pub fn finish(mut self, label: &str, store: &mut Store) {
        store.lose(format!("{label}: records are damaged, and were skipped"), self.damaged, "");
        if self.process.command.is_empty() {
            self.process.command = label.into();
        }
        let devices =
            self.product_names.into_iter().filter(|(device, _)| self.used_devices.contains_key(device));
        store.add_owner(Owner {
            process: self.process,
            devices: devices.map(|(device, name)| Device { device: device.into(), name }).collect(),
            lanes: self.lanes.into_values().collect(),
            ..Owner::default()
        });
    }
}
