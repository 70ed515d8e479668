//! x86-64: what a walk of the stack must know, and what a signal handler cannot ask of the C library.

use std::arch::asm;
use std::mem::offset_of;

pub const CAN_UNWIND: bool = true;

/// Where a signal's context keeps the instruction, stack and frame pointers.
pub const SAVED_REGISTERS: [usize; 3] = {
    let first = offset_of!(libc::ucontext_t, uc_mcontext.gregs);
    [
        first + 8 * libc::REG_RIP as usize,
        first + 8 * libc::REG_RSP as usize,
        first + 8 * libc::REG_RBP as usize,
    ]
};

/// The same three, at the place of the call.
#[inline(always)]
pub fn registers() -> [usize; 3] {
    let (ip, sp, fp);
    // SAFETY: only reads registers.
    unsafe {
        asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") ip, out("rcx") sp, out("rdx") fp);
    }
    [ip, sp, fp]
}

/// Gives the negative of an error, and leaves `errno` alone: a thread made by a raw `clone` has none.
///
/// # Safety
/// That of the system call.
pub unsafe fn system_call(number: libc::c_long, arguments: [usize; 4]) -> isize {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2], in("r10") arguments[3],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// # Safety
/// `top` must be the aligned end of a stack that nothing else uses.
pub unsafe fn call_on_stack<T>(top: usize, function: extern "C" fn(&T), argument: &T) {
    // SAFETY: the caller's promise. The function keeps r12, and cannot unwind.
    unsafe {
        asm!(
            "mov r12, rsp", "mov rsp, {top}", "call {function}", "mov rsp, r12",
            top = in(reg) top, function = in(reg) function, in("rdi") argument, out("r12") _,
            clobber_abi("C"),
        );
    }
}

/// Whether the bytes before an address may be a call that returns there.
pub fn ends_with_call(code: [u8; 7]) -> bool {
    let is_indirect = |at: usize| code[at] == 0xff && code[at + 1] & 0x38 == 0x10;
    code[2] == 0xe8 || [0, 1, 3, 4, 5].into_iter().any(is_indirect)
}

/// The least that a function with this start keeps between its stack pointer and its frame pointer.
pub fn frame_bytes(prologue: &[u8]) -> usize {
    let reserved = (0..prologue.len()).find_map(|at| match prologue[at..] {
        [0x48, 0x83, 0xec, bytes, ..] => Some(i32::from(bytes as i8)),
        [0x48, 0x81, 0xec, a, b, c, d, ..] => Some(i32::from_le_bytes([a, b, c, d])),
        // A return or a call: the prologue is over.
        [0xc3 | 0xe8, ..] => Some(0),
        _ => None,
    });
    reserved
        .and_then(|bytes| bytes.try_into().ok())
        .unwrap_or(0)
}
