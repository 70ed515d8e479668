//! Decides which of the programs that could not be traced are worth a warning.
//!
//! Libraries run small static programs all the time, as Python's `ctypes` runs `ldconfig`, and
//! nobody misses those. So an agent that starts such a program leaves only a helper note. That
//! becomes a loss if the user named the program, or if it is seen to take time, and is otherwise
//! removed.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_format::record::Text;
use lanescope_format::run::lane::Identity;
use lanescope_format::run::note::{self, Fact, Note};
use lanescope_format::time::Nanos;
use lanescope_sys::executable::{self, Obstacle};
use lanescope_sys::processes::Stat;

use crate::run_folder::{RunFolder, has_extension};

/// A program that has taken this long, over all its runs, is part of the job.
const SIGNIFICANT: Duration = Duration::from_millis(500);

/// Tracks the time that untraced programs take.
pub struct Helpers<'a> {
    run: &'a RunFolder,
    root: &'a Identity,
    agent: &'a CStr,
    /// For each program, the time that its finished runs were seen to take.
    past_runs: HashMap<Vec<u8>, Duration>,
    /// For each pid that was running at the last look, the time that it had taken.
    running: HashMap<u32, Duration>,
}

impl<'a> Helpers<'a> {
    pub fn new(run: &'a RunFolder, root: &'a Identity, agent: &'a CStr) -> Self {
        Self {
            run,
            root,
            agent,
            past_runs: HashMap::new(),
            running: HashMap::new(),
        }
    }

    /// Goes through the helper notes that are in the run now.
    pub fn look(&mut self) {
        let paths = fs::read_dir(&self.run.path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        for path in paths.filter(|path| has_extension(path, note::HELPER_EXTENSION)) {
            let bytes = fs::read(&path).unwrap_or_default();
            let Some(
                note @ Note {
                    fact:
                        Fact::Helper {
                            pid,
                            program: Text(program),
                            obstacle,
                        },
                    ..
                },
            ) = Note::decode(&bytes)
            else {
                continue;
            };
            let is_named = is_the_job(&self.root.command, program, obstacle);
            // Only the launcher on a helper's own host can see it run.
            if note.host != self.root.host && !is_named {
                continue;
            }
            let taken = self.time_taken(pid, obstacle, note.time);
            let past_runs = self.past_runs.entry(program.into()).or_default();
            match taken {
                Some(taken) => _ = self.running.insert(pid, taken),
                None => *past_runs += self.running.remove(&pid).unwrap_or_default(),
            }
            let matters = is_named || *past_runs + taken.unwrap_or_default() >= SIGNIFICANT;
            // Of several launchers on a host, only the one that removes the note reports it.
            let is_removed = (matters || taken.is_none()) && fs::remove_file(&path).is_ok();
            if is_removed && matters {
                let reason = [program, b" was not traced: ", obstacle.reason().as_bytes()].concat();
                let fact = Fact::loss(LossCode::ProcessUntraced, &reason, obstacle.fix());
                // If the write fails, readers report the empty file that it leaves.
                let _ = Note { fact, ..note }.write_into(self.run.path.as_os_str().as_bytes());
            }
        }
    }

    /// How much of the job's time this process has kept out of the recording so far, or `None` once
    /// it has ended.
    fn time_taken(&self, pid: u32, obstacle: Obstacle, started: Nanos) -> Option<Duration> {
        let stat = Stat::of(pid)?;
        if obstacle != Obstacle::Static {
            // Whatever it starts is not traced either, as under `sudo`.
            return Some(Duration::from_nanos(
                (Nanos::now().0 - started.0).max(0) as u64
            ));
        }
        // What a static program starts, or replaces itself with, is traced. So only its own work
        // counts.
        let executable = CString::new(format!("/proc/{pid}/exe")).ok()?;
        let is_still_static =
            executable::obstacle(&executable, self.agent) == Some(Obstacle::Static);
        Some(if is_still_static {
            stat.cpu_time
        } else {
            Duration::ZERO
        })
    }
}

/// Whether the recorded command names the program, as `mpirun ./app` and `sh -c './app > log'` do.
///
/// Beside a Python program, a static one is only a wrapper, as in `uv run train.py`, or a word in
/// Python's arguments. The system's own static tools, such as `ldconfig`, are the job only if they
/// are the command itself.
fn is_the_job(command: &[Vec<u8>], program: &[u8], obstacle: Obstacle) -> bool {
    fn file_name(path: &[u8]) -> &[u8] {
        path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
    }
    let is_system_tool = program.starts_with(b"/sbin/") || program.starts_with(b"/usr/sbin/");
    let program = file_name(program);
    let words = || {
        command
            .iter()
            .flat_map(|word| word.split(|byte| b" \t\n;&|()<>'\"".contains(byte)))
            .map(file_name)
    };
    let is_python = |name: &[u8]| name.starts_with(b"python") || name.ends_with(b".py");
    let is_named = command.iter().any(|word| file_name(word) == program)
        || words().any(|name| name == program);
    let is_bystander = !is_python(program) && words().any(is_python)
        || is_system_tool && words().next() != Some(program);
    is_named && !(obstacle == Obstacle::Static && is_bystander)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_is_what_the_command_names_unless_that_only_wraps_python() {
        let is_job = |command: &[&str], program: &str, obstacle| {
            let command: Vec<_> = command
                .iter()
                .map(|word| word.as_bytes().to_vec())
                .collect();
            is_the_job(&command, program.as_bytes(), obstacle)
        };
        assert!(is_job(
            &["mpirun", "-n", "2", "./app"],
            "/home/me/app",
            Obstacle::Static
        ));
        assert!(is_job(&["./my app"], "./my app", Obstacle::Static));
        assert!(is_job(
            &["sh", "-c", "cd /home/me&&'./app'>log"],
            "./app",
            Obstacle::Static
        ));
        assert!(is_job(
            &["python3", "train.py"],
            "/opt/python3",
            Obstacle::Foreign
        ));
        assert!(is_job(
            &["python3", "train.py"],
            "/opt/python3",
            Obstacle::Static
        ));
        assert!(is_job(
            &["sudo", "python3"],
            "/usr/bin/sudo",
            Obstacle::Privileged
        ));
        assert!(!is_job(&["sh", "-c", "./apple"], "./app", Obstacle::Static));
        assert!(!is_job(
            &["python3", "-c", "run(['./app'])"],
            "./app",
            Obstacle::Static
        ));
        assert!(!is_job(
            &["sh", "-c", "ldconfig -p; ./app"],
            "/sbin/ldconfig",
            Obstacle::Static
        ));
        assert!(!is_job(
            &["uv", "run", "train.py"],
            "/usr/bin/uv",
            Obstacle::Static
        ));
    }
}
