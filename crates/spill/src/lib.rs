//! Rows that need not fit in memory. The files have no name, so even a kill leaves nothing behind.

#![forbid(unsafe_code)]

mod interner;
mod lanes;
mod list;
mod scratch;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::interner::Interner;
pub use self::lanes::{Lanes, SortedLanes};
pub use self::list::{Cursor, List};
pub use self::scratch::{Place, ScratchFile};

pub const BLOCK_ROWS: usize = 1024;
const RUN_ROWS: usize = 128 * BLOCK_ROWS;

/// Where a list of rows lies in a [`Spool`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Block {
    offset: u64,
    len: usize,
}

/// A temporary file of lists of rows, each of which can be read back by its [`Block`].
#[derive(Default)]
pub struct Spool(ScratchFile);

/// An output for postcard. Its own calls `memcpy` for each field, which takes most of a sort's
/// time.
pub struct Bytes(pub Vec<u8>);

impl postcard::ser_flavors::Flavor for Bytes {
    type Output = Vec<u8>;

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        const LONGEST_VARINT: usize = 10;
        match bytes.len() {
            ..=LONGEST_VARINT => bytes.iter().for_each(|byte| self.0.push(*byte)),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<Vec<u8>> {
        Ok(self.0)
    }
}

impl Spool {
    pub fn write(&mut self, rows: &[impl Serialize]) -> io::Result<Block> {
        let bytes =
            postcard::serialize_with_flavor(rows, Bytes(Vec::with_capacity(size_of_val(rows) / 2)))
                .map_err(io::Error::other)?;
        Ok(Block {
            offset: self.0.append(&bytes)?,
            len: bytes.len(),
        })
    }

    pub fn read<T: DeserializeOwned>(&self, block: Block) -> io::Result<Vec<T>> {
        let bytes = self.0.read(block.offset, block.len as u64)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}

pub trait Keyed: Serialize + DeserializeOwned {
    type Key: Ord;
    fn key(&self) -> Self::Key;
}

/// A stable external merge sort.
pub struct Sorter<T> {
    run_rows: usize,
    pending: Vec<T>,
    runs: Vec<Run<T>>,
    /// The sorter's own file comes first, and then those of the sorters that it has absorbed.
    spools: Vec<Spool>,
}

struct Run<T> {
    rows: std::vec::IntoIter<T>,
    blocks: std::vec::IntoIter<Block>,
    /// Which of the spools holds its blocks.
    spool: usize,
}

impl<T: Keyed> Run<T> {
    fn next_key(&mut self, spools: &[Spool]) -> io::Result<Option<T::Key>> {
        if self.rows.len() == 0
            && let Some(block) = self.blocks.next()
        {
            self.rows = spools[self.spool].read(block)?.into_iter();
        }
        Ok(self.rows.as_slice().first().map(T::key))
    }
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self {
            run_rows: RUN_ROWS,
            pending: Vec::new(),
            runs: Vec::new(),
            spools: vec![Spool::default()],
        }
    }
}

impl<T: Keyed> Sorter<T> {
    pub fn push(&mut self, row: T) -> io::Result<()> {
        if self.pending.len() >= self.run_rows {
            self.sort_pending();
            let blocks = self
                .pending
                .chunks(BLOCK_ROWS)
                .map(|rows| self.spools[0].write(rows));
            let blocks = blocks.collect::<io::Result<Vec<_>>>()?.into_iter();
            self.runs.push(Run {
                rows: Default::default(),
                blocks,
                spool: 0,
            });
            self.pending.clear();
        }
        self.pending.push(row);
        Ok(())
    }

    /// Takes over the rows of another sorter, without copying those that it has written out.
    pub fn absorb(&mut self, mut other: Self) {
        let first = self.spools.len();
        self.runs.extend(other.runs.into_iter().map(|run| Run {
            spool: first + run.spool,
            ..run
        }));
        self.spools.append(&mut other.spools);
        self.pending.append(&mut other.pending);
    }

    fn sort_pending(&mut self) {
        if !self.pending.is_sorted_by_key(T::key) {
            self.pending.sort_by_cached_key(T::key);
        }
    }

    pub fn into_sorted(mut self) -> io::Result<Sorted<T>> {
        self.sort_pending();
        self.runs.push(Run {
            rows: self.pending.into_iter(),
            blocks: Default::default(),
            spool: 0,
        });
        let mut heads = BinaryHeap::new();
        for (index, run) in self.runs.iter_mut().enumerate() {
            heads.extend(run.next_key(&self.spools)?.map(|key| Reverse((key, index))));
        }
        Ok(Sorted {
            runs: self.runs,
            heads,
            spools: self.spools,
        })
    }

    pub fn drain(self, mut take: impl FnMut(T) -> io::Result<()>) -> io::Result<()> {
        let mut sorted = self.into_sorted()?;
        while let Some(row) = sorted.pop()? {
            take(row)?;
        }
        Ok(())
    }
}

pub struct Sorted<T: Keyed> {
    runs: Vec<Run<T>>,
    heads: BinaryHeap<Reverse<(T::Key, usize)>>,
    spools: Vec<Spool>,
}

impl<T: Keyed> Sorted<T> {
    /// Returns the key of the row that [`Self::pop`] will give.
    pub fn next_key(&self) -> Option<&T::Key> {
        self.heads.peek().map(|Reverse((key, _))| key)
    }

    pub fn pop(&mut self) -> io::Result<Option<T>> {
        let Some(mut head) = self.heads.peek_mut() else {
            return Ok(None);
        };
        let run = &mut self.runs[head.0.1];
        let row = run.rows.next();
        // In place, since the same run mostly has the next row too.
        match run.next_key(&self.spools)? {
            Some(key) => head.0.0 = key,
            None => _ = PeekMut::pop(head),
        }
        Ok(row)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl Keyed for (u8, u16) {
        type Key = u8;
        fn key(&self) -> u8 {
            self.0
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn spilling_sorts_as_memory_does(mut rows in prop::collection::vec(any::<(u8, u16)>(), 0..5000), run_rows in 1..2500_usize) {
            let mut sorter = Sorter { run_rows, ..Sorter::default() };
            rows.iter().try_for_each(|row| sorter.push(*row))?;
            let mut sorted = Vec::new();
            sorter.drain(|row| {
                sorted.push(row);
                Ok(())
            })?;
            rows.sort_by_key(Keyed::key);
            prop_assert_eq!(sorted, rows);
        }
    }
}
