//! The audit hook, through which the agent learns that the interpreter is up, and what the program is doing.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::settings::Runtimes;

use super::api::{Allocator, Api, AuditHook, Object};
use super::layout::Layout;
use super::{INTERPRETER, autograd, profile_slot, qualified_names, sampled, stack};
use crate::core::guard;
use crate::core::recorder::{self, report_once};
use crate::core::session::Session;
use crate::sources::shared::code::memory::SharedMemory;

struct Watch {
    session: &'static Session,
    api: Api,
    layout: &'static Layout,
    has_started: AtomicBool,
}

static WATCH: OnceLock<Watch> = OnceLock::new();
const RAW_DOMAIN: c_int = 0;

pub fn install(session: &'static Session, api: Api, layout: &'static Layout) {
    let watch = WATCH.get_or_init(|| Watch {
        session,
        api,
        layout,
        has_started: AtomicBool::new(false),
    });
    // SAFETY: a hook may be added before the interpreter starts, and a pending call after that. Neither
    // needs the GIL then.
    unsafe {
        if (watch.api.is_initialized)() == 0 {
            (watch.api.add_audit_hook)(on_event, std::ptr::null_mut());
        } else if (watch.api.add_pending_call)(join_running_interpreter, std::ptr::null_mut()) != 0
        {
            super::report_untraced(
                session,
                "the interpreter was running, and its queue of calls was full",
            );
        }
    }
}

/// Adding a hook to a running interpreter needs the GIL, so its main thread does it, between bytecodes.
extern "C" fn join_running_interpreter(_: *mut c_void) -> c_int {
    guard::run(None, || {
        let watch = WATCH.get()?;
        // SAFETY: a pending call holds the GIL. The event is made up, and has no arguments to be read.
        unsafe {
            if (watch.api.add_audit_hook)(on_event, std::ptr::null_mut()) != 0 {
                (watch.api.clear_error)();
            }
            watch.on_event(c"", std::ptr::null_mut());
        }
        // Before 3.12 each thread must be hooked by itself, which happens only as it starts.
        let has_missed_threads = watch.session.settings.options.python_calls
            && watch.layout.minor < 12
            && sampled::get()?
                .threads(&mut SharedMemory::open().ok()?)
                .into_iter()
                .count()
                > 1;
        has_missed_threads.then(|| {
            recorder::report_loss(
                LossCode::PythonMissing,
                "Python calls were not recorded on threads that began before the recording",
                "use Python 3.12 or later",
            )
        })
    });
    0
}

unsafe extern "C" fn on_event(event: *const c_char, arguments: Object, _: *mut c_void) -> c_int {
    guard::run((), || {
        // SAFETY: the interpreter passes a C string and a tuple, and holds the GIL.
        WATCH.get().map_or((), |watch| unsafe {
            watch.on_event(CStr::from_ptr(event), arguments)
        })
    });
    0
}

impl Watch {
    unsafe fn on_event(&'static self, event: &CStr, arguments: Object) {
        let (api, records_calls) = (&self.api, self.session.settings.options.python_calls);
        // SAFETY: the caller holds the GIL.
        unsafe {
            if super::HAS_ENDED.load(Relaxed) {
                if records_calls && (api.is_initialized)() != 0 {
                    report_once!(
                        LossCode::PythonMissing,
                        "Python calls were not recorded after the program restarted its interpreter",
                        "start each interpreter in a process of its own",
                    );
                }
                return;
            }
            if !self.has_started.load(Relaxed) && (api.is_initialized)() != 0 {
                self.has_started.store(true, Relaxed);
                super::attach(self.session, api, self.layout);
            }
            match (event.to_bytes(), INTERPRETER.get()) {
                (b"cpython._PySys_ClearAuditHooks", _) => {
                    keep_hook_entry(api);
                    super::HAS_ENDED.store(true, Relaxed);
                    (api.at_exit)(watch_for_restart);
                }
                (b"cpython.run_command", _) => stack::RUNS_COMMAND.store(true, Relaxed),
                (b"import", Some(interpreter))
                    if self.session.settings.options.gpu != Runtimes::None =>
                {
                    let name = api
                        .items(arguments)
                        .next()
                        .filter(|name| api.is_text(*name));
                    if name
                        .is_some_and(|name| self.layout.text(name).starts_with(b"torch.autograd"))
                        && (api.current_interpreter)() == (api.main_interpreter)()
                    {
                        autograd::install(interpreter);
                    }
                }
                // With no calls to hear of, this is where the functions of a module get their names.
                (b"exec", Some(interpreter)) if self.session.settings.options.sample_hz > 0 => {
                    let code = api
                        .items(arguments)
                        .next()
                        .filter(|code| api.has_type(*code, api.code_type));
                    code.and_then(|code| qualified_names::of(interpreter, code));
                }
                (b"sys.setprofile", Some(interpreter))
                    if records_calls && self.layout.minor < 12 =>
                {
                    profile_slot::on_takeover(interpreter);
                }
                _ => {}
            }
            if event == c"import"
                && records_calls
                && (api.current_interpreter)() != (api.main_interpreter)()
            {
                report_once!(
                    LossCode::PythonMissing,
                    "Python calls in subinterpreters were not recorded",
                    "use threads or processes to see them"
                );
            }
        }
    }
}

/// Runs last in the interpreter's finalisation. A hook that is added then is kept for the next start.
unsafe extern "C" fn watch_for_restart() {
    // SAFETY: the function may be called while no interpreter runs.
    WATCH
        .get()
        .map(|watch| unsafe { (watch.api.add_audit_hook)(on_event, std::ptr::null_mut()) });
}

/// The interpreter is about to free its list of hooks. Our entry was allocated before options such as
/// `-X dev` chose the allocator, and the debug allocator aborts on memory that it did not hand out. So the
/// entry, which comes first, is left where it is.
unsafe fn keep_hook_entry(api: &Api) {
    static ORIGINAL: OnceLock<Allocator> = OnceLock::new();

    unsafe extern "C" fn free_all_but_entry(context: usize, block: *mut c_void) {
        let (Some(original), Some(watch)) = (ORIGINAL.get(), WATCH.get()) else {
            return;
        };
        // SAFETY: an entry is a link and then the hook, and no block of the C library's is shorter than that.
        unsafe {
            if !block.is_null() && *block.cast::<usize>().add(1) == on_event as AuditHook as usize {
                (watch.api.set_allocator)(RAW_DOMAIN, original);
            } else if let Some(free) = original.free {
                free(context, block);
            }
        }
    }

    let mut allocator = Allocator::default();
    // SAFETY: the replacement differs only in `free`, which passes everything else on.
    unsafe {
        (api.get_allocator)(RAW_DOMAIN, &mut allocator);
        if ORIGINAL.set(allocator).is_ok() {
            allocator.free = Some(free_all_but_entry);
            (api.set_allocator)(RAW_DOMAIN, &allocator);
        }
    }
}
