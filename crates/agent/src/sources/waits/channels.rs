//! Says who is at the other end of a pipe or a local socket, who holds a file's lock, and which
//! child has ended, whether that is a thread of this process or of another.
//!
//! Each read and write leaves a note in the table that the run's processes share, under a key that
//! both ends can work out. The key of each descriptor is cached for a moment.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_format::record::waits::HostThread;
use lanescope_format::shared_hash;
use lanescope_format::time::Ticks;
use lanescope_format::wakes::{Key, Note, SharedTable};
use rustix::fs::{AtFlags, FileType, Statx, StatxFlags};

use super::functions::Function;
use super::slots::{self, Owned};
use super::sockets::{self, Address};
use super::timing::{self, Call};
use crate::core::session::Session;
use crate::core::{clock, guard, os, recorder};
use crate::hook::imports::Arguments;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// What a note says that its thread did.
#[derive(Clone, Copy)]
enum Deed {
    Wrote,
    Read,
    Locked,
    Exited,
}

impl Deed {
    fn key(self, subject: u64) -> Key {
        Key::of(&[subject, self as u64])
    }
}

/// One end of a pipe, an eventfd, or a connection within this host.
#[derive(Clone, Copy)]
pub struct Channel {
    /// This names the bytes that flow out of this end. It is never 0.
    outflow: u32,
    /// The bytes that flow in are others, whose name differs in the lowest bit.
    is_duplex: bool,
}

static TABLE: OnceLock<&'static SharedTable> = OnceLock::new();

/// Each descriptor's [`Channel`] in the low 33 bits, below the [`age`] at which it was looked up.
static CACHE: [AtomicU64; 16_384] = [const { AtomicU64::new(0) }; _];
const CHANNEL_BITS: u32 = 33;

pub fn start(session: &Session) {
    let settings = &session.settings;
    if let Some(table) = SharedTable::open(settings.run_id, settings.wakes) {
        let _ = TABLE.set(table);
    }
}

fn table() -> Option<&'static SharedTable> {
    TABLE.get().copied().filter(|_| super::is_on())
}

/// Returns a number that changes every 20 ms or so, and is never 0. Not every way of closing a
/// descriptor is seen, so the cache is trusted only for as long as this stays the same.
fn age(time: Ticks) -> u64 {
    (time.0 >> 26 << 1 | 1) & (u64::MAX >> CHANNEL_BITS)
}

/// Returns a file's type, device and inode. `fstat` also asks for its times, for which NFS first
/// writes out all of the file's dirty pages.
fn status_of(descriptor: c_int) -> Option<Statx> {
    // SAFETY: the kernel refuses a descriptor that is not open.
    let borrowed = (descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) })?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(borrowed, c"", flags, StatxFlags::TYPE | StatxFlags::INO).ok()
}

fn identity_of(file: &Statx) -> u64 {
    shared_hash((file.stx_dev_major, file.stx_dev_minor, file.stx_ino))
}

impl Channel {
    fn simplex(identity: u64) -> Self {
        Self {
            outflow: identity as u32 | 2,
            is_duplex: false,
        }
    }

    /// The two ends must agree on `identity`, and differ in `is_first`.
    fn duplex(identity: u64, is_first: bool) -> Self {
        Self {
            outflow: identity as u32 & !1 | 2 | u32::from(is_first),
            is_duplex: true,
        }
    }

    /// Returns `None` for a file, and for a connection to another host.
    pub fn of(descriptor: c_int, now: Ticks) -> Option<Self> {
        let entry = CACHE.get(usize::try_from(descriptor).ok()?)?;
        match entry.load(Relaxed) {
            word if word >> CHANNEL_BITS == age(now) => Self::unpack(word),
            _ => Self::refresh(descriptor, entry, now),
        }
    }

    fn unpack(word: u64) -> Option<Self> {
        (word as u32 != 0).then_some(Self {
            outflow: word as u32,
            is_duplex: word >> u32::BITS & 1 != 0,
        })
    }

    #[cold]
    fn refresh(descriptor: c_int, entry: &AtomicU64, now: Ticks) -> Option<Self> {
        let channel = guard::run(None, || Self::look_up(descriptor));
        let packed = channel.map_or(0, |channel| {
            u64::from(channel.is_duplex) << u32::BITS | u64::from(channel.outflow)
        });
        entry.store(age(now) << CHANNEL_BITS | packed, Relaxed);
        channel
    }

    fn look_up(descriptor: c_int) -> Option<Self> {
        let file = status_of(descriptor)?;
        match FileType::from_raw_mode(file.stx_mode.into()) {
            FileType::Fifo => Some(Self::simplex(identity_of(&file))),
            FileType::Socket => Self::of_socket(descriptor, file.stx_ino as u32),
            // All eventfds share one inode, so only the descriptor tells them apart.
            FileType::Unknown => Some(Self::simplex(shared_hash((os::pid(), descriptor)))),
            _ => None,
        }
    }

    fn of_socket(descriptor: c_int, inode: u32) -> Option<Self> {
        if let Some(first) = table()?.first_of_socket_pair(inode) {
            return Some(Self::duplex(shared_hash(first), first == inode));
        }
        match (Address::own(descriptor)?, Address::peer(descriptor)?) {
            (Address::Internet(own), Address::Internet(peer)) if is_one_host(own, peer) => {
                let ports = (own.port().min(peer.port()), own.port().max(peer.port()));
                Some(Self::duplex(shared_hash(ports), own.port() == ports.0))
            }
            // A client has no name as a rule, so its connections are known by its pid.
            (Address::Unix(own), Address::Unix(peer)) => {
                let is_server = peer.as_bytes().is_empty();
                let (name, client) = match is_server {
                    true => (own.as_bytes(), sockets::peer_pid(descriptor)?),
                    false => (peer.as_bytes(), os::pid()),
                };
                (!name.is_empty()).then(|| Self::duplex(shared_hash((name, client)), is_server))
            }
            _ => None,
        }
    }

    fn flow(self, direction: Direction) -> u64 {
        let is_other = self.is_duplex && direction == Direction::In;
        (self.outflow ^ u32::from(is_other)).into()
    }

    /// Returns the note of the last thread that made data for a reader, or room for a writer.
    pub fn other_end(self, direction: Direction) -> Option<Note> {
        let deed = match direction {
            Direction::In => Deed::Wrote,
            Direction::Out => Deed::Read,
        };
        table()?.notes.read(deed.key(self.flow(direction)))
    }

    fn leave_note(self, slot: Owned, direction: Direction, time: Ticks) {
        let deed = match direction {
            Direction::In => Deed::Read,
            Direction::Out => Deed::Wrote,
        };
        if let Some((table, note)) = table().zip(slot.note(time)) {
            table.notes.leave(deed.key(self.flow(direction)), note);
        }
    }
}

fn is_one_host(own: SocketAddr, peer: SocketAddr) -> bool {
    own.ip() == peer.ip() || IpAddr::to_canonical(&peer.ip()).is_loopback()
}

/// Notes that the thread is about to read or write, at `time`.
pub fn note_use(slot: Owned, descriptor: c_int, direction: Direction, time: Ticks) {
    if let Some(channel) = Channel::of(descriptor, time) {
        channel.leave_note(slot, direction, time);
    }
}

/// Forgets a descriptor that is about to stand for another file.
#[inline]
pub fn forget(descriptor: c_int) {
    let entry = CACHE.get(descriptor as usize);
    entry.inspect(|entry| entry.store(0, Relaxed));
}

/// Forgets a descriptor that is about to be closed. To close a socket, or the pipe behind a
/// standard output, ends a reader's wait as a write would.
#[inline]
pub fn note_closing(descriptor: c_int) {
    let Some(entry) = CACHE.get(descriptor as usize) else {
        return;
    };
    let is_output = matches!(descriptor, libc::STDOUT_FILENO | libc::STDERR_FILENO);
    let is_socket = Channel::unpack(entry.load(Relaxed)).is_some_and(|channel| channel.is_duplex);
    if (is_output || is_socket)
        && let Some(slot) = slots::current()
    {
        note_use(slot, descriptor, Direction::Out, clock::now());
    }
    forget(descriptor);
}

/// Nothing else tells which two sockets are a pair.
///
/// # Safety
/// These must be the program's own arguments to `socketpair`.
pub unsafe fn make_socket_pair(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: these are the program's own arguments.
    let result = unsafe { function.original.call(arguments) };
    if result as c_int == 0 && super::is_on() {
        // SAFETY: the kernel has written both descriptors there.
        let descriptors = unsafe { (arguments[3] as *const [c_int; 2]).read_unaligned() };
        if let (Some(table), [Some(first), Some(second)]) = (table(), descriptors.map(status_of)) {
            table.add_socket_pair([first.stx_ino as u32, second.stx_ino as u32]);
        }
    }
    result
}

/// The holder is the last thread to have locked the file.
///
/// # Safety
/// These must be the program's own arguments to a function that locks a descriptor's file.
pub unsafe fn lock_file(function: &'static Function, arguments: Arguments) -> isize {
    // SAFETY: these are the program's own arguments.
    let pass_on = || unsafe { function.original.call(arguments) };
    let Some((table, file)) =
        table().and_then(|table| Some((table, status_of(arguments[0] as c_int)?)))
    else {
        return pass_on();
    };
    let key = Deed::Locked.key(identity_of(&file));
    let call = Call {
        holder: table.notes.read(key).map(|note| note.thread),
        ..Call::new(function, arguments)
    };
    let result = timing::measure(call, &pass_on);
    if result as c_int == 0
        && let Some(note) = slots::current().and_then(|slot| slot.note(clock::now()))
    {
        table.notes.leave(key, note);
    }
    result
}

/// Notes that this process is ending, for a parent that waits for its pipes to close.
pub fn note_exit() {
    if let Some((table, parent)) = table().zip(rustix::process::getppid()) {
        let thread = HostThread {
            pid: os::pid(),
            tid: os::tid(),
        };
        let time = clock::now();
        let key = Deed::Exited.key(parent.as_raw_pid() as u64);
        table.notes.leave(key, Note { thread, time });
    }
}

/// Returns the child that was the last to end, if that was no earlier than `start`.
pub fn child_that_ended_since(start: Ticks) -> Option<HostThread> {
    let key = Deed::Exited.key(recorder::current()?.pid().into());
    let note = table()?.notes.read(key)?;
    (note.time >= start).then_some(note.thread)
}
