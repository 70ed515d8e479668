//! A process's exact counts, kept from one pass to the next, since they may come long before or
//! after their op.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use lanescope_model::{Batch, Metric};
use lanescope_spill::{BLOCK_ROWS, Block, Keyed, Sorter, Spool};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Value {
    correlation: u64,
    dispatch: u64,
    counter: usize,
    value: f64,
}

impl Keyed for Value {
    type Key = u64;

    fn key(&self) -> u64 {
        self.correlation
    }
}

/// [`BLOCK_ROWS`] values in the file, or fewer in the last page.
struct Page {
    block: Block,
    last_correlation: u64,
}

/// One counter's value for one dispatch.
pub struct Count<'a> {
    /// The counter's place among the `counters`, from 1.
    pub id: usize,
    pub name: &'a str,
    pub value: f64,
}

/// The values lie in a file, sorted by correlation, and are found by their position in it.
#[derive(Default)]
pub struct Counts {
    /// Each hardware counter, with the device that it was counted on.
    pub counters: Vec<(Arc<Metric>, Arc<str>)>,
    unsorted: Sorter<Value>,
    spool: Spool,
    pages: Vec<Page>,
    /// The number and the values of the page that was read last. Ops come about in the order of
    /// their launches.
    current: RefCell<Option<(usize, Vec<Value>)>>,
}

/// How far each launch of several dispatches has got in a pass.
pub type Progress = FxHashMap<u64, usize>;

impl Counts {
    /// Adds a batch's values. One with no op is skipped: AMD's formats have no place for it, and it
    /// is carried as a record instead.
    pub fn add(&mut self, batch: &Batch) -> io::Result<()> {
        for row in &batch.kernel_metrics {
            let is_same = |(metric, device): &(Arc<Metric>, Arc<str>)| {
                metric.name == row.metric.name && *device == row.device
            };
            let known = self.counters.iter().position(is_same);
            self.counters.extend(
                known
                    .is_none()
                    .then(|| (row.metric.clone(), row.device.clone())),
            );
            let counter = known.map_or(self.counters.len(), |position| position + 1);
            if let Some(correlation) = row.correlation {
                self.unsorted.push(Value {
                    correlation,
                    dispatch: row.dispatch,
                    counter,
                    value: row.value,
                })?;
            }
        }
        Ok(())
    }

    /// Sorts the values into the file. Call it once, after the last [`Self::add`].
    pub fn sort(&mut self) -> io::Result<()> {
        let mut sorted = std::mem::take(&mut self.unsorted).into_sorted()?;
        loop {
            let page = std::iter::from_fn(|| sorted.pop().transpose()).take(BLOCK_ROWS);
            let page = page.collect::<io::Result<Vec<_>>>()?;
            let Some(last) = page.last() else {
                return Ok(());
            };
            self.pages.push(Page {
                last_correlation: last.correlation,
                block: self.spool.write(&page)?,
            });
        }
    }

    /// Calls `read` with one page's values. Returns `None` past the last page.
    fn in_page<T>(&self, number: usize, read: impl FnOnce(&[Value]) -> T) -> io::Result<Option<T>> {
        let Some(page) = self.pages.get(number) else {
            return Ok(None);
        };
        let mut current = self.current.borrow_mut();
        let (_, values) = match current.take().filter(|(held, _)| *held == number) {
            Some(held) => current.insert(held),
            None => current.insert((number, self.spool.read(page.block)?)),
        };
        Ok(Some(read(values)))
    }

    fn value(&self, position: usize) -> io::Result<Option<Value>> {
        Ok(self
            .in_page(position / BLOCK_ROWS, |values| {
                values.get(position % BLOCK_ROWS).copied()
            })?
            .flatten())
    }

    fn first_of(&self, correlation: u64) -> io::Result<usize> {
        let page = self
            .pages
            .partition_point(|page| page.last_correlation < correlation);
        let within = self.in_page(page, |values| {
            values.partition_point(|value| value.correlation < correlation)
        })?;
        Ok(page * BLOCK_ROWS + within.unwrap_or(0))
    }

    /// Gives the positions of the values of a launch's next dispatch.
    pub fn next_of(&self, correlation: u64, progress: &mut Progress) -> io::Result<Range<usize>> {
        let start = progress
            .get(&correlation)
            .map_or_else(|| self.first_of(correlation), |start| Ok(*start))?;
        let dispatch_at = |position| -> io::Result<Option<u64>> {
            let value = self
                .value(position)?
                .filter(|value| value.correlation == correlation);
            Ok(value.map(|value| value.dispatch))
        };
        let dispatch = dispatch_at(start)?;
        let mut end = start;
        while dispatch.is_some() && dispatch_at(end)? == dispatch {
            end += 1;
        }
        if progress.contains_key(&correlation) || dispatch_at(end)?.is_some() {
            progress.insert(correlation, end);
        }
        Ok(start..end)
    }

    /// Reads the values between two positions that [`Self::next_of`] gave.
    pub fn at(&self, (start, end): (usize, usize)) -> io::Result<Vec<Count<'_>>> {
        let count = |Value { counter, value, .. }| Count {
            id: counter,
            name: &self.counters[counter - 1].0.name,
            value,
        };
        (start..end)
            .filter_map(|position| self.value(position).transpose())
            .map(|value| value.map(count))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use lanescope_model::{KernelMetric, Role, SiteRef, Summing};

    use super::*;

    #[test]
    fn each_dispatch_finds_its_values_across_pages() {
        let metric = |name: &str| {
            Arc::new(Metric {
                name: name.into(),
                unit: None,
                summing: Summing::Sum,
                role: Role::Other,
            })
        };
        let metrics = ["a", "b", "c"].map(metric);
        let row = |dispatch: u64, metric: &Arc<Metric>| KernelMetric {
            device: "0".into(),
            dispatch,
            kernel: SiteRef::UNKNOWN,
            // Each launch has two dispatches, and the launches come in reverse.
            correlation: Some(1000 - dispatch / 2),
            metric: metric.clone(),
            value: dispatch as f64,
        };
        let rows =
            (0..2000).flat_map(|dispatch| metrics.iter().map(move |metric| row(dispatch, metric)));
        let mut counts = Counts::default();
        counts
            .add(&Batch {
                kernel_metrics: rows.collect(),
                ..Batch::default()
            })
            .unwrap();
        counts.sort().unwrap();
        let mut progress = Progress::default();
        for dispatch in 0..2000 {
            let range = counts.next_of(1000 - dispatch / 2, &mut progress).unwrap();
            let found = counts.at((range.start, range.end)).unwrap();
            let found: Vec<_> = found
                .iter()
                .map(|count| (count.name, count.value))
                .collect();
            assert_eq!(found, ["a", "b", "c"].map(|name| (name, dispatch as f64)));
        }
        assert!(counts.next_of(5000, &mut progress).unwrap().is_empty());
    }
}
