//! Where each version of CPython keeps what the agent reads.
//!
//! Reading fields directly is what makes a call cheap, and the only way to read a thread's frames while it
//! has released the GIL. Layouts are fixed within a minor version; [`Layout::fits`] checks for odd builds.

use std::borrow::Cow;

use super::api::{Api, Object};
use super::field;
use crate::sources::shared::code::memory::Memory;

/// Offsets in bytes.
pub struct Layout {
    pub minor: u32,
    pub code: Code,
    pub frame: Frame,
    /// From a thread state to its top frame: the offsets of the pointers to follow.
    pub path_to_top_frame: &'static [usize],
}

pub struct Code {
    pub extra: usize,
    pub file: usize,
    /// The qualified name from 3.11, the bare one before.
    pub name: usize,
    pub first_line: usize,
    pub flags: usize,
}

pub struct Frame {
    pub code: usize,
    pub previous: usize,
    pub instruction: Instruction,
    /// A byte which, from 3 up, marks a frame that stands for C code and is only partly filled in.
    pub owner: Option<usize>,
}

pub enum Instruction {
    /// An `int` that counts units of `bytes`.
    Index { offset: usize, bytes: i32 },
    /// A pointer into the bytecode, which starts at `bytecode` in the code object.
    Pointer { offset: usize, bytecode: usize },
}

const fn frame_object(offset: usize, bytes: i32) -> Frame {
    Frame {
        code: 32,
        previous: 24,
        instruction: Instruction::Index { offset, bytes },
        owner: None,
    }
}

const fn interpreter_frame(code: usize, previous: usize, bytecode: usize, owner: usize) -> Frame {
    Frame {
        code,
        previous,
        instruction: Instruction::Pointer {
            offset: 56,
            bytecode,
        },
        owner: Some(owner),
    }
}

#[rustfmt::skip]
static LAYOUTS: [Layout; 6] = [
    Layout { minor: 9, code: Code { extra: 144, file: 104, name: 112, first_line: 40, flags: 36 },
             frame: frame_object(104, 1), path_to_top_frame: &[24] },
    Layout { minor: 10, code: Code { extra: 144, file: 104, name: 112, first_line: 40, flags: 36 },
             frame: frame_object(96, 2), path_to_top_frame: &[24] },
    Layout { minor: 11, code: Code { extra: 176, file: 112, name: 128, first_line: 72, flags: 48 },
             frame: interpreter_frame(32, 48, 184, 69), path_to_top_frame: &[56, 8] },
    Layout { minor: 12, code: Code { extra: 184, file: 112, name: 128, first_line: 68, flags: 48 },
             frame: interpreter_frame(0, 8, 192, 70), path_to_top_frame: &[56, 0] },
    Layout { minor: 13, code: Code { extra: 192, file: 112, name: 128, first_line: 68, flags: 48 },
             frame: interpreter_frame(0, 8, 200, 70), path_to_top_frame: &[72] },
    Layout { minor: 14, code: Code { extra: 200, file: 112, name: 128, first_line: 68, flags: 48 },
             frame: interpreter_frame(0, 8, 208, 74), path_to_top_frame: &[72] },
];

const TEXT_LEN: usize = 16;
const TEXT_STATE: usize = 32;
const IS_COMPACT: u8 = 32;
const IS_ASCII: u8 = 64;

impl Layout {
    /// `version` is as in `3.13.1`.
    pub fn of(version: &str) -> Option<&'static Self> {
        let minor: u32 = version
            .strip_prefix("3.")?
            .split('.')
            .next()?
            .parse()
            .ok()?;
        LAYOUTS.iter().find(|layout| layout.minor == minor)
    }

    /// Makes a code object through the API, and reads it back through the offsets. Needs the GIL.
    pub unsafe fn fits(&self, api: &Api, slot: isize) -> bool {
        // SAFETY: pointers are compared with the API's own before any is followed.
        unsafe {
            let Some(code) = api.checked((api.new_empty_code)(
                c"file".as_ptr(),
                c"name".as_ptr(),
                0x1234,
            )) else {
                return false;
            };
            let fits = api.attribute(code, c"co_filename") == Some(field(code, self.code.file))
                && field::<i32>(code, self.code.first_line) == 0x1234
                && *self.text(field(code, self.code.file)) == *b"file"
                && field::<usize>(code, self.code.extra) == 0
                && (api.set_code_slot)(code, slot, 0x5678) == 0
                && code_slot(code, self.code.extra, slot) == 0x5678;
            (api.release)(code);
            fits
        }
    }

    pub fn code_line_table(&self) -> usize {
        if self.minor >= 11 { 136 } else { 120 }
    }

    /// Where the header of a `str` ends, if it is ASCII and if not.
    fn text_starts(&self) -> (usize, usize) {
        if self.minor >= 12 { (40, 56) } else { (48, 72) }
    }

    /// Where an exact `str` has its characters, their width and their number.
    pub fn characters(
        &self,
        text: usize,
        memory: &mut impl Memory,
    ) -> Option<(usize, usize, usize)> {
        let ([state], (ascii_start, other_start)) =
            (memory.bytes(text + TEXT_STATE)?, self.text_starts());
        let start = text
            + if state & IS_ASCII != 0 {
                ascii_start
            } else {
                other_start
            };
        (state & IS_COMPACT != 0).then_some((
            start,
            usize::from(state >> 2 & 7),
            memory.word(text + TEXT_LEN)?,
        ))
    }

    pub unsafe fn text_len(&self, text: Object) -> usize {
        // SAFETY: the caller passes a `str`.
        unsafe { field(text, TEXT_LEN) }
    }

    /// The bytes of a `str`: UTF-8, with escaped bytes restored as `os.fsencode` would. It calls nothing, so
    /// it needs no GIL and cannot raise.
    pub unsafe fn text<'a>(&self, text: Object) -> Cow<'a, [u8]> {
        let (ascii_start, other_start) = self.text_starts();
        // SAFETY: the caller passes a `str` that outlives the result. Its state says where the characters
        // are: straight after the header, or, in a subclass, behind a pointer there.
        unsafe {
            let (len, state) = (self.text_len(text), field::<u8>(text, TEXT_STATE));
            let (width, is_compact, is_ascii) = (
                state >> 2 & 7,
                state & IS_COMPACT != 0,
                state & IS_ASCII != 0,
            );
            let data: Object = match (is_compact, is_ascii) {
                (true, true) => text.byte_add(ascii_start),
                (true, false) => text.byte_add(other_start),
                (false, _) => field(text, other_start),
            };
            match width {
                1 if is_ascii => std::slice::from_raw_parts(data.cast(), len).into(),
                1 => encode((0..len).map(|index| field::<u8>(data, index).into())),
                2 => encode((0..len).map(|index| field::<u16>(data, index * 2).into())),
                4 => encode((0..len).map(|index| field(data, index * 4))),
                _ => Cow::default(),
            }
        }
    }
}

fn encode(code_points: impl Iterator<Item = u32>) -> Cow<'static, [u8]> {
    let mut bytes = Vec::new();
    encode_into(code_points, &mut bytes);
    bytes.into()
}

pub fn encode_into(code_points: impl Iterator<Item = u32>, bytes: &mut Vec<u8>) {
    for point in code_points {
        match char::from_u32(point) {
            Some(character) => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
            None if (0xdc80..=0xdcff).contains(&point) => bytes.push(point as u8),
            None => bytes.extend([
                0xed,
                0x80 | (point >> 6 & 0x3f) as u8,
                0x80 | (point & 0x3f) as u8,
            ]),
        }
    }
}

/// What a tool has stored in a code object, or 0. Needs the GIL.
#[inline(always)]
pub unsafe fn code_slot(code: Object, extra_offset: usize, slot: isize) -> usize {
    // SAFETY: a code object's extra data is null, or a length followed by that many pointers.
    unsafe {
        let extra: *const isize = field(code, extra_offset);
        if extra.is_null() || *extra <= slot {
            0
        } else {
            *extra.offset(1 + slot) as usize
        }
    }
}
