//! What all tables and cursors of one query share.

use std::cell::RefCell;
use std::rc::Rc;

use lanescope_model::table::Table;
use lanescope_store::Trace;

use crate::rollup::{Partial, Rollup};
use crate::sort::{Pieces, Sorted, Sorter};
use crate::{Error, Halt, Result};

pub struct Session {
    pub trace: Trace,
    pub halt: Option<Halt>,
    /// The memory allowed for each sort, and for each cache of decoded blocks.
    pub memory_bytes: usize,
    pub rollup: Option<Rollup>,
    /// Why a table failed. SQLite itself passes on only a message.
    pub failure: RefCell<Option<Error>>,
}

impl Session {
    pub fn new(trace: &Trace, sql: &str, halt: Option<Halt>, memory_bytes: usize) -> Rc<Self> {
        Rc::new(Self {
            trace: trace.clone(),
            halt,
            memory_bytes,
            rollup: Rollup::of(sql),
            failure: RefCell::default(),
        })
    }

    /// The hidden columns that follow the table's own.
    pub fn partials_of(&self, table: &Table) -> &[Partial] {
        let rollup = self
            .rollup
            .as_ref()
            .filter(|rollup| rollup.table.name == table.name);
        rollup.map_or(&[], |rollup| &rollup.partials)
    }

    /// Fails if the query is to stop. Long loops call this, since SQLite cannot interrupt them.
    pub fn check(&self) -> Result<()> {
        match &self.halt {
            Some(halt) if halt() => Err(Error::Halted),
            _ => Ok(()),
        }
    }

    pub fn sort(&self, all_pieces: impl Iterator<Item = Result<Pieces>>) -> Result<Sorted> {
        let mut sorter = Sorter::new(self.memory_bytes);
        for pieces in all_pieces {
            self.check()?;
            sorter.push(&pieces?)?;
        }
        Ok(sorter.finish()?)
    }

    /// Keeps an error for the query's caller, and returns one that makes SQLite stop.
    pub fn fail(&self, error: Error) -> rusqlite::Error {
        let message = error.to_string();
        self.failure.replace(Some(error));
        rusqlite::Error::ModuleError(message)
    }
}
