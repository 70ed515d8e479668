//! Notes: small files for the rare facts that cannot go through a pool, because their writer has
//! none, is another process, or is a `vfork` child. Writing one needs no heap and no lock.

use std::os::fd::AsFd;

use lanescope_sys::executable::Obstacle;
use lanescope_sys::file::write_all_at;
use lanescope_sys::stack_text::{StackPath, StackText};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::loss::LossCode;
use crate::record::{Retired, Text};
use crate::run::roster;
use crate::time::Nanos;

pub const EXTENSION: &str = "note";
/// The extension of a note of [`Fact::Helper`], which is for the launcher and not for readers.
pub const HELPER_EXTENSION: &str = "helper";
pub const MAX_BYTES: usize = 2048;
/// A longer reason or fix is cut to this length.
pub const MAX_TEXT_BYTES: usize = 900;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note<'a> {
    pub host: &'a str,
    /// The process that the note is about.
    pub pid: u32,
    pub time: Nanos,
    #[serde(borrow)]
    pub fact: Fact<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact<'a> {
    /// The process has ended with this status, or 128 plus its signal, as its parent saw.
    Exit(u8),
    Retired1(Retired),
    /// Something was not recorded.
    Loss {
        code: LossCode,
        #[serde(borrow)]
        reason: Text<'a>,
        fix: Text<'a>,
    },
    /// The process started a program that the agent cannot enter. The launcher decides whether that
    /// is a loss.
    Helper {
        pid: u32,
        program: Text<'a>,
        obstacle: Obstacle,
    },
}

impl<'a> Fact<'a> {
    /// Makes a loss whose texts are cut to fit a note.
    pub fn loss(code: LossCode, reason: &'a [u8], fix: &'a str) -> Self {
        let cut = |text: &'a [u8]| Text(&text[..text.len().min(MAX_TEXT_BYTES)]);
        Self::Loss {
            code,
            reason: cut(reason),
            fix: cut(fix.as_bytes()),
        }
    }
}

impl<'a> Note<'a> {
    /// Writes the note as a new file of the run, and adds it to the host's roster.
    #[inline(never)]
    pub fn write_into(&self, run_folder: &[u8]) -> Result<(), Errno> {
        let mut bytes = [0; MAX_BYTES];
        let len = postcard::to_slice(self, &mut bytes[4..])
            .map_err(|_| Errno::MSGSIZE)?
            .len();
        let crc = crc32fast::hash(&bytes[4..4 + len]);
        bytes[..4].copy_from_slice(&crc.to_le_bytes());

        let name = self.file_name();
        let path = StackPath::of(&[run_folder, b"/", name.as_bytes()]);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::open(
            path.as_c_str().ok_or(Errno::NAMETOOLONG)?,
            flags,
            Mode::from(0o666),
        )?;
        write_all_at(file.as_fd(), &bytes[..4 + len], 0)?;
        drop(file);
        if self.is_for_readers() {
            roster::add(
                run_folder,
                str::from_utf8(name.as_bytes()).unwrap_or_default(),
            );
        }
        Ok(())
    }

    fn is_for_readers(&self) -> bool {
        !matches!(self.fact, Fact::Helper { .. })
    }

    pub fn file_name(&self) -> StackText<128> {
        let extension = if self.is_for_readers() {
            EXTENSION
        } else {
            HELPER_EXTENSION
        };
        StackText::formatted(format_args!(
            "{}-{}-{}.{extension}",
            self.host, self.pid, self.time.0
        ))
    }

    /// Returns `None` for a damaged file, and for a [`Retired`] kind of fact.
    pub fn decode(file: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(Self::checked_body(file)?).ok()
    }

    /// The encoded note in a file's bytes, if their checksum is right.
    pub fn checked_body(file: &[u8]) -> Option<&[u8]> {
        let (crc, body) = file.split_first_chunk()?;
        (crc32fast::hash(body) == u32::from_le_bytes(*crc)).then_some(body)
    }
}
