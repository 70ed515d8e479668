//! `lanescope query`, and the formats in which it prints a result.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::error::ErrorKind;
use lanescope_export::tables::csv;
use lanescope_export::tables::query_result::QueryResult;
use lanescope_model::table::{Cell, TABLES};
use lanescope_sql as sql;
use lanescope_store::Trace;
use lanescope_terminal::table::{Field, Table};
use regex_lite::{Captures, Regex};
use serde_json::Value;

use crate::{input, ui};

/// Columns are sized to this many rows, so that a long result needs no memory.
const ROWS_PER_PAGE: usize = 1000;

/// Run SQL over a trace's tables
#[derive(clap::Args)]
#[command(after_help = help())]
pub struct Arguments {
    /// The folder of a run, or another tool's trace
    trace: PathBuf,
    /// One SELECT statement, in SQLite's dialect
    #[arg(allow_hyphen_values = true)]
    sql: String,
    /// JSON is a list of objects, and arrow is Arrow's streaming format
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// The most rows in each of Arrow's batches, which the Python package chooses
    #[arg(long, hide = true, default_value = "65536")]
    batch_size: NonZeroUsize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
    Parquet,
    Arrow,
}

fn help() -> String {
    const EXAMPLE: &str = "lanescope query run 'SELECT name, sum(self_ns) FROM spans GROUP BY 1 ORDER BY 2 DESC LIMIT 5'";
    let tables = TABLES.iter().map(|table| {
        let columns: Vec<_> = table.columns.iter().map(|column| column.name).collect();
        format!("  {}: {}\n", table.name, columns.join(", "))
    });
    format!(
        "Tables:\n{}\nExample: {EXAMPLE}",
        tables.collect::<String>()
    )
}

/// SQLite ends a `--` comment only at a line feed, so in a file with CR line ends, a comment would
/// swallow the rest of the statement. A CR within quotes is part of a value, and stays.
fn with_line_feeds(sql: &str) -> String {
    let tokens = Regex::new(r#"(?s)'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|/\*.*?\*/|--[^\r\n]*(\r)?"#);
    let end_comment = |token: &Captures| match token.get(1) {
        Some(_) => token[0].replace('\r', "\n"),
        None => token[0].to_owned(),
    };
    tokens
        .expect("the pattern is valid")
        .replace_all(sql, end_comment)
        .into_owned()
}

pub fn run(arguments: Arguments) -> Result<()> {
    match arguments.format {
        Format::Parquet => refuse_terminal("Parquet", "result.parquet"),
        Format::Arrow => refuse_terminal("Arrow", "result.arrows"),
        Format::Table | Format::Csv | Format::Json => {}
    }
    // SAFETY: ignoring a signal installs no handler. Past `ulimit -f` SQLite's sorter then fails,
    // and the command can say why.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let sql = &with_line_feeds(&arguments.sql);
    let trace = &input::open(&arguments.trace)?;
    let out = BufWriter::new(io::stdout());
    match arguments.format {
        Format::Table => print(trace, sql, AsTable::new(out)),
        Format::Csv => print(trace, sql, AsCsv(csv::Rows::new(out))),
        Format::Json => print(trace, sql, AsJson::new(out)),
        Format::Parquet => collect(trace, sql)?.write_parquet(out),
        Format::Arrow => collect(trace, sql)?.write_arrow(out, arguments.batch_size.get()),
    }?;
    input::mention_losses(trace, &arguments.trace);
    Ok(())
}

fn refuse_terminal(format: &str, file: &str) {
    if io::stdout().is_terminal() {
        let message = format!("{format} is not text\n  fix: send it to a file, as in: > {file}\n");
        clap::Error::raw(ErrorKind::ValueValidation, message).exit();
    }
}

type Out = BufWriter<io::Stdout>;

/// Takes a result row by row, and may hold some of it back until the end.
trait Printer: sql::Sink<Error = anyhow::Error> {
    fn finish(self) -> Result<()>;
}

fn print(trace: &Trace, sql: &str, mut printer: impl Printer) -> Result<()> {
    ui::with_progress(trace, || sql::query(trace, sql, &mut printer))?;
    printer.finish()
}

/// Numbers a name that repeats, as in a join, since readers keep only one of two equal keys.
fn distinct(names: &[&str]) -> Vec<String> {
    let mut keys = Vec::new();
    for name in names {
        let mut candidates =
            std::iter::once(name.to_string()).chain((1..).map(|number| format!("{name}:{number}")));
        keys.extend(candidates.find(|key| !keys.contains(key)));
    }
    keys
}

struct AsTable {
    out: Out,
    table: Table,
}

impl AsTable {
    fn new(out: Out) -> Self {
        let table = Table::default();
        Self { out, table }
    }
}

impl sql::Sink for AsTable {
    type Error = anyhow::Error;

    fn columns(&mut self, names: &[&str]) -> Result<()> {
        self.table = Table::new(names);
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<()> {
        self.table.push(cells.iter().map(|cell| match cell {
            Cell::Null => Field::Blank,
            Cell::Integer(value) => Field::Number(value.to_string()),
            Cell::Real(value) => Field::Number(format!("{value:?}")),
            Cell::Text(text) => Field::Text(text.to_string()),
        }));
        if self.table.row_count() == ROWS_PER_PAGE {
            ui::end_progress();
            self.out.write_all(self.table.take_text(None).as_bytes())?;
        }
        Ok(())
    }
}

impl Printer for AsTable {
    fn finish(mut self) -> Result<()> {
        self.out.write_all(self.table.take_text(None).as_bytes())?;
        Ok(self.out.flush()?)
    }
}

struct AsCsv(csv::Rows<Out>);

impl sql::Sink for AsCsv {
    type Error = anyhow::Error;

    fn columns(&mut self, names: &[&str]) -> Result<()> {
        Ok(self.0.write(names.iter().map(|name| Cell::from(*name)))?)
    }

    fn row(&mut self, cells: &[Cell]) -> Result<()> {
        ui::end_progress();
        Ok(self.0.write(cells.iter().cloned())?)
    }
}

impl Printer for AsCsv {
    fn finish(mut self) -> Result<()> {
        Ok(self.0.flush()?)
    }
}

struct AsJson {
    out: Out,
    keys: Vec<Value>,
    is_first: bool,
}

impl AsJson {
    fn new(out: Out) -> Self {
        Self {
            out,
            keys: Vec::new(),
            is_first: true,
        }
    }
}

impl sql::Sink for AsJson {
    type Error = anyhow::Error;

    fn columns(&mut self, names: &[&str]) -> Result<()> {
        self.keys = distinct(names).into_iter().map(Value::from).collect();
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<()> {
        ui::end_progress();
        write!(
            self.out,
            "{}\n{{",
            if std::mem::take(&mut self.is_first) {
                '['
            } else {
                ','
            }
        )?;
        for (index, (key, cell)) in self.keys.iter().zip(cells).enumerate() {
            let value = match cell {
                Cell::Null => Value::Null,
                Cell::Integer(value) => Value::from(*value),
                Cell::Real(value) => Value::from(*value),
                Cell::Text(text) => Value::from(&**text),
            };
            write!(
                self.out,
                "{}{key}:{value}",
                if index > 0 { "," } else { "" }
            )?;
        }
        Ok(write!(self.out, "}}")?)
    }
}

impl Printer for AsJson {
    fn finish(mut self) -> Result<()> {
        writeln!(self.out, "{}]", if self.is_first { "[" } else { "\n" })?;
        Ok(self.out.flush()?)
    }
}

/// Runs the query to its end, for a format that must know each column's type before its first row.
fn collect(trace: &Trace, sql: &str) -> Result<QueryResult> {
    let mut collector = Collector {
        sql,
        result: QueryResult::default(),
    };
    ui::with_progress(trace, || sql::query(trace, sql, &mut collector))?;
    Ok(collector.result)
}

struct Collector<'a> {
    sql: &'a str,
    result: QueryResult,
}

impl sql::Sink for Collector<'_> {
    type Error = anyhow::Error;

    fn columns(&mut self, names: &[&str]) -> Result<()> {
        // A PRAGMA or an EXPLAIN declares no types.
        let types = sql::declared_types(self.sql).unwrap_or_default();
        self.result = QueryResult::new(distinct(names), types);
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<()> {
        self.result.push(cells)
    }
}
