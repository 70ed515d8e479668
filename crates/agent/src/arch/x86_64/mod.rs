//! x86-64: the time-stamp counter, initial-exec thread-locals, and the variadic forms of exec.

use std::arch::{asm, global_asm, naked_asm};

use super::THREAD_BLOCK_BYTES;
use crate::core::process::exec;

pub const COUNTER_CLOCK_SOURCE: Option<&str> = Some("tsc");

#[inline(always)]
pub fn read_counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

// Rust's own thread-locals go through `__tls_get_addr` here, which is a call, and may allocate.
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

#[inline(always)]
pub fn thread_block() -> *mut u64 {
    let block;
    // SAFETY: the ABI's initial-exec sequence, which reads the thread pointer and one entry of the GOT.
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

/// Stable Rust cannot define a variadic function. These push the register arguments in front of those on
/// the stack, which makes one array of them all, and pass that on.
macro_rules! variadic_exec {
    ($($name:ident => $with_array:path),*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            naked_asm!(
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

variadic_exec!(execl => exec::by_path, execlp => exec::by_search, execle => exec::with_environment_last);
