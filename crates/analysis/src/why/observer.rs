//! Tells another fold when each piece of idle time was. The explanation itself has only their sums.

use std::io;

use super::process::places::Places;
use super::process::tree::Blame;
use super::{Cause, Place};
use crate::fold::Fold;

/// A fold that shares its pass with `why`, and hears of each piece of time that is charged.
pub trait Observer: Fold {
    /// Takes one piece, after its process's last batch and before that process ends. The pieces of
    /// one device come in order of time.
    fn blame(&mut self, state: &mut Self::InProcess, piece: Piece) -> io::Result<()>;
}

impl Observer for () {
    fn blame(&mut self, (): &mut (), _: Piece) -> io::Result<()> {
        Ok(())
    }
}

/// Within one process, pieces with the same id have the same cause and place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlameId(pub(super) Blame);

/// An interval that was charged to one cause and place.
pub struct Piece<'a> {
    /// The idle device, or `None` in a process with no device, all of whose time is explained.
    pub device: Option<&'a str>,
    pub start_ns: i64,
    pub end_ns: i64,
    pub id: BlameId,
    pub(super) places: &'a Places,
}

impl Piece<'_> {
    pub fn cause(&self) -> Cause {
        self.id.0.0
    }

    pub fn place(&self) -> io::Result<Place> {
        self.places.place(self.id.0.1)
    }

    pub fn is_in_library(&self) -> bool {
        !self.id.0.1.is_users()
    }
}
