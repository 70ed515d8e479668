//! Shows each table of a trace to SQLite, as a virtual table.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_int};
use std::rc::Rc;

use lanescope_model::table::{TABLES, Table, Type};
use lanescope_model::values::{Data, Values};
use rusqlite::types::Null;
use rusqlite::vtab::{Context, Filters, IndexInfo, Module, VTab, VTabConnection, VTabCursor};
use rusqlite::{Connection, ffi};
use rustc_hash::FxHashSet;

use crate::access::{Access, Rows};
use crate::chunk::Chunk;
use crate::condition::Condition;
use crate::estimate::{Estimate, Size};
use crate::lookup::Stretch;
use crate::plan::{Mention, Plan, awaits_other_table};
use crate::scan::Scan;
use crate::session::Session;
use crate::{Result, schema};

/// What a table's module is registered with.
struct Binding {
    session: Rc<Session>,
    table: &'static Table,
}

// SAFETY: rusqlite asks for this because a connection may move to another thread. Ours is made,
// used and dropped within one call, so nothing in it ever leaves that call's thread.
unsafe impl Send for Binding {}
// SAFETY: only the connection holds a binding, and the connection stays on one thread.
unsafe impl Sync for Binding {}
// A panic ends the query, so nobody sees the state that it leaves.
impl std::panic::RefUnwindSafe for Binding {}

/// The connection must stay on this thread.
pub fn register_all(connection: &Connection, session: &Rc<Session>) -> rusqlite::Result<()> {
    const MODULE: Module<TraceTable> = Module::eponymous_only_module();
    TABLES.iter().try_for_each(|table| {
        let session = session.clone();
        connection.create_module(table.name, &MODULE, Some(Binding { session, table }))
    })
}

#[repr(C)]
struct TraceTable {
    base: ffi::sqlite3_vtab,
    session: Rc<Session>,
    table: &'static Table,
    /// Every plan that SQLite has been offered. It names the one that it chose by its position.
    offers: RefCell<Vec<Offer>>,
    /// The mentions of this table that have been seen to be part of a join.
    joined: RefCell<FxHashSet<Mention>>,
    sizes: RefCell<Vec<(Vec<Condition>, Size)>>,
}

struct Offer {
    plan: Rc<Plan>,
    /// It outlives the cursors, since SQLite may open a new one for each run of a subquery.
    access: Option<Access>,
}

// SAFETY: only the connection holds a table, and the connection stays on one thread.
unsafe impl Send for TraceTable {}

impl TraceTable {
    fn size_of(&self, conditions: &[Condition]) -> Result<Size> {
        let mut sizes = self.sizes.borrow_mut();
        if let Some((_, size)) = sizes.iter().find(|(known, _)| known == conditions) {
            return Ok(*size);
        }
        let scan = Scan::new(
            &self.session.trace,
            self.table,
            Vec::new(),
            conditions.into(),
        );
        let size = Size::of(&scan)?;
        sizes.push((scan.conditions, size));
        Ok(size)
    }
}

// SAFETY: the struct is `repr(C)`, and starts with SQLite's own.
unsafe impl VTab for TraceTable {
    type Aux = Binding;
    type Cursor<'a> = Cursor<'a>;

    fn connect(
        _: &mut VTabConnection,
        binding: Option<&Binding>,
        _: &str,
        _: &str,
        _: &str,
        _: &[&str],
    ) -> rusqlite::Result<(Cow<'static, CStr>, Self)> {
        let Binding { session, table } = binding.ok_or(rusqlite::Error::InvalidQuery)?;
        let virtual_table = Self {
            base: ffi::sqlite3_vtab::default(),
            session: session.clone(),
            table,
            offers: RefCell::default(),
            joined: RefCell::default(),
            sizes: RefCell::default(),
        };
        let schema = schema(table, session.partials_of(table).len());
        Ok((CString::new(schema)?.into(), virtual_table))
    }

    fn best_index(&self, info: &mut IndexInfo) -> rusqlite::Result<bool> {
        let mut joined = self.joined.borrow_mut();
        if awaits_other_table(info) {
            joined.insert(Mention::of(info));
        }
        let is_joined = joined.contains(&Mention::of(info));
        let plan = Plan::new(self.table, info, is_joined)?;
        let size = self.size_of(&plan.conditions);
        let size = size.map_err(|error| self.session.fail(error))?;
        let estimate = Estimate::new(&plan, size, self.session.trace.processes().len());
        info.set_estimated_rows(estimate.rows.ceil() as i64);
        info.set_estimated_cost(estimate.cost);
        let is_rolled_up = !self.session.partials_of(self.table).is_empty();
        info.set_idx_str(&plan.describe(is_rolled_up))?;
        let mut offers = self.offers.borrow_mut();
        info.set_idx_num(offers.len() as c_int);
        offers.push(Offer {
            plan: plan.into(),
            access: None,
        });
        Ok(true)
    }

    fn open(&self) -> rusqlite::Result<Cursor<'_>> {
        Ok(Cursor {
            base: ffi::sqlite3_vtab_cursor::default(),
            owner: self,
            offer: None,
            slots: vec![0; self.table.columns.len() + self.session.partials_of(self.table).len()],
            current: Chunk::new(&[Type::Integer]).into(),
            rest: Box::new(std::iter::empty()),
        })
    }
}

#[repr(C)]
struct Cursor<'a> {
    base: ffi::sqlite3_vtab_cursor,
    owner: &'a TraceTable,
    /// The number of the offer that `slots` is for.
    offer: Option<c_int>,
    /// The position in a chunk of each of the table's columns.
    slots: Vec<usize>,
    /// The cursor stands on the first of these rows. There is none only at the end.
    current: Stretch,
    rest: Rows,
}

impl Cursor<'_> {
    fn start(&mut self, number: c_int, arguments: &Filters) -> Result<()> {
        let mut offers = self.owner.offers.borrow_mut();
        let Offer { plan, access } = &mut offers[number as usize];
        let access = match access {
            Some(access) => access,
            none => none.insert(Access::new(self.owner.session.clone(), plan.clone())?),
        };
        if self.offer.replace(number) != Some(number) {
            let hidden = plan.table.columns.len()..self.slots.len();
            for (slot, column) in access.columns().iter().copied().chain(hidden).enumerate() {
                self.slots[column] = slot;
            }
        }
        self.current.rows = 0..0;
        self.rest = access.rows(arguments)?;
        Ok(())
    }

    #[inline(never)]
    fn take_next_stretch(&mut self) -> rusqlite::Result<()> {
        while self.current.rows.is_empty()
            && let Some(stretch) = self.rest.next()
        {
            self.current = stretch.map_err(|error| self.owner.session.fail(error))?;
        }
        Ok(())
    }
}

// SAFETY: the struct is `repr(C)`, and starts with SQLite's own.
unsafe impl VTabCursor for Cursor<'_> {
    fn filter(
        &mut self,
        number: c_int,
        _: Option<&CStr>,
        arguments: &Filters,
    ) -> rusqlite::Result<()> {
        let started = self.start(number, arguments);
        started.map_err(|error| self.owner.session.fail(error))?;
        self.take_next_stretch()
    }

    #[inline]
    fn next(&mut self) -> rusqlite::Result<()> {
        self.current.rows.start += 1;
        if self.current.rows.is_empty() {
            return self.take_next_stretch();
        }
        Ok(())
    }

    #[inline]
    fn eof(&self) -> bool {
        self.current.rows.is_empty()
    }

    /// SQLite copies a text, as it may keep one, for `max` say, after the chunk is gone.
    #[inline]
    fn column(&self, context: &mut Context, column: c_int) -> rusqlite::Result<()> {
        let Values { nulls, data } = &self.current.chunk.columns[self.slots[column as usize]];
        let row = self.current.rows.start;
        match data {
            _ if nulls[row] => context.set_result(Null),
            Data::Integer(numbers) => context.set_result(numbers[row]),
            Data::Real(numbers) => context.set_result(numbers[row]),
            Data::Text { codes, words } => context.set_result(words.get(codes[row])),
        }
    }

    fn rowid(&self) -> rusqlite::Result<i64> {
        let rowid = self.current.chunk.rowids().cell(self.current.rows.start);
        rowid.as_integer().ok_or(rusqlite::Error::InvalidQuery)
    }
}
