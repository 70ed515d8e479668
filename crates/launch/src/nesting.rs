//! A recording that begins inside another. A process can write to only one run, so the inner
//! recording takes its program, and the outer run gets a loss that says where the program went.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use lanescope_format::loss::LossCode;
use lanescope_format::run::lane::Identity;
use lanescope_format::run::note::{Fact, Note};
use lanescope_format::settings::environment;
use lanescope_format::settings::{self, Settings};
use lanescope_format::time::Nanos;

/// The recording that this launcher is itself a part of.
pub struct OuterRecording(Settings);

impl OuterRecording {
    pub fn of_this_process() -> Option<Self> {
        Settings::decode(&std::env::var_os(settings::VARIABLE)?).map(Self)
    }

    /// The variables that the outer recording set, each with what is left of its value without
    /// that.
    pub fn variables_undone(&self) -> Vec<(&'static str, OsString)> {
        let undo = |variable: environment::Variable| {
            let present = std::env::var_os(variable.name)?;
            let rest = variable.undo(present.as_bytes())?;
            Some((variable.name, OsString::from_vec(rest.concat())))
        };
        environment::variables(&self.0)
            .into_iter()
            .filter_map(undo)
            .collect()
    }

    /// Tells the outer run that the program described by `root` is recorded in `inner_run` instead.
    pub fn note_taken(&self, program: &OsStr, root: &Identity, inner_run: &Path) {
        if self.0.takes(root.rank) {
            let reason = format!(
                "{} and its children are not in this run: a recording inside this one took them, to {}",
                program.display(),
                inner_run.display(),
            );
            let fact = Fact::loss(
                LossCode::RecordedElsewhere,
                reason.as_bytes(),
                "read that run, or record only once",
            );
            // If the write fails, readers report the empty file that it leaves.
            let _ = Note {
                host: &root.host,
                pid: root.parent_pid,
                time: Nanos::now(),
                fact,
            }
            .write_into(self.0.run_folder.as_os_str().as_bytes());
        }
    }
}
