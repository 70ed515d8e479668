//! Reads chosen columns and rows of one table without SQLite, for callers that work on columns.

use lanescope_model::table::{Column, Table, Type};
use lanescope_model::values::Values;
use lanescope_store::Trace;
use rusqlite::types::ValueRef;
use serde::Deserialize;
use serde_json::Value;

use crate::condition::{Comparison, Condition, Members, Test, up_to_nul};
use crate::error::{list_columns, list_tables};
use crate::scan::Scan;
use crate::{Error, Result};

/// A column, an operator and a value, as in the `filters` of pyarrow's Parquet reader.
#[derive(Clone, Deserialize)]
pub struct RowFilter(String, String, Value);

pub struct Selection(Scan);

impl Selection {
    /// With no `columns`, all of the table's are read. A row must pass all `filters`.
    pub fn new(
        trace: &Trace,
        table: &str,
        columns: &[String],
        filters: &[RowFilter],
    ) -> Result<Self> {
        let table = Table::named(table).ok_or_else(|| Error::Query {
            cause: format!("no such table: {table}"),
            fix: list_tables(),
        })?;
        let columns = match columns {
            [] => (0..table.columns.len()).collect(),
            _ => (columns.iter().map(|name| position_of(table, name))).collect::<Result<_>>()?,
        };
        let conditions = filters.iter().map(|filter| filter.to_condition(table));
        let conditions = conditions.collect::<Result<_>>()?;
        Ok(Self(Scan::new(trace, table, columns, conditions)))
    }

    pub fn columns(&self) -> Vec<&'static Column> {
        let Scan { table, columns, .. } = &self.0;
        columns
            .iter()
            .map(|position| &table.columns[*position])
            .collect()
    }

    /// Gives the values of one block after another to `work`, which runs ahead on all cores.
    pub fn map<T: Send + 'static>(
        self,
        work: impl Fn(Vec<Values>) -> T + Send + Sync + 'static,
    ) -> Result<impl Iterator<Item = lanescope_store::Result<T>>> {
        Ok(self.0.map(move |chunk| work(chunk.without_rowids()))?)
    }
}

fn position_of(table: &Table, column: &str) -> Result<usize> {
    table.position_of(column).ok_or_else(|| Error::Query {
        cause: format!("no such column: {column}"),
        fix: list_columns(table),
    })
}

impl RowFilter {
    fn to_condition(&self, table: &Table) -> Result<Condition> {
        let Self(name, operator, value) = self;
        let column = position_of(table, name)?;
        let kind = table.columns[column].kind;
        let test = test_for(kind, operator, value).ok_or_else(|| Error::Query {
            cause: format!("cannot filter by {name} {operator} {value}"),
            fix: format!(
                "use ==, !=, <, <=, > or >= with {}, `in` or `not in` with a list of those, \
                 == or != with None, or `like` or `glob` with a pattern for text",
                if kind == Type::Text {
                    "a text"
                } else {
                    "a number"
                }
            ),
        })?;
        Ok(Condition { column, test })
    }
}

fn test_for(kind: Type, operator: &str, value: &Value) -> Option<Test> {
    let comparing = |comparison| Test::comparing(kind, comparison, operand(kind, value)?);
    let pattern = || {
        Some(up_to_nul(
            value.as_str().filter(|_| kind == Type::Text)?.as_bytes(),
        ))
    };
    match operator {
        "==" | "=" if value.is_null() => Some(Test::Null),
        "!=" if value.is_null() => Some(Test::NotNull),
        "==" | "=" => comparing(Comparison::Equal),
        "!=" => Some(Test::Not(comparing(Comparison::Equal)?.into())),
        "<" => comparing(Comparison::Less),
        "<=" => comparing(Comparison::LessOrEqual),
        ">" => comparing(Comparison::Greater),
        ">=" => comparing(Comparison::GreaterOrEqual),
        "like" => pattern().map(Test::Like),
        "glob" => pattern().map(Test::Glob),
        "in" => {
            let mut members = Members::new(kind);
            for member in value.as_array()? {
                members.add(operand(kind, member)?)?;
            }
            Some(members.exact_test())
        }
        "not in" => Some(Test::Not(test_for(kind, "in", value)?.into())),
        _ => None,
    }
}

/// Returns `None` for a value that does not suit the column.
fn operand(kind: Type, value: &Value) -> Option<ValueRef<'_>> {
    match (kind, value) {
        (Type::Text, Value::String(text)) => Some(ValueRef::Text(text.as_bytes())),
        (Type::Integer, Value::Bool(flag)) => Some(ValueRef::Integer((*flag).into())),
        (Type::Integer | Type::Real, Value::Number(number)) => {
            (number.as_i64().map(ValueRef::Integer)).or(number.as_f64().map(ValueRef::Real))
        }
        _ => None,
    }
}
