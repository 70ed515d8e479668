//! Reads a SQLite file that another tool wrote, and that may be damaged or hostile.
//!
//! Columns differ between versions, so rows are read by name. Only plain tables are read, since a
//! view could run any query. An error of SQLite's is never returned: it marks the database as
//! damaged, and the reader gets the rows that came before it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use lanescope_model::text;
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags, Statement};

use crate::json::MAX_VALUE_LEN;
use crate::number;

pub struct Database {
    connection: Connection,
    tables: BTreeSet<String>,
    is_damaged: Cell<bool>,
}

/// A row whose columns are read by name. One that is absent, or of the wrong type, gives `None`.
pub struct NamedRow<'a> {
    columns: &'a [String],
    row: &'a rusqlite::Row<'a>,
}

impl NamedRow<'_> {
    fn value(&self, column: &str) -> Option<ValueRef<'_>> {
        self.row
            .get_ref(self.columns.iter().position(|name| name == column)?)
            .ok()
    }

    pub fn number<T: TryFrom<i64>>(&self, column: &str) -> Option<T> {
        let integer = match self.value(column)? {
            ValueRef::Integer(integer) => integer,
            // pandas writes a column of integers that has gaps as floats.
            ValueRef::Real(real) if real.fract() == 0.0 => real as i64,
            ValueRef::Text(text) => number::parse(str::from_utf8(text).ok()?)?,
            _ => return None,
        };
        integer.try_into().ok()
    }

    pub fn text(&self, column: &str) -> Option<String> {
        self.value(column)?.as_bytes().ok().map(text::from_bytes)
    }
}

impl Database {
    pub fn open(path: &Path) -> Option<Self> {
        let connection =
            Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
        connection
            .set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_LEN as i32)
            .ok()?;
        // `writable_schema` lets a file be read that is shorter than its header says.
        connection
            .execute_batch("PRAGMA writable_schema = ON; PRAGMA trusted_schema = OFF")
            .ok()?;
        let database = Self {
            connection,
            tables: BTreeSet::new(),
            is_damaged: Cell::new(false),
        };
        Some(Self {
            tables: database.list_tables().ok()?,
            ..database
        })
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.get()
    }

    /// Returns the value, or notes the error as damage.
    fn unless_damaged<T>(&self, outcome: rusqlite::Result<T>) -> Option<T> {
        let is_damage = |error: &rusqlite::Error| *error != rusqlite::Error::QueryReturnedNoRows;
        outcome
            .inspect_err(|error| self.is_damaged.update(|was| was || is_damage(error)))
            .ok()
    }

    pub fn has(&self, table: &str) -> bool {
        self.tables.contains(table)
    }

    pub fn has_column(&self, table: &str, column: &str) -> bool {
        self.unless_damaged(self.columns(table))
            .is_some_and(|columns| columns.iter().any(|name| name == column))
    }

    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().map(String::as_str)
    }

    fn list_tables(&self) -> rusqlite::Result<BTreeSet<String>> {
        let mut names = self
            .connection
            .prepare("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0")?;
        Ok(names
            .query_map([], |row| row.get(0))?
            .map_while(|name| self.unless_damaged(name))
            .collect())
    }

    fn select(&self, table: &str, condition: &str) -> Option<(Statement<'_>, Vec<String>)> {
        let prepare = || {
            self.connection
                .prepare(&format!("SELECT * FROM {} {condition}", quoted(table)))
        };
        let statement = self.unless_damaged(self.has(table).then(prepare)?)?;
        Some((statement, self.unless_damaged(self.columns(table))?))
    }

    /// Asks the schema for a table's columns. A statement knows them too, but panics on a name that
    /// is not UTF-8.
    fn columns(&self, table: &str) -> rusqlite::Result<Vec<String>> {
        let mut columns = self
            .connection
            .prepare(&format!("PRAGMA table_xinfo({})", quoted(table)))?;
        columns
            .query_map([], |row| {
                Ok(text::from_bytes(row.get_ref("name")?.as_bytes()?))
            })?
            .collect()
    }

    /// Visits each row of a table. A table that is absent has no rows.
    pub fn each_row(
        &self,
        table: &str,
        mut visit: impl FnMut(&NamedRow) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some((mut statement, columns)) = self.select(table, "") else {
            return Ok(());
        };
        let mut rows = statement.raw_query();
        while let Some(Some(row)) = self.unless_damaged(rows.next()) {
            visit(&NamedRow {
                columns: &columns,
                row,
            })?;
        }
        Ok(())
    }

    /// Counts those rows of a table that can be read.
    pub fn count(&self, table: &str) -> u64 {
        let Some((mut statement, _)) = self.select(table, "") else {
            return 0;
        };
        let mut rows = statement.raw_query();
        std::iter::from_fn(|| self.unless_damaged(rows.next())?.map(drop)).count() as u64
    }

    pub fn lookup(&self, table: &str) -> Lookup<'_> {
        const BY_ID: &str = "WHERE id = ?";
        let name = quoted(table);
        let index = quoted(&format!("{table} by id"));
        let plan = format!("EXPLAIN QUERY PLAN SELECT * FROM {name} WHERE id = 0");
        let scans = || {
            self.connection
                .query_row(&plan, [], |row| row.get("detail"))
                .is_ok_and(|step: String| step.starts_with("SCAN"))
        };
        // A table that has lost its key would be scanned once for each event. The copy hides it.
        if self.has(table) && scans() {
            let copy = format!(
                "CREATE TEMP TABLE {name} AS SELECT * FROM main.{name}; CREATE INDEX temp.{index} ON {name} (id)"
            );
            self.unless_damaged(self.connection.execute_batch(&copy));
        }
        Lookup {
            database: self,
            query: RefCell::new(self.select(table, BY_ID)),
        }
    }
}

/// Finds a table's rows by their `id`.
pub struct Lookup<'a> {
    database: &'a Database,
    query: RefCell<Option<(Statement<'a>, Vec<String>)>>,
}

impl Lookup<'_> {
    /// Returns what `read` makes of the row with this id. `read` must not use this look-up itself.
    pub fn find<T>(&self, id: Option<i64>, read: impl FnOnce(&NamedRow) -> Option<T>) -> Option<T> {
        let mut query = self.query.borrow_mut();
        let (statement, columns) = query.as_mut()?;
        self.database.unless_damaged(
            statement.query_row([id?], |row| Ok(read(&NamedRow { columns, row }))),
        )?
    }

    pub fn text(&self, id: Option<i64>, column: &str) -> Option<String> {
        self.find(id, |row| row.text(column))
    }
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Whether a file is shorter than its header says.
pub fn is_cut(mut content: impl Read) -> bool {
    let mut header = [0; 32];
    let rest = content
        .read_exact(&mut header)
        .and_then(|()| io::copy(&mut content, &mut io::sink()));
    let page_len = match u16::from_be_bytes([header[16], header[17]]) {
        1 => 1 << 16,
        len => u64::from(len),
    };
    let pages = u32::from_be_bytes([header[28], header[29], header[30], header[31]]);
    !rest.is_ok_and(|rest| header.len() as u64 + rest >= page_len * u64::from(pages))
}
