//! The run behind a stand-in, which is removed once the stand-in's own files are written.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use lanescope_trace::Trace;
use tempfile::TempDir;

use crate::record::Warnings;
use crate::{input, ui};

pub struct ScratchRun(TempDir);

impl ScratchRun {
    pub fn new(tool: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix(&format!("lanescope-{tool}-")).tempdir();
        folder.map(Self).map_err(|cause| {
            anyhow!("cannot make a folder for the run: {cause}\n  fix: point TMPDIR at a writable folder")
        })
    }

    pub fn path(&self) -> PathBuf {
        self.beside("run")
    }

    /// A path that lasts as long as the run.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes the results and says what was lost. The run is kept if that fails, or if it is still growing.
    /// Returns the status to exit with.
    pub fn finish(self, status: u8, warnings: &mut Warnings, write: impl FnOnce(&Trace) -> Result<()>) -> u8 {
        let written = input::open(&self.path()).and_then(|trace| {
            let written = write(&trace);
            lanescope_analysis::summary::summarize(&trace)?
                .losses
                .iter()
                .for_each(|loss| warnings.say_loss(loss));
            written.map(|()| {
                trace.processes().iter().any(|process| process.exit.is_none() && is_running(process.pid))
            })
        });
        if matches!(written, Ok(false)) {
            return status;
        }
        let kept = ui::shell_word(&self.0.keep().join("run"));
        let Err(error) = written else {
            let fix = format!("they go on recording; once they end, try: lanescope report {kept}");
            ui::warn("some of the application's processes still run, so their later work is not shown", &fix);
            return status;
        };
        let fix = format!("the run is kept, so try: lanescope report {kept}");
        ui::say("error", &format!("cannot write the results: {error:#}\n  fix: {fix}"));
        status.max(1)
    }
}

fn is_running(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, state)| !state.starts_with('Z'))
}
