//! Tells which of a group's communicators each of NCCL's kernels serves.
//!
//! NCCL launches a group's kernels in an order of its own, and may launch several for one
//! communicator. But it launches each on that communicator's device, into one of the streams that
//! the program gave with it.

use std::cell::RefCell;

use lanescope_format::record::collective::Member;
use lanescope_format::record::{Correlation, Record};

use crate::core::recorder::Thread;

/// The device and stream that work goes to. A part that is unknown matches anything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    pub device: Option<u32>,
    /// The program's handle for the stream. Every device has its default stream under the same one.
    pub stream: Option<usize>,
}

/// A communicator, and where a call on it sends its work.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Use {
    member: Member,
    destination: Destination,
}

thread_local! {
    /// The communicators and streams of the call or the group that this thread is in.
    static USES: RefCell<Vec<Use>> = const { RefCell::new(Vec::new()) };
}

/// Notes that the current call or group uses a communicator with this destination.
pub fn note_use(member: Member, destination: Destination) {
    let new = Use {
        member,
        destination,
    };
    USES.with_borrow_mut(|uses| {
        if !uses.contains(&new) {
            uses.push(new);
        }
    });
}

pub fn forget_uses() {
    USES.with_borrow_mut(Vec::clear);
}

/// Takes note of a kernel that was launched inside one of NCCL's calls. `destination` is asked only
/// if there is more than one communicator to choose from.
pub fn note_kernel(correlation: Correlation, destination: impl FnOnce() -> Destination) {
    USES.with_borrow(|uses| {
        let Some(first) = uses.first() else { return };
        let write = |member| {
            Thread::current().write(Record::CollectiveKernel {
                correlation,
                member,
            })
        };
        if uses.iter().all(|other| other.member == first.member) {
            write(first.member);
        } else {
            owners(uses, destination()).into_iter().for_each(write);
        }
    });
}

/// Returns the communicators that a kernel may serve. Those that share a stream cannot be told
/// apart, so each of them is given all its kernels.
fn owners(uses: &[Use], kernel: Destination) -> Vec<Member> {
    let is_on_device = |used: &&Use| {
        used.destination
            .device
            .zip(kernel.device)
            .is_none_or(|(used, launched)| used == launched)
    };
    let is_on_stream = |used: &&Use| used.destination.stream == kernel.stream;
    let on_device = || uses.iter().filter(is_on_device);
    let is_stream_known = on_device().any(|used| is_on_stream(&used));
    let mut owners = Vec::new();
    for used in on_device().filter(|used| !is_stream_known || is_on_stream(used)) {
        if !owners.contains(&used.member) {
            owners.push(used.member);
        }
    }
    owners
}
