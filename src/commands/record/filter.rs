//! The flags of `record` that leave out functions and markers.

use std::ffi::CString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use lanescope_compat::scorep;
use lanescope_format::settings::filter::{Filter, Rule};

/// The flags as clap derives them, which loses the order between `--include` and `--exclude`.
#[derive(Args)]
struct Given {
    /// Record only what this file's rules keep, in Score-P's grammar
    #[arg(long, value_name = "FILE")]
    filter: Option<PathBuf>,
    /// Record the functions whose name, MODULE:NAME or file matches; if it comes first, only those
    #[arg(long, value_name = "PATTERN")]
    include: Vec<CString>,
    /// Leave out the functions and markers that match; the last pattern that matches decides
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<CString>,
}

/// The flags, with the patterns in the order in which they were given.
pub struct Arguments {
    file: Option<PathBuf>,
    patterns: Vec<Rule>,
}

impl Args for Arguments {
    fn augment_args(command: Command) -> Command {
        Given::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Given::augment_args_for_update(command)
    }
}

impl FromArgMatches for Arguments {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Given {
            filter,
            include,
            exclude,
        } = Given::from_arg_matches(matches)?;
        let mut rules = Vec::new();
        for (flag, patterns) in [("include", include), ("exclude", exclude)] {
            let rule = |pattern| Rule {
                includes: flag == "include",
                pattern,
                is_mangled: false,
            };
            rules.extend(
                matches
                    .indices_of(flag)
                    .into_iter()
                    .flatten()
                    .zip(patterns.into_iter().map(rule)),
            );
        }
        rules.sort_by_key(|(place, _)| *place);
        Ok(Self {
            file: filter,
            patterns: rules.into_iter().map(|(_, rule)| rule).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Arguments {
    pub fn into_filter(self) -> Result<Filter> {
        let from_file = self.file.as_deref().map(scorep::filter::read).transpose()?;
        Ok(Filter {
            patterns: self.patterns,
            ..from_file.unwrap_or_default()
        })
    }
}
