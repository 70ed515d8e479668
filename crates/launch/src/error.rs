//! Why a recording could not begin. Once the program runs, nothing is an error any more.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {program}: no such program\n  fix: {fix}")]
    NotFound { program: String, fix: String },
    #[error("cannot run {program}: {cause}\n  fix: {fix}")]
    CannotStart {
        program: String,
        cause: io::Error,
        fix: &'static str,
    },
    #[error(
        "{0} already holds a run\n  fix: choose another folder with -o, or replace the run with --force; \
         if the ranks of one job are to share it, give them all the same --job NAME"
    )]
    HoldsRun(PathBuf),
    #[error(
        "{0} is not empty\n  fix: choose a new folder with -o, or record beside its files with --force"
    )]
    NotEmpty(PathBuf),
    #[error(
        "cannot record to {path}: {cause}\n  fix: choose a folder that you can write, on a disk with room, with -o"
    )]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error(
        "cannot unpack the agent to a private folder:\n{0}  \
         fix: point XDG_CACHE_HOME at a writable folder that allows execution, with no space or colon in its path"
    )]
    NoPlaceForAgent(String),
    #[error("{0} is not a run\n  fix: give the folder that `lanescope record` is filling")]
    NotARun(PathBuf),
    #[error(
        "nothing is being recorded to {0} any more\n  fix: read it with `lanescope report` or `lanescope last`"
    )]
    NotLive(PathBuf),
    #[error("cannot steer {path}: {cause}\n  fix: do it as the user who is recording")]
    CannotSteer { path: PathBuf, cause: io::Error },
    #[error("{0} is in the way\n  fix: choose a new folder with -o")]
    InTheWay(PathBuf),
}

impl Error {
    pub(crate) fn not_found(program: &OsStr) -> Self {
        let name = program.display().to_string();
        let fix = match Path::new(program).is_file() {
            true if name.ends_with(".py") => format!("name the interpreter too: python {name}"),
            true => format!("it is in this folder, so call it ./{name}"),
            false => "check the spelling and PATH, or give the program's path".into(),
        };
        Self::NotFound { program: name, fix }
    }

    pub(crate) fn cannot_start(program: &OsStr, cause: io::Error) -> Self {
        let fix = match cause.kind() {
            io::ErrorKind::NotFound => {
                "the file is there, so install the interpreter or loader that it names"
            }
            _ => "make it an executable file (chmod +x), or name its interpreter first",
        };
        Self::CannotStart {
            program: program.display().to_string(),
            cause,
            fix,
        }
    }

    /// As a shell would give it.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::NotFound { .. } => 127,
            Self::CannotStart { cause, .. } if cause.kind() == io::ErrorKind::NotFound => 127,
            Self::CannotStart { .. } => 126,
            _ => 1,
        }
    }
}
