//! What can go wrong in a call.

use std::fmt;

use crate::*;

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The loader could not be opened, for this reason.
    NoLoader(String),
    /// The loader is too old to have this function.
    Missing(&'static str),
    /// The loader or the driver refused.
    Failed {
        /// The function's C name.
        function: &'static str,
        /// What it returned.
        status: ze_result_t,
    },
    /// The driver would not add a metric to a group, and gave this reason.
    Rejected(String),
    /// The arguments break this rule, so the driver was not called.
    Invalid(&'static str),
}

impl Error {
    /// What the driver returned, if it was called.
    pub fn status(&self) -> Option<ze_result_t> {
        if let Self::Failed { status, .. } = self {
            Some(*status)
        } else {
            None
        }
    }

    /// Whether the loader or the driver lacks the function.
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Missing(_))
            || self.status() == Some(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)
    }
}

/// The C name of a result.
pub fn result_name(status: ze_result_t) -> Option<&'static str> {
    macro_rules! name_of {
        ($($name:ident)*) => { match status { $($name => Some(stringify!($name)),)* _ => None } };
    }
    each_result!(name_of)
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoLoader(reason) => write!(out, "cannot open the Level Zero loader: {reason}"),
            Self::Missing(function) => write!(out, "the Level Zero loader has no {function}"),
            Self::Failed { function, status } => match result_name(*status) {
                Some(name) => write!(out, "{function} gave {name}"),
                None => write!(out, "{function} gave {status:#x}"),
            },
            Self::Rejected(reason) => write!(out, "the metric does not fit the group: {reason}"),
            Self::Invalid(rule) => out.write_str(rule),
        }
    }
}

impl std::error::Error for Error {}

/// Whether the call gave `tolerated` in place of success.
pub(super) fn gave(tolerated: ze_result_t, result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.status() == Some(tolerated) => Ok(true),
        other => other.map(|()| false),
    }
}
