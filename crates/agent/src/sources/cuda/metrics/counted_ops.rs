//! The activity record of a counted kernel has no times, so it gets those that the range profiler measured. The
//! record and the times may come in either order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::core::guard::lock;
use crate::sources::cuda::activity::{self, Activity};

/// Records come within a second, so only those that CUPTI dropped add up.
const MAX_WAITING: usize = 1 << 16;

enum Half {
    Neither,
    Record(Box<Activity>),
    Ticks(Range<u64>),
}

/// By CUPTI's correlation id.
static WAITING: Mutex<BTreeMap<u32, Half>> = Mutex::new(BTreeMap::new());

pub fn expect(id: u32) {
    let mut waiting = lock(&WAITING);
    if waiting.len() == MAX_WAITING {
        waiting.pop_first();
    }
    waiting.insert(id, Half::Neither);
}

/// Says when the kernel ran, if that is known.
pub fn settle(id: u32, ticks: Option<Range<u64>>) {
    let mut waiting = lock(&WAITING);
    match (waiting.remove(&id), ticks) {
        (Some(Half::Record(mut record)), ticks) => {
            drop(waiting);
            ticks.into_iter().for_each(|ticks| record.set_times(ticks));
            // SAFETY: the record came from CUPTI.
            unsafe { activity::record(vec![*record]) };
        }
        (Some(_), Some(ticks)) => _ = waiting.insert(id, Half::Ticks(ticks)),
        _ => {}
    }
}

pub fn has_times(record: &Activity) -> bool {
    record
        .untimed_kernel()
        .is_some_and(|id| matches!(lock(&WAITING).get(&id), Some(Half::Ticks(_))))
}

/// Fills in a counted kernel's times. Gives `false` if they are yet to come, and then records it when they do.
pub fn complete(record: &mut Activity) -> bool {
    let Some(id) = record.untimed_kernel() else {
        return true;
    };
    let mut waiting = lock(&WAITING);
    match waiting.remove(&id) {
        Some(Half::Ticks(ticks)) => record.set_times(ticks),
        Some(_) => {
            waiting.insert(id, Half::Record(Box::new(*record)));
            return false;
        }
        None => {}
    }
    true
}
