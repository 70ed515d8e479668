//! The activity record of a counted kernel has no times, so it gets those that the range profiler
//! measured. The record and the times may come in either order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crate::core::guard::lock;
use crate::sources::cuda::activity::{self, Activity};

/// The limit on kernels that wait for one of their halves. Records come within a second, so only
/// those that CUPTI dropped add up.
const MAX_WAITING: usize = 1 << 16;

/// Whichever of a kernel's record and its times has come first.
enum Half {
    Neither,
    Record(Box<Activity>),
    Ticks(Range<u64>),
}

/// The kernels that wait for a half, by CUPTI's correlation id.
static WAITING: Mutex<BTreeMap<u32, Half>> = Mutex::new(BTreeMap::new());

/// Notes that the kernel with this id is being counted.
pub fn expect(id: u32) {
    let mut waiting = lock(&WAITING);
    if waiting.len() == MAX_WAITING {
        waiting.pop_first();
    }
    waiting.insert(id, Half::Neither);
}

/// Supplies the times of a counted kernel, or `None` if they could not be measured.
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

/// Whether the record is of a counted kernel whose times have come.
pub fn has_times(record: &Activity) -> bool {
    record
        .untimed_kernel()
        .is_some_and(|id| matches!(lock(&WAITING).get(&id), Some(Half::Ticks(_))))
}

/// Fills in a counted kernel's times. If they are yet to come, it returns `false` and keeps the
/// record, to write it when they do.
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
