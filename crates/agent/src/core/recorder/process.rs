//! One process's part of the run: a lane file from the start, and a pool from the first event. So a
//! shell or a utility that records nothing gets no pool and no thread.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use lanescope_format::loss::LossCode;
use lanescope_format::pool::{self, Mapping};
use lanescope_format::run::lane::{Backlog, Identity, Status};
use lanescope_format::run::note::Fact;
use lanescope_format::run::{roster, trim};
use lanescope_format::settings::Settings;
use lanescope_format::time::Nanos;
use lanescope_sys::stack_text::StackPath;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::Thread;
use super::saver_thread::SaverThread;
use super::sites::Sites;
use super::stream::Stream;
use super::{pauses, window};
use crate::core::session::Session;
use crate::core::{clock, os, recorder};

/// A process has one from its fork or exec to its exit or next exec. It is never freed.
pub struct Recorder {
    session: &'static Session,
    identity: Identity,
    lane_path: CString,
    /// The length of the lane file before its first block.
    lane_length: u64,
    /// It is set at the first event, to `None` if no pool could be made.
    saver: OnceLock<Option<SaverThread>>,
    pub(super) sites: Mutex<Sites>,
    /// The stream that devices and samples share.
    pub(super) devices: Mutex<Stream>,
}

impl Recorder {
    pub(super) fn create(
        session: &'static Session,
        parent: Option<&Self>,
        paused: bool,
    ) -> Option<Self> {
        let mut identity = Identity {
            paused,
            ..session.identity.clone()
        };
        if identity.pid != os::pid() {
            identity.begin_now();
            // The kernel's answer is wrong if the parent has already gone, as a daemon's does.
            identity.parent_pid = parent.map_or(identity.parent_pid, Self::pid);
        }
        identity.start = clock::pair();
        identity.start_since_unix_epoch = Nanos::since_unix_epoch();

        let folder = &session.settings.run_folder;
        keep_reserve_free(&session.settings, &identity);
        let lane_path = c_path(folder.join(identity.file_name()));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::open(&lane_path, flags, Mode::from(0o666))
            .inspect_err(|error| admit_unreported(parent, folder, *error))
            .ok()?;
        // If this fails, the empty file tells readers that a process is missing.
        let head = identity.encode_file(Status {
            last_seen: identity.start.nanos,
            ..Status::default()
        });
        lanescope_sys::file::write_all_at(file.as_fd(), &head, 0).ok()?;
        drop(file);
        roster::add(folder.as_os_str().as_bytes(), &identity.file_name());
        if identity.extras.has_parts {
            // If this fails, so does each save, which the status then says.
            let _ = window::create_first_part(folder, &identity, head.len() as u64);
        }
        Some(Self {
            session,
            identity,
            lane_path,
            lane_length: head.len() as u64,
            saver: OnceLock::new(),
            sites: Mutex::default(),
            devices: Mutex::new(Stream::NEW),
        })
    }

    pub fn pid(&self) -> u32 {
        self.identity.pid
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(super) fn settings(&self) -> &'static Settings {
        &self.session.settings
    }

    /// Whether a reader follows the run as it is written, as with `--live`.
    pub(super) fn is_followed(&self) -> bool {
        self.session.settings.options.live
    }

    /// Leaves a note in the run about this process. This is safe in a signal handler and in a
    /// `vfork` child.
    pub fn note(&self, fact: Fact) {
        if let Err(error) = self.session.note(self.pid(), fact) {
            admit_unreported(Some(self), &self.session.settings.run_folder, error);
        }
    }

    /// Returns false in a `vfork` child, which shares this memory and must leave it alone.
    pub fn is_this_process(&self) -> bool {
        self.pid() == os::pid()
    }

    pub(super) fn existing_saver(&self) -> Option<&SaverThread> {
        self.saver.get()?.as_ref()
    }

    pub(super) fn saver(&'static self) -> Option<&'static SaverThread> {
        let open = || {
            let report = |error: &Errno| {
                let reason = format!(
                    "the process's events were not recorded: no buffer could be made ({error})"
                );
                recorder::report_loss(
                    LossCode::EventsDropped,
                    reason,
                    "allow the process more memory and open files, and write access to the run",
                );
            };
            self.open_saver().inspect_err(report).ok()
        };
        self.saver.get_or_init(open).as_ref()
    }

    fn open_saver(&'static self) -> Result<SaverThread, Errno> {
        let inode = rustix::fs::stat(&self.lane_path)?.st_ino;
        let name = pool::file_name(self.identity.run_id, &self.identity.file_stem());
        let folders = [
            Path::new(pool::SHARED_FOLDER),
            &self.session.settings.spare_pool_folder,
        ];
        // A process that has changed its user may be shut out of the run. Nobody would remove its
        // pool's file then, since a salvager takes only those of its own user.
        let can_save = self.open_lane().is_ok();
        let named = folders.into_iter().filter(|_| can_save).find_map(|folder| {
            let path = folder.join(&name);
            let mapping = pool::check_room(folder)
                .and_then(|()| Mapping::create(&path))
                .ok()?;
            Some((mapping, Some(c_path(path))))
        });
        let (mapping, pool_path) = match named {
            Some(named) => named,
            None => (Mapping::anonymous()?, None),
        };
        let pool = mapping.start(&self.lane_path, inode, self.lane_length);
        let saver = SaverThread::new(self, pool, pool_path)?;
        self.write_status(Status {
            saves_inline: Thread::current().is_without_saver(),
            ..pool.status(saver.backlog())
        });
        Ok(saver)
    }

    pub(super) fn open_lane(&self) -> Result<OwnedFd, Errno> {
        rustix::fs::open(
            &self.lane_path,
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )
    }

    fn write_status(&self, status: Status) {
        // If this fails the exit status reads as unknown, and no event is lost.
        let _ = self
            .open_lane()
            .and_then(|lane| status.write_to(lane.as_fd()));
    }

    /// Saves all events so far. The pool goes on working, as it must if an exec then fails.
    pub fn save(&self) {
        if let Some(saver) = self.existing_saver() {
            saver.save_before_leaving(Thread::current().is_interrupted());
        }
    }

    /// Refuses new spans from now on, and saves the rest with the status that the process exits
    /// with.
    pub(in crate::core) fn stop(&self, exit: u8) {
        pauses::stop();
        match self.existing_saver() {
            Some(saver) => saver.finish(exit, Thread::current().is_interrupted()),
            None => self.write_status(Status {
                length: self.lane_length,
                last_seen: Nanos::now(),
                exit: Some(exit),
                backlog: Backlog::None,
                ..Status::default()
            }),
        }
    }

    /// Runs `work` while the process has no saver thread.
    pub(in crate::core) fn without_thread<T>(&'static self, work: impl FnOnce() -> T) -> T {
        match self.existing_saver() {
            Some(saver) => saver.without_thread(work),
            None => work(),
        }
    }

    pub fn has_pool(&self) -> bool {
        self.existing_saver().is_some()
    }

    /// Obeys commands and saves, on the calling thread, for a process that has no saver thread.
    pub fn save_inline(&'static self) {
        self.saver().inspect(|saver| saver.take_turn_inline());
    }

    pub fn saver_tid(&self) -> Option<u32> {
        self.existing_saver()?.tid()
    }

    pub fn has_thread(&self) -> bool {
        self.existing_saver().is_some_and(SaverThread::has_thread)
    }

    /// Unmaps the pool that a forked child has inherited with its parent's recorder.
    ///
    /// # Safety
    /// The child's one thread must have forgotten its streams, and must not be in the middle of a
    /// write.
    pub(super) unsafe fn unmap_pool(&self) {
        if let Some(saver) = self.existing_saver() {
            // SAFETY: no stream holds a chunk of the pool, and nothing else leads to a parent's
            // recorder.
            unsafe { saver.pool.unmap() };
        }
    }

    /// Detaches a forked child from its parent's pool, where that cannot be unmapped because chunks
    /// of it are still held.
    pub(super) fn disown(&self) {
        if let Some(saver) = self.existing_saver() {
            saver.pool.disown();
        }
    }
}

/// Drops old events of other processes if the disk is short. A script can fill a disk with
/// children, each of which is too short to have anything of its own to drop.
fn keep_reserve_free(settings: &Settings, identity: &Identity) {
    let room = settings.reserve.measure(&settings.run_folder);
    match (room.shortfall(), identity.extras.has_parts) {
        (0, _) => {}
        (_, true) => _ = trim::window::trim_if_due(settings, identity, None, room),
        (_, false) => {
            _ = trim::ended::remove_oldest(&settings.run_folder, &identity.host, room, None)
        }
    }
}

fn c_path(path: PathBuf) -> CString {
    CString::new(path.into_os_string().into_vec()).unwrap_or_default()
}

/// Says that the run is out of reach, as it may be after a change of user or root folder. A pool
/// can still take a count there. Failing that, the program's stderr is the last way to say
/// anything.
fn admit_unreported(reachable: Option<&Recorder>, folder: &Path, error: Errno) {
    if let Some(saver) = reachable.and_then(Recorder::existing_saver) {
        return saver.pool.count_unreported();
    }
    // A daemon may outlive its run by months, and whoever removed the run wants no more of it.
    if error != Errno::NOENT {
        let message = StackPath::formatted(format_args!(
            "lanescope: part of process {} is not recorded: cannot write to {} (errno {})\n  \
             fix: record to a folder with room that this process may write, with -o\n",
            os::pid(),
            folder.display(),
            error.raw_os_error(),
        ));
        let _ = rustix::io::write(std::io::stderr(), message.as_bytes());
    }
}
