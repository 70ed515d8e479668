//! Chrome's trace event JSON, an event to a line.

use std::fmt;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use lanescope_model::Counter;
use lanescope_model::carried::{LABEL, Record};
use lanescope_store::Trace;
use serde_json::{Value, json};

use crate::timeline::{self, Canvas, Drawing, Pid, Slice, Track};
use crate::{LeftOut, destination};

/// Writes one JSON file of trace events.
pub fn export(trace: &Trace, window: &RangeInclusive<i64>, path: &Path) -> Result<LeftOut> {
    let base_ns = -trace.clock_offsets().monotonic_ns;
    destination::file(path, |out| {
        timeline::write(trace, window, Writer::new(out, base_ns)?)
    })
}

/// Microseconds with three exact decimals, which a double would round.
pub struct Micros(pub i64);

impl fmt::Display for Micros {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let sign = if self.0 < 0 { "-" } else { "" };
        let nanos = self.0.unsigned_abs();
        write!(formatter, "{sign}{}.{:03}", nanos / 1000, nanos % 1000)
    }
}

/// Returns a metadata event that carries a record. Viewers skip it, since they do not know its
/// name.
pub fn metadata_record(pid: Pid, record: &Record) -> String {
    format!(
        r#"{{"ph":"M","pid":{pid},"tid":{pid},"name":"lanescope_row","cat":"{LABEL}","args":{}}}"#,
        record.to_json()
    )
}

pub struct Writer<'a> {
    out: &'a mut dyn Write,
    separator: &'static str,
    /// The number of arrows from launches to ops so far, which gives each its id.
    arrows: u64,
    base_ns: i64,
}

impl<'a> Writer<'a> {
    /// Times count from `base_ns`, since viewers read them as doubles, which cannot hold the wall
    /// clock's.
    pub fn new(out: &'a mut dyn Write, base_ns: i64) -> Result<Self> {
        write!(
            out,
            r#"{{"displayTimeUnit":"ns","baseTimeNanoseconds":{base_ns},"traceEvents":["#
        )?;
        Ok(Self {
            out,
            separator: "\n",
            arrows: 0,
            base_ns,
        })
    }

    fn event(
        &mut self,
        phase: char,
        Track { pid, tid }: Track,
        name: &str,
        rest: fmt::Arguments,
    ) -> Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        write!(
            self.out,
            r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid},"name":{},{rest}}}"#,
            Value::from(name)
        )?;
        Ok(())
    }

    fn name_track(&mut self, track: Track, name: &str) -> Result<()> {
        self.event(
            'M',
            track,
            "thread_name",
            format_args!(r#""args":{}"#, json!({ "name": name })),
        )
    }
}

impl Canvas for Writer<'_> {
    fn process(&mut self, pid: Pid, name: &str, origin: &str) -> Result<()> {
        let arguments = json!({ "name": name, "origin": origin });
        self.event(
            'M',
            Track { pid, tid: pid },
            "process_name",
            format_args!(r#""args":{arguments}"#),
        )
    }

    fn thread(&mut self, track: Track, name: Option<&str>) -> Result<()> {
        name.map_or(Ok(()), |name| self.name_track(track, name))
    }

    fn track(&mut self, track: Track, name: &str, _: Option<Track>) -> Result<()> {
        self.name_track(track, name)
    }

    fn slice(&mut self, slice: Slice) -> Result<()> {
        let Slice {
            track,
            category,
            sites,
            start_ns,
            end_ns,
            mut arguments,
            ..
        } = slice;
        let location = &sites[slice.location];
        arguments.extend(
            location
                .file
                .as_deref()
                .map(|file| ("file".into(), file.into())),
        );
        arguments.extend(location.line.map(|line| ("line".into(), line.into())));
        let start = Micros(start_ns - self.base_ns);
        let duration = Micros(end_ns - start_ns);
        let arguments = Value::Object(arguments);
        let rest =
            format_args!(r#""cat":"{category}","ts":{start},"dur":{duration},"args":{arguments}"#);
        self.event('X', track, &sites[slice.site].name, rest)?;

        if let Some((launcher, launch_ns)) = slice.launched_from {
            self.arrows += 1;
            let id = self.arrows;
            let base_ns = self.base_ns;
            self.event(
                's',
                launcher,
                "launch",
                format_args!(
                    r#""cat":"launch","id":{id},"ts":{}"#,
                    Micros(launch_ns - base_ns)
                ),
            )?;
            self.event(
                'f',
                track,
                "launch",
                format_args!(r#""cat":"launch","id":{id},"ts":{start},"bp":"e""#),
            )?;
        }
        Ok(())
    }

    fn counter(&mut self, pid: Pid, name: &str, counter: &Counter) -> Result<bool> {
        if !counter.value.is_finite() {
            return Ok(false);
        }
        let time = Micros(counter.time_ns - self.base_ns);
        let values = json!({ counter.unit.as_deref().unwrap_or("value"): counter.value });
        self.event(
            'C',
            Track { pid, tid: pid },
            name,
            format_args!(r#""ts":{},"args":{values}"#, time),
        )?;
        Ok(true)
    }

    fn draw_record(&mut self, track: Track, drawing: &Drawing, record: &Record) -> Result<()> {
        let start = Micros(drawing.start_ns - self.base_ns);
        let length = Micros(drawing.length_ns);
        let rest = format_args!(
            r#""cat":"{LABEL}","ts":{start},"dur":{length},"args":{}"#,
            record.to_json()
        );
        self.event('X', track, drawing.name, rest)
    }

    fn store_record(&mut self, pid: Pid, record: &Record) -> Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        Ok(write!(
            self.out,
            "{separator}{}",
            metadata_record(pid, record)
        )?)
    }

    fn finish(self) -> Result<()> {
        Ok(writeln!(self.out, "\n]}}")?)
    }
}
