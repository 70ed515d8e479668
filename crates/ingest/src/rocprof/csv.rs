//! Reads rocprofv3's CSV files, also as a spreadsheet or pandas saves them again.
//!
//! The columns tell what a file holds, and the front of its name tells whose it is.

use std::borrow::Cow;
use std::cell::Cell;
use std::io::BufRead;

use csv::{ByteRecord, ReaderBuilder};
use lanescope_model::{LossCode, Site, text};

use super::{copying_agent, direction, shape};
use crate::collector::Collector;
use crate::job::{Job, Record, Stamp};
use crate::json::{Limit, MAX_VALUE_LEN};
use crate::{Stop, number};

/// Returns the offset of the header and its delimiter, if the start of a file has one that we know.
pub fn find_header(start: &[u8]) -> Option<(usize, u8)> {
    let mut at = 0;
    start
        .split_inclusive(|byte| matches!(byte, b'\n' | b'\r'))
        .find_map(|line| {
            at += line.len();
            let delimiter = *line
                .iter()
                .find(|byte| b",;\t".contains(byte))
                .unwrap_or(&b',');
            let cells: Vec<_> = line
                .split(|byte| *byte == delimiter)
                .map(column_name)
                .collect();
            let has = |columns: &[&str]| cells.iter().any(|cell| columns.contains(&cell.as_str()));
            let is_trace =
                has(&["start_timestamp"]) && has(&["kernel_name", "function", "direction"]);
            let is_known = is_trace && !has(&["counter_name"])
                || has(&["logical_node_id", "lanescope_record"]);
            is_known.then_some((at - line.len(), delimiter))
        })
}

/// Normalises a header's cell: without quotes, in lower case, and with underscores for spaces.
fn column_name(cell: &[u8]) -> String {
    let cell = text::from_bytes(cell).to_lowercase();
    cell.trim_matches(|letter: char| !letter.is_alphanumeric())
        .replace(char::is_whitespace, "_")
}

struct CsvRow<'a> {
    columns: &'a [String],
    fields: &'a ByteRecord,
    /// Whether a cell that should hold an integer was found to hold something else.
    has_bad_number: Cell<bool>,
    is_rounded: Cell<bool>,
}

/// Undoes what spreadsheets do to an integer: `1,024`, `1.024`, `1 024`, `1'024` and `1024,00`.
/// These columns hold only integers, so groups of three digits are no fraction, unless their
/// separator is the row's `decimal_mark`.
fn plain_number(text: &str, decimal_mark: impl FnOnce() -> Option<char>) -> Cow<'_, str> {
    let text = text.trim();
    let Some(separator) = text
        .chars()
        .find(|letter| ",.' \u{a0}\u{202f}\u{2019}".contains(*letter))
    else {
        return text.into();
    };
    let whole = text
        .split(|letter| matches!(letter, ',' | '.') && letter != separator)
        .next()
        .unwrap_or_default();
    let groups: Vec<_> = whole.split(separator).collect();
    let is_grouped = groups[0].len() <= 3
        && groups[1..]
            .iter()
            .all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))
        && decimal_mark() != Some(separator);
    if is_grouped {
        text.replace(separator, "")
    } else {
        text.into()
    }
    .replace(',', ".")
    .into()
}

impl CsvRow<'_> {
    fn cell(&self, column: &str) -> Option<&[u8]> {
        self.fields
            .get(self.columns.iter().position(|name| name == column)?)
    }

    /// Returns the cell's number if it is plain digits, as rocprofv3 writes it.
    fn as_written<T: std::str::FromStr>(&self, column: &str) -> Option<T> {
        str::from_utf8(self.cell(column)?).ok()?.parse().ok()
    }

    fn text(&self, column: &str) -> Option<String> {
        let field = text::from_bytes(self.cell(column)?);
        Some(
            field
                .strip_prefix('\'')
                .filter(|rest| text::is_formula(rest))
                .map(Into::into)
                .unwrap_or(field),
        )
    }

    fn number<T: std::str::FromStr>(&self, column: &str) -> Option<T> {
        self.as_written(column)
            .or_else(|| self.respelled_number(column))
    }

    fn respelled_number<T: std::str::FromStr>(&self, column: &str) -> Option<T> {
        let text = self.text(column).filter(|text| !text.trim().is_empty())?;
        let number = number::parse(&plain_number(&text, || self.decimal_mark()));
        self.has_bad_number.update(|was| was || number.is_none());
        number
    }

    /// Tells the row's decimal mark from its time. That is too long to have just one separator of
    /// thousands, so a mark that it has once is the decimal one.
    fn decimal_mark(&self) -> Option<char> {
        let time = self.text("start_timestamp")?;
        ['.', ',']
            .into_iter()
            .find(|mark| time.matches(*mark).count() == 1)
    }

    /// Whether a spreadsheet's user added the row to sum up the others, or it is the header of an
    /// appended file.
    fn is_no_record(&self) -> bool {
        const LABELS: [&str; 7] = [
            "total",
            "totals",
            "sum",
            "subtotal",
            "grand total",
            "average",
            "mean",
        ];
        let is_label = |cell: &[u8]| {
            let cell = cell.strip_suffix(b":").unwrap_or(cell);
            LABELS
                .into_iter()
                .any(|label| cell.eq_ignore_ascii_case(label.as_bytes()))
        };
        let mut cells = self
            .fields
            .iter()
            .map(<[u8]>::trim_ascii)
            .filter(|cell| !cell.is_empty())
            .peekable();
        let Some(&first) = cells.peek() else {
            return true;
        };
        if self
            .columns
            .first()
            .is_some_and(|header| first.eq_ignore_ascii_case(header.as_bytes()))
        {
            return true;
        }
        match self.has_kind() {
            Some(false) => cells.any(is_label),
            // A kernel or a marker may itself be called `sum`, and its column may have been moved
            // to the front.
            Some(true) if self.name().is_some_and(|name| name.trim_ascii() == first) => false,
            _ => is_label(first),
        }
    }

    /// Whether the row has a kind such as `KERNEL_DISPATCH`, as every record does. `None` if the
    /// file lacks the column.
    fn has_kind(&self) -> Option<bool> {
        const FIRST_WORDS: [&str; 7] = ["kernel", "memory", "marker", "hip", "hsa", "roc", "rccl"];
        let kind = self
            .cell("kind")
            .or_else(|| self.cell("domain"))?
            .trim_ascii();
        let starts_with = |word: &str| {
            kind.get(..word.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
        };
        // pandas sums a column of text by joining its cells.
        let is_joined = kind
            .get(..6)
            .is_some_and(|start| kind.windows(start.len()).skip(1).any(|part| part == start));
        Some(!is_joined && (kind.contains(&b'_') || FIRST_WORDS.into_iter().any(starts_with)))
    }

    fn name(&self) -> Option<&[u8]> {
        self.cell("kernel_name").or_else(|| self.cell("function"))
    }

    fn time(&self, column: &str) -> Option<i64> {
        self.as_written(column)
            .or_else(|| self.respelled_time(column))
    }

    /// Reads a time that a spreadsheet wrote as `3.42331E+14`, or with a decimal comma.
    fn respelled_time(&self, column: &str) -> Option<i64> {
        let text = self.text(column)?;
        let time = number::scaled(&plain_number(&text, || None), 0)?;
        self.is_rounded
            .update(|was| was || text.contains(['e', 'E']));
        time.value.try_into().ok()
    }

    fn size(&self, column: &str) -> [u32; 3] {
        ["x", "y", "z"].map(|axis| self.number(&format!("{column}_{axis}")).unwrap_or(0))
    }
}

/// Reads one file into its process. `input` must start with the header.
pub fn read(
    file_name: &str,
    input: impl BufRead,
    delimiter: u8,
    job: &mut Job,
    collector: &mut Collector,
) -> Result<(), Stop> {
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(input.take(0));
    let mut fields = ByteRecord::new();
    let mut columns = Vec::new();
    let mut rounded = 0;
    loop {
        reader.get_mut().set_limit(MAX_VALUE_LEN as u64);
        match reader.read_byte_record(&mut fields) {
            _ if reader.get_ref().limit() == 0 => return Err(Limit::Length.into()),
            Ok(true) => {}
            outcome => {
                collector.lose_rest_if(outcome.is_err(), file_name);
                let reason = format!(
                    "{file_name}: times were rounded, as a spreadsheet does, so durations are wrong"
                );
                collector.lose(
                    LossCode::BadTimes,
                    reason,
                    rounded,
                    "give the file as rocprofv3 wrote it",
                );
                return Ok(());
            }
        }
        let row = CsvRow {
            columns: &columns,
            fields: &fields,
            has_bad_number: false.into(),
            is_rounded: false.into(),
        };
        if columns.is_empty() {
            columns = fields.iter().map(column_name).collect();
        } else if let Some((node, name)) = row.text("logical_node_id").zip(row.text("product_name"))
        {
            job.product_names.insert(agent_label(&node), name);
        } else if let Some(json) = row.text("lanescope_record") {
            job.carry(&json, collector)?;
        } else if !row.is_no_record() {
            // A spreadsheet pads rows with empty cells.
            let is_whole = fields.len() >= columns.len()
                && fields.iter().skip(columns.len()).all(<[u8]>::is_empty);
            let record = is_whole.then(|| record(&row, job, collector)).flatten();
            job.add(record.filter(|_| !row.has_bad_number.get()), collector)?;
            rounded += u64::from(row.is_rounded.get());
        }
    }
}

/// Returns `1` for `Agent 1` or `1.0`.
fn agent_label(cell: &str) -> String {
    let cell = cell.trim();
    let id = cell
        .split_once(char::is_whitespace)
        .filter(|(word, _)| word.eq_ignore_ascii_case("agent"))
        .map_or(cell, |(_, id)| id);
    number::parse::<u64>(&plain_number(id, || None))
        .map_or_else(|| id.into(), |number| number.to_string())
}

fn record(row: &CsvRow, job: &mut Job, collector: &mut Collector) -> Option<(Stamp, Record)> {
    // A row of sums has numbers wherever a record does, and may have any label or none.
    if row.has_kind() == Some(false)
        || row.has_kind().is_none() && row.name().is_some_and(<[u8]>::is_empty)
    {
        return None;
    }
    let start_ns = row.time("start_timestamp")?;
    let end_ns = row.time("end_timestamp")?;
    let stamp = Stamp::new(start_ns, end_ns, row.number("correlation_id"))?;
    let stream = row
        .number("stream_id")
        .or_else(|| row.number("queue_id"))
        .unwrap_or(0);
    let mut device = |column, collector: &mut Collector| {
        let label = Some(agent_label(&row.text(column)?)).filter(|label| !label.is_empty())?;
        Some(job.device(&label, collector))
    };
    let record = if let Some(name) = row.text("kernel_name") {
        let [registers, shared_bytes] =
            ["vgpr_count", "lds_block_size"].map(|column| row.number(column).unwrap_or(0));
        let shape = shape(
            row.size("grid_size"),
            row.size("workgroup_size"),
            registers,
            shared_bytes,
        );
        Record::Kernel {
            device: device("agent_id", collector)?,
            stream,
            name: collector.name(Site::named(&name)),
            shape,
        }
    } else if let Some(operation) = row.text("direction") {
        let direction = direction(operation.trim());
        let device = device(
            copying_agent(direction, "source_agent_id", "destination_agent_id"),
            collector,
        )?;
        Record::Copy {
            device,
            stream,
            direction,
            pageable: None,
            bytes: None,
        }
    } else {
        let tid = row.number("thread_id")?;
        let name = collector.name(Site::named(&row.text("function")?));
        job.process.pid = row.number("process_id").unwrap_or(job.process.pid);
        let is_marker = row
            .text("domain")?
            .trim()
            .to_uppercase()
            .starts_with("MARKER_CORE");
        if is_marker {
            Record::Marker {
                tid,
                name,
                detached: false,
                unfinished: false,
            }
        } else {
            Record::Call { tid, name }
        }
    };
    Some((stamp, record))
}
