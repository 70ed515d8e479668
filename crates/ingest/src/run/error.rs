//! Why a trace cannot be read at all. Damage is not among these: it becomes a loss, and reading
//! goes on.

use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read {path}: {cause}\n  fix: give the folder that `lanescope record` made, and check its permissions"
    )]
    Unreadable {
        path: PathBuf,
        cause: std::io::Error,
    },
    #[error(
        "{0} is not a run, which is a folder with run.json and .lane files\n  fix: give the folder that `lanescope record` made"
    )]
    NotARun(PathBuf),
    #[error(
        "{path} is in run format {version}, and this lanescope reads up to {known}\n  \
         fix: upgrade lanescope",
        known = lanescope_format::FORMAT_VERSION
    )]
    Newer { path: PathBuf, version: u64 },
}

impl Error {
    pub(super) fn reading(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Unreadable {
            path: path.into(),
            cause,
        }
    }
}
