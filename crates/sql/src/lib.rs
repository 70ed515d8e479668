//! SQL over a trace's tables, through SQLite. Nothing can be changed, attached or written.
//!
//! A query over one table streams it. A join would scan one side again for each row of the other, so there
//! the columns in use are first copied to temporary tables, on disk, which SQLite can index.

mod virtual_table;

use std::sync::Arc;

use lanescope_model::table::{Cell, TABLES, Table, Type};
use lanescope_model::text;
use lanescope_store::Trace;
use rusqlite::config::DbConfig;
use rusqlite::functions::FunctionFlags;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode};

use self::virtual_table::{Needs, Usage};

/// Of SQLite's machine, between two looks at the clock.
const STEPS_PER_LOOK: i32 = 100;
const MAX_LIMITED_VALUE_BYTES: i32 = 1 << 20;
const MAX_LIMITED_HEAP_BYTES: i32 = 256 << 20;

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
    run(trace, sql, None, sink)
}

/// Says whether a query is to stop.
pub type Halt = Arc<dyn Fn() -> bool + Send + Sync + std::panic::RefUnwindSafe>;

/// For a server. From then on, all of SQLite in this process has a limit on its memory too.
pub fn query_until<S: Sink>(
    trace: &Trace,
    sql: &str,
    halt: Halt,
    sink: &mut S,
) -> Result<(), S::Error> {
    run(trace, sql, Some(halt), sink)
}

fn run<S: Sink>(
    trace: &Trace,
    sql: &str,
    halt: Option<Halt>,
    sink: &mut S,
) -> Result<(), S::Error> {
    let explain = |error| match halt.as_ref().is_some_and(|halt| halt()) {
        true => Error {
            cause: "it ran past the time limit, or another took its place".into(),
            fix: "raise --sql-timeout, or run it with `lanescope query`".into(),
        },
        false => explain(error, sql),
    };
    let connection = connect(trace, sql, halt.clone()).map_err(explain)?;
    let mut statement = connection.prepare(sql).map_err(explain)?;
    let width = statement.column_count();
    if width == 0 {
        return Err(Error {
            cause: "it has no SELECT statement".into(),
            fix: EXAMPLE.into(),
        }
        .into());
    }
    sink.columns(&statement.column_names().collect::<Vec<_>>())?;
    let mut rows = statement.query([]).map_err(explain)?;
    while let Some(row) = rows.next().map_err(explain)? {
        let cells: rusqlite::Result<Vec<_>> = (0..width)
            .map(|index| row.get_ref(index).map(to_cell))
            .collect();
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

const TYPE_NAMES: [(Type, &str); 3] = [
    (Type::Integer, "INTEGER"),
    (Type::Real, "REAL"),
    (Type::Text, "TEXT"),
];

fn schema(table: &Table) -> String {
    let name_of = |kind| {
        TYPE_NAMES
            .iter()
            .find(|it| it.0 == kind)
            .map_or("", |it| it.1)
    };
    let columns = table
        .columns
        .iter()
        .map(|column| format!("\"{}\" {}", column.name, name_of(column.kind)));
    format!(
        "CREATE TABLE {} ({})",
        table.name,
        columns.collect::<Vec<_>>().join(", ")
    )
}

/// What SQLite knows of a result without a row: the types of tables' columns and of casts. Any other is an integer.
/// The statement is only made a view over empty tables, and never runs.
pub fn declared_types(sql: &str) -> rusqlite::Result<Vec<Type>> {
    let connection = Connection::open_in_memory()?;
    add_math(&connection)?;
    TABLES
        .iter()
        .try_for_each(|table| connection.execute_batch(&schema(table)))?;
    connection.execute(&format!("CREATE VIEW result AS {sql}"), [])?;
    let type_of = |name: String| {
        TYPE_NAMES
            .iter()
            .find(|it| it.1.eq_ignore_ascii_case(&name))
            .map_or(Type::Integer, |it| it.0)
    };
    connection
        .prepare("PRAGMA table_info(result)")?
        .query_map([], |row| row.get("type").map(type_of))?
        .collect()
}

/// A connection that is ready for `sql`.
fn connect(trace: &Trace, sql: &str, halt: Option<Halt>) -> rusqlite::Result<Connection> {
    let mut connection = Connection::open_in_memory()?;
    connection.execute_batch("PRAGMA temp_store = FILE; PRAGMA temp.cache_size = -65536")?;
    // Or a misspelt "column" would quietly be a string.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    if let Some(halt) = halt.clone() {
        connection.progress_handler(STEPS_PER_LOOK, Some(move || halt()))?;
        connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_LIMITED_VALUE_BYTES)?;
        connection.pragma_update(None, "hard_heap_limit", MAX_LIMITED_HEAP_BYTES)?;
    }
    add_math(&connection)?;
    let usage = Usage::default();
    virtual_table::register_all(&connection, trace, &usage, halt)?;
    connection.authorizer(Some(allow_only_reads))?;

    let is_query = connection
        .prepare(sql)
        .map(|statement| statement.column_count() > 0 && statement.is_explain() == 0)?;
    if is_query && scans_repeatedly(&connection, sql)? {
        connection.authorizer(None::<fn(AuthContext) -> Authorization>)?;
        copy_tables(&connection, &usage.take())?;
        connection.authorizer(Some(allow_only_reads))?;
    }
    Ok(connection)
}

fn copy_tables(connection: &Connection, tables: &[(&Table, Needs)]) -> rusqlite::Result<()> {
    // SQLite makes an index for an equality by itself, and takes it to be selective. Next to a range that
    // guess picks a quadratic plan, so there it gets only the indexes on times and correlations.
    let has_range_join = tables.iter().any(|(_, needs)| needs.has_range_join);
    for (Table { name, columns, .. }, needs) in tables {
        let used: Vec<_> = (0..)
            .zip(*columns)
            .filter(|(bit, _)| needs.columns >> bit & 1 == 1)
            .map(|(_, column)| column.name)
            .collect();
        // Unused columns stay, empty, so that the statement means the same.
        let list = columns.iter().map(|column| {
            format!(
                "{}\"{}\"",
                if used.contains(&column.name) {
                    ""
                } else {
                    "NULL AS "
                },
                column.name
            )
        });
        let list = list.collect::<Vec<_>>().join(", ");
        connection.execute_batch(&format!(
            "CREATE TEMP TABLE {name} AS SELECT {list} FROM main.{name}"
        ))?;

        let is_key =
            |column: &&str| ["start_ns", "launch_ns", "time_ns", "correlation"].contains(column);
        let mut keys: Vec<_> = used
            .iter()
            .copied()
            .filter(is_key)
            .map(|column| format!("\"{column}\""))
            .collect();
        keys.extend(
            (used.contains(&"tid") && used.contains(&"start_ns")).then(|| "tid, start_ns".into()),
        );
        for (number, key) in keys.iter().enumerate() {
            connection.execute_batch(&format!(
                "CREATE INDEX temp.{name}_{number} ON {name} ({key})"
            ))?;
        }
    }
    connection.execute_batch(&format!(
        "ANALYZE temp; PRAGMA automatic_index = {}",
        !has_range_join
    ))
}

fn allow_only_reads(context: AuthContext) -> Authorization {
    match context.action {
        AuthAction::Select
        | AuthAction::Read { .. }
        | AuthAction::Function { .. }
        | AuthAction::Recursive => Authorization::Allow,
        AuthAction::Pragma {
            pragma_name: "table_info",
            ..
        } => Authorization::Allow,
        _ => Authorization::Deny,
    }
}

fn scans_repeatedly(connection: &Connection, sql: &str) -> rusqlite::Result<bool> {
    let explain = |how: &str, column: &str| -> rusqlite::Result<Vec<String>> {
        connection
            .prepare(&format!("{how} {sql}"))?
            .query_map([], |row| row.get(column))?
            .collect()
    };
    let scans = explain("EXPLAIN", "opcode")?
        .iter()
        .filter(|opcode| *opcode == "VOpen")
        .count();
    let loops = |step: &String| step.starts_with("CORRELATED") || step.starts_with("RECURSIVE");
    Ok(scans > 1 || explain("EXPLAIN QUERY PLAN", "detail")?.iter().any(loops))
}

/// The bundled SQLite is built without these.
fn add_math(connection: &Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    let names = ["sqrt", "floor", "ceil", "exp", "ln", "log2", "log10"];
    for (name, function) in names.into_iter().zip([
        f64::sqrt,
        f64::floor,
        f64::ceil,
        f64::exp,
        f64::ln,
        f64::log2,
        f64::log10,
    ]) {
        connection.create_scalar_function(name, 1, flags, move |call| {
            Ok(call.get::<Option<f64>>(0)?.map(function))
        })?;
    }
    connection.create_scalar_function("power", 2, flags, |call| {
        Ok(call
            .get::<Option<f64>>(0)?
            .zip(call.get(1)?)
            .map(|(base, exponent)| base.powf(exponent)))
    })
}

const EXAMPLE: &str = "give one statement, such as: SELECT name, count(*) FROM spans GROUP BY name";

fn explain(error: rusqlite::Error, sql: &str) -> Error {
    let cause = match &error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    };
    let names = |table: &Table| {
        table
            .columns
            .iter()
            .map(|column| column.name)
            .collect::<Vec<_>>()
            .join(", ")
    };
    let fix = if cause.starts_with("no such table") {
        format!(
            "the tables are {}",
            TABLES
                .iter()
                .map(|table| table.name)
                .collect::<Vec<_>>()
                .join(", ")
        )
    } else if cause.starts_with("no such column") {
        let mentioned = TABLES
            .iter()
            .filter(|table| sql.to_lowercase().contains(table.name));
        let lists: Vec<_> = mentioned
            .map(|table| format!("{} has {}", table.name, names(table)))
            .collect();
        if lists.is_empty() {
            EXAMPLE.into()
        } else {
            lists.join("\n       ")
        }
    } else if cause.contains("integer overflow") {
        "use total() in place of sum(), or subtract the trace's start from the times first".into()
    } else if error.sqlite_error_code() == Some(ErrorCode::DiskFull) {
        "sorts and joins spill to disk; point TMPDIR at one with room".into()
    } else if cause.contains("not authorized") || cause.contains("may not be modified") {
        "a trace can only be read, so use SELECT".into()
    } else {
        format!("the dialect is SQLite's; {EXAMPLE}")
    };
    Error { cause, fix }
}
