//! Sums up each block before SQLite sees it, for the commonest kind of statement.
//!
//! SQLite has no way to hand an aggregate to a table, and takes some 40 ns over each row. So a
//! statement over one table, whose aggregates are all simple, is rewritten. The table gains a
//! hidden column for each *partial* result, and gives one row for all rows of a block that are
//! equal in every other column that the statement uses. The aggregates then merge those: `count(*)`
//! becomes the sum of partial counts. Nothing else in the statement can tell the merged rows apart,
//! so its result stays the same. A statement of any other shape is left as it is.

use std::ops::Range;

use lanescope_model::table::{Table, Type};
use lanescope_model::values::{Data, Values};
use regex_lite::Regex;

use crate::chunk::Groups;

const MERGEABLE: [&str; 6] = ["count", "sum", "total", "avg", "min", "max"];
/// These words bring in another table or a further query, or tell equal rows apart.
const OBSTACLES: [&str; 11] = [
    "select",
    "values",
    "over",
    "filter",
    "distinct",
    "rowid",
    "oid",
    "_rowid_",
    "random",
    "randomblob",
    "string_agg",
];
/// The keywords that may follow the one table.
const CLAUSES: [&str; 6] = ["where", "group", "having", "order", "limit", ";"];

#[derive(Clone, Copy, PartialEq)]
pub enum Partial {
    Rows,
    Count(Operand),
    Sum(Operand),
    Min(Operand),
    Max(Operand),
}

/// An integer column, or the difference of two times. Columns are given by their positions.
#[derive(Clone, Copy, PartialEq)]
pub struct Operand {
    column: usize,
    less: Option<usize>,
}

pub struct Rollup {
    pub table: &'static Table,
    pub partials: Vec<Partial>,
    /// The rewritten statement. Its result's columns have other names than the original's.
    pub sql: String,
}

struct Token {
    lowercase: String,
    range: Range<usize>,
}

/// Leaves out the comments. A quoted text or name is one token, or several if it holds its quote.
fn tokens(sql: &str) -> Vec<Token> {
    const PATTERN: &str =
        r#"(?s)'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|/\*.*?(\*/|$)|--[^\n]*|([\w$]|[^\x00-\x7f])+|\S"#;
    let pattern = Regex::new(PATTERN).expect("the pattern is valid");
    let is_comment = |text: &str| text.starts_with("--") || text.starts_with("/*");
    let found = pattern
        .find_iter(sql)
        .filter(|token| !is_comment(token.as_str()));
    let tokens = found.map(|token| Token {
        lowercase: token.as_str().to_ascii_lowercase(),
        range: token.range(),
    });
    tokens.collect()
}

/// Whether a word rules out the rewriting. The last test finds `group_concat` and JSON's
/// aggregates.
fn is_obstacle(word: &str) -> bool {
    OBSTACLES.contains(&word) || word.contains("group_")
}

impl Rollup {
    /// Rewrites a statement if it has the right shape.
    pub fn of(sql: &str) -> Option<Self> {
        let tokens = tokens(sql);
        let words: Vec<_> = tokens.iter().map(|token| &*token.lowercase).collect();
        let explained = words.strip_prefix(&["explain", "query", "plan"]);
        let (first, rest) = explained.unwrap_or(&words).split_first()?;
        if *first != "select" || rest.iter().any(|word| is_obstacle(word)) {
            return None;
        }
        let mut rollup = Self {
            table: only_table(&words)?,
            partials: Vec::new(),
            sql: String::new(),
        };
        let mut copied = 0;
        for (start, pair) in words
            .windows(2)
            .enumerate()
            .filter(|(_, pair)| pair[1] == "(")
        {
            // Even a function's name may be quoted.
            if pair[0].starts_with(['"', '`', '[']) {
                return None;
            }
            if MERGEABLE.contains(&pair[0]) {
                let end = start + words[start..].iter().position(|word| *word == ")")?;
                let merged = rollup.merge(pair[0], &words[start + 2..end])?;
                rollup.sql += &sql[copied..tokens[start].range.start];
                rollup.sql += &merged;
                copied = tokens[end].range.end;
            }
        }
        rollup.sql += &sql[copied..];
        (!rollup.partials.is_empty()).then_some(rollup)
    }

    /// The expression over partial results that stands for a call of an aggregate.
    fn merge(&mut self, function: &str, argument: &[&str]) -> Option<String> {
        let count = |column: String| format!("coalesce(sum({column}), 0)");
        if let ("count", [] | ["*"] | ["1"]) = (function, argument) {
            return Some(count(self.column_for(Partial::Rows)));
        }
        let operand = Operand::parse(self.table, argument)?;
        Some(match function {
            "count" => count(self.column_for(Partial::Count(operand))),
            "min" => format!("min({})", self.column_for(Partial::Min(operand))),
            "max" => format!("max({})", self.column_for(Partial::Max(operand))),
            "avg" => format!(
                "(total({}) / sum({}))",
                self.column_for(Partial::Sum(operand)),
                self.column_for(Partial::Count(operand))
            ),
            _ => format!("{function}({})", self.column_for(Partial::Sum(operand))),
        })
    }

    fn column_for(&mut self, partial: Partial) -> String {
        let known = self.partials.iter().position(|known| *known == partial);
        self.partials.extend(known.is_none().then_some(partial));
        column_name(known.unwrap_or(self.partials.len() - 1))
    }
}

/// The quoted name of a hidden column.
pub fn column_name(partial: usize) -> String {
    format!("\"partial result {partial}\"")
}

fn only_table(words: &[&str]) -> Option<&'static Table> {
    let from = words.iter().position(|word| *word == "from")?;
    let mut source = words[from + 1..].split(|word| CLAUSES.contains(word));
    match source.next()? {
        [table] | [table, _] | [table, "as", _] => Table::named(table),
        _ => None,
    }
}

impl Operand {
    fn parse(table: &Table, words: &[&str]) -> Option<Self> {
        let columns = words.split(|word| *word == "-").map(|term| match term {
            [name] | [_, ".", name] => table.position_of(name),
            _ => None,
        });
        let is_integer = |column: usize| table.columns[column].kind == Type::Integer;
        // A difference of other integers might overflow, which SQLite would make a real.
        let is_time = |column: usize| table.columns[column].name.ends_with("_ns");
        match columns.collect::<Option<Vec<_>>>()?[..] {
            [column] if is_integer(column) => Some(Self { column, less: None }),
            [column, less] if is_time(column) && is_time(less) => Some(Self {
                column,
                less: Some(less),
            }),
            _ => None,
        }
    }

    fn numbers(self, read: impl Fn(usize) -> Values) -> Numbers {
        let mut own = Numbers::from(read(self.column));
        if let Some(less) = self.less.map(|column| Numbers::from(read(column))) {
            for (value, less) in own.values.iter_mut().zip(less.values) {
                *value = value.saturating_sub(less);
            }
            for (is_null, other_is_null) in own.nulls.iter_mut().zip(less.nulls) {
                *is_null |= other_is_null;
            }
        }
        own
    }
}

struct Numbers {
    values: Vec<i64>,
    nulls: Vec<bool>,
}

impl From<Values> for Numbers {
    fn from(Values { nulls, data }: Values) -> Self {
        match data {
            Data::Integer(values) => Self { values, nulls },
            _ => unreachable!("an operand's columns are integers"),
        }
    }
}

impl Partial {
    /// The columns that it is worked out from.
    pub fn columns(self) -> impl Iterator<Item = usize> {
        let operand = match self {
            Self::Rows => None,
            Self::Count(operand) | Self::Sum(operand) | Self::Min(operand) | Self::Max(operand) => {
                Some(operand)
            }
        };
        operand
            .into_iter()
            .flat_map(|operand| [Some(operand.column), operand.less])
            .flatten()
    }

    /// The result for each group. `read` gives a column's values for the grouped rows. Fails with
    /// the groups whose sum does not fit.
    pub fn of_groups(
        self,
        groups: &Groups,
        read: impl Fn(usize) -> Values,
    ) -> Result<Values, Vec<bool>> {
        let mut values = vec![0; groups.count];
        let mut nulls = vec![true; groups.count];
        let mut overflows = vec![false; groups.count];
        match self {
            Self::Rows => (groups.of_row.iter()).for_each(|group| values[*group as usize] += 1),
            Self::Count(operand) => {
                for_each_number(groups, operand.numbers(read), |group, _| values[group] += 1);
            }
            Self::Sum(operand) => {
                for_each_number(groups, operand.numbers(read), |group, number| {
                    nulls[group] = false;
                    match number.checked_add(values[group]) {
                        Some(sum) => values[group] = sum,
                        None => overflows[group] = true,
                    }
                })
            }
            Self::Min(operand) | Self::Max(operand) => {
                let is_min = matches!(self, Self::Min(_));
                for_each_number(groups, operand.numbers(read), |group, number| {
                    if std::mem::take(&mut nulls[group]) || (number < values[group]) == is_min {
                        values[group] = number;
                    }
                });
            }
        }
        if matches!(self, Self::Rows | Self::Count(_)) {
            nulls.fill(false);
        }
        if overflows.contains(&true) {
            return Err(overflows);
        }
        let data = Data::Integer(values);
        Ok(Values { nulls, data })
    }
}

/// Gives each number that is not null, with its group.
fn for_each_number(groups: &Groups, numbers: Numbers, mut visit: impl FnMut(usize, i64)) {
    for ((group, number), is_null) in groups.of_row.iter().zip(numbers.values).zip(numbers.nulls) {
        if !is_null {
            visit(*group as usize, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_aggregate_is_merged_or_rules_the_rewriting_out() {
        let connection = rusqlite::Connection::open_in_memory().unwrap();
        let sql = "SELECT name FROM pragma_function_list WHERE type != 's'";
        let mut functions = connection.prepare(sql).unwrap();
        let names = functions
            .query_map([], |row| row.get::<_, String>(0))
            .unwrap();
        for name in names.map(Result::unwrap) {
            // A window function needs `OVER`, which is an obstacle.
            let works_alone = ["1", "1, 2"].iter().any(|arguments| {
                connection
                    .prepare(&format!("SELECT {name}({arguments})"))
                    .is_ok()
            });
            assert!(
                !works_alone || MERGEABLE.contains(&&*name) || is_obstacle(&name),
                "{name}"
            );
        }
    }

    #[test]
    fn only_statements_of_one_table_and_simple_aggregates_are_rewritten() {
        let rewritten = |sql| Rollup::of(sql).map(|rollup| rollup.sql);
        assert_eq!(
            rewritten(
                "SELECT 'sum(tid)', SUM(s.end_ns /* ) */ - start_ns) FROM spans s GROUP BY tid;"
            )
            .unwrap(),
            "SELECT 'sum(tid)', sum(\"partial result 0\") FROM spans s GROUP BY tid;"
        );
        for sql in [
            "SELECT name FROM spans",
            "SELECT count(*) FROM spans, threads",
            "SELECT count(*) FROM spans JOIN threads",
            "SELECT count(*) FROM spans UNION SELECT 1",
            "SELECT count(*) OVER () FROM spans",
            "SELECT count(*), max(name) FROM spans",
            "SELECT count(*), max(tid, depth) FROM spans",
            "SELECT count(*), sum(tid - 1) FROM spans",
            "SELECT count(*), \"sum\"(tid) FROM spans",
            "SELECT count(*) FROM spans WHERE random() > 0",
        ] {
            assert_eq!(rewritten(sql), None, "{sql}");
        }
    }
}
