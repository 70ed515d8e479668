//! Each thread's pushed ranges, for the APIs whose pops do not say which range they end.

use std::ffi::c_int;

use super::Token;
use crate::recorder::{self, Thread};

/// Each API and domain sees only its own ranges, and is known by an address of its own.
pub type Owner = *const ();

pub struct PushedRange {
    owner: Owner,
    level: c_int,
    token: Token,
}

/// `work` is also given where the owner's innermost range is.
#[inline(always)]
fn with_stack(owner: Owner, work: impl FnOnce(&mut Vec<PushedRange>, Option<usize>) -> c_int) -> c_int {
    let thread = Thread::current();
    let mut stack = thread.pushed_ranges.take().unwrap_or_default();
    let top = stack.iter().rposition(|range| range.owner == owner);
    let level = work(&mut stack, top);
    thread.pushed_ranges.set(Some(stack));
    level
}

/// Returns the range's level, from 0.
#[inline]
pub fn push(owner: Owner, token: Token) -> c_int {
    with_stack(owner, |stack, top| {
        let level = top.map_or(0, |top| stack[top].level + 1);
        stack.push(PushedRange { owner, level, token });
        level
    })
}

/// Ends the range, and returns its level. With none open, it counts a loss and returns -1.
#[inline]
pub fn pop(owner: Owner, loss: &str) -> c_int {
    with_stack(owner, |stack, top| {
        let Some(range) = top.map(|top| stack.remove(top)) else {
            recorder::count_loss(loss, 1);
            return -1;
        };
        super::end(range.token, false);
        range.level
    })
}
