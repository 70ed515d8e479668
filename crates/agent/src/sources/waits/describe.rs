//! Works out what a call waited for, and who ended its wait. This runs only for the calls that
//! become rows.

use std::ffi::c_int;

use lanescope_format::record::waits::{HostThread, Wait, WaitKind};
use lanescope_format::record::{SiteId, Text};
use lanescope_format::time::Ticks;
use lanescope_sys::stack_text::StackText;
use rustix::fs::{CWD, readlinkat_raw};

use super::channels::{self, Channel, Direction};
use super::functions::{Function, Subject};
use super::slots::OpenCall;
use super::sockets::Address;
use super::timing::Returned;
use super::{gil, locks, semaphores};
use crate::sources::shared::code::memory::{Memory, OwnMemory, SharedMemory};

/// A longer path is cut, which keeps a wait's record within a small chunk.
const MAX_TARGET_BYTES: usize = 1024;

/// What a thread waited for.
pub struct Description {
    pub kind: WaitKind,
    pub holder: Option<HostThread>,
    holder_line: Option<SiteId>,
    pub bytes: Option<u64>,
    target: Vec<u8>,
}

impl From<WaitKind> for Description {
    fn from(kind: WaitKind) -> Self {
        Self {
            kind,
            holder: None,
            holder_line: None,
            bytes: None,
            target: Vec::new(),
        }
    }
}

impl Description {
    fn held_by(self, holder: Option<HostThread>) -> Self {
        Self { holder, ..self }
    }

    fn on(self, target: Vec<u8>) -> Self {
        Self { target, ..self }
    }

    /// Makes the record of a wait that was observed, and has no line yet.
    pub fn to_wait(&self, function: &Function, start: Ticks, ticks: u64) -> Wait<'_> {
        Wait {
            kind: self.kind,
            call: function.plain_name().into(),
            start,
            ticks,
            is_estimate: false,
            line: None,
            holder: self.holder,
            holder_line: self.holder_line,
            bytes: self.bytes,
            target: Text(&self.target),
        }
    }
}

/// Describes a descriptor by its link in `/proc`, which also works on the saver thread.
fn of_link(descriptor: c_int, tid: u32) -> Description {
    let mut room = [0; MAX_TARGET_BYTES];
    let mut read = |path: StackText<64>| readlinkat_raw(CWD, path.as_c_str()?, &mut room[..]).ok();
    let of_process = format_args!("/proc/self/fd/{descriptor}");
    // The process's folder is the cheaper one, but it is empty once the first thread has ended.
    let of_thread = format_args!("/proc/self/task/{tid}/fd/{descriptor}");
    let len =
        read(StackText::formatted(of_process)).or_else(|| read(StackText::formatted(of_thread)));
    let link = &room[..len.unwrap_or(0)];
    match link.strip_prefix(b"anon_inode:").unwrap_or(link) {
        [b'/', ..] => Description::from(WaitKind::File).on(link.into()),
        b"[eventfd]" => WaitKind::Thread.into(),
        b"[timerfd]" | b"[signalfd]" => WaitKind::Sleep.into(),
        b"[eventpoll]" => WaitKind::Network.into(),
        b"[pidfd]" => WaitKind::Process.into(),
        name if name.starts_with(b"pipe:") || name.starts_with(b"pidfd:") => {
            WaitKind::Process.into()
        }
        name if name.starts_with(b"socket:") => WaitKind::Network.into(),
        _ => WaitKind::File.into(),
    }
}

/// Describes a call that another thread is still in. Less can be told than once it has returned.
pub fn open_call(call: OpenCall, tid: u32) -> Description {
    let first = call.first_argument;
    let description: Description = match call.function.subject {
        Subject::Plain(kind) => kind.into(),
        Subject::Transfer(_) | Subject::Descriptor(_) => of_link(first as c_int, tid),
        Subject::Closed | Subject::Path(_) | Subject::Opened(_) => WaitKind::File.into(),
        Subject::Host | Subject::Epoll => WaitKind::Network.into(),
        Subject::Poll | Subject::Select if first == 0 => WaitKind::Sleep.into(),
        Subject::Poll => {
            let watched = SharedMemory::open()
                .ok()
                .and_then(|mut memory| memory.bytes(first));
            let descriptor = watched.map(c_int::from_ne_bytes);
            descriptor.map_or(WaitKind::Sleep.into(), |descriptor| {
                watching(descriptor, tid)
            })
        }
        Subject::Select => watching(first as c_int - 1, tid),
        Subject::Lock | Subject::Signalled if gil::contains(first) => WaitKind::Gil.into(),
        Subject::Lock => WaitKind::Lock.into(),
        Subject::FileLock => of_file_lock(first as c_int, tid),
        Subject::Signalled | Subject::Semaphore => WaitKind::Thread.into(),
        Subject::Child | Subject::SomeChild => WaitKind::Process.into(),
    };
    description.held_by(call.holder)
}

/// Describes a poll in which the descriptor has not become ready. A file is always ready, so what
/// looks like one is a device that had nothing to say.
fn watching(descriptor: c_int, tid: u32) -> Description {
    Some(of_link(descriptor, tid))
        .filter(|description| description.kind != WaitKind::File)
        .unwrap_or(WaitKind::Sleep.into())
}

fn of_file_lock(descriptor: c_int, tid: u32) -> Description {
    Description::from(WaitKind::Lock).on(of_link(descriptor, tid).target)
}

/// Copies a C string of the program's, which may be null or wild.
fn text_at(address: usize) -> Vec<u8> {
    let mut memory = OwnMemory::new(0..0, 0);
    let bytes = (0..MAX_TARGET_BYTES).map_while(|index| memory.bytes(address.checked_add(index)?));
    bytes
        .map(|[byte]| byte)
        .take_while(|byte| *byte != 0)
        .collect()
}

/// A call from which the calling thread has just returned.
pub struct Describer<'a> {
    pub returned: &'a Returned,
    pub waiter: HostThread,
    /// Says whether Python's `threading` module is waiting for another thread.
    pub awaits_python_thread: &'a dyn Fn() -> bool,
}

impl Describer<'_> {
    pub fn describe(&self) -> Description {
        let Returned {
            call,
            result,
            start,
            ..
        } = *self.returned;
        let first = call.arguments[0];
        let file_at =
            |index: usize| Description::from(WaitKind::File).on(text_at(call.arguments[index]));
        let description = match call.function.subject {
            Subject::Plain(kind) => Description::from(kind).held_by(call.holder),
            Subject::Transfer(direction) => Description {
                bytes: u64::try_from(result).ok(),
                ..self.of_descriptor(first as c_int, direction, result >= 0)
            },
            Subject::Descriptor(direction) => {
                self.of_descriptor(first as c_int, direction, result as c_int >= 0)
            }
            Subject::Closed => WaitKind::File.into(),
            Subject::Opened(_) if result as c_int >= 0 => of_link(result as c_int, self.waiter.tid),
            Subject::Opened(index) | Subject::Path(index) => file_at(index),
            Subject::Host => Description::from(WaitKind::Network).on(text_at(first)),
            Subject::Poll | Subject::Select | Subject::Epoll if (result as c_int) < 0 => {
                WaitKind::Sleep.into()
            }
            Subject::Poll => self.of_poll(),
            Subject::Select => self.of_select(),
            Subject::Epoll => self.of_epoll(),
            Subject::Lock if gil::contains(first) => {
                Description::from(WaitKind::Gil).held_by(call.holder)
            }
            Subject::Lock => Description::from(WaitKind::Lock).held_by(call.holder),
            Subject::Signalled => self.of_signal(),
            Subject::Semaphore => self.of_semaphore(),
            Subject::FileLock => of_file_lock(first as c_int, self.waiter.tid).held_by(call.holder),
            Subject::Child => {
                let pid = u32::try_from(result as c_int).ok();
                let child = pid.map(|pid| HostThread { pid, tid: pid });
                Description::from(WaitKind::Process).held_by(child)
            }
            Subject::SomeChild => Description::from(WaitKind::Process)
                .held_by(channels::child_that_ended_since(start)),
        };
        let holder = description.holder.filter(|holder| *holder != self.waiter);
        description.held_by(holder)
    }

    fn kind_of_wait_for(&self, holder: HostThread) -> WaitKind {
        if holder.pid == self.waiter.pid {
            WaitKind::Thread
        } else {
            WaitKind::Process
        }
    }

    fn of_signal(&self) -> Description {
        let Returned { call, start, .. } = *self.returned;
        let address = call.arguments[0];
        if gil::is_condition(address) {
            let holder = gil::holder_since(start);
            return Description {
                holder: holder.as_ref().map(|holder| holder.thread),
                holder_line: holder.and_then(|holder| holder.line),
                ..WaitKind::Gil.into()
            };
        }
        let kind = match gil::contains(address) {
            true => WaitKind::Gil,
            false => WaitKind::Thread,
        };
        Description::from(kind).held_by(locks::signaller(address, start))
    }

    /// Python's events, conditions and joins are built on its locks, so these are told apart by the
    /// function that waits.
    fn of_semaphore(&self) -> Description {
        let Returned {
            call,
            result,
            start,
            ..
        } = *self.returned;
        // SAFETY: the thread has just waited on this semaphore.
        let post = unsafe { semaphores::post_since(call.arguments[0], start) };
        let post = post.filter(|_| result as c_int == 0);
        let is_lock = call.is_for_lock || post.as_ref().is_some_and(|post| post.was_taker);
        let holder = post.map(|post| post.thread);
        let kind = match holder {
            _ if is_lock && !(self.awaits_python_thread)() => WaitKind::Lock,
            Some(holder) => self.kind_of_wait_for(holder),
            None => WaitKind::Thread,
        };
        Description::from(kind).held_by(holder)
    }

    /// A descriptor that never became ready has no holder.
    fn of_descriptor(
        &self,
        descriptor: c_int,
        direction: Direction,
        was_ready: bool,
    ) -> Description {
        let Returned { start, end, .. } = *self.returned;
        let description = of_link(descriptor, self.waiter.tid);
        let channel = Channel::of(descriptor, end);
        let note = channel.and_then(|channel| channel.other_end(direction));
        let note = note.filter(|_| was_ready);
        if description.kind == WaitKind::Network {
            let address = Address::peer(descriptor).or_else(|| Address::own(descriptor));
            let target = address.map(|address| address.to_bytes());
            let holder = note.map(|note| note.thread);
            return description.on(target.unwrap_or_default()).held_by(holder);
        }
        if channel.is_none() && description.kind != WaitKind::Process
            || description.kind == WaitKind::Sleep
        {
            return description;
        }
        // A process that ends closes its pipes without any call. And an old note may still be
        // right, since one long write can end many waits.
        let ended = || channels::child_that_ended_since(start).filter(|_| was_ready);
        let holder = match note {
            Some(note) if note.time >= start => Some(note.thread),
            note => ended().or(note.map(|note| note.thread)),
        };
        let kind = match (holder, description.kind) {
            (Some(holder), _) => self.kind_of_wait_for(holder),
            (None, WaitKind::Thread) => WaitKind::Thread,
            (None, _) => WaitKind::Process,
        };
        Description {
            kind,
            holder,
            ..description
        }
    }

    /// Describes a poll that has timed out, by one of the descriptors that it watched.
    fn of_timeout(&self, watched: Option<c_int>) -> Description {
        let watched = watched.filter(|descriptor| *descriptor >= 0);
        watched
            .map(|descriptor| self.of_descriptor(descriptor, Direction::In, false))
            .filter(|description| description.kind != WaitKind::File)
            .unwrap_or(WaitKind::Sleep.into())
    }

    fn of_poll(&self) -> Description {
        let [array, len, ..] = self.returned.call.arguments;
        // SAFETY: the call has succeeded, so the kernel has written each of these entries.
        let entry = |index| unsafe { (array as *const libc::pollfd).add(index).read_unaligned() };
        let entries = || (0..len as u32 as usize).map(entry);
        match entries().find(|entry| entry.revents != 0) {
            Some(ready) => {
                let direction = direction_of(ready.revents & libc::POLLOUT != 0);
                self.of_descriptor(ready.fd, direction, true)
            }
            None => self.of_timeout(entries().map(|entry| entry.fd).max()),
        }
    }

    fn of_select(&self) -> Description {
        let [count, readable, writable, ..] = self.returned.call.arguments;
        let count = count as c_int;
        let mut memory = OwnMemory::new(0..0, 0);
        let mut first_in = |set: usize| {
            (0..count).filter(|_| set != 0).find(|descriptor| {
                let byte = memory.bytes(set + *descriptor as usize / 8);
                byte.is_some_and(|[bits]| bits >> (descriptor % 8) & 1 != 0)
            })
        };
        match (first_in(readable), first_in(writable)) {
            (Some(ready), _) => self.of_descriptor(ready, Direction::In, true),
            (_, Some(ready)) => self.of_descriptor(ready, Direction::Out, true),
            _ => self.of_timeout(Some(count - 1)),
        }
    }

    /// An event loop that times out has waited for one of its own timers. The data of an event is
    /// the program's choice, which in Python and libuv is the descriptor.
    fn of_epoll(&self) -> Description {
        if self.returned.result as c_int == 0 {
            return WaitKind::Sleep.into();
        }
        let events = self.returned.call.arguments[1] as *const libc::epoll_event;
        // SAFETY: the kernel has written at least one event there.
        let event = unsafe { events.read_unaligned() };
        let direction = direction_of(event.events & libc::EPOLLOUT as u32 != 0);
        Some(self.of_descriptor(event.u64 as c_int, direction, true))
            .filter(|description| description.kind != WaitKind::File)
            .unwrap_or(WaitKind::Network.into())
    }
}

fn direction_of(is_writable: bool) -> Direction {
    if is_writable {
        Direction::Out
    } else {
        Direction::In
    }
}
