//! The stubs that patched functions return through: one for each place that has called one, kept
//! for ever.
//!
//! A stub calls the function, so the processor's prediction of returns stays right. It then pushes
//! the real return address and jumps to the exit gate. The stubs are part of the agent's own code,
//! so every unwinder finds the one entry that describes them all.

use std::arch::global_asm;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const COUNT: usize = 1 << 17;
const STUB_BYTES: usize = 16;
pub const HASH_FACTOR: usize = 0x9e37;
/// The stubs beyond `COUNT`. A search runs on past the last place at which one may begin, and ends
/// at the very last stub, which stays free.
const SPARE: usize = 256;
pub const POOL_BYTES: usize = (COUNT + SPARE) * STUB_BYTES;

/// Each stub's real return address, or 0.
pub static RETURN_ADDRESSES: [AtomicUsize; COUNT + SPARE] = [const { AtomicUsize::new(0) }; _];

unsafe extern "C" {
    safe static lanescope_stubs: u8;
}

global_asm!(
    ".pushsection .text.lanescope_stubs,\"ax\",@progbits",
    ".balign 16",
    ".cfi_startproc simple",
    // Unwinders tell frames apart by this address, and a stub has no stack of its own. So it is one
    // that no frame can have, and the stack pointer is given apart: rsp + (rip & 8), since the push
    // ends at byte 10.
    ".cfi_def_cfa rsp, 4",
    ".cfi_escape 0x16, 7, 7, 0x77, 0, 0x80, 0, 0x38, 0x1a, 0x22",
    // The return address is what the push reads: with stub = rip & -16, *(stub + 10 + *(u32 *)(stub
    // + 6)).
    ".cfi_escape 0x16, 16, 15, 0x80, 0, 0x09, 0xf0, 0x1a, 0x12, 0x23, 6, 0x94, 4, 0x22, 0x23, 10, 0x06, 0x96",
    // Unwinders look up the byte before an address.
    ".fill 16, 1, 0xcc",
    ".globl lanescope_stubs",
    ".hidden lanescope_stubs",
    "lanescope_stubs:",
    ".set .Lstub, 0",
    ".rept {count}",
    "call qword ptr [rsp - 16]",
    "push qword ptr [rip + {addresses} + 8 * .Lstub]",
    ".byte 0xe9",
    ".long lanescope_exit_gate - . - 4",
    "int3",
    ".set .Lstub, .Lstub + 1",
    ".endr",
    ".cfi_endproc",
    ".popsection",
    count = const COUNT + SPARE,
    addresses = sym RETURN_ADDRESSES,
);

fn first_stub() -> usize {
    (&raw const lanescope_stubs).addr()
}

pub fn is_stub(address: usize) -> bool {
    address.wrapping_sub(first_stub()) < POOL_BYTES
}

/// Returns how many bytes a stub has pushed by the time that it is at `address`: none before its
/// `push`, and a word after.
pub fn pushed_bytes(address: usize) -> usize {
    address & 8
}

/// Returns where a return to `address` leads in the program. This is safe in a signal handler.
pub fn real_return_address(address: usize) -> usize {
    RETURN_ADDRESSES
        .get(address.wrapping_sub(first_stub()) / STUB_BYTES)
        .map_or(address, |real| real.load(Relaxed))
}

/// Returns the stub for a return address, or `None` if it has none and most stubs are taken. The
/// entry gate searches in the same way.
pub fn find_or_take(return_address: usize) -> Option<usize> {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    // Calls that lie close together get stubs that do, which spares the caches. A call takes five
    // bytes, so even code that is nothing but calls leaves gaps, at which a search ends.
    let start = ((return_address >> 2) + (return_address >> 19) * HASH_FACTOR) % COUNT;
    for (index, slot) in RETURN_ADDRESSES[..COUNT + SPARE - 1]
        .iter()
        .enumerate()
        .skip(start)
    {
        if slot.load(Relaxed) == 0 {
            if TAKEN.load(Relaxed) >= COUNT / 4 * 3 {
                return None;
            }
            TAKEN.fetch_add(
                slot.compare_exchange(0, return_address, Relaxed, Relaxed)
                    .is_ok()
                    .into(),
                Relaxed,
            );
        }
        if slot.load(Relaxed) == return_address {
            return Some(first_stub() + index * STUB_BYTES);
        }
    }
    None
}
