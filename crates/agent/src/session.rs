//! What a process knows of the recording that it is part of. Set up once per exec, and kept by fork.

use std::ffi::CString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::environment::{self, Variable};
use lanescope_format::lane::Identity;
use lanescope_format::loss::LossCode;
use lanescope_format::note::{Fact, Note};
use lanescope_format::settings::{self, Settings};
use lanescope_format::time::Nanos;

use crate::{causal, clock, filter, native, process, recorder, shield};

pub struct Session {
    pub settings: Settings,
    pub agent: CString,
    pub variables: Vec<Variable>,
    /// As of the exec. A forked child derives its own from it.
    pub identity: Identity,
}

static SESSION: OnceLock<Option<Session>> = OnceLock::new();

/// `None` when nothing is being recorded. Other libraries' constructors run before the agent's and may call
/// into it, so whoever comes first starts the session.
pub fn get() -> Option<&'static Session> {
    static STARTING: AtomicBool = AtomicBool::new(false);
    // Not `get_or_init`: starting calls into the C library, which may call back in here.
    if SESSION.get().is_none() && !STARTING.swap(true, Relaxed) {
        shield::run((), start);
    }
    SESSION.get()?.as_ref()
}

fn start() {
    process::find_originals();
    let settings = match std::env::var_os(settings::VARIABLE) {
        Some(value) => Settings::decode(&value),
        None => native::begin_run_if_rewritten(),
    };
    if let Some(session) = SESSION.get_or_init(|| settings.and_then(Session::new)) {
        shield::report_panics_as_losses();
        clock::choose();
        recorder::start(session);
        filter::load(session);
        causal::open_board(session);
        process::follow();
    }
}

impl Session {
    fn new(settings: Settings) -> Option<Self> {
        let mut command: Vec<_> = std::env::args_os().map(OsStringExt::into_vec).collect();
        if command.is_empty() {
            // The standard library learns the arguments in a constructor, which may not have run yet.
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

    /// Safe in a signal handler and in a `vfork` child.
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

/// Says that something is not being recorded, and what the user can do. The launcher prints it. With no
/// image nothing of the process is being recorded, and that has been said.
pub fn report(code: LossCode, reason: impl AsRef<[u8]>, fix: &str) {
    if let Some(image) = recorder::image() {
        image.note(Fact::loss(code, reason.as_ref(), fix));
    }
}

/// [`report`], for a loss that may happen again and again.
macro_rules! report_once {
    ($code:expr, $reason:expr, $fix:expr $(,)?) => {{
        static ONCE: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !ONCE.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::session::report($code, $reason, $fix);
        }
    }};
}
pub(crate) use report_once;
