//! SQL over a trace's tables, through SQLite. Nothing can be changed, attached or written.
//!
//! A query over one table streams it. A join would scan one side again for each row of the other, so there
//! the columns in use are first copied to temporary tables, on disk, which SQLite can index.

mod virtual_table;

use lanescope_trace::table::{Cell, TABLES, Table};
use lanescope_trace::{Trace, text};
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode};

use self::virtual_table::Usage;

#[derive(Debug, thiserror::Error)]
#[error("cannot run the query: {cause}\n  fix: {fix}")]
pub struct Error {
    cause: String,
    fix: String,
}

/// Takes a query's result.
pub trait Sink {
    type Error: From<Error>;

    fn columns(&mut self, names: &[&str]) -> Result<(), Self::Error>;
    fn row(&mut self, cells: &[Cell]) -> Result<(), Self::Error>;
}

pub fn query<S: Sink>(trace: &Trace, sql: &str, sink: &mut S) -> Result<(), S::Error> {
    let explain = |error| explain(error, sql);
    let connection = connect(trace, sql).map_err(explain)?;
    let mut statement = connection.prepare(sql).map_err(explain)?;
    let width = statement.column_count();
    if width == 0 {
        return Err(Error { cause: "it has no SELECT statement".into(), fix: EXAMPLE.into() }.into());
    }
    sink.columns(&statement.column_names().collect::<Vec<_>>())?;
    let mut rows = statement.query([]).map_err(explain)?;
    while let Some(row) = rows.next().map_err(explain)? {
        let cells: rusqlite::Result<Vec<_>> =
            (0..width).map(|index| row.get_ref(index).map(to_cell)).collect();
        sink.row(&cells.map_err(explain)?)?;
    }
    Ok(())
}

fn to_cell(value: ValueRef) -> Cell {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(value) => Cell::Integer(value),
        ValueRef::Real(value) => Cell::Real(value),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
            str::from_utf8(bytes).map_or_else(|_| text::from_bytes(bytes).into(), Cell::from)
        }
    }
}

/// A connection that is ready for `sql`.
fn connect(trace: &Trace, sql: &str) -> rusqlite::Result<Connection> {
    let mut connection = Connection::open_in_memory()?;
    connection.execute_batch("PRAGMA temp_store = FILE; PRAGMA temp.cache_size = -65536")?;
    let usage = Usage::default();
    virtual_table::register_all(&connection, trace, &usage)?;
    connection.authorizer(Some(allow_only_reads))?;

    let is_query = connection
        .prepare(sql)
        .map(|statement| statement.column_count() > 0 && statement.is_explain() == 0)?;
    if is_query && count_scans(&connection, sql)? > 1 {
        connection.authorizer(None::<fn(AuthContext) -> Authorization>)?;
        for (table, columns) in usage.take() {
            // Unused columns stay, empty, so that the statement means the same.
            let list = table.columns.iter().enumerate().map(|(index, column)| {
                format!("{}\"{}\"", if columns >> index & 1 == 1 { "" } else { "NULL AS " }, column.name)
            });
            let (name, list) = (table.name, list.collect::<Vec<_>>().join(", "));
            connection
                .execute_batch(&format!("CREATE TEMP TABLE {name} AS SELECT {list} FROM main.{name}"))?;
        }
        connection.authorizer(Some(allow_only_reads))?;
    }
    Ok(connection)
}

fn allow_only_reads(context: AuthContext) -> Authorization {
    match context.action {
        AuthAction::Select
        | AuthAction::Read { .. }
        | AuthAction::Function { .. }
        | AuthAction::Recursive => Authorization::Allow,
        _ => Authorization::Deny,
    }
}

fn count_scans(connection: &Connection, sql: &str) -> rusqlite::Result<usize> {
    let mut program = connection.prepare(&format!("EXPLAIN {sql}"))?;
    let opcodes = program.query_map([], |row| row.get::<_, String>("opcode"))?;
    Ok(opcodes.flatten().filter(|opcode| opcode == "VOpen").count())
}

const EXAMPLE: &str = "give one statement, such as: SELECT name, count(*) FROM spans GROUP BY name";

fn explain(error: rusqlite::Error, sql: &str) -> Error {
    let cause = match &error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    };
    let names = |table: &Table| table.columns.iter().map(|column| column.name).collect::<Vec<_>>().join(", ");
    let fix = if cause.starts_with("no such table") {
        format!("the tables are {}", TABLES.iter().map(|table| table.name).collect::<Vec<_>>().join(", "))
    } else if cause.starts_with("no such column") {
        let mentioned = TABLES.iter().filter(|table| sql.to_lowercase().contains(table.name));
        let lists: Vec<_> = mentioned.map(|table| format!("{} has {}", table.name, names(table))).collect();
        if lists.is_empty() { EXAMPLE.into() } else { lists.join("\n       ") }
    } else if error.sqlite_error_code() == Some(ErrorCode::DiskFull) {
        "sorts and joins spill to disk; point TMPDIR at one with room".into()
    } else if cause.contains("not authorized") || cause.contains("may not be modified") {
        "a trace can only be read, so use SELECT".into()
    } else {
        format!("the dialect is SQLite's; {EXAMPLE}")
    };
    Error { cause, fix }
}
