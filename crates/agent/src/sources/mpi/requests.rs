//! The operations that non-blocking calls have started, until a later call completes them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use lanescope_format::loss::LossCode;
use lanescope_format::record::Record;
use lanescope_format::record::mpi::Transfer;
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use super::abi::{Handle, Status};
use super::communicators::Communicator;
use crate::core::guard::lock;
use crate::core::recorder::{self, PerProcess, Thread};

const MAX_PENDING: usize = 1 << 19;

/// What one call asks for.
#[derive(Clone)]
pub struct Work {
    pub communicator: Arc<Communicator>,
    /// The send or the collective.
    pub outgoing: Option<Transfer>,
    /// The receive, which its status completes.
    pub incoming: Option<Transfer>,
}

impl Work {
    /// Records the transfers, and returns the bytes that were received. `posted` is as in
    /// [`Transfer`].
    pub fn write(
        &self,
        posted: Option<(u32, Ticks)>,
        status: Option<Status>,
        may_be_cancelled: bool,
    ) -> u64 {
        let cancelled = may_be_cancelled && status.as_ref().is_some_and(|status| status.cancelled);
        let incoming = self
            .incoming
            .map(|receive| match status.filter(|_| !cancelled) {
                Some(Status {
                    source, tag, bytes, ..
                }) => Transfer {
                    peer: self.communicator.world_rank(source),
                    tag: Some(tag),
                    received_bytes: bytes,
                    ..receive
                },
                None => receive,
            });
        let transfers = [self.outgoing, incoming].into_iter().flatten();
        transfers.clone().for_each(|transfer| {
            Thread::current().write(Record::Transfer(Transfer {
                posted,
                cancelled,
                ..transfer
            }))
        });
        transfers.map(|transfer| transfer.received_bytes).sum()
    }
}

struct Request {
    work: Work,
    is_persistent: bool,
    /// The thread that started the request, and when. It is `None` while the request is inactive,
    /// or if it began in a pause.
    posted: Option<(u32, Ticks)>,
    may_be_cancelled: bool,
}

/// The requests that have not been completed. Both families give all sends that are done at once
/// the same handle, so each handle has a queue.
#[derive(Default)]
struct Pending {
    by_handle: FxHashMap<Handle, VecDeque<Request>>,
    count: usize,
}

static PENDING: PerProcess<Mutex<Pending>> = PerProcess::new();

fn posted_at(time: Ticks) -> Option<(u32, Ticks)> {
    (!recorder::is_paused()).then(|| (rustix::thread::gettid().as_raw_pid() as u32, time))
}

/// Follows a new request. A persistent one has no `start` yet.
pub fn add(handle: Handle, work: Work, start: Option<Ticks>) {
    let mut pending = lock(PENDING.get());
    if pending.count == MAX_PENDING {
        return recorder::count_loss(
            LossCode::CollectivesMissing,
            "MPI requests were not followed, because too many were pending",
            1,
        );
    }
    pending.count += 1;
    let request = Request {
        work,
        is_persistent: start.is_none(),
        posted: start.and_then(posted_at),
        may_be_cancelled: false,
    };
    pending
        .by_handle
        .entry(handle)
        .or_default()
        .push_back(request);
}

fn change(handle: Handle, change: impl FnOnce(&mut Request)) {
    lock(PENDING.get())
        .by_handle
        .get_mut(&handle)
        .and_then(VecDeque::front_mut)
        .map(change);
}

pub fn start(handle: Handle, time: Ticks) {
    change(handle, |request| request.posted = posted_at(time));
}

pub fn cancel(handle: Handle) {
    change(handle, |request| request.may_be_cancelled = true);
}

/// Takes a handle's oldest request. A persistent request stays, inactive, unless it `is_freed`.
fn take(handle: Handle, is_freed: bool) -> Option<Request> {
    let mut pending = lock(PENDING.get());
    let queue = pending.by_handle.get_mut(&handle)?;
    let request = queue.pop_front()?;
    if request.is_persistent && !is_freed {
        queue.push_front(Request {
            work: request.work.clone(),
            posted: None,
            may_be_cancelled: false,
            ..request
        });
        return Some(request);
    }
    if queue.is_empty() {
        pending.by_handle.remove(&handle);
    }
    pending.count -= 1;
    Some(request)
}

pub fn complete(handle: Handle, status: Status) {
    if let Some(Request {
        work,
        posted: posted @ Some(_),
        may_be_cancelled,
        ..
    }) = take(handle, false)
    {
        work.write(posted, Some(status), may_be_cancelled);
    }
}

/// Ends a request whose outcome the program will never learn. A send goes out all the same.
pub fn abandon(handle: Handle) {
    take(handle, true)
        .into_iter()
        .for_each(write_without_status);
}

pub fn abandon_all() {
    let pending = std::mem::take(&mut *lock(PENDING.get()));
    pending
        .by_handle
        .into_values()
        .flatten()
        .for_each(write_without_status);
}

fn write_without_status(Request { work, posted, .. }: Request) {
    if posted.is_some() {
        recorder::count_loss(
            LossCode::CollectivesMissing,
            "MPI receives failed, or were never waited for",
            work.incoming.is_some().into(),
        );
        Work {
            incoming: None,
            ..work
        }
        .write(posted, None, false);
    }
}
