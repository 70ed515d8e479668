//! The metrics, under Score-P's names, and their two files. An index lists the nodes that have
//! values, and the data has a row for each of those, with a value for every location.

use std::io::{self, Write};

use lanescope_analysis::call_tree::ROOT;
use lanescope_spill::{Keyed, Sorter};
use serde::{Deserialize, Serialize};

use super::Profile;
use crate::profile::measure::Cell;

pub struct Metric {
    pub name: &'static str,
    pub title: &'static str,
    pub is_inclusive: bool,
    pub data_type: &'static str,
    pub unit: &'static str,
    /// Gives the bits of a cell's value, which is a `u64` or an `f64` as `data_type` says.
    value: fn(&Cell) -> u64,
}

const fn count(
    name: &'static str,
    title: &'static str,
    unit: &'static str,
    value: fn(&Cell) -> u64,
) -> Metric {
    Metric {
        name,
        title,
        is_inclusive: false,
        data_type: "UINT64",
        unit,
        value,
    }
}

const fn time(
    name: &'static str,
    title: &'static str,
    data_type: &'static str,
    value: fn(&Cell) -> u64,
) -> Metric {
    Metric {
        name,
        title,
        is_inclusive: false,
        data_type,
        unit: "sec",
        value,
    }
}

fn seconds(nanoseconds: u64) -> u64 {
    (nanoseconds as f64 / 1e9).to_bits()
}

/// A metric's place in this list is its id in the file.
pub const METRICS: [Metric; 8] = [
    count("visits", "Visits", "occ", |cell| cell.visits()),
    Metric {
        is_inclusive: true,
        ..time("time", "Time", "DOUBLE", |cell| {
            seconds(cell.inclusive.sum_ns)
        })
    },
    time("min_time", "Minimum Inclusive Time", "MINDOUBLE", |cell| {
        seconds(cell.inclusive.visits.min().unsigned_abs())
    }),
    time("max_time", "Maximum Inclusive Time", "MAXDOUBLE", |cell| {
        seconds(cell.inclusive.visits.max().unsigned_abs())
    }),
    count("bytes_sent", "Bytes sent", "bytes", |cell| cell.bytes.sent),
    count("bytes_received", "Bytes received", "bytes", |cell| {
        cell.bytes.received
    }),
    count("io_bytes_read", "I/O bytes read", "bytes", |cell| {
        cell.bytes.read
    }),
    count("io_bytes_written", "I/O bytes written", "bytes", |cell| {
        cell.bytes.written
    }),
];

const DATA_START: &[u8] = b"CUBEX.DATA";
/// An index starts with its name, a 1 that shows the byte order, the version, and the code for a
/// sparse index.
const INDEX_START: &[u8] = b"CUBEX.INDEX\x01\0\0\0\0\0\x01";

#[derive(Serialize, Deserialize)]
struct Entry {
    position: u32,
    column: u32,
    bits: u64,
}

impl Keyed for Entry {
    type Key = (u32, u32);

    fn key(&self) -> Self::Key {
        (self.position, self.column)
    }
}

/// One metric's values, with a row for each node and a column for each location.
pub struct Matrix {
    /// The nodes that have a row, each given by its place in the metric's order of the tree.
    positions: Vec<u32>,
    columns: u64,
    entries: Sorter<Entry>,
}

impl Matrix {
    /// Returns `None` for a metric that is zero everywhere, which needs no files.
    pub fn of(metric: &Metric, profile: &Profile) -> io::Result<Option<Self>> {
        let tree = &profile.tree.nodes;
        let depth_first = tree.depth_first().map(|(node, _)| node);
        // Cube stores an inclusive metric with the children of each node side by side.
        let order: Vec<_> = if metric.is_inclusive {
            let children = depth_first.flat_map(|node| tree.children(node));
            [ROOT].into_iter().chain(children).collect()
        } else {
            depth_first.collect()
        };
        let mut positions = vec![0; order.len()];
        (0..)
            .zip(&order)
            .for_each(|(position, node)| positions[*node as usize] = position);
        // Readers expect visits and times for every node.
        let mut has_row = vec![metric.unit != "bytes"; order.len()];
        let mut entries = Sorter::default();
        let mut columns = 0;
        for location in profile
            .sums
            .groups
            .iter()
            .flat_map(|group| &group.locations)
        {
            for (node, cell) in profile.sums.cells.read::<(u32, Cell)>(location.cells)? {
                let position = positions[node as usize];
                let bits = (metric.value)(&cell);
                if bits != 0 {
                    has_row[position as usize] = true;
                    entries.push(Entry {
                        position,
                        column: columns,
                        bits,
                    })?;
                }
            }
            columns += 1;
        }
        let positions: Vec<_> = (0..)
            .zip(has_row)
            .filter_map(|(position, has_row)| has_row.then_some(position))
            .collect();
        Ok((!positions.is_empty()).then_some(Self {
            positions,
            columns: columns.into(),
            entries,
        }))
    }

    pub fn index(&self) -> Vec<u8> {
        let numbers =
            std::iter::once(self.positions.len() as u32).chain(self.positions.iter().copied());
        INDEX_START
            .iter()
            .copied()
            .chain(numbers.flat_map(u32::to_le_bytes))
            .collect()
    }

    pub fn data_len(&self) -> u64 {
        DATA_START.len() as u64
            + self.positions.len() as u64 * self.columns * size_of::<u64>() as u64
    }

    pub fn write_data(self, out: &mut dyn Write) -> io::Result<()> {
        let mut entries = self.entries.into_sorted()?;
        out.write_all(DATA_START)?;
        for position in self.positions {
            for column in 0..self.columns as u32 {
                let entry = if entries.next_key() == Some(&(position, column)) {
                    entries.pop()?
                } else {
                    None
                };
                out.write_all(&entry.map_or(0, |entry| entry.bits).to_le_bytes())?;
            }
        }
        Ok(())
    }
}
