//! The settings' values. Options outrank the environment, and that outranks the files.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use anyhow::{Error, Result, anyhow, bail};
use lanescope_terminal as terminal;

use super::catalog::{self, Kind, PREFIX, RENAMED};
use super::config_file;

/// Where a value came from, so that a message can point there.
#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    Option(String),
    Environment,
    File(PathBuf),
}

/// The values that were given, by their names without the prefix.
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<String, (String, Origin)>);

pub fn parse_switch(text: &str) -> Option<bool> {
    match &*text.trim().to_lowercase() {
        "on" | "true" | "t" | "yes" | "y" => Some(true),
        "off" | "false" | "f" | "no" | "n" => Some(false),
        other => other.parse::<u32>().ok().map(|number| number > 0),
    }
}

/// Makes the error for an option or a setting that lanescope cannot honour.
pub fn refusal(what: &str, reason: &str) -> Error {
    anyhow!(
        "{what} is not supported by lanescope's rocprof-sys: {reason}\n  fix: leave it out, or use AMD's tool"
    )
}

impl Settings {
    pub fn set(&mut self, name: &str, value: &str, origin: Origin) {
        let name = RENAMED
            .iter()
            .find(|(old, _)| *old == name)
            .map_or(name, |(_, new)| new);
        self.0.insert(name.into(), (value.trim().into(), origin));
    }

    pub fn set_default(&mut self, name: &str, value: &str) {
        if !self.is_given(name) {
            self.set(name, value, Origin::Environment);
        }
    }

    /// Adds the settings of the environment and the files to those of the options, and checks them
    /// all.
    pub fn complete(self) -> Result<Self> {
        let mut all = Self::default();
        for (name, value) in env::vars_os() {
            if let Some(name) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) {
                all.set(name, &value.to_string_lossy(), Origin::Environment);
            }
        }
        all.0.extend(self.0);
        let mut from_files = Self::default();
        for path in all.files() {
            for (name, value) in config_file::read(&path)? {
                from_files.set(&name, &value, Origin::File(path.clone()));
            }
        }
        from_files.0.extend(all.0);
        from_files
            .0
            .iter()
            .try_for_each(|(name, (value, origin))| from_files.check(name, value, origin))?;
        Ok(from_files.with_defaults_that_depend())
    }

    fn files(&self) -> Vec<PathBuf> {
        if self.0.contains_key("CONFIG_FILE") {
            return self
                .text("CONFIG_FILE")
                .split([':', ';'])
                .filter(|path| !path.is_empty())
                .map(Into::into)
                .collect();
        }
        let usual = env::home_dir()
            .map(|home| [".rocprof-sys.cfg", ".rocprof-sys.json"].map(|name| home.join(name)));
        usual
            .into_iter()
            .flatten()
            .filter(|path| path.is_file())
            .collect()
    }

    fn with_defaults_that_depend(mut self) -> Self {
        self.set_default("TRACE", &(!self.is_on("PROFILE")).to_string());
        self.set_default("PROFILE", &(!self.is_on("TRACE")).to_string());
        self.set_default(
            "USE_SAMPLING",
            &(self.text("MODE") == "sampling").to_string(),
        );
        self
    }

    /// Fails for a value that is invalid or asks for what lanescope cannot do, and warns of one
    /// that has no effect.
    fn check(&self, name: &str, value: &str, origin: &Origin) -> Result<()> {
        if let Some(setting) = catalog::honoured(name) {
            let wanted = match setting.kind {
                _ if value.is_empty() => return Ok(()),
                Kind::Switch if parse_switch(value).is_none() => "ON or OFF".into(),
                Kind::Number if !value.parse().is_ok_and(f64::is_finite) => "a number".into(),
                Kind::OneOf(choices) if !choices.contains(&value) => {
                    format!("one of {}", choices.join(", "))
                }
                _ => return Ok(()),
            };
            return Err(self.invalid(name, &format!("give {wanted}")));
        }
        if let Some((_, usual, reason)) = catalog::refused().find(|(known, ..)| *known == name) {
            let is_asked = matches!(origin, Origin::Option(_));
            match (parse_switch(value), parse_switch(usual)) {
                _ if ["", "none", "-1"].contains(&value) => {}
                (Some(false), _) if name != "ENABLED" => {}
                (Some(true), Some(true)) if name == "ENABLED" => {}
                (Some(true), _) if usual == "true" && !is_asked => terminal::warn(
                    &format!("{} has no effect: {reason}", self.describe(name)),
                    "",
                ),
                _ if value == usual && !(is_asked && ["true", "all"].contains(&usual)) => {}
                _ => return Err(refusal(&self.describe(name), reason)),
            }
        } else if !catalog::is_without_effect(name) {
            let what = self.describe(name);
            let fix = "rocprof-sys-avail -S lists the settings";
            if matches!(origin, Origin::File(_)) && self.is_on("STRICT_CONFIG") {
                bail!("{what} is not a setting\n  fix: {fix}; or set {PREFIX}STRICT_CONFIG=OFF");
            }
            terminal::warn(&format!("{what} is not a setting, and has no effect"), fix);
        }
        Ok(())
    }

    /// Names a setting the way the user gave it: as an option, a variable, or a line of a file.
    pub fn describe(&self, name: &str) -> String {
        match self.0.get(name) {
            Some((_, Origin::Option(option))) => option.clone(),
            Some((value, Origin::File(path))) => {
                format!("{PREFIX}{name}={value} in {}", path.display())
            }
            Some((value, Origin::Environment)) => format!("{PREFIX}{name}={value}"),
            None => format!("{PREFIX}{name}"),
        }
    }

    pub fn invalid(&self, name: &str, fix: &str) -> Error {
        anyhow!(
            "the value of {} is not valid\n  fix: {fix}",
            self.describe(name)
        )
    }

    /// Whether the setting has a value. An empty one stands for the default.
    pub fn is_given(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|(value, _)| !value.is_empty())
    }

    /// Gives the value or the default. It panics unless the setting is one of
    /// [`catalog::HONOURED`].
    pub fn text(&self, name: &str) -> &str {
        let default = catalog::honoured(name)
            .expect("the setting is in the catalog")
            .default;
        self.0
            .get(name)
            .map(|(value, _)| &**value)
            .filter(|value| !value.is_empty())
            .unwrap_or(default)
    }

    pub fn is_on(&self, name: &str) -> bool {
        parse_switch(self.text(name)).unwrap_or(false)
    }

    pub fn number(&self, name: &str) -> f64 {
        self.text(name).parse().unwrap_or(0.0)
    }

    /// Reads a setting in seconds as nanoseconds. A negative one gives 0.
    pub fn nanos(&self, name: &str) -> u64 {
        (self.number(name) * 1e9) as u64
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        self.text(name)
            .split([',', ';', ' ', '\t'])
            .filter(|item| !item.is_empty())
            .collect()
    }
}
