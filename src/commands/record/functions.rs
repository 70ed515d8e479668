//! The flags that choose native functions, for `record` and `instrument`.

use lanescope_format::settings::selection::{Patterns, Selection};
use lanescope_patch::{BadPattern, Matcher};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Record each call of the native functions that match, by demangled name with or without
    /// parameters
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    functions: Vec<String>,
    /// Leave out the native functions that match
    #[arg(long, value_name = "REGEX", value_parser = pattern, requires = "functions")]
    skip_functions: Vec<String>,
    /// Look for them only in the programs and libraries whose path matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, requires = "functions")]
    functions_in: Vec<String>,
    /// Leave out the native functions with fewer instructions
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        requires = "functions",
        hide_default_value = true
    )]
    min_instructions: u32,
}

/// Checks, as a value parser for clap, that `text` is a regular expression that the agent can use.
pub fn pattern(text: &str) -> Result<String, BadPattern> {
    let functions = Patterns {
        only: vec![text.into()],
        ..Patterns::default()
    };
    Matcher::new(&Selection {
        functions,
        ..Selection::default()
    })
    .map(|_| text.into())
}

impl Arguments {
    /// Returns `None` if no function was asked for.
    pub fn into_selection(self) -> Option<Selection> {
        (!self.functions.is_empty()).then(|| Selection {
            functions: Patterns {
                only: self.functions,
                always: Vec::new(),
                never: self.skip_functions,
            },
            modules: Patterns {
                only: self.functions_in,
                ..Patterns::default()
            },
            min_instructions: self.min_instructions,
            min_bytes: 0,
        })
    }
}
