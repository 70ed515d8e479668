//! AMD's style of command line, as tables: short options of two letters, switches that may be given
//! a value, and the program after `--`. Most options only set a setting.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, ArgMatches, Command};
use regex_lite::Regex;

use super::settings::{Origin, Settings, parse_switch, refusal};
use crate::unknown_option;

const COMMAND: &str = "COMMAND";

/// The values that an option takes. A text is the value's name in the help.
#[derive(Clone, Copy)]
pub enum Takes {
    /// No value, or a yes or no.
    Switch,
    One(&'static str),
    Optional(&'static str),
    /// One or more values.
    Many(&'static str),
    /// Any number of values, or none.
    Any(&'static str),
    /// One of these words.
    OneOf(&'static [&'static str]),
    /// Any number of these words.
    SomeOf(&'static [&'static str]),
}

#[derive(Clone, Copy)]
pub struct Flag {
    /// The long name and then any others, without dashes and with spaces between them.
    pub names: &'static str,
    pub takes: Takes,
    /// The settings that get the option's value, with spaces between them.
    pub sets: &'static str,
    /// The line in `--help`. An option with an empty one is hidden.
    pub help: &'static str,
}

pub const fn flag(
    names: &'static str,
    takes: Takes,
    sets: &'static str,
    help: &'static str,
) -> Flag {
    Flag {
        names,
        takes,
        sets,
        help,
    }
}

/// The options that most commands share.
pub const GENERAL: &[Flag] = &[
    flag("config c", Takes::Any("FILE"), "", "Files of settings"),
    flag(
        "verbose v",
        Takes::Optional("LEVEL"),
        "VERBOSE",
        "Below 0, the files are not announced",
    ),
    flag("debug", Takes::Switch, "DEBUG", ""),
    flag("monochrome", Takes::Switch, "MONOCHROME", ""),
];

/// One command's grammar.
pub struct Tool {
    pub name: &'static str,
    pub about: &'static str,
    /// What follows `--`, if anything does.
    pub operands: &'static str,
    /// If two flags have the same long name, the first counts.
    pub flags: Vec<Flag>,
    /// The options that are refused: each reason, and then its options with commas between them.
    pub refused: &'static [(&'static str, &'static str)],
}

/// A parsed command line. Options are looked up by their long names.
pub struct CommandLine {
    matches: ArgMatches,
    pub command: Vec<OsString>,
    /// The settings that the options set.
    pub settings: Settings,
}

impl Flag {
    pub fn long(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }

    /// The flag's short option of two capitals, such as `MI`. Clap has no such options, so they are
    /// spelled out before it parses.
    fn pair(&self) -> Option<&'static str> {
        self.names
            .split(' ')
            .find(|name| name.len() == 2 && name.bytes().all(|letter| letter.is_ascii_uppercase()))
    }

    fn argument(&self) -> Arg {
        let help = self.pair().map_or(self.help.into(), |pair| {
            format!("{} [short: -{pair}]", self.help)
        });
        let named = Arg::new(self.long())
            .long(self.long())
            .help(help)
            .hide(self.help.is_empty());
        let named =
            self.names
                .split(' ')
                .skip(1)
                .fold(named, |named, name| match name.parse::<char>() {
                    Ok(letter) => named.short(letter),
                    Err(_) => named.alias(name),
                });
        let switch = |text: &str| {
            parse_switch(text)
                .map(|is_on| is_on.to_string())
                .ok_or("give yes or no")
        };
        let single = named.clone().allow_negative_numbers(true);
        let list = named.action(ArgAction::Append);
        match self.takes {
            Takes::Switch => single
                .num_args(0..=1)
                .default_missing_value("true")
                .value_name("BOOL")
                .value_parser(switch),
            Takes::One(name) => single.value_name(name),
            Takes::Optional(name) => single.num_args(0..=1).value_name(name),
            Takes::Many(name) => list.num_args(1..).value_name(name),
            Takes::Any(name) => list.num_args(0..).value_name(name),
            Takes::OneOf(choices) => single
                .value_name("WHICH")
                .value_parser(PossibleValuesParser::new(choices)),
            Takes::SomeOf(choices) => list
                .num_args(0..)
                .value_name("WHICH")
                .value_parser(PossibleValuesParser::new(choices)),
        }
    }
}

impl Tool {
    /// Parses this process's command line. It exits if help is asked for or an option is unknown.
    pub fn parse(mut self) -> Result<CommandLine> {
        let refused = self.refused.iter().flat_map(|(reason, options)| {
            options
                .split(", ")
                .map(|names| (flag(names, Takes::Any("VALUE"), "", ""), *reason))
        });
        let refused: Vec<_> = refused.collect();
        self.flags.extend(refused.iter().map(|(flag, _)| flag));
        let mut seen = std::collections::BTreeSet::new();
        self.flags.retain(|flag| seen.insert(flag.long()));

        let matches = self.command().try_get_matches_from(self.words());
        let matches =
            matches.unwrap_or_else(|error| unknown_option::refuse_by_name(error, self.name).exit());
        let command = matches
            .try_get_many(COMMAND)
            .ok()
            .flatten()
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        let mut line = CommandLine {
            matches,
            command,
            settings: Settings::default(),
        };
        for (flag, reason) in refused {
            let is_off =
                matches!(line.values(flag.long())[..], [only] if parse_switch(only) == Some(false));
            if line.has(flag.long()) && !is_off {
                return Err(refusal(&format!("--{}", flag.long()), reason));
            }
        }
        for flag in self
            .flags
            .iter()
            .filter(|flag| line.has(flag.long()))
            .collect::<Vec<_>>()
        {
            let value = line.values(flag.long()).join(" ");
            flag.sets
                .split_terminator(' ')
                .for_each(|name| line.set(flag.long(), name, &value));
        }
        if line.has("config") {
            line.set("config", "CONFIG_FILE", &line.values("config").join(":"));
        }
        Ok(line)
    }

    fn command(&self) -> Command {
        let operands = (!self.operands.is_empty()).then(|| {
            let operands = Arg::new(COMMAND).num_args(1..).last(true).hide(true);
            operands.value_parser(clap::value_parser!(OsString))
        });
        let dashes = if operands.is_some() { " -- " } else { "" };
        Command::new(self.name)
            .about(format!(
                "{} This is lanescope, standing in for AMD's {}.",
                self.about, self.name
            ))
            .version(concat!("(lanescope) ", env!("CARGO_PKG_VERSION")))
            .override_usage(format!("{} [options]{dashes}{}", self.name, self.operands))
            .after_help("rocprof-sys-avail -S -d lists the ROCPROFSYS_* settings.")
            .max_term_width(100)
            .no_binary_name(true)
            .args_override_self(true)
            .args(self.flags.iter().map(Flag::argument).chain(operands))
    }

    /// Rewrites this process's arguments into a form that clap can parse.
    fn words(&self) -> Vec<OsString> {
        let mut words: Vec<_> = std::env::args_os().skip(1).collect();
        // With no options, the program needs no dashes before it.
        if !self.operands.is_empty()
            && words
                .first()
                .is_some_and(|word| !word.as_encoded_bytes().starts_with(b"-"))
        {
            words.insert(0, "--".into());
        }
        for word in words.iter_mut().take_while(|word| *word != "--") {
            let pair = word.to_str().and_then(|word| word.strip_prefix('-'));
            if let Some(flag) = self
                .flags
                .iter()
                .find(|flag| pair.is_some() && flag.pair() == pair)
            {
                *word = format!("--{}", flag.long()).into();
            }
        }
        words
    }
}

impl CommandLine {
    pub fn has(&self, option: &str) -> bool {
        self.matches.try_contains_id(option).unwrap_or(false)
    }

    pub fn values(&self, option: &str) -> Vec<&str> {
        self.matches
            .try_get_many::<String>(option)
            .ok()
            .flatten()
            .into_iter()
            .flatten()
            .map(|value| &**value)
            .collect()
    }

    pub fn value(&self, option: &str) -> Option<&str> {
        self.values(option).pop()
    }

    pub fn is_on(&self, option: &str) -> bool {
        self.value(option) == Some("true")
    }

    pub fn count(&self, option: &str) -> Result<Option<u32>> {
        let parse = |text: &str| match text.parse() {
            Ok(count) => Ok(count),
            Err(_) => bail!("the value of --{option} is not valid\n  fix: give a whole number"),
        };
        self.value(option).map(parse).transpose()
    }

    pub fn patterns(&self, option: &str) -> Result<Vec<Regex>> {
        let parse = |pattern| match Regex::new(pattern) {
            Ok(regex) => Ok(regex),
            Err(cause) => bail!(
                "--{option} {pattern} is no regular expression: {cause}\n  fix: escape what is meant as text"
            ),
        };
        self.values(option).into_iter().map(parse).collect()
    }

    /// Sets the setting `name`, and notes `option` as its origin for messages.
    pub fn set(&mut self, option: &str, name: &str, value: &str) {
        self.settings
            .set(name, value, Origin::Option(format!("--{option}")));
    }

    pub fn require_command(&self) -> Result<()> {
        if self.command.is_empty() {
            bail!("no program was given\n  fix: name it after --");
        }
        Ok(())
    }
}
