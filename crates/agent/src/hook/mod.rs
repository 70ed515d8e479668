//! Gets the agent between the program and its libraries.

pub mod exports;
pub mod imports;
pub mod libraries;
pub mod objects;
pub mod tripwire;
