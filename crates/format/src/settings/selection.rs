//! Which native functions a recording patches. The launcher leaves it in the run, where each agent
//! reads it.

use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "run.functions";
/// This empty file is made by the first agent that finds a function to record.
pub const MATCHED_FILE_NAME: &str = "run.matched";

/// Regular expressions, each of which may match anywhere in a name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patterns {
    /// If this is not empty, what matches none of it is passed over.
    pub only: Vec<String>,
    /// What matches is taken however small it is.
    pub always: Vec<String>,
    pub never: Vec<String>,
}

/// Chooses native functions. The default chooses all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// These are matched against demangled names, with and without their parameters.
    pub functions: Patterns,
    /// These are matched against the paths of the program and its libraries.
    pub modules: Patterns,
    pub min_instructions: u32,
    pub min_bytes: u32,
}

impl Selection {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
