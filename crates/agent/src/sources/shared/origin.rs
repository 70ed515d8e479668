//! Finds the line of the user's code that led to a launch.

use lanescope_format::record::SiteId;

use crate::sources::python;
use crate::sources::shared::code::callers;

/// Returns the line to blame for a launch on this thread: Python's, or else the native caller's.
pub fn of_launch() -> Option<SiteId> {
    python::origin().or_else(callers::site)
}
