//! The machine code between a patched function and the recorder.
//!
//! A compiler that sees a callee relies on all that the callee leaves alone, so the gates change no
//! register and no flag. They write the common event themselves, as [`Thread::enter`] would. All
//! else is done in Rust, on a side stack, with the vector registers saved and signals blocked.

use std::arch::global_asm;
use std::mem::offset_of;

use lanescope_format::pool::ChunkWriter;
use lanescope_format::word::Tag;

use super::call_stack::{CallStack, MAX_TAIL_CALLS, OpenCall};
use super::calls::{self, ThreadCalls};
use super::patches::Function;
use super::stubs;
use crate::core::recorder::{self, Thread, throttle};
use crate::core::{clock, thread_block};
use crate::sources::ThreadData;

const CALLS: usize = thread_block::SOURCES.offset + offset_of!(ThreadData, native);
const FRAMES: usize = CALLS + offset_of!(ThreadCalls, frames);

unsafe extern "C" {
    /// The gate that a trampoline jumps to, with a [`Function`] pushed above the return address.
    pub fn lanescope_entry_gate();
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
    top = const FRAMES + offset_of!(CallStack, top),
    last_frame = const FRAMES + offset_of!(CallStack, last),
    muted = const thread_block::MUTE.offset,
    stack_top = const CALLS + offset_of!(ThreadCalls, stack_top),
    writing_at = const CALLS + offset_of!(ThreadCalls, writing_at),
    frame = const size_of::<OpenCall>(),
    frame_site = const offset_of!(OpenCall, site),
    frame_function = const offset_of!(OpenCall, function),
    max_tail_calls = const MAX_TAIL_CALLS,
    function_site = const offset_of!(Function, site),
    function_body = const offset_of!(Function, body),
    enter_tag = const Tag::Enter as u8,
    exit_tag = const Tag::Exit as u8,
    pool_bytes = const stubs::POOL_BYTES,
    stub_mask = const stubs::COUNT - 1,
    hash_factor = const stubs::HASH_FACTOR,
    throttled_sites = const throttle::SITES,
    throttled = sym throttle::THROTTLED,
    paused = sym recorder::PAUSE_STATE,
    generation = sym recorder::GENERATION_PAGE,
    uses_counter = sym clock::USES_COUNTER,
    return_addresses = sym stubs::RETURN_ADDRESSES,
    enter_slowly = sym calls::enter_slowly,
    exit_slowly = sym calls::exit_slowly,
);
