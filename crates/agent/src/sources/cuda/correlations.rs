//! CUPTI's correlation ids: widened so that they stay unique, and remembered when a pause hid their
//! launch.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use lanescope_format::record::Correlation;

use crate::core::guard::lock;
use crate::sources::shared::correlations::Range;

/// Widens CUPTI's ids to 64 bits. They have 32, which a busy job uses up in hours, so each is read
/// as the number nearest to a recent one.
pub struct Widener {
    recent: AtomicU64,
    range: Range,
}

pub static IDS: Widener = Widener::new();

impl Widener {
    const fn new() -> Self {
        Self {
            recent: AtomicU64::new(0),
            range: Range::new(),
        }
    }

    pub fn widen(&self, id: u32) -> Correlation {
        let recent = self.recent.load(Relaxed);
        let step = id.wrapping_sub(recent as u32) as i32;
        let wide = recent.checked_add_signed(step.into()).unwrap_or(id.into());
        // It is stored seldom, so that launching threads do not fight over the cache line.
        if step > 1 << 20 {
            self.recent.store(wide, Relaxed);
        }
        self.range.at(wide)
    }
}

/// The launches of recent pauses, a range for each. Their ops come later, perhaps after the pause
/// has ended.
static HIDDEN: Mutex<VecDeque<RangeInclusive<u64>>> = Mutex::new(VecDeque::new());
static LAST_WAS_HIDDEN: AtomicBool = AtomicBool::new(false);
const MAX_PAUSES: usize = 1 << 16;

/// Notes a launch that a pause hid, so that its ops are left out too.
pub fn hide(Correlation(id): Correlation) {
    let mut hidden = lock(&HIDDEN);
    let continues = LAST_WAS_HIDDEN.swap(true, Relaxed);
    match hidden.back_mut().filter(|_| continues) {
        Some(range) => *range = id.min(*range.start())..=id.max(*range.end()),
        None => hidden.push_back(id..=id),
    }
    if hidden.len() > MAX_PAUSES {
        hidden.pop_front();
    }
}

/// Ends the current range of hidden launches.
pub fn note_recorded_launch() {
    if LAST_WAS_HIDDEN.load(Relaxed) {
        LAST_WAS_HIDDEN.store(false, Relaxed);
    }
}

pub fn is_hidden(Correlation(id): Correlation) -> bool {
    let hidden = lock(&HIDDEN);
    hidden
        .get(hidden.partition_point(|range| *range.end() < id))
        .is_some_and(|range| range.contains(&id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_stay_unique_across_wraps_and_late_ops_keep_theirs() {
        let ids = Widener::new();
        for wide in (5_000..3 << 32).step_by(100_000_007) {
            assert_eq!(ids.widen(wide as u32), Correlation(wide));
            assert_eq!(ids.widen((wide - 4_000) as u32), Correlation(wide - 4_000));
        }
    }
}
