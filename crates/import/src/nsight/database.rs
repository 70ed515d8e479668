//! A SQLite file from elsewhere. Its columns differ between versions, so rows are read by name. Only plain
//! tables are read, since a view could run any query.

use std::cell::Cell;
use std::io;
use std::path::Path;

use lanescope_trace::text;
use rusqlite::limits::Limit;
use rusqlite::{Connection, OpenFlags};

use crate::json::MAX_VALUE_LEN;

pub struct Database {
    connection: Connection,
    is_damaged: Cell<bool>,
}

pub struct Row<'a> {
    columns: &'a [String],
    row: &'a rusqlite::Row<'a>,
}

impl Row<'_> {
    fn value(&self, column: &str) -> Option<rusqlite::types::ValueRef<'_>> {
        self.row.get_ref(self.columns.iter().position(|name| name == column)?).ok()
    }

    pub fn number<T: TryFrom<i64>>(&self, column: &str) -> Option<T> {
        self.value(column)?.as_i64().ok()?.try_into().ok()
    }

    pub fn text(&self, column: &str) -> Option<String> {
        self.value(column)?.as_bytes().ok().map(text::from_bytes)
    }
}

impl Database {
    pub fn open(path: &Path) -> Option<Self> {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
        connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_LEN as i32).ok()?;
        // The first lets a file be read that is shorter than its header says.
        connection.execute_batch("PRAGMA writable_schema = ON; PRAGMA trusted_schema = OFF").ok()?;
        Some(Self { connection, is_damaged: Cell::new(false) })
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.get()
    }

    fn unless_damaged<T>(&self, outcome: rusqlite::Result<T>) -> Option<T> {
        let is_damage = |error: &rusqlite::Error| *error != rusqlite::Error::QueryReturnedNoRows;
        outcome.inspect_err(|error| self.is_damaged.update(|was| was || is_damage(error))).ok()
    }

    pub fn has(&self, table: &str) -> bool {
        let query = "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND rootpage > 0 AND name = ?";
        self.unless_damaged(self.connection.query_row(query, [table], |_| Ok(()))).is_some()
    }

    /// A table that is absent has no rows.
    pub fn each_row(
        &self,
        table: &'static str,
        mut visit: impl FnMut(&Row) -> io::Result<()>,
    ) -> io::Result<()> {
        let prepare = || self.unless_damaged(self.connection.prepare(&format!("SELECT * FROM {table}")));
        let Some(mut statement) = self.has(table).then(prepare).flatten() else { return Ok(()) };
        let columns: Vec<_> = statement.column_names().map(String::from).collect();
        let mut rows = statement.raw_query();
        while let Some(Some(row)) = self.unless_damaged(rows.next()) {
            visit(&Row { columns: &columns, row })?;
        }
        Ok(())
    }

    /// The caller has checked that `StringIds` is a table.
    pub fn string(&self, id: i64) -> Option<String> {
        let mut statement =
            self.unless_damaged(self.connection.prepare_cached("SELECT value FROM StringIds WHERE id = ?"))?;
        let value =
            statement.query_row([id], |row| Ok(row.get_ref(0)?.as_bytes().ok().map(text::from_bytes)));
        self.unless_damaged(value)?
    }
}
