//! The placeholders in the names of AMD's files and folders, each spelled `%key%` or `{key}`.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::TimeZone;
use lanescope_model::{CommandLine, Process};
use regex_lite::{Captures, Regex};
use rustix::process::{Pid, getpgrp, getsid};

/// How often placeholders are expanded. A value may hold placeholders of its own, and even itself.
const MAX_ROUNDS: usize = 8;
/// Expansion stops once the text is this long.
const MAX_LEN: usize = 1 << 16;
/// Further variables that AMD's tools take the rank from, for when lanescope's own give none.
const RANK_VARIABLES: [&str; 4] = [
    "MV2_COMM_WORLD_RANK",
    "MPI_RANKID",
    "MPI_LOCALRANKID",
    "MPI_RANK",
];
const SIZE_VARIABLES: [&str; 7] = [
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "MPI_NRANKS",
    "MPI_LOCALNRANKS",
    "MPI_SIZE",
    "PMI_SIZE",
    "SLURM_NTASKS",
];

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    let variable = r"%(?:env|ENV)\{(\w+)\}%|\$(?:env|ENV)\{(\w+)\}|%q\{(\w+)\}";
    let key = r"(?:%([a-z_]{3,}\d*)%|\{([a-z_]{3,}\d*)\})([-/_]*)";
    Regex::new(&format!("{variable}|{key}|%([hpjrs])")).expect("the pattern is valid")
});

/// What the placeholders stand for in one process's files.
pub struct Values {
    host: String,
    pub pid: u32,
    parent: u32,
    siblings: usize,
    pub rank: Option<u32>,
    pub size: u32,
    words: Vec<String>,
    /// The program's name.
    pub tag: String,
    launch_time: Timestamp,
}

fn first_number(variables: &[&str]) -> Option<u32> {
    variables
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
}

impl Values {
    /// Gives the values for files that belong to no recorded process. They get this process's pid.
    pub fn of_command(command: &[OsString], launch_time: Timestamp) -> Self {
        let host = lanescope_sys::host::name();
        let command = CommandLine::from_words(command.iter().map(|word| word.as_encoded_bytes()));
        Self::of(
            &Process {
                host,
                pid: std::process::id(),
                command,
                ..Process::default()
            },
            &[],
            launch_time,
        )
    }

    /// Gives the values of one process. `all` are the trace's processes.
    pub fn of(process: &Process, all: &[Process], launch_time: Timestamp) -> Self {
        let last_rank = all.iter().filter_map(|process| process.rank).max();
        let (rank, size) = lanescope_sys::ranks::of_this_process();
        let size = size.or_else(|| first_number(&SIZE_VARIABLES));
        Self {
            tag: process.program_name(),
            host: process.host.clone(),
            pid: process.pid,
            parent: process
                .parent
                .map_or(std::process::id(), |parent| all[parent.0 as usize].pid),
            siblings: all
                .iter()
                .filter(|other| other.parent == process.parent)
                .count(),
            rank: process
                .rank
                .or(rank)
                .or_else(|| first_number(&RANK_VARIABLES)),
            size: size.unwrap_or(last_rank.map_or(1, |rank| rank.saturating_add(1))),
            words: process.command.words().to_vec(),
            launch_time,
        }
    }

    /// Replaces each placeholder that is known, and leaves the others as they are.
    pub fn expand(&self, pattern: &str) -> String {
        let mut text = pattern.to_owned();
        for _ in 0..MAX_ROUNDS {
            if text.len() < MAX_LEN {
                text = PLACEHOLDER
                    .replace_all(&text, |found: &Captures| self.replace(found))
                    .into_owned();
            }
        }
        text
    }

    fn replace(&self, found: &Captures) -> String {
        let first_of = |groups: &[usize]| {
            groups
                .iter()
                .find_map(|group| Some(found.get(*group)?.as_str()))
        };
        if let Some(name) = first_of(&[1, 2, 3]) {
            // A run keeps no environment but the rank, so all else is the launcher's.
            let rank = || {
                self.rank
                    .filter(|_| name == "RANK")
                    .map(|rank| rank.to_string())
            };
            return env::var(name)
                .ok()
                .or_else(rank)
                .unwrap_or_default()
                .trim_start_matches([' ', '/'])
                .replace([' ', '/'], "_");
        }
        let key = first_of(&[4, 5, 7]).unwrap_or_default();
        let separators = first_of(&[6]).unwrap_or_default();
        let index = key
            .strip_prefix("arg")
            .and_then(|digits| digits.parse::<usize>().ok());
        match index.map(|index| self.words.get(index)) {
            Some(None) => String::new(),
            Some(Some(word)) => in_file_name(word) + separators,
            None => self
                .value(key)
                .map_or(found[0].into(), |value| value + separators),
        }
    }

    fn value(&self, key: &str) -> Option<String> {
        let joined = |from: usize| {
            self.words
                .iter()
                .skip(from)
                .map(|word| in_file_name(word))
                .collect::<Vec<_>>()
                .join("_")
        };
        Some(match key {
            "hostname" | "h" => self.host.clone(),
            "pid" | "p" => self.pid.to_string(),
            "ppid" => self.parent.to_string(),
            // The application starts in this process's group and session.
            "pgid" => Pid::as_raw(Some(getpgrp())).to_string(),
            "psid" => Pid::as_raw(getsid(None).ok()).to_string(),
            "psize" => self.siblings.to_string(),
            "cwd" => env::current_dir().ok()?.to_string_lossy().into(),
            "job" | "j" => first_number(&["SLURM_JOB_ID"]).unwrap_or(0).to_string(),
            "rank" | "r" => self.rank.unwrap_or(0).to_string(),
            "size" | "s" => self.size.to_string(),
            "nid" => self.rank.unwrap_or(self.pid).to_string(),
            "tag" => self.tag.clone(),
            "argv" => joined(0),
            "args" => joined(1),
            "argt" => self.tag.clone() + &joined(1),
            "launch_date" => self.launched("ROCPROF_DATE_FORMAT", "%F")?,
            "launch_time" => self.launched("ROCPROF_TIME_FORMAT", "%F_%H.%M")?,
            _ => return None,
        })
    }

    fn launched(&self, variable: &str, default: &str) -> Option<String> {
        self.launch_time_as(&env::var(variable).unwrap_or(default.into()))
    }

    /// Formats the time of the launch, in the local time zone, as `strftime` would.
    pub fn launch_time_as(&self, format: &str) -> Option<String> {
        let local = self.launch_time.to_zoned_datetime(TimeZone::system());
        // As in C, what is no known conversion stays as it is.
        let config = Config::new().custom(PosixCustom::new()).lenient(true);
        BrokenDownTime::from(&local)
            .to_string_with_config(&config, format)
            .ok()
    }
}

/// Checks, before the program runs, that a folder can be written as far as its path has no
/// placeholder. That part is created. `fix` says how the user chooses another.
pub fn check_folder(pattern: &str, fix: &str) -> Result<()> {
    let is_plain = |part: &Component| !part.as_os_str().to_string_lossy().contains(['%', '{', '$']);
    let known: PathBuf = Path::new(pattern)
        .components()
        .take_while(is_plain)
        .collect();
    if known.as_os_str().is_empty() {
        return Ok(());
    }
    let probe = fs::create_dir_all(&known).and_then(|()| tempfile::tempfile_in(&known));
    probe
        .map(drop)
        .map_err(|cause| anyhow!("cannot write to {}: {cause}\n  fix: {fix}", known.display()))
}

fn in_file_name(argument: &str) -> String {
    argument
        .replace('/', "_")
        .trim_start_matches(['.', '_'])
        .into()
}
