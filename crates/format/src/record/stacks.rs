//! What records say of a thread's whole stack.

use serde::{Deserialize, Serialize};

use super::Text;
use crate::time::Nanos;

/// A thread's stack at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample<'a> {
    pub tid: u32,
    pub time: Nanos,
    /// How much of the thread's time the sample stands for.
    pub weight_ns: u64,
    pub on_cpu: bool,
    /// The line that the innermost frame has reached, if that frame is Python's. Otherwise it is 0.
    pub line: u32,
    /// The [packed](super::code::pack) ids of the frames' sites, from the root to the leaf.
    #[serde(borrow)]
    pub frames: Text<'a>,
}

/// A frame of a Python thread, with the line that it has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PythonLine<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub file: Text<'a>,
    pub line: u32,
    pub is_library: bool,
}

impl<'a> PythonLine<'a> {
    /// Encodes one frame. A stack is its frames end to end, the innermost first.
    pub fn pack(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// Decodes a stack, up to the first bytes that are no frame.
    pub fn unpack(Text(mut bytes): Text<'a>) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (frame, rest) = postcard::take_from_bytes(bytes).ok()?;
            bytes = rest;
            Some(frame)
        })
    }
}
