//! Gives each moment in which a device was idle to one cause, or with no device each moment of the
//! main thread.
//!
//! `gaps` finds the intervals in which a device ran nothing. `sweep` walks through the gaps and the
//! timeline together, while `threads` says what holds the host up and `rules` what holds the device.

pub mod gaps;
pub mod ledger;
pub mod rules;
mod start_up;
pub mod sweep;
pub mod threads;
