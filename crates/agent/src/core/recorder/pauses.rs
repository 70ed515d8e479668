//! Pauses from another shell, and when recording was last switched, for samples that are read some time after they
//! were taken.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicUsize, Ordering::Relaxed};

use lanescope_format::record::Record;
use lanescope_format::run::control::Control;
use lanescope_format::time::Nanos;

const KEPT: usize = 256;

static SWITCHES: [AtomicI64; KEPT] = [const { AtomicI64::new(0) }; KEPT];
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Each command counts once, so the program can still switch afterwards. Returns false if `write` had no room.
pub fn obey(control: &Control, write: impl FnOnce(Record) -> bool) -> bool {
    static OBEYED: AtomicU32 = AtomicU32::new(0);
    if control.switched_at != OBEYED.load(Relaxed) && control.paused != super::is_pause_on() {
        if !write(if control.paused {
            Record::Pause
        } else {
            Record::Resume
        }) {
            return false;
        }
        super::PAUSED.store(control.paused, Relaxed);
        note_switch();
    }
    OBEYED.store(control.switched_at, Relaxed);
    true
}

pub fn note_switch() {
    SWITCHES[COUNT.fetch_add(1, Relaxed) % KEPT].store(Nanos::now().0, Relaxed);
}

/// Whether recording was on at any time from `start` to `end`. It is taken to have been, if that is too long ago.
pub fn was_recording(start: Nanos, end: Nanos) -> bool {
    let (count, mut was_paused) = (COUNT.load(Relaxed), super::is_pause_on());
    for index in (count.saturating_sub(KEPT)..count).rev() {
        match SWITCHES[index % KEPT].load(Relaxed) {
            time if time > end.0 => was_paused = !was_paused,
            time => return time >= start.0 || !was_paused,
        }
    }
    count > KEPT || !was_paused
}
