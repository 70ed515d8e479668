//! Tells SQLite's planner how many rows a plan gives and what it costs, so that a join is driven
//! from its smaller side. A wrong estimate costs time, and never changes a result.

use lanescope_model::table::{Table, Type};
use lanescope_store::Result;

use crate::condition::Comparison;
use crate::plan::{Plan, Variable};
use crate::scan::Scan;

const SAMPLED_BLOCKS: usize = 4;
// The unit of cost is the time that SQLite takes over one row.
const DECODE_COST: f64 = 0.4;
const LOOKUP_COST: f64 = 10.0;
/// A list's length is not known in advance. SQLite assumes this one too.
const LIST_LENGTH: f64 = 25.0;

/// The size of a scan, before any variable narrows it.
#[derive(Clone, Copy)]
pub struct Size {
    rows_read: f64,
    rows_kept: f64,
}

impl Size {
    /// The store's index gives the rows that are read, and a few blocks the share that is kept.
    pub fn of(scan: &Scan) -> Result<Self> {
        let parts = scan.parts()?;
        let rows_read = parts.iter().map(|part| part.rows as f64).sum();
        if scan.conditions.is_empty() || parts.is_empty() {
            let rows_kept = rows_read;
            return Ok(Self {
                rows_read,
                rows_kept,
            });
        }
        let step = parts.len().div_ceil(SAMPLED_BLOCKS);
        let mut sampled = 0;
        let mut kept = 0;
        for part in parts.iter().skip(step / 2).step_by(step) {
            sampled += part.rows;
            kept += scan.read(part)?.len();
        }
        let rows_kept = rows_read * kept.max(1) as f64 / sampled.max(1) as f64;
        Ok(Self {
            rows_read,
            rows_kept,
        })
    }
}

pub struct Estimate {
    pub rows: f64,
    pub cost: f64,
}

impl Estimate {
    pub fn new(plan: &Plan, size: Size, processes: usize) -> Self {
        let share_of_equal = |column: usize| match plan.table.columns[column].name {
            "process" => 1.0 / processes.max(1) as f64,
            "name" => 0.01,
            _ => 0.2,
        };
        let mut rows = size.rows_kept;
        for list in &plan.lists {
            rows *= (3.0 * share_of_equal(list.column)).min(1.0);
        }
        if plan.variables.is_empty() {
            let cost = 1.0 + DECODE_COST * size.rows_read + rows;
            return Self { rows, cost };
        }
        let is_sharp = |variable: &&Variable| is_nearly_unique(plan.table, variable.column);
        let has_sharp = |comparisons: &[Comparison]| {
            let mut sharp = plan.variables.iter().filter(is_sharp);
            sharp.any(|variable| comparisons.contains(&variable.comparison))
        };
        for variable in &plan.variables {
            rows *= match variable.comparison {
                Comparison::Equal => share_of_equal(variable.column),
                _ => 0.5,
            };
        }
        let is_window = has_sharp(&[Comparison::Less, Comparison::LessOrEqual])
            && has_sharp(&[Comparison::Greater, Comparison::GreaterOrEqual]);
        let is_id = |variable: &Variable| {
            variable.comparison == Comparison::Equal
                && plan.table.columns[variable.column].name == "id"
        };
        let (most_rows, seek_cost) = if plan.variables.iter().any(is_id) {
            (1.0, LOOKUP_COST)
        } else if has_sharp(&[Comparison::Equal]) {
            (2.0, LOOKUP_COST)
        } else if is_window {
            (8.0, LOOKUP_COST)
        } else {
            // The table may have to be sorted first. A plan has no cost that is paid only once, so
            // this makes each look-up in a large table dearer than one in a small table.
            (rows, LOOKUP_COST + size.rows_read.sqrt())
        };
        let lists = plan.variables.iter().filter(|variable| variable.is_list);
        let lookups = LIST_LENGTH.powi(lists.count() as i32);
        let rows = rows.min(most_rows);
        Self {
            rows: (lookups * rows).min(size.rows_kept),
            cost: (lookups * (seek_cost + rows)).min(DECODE_COST * size.rows_read + size.rows_kept),
        }
    }
}

/// Whether few rows are expected to share a value in this column.
pub fn is_nearly_unique(table: &Table, column: usize) -> bool {
    const NAMES: [&str; 7] = [
        "id",
        "parent",
        "correlation",
        "address",
        "dispatch",
        "sequence",
        "args",
    ];
    let column = &table.columns[column];
    column.kind == Type::Real || column.name.ends_with("_ns") || NAMES.contains(&column.name)
}
