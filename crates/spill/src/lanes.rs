//! A stable sort of many lanes, for rows that come nearly in order. Each block is sorted by itself
//! and added to its lane's one run. Only the few rows that belong in an earlier block go through a
//! [`Sorter`]. Another thread sorts, writes and reads the blocks, which is near half of the work.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use serde::{Deserialize, Serialize};

use crate::{Block, Keyed, Sorted, Sorter, Spool};

const BLOCK_ROWS: usize = 4096;
/// Over all lanes.
const MAX_PENDING_ROWS: usize = 64 * BLOCK_ROWS;
const BLOCKS_IN_FLIGHT: usize = 8;

struct Lane<T: Keyed> {
    pending: Vec<T>,
    blocks: Vec<Block>,
    last_key: Option<T::Key>,
}

#[derive(Serialize, Deserialize)]
struct Straggler<T>(usize, T);

impl<T: Keyed> Keyed for Straggler<T> {
    type Key = (usize, T::Key);

    fn key(&self) -> Self::Key {
        (self.0, self.1.key())
    }
}

/// Has each block's lane too.
type Written = (Spool, Vec<(usize, Block)>);

struct Writer<T> {
    blocks: SyncSender<(usize, Vec<T>)>,
    thread: JoinHandle<io::Result<Written>>,
}

impl<T: Keyed + Send + 'static> Writer<T> {
    fn start() -> io::Result<Self> {
        let (blocks, received) = sync_channel::<(usize, Vec<T>)>(BLOCKS_IN_FLIGHT);
        let thread = thread::Builder::new().spawn(move || {
            let (mut spool, mut written) = Written::default();
            for (lane, mut rows) in received {
                rows.sort_by_key(T::key);
                written.push((lane, spool.write(&rows)?));
            }
            Ok((spool, written))
        })?;
        Ok(Self { blocks, thread })
    }

    fn finish(self) -> io::Result<Written> {
        drop(self.blocks);
        self.thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

pub struct Lanes<T: Keyed> {
    block_rows: usize,
    lanes: Vec<Lane<T>>,
    pending_rows: usize,
    writer: Option<Writer<T>>,
    stragglers: Sorter<Straggler<T>>,
}

impl<T: Keyed> Default for Lanes<T> {
    fn default() -> Self {
        Self {
            block_rows: BLOCK_ROWS,
            lanes: Vec::new(),
            pending_rows: 0,
            writer: None,
            stragglers: Sorter::default(),
        }
    }
}

impl<T: Keyed + Send + 'static> Lanes<T> {
    /// Returns its number, from 0.
    pub fn add_lane(&mut self) -> usize {
        self.lanes.push(Lane {
            pending: Vec::new(),
            blocks: Vec::new(),
            last_key: None,
        });
        self.lanes.len() - 1
    }

    #[inline]
    pub fn push(&mut self, number: usize, row: T) -> io::Result<()> {
        let lane = &mut self.lanes[number];
        if lane.last_key.as_ref().is_some_and(|last| row.key() < *last) {
            return self.stragglers.push(Straggler(number, row));
        }
        lane.pending.push(row);
        self.pending_rows += 1;
        if lane.pending.len() == self.block_rows {
            self.flush(number)
        } else if self.pending_rows >= MAX_PENDING_ROWS {
            (0..self.lanes.len()).try_for_each(|number| self.flush(number))
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, number: usize) -> io::Result<()> {
        let lane = &mut self.lanes[number];
        let Some(last_key) = lane.pending.iter().map(T::key).max() else {
            return Ok(());
        };
        let rows = std::mem::take(&mut lane.pending);
        lane.last_key = Some(last_key);
        self.pending_rows -= rows.len();
        let writer = self.writer.take().map_or_else(Writer::start, Ok)?;
        match writer.blocks.send((number, rows)) {
            Ok(()) => self.writer = Some(writer),
            // It stops early only if it fails.
            Err(_) => _ = writer.finish()?,
        }
        Ok(())
    }

    pub fn into_sorted(mut self) -> io::Result<SortedLanes<T>> {
        let (spool, written) = self
            .writer
            .map(Writer::finish)
            .transpose()?
            .unwrap_or_default();
        written
            .into_iter()
            .for_each(|(lane, block)| self.lanes[lane].blocks.push(block));
        Ok(SortedLanes {
            lanes: self.lanes.into_iter().enumerate(),
            spool,
            stragglers: self.stragglers.into_sorted()?,
        })
    }
}

pub struct SortedLanes<T: Keyed> {
    lanes: std::iter::Enumerate<std::vec::IntoIter<Lane<T>>>,
    spool: Spool,
    stragglers: Sorted<Straggler<T>>,
}

impl<T: Keyed + Send> SortedLanes<T> {
    /// Gives the rows of the next lane.
    pub fn drain_lane(&mut self, mut take: impl FnMut(T) -> io::Result<()>) -> io::Result<()> {
        let Some((
            number,
            Lane {
                mut pending,
                blocks,
                ..
            },
        )) = self.lanes.next()
        else {
            return Ok(());
        };
        pending.sort_by_key(T::key);
        let spool = &self.spool;
        let stragglers = &mut self.stragglers;
        thread::scope(|scope| {
            let (sender, received) = sync_channel(BLOCKS_IN_FLIGHT);
            let has_blocks = !blocks.is_empty();
            let read = move || {
                blocks
                    .into_iter()
                    .all(|block| sender.send(spool.read(block)).is_ok())
            };
            if has_blocks {
                thread::Builder::new().spawn_scoped(scope, read)?;
            } else {
                drop(read);
            }
            for rows in received.into_iter().chain([Ok(pending)]) {
                for row in rows? {
                    // Each straggler precedes some row of the run, so none is left at the end.
                    while stragglers
                        .next_key()
                        .is_some_and(|(lane, key)| *lane == number && *key < row.key())
                        && let Some(Straggler(_, straggler)) = stragglers.pop()?
                    {
                        take(straggler)?;
                    }
                    take(row)?;
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
            #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

            #[test]
            fn each_lane_sorts_as_memory_does(mut rows in prop::collection::vec((0..3_usize, any::<(u8, u16)>()), 0..2000), block_rows in 1..300_usize) {
                let mut lanes = Lanes { block_rows, ..Lanes::default() };
                (0..3).for_each(|_| _ = lanes.add_lane());
                rows.iter().try_for_each(|(lane, row)| lanes.push(*lane, *row))?;
    let mut lanes = lanes.into_sorted()?;
    let mut sorted = Vec::new();
                for lane in 0..3 {
                    lanes.drain_lane(|row| {
                        sorted.push((lane, row));
                        Ok(())
                    })?;
                }
                rows.sort_by_key(|(lane, row)| (*lane, row.key()));
                prop_assert_eq!(sorted, rows);
            }
        }
}
