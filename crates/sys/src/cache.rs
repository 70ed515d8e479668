//! The folders in which lanescope keeps what it can make again. Only their user can change them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Lists the candidates for the cache, best first. The home folder leads, since a cluster's other
/// nodes see it too.
pub fn folders() -> impl Iterator<Item = PathBuf> {
    let own = [
        ("XDG_CACHE_HOME", "lanescope"),
        ("HOME", ".cache/lanescope"),
        ("XDG_RUNTIME_DIR", "lanescope"),
    ];
    let own = own
        .into_iter()
        .filter_map(|(variable, name)| Some(Path::new(&std::env::var_os(variable)?).join(name)));
    let shared = [
        std::env::temp_dir(),
        "/tmp".into(),
        "/var/tmp".into(),
        "/dev/shm".into(),
    ];
    own.chain(shared.map(|folder| folder.join(format!("lanescope-cache-{}", user()))))
        .filter(|path| path.is_absolute())
}

/// Prepares the subfolder `name` in each usable candidate that is not in memory, for files that may
/// be large.
pub fn on_disk(name: &str) -> impl Iterator<Item = PathBuf> {
    let in_memory: Vec<PathBuf> = std::env::var_os("XDG_RUNTIME_DIR")
        .map(Into::into)
        .into_iter()
        .chain(["/dev/shm".into()])
        .collect();
    folders()
        .filter(move |folder| {
            !in_memory
                .iter()
                .any(|parent| folder.parent() == Some(parent))
        })
        .filter_map(move |folder| prepare(&folder).ok().map(|()| folder.join(name)))
        .filter(|subfolder| prepare(subfolder).is_ok())
}

/// Returns those of [`on_disk`]'s folders that exist already, and makes none.
pub fn existing(name: &str) -> impl Iterator<Item = PathBuf> {
    folders()
        .filter(|folder| check_is_private(folder).is_ok())
        .map(move |folder| folder.join(name))
        .filter(|subfolder| check_is_private(subfolder).is_ok())
}

/// Creates the folder if it is missing. Fails if another user could change what is in it.
pub fn prepare(folder: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    check_is_private(folder)
}

fn check_is_private(folder: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(folder)?;
    if !metadata.is_dir() || metadata.uid() != user() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("others could change what is in it"));
    }
    Ok(())
}
