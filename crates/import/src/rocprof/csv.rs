//! The CSV files, also as a spreadsheet saves them again. The columns tell what a file holds, and the front
//! of its name whose it is.

use std::io::BufRead;

use csv::{ByteRecord, ReaderBuilder};
use lanescope_trace::{LossCode, Site, text};

use super::{copying_agent, direction, shape};
use crate::Stop;
use crate::job::{Job, Record, Stamp};
use crate::json::{Limit, MAX_VALUE_LEN};
use crate::store::Store;

/// The header's place and its delimiter, if the start of a file has one that we know.
pub fn find_header(start: &[u8]) -> Option<(usize, u8)> {
    let mut at = 0;
    start.split_inclusive(|byte| *byte == b'\n').find_map(|line| {
        at += line.len();
        let lower = String::from_utf8_lossy(line).to_lowercase();
        let has = |columns: &[&str]| columns.iter().any(|column| lower.contains(column));
        let is_trace = has(&["start_timestamp"]) && has(&["kernel_name", "function", "direction"]);
        let is_known = is_trace && !has(&["counter_name"]) || has(&["logical_node_id", "lanescope_record"]);
        let delimiter = line.iter().find(|byte| b",;\t".contains(byte)).filter(|_| is_known)?;
        Some((at - line.len(), *delimiter))
    })
}

struct Row<'a> {
    columns: &'a [String],
    fields: &'a ByteRecord,
}

impl Row<'_> {
    fn text(&self, column: &str) -> Option<String> {
        let index = self.columns.iter().position(|name| name == column)?;
        let field = text::from_bytes(self.fields.get(index)?);
        Some(field.strip_prefix('\'').filter(|it| text::is_formula(it)).map(Into::into).unwrap_or(field))
    }

    fn number<T: std::str::FromStr>(&self, column: &str) -> Option<T> {
        self.text(column)?.trim().parse().ok()
    }

    /// A spreadsheet writes a long number as `3.42331E+14`, or with a decimal comma.
    fn time(&self, column: &str, is_rounded: &mut bool) -> Option<i64> {
        self.number(column).or_else(|| {
            let rounded: f64 = self.text(column)?.trim().replace(',', ".").parse().ok()?;
            *is_rounded = true;
            rounded.is_finite().then_some(rounded as i64)
        })
    }

    fn size(&self, column: &str) -> [u32; 3] {
        ["x", "y", "z"].map(|axis| self.number(&format!("{column}_{axis}")).unwrap_or(0))
    }
}

/// `input` starts with the header.
pub fn read(
    file_name: &str,
    input: impl BufRead,
    delimiter: u8,
    job: &mut Job,
    store: &mut Store,
) -> Result<(), Stop> {
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(input.take(0));
    let (mut fields, mut columns, mut rounded) = (ByteRecord::new(), Vec::new(), 0);
    loop {
        reader.get_mut().set_limit(MAX_VALUE_LEN as u64);
        match reader.read_byte_record(&mut fields) {
            _ if reader.get_ref().limit() == 0 => return Err(Limit::Length.into()),
            Ok(true) => {}
            outcome => {
                store.lose_rest_if(outcome.is_err(), file_name);
                let reason =
                    format!("{file_name}: times were rounded, as a spreadsheet does, so durations are wrong");
                store.lose(LossCode::BadTimes, reason, rounded, "give the file as rocprofv3 wrote it");
                return Ok(());
            }
        }
        let row = Row { columns: &columns, fields: &fields };
        if columns.is_empty() {
            columns = fields.iter().map(|name| text::from_bytes(name.trim_ascii()).to_lowercase()).collect();
        } else if let Some((node, name)) = row.text("logical_node_id").zip(row.text("product_name")) {
            job.product_names.insert(node, name);
        } else if let Some(json) = row.text("lanescope_record") {
            job.carry(&json, store)?;
        } else if !fields.as_slice().trim_ascii().is_empty() {
            let mut is_rounded = false;
            let record = (fields.len() == columns.len()).then(|| record(&row, job, store, &mut is_rounded));
            job.add(record.flatten(), store)?;
            rounded += u64::from(is_rounded);
        }
    }
}

fn record(row: &Row, job: &mut Job, store: &mut Store, is_rounded: &mut bool) -> Option<(Stamp, Record)> {
    let (start_ns, end_ns) =
        (row.time("start_timestamp", is_rounded)?, row.time("end_timestamp", is_rounded)?);
    let stamp = Stamp::new(start_ns, end_ns, row.number("correlation_id"))?;
    let stream = row.number("stream_id").or_else(|| row.number("queue_id")).unwrap_or(0);
    let mut device =
        |column, store: &mut Store| Some(job.device(row.text(column)?.trim_start_matches("Agent "), store));
    let record = if let Some(name) = row.text("kernel_name") {
        let [registers, shared_bytes] =
            ["vgpr_count", "lds_block_size"].map(|it| row.number(it).unwrap_or(0));
        let shape = shape(row.size("grid_size"), row.size("workgroup_size"), registers, shared_bytes);
        Record::Kernel {
            device: device("agent_id", store)?,
            stream,
            name: store.name(Site::named(&name)),
            shape,
        }
    } else if let Some(operation) = row.text("direction") {
        let direction = direction(&operation);
        let device = device(copying_agent(direction, "source_agent_id", "destination_agent_id"), store)?;
        Record::Copy { device, stream, direction, bytes: None }
    } else {
        let (tid, name) = (row.number("thread_id")?, store.name(Site::named(&row.text("function")?)));
        job.process.pid = row.number("process_id").unwrap_or(job.process.pid);
        let is_marker = row.text("domain")?.to_uppercase().starts_with("MARKER_CORE");
        if is_marker {
            Record::Marker { tid, name, detached: false, unfinished: false }
        } else {
            Record::Call { tid, name }
        }
    };
    Some((stamp, record))
}
