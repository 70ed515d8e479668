//! Says which tables a reader wants.

use crate::table::{TABLES, Table};

/// A set of tables, as one bit for each of [`TABLES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableSet(u32);

impl TableSet {
    /// Every table, and also the parts of a batch that belong to none.
    pub const ALL: Self = Self(u32::MAX);

    /// # Panics
    ///
    /// Panics if a name is not that of a table.
    pub fn of(names: &[&str]) -> Self {
        Self(names.iter().fold(0, |bits, name| bits | Self::bit(name)))
    }

    pub fn contains(self, table: &Table) -> bool {
        self.0 & Self::bit(table.name) != 0
    }

    pub fn iter(self) -> impl Iterator<Item = &'static Table> {
        let is_member = move |(position, _): &(usize, _)| self.0 & (1 << position) != 0;
        TABLES
            .iter()
            .enumerate()
            .filter(is_member)
            .map(|(_, table)| table)
    }

    fn bit(name: &str) -> u32 {
        1 << TABLES
            .iter()
            .position(|table| table.name == name)
            .expect("the name of a table")
    }
}
