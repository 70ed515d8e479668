//! `lanescope query`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::error::ErrorKind;
use lanescope_export::csv;
use lanescope_export::query_result::QueryResult;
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
    /// JSON is a list of objects
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
    Parquet,
}

fn help() -> String {
    let tables = TABLES.iter().map(|table| {
        format!(
            "  {}: {}\n",
            table.name,
            table
                .columns
                .iter()
                .map(|column| column.name)
                .collect::<Vec<_>>()
                .join(", ")
        )
    });
    let example = "lanescope query run 'SELECT name, sum(self_ns) FROM spans GROUP BY 1 ORDER BY 2 DESC LIMIT 5'";
    format!(
        "Tables:\n{}\nExample: {example}",
        tables.collect::<String>()
    )
}

/// SQLite ends a `--` comment only at a line feed, so in a file with CR line ends, a comment would swallow the
/// rest of the statement. A CR within quotes is part of a value, and stays.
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

pub fn run(mut arguments: Arguments) -> Result<()> {
    arguments.sql = with_line_feeds(&arguments.sql);
    if matches!(arguments.format, Format::Parquet) && io::stdout().is_terminal() {
        let message = "Parquet is not text\n  fix: send it to a file, as in: > result.parquet\n";
        clap::Error::raw(ErrorKind::ValueValidation, message).exit();
    }
    let trace = input::open(&arguments.trace)?;
    let out = BufWriter::new(io::stdout());
    match arguments.format {
        Format::Table => print(
            &trace,
            &arguments.sql,
            AsTable {
                out,
                table: Table::default(),
            },
        ),
        Format::Csv => print(&trace, &arguments.sql, AsCsv(csv::Rows::new(out))),
        Format::Json => print(
            &trace,
            &arguments.sql,
            AsJson {
                out,
                keys: Vec::new(),
                is_first: true,
            },
        ),
        Format::Parquet => print(
            &trace,
            &arguments.sql,
            AsParquet {
                out,
                sql: &arguments.sql,
                result: QueryResult::default(),
            },
        ),
    }?;
    input::mention_losses(&trace, &arguments.trace);
    Ok(())
}

type Out = BufWriter<io::Stdout>;

trait Printer: sql::Sink<Error = anyhow::Error> {
    fn finish(self) -> Result<()>;
}

fn print(trace: &Trace, sql: &str, mut printer: impl Printer) -> Result<()> {
    ui::with_progress(trace, || sql::query(trace, sql, &mut printer))?;
    printer.finish()
}

/// A name that repeats, as in a join, gets a number, since readers keep only one of two equal keys.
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
        if self.table.len() == ROWS_PER_PAGE {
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

struct AsParquet<'a> {
    out: Out,
    sql: &'a str,
    result: QueryResult,
}

impl sql::Sink for AsParquet<'_> {
    type Error = anyhow::Error;

    fn columns(&mut self, names: &[&str]) -> Result<()> {
        self.result = QueryResult::new(self.sql, distinct(names));
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<()> {
        self.result.push(cells)
    }
}

impl Printer for AsParquet<'_> {
    fn finish(self) -> Result<()> {
        self.result.write_parquet(self.out)
    }
}
