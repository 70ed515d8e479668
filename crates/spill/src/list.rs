//! A list that is only appended to, and keeps all but its first rows in a file.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Block, Spool};

/// A list this short needs no file.
const RESIDENT_ROWS: usize = 1 << 16;
/// Blocks are small, since a reader may have a cursor for each of ten thousand ranks.
const BLOCK_ROWS: usize = 128;

pub struct List<T> {
    resident: Vec<T>,
    blocks: Vec<Block>,
    /// The last rows, which do not fill a block yet.
    tail: Vec<T>,
    spool: Spool,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self {
            resident: Vec::new(),
            blocks: Vec::new(),
            tail: Vec::new(),
            spool: Spool::default(),
        }
    }
}

impl<T: Serialize> List<T> {
    pub fn len(&self) -> usize {
        self.resident.len() + self.blocks.len() * BLOCK_ROWS + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.resident.is_empty()
    }

    pub fn push(&mut self, row: T) -> io::Result<()> {
        if self.resident.len() < RESIDENT_ROWS {
            self.resident.push(row);
            return Ok(());
        }
        if self.tail.len() == BLOCK_ROWS {
            self.blocks.push(self.spool.write(&self.tail)?);
            self.tail.clear();
        }
        self.tail.push(row);
        Ok(())
    }

    /// Empties the list, and keeps its memory for the next rows.
    pub fn clear(&mut self) {
        self.resident.clear();
        self.blocks.clear();
        self.tail.clear();
        self.spool = Spool::default();
    }
}

/// Reads one [`List`]. It keeps the last block that it read, so rows that lie close together are
/// cheap.
pub struct Cursor<T> {
    block: Option<usize>,
    rows: Vec<T>,
}

impl<T> Default for Cursor<T> {
    fn default() -> Self {
        Self {
            block: None,
            rows: Vec::new(),
        }
    }
}

impl<T: DeserializeOwned> Cursor<T> {
    /// Panics if the index is past the list's end.
    #[inline]
    pub fn get<'a>(&'a mut self, list: &'a List<T>, index: usize) -> io::Result<&'a T> {
        let Some(index) = index.checked_sub(RESIDENT_ROWS) else {
            return Ok(&list.resident[index]);
        };
        let number = index / BLOCK_ROWS;
        let Some(block) = list.blocks.get(number) else {
            return Ok(&list.tail[index - list.blocks.len() * BLOCK_ROWS]);
        };
        if self.block != Some(number) {
            self.rows = list.spool.read(*block)?;
            self.block = Some(number);
        }
        Ok(&self.rows[index % BLOCK_ROWS])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_from_memory_from_the_file_and_from_the_tail() {
        let mut list = List::default();
        let len = RESIDENT_ROWS + 3 * BLOCK_ROWS + 5;
        (0..len).for_each(|row| list.push(3 * row).unwrap());
        assert_eq!((list.len(), list.blocks.len()), (len, 3));
        let mut cursor = Cursor::default();
        for index in (0..len).chain((0..len).rev()) {
            assert_eq!(*cursor.get(&list, index).unwrap(), 3 * index);
        }
    }
}
