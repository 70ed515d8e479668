//! Which functions and markers a recording keeps. The launcher leaves it in the run, where each
//! agent reads it.

use std::ffi::CString;

use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "run.filter";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// What matches is kept. Otherwise it is dropped.
    pub includes: bool,
    /// A shell wildcard, in which `*` crosses `/`.
    pub pattern: CString,
    /// The pattern is matched against a native function's symbol, not its readable name.
    pub is_mangled: bool,
}

/// Three lists of rules. In each the last rule that matches decides, and whatever one list excludes
/// is dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub files: Vec<Rule>,
    pub regions: Vec<Rule>,
    /// These rules match names and files alike. If the first one includes, functions that none
    /// matches are dropped.
    pub patterns: Vec<Rule>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
