//! The switch that pauses recording, which the program and `lanescope pause` both work.
//!
//! While it is off, no span begins and no device work is kept. What began earlier still gets its
//! end.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use lanescope_format::record::Record;
use lanescope_format::run::control::Control;

use crate::core::source;

const PAUSED: u8 = 1;
/// The sources have stopped. No resume clears this bit.
const STOPPED: u8 = 2;

/// Holds the reasons not to record. Hot paths, in Rust and in machine code, only test it for zero.
pub static STATE: AtomicU8 = AtomicU8::new(0);

/// Whether recording is paused or has stopped. Unlike [`is_paused`](super::is_paused), it has no
/// side effect, so it suits a caller that has no event in hand.
#[inline(always)]
pub fn is_pause_on() -> bool {
    STATE.load(Relaxed) != 0
}

pub(super) fn has_stopped() -> bool {
    STATE.load(Relaxed) & STOPPED != 0
}

/// Sets the switch without telling the sources, and returns whether that changed it.
pub(super) fn set(paused: bool) -> bool {
    let before = if paused {
        STATE.fetch_or(PAUSED, Relaxed)
    } else {
        STATE.fetch_and(!PAUSED, Relaxed)
    };
    (before & PAUSED != 0) != paused
}

/// Sets the switch, and returns whether that changed it. If so, the sources have been told.
pub(super) fn switch(paused: bool) -> bool {
    let has_changed = set(paused);
    if has_changed {
        source::each(|source| {
            if paused {
                source.pause()
            } else {
                source.resume()
            }
        });
    }
    has_changed
}

pub(super) fn stop() {
    STATE.fetch_or(STOPPED, Relaxed);
}

/// A child that was forked while its parent was exiting is recorded like any other.
pub(super) fn forget_stop() {
    STATE.fetch_and(!STOPPED, Relaxed);
}

pub(super) fn record_of(paused: bool) -> Record<'static> {
    if paused {
        Record::Pause
    } else {
        Record::Resume
    }
}

/// Carries out the last `lanescope pause` or `resume`. Each command counts once, so the program can
/// still switch afterwards. This returns false, and changes nothing, if `write` had no room.
pub(super) fn obey(control: &Control, write: impl FnOnce(Record) -> bool) -> bool {
    static OBEYED: AtomicU32 = AtomicU32::new(0);
    let is_paused = STATE.load(Relaxed) & PAUSED != 0;
    if control.switched_at != OBEYED.load(Relaxed) && control.paused != is_paused {
        if !write(record_of(control.paused)) {
            return false;
        }
        switch(control.paused);
    }
    OBEYED.store(control.switched_at, Relaxed);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_resume_undoes_a_stop() {
        assert!(switch(true) && !switch(true) && is_pause_on());
        stop();
        assert!(switch(false) && is_pause_on());
        forget_stop();
        assert!(!is_pause_on());
    }
}
