//! Decompresses with zstd in memory from Rust's allocator. The `zstd` crate's own contexts take it
//! from `malloc`, which the agent avoids.

use std::ptr::NonNull;

use zstd::zstd_safe::zstd_sys as sys;

pub struct Decompressor {
    context: NonNull<sys::ZSTD_DCtx>,
    _memory: Vec<u64>,
}

// SAFETY: the context is plain memory, which only its owner reaches, and only through `&mut self`.
unsafe impl Send for Decompressor {}
// SAFETY: a shared reference gives no access to the context.
unsafe impl Sync for Decompressor {}

impl Default for Decompressor {
    fn default() -> Self {
        // SAFETY: the function only computes a number.
        let bytes = unsafe { sys::ZSTD_estimateDCtxSize() };
        let mut memory = Vec::<u64>::with_capacity(bytes.div_ceil(size_of::<u64>()));
        // SAFETY: the memory is that long, is aligned to eight, and lives as long as the context.
        let context = unsafe { sys::ZSTD_initStaticDCtx(memory.as_mut_ptr().cast(), bytes) };
        Self {
            context: NonNull::new(context).expect("zstd takes the size that it asked for"),
            _memory: memory,
        }
    }
}

impl Decompressor {
    /// Puts the frame's content into `content`, and returns whether the frame is sound and holds
    /// exactly `len` bytes.
    pub fn decompress(&mut self, frame: &[u8], len: usize, content: &mut Vec<u8>) -> bool {
        content.clear();
        content.reserve(len);
        // SAFETY: the context is valid, both buffers are as long as is said, and zstd has written
        // what it returns.
        unsafe {
            let target = content.as_mut_ptr().cast();
            let source = frame.as_ptr().cast();
            let is_sound =
                sys::ZSTD_decompressDCtx(self.context.as_ptr(), target, len, source, frame.len())
                    == len;
            content.set_len(if is_sound { len } else { 0 });
            is_sound
        }
    }
}
