//! Remembers when recording was last paused and resumed, for data that is read long after it was
//! taken.

use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use lanescope_format::time::Nanos;

use crate::core::recorder;

const KEPT: usize = 256;

/// A ring of the times of the latest switches.
static SWITCHES: [AtomicI64; KEPT] = [const { AtomicI64::new(0) }; KEPT];
static COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) fn note_switch() {
    SWITCHES[COUNT.fetch_add(1, Relaxed) % KEPT].store(Nanos::now().0, Relaxed);
}

/// Whether recording was on at any time from `start` to `end`. It is taken to have been, if that is
/// longer ago than the ring reaches.
///
/// Switches alternate, so going back from the present state gives the state at any earlier time.
pub fn was_recording(start: Nanos, end: Nanos) -> bool {
    let count = COUNT.load(Relaxed);
    let mut was_paused = recorder::is_pause_on();
    for index in (count.saturating_sub(KEPT)..count).rev() {
        match SWITCHES[index % KEPT].load(Relaxed) {
            time if time > end.0 => was_paused = !was_paused,
            time => return time >= start.0 || !was_paused,
        }
    }
    count > KEPT || !was_paused
}
