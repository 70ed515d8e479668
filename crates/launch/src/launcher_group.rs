//! Lets the launchers of one job's ranks fill one run. They meet in a folder, and need only what
//! NFS makes atomic: `mkdir`, exclusive creation and rename.
//!
//! The first to come prepares the run, and the last to leave reads it. None waits for another's
//! program, so a rank that fails ends its job as it would untraced.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use lanescope_format::run::lane::{Identity, LaneHeader, Status};

use crate::job::Job;
use crate::{Error, Result};

/// Each launcher has a file with this extension while its program runs.
const PRESENT: &str = "present";
/// A launcher gives its file this extension once its program has ended.
const LEFT: &str = "left";
/// This file holds the run's path, once the run is prepared.
const READY: &str = "ready";
/// This file says that the last launcher is reading the run, so that no other may join.
const CLOSED: &str = "closed";

/// How long a launcher waits for the first one to prepare the run.
const PATIENCE_WITH_FIRST: Duration = Duration::from_secs(60);
/// How long after a launcher's start the job's other ranks may still come.
const SPREAD_OF_STARTS: Duration = Duration::from_secs(3);
/// Where a later job can have the same key, launchers show this often that they are alive.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// This launcher's membership of the group that fills one run.
pub struct LauncherGroup {
    pub folder: PathBuf,
    /// The run that another launcher has prepared. If there is none, this launcher must prepare it.
    pub prepared_run: Option<PathBuf>,
    job: Job,
    joined: Instant,
    last_beat: Cell<Instant>,
}

/// Waits until `holds` returns true, and returns false at the deadline. It asks less and less
/// often, because thousands of ranks may be asking one file server.
fn wait_until(deadline: Instant, mut holds: impl FnMut() -> bool) -> bool {
    const LONGEST_PAUSE: Duration = Duration::from_millis(200);
    let started = Instant::now();
    while !holds() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep((Duration::from_millis(10) + started.elapsed() / 8).min(LONGEST_PAUSE));
    }
    true
}

impl LauncherGroup {
    /// Joins the launchers that aim at the same `target`, in a folder beside it. Returns `None`
    /// outside a job of several ranks, unless the job is given a `name`.
    pub fn meet(target: &Path, name: Option<&str>) -> Result<Option<Self>> {
        let Some(job) = name.map(Job::named).or_else(Job::of_this_process) else {
            return Ok(None);
        };
        let unwritable = |cause| Error::Unwritable {
            path: target.into(),
            cause,
        };
        let target: PathBuf = std::path::absolute(target)
            .map_err(unwritable)?
            .components()
            .collect();
        target
            .parent()
            .map(fs::create_dir_all)
            .transpose()
            .map_err(unwritable)?;
        let stem = target.with_added_extension(format!("job-{:016x}", job.key));
        let mut launcher_group = Self {
            folder: PathBuf::new(),
            prepared_run: None,
            job,
            joined: Instant::now(),
            last_beat: Instant::now().into(),
        };
        // A job may record several times in a row, and a rank may be a round ahead of another.
        let folder = |round: u32| stem.with_added_extension(round.to_string());
        let mut round = (1..=8).find(|round| folder(*round).exists()).unwrap_or(1);
        loop {
            launcher_group.folder = folder(round);
            match launcher_group.join() {
                Ok(true) => return Ok(Some(launcher_group)),
                Ok(false) => round += 1,
                // The first launcher has given up, and this one will find out why.
                Err(cause)
                    if cause.kind() == io::ErrorKind::NotFound
                        && stem.parent().is_some_and(Path::is_dir) => {}
                Err(cause) => {
                    return Err(Error::Unwritable {
                        path: folder(round),
                        cause,
                    });
                }
            }
        }
    }

    fn own_file(&self, state: &str) -> PathBuf {
        self.folder.join(format!("{}.{state}", self.job.member))
    }

    /// Tries to join the round in `self.folder`. Returns false if that is over, or has had this
    /// rank.
    fn join(&mut self) -> io::Result<bool> {
        let is_new = |made: io::Result<()>| match made {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            other => other.map(|()| true),
        };
        let is_first = is_new(fs::create_dir(&self.folder))?;
        let head = Identity::of_this_process(0, []).encode_file(Status::default());
        let sign_in = || File::create_new(self.own_file(PRESENT))?.write_all(&head);
        if self.own_file(LEFT).exists() || self.was_killed() || !is_new(sign_in())? {
            return Ok(false);
        }
        if is_first {
            return Ok(true);
        }
        // A launcher that closes the round and then sees this one opens it again.
        if !wait_until(Instant::now() + Duration::from_secs(1), || {
            !self.has_file(CLOSED)
        }) {
            return Ok(false);
        }
        let is_settled = || self.has_file(READY) || !self.own_file(PRESENT).exists();
        if !wait_until(Instant::now() + PATIENCE_WITH_FIRST, is_settled) {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "the rank that came first never prepared the run",
            ));
        }
        self.prepared_run = Some(OsString::from_vec(fs::read(self.folder.join(READY))?).into());
        Ok(true)
    }

    /// Tells the other launchers that `run` is prepared.
    pub(crate) fn announce(&self, run: &Path) -> io::Result<()> {
        let draft = self.folder.join(READY).with_extension("draft");
        fs::write(&draft, run.as_os_str().as_bytes())?;
        fs::rename(draft, self.folder.join(READY))
    }

    /// Whether the group's folder has this file. NFS remembers for up to a minute that a name was
    /// absent, but opening the folder makes it ask the server.
    fn has_file(&self, name: &str) -> bool {
        File::open(&self.folder).is_ok() && self.folder.join(name).exists()
    }

    fn all_files(&self) -> impl Iterator<Item = PathBuf> {
        self.folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    }

    fn files(&self, state: &str) -> impl Iterator<Item = PathBuf> {
        self.all_files()
            .filter(move |path| crate::run_folder::has_extension(path, state))
    }

    fn count(&self, state: &str) -> usize {
        self.files(state).count()
    }

    /// Whether any launcher's program still runs. It stops listing at the first, so that a large
    /// job's ranks do not each read the whole folder.
    fn is_anyone_present(&self) -> bool {
        self.files(PRESENT).next().is_some()
    }

    /// Whether this round was left behind by an earlier job with the same key, whose launchers have
    /// all died.
    fn was_killed(&self) -> bool {
        let is_dead = |path: PathBuf| match LaneHeader::of(&path)
            .filter(|(launcher, _)| launcher.is_on_this_host())
        {
            Some((launcher, _)) => !launcher.is_running() && path.exists(),
            None => path
                .metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|written| written.elapsed().is_ok_and(|age| age > 4 * HEARTBEAT)),
        };
        let mut present = self.files(PRESENT).peekable();
        !self.job.is_unique && present.peek().is_some() && present.all(is_dead)
    }

    pub(crate) fn show_life(&self) {
        if !self.job.is_unique && self.last_beat.get().elapsed() > HEARTBEAT {
            self.last_beat.set(Instant::now());
            let _ = File::options()
                .write(true)
                .open(self.own_file(PRESENT))
                .and_then(|file| file.set_modified(SystemTime::now()));
        }
    }

    pub fn has_run(&self) -> bool {
        self.has_file(READY)
    }

    /// Calls [`Self::disband`], unless ranks are still to come. Those must find the run, or
    /// `--force` would have them replace it.
    pub fn disband_if_complete(&self) {
        if self.job.is_unique && self.count(LEFT) < self.job.size as usize {
            let _ = fs::remove_file(self.folder.join(CLOSED));
        } else {
            self.disband();
        }
    }

    /// Leaves the group, and returns whether this launcher was the last. That one is to read the
    /// run and then call [`Self::disband`].
    pub fn leave(&self) -> bool {
        let _ = fs::rename(self.own_file(PRESENT), self.own_file(LEFT));
        wait_until(self.joined + SPREAD_OF_STARTS, || {
            let size = if self.job.size == 0 {
                usize::MAX
            } else {
                self.job.size as usize
            };
            self.is_anyone_present() || !(1..size).contains(&self.count(LEFT))
        });
        while !self.is_anyone_present() && File::create_new(self.folder.join(CLOSED)).is_ok() {
            if !self.is_anyone_present() {
                return true;
            }
            let _ = fs::remove_file(self.folder.join(CLOSED));
        }
        false
    }

    /// Removes the group's own files, and its folder if that leaves it empty.
    pub fn disband(&self) {
        let mut files: Vec<_> = self.all_files().collect();
        files.sort_by_key(|file| file.ends_with(CLOSED));
        files.iter().for_each(|file| _ = fs::remove_file(file));
        let _ = fs::remove_dir(&self.folder);
    }
}

/// A first launcher that fails before the run is ready lets the others try.
impl Drop for LauncherGroup {
    fn drop(&mut self) {
        if self.prepared_run.is_none() && self.own_file(PRESENT).exists() && !self.has_run() {
            self.disband();
        }
    }
}
