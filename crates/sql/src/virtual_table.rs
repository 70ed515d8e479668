//! Shows each table of a trace to SQLite, a batch at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lanescope_model::table::{Cell, TABLES, Table};
use lanescope_store::{Batches, Trace};
use rusqlite::types::Null;
use rusqlite::vtab::{Context, Filters, IndexInfo, Module, VTab, VTabConnection, VTabCursor};
use rusqlite::{Connection, Error, Result, ffi};

/// What the statements so far have asked of a table.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// A bit for each.
    pub columns: u64,
    /// One of its columns is bounded by another row's, as in "the ops within each marker".
    pub has_range_join: bool,
}

#[derive(Clone, Default)]
pub struct Usage(Arc<Mutex<BTreeMap<&'static str, Needs>>>);

impl Usage {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<&'static str, Needs>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Vec<(&'static Table, Needs)> {
        let used = std::mem::take(&mut *self.lock());
        used.into_iter()
            .filter_map(|(name, needs)| Some((Table::named(name)?, needs)))
            .collect()
    }
}

#[derive(Clone)]
struct Binding {
    trace: Trace,
    table: &'static Table,
    usage: Usage,
    halt: Option<super::Halt>,
}

pub fn register_all(
    connection: &Connection,
    trace: &Trace,
    usage: &Usage,
    halt: Option<super::Halt>,
) -> Result<()> {
    const MODULE: Module<TraceTable> = Module::eponymous_only_module();
    TABLES.iter().try_for_each(|table| {
        connection.create_module(
            table.name,
            &MODULE,
            Some(Binding {
                trace: trace.clone(),
                table,
                usage: usage.clone(),
                halt: halt.clone(),
            }),
        )
    })
}

#[repr(C)]
struct TraceTable {
    base: ffi::sqlite3_vtab,
    binding: Binding,
}

// SAFETY: the pointers in `base` are SQLite's, which uses them from one thread at a time.
unsafe impl Send for TraceTable {}

// SAFETY: the struct is `repr(C)`, and starts with SQLite's own.
unsafe impl VTab for TraceTable {
    type Aux = Binding;
    type Cursor<'a> = Cursor;

    fn connect(
        _: &mut VTabConnection,
        binding: Option<&Binding>,
        _: &str,
        _: &str,
        _: &str,
        _: &[&str],
    ) -> Result<(Cow<'static, CStr>, Self)> {
        let binding = binding.ok_or(Error::InvalidQuery)?.clone();
        let schema = CString::new(super::schema(binding.table))?;
        Ok((
            schema.into(),
            Self {
                base: ffi::sqlite3_vtab::default(),
                binding,
            },
        ))
    }

    fn best_index(&self, plan: &mut IndexInfo) -> Result<bool> {
        use rusqlite::vtab::IndexConstraintOp as Op;
        let ranges = [
            Op::SQLITE_INDEX_CONSTRAINT_GT,
            Op::SQLITE_INDEX_CONSTRAINT_GE,
            Op::SQLITE_INDEX_CONSTRAINT_LT,
            Op::SQLITE_INDEX_CONSTRAINT_LE,
        ];
        let mut usage = self.binding.usage.lock();
        let needs = usage.entry(self.binding.table.name).or_default();
        needs.columns |= plan.col_used();
        // A bound that comes from another row has no value yet.
        let is_literal = |index| matches!(plan.rhs_value(index), Ok(Some(_)));
        needs.has_range_join |= (plan.constraints().enumerate())
            .any(|(index, bound)| ranges.contains(&bound.operator()) && !is_literal(index));
        // Dear enough that SQLite makes this the outer loop wherever it can.
        plan.set_estimated_cost(1e12);
        Ok(true)
    }

    fn open(&self) -> Result<Cursor> {
        Ok(Cursor {
            base: ffi::sqlite3_vtab_cursor::default(),
            binding: self.binding.clone(),
            batches: None,
            row: 0,
            rows: 0,
            id: 0,
        })
    }
}

#[repr(C)]
struct Cursor {
    base: ffi::sqlite3_vtab_cursor,
    binding: Binding,
    /// `None` at the end.
    batches: Option<Batches>,
    row: usize,
    rows: usize,
    id: i64,
}

impl Cursor {
    fn skip_spent_batches(&mut self) -> Result<()> {
        let table = self.binding.table;
        while self.row >= self.rows
            && let Some(batches) = &mut self.batches
        {
            // SQLite takes no step while a table with few rows is searched for the next.
            if self.binding.halt.as_ref().is_some_and(|halt| halt()) {
                return Err(Error::InvalidQuery);
            }
            let batch = batches
                .advance()
                .map_err(|error| Error::ModuleError(error.to_string()))?;
            (self.row, self.rows) = (0, batch.as_deref().map_or(0, table.rows));
            if batch.is_none() || self.rows == 0 && !table.needs_scan() {
                self.batches = None;
            }
        }
        Ok(())
    }
}

// SAFETY: the struct is `repr(C)`, and starts with SQLite's own.
unsafe impl VTabCursor for Cursor {
    fn filter(&mut self, _: c_int, _: Option<&CStr>, _: &Filters) -> Result<()> {
        (self.batches, self.row, self.rows, self.id) =
            (Some(self.binding.trace.batches()), 0, 0, 1);
        self.skip_spent_batches()
    }

    fn next(&mut self) -> Result<()> {
        self.row += 1;
        self.id += 1;
        if self.row == self.rows && !self.binding.table.needs_scan() {
            self.batches = None;
        }
        self.skip_spent_batches()
    }

    fn eof(&self) -> bool {
        self.batches.is_none()
    }

    fn column(&self, context: &mut Context, index: c_int) -> Result<()> {
        let batch = self.batches.as_ref().ok_or(Error::InvalidQuery)?.current();
        match (self.binding.table.columns[index as usize].cell)(batch, self.row) {
            Cell::Null => context.set_result(Null),
            Cell::Integer(value) => context.set_result(value),
            Cell::Real(value) => context.set_result(value),
            Cell::Text(value) => context.set_result(&*value),
        }
    }

    fn rowid(&self) -> Result<i64> {
        Ok(self.id)
    }
}
