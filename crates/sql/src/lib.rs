//! SQL over a trace's tables, through SQLite. Nothing can be changed, attached or written.
//!
//! Each table is a virtual table that hands filters, limits and used columns to the store, and
//! gives just the results that a plain SQLite table would. A request takes this path:
//!
//! - `rollup` rewrites simple aggregates, so that each block is summed up before SQLite sees it.
//! - `plan` decides what the table takes over from SQLite, and `estimate` what that costs.
//! - `access` carries the plan out, as a `scan` the first time and through `lookup` after that.
//! - `sort` groups rows for `GROUP BY`, and for look-ups that the store's order does not serve.

mod access;
mod chunk;
mod condition;
mod error;
mod estimate;
mod lookup;
mod plan;
mod rollup;
mod scan;
mod selection;
mod session;
mod sort;
#[cfg(test)]
mod tests;
mod virtual_table;
mod zones;

use std::rc::Rc;
use std::sync::Arc;

use lanescope_model::table::{Cell, TABLES, Table, Type};
use lanescope_model::text;
use lanescope_store::Trace;
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use rusqlite::functions::FunctionFlags;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;

pub use self::error::{Error, Result};
pub use self::selection::{RowFilter, Selection};
use self::session::Session;

/// The memory allowed for each sort, and for each cache of decoded blocks.
const MEMORY_BYTES: usize = 32 << 20;
/// How many steps SQLite's machine takes between two calls of a [`Halt`].
const STEPS_PER_CHECK: i32 = 100;
const MAX_SERVED_VALUE_BYTES: i32 = 1 << 20;
const MAX_SERVED_HEAP_BYTES: i32 = 256 << 20;

/// Takes a query's result.
pub trait Sink {
    type Error: From<Error>;

    fn columns(&mut self, names: &[&str]) -> Result<(), Self::Error>;
    fn row(&mut self, cells: &[Cell]) -> Result<(), Self::Error>;
}

/// Says whether a query is to stop.
pub type Halt = Arc<dyn Fn() -> bool + Send + Sync + std::panic::RefUnwindSafe>;

pub fn query<S: Sink>(trace: &Trace, sql: &str, sink: &mut S) -> Result<(), S::Error> {
    run(trace, sql, None, MEMORY_BYTES, sink)
}

/// Runs a query for a server, until `halt` says to stop. From then on, all of SQLite in this
/// process has a limit on its memory.
pub fn query_until<S: Sink>(
    trace: &Trace,
    sql: &str,
    halt: Halt,
    sink: &mut S,
) -> Result<(), S::Error> {
    run(trace, sql, Some(halt), MEMORY_BYTES, sink)
}

fn run<S: Sink>(
    trace: &Trace,
    sql: &str,
    halt: Option<Halt>,
    memory_bytes: usize,
    sink: &mut S,
) -> Result<(), S::Error> {
    let session = Session::new(trace, sql, halt, memory_bytes);
    let explain = |error| {
        let known = session.failure.take().or_else(|| session.check().err());
        known.unwrap_or_else(|| Error::of_sqlite(&error, sql))
    };
    let connection = connect(&session).map_err(explain)?;
    // A table learns that it is part of a join only after it has offered its first plan. So the
    // statement is planned twice, and the second time the table knows from the start.
    let as_written = connection.prepare(sql).map_err(explain)?;
    let to_run = session.rollup.as_ref().map_or(sql, |rollup| &rollup.sql);
    let mut statement = connection.prepare(to_run).map_err(explain)?;
    let width = statement.column_count();
    if width == 0 {
        return Err(S::Error::from(Error::Query {
            cause: "it has no SELECT statement".into(),
            fix: error::EXAMPLE.into(),
        }));
    }
    sink.columns(&as_written.column_names().collect::<Vec<_>>())?;
    let mut rows = statement.query([]).map_err(explain)?;
    while let Some(row) = rows.next().map_err(explain)? {
        let mut cells = Vec::with_capacity(width);
        for index in 0..width {
            cells.push(to_cell(row.get_ref(index).map_err(explain)?));
        }
        sink.row(&cells)?;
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

fn type_name(kind: Type) -> &'static str {
    match kind {
        Type::Integer => "INTEGER",
        Type::Real => "REAL",
        Type::Text => "TEXT",
    }
}

fn schema(table: &Table, partials: usize) -> String {
    let own = (table.columns.iter())
        .map(|column| format!("\"{}\" {}", column.name, type_name(column.kind)));
    let hidden = (0..partials).map(|number| format!("{} HIDDEN", rollup::column_name(number)));
    let columns: Vec<_> = own.chain(hidden).collect();
    format!("CREATE TABLE {} ({})", table.name, columns.join(", "))
}

/// The types that SQLite knows for a result before it has a row: those of tables' columns and of
/// casts. Any other column is taken for an integer. The statement is never run.
pub fn declared_types(sql: &str) -> rusqlite::Result<Vec<Type>> {
    let connection = Connection::open_in_memory()?;
    add_math(&connection)?;
    for table in TABLES {
        connection.execute_batch(&schema(table, 0))?;
    }
    connection.execute(&format!("CREATE VIEW result AS {sql}"), [])?;
    let type_of = |name: String| {
        let mut kinds = [Type::Real, Type::Text].into_iter();
        let kind = kinds.find(|kind| type_name(*kind).eq_ignore_ascii_case(&name));
        kind.unwrap_or(Type::Integer)
    };
    connection
        .prepare("PRAGMA table_info(result)")?
        .query_map([], |row| row.get("type").map(type_of))?
        .collect()
}

fn connect(session: &Rc<Session>) -> rusqlite::Result<Connection> {
    let mut connection = Connection::open_in_memory()?;
    connection.execute_batch("PRAGMA temp_store = FILE")?;
    // Otherwise a misspelt "column" would quietly be a string.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    if let Some(halt) = session.halt.clone() {
        connection.progress_handler(STEPS_PER_CHECK, Some(move || halt()))?;
        connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_SERVED_VALUE_BYTES)?;
        connection.pragma_update(None, "hard_heap_limit", MAX_SERVED_HEAP_BYTES)?;
    }
    add_math(&connection)?;
    virtual_table::register_all(&connection, session)?;
    connection.authorizer(Some(allow_only_reads))?;
    Ok(connection)
}

fn allow_only_reads(context: AuthContext) -> Authorization {
    match context.action {
        AuthAction::Select
        | AuthAction::Read { .. }
        | AuthAction::Function { .. }
        | AuthAction::Recursive
        | AuthAction::Pragma {
            pragma_name: "table_info",
            ..
        } => Authorization::Allow,
        _ => Authorization::Deny,
    }
}

/// Adds the mathematical functions that the bundled SQLite is built without.
fn add_math(connection: &Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    let add = |name: &str, function: fn(f64) -> f64| {
        connection.create_scalar_function(name, 1, flags, move |call| {
            Ok(call.get::<Option<f64>>(0)?.map(function))
        })
    };
    add("sqrt", f64::sqrt)?;
    add("floor", f64::floor)?;
    add("ceil", f64::ceil)?;
    add("exp", f64::exp)?;
    add("ln", f64::ln)?;
    add("log2", f64::log2)?;
    add("log10", f64::log10)?;
    connection.create_scalar_function("power", 2, flags, |call| {
        let operands = call.get::<Option<f64>>(0)?.zip(call.get(1)?);
        Ok(operands.map(|(base, exponent)| base.powf(exponent)))
    })
}
