//! The index's file: pages that are only ever appended, and a trailer that points at the catalogue.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The catalogue's offset and checksum.
const TRAILER_BYTES: u64 = 12;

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

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::serialize_with_flavor(value, lanescope_spill::Bytes(Vec::with_capacity(64)))
        .expect("a Vec takes any value")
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
        let end = self.len.checked_sub(TRAILER_BYTES).ok_or_else(damaged)?;
        let (mut offset, mut checksum) = ([0; 8], [0; 4]);
        self.file.read_exact_at(&mut offset, end)?;
        self.file.read_exact_at(&mut checksum, end + 8)?;
        let offset = u64::from_le_bytes(offset);
        let bytes = self.bytes(Extent {
            offset,
            len: end.checked_sub(offset).ok_or_else(damaged)?,
        })?;
        let is_whole = crc32fast::hash(&bytes) == u32::from_le_bytes(checksum);
        is_whole
            .then(|| postcard::from_bytes(&bytes).ok())
            .flatten()
            .ok_or_else(damaged)
    }
}

/// Shared by the workers. It keeps its first failure for [`Self::check`], so that adding an event cannot fail.
pub struct Writer(Mutex<Appending>);

struct Appending {
    out: BufWriter<File>,
    len: u64,
    outcome: io::Result<()>,
}

impl Writer {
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
        self.append(&encode(value))
    }

    pub fn check(&self) -> io::Result<()> {
        self.lock()
            .outcome
            .as_ref()
            .copied()
            .map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }

    /// Of all that has been appended so far.
    pub fn reader(&self) -> io::Result<Reader> {
        self.check()?;
        let mut state = self.lock();
        state.out.flush()?;
        Reader::new(state.out.get_ref().try_clone()?)
    }

    pub fn finish(self, catalogue: &impl Serialize) -> io::Result<Reader> {
        let bytes = encode(catalogue);
        let offset = self.append(&bytes).offset;
        self.append(&offset.to_le_bytes());
        self.append(&crc32fast::hash(&bytes).to_le_bytes());
        self.reader()
    }
}
