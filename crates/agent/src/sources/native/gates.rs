//! The machine code between a patched function and the recorder.
//!
//! A compiler that sees a callee relies on all that the callee leaves alone, so the gates change no register and
//! no flag. They write the common event themselves, as [`Thread::enter`] would. All else is done in Rust, on a
//! side stack, with the vector registers saved and signals blocked.

use std::arch::global_asm;
use std::mem::offset_of;

use lanescope_format::pool::ChunkWriter;
use lanescope_format::word::Tag;
use rustix::mm::{MapFlags, ProtFlags};

use super::calls::{self, Mute, ThreadCalls};
use super::frames::{Frame, Frames, MAX_TAIL_CALLS};
use super::patches::Function;
use super::stubs;
use crate::core::recorder::{self, Thread, throttle};
use crate::core::{clock, guard};

pub const SIDE_STACK_BYTES: usize = 512 << 10;
pub const SIDE_STACK_MAPPING: (ProtFlags, MapFlags) = (
    ProtFlags::READ.union(ProtFlags::WRITE),
    MapFlags::PRIVATE
        .union(MapFlags::NORESERVE)
        .union(MapFlags::STACK),
);
/// x87, SSE, AVX, AVX-512 and APX, which end below this many bytes.
const SAVED_STATE: (u32, usize) = (0x8_00e7, 4096);
const CALLS: usize = offset_of!(Thread, native);
const FRAMES: usize = CALLS + offset_of!(ThreadCalls, frames);

unsafe extern "C" {
    /// Is jumped to with a [`Function`] pushed above the return address.
    pub fn lanescope_entry_gate();
    fn lanescope_on_side_stack(argument: usize, work: unsafe extern "C" fn(usize) -> bool) -> bool;
}

pub fn is_supported() -> bool {
    std::arch::is_x86_feature_detected!("xsave")
}

/// Runs `work` where no signal comes, no call is recorded and there is stack to spare. Returns whether it could.
/// It must not be called from there.
pub fn on_side_stack(mut work: impl FnMut()) -> bool {
    unsafe extern "C" fn run(work: usize) -> bool {
        // SAFETY: the pointer that is passed below.
        guard::run((), unsafe { &mut *(work as *mut &mut dyn FnMut()) });
        true
    }
    let mut work: &mut dyn FnMut() = &mut work;
    // SAFETY: the gate keeps all that the C ABI asks of a callee.
    is_supported() && unsafe { lanescope_on_side_stack((&raw mut work).expose_provenance(), run) }
}

global_asm!(
    include_str!("gates.s"),
    busy = const Thread::BUSY,
    hidden_calls = const Thread::HIDDEN_CALLS,
    words = const Thread::CHUNK + ChunkWriter::WORDS,
    published = const Thread::CHUNK + ChunkWriter::PUBLISHED,
    last_time = const Thread::CHUNK + ChunkWriter::LAST,
    len = const Thread::CHUNK + ChunkWriter::LEN,
    capacity = const Thread::CHUNK + ChunkWriter::CAPACITY,
    top = const FRAMES + offset_of!(Frames, top),
    last_frame = const FRAMES + offset_of!(Frames, last),
    muted = const CALLS + offset_of!(ThreadCalls, muted),
    stack_top = const CALLS + offset_of!(ThreadCalls, stack_top),
    writing_at = const CALLS + offset_of!(ThreadCalls, writing_at),
    side_stack = const CALLS + offset_of!(ThreadCalls, side_stack),
    in_agent = const Mute::InAgent as u8,
    frame = const size_of::<Frame>(),
    frame_site = const offset_of!(Frame, site),
    frame_function = const offset_of!(Frame, function),
    max_tail_calls = const MAX_TAIL_CALLS,
    function_site = const offset_of!(Function, site),
    function_body = const offset_of!(Function, body),
    enter_tag = const Tag::Enter as u8,
    exit_tag = const Tag::Exit as u8,
    pool_bytes = const stubs::POOL_BYTES,
    stub_mask = const stubs::COUNT - 1,
    hash_factor = const stubs::HASH_FACTOR,
    side_stack_bytes = const SIDE_STACK_BYTES,
    state_mask = const SAVED_STATE.0,
    state_bytes = const SAVED_STATE.1,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    mmap = const libc::SYS_mmap,
    protection = const SIDE_STACK_MAPPING.0.bits(),
    map_flags = const SIDE_STACK_MAPPING.1.bits() | libc::MAP_ANONYMOUS as u32,
    throttled_sites = const throttle::SITES,
    throttled = sym throttle::THROTTLED,
    paused = sym recorder::PAUSED,
    generation = sym recorder::GENERATION_PAGE,
    uses_counter = sym clock::USES_COUNTER,
    return_addresses = sym stubs::RETURN_ADDRESSES,
    unrecorded = sym super::UNRECORDED,
    enter_slowly = sym calls::enter_slowly,
    exit_slowly = sym calls::exit_slowly,
);
