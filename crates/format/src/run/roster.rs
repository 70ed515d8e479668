//! Rosters name the lane files and notes of a run, so that a reader can tell when a copy lacks one.
//!
//! Each host has its own, because appends from several hosts of an NFS overwrite each other. A name
//! is added only after its file has been made. A roster may thus lack a name, but never has one
//! that the run should not.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use lanescope_sys::file::check_file_size_limit;
use lanescope_sys::folder;
use lanescope_sys::stack_text::{StackPath, StackText};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::run::lane;
use crate::run::{disk, note, parts};

pub const EXTENSION: &str = "roster";
/// Room that is left below `ulimit -f`. Others may append between the check and the write, and
/// passing the limit raises a signal.
const MARGIN_BYTES: u64 = 4096;

/// The host of the lane file or note with this name, which is `HOST-PID-NS.EXTENSION`. `None` for
/// any other name.
pub fn host_of(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.')?;
    stem.rsplitn(3, '-')
        .nth(2)
        .filter(|_| [lane::EXTENSION, note::EXTENSION].contains(&extension))
}

/// Whether this is one of the files that say that whole processes were dropped, and that a copy
/// must not lack either.
fn is_marker(name: &str) -> bool {
    [parts::TRIMMED_FILE_NAME, disk::MARKER_FILE_NAME].contains(&name)
}

fn open(run: &[u8], host: &str) -> Result<OwnedFd, Errno> {
    let path = StackPath::of(&[run, b"/", host.as_bytes(), b".", EXTENSION.as_bytes()]);
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
    rustix::fs::open(
        path.as_c_str().ok_or(Errno::NAMETOOLONG)?,
        flags,
        Mode::from(0o666),
    )
}

/// Appends names that each come after a line break of their own, so that one which a full disk has
/// cut spoils no other.
fn append(roster: &OwnedFd, lines: &[u8]) -> Result<(), Errno> {
    check_file_size_limit(
        rustix::fs::fstat(roster)?.st_size as u64 + lines.len() as u64 + MARGIN_BYTES,
    )?;
    rustix::io::write(roster, lines).map(drop)
}

/// Adds a file that has just been made. Needs no heap and no lock.
#[inline(never)]
pub fn add(run: &[u8], name: &str) {
    let line = StackText::<128>::of(&[b"\n", name.as_bytes()]);
    let _ = host_of(name).map(|host| append(&open(run, host)?, line.as_bytes()));
}

/// Removes the host's roster. Call this before removing any of the host's files, and [`rewrite`]
/// afterwards.
pub fn withdraw(run: &Path, host: &str) {
    let _ = fs::remove_file(run.join(format!("{host}.{EXTENSION}")));
}

/// Makes the host's roster anew from the files that are there.
pub fn rewrite(run: &Path, host: &str) {
    withdraw(run, host);
    // It is opened before the listing. If another process removes a listed file, it then withdraws
    // this very roster.
    let Ok(roster) = open(run.as_os_str().as_bytes(), host) else {
        return;
    };
    let names = folder::names(run).filter(|name| host_of(name) == Some(host) || is_marker(name));
    let _ = append(
        &roster,
        names
            .flat_map(|name| ["\n".into(), name])
            .collect::<String>()
            .as_bytes(),
    );
}

/// The names in the roster at `path` for which `is_wanted` holds.
pub fn read(path: &Path, is_wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let lines = File::open(path)
        .into_iter()
        .flat_map(|file| BufReader::new(file).split(b'\n'))
        .map_while(Result::ok);
    let names = lines.filter_map(|line| String::from_utf8(line.trim_ascii().into()).ok());
    names
        .filter(|name| (host_of(name).is_some() || is_marker(name)) && is_wanted(name))
        .collect()
}
