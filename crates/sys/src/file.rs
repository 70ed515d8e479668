//! Writes that fail with an error under `ulimit -f`, where an ordinary write would raise SIGXFSZ.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Fails if growing a file to `len` bytes would raise SIGXFSZ.
pub fn check_file_size_limit(len: u64) -> Result<(), Errno> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(Errno::FBIG),
        _ => Ok(()),
    }
}

/// Writes all of `bytes` at `offset`, with no heap and no call into libc.
pub fn write_all_at(file: BorrowedFd, mut bytes: &[u8], mut offset: u64) -> Result<(), Errno> {
    check_file_size_limit(offset + bytes.len() as u64)?;
    while !bytes.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::pwrite(file, bytes, offset))? {
            0 => return Err(Errno::NOSPC),
            written => {
                bytes = &bytes[written..];
                offset += written as u64;
            }
        }
    }
    Ok(())
}
