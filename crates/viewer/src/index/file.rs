//! The index's file: pages that are only ever appended, then the catalogue, then the catalogue's
//! offset. The store keeps the file's checksum.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Some bytes of the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.len)
    }
}

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the index is damaged")
}

pub struct Reader {
    file: File,
    len: u64,
}

impl Reader {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            len: file.metadata()?.len(),
            file,
        })
    }

    pub fn read_into(&self, extent: Extent, bytes: &mut Vec<u8>) -> io::Result<()> {
        if extent.end() > self.len {
            return Err(damaged());
        }
        bytes.resize(extent.len as usize, 0);
        self.file.read_exact_at(bytes, extent.offset)
    }

    pub fn bytes(&self, extent: Extent) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_into(extent, &mut bytes).map(|()| bytes)
    }

    pub fn value<T: DeserializeOwned>(&self, extent: Extent) -> io::Result<T> {
        postcard::from_bytes(&self.bytes(extent)?).map_err(|_| damaged())
    }

    pub fn catalogue<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut offset = [0; size_of::<u64>()];
        let end = self
            .len
            .checked_sub(offset.len() as u64)
            .ok_or_else(damaged)?;
        self.file.read_exact_at(&mut offset, end)?;
        let offset = u64::from_le_bytes(offset);
        self.value(Extent {
            offset,
            len: end.checked_sub(offset).ok_or_else(damaged)?,
        })
    }
}

/// Appends for all workers. It keeps its first failure for [`Self::check`], so that adding an item
/// cannot fail.
pub struct Writer(Mutex<Appending>);

struct Appending {
    out: BufWriter<File>,
    len: u64,
    outcome: io::Result<()>,
}

impl Writer {
    /// The file must be empty, and open for reading too.
    pub fn new(file: File) -> Self {
        Self(Mutex::new(Appending {
            out: BufWriter::with_capacity(1 << 20, file),
            len: 0,
            outcome: Ok(()),
        }))
    }

    fn lock(&self) -> MutexGuard<'_, Appending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn append(&self, bytes: &[u8]) -> Extent {
        let mut state = self.lock();
        let extent = Extent {
            offset: state.len,
            len: bytes.len() as u64,
        };
        state.len = extent.end();
        if state.outcome.is_ok() {
            state.outcome = state.out.write_all(bytes);
        }
        extent
    }

    pub fn append_value(&self, value: &impl Serialize) -> Extent {
        self.append(&postcard::to_stdvec(value).expect("a Vec takes any value"))
    }

    pub fn check(&self) -> io::Result<()> {
        let state = self.lock();
        state
            .outcome
            .as_ref()
            .copied()
            .map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }

    /// Gives a reader of all that has been appended so far.
    pub fn reader(&self) -> io::Result<Reader> {
        self.check()?;
        let mut state = self.lock();
        state.out.flush()?;
        Reader::new(state.out.get_ref().try_clone()?)
    }

    pub fn finish(self, catalogue: &impl Serialize) -> io::Result<()> {
        let offset = self.append_value(catalogue).offset;
        self.append(&offset.to_le_bytes());
        self.check()?;
        self.lock().out.flush()
    }
}
