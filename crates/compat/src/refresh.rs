//! Keeps the folders that `lanescope compat` has filled in step with the binary.
//!
//! A folder's commands are links, so they follow an upgrade of the binary. Its libraries and Python
//! packages are copies. They call the agent through private functions, and would record no regions
//! under an agent of another version. So each recording begins with a look at the folders in use.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use lanescope_sys::executable;
use lanescope_terminal as terminal;

use crate::{environment, install};

/// Rewrites the outdated files of each folder that the program may load from, and warns of a folder
/// that it must not or cannot change. `program` is the first word of its command, if that is known.
pub fn refresh_folders(program: Option<&OsStr>) {
    for folder in folders_in_use(program) {
        if install::is_up_to_date(&folder) {
            continue;
        }
        if !belongs_to_this_binary(&folder) || install::write_files(&folder).is_err() {
            let folder = terminal::shell_word(&folder);
            terminal::warn(
                &format!(
                    "the stand-ins in {folder} are from another version of lanescope, \
                     so their regions may not be recorded"
                ),
                &format!("run `lanescope compat {folder}`, or use another folder"),
            );
        }
    }
}

/// Finds the folders that are on a search path or were linked into the program, and the one whose
/// link started this process.
fn folders_in_use(program: Option<&OsStr>) -> BTreeSet<PathBuf> {
    let linked_in = program
        .and_then(executable::find)
        .and_then(|path| lanescope_symbols::library_folders(&path).ok());
    let link_folder = executable::started_as().and_then(Path::parent);
    let search_paths = ["PYTHONPATH", "LD_LIBRARY_PATH"].map(environment::get);
    search_paths
        .iter()
        .flat_map(env::split_paths)
        .chain(linked_in.unwrap_or_default())
        .chain(link_folder.map(PathBuf::from))
        .map(|subfolder| subfolder.join(".."))
        .filter(|folder| folder.join(install::STAMP).exists())
        .filter_map(|folder| folder.canonicalize().ok())
        .collect()
}

/// Whether this user made the folder, and its commands lead to this binary. Any other folder may
/// still be right for the binary that it belongs to.
fn belongs_to_this_binary(folder: &Path) -> bool {
    let Ok(binary) = env::current_exe() else {
        return false;
    };
    let user = rustix::process::geteuid().as_raw();
    fs::metadata(folder.join(install::STAMP)).is_ok_and(|stamp| stamp.uid() == user)
        && crate::commands().any(|(link, _)| {
            fs::canonicalize(folder.join(link)).is_ok_and(|target| target == binary)
        })
}
