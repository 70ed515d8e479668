//! Puts the embedded agent where the loader can find it: a private cache, under a name that is its
//! hash.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use lanescope_format::settings::environment::can_be_preloaded;
use lanescope_sys::cache;
use lanescope_sys::file::check_file_size_limit;
use rustix::fs::StatVfsMountFlags;

use crate::{Error, Result};

/// The agent's library, as the binary embeds it.
#[derive(Clone, Copy)]
pub struct Agent {
    pub bytes: &'static [u8],
    pub hash: &'static str,
    /// Lists the ends of the paths of the Python files that come with this agent, and that only
    /// pass markers on to it. A program may import them under any recording.
    pub hidden_python_files: fn() -> Vec<String>,
}

impl Agent {
    /// Returns the path of a copy that can be preloaded, and writes one if there is none.
    pub fn unpack(&self) -> Result<PathBuf> {
        let mut refusals = Vec::new();
        for folder in cache::folders() {
            match self.unpack_into(&folder) {
                Ok(path) => return Ok(path),
                Err(cause) => refusals.push((folder, cause)),
            }
        }
        Err(Error::NoPlaceForAgent(refusals))
    }

    fn unpack_into(&self, folder: &Path) -> io::Result<PathBuf> {
        if !can_be_preloaded(folder) {
            return Err(io::Error::other("its path cannot stand in LD_PRELOAD"));
        }
        cache::prepare(folder)?;
        if rustix::fs::statvfs(folder)?
            .f_flag
            .contains(StatVfsMountFlags::NOEXEC)
        {
            return Err(io::Error::other("it is mounted noexec"));
        }
        let path = folder.join(format!("liblanescope-agent-{}.so", self.hash));
        if !fs::metadata(&path).is_ok_and(|file| file.len() == self.bytes.len() as u64) {
            check_file_size_limit(self.bytes.len() as u64)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.as_file_mut().write_all(self.bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
        }
        Ok(path)
    }
}
