//! Tells which functions and modules a [`Selection`] takes.

use std::path::Path;

use lanescope_format::settings::selection::{Patterns, Selection};
use regex_lite::Regex;

#[derive(Debug, thiserror::Error)]
#[error(
    "'{pattern}' is no regular expression: {cause}\n  fix: write .* for any text, and \\ before ( [ * + or ?"
)]
pub struct BadPattern {
    pattern: String,
    cause: regex_lite::Error,
}

/// How much a selection wants a function or a module.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wanted {
    No,
    IfLargeEnough,
    Always,
}

struct Compiled {
    only: Vec<Regex>,
    always: Vec<Regex>,
    never: Vec<Regex>,
}

impl Compiled {
    fn new(
        Patterns {
            only,
            always,
            never,
        }: &Patterns,
    ) -> Result<Self, BadPattern> {
        let compile = |pattern: &String| {
            Regex::new(pattern).map_err(|cause| BadPattern {
                pattern: pattern.clone(),
                cause,
            })
        };
        let each = |patterns: &[String]| patterns.iter().map(compile).collect::<Result<_, _>>();
        Ok(Self {
            only: each(only)?,
            always: each(always)?,
            never: each(never)?,
        })
    }

    /// Judges something by all its names. A symbol or a name that is pasted whole matches too,
    /// whatever it means as a pattern.
    fn judge(&self, symbol: &str, names: &[impl AsRef<str>]) -> Wanted {
        let matches = |regex: &Regex| {
            regex.as_str() == symbol
                || names
                    .iter()
                    .any(|name| regex.as_str() == name.as_ref() || regex.is_match(name.as_ref()))
        };
        if !self.only.is_empty() && !self.only.iter().any(matches) || self.never.iter().any(matches)
        {
            Wanted::No
        } else if self.always.iter().any(matches) {
            Wanted::Always
        } else {
            Wanted::IfLargeEnough
        }
    }
}

/// A [`Selection`], with its patterns compiled.
pub struct Matcher {
    functions: Compiled,
    modules: Compiled,
    /// A symbol that holds none of these cannot be wanted.
    clues: Option<Vec<String>>,
    pub(crate) min_instructions: usize,
    pub(crate) min_bytes: u64,
}

impl Matcher {
    pub fn new(selection: &Selection) -> Result<Self, BadPattern> {
        let clues: Option<Vec<_>> = selection
            .functions
            .only
            .iter()
            .map(|pattern| crate::clues::of(pattern))
            .collect();
        Ok(Self {
            functions: Compiled::new(&selection.functions)?,
            modules: Compiled::new(&selection.modules)?,
            clues: clues
                .filter(|clues| !clues.is_empty())
                .map(|clues| clues.concat()),
            min_instructions: selection.min_instructions as usize,
            min_bytes: selection.min_bytes.into(),
        })
    }

    pub fn takes_module(&self, path: &Path) -> bool {
        self.judge_module(path) != Wanted::No
    }

    pub fn takes_function(&self, symbol: &[u8]) -> bool {
        self.judge_function(symbol) != Wanted::No
    }

    pub(crate) fn judge_module(&self, path: &Path) -> Wanted {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.modules.judge(&name, &[&path.to_string_lossy(), &name])
    }

    pub(crate) fn judge_function(&self, symbol: &[u8]) -> Wanted {
        let symbol = String::from_utf8_lossy(symbol);
        // Rust's newer scheme rearranges a word that is not all ASCII.
        let is_ruled_out = |clues: &Vec<String>| !clues.iter().any(|clue| symbol.contains(clue));
        if self.clues.as_ref().is_some_and(is_ruled_out) && !symbol.starts_with("_R") {
            return Wanted::No;
        }
        self.functions
            .judge(&symbol, &lanescope_symbols::spellings(&symbol))
    }
}
