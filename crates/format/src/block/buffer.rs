//! A buffer in a mapping of its own, so that using it calls no allocator. It never grows, and its
//! pages cost nothing until they are touched.

use std::io;
use std::ops::Deref;

use memmap2::{Advice, MmapMut};

pub struct Buffer {
    memory: MmapMut,
    len: usize,
}

impl Buffer {
    pub fn new(capacity: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(capacity)?;
        // A forked child makes buffers of its own, and its parent's would only take its address
        // space.
        memory.advise(Advice::DontFork)?;
        Ok(Self { memory, len: 0 })
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// The unused rest of the buffer. What is written there counts once it is [kept](Self::keep).
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.memory[self.len..]
    }

    pub fn keep(&mut self, bytes: usize) {
        self.len += bytes;
    }

    /// Appends `bytes`. Panics if they do not fit.
    pub fn put(&mut self, bytes: &[u8]) {
        self.room()[..bytes.len()].copy_from_slice(bytes);
        self.keep(bytes.len());
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }
}

impl Extend<u8> for Buffer {
    fn extend<T: IntoIterator<Item = u8>>(&mut self, bytes: T) {
        bytes.into_iter().for_each(|byte| self.put(&[byte]));
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}
