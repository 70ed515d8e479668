//! Gives each event of a file to the store, and pairs those that come as a begin and an end.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io;

use lanescope_trace::{LossCode, OpKind, Site, SpanKind, carried};
use rustc_hash::FxBuildHasher;
use serde::Deserialize;

use super::event::{Arguments, Meaning, Record, text};
use super::owners::{Header, Owners, Track};
use crate::json::{self, Scalar};
use crate::slices::{self, MAX_OPEN, NOT_READ, Reason, Skipped};
use crate::store::{Event, Lane, Name, OpFacts, SpanFacts, Store, What};
use crate::{MAX_TIME_NS, frames, own_export};

/// What pairs a begin with its end.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Pairing {
    Thread { pid: u32, tid: u32 },
    Async { pid: u32, category_and_id: Name },
}

/// Why an event gives no row.
enum Skip {
    Because(Reason),
    Spill(io::Error),
}

impl From<io::Error> for Skip {
    fn from(error: io::Error) -> Self {
        Self::Spill(error)
    }
}

const DAMAGED: Skip = Skip::Because(Reason::new(LossCode::Damaged, "events are damaged, and were skipped"));
const NO_TIME: Skip = Skip::Because(slices::NO_TIME);

pub struct Reader<'a> {
    store: &'a mut Store,
    owners: Owners,
    /// With the hash of each one's name.
    begun: BTreeMap<Pairing, Vec<(u64, Lane, Event)>>,
    begun_count: usize,
    last_ns: i64,
    has_events: bool,
    skipped: Skipped,
}

impl<'a> Reader<'a> {
    pub fn new(store: &'a mut Store) -> Self {
        Self {
            store,
            owners: Owners::default(),
            begun: BTreeMap::new(),
            begun_count: 0,
            last_ns: i64::MIN,
            has_events: false,
            skipped: Skipped::default(),
        }
    }

    pub fn has_events(&self) -> bool {
        self.has_events
    }

    /// `parsed` is what [`Record::parse`] makes of `bytes`.
    pub fn add(&mut self, bytes: &[u8], parsed: &Option<(Record, &str)>) -> io::Result<()> {
        let mut outcome = self.add_if_valid(parsed);
        // Writers end an array with `{}`, to have something after the last comma.
        if outcome.is_none() && bytes.iter().filter(|byte| !byte.is_ascii_whitespace()).ne(b"{}") {
            outcome =
                self.add_if_valid(&Record::parse(json::mended(bytes).as_bytes())).or(Some(Err(DAMAGED)));
        }
        match outcome {
            Some(Err(Skip::Because(reason))) => self.skipped.add(reason),
            Some(Err(Skip::Spill(error))) => return Err(error),
            _ => {}
        }
        Ok(())
    }

    fn add_if_valid(&mut self, parsed: &Option<(Record, &str)>) -> Option<Result<(), Skip>> {
        let (record, source) = parsed.as_ref()?;
        self.has_events = true;
        Some(self.add_record(record, source))
    }

    fn add_record(&mut self, record: &Record, source: &str) -> Result<(), Skip> {
        let (phase, arguments) = (record.ph.text(), record.args.unwrap_or_default());
        let (name, category) = (text(record.name), text(record.cat));
        // Arrows are made again from correlations. Kineto's notes on its own window have words for pids.
        if matches!(&*phase, "s" | "t" | "f") || is_profilers_note(record, &category) {
            return Ok(());
        }
        if self.owners.is_full() {
            return Err(Skip::Because(Reason::new(
                LossCode::EventsDropped,
                "events came after too many threads, and were skipped",
            )));
        }
        let pid = self.owners.id(&text(record.pid));
        if category == carried::LABEL
            && let Some(json) = own_export::carried_record(source)
        {
            let lane = self.owners.use_of(Track { rank: None, pid, tid: 0 }, self.store).lane;
            return Ok(self.store.carry(lane, json)?);
        }
        let real_tid =
            || Some(self.owners.origins.get(&pid)?.tid(record.pid?.parse()?, record.tid?.parse()?));
        let tid = real_tid().unwrap_or_else(|| self.owners.id(&text(record.tid)));
        if phase == "M" {
            match &*name {
                "process_name" => {
                    self.owners.name_process(pid, &text(arguments.name), &text(arguments.origin))
                }
                "thread_name" => self.owners.name_thread(pid, tid, &text(arguments.name)),
                _ => {}
            }
            return Ok(());
        }

        if self.owners.thread_name(pid, tid).is_some_and(own_export::is_track_of_samples) {
            // They only draw the samples, which any but our oldest exports carry as rows too.
            let are_carried = self.store.has_carried_rows();
            return if are_carried { Ok(()) } else { Err(Skip::Because(own_export::SAMPLES_NOT_READ)) };
        }
        let (meaning, is_kineto) = arguments.meaning(&category);
        self.owners.is_kineto |= is_kineto;
        let start_ns = usable_time(record.ts).ok_or(NO_TIME)?;
        let duration_ns = if phase == "X" { usable_time(record.dur).filter(|it| *it >= 0) } else { Some(0) };
        let end_ns = start_ns + duration_ns.ok_or(NO_TIME)?;
        self.last_ns = self.last_ns.max(end_ns);

        let is_async = matches!(&*phase, "b" | "e" | "n" | "S" | "F");
        let pairing = if is_async {
            let category_and_id = self.store.name(Site::named(&format!("{category} {}", text(record.id))));
            Pairing::Async { pid, category_and_id }
        } else {
            Pairing::Thread { pid, tid }
        };
        // Any span may have an argument called `rank`, but only tools that merge Kineto's files mean ours.
        let is_ranked = self.owners.is_kineto || matches!(meaning, Meaning::Op(_));
        let rank = arguments.rank.filter(|_| is_ranked).and_then(Scalar::parse);
        let (track, name_hash) = (Track { rank, pid, tid }, FxBuildHasher.hash_one(&name));
        match &*phase {
            "E" | "e" | "F" => return self.end(&pairing, name_hash, end_ns),
            "C" => return self.add_counters(track, &name, start_ns, source),
            "i" | "I" if arguments.total_allocated.is_some() => {
                return self.add_memory(track, &arguments, start_ns);
            }
            "X" | "B" | "b" | "S" | "i" | "I" | "n" | "R" => {}
            _ => return Err(Skip::Because(NOT_READ)),
        }
        let (lane, name, what) = match meaning {
            Meaning::Span(kind) => {
                self.span(track, if is_async { SpanKind::Marker } else { kind }, &name, &arguments, is_async)
            }
            Meaning::Op(kind) => self.op(track, kind, &name, &arguments),
            Meaning::Redundant => return Ok(()),
        };
        let event = Event { name, start_ns, end_ns, what };
        if !matches!(&*phase, "B" | "b" | "S") {
            return Ok(self.store.add_event(lane, event)?);
        }
        if self.begun_count == MAX_OPEN {
            return Err(Skip::Because(Reason::new(
                LossCode::EventsDropped,
                "spans began while too many were open, and were skipped",
            )));
        }
        self.begun_count += 1;
        self.begun.entry(pairing).or_default().push((name_hash, lane, event));
        Ok(())
    }

    fn end(&mut self, pairing: &Pairing, name_hash: u64, end_ns: i64) -> Result<(), Skip> {
        let begun = self.begun.get_mut(pairing).and_then(|it| slices::take_ended(it, |it| it.0 == name_hash));
        let (_, lane, event) = begun.ok_or(Skip::Because(Reason::new(
            LossCode::SpansInexact,
            "ends of spans have no begin, and were skipped",
        )))?;
        self.begun_count -= 1;
        if self.begun[pairing].is_empty() {
            self.begun.remove(pairing);
        }
        if end_ns < event.start_ns {
            return Err(NO_TIME);
        }
        Ok(self.store.add_event(lane, Event { end_ns, ..event })?)
    }

    fn place(&mut self, arguments: &Arguments) -> Option<Name> {
        let site = match arguments.file {
            Some(file) => frames::site("", &file.text(), arguments.line.and_then(Scalar::parse)),
            None => frames::innermost(&arguments.call_stack?.text())?,
        };
        Some(self.store.name(site))
    }

    fn span(
        &mut self,
        mut track: Track,
        kind: SpanKind,
        name: &str,
        arguments: &Arguments,
        mut detached: bool,
    ) -> (Lane, Name, What) {
        if let Some(side) = self.owners.thread_name(track.pid, track.tid).and_then(own_export::side_track) {
            (track.tid, detached) = (side.tid, detached || side.detached);
        }
        let site = match (kind, arguments.file) {
            (SpanKind::Python, None) => frames::parse(name).unwrap_or_else(|| frames::without_address(name)),
            (SpanKind::Python | SpanKind::Native, Some(file)) => {
                frames::site(name, &file.text(), arguments.line.and_then(Scalar::parse))
            }
            _ => Site { domain: arguments.domain.map(|domain| domain.text().into()), ..Site::named(name) },
        };
        let has_own_place = site.file.is_some();
        let name = self.store.name(site);
        let location = if has_own_place { Some(name) } else { self.place(arguments) };
        let correlation = arguments.correlation.filter(|_| kind == SpanKind::Api).and_then(Scalar::parse);
        let unfinished = text(arguments.unfinished) == "true";

        let used = self.owners.use_of(track, self.store);
        used.spans += 1;
        used.has_launches |= correlation.is_some();
        (
            used.lane,
            name,
            What::Span(SpanFacts { kind, location, correlation, arguments: None, unfinished, detached }),
        )
    }

    fn op(&mut self, track: Track, kind: OpKind, name: &str, arguments: &Arguments) -> (Lane, Name, What) {
        let device = arguments.device.map_or_else(|| track.pid.to_string().into(), Scalar::text);
        let op = OpFacts {
            kind,
            device: self.store.name(Site::named(&device)),
            stream: arguments
                .stream
                .or(arguments.sycl_queue)
                .and_then(Scalar::parse)
                .unwrap_or(track.tid.into()),
            location: self.place(arguments),
            correlation: arguments.correlation.and_then(Scalar::parse),
            bytes: arguments.bytes.and_then(Scalar::parse),
            direction: (kind == OpKind::Copy).then(|| arguments.direction(name)),
            shape: arguments.shape(),
            launch: None,
        };
        let used = self.owners.use_of(track, self.store);
        used.device.get_or_insert_with(|| device.into());
        let site = Site {
            domain: arguments.process_group.map(|group| group.text().into()),
            category: arguments.collective.map(|operation| operation.text().into()),
            ..Site::named(name)
        };
        (used.lane, self.store.name(site), What::Op(op))
    }

    fn add_counter(&mut self, track: Track, name: &str, time_ns: i64, what: What) -> Result<(), Skip> {
        let (lane, name) = (self.owners.use_of(track, self.store).lane, self.store.name(Site::named(name)));
        Ok(self.store.add_event(lane, Event { name, start_ns: time_ns, end_ns: time_ns, what })?)
    }

    fn add_counters(&mut self, track: Track, name: &str, time_ns: i64, source: &str) -> Result<(), Skip> {
        #[derive(Deserialize)]
        struct Series<'a> {
            #[serde(borrow)]
            args: BTreeMap<String, Scalar<'a>>,
        }
        let Series { args } = serde_json::from_str(source).map_err(|_| DAMAGED)?;
        let is_ours = self.owners.origins.contains_key(&track.pid);
        let (device, name) = if is_ours { own_export::device_and_name(name) } else { (None, name) };
        let device = device.map(|device| self.store.name(Site::named(device)));
        let outcomes = args.iter().map(|(series, value)| {
            let value = value.parse().ok_or(Skip::Because(Reason::new(
                LossCode::MarkersMissing,
                "counters have values that are no numbers",
            )))?;
            // One series is the counter itself, and its key can only be a unit.
            let is_alone = args.len() == 1;
            let unit = (is_alone && series != "value").then(|| self.store.name(Site::named(series)));
            let name = if is_alone { name.into() } else { format!("{name} {series}") };
            self.add_counter(track, &name, time_ns, What::Counter { device, value, unit })
        });
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }

    fn add_memory(&mut self, track: Track, arguments: &Arguments, time_ns: i64) -> Result<(), Skip> {
        let value = arguments.total_allocated.and_then(Scalar::parse).ok_or(DAMAGED)?;
        let device = arguments.memory_device.and_then(Scalar::parse::<u32>);
        let name =
            device.map_or("allocated on the host".into(), |device| format!("allocated on device {device}"));
        let device = device.map(|device| self.store.name(Site::named(&device.to_string())));
        let unit = Some(self.store.name(Site::named("bytes")));
        self.add_counter(track, &name, time_ns, What::Counter { device, value, unit })
    }

    pub fn finish(mut self, mut header: Header) -> io::Result<()> {
        for (_, lane, mut event) in self.begun.into_values().flatten() {
            if slices::keep_unfinished(&mut event.what, &mut self.skipped) {
                self.store.add_event(lane, Event { end_ns: self.last_ns, ..event })?;
            }
        }
        if header.base_ns.unsigned_abs() > MAX_TIME_NS {
            header.base_ns = 0;
            self.skipped.add(Reason::new(
                LossCode::ClocksDisagree,
                "baseTimeNanoseconds is out of range, and was not added",
            ));
        }
        self.skipped.add_many(NOT_READ, header.samples);
        self.skipped.finish(&header.file_name, self.store);
        self.owners.finish(&header, self.store);
        Ok(())
    }
}

fn usable_time(micros: Option<Scalar>) -> Option<i64> {
    micros?.nanos().filter(|nanos| nanos.unsigned_abs() <= MAX_TIME_NS)
}

fn is_profilers_note(record: &Record, category: &str) -> bool {
    match &*text(record.pid) {
        "Traces" | "Spans" => category.is_empty() || category == "Trace",
        "" => text(record.name) == "Record Window End",
        _ => false,
    }
}
