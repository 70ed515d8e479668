//! The delay that each thread owes, and pays by sleeping.
//!
//! A thread pays on its ticks, and before it wakes another. So one that has been woken owes nothing
//! for the time that it was blocked.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lanescope_format::causal::{Board, Delay, LocationId};
use lanescope_format::time::Nanos;
use rustix::time::{ClockId, clock_gettime};

use super::board;
use crate::sources::ThreadData;

/// One thread's delays. It starts as zeros.
pub struct Account {
    /// The delay that the thread has slept or been spared.
    settled: Cell<Delay>,
    /// The CPU time that the thread's samples stand for.
    sampled_ns: Cell<u64>,
    /// The location of the thread's last sample.
    location: Cell<LocationId>,
    is_paying: Cell<bool>,
    /// The delay that was due when the thread blocked, kept for coz.h's macros, which have nowhere
    /// to keep it.
    blocked_at: Cell<Delay>,
}

fn account() -> &'static Account {
    &ThreadData::current().delays
}

/// Returns what the thread has settled in the experiment that `due` belongs to. What it settled in
/// an earlier one counts for nothing.
fn settled_as_of(due: Delay) -> Delay {
    Some(account().settled.get())
        .filter(|settled| settled.at_start() == due.at_start())
        .unwrap_or(due.at_start())
}

pub fn settled() -> Delay {
    account().settled.get()
}

pub fn begin_thread(settled: Delay) {
    account().settled.set(settled);
}

/// Counts the time since the thread's last sample, at that sample's location.
pub fn end_thread() {
    if let Some(board) = board() {
        let used = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let rest_ns = (used.as_nanos() as u64).saturating_sub(account().sampled_ns.get());
        count_sample(board, Some(account().location.get()), rest_ns);
    }
}

/// Counts a sample, whose `location` is `None` if its code is not resolved yet. One in the selected
/// code makes every other thread owe the time that it would have saved.
pub fn count_sample(board: &Board, location: Option<LocationId>, cpu_ns: u64) {
    let account = account();
    account.sampled_ns.set(account.sampled_ns.get() + cpu_ns);
    account.location.set(location.unwrap_or_default());
    location
        .map_or(&board.unresolved_ns, |location| {
            &board.sampled_ns[usize::from(location.0)]
        })
        .fetch_add(cpu_ns, Relaxed);
    let due = board.delay();
    let (selected, speedup_percent) = board.experiment();
    if location == Some(selected) {
        // Threads that run the selected code at once cancel each other's debts.
        account.settled.set(Delay(
            settled_as_of(due).0 + cpu_ns * u64::from(speedup_percent) / 100,
        ));
        board.raise_delay(account.settled.get());
    }
    pay();
}

/// Sleeps for what the thread owes, and credits it with any oversleeping. This uses no heap and
/// leaves `errno` alone.
#[inline]
pub fn pay() {
    let Some(due) = board().map(Board::delay) else {
        return;
    };
    let account = account();
    if settled_as_of(due) < due && !account.is_paying.replace(true) {
        let start = Nanos::now();
        let owed = Duration::from_nanos(due.0 - settled_as_of(due).0);
        let _ = owed.try_into().map(|owed| rustix::thread::nanosleep(&owed));
        account.settled.set(Delay(
            settled_as_of(due).0 + (Nanos::now().0 - start.0) as u64,
        ));
        account.is_paying.set(false);
    }
}

/// Pays, and returns what [`after_waking`] needs.
pub fn before_blocking() -> Delay {
    pay();
    board().map(Board::delay).unwrap_or_default()
}

/// Spares the thread the delays that fell due while it was blocked. This is only for a thread that
/// another has woken, and not for a timeout.
pub fn after_waking(blocked_at: Delay) {
    if let Some(due) = board().map(Board::delay) {
        let spared = due.0
            - if blocked_at.at_start() == due.at_start() {
                blocked_at
            } else {
                due.at_start()
            }
            .0;
        account().settled.set(Delay(settled_as_of(due).0 + spared));
    }
}

/// Runs a wait that only another thread or process can end.
pub fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    let blocked_at = before_blocking();
    let result = wait();
    after_waking(blocked_at);
    result
}

#[unsafe(no_mangle)]
extern "C" fn _coz_add_delays() {
    pay();
}

#[unsafe(no_mangle)]
extern "C" fn _coz_pre_block() {
    account().blocked_at.set(before_blocking());
}

#[unsafe(no_mangle)]
extern "C" fn _coz_post_block(was_woken: u8) {
    if was_woken != 0 {
        after_waking(account().blocked_at.get());
    }
}
