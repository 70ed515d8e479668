//! `--throttle`: the saver's thread finds the functions that are tiny and called very often, and
//! the sources of calls then pass over them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::record::{Record, SiteId};
use lanescope_format::settings::{THROTTLE_CALLS, THROTTLE_NS};

/// The number of sites that have a flag. The last flag stands for all later sites, and is never
/// set.
pub const SITES: usize = 1 << 20;

pub static THROTTLED: [AtomicBool; SITES] = [const { AtomicBool::new(false) }; _];
static WARNING: OnceLock<&str> = OnceLock::new();
static HAS_INHERITED: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_throttled(site: SiteId) -> bool {
    THROTTLED[(site.0 as usize).min(SITES - 1)].load(Relaxed)
}

pub(super) fn set(site: SiteId) {
    THROTTLED[site.0 as usize].store(true, Relaxed);
}

/// Clears the flags in a forked child, whose sites have ids of their own.
pub(super) fn forget_all() {
    for flag in THROTTLED.iter().filter(|flag| flag.load(Relaxed)) {
        flag.store(false, Relaxed);
        HAS_INHERITED.store(true, Relaxed);
    }
}

/// A source calls this if it may unhook a throttled function for good, which a fork does not undo.
/// `reason` then becomes a loss of each child that inherits such a function and records anything.
pub fn warn_forked_children(reason: &'static str) {
    let _ = WARNING.set(reason);
}

pub(super) fn inherited_loss() -> Option<Record<'static>> {
    let reason = *WARNING.get().filter(|_| HAS_INHERITED.load(Relaxed))?;
    Some(Record::Loss {
        code: LossCode::Throttled,
        reason: reason.into(),
        count: 1,
    })
}

/// Sums the time of each function's calls, in batches of [`THROTTLE_CALLS`].
#[derive(Default)]
pub(super) struct Durations {
    /// The number of calls in each site's present batch, and their ticks.
    running: Vec<(u32, u64)>,
    /// The site and the ticks of each batch that is complete.
    full_counts: Vec<(SiteId, u64)>,
}

impl Durations {
    #[inline]
    pub fn add(&mut self, site: SiteId, ticks: u64) {
        let index = site.0 as usize;
        if index < SITES - 1 {
            self.running
                .resize(self.running.len().max(index + 1), (0, 0));
            let running = &mut self.running[index];
            *running = (running.0 + 1, running.1.saturating_add(ticks));
            if running.0 == THROTTLE_CALLS {
                self.full_counts.push((site, std::mem::take(running).1));
            }
        }
    }

    /// Returns the sites that are not throttled yet, and whose last batch had a mean below
    /// [`THROTTLE_NS`].
    pub fn take_tiny(&mut self, ns_per_tick: f64) -> impl Iterator<Item = SiteId> {
        let limit = f64::from(THROTTLE_CALLS) * f64::from(THROTTLE_NS) / ns_per_tick;
        let tiny = self
            .full_counts
            .drain(..)
            .filter(move |(_, ticks)| (*ticks as f64) < limit);
        tiny.map(|(site, _)| site)
            .filter(|site| !is_throttled(*site))
    }
}
