//! The run behind a stand-in, which is removed once the stand-in's own files are written.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use lanescope_launch::LauncherGroup;
use lanescope_model::{Loss, Process};
use lanescope_store::Trace;
use lanescope_sys::processes::{self, Stat};
use lanescope_terminal::{self as terminal, Warnings};
use tempfile::TempDir;

use crate::{Tracer, scan};

pub struct ScratchRun {
    pub tracer: Tracer,
    folder: PathBuf,
    /// Removes the folder when it is dropped. It is `None` if the folder is kept, or shared with
    /// other launchers.
    owner: Option<TempDir>,
    is_kept: bool,
}

impl ScratchRun {
    /// Makes the run's folder among the temporary files.
    pub fn new(tracer: Tracer, tool: &str) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(&format!("lanescope-{tool}-"))
            .tempdir();
        folder.map(|folder| Self::owning(tracer, folder)).map_err(|cause| {
            anyhow!("cannot make a folder for the run: {cause}\n  fix: point TMPDIR at a writable folder")
        })
    }

    /// Makes the run's folder on the disk that the results go to, where it outlives a job that is
    /// killed.
    pub fn next_to(tracer: Tracer, results: &Path) -> Result<Self> {
        let prefix = results.with_added_extension("run-");
        let folder = prefix.parent().unwrap_or(results);
        let name = prefix.file_name().unwrap_or_default();
        tempfile::Builder::new()
            .prefix(name)
            .tempdir_in(folder)
            .map(|folder| Self::owning(tracer, folder))
            .map_err(|cause| {
                anyhow!(
                    "cannot write to {}: {cause}\n  fix: choose another place for the results",
                    folder.display()
                )
            })
    }

    /// Uses the folder that all launchers of a job share.
    pub fn shared(tracer: Tracer, launcher_group: &LauncherGroup) -> Self {
        Self {
            tracer,
            folder: launcher_group.folder.clone(),
            owner: None,
            is_kept: false,
        }
    }

    fn owning(tracer: Tracer, folder: TempDir) -> Self {
        Self {
            tracer,
            folder: folder.path().into(),
            owner: Some(folder),
            is_kept: false,
        }
    }

    pub fn keep(&mut self) {
        self.owner.take().map(TempDir::keep);
        self.is_kept = true;
    }

    pub fn path(&self) -> PathBuf {
        self.beside("run")
    }

    /// Gives a path beside the run, which is removed with it.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Calls `write` with the trace and its losses, warns of those losses, and returns the status
    /// to exit with.
    ///
    /// The run is then removed. It is kept if writing failed or if some process still records into
    /// it.
    pub fn finish(
        mut self,
        status: u8,
        warnings: &mut Warnings,
        write: impl FnOnce(&Trace, &[Loss]) -> Result<()>,
    ) -> u8 {
        let written = self.tracer.open_scratch(&self.path()).and_then(|trace| {
            let losses = scan::losses(&trace)?;
            let written = write(&trace, &losses);
            losses.iter().for_each(|loss| warnings.say_loss(loss));
            written.map(|()| trace.processes().iter().any(is_running))
        });
        if matches!(written, Ok(false)) {
            if !self.is_kept {
                let _ = std::fs::remove_dir_all(self.path());
            }
            return status;
        }
        self.keep();
        let kept = terminal::shell_word(&self.path());
        let Err(error) = written else {
            let fix = format!("they go on recording; once they end, try: lanescope report {kept}");
            terminal::warn(
                "some of the application's processes still run, so their later work is not shown",
                &fix,
            );
            return status;
        };
        let fix = format!("the run is kept, so try: lanescope report {kept}");
        terminal::say(
            "error",
            &format!("cannot write the results: {error:#}\n  fix: {fix}"),
        );
        status.max(1)
    }
}

/// Whether the process is alive on this host. Unlike [`Process::is_running`], it also holds for one
/// that has recorded nothing yet.
fn is_running(
    Process {
        host, pid, exit, ..
    }: &Process,
) -> bool {
    exit.is_none()
        && *host == lanescope_sys::host::name()
        && !processes::is_dying(*pid)
        && Stat::of(pid).is_some()
}
