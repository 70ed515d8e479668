//! What records say of the regions, marks and parameters that a program asks for by itself.

use serde::{Deserialize, Serialize};

use super::{RunningTasks, StreamId, Text};

/// Identifies a region within one process, so that any thread can end it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MarkerId {
    /// The stream on which the region began.
    pub stream: StreamId,
    /// Counts the regions that began on that stream.
    pub serial: u32,
}

/// Describes a region or a mark. Texts that the program did not give are empty, and such a line is
/// 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marker<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub domain: Text<'a>,
    pub category: Text<'a>,
    pub file: Text<'a>,
    pub line: u32,
    pub payload: Option<Number>,
}

/// What a region belongs to, which decides the regions that it nests with.
///
/// Version 1 had a `bool` in this place, whose two values the first two variants encode as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope<'a> {
    Thread,
    /// The region is detached: it nests with no other, and any thread may end it.
    Process,
    /// The region belongs to the innermost of these Python tasks.
    Task(#[serde(borrow)] RunningTasks<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Number {
    Signed(i64),
    Unsigned(u64),
    Real(f64),
}

/// The value of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value<'a> {
    Number(Number),
    Text(#[serde(borrow)] Text<'a>),
}

/// The Python task that a parameter comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParameterTask<'a> {
    /// The parameter comes from the innermost of these.
    #[serde(borrow)]
    pub tasks: RunningTasks<'a>,
    /// The innermost call is of a coroutine or a generator.
    pub is_resumable: bool,
}
