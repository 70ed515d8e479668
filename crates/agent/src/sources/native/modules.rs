//! Patches each object as it is loaded, before any of its code runs: by the plan that it carries,
//! if it was rewritten, and by the user's selection.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use lanescope_format::loss::LossCode;
use lanescope_format::settings;
use lanescope_format::settings::selection::{self, Selection};
use lanescope_patch::{Matcher, Obstacle, PLAN_TAG, Patch, Plan, Refusal, Verdict};
use lanescope_symbols::Binary;
use rustix::io::Errno;

use super::hooks;
use super::patches::{self, Patches};
use crate::core::filter::keeps_native;
use crate::core::mute::Mute;
use crate::core::process::forks;
use crate::core::recorder::{self, report_once};
use crate::core::session::Session;
use crate::core::{life_cycle, side_stack, standalone};
use crate::hook::objects::{self, Object};
use crate::sources::shared::code;

/// How many of the functions that were left out a warning names.
const MAX_NAMED: usize = 3;
const LOAD_NOTICE: &CStr = c"__gmon_start__";

/// A loaded object, and what has been done to it.
pub struct Module {
    bias: usize,
    /// The name that the loader has for the object.
    name: PathBuf,
    pub path: PathBuf,
    /// What tells the file from another that is loaded in its place later.
    fingerprint: Vec<u8>,
    patches: Vec<Patches>,
    /// The object's symbols, once it has called a hook.
    pub hooked: Option<hooks::Symbols>,
    is_loaded: bool,
    /// How many objects had been unloaded when this one was met.
    unloads: u64,
}

/// The objects that have been met. This is locked only under the loader's lock, so it is busy only
/// where a thread was lost in a fork.
static MODULES: Mutex<Vec<Module>> = Mutex::new(Vec::new());
static IS_WATCHING: AtomicBool = AtomicBool::new(false);
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static LOADS: AtomicU64 = AtomicU64::new(0);

/// Patches the objects that are new since the last look. This may run before the agent's
/// constructor, and uses the heap only if there is work to do.
pub fn look() {
    if Mute::InAgent.is_set() || !(IS_WATCHING.load(Relaxed) || is_asked_for()) {
        return;
    }
    if life_cycle::session().is_some() && !on_side_stack(|| meet_new_objects(Module::patch)) {
        report_once!(
            LossCode::NativeMissing,
            "no native function was patched: there is no memory, or no XSAVE",
            "use --sample"
        );
    }
}

/// Reports the libraries that should have been patched and were never noticed. One that lacks the C
/// runtime's start-up code is noticed only when another is loaded, or now, at exit.
pub fn report_unnoticed() {
    if IS_WATCHING.load(Relaxed) {
        on_side_stack(|| meet_new_objects(Module::report_as_missed));
        if matcher().is_some() && objects::has_other_namespaces() {
            recorder::report_loss(
                LossCode::NativeMissing,
                "libraries that dlmopen loaded were not patched",
                "load them with dlopen",
            );
        }
    }
}

/// Whether objects call the agent's `__gmon_start__` as they are loaded. The program's own
/// definition, which `-pg` brings, takes the place of the agent's.
fn hears_of_loads() -> bool {
    let mut hears = false;
    objects::find(|object| {
        hears = object.contains(hears_of_loads as *const _);
        hears || object.export(LOAD_NOTICE).is_some()
    });
    hears
}

fn on_side_stack(mut work: impl FnMut()) -> bool {
    side_stack::run(|| {
        side_stack::adopt();
        work();
    })
}

fn is_asked_for() -> bool {
    // SAFETY: the name is a C string, and so is the value.
    let settings = unsafe {
        libc::getenv(settings::C_VARIABLE.as_ptr())
            .as_ref()
            .map(|value| CStr::from_ptr(value))
    };
    settings.is_some_and(|value| settings::asks_for_functions(value.to_bytes()))
        || standalone::has_plan_anywhere()
}

/// Makes the pool ahead of the first native call, which may come from inside the program's
/// `malloc`.
pub fn prepare() {
    IS_RECORDING.store(true, Relaxed);
    recorder::prepare();
}

pub fn prepare_in_forked_child() {
    if IS_RECORDING.load(Relaxed) {
        recorder::prepare();
    }
}

/// Returns the user's selection of functions, if there is one.
pub fn matcher() -> Option<&'static Matcher> {
    static MATCHER: OnceLock<Option<Matcher>> = OnceLock::new();
    let load = |session: &Session| {
        let bytes = std::fs::read(session.settings.run_folder.join(selection::FILE_NAME)).ok();
        let matcher = bytes.and_then(|bytes| Matcher::new(&Selection::decode(&bytes)?).ok());
        if matcher.is_none() {
            recorder::report_loss(
                LossCode::NativeMissing,
                "the choice of functions could not be read",
                "leave the run's files in place",
            );
        }
        matcher
    };
    MATCHER
        .get_or_init(|| {
            life_cycle::session()
                .filter(|session| session.settings.options.functions)
                .and_then(load)
        })
        .as_ref()
}

/// Tells the launcher that the selection was not in vain.
pub fn note_match() {
    if let Some(session) = life_cycle::session().filter(|_| matcher().is_some()) {
        let _ = std::fs::File::create(
            session
                .settings
                .run_folder
                .join(selection::MATCHED_FILE_NAME),
        );
    }
}

/// Runs `work` on the module that holds `address`, with its load bias. This must be called on the
/// side stack.
pub fn with_module_at<T>(address: usize, work: impl FnOnce(&mut Module, usize) -> T) -> Option<T> {
    meet_new_objects(Module::patch);
    let mut work = Some(work);
    let mut result = None;
    let _hold = forks::hold();
    objects::find(|object| {
        if object.contains(address as *const _)
            && let Ok(mut modules) = MODULES.try_lock()
        {
            let module = modules
                .iter_mut()
                .find(|module| module.bias == object.bias() && module.name == object.path());
            result = module
                .zip(work.take())
                .map(|(module, work)| work(module, object.bias()));
        }
        result.is_some()
    });
    result
}

/// Brings the list of modules up to date, and calls `meet` for each new one whose code cannot have
/// run yet.
fn meet_new_objects(mut meet: impl FnMut(&mut Module, &Object)) {
    // Objects are listed as they were loaded. One that gave no notice may be running by now, unless
    // it follows one that is giving notice, or the program is only starting.
    let mut is_arriving = !IS_WATCHING.swap(true, Relaxed);
    // An agent that comes late finds code that is running already, unless it was loaded for a
    // rewritten library.
    let is_late = is_arriving && !objects::is_agent_preloaded();
    let _hold = forks::hold();
    // All of it is under the loader's lock, which a thread may take twice.
    objects::find(|first| {
        let Ok(mut modules) = MODULES.try_lock() else {
            return true;
        };
        if LOADS.swap(first.loads(), Relaxed) == first.loads() {
            return true;
        }
        code::modules::refresh();
        modules
            .iter_mut()
            .for_each(|module| module.is_loaded = false);
        objects::find(|object| {
            if object.dynamic(PLAN_TAG).is_some() {
                hooks::offer_to(object);
            }
            match modules.iter_mut().find(|module| module.is(object)) {
                Some(module) => module.is_loaded = true,
                None => {
                    is_arriving = is_arriving || object.has_import(LOAD_NOTICE) && hears_of_loads();
                    match Module::new(object).map(|module| modules.push_mut(module)) {
                        Some(module) if is_late && object.dynamic(PLAN_TAG).is_none() => {
                            module.report_as_running()
                        }
                        Some(module) if is_arriving => meet(module, object),
                        Some(module) => module.report_as_missed(object),
                        None => {}
                    }
                }
            }
            false
        });
        if modules
            .iter()
            .any(|module| !module.is_loaded && module.hooked.is_some())
        {
            hooks::forget_functions();
        }
        modules.retain(|module| module.is_loaded);
        true
    });
}

/// Returns an object's full path and its fingerprint.
fn identify(object: &Object) -> Option<(PathBuf, Vec<u8>)> {
    let address = object.code()?.start;
    code::modules::with(|modules| {
        modules.at(address).map(|loaded| {
            (
                loaded.module.path.clone(),
                loaded.module.fingerprint.clone(),
            )
        })
    })
}

impl Module {
    fn new(object: &Object) -> Option<Self> {
        let (path, fingerprint) = identify(object)?;
        Some(Self {
            bias: object.bias(),
            name: object.path().into(),
            path,
            fingerprint,
            patches: Vec::new(),
            hooked: None,
            is_loaded: true,
            unloads: object.unloads(),
        })
    }

    /// Whether `object` is this module, and not a later load at the same place.
    fn is(&self, object: &Object) -> bool {
        self.bias == object.bias()
            && self.name == object.path()
            && (self.unloads == object.unloads()
                || self.patches.iter().all(|patches| patches.are_in(object)))
            && identify(object).is_some_and(|(_, fingerprint)| fingerprint == self.fingerprint)
    }

    /// Whether the user's selection has a function here that could have been patched.
    fn has_chosen_function(&self) -> bool {
        let find = |matcher| {
            let binary = Binary::open(&self.path).ok()?;
            let verdicts =
                lanescope_patch::judge(&binary, &self.path, matcher, keeps_native).ok()?;
            Some(verdicts.iter().any(|verdict| verdict.patch.is_ok()))
        };
        matcher().and_then(find) == Some(true)
    }

    fn report_as_running(&self) {
        if self.has_chosen_function() {
            self.refuse(
                "it was running before the recording began",
                "record from the start, or use --sample",
            );
        }
    }

    fn report_as_missed(&mut self, object: &Object) {
        if object.dynamic(PLAN_TAG).is_some() || self.has_chosen_function() {
            let fix = match hears_of_loads() {
                true => "link it without -nostartfiles, or name it in LD_PRELOAD",
                false => "link the program without -pg, or name the library in LD_PRELOAD",
            };
            self.refuse("it gave no notice of its loading", fix);
        }
    }

    fn patch(&mut self, object: &Object) {
        let plan = object
            .dynamic(PLAN_TAG)
            .map(|address| object.bias().wrapping_add(address));
        if let Some(address) = plan {
            match object
                .rest_of_segment(address)
                .and_then(|(bytes, _)| Plan::decode(bytes))
            {
                Some(Plan(patches)) => self.apply(
                    patches
                        .into_iter()
                        .filter(|patch| keeps_native(&patch.symbol))
                        .collect(),
                    Vec::new(),
                    object,
                ),
                None => self.refuse("its plan is damaged", "instrument the original again"),
            }
        }
        let is_chosen =
            |matcher: &&Matcher| matcher.takes_module(&self.path) && self.path.is_absolute();
        if let Some(matcher) = matcher().filter(is_chosen)
            && !lanescope_patch::is_c_runtime(&self.path)
            && let Err(refusal) = self.patch_chosen(matcher, object)
        {
            self.refuse(&refusal.to_string(), refusal.fix());
        }
    }

    fn patch_chosen(&mut self, matcher: &Matcher, object: &Object) -> Result<(), Refusal> {
        if !self.path.exists() {
            return Err(Refusal::NoFile);
        }
        let binary = Binary::open(&self.path)?;
        let mut patches = Vec::new();
        let mut left_out = Vec::new();
        let verdicts = lanescope_patch::judge(&binary, &self.path, matcher, keeps_native)?;
        if verdicts.iter().any(|verdict| {
            verdict
                .patch
                .as_ref()
                .err()
                .is_none_or(|obstacle| *obstacle != Obstacle::BelowLimit)
        }) {
            note_match();
        }
        for Verdict { symbol, patch, .. } in verdicts {
            let address = self.bias.wrapping_add(symbol.address as usize);
            match patch {
                _ if self.patches.iter().any(|patches| patches.covers(address)) => {}
                Ok(patch) => patches.push(patch),
                Err(obstacle) => {
                    left_out.extend(obstacle.is_loss().then(|| (symbol.name.to_vec(), obstacle)))
                }
            }
        }
        self.apply(patches, left_out, object);
        Ok(())
    }

    fn apply(
        &mut self,
        mut patches: Vec<Patch>,
        mut left_out: Vec<(Vec<u8>, Obstacle)>,
        object: &Object,
    ) {
        let changed = patches.extract_if(.., |patch| !patches::fits(patch, object));
        left_out.extend(changed.map(|patch| (patch.symbol, Obstacle::Changed)));
        report_left_out(&self.path, &left_out);
        if patches.is_empty() {
            return;
        }
        if has_shadow_stack() {
            let fix = "set GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK";
            return self.refuse(
                "the process has a shadow stack, which guards its return addresses",
                fix,
            );
        }
        if crate::core::sanitizer::watches_threads() {
            return self.refuse(
                "ThreadSanitizer would take the tracer for a race",
                "build without -fsanitize=thread",
            );
        }
        prepare();
        match Patches::apply(&patches, object) {
            Ok(patches) => self.patches.push(patches),
            Err(Errno::NOMEM | Errno::RANGE) => {
                self.refuse("there is no free memory within 2 GB of its code and data", "use --sample")
            }
            Err(error) => self.refuse(
                &format!("its code could not be changed ({error})"),
                "allow the process writable code (systemd's MemoryDenyWriteExecute, SELinux's execmod), or use --sample",
            ),
        }
    }

    fn refuse(&self, cause: &str, fix: &str) {
        note_match();
        recorder::report_loss(
            LossCode::NativeMissing,
            format!("{} was not patched: {cause}", self.path.display()),
            fix,
        );
    }
}

fn report_left_out(path: &Path, left_out: &[(Vec<u8>, Obstacle)]) {
    let named = left_out.iter().take(MAX_NAMED).map(|(symbol, obstacle)| {
        let name = lanescope_symbols::spellings(&String::from_utf8_lossy(symbol))
            .pop()
            .unwrap_or_default()
            .into_owned();
        format!("{name:.120} ({obstacle})")
    });
    let more = left_out
        .len()
        .checked_sub(MAX_NAMED + 1)
        .map(|rest| format!("and {} more", rest + 1));
    let list = named.chain(more).collect::<Vec<_>>().join(", ");
    if !list.is_empty() {
        recorder::report_loss(
            LossCode::NativeMissing,
            format!("functions of {} were not patched: {list}", path.display()),
            "`lanescope instrument --list` gives each with its reason, and --sample sees them all",
        );
    }
}

fn has_shadow_stack() -> bool {
    const ARCH_SHSTK_STATUS: libc::c_int = 0x5005;
    let mut features = 0_u64;
    // SAFETY: the kernel writes one word, or does not know the request.
    unsafe {
        libc::syscall(libc::SYS_arch_prctl, ARCH_SHSTK_STATUS, &raw mut features) == 0
            && features & 1 != 0
    }
}
