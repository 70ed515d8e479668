//! Finds programs, and tells before one starts whether the agent can be preloaded into it. Only
//! [`find`] uses the heap, since the agent calls the rest between `vfork` and `exec`.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, FileType, Mode, OFlags};
use rustix::process::{getgid, getuid};
use serde::{Deserialize, Serialize};

use crate::bytes_at;
use crate::stack_text::StackPath;

/// What keeps the agent out of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// The program has no dynamic loader.
    Static,
    /// The program is setuid or setgid to someone else.
    Privileged,
    /// The program is built for another processor or C library.
    Foreign,
    /// The agent's file cannot be read, as after a change of user or of root folder.
    AgentOutOfReach,
}

impl Obstacle {
    /// The words that complete "PROGRAM was not traced: ".
    pub fn reason(self) -> &'static str {
        match self {
            Self::Static => "it is linked statically, so no library can be preloaded into it",
            Self::Privileged => "it is setuid or setgid, so the loader ignores preloaded libraries",
            Self::Foreign => "it is built for another processor or C library",
            Self::AgentOutOfReach => {
                "it runs as a user, or under a root folder, that cannot read the agent"
            }
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::Static => "link it dynamically (without -static)",
            Self::Privileged | Self::AgentOutOfReach => {
                "start `lanescope record` after the switch, not before it"
            }
            Self::Foreign => "use a 64-bit glibc build of it",
        }
    }

    /// Whether the program's loader would complain of the agent, or die of it.
    pub fn forbids_preload(self) -> bool {
        matches!(self, Self::Foreign | Self::AgentOutOfReach)
    }
}

/// The file that `execvp` would try to run, given the value of `PATH`. A name with a slash is
/// returned as it is, unchecked.
#[inline(never)]
pub fn search(program: &[u8], path_variable: Option<&[u8]>) -> Option<StackPath> {
    if program.contains(&b'/') {
        return Some(StackPath::of(&[program]));
    }
    let folders = path_variable
        .unwrap_or(b"/bin:/usr/bin")
        .split(|byte| *byte == b':');
    folders
        .map(|folder| {
            StackPath::of(&[if folder.is_empty() { b"." } else { folder }, b"/", program])
        })
        .find(|path| path.as_c_str().is_some_and(is_runnable))
}

/// Finds the program that a shell would run for `name`, by this process's `PATH` unless the name
/// has a slash. Returns `None` unless it is a file that this user may execute.
pub fn find(name: impl AsRef<OsStr>) -> Option<PathBuf> {
    let path_variable = std::env::var_os("PATH");
    let found = search(
        name.as_ref().as_bytes(),
        path_variable.as_deref().map(OsStr::as_bytes),
    )?;
    let path = found.as_c_str().filter(|path| is_runnable(path))?;
    Some(OsStr::from_bytes(path.to_bytes()).into())
}

/// Returns the path that was given to exec to start this process, with its links not followed.
pub fn started_as() -> Option<&'static Path> {
    // SAFETY: the entry is 0, or the address of a C string that lasts as long as the process.
    let path = unsafe {
        let address = libc::getauxval(libc::AT_EXECFN) as *const libc::c_char;
        (!address.is_null()).then(|| CStr::from_ptr(address))?
    };
    Some(Path::new(OsStr::from_bytes(path.to_bytes())))
}

/// Whether `path` is a regular file that this user may execute.
pub fn is_runnable(path: &CStr) -> bool {
    rustix::fs::stat(path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file())
        && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// Says what keeps `agent` out of the runnable file at `path`. A script is judged by its
/// interpreter.
#[inline(never)]
pub fn obstacle(path: &CStr, agent: &CStr) -> Option<Obstacle> {
    if rustix::fs::access(agent, Access::READ_OK).is_err() {
        return Some(Obstacle::AgentOutOfReach);
    }
    let mut head = [0; 1280];
    let len = read_head(path, &mut head);
    if let Some(line) = head[..len].strip_prefix(b"#!") {
        let interpreter = line
            .trim_ascii_start()
            .split(u8::is_ascii_whitespace)
            .next()?;
        let interpreter = StackPath::of(&[interpreter]);
        let interpreter = interpreter.as_c_str().filter(|path| is_runnable(path))?;
        let len = read_head(interpreter, &mut head);
        return binary_obstacle(interpreter, &head[..len]);
    }
    binary_obstacle(path, &head[..len])
}

fn read_head(path: &CStr, head: &mut [u8]) -> usize {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| rustix::io::read(file, head))
        .unwrap_or(0)
}

fn binary_obstacle(path: &CStr, head: &[u8]) -> Option<Obstacle> {
    let stat = rustix::fs::stat(path).ok()?;
    let mode = Mode::from_raw_mode(stat.st_mode);
    if mode.contains(Mode::SUID) && stat.st_uid != getuid().as_raw()
        || mode.contains(Mode::SGID) && stat.st_gid != getgid().as_raw()
    {
        return Some(Obstacle::Privileged);
    }
    // The loader has no loader of its own, but it does preload.
    let file_name = path.to_bytes().rsplit(|byte| *byte == b'/').next()?;
    elf_obstacle(head).filter(|_| !file_name.starts_with(b"ld-linux") && file_name != b"ld.so")
}

/// Judges a binary by its first bytes. If its program headers lie beyond those, it is given the
/// benefit of the doubt.
fn elf_obstacle(head: &[u8]) -> Option<Obstacle> {
    const CLASS_64: u8 = 2;
    const THIS_MACHINE: u16 = if cfg!(target_arch = "aarch64") {
        183
    } else {
        62
    };
    const PT_INTERP: u32 = 3;
    const PROGRAM_HEADER_LEN: usize = 56;

    if head.len() < 64 || !head.starts_with(b"\x7fELF") {
        return None;
    }
    if head[4] != CLASS_64 || u16::from_le_bytes(bytes_at(head, 18)) != THIS_MACHINE {
        return Some(Obstacle::Foreign);
    }
    let offset = |bytes, at| u64::from_le_bytes(bytes_at(bytes, at)) as usize;
    let count = usize::from(u16::from_le_bytes(bytes_at(head, 56)));
    let table = head
        .get(offset(head, 32)..)?
        .get(..count * PROGRAM_HEADER_LEN)?;
    let mut headers = table.chunks_exact(PROGRAM_HEADER_LEN);
    let Some(interpreter) =
        headers.find(|header| u32::from_le_bytes(bytes_at(header, 0)) == PT_INTERP)
    else {
        return Some(Obstacle::Static);
    };
    let loader = head
        .get(offset(interpreter, 8)..)?
        .get(..offset(interpreter, 32))?;
    loader
        .windows(7)
        .any(|part| part == b"ld-musl")
        .then_some(Obstacle::Foreign)
}
