//! The viewer. An [`Index`] holds level-of-detail summaries of a trace, from which the `server`
//! answers the page in `page/`. Single events come from the store. What a picture costs depends on
//! the size of the screen, not on that of the trace.
//!
//! The timeline is made of *lanes*, such as a thread or a stream. A lane has *levels*, drawn one
//! below the other. A level shows one or two *strips*, each a sequence of *items* that do not
//! overlap. An item is a span, an op, a counter's reading, a slice of sampled stacks, or a piece
//! of idle time.
//!
//! All times here count from the trace's start, so that JavaScript's numbers hold them exactly.

#![forbid(unsafe_code)]

mod find;
mod flames;
mod index;
mod overview;
mod page;
mod picture;
pub mod report;
mod selection;
pub mod server;
mod source;
mod sql;
mod stacks;
mod statistics;
mod time;

pub use self::index::Index;
pub use self::source::Sources;
