//! A call's arguments, as a list of items that describes itself: a reader needs no table of any
//! API.
//!
//! Each argument is a label and then a value. Like records, released items never move or change.

use serde::{Deserialize, Serialize};

use crate::record::Text;

/// The most bytes that one call's arguments, or its outputs, may take.
pub const MAX_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Item<'a> {
    /// Names the parameter or field whose value follows.
    Label(Role, #[serde(borrow)] Text<'a>),
    Unsigned(u64),
    Signed(i64),
    Real(f64),
    Address(u64),
    Text(Text<'a>),
    Bytes(Text<'a>),
    /// A status code. The name is empty for one that the agent does not know.
    Status {
        code: i64,
        name: Text<'a>,
    },
    /// The pointer led to no memory.
    Unreadable,
    /// Labels and values follow, up to an [`Self::End`].
    Fields,
    /// Values follow, up to an [`Self::End`].
    List,
    End,
    /// Further items did not fit.
    More,
}

/// How the value after a label relates to the parameter that the label names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The value is the parameter or field itself.
    Own,
    /// The value is what the parameter points to.
    Target,
    /// The value is what an output's place held before the call.
    Before,
    /// The value is what the call returned.
    Result,
}

impl<'a> Item<'a> {
    /// Writes the item into `room` and returns its length, or `None` if it does not fit.
    pub fn encode(&self, room: &mut [u8]) -> Option<usize> {
        postcard::to_slice(self, room).ok().map(|used| used.len())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// Decodes a list of items, up to the first bytes that are no item.
    pub fn decode_all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (item, rest) = postcard::take_from_bytes(bytes).ok()?;
            bytes = rest;
            Some(item)
        })
    }
}
