//! `zet_trace.PID.json`: a list of Chrome's trace events. Unlike the original's, the list is
//! closed, ids are numbers with names, and slices that overlap get tracks of their own.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use lanescope_analysis::packing::Tracks;
use lanescope_export::chrome::{Micros, metadata_record};
use lanescope_export::notes::Notes;
use lanescope_export::timeline::FIRST_SPARE_ID;
use lanescope_export::{LeftOut, Pass, WHOLE, destination};
use lanescope_model::carried::Row;
use lanescope_model::{Batch, DeviceOp, Process, SpanKind, TableSet};
use lanescope_store::Trace;
use serde_json::{Value, json};

use super::{Layout, fates};
use crate::scan;

const STAGES: [(&str, &str); 3] = [
    ("Appended", "thread_state_runnable"),
    ("Submitted", "cq_build_running"),
    ("Execution", "thread_state_iowait"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceTracks {
    ByQueue,
    ByName,
}

#[derive(Clone, Copy, Debug)]
pub struct JsonContent {
    pub calls: bool,
    pub ops: Option<DeviceTracks>,
    /// Each op is three slices, from its append on.
    pub stages: bool,
}

struct Writer<'a> {
    out: &'a mut dyn Write,
    layout: &'a Layout,
    content: JsonContent,
    pid: u32,
    origin_ns: i64,
    tracks: Tracks<String, u32>,
    last_tid: u32,
}

impl Layout {
    /// Writes a file into `folder` for each process that used the API, or else for the first, and
    /// returns them.
    pub fn write_json(
        &self,
        trace: &Trace,
        content: JsonContent,
        folder: &Path,
    ) -> Result<Vec<PathBuf>> {
        let mut pids = BTreeSet::new();
        for process in trace.processes() {
            let tables = TableSet::of(&["spans", "device_ops"]);
            let uses_api = |batch: &Batch| {
                batch.spans.iter().any(|span| span.kind == SpanKind::Api)
                    || !batch.device_ops.is_empty()
            };
            if scan::any(trace, process, tables, uses_api)? {
                pids.insert(process.pid);
            }
        }
        if pids.is_empty() {
            pids.extend(trace.processes().first().map(|process| process.pid));
        }
        let without_file = trace
            .processes()
            .iter()
            .filter(|process| !pids.contains(&process.pid));
        let mut guests = Notes::of_guests(trace, without_file)?;
        let write = |pid| {
            let path = folder.join(format!("zet_trace.{pid}.json"));
            // Viewers read times as doubles, which cannot hold the wall clock's. `start_time` has
            // that.
            let origin_ns = trace.start_ns();
            destination::file(&path, |out| {
                let tracks = Tracks::default();
                let last_tid = FIRST_SPARE_ID;
                Writer {
                    out,
                    layout: self,
                    content,
                    pid,
                    origin_ns,
                    tracks,
                    last_tid,
                }
                .write(trace, std::mem::take(&mut guests))
            })?;
            Ok(path)
        };
        pids.into_iter().map(write).collect()
    }
}

fn id_argument(correlation: Option<u64>) -> Value {
    json!({ "id": correlation.unwrap_or(0).to_string() })
}

impl Writer<'_> {
    fn write(&mut self, trace: &Trace, mut notes: Notes) -> Result<()> {
        let processes: Vec<&Process> = trace
            .processes()
            .iter()
            .filter(|process| process.pid == self.pid)
            .collect();
        let name = processes.last().map(|process| &process.command);
        write!(
            self.out,
            "[\n{}",
            json!({"ph": "M", "name": "process_name", "pid": self.pid, "args": {"name": name}})
        )?;
        let offsets = trace.clock_offsets();
        let [monotonic, wall] =
            [offsets.monotonic_ns, offsets.wall_ns].map(|ns| (trace.start_ns() + ns).to_string());
        // The base is on the trace's own clock, as are the notes below.
        let base = self.origin_ns.to_string();
        let clocks = json!({"CLOCK_MONOTONIC": monotonic, "CLOCK_REALTIME": wall, "baseTimeNanoseconds": base});
        self.metadata("start_time", self.pid, clocks)?;
        notes.add_whole_trace(trace);
        let mut left_out = LeftOut::default();
        for process in processes {
            notes.append(Notes::new(trace, process, &WHOLE));
            Pass::over_process(trace, process.id, &WHOLE).each_batch(|batch| {
                notes.add(trace, batch);
                left_out.add_tables(&fates::ZE_TRACER, batch);
                self.write_batch(batch)
            })?;
        }
        notes.retain(|row| !matches!(row, Row::Devices(_)));
        notes
            .iter()
            .try_for_each(|record| write!(self.out, ",\n{}", metadata_record(self.pid, record)))?;
        self.metadata("lanescope_left_out", self.pid, left_out.to_json())?;
        Ok(writeln!(self.out, "\n]")?)
    }

    fn metadata(&mut self, name: &str, tid: u32, arguments: Value) -> Result<()> {
        Ok(write!(
            self.out,
            ",\n{}",
            json!({"ph": "M", "name": name, "pid": self.pid, "tid": tid, "args": arguments})
        )?)
    }

    fn slice(
        &mut self,
        tid: u32,
        name: &str,
        [start_ns, end_ns]: [i64; 2],
        arguments: Value,
        more: &str,
    ) -> Result<()> {
        let pid = self.pid;
        let name = Value::from(name);
        let start = Micros(start_ns - self.origin_ns);
        let duration = Micros(end_ns - start_ns);
        let rest = format_args!(r#""ts":{start},"dur":{duration}{more},"args":{arguments}"#);
        Ok(write!(
            self.out,
            ",\n{{\"ph\":\"X\",\"pid\":{pid},\"tid\":{tid},\"name\":{name},{rest}}}"
        )?)
    }

    fn write_batch(&mut self, batch: &Batch) -> Result<()> {
        let JsonContent { calls, ops, .. } = self.content;
        for span in batch
            .spans
            .iter()
            .filter(|span| calls && span.kind == SpanKind::Api)
        {
            self.slice(
                span.tid,
                &batch.sites[span.site].name,
                [span.start_ns, span.end_ns],
                id_argument(span.correlation()),
                "",
            )?;
        }
        ops.map_or(Ok(()), |tracks| {
            batch
                .device_ops
                .iter()
                .try_for_each(|op| self.write_op(batch, op, tracks))
        })
    }

    fn write_op(&mut self, batch: &Batch, op: &DeviceOp, tracks: DeviceTracks) -> Result<()> {
        let name = self.layout.op_name(batch, op);
        let times = op.stages_ns();
        let group = if tracks == DeviceTracks::ByName {
            name.clone()
        } else {
            self.layout.queue_name(op)
        };
        let tid = self.place(
            group,
            if self.content.stages {
                times[0]
            } else {
                op.start_ns
            },
            op.end_ns,
        )?;
        let mut arguments = id_argument(op.correlation);
        // The original names no device, so the ops of several would be read back as one's.
        arguments["device"] = Value::from(&*op.device);
        if !self.content.stages {
            return self.slice(tid, &name, [op.start_ns, op.end_ns], arguments, "");
        }
        STAGES
            .iter()
            .zip(times.array_windows())
            .try_for_each(|((stage, color), times)| {
                self.slice(
                    tid,
                    &format!("{name} ({stage})"),
                    *times,
                    arguments.clone(),
                    &format!(r#","cname":"{color}""#),
                )
            })
    }

    fn place(&mut self, group: String, start_ns: i64, end_ns: i64) -> Result<u32> {
        if let Some(tid) = self.tracks.place(&group, false, start_ns, end_ns) {
            return Ok(tid);
        }
        self.last_tid += 1;
        self.tracks.add(&group, self.last_tid);
        self.metadata("thread_name", self.last_tid, json!({ "name": group }))?;
        Ok(self.last_tid)
    }
}
