//! What a process knows of the recording that it is part of. It is set up once after each exec,
//! never changes, and is kept by a fork.

use std::ffi::CString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use lanescope_format::run::lane::Identity;
use lanescope_format::run::note::{Fact, Note};
use lanescope_format::settings::Settings;
use lanescope_format::settings::environment::{self, Variable};
use lanescope_format::time::Nanos;

pub struct Session {
    pub settings: Settings,
    /// The path of this library.
    pub agent: CString,
    /// The environment variables that a new program needs in order to be recorded.
    pub variables: Vec<Variable>,
    /// The identity of the process as of its exec. A forked child derives its own from it.
    pub identity: Identity,
}

impl Session {
    /// Returns `None` if the settings leave this process's rank out.
    pub(super) fn new(settings: Settings) -> Option<Self> {
        let mut command: Vec<_> = std::env::args_os().map(OsStringExt::into_vec).collect();
        if command.is_empty() {
            // The standard library learns the arguments in a constructor, which may not have run
            // yet.
            let words = std::fs::read("/proc/self/cmdline").unwrap_or_default();
            let words = words.strip_suffix(b"\0").unwrap_or(&words);
            command = words.split(|byte| *byte == 0).map(Vec::from).collect();
        }
        let mut identity = Identity::of_this_process(settings.run_id, command);
        identity.extras.has_parts = settings.options.has_window();
        // The variables stay, so each child of a rank that is left out decides for itself.
        settings.takes(identity.rank).then_some(Self {
            agent: CString::new(settings.agent.as_os_str().as_bytes()).ok()?,
            variables: environment::variables(&settings),
            identity,
            settings,
        })
    }

    /// Leaves a note in the run about the process `pid`. This is safe in a signal handler and in a
    /// `vfork` child.
    pub fn note(&self, pid: u32, fact: Fact) -> Result<(), rustix::io::Errno> {
        let note = Note {
            host: &self.identity.host,
            pid,
            time: Nanos::now(),
            fact,
        };
        note.write_into(self.settings.run_folder.as_os_str().as_bytes())
    }
}
