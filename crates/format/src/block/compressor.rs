//! Compresses with zstd in memory that is mapped once. The `zstd` crate's own contexts allocate as
//! they go.

use std::io;
use std::ptr::NonNull;

use zstd::zstd_safe::zstd_sys::{
    self as sys, ZSTD_ParamSwitch_e as Switch, ZSTD_cParameter as Parameter,
};

use super::buffer::Buffer;

const LEVEL: i32 = 1;
const NOISE_LEVEL: i32 = -10_000;
const LITERAL_COMPRESSION: Parameter = Parameter::ZSTD_c_experimentalParam5;

/// What a column is like, which decides how it is compressed.
#[derive(Clone, Copy)]
pub enum Content {
    Repetitive,
    /// The bytes are close to random. A search for repeats would only waste time, so they get
    /// little but Huffman coding.
    Noise,
}

pub struct Compressor {
    context: NonNull<sys::ZSTD_CCtx>,
    _memory: Buffer,
}

// SAFETY: the context is plain memory, which only its owner reaches.
unsafe impl Send for Compressor {}

impl Compressor {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the function only computes a number.
        let bytes = unsafe { sys::ZSTD_estimateCCtxSize(LEVEL) };
        let mut memory = Buffer::new(bytes)?;
        // SAFETY: the memory is that long, begins at a page, and lives as long as the context.
        let context = unsafe { sys::ZSTD_initStaticCCtx(memory.room().as_mut_ptr().cast(), bytes) };
        Ok(Self {
            context: NonNull::new(context).ok_or(io::ErrorKind::OutOfMemory)?,
            _memory: memory,
        })
    }

    /// Appends one zstd frame of `bytes` to `frame`.
    pub fn compress(
        &mut self,
        bytes: &[u8],
        content: Content,
        frame: &mut Buffer,
    ) -> io::Result<()> {
        let (level, literals) = match content {
            Content::Repetitive => (LEVEL, Switch::ZSTD_ps_auto),
            Content::Noise => (NOISE_LEVEL, Switch::ZSTD_ps_enable),
        };
        let context = self.context.as_ptr();
        let room = frame.room();
        // SAFETY: the context is valid, and both buffers are as long as is said.
        unsafe {
            sys::ZSTD_CCtx_reset(
                context,
                sys::ZSTD_ResetDirective::ZSTD_reset_session_and_parameters,
            );
            sys::ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_compressionLevel, level);
            sys::ZSTD_CCtx_setParameter(context, LITERAL_COMPRESSION, literals as i32);
            let len = sys::ZSTD_compress2(
                context,
                room.as_mut_ptr().cast(),
                room.len(),
                bytes.as_ptr().cast(),
                bytes.len(),
            );
            if sys::ZSTD_isError(len) != 0 {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            frame.keep(len);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::MAX_BYTES;

    #[test]
    fn its_memory_is_enough_for_a_column_of_any_length() {
        let bytes: Vec<_> = (0..MAX_BYTES as u32)
            .map(|index| (index.wrapping_mul(index) >> 9) as u8)
            .collect();
        let mut compressor = Compressor::new().unwrap();
        let mut frame = Buffer::new(2 * MAX_BYTES).unwrap();
        for len in (0..=MAX_BYTES.ilog2()).flat_map(|power| [1 << power, (1 << power >> 1) + 1]) {
            for content in [Content::Repetitive, Content::Noise] {
                frame.clear();
                compressor
                    .compress(&bytes[..len], content, &mut frame)
                    .unwrap();
                assert!(zstd::bulk::decompress(&frame, len).unwrap() == bytes[..len]);
                assert_eq!(
                    zstd::zstd_safe::get_frame_content_size(&frame).ok(),
                    Some(Some(len as u64))
                );
            }
        }
    }
}
