//! Compares results with those from a copy of the same trace in plain SQLite tables.

mod statements;
mod traces;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lanescope_model::TableSet;
use lanescope_model::table::{Cell, TABLES};
use lanescope_store::{Filter, Trace};
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};

use self::statements::{Statement, Statements};
use crate::{Error, MEMORY_BYTES, Sink, query_until, run, schema, to_cell};

/// With so little memory every sort spills, and a cache holds one block.
const SCARCE_BYTES: usize = 200;

#[derive(Default)]
struct Lines(Vec<String>);

impl Sink for Lines {
    type Error = Error;

    fn columns(&mut self, _: &[&str]) -> Result<(), Error> {
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<(), Error> {
        self.0.push(format!("{cells:?}"));
        Ok(())
    }
}

fn plain_copy(trace: &Trace) -> Connection {
    let connection = Connection::open_in_memory().unwrap();
    for table in TABLES {
        connection.execute_batch(&schema(table, 0)).unwrap();
    }
    let to_value = |cell: Cell| match cell {
        Cell::Null => Value::Null,
        Cell::Integer(number) => Value::Integer(number),
        Cell::Real(number) => Value::Real(number),
        Cell::Text(text) => Value::Text(text.into()),
    };
    connection.execute_batch("BEGIN").unwrap();
    let mut batches = trace
        .scan(&Filter::new(TableSet::ALL).with_parents())
        .unwrap();
    while let Some(batch) = batches.advance().unwrap() {
        for table in TABLES {
            let marks = vec!["?"; table.columns.len()].join(", ");
            let sql = format!("INSERT INTO {} VALUES ({marks})", table.name);
            let mut insert = connection.prepare(&sql).unwrap();
            for row in 0..(table.rows)(batch) {
                let values = table
                    .columns
                    .iter()
                    .map(|column| to_value((column.cell)(batch, row)));
                insert.execute(params_from_iter(values)).unwrap();
            }
        }
    }
    connection
}

fn lines(trace: &Trace, sql: &str, memory_bytes: usize) -> Vec<String> {
    let mut lines = Lines::default();
    let outcome = run(trace, sql, None, memory_bytes, &mut lines);
    outcome.unwrap_or_else(|error| panic!("{sql}: {error}"));
    lines.0
}

/// Returns the number of rows.
fn compare(trace: &Trace, plain: &Connection, Statement { sql, is_ordered }: &Statement) -> usize {
    let mut statement = plain
        .prepare(sql)
        .unwrap_or_else(|error| panic!("{sql}: {error}"));
    let width = statement.column_count();
    let expected = statement.query_map([], |row| {
        let cells: Vec<_> = (0..width)
            .map(|index| to_cell(row.get_ref_unwrap(index)))
            .collect();
        Ok(format!("{cells:?}"))
    });
    let mut expected: Vec<_> = expected.unwrap().map(Result::unwrap).collect();
    for memory_bytes in [MEMORY_BYTES, SCARCE_BYTES] {
        let mut found = lines(trace, sql, memory_bytes);
        if !is_ordered {
            found.sort();
            expected.sort();
        }
        let difference = found
            .iter()
            .zip(&expected)
            .find(|(found, expected)| found != expected);
        assert_eq!(
            (found.len(), difference),
            (expected.len(), None),
            "{sql}, in {memory_bytes} bytes"
        );
    }
    expected.len()
}

#[test]
fn random_statements_give_what_plain_tables_do() {
    const STATEMENTS: usize = 2000;
    let trace = traces::trace(5, 30);
    let plain = plain_copy(&trace);
    let mut statements = Statements::new(1, &plain);
    let with_rows = (0..STATEMENTS).filter(|_| compare(&trace, &plain, &statements.next()) > 0);
    assert!(with_rows.count() > STATEMENTS / 2);
}

#[test]
fn joins_and_groups_across_the_blocks_of_a_process() {
    let trace = traces::trace(1, 70_000);
    assert!(
        trace
            .blocks(&Filter::new(TableSet::of(&["spans"])))
            .unwrap()
            .len()
            > 1
    );
    let plain = plain_copy(&trace);
    // These only make the copy quick.
    let indexes =
        "CREATE INDEX by_end ON spans (tid, end_ns); CREATE INDEX by_parent ON spans (parent);
                   CREATE INDEX by_launch ON device_ops (launch_ns); CREATE INDEX by_id ON spans (id);
                   CREATE INDEX by_correlation ON spans (correlation); PRAGMA automatic_index = 0";
    plain.execute_batch(indexes).unwrap();
    for sql in [
        "SELECT name, file, count(*), group_concat(self_ns) FROM spans GROUP BY name, file",
        "SELECT lower(name), count(*), avg(end_ns - start_ns), max(parent) FROM spans GROUP BY 1",
        "SELECT stream, total(bytes), avg(bytes), count(bytes) FROM device_ops GROUP BY 1",
        "SELECT start_ns FROM spans WHERE name = 'step' ORDER BY start_ns DESC LIMIT 5",
        "SELECT c.name, p.name, count(*) FROM spans c JOIN spans p ON p.id = c.parent GROUP BY 1, 2",
        "SELECT sum((SELECT sum(c.self_ns) FROM spans c WHERE c.parent = p.id)) FROM spans p",
        "SELECT sum(s.self_ns * o.stream) FROM (SELECT * FROM device_ops ORDER BY name LIMIT -1) o
         CROSS JOIN spans s ON s.correlation = o.correlation",
        "SELECT s.name, count(*) FROM spans s CROSS JOIN device_ops o ON o.launch_tid = s.tid
         AND o.launch_ns BETWEEN s.start_ns AND s.end_ns WHERE s.name LIKE '%.forward' GROUP BY 1",
        "SELECT sum(o.start_ns - (SELECT max(end_ns) FROM spans s WHERE s.tid = o.launch_tid
         AND s.end_ns < o.start_ns)) FROM device_ops o",
    ] {
        let statement = Statement {
            sql: sql.into(),
            is_ordered: true,
        };

        assert!(compare(&trace, &plain, &statement) > 0);
    }
}

#[test]
fn a_table_takes_over_filters_limits_and_groups_and_the_smaller_side_drives_a_join() {
    let trace = traces::trace(3, 1000);
    for (sql, steps) in [
        (
            "FROM spans WHERE name GLOB '*ward' AND tid = 1 LIMIT 3",
            &["filter by tid, name; limit 3"][..],
        ),
        ("FROM spans GROUP BY name", &["sort by name"]),
        (
            ", count(*) FROM spans GROUP BY name",
            &["sum up each block"],
        ),
        ("FROM spans WHERE id IN (1, 2)", &["look up by id"]),
        (
            "FROM spans s JOIN device_ops o USING (correlation) GROUP BY o.name",
            &["SCAN o", "look up by correlation", "B-TREE"],
        ),
        (
            "FROM spans s JOIN device_ops o USING (correlation) WHERE s.name = 'step'",
            &["SCAN s", "look up by correlation"],
        ),
    ] {
        let plan = lines(
            &trace,
            &format!("EXPLAIN QUERY PLAN SELECT 1 {sql}"),
            MEMORY_BYTES,
        );
        let is_expected = plan
            .iter()
            .zip(steps)
            .all(|(line, step)| line.contains(step));
        assert!(is_expected && plan.len() == steps.len(), "{sql}: {plan:#?}");
    }
}

#[test]
fn a_sum_that_overflows_within_a_block_fails() {
    let sql = "SELECT sum(bytes) FROM device_ops WHERE bytes > 0";
    let outcome = run(
        &traces::trace(1, 1000),
        sql,
        None,
        MEMORY_BYTES,
        &mut Lines::default(),
    );
    assert!(
        outcome
            .unwrap_err()
            .to_string()
            .contains("integer overflow")
    );
}

#[test]
fn a_halt_stops_a_sort_and_a_scan_that_finds_nothing() {
    let trace = traces::trace(8, 10);
    for sql in [
        "SELECT name FROM spans GROUP BY name",
        "SELECT 1 FROM spans WHERE depth = 99",
    ] {
        let calls = AtomicUsize::new(0);
        let halt = Arc::new(move || calls.fetch_add(1, Relaxed) > 3);
        let outcome = query_until(&trace, sql, halt, &mut Lines::default());
        assert!(matches!(outcome, Err(Error::Halted)), "{sql}");
    }
}
