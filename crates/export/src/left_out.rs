//! The rows that an export had no place for, counted by table.

use std::collections::BTreeMap;
use std::fmt;

use lanescope_model::{Batch, Loss, LossCode, units};

use crate::fates::{Fate, Fates};

/// Some rows of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rows {
    pub table: &'static str,
    /// This says which rows are meant, if they are not all of the table's.
    pub which: Option<&'static str>,
}

impl Rows {
    pub const fn some(table: &'static str, which: &'static str) -> Self {
        Self {
            table,
            which: Some(which),
        }
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.table)?;
        self.which
            .map_or(Ok(()), |which| write!(formatter, " ({which})"))
    }
}

/// How many rows of each sort an export left out.
#[derive(Clone, Debug, Default)]
pub struct LeftOut(BTreeMap<Rows, u64>);

impl LeftOut {
    pub fn add(&mut self, rows: Rows, count: u64) {
        if count > 0 {
            *self.0.entry(rows).or_default() += count;
        }
    }

    /// Counts the batch's rows of the tables that the format has no place for.
    pub fn add_tables(&mut self, fates: &Fates, batch: &Batch) {
        for (table, _) in fates.iter().filter(|(_, fate)| **fate == Fate::NoPlace) {
            self.add(
                Rows {
                    table: table.name,
                    which: None,
                },
                (table.rows)(batch) as u64,
            );
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(rows, count)| self.add(rows, count));
    }

    pub fn retain(&mut self, is_wanted: impl Fn(Rows) -> bool) {
        self.0.retain(|rows, _| is_wanted(*rows));
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rows, u64)> {
        self.0.iter().map(|(rows, count)| (*rows, *count))
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    /// Returns the losses that tell a later reader of the export that these rows are missing.
    pub fn to_losses(&self) -> impl Iterator<Item = Loss> {
        self.iter().map(|(rows, count)| Loss {
            process: None,
            reason: format!("rows of {rows} had no place in the export's format"),
            count,
            fix: Some("export the run as perfetto or parquet".into()),
            code: LossCode::NotExported,
        })
    }

    /// Says which rows `what`, such as "this format", has no place for. It is `None` if all fit.
    pub fn warning(&self, what: &str) -> Option<String> {
        let count_of = |(rows, count)| format!("{} of {rows}", units::count(count));
        let tables: Vec<_> = self.iter().map(count_of).collect();
        let total = units::counted(self.total(), "row", "rows");
        (!tables.is_empty())
            .then(|| format!("{what} has no place for {total}: {}", tables.join(", ")))
    }

    /// Returns an object with each count under the name of its rows.
    pub fn to_json(&self) -> serde_json::Value {
        self.iter()
            .map(|(rows, count)| (rows.to_string(), count))
            .collect()
    }
}
