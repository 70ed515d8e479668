//! Why a trace cannot be read. Damage to the trace is not among these: it becomes a loss.

use std::io;
use std::path::PathBuf;

use lanescope_ingest::run;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Run(#[from] run::Error),
    #[error(transparent)]
    Import(#[from] lanescope_ingest::Error),
    #[error(
        "there is no private folder to unpack the archive into\n  \
         fix: set XDG_CACHE_HOME to a folder of your own"
    )]
    NoFolderForArchive,
    #[error("{path} is not in the archive\n  fix: give {archive}")]
    NotInArchive { path: PathBuf, archive: PathBuf },
    #[error(
        "cannot keep the trace's tables in any cache folder: {0}\n  \
         fix: set XDG_CACHE_HOME to a folder with free space"
    )]
    Cache(io::Error),
    #[error("the trace changed while it was being read\n  fix: run the command again")]
    Changed,
    /// The steps could not be worked out.
    #[error(transparent)]
    Steps(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Whether the path holds nothing that lanescope reads.
    pub fn is_no_trace(&self) -> bool {
        matches!(self, Self::Import(lanescope_ingest::Error::Unknown(_)))
    }

    /// Whether the path is no run, though it may be another tool's trace.
    pub fn is_not_a_run(&self) -> bool {
        matches!(self, Self::Run(run::Error::NotARun(_)))
    }
}
