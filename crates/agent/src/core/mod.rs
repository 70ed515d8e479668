//! What every recording needs.

pub mod clock;
pub mod filter;
pub mod futex;
pub mod guard;
pub mod heap;
pub mod life_cycle;
pub mod os;
pub mod peek;
pub mod process;
pub mod recorder;
pub mod sanitizer;
pub mod session;
pub mod standalone;
pub mod threads;
