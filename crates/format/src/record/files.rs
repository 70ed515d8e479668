//! What the records say of POSIX I/O.

use serde::{Deserialize, Serialize};

/// What a call asked of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// The flags are Linux's `O_` flags.
    Open {
        flags: u32,
    },
    /// A read or a write has an `offset` only if the call itself gave one.
    Read {
        bytes: Option<u64>,
        offset: Option<i64>,
    },
    Write {
        bytes: Option<u64>,
        offset: Option<i64>,
    },
    /// `whence` is `SEEK_SET` or one of its kin.
    Seek {
        offset: i64,
        whence: u8,
    },
    Sync,
    Close,
}

impl Request {
    pub fn name(self) -> &'static str {
        match self {
            Self::Open { .. } => "open",
            Self::Read { .. } => "read",
            Self::Write { .. } => "write",
            Self::Seek { .. } => "seek",
            Self::Sync => "sync",
            Self::Close => "close",
        }
    }
}
