//! The original tools gain options with each release. One that a stand-in has never heard of is
//! refused by name, as are those that it knows and cannot honour.

use clap::error::{ContextKind, ErrorKind};

/// Rewords clap's error for an unknown option, and leaves any other error as it is.
pub fn refuse_by_name(error: clap::Error, tool: &str) -> clap::Error {
    let word = error
        .get(ContextKind::InvalidArg)
        .map(ToString::to_string)
        .unwrap_or_default();
    if error.kind() != ErrorKind::UnknownArgument || !word.starts_with('-') {
        return error;
    }
    let fix = match error.get(ContextKind::SuggestedArg) {
        Some(similar) => format!("check whether you meant {similar}; or leave it out"),
        None => "leave it out".into(),
    };
    let message = format!(
        "{word} is not supported by lanescope's {tool}: it has no such option\n  \
         fix: {fix}, or use the original; {tool} --help lists the options\n"
    );
    clap::Error::raw(ErrorKind::UnknownArgument, message)
}
