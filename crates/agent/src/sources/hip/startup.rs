//! Decides whether rocprofiler-sdk is started for the agent, and keeps that from changing what the
//! program does.
//!
//! Each of AMD's runtimes offers its table of functions to librocprofiler-register. That looks for
//! a tool, which is anything that exports `rocprofiler_configure`, and if it finds one it loads the
//! SDK or else aborts the program. So the agent exports nothing. It answers the register's lookup,
//! and only once it has loaded the SDK itself.
//!
//! Where the program has a tool of its own, the agent leaves the start to that tool, and joins the
//! SDK if it comes.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use lanescope_format::loss::LossCode;

use super::sdk;
use super::sdk_types::{SUCCESS, Sdk, Status};
use crate::core::{guard, os, recorder};
use crate::hook::exports::Interposer;
use crate::hook::libraries::{self, Library};
use crate::hook::objects::{self, Object};

pub const REGISTER: &str = "librocprofiler-register";
const CONFIGURE: &CStr = c"rocprofiler_configure";
/// What the register answers a runtime when it has found no tool.
const NO_TOOLS: Status = 1;

/// Whether the agent starts the SDK. This is settled when the first runtime offers its table, since
/// an SDK that had only the later tables would be of no use.
static STARTS_SDK: OnceLock<bool> = OnceLock::new();
/// Whether the agent has loaded the SDK, or is loading it, and no tool of the program's has joined
/// it.
static IS_ONLY_TOOL: AtomicBool = AtomicBool::new(false);
/// Whether the table that is being offered is neither HIP's nor HSA's. The register takes one table
/// at a time.
static IS_OTHER_TABLE: AtomicBool = AtomicBool::new(false);
static RUNTIME_BEGAN_WITHOUT_SDK: AtomicBool = AtomicBool::new(false);

// The addresses of the functions that are wrapped below.
static OFFER_TABLE: AtomicUsize = AtomicUsize::new(0);
static IS_INITIALIZED: AtomicUsize = AtomicUsize::new(0);
static FORCE_CONFIGURE: AtomicUsize = AtomicUsize::new(0);

/// Whether a runtime has started with no SDK. If so, the runtime's callback is recording, and an
/// SDK that starts now may never be given that runtime's table.
pub fn runtime_began_without_sdk() -> bool {
    RUNTIME_BEGAN_WITHOUT_SDK.load(Relaxed)
}

/// Hooks librocprofiler-register. This is called again after each load, and so hears of a tool that
/// comes later than the register.
pub fn enter_register(register: &Object) {
    // What `dlsym` finds depends on who calls it, so the agent stands in only while there is no
    // tool to be found.
    let has_own_tool = objects::first_export(CONFIGURE).is_some();
    let lookup = if has_own_tool {
        libc::dlsym as *const ()
    } else {
        look_up as *const ()
    };
    // SAFETY: each replacement has the signature of the function that it replaces.
    unsafe {
        register.redirect_import(c"dlsym", lookup);
        wrap(
            register,
            c"rocprofiler_register_library_api_table",
            &OFFER_TABLE,
            offer_table as *const (),
        );
    }
}

/// Makes a newly loaded SDK find the agent as a tool, and wraps it if the agent has started it.
pub fn enter_sdk(library: &Object) {
    // SAFETY: each replacement has the signature of the function that it replaces.
    unsafe {
        library.redirect_import(CONFIGURE, sdk::configure as *const ());
        if IS_ONLY_TOOL.load(Relaxed) {
            library.redirect_import(c"__cxa_atexit", run_at_exit_unless_forked as *const ());
            wrap(
                library,
                c"rocprofiler_is_initialized",
                &IS_INITIALIZED,
                is_initialized as *const (),
            );
            wrap(
                library,
                c"rocprofiler_force_configure",
                &FORCE_CONFIGURE,
                force_configure as *const (),
            );
        }
    }
}

/// Puts `wrapper` in front of a function of the library's, whose address goes to `original`.
///
/// # Safety
/// `wrapper` must have the signature of the function that is exported as `name`.
unsafe fn wrap(library: &Object, name: &CStr, original: &AtomicUsize, wrapper: *const ()) {
    if let Some(function) = library.own_export(name) {
        original.store(function.addr(), Relaxed);
        let mut interposer = Interposer::of(library);
        // SAFETY: `wrapper` has the signature of the function that it replaces.
        unsafe { interposer.redirect(name, wrapper) };
        interposer.finish();
    }
}

/// Notes which table a runtime offers, and hides from it that the agent is a tool.
///
/// # Safety
/// The arguments must be valid for `rocprofiler_register_library_api_table`.
unsafe extern "C-unwind" fn offer_table(
    name: *const c_char,
    import: usize,
    version: u32,
    tables: usize,
    count: u64,
    id: usize,
) -> Status {
    type Original =
        unsafe extern "C-unwind" fn(*const c_char, usize, u32, usize, u64, usize) -> Status;
    // Any library with kernels offers the table `hip_compiler` as it is loaded. An SDK that started
    // then would turn away the tools of libraries that are loaded later, such as PyTorch's.
    // SAFETY: the runtime passes a C string.
    let is_runtime = matches!(unsafe { CStr::from_ptr(name) }.to_bytes(), b"hip" | b"hsa");
    IS_OTHER_TABLE.store(!is_runtime, Relaxed);
    // SAFETY: this is the runtime's own call, and the original was stored before the wrapper was
    // put in.
    let status = unsafe {
        std::mem::transmute::<usize, Original>(OFFER_TABLE.load(Relaxed))(
            name, import, version, tables, count, id,
        )
    };
    RUNTIME_BEGAN_WITHOUT_SDK.fetch_or(is_runtime && status == NO_TOOLS, Relaxed);
    // HSA loads its older kind of tool only if it is told that the register found none.
    if status == SUCCESS && IS_ONLY_TOOL.load(Relaxed) {
        NO_TOOLS
    } else {
        status
    }
}

/// The register's `dlsym`. It answers the search for a tool, once the SDK is loaded.
///
/// # Safety
/// The arguments must be valid for `dlsym`.
unsafe extern "C" fn look_up(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the register passes a C string.
    let is_tool_lookup = unsafe { CStr::from_ptr(name) } == CONFIGURE;
    let starts_sdk = || match IS_OTHER_TABLE.load(Relaxed) {
        true => STARTS_SDK.get() == Some(&true),
        false => *STARTS_SDK.get_or_init(|| !leaves_sdk_to_program() && load_sdk().is_some()),
    };
    if is_tool_lookup && guard::run(false, starts_sdk) {
        return sdk::configure as *mut c_void;
    }
    // SAFETY: this is the register's own call, passed on.
    unsafe { libc::dlsym(library, name) }
}

/// Whether the program starts the SDK by itself, or has a tool of HSA's older kind, which would
/// compete with the SDK for the GPU's queues.
fn leaves_sdk_to_program() -> bool {
    let variables = [
        "HSA_TOOLS_LIB",
        "ROCP_TOOL_LIBRARIES",
        "ROCPROFILER_REGISTER_LIBRARY",
        "ROCPROFILER_REGISTER_FORCE_LOAD",
    ];
    variables
        .iter()
        .any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))
        || objects::first_export(c"HSA_AMD_TOOL_PRIORITY").is_some()
        || libraries::loaded_paths()
            .iter()
            .any(|path| objects::has_name(path, sdk::LIBRARY))
        || runtime_began_without_sdk()
}

/// Finds the SDK that lies beside the register, unless its file's name says that its major version
/// is not 1.
fn sdk_path() -> Option<PathBuf> {
    let register = libraries::loaded_paths()
        .into_iter()
        .find(|path| objects::has_name(path, REGISTER))?;
    let is_other_version = |path: &Path| {
        let file = path.canonicalize().unwrap_or_default();
        let version = file
            .file_name()
            .and_then(OsStr::to_str)
            .and_then(|name| name.split_once(".so."));
        version.is_some_and(|(_, version)| version.split('.').next() != Some("1"))
    };
    let candidates =
        [".1", ""].map(|suffix| register.with_file_name(format!("{}{suffix}", sdk::LIBRARY)));
    candidates
        .into_iter()
        .find(|path| path.exists() && !is_other_version(path))
}

/// Loads the SDK where the register will find it. Returns `None`, and leaves no trace, if it is not
/// one to use.
fn load_sdk() -> Option<Library> {
    let path = sdk_path()?;
    IS_ONLY_TOOL.store(true, Relaxed);
    let loaded = Library::open_fully_bound(&path).and_then(|trial| {
        let is_usable =
            Sdk::load(trial).is_ok() && major_version(trial).is_none_or(|major| major == 1);
        let global = is_usable.then(|| Library::open_globally(&path));
        // SAFETY: nothing of the library is in use under this reference.
        unsafe { trial.close() };
        global?
    });
    IS_ONLY_TOOL.store(loaded.is_some(), Relaxed);
    loaded
}

fn major_version(library: Library) -> Option<u32> {
    type GetVersion = unsafe extern "C" fn(*mut u32, *mut u32, *mut u32) -> Status;
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: the type is that of the SDK's header.
    let status = unsafe {
        library.symbol::<GetVersion>(c"rocprofiler_get_version")?(
            &mut major, &mut minor, &mut patch,
        )
    };
    (status == SUCCESS).then_some(major)
}

/// Says that the SDK has not started while the agent is its only tool.
///
/// A tool that is told that it has, such as PyTorch's, takes it that it has been found, and then
/// records nothing. Told that it has not, the tool asks to be taken in.
///
/// # Safety
/// `answer` must be writable.
unsafe extern "C" fn is_initialized(answer: *mut c_int) -> Status {
    type Original = unsafe extern "C" fn(*mut c_int) -> Status;
    // SAFETY: this is the program's own call, and the original was stored before the wrapper was
    // put in.
    unsafe {
        let status = std::mem::transmute::<usize, Original>(IS_INITIALIZED.load(Relaxed))(answer);
        if status == SUCCESS && IS_ONLY_TOOL.load(Relaxed) && *answer == 1 {
            *answer = 0;
        }
        status
    }
}

/// Passes on a tool's request to be taken in, and reports a refusal. Newer SDKs take a tool at any
/// time, but older ones take tools only as they start.
///
/// # Safety
/// `tool` must be valid for `rocprofiler_force_configure`.
unsafe extern "C-unwind" fn force_configure(tool: *const c_void) -> Status {
    type Original = unsafe extern "C-unwind" fn(*const c_void) -> Status;
    // SAFETY: this is the program's own call, and the original was stored before the wrapper was
    // put in.
    let status =
        unsafe { std::mem::transmute::<usize, Original>(FORCE_CONFIGURE.load(Relaxed))(tool) };
    if status == SUCCESS {
        IS_ONLY_TOOL.store(false, Relaxed);
    } else if IS_ONLY_TOOL.load(Relaxed) {
        guard::run((), || {
            recorder::report_once!(
                LossCode::OtherToolRefused,
                "the program's own profiler came too late for rocprofiler-sdk, which lanescope had started",
                "load that profiler before the first HIP call, or pass --gpu off",
            )
        });
    }
    status
}

type ExitHandler = unsafe extern "C" fn(*mut c_void);

/// The SDK's `__cxa_atexit`, whose handlers run only in the process that registered them. At exit,
/// older SDKs wait on each queue's signal. A forked child does not have that memory, and would
/// crash.
///
/// # Safety
/// The arguments must be valid for `__cxa_atexit`.
unsafe extern "C" fn run_at_exit_unless_forked(
    handler: ExitHandler,
    argument: *mut c_void,
    library: *mut c_void,
) -> c_int {
    struct Registered {
        handler: ExitHandler,
        argument: *mut c_void,
        pid: u32,
    }
    /// # Safety
    /// `registered` must be the box that was registered with this function.
    unsafe extern "C" fn run(registered: *mut c_void) {
        // SAFETY: the C library passes back the box that was made below, once.
        unsafe {
            let Registered {
                handler,
                argument,
                pid,
            } = *Box::from_raw(registered.cast());
            if pid == os::pid() {
                handler(argument);
            }
        }
    }
    unsafe extern "C" {
        fn __cxa_atexit(handler: ExitHandler, argument: *mut c_void, library: *mut c_void)
        -> c_int;
    }
    let registered = Box::new(Registered {
        handler,
        argument,
        pid: os::pid(),
    });
    // SAFETY: this is the SDK's own call, with a handler that calls the SDK's.
    unsafe { __cxa_atexit(run, Box::into_raw(registered).cast(), library) }
}
