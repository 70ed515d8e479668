//! x86-64: the time-stamp counter, cheap thread-local memory, and calls that need assembly.

pub mod frames;
pub mod side_stack;

use std::arch::{asm, global_asm};

use super::THREAD_BLOCK_BYTES;

/// The kernel chooses this clock source only if the counter is steady and agrees across cores.
pub const COUNTER_CLOCK_SOURCE: Option<&str> = Some("tsc");

#[inline(always)]
pub fn read_counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

// In a shared library, Rust's own thread-locals go through `__tls_get_addr`, which is a call and
// may allocate. This block uses the initial-exec model instead.
global_asm!(
    ".pushsection .tbss.lanescope_thread,\"awT\",@nobits",
    ".balign 64",
    ".globl lanescope_thread",
    ".hidden lanescope_thread",
    ".type lanescope_thread, @object",
    "lanescope_thread: .zero {bytes}",
    ".popsection",
    bytes = const THREAD_BLOCK_BYTES,
);

/// Returns the calling thread's own block of memory, which starts as zeros.
#[inline(always)]
pub fn thread_block() -> *mut u8 {
    let block;
    // SAFETY: this is the ABI's initial-exec sequence, which reads the thread pointer and one entry
    // of the GOT. Neither changes during a thread's life.
    unsafe {
        asm!(
            "mov {block}, qword ptr fs:0",
            "add {block}, qword ptr [rip + lanescope_thread@GOTTPOFF]",
            block = out(reg) block,
            options(pure, nomem, nostack),
        );
    }
    block
}

/// Makes a system call, and returns an error as its negative. It leaves `errno` alone, because a
/// thread that a raw `clone` made has none.
///
/// # Safety
/// The arguments must be valid for the system call.
pub unsafe fn system_call(number: libc::c_long, arguments: [usize; 4]) -> isize {
    let result;
    // SAFETY: the caller vouches for the arguments, and the kernel changes only rax, rcx and r11.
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

/// Calls `function` with the stack pointer at `top`.
///
/// # Safety
/// `top` must be the aligned end of a stack that nothing else uses.
pub unsafe fn call_on_stack<T>(top: usize, function: extern "C" fn(&T), argument: &T) {
    // SAFETY: the stack is free. The function preserves r12 and cannot unwind, so the old stack
    // pointer always comes back.
    unsafe {
        asm!(
            "mov r12, rsp", "mov rsp, {top}", "call {function}", "mov rsp, r12",
            top = in(reg) top, function = in(reg) function, in("rdi") argument, out("r12") _,
            clobber_abi("C"),
        );
    }
}

/// Exports functions of the form of `execl`, each of which calls a function of the form of `execv`.
///
/// Stable Rust cannot define a variadic function. These push the register arguments in front of
/// those on the stack, which makes one array of them all.
macro_rules! define_variadic_exec {
    ($($name:ident => $with_array:path),* $(,)?) => {$(
        /// # Safety
        /// The caller must keep the contract of the C library's function of this name.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "pop rax",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {with_array}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                with_array = sym $with_array,
            )
        }
    )*};
}
pub(crate) use define_variadic_exec;
