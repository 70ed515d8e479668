//! Score-P's environment variables.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use lanescope_model::text;

/// The variables that are read, each with its default.
const VARIABLES: [(&str, &str); 15] = [
    ("SCOREP_ENABLE_PROFILING", "true"),
    ("SCOREP_ENABLE_TRACING", "false"),
    ("SCOREP_ENABLE_UNWINDING", "false"),
    ("SCOREP_EXPERIMENT_DIRECTORY", ""),
    ("SCOREP_FILTERING_FILE", ""),
    ("SCOREP_FORCE_CFG_FILES", "true"),
    ("SCOREP_IO_POSIX", "false"),
    ("SCOREP_MACHINE_NAME", ""),
    ("SCOREP_OVERWRITE_EXPERIMENT_DIRECTORY", "true"),
    ("SCOREP_PAGE_SIZE", "8k"),
    ("SCOREP_PROFILING_BASE_NAME", "profile"),
    ("SCOREP_PROFILING_FORMAT", "cube4"),
    ("SCOREP_PROFILING_MAX_CALLPATH_DEPTH", "100"),
    ("SCOREP_TOTAL_MEMORY", "16000k"),
    ("SCOREP_VERBOSE", "false"),
];

pub struct Settings {
    values: BTreeMap<&'static str, OsString>,
    pub max_depth: usize,
}

impl Settings {
    /// Reads the environment. `io` is what the options say of POSIX I/O, which holds unless its
    /// variable is set.
    pub fn read(io: bool) -> Result<Self> {
        let values = VARIABLES.map(|(name, default)| {
            let default = if name == "SCOREP_IO_POSIX" && io {
                "true"
            } else {
                default
            };
            (
                name,
                std::env::var_os(name)
                    .filter(|value| !value.is_empty())
                    .unwrap_or(default.into()),
            )
        });
        let mut this = Self {
            values: values.into(),
            max_depth: 0,
        };
        let depth = this
            .text("PROFILING_MAX_CALLPATH_DEPTH")
            .unwrap_or_default();
        this.max_depth = depth.trim().parse().map_err(|_| {
            anyhow!(
                "SCOREP_PROFILING_MAX_CALLPATH_DEPTH is {depth:?}\n  fix: set it to a number, such as 100"
            )
        })?;
        Ok(this)
    }

    /// Gives a variable's value, or `None` if it is empty. Here and below, `name` lacks the
    /// `SCOREP_`.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.values
            .get(&*format!("SCOREP_{name}"))
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.path(name).map(|path| path.to_string_lossy().into())
    }

    pub fn is_on(&self, name: &str) -> bool {
        let value = self.text(name).unwrap_or_default().to_lowercase();
        matches!(&*value, "true" | "yes" | "on")
            || value.parse::<i64>().is_ok_and(|number| number != 0)
    }

    pub fn profile_name(&self) -> Option<String> {
        self.text("PROFILING_BASE_NAME")
            .filter(|_| self.is_on("ENABLE_PROFILING"))
            .map(|stem| stem + ".cubex")
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let format = self
            .text("PROFILING_FORMAT")
            .filter(|format| !["cube4", "default"].contains(&&*format.to_lowercase()));
        let unwinding = "SCOREP_ENABLE_UNWINDING has no effect: calling contexts are not recorded";
        [
            format.map(|format| {
                format!("SCOREP_PROFILING_FORMAT={format} has no effect: the profile is CUBE4")
            }),
            self.is_on("ENABLE_UNWINDING").then(|| unwinding.into()),
        ]
        .into_iter()
        .flatten()
    }

    /// Gives `NAME=value` for each variable, quoted so that a shell can source it.
    pub fn assignments(&self) -> impl Iterator<Item = String> {
        self.values.iter().map(|(name, value)| {
            format!("{name}={}", text::command_line([value.as_encoded_bytes()]))
        })
    }
}
