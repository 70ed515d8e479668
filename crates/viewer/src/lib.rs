//! The viewer. One pass over a trace builds an [`Index`], from which the `server` answers the page in `page/`. What an
//! answer costs depends on the size of the screen, not on that of the trace.
//!
//! All times here count from the trace's start, so that JavaScript's numbers hold them exactly.

pub mod cache;
mod find;
mod flames;
mod index;
mod overview;
mod page;
mod picture;
mod profile;
pub mod report;
mod selection;
pub mod server;
mod source;
mod sql;

pub use self::index::Index;
pub use self::source::Sources;
