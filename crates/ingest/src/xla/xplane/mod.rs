//! Reads `HOST.xplane.pb`, which is one process. A plane's names come after its events, and a plane
//! may be larger than memory. So two readers go through the file: one gathers a plane's names, and
//! the other then takes its events.

mod messages;

use std::io::{self, BufRead};

use lanescope_model::{LossCode, Site, text};
use rustc_hash::FxHashMap;

use self::messages::{
    END_OF_STREAM, Field, Fields, MetadataEntry, Stat, Value, line, plane, space,
};
use super::{LINE_NOT_READ, Line, Plane, Stats};
use crate::collector::{Collector, Event, Name, SpanFacts, What};
use crate::job::Job;
use crate::slices::{NO_TIME, Skipped};
use crate::{MAX_REAL_ID, MAX_TIME_NS, Stop};

/// Whether a file that starts so is one. The format has no magic number, but its first plane starts
/// with one of a few names.
pub fn is_start(start: &[u8]) -> bool {
    let mut fields = Fields::new(start);
    let first_name = fields
        .next(END_OF_STREAM)
        .filter(|field| field.number == space::PLANE)
        .and_then(|whole| {
            let name = std::iter::from_fn(|| fields.next(whole.end))
                .find(|field| field.number != plane::ID)?;
            (name.number == plane::NAME).then(|| fields.text(&name))
        });
    let known = ["/host:", "/device:", "Task Environment", "Host CPUs"];
    first_name.is_some_and(|name| known.iter().any(|start| name.starts_with(start)))
}

pub fn is_cut(input: impl BufRead) -> bool {
    let mut fields = Fields::new(input);
    fields.each(END_OF_STREAM, |_, _| Ok(())).is_err() || fields.is_cut
}

#[derive(Default)]
struct LineHeader {
    id: u64,
    name: String,
    timestamp_ns: i64,
}

/// All of a plane but its events.
#[derive(Default)]
struct Catalog {
    name: String,
    lines: Vec<LineHeader>,
    event_names: FxHashMap<i64, Name>,
    /// The names of stats, and also the texts that stats refer to.
    stat_names: FxHashMap<i64, Name>,
    stats: Vec<Stat>,
}

impl Catalog {
    fn read(
        fields: &mut Fields<impl BufRead>,
        whole: &Field,
        collector: &mut Collector,
    ) -> io::Result<Self> {
        let mut catalog = Self::default();
        fields.each(whole.end, |fields, field| {
            match field.number {
                plane::NAME => catalog.name = fields.text(field),
                plane::LINE => catalog.lines.push(LineHeader::read(fields, field)?),
                plane::STAT => catalog.stats.extend(fields.decode(field)),
                plane::EVENT_METADATA => catalog
                    .event_names
                    .extend(named_entry(fields, field, collector)),
                plane::STAT_METADATA => catalog
                    .stat_names
                    .extend(named_entry(fields, field, collector)),
                _ => {}
            }
            Ok(())
        })?;
        Ok(catalog)
    }

    fn value<'a>(&self, stats: &'a [Stat], key: &str, collector: &Collector) -> Option<&'a Value> {
        let has_key = |stat: &&Stat| {
            self.stat_names
                .get(&stat.metadata_id)
                .is_some_and(|name| collector.text(*name) == key)
        };
        stats.iter().find(has_key)?.value.as_ref()
    }

    fn number(&self, stats: &[Stat], key: &str, collector: &Collector) -> Option<u64> {
        match self.value(stats, key, collector)? {
            Value::Unsigned(number) => Some(*number),
            Value::Signed(number) => u64::try_from(*number).ok(),
            Value::Text(_) | Value::Reference(_) => None,
        }
    }

    fn text(&self, stats: &[Stat], key: &str, collector: &Collector) -> Option<String> {
        match self.value(stats, key, collector)? {
            Value::Text(bytes) => Some(text::from_bytes(bytes)),
            Value::Reference(id) => Some(collector.text(*self.stat_names.get(id)?).to_string()),
            Value::Unsigned(_) | Value::Signed(_) => None,
        }
    }
}

fn named_entry(
    fields: &mut Fields<impl BufRead>,
    field: &Field,
    collector: &mut Collector,
) -> Option<(i64, Name)> {
    let MetadataEntry { id, metadata } = fields.decode(field)?;
    let name = if metadata.display_name.is_empty() {
        metadata.name
    } else {
        metadata.display_name
    };
    Some((id, collector.name(Site::named(&text::from_bytes(&name)))))
}

impl LineHeader {
    fn read(fields: &mut Fields<impl BufRead>, whole: &Field) -> io::Result<Self> {
        let mut header = Self::default();
        fields.each(whole.end, |fields, field| {
            match field.number {
                line::ID => header.id = field.integer,
                line::TIMESTAMP_NS => header.timestamp_ns = field.integer.cast_signed(),
                line::NAME | line::DISPLAY_NAME if header.name.is_empty() => {
                    header.name = fields.text(field)
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(header)
    }

    /// Returns the start and the end of one of the line's events, each rounded to the nearest
    /// nanosecond.
    fn times_ns(&self, event: &messages::Event) -> Option<[i64; 2]> {
        let time_ns = |offset_ps: i64| {
            let time_ns = self
                .timestamp_ns
                .checked_add(offset_ps.checked_add(500)?.div_euclid(1000))?;
            (time_ns.unsigned_abs() <= MAX_TIME_NS).then_some(time_ns)
        };
        let end_ps = event.offset_ps.checked_add(event.duration_ps)?;
        let has_time = event.occurrences.is_none() && event.duration_ps >= 0;
        has_time.then_some([time_ns(event.offset_ps)?, time_ns(end_ps)?])
    }
}

/// Where a line's events go.
#[derive(Clone, Copy)]
enum Target {
    Thread(u32),
    Stream { device: Name, stream: u64 },
}

struct Reader<'a> {
    collector: &'a mut Collector,
    job: Job,
    skipped: Skipped,
    /// The tid for each line whose id is no real one. Such an id is often the thread's address.
    made_up_tids: FxHashMap<u64, u32>,
    latest_line_ns: i64,
}

/// Reads one file, of which `inputs` are two readers.
pub fn read(
    file_name: &str,
    inputs: [impl BufRead; 2],
    collector: &mut Collector,
) -> Result<(), Stop> {
    let [mut ahead, mut behind] = inputs.map(Fields::new);
    let mut reader = Reader {
        collector,
        job: Job::default(),
        skipped: Skipped::default(),
        made_up_tids: FxHashMap::default(),
        latest_line_ns: 0,
    };
    ahead.each(END_OF_STREAM, |ahead, field| {
        let Some(same_field) = behind.next(END_OF_STREAM) else {
            return Ok(());
        };
        match field.number {
            space::PLANE => {
                let catalog = Catalog::read(ahead, field, reader.collector)?;
                reader.read_plane(&catalog, &mut behind, &same_field)?;
            }
            space::HOST => reader.job.process.host = ahead.text(field),
            space::ERROR | space::WARNING => {
                let reason = format!("{file_name}: the profiler reports: {}", ahead.text(field));
                reader
                    .collector
                    .lose(LossCode::WriterLostData, reason, 1, "");
            }
            _ => {}
        }
        behind.skip(&same_field);
        Ok(())
    })?;
    let Reader {
        mut job,
        skipped,
        latest_line_ns,
        ..
    } = reader;
    // Older versions give the lines' times since the epoch, and newer ones since the profile's
    // start.
    if latest_line_ns > job.base_ns / 2 {
        job.base_ns = 0;
    }
    skipped.finish(file_name, collector);
    job.finish(file_name, collector);
    collector.lose_rest_if(ahead.is_cut, file_name);
    Ok(())
}

impl Reader<'_> {
    fn read_plane(
        &mut self,
        catalog: &Catalog,
        fields: &mut Fields<impl BufRead>,
        whole: &Field,
    ) -> io::Result<()> {
        let number = |key| catalog.number(&catalog.stats, key, self.collector);
        if let Some(start_ns) =
            number("profile_start_time").filter(|start_ns| *start_ns <= MAX_TIME_NS)
        {
            self.job.base_ns = start_ns as i64;
        }
        if let Some(pid) = number("process_id").and_then(|pid| pid.try_into().ok()) {
            self.job.process.pid = pid;
        }
        let plane = Plane::named(&catalog.name);
        let product = catalog.text(&catalog.stats, "gpu_device_name", self.collector);
        self.job
            .product_names
            .extend(plane.and_then(Plane::device).map(String::from).zip(product));

        let mut headers = catalog.lines.iter();
        fields.each(whole.end, |fields, field| {
            let Some(header) = (field.number == plane::LINE)
                .then(|| headers.next())
                .flatten()
            else {
                return Ok(());
            };
            self.latest_line_ns = self.latest_line_ns.max(header.timestamp_ns);
            let line = plane.map_or(Line::Unknown, |plane| plane.line(&header.name));
            let target = match line {
                Line::Thread => Some(Target::Thread(self.thread(header))),
                Line::Stream(stream) => {
                    plane.and_then(Plane::device).map(|device| Target::Stream {
                        device: self.job.device(device, self.collector),
                        stream: stream.unwrap_or(header.id),
                    })
                }
                Line::Summary => return Ok(()),
                Line::Unknown => None,
            };
            fields.each(field.end, |fields, field| {
                match target.filter(|_| field.number == line::EVENT) {
                    Some(target) if let Some(event) = fields.decode(field) => {
                        self.add_event(catalog, header, target, &event)?;
                    }
                    Some(_) => self.job.damaged += u64::from(!fields.is_cut),
                    None => self
                        .skipped
                        .add_many(LINE_NOT_READ, (field.number == line::EVENT).into()),
                }
                Ok(())
            })
        })
    }

    fn thread(&mut self, header: &LineHeader) -> u32 {
        let made_up = MAX_REAL_ID + 1 + self.made_up_tids.len() as u32;
        let real = u32::try_from(header.id)
            .ok()
            .filter(|id| *id <= MAX_REAL_ID);
        let tid = real.unwrap_or_else(|| *self.made_up_tids.entry(header.id).or_insert(made_up));
        self.job.thread_names.insert(tid, header.name.clone());
        tid
    }

    fn add_event(
        &mut self,
        catalog: &Catalog,
        header: &LineHeader,
        target: Target,
        event: &messages::Event,
    ) -> io::Result<()> {
        let Some([start_ns, end_ns]) = header.times_ns(event) else {
            self.skipped.add(NO_TIME);
            return Ok(());
        };
        let text = |key| catalog.text(&event.stats, key, self.collector);
        let kernel_details = text("kernel_details");
        let transfer_details = text("memcpy_details").or_else(|| text("memset_details"));
        let stats = Stats {
            correlation: catalog.number(&event.stats, "correlation_id", self.collector),
            kernel_details: kernel_details.as_deref(),
            transfer_details: transfer_details.as_deref(),
            is_hlo_op: catalog
                .value(&event.stats, "hlo_op", self.collector)
                .is_some(),
        };
        let name = catalog
            .event_names
            .get(&event.metadata_id)
            .copied()
            .unwrap_or(Name::UNKNOWN);
        let (tid, name, what) = match target {
            Target::Stream { device, stream } => (
                None,
                name,
                What::Op(stats.op(&self.collector.text(name), device, stream)),
            ),
            Target::Thread(tid) => {
                let (site, span) = stats.span(&self.collector.text(name));
                let has_place = site.file.is_some();
                let name = self.collector.name(site);
                (
                    Some(tid),
                    name,
                    What::Span(SpanFacts {
                        location: has_place.then_some(name),
                        ..span
                    }),
                )
            }
        };
        self.job.add_event(
            tid,
            Event {
                name,
                start_ns,
                end_ns,
                what,
            },
            self.collector,
        )
    }
}
