//! Gets the agent into the loader's tables, in the place that the loader keeps for its validation
//! layer.
//!
//! The loader's own imports of `getenv`, `dlopen`, `dlsym` and `dlclose` are redirected, so that it
//! finds the layer switched on and the agent behind its name. That needs no variable and no second
//! library, works under `ZEL_LIBRARY_PATH`, and lets tables pass that are newer than ours. Where
//! the user has switched the real layer on, it is loaded as ever, and the wrappers go in front of
//! it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use lanescope_format::loss::LossCode;
use lanescope_format::settings::Options;
use lanescope_level_zero::{
    ZE_RESULT_SUCCESS, each_table, has_slot, ze_api_version_t, ze_result_t,
};

use super::driver::{self, is_work, tracing_session};
use super::{extensions, hooks, timing};
use crate::core::guard;
use crate::core::recorder::report_once;
use crate::hook::libraries::{self, Library};
use crate::hook::objects::Object;
use crate::hook::tripwire;
use crate::sources::shared::api::Function;

/// How the file names of the loader, its layers and its drivers begin.
pub const LIBRARIES: &str = "libze_";
/// How the loader's file name begins. A wheel may add a hash to it.
const LOADER: &str = "libze_loader";
const LAYER: &str = "libze_validation_layer.so";

/// An address inside the loader.
static INSIDE_LOADER: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// The handle of the real validation layer, if the user asked for it.
static REAL_LAYER: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// The agent's own handle, if it stands in for that layer.
static STAND_IN: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// Whether the loader has had a table wrapped.
static HAS_TABLES: AtomicBool = AtomicBool::new(false);

/// Hooks a newly loaded loader, and watches any Level Zero library for work that bypasses it.
pub fn enter_library(library: &Object) {
    if library.has_name(LOADER) {
        enter_loader(library);
    }
    if tracing_session().is_some() {
        // Programs that only look for devices make no list, and lose nothing if the agent did not
        // get in.
        let list_makers = [c"zeCommandListCreate", c"zeCommandListCreateImmediate"];
        // SAFETY: both functions take only pointers.
        unsafe { tripwire::on_exports(library, list_makers, |_| report_if_untraced()) };
    }
}

fn enter_loader(loader: &Object) {
    if tracing_session().is_some() {
        extensions::watch_newer_functions(loader);
    }
    INSIDE_LOADER.store(loader.some_address().cast_mut(), Relaxed);
    // SAFETY: each replacement has its original's signature.
    unsafe {
        let _ = loader.redirect_import(c"dlsym", find_symbol as *const ())
            && loader.redirect_import(c"dlclose", close_library as *const ())
            && loader.redirect_import(c"getenv", read_variable as *const ());
    }
}

/// Returns the session, if Level Zero is to be recorded.
/// The loader's `getenv`, which says that the validation layer is switched on.
///
/// # Safety
/// `name` must be a C string.
unsafe extern "C" fn read_variable(name: *const c_char) -> *const c_char {
    // SAFETY: `name` is a C string, and this is the loader's own call of `getenv`.
    let (name, value) = unsafe { (CStr::from_ptr(name), libc::getenv(name).cast_const()) };
    if name != c"ZE_ENABLE_VALIDATION_LAYER" {
        return value;
    }
    // SAFETY: the value is null or a C string, and the replacement has `dlopen`'s signature.
    let stands_in = guard::run(false, || unsafe {
        tracing_session().is_some()
            && (value.is_null() || CStr::from_ptr(value) != c"1")
            && libraries::redirect_import(
                INSIDE_LOADER.load(Relaxed),
                c"dlopen",
                open_layer as *const (),
            )
    });
    if stands_in { c"1".as_ptr() } else { value }
}

/// The loader's `dlopen`, which gives the agent's handle for the layer. It stands in only until
/// then, since `dlopen` searches the paths of whichever library calls it.
///
/// # Safety
/// `path` must be a C string.
unsafe extern "C" fn open_layer(path: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: the loader's own call, passed on with its own path or the agent's.
    unsafe {
        let is_layer =
            memchr::memmem::find(CStr::from_ptr(path).to_bytes(), LAYER.as_bytes()).is_some();
        let Some(session) = tracing_session().filter(|_| is_layer) else {
            return libc::dlopen(path, flags);
        };
        libraries::redirect_import(
            INSIDE_LOADER.load(Relaxed),
            c"dlopen",
            libc::dlopen as *const (),
        );
        STAND_IN.store(
            libc::dlopen(session.agent.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD),
            Relaxed,
        );
        STAND_IN.load(Relaxed)
    }
}

fn is_layer(handle: *mut c_void) -> bool {
    let is_library = handle != Library::GLOBAL.0 && handle != Library::NEXT.0;
    is_library && (handle == STAND_IN.load(Relaxed) || Library(handle).has_name(LAYER))
}

/// The loader's `dlsym`, which finds the agent's getters in the layer.
///
/// # Safety
/// The arguments must be valid for `dlsym`.
unsafe extern "C" fn find_symbol(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    extern "C" fn leave_table(_: ze_api_version_t, _: *mut usize) -> ze_result_t {
        ZE_RESULT_SUCCESS
    }
    let ours = guard::run(None, || {
        // SAFETY: the loader passes a C string.
        let name = unsafe { CStr::from_ptr(name) };
        tracing_session()
            .filter(|_| name.to_bytes().ends_with(b"ProcAddrTable") && is_layer(handle))?;
        let stands_in = handle == STAND_IN.load(Relaxed);
        REAL_LAYER.store(
            if stands_in {
                std::ptr::null_mut()
            } else {
                handle
            },
            Relaxed,
        );
        getter(name).or(stands_in.then_some(leave_table))
    });
    // SAFETY: the loader's own call, passed on.
    ours.map_or_else(
        || unsafe { libc::dlsym(handle, name) },
        |getter| getter as *mut c_void,
    )
}

/// The loader's `dlclose`. The loader closes its layers before its drivers, so this is the last
/// moment to collect.
///
/// # Safety
/// `handle` must be valid for `dlclose`.
unsafe extern "C" fn close_library(handle: *mut c_void) -> c_int {
    guard::run((), || {
        if HAS_TABLES.load(Relaxed) && is_layer(handle) {
            timing::finish();
        }
    });
    // SAFETY: the loader's own call, passed on.
    unsafe { libc::dlclose(handle) }
}

type Getter = unsafe extern "C" fn(ze_api_version_t, *mut usize) -> ze_result_t;

macro_rules! define_getters {
    ($($getter:ident { $($since:literal $name:ident $parameters:tt -> $result:ty;)* })*) => {
        /// Returns the function that wraps the table of this name.
        #[allow(non_snake_case)]
        fn getter(name: &CStr) -> Option<Getter> {
            $(
            /// # Safety
            /// `slots` must be the loader's table of this name, with the slots of `version`.
            unsafe extern "C" fn $getter(version: ze_api_version_t, slots: *mut usize) -> ze_result_t {
                // SAFETY: `slots` is this getter's table, at this version.
                unsafe {
                    DispatchTable::fill(concat!(stringify!($getter), "\0"), version, slots, &|table| {
                        $(
                            let name = concat!(stringify!($name), "\0");
                            table.slot($since, name, &driver::$name::FUNCTION, driver::$name::wrapper as *const ());
                        )*
                    })
                }
            })*
            match name.to_str().ok()? {
                $(stringify!($getter) => Some($getter),)*
                _ => None,
            }
        }
    };
}

each_table!(define_getters);

/// A table of the loader's, as its slots are wrapped one by one.
struct DispatchTable {
    next: *mut usize,
    version: ze_api_version_t,
    loader: Library,
    options: Options,
}

impl DispatchTable {
    /// Lets the real layer fill a table, if there is one, and then wraps the table's slots.
    /// `getter` must end with a NUL.
    ///
    /// # Safety
    /// `slots` must be the table that `getter` names, as long as it is at `version`.
    unsafe fn fill(
        getter: &str,
        version: ze_api_version_t,
        slots: *mut usize,
        wrap: &dyn Fn(&mut Self),
    ) -> ze_result_t {
        static HOOKS: Once = Once::new();
        let real_layer = Some(Library(REAL_LAYER.load(Relaxed))).filter(|layer| !layer.0.is_null());
        // SAFETY: the loader's own call, passed on to the layer that it meant.
        let result = unsafe {
            let real = real_layer.and_then(|layer| layer.symbol::<Getter>(c_name(getter)));
            real.map_or(ZE_RESULT_SUCCESS, |real| real(version, slots))
        };
        guard::run(None, || {
            let options = tracing_session()
                .filter(|_| result == ZE_RESULT_SUCCESS)?
                .settings
                .options;
            HOOKS.call_once(|| hooks::install(options));
            libraries::with_loaded(LOADER, |loader| {
                wrap(&mut Self {
                    next: slots,
                    version,
                    loader,
                    options,
                })
            })?;
            HAS_TABLES.store(true, Relaxed);
            Some(())
        });
        result
    }

    /// Wraps the next slot, which exists from the minor version `since`. `name` must end with a
    /// NUL.
    ///
    /// A loader between two versions may lack a slot that its version promises, and then lacks the
    /// export too.
    #[inline(never)]
    fn slot(&mut self, since: u32, name: &str, function: &Function, wrapper: *const ()) {
        if has_slot(self.version, since) && self.loader.address(c_name(name)).is_some() {
            // SAFETY: the table has this slot.
            unsafe {
                *self.next =
                    function.stand_in(*self.next, wrapper.addr(), is_work(name), self.options)
            };
        }
        self.next = self.next.wrapping_add(1);
    }
}

fn c_name(name: &str) -> &CStr {
    CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()
}

fn report_if_untraced() {
    if !HAS_TABLES.load(Relaxed) {
        report_once!(
            LossCode::DeviceUnrecorded,
            "Level Zero calls and device work were not recorded: they go through no loader that could be hooked",
            "name the system's libze_loader.so.1 in LD_PRELOAD",
        );
    }
}
