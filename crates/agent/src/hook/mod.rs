//! Gets the agent between the program and its libraries, by editing their ELF tables in memory.
//!
//! [`objects`] reads and edits those tables, and [`libraries`] asks the dynamic loader. [`imports`]
//! redirects what all objects import, and [`exports`] what one library exports. A [`tripwire`] only
//! notices that a function is called. None of this changes a byte of code.

pub mod exports;
pub mod imports;
pub mod libraries;
pub mod objects;
pub mod tripwire;
