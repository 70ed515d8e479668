//! Reads the profilers that mark a kernel not by its category, but by the names of the pid and the
//! tid that it is on.
//!
//! They also spread one process over several pids. So each pair of a pid and a tid, called a track,
//! is given a [`Role`], which says which process its events belong to and how to read them.

mod intel;
mod rocprof;
mod tensorflow;
mod xla;

use std::collections::BTreeMap;

use lanescope_model::Site;

use super::labels::Labels;
use crate::collector::{Collector, Name, SpanFacts, What};
use crate::own_export;
use crate::slices::Reason;

pub use self::intel::{launch_link, ze_tracer_start_ns};
pub use self::xla::is_at_event_limit;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Xla,
    TensorFlow,
    Unitrace,
    ZeTracer,
}

/// What the events of one track are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Each event's category says what it is.
    Plain,
    /// Our own export's track for those spans of the thread `tid` that do not nest with its calls.
    Side {
        tid: u32,
        detached: bool,
    },
    /// Our own export's drawing of a thread's samples.
    DrawnSamples,
    /// The track's events repeat those of other tracks.
    Repeat,
    Unread(Reason),
    Thread {
        dialect: Dialect,
        pid: u32,
        tid: u32,
    },
    Stream {
        dialect: Dialect,
        pid: u32,
        device: Name,
        stream: u64,
    },
    /// A section of rocprof v1, in which each event names its own process and thread.
    RocprofV1(rocprof::Section),
}

/// What a dialect says of a process, in place of the names that the file gives to its pids.
#[derive(Default)]
pub struct Description {
    pub host: String,
    pub rank: Option<u32>,
    pub thread_names: BTreeMap<u32, String>,
    /// The product's name for each device, by the device's label.
    pub product_names: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Dialects {
    pub is_ze_tracer: bool,
    /// What the dialects have found out about each process, by its pid.
    pub descriptions: BTreeMap<u32, Description>,
}

/// An event as a dialect understands it.
pub struct Reading {
    pub pid: u32,
    /// The thread of a span. It is 0 for an op.
    pub tid: u32,
    pub name: Name,
    pub what: What,
    /// The start and the end, where the event has them more exactly than in `ts` and `dur`.
    pub times_ns: Option<[i64; 2]>,
}

pub enum Outcome {
    Read(Reading),
    /// It repeats another event.
    Repeat,
    /// It is to be read by its category.
    Plain,
}

/// What a dialect needs in order to give a track its role.
struct Track<'a> {
    pid: u32,
    tid: u32,
    process_name: &'a str,
    thread_name: &'a str,
}

/// What a dialect needs in order to read an event.
pub struct RawEvent<'a> {
    pub name: &'a str,
    pub category: &'a str,
    /// The event's JSON, from which a dialect takes the arguments that only it has.
    pub source: &'a str,
}

impl Dialects {
    /// Works out a track's role from the names that the file has given so far.
    pub fn role(
        &mut self,
        pid: u32,
        tid: u32,
        labels: &mut Labels,
        collector: &mut Collector,
    ) -> Role {
        let tidy = |name: Option<&str>| {
            name.unwrap_or_default()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        };
        let process_name = tidy(labels.process_name(pid));
        let thread_name = tidy(labels.thread_name(pid, tid));
        let track = Track {
            pid,
            tid,
            process_name: &process_name,
            thread_name: &thread_name,
        };
        if own_export::is_track_of_samples(&thread_name) {
            return Role::DrawnSamples;
        }
        if let Some(side) = own_export::side_track(&thread_name) {
            return Role::Side {
                tid: side.tid,
                detached: side.detached,
            };
        }
        if self.is_ze_tracer {
            return intel::ze_tracer_role(&track, collector);
        }
        // Our export names a process by its command, which may hold any of the words below.
        if labels.origins.contains_key(&pid) {
            return Role::Plain;
        }
        let descriptions = &mut self.descriptions;
        tensorflow::role(&track, labels, descriptions, collector)
            .or_else(|| xla::role(&track, labels, descriptions, collector))
            .or_else(|| intel::unitrace_role(&track, labels, descriptions, collector))
            .or_else(|| rocprof::Section::named(&process_name).map(Role::RocprofV1))
            .unwrap_or(Role::Plain)
    }
}

impl Role {
    pub fn read(self, event: &RawEvent, collector: &mut Collector) -> Outcome {
        match self {
            Self::Thread { dialect, pid, tid } => {
                let (site, span) = match dialect {
                    Dialect::Xla => xla::span(event),
                    Dialect::TensorFlow => tensorflow::span(event),
                    Dialect::Unitrace => intel::span(event, None),
                    Dialect::ZeTracer if intel::is_api_call(event.name) => {
                        intel::span(event, intel::id(event))
                    }
                    // Some versions number a queue as if it were a thread.
                    Dialect::ZeTracer => {
                        let device = collector.name(Site::named("0"));
                        return Self::Stream {
                            dialect,
                            pid,
                            device,
                            stream: tid.into(),
                        }
                        .read(event, collector);
                    }
                };
                let has_place = site.file.is_some();
                let name = collector.name(site);
                let what = What::Span(SpanFacts {
                    location: has_place.then_some(name),
                    ..span
                });
                Outcome::Read(Reading {
                    pid,
                    tid,
                    name,
                    what,
                    times_ns: None,
                })
            }
            Self::Stream {
                dialect,
                pid,
                device,
                stream,
            } => {
                let op = match dialect {
                    Dialect::Xla => Some((event.name, xla::op(event, device, stream))),
                    Dialect::TensorFlow => {
                        Some((event.name, tensorflow::op(event, device, stream)))
                    }
                    Dialect::Unitrace | Dialect::ZeTracer => {
                        intel::op(event, device, stream, collector)
                    }
                };
                op.map_or(Outcome::Repeat, |(name, op)| {
                    let name = collector.name(Site::named(name));
                    Outcome::Read(Reading {
                        pid,
                        tid: 0,
                        name,
                        what: What::Op(op),
                        times_ns: None,
                    })
                })
            }
            Self::RocprofV1(section) => section
                .read(event, collector)
                .map_or(Outcome::Plain, Outcome::Read),
            _ => Outcome::Plain,
        }
    }
}

impl<'a> RawEvent<'a> {
    pub fn arguments<T: serde::Deserialize<'a> + Default>(&self) -> T {
        #[derive(serde::Deserialize)]
        struct Holder<T> {
            args: T,
        }
        serde_json::from_str::<Holder<T>>(self.source)
            .map(|holder| holder.args)
            .unwrap_or_default()
    }
}
