//! x86-64: the switch to a thread's side stack, which saves all that a patched function's caller
//! may rely on. The code is in `side_stack.s`.

/// Selects the state that XSAVE keeps: x87, SSE, AVX, AVX-512 and APX.
pub const STATE_MASK: u32 = 0x8_00e7;
/// That state ends below this many bytes.
pub const STATE_BYTES: usize = 4096;

unsafe extern "C" {
    /// Calls `work` with `argument` on the side stack, and returns its result. It returns false if
    /// there is no memory for the stack.
    ///
    /// # Safety
    /// [`is_supported`] must hold, the thread must not be on its side stack already, and `argument`
    /// must be what `work` expects.
    #[link_name = "lanescope_on_side_stack"]
    pub fn switch(argument: usize, work: unsafe extern "C" fn(usize) -> bool) -> bool;
}

pub fn is_supported() -> bool {
    std::arch::is_x86_feature_detected!("xsave")
}

/// Emits [`switch`], once.
///
/// `base` is the offset in the thread block of the pointer to the stack, which the code maps if
/// that is null. `muted` is the offset of a byte in which `in_agent` is set during the work.
/// `failures` is a 64-bit count of the mappings that failed.
macro_rules! define_switch {
    (
        bytes: $bytes:expr,
        protection: $protection:expr,
        map_flags: $map_flags:expr,
        base: $base:expr,
        muted: $muted:expr,
        in_agent: $in_agent:expr,
        failures: $failures:path,
    ) => {
        std::arch::global_asm!(
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/arch/x86_64/side_stack.s")),
            bytes = const $bytes,
            protection = const $protection,
            map_flags = const $map_flags,
            base = const $base,
            muted = const $muted,
            in_agent = const $in_agent,
            failures = sym $failures,
            state_mask = const $crate::arch::side_stack::STATE_MASK,
            state_bytes = const $crate::arch::side_stack::STATE_BYTES,
            sigprocmask = const libc::SYS_rt_sigprocmask,
            set_mask = const libc::SIG_SETMASK,
            mmap = const libc::SYS_mmap,
        );
    };
}
pub(crate) use define_switch;
