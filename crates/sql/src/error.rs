//! Why a query failed, and what to do about it.

use std::io;

use lanescope_model::table::{TABLES, Table};
use rusqlite::ErrorCode;

pub(crate) const EXAMPLE: &str =
    "give one statement, such as: SELECT name, count(*) FROM spans GROUP BY name";
const FIND_ROOM: &str = "sorts and joins spill to disk; point TMPDIR at one with room";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run the query: {cause}\n  fix: {fix}")]
    Query { cause: String, fix: String },
    #[error(
        "cannot run the query: it ran past the time limit, or another took its place\n  \
         fix: raise --sql-timeout, or run it with `lanescope query`"
    )]
    Halted,
    #[error("cannot run the query: {0}\n  fix: {FIND_ROOM}")]
    Spill(io::Error),
    #[error(transparent)]
    Store(#[from] lanescope_store::Error),
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Spill(cause)
    }
}

impl Error {
    pub(crate) fn of_sqlite(error: &rusqlite::Error, sql: &str) -> Self {
        let cause = match error {
            rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
            other => other.to_string(),
        };
        let fix = if cause.starts_with("no such table") {
            list_tables()
        } else if cause.starts_with("no such column") {
            let sql = sql.to_lowercase();
            let mentioned = TABLES.iter().filter(|table| sql.contains(table.name));
            let lists: Vec<_> = mentioned.map(list_columns).collect();
            if lists.is_empty() {
                EXAMPLE.into()
            } else {
                lists.join("\n       ")
            }
        } else if cause.contains("integer overflow") {
            "use total() in place of sum(), or subtract the trace's start from the times first"
                .into()
        } else if error.sqlite_error_code() == Some(ErrorCode::SystemIoFailure) {
            format!("{FIND_ROOM}, or raise ulimit -f")
        } else if error.sqlite_error_code() == Some(ErrorCode::DiskFull) {
            FIND_ROOM.into()
        } else if cause.contains("not authorized") || cause.contains("may not be modified") {
            "a trace can only be read, so use SELECT".into()
        } else {
            format!("the dialect is SQLite's; {EXAMPLE}")
        };
        Self::Query { cause, fix }
    }
}

pub(crate) fn list_tables() -> String {
    let names: Vec<_> = TABLES.iter().map(|table| table.name).collect();
    format!("the tables are {}", names.join(", "))
}

pub(crate) fn list_columns(table: &Table) -> String {
    let names: Vec<_> = table.columns.iter().map(|column| column.name).collect();
    format!("{} has {}", table.name, names.join(", "))
}
