//! Puts the stand-ins' commands, libraries, headers and Python packages into a folder. It never
//! replaces a file that lanescope did not write.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{env, fs, io};

use anyhow::{Result, anyhow, bail};
use lanescope_model::text;

use crate::STAND_INS;

/// An entry of [`crate::StandIn::files`] for a file under the calling module's `python/`.
macro_rules! python_file {
    ($path:literal) => {
        (
            concat!("python/", $path),
            include_bytes!(concat!("python/", $path)),
        )
    };
}

/// An entry of [`crate::StandIn::files`] for a library that `build.rs` has made.
macro_rules! library {
    ($soname:literal) => {
        (
            concat!("lib/", $soname),
            include_bytes!(concat!(env!("OUT_DIR"), "/", $soname)),
        )
    };
}

/// The `lanescope` package's way to find the agent. A stand-in's package gets its own copy, so that
/// it works where that package is not installed.
pub(crate) const FIND_AGENT: &[u8] = include_bytes!("../../../python/lanescope/_find_agent.py");

pub(crate) use {library, python_file};

/// Each variable that must search the folder, and the subfolder that it gets. `PATH` comes apart.
const SEARCH_PATHS: [(&str, &str); 4] = [
    ("PYTHONPATH", "python"),
    ("LD_LIBRARY_PATH", "lib"),
    ("LIBRARY_PATH", "lib"),
    ("CPATH", "include"),
];

/// This empty file marks a folder whose files are ours to replace.
pub(crate) const STAMP: &str = ".lanescope-compat";

/// Writes all stand-ins into `folder`, and returns the shell lines that put them on the search
/// paths.
pub fn install(folder: &Path) -> Result<String> {
    let cannot = |cause| {
        anyhow!(
            "cannot write to {}: {cause}\n  fix: choose another folder",
            folder.display()
        )
    };
    let bin = std::path::absolute(folder.join("bin")).map_err(cannot)?;
    if bin.as_os_str().as_bytes().contains(&b':') {
        bail!(
            "{} cannot stand in PATH, as it has a colon\n  fix: choose another folder",
            bin.display()
        );
    }
    let binary = env::current_exe()?;
    for (name, _) in crate::commands() {
        let link = folder.join(name);
        link.parent()
            .map(fs::create_dir_all)
            .transpose()
            .map_err(cannot)?;
        if leads_to_lanescope(&link, &binary) {
            fs::remove_file(&link).map_err(cannot)?;
        } else if link.symlink_metadata().is_ok() {
            bail!(
                "{} exists, and is not a stand-in\n  fix: choose another folder, or remove it",
                link.display()
            );
        }
        symlink(&binary, link).map_err(cannot)?;
    }
    write_files(folder).map_err(cannot)?;

    let quoted = |folder: &Path| text::command_line([folder.as_os_str().as_bytes()]);
    let mut lines = format!("export PATH={}:\"$PATH\"\n", quoted(&bin));
    for (name, subfolder) in SEARCH_PATHS {
        let ours = quoted(&bin.with_file_name(subfolder));
        // An unset variable gets no colon, since an empty entry stands for the working folder.
        lines += &format!("export {name}={ours}\"${{{name}:+:${name}}}\"\n");
    }
    Ok(lines)
}

fn leads_to_lanescope(link: &Path, binary: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.ends_with("lanescope") || target == binary)
}

fn files() -> impl Iterator<Item = (&'static str, &'static [u8])> {
    STAND_INS
        .into_iter()
        .flat_map(|stand_in| stand_in.files)
        .copied()
}

/// Gives the name that a linker looks for, such as `lib/libx.so` for `lib/libx.so.1`. It is `None`
/// for a file that is no versioned library.
fn linker_name(path: &str) -> Option<&str> {
    path.split_inclusive(".so")
        .next()
        .filter(|name| *name != path)
}

fn has_content(path: &Path, bytes: &[u8]) -> bool {
    fs::read(path).is_ok_and(|content| content == bytes)
}

/// Whether the folder has each file as this binary would write it.
pub(crate) fn is_up_to_date(folder: &Path) -> bool {
    files().all(|(name, bytes)| has_content(&folder.join(name), bytes))
}

/// Puts a file in place by a rename, since a running program may have the old one mapped. The
/// draft's name is random, since the ranks of a job may do this at once from several hosts.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent)?;
    let mut draft = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(parent)?;
    draft.write_all(bytes)?;
    draft.persist(path)?;
    Ok(())
}

/// Writes the libraries, headers and Python packages that are missing or differ, but no command.
pub(crate) fn write_files(folder: &Path) -> io::Result<()> {
    let mut names = files()
        .flat_map(|(name, _)| [Some(name), linker_name(name)])
        .flatten();
    if !folder.join(STAMP).exists()
        && let Some(taken) = names.find(|name| folder.join(name).symlink_metadata().is_ok())
    {
        return Err(io::Error::other(format!(
            "{taken} exists, and is not a stand-in"
        )));
    }
    fs::create_dir_all(folder)?;
    fs::write(folder.join(STAMP), "")?;
    for (name, bytes) in files() {
        let path = folder.join(name);
        if !has_content(&path, bytes) {
            replace(&path, bytes)?;
        }
        if let Some(link) = linker_name(name)
            && let Err(error) = symlink(name.trim_start_matches("lib/"), folder.join(link))
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error);
        }
    }
    Ok(())
}
