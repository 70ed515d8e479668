//! Random statements. Each has one right result, but for the order of rows that it leaves open.

use fastrand::Rng;
use rusqlite::Connection;

const TABLES: [(&str, &str); 6] = [
    (
        "spans",
        "process tid kind name start_ns end_ns depth file line correlation self_ns id parent",
    ),
    (
        "device_ops",
        "process name stream start_ns end_ns bytes correlation file launch_tid launch_ns",
    ),
    ("counters", "process name time_ns value"),
    ("threads", "process tid name"),
    ("losses", "process reason count"),
    ("processes", "process parent command start_ns"),
];
const ODD_VALUES: [&str; 20] = [
    "NULL",
    "5",
    "'5'",
    "' 5'",
    "'5.0'",
    "'5x'",
    "'step'",
    "'STEP'",
    "''",
    "x'35'",
    "0.5",
    "-0.0",
    "1e999",
    "-1e999",
    "9223372036854775807",
    "-9223372036854775808",
    "9223372036854775808.0",
    "9007199254740993",
    "CAST(5 AS TEXT)",
    "CAST('5' AS INTEGER)",
];
const PATTERNS: [&str; 9] = [
    "'step'",
    "'st%'",
    "'st*'",
    "'%.forward'",
    "'5%'",
    "'5*'",
    "'_'",
    "'[a-s]*'",
    "'a%b'",
];
const COMPARISONS: [&str; 11] = [
    "=", "=", "=", "=", "<", "<=", ">", ">=", "!=", "IS", "IS NOT",
];

/// A table under an alias.
#[derive(Clone, Copy)]
struct Source {
    table: &'static str,
    columns: &'static str,
    alias: char,
}

pub struct Statements<'a> {
    random: Rng,
    /// Supplies values that the tables really hold.
    plain: &'a Connection,
}

pub struct Statement {
    pub sql: String,
    pub is_ordered: bool,
}

impl<'a> Statements<'a> {
    pub fn new(seed: u64, plain: &'a Connection) -> Self {
        let random = Rng::with_seed(seed);
        Self { random, plain }
    }

    pub fn next(&mut self) -> Statement {
        let a = self.source('a');
        let b = self.source('b');
        let from = format!("FROM {} a WHERE {}", a.table, self.conditions(a));
        let keys = [self.column(a), self.column(a)][..self.random.usize(1..3)].to_vec();
        let listed = keys.join(", ");
        let directed = keys
            .iter()
            .map(|key| format!("{key} {}", self.pick(&["", "DESC"])));
        let order = directed.collect::<Vec<_>>().join(", ");
        let limit = self.pick(&[
            "",
            "LIMIT 0",
            "LIMIT 1",
            "LIMIT 7",
            "LIMIT 3 OFFSET 5",
            "LIMIT -1",
        ]);
        let other = self.column(a);
        let sums = format!("count(*), sum(a.rowid), min({other}), max({other})");
        let link = self.link(a, b);
        let inner = format!("FROM {} b WHERE {link} AND {}", b.table, self.conditions(b));
        let key = self.column(b);
        let ordered = |sql| Statement {
            sql,
            is_ordered: true,
        };
        let unordered = |sql| Statement {
            sql,
            is_ordered: false,
        };
        match self.random.u32(..17) {
            0 | 1 => unordered(format!("SELECT rowid, * {from}")),
            2 => ordered(format!("SELECT {listed} {from} ORDER BY {order} {limit}")),
            3 => unordered(format!("SELECT {listed}, {sums} {from} GROUP BY {listed}")),
            4 => ordered(format!(
                "SELECT {listed}, {sums} {from} GROUP BY {listed} ORDER BY {order} {limit}"
            )),
            5 => unordered(format!("SELECT DISTINCT {listed} {from}")),
            6 => ordered(format!(
                "SELECT DISTINCT {listed} {from} ORDER BY {order} {limit}"
            )),
            7 => unordered(format!(
                "SELECT count(*), count(DISTINCT {other}) FROM (SELECT * {from} ORDER BY {other} {limit}) a"
            )),
            8 => unordered(format!(
                "SELECT rowid, rank() OVER (PARTITION BY {other} ORDER BY {order}) {from}"
            )),
            9 => unordered(format!(
                "SELECT rowid, (SELECT count(*) {inner}), (SELECT max({key}) {inner}) {from}"
            )),
            11 => unordered(format!("SELECT {} {from}", self.simple_sums(a))),
            12 | 13 => unordered(format!(
                "SELECT {listed}, {} {from} GROUP BY {listed} HAVING count(*) != 2",
                self.simple_sums(a)
            )),
            10 => {
                let bound = format!("{key} {} {other}", self.pick(&["<", "<=", ">", ">="]));
                let direction = self.pick(&["", "DESC"]);
                let nearest =
                    format!("SELECT {key} {inner} AND {bound} ORDER BY {key} {direction} LIMIT 1");
                let commonest =
                    format!("SELECT count(*) {inner} GROUP BY {key} ORDER BY {key} DESC");
                unordered(format!("SELECT rowid, ({nearest}), ({commonest}) {from}"))
            }
            _ => {
                let join = self.pick(&["JOIN", "JOIN", "CROSS JOIN", "LEFT JOIN", "FULL JOIN"]);
                let on = self.conditions(b);
                let conditions = self.conditions(a);
                unordered(format!(
                    "SELECT {listed}, {sums}, sum(b.rowid), sum(a.rowid * b.rowid) FROM {} a {join} {} b \
                     ON {link} AND {on} WHERE {conditions} GROUP BY {listed}",
                    a.table, b.table
                ))
            }
        }
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.usize(..choices.len())]
    }

    fn source(&mut self, alias: char) -> Source {
        let (table, columns) = TABLES[[0, 0, 0, 0, 1, 1, 2, 3, 4, 5][self.random.usize(..10)]];
        Source {
            table,
            columns,
            alias,
        }
    }

    fn column(&mut self, source: Source) -> String {
        let name = self.pick(&source.columns.split(' ').collect::<Vec<_>>());
        format!("{}.{name}", source.alias)
    }

    /// Aggregates that are worked out for each block.
    fn simple_sums(&mut self, source: Source) -> String {
        let operands: &[_] = match source.table {
            "spans" => &[
                "a.self_ns",
                "line",
                "parent",
                "correlation",
                "end_ns - a.start_ns",
            ],
            "device_ops" => &["stream", "launch_tid", "start_ns - launch_ns"],
            _ => &["process"],
        };
        let calls = [(); 2].map(|()| {
            let function = self.pick(&["count", "sum", "total", "avg", "min", "max"]);
            format!("{function}({})", self.pick(operands))
        });
        calls[..self.random.usize(1..3)].join(", ")
    }

    fn collation(&mut self) -> &'static str {
        self.pick(&["", "", "", "", "", "", " COLLATE NOCASE", " COLLATE RTRIM"])
    }

    fn value(&mut self, source: Source, column: &str) -> String {
        let Source { table, alias, .. } = source;
        let sql = format!(
            "SELECT replace(quote({column}), 'Inf', '1e999') FROM {table} {alias} \
             WHERE rowid = 1 + ? % (SELECT max(rowid) FROM {table})"
        );
        let held = self
            .plain
            .query_row(&sql, [self.random.u16(..)], |row| row.get(0));
        let held: String = held.unwrap();
        match self.random.u32(..12) {
            0 | 1 => self.pick(&ODD_VALUES).into(),
            2 => format!("(SELECT {})", self.pick(&ODD_VALUES)),
            3 => format!("(SELECT {held})"),
            4 => format!("{held} + 0.5"),
            5 if !held.contains('\'') => format!("'{held}'"),
            _ => held,
        }
    }

    fn conditions(&mut self, source: Source) -> String {
        let count = self.random.usize(..3);
        let conditions: Vec<_> = (0..count).map(|_| self.condition(source)).collect();
        if count == 0 {
            "1".into()
        } else {
            conditions.join(" AND ")
        }
    }

    fn condition(&mut self, source: Source) -> String {
        let column = self.column(source);
        let [first, second] = [(); 2].map(|()| self.value(source, &column));
        let collation = self.collation();
        match self.random.u32(..14) {
            0 => format!("{column} {} NULL", self.pick(&["IS", "IS NOT"])),
            1 => format!("{column} BETWEEN {first} AND {second}"),
            2 | 3 => format!("{column}{collation} IN ({first}, {second}, {first})"),
            4 => {
                let other = self.source('c');
                let member = self.column(other);
                format!(
                    "{column} IN (SELECT {member}{collation} FROM {} c WHERE rowid % 7 = 1)",
                    other.table
                )
            }
            5 => format!(
                "{column} {} {}",
                self.pick(&["LIKE", "GLOB", "NOT LIKE"]),
                self.pick(&PATTERNS)
            ),
            6 => format!("({} OR {})", self.condition(source), self.condition(source)),
            7 => format!(
                "({column}, {}.process) {} ({first}, 2)",
                source.alias,
                self.pick(&COMPARISONS)
            ),
            8 => format!("{first}{collation} {} {column}", self.pick(&COMPARISONS)),
            _ => format!("{column} {} {first}{collation}", self.pick(&COMPARISONS)),
        }
    }

    /// Ties the rows of `b` to those of `a`, mostly by columns of one name.
    fn link(&mut self, a: Source, b: Source) -> String {
        let terms = (0..self.random.usize(1..4)).map(|_| {
            let inner = self.column(b);
            let name = &inner[2..];
            let outer = match name {
                "id" if a.table == "spans" && self.random.bool() => "a.parent".into(),
                "parent" if a.table == "spans" && self.random.bool() => "a.id".into(),
                _ if a.columns.split(' ').any(|own| own == name) && self.random.u32(..4) > 0 => {
                    format!("a.{name}")
                }
                _ => self.column(a),
            };
            match self.random.u32(..8) {
                0 => format!("{inner} BETWEEN {outer} AND {outer} + 30"),
                1 => format!("{inner} IN ({outer}, {outer} + 1)"),
                _ => format!(
                    "{inner} {} {outer}{}",
                    self.pick(&COMPARISONS),
                    self.collation()
                ),
            }
        });
        terms.collect::<Vec<_>>().join(" AND ")
    }
}
