//! Puts the wrappers into the process's ICD loaders. There may be several, as when pyopencl brings
//! its own.

use std::ffi::{CString, c_void};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::settings::{Options, Runtimes};

use super::{hooks, runtime};
use crate::core::{life_cycle, recorder};
use crate::hook::exports::Interposer;
use crate::hook::objects::Object;
use crate::hook::{libraries, tripwire};
use crate::sources::shared::api::Function;

const LOADER: &str = "libOpenCL";
const DRIVERS: [&str; 6] = [
    "libnvidia-opencl",
    "libpocl",
    "libigdrcl",
    "libintelocl",
    "libamdocl",
    "libRusticlOpenCL",
];

static FIRST_LOADER: Once = Once::new();
/// An address in the first loader, until that has been made to stay loaded.
static TO_KEEP_LOADED: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static DRIVER_WAS_CALLED: AtomicBool = AtomicBool::new(false);

fn options() -> Option<Options> {
    life_cycle::session()
        .map(|session| session.settings.options)
        .filter(|options| options.gpu == Runtimes::All)
}

/// An ICD loader whose calls are to be recorded.
pub struct Loader {
    is_first: bool,
    options: Options,
}

impl Loader {
    /// Begins to record the loader that holds this address. Returns `None` if OpenCL is not to be
    /// recorded.
    pub fn adopt(address: *const c_void) -> Option<Self> {
        let options = options()?;
        let mut is_first = false;
        FIRST_LOADER.call_once(|| {
            is_first = true;
            hooks::install(options);
            TO_KEEP_LOADED.store(address.cast_mut(), Relaxed);
        });
        Some(Self { is_first, options })
    }

    /// Returns what the program should call in the place of `original`, which is this loader's
    /// function.
    pub fn stand_in(
        &self,
        name: &str,
        function: &Function,
        original: usize,
        wrapper: *const (),
    ) -> usize {
        // A function that is given an object finds its driver through it, so any loader's will do.
        // The others depend on the loader's own list of platforms.
        let is_for_any_loader = ![
            "Platform",
            "ExtensionFunctionAddress",
            "clGetDeviceIDs",
            "ContextFromType",
        ]
        .iter()
        .any(|word| name.contains(word));
        let below = match function.below() {
            _ if self.is_first => original,
            first_loaders if is_for_any_loader && original != 0 && first_loaders != 0 => {
                first_loaders
            }
            _ => return original,
        };
        function.stand_in(below, wrapper.addr(), is_work(name), self.options)
    }
}

/// Whether the function launches, copies, allocates, compiles or waits.
fn is_work(name: &str) -> bool {
    let words = [
        "Enqueue",
        "Finish",
        "WaitFor",
        "CreateBuffer",
        "CreateImage",
        "SVMAlloc",
        "SVMFree",
    ];
    words.iter().any(|word| name.contains(word))
        || ["clBuildProgram", "clCompileProgram", "clLinkProgram"].contains(&name)
}

/// Every loader's calls go through the first one's functions, so that one must never be unloaded.
/// This is a step of its own, because it cannot be done while the loaded objects are being listed.
pub fn keep_loader_loaded() {
    let address = TO_KEEP_LOADED.swap(std::ptr::null_mut(), Relaxed);
    if !address.is_null() {
        libraries::keep_loaded(address);
    }
}

/// Handles a newly loaded object, if it is a loader that takes no layers, or a driver.
pub fn enter_if_part(object: &Object) {
    if object.has_name(LOADER) {
        if object.own_export(c"clCreateCommandQueue").is_none() || object.has_text(b"OPENCL_LAYERS")
        {
            return;
        }
        // Drivers and other tools go by a loader's name too. Only a loader reads the list of
        // vendors.
        if object.has_text(b"OpenCL/vendors") {
            interpose(object)
        } else {
            watch_driver(object)
        }
    } else if DRIVERS.iter().any(|name| object.has_name(name)) {
        watch_driver(object);
    }
}

/// Stands in for the exports of a loader that takes no layers, such as the one in NVIDIA's CUDA
/// toolkit.
fn interpose(library: &Object) {
    let Some(loader) = Loader::adopt(library.some_address()) else {
        return;
    };
    let mut interposer = Interposer::of(library);
    runtime::each_slot(&mut |_, name, function, wrapper| {
        let symbol = CString::new(name).unwrap_or_default();
        if let Some(original) = library.own_export(&symbol)
            && loader.stand_in(name, function, original.addr(), wrapper) == wrapper.addr()
        {
            // SAFETY: the wrapper takes the function's parameters.
            unsafe { interposer.redirect(&symbol, wrapper) };
        }
    });
    interposer.finish();
}

/// Notes when a driver is first called. That it is loaded says nothing, since CUPTI loads NVIDIA's
/// into programs that know nothing of OpenCL.
fn watch_driver(driver: &Object) {
    let first_calls = [
        c"clIcdGetPlatformIDsKHR",
        c"clGetExtensionFunctionAddress",
        c"clCreateCommandQueue",
        c"clCreateCommandQueueWithProperties",
    ];
    if options().is_some() {
        // SAFETY: these functions take only integers and pointers.
        unsafe {
            tripwire::on_exports(driver, first_calls, |_| {
                DRIVER_WAS_CALLED.store(true, Relaxed)
            })
        };
    }
}

/// Reports a driver that was called with no loader in front. This must wait until exit, since a
/// loader calls its drivers before it calls its layers.
pub fn report_if_untraced() {
    if DRIVER_WAS_CALLED.load(Relaxed) && !FIRST_LOADER.is_completed() {
        recorder::report_loss(
            LossCode::DeviceUnrecorded,
            "OpenCL calls and device work were not recorded: the program calls its driver without a libOpenCL loader",
            "link the program to the system's libOpenCL",
        );
    }
}
