//! Builds short strings with no heap, for signal handlers and `vfork` children.

use std::ffi::CStr;
use std::fmt;

/// A string on the stack. It holds fewer than `N` bytes, so a NUL always follows. What does not fit
/// is cut, and the cut is remembered.
pub struct StackText<const N: usize> {
    bytes: [u8; N],
    len: usize,
    cut: bool,
}

/// A path on the stack. It is shorter than `PATH_MAX`, since a signal handler may have only 16 KiB
/// of stack in all.
pub type StackPath = StackText<1024>;

impl<const N: usize> StackText<N> {
    /// Joins `parts` with nothing between them.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut text = Self {
            bytes: [0; N],
            len: 0,
            cut: false,
        };
        parts.iter().for_each(|part| text.push(part));
        text
    }

    pub fn formatted(arguments: fmt::Arguments) -> Self {
        let mut text = Self::of(&[]);
        text.push_formatted(arguments);
        text
    }

    pub fn push(&mut self, part: &[u8]) {
        let taken = part.len().min(N - 1 - self.len);
        self.bytes[self.len..][..taken].copy_from_slice(&part[..taken]);
        self.len += taken;
        self.cut |= taken < part.len();
    }

    pub fn push_formatted(&mut self, arguments: fmt::Arguments) {
        let _ = fmt::write(self, arguments);
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// Returns `None` if anything was cut, since a cut path names another file.
    pub fn as_c_str(&self) -> Option<&CStr> {
        CStr::from_bytes_until_nul(&self.bytes)
            .ok()
            .filter(|_| !self.cut)
    }
}

impl<const N: usize> fmt::Write for StackText<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text.as_bytes());
        Ok(())
    }
}
