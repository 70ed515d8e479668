//! What the planner hands to the agent. Addresses are the file's own, before any load bias.
//!
//! Rewritten binaries carry a plan, and any later agent may be asked to read it. So its encoding
//! never changes under one [`PLAN_TAG`].

use serde::{Deserialize, Serialize};

/// The length of the jump that leads to a trampoline.
pub const JUMP_BYTES: usize = 5;

/// The tag of the entry in a dynamic section that holds the address of an encoded [`Plan`]. It is
/// in the range that is left to operating systems.
pub const PLAN_TAG: usize = 0x6c73_0001;

/// How to hook one function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    pub symbol: Vec<u8>,
    pub address: u64,
    /// The bytes that must be at `address` for the patch to be right.
    pub original: Vec<u8>,
    pub springboard: Option<Springboard>,
    /// Code that does what the function's first instructions did, and goes on with the rest.
    pub moved: Vec<u8>,
    pub references: Vec<Reference>,
}

/// Padding nearby that takes the jump, for a function that has room only for a short jump to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Springboard {
    pub address: u64,
    pub original: [u8; JUMP_BYTES],
}

/// Four bytes of the moved code, at `offset`, that are to hold the distance from its offset `from`
/// to the address `target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    pub offset: u16,
    pub from: u16,
    pub target: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan(pub Vec<Patch>);

impl Plan {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// Other bytes may follow the plan.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
