//! Decides which parts of a query a table takes over from SQLite, in `xBestIndex`.
//!
//! A comparison with a literal is tested here alone. Every other constraint only narrows the rows,
//! and SQLite tests it again, because affinities and collations that a table cannot see may apply.

use lanescope_model::table::{Table, Type};
use lanescope_store::Key;
use rusqlite::types::ValueRef;
use rusqlite::vtab::{DistinctMode, IndexConstraintOp as Operator, IndexInfo};

use crate::condition::{Comparison, Condition, Test, up_to_nul};
use crate::estimate::is_nearly_unique;
use crate::scan::{OrderTerm, Surplus, key_of};

/// A constraint whose value is known only when the rows are asked for.
#[derive(Clone, Copy)]
pub struct Variable {
    pub column: usize,
    /// The position of its value among `xFilter`'s arguments.
    pub argument: usize,
    pub comparison: Comparison,
    /// The operator is `IS`.
    pub matches_null: bool,
    /// The operator is `IN`.
    pub is_list: bool,
}

pub struct Plan {
    pub table: &'static Table,
    pub columns: Vec<usize>,
    pub conditions: Vec<Condition>,
    /// SQLite asks for rows anew whenever a variable has a new value.
    pub variables: Vec<Variable>,
    /// The `IN` lists whose members SQLite passes all at once.
    pub lists: Vec<Variable>,
    /// The order that SQLite has been promised, if any.
    pub order: Vec<OrderTerm>,
    pub surplus: Surplus,
    /// How many arguments SQLite passes.
    arguments: usize,
}

/// One constraint, as SQLite describes it.
struct Constraint {
    index: usize,
    /// It is `None` for the rowid.
    column: Option<usize>,
    operator: Operator,
    is_usable: bool,
}

/// Tells apart the places where a statement names a table, as far as a table can.
#[derive(PartialEq, Eq, Hash)]
pub struct Mention {
    used_columns: u64,
    constrained_columns: Vec<Option<usize>>,
}

impl Mention {
    pub fn of(info: &IndexInfo) -> Self {
        Self {
            used_columns: info.col_used(),
            constrained_columns: constraints(info).map(|each| each.column).collect(),
        }
    }
}

/// Whether a constraint needs a value from another table that SQLite has yet to read.
pub fn awaits_other_table(info: &IndexInfo) -> bool {
    constraints(info).any(|constraint| !constraint.is_usable && !constraint.is_limit())
}

fn constraints(info: &IndexInfo) -> impl Iterator<Item = Constraint> {
    info.constraints()
        .enumerate()
        .map(|(index, constraint)| Constraint {
            index,
            column: constraint.column().try_into().ok(),
            operator: constraint.operator(),
            is_usable: constraint.is_usable(),
        })
}

impl Constraint {
    fn is_limit(&self) -> bool {
        matches!(
            self.operator,
            Operator::SQLITE_INDEX_CONSTRAINT_LIMIT | Operator::SQLITE_INDEX_CONSTRAINT_OFFSET
        )
    }

    fn is_null_safe(&self) -> bool {
        self.operator == Operator::SQLITE_INDEX_CONSTRAINT_IS
    }

    fn comparison(&self) -> Option<Comparison> {
        Some(match self.operator {
            Operator::SQLITE_INDEX_CONSTRAINT_EQ | Operator::SQLITE_INDEX_CONSTRAINT_IS => {
                Comparison::Equal
            }
            Operator::SQLITE_INDEX_CONSTRAINT_LT => Comparison::Less,
            Operator::SQLITE_INDEX_CONSTRAINT_LE => Comparison::LessOrEqual,
            Operator::SQLITE_INDEX_CONSTRAINT_GT => Comparison::Greater,
            Operator::SQLITE_INDEX_CONSTRAINT_GE => Comparison::GreaterOrEqual,
            _ => return None,
        })
    }

    /// The test that passes just the rows which this constraint does, if there is one.
    fn exact_test(&self, kind: Type, literal: Option<ValueRef>) -> Option<Test> {
        match (&self.operator, literal) {
            (Operator::SQLITE_INDEX_CONSTRAINT_ISNULL, _)
            | (Operator::SQLITE_INDEX_CONSTRAINT_IS, Some(ValueRef::Null)) => Some(Test::Null),
            (Operator::SQLITE_INDEX_CONSTRAINT_ISNOTNULL, _) => Some(Test::NotNull),
            (_, None | Some(ValueRef::Null)) => None,
            (Operator::SQLITE_INDEX_CONSTRAINT_LIKE, Some(ValueRef::Text(pattern))) => {
                (kind == Type::Text).then(|| Test::Like(up_to_nul(pattern)))
            }
            (Operator::SQLITE_INDEX_CONSTRAINT_GLOB, Some(ValueRef::Text(pattern))) => {
                (kind == Type::Text).then(|| Test::Glob(up_to_nul(pattern)))
            }
            (Operator::SQLITE_INDEX_CONSTRAINT_NE, Some(value)) => Some(Test::Not(
                Test::comparing(kind, Comparison::Equal, value)?.into(),
            )),
            (_, Some(value)) => Test::comparing(kind, self.comparison()?, value),
        }
    }
}

impl Plan {
    /// Makes the plan, and tells SQLite of all but its cost. `is_joined` says that the table may be
    /// one of several in its loop.
    pub fn new(
        table: &'static Table,
        info: &mut IndexInfo,
        is_joined: bool,
    ) -> rusqlite::Result<Self> {
        let is_used = |column: &usize| info.col_used() >> column & 1 == 1;
        let mut plan = Self {
            table,
            columns: (0..table.columns.len()).filter(is_used).collect(),
            conditions: Vec::new(),
            variables: Vec::new(),
            lists: Vec::new(),
            order: Vec::new(),
            surplus: Surplus::None,
            arguments: 0,
        };
        let (limits, mut others): (Vec<_>, Vec<_>) =
            constraints(info).partition(Constraint::is_limit);
        // What becomes of a list depends on the other constraints, so lists come last.
        others.sort_by_key(|constraint| info.is_in_constraint(constraint.index).ok());
        let mut is_all_settled = true;
        for constraint in &others {
            is_all_settled &= constraint.is_usable && plan.take(constraint, info)?;
        }
        let row_limit = row_limit(&limits, info).filter(|_| is_all_settled);
        plan.take_order(info, row_limit, is_joined);
        Ok(plan)
    }

    /// Returns whether SQLite is left with nothing to test.
    fn take(&mut self, constraint: &Constraint, info: &mut IndexInfo) -> rusqlite::Result<bool> {
        let Constraint {
            index,
            column: Some(column),
            ..
        } = *constraint
        else {
            return Ok(false);
        };
        let Some(kind) = self.table.columns.get(column).map(|column| column.kind) else {
            return Ok(false);
        };
        if kind == Type::Text && !info.collation(index)?.eq_ignore_ascii_case("BINARY") {
            return Ok(false);
        }
        let comparison = constraint.comparison();
        // A search for a span's children starts with a look-up of that span.
        let seeks_children = key_of(self.table, column) == Some(Key::Parent)
            && comparison == Some(Comparison::Equal);
        let test = constraint.exact_test(kind, info.rhs_value(index)?);
        if let Some(test) = test.filter(|_| !seeks_children) {
            self.conditions.push(Condition { column, test });
            self.add_argument(index, info);
            info.constraint_usage(index).set_omit(true);
            return Ok(true);
        }
        let is_seekable = |comparison: &_| kind != Type::Text || *comparison == Comparison::Equal;
        if let Some(comparison) = comparison.filter(is_seekable) {
            let variable = Variable {
                column,
                argument: self.add_argument(index, info),
                comparison,
                matches_null: constraint.is_null_safe(),
                is_list: info.is_in_constraint(index)?,
            };
            // The members of a list of ids or times are looked up one by one, unless another
            // constraint is as sharp.
            let has_sharp = self.variables.iter().any(|other| self.is_sharp(other));
            if variable.is_list && (has_sharp || !self.is_sharp(&variable)) {
                info.set_in_constraint(index, true)?;
                self.lists.push(variable);
            } else {
                self.variables.push(variable);
            }
        }
        Ok(false)
    }

    fn add_argument(&mut self, constraint: usize, info: &mut IndexInfo) -> usize {
        self.arguments += 1;
        info.constraint_usage(constraint)
            .set_argv_index(self.arguments as i32);
        self.arguments - 1
    }

    /// Whether this variable asks for one number, which few rows have.
    fn is_sharp(&self, variable: &Variable) -> bool {
        variable.comparison == Comparison::Equal
            && self.table.columns[variable.column].kind != Type::Text
            && is_nearly_unique(self.table, variable.column)
    }

    /// Takes over the sorting in two cases. Columns with few distinct values are sorted many times
    /// faster here. And a subquery for "the last row before this time" must not read all the
    /// earlier ones for each time. SQLite sorts as well for other columns, and it alone knows if a
    /// further condition or a limit leaves little to sort.
    fn take_order(&mut self, info: &mut IndexInfo, row_limit: Option<usize>, is_joined: bool) {
        let terms = info.order_bys().map(|term| {
            let column = usize::try_from(term.column()).ok();
            Some(OrderTerm {
                column: column.filter(|column| *column < self.table.columns.len())?,
                is_descending: term.is_order_by_desc(),
            })
        });
        let Some(terms) = terms.collect::<Option<Vec<_>>>() else {
            return;
        };
        let is_text = |term: &OrderTerm| self.table.columns[term.column].kind == Type::Text;
        let has_few_values = |term: &OrderTerm| !is_nearly_unique(self.table, term.column);
        match (terms.first(), row_limit) {
            (None, limit) => self.surplus = limit.map_or(Surplus::None, Surplus::After),
            (Some(first), Some(limit)) if !is_text(first) => {
                self.surplus = Surplus::Outranked(limit, *first);
            }
            _ if matches!(info.distinct(), DistinctMode::Distinct) => {
                self.surplus = Surplus::Duplicates;
            }
            // Sorted rows would reach the other tables in no order of time.
            _ if is_joined || self.variables.iter().any(|variable| variable.is_list) => {}
            _ if terms.iter().all(has_few_values) || self.is_range_order(&terms) => {
                info.set_order_by_consumed(true);
                self.order = terms;
            }
            _ => {}
        }
    }

    /// Whether the order is by one column, which a variable bounds.
    pub fn is_range_order(&self, terms: &[OrderTerm]) -> bool {
        let [term] = terms else { return false };
        (self.variables.iter()).any(|variable| {
            variable.column == term.column && variable.comparison != Comparison::Equal
        })
    }

    /// What `EXPLAIN QUERY PLAN` shows.
    pub fn describe(&self, is_rolled_up: bool) -> String {
        let clause = |verb: &str, mut columns: Vec<usize>| {
            columns.dedup();
            let names: Vec<_> = columns
                .iter()
                .map(|column| self.table.columns[*column].name)
                .collect();
            (!names.is_empty()).then(|| format!("{verb} {}", names.join(", ")))
        };
        let tested = self.conditions.iter().map(|condition| condition.column);
        let listed = self.lists.iter().map(|list| list.column);
        let clauses = [
            clause("filter by", tested.chain(listed).collect()),
            clause(
                "look up by",
                self.variables
                    .iter()
                    .map(|variable| variable.column)
                    .collect(),
            ),
            clause(
                "sort by",
                self.order.iter().map(|term| term.column).collect(),
            ),
            is_rolled_up.then(|| "sum up each block".into()),
            match self.surplus {
                Surplus::None => None,
                Surplus::After(count) | Surplus::Outranked(count, _) => {
                    Some(format!("limit {count}"))
                }
                Surplus::Duplicates => Some("distinct".into()),
            },
        ];
        clauses.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }
}

/// How many rows a `LIMIT` and its `OFFSET` use up, if both are literals. SQLite still applies
/// them.
fn row_limit(limits: &[Constraint], info: &IndexInfo) -> Option<usize> {
    let is_count = |limit: &Constraint| limit.operator == Operator::SQLITE_INDEX_CONSTRAINT_LIMIT;
    limits.iter().any(is_count).then_some(())?;
    limits
        .iter()
        .try_fold(0_usize, |sum, limit| match info.rhs_value(limit.index) {
            Ok(Some(ValueRef::Integer(rows))) if limit.is_usable => {
                sum.checked_add(rows.try_into().ok()?)
            }
            _ => None,
        })
}
