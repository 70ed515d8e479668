//! Collects the processes of a vendor's profiler, such as Nsight Systems or rocprofv3, whose
//! records are calls, markers and ops that already have a start and an end.

use std::collections::BTreeMap;
use std::io;

use lanescope_model::{Device, KernelShape, LossCode, OpKind, Process, Site, SpanKind, Thread};

use crate::MAX_TIME_NS;
use crate::collector::{
    Clue, Collector, Event, Lane, Membership, Name, OpFacts, Owner, OwnerId, SpanFacts, What,
};

/// The most processes that one database may have. The records of further ones are counted as lost.
const MAX_PROCESSES: usize = 1 << 20;

/// The processes of one database, by the ids that it gives them.
#[derive(Default)]
pub struct Jobs<Id> {
    all: BTreeMap<Id, Job>,
    left_out: u64,
}

impl<Id: Ord> Jobs<Id> {
    pub fn existing(&mut self, id: &Id) -> Option<&mut Job> {
        self.all.get_mut(id)
    }

    /// Returns the process of a record, which `start` sets up if it is new. If there are too many,
    /// the record is counted as lost.
    pub fn of_record(&mut self, id: Id, start: impl FnOnce(&mut Job)) -> Option<&mut Job> {
        if self.all.len() == MAX_PROCESSES && !self.all.contains_key(&id) {
            self.left_out += 1;
            return None;
        }
        Some(self.all.entry(id).or_insert_with(|| {
            let mut job = Job::default();
            start(&mut job);
            job
        }))
    }

    pub fn finish(self, file_name: &str, collector: &mut Collector) {
        self.all
            .into_values()
            .for_each(|job| _ = job.finish(file_name, collector));
        collector.lose(
            LossCode::ProcessMissing,
            format!("{file_name}: records of too many processes were skipped"),
            self.left_out,
            "",
        );
    }
}

/// The times and the correlation, which every record has.
#[derive(Clone, Copy)]
pub struct Stamp {
    start_ns: i64,
    end_ns: i64,
    correlation: Option<u64>,
}

impl Stamp {
    /// Returns `None` for times that cannot be right. A correlation of 0 means none.
    pub fn new(start_ns: i64, end_ns: i64, correlation: Option<u64>) -> Option<Self> {
        let fits = |time_ns: i64| time_ns.unsigned_abs() <= MAX_TIME_NS;
        (start_ns <= end_ns && fits(start_ns) && fits(end_ns)).then_some(Self {
            start_ns,
            end_ns,
            correlation: correlation.filter(|id| *id > 0),
        })
    }
}

/// What a record is, apart from its [`Stamp`].
pub enum Record {
    Call {
        tid: u32,
        name: Name,
    },
    Marker {
        tid: u32,
        name: Name,
        detached: bool,
        unfinished: bool,
    },
    Kernel {
        device: Name,
        stream: u64,
        name: Name,
        shape: KernelShape,
    },
    Copy {
        device: Name,
        stream: u64,
        direction: &'static str,
        pageable: Option<bool>,
        bytes: Option<u64>,
    },
    Fill {
        device: Name,
        stream: u64,
        bytes: Option<u64>,
    },
}

/// One process's records.
#[derive(Default)]
pub struct Job {
    pub process: Process,
    pub parent: Option<OwnerId>,
    pub membership: Option<Membership>,
    /// The offset that is added to every time.
    pub base_ns: i64,
    pub thread_names: BTreeMap<u32, String>,
    /// The product's name for each device of the host, by its label. Only the used ones become
    /// rows.
    pub product_names: BTreeMap<String, String>,
    used_devices: BTreeMap<String, Name>,
    /// Where each thread's events go, by tid. All ops share the entry for `None`.
    lanes: BTreeMap<Option<u32>, Lane>,
    /// The number of launches that returned an error, and so rightly have no op.
    pub failed_launches: u64,
    pub damaged: u64,
    without_lane: u64,
}

impl Job {
    /// Returns the name of a device's label, and notes that the process used it.
    pub fn device(&mut self, label: &str, collector: &mut Collector) -> Name {
        self.used_devices.get(label).copied().unwrap_or_else(|| {
            let name = collector.name(Site::named(label));
            self.used_devices.extend(
                self.product_names
                    .contains_key(label)
                    .then(|| (label.into(), name)),
            );
            name
        })
    }

    /// Adds a record, or counts `None` as one that could not be read.
    pub fn add(
        &mut self,
        record: Option<(Stamp, Record)>,
        collector: &mut Collector,
    ) -> io::Result<()> {
        let Some((
            Stamp {
                start_ns,
                end_ns,
                correlation,
            },
            record,
        )) = record
        else {
            self.damaged += 1;
            return Ok(());
        };
        let span = |kind, correlation, detached, unfinished| {
            What::Span(SpanFacts {
                correlation,
                unfinished,
                detached,
                ..SpanFacts::new(kind)
            })
        };
        let op = |kind, device, stream| OpFacts::new(kind, device, stream, correlation);
        let (tid, name, what) = match record {
            Record::Call { tid, name } => (
                Some(tid),
                name,
                span(SpanKind::Api, correlation, false, false),
            ),
            Record::Marker {
                tid,
                name,
                detached,
                unfinished,
            } => (
                Some(tid),
                name,
                span(SpanKind::Marker, None, detached, unfinished),
            ),
            Record::Kernel {
                device,
                stream,
                name,
                shape,
            } => (
                None,
                name,
                What::Op(OpFacts {
                    shape: Some(shape),
                    ..op(OpKind::Kernel, device, stream)
                }),
            ),
            Record::Copy {
                device,
                stream,
                direction,
                pageable,
                bytes,
            } => {
                let name = collector.name(Site::named(&format!("Memcpy {direction}")));
                (
                    None,
                    name,
                    What::Op(OpFacts {
                        bytes,
                        pageable,
                        ..op(OpKind::Copy, device, stream).copying(direction)
                    }),
                )
            }
            Record::Fill {
                device,
                stream,
                bytes,
            } => (
                None,
                collector.name(Site::named("Memset")),
                What::Op(OpFacts {
                    bytes,
                    ..op(OpKind::Fill, device, stream)
                }),
            ),
        };
        self.add_event(
            tid,
            Event {
                name,
                start_ns,
                end_ns,
                what,
            },
            collector,
        )
    }

    /// Adds a thread's event, or with no `tid` a device's op.
    pub fn add_event(
        &mut self,
        tid: Option<u32>,
        event: Event,
        collector: &mut Collector,
    ) -> io::Result<()> {
        self.lane(tid, collector)
            .map_or(Ok(()), |lane| collector.add_event(lane, event))
    }

    /// Adds a detached span that nests with the others of its chain: see
    /// [`Collector::add_chained`].
    pub fn add_chained(
        &mut self,
        tid: u32,
        chain: u64,
        event: Event,
        collector: &mut Collector,
    ) -> io::Result<()> {
        self.lane(Some(tid), collector)
            .map_or(Ok(()), |lane| collector.add_chained(lane, chain, event))
    }

    /// Adds what the API call with this correlation waited for or recorded.
    pub fn add_clue(
        &mut self,
        correlation: u64,
        clue: Clue,
        collector: &mut Collector,
    ) -> io::Result<()> {
        self.lane(None, collector)
            .map_or(Ok(()), |lane| collector.add_clue(lane, correlation, clue))
    }

    /// Takes a row that one of our exports carried for this process, as JSON.
    pub fn carry(&mut self, json: &str, collector: &mut Collector) -> io::Result<()> {
        self.lane(None, collector)
            .map_or(Ok(()), |lane| collector.carry(lane, json))
    }

    /// Notes that the thread existed at this time, though no row says so.
    pub fn show_life(&mut self, tid: u32, time_ns: i64, collector: &mut Collector) {
        if let Some(lane) = self.lane(Some(tid), collector) {
            collector.widen(lane, time_ns, time_ns);
        }
    }

    fn lane(&mut self, tid: Option<u32>, collector: &mut Collector) -> Option<Lane> {
        if collector.is_full_of_lanes() && !self.lanes.contains_key(&tid) {
            self.without_lane += 1;
            return None;
        }
        Some(
            *self
                .lanes
                .entry(tid)
                .or_insert_with(|| collector.add_lane(tid.unwrap_or(0))),
        )
    }

    pub fn finish(mut self, label: &str, collector: &mut Collector) -> Option<OwnerId> {
        collector.lose(
            LossCode::Damaged,
            format!("{label}: records are damaged, and were skipped"),
            self.damaged,
            "",
        );
        collector.lose(
            LossCode::EventsDropped,
            format!("{label}: records of too many threads were skipped"),
            self.without_lane,
            "",
        );
        if self.process.command.is_empty() {
            self.process.command = label.into();
        }
        let devices = self
            .product_names
            .into_iter()
            .filter(|(device, _)| self.used_devices.contains_key(device));
        let threads = self
            .thread_names
            .into_iter()
            .filter(|(tid, _)| self.lanes.contains_key(&Some(*tid)));
        collector.add_owner(Owner {
            process: self.process,
            parent: self.parent,
            membership: self.membership,
            devices: devices
                .map(|(device, name)| Device {
                    device: device.into(),
                    name,
                })
                .collect(),
            threads: threads.map(|(tid, name)| Thread { tid, name }).collect(),
            lanes: self.lanes.into_values().collect(),
            base_ns: self.base_ns,
            borrows_base: false,
            failed_launches: self.failed_launches,
        })
    }
}
