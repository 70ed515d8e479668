//! Writes a trace in other tools' formats, a module to each. All of them stream, and all appear by
//! rename. A format's `export` writes the events that touch a window of time, each of them whole.
//!
//! No row is dropped in silence: `fates` says what each format does with each table, and [`LeftOut`] names the rest.

pub mod chrome;
pub mod cube;
pub mod destination;
pub mod fates;
pub mod folded;
mod left_out;
pub mod locations;
pub mod notes;
pub mod otf2;
pub mod packets;
mod pass;
pub mod perfetto;
pub mod profile;
pub mod regions;
pub mod tables;
pub mod timeline;

use std::io;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use lanescope_model::Batch;
use lanescope_store::Batches;

pub use self::left_out::{LeftOut, Rows};
pub use self::pass::Pass;

/// The window that leaves nothing out.
pub const WHOLE: RangeInclusive<i64> = i64::MIN..=i64::MAX;

static CANCELLED: AtomicBool = AtomicBool::new(false);

/// Makes exports fail at their next batch, which removes their drafts. Safe in a signal handler.
pub fn cancel() {
    CANCELLED.store(true, Relaxed);
}

/// Fails once [`cancel`] has been called.
pub fn check_cancelled() -> io::Result<()> {
    if CANCELLED.load(Relaxed) {
        Err(io::Error::other("the export was interrupted"))
    } else {
        Ok(())
    }
}

/// Visits each batch with the rows that touch `window`. It fails once the export is cancelled.
pub fn each_batch(
    mut batches: Batches,
    window: &RangeInclusive<i64>,
    mut write: impl FnMut(&Batch) -> Result<()>,
) -> Result<()> {
    while let Some(batch) = batches.advance()? {
        check_cancelled()?;
        batch.keep_within(window);
        write(batch)?;
    }
    Ok(())
}
