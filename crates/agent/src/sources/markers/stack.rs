//! Each thread's pushed ranges, for the APIs whose pops do not say which range they end. Nothing
//! here panics or changes `errno`, so the fast paths need no guard.

use std::cell::Cell;
use std::ffi::c_int;

use lanescope_format::loss::LossCode;
use lanescope_format::record::{SiteId, TaskId};
use lanescope_format::word::Head;

use super::Token;
use crate::core::guard;
use crate::core::recorder::{self, Thread};
use crate::sources::ThreadData;
use crate::sources::python::tasks::Running;

/// Identifies a stack of ranges. Each API and domain sees only its own ranges, and is known by an
/// address of its own.
pub type Owner = *const ();

/// How a range's beginning was recorded, which says how to record its end.
#[derive(Clone, Copy)]
pub enum Begun {
    /// The range began with a record of its own, in `task`.
    Marker { token: Token, task: TaskId },
    /// The range began as a call of a known name. A site means nothing to a forked child, which has
    /// another generation.
    Known { site: SiteId, generation: u32 },
}

/// A thread's open ranges. Rust's own thread-locals are gone before C++ destructors pop their last
/// ranges, so these live in the thread's block, where zeros are a valid `None` only for a box.
pub type PushedRanges = Cell<Option<Box<Vec<PushedRange>>>>;

/// An open range on a thread's stack.
pub struct PushedRange {
    owner: Owner,
    level: c_int,
    begun: Begun,
}

/// The default is a range that is not recorded.
impl Default for Begun {
    fn default() -> Self {
        Self::Marker {
            token: Token::default(),
            task: TaskId::THREAD,
        }
    }
}

impl Begun {
    fn task(self) -> TaskId {
        if let Self::Marker { task, .. } = self {
            task
        } else {
            TaskId::THREAD
        }
    }

    /// Begins a range whose name has a site.
    #[inline(always)]
    pub fn known(site: SiteId) -> Self {
        Thread::current().write_head(Head::enter(site));
        Self::Known {
            site,
            generation: recorder::generation(),
        }
    }
}

/// Pushes a range, and returns its level among its owner's, from 0.
#[inline(always)]
pub fn push(owner: Owner, begun: Begun) -> c_int {
    let ranges = &ThreadData::current().pushed_ranges;
    let mut stack = ranges.take().unwrap_or_default();
    if stack.len() == stack.capacity() {
        guard::run((), || stack.reserve(1));
    }
    let level = stack
        .iter()
        .rfind(|range| range.owner == owner)
        .map_or(0, |top| top.level.wrapping_add(1));
    stack.push(PushedRange {
        owner,
        level,
        begun,
    });
    ranges.set(Some(stack));
    level
}

/// Ends the owner's latest range, and returns its level. With none open, it counts `loss` and
/// returns -1.
#[inline(always)]
pub fn pop(owner: Owner, loss: &str) -> c_int {
    let thread = Thread::current();
    let ranges = &ThreadData::current().pushed_ranges;
    let mut stack = ranges.take();
    let range = stack.as_mut().and_then(|stack| {
        let top = stack.iter().rposition(|range| range.owner == owner)?;
        let is_in_task = stack[top].begun.task() != TaskId::THREAD;
        let top = if is_in_task {
            last_of_current_task(stack, owner).unwrap_or(top)
        } else {
            top
        };
        if top + 1 == stack.len() {
            stack.pop()
        } else {
            Some(stack.remove(top))
        }
    });
    ranges.set(stack);
    match range.as_ref().map(|range| range.begun) {
        Some(Begun::Known { site, generation }) if generation == recorder::generation() => {
            thread.write_head(Head::exit(site))
        }
        Some(Begun::Known { .. }) => {}
        Some(Begun::Marker { token, .. }) => guard::run((), || super::end(token, false)),
        None => guard::run((), || {
            recorder::count_loss(LossCode::MarkersMissing, loss, 1)
        }),
    }
    range.map_or(-1, |range| range.level)
}

/// Finds the latest range that the running Python task pushed. Tasks that take turns push and pop
/// out of step with each other, and each means its own range.
#[cold]
fn last_of_current_task(stack: &[PushedRange], owner: Owner) -> Option<usize> {
    let current = guard::run(None, || Some(Running::now()?.tasks().innermost()));
    let current = current.filter(|task| *task != TaskId::THREAD)?;
    stack
        .iter()
        .rposition(|range| range.owner == owner && range.begun.task() == current)
}
