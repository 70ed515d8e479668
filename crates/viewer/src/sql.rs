//! The SQL box: the first rows of a query, within a time limit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lanescope_model::table::Cell;
use lanescope_sql as sql;
use lanescope_store::Trace;
use serde::Serialize;
use serde_json::{Value, json};

use crate::time::MAX_TIME_NS;

const MAX_ROWS: usize = 2000;
const MAX_BYTES: usize = 8 << 20;

#[derive(Default, Serialize)]
pub struct Answer {
    columns: Vec<String>,
    rows: Vec<Vec<Value>>,
    is_cut: bool,
    #[serde(skip)]
    bytes: usize,
}

/// Why a query ended before its last row.
pub enum Stop {
    /// The answer is full.
    Enough,
    Failed(sql::Error),
}

impl From<sql::Error> for Stop {
    fn from(error: sql::Error) -> Self {
        Self::Failed(error)
    }
}

/// Runs one query at a time. A query stops for a newer one, at its time limit, or when its client
/// has left.
#[derive(Default)]
pub struct Runner {
    newest: Arc<AtomicU64>,
    running: Mutex<()>,
}

impl Runner {
    pub fn query(
        &self,
        trace: &Trace,
        sql: &str,
        time_limit: Duration,
        is_abandoned: Arc<AtomicBool>,
    ) -> Result<Answer, sql::Error> {
        let number = self.newest.fetch_add(1, Relaxed) + 1;
        let newest = self.newest.clone();
        let _running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        let halt = move || {
            newest.load(Relaxed) != number
                || is_abandoned.load(Relaxed)
                || started.elapsed() > time_limit
        };
        let mut answer = Answer::default();
        match sql::query_until(trace, sql, Arc::new(halt), &mut answer) {
            Ok(()) => Ok(answer),
            Err(Stop::Enough) => Ok(Answer {
                is_cut: true,
                ..answer
            }),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

impl sql::Sink for Answer {
    type Error = Stop;

    fn columns(&mut self, names: &[&str]) -> Result<(), Stop> {
        self.columns = names.iter().map(|name| name.to_string()).collect();
        Ok(())
    }

    fn row(&mut self, cells: &[Cell]) -> Result<(), Stop> {
        let size = |cell: &Cell| {
            size_of::<Value>()
                + if let Cell::Text(text) = cell {
                    text.len()
                } else {
                    0
                }
        };
        self.bytes += cells.iter().map(size).sum::<usize>();
        if self.rows.len() == MAX_ROWS || self.bytes > MAX_BYTES {
            return Err(Stop::Enough);
        }
        let value = |cell: &Cell| match cell {
            Cell::Null => Value::Null,
            // JavaScript would round an integer this large.
            Cell::Integer(value) if value.unsigned_abs() > MAX_TIME_NS as u64 => {
                json!({"digits": value.to_string()})
            }
            Cell::Integer(value) => json!(value),
            Cell::Real(value) if value.is_finite() => json!(value),
            Cell::Real(value) => json!(value.to_string()),
            Cell::Text(text) => json!(text),
        };
        self.rows.push(cells.iter().map(value).collect());
        Ok(())
    }
}
